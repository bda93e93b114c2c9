// Small pieces that all the kernels use. In these files, a "block" is a thread block, and "half" is fp16 or bf16.
//
// The order of every sum depends on the model alone, never on the number or the position of the tokens. So a token's
// scores are the same bit for bit in any block, tree or batch. That needs --fmad=false, or the compiler would fuse the
// same expression differently in different kernels.
//
// A kernel takes one struct, which the host packs field by field (launches.py).

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define PLAIN_KERNEL(threads) template <int = 0> KERNEL(threads, 2)  // a template is compiled only when it is asked for

constexpr float LOWEST = -3e38f, LOG2_E = 1.44269504f;

template <int COUNT> struct alignas(COUNT < 8 ? 2 * COUNT : 16) Halves { unsigned pair[COUNT / 2]; };
struct alignas(8) FloatPair { float at[2]; };
struct alignas(16) Floats { float at[4]; };
struct alignas(16) Ints { int at[4]; };
template <int VALUE> struct Constant { static constexpr int value = VALUE; };  // makes a generic lambda a template

template <class T> DEVICE T smaller(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T larger(T a, T b) { return a > b ? a : b; }
DEVICE int ceil_div(int total, int each) { return (total + each - 1) / each; }
DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE Halves<4> scale_to_half(Floats values, float scale) {
    return {{pack(values.at[0] * scale, values.at[1] * scale), pack(values.at[2] * scale, values.at[3] * scale)}};
}

// `group` and `quarter` are the PTX manual's groupID and threadID_in_group. `mma` gives each group of 4 lanes two rows
// of `a` and a column of `b`, and gives each lane a quarter of their inputs. "Inputs" always means a GEMM's K axis.
DEVICE int thread() { return threadIdx.x; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int group() { return threadIdx.x % 32 / 4; }
DEVICE int quarter() { return threadIdx.x % 4; }

// GEMMs go through their inputs in chunks of 32, with two `mma` steps to a chunk. A lane holds 8 neighbouring inputs
// of each chunk, and gives 4 of them to each step. That is not the PTX manual's order along K, but both operands use
// the same order, and a lane's share of a column takes one load.
//
// A Fragment is a lane's share of `a` for one step: two inputs of row `group`, the same two of row `group + 8`, and
// then the next two inputs of each row.
typedef Halves<8> Fragment;

// c[16, 8] += a[16, 16] b[16, 8], where `column` is the lane's share of a chunk, and `step` is 0 or 1.
DEVICE void mma_step(float (&c)[4], const Fragment& a, const Halves<8>& column, int step) {
    mma(c, a.pair[0], a.pair[1], a.pair[2], a.pair[3], column.pair[2 * step], column.pair[2 * step + 1]);
}

// Weight matrices and embeddings are uploaded in fragment order (layout.py): [tiles of 16 rows, steps, lanes, 8]. Rows
// 2n and 2n + 1 of a tile are the fragment's rows n and n + 8. Zeros pad the inputs to a multiple of TILE_INPUTS.
constexpr int TILE_ROWS = 16, TILE_INPUTS = 64, STEP_HALVES = 32 * 8;

DEVICE int halves_in_tile(int inputs) { return ceil_div(inputs, TILE_INPUTS) * TILE_INPUTS * TILE_ROWS; }

// Butterfly reductions over each run of LANES neighbouring lanes. Every lane of a run gets the result.
template <int LANES, class T> DEVICE T sum_over(T value) {
    UNROLL for (int flip = LANES / 2; flip; flip /= 2) value += shuffle_xor(value, flip);
    return value;
}

template <int LANES, class T> DEVICE T largest_over(T value) {
    UNROLL for (int flip = LANES / 2; flip; flip /= 2) value = larger(value, shuffle_xor(value, flip));
    return value;
}
