/* NVIDIA's driver API. A batch's launches are replayed as one CUDA graph, and the latest few are kept.
 * When the same kernels come again with other arguments, their graph is updated. */

enum {
    TW_CUDA_NON_BLOCKING = 1,
    TW_CUDA_DYNAMIC_SHARED_BYTES = 8, /* CUfunction_attribute */
    TW_CUDA_DEFAULT_SHARED_BYTES = 48 << 10, /* a kernel must ask for more */
    TW_CUDA_STAGED_BYTES = 2 << 20, /* beyond this, the driver's own staging wins by overlapping its copies */
    TW_CUDA_OVERLAP_IN_GRAPHS = 12030, /* the first driver with programmatic edges */
    TW_CUDA_GRAPHS = 8
};

typedef struct tw_cuda_node { /* CUDA_KERNEL_NODE_PARAMS_v2 */
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra, *kernel, *context;
} tw_cuda_node;

typedef struct tw_cuda_edge {
    unsigned char from_port, to_port, type, reserved[5];
} tw_cuda_edge;

typedef int tw_cuda_add_edges(void *, void *const *, void *const *, const tw_cuda_edge *, size_t);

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
    X(int, cuCtxSynchronize, "", (void)) \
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
    X(int, cuMemcpyDtoDAsync, "_v2", (void *, void *, size_t, void *)) \
    X(int, cuGraphCreate, "", (void **, unsigned)) \
    X(int, cuGraphAddKernelNode, "_v2", (void **, void *, void *const *, size_t, const tw_cuda_node *)) \
    X(int, cuGraphExecKernelNodeSetParams, "_v2", (void *, void *, const tw_cuda_node *)) \
    X(int, cuGraphInstantiate, "WithFlags", (void **, void *, unsigned long long)) \
    X(int, cuGraphDestroy, "", (void *)) \
    X(int, cuGraphExecDestroy, "", (void *)) \
    X(int, cuGraphLaunch, "", (void *, void *))

typedef struct tw_cuda_graph {
    void *executable, *original, **nodes; /* the original's nodes name those of the executable */
    char *launches;                       /* as the executable now has them */
    size_t launch_bytes;
} tw_cuda_graph;

struct tw_driver {
    tw_status status;
    tw_error *error;
    TW_CUDA_API(TW_GPU_DECLARE)
    tw_cuda_add_edges *cuGraphAddDependencies; /* null if the driver has no programmatic edges */
    int device, version;
    bool entered;
    void *context, *stream, *pinned;
    size_t pinned_bytes;
    tw_cuda_graph graphs[TW_CUDA_GRAPHS]; /* the newest first */
};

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
    if (d->version >= TW_CUDA_OVERLAP_IN_GRAPHS)
        d->cuGraphAddDependencies = (tw_cuda_add_edges *)tw_gpu_symbol(library, "cuGraphAddDependencies_v2");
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
    if (handle && d->entered) drop(handle);
}

static void tw_cuda_forget(tw_driver *d, tw_cuda_graph *graph) {
    tw_cuda_drop(d, d->cuGraphExecDestroy, graph->executable);
    tw_cuda_drop(d, d->cuGraphDestroy, graph->original);
    free(graph->nodes);
    free(graph->launches);
    memset(graph, 0, sizeof *graph);
}

