/* What each vendor's API is made to look like, as in runtime/gpu/driver.py. A library holds one vendor's file.
 *
 * Its `tw_driver` starts as zeros, and serves one thread at a time. It has the fields `status` and `error`,
 * which keep the first failure. From then on the driver only tidies up, so steps need no tests between them.
 * Its work has finished whenever a function returns, unless a batch says otherwise.
 */
#include <inttypes.h>
#include <stdbool.h>

#ifdef _WIN32
#define TW_GPU_FREE_LOCK SRWLOCK_INIT
#else
#define TW_GPU_FREE_LOCK PTHREAD_MUTEX_INITIALIZER
#endif

#define TW_GPU_MOST_ARGUMENTS 512 /* CUDA and HIP take 4,096 bytes of them */

typedef struct tw_gpu_kernel {
    const char *name;
    const unsigned char *image; /* with a zero after it */
    unsigned threads[3], shared_bytes, warp;
    bool overlaps;
} tw_gpu_kernel;

/* A kernel on some buffers, whose numbers are in `tw_gpu_operands`. */
typedef struct tw_gpu_template {
    int kernel, first_operand, buffers, sizes;
    int64_t grid[3]; /* the one that every run asks for, or else a single block */
} tw_gpu_template;

typedef struct tw_gpu_limits {
    char name[256], arch[32];
    int64_t warp, threads, block[3], grid[3], shared_bytes, arguments;
    bool float64;
} tw_gpu_limits;

typedef struct tw_gpu_function {
    void *module, *entry;
} tw_gpu_function;

/* Launches lie back to back. They have no padding, so equal bytes mean equal work. */
typedef struct tw_gpu_launch {
    const tw_gpu_kernel *kernel;
    void *entry;
    int64_t grid[3], buffers, count;
    int64_t arguments[]; /* the buffers, and then the sizes */
} tw_gpu_launch;

typedef struct tw_gpu_copy {
    void *buffer, *host;
    size_t bytes; /* from the buffer's start: 1 or more */
    bool on_gpu;  /* then `host` is an address on the device, which only CUDA and ROCm have */
} tw_gpu_copy;

/* The first `writes` of the copies, then the launches, and then the other copies, which are reads. */
typedef struct tw_gpu_batch {
    const tw_gpu_copy *copies;
    size_t writes, copy_count;
    char *launches;
    size_t launch_bytes;
    void **stream;       /* points to the caller's, or is null for the driver's own */
    bool leaves_running; /* it is not waited for, unless it fails */
} tw_gpu_batch;

#define TW_GPU_EACH_LAUNCH(x, batch) \
    for (tw_gpu_launch *x = (void *)(batch)->launches; \
        (uintptr_t)x - (uintptr_t)(batch)->launches < (batch)->launch_bytes; x = (void *)(x->arguments + x->count))

typedef struct tw_driver tw_driver;

static void tw_driver_open(tw_driver *d, int ordinal, tw_gpu_limits *limits);
static void tw_driver_close(tw_driver *d); /* even after a failure to open */

/* Point this thread at the device, and afterwards leave it as other libraries had it. All that follows
 * comes between the two. Entering may fail, and leaving follows it even then. */
static void tw_driver_enter(tw_driver *d);
static void tw_driver_leave(tw_driver *d);

static void tw_driver_load(tw_driver *d, const tw_gpu_kernel *kernel, tw_gpu_function *function);
static void tw_driver_unload(tw_driver *d, tw_gpu_function function); /* even one that is half loaded */
static void *tw_driver_allocate(tw_driver *d, size_t bytes);
static void tw_driver_free(tw_driver *d, void *buffer);
static void tw_driver_run(tw_driver *d, const tw_gpu_batch *batch);
static void tw_driver_synchronize(tw_driver *d); /* wait for every stream of the device */

/* ---- What the drivers share */

#define TW_GPU_FAIL(d, ...) ((d)->status = (d)->status ? (d)->status : tw_fail((d)->error, __VA_ARGS__))

#define TW_GPU_NO_MEMORY(d, format, ...) \
    TW_GPU_FAIL(d, TW_OUT_OF_MEMORY, "out of GPU memory (" format "). Destroy other models on this device, " \
        "stop other programs that use it, or use smaller inputs.", __VA_ARGS__)

#define TW_GPU_FAULT(d, format, ...) \
    TW_GPU_FAIL(d, TW_DEVICE_FAILED, "the GPU failed while running a kernel (" format "). Start a new " \
        "process, since the device may be lost to this one. If it happens again, it is a bug in the " \
        "compiler or the driver: please report it.", __VA_ARGS__)

#define TW_GPU_NO_HOST_MEMORY(d) TW_GPU_FAIL(d, TW_OUT_OF_MEMORY, "out of memory. Free some, or use smaller inputs.")

#define TW_GPU_NO_SUCH_DEVICE(d, vendor, ordinal, count) \
    TW_GPU_FAIL(d, TW_NO_DEVICE, "there is no " vendor " device %d. Choose a device_index from 0 to %d.", \
        ordinal, (int)(count) - 1)

/* A vendor's file lists its functions as X(result, name, suffix of the symbol, parameters). */
#define TW_GPU_DECLARE(result, name, suffix, parameters) result(*name) parameters;
#define TW_GPU_FIND(result, name, suffix, parameters) \
    if (!(d->name = (result(*) parameters)tw_gpu_symbol(library, #name suffix))) \
        TW_GPU_FAIL(d, TW_NO_DEVICE, "the GPU's driver lacks %s. Update the driver.", #name suffix);

/* Calls one of them unless something has failed, and gives the status. The file defines tw_driver_check. */
#define TW_GPU_CALL(d, name, ...) ((d)->status ? (d)->status : tw_driver_check(d, #name, (d)->name(__VA_ARGS__)))

/* The first of the libraries that loads. It is never unloaded, since a driver leaves threads and exit
 * handlers behind it. */
static void *tw_gpu_library(const char *const *names) {
    void *library = NULL;
    for (; *names && !library; names++) {
#ifdef _WIN32
        library = LoadLibraryExA(*names, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
#else
        library = dlopen(*names, RTLD_NOW | RTLD_LOCAL);
#endif
    }
    return library;
}

static void (*tw_gpu_symbol(void *library, const char *name))(void) {
#ifdef _WIN32
    return (void (*)(void))GetProcAddress(library, name);
#else
    return (void (*)(void))(uintptr_t)dlsym(library, name);
#endif
}
