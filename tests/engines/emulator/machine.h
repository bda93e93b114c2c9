// A GPU on one x86-64 core. Each thread of a block is a fiber, which runs until it must wait for others.
// Blocks, and the warps within a block, run in shuffled order.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

typedef long long Int;
typedef unsigned short half;

struct Index { int x, y, z; };
static Index threadIdx, blockIdx;

enum State { READY, AT_SHUFFLE, AT_BALLOT, AT_PRODUCT, AT_TRANSPOSE, AT_BARRIER, DONE };
struct Copy { char* target; const char* source; int group; };  // no source means zeros
struct Fiber {
    void* stack;
    State state;
    bool waited;
    unsigned long long value;
    int flip, groups;
    float* sums;
    unsigned a[4], b[2];
    std::vector<Copy> copies;
};

constexpr int MOST_THREADS = 512, STACK_BYTES = 1 << 16;
static Fiber fibers[MOST_THREADS];
alignas(64) static char stacks[MOST_THREADS][STACK_BYTES + 64];  // the extra line spreads them over the cache
static void* scheduler;
static const char* fault_found;
static std::mt19937 shuffler;
static float widened[1 << 16];  // every half's value, in the precision under test

extern "C" void switch_stacks(void** from, void* to);
asm(".text\n.local switch_stacks\nswitch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax");

static Fiber& own_fiber() { return fibers[threadIdx.x]; }

static Fiber& pause_at(State state) {
    Fiber& fiber = own_fiber();
    fiber.state = state;
    switch_stacks(&fiber.stack, scheduler);
    return fiber;
}

static void require(bool condition, const char* fault) {
    if (!condition) fault_found = fault, pause_at(DONE);
}

// mma.m16n8k16, by the PTX manual's tables of which lane holds what.
__attribute__((optimize("O3"))) static void multiply_warp(Fiber* lanes) {
    float a[16][16], b[16][8], c[16][8];
    for (int lane = 0; lane < 32; lane++) {
        const int group = lane / 4, first = lane % 4 * 2;
        for (int i = 0; i < 8; i++) a[group + i / 2 % 2 * 8][first + i % 2 + i / 4 * 8] = widened[half(lanes[lane].a[i / 2] >> i % 2 * 16)];
        for (int i = 0; i < 4; i++) b[first + i % 2 + i / 2 * 8][group] = widened[half(lanes[lane].b[i / 2] >> i % 2 * 16)];
        for (int i = 0; i < 4; i++) c[group + i / 2 * 8][first + i % 2] = lanes[lane].sums[i];
    }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            for (int column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) lanes[lane].sums[i] = c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

// ldmatrix.x4.trans, where each lane has brought one row.
static void transpose_warp(Fiber* lanes) {
    half rows[32][8];
    for (int lane = 0; lane < 32; lane++) memcpy(rows[lane], lanes[lane].a, 16);
    for (int lane = 0; lane < 32; lane++)
        for (int matrix = 0, row = lane % 4 * 2; matrix < 4; matrix++, row += 8)
            lanes[lane].a[matrix] = rows[row][lane / 4] | (unsigned)rows[row + 1][lane / 4] << 16;
}

static void exchange(Fiber* lanes) {
    if (lanes->state == AT_TRANSPOSE) return transpose_warp(lanes);
    if (lanes->state == AT_PRODUCT) return multiply_warp(lanes);
    unsigned long long values[32], votes = 0;
    for (int lane = 0; lane < 32; lane++) values[lane] = lanes[lane].value, votes |= (lanes[lane].value & 1) << lane;
    for (int lane = 0; lane < 32; lane++) lanes[lane].value = lanes->state == AT_BALLOT ? votes : values[lane ^ lanes[lane].flip];
}

// Until each of its lanes has ended or is at a barrier.
static void run_warp(int first) {
    Fiber* lanes = fibers + first;
    for (const int order = shuffler() % 32;;) {
        int exchanging = 0, alike = 0;
        for (int i = 0; i < 32 && !fault_found; i++) {
            const int lane = i ^ order;
            if (lanes[lane].state == READY) threadIdx.x = first + lane, switch_stacks(&scheduler, lanes[lane].stack);
        }
        for (int lane = 0; lane < 32; lane++) exchanging += lanes[lane].state < AT_BARRIER, alike += lanes[lane].state == lanes->state;
        if (fault_found || !exchanging) return;
        if (alike < 32) return void(fault_found = "part of a warp missed a shuffle or a product");
        exchange(lanes);
        for (int lane = 0; lane < 32; lane++) lanes[lane].state = READY;
    }
}

static void (*kernel_body)(const void*);
static const void* kernel_argument;

static void run_thread() {
    kernel_body(kernel_argument);
    require(own_fiber().waited, "a thread ended without waiting for the kernel before");
    pause_at(DONE);
}

static void run_block(int threads) {
    for (int i = 0; i < threads; i++) {
        void** frame = (void**)(stacks[i] + STACK_BYTES) - 8;  // six registers, then where to go on
        frame[6] = (void*)run_thread;
        fibers[i].stack = frame, fibers[i].state = READY, fibers[i].waited = false, fibers[i].groups = 0;
        fibers[i].copies.clear();
    }
    int warps[MOST_THREADS / 32];
    std::iota(warps, warps + threads / 32, 0);
    for (bool more = true; more && !fault_found;) {
        std::shuffle(warps, warps + threads / 32, shuffler);
        for (int i = 0; i < threads / 32; i++) run_warp(warps[i] * 32);
        more = false;
        for (int i = 0; i < threads; i++)
            if (fibers[i].state == AT_BARRIER) fibers[i].state = READY, more = true;
    }
}