static void tw_driver_close(tw_driver *d) {
    tw_driver_enter(d);
    for (int k = 0; k < TW_CUDA_GRAPHS; k++) tw_cuda_forget(d, &d->graphs[k]);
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

static void tw_driver_synchronize(tw_driver *d) {
    if (d->entered) tw_driver_check(d, "cuCtxSynchronize", d->cuCtxSynchronize());
}

/* `pointers` is room for those to its arguments. */
static tw_cuda_node tw_cuda_node_of(tw_gpu_launch *launch, void **pointers) {
    tw_cuda_node node = {launch->entry, {0}, {0}, launch->kernel->shared_bytes, pointers, NULL, NULL, NULL};
    for (int axis = 0; axis < 3; axis++) {
        node.grid[axis] = (unsigned)launch->grid[axis];
        node.block[axis] = launch->kernel->threads[axis];
    }
    for (int k = 0; k < launch->count; k++) pointers[k] = &launch->arguments[k];
    return node;
}

static void tw_cuda_record(tw_driver *d, const tw_gpu_batch *batch, tw_cuda_graph *graph) {
    static const tw_cuda_edge early = {1, 0, 1, {0}}; /* the programmatic port, and that type of edge */
    void *pointers[TW_GPU_MOST_ARGUMENTS];
    void **at = graph->nodes = malloc(batch->launch_bytes / sizeof(tw_gpu_launch) * sizeof *at);
    if (!at || !(graph->launches = malloc(graph->launch_bytes = batch->launch_bytes))) TW_GPU_NO_HOST_MEMORY(d);
    if (TW_GPU_CALL(d, cuGraphCreate, &graph->original, 0)) {
        graph->original = NULL;
        return;
    }
    TW_GPU_EACH_LAUNCH(launch, batch) {
        tw_cuda_node node = tw_cuda_node_of(launch, pointers);
        bool follows = at != graph->nodes, is_early = follows && launch->kernel->overlaps && d->cuGraphAddDependencies;
        bool waits = follows && !is_early;
        TW_GPU_CALL(d, cuGraphAddKernelNode, at, graph->original, waits ? at - 1 : NULL, waits, &node);
        if (is_early) TW_GPU_CALL(d, cuGraphAddDependencies, graph->original, at - 1, at, &early, 1);
        at++;
    }
    if (TW_GPU_CALL(d, cuGraphInstantiate, &graph->executable, graph->original, 0)) graph->executable = NULL;
}

/* What a graph has in the place of one of a batch's launches. */
static const tw_gpu_launch *tw_cuda_recorded(const tw_cuda_graph *graph, const tw_gpu_batch *batch, void *launch) {
    return (void *)(graph->launches + ((char *)launch - batch->launches));
}

static bool tw_cuda_has_kernels(const tw_cuda_graph *graph, const tw_gpu_batch *batch) {
    if (graph->launch_bytes != batch->launch_bytes) return false;
    TW_GPU_EACH_LAUNCH(launch, batch)
        if (tw_cuda_recorded(graph, batch, launch)->kernel != launch->kernel) return false;
    return true;
}

static void tw_cuda_update(tw_driver *d, const tw_gpu_batch *batch, const tw_cuda_graph *graph) {
    void *pointers[TW_GPU_MOST_ARGUMENTS], **at = graph->nodes;
    TW_GPU_EACH_LAUNCH(launch, batch) {
        size_t bytes = sizeof *launch + (size_t)launch->count * sizeof *launch->arguments;
        if (memcmp(tw_cuda_recorded(graph, batch, launch), launch, bytes)) {
            tw_cuda_node node = tw_cuda_node_of(launch, pointers);
            TW_GPU_CALL(d, cuGraphExecKernelNodeSetParams, graph->executable, *at, &node);
        }
        at++;
    }
}

static void *tw_cuda_graph_for(tw_driver *d, const tw_gpu_batch *batch) {
    size_t k = 0;
    while (k < TW_CUDA_GRAPHS && !tw_cuda_has_kernels(&d->graphs[k], batch)) k++;
    if (k < TW_CUDA_GRAPHS) {
        tw_cuda_update(d, batch, &d->graphs[k]);
    } else {
        tw_cuda_forget(d, &d->graphs[--k]);
        tw_cuda_record(d, batch, &d->graphs[k]);
    }
    if (d->status) {
        tw_cuda_forget(d, &d->graphs[k]);
        return NULL;
    }
    tw_cuda_graph newest = d->graphs[k];
    memcpy(newest.launches, batch->launches, batch->launch_bytes);
    memmove(d->graphs + 1, d->graphs, k * sizeof newest);
    return (d->graphs[0] = newest).executable;
}

/* A small copy goes through page-locked memory, and then waits for nothing. */
static size_t tw_cuda_staged(tw_gpu_copy copy) {
    return !copy.on_gpu && copy.bytes <= TW_CUDA_STAGED_BYTES ? tw_round_up(copy.bytes, 256) : 0;
}

static void tw_cuda_pin(tw_driver *d, const tw_gpu_batch *batch) {
    size_t bytes = 0;
    for (size_t k = 0; k < batch->copy_count; k++) bytes += tw_cuda_staged(batch->copies[k]);
    if (bytes <= d->pinned_bytes) return;
    if (d->pinned_bytes) bytes *= 2; /* it will probably grow again */
    tw_cuda_drop(d, d->cuMemFreeHost, d->pinned);
    if (TW_GPU_CALL(d, cuMemHostAlloc, &d->pinned, bytes, 0)) d->pinned = NULL;
    d->pinned_bytes = d->pinned ? bytes : 0;
}

static void tw_driver_run(tw_driver *d, const tw_gpu_batch *batch) {
    if (d->status) return;
    void *stream = batch->stream ? *batch->stream : d->stream;
    void *graph = batch->launch_bytes ? tw_cuda_graph_for(d, batch) : NULL;
    tw_cuda_pin(d, batch);
    if (d->status) return;
    size_t at = 0;
    for (size_t k = 0; k < batch->writes; at += tw_cuda_staged(batch->copies[k++])) {
        tw_gpu_copy copy = batch->copies[k];
        void *host = tw_cuda_staged(copy) ? memcpy((char *)d->pinned + at, copy.host, copy.bytes) : copy.host;
        if (copy.on_gpu) TW_GPU_CALL(d, cuMemcpyDtoDAsync, copy.buffer, host, copy.bytes, stream);
        else TW_GPU_CALL(d, cuMemcpyHtoDAsync, copy.buffer, host, copy.bytes, stream);
    }
    if (graph) TW_GPU_CALL(d, cuGraphLaunch, graph, stream);
    for (size_t k = batch->writes, to = at; k < batch->copy_count; to += tw_cuda_staged(batch->copies[k++])) {
        tw_gpu_copy copy = batch->copies[k];
        void *host = tw_cuda_staged(copy) ? (char *)d->pinned + to : copy.host;
        if (copy.on_gpu) TW_GPU_CALL(d, cuMemcpyDtoDAsync, host, copy.buffer, copy.bytes, stream);
        else TW_GPU_CALL(d, cuMemcpyDtoHAsync, host, copy.buffer, copy.bytes, stream);
    }
    /* Even after a failure, since a copy may be using the caller's memory. */
    if (d->status || !batch->leaves_running) tw_driver_check(d, "cuStreamSynchronize", d->cuStreamSynchronize(stream));
    for (size_t k = batch->writes; k < batch->copy_count && !d->status; at += tw_cuda_staged(batch->copies[k++])) {
        tw_gpu_copy copy = batch->copies[k];
        if (tw_cuda_staged(copy)) memcpy(copy.host, (char *)d->pinned + at, copy.bytes);
    }
}
