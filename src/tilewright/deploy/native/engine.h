/* Between the common runtime and an engine, which runs the program on one kind of device.
 *
 * A library is one C99 translation unit: the public header, the model's tables, this file, ports.c,
 * checksum.c, system.c, weights.c, runtime.c and then the engine. All but the interface is static.
 *
 * The tables are TW_INPUTS and TW_OUTPUTS, the counts of `tw_inputs` and `tw_outputs`, which are ports;
 * TW_COUNTS_RUNS, which is 1 if the program has a hidden last input; and TW_INPUT_SIZES and TW_SIZES,
 * the counts of the inputs' symbolic dimensions and of all of them.
 */

#define TW_TENSORS (TW_INPUTS + TW_COUNTS_RUNS + TW_OUTPUTS)

/* One run, with its arguments checked. The first two arrays are as in runtime/program.py. */
typedef struct tw_call {
    void *tensors[TW_TENSORS + 1]; /* dense, aligned and not null; but null for an output of dynamic shape */
    int64_t sizes[TW_SIZES + 1];
    char on_gpu[TW_TENSORS + 1]; /* whether each tensor is */
    char has_stream, may_not_wait;
    void *stream;
} tw_call;

typedef struct tw_engine tw_engine;

/* ---- What an engine defines. A failure frees what it took, and says why in `error`, which is not null. */

/* `options` is whole, and no number in it is negative. */
static tw_status tw_engine_create(const tw_options *options, tw_engine **engine, tw_error *error);

/* Several threads may be in this at once. For each output of dynamic shape, it writes the sizes to
 * `call->sizes`, asks `tw_place_output` where the elements go, and copies them there. */
static tw_status tw_engine_run(tw_engine *engine, tw_call *call, tw_error *error);

static void tw_engine_destroy(tw_engine *engine);

/* ---- What it may use */

/* Writes a message, as printf would, and returns `status`. */
static tw_status tw_fail(tw_error *error, tw_status status, const char *format, ...);

static tw_status tw_place_output(tw_call *call, size_t output, void **data, size_t *bytes, tw_error *error);

/* Zeroed and page-aligned; `start` is null if there was no memory. Freeing that is allowed. */
typedef struct tw_pages {
    char *start;
    void *mapping;
    size_t mapped;
} tw_pages;

static tw_pages tw_pages_create(size_t bytes);
static void tw_pages_destroy(tw_pages pages);

/* Finds, checks and copies one of the engine's arrays of weights. */
static tw_status tw_load_weights(
    const tw_options *options, size_t section, tw_pages *weights, tw_error *error);

/* system.c also gives `tw_lock`, with tw_lock_create, _take, _give and _destroy, each on a pointer to one.
 * On Windows it includes windows.h. */
