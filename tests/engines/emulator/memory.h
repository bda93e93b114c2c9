// The emulated GPU's memory, with a record of which kernel and block last touched each value.

struct Touch { int write_launch, writer, read_launch, reader; };
struct Allocation { char* bytes; Int size; Touch* touches; };  // `touches` by byte, once a kernel has written any

// As the double of the driver hands addresses out. Shared memory takes the last slot.
constexpr Int FIRST_ADDRESS = 1ll << 44, SLOT_BYTES = 1ll << 32;
constexpr int SLOTS = 1 << 14, SHARED_SLOT = SLOTS - 1, SEVERAL = -1;
static Allocation allocations[SLOTS];

static int launch_number, first_running;  // kernels from `first_running` on may not have ended when this one starts
static int block_number;
static std::vector<Int> arrived_at;  // by block: the counter that it has arrived at
static bool arrived_last;

static bool races_with(int block) {
    if (block == block_number) return false;
    return block == SEVERAL || !arrived_last || arrived_at[block] != arrived_at[block_number];
}

static void check_order(Allocation& allocation, Int offset, int bytes, int step, bool writes) {
    const bool waited = own_fiber().waited;
    require(waited || !writes, "a write before the wait");
    if (writes && !allocation.touches) allocation.touches = (Touch*)calloc(allocation.size, sizeof(Touch));
    for (Int at = offset; allocation.touches && at < offset + bytes; at += step) {
        Touch& touch = allocation.touches[at];
        require(waited || touch.write_launch < first_running, "a read of an earlier kernel's output before the wait");
        require(touch.write_launch != launch_number || !races_with(touch.writer), "a race between blocks");
        if (writes) {
            require(touch.read_launch != launch_number || !races_with(touch.reader), "a race between blocks");
            touch.write_launch = launch_number, touch.writer = block_number;
        } else {
            touch.reader = touch.read_launch == launch_number && touch.reader != block_number ? SEVERAL : block_number;
            touch.read_launch = launch_number;
        }
    }
}

enum Access { LOOK, READ, WRITE };

// The host's address for `bytes` at element `at` of an array of `size` elements, each of `step` bytes.
__attribute__((noinline, optimize("O2"))) static char* reach(Int address, Int size, int step, Int at, int bytes, Access access) {
    require(at >= 0 && at * step + bytes <= size * step, "an access outside its array");
    address += at * step - FIRST_ADDRESS;
    require(address >= 0 && address < SLOTS * SLOT_BYTES, "an address that is not the device's");
    Allocation& allocation = allocations[address / SLOT_BYTES];
    const Int offset = address % SLOT_BYTES;
    require(offset + bytes <= allocation.size, "an access outside its allocation");
    require((offset & (std::min(bytes, 16) - 1)) == 0, "a misaligned access");
    if (access != LOOK && address / SLOT_BYTES != SHARED_SLOT) check_order(allocation, offset, bytes, step, access == WRITE);
    return allocation.bytes + offset;
}

extern "C" void place(Int address, char* bytes, Int size) {
    Allocation& allocation = allocations[(address - FIRST_ADDRESS) / SLOT_BYTES];
    free(allocation.touches);
    allocation = {bytes, size, nullptr};
}

// `sizes` is the grid's x, y and z, a block's threads, and its bytes of shared memory. -> the fault, if there was one
extern "C" const char* launch(void (*body)(const void*), const void* argument, const int* sizes, int overlaps) {
    alignas(16) static char shared_bytes[1 << 18];
    kernel_body = body, kernel_argument = argument, fault_found = nullptr;
    launch_number++;
    if (!overlaps) first_running = launch_number;
    allocations[SHARED_SLOT] = {shared_bytes, sizes[4], nullptr};
    std::vector<int> blocks(sizes[0] * sizes[1] * sizes[2]);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), shuffler);
    arrived_at.assign(blocks.size(), 0);
    for (size_t i = 0; i < blocks.size() && !fault_found; i++) {
        block_number = blocks[i], arrived_last = false;
        blockIdx = {block_number % sizes[0], block_number / sizes[0] % sizes[1], block_number / sizes[0] / sizes[1]};
        memset(shared_bytes, 0xff, sizes[4]);  // NaN
        run_block(sizes[3]);
    }
    return fault_found;
}
