/* OpenCL 1.2. The driver compiles each kernel's source as it is loaded. */

#ifdef __linux__
#include <fcntl.h>
#include <sys/file.h>
#endif

enum { /* cl_device_info */
    TW_CL_TYPE = 0x1000,
    TW_CL_THREADS = 0x1004,
    TW_CL_BLOCK = 0x1005,
    TW_CL_PARAMETER_BYTES = 0x1017,
    TW_CL_FLOAT32 = 0x101B,
    TW_CL_SHARED_BYTES = 0x1023,
    TW_CL_AVAILABLE = 0x1027,
    TW_CL_COMPILER_AVAILABLE = 0x1028,
    TW_CL_NAME = 0x102B,
    TW_CL_VENDOR = 0x102C,
    TW_CL_FLOAT64 = 0x1032
};

enum { TW_CL_MOST = 64 }; /* platforms, and devices of each */

#define TW_CL_API(X) \
    X(int, clGetPlatformIDs, "", (unsigned, void **, unsigned *)) \
    X(int, clGetDeviceIDs, "", (void *, uint64_t, unsigned, void **, unsigned *)) \
    X(int, clGetDeviceInfo, "", (void *, unsigned, size_t, void *, size_t *)) \
    X(void *, clCreateContext, "", (const intptr_t *, unsigned, void *const *, void (*)(void), void *, int *)) \
    X(int, clReleaseContext, "", (void *)) \
    X(void *, clCreateCommandQueue, "", (void *, void *, uint64_t, int *)) \
    X(int, clReleaseCommandQueue, "", (void *)) \
    X(void *, clCreateProgramWithSource, "", (void *, unsigned, const char **, const size_t *, int *)) \
    X(int, clBuildProgram, "", (void *, unsigned, void *const *, const char *, void (*)(void), void *)) \
    X(int, clGetProgramBuildInfo, "", (void *, void *, unsigned, size_t, void *, size_t *)) \
    X(int, clReleaseProgram, "", (void *)) \
    X(void *, clCreateKernel, "", (void *, const char *, int *)) \
    X(int, clGetKernelWorkGroupInfo, "", (void *, void *, unsigned, size_t, void *, size_t *)) \
    X(int, clSetKernelArg, "", (void *, unsigned, size_t, const void *)) \
    X(int, clReleaseKernel, "", (void *)) \
    X(void *, clCreateBuffer, "", (void *, uint64_t, size_t, void *, int *)) \
    X(int, clReleaseMemObject, "", (void *)) \
    X(int, clEnqueueWriteBuffer, "", \
        (void *, void *, unsigned, size_t, size_t, const void *, unsigned, void *const *, void **)) \
    X(int, clEnqueueReadBuffer, "", \
        (void *, void *, unsigned, size_t, size_t, void *, unsigned, void *const *, void **)) \
    X(int, clEnqueueNDRangeKernel, "", \
        (void *, void *, unsigned, const size_t *, const size_t *, const size_t *, unsigned, void *const *, void **)) \
    X(int, clWaitForEvents, "", (unsigned, void *const *)) \
    X(int, clReleaseEvent, "", (void *))

struct tw_driver {
    tw_status status;
    tw_error *error;
    TW_CL_API(TW_GPU_DECLARE)
    int result; /* of the latest call that makes something */
    void *platform, *device, *context, *queue;
    const tw_gpu_limits *limits;
    bool is_nvidia;
};

