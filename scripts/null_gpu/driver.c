/* A CUDA driver, runtime and cuBLAS that compute nothing. CONTRIBUTING.md says what it can show.
 *
 * Device memory is host memory and copies are real. Kernels are counted, never run.
 * Calls that CUDA forbids during stream capture fail here too.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* counters.py has the same names in the same order. The last three count what is held now. */
enum { LAUNCHES, REPLAYS, REPLAYED, WAITS, COPIES, UP_BYTES, DOWN_BYTES, ALLOCATIONS, CAPTURES, FAULTS, FP32_PRODUCTS,
       DEVICE_BYTES, PINNED_BYTES, GRAPHS, COUNTERS };
enum { GLOBAL_MODE = 0, FP32 = 0, OUT_OF_MEMORY = 2 };
enum { TO_DEVICE = 1, TO_HOST = 2, ON_DEVICE = 3, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901, NOT_FOUND = 500 };

long null_gpu_counters[COUNTERS];
#define COUNT(counter, amount) __sync_fetch_and_add(&null_gpu_counters[counter], amount)

typedef struct { long nodes, fp32_products; int mode, spoilt; } Graph;
static __thread Graph *capturing;
static Graph *open_capture; /* on any thread. The product makes one at a time */
static FILE *trace;

void null_gpu_trace(const char *path) {
    if (trace) fclose(trace);
    trace = path ? fopen(path, "w") : NULL;
}

static void note(const char *kind, const char *what, long size) {
    if (trace) fprintf(trace, "%s%s\t%s\t%ld\n", capturing ? "captured " : "", kind, what, size);
}

static int launch(const char *name) {
    note("kernel", name, 0);
    if (capturing) capturing->nodes++; else COUNT(LAUNCHES, 1);
    return 0;
}

static int product(const char *name, int type) { /* with TF32 off, only fp32 misses the tensor cores */
    if (type == FP32 && capturing) capturing->fp32_products++;
    else if (type == FP32) COUNT(FP32_PRODUCTS, 1);
    return launch(name);
}

static int fault(const char *what) {
    fprintf(stderr, "null GPU: %s\n", what);
    COUNT(FAULTS, 1);
    if (open_capture) open_capture->spoilt = 1;
    return CAPTURE_UNSUPPORTED;
}

static int wait_for_device(const char *name) {
    if (capturing) return fault("a wait during capture");
    note("wait", name, 0);
    COUNT(WAITS, 1);
    return 0;
}

static int wait_for_every_stream(const char *name) {
    return open_capture ? fault("a wait for the whole device during capture") : wait_for_device(name);
}

/* Stricter than CUDA, which lets the capturing thread allocate in relaxed mode. */
static int memory_is_frozen(void) { return capturing || (open_capture && open_capture->mode == GLOBAL_MODE); }

/* Memory */

static struct { char *start; size_t size; int pinned; } blocks[1 << 16];
static int block_count;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int allocate(void **address, size_t size, int pinned) {
    if (memory_is_frozen()) return fault("an allocation during capture");
    char *raw = block_count < 1 << 16 ? calloc(size + 512, 1) : NULL;
    if (!raw) return OUT_OF_MEMORY;
    char *start = (char *)(((uintptr_t)raw + 511) & ~(uintptr_t)255);
    ((char **)start)[-1] = raw;
    pthread_mutex_lock(&blocks_lock);
    int index = block_count++;
    blocks[index].start = *address = start, blocks[index].size = size, blocks[index].pinned = pinned;
    pthread_mutex_unlock(&blocks_lock);
    COUNT(ALLOCATIONS, 1), COUNT(pinned ? PINNED_BYTES : DEVICE_BYTES, size);
    note("allocate", pinned ? "pinned" : "device", size);
    return 0;
}

static int find(const char *address) { /* with the lock held */
    for (int i = block_count - 1; i >= 0; i--)
        if (address >= blocks[i].start && address < blocks[i].start + (blocks[i].size ?: 1)) return i;
    return -1;
}

static int release(void *address) {
    if (memory_is_frozen()) return fault("a free during capture");
    pthread_mutex_lock(&blocks_lock);
    int index = find(address);
    if (index >= 0) {
        COUNT(blocks[index].pinned ? PINNED_BYTES : DEVICE_BYTES, -blocks[index].size);
        free(((char **)blocks[index].start)[-1]);
        blocks[index] = blocks[--block_count];
    }
    pthread_mutex_unlock(&blocks_lock);
    return index < 0 && address ? fault("a free of memory that is not allocated") : 0;
}

