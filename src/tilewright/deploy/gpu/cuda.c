/* NVIDIA's driver API. A batch's launches are replayed as one CUDA graph, and the latest few are kept. */

enum {
    TW_CUDA_NON_BLOCKING = 1,
    TW_CUDA_THREAD_LOCAL = 1,         /* CUstreamCaptureMode */
    TW_CUDA_DYNAMIC_SHARED_BYTES = 8, /* CUfunction_attribute */
    TW_CUDA_STARTS_EARLY = 6,         /* CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION */
    TW_CUDA_DEFAULT_SHARED_BYTES = 48 << 10, /* a kernel must ask for more */
    TW_CUDA_STAGED_BYTES = 2 << 20, /* beyond this, the driver's own staging wins by overlapping its copies */
    TW_CUDA_OVERLAP_IN_GRAPHS = 12030, /* the first driver that captures programmatic launches */
    TW_CUDA_GRAPHS = 8
};

typedef struct tw_cuda_attribute {
    int id, gap, value, unused[15];
} tw_cuda_attribute;

typedef struct tw_cuda_config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    tw_cuda_attribute *attributes;
    unsigned attribute_count;
} tw_cuda_config;

/* A CUdeviceptr is passed as a pointer, which is as wide. */
#define TW_CUDA_API(X) \
    X(int, cuGetErrorName, "", (int, const char **)) \
    X(int, cuInit, "", (unsigned)) \
    X(int, cuDriverGetVersion, "", (int *)) \
    X(int, cuDeviceGetCount, "", (int *)) \
    X(int, cuDeviceGet, "", (int *, int)) \
    X(int, cuDeviceGetName, "", (char *, int, int)) \
    X(int, cuDeviceGetAttribute, "", (int *, int, int)) \
    X(int, cuDevicePrimaryCtxRetain, "", (void **, int)) \
    X(int, cuDevicePrimaryCtxRelease, "_v2", (int)) \
    X(int, cuCtxPushCurrent, "_v2", (void *)) \
    X(int, cuCtxPopCurrent, "_v2", (void **)) \
    X(int, cuStreamCreate, "", (void **, unsigned)) \
    X(int, cuStreamDestroy, "_v2", (void *)) \
    X(int, cuStreamSynchronize, "", (void *)) \
    X(int, cuStreamBeginCapture, "_v2", (void *, int)) \
    X(int, cuStreamEndCapture, "", (void *, void **)) \
    X(int, cuModuleLoadData, "", (void **, const void *)) \
    X(int, cuModuleUnload, "", (void *)) \
    X(int, cuModuleGetFunction, "", (void **, void *, const char *)) \
    X(int, cuFuncSetAttribute, "", (void *, int, int)) \
    X(int, cuMemAlloc, "_v2", (void **, size_t)) \
    X(int, cuMemFree, "_v2", (void *)) \
    X(int, cuMemHostAlloc, "", (void **, size_t, unsigned)) \
    X(int, cuMemFreeHost, "", (void *)) \
    X(int, cuMemcpyHtoDAsync, "_v2", (void *, const void *, size_t, void *)) \
    X(int, cuMemcpyDtoHAsync, "_v2", (void *, void *, size_t, void *)) \
    X(int, cuLaunchKernelEx, "", (const tw_cuda_config *, void *, void **, void **)) \
    X(int, cuGraphInstantiate, "WithFlags", (void **, void *, unsigned long long)) \
    X(int, cuGraphDestroy, "", (void *)) \
    X(int, cuGraphExecDestroy, "", (void *)) \
    X(int, cuGraphLaunch, "", (void *, void *))

typedef struct tw_cuda_graph {
    void *executable, *launches;
    size_t launch_bytes;
} tw_cuda_graph;

struct tw_driver {
    tw_status status;
    tw_error *error;
    TW_CUDA_API(TW_GPU_DECLARE)
    int device, version;
    bool entered;
    void *context, *stream, *pinned;
    size_t pinned_bytes;
    tw_cuda_graph graphs[TW_CUDA_GRAPHS]; /* the newest first */
};

