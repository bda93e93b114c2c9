// The names of the kernels' primitives.cuh, and the few of CUDA's own that they use, on the emulated GPU.

#define DEVICE inline
#define KERNEL(threads, resident) void

template <class To, class From> static To bits_as(From from) {
    To to = {};
    memcpy(&to, &from, std::min(sizeof to, sizeof from));
    return to;
}

template <class T> struct Span {
    Int address, size;

    explicit operator bool() const { return address; }
    template <class Value = T> Value& place(Int at, Access access) const {
        return *(Value*)reach(address, size, sizeof(T), at, sizeof(Value), access);
    }
    template <class Value = T> Value load(Int at) const { return place<Value>(at, READ); }
    template <class Value = T> void store(Int at, Value value) const { place<Value>(at, WRITE) = value; }
    Span from(Int first) const { return {address + first * (Int)sizeof(T), size - first}; }
    void prefetch(Int at) const { place(at, LOOK); }
};

template <class T> Span<T> shared(int first_byte, int size) { return {FIRST_ADDRESS + SHARED_SLOT * SLOT_BYTES + first_byte, size}; }

static bool in_bf16;

static float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
static unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
static float to_float(half value) { return widened[value]; }

static half narrow(float value) {
    const unsigned bits = __float_as_uint(value);
    if (!in_bf16) return bits_as<half>((_Float16)value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

extern "C" void start(int bf16, unsigned seed) {
    in_bf16 = bf16, shuffler.seed(seed);
    for (unsigned bits = 0; bits < 1 << 16; bits++) widened[bits] = bf16 ? __uint_as_float(bits << 16) : (float)bits_as<_Float16>(bits);
}

static unsigned pack(float low, float high) { return narrow(low) | (unsigned)narrow(high) << 16; }
static float fast_exp2(float x) { return exp2f(x); }
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static int __clz(unsigned bits) { return __builtin_clz(bits); }

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
    const unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

static void __syncthreads() { pause_at(AT_BARRIER); }

static void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    Fiber& fiber = own_fiber();
    fiber.sums = c, fiber.a[0] = a0, fiber.a[1] = a1, fiber.a[2] = a2, fiber.a[3] = a3, fiber.b[0] = b0, fiber.b[1] = b1;
    pause_at(AT_PRODUCT);
}

struct Eight { char bytes[16]; };

static void load_transposed(unsigned (&pairs)[4], Span<half> source, int at) {
    memcpy(own_fiber().a, source.place<Eight>(at, READ).bytes, 16);
    memcpy(pairs, pause_at(AT_TRANSPOSE).a, 16);
}

template <class T> T shuffle_xor(T value, int flip) {
    own_fiber().value = bits_as<unsigned long long>(value), own_fiber().flip = flip;
    return bits_as<T>(pause_at(AT_SHUFFLE).value);
}

static unsigned ballot(bool condition) {
    own_fiber().value = condition;
    return pause_at(AT_BALLOT).value;
}

static int atomic_increment(Span<int> counters, int at) { return counters.place(at, WRITE)++; }
static void atomic_or(Span<unsigned> words, int at, unsigned bits) { words.place(at, WRITE) |= bits; }

static bool last_to_arrive(Span<unsigned> counters, Int at, unsigned expected) {
    __syncthreads();
    if (threadIdx.x == 0) {
        unsigned& counter = counters.place(at, LOOK);
        require(own_fiber().waited && counter < expected, "a counter of arrivals that did not start at 0");
        arrived_at[block_number] = (Int)&counter;
        counter = (counter + 1) % expected, arrived_last = counter == 0;
    }
    __syncthreads();
    return arrived_last;
}

// The target is spoilt at once, and gets its values only when it is waited for.
static void copy_async(Span<half> target, int to, Span<half> source, unsigned from, bool present) {
    char* bytes = target.place<Eight>(to, WRITE).bytes;
    memset(bytes, 0xff, 16);
    own_fiber().copies.push_back({bytes, present ? source.place<Eight>(from, READ).bytes : nullptr, own_fiber().groups});
}

static void commit_copies() { own_fiber().groups++; }

template <int PENDING> void wait_for_copies() {
    std::vector<Copy>& copies = own_fiber().copies;
    for (; !copies.empty() && copies[0].group < own_fiber().groups - PENDING; copies.erase(copies.begin()))
        copies[0].source ? memcpy(copies[0].target, copies[0].source, 16) : memset(copies[0].target, 0, 16);
}

static void launch_dependents() {}
static void wait_for_dependencies() { own_fiber().waited = true; }

// What the double of the driver needs of a kernel: the function that its symbol names, and a way to call it.
struct Entry { void* function; void (*body)(const void*); Int argument_bytes; };

template <auto FUNCTION, class Argument> Entry entry(void (*)(Argument)) {
    return {(void*)FUNCTION, [](const void* given) { FUNCTION(bits_as<Argument>(*(const Argument*)given)); }, sizeof(Argument)};
}
