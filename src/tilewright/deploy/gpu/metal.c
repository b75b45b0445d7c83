/* Apple's Metal, through the Objective-C runtime. The system compiles each kernel's source as it is loaded.
 *
 * We own what `new...` and MTLCopyAllDevices give, and what we retain. All else is the autorelease pool's,
 * and we bring our own pool, since the caller's thread may have none.
 * Buffers are private and reached by copying, since a separate GPU reads shared ones over the bus.
 */

enum { TW_METAL_SHARED = 0, TW_METAL_PRIVATE = 32 }; /* MTLResourceOptions */

#define TW_OBJC_API(X) \
    X(void *, objc_getClass, "", (const char *)) \
    X(void *, sel_registerName, "", (const char *)) \
    X(void, objc_msgSend, "", (void)) \
    X(void *, objc_autoreleasePoolPush, "", (void)) \
    X(void, objc_autoreleasePoolPop, "", (void *))

#define TW_METAL_API(X) X(void *, MTLCopyAllDevices, "", (void))

struct tw_driver {
    tw_status status;
    tw_error *error;
    TW_OBJC_API(TW_GPU_DECLARE)
    TW_METAL_API(TW_GPU_DECLARE)
    bool found;
    void *pool, *device, *queue, *stage;
    size_t stage_bytes;
    const tw_gpu_limits *limits;
};

typedef struct tw_metal_size {
    size_t width, height, depth;
} tw_metal_size;

/* Sends a selector and up to five arguments, each an object or a TW_METAL_INT. A method ignores the
 * arguments that it does not take. objc_msgSend is never called as variadic, which differs on Apple's chips. */
#define TW_METAL_SEND(d, receiver, ...) tw_metal_send(d, receiver, (const void *[6]){__VA_ARGS__})
#define TW_METAL_INT(n) ((const void *)(uintptr_t)(n))

static void *tw_metal_send(tw_driver *d, void *receiver, const void *const *x) {
    typedef void *method(void *, void *, const void *, const void *, const void *, const void *, const void *);
    if (!receiver) return NULL;
    return ((method *)d->objc_msgSend)(receiver, d->sel_registerName(x[0]), x[1], x[2], x[3], x[4], x[5]);
}

static int64_t tw_metal_ask(tw_driver *d, void *receiver, const char *selector) {
    return (int64_t)(intptr_t)TW_METAL_SEND(d, receiver, selector);
}

static void *tw_metal_string(tw_driver *d, const void *text) {
    return TW_METAL_SEND(d, d->objc_getClass("NSString"), "stringWithUTF8String:", text);
}

static const char *tw_metal_text(tw_driver *d, void *receiver, const char *selector) {
    const char *text = TW_METAL_SEND(d, TW_METAL_SEND(d, receiver, selector), "UTF8String");
    return text ? text : "Metal does not say";
}

/* An object that Metal fails to make only if it has no room. */
static void *tw_metal_make(tw_driver *d, void *receiver, const char *selector) {
    void *made = d->status ? NULL : TW_METAL_SEND(d, receiver, selector);
    if (!made) TW_GPU_NO_MEMORY(d, "%s gave nil", selector);
    return made;
}

/* On a Mac with two GPUs, the faster comes first. */
static void tw_metal_choose(tw_driver *d, int ordinal) {
    void *devices = d->MTLCopyAllDevices();
    int count = (int)tw_metal_ask(d, devices, "count"), seen = 0;
    for (int k = 0; k < 2 * count; k++) {
        void *device = TW_METAL_SEND(d, devices, "objectAtIndex:", TW_METAL_INT(k % count));
        bool is_low_power = tw_metal_ask(d, device, "isLowPower") & 0xFF; /* a BOOL sets one byte */
        if (is_low_power == (k >= count) && seen++ == ordinal) d->device = TW_METAL_SEND(d, device, "retain");
    }
    TW_METAL_SEND(d, devices, "release");
    if (!count) TW_GPU_FAIL(d, TW_NO_DEVICE, "Metal finds no device, as in some virtual machines and sandboxes.");
    if (!d->device) TW_GPU_NO_SUCH_DEVICE(d, "Metal", ordinal, count);
}

static void tw_driver_open(tw_driver *d, int ordinal, tw_gpu_limits *limits) {
    enum { buffer_slots = 31 };
    void *metal = tw_gpu_library((const char *[]){"/System/Library/Frameworks/Metal.framework/Metal", NULL});
    void *library = tw_gpu_library((const char *[]){"/usr/lib/libobjc.A.dylib", NULL});
    if (!metal || !library) {
        TW_GPU_FAIL(d, TW_NO_DEVICE, "cannot load Metal, which is only on macOS. Export for another target.");
        return;
    }
    TW_OBJC_API(TW_GPU_FIND)
    library = metal;
    TW_METAL_API(TW_GPU_FIND)
    if (d->status) return;
    d->found = true;
    tw_driver_enter(d);
    tw_metal_choose(d, ordinal);
    d->queue = tw_metal_make(d, d->device, "newCommandQueue");
    snprintf(limits->name, sizeof limits->name, "%s", tw_metal_text(d, d->device, "name"));
    /* Only a pipeline knows its own threads and warp, so each is checked as it is loaded. */
    limits->warp = limits->threads = INT32_MAX;
    for (int axis = 0; axis < 3; axis++) limits->block[axis] = limits->grid[axis] = INT32_MAX;
    limits->shared_bytes = tw_metal_ask(d, d->device, "maxThreadgroupMemoryLength");
    limits->arguments = buffer_slots;
    d->limits = limits;
    tw_driver_leave(d);
}