/* Freeing waits for the whole device, which can spoil another instance's capture. */
static tw_lock tw_cuda_capturing = TW_GPU_FREE_LOCK;

static const char *tw_cuda_error_name(tw_driver *d, int result) {
    const char *name = NULL;
    return d->cuGetErrorName(result, &name) || !name ? "an unknown error" : name;
}

static tw_status tw_driver_check(tw_driver *d, const char *call, int result) {
    enum { out_of_memory = 2, first_fault = 700, launch_out_of_resources = 701, last_fault = 799 };
    if (!result) return TW_OK;
    const char *name = tw_cuda_error_name(d, result);
    if (result == out_of_memory) return TW_GPU_NO_MEMORY(d, "%s gave %s", call, name);
    if (result >= first_fault && result <= last_fault && result != launch_out_of_resources)
        return TW_GPU_FAULT(d, "%s gave %s", call, name);
    if (!strcmp(call, "cuModuleLoadData"))
        return TW_GPU_FAIL(d, TW_NO_DEVICE, "NVIDIA's driver refuses the model's code (%s gave %s). Update the "
            "driver, or export the model again with the NVRTC of this driver's CUDA.", call, name);
    return TW_GPU_FAIL(d, TW_DEVICE_FAILED, "CUDA failed: %s gave %s. Check the device with nvidia-smi.", call, name);
}

static int tw_cuda_ask(tw_driver *d, int attribute) {
    int value = 0;
    TW_GPU_CALL(d, cuDeviceGetAttribute, &value, attribute, d->device);
    return value;
}

static void tw_cuda_limits(tw_driver *d, tw_gpu_limits *limits) {
    enum { threads = 1, block_x = 2, grid_x = 5, warp = 10, major = 75, minor = 76, shared_on_request = 97 };
    TW_GPU_CALL(d, cuDeviceGetName, limits->name, (int)sizeof limits->name - 1, d->device);
    snprintf(limits->arch, sizeof limits->arch, "sm_%d%d", tw_cuda_ask(d, major), tw_cuda_ask(d, minor));
    limits->warp = tw_cuda_ask(d, warp);
    limits->threads = tw_cuda_ask(d, threads);
    for (int axis = 0; axis < 3; axis++) {
        limits->block[axis] = tw_cuda_ask(d, block_x + axis);
        limits->grid[axis] = tw_cuda_ask(d, grid_x + axis);
    }
    limits->shared_bytes = tw_cuda_ask(d, shared_on_request);
    limits->arguments = TW_GPU_MOST_ARGUMENTS;
    limits->float64 = true;
}

