// The GPU intrinsics that the kernels use, for compute capability 8.0 and later. The tests' emulator defines the same
// names on a CPU.
#define DEVICE __device__ __forceinline__
// The compiler limits a kernel's registers so that `resident` of its blocks fit on one multiprocessor.
#define KERNEL(threads, resident) __global__ __launch_bounds__(threads, resident) void

typedef long long Int;
typedef unsigned short half;  // fp16, or bf16 where BF16 is defined

// An array in global or shared memory. Only the emulator reads its size, to check every access.
// The address must never be `__restrict__`: the compiler could then move a load above `wait_for_dependencies`.
template <class T> struct Span {
    T* address;
    Int size;

    DEVICE explicit operator bool() const { return address != nullptr; }
    template <class Value = T> DEVICE Value load(Int at) const { return *(const Value*)(address + at); }
    template <class Value = T> DEVICE void store(Int at, Value value) const { *(Value*)(address + at) = value; }
    DEVICE Span from(Int first) const { return {address + first, size - first}; }
    DEVICE void prefetch(Int at) const { asm volatile("prefetch.global.L2 [%0];" ::"l"(address + at)); }
};

template <class T> DEVICE Span<T> shared(int first_byte, int size) {
    extern __shared__ __align__(16) char shared_memory[];
    return {(T*)(shared_memory + first_byte), size};
}

#ifdef BF16
#define HALF "bf16"
DEVICE float to_float(half value) { return __uint_as_float((unsigned)value << 16); }
#else
#define HALF "f16"
DEVICE float to_float(half value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
}
#endif

// Round two values to half precision, side by side in one register.
DEVICE unsigned pack(float low, float high) {
    unsigned rounded;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(rounded) : "f"(high), "f"(low));
    return rounded;
}

DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// c[16, 8] += a[16, 16] b[16, 8] on tensor cores, spread over a warp as the PTX manual lays out mma.m16n8k16.
DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// ldmatrix: four 8 x 8 matrices from shared memory, transposed. Lane n names row n % 8 of matrix n / 8, and receives
// rows `2 * (n % 4)` and the next of each matrix's column n / 4.
DEVICE void load_transposed(unsigned (&pairs)[4], Span<half> source, int at) {
    const unsigned address = __cvta_generic_to_shared(source.address + at);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
}

// The whole warp must execute a shuffle or a ballot together.
template <class T> DEVICE T shuffle_xor(T value, int flip) { return __shfl_xor_sync(0xffffffff, value, flip); }
DEVICE unsigned ballot(bool condition) { return __ballot_sync(0xffffffff, condition); }

// Atomic, in shared memory.
DEVICE int atomic_increment(Span<int> counters, int at) { return atomicAdd(counters.address + at, 1); }
DEVICE void atomic_or(Span<unsigned> words, int at, unsigned bits) { atomicOr(words.address + at, bits); }

// Whether this block is the last of `expected` to get here. The last block sees all writes that the others made before
// they arrived, and leaves the counter at 0 for the next launch.
DEVICE bool last_to_arrive(Span<unsigned> counters, Int at, unsigned expected) {
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counters.address + at, expected - 1) == expected - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

// Start copying 8 values from global to shared memory. If `present` is false, zeros are written instead.
// The source's address is worked out here in one instruction, where the compiler would spend four.
DEVICE void copy_async(Span<half> target, int to, Span<half> source, unsigned from, bool present) {
    const unsigned address = __cvta_generic_to_shared(target.address + to);
    asm volatile("{ .reg .pred absent; .reg .u64 source; setp.eq.u32 absent, %3, 0; mad.wide.u32 source, %2, 2, %1;"
                 "cp.async.cg.shared.global [%0], [source], 16, absent; }"
                 :: "r"(address), "l"(source.address), "r"(from), "r"((unsigned)present) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Programmatic dependent launch. From compute capability 9.0, a kernel starts while earlier kernels still run,
// and reads its weights meanwhile. Before `wait_for_dependencies`, a kernel must not write global memory, nor read
// any that another kernel of the same plan writes. Every block must call `wait_for_dependencies`.
#if __CUDA_ARCH__ >= 900
DEVICE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void wait_for_dependencies() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
DEVICE void launch_dependents() {}
DEVICE void wait_for_dependencies() {}
#endif
