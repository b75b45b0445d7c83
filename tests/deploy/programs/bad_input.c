/* Gives the decoder's library every kind of bad argument, and fails each of its allocations in turn.
 * It prints each message. Link it statically, with malloc and calloc wrapped: bad_input WEIGHTS OTHER_WEIGHTS
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static model_error error;

#define REQUIRE(x) \
    ((x) ? (void)0 : (fprintf(stderr, "line %d: %s: %s\n", __LINE__, #x, error.message), exit(1)))
#define GIVES(status, call) \
    (error.message[0] = 0, REQUIRE((call) == MODEL_##status), REQUIRE(*error.message), puts(error.message))

static int allocations_left = -1;
void *__real_malloc(size_t), *__real_calloc(size_t, size_t);
void *__wrap_malloc(size_t bytes) { return allocations_left-- ? __real_malloc(bytes) : NULL; }
void *__wrap_calloc(size_t count, size_t bytes) {
    return allocations_left-- ? __real_calloc(count, bytes) : NULL;
}

static int64_t ids[] = {3, 1, 4}, shapes[4][3];
static float cache[2 * 8], attended[3 * 8], keys[5 * 8], first[3 * 8];
static model_tensor in[2], out[2];

static void reset(void) {
    const int64_t right[4][3] = {{1, 3}, {1, 2, 8}, {1, 3, 8}, {1, 5, 8}};
    const void *data[] = {ids, cache, attended, keys};
    memcpy(shapes, right, sizeof shapes);
    ids[0] = 3;
    for (size_t k = 0; k < 4; k++) {
        const model_port *port;
        REQUIRE(!(k < 2 ? model_input(k, &port, NULL) : model_output(k - 2, &port, NULL)));
        REQUIRE(!model_wrap(port, data[k], shapes[k], k < 2 ? &in[k] : &out[k - 2], NULL));
    }
}

/* The run is refused, with or without a place for the message, and the next one is right. */
static void refused(model_instance *instance, model_status status) {
    REQUIRE(model_run_tensors(instance, in, 2, out, 2, NULL) == status);
    REQUIRE(model_run_tensors(instance, in, 2, out, 2, &error) == status);
    puts(error.message);
    reset();
    memset(attended, 0, sizeof attended);
    REQUIRE(!model_run_tensors(instance, in, 2, out, 2, &error) && !*error.message);
    REQUIRE(!memcmp(attended, first, sizeof first));
}

static void bad_runs(model_instance *instance) {
    const void *pointers[] = {ids, cache};
    void *results[] = {attended, keys};
    model_tensor made[2];
    reset();
    REQUIRE(!model_run_tensors(instance, in, 2, out, 2, &error) && attended[0] != 0);
    memcpy(first, attended, sizeof first);

    GIVES(BAD_ARGUMENT, model_run_tensors(NULL, in, 2, out, 2, &error));
    GIVES(BAD_ARGUMENT, model_run_tensors(instance, NULL, 2, out, 2, &error));
    GIVES(BAD_ARGUMENT, model_run_tensors(instance, in, 2, NULL, 2, &error));
    GIVES(BAD_ARGUMENT, model_run_tensors(instance, in, 1, out, 2, &error));
    GIVES(BAD_ARGUMENT, model_run_allocating(instance, in, 2, made, 3, &error));
    GIVES(BAD_ARGUMENT, model_run_allocating(instance, in, 2, NULL, 2, &error));
    GIVES(BAD_ARGUMENT, model_run(instance, pointers, 2, results, 2, &error));
    GIVES(BAD_ARGUMENT, model_run(instance, NULL, 2, results, 2, &error));
    in[0].data = NULL, refused(instance, MODEL_BAD_ARGUMENT);
    out[1].data = NULL, refused(instance, MODEL_BAD_ARGUMENT);
    in[1].shape = NULL, refused(instance, MODEL_BAD_ARGUMENT);
    in[0].dtype.bits = 32, refused(instance, MODEL_BAD_ARGUMENT);
    in[1].dtype.lanes = 4, refused(instance, MODEL_BAD_ARGUMENT);
    out[0].dtype.code = 0, refused(instance, MODEL_BAD_ARGUMENT);
    in[0].ndim = -1, refused(instance, MODEL_BAD_ARGUMENT);
    in[1].device.device_type = MODEL_CUDA, refused(instance, MODEL_BAD_ARGUMENT);
    shapes[1][2] = 7, refused(instance, MODEL_BAD_ARGUMENT);
    shapes[1][1] = -2, refused(instance, MODEL_BAD_ARGUMENT);
    shapes[1][1] = INT64_MAX / 2, refused(instance, MODEL_BAD_ARGUMENT);
    shapes[1][0] = 2, shapes[1][1] = 1, refused(instance, MODEL_BAD_ARGUMENT);
    shapes[3][1] = 4, refused(instance, MODEL_BAD_ARGUMENT);
    ids[0] = 10, refused(instance, MODEL_BAD_INPUT);

    ids[0] = 10;
    memset(made, 0xFF, sizeof made);
    GIVES(BAD_INPUT, model_run_allocating(instance, in, 2, made, 2, &error));
    REQUIRE(!made[0].data && !model_release(made, 2));
    reset();
    REQUIRE(!model_run_allocating(instance, in, 2, made, 2, &error) &&
        !memcmp(made[0].data, first, sizeof first));
    REQUIRE(
        !model_release(made, 2) && !model_release(made, 2) && model_release(NULL, 2) == MODEL_BAD_ARGUMENT);
}

