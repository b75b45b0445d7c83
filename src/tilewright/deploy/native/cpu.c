/* The engine for CPUs. It calls a program's entry as runtime/program.py says, on the pool of runtime/pool.ll.
 */

void *tw_pool_create(int64_t threads);
void tw_pool_reset(void *pool);
void tw_pool_destroy(void *pool);
void tw_parallel_for(void *pool, void *task, void *closure, int64_t count);

typedef struct tw_block {
    void *start;
    int64_t bytes;
    void *allocated;
} tw_block;

typedef struct tw_context {
    void (*parallel_for)(void *, void *, void *, int64_t);
    void *pool;
    char *scratch;
    int64_t scratch_stride, threads;
    void *(*allocate)(size_t);
    void (*release)(void *);
    int64_t *sizes;
    tw_block *blocks;
    void *profile;
} tw_context;

/* The memory of one run. It is kept for the next, so there are as many as have ever run at once. */
typedef struct tw_workspace {
    struct tw_workspace *next;
    tw_context context;
    tw_pages memory; /* the arena, and then each thread's scratch */
    tw_block blocks[];
} tw_workspace;

struct tw_engine {
    const tw_variant *variant;
    tw_pages weights;
    void *pool;
    int64_t threads, process;
    tw_lock lock;
    tw_workspace *idle;
};

static void tw_make_idle(tw_engine *engine, tw_workspace *workspace) {
    tw_lock_take(&engine->lock);
    workspace->next = engine->idle;
    __atomic_store_n(&engine->idle, workspace, __ATOMIC_RELEASE); /* so that a fork finds the list whole */
    tw_lock_give(&engine->lock);
}

static tw_workspace *tw_new_workspace(const tw_engine *engine) {
    const tw_variant *variant = engine->variant;
    /* Scratch on pages of its own, since a core's prefetcher reads ahead to the end of a page. */
    size_t arena = tw_round_up(variant->arena_bytes, TW_PAGE),
           stride = tw_round_up(variant->scratch_bytes, TW_PAGE);
    tw_pages memory = tw_pages_create(arena + (size_t)engine->threads * stride);
    tw_workspace *workspace =
        memory.start ? calloc(1, sizeof *workspace + variant->blocks * sizeof(tw_block)) : NULL;
    if (!workspace) {
        tw_pages_destroy(memory);
        return NULL;
    }
    workspace->memory = memory;
    workspace->context = (tw_context){tw_parallel_for, engine->pool, memory.start + arena, (int64_t)stride,
        engine->threads, malloc, free, NULL, workspace->blocks, NULL};
    return workspace;
}

/* A fork leaves behind the workers, and whoever held the lock. The child's first caller makes both anew, and
 * meanwhile `process` is negative, which holds back any other. */
static void tw_recover_from_fork(tw_engine *engine) {
    int64_t process = tw_process(), known;
    while ((known = __atomic_load_n(&engine->process, __ATOMIC_ACQUIRE)) != process) {
        if (known == -process || !__sync_bool_compare_and_swap(&engine->process, known, -process)) continue;
        tw_lock_create(&engine->lock);
        tw_pool_reset(engine->pool);
        __atomic_store_n(&engine->process, process, __ATOMIC_RELEASE);
    }
}

static tw_workspace *tw_take_workspace(tw_engine *engine) {
    tw_recover_from_fork(engine);
    tw_lock_take(&engine->lock);
    tw_workspace *workspace = engine->idle;
    if (workspace) engine->idle = workspace->next;
    tw_lock_give(&engine->lock);
    return workspace ? workspace : tw_new_workspace(engine);
}

/* The first variant that this CPU can run. */
static tw_status tw_choose_variant(const tw_variant **chosen, tw_error *error) {
    tw_error missing;
    for (*chosen = tw_variants; (*chosen)->entry; ++*chosen) {
        missing.message[0] = 0;
        for (const tw_feature *feature = (*chosen)->features; feature->name; feature++)
            if (!tw_has(feature)) strcat(strcat(missing.message, ", "), feature->name);
        if (!missing.message[0]) return TW_OK;
    }
    return tw_fail(error, TW_NO_DEVICE,
        "the model needs instructions that this CPU lacks: %s. Export it again, with one more target that "
        "describes this machine.",
        missing.message + 2);
}

static void tw_engine_destroy(tw_engine *engine) {
    if (engine->pool) tw_pool_destroy(engine->pool);
    for (tw_workspace *workspace; (workspace = engine->idle); free(workspace)) {
        engine->idle = workspace->next;
        for (size_t k = 0; k < engine->variant->blocks; k++) free(workspace->blocks[k].allocated);
        tw_pages_destroy(workspace->memory);
    }
    tw_pages_destroy(engine->weights);
    tw_lock_destroy(&engine->lock);
    free(engine);
}

static tw_status tw_engine_create(const tw_options *options, tw_engine **made, tw_error *error) {
    const tw_variant *variant;
    if (options->device_index)
        return tw_fail(error, TW_NO_DEVICE, "options.device_index is %d, but the CPU is device 0.",
            options->device_index);
    tw_status status = tw_choose_variant(&variant, error);
    if (status) return status;
    tw_engine *engine = calloc(1, sizeof *engine);
    if (!engine) return tw_fail(error, TW_OUT_OF_MEMORY, "out of memory for an instance.");
    int64_t wanted = options->threads ? options->threads : variant->threads,
            available = tw_available_threads();
    engine->variant = variant;
    engine->threads = available < 1 ? 1 : wanted < available ? wanted : available;
    engine->process = tw_process();
    tw_lock_create(&engine->lock);
    status = tw_load_weights(options, (size_t)(variant - tw_variants), &engine->weights, error);
    if (!status &&
        !((engine->pool = tw_pool_create(engine->threads)) && (engine->idle = tw_new_workspace(engine))))
        status = tw_fail(error, TW_OUT_OF_MEMORY,
            "out of memory for the model's %zu bytes of intermediate results.", variant->arena_bytes);
    if (status) tw_engine_destroy(engine);
    else *made = engine;
    return status;
}

static tw_status tw_engine_run(tw_engine *engine, tw_call *call, tw_error *error) {
    tw_workspace *workspace = tw_take_workspace(engine);
    if (!workspace)
        return tw_fail(error, TW_OUT_OF_MEMORY, "out of memory for one more run at the same time.");
    workspace->context.sizes = call->sizes;
    uint64_t mode = tw_swap_float_mode(TW_PLAIN_FLOATS); /* a host may trap on NaN, or flush small numbers */
    int32_t result = engine->variant->entry(
        &workspace->context, engine->weights.start, workspace->memory.start, call->tensors);
    tw_swap_float_mode(mode);
    tw_status status = TW_OK;
    if (result > 0) status = tw_fail(error, TW_BAD_INPUT, "%s", engine->variant->failures[result - 1]);
    if (result < 0)
        status = tw_fail(error, TW_OUT_OF_MEMORY,
            "out of memory while running the model. Use smaller inputs, and check any that give sizes.");
    for (size_t k = 0; k != TW_OUTPUTS && !status; k++) {
        void *data;
        size_t bytes = 0;
        if (tw_is_dynamic(&tw_outputs[k])) status = tw_place_output(call, k, &data, &bytes, error);
        if (!status && bytes) memcpy(data, call->tensors[TW_FIRST_OUTPUT + k], bytes);
    }
    tw_make_idle(engine, workspace);
    return status;
}