static int on_device(const void *address) {
    pthread_mutex_lock(&blocks_lock);
    int index = find(address), found = index >= 0 && !blocks[index].pinned;
    pthread_mutex_unlock(&blocks_lock);
    return found;
}

static int copy(void *to, const void *from, size_t size, int kind) {
    if (kind > ON_DEVICE) kind = on_device(from) ? (on_device(to) ? ON_DEVICE : TO_HOST) : TO_DEVICE;
    note("copy", kind == TO_DEVICE ? "up" : kind == TO_HOST ? "down" : "on device", size);
    if (capturing) {
        capturing->nodes++;
        if (kind != ON_DEVICE) fault("a captured copy touches host memory, which a replay will find changed");
        return 0;
    }
    COUNT(COPIES, 1);
    if (kind == TO_DEVICE) COUNT(UP_BYTES, size);
    if (kind == TO_HOST) COUNT(DOWN_BYTES, size);
    if (kind != ON_DEVICE) memmove(to, from, size); /* the device's own work takes no host time */
    return 0;
}

/* Graphs */

static int begin_capture(int mode) {
    open_capture = capturing = calloc(1, sizeof(Graph));
    capturing->mode = mode;
    return 0;
}
static int end_capture(Graph **graph) {
    *graph = capturing;
    open_capture = capturing = NULL;
    COUNT(CAPTURES, 1);
    return (*graph)->spoilt ? CAPTURE_INVALIDATED : 0;
}
static int instantiate(Graph **ready, Graph *graph) { *ready = graph; COUNT(GRAPHS, 1); return 0; }
static int replay(Graph *graph) {
    note("replay", "graph", graph->nodes);
    if (capturing) return fault("a graph launch during capture");
    COUNT(REPLAYS, 1), COUNT(REPLAYED, graph->nodes), COUNT(FP32_PRODUCTS, graph->fp32_products);
    return 0;
}

/* The runtime's kernel table, for names in the trace */

static struct { const void *stub; const char *name; } kernels[1 << 17];
static int slot(const void *stub) {
    int i = ((uintptr_t)stub >> 4) & 0x1ffff;
    while (kernels[i].stub && kernels[i].stub != stub) i = (i + 1) & 0x1ffff;
    return i;
}
static int launch_stub(const void *stub) { const char *name = kernels[slot(stub)].name; return launch(name ? name : "?"); }

#define NOTHING(name) int name() { return 0; }
#define HANDLE(name) int name(void **handle) { *handle = malloc(64); return 0; }
#define GIVES(name, value) int name(int *out) { *out = value; return 0; }
#define KERNEL(name) int name() { return launch(#name); }
#define WAIT(name) int name() { return wait_for_device(#name); }

static int attribute(int which) { /* an H100; the runtime and the driver number these alike */
    switch (which) {
    case 1: case 2: case 3: return 1024;
    case 4: return 64;
    case 5: return 2147483647;
    case 6: case 7: return 65535;
    case 8: return 49152;
    case 10: return 32;
    case 16: return 132;
    case 39: return 2048;
    case 75: return 9;
    case 76: return 0;
    case 81: return 233472;
    case 97: return 232448;
    default: return 1;
    }
}

/* Runtime API */