static model_status create(model_options options) {
    model_instance *instance = (model_instance *)&error;
    model_status status = model_create(&options, &instance, &error);
    REQUIRE(!status == !!instance && !model_destroy(instance));
    REQUIRE(model_create(&options, &instance, NULL) == status && !model_destroy(instance));
    return status;
}

#define CREATE(...) create((model_options){.size = sizeof(model_options), __VA_ARGS__})

static void bad_options(const char *path, const char *other) {
    static char weights[1 << 16], long_path[3000];
    FILE *file = fopen(path, "rb");
    size_t bytes = fread(weights, 1, sizeof weights, file);
    REQUIRE(feof(file) && !fclose(file));
    for (size_t k = 0; k + 3 < sizeof long_path; k += 3) memcpy(long_path + k, "\xE2\x82\xAC", 3);

    GIVES(BAD_ARGUMENT, model_create(NULL, NULL, &error));
    GIVES(BAD_ARGUMENT, create((model_options){0}));
    GIVES(BAD_ARGUMENT, CREATE(.threads = -1));
    GIVES(BAD_ARGUMENT, CREATE(.device_index = -1));
    GIVES(BAD_ARGUMENT, CREATE(.weights_bytes = bytes));
    GIVES(BAD_ARGUMENT, CREATE(.weights = weights, .weights_bytes = bytes, .weights_path = path));
    GIVES(NO_DEVICE, CREATE(.device_index = 1));
    GIVES(NO_DEVICE, CREATE(.device_type = MODEL_METAL));
    GIVES(BAD_WEIGHTS, CREATE(.weights_path = ""));
    GIVES(BAD_WEIGHTS, CREATE(.weights_path = "."));
    GIVES(BAD_WEIGHTS, CREATE(.weights_path = long_path));
    GIVES(BAD_WEIGHTS, CREATE(.weights_path = other));
    GIVES(BAD_WEIGHTS, CREATE(.weights_path = "model.h"));
    GIVES(BAD_WEIGHTS, CREATE(.weights = weights, .weights_bytes = bytes + 1));
    GIVES(BAD_WEIGHTS, CREATE(.weights = weights, .weights_bytes = bytes - 1));
    for (size_t k = 0; k < bytes; k++) {
        char *start = memcpy(malloc(k), weights, k); /* of just that size, so that a read past it shows */
        REQUIRE(CREATE(.weights = start, .weights_bytes = k) == MODEL_BAD_WEIGHTS);
        free(start);
        weights[k] ^= 1;
        REQUIRE(CREATE(.weights = weights, .weights_bytes = bytes) == MODEL_BAD_WEIGHTS);
        weights[k] ^= 1;
    }
    puts(error.message);
    REQUIRE(
        !CREATE(.weights = weights, .weights_bytes = bytes, .threads = INT32_MAX, .device_type = MODEL_CPU));
    REQUIRE(!CREATE(.weights_path = path));

    struct {
        model_options known;
        int64_t newer;
    } later = {MODEL_DEFAULT_OPTIONS, 1};
    model_instance *instance;
    later.known.size = sizeof later;
    GIVES(BAD_ARGUMENT, model_create(&later.known, &instance, &error));
    later.newer = 0;
    REQUIRE(!model_create(&later.known, &instance, &error) && !model_destroy(instance));
}

static void short_of_memory(void) {
    const int64_t reversed[] = {3, -1};
    int refusals = 0;
    for (int allowed = 0, failed = 1; failed; allowed++) {
        model_instance *instance;
        model_tensor made[2];
        reset();
        in[0].data = ids + 2, in[0].strides = (int64_t *)reversed; /* so that it is copied */
        allocations_left = allowed;
        model_status status = model_create(NULL, &instance, &error);
        if (!status) status = model_run_allocating(instance, in, 2, made, 2, &error);
        failed = allocations_left < 0, allocations_left = -1, refusals += !!status;
        REQUIRE(failed ? status == MODEL_OUT_OF_MEMORY || status == MODEL_BAD_WEIGHTS : !status);
        if (!status) model_release(made, 2);
        reset();
        REQUIRE(!instance ||
            (!model_run_tensors(instance, in, 2, out, 2, &error) && !memcmp(attended, first, sizeof first)));
        model_destroy(instance);
    }
    REQUIRE(refusals >= 10);
}

int main(int argc, char **argv) {
    const model_port *port;
    model_instance *instance;
    REQUIRE(argc == 3 && !model_create(NULL, &instance, &error));
    GIVES(BAD_ARGUMENT, model_describe(NULL, &error));
    GIVES(BAD_ARGUMENT, model_input(0, NULL, &error));
    GIVES(BAD_ARGUMENT, model_output((size_t)-1, &port, &error));
    GIVES(BAD_ARGUMENT, model_input(2, &port, &error));
    GIVES(BAD_ARGUMENT, model_wrap(port, ids, NULL, in, &error));
    REQUIRE(!model_input(0, &port, &error));
    GIVES(BAD_ARGUMENT, model_wrap(port, ids, NULL, in, &error));
    GIVES(BAD_ARGUMENT, model_wrap(port, ids, ids, NULL, &error));
    bad_runs(instance);
    REQUIRE(!model_destroy(instance) && !model_destroy(NULL));
    bad_options(argv[1], argv[2]);
    short_of_memory();
    return 0;
}
