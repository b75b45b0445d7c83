/* A GPU program, loaded on a device. Threads that run it take turns.
 *
 * Its script runs ahead of the device, and the launches gather into a batch, which goes out when the script
 * reads a result or ends. After a failure, all that the script asks for does nothing.
 */

#define TW_GPU_INPUTS (TW_INPUTS + TW_COUNTS_RUNS)
#define TW_GPU_MOST_BYTES 0x1p47

enum {
    TW_GPU_LONGEST_BATCH = 4096, /* launches */
    TW_GPU_LEAST_FETCH = 256     /* bytes, so that a shape comes back in one trip */
};

struct tw_engine {
    tw_lock lock;
    tw_driver driver;
    tw_gpu_limits limits;
    tw_gpu_function functions[TW_GPU_KERNELS + 1];
    void *buffers[TW_GPU_BUFFERS + 1];
    size_t room[TW_GPU_BUFFERS + 1];
    char *pending, *fetched; /* launches that have the numbers of their buffers; the start of one buffer */
    size_t pending_room, fetched_room;
    bool is_running; /* a run was not waited for */
    void *its_stream;

    /* Of the run in progress */
    tw_call *call;
    size_t needed[TW_GPU_BUFFERS + 1], pending_bytes, fetched_bytes;
    int pending_count, fetched_buffer;
    bool has_sent;
    tw_gpu_copy copies[TW_TENSORS + TW_GPU_CHECKS + 2]; /* a state may go both ways */
    unsigned char flags[TW_GPU_CHECKS + 1];
};

/* Gives 0, or the number of a refusal. */
static int tw_gpu_script(tw_engine *e, int64_t *sizes);

static bool tw_gpu_make_room(tw_engine *e, char **block, size_t *room, size_t bytes) {
    if (bytes <= *room) return true;
    char *larger = realloc(*block, 2 * bytes);
    if (!larger) return !TW_GPU_NO_HOST_MEMORY(&e->driver);
    *block = larger;
    *room = 2 * bytes;
    return true;
}

static void tw_gpu_transfer(tw_engine *e, int buffer, void *host, size_t bytes, bool writes) {
    tw_gpu_copy copy = {e->buffers[buffer], host, bytes, false};
    if (bytes) tw_driver_run(&e->driver, &(tw_gpu_batch){&copy, writes, 1, NULL, 0, NULL, false});
}

/* All runs share the buffers. */
static void tw_gpu_catch_up(tw_engine *e) {
    if (e->is_running) tw_driver_synchronize(&e->driver);
    e->is_running &= e->driver.status != TW_OK;
}

/* Kernels use a state where it lies, if they can. Other tensors are copied, so that a graph need not change. */
static bool tw_gpu_is_lent(const tw_engine *e, int64_t buffer) {
    return TW_IS_STATE(buffer) && e->call && e->call->on_gpu[buffer] && (uintptr_t)e->call->tensors[buffer] % 16 == 0;
}

/* Gives each buffer what the run needs. Once a part of the run has gone out, a buffer keeps what it holds. */
static void tw_gpu_grow(tw_engine *e) {
    for (int k = 0; k < TW_GPU_BUFFERS && !e->driver.status; k++) {
        size_t needed = e->needed[k], held = e->room[k], kept = e->has_sent ? held : 0;
        if ((e->buffers[k] && needed <= held) || tw_gpu_is_lent(e, k)) continue;
        tw_gpu_catch_up(e);
        void *contents = kept ? malloc(kept) : NULL;
        if (kept && !contents) TW_GPU_NO_HOST_MEMORY(&e->driver);
        tw_gpu_transfer(e, k, contents, kept, false);
        tw_driver_free(&e->driver, e->buffers[k]);
        size_t room = held ? needed + needed / 2 : needed;
        /* No API has empty buffers. */
        e->buffers[k] = tw_driver_allocate(&e->driver, tw_round_up(room ? room : 1, 16));
        e->room[k] = e->buffers[k] ? room : 0;
        tw_gpu_transfer(e, k, contents, kept, true);
        free(contents);
    }
}

static void tw_gpu_add_copy(tw_engine *e, tw_gpu_batch *batch, int buffer, void *host, size_t bytes) {
    bool on_gpu = buffer < TW_TENSORS && e->call->on_gpu[buffer] && host != e->fetched;
    if (!bytes || tw_gpu_is_lent(e, buffer)) return;
    e->copies[batch->copy_count++] = (tw_gpu_copy){e->buffers[buffer], host, bytes, on_gpu};
}