void **__cudaRegisterFatBinary(void *binary) { return calloc(1, 8); }
void __cudaRegisterFunction(void **binary, const void *stub, char *device, const char *name) {
    int i = slot(stub);
    kernels[i].stub = stub, kernels[i].name = name;
}
int __cudaGetKernel(const void **kernel, const void *stub) { *kernel = stub; return 0; }
int __cudaLaunchKernel(const void *stub) { return launch_stub(stub); }
int cudaLaunchKernel(const void *stub) { return launch_stub(stub); }
int cudaLaunchCooperativeKernel(const void *stub) { return launch_stub(stub); }
int cudaLaunchKernelExC(const void *config, const void *stub) { return launch_stub(stub); }
int cudaGetDeviceProperties(char *out, int device) { /* byte offsets into CUDA 13's cudaDeviceProp */
    static const int ints[][2] = {{308, 10}, {320, 1}, {324, 2}, {328, 3}, {332, 4}, {336, 5}, {340, 6},
                                  {344, 7}, {360, 75}, {364, 76}, {384, 16}, {604, 39}, {296, 8}, {624, 81}, {672, 97}};
    memset(out, 0, 1008);
    strcpy(out, "Null GPU");
    *(size_t *)(out + 288) = 80ul << 30;
    for (size_t i = 0; i < sizeof ints / sizeof *ints; i++) *(int *)(out + ints[i][0]) = attribute(ints[i][1]);
    return 0;
}
int cudaDeviceGetAttribute(int *out, int which, int device) { *out = attribute(which); return 0; }
int cudaMalloc(void **address, size_t size) { return allocate(address, size, 0); }
int cudaMallocHost(void **address, size_t size) { return allocate(address, size, 1); }
int cudaHostAlloc(void **address, size_t size) { return allocate(address, size, 1); }
int cudaFree(void *address) { return release(address); }
int cudaFreeHost(void *address) { return release(address); }
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return copy(to, from, size, kind); }
int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    return copy(to, from, size, kind) ?: wait_for_device("cudaMemcpy");
}
int cudaMemGetInfo(size_t *unused, size_t *total) { *total = 80ul << 30; *unused = *total - null_gpu_counters[DEVICE_BYTES]; return 0; }
int cudaStreamBeginCapture(void *stream, int mode) { return begin_capture(mode); }
int cudaStreamEndCapture(void *stream, Graph **graph) { return end_capture(graph); }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing != NULL; return 0; }
int cudaGraphInstantiate(Graph **ready, Graph *graph) { return instantiate(ready, graph); }
int cudaGraphExecDestroy() { COUNT(GRAPHS, -1); return 0; }
int cudaGraphLaunch(Graph *graph) { return replay(graph); }
const char *cudaGetErrorString(int error) { return "refused by null GPU"; }
const char *cudaGetErrorName(int error) { return "null GPU"; }
GIVES(cudaGetDevice, 0) GIVES(cudaGetDeviceCount, 1) GIVES(cudaDriverGetVersion, 13000) GIVES(cudaRuntimeGetVersion, 13000)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
HANDLE(cudaStreamCreate) HANDLE(cudaStreamCreateWithFlags) HANDLE(cudaStreamCreateWithPriority)
HANDLE(cudaEventCreate) HANDLE(cudaEventCreateWithFlags)
int cudaDeviceSynchronize() { return wait_for_every_stream("cudaDeviceSynchronize"); }
WAIT(cudaStreamSynchronize) WAIT(cudaEventSynchronize)
KERNEL(cudaMemset) KERNEL(cudaMemsetAsync) KERNEL(cudaMemset2DAsync) KERNEL(cudaMemcpy2DAsync)
NOTHING(__cudaPushCallConfiguration) NOTHING(__cudaPopCallConfiguration) NOTHING(__cudaRegisterFatBinaryEnd)
NOTHING(__cudaRegisterVar) NOTHING(__cudaUnregisterFatBinary) NOTHING(cudaSetDevice) NOTHING(cudaGetLastError)
NOTHING(cudaPeekAtLastError) NOTHING(cudaEventDestroy) NOTHING(cudaEventRecord) NOTHING(cudaEventRecordWithFlags)
NOTHING(cudaEventQuery) NOTHING(cudaStreamQuery) NOTHING(cudaStreamDestroy) NOTHING(cudaStreamWaitEvent)
NOTHING(cudaGraphDestroy) NOTHING(cudaFuncSetAttribute) NOTHING(cudaFuncGetAttributes)

/* cuBLAS */