/* Gives what a function makes, or null. */
#define TW_CL_MAKE(d, name, ...) \
    ((d)->status ? NULL : tw_cl_made(d, #name, (d)->name(__VA_ARGS__, &(d)->result)))

static const char *const tw_cl_libraries[] = {
#if defined _WIN32
    "OpenCL.dll",
#elif defined __APPLE__
    "/System/Library/Frameworks/OpenCL.framework/OpenCL",
#else
    "libOpenCL.so.1", "libOpenCL.so",
#endif
    NULL};

#define TW_CL_INSTALL \
    "Install your GPU vendor's OpenCL driver, or PoCL (pocl-opencl-icd) to run on the CPU, and check with clinfo."

static tw_status tw_driver_check(tw_driver *d, const char *call, int result) {
    enum { no_memory = -4, no_resources = -5, no_host_memory = -6, failed_event = -14, bad_queue = -36 };
    enum { bad_buffer_size = -61 };
    if (!result) return TW_OK;
    if (result == no_memory || result == no_host_memory || result == bad_buffer_size)
        return TW_GPU_NO_MEMORY(d, "%s gave error %d", call, result);
    if (result == no_resources || result == failed_event || result == bad_queue)
        return TW_GPU_FAULT(d, "%s gave error %d", call, result);
    return TW_GPU_FAIL(d, TW_DEVICE_FAILED, "OpenCL failed: %s gave error %d. Check the device with clinfo.",
        call, result);
}

static void *tw_cl_made(tw_driver *d, const char *call, void *thing) {
    return tw_driver_check(d, call, d->result) ? NULL : thing;
}

/* A number of 32 or 64 bits, the low ones first. It is 0 if the device does not say. */
static int64_t tw_cl_ask(tw_driver *d, void *device, unsigned question) {
    int64_t value = 0;
    return d->clGetDeviceInfo(device, question, sizeof value, &value, NULL) ? 0 : value;
}

/* Counts the usable devices that are GPUs, or that are not, and picks the one whose count is `ordinal`. */
static int tw_cl_count(tw_driver *d, bool gpus, int count, int ordinal) {
    enum { gpu = 1 << 2 };
    void *platforms[TW_CL_MOST], *devices[TW_CL_MOST];
    unsigned platform_count = 0, device_count = 0;
    if (d->clGetPlatformIDs(TW_CL_MOST, platforms, &platform_count)) return count;
    for (unsigned p = 0; p < platform_count && p < TW_CL_MOST; p++) {
        /* This fails for a driver whose hardware is absent. */
        if (d->clGetDeviceIDs(platforms[p], 0xFFFFFFFF, TW_CL_MOST, devices, &device_count)) continue;
        for (unsigned k = 0; k < device_count && k < TW_CL_MOST; k++) {
            bool usable = tw_cl_ask(d, devices[k], TW_CL_AVAILABLE)
                && tw_cl_ask(d, devices[k], TW_CL_COMPILER_AVAILABLE);
            if (usable && ((tw_cl_ask(d, devices[k], TW_CL_TYPE) & gpu) != 0) == gpus && count++ == ordinal) {
                d->platform = platforms[p];
                d->device = devices[k];
            }
        }
    }
    return count;
}

/* While one thread starts the drivers, Linux's loader and PoCL show any other no device, or crash it. That
 * thread may be in another model's library, so we also lock a file that is this process's own. */
static int tw_cl_choose(tw_driver *d, int ordinal) {
    static tw_lock starting = TW_GPU_FREE_LOCK;
    tw_lock_take(&starting);
#ifdef __linux__
    int file = open("/proc/self/fd", O_RDONLY | O_CLOEXEC);
    while (file >= 0 && flock(file, LOCK_EX) && errno == EINTR) continue;
#endif
    int count = tw_cl_count(d, false, tw_cl_count(d, true, 0, ordinal), ordinal);
#ifdef __linux__
    if (file >= 0) flock(file, LOCK_UN), close(file); /* closing is not enough if a child has a copy */
#endif
    tw_lock_give(&starting);
    return count;
}

static void tw_cl_limits(tw_driver *d, tw_gpu_limits *limits) {
    char vendor[256] = "";
    size_t block[16] = {0};
    TW_GPU_CALL(d, clGetDeviceInfo, d->device, TW_CL_NAME, sizeof limits->name - 1, limits->name, NULL);
    TW_GPU_CALL(d, clGetDeviceInfo, d->device, TW_CL_VENDOR, sizeof vendor - 1, vendor, NULL);
    TW_GPU_CALL(d, clGetDeviceInfo, d->device, TW_CL_BLOCK, sizeof block, block, NULL);
    for (int axis = 0; axis < 3; axis++) {
        limits->block[axis] = (int64_t)block[axis];
        limits->grid[axis] = INT32_MAX; /* OpenCL states no limit */
    }
    limits->warp = 1;
    limits->threads = tw_cl_ask(d, d->device, TW_CL_THREADS);
    limits->shared_bytes = tw_cl_ask(d, d->device, TW_CL_SHARED_BYTES);
    if ((d->is_nvidia = strstr(vendor, "NVIDIA"))) limits->shared_bytes -= 64; /* which keeps a little */
    limits->arguments = tw_cl_ask(d, d->device, TW_CL_PARAMETER_BYTES) / 8;
    limits->float64 = tw_cl_ask(d, d->device, TW_CL_FLOAT64);
    d->limits = limits;
}

static void tw_driver_open(tw_driver *d, int ordinal, tw_gpu_limits *limits) {
    enum { context_platform = 0x1084 };
    void *library = tw_gpu_library(tw_cl_libraries);
    if (!library) {
        TW_GPU_FAIL(d, TW_NO_DEVICE, "cannot load OpenCL (%s). " TW_CL_INSTALL, tw_cl_libraries[0]);
        return;
    }
    TW_CL_API(TW_GPU_FIND)
    if (d->status) return;
    int count = tw_cl_choose(d, ordinal);
    if (!count) TW_GPU_FAIL(d, TW_NO_DEVICE, "OpenCL finds no device. " TW_CL_INSTALL);
    if (!d->device) TW_GPU_NO_SUCH_DEVICE(d, "OpenCL", ordinal, count);
    if (d->status) return;
    tw_cl_limits(d, limits);
    intptr_t properties[] = {context_platform, (intptr_t)d->platform, 0};
    d->context = TW_CL_MAKE(d, clCreateContext, properties, 1, &d->device, NULL, NULL);
    d->queue = TW_CL_MAKE(d, clCreateCommandQueue, d->context, d->device, 0);
}

static void tw_driver_close(tw_driver *d) {
    if (d->queue) d->clReleaseCommandQueue(d->queue);
    if (d->context) d->clReleaseContext(d->context);
}

static void tw_driver_enter(tw_driver *d) { (void)d; }

static void tw_driver_leave(tw_driver *d) { (void)d; }

static void tw_cl_report_build(tw_driver *d, const tw_gpu_kernel *kernel, void *program) {
    enum { build_log = 0x1183 };
    size_t bytes = 0;
    char *log = d->clGetProgramBuildInfo(program, d->device, build_log, 0, NULL, &bytes) ? NULL : calloc(bytes + 1, 1);
    if (log) d->clGetProgramBuildInfo(program, d->device, build_log, bytes, log, NULL);
    TW_GPU_FAIL(d, TW_NO_DEVICE, "the OpenCL driver of %s cannot compile kernel '%s'. Update the driver, or "
        "choose another device.\n%s", d->limits->name, kernel->name, log ? log : "");
    free(log);
}

static void tw_driver_load(tw_driver *d, const tw_gpu_kernel *kernel, tw_gpu_function *function) {
    enum { rounds_correctly = 1 << 7, build_failure = -11, kernel_threads = 0x11B0 };
    const char *source = (const char *)kernel->image;
    if (!(function->module = TW_CL_MAKE(d, clCreateProgramWithSource, d->context, 1, &source, NULL))) return;
    bool exact = tw_cl_ask(d, d->device, TW_CL_FLOAT32) & rounds_correctly;
    const char *options = exact ? "-w -cl-fp32-correctly-rounded-divide-sqrt" : "-w";
    int result = d->clBuildProgram(function->module, 1, &d->device, options, NULL, NULL);
    if (result == build_failure) tw_cl_report_build(d, kernel, function->module);
    tw_driver_check(d, "clBuildProgram", result);
    function->entry = TW_CL_MAKE(d, clCreateKernel, function->module, kernel->name);
    /* NVIDIA's driver understates this, and fits a kernel's registers to the size that it requires. */
    size_t needed = (size_t)kernel->threads[0] * kernel->threads[1] * kernel->threads[2], limit = needed;
    TW_GPU_CALL(d, clGetKernelWorkGroupInfo, function->entry, d->device, kernel_threads, sizeof limit, &limit, NULL);
    if (needed > limit && !d->is_nvidia)
        TW_GPU_FAIL(d, TW_NO_DEVICE, "kernel '%s' needs %zu threads in a block, and %s allows it %zu. Export the "
            "model again for the target 'opencl -max_num_threads=%zu'.", kernel->name, needed, d->limits->name,
            limit, limit);
}

static void tw_driver_unload(tw_driver *d, tw_gpu_function function) {
    if (function.entry) d->clReleaseKernel(function.entry);
    if (function.module) d->clReleaseProgram(function.module);
}

static void *tw_driver_allocate(tw_driver *d, size_t bytes) {
    enum { read_and_write = 1 };
    return TW_CL_MAKE(d, clCreateBuffer, d->context, read_and_write, bytes, NULL);
}

static void tw_driver_synchronize(tw_driver *d) { (void)d; }

static void tw_driver_free(tw_driver *d, void *buffer) {
    if (buffer) d->clReleaseMemObject(buffer);
}

/* A launch takes the arguments that its kernel has at that moment. Both sorts are 8 bytes. */
static tw_status tw_cl_launch(tw_driver *d, const tw_gpu_launch *launch, void **event) {
    size_t items[3], threads[3];
    for (int axis = 0; axis < 3; axis++) {
        threads[axis] = launch->kernel->threads[axis];
        items[axis] = (size_t)launch->grid[axis] * threads[axis];
    }
    for (unsigned k = 0; k < launch->count; k++)
        TW_GPU_CALL(d, clSetKernelArg, launch->entry, k, sizeof *launch->arguments, &launch->arguments[k]);
    return TW_GPU_CALL(d, clEnqueueNDRangeKernel, d->queue, launch->entry, 3, NULL, items, threads, 0, NULL, event);
}

/* Only its event tells that a command failed. */
static void tw_driver_run(tw_driver *d, const tw_gpu_batch *batch) {
    const tw_gpu_copy *copy = batch->copies;
    void **events = calloc(batch->copy_count + batch->launch_bytes / sizeof(tw_gpu_launch) + 1, sizeof *events);
    unsigned count = 0;
    if (!events) {
        TW_GPU_NO_HOST_MEMORY(d);
        return;
    }
    for (; copy < batch->copies + batch->writes; copy++)
        count += !TW_GPU_CALL(d, clEnqueueWriteBuffer, d->queue, copy->buffer, false, 0, copy->bytes, copy->host, 0,
            NULL, events + count);
    TW_GPU_EACH_LAUNCH(launch, batch) count += !tw_cl_launch(d, launch, events + count);
    for (; copy < batch->copies + batch->copy_count; copy++)
        count += !TW_GPU_CALL(d, clEnqueueReadBuffer, d->queue, copy->buffer, false, 0, copy->bytes, copy->host, 0,
            NULL, events + count);
    /* Even after a failure, since a copy may be using the caller's memory. */
    if (count) tw_driver_check(d, "clWaitForEvents", d->clWaitForEvents(count, events));
    while (count) d->clReleaseEvent(events[--count]);
    free(events);
}