static void tw_driver_enter(tw_driver *d) {
    if (d->found) d->pool = d->objc_autoreleasePoolPush();
}

static void tw_driver_leave(tw_driver *d) {
    if (d->found) d->objc_autoreleasePoolPop(d->pool);
}

static void tw_driver_close(tw_driver *d) {
    tw_driver_enter(d);
    TW_METAL_SEND(d, d->stage, "release");
    TW_METAL_SEND(d, d->queue, "release");
    TW_METAL_SEND(d, d->device, "release");
    tw_driver_leave(d);
}

/* Metal ends the process if it is given a null source or function, so each step waits on the last. */
static void *tw_metal_compile(tw_driver *d, const tw_gpu_kernel *kernel, void **error) {
    enum { language_2_3 = 0x20003 }; /* the default follows how the host was built */
    void *source = tw_metal_string(d, kernel->image), *name = tw_metal_string(d, kernel->name);
    void *options = tw_metal_make(d, d->objc_getClass("MTLCompileOptions"), "new");
    void *library = NULL, *pipeline = NULL;
    TW_METAL_SEND(d, options, "setFastMathEnabled:", TW_METAL_INT(false));
    TW_METAL_SEND(d, options, "setLanguageVersion:", TW_METAL_INT(language_2_3));
    if (source && name && options)
        library = TW_METAL_SEND(d, d->device, "newLibraryWithSource:options:error:", source, options, error);
    void *function = TW_METAL_SEND(d, library, "newFunctionWithName:", name);
    if (function) pipeline = TW_METAL_SEND(d, d->device, "newComputePipelineStateWithFunction:error:", function, error);
    TW_METAL_SEND(d, function, "release");
    TW_METAL_SEND(d, library, "release");
    TW_METAL_SEND(d, options, "release");
    return pipeline;
}

static void tw_metal_require(tw_driver *d, const tw_gpu_kernel *kernel, const char *what, int64_t n, int64_t limit) {
    if (n > limit)
        TW_GPU_FAIL(d, TW_NO_DEVICE, "kernel '%s' needs %" PRId64 " %s, and its pipeline on %s allows %" PRId64
            ". Tune and export for the target 'metal' on this machine.", kernel->name, n, what, d->limits->name, limit);
}

static void tw_driver_load(tw_driver *d, const tw_gpu_kernel *kernel, tw_gpu_function *function) {
    const unsigned *threads = kernel->threads;
    void *error = NULL;
    if (d->status) return;
    void *pipeline = function->entry = tw_metal_compile(d, kernel, &error);
    if (!pipeline)
        TW_GPU_FAIL(d, TW_NO_DEVICE, "Metal cannot compile kernel '%s' for %s. Update macOS, or choose another "
            "device.\n%s", kernel->name, d->limits->name, tw_metal_text(d, error, "localizedDescription"));
    tw_metal_require(d, kernel, "threads in a block", threads[0] * threads[1] * threads[2],
        tw_metal_ask(d, pipeline, "maxTotalThreadsPerThreadgroup"));
    tw_metal_require(d, kernel, "threads in a warp", kernel->warp, tw_metal_ask(d, pipeline, "threadExecutionWidth"));
}

static void tw_driver_unload(tw_driver *d, tw_gpu_function function) { TW_METAL_SEND(d, function.entry, "release"); }

static void *tw_metal_buffer(tw_driver *d, size_t bytes, int storage) {
    void *buffer = NULL;
    if (!d->status && bytes <= (size_t)tw_metal_ask(d, d->device, "maxBufferLength"))
        buffer = TW_METAL_SEND(d, d->device, "newBufferWithLength:options:", TW_METAL_INT(bytes),
            TW_METAL_INT(storage));
    if (!buffer) TW_GPU_NO_MEMORY(d, "Metal has no buffer of %" PRIu64 " bytes", (uint64_t)bytes);
    return buffer;
}

static void *tw_driver_allocate(tw_driver *d, size_t bytes) { return tw_metal_buffer(d, bytes, TW_METAL_PRIVATE); }

static void tw_driver_synchronize(tw_driver *d) { (void)d; }

static void tw_driver_free(tw_driver *d, void *buffer) { TW_METAL_SEND(d, buffer, "release"); }

/* Copies lie in the stage one after another. macOS copies only multiples of 4 bytes. */
static size_t tw_metal_staged(tw_gpu_copy copy) { return tw_round_up(copy.bytes, 16); }

