// A kernel that is sound, unless it is asked for one of the faults that the emulator is there to catch.

enum Fault { NONE, OUTSIDE, MISALIGNED, EARLY_READ, EARLY_WRITE, NO_WAIT, BLOCK_RACE, NO_BARRIER, UNSET_SHARED, PART_OF_A_WARP, NO_COPY_WAIT };

struct Planted {
    Span<float> input, output;  // 64 values for each block
    int fault;
};

// Each block turns its values round.
PLAIN_KERNEL(64) planted(Planted a) {
    const int at = blockIdx.x * 64 + thread();
    const auto values = shared<float>(0, 64);
    if (a.fault == EARLY_READ) a.input.load(at);
    if (a.fault == EARLY_WRITE) a.output.store(at, 0.f);
    if (a.fault == NO_WAIT) return;
    wait_for_dependencies();
    if (a.fault == OUTSIDE) a.input.load(at + 1);
    if (a.fault == MISALIGNED) a.input.load<Floats>(1);
    if (a.fault == BLOCK_RACE) a.output.load(thread());
    if (a.fault == PART_OF_A_WARP && lane() < 16) shuffle_xor(at, 1);
    if (a.fault != UNSET_SHARED && thread() % 4 == 0)
        copy_async(shared<half>(0, 128), 2 * thread(), Span<half>{a.input.address, 2 * a.input.size}, 2 * at, true);
    commit_copies();
    if (a.fault != NO_COPY_WAIT) wait_for_copies<0>();
    if (a.fault != NO_BARRIER) __syncthreads();
    a.output.store(at, values.load(63 - thread()));
}