/* The pending launches, after the inputs if those have not gone yet. Add any reads, and send it. */
static tw_gpu_batch tw_gpu_next_batch(tw_engine *e) {
    void **stream = e->call->has_stream ? &e->call->stream : NULL;
    tw_gpu_batch batch = {e->copies, 0, 0, e->pending, e->pending_bytes, stream, false};
    tw_gpu_grow(e);
    for (int k = 0; k < TW_GPU_INPUTS && !e->has_sent; k++)
        tw_gpu_add_copy(e, &batch, k, e->call->tensors[k], e->needed[k]);
    batch.writes = batch.copy_count;
    TW_GPU_EACH_LAUNCH(launch, &batch)
        for (int64_t *x = launch->arguments; x < launch->arguments + launch->buffers; x++)
            *x = (intptr_t)(tw_gpu_is_lent(e, *x) ? e->call->tensors : e->buffers)[*x];
    return batch;
}

static void tw_gpu_send(tw_engine *e, tw_gpu_batch batch) {
    tw_driver_run(&e->driver, &batch);
    e->pending_bytes = e->pending_count = 0;
    e->has_sent = true;
}

/* ---- What a script calls. Not every script calls each. */

/* `roughly` is the same size in floating point, where it cannot have wrapped. */
__attribute__((unused)) static void tw_gpu_reserve(tw_engine *e, int buffer, int64_t bytes, double roughly) {
    if (roughly > TW_GPU_MOST_BYTES || bytes > (int64_t)TW_GPU_MOST_BYTES)
        TW_GPU_NO_MEMORY(&e->driver, "a tensor would have %.0f bytes", roughly);
    else if (bytes > (int64_t)e->needed[buffer])
        e->needed[buffer] = (size_t)bytes;
}

/* `numbers` are the grid, and then the sizes. */
__attribute__((unused)) static void tw_gpu_queue(tw_engine *e, int number, const int64_t *numbers) {
    const tw_gpu_template *form = &tw_gpu_templates[number];
    const tw_gpu_kernel *kernel = &tw_gpu_kernels[form->kernel];
    if (numbers[0] < 1 || numbers[1] < 1 || numbers[2] < 1) return;
    for (int axis = 0; axis < 3; axis++) {
        int64_t most = e->limits.grid[axis], by_threads = UINT32_MAX / kernel->threads[axis];
        if (TW_GPU_KIND != TW_CUDA && by_threads < most) most = by_threads;
        if (numbers[axis] > most)
            TW_GPU_FAIL(&e->driver, TW_BAD_INPUT, "at these sizes kernel '%s' needs %" PRId64 " blocks along %c, "
                "and %s allows %" PRId64 ". Use smaller inputs, or export with input_shapes.", kernel->name,
                numbers[axis], "xyz"[axis], e->limits.name, most);
    }
    if (e->pending_count == TW_GPU_LONGEST_BATCH) tw_gpu_send(e, tw_gpu_next_batch(e));
    int count = form->buffers + form->sizes;
    size_t end = e->pending_bytes + sizeof(tw_gpu_launch) + (size_t)count * sizeof(int64_t);
    if (e->driver.status || !tw_gpu_make_room(e, &e->pending, &e->pending_room, end)) return;
    tw_gpu_launch *launch = (void *)(e->pending + e->pending_bytes);
    *launch = (tw_gpu_launch){
        kernel, e->functions[form->kernel].entry, {numbers[0], numbers[1], numbers[2]}, form->buffers, count};
    for (int k = 0; k < form->buffers; k++) launch->arguments[k] = tw_gpu_operands[form->first_operand + k];
    for (int k = 0; k < form->sizes; k++) launch->arguments[form->buffers + k] = numbers[3 + k];
    e->pending_bytes = end;
    e->pending_count++;
    e->fetched_bytes = 0;
}

/* The bits of an element, or 0 if there is none. */
__attribute__((unused)) static uint64_t tw_gpu_read(tw_engine *e, int buffer, int64_t position, size_t width) {
    uint64_t bits = 0;
    size_t held = e->needed[buffer];
    if (e->driver.status || (uint64_t)position >= held / width) return 0;
    size_t at = (size_t)position * width;
    bool is_at_hand = buffer < TW_GPU_INPUTS && !e->call->on_gpu[buffer];
    if (!is_at_hand && (buffer != e->fetched_buffer || at + width > e->fetched_bytes)) {
        size_t bytes = held - at < TW_GPU_LEAST_FETCH ? held : at + TW_GPU_LEAST_FETCH;
        if (!tw_gpu_make_room(e, &e->fetched, &e->fetched_room, bytes)) return 0;
        tw_gpu_batch batch = tw_gpu_next_batch(e);
        tw_gpu_add_copy(e, &batch, buffer, e->fetched, bytes);
        tw_gpu_send(e, batch);
        e->fetched_buffer = buffer;
        e->fetched_bytes = bytes;
    }
    const char *start = is_at_hand ? e->call->tensors[buffer] : e->fetched;
    if (!e->driver.status) memcpy(&bits, start + at, width);
    return bits;
}

/* ---- The engine */

static tw_driver *tw_gpu_begin(tw_engine *e, tw_error *error) {
    e->driver.status = TW_OK;
    e->driver.error = error;
    return &e->driver;
}