static void tw_metal_restage(tw_driver *d, size_t bytes) {
    TW_METAL_SEND(d, d->stage, "release");
    d->stage = bytes ? tw_metal_buffer(d, bytes, TW_METAL_SHARED) : NULL;
    d->stage_bytes = d->stage ? bytes : 0;
}

static void tw_metal_encode_copies(tw_driver *d, void *commands, const tw_gpu_batch *batch, bool writes) {
    const char *blit = "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:";
    if (writes ? !batch->writes : batch->writes == batch->copy_count) return;
    void *encoder = tw_metal_make(d, commands, "blitCommandEncoder");
    for (size_t k = 0, at = 0; k < batch->copy_count; at += tw_metal_staged(batch->copies[k++])) {
        const void *buffer = batch->copies[k].buffer, *bytes = TW_METAL_INT(tw_metal_staged(batch->copies[k]));
        if (writes && k < batch->writes) TW_METAL_SEND(d, encoder, blit, d->stage, TW_METAL_INT(at), buffer, 0, bytes);
        if (!writes && k >= batch->writes)
            TW_METAL_SEND(d, encoder, blit, buffer, 0, d->stage, TW_METAL_INT(at), bytes);
    }
    TW_METAL_SEND(d, encoder, "endEncoding");
}

/* The encoder is serial: each dispatch sees what the last one wrote. */
static void tw_metal_encode_launches(tw_driver *d, void *commands, const tw_gpu_batch *batch) {
    typedef void dispatch(void *, void *, tw_metal_size, tw_metal_size);
    void *encoder = batch->launch_bytes ? tw_metal_make(d, commands, "computeCommandEncoder") : NULL;
    if (!encoder) return;
    TW_GPU_EACH_LAUNCH(launch, batch) {
        const unsigned *threads = launch->kernel->threads;
        const int64_t *grid = launch->grid;
        TW_METAL_SEND(d, encoder, "setComputePipelineState:", launch->entry);
        for (int64_t slot = 0, *argument = launch->arguments; slot < launch->count; slot++, argument++) {
            if (slot < launch->buffers)
                TW_METAL_SEND(d, encoder, "setBuffer:offset:atIndex:", TW_METAL_INT(*argument), 0, TW_METAL_INT(slot));
            else
                TW_METAL_SEND(d, encoder, "setBytes:length:atIndex:", argument, TW_METAL_INT(8), TW_METAL_INT(slot));
        }
        ((dispatch *)d->objc_msgSend)(encoder, d->sel_registerName("dispatchThreadgroups:threadsPerThreadgroup:"),
            (tw_metal_size){(size_t)grid[0], (size_t)grid[1], (size_t)grid[2]},
            (tw_metal_size){threads[0], threads[1], threads[2]});
    }
    TW_METAL_SEND(d, encoder, "endEncoding");
}

/* With a pool of its own, since a queue blocks once 64 of its command buffers are held. */
static void tw_metal_submit(tw_driver *d, const tw_gpu_batch *batch) {
    enum { out_of_memory = 8 }; /* MTLCommandBufferError */
    void *pool = d->objc_autoreleasePoolPush(), *commands = tw_metal_make(d, d->queue, "commandBuffer");
    tw_metal_encode_copies(d, commands, batch, true);
    tw_metal_encode_launches(d, commands, batch);
    tw_metal_encode_copies(d, commands, batch, false);
    if (!d->status) {
        TW_METAL_SEND(d, commands, "commit");
        TW_METAL_SEND(d, commands, "waitUntilCompleted");
        void *error = TW_METAL_SEND(d, commands, "error");
        const char *cause = tw_metal_text(d, error, "localizedDescription");
        if (tw_metal_ask(d, error, "code") == out_of_memory) TW_GPU_NO_MEMORY(d, "%s", cause);
        if (error) TW_GPU_FAULT(d, "%s", cause);
    }
    d->objc_autoreleasePoolPop(pool);
}

static void tw_driver_run(tw_driver *d, const tw_gpu_batch *batch) {
    const tw_gpu_copy *copies = batch->copies;
    size_t bytes = 0, at = 0, k;
    for (k = 0; k < batch->copy_count; k++) bytes += tw_metal_staged(copies[k]);
    if (bytes > d->stage_bytes) tw_metal_restage(d, bytes);
    if (d->status) return;
    char *stage = TW_METAL_SEND(d, d->stage, "contents");
    for (k = 0; k < batch->writes; at += tw_metal_staged(copies[k++]))
        memcpy(stage + at, copies[k].host, copies[k].bytes);
    tw_metal_submit(d, batch);
    for (; k < batch->copy_count && !d->status; at += tw_metal_staged(copies[k++]))
        memcpy(copies[k].host, stage + at, copies[k].bytes);
    /* Writes alone are of weights, whose stage may be far larger than any run needs. */
    if (batch->writes == batch->copy_count && !batch->launch_bytes) tw_metal_restage(d, 0);
}