HANDLE(cublasCreate_v2) HANDLE(cublasLtCreate)
int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return 0; }
NOTHING(cublasDestroy_v2) NOTHING(cublasLtDestroy) NOTHING(cublasSetMathMode) NOTHING(cublasSetStream_v2)
#define SGEMM(name) int name() { return product(#name, FP32); }
#define GEMM(name) \
    int name(void *handle, int a, int b, int m, int n, int k, void *alpha, void *left, int type) { \
        return product(#name, type); \
    }
SGEMM(cublasSgemm_v2) SGEMM(cublasSgemmBatched) SGEMM(cublasSgemmStridedBatched)
GEMM(cublasGemmEx) GEMM(cublasGemmBatchedEx) GEMM(cublasGemmStridedBatchedEx)
KERNEL(cublasSgeam) KERNEL(cublasLtMatmul) KERNEL(cublasScopy_v2) KERNEL(cublasSscal_v2)

/* Driver API */

static char context[8];
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *out, int which, int device) { *out = attribute(which); return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Null GPU"); return 0; }
int cuDevicePrimaryCtxRetain(void **out) { *out = context; return 0; }
int cuCtxGetCurrent(void **out) { *out = context; return 0; }
int cuCtxPopCurrent_v2(void **out) { if (out) *out = context; return 0; }
int cuMemGetInfo_v2(size_t *unused, size_t *total) { return cudaMemGetInfo(unused, total); }
int cuDeviceTotalMem_v2(size_t *total) { *total = 80ul << 30; return 0; }
int cuMemAlloc_v2(void **address, size_t size) { return allocate(address, size, 0); }
int cuMemHostAlloc(void **address, size_t size) { return allocate(address, size, 1); }
int cuMemFree_v2(void *address) { return release(address); }
int cuMemFreeHost(void *address) { return release(address); }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size) { return copy(to, from, size, TO_DEVICE); }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size) { return copy(to, from, size, TO_HOST); }
int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t size) { return copy(to, from, size, ON_DEVICE); }
int cuStreamBeginCapture_v2(void *stream, int mode) { return begin_capture(mode); }
int cuStreamEndCapture(void *stream, Graph **graph) { return end_capture(graph); }
int cuGraphInstantiateWithFlags(Graph **ready, Graph *graph) { return instantiate(ready, graph); }
int cuGraphExecDestroy() { return cudaGraphExecDestroy(); }
int cuGraphLaunch(Graph *graph) { return replay(graph); }
int cuModuleLoadData(void **module, const char *code) {
    if (memory_is_frozen()) return fault("a module loaded during capture");
    *module = malloc(64);
    return memcmp(code, "\177ELF", 4) ? fault("a module that is not machine code") : 0;
}
int cuModuleUnload(void *module) { free(module); return 0; }
int cuModuleGetFunction(const char **function, void *module, const char *name) { *function = strdup(name); return 0; }
typedef struct {
    unsigned grid[3], block[3], shared;
    void *stream;
    const int *attributes;
    unsigned attribute_count;
} LaunchConfig;
int cuLaunchKernelEx(const LaunchConfig *config, const char *function, void **arguments) {
    if (!config->grid[0] || !config->grid[1] || !config->grid[2] || config->grid[1] > 65535 || config->grid[2] > 65535 ||
        config->block[0] > 1024 || config->shared > (unsigned)attribute(97) || !config->stream || !arguments[0])
        return fault("a launch that no card takes");
    return launch(function);
}
GIVES(cuDriverGetVersion, 13000) GIVES(cuDeviceGetCount, 1)
HANDLE(cuStreamCreate) HANDLE(cuEventCreate)
int cuCtxSynchronize() { return wait_for_every_stream("cuCtxSynchronize"); }
WAIT(cuStreamSynchronize) WAIT(cuEventSynchronize)
KERNEL(cuMemsetD8Async) KERNEL(cuMemcpy3DAsync_v2)
NOTHING(cuInit) NOTHING(cuCtxPushCurrent_v2) NOTHING(cuCtxSetCurrent) NOTHING(cuDevicePrimaryCtxRelease_v2)
NOTHING(cuStreamDestroy_v2) NOTHING(cuGraphDestroy) NOTHING(cuEventRecord)
NOTHING(cuFuncSetAttribute) NOTHING(cuEventDestroy_v2) NOTHING(cuStreamWaitEvent)

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    Dl_info self;
    char second[128];
    dladdr(cuGetProcAddress_v2, &self);
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    snprintf(second, sizeof second, "%s_v2", name);
    if (!strcmp(name, "cuGraphInstantiate")) name = "cuGraphInstantiateWithFlags";
    *function = dlsym(library, second) ?: dlsym(library, name);
    if (status) *status = *function == NULL;
    return *function ? 0 : NOT_FOUND;
}

/* Called by the stubs that `run` writes for every other imported function. */
int null_gpu_missing(const char *name) {
    fprintf(stderr, "null GPU: %s is not implemented: add it to driver.c\n", name);
    abort();
}
