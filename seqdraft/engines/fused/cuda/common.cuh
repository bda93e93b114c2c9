// Small pieces that every family of kernels uses.
//
// The order of every sum depends on the model alone, never on how many tokens there are or where they lie. So a token's
// scores are the same bit for bit in any block, tree or batch. That needs --fmad=false, or the compiler would fuse the
// same expression differently in different kernels.
//
// A kernel takes one struct, which launches.py packs field by field.

#define UNROLL _Pragma("unroll")
#define PLAIN_KERNEL(threads) template <int = 0> KERNEL(threads)  // a template is compiled only when it is asked for

constexpr float LOWEST = -3e38f;

template <int COUNT> struct alignas(COUNT < 8 ? 2 * COUNT : 16) Halves { unsigned pair[COUNT / 2]; };
struct alignas(16) Floats { float at[4]; };
struct alignas(16) Ints { int at[4]; };

template <class T> DEVICE T smaller(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T larger(T a, T b) { return a > b ? a : b; }
DEVICE int parts(int total, int each) { return (total + each - 1) / each; }

DEVICE unsigned pack(float low, float high) { return narrow(low) | (unsigned)narrow(high) << 16; }

DEVICE Halves<4> narrow_four(Floats values, float scale) {
    return {{pack(values.at[0] * scale, values.at[1] * scale), pack(values.at[2] * scale, values.at[3] * scale)}};
}

// `multiply` gives each group of 4 lanes a row of `a` and a column of `b`, and each lane a quarter of their inputs.
DEVICE int thread() { return threadIdx.x; }
DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int group() { return threadIdx.x % 32 / 4; }
DEVICE int quarter() { return threadIdx.x % 4; }

// c[16, 8] += a[16, 32] b[32, 8]. Each lane gives 8 neighbouring inputs of row `group`, row `group + 8` and column
// `group`. That is not the manual's order of inputs, but it is the same on both sides, and it takes one load.
DEVICE void multiply_32(float (&c)[4], const Halves<8>& top, const Halves<8>& bottom, const Halves<8>& column) {
    multiply(c, top.pair[0], bottom.pair[0], top.pair[1], bottom.pair[1], column.pair[0], column.pair[1]);
    multiply(c, top.pair[2], bottom.pair[2], top.pair[3], bottom.pair[3], column.pair[2], column.pair[3]);
}

template <int LANES, class T> DEVICE T sum_over(T value) {
    UNROLL for (int flip = LANES / 2; flip; flip /= 2) value += from_lane(value, flip);
    return value;
}

template <int LANES, class T> DEVICE T largest_over(T value) {
    UNROLL for (int flip = LANES / 2; flip; flip /= 2) value = larger(value, from_lane(value, flip));
    return value;
}
