/* AMD's HIP runtime. The numbers here have been the same since ROCm 5.0. */

#define TW_HIP_API(X) \
    X(const char *, hipGetErrorName, "", (int)) \
    X(int, hipGetDeviceCount, "", (int *)) \
    X(int, hipGetDevice, "", (int *)) \
    X(int, hipSetDevice, "", (int)) \
    X(int, hipDeviceGetAttribute, "", (int *, int, int)) \
    X(int, hipGetDeviceProperties, "", (void *, int)) \
    X(int, hipStreamCreateWithFlags, "", (void **, unsigned)) \
    X(int, hipStreamDestroy, "", (void *)) \
    X(int, hipStreamSynchronize, "", (void *)) \
    X(int, hipDeviceSynchronize, "", (void)) \
    X(int, hipModuleLoadData, "", (void **, const void *)) \
    X(int, hipModuleUnload, "", (void *)) \
    X(int, hipModuleGetFunction, "", (void **, void *, const char *)) \
    X(int, hipMalloc, "", (void **, size_t)) \
    X(int, hipFree, "", (void *)) \
    X(int, hipMemcpyHtoDAsync, "", (void *, void *, size_t, void *)) \
    X(int, hipMemcpyDtoHAsync, "", (void *, void *, size_t, void *)) \
    X(int, hipMemcpyDtoDAsync, "", (void *, void *, size_t, void *)) \
    X(int, hipModuleLaunchKernel, "", \
        (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **))

struct tw_driver {
    tw_status status;
    tw_error *error;
    TW_HIP_API(TW_GPU_DECLARE)
    int ordinal, before;
    bool found, entered;
    void *stream;
};

static const char *const tw_hip_libraries[] = {
#ifdef _WIN32
    "amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll",
#else
    "libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "/opt/rocm/lib/libamdhip64.so",
    "/opt/rocm/lib/libamdhip64.so.7", "/opt/rocm/lib/libamdhip64.so.6", "/opt/rocm/lib/libamdhip64.so.5",
#endif
    NULL};

static tw_status tw_driver_check(tw_driver *d, const char *call, int result) {
    enum { out_of_memory = 2, illegal_address = 700, time_out = 702, assertion = 710, failed_launch = 719 };
    if (!result) return TW_OK;
    const char *name = d->hipGetErrorName(result);
    if (result == out_of_memory) return TW_GPU_NO_MEMORY(d, "%s gave %s", call, name);
    if (result == illegal_address || result == time_out || result == assertion || result == failed_launch)
        return TW_GPU_FAULT(d, "%s gave %s", call, name);
    if (!strcmp(call, "hipModuleLoadData") || !strcmp(call, "hipModuleGetFunction"))
        return TW_GPU_FAIL(d, TW_NO_DEVICE, "ROCm refuses the model's code (%s gave %s). Update ROCm, or export "
            "the model again for a version of code object that this ROCm reads.", call, name);
    return TW_GPU_FAIL(d, TW_DEVICE_FAILED, "HIP failed: %s gave %s. Check the device with rocminfo.", call, name);
}

static int tw_hip_ask(tw_driver *d, int attribute) {
    int value = 0;
    TW_GPU_CALL(d, hipDeviceGetAttribute, &value, attribute, d->ordinal);
    return value;
}

static void tw_hip_limits(tw_driver *d, tw_gpu_limits *limits) {
    enum { block_x = 26, grid_x = 29, threads = 56, shared_bytes = 74, warp = 87, name_bytes = 256 };
    /* The structure's layout depends on the release. It starts with the name, and holds the processor's. */
    int64_t room[1024] = {0};
    const char *properties = (const char *)room;
    TW_GPU_CALL(d, hipGetDeviceProperties, room, d->ordinal);
    snprintf(limits->name, sizeof limits->name, "%.255s", *properties ? properties : "AMD GPU");
    snprintf(limits->arch, sizeof limits->arch, "an unknown processor");
    for (const char *at = properties + name_bytes; at < properties + sizeof room / 2; at++) {
        int digits = strncmp(at, "gfx", 3) ? 0 : (int)strspn(at + 3, "0123456789abcdef");
        if (!digits) continue;
        snprintf(limits->arch, sizeof limits->arch, "%.*s", 3 + digits, at);
        break;
    }
    limits->warp = tw_hip_ask(d, warp);
    limits->threads = tw_hip_ask(d, threads);
    for (int axis = 0; axis < 3; axis++) {
        limits->block[axis] = tw_hip_ask(d, block_x + axis);
        limits->grid[axis] = tw_hip_ask(d, grid_x + axis);
    }
    limits->shared_bytes = tw_hip_ask(d, shared_bytes);
    limits->arguments = TW_GPU_MOST_ARGUMENTS;
    limits->float64 = true;
}