static void tw_engine_destroy(tw_engine *e) {
    tw_error ignored;
    if (!tw_gpu_is_forked()) { /* a child must not free what is its parent's */
        tw_driver *d = tw_gpu_begin(e, &ignored);
        tw_driver_enter(d);
        tw_gpu_catch_up(e);
        for (int k = 0; k < TW_GPU_BUFFERS; k++) tw_driver_free(d, e->buffers[k]);
        for (int k = 0; k < TW_GPU_KERNELS; k++) tw_driver_unload(d, e->functions[k]);
        tw_driver_leave(d);
        tw_driver_close(tw_gpu_begin(e, &ignored));
        tw_lock_destroy(&e->lock);
    }
    free(e->pending);
    free(e->fetched);
    free(e);
}

static void tw_gpu_fill(tw_engine *e, char *weights) {
    tw_driver_enter(&e->driver);
    for (int k = 0; k < TW_GPU_KERNELS; k++) tw_driver_load(&e->driver, &tw_gpu_kernels[k], &e->functions[k]);
    memcpy(e->needed, tw_gpu_least, sizeof e->needed);
    tw_gpu_grow(e);
    for (int k = 0; k < TW_GPU_CONSTANTS; k++) /* one by one, so that they are never staged all at once */
        tw_gpu_transfer(e, TW_TENSORS + k, weights + tw_gpu_constant_starts[k], tw_gpu_least[TW_TENSORS + k], true);
    tw_driver_leave(&e->driver);
}

static tw_status tw_engine_create(const tw_options *options, tw_engine **engine, tw_error *error) {
    tw_status status = tw_gpu_check_not_forked(error);
    if (status) return status;
    tw_engine *e = calloc(1, sizeof *e);
    if (!e) return tw_fail(error, TW_OUT_OF_MEMORY, "out of memory while creating the model.");
    tw_lock_create(&e->lock);
    tw_driver *d = tw_gpu_begin(e, error);
    tw_driver_open(d, options->device_index, &e->limits);
    tw_gpu_check_device(d, &e->limits);
    tw_pages weights;
    if (!d->status && !(d->status = tw_load_weights(options, 0, &weights, error))) {
        tw_gpu_fill(e, weights.start);
        tw_pages_destroy(weights);
    }
    if ((status = d->status)) tw_engine_destroy(e);
    else *engine = e;
    return status;
}

/* Sends the last launches, and reads the outputs and the flags of the checks. */
static void tw_gpu_finish(tw_engine *e) {
    tw_driver *d = &e->driver;
    tw_gpu_batch batch = tw_gpu_next_batch(e);
    for (int k = 0; k < TW_GPU_INPUTS; k++)
        if (TW_IS_STATE(k)) tw_gpu_add_copy(e, &batch, k, e->call->tensors[k], e->needed[k]);
    for (int k = TW_GPU_INPUTS; k < TW_TENSORS && !d->status; k++) {
        void *data = e->call->tensors[k];
        size_t bytes = tw_gpu_least[k];
        if (!data) d->status = tw_place_output(e->call, (size_t)(k - TW_GPU_INPUTS), &data, &bytes, d->error);
        tw_gpu_add_copy(e, &batch, k, data, bytes);
    }
    memset(e->flags, 0, sizeof e->flags);
    for (int k = 0; k < TW_GPU_CHECKS; k++)
        tw_gpu_add_copy(e, &batch, tw_gpu_flags[k], &e->flags[k], e->needed[tw_gpu_flags[k]] > 0);
    batch.leaves_running = e->call->may_not_wait;
    for (size_t k = 0; k < batch.copy_count; k++) batch.leaves_running &= batch.copies[k].on_gpu;
    if (batch.leaves_running && !d->status) e->is_running = true, e->its_stream = e->call->stream;
    tw_gpu_send(e, batch);
    for (int k = 0; k < TW_GPU_CHECKS; k++)
        if (e->flags[k]) TW_GPU_FAIL(d, TW_BAD_INPUT, "%s", tw_gpu_failures[k]);
}

static tw_status tw_engine_run(tw_engine *e, tw_call *call, tw_error *error) {
    tw_status status = tw_gpu_check_not_forked(error); /* first, since a fork may have left the lock held */
    if (status) return status;
    tw_lock_take(&e->lock);
    tw_driver *d = tw_gpu_begin(e, error);
    e->call = call;
    e->pending_bytes = e->fetched_bytes = e->pending_count = 0;
    e->has_sent = false;
    memcpy(e->needed, tw_gpu_least, sizeof e->needed);
    tw_driver_enter(d);
    if (!call->has_stream || call->stream != e->its_stream) tw_gpu_catch_up(e);
    int refusal = tw_gpu_script(e, call->sizes);
    if (refusal) TW_GPU_FAIL(d, TW_BAD_INPUT, "%s", tw_gpu_refusals[refusal - 1]);
    tw_gpu_finish(e);
    tw_driver_leave(d);
    status = d->status;
    tw_lock_give(&e->lock);
    return status;
}