static void tw_driver_open(tw_driver *d, int ordinal, tw_gpu_limits *limits) {
    enum { no_device = 100 };
#ifdef _WIN32
    void *library = tw_gpu_library((const char *[]){"nvcuda.dll", NULL});
#else
    void *library = tw_gpu_library((const char *[]){"libcuda.so.1", NULL});
#endif
    if (!library) {
        TW_GPU_FAIL(d, TW_NO_DEVICE, "cannot load NVIDIA's driver (libcuda). Install it and check that "
            "nvidia-smi works; in a container, pass the GPU in with --gpus all.");
        return;
    }
    TW_CUDA_API(TW_GPU_FIND)
    int result = d->status ? 0 : d->cuInit(0), count = 0;
    if (result && result != no_device)
        TW_GPU_FAIL(d, TW_NO_DEVICE, "NVIDIA's driver cannot start (%s). Check that nvidia-smi works, and that "
            "this process was not forked from one that uses CUDA.", tw_cuda_error_name(d, result));
    if (!result) TW_GPU_CALL(d, cuDeviceGetCount, &count);
    if (!count)
        TW_GPU_FAIL(d, TW_NO_DEVICE, "NVIDIA's driver finds no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
    if (ordinal >= count) TW_GPU_NO_SUCH_DEVICE(d, "CUDA", ordinal, count);
    TW_GPU_CALL(d, cuDriverGetVersion, &d->version);
    TW_GPU_CALL(d, cuDeviceGet, &d->device, ordinal);
    tw_cuda_limits(d, limits);
    if (TW_GPU_CALL(d, cuDevicePrimaryCtxRetain, &d->context, d->device)) d->context = NULL;
    tw_driver_enter(d);
    if (TW_GPU_CALL(d, cuStreamCreate, &d->stream, TW_CUDA_NON_BLOCKING)) d->stream = NULL;
    tw_driver_leave(d);
}

static void tw_driver_enter(tw_driver *d) { d->entered = d->context && !TW_GPU_CALL(d, cuCtxPushCurrent, d->context); }

static void tw_driver_leave(tw_driver *d) {
    void *popped;
    if (d->entered) d->cuCtxPopCurrent(&popped);
    d->entered = false;
}

/* Without our context, a handle could stand for something of the host's. */
static void tw_cuda_drop(tw_driver *d, int (*drop)(void *), void *handle) {
    if (!handle || !d->entered) return;
    tw_lock_take(&tw_cuda_capturing);
    drop(handle);
    tw_lock_give(&tw_cuda_capturing);
}

static void tw_cuda_forget(tw_driver *d, tw_cuda_graph graph) {
    tw_cuda_drop(d, d->cuGraphExecDestroy, graph.executable);
    free(graph.launches);
}

static void tw_driver_close(tw_driver *d) {
    tw_driver_enter(d);
    for (int k = 0; k < TW_CUDA_GRAPHS; k++) tw_cuda_forget(d, d->graphs[k]);
    tw_cuda_drop(d, d->cuMemFreeHost, d->pinned);
    tw_cuda_drop(d, d->cuStreamDestroy, d->stream);
    tw_driver_leave(d);
    if (d->context) d->cuDevicePrimaryCtxRelease(d->device);
}

static void tw_driver_load(tw_driver *d, const tw_gpu_kernel *kernel, tw_gpu_function *function) {
    if (TW_GPU_CALL(d, cuModuleLoadData, &function->module, kernel->image)) function->module = NULL;
    TW_GPU_CALL(d, cuModuleGetFunction, &function->entry, function->module, kernel->name);
    if (kernel->shared_bytes > TW_CUDA_DEFAULT_SHARED_BYTES)
        TW_GPU_CALL(d, cuFuncSetAttribute, function->entry, TW_CUDA_DYNAMIC_SHARED_BYTES, (int)kernel->shared_bytes);
}

static void tw_driver_unload(tw_driver *d, tw_gpu_function function) {
    tw_cuda_drop(d, d->cuModuleUnload, function.module);
}

static void *tw_driver_allocate(tw_driver *d, size_t bytes) {
    void *buffer = NULL;
    return TW_GPU_CALL(d, cuMemAlloc, &buffer, bytes) ? NULL : buffer;
}

static void tw_driver_free(tw_driver *d, void *buffer) { tw_cuda_drop(d, d->cuMemFree, buffer); }

static void tw_cuda_launch(tw_driver *d, tw_gpu_launch *launch, bool follows_kernel) {
    const tw_gpu_kernel *kernel = launch->kernel;
    tw_cuda_attribute early = {TW_CUDA_STARTS_EARLY, 0, 1, {0}};
    tw_cuda_config config = {{0}, {0}, kernel->shared_bytes, d->stream, &early, 0};
    config.attribute_count = follows_kernel && kernel->overlaps && d->version >= TW_CUDA_OVERLAP_IN_GRAPHS;
    for (int axis = 0; axis < 3; axis++) {
        config.grid[axis] = (unsigned)launch->grid[axis];
        config.block[axis] = kernel->threads[axis];
    }
    void *pointers[TW_GPU_MOST_ARGUMENTS];
    for (int k = 0; k < launch->count; k++) pointers[k] = &launch->arguments[k];
    TW_GPU_CALL(d, cuLaunchKernelEx, &config, launch->entry, pointers, NULL);
}

static void *tw_cuda_capture(tw_driver *d, const tw_gpu_batch *batch) {
    void *graph = NULL, *executable = NULL;
    tw_lock_take(&tw_cuda_capturing);
    if (!TW_GPU_CALL(d, cuStreamBeginCapture, d->stream, TW_CUDA_THREAD_LOCAL)) {
        TW_GPU_EACH_LAUNCH(launch, batch) tw_cuda_launch(d, launch, (char *)launch != batch->launches);
        if (tw_driver_check(d, "cuStreamEndCapture", d->cuStreamEndCapture(d->stream, &graph))) graph = NULL;
    }
    tw_lock_give(&tw_cuda_capturing);
    if (TW_GPU_CALL(d, cuGraphInstantiate, &executable, graph, 0)) executable = NULL;
    if (graph) d->cuGraphDestroy(graph);
    return executable;
}

/* Launches name their buffers by address, so a graph that names a freed one is never chosen. */
static void *tw_cuda_graph_for(tw_driver *d, const tw_gpu_batch *batch) {
    size_t bytes = batch->launch_bytes, k = 0;
    while (k < TW_CUDA_GRAPHS
        && (d->graphs[k].launch_bytes != bytes || memcmp(d->graphs[k].launches, batch->launches, bytes)))
        k++;
    if (k == TW_CUDA_GRAPHS) {
        tw_cuda_graph made = {tw_cuda_capture(d, batch), malloc(bytes), bytes};
        if (!made.launches) TW_GPU_NO_HOST_MEMORY(d);
        tw_cuda_forget(d, d->status ? made : d->graphs[--k]);
        if (d->status) return NULL;
        memcpy(made.launches, batch->launches, bytes);
        d->graphs[k] = made;
    }
    tw_cuda_graph newest = d->graphs[k];
    memmove(d->graphs + 1, d->graphs, k * sizeof newest);
    return (d->graphs[0] = newest).executable;
}

/* A small copy goes through page-locked memory, and then waits for nothing. */
static size_t tw_cuda_staged(tw_gpu_copy copy) {
    return copy.bytes <= TW_CUDA_STAGED_BYTES ? tw_round_up(copy.bytes, 256) : 0;
}

static void tw_cuda_pin(tw_driver *d, const tw_gpu_batch *batch) {
    size_t bytes = 0;
    for (size_t k = 0; k < batch->copy_count; k++) bytes += tw_cuda_staged(batch->copies[k]);
    if (bytes <= d->pinned_bytes) return;
    tw_cuda_drop(d, d->cuMemFreeHost, d->pinned);
    if (TW_GPU_CALL(d, cuMemHostAlloc, &d->pinned, bytes, 0)) d->pinned = NULL;
    d->pinned_bytes = d->pinned ? bytes : 0;
}

static void tw_driver_run(tw_driver *d, const tw_gpu_batch *batch) {
    if (d->status) return;
    void *graph = batch->launch_bytes ? tw_cuda_graph_for(d, batch) : NULL;
    tw_cuda_pin(d, batch);
    if (d->status) return;
    size_t at = 0;
    for (size_t k = 0; k < batch->writes; at += tw_cuda_staged(batch->copies[k++])) {
        tw_gpu_copy copy = batch->copies[k];
        void *host = tw_cuda_staged(copy) ? memcpy((char *)d->pinned + at, copy.host, copy.bytes) : copy.host;
        TW_GPU_CALL(d, cuMemcpyHtoDAsync, copy.buffer, host, copy.bytes, d->stream);
    }
    if (graph) TW_GPU_CALL(d, cuGraphLaunch, graph, d->stream);
    for (size_t k = batch->writes, to = at; k < batch->copy_count; to += tw_cuda_staged(batch->copies[k++])) {
        tw_gpu_copy copy = batch->copies[k];
        void *host = tw_cuda_staged(copy) ? (char *)d->pinned + to : copy.host;
        TW_GPU_CALL(d, cuMemcpyDtoHAsync, host, copy.buffer, copy.bytes, d->stream);
    }
    /* Even after a failure, since a copy may be using the caller's memory. */
    tw_driver_check(d, "cuStreamSynchronize", d->cuStreamSynchronize(d->stream));
    for (size_t k = batch->writes; k < batch->copy_count && !d->status; at += tw_cuda_staged(batch->copies[k++])) {
        tw_gpu_copy copy = batch->copies[k];
        if (tw_cuda_staged(copy)) memcpy(copy.host, (char *)d->pinned + at, copy.bytes);
    }
}