static void tw_driver_open(tw_driver *d, int ordinal, tw_gpu_limits *limits) {
    enum { non_blocking = 1 };
    void *library = tw_gpu_library(tw_hip_libraries);
    if (!library) {
        TW_GPU_FAIL(d, TW_NO_DEVICE, "cannot load AMD's HIP runtime (libamdhip64). Install ROCm 5 or later, "
            "and put its libraries on the loader's path if it is not in /opt/rocm.");
        return;
    }
    TW_HIP_API(TW_GPU_FIND)
    if (d->status) return;
    int count = 0, result = d->hipGetDeviceCount(&count);
    if (result || !count)
        TW_GPU_FAIL(d, TW_NO_DEVICE, "ROCm finds no device (hipGetDeviceCount gave %s). Check rocminfo, "
            "HIP_VISIBLE_DEVICES, and that you may open /dev/kfd.", d->hipGetErrorName(result));
    if (ordinal >= count) TW_GPU_NO_SUCH_DEVICE(d, "ROCm", ordinal, count);
    d->ordinal = ordinal;
    d->found = !d->status;
    tw_hip_limits(d, limits);
    tw_driver_enter(d);
    if (TW_GPU_CALL(d, hipStreamCreateWithFlags, &d->stream, non_blocking)) d->stream = NULL;
    tw_driver_leave(d);
}

static void tw_driver_enter(tw_driver *d) {
    d->entered = d->found && !TW_GPU_CALL(d, hipGetDevice, &d->before) && !TW_GPU_CALL(d, hipSetDevice, d->ordinal);
}

static void tw_driver_leave(tw_driver *d) {
    if (d->entered) d->hipSetDevice(d->before);
    d->entered = false;
}

static void tw_driver_close(tw_driver *d) {
    tw_driver_enter(d);
    if (d->stream) d->hipStreamDestroy(d->stream);
    tw_driver_leave(d);
}

static void tw_driver_load(tw_driver *d, const tw_gpu_kernel *kernel, tw_gpu_function *function) {
    if (TW_GPU_CALL(d, hipModuleLoadData, &function->module, kernel->image)) function->module = NULL;
    TW_GPU_CALL(d, hipModuleGetFunction, &function->entry, function->module, kernel->name);
}

static void tw_driver_unload(tw_driver *d, tw_gpu_function function) {
    if (function.module) d->hipModuleUnload(function.module);
}

static void *tw_driver_allocate(tw_driver *d, size_t bytes) {
    void *buffer = NULL;
    return TW_GPU_CALL(d, hipMalloc, &buffer, bytes) ? NULL : buffer;
}

static void tw_driver_free(tw_driver *d, void *buffer) {
    if (buffer) d->hipFree(buffer);
}

/* The arguments go as one block, the only way that every release of ROCm documents. */
static void tw_hip_launch(tw_driver *d, tw_gpu_launch *launch, void *stream) {
    const unsigned *threads = launch->kernel->threads;
    const int64_t *grid = launch->grid;
    size_t bytes = (size_t)launch->count * sizeof *launch->arguments;
    void *extra[] = {(void *)1, launch->arguments, (void *)2, &bytes, (void *)3}; /* HIP_LAUNCH_PARAM_* */
    TW_GPU_CALL(d, hipModuleLaunchKernel, launch->entry, (unsigned)grid[0], (unsigned)grid[1], (unsigned)grid[2],
        threads[0], threads[1], threads[2], 0, stream, NULL, extra);
}

static void tw_hip_copy(tw_driver *d, tw_gpu_copy copy, bool writes, void *stream) {
    void *target = writes ? copy.buffer : copy.host, *source = writes ? copy.host : copy.buffer;
    if (copy.on_gpu) TW_GPU_CALL(d, hipMemcpyDtoDAsync, target, source, copy.bytes, stream);
    else if (writes) TW_GPU_CALL(d, hipMemcpyHtoDAsync, target, source, copy.bytes, stream);
    else TW_GPU_CALL(d, hipMemcpyDtoHAsync, target, source, copy.bytes, stream);
}

static void tw_driver_run(tw_driver *d, const tw_gpu_batch *batch) {
    void *stream = batch->stream ? *batch->stream : d->stream;
    if (d->status) return;
    for (size_t k = 0; k < batch->writes; k++) tw_hip_copy(d, batch->copies[k], true, stream);
    TW_GPU_EACH_LAUNCH(launch, batch) tw_hip_launch(d, launch, stream);
    for (size_t k = batch->writes; k < batch->copy_count; k++) tw_hip_copy(d, batch->copies[k], false, stream);
    /* Even after a failure, since a copy may be using the caller's memory. */
    if (d->status || !batch->leaves_running)
        tw_driver_check(d, "hipStreamSynchronize", d->hipStreamSynchronize(stream));
}

static void tw_driver_synchronize(tw_driver *d) {
    if (d->entered) tw_driver_check(d, "hipDeviceSynchronize", d->hipDeviceSynchronize());
}
