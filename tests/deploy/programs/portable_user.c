/* Uses the model `embedding()` as C99 source, rightly and wrongly. It takes the weights' file. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define EXPECT(condition) if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, error.message), exit(1)
#define FAILS(call, status, words) EXPECT((call) == MODEL_##status && strstr(error.message, words))

static model_instance *instance;
static float table[10][4];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static long busy;

static model_status look_up(int64_t id, float *rows, model_error *error) {
    int64_t ids[] = {id, id, id};
    const void *inputs[] = {ids};
    void *outputs[] = {rows};
    return model_run(instance, inputs, 1, outputs, 1, error);
}

/* Until the threads have met often enough, each run is either right or refused. */
static void *contend(void *argument) {
    model_error error;
    for (long met = 0, id = *(int *)argument; met < 1000;) {
        float rows[3][4] = {{0}};
        model_status status = look_up(id, rows[0], &error);
        EXPECT(status == MODEL_BUSY ? !rows[2][0] : !status && !memcmp(rows[2], table[id], sizeof rows[2]));
        pthread_mutex_lock(&lock);
        met = busy += status == MODEL_BUSY;
        pthread_mutex_unlock(&lock);
    }
    return NULL;
}

static void misuse_weights(char *weights, size_t bytes) {
    model_error error;
    model_options options = MODEL_DEFAULT_OPTIONS;
    options.weights_path = "model.weights";
    FAILS(model_create(&options, &instance, &error), BAD_ARGUMENT, "opens no file");
    options.weights_path = NULL, options.weights = weights + 1, options.weights_bytes = bytes - 1;
    FAILS(model_create(&options, &instance, &error), BAD_ARGUMENT, "align");
    options.weights = weights;
    FAILS(model_create(&options, &instance, &error), BAD_WEIGHTS, "truncated");
    options.weights_bytes = bytes, weights[16] ^= 1;
    FAILS(model_create(&options, &instance, &error), BAD_WEIGHTS, "another model");
    weights[16] ^= 1, weights[70] ^= 1;
    FAILS(model_create(&options, &instance, &error), BAD_WEIGHTS, "checksum");
    weights[70] ^= 1, options.device_index = 1;
    FAILS(model_create(&options, &instance, &error), NO_DEVICE, "device_index");
    options.device_index = 0;
    EXPECT(!instance && !model_create(&options, &instance, &error));
}

static void misuse_tensors(void) {
    model_error error;
    const model_port *in, *out;
    model_tensor x, y;
    int64_t ids[6] = {0}, strides[] = {2};
    float rows[12];
    EXPECT(!model_input(0, &in, &error) && !model_output(0, &out, &error));
    EXPECT(!model_wrap(in, ids, NULL, &x, &error) && !model_wrap(out, rows, NULL, &y, &error));
    FAILS(model_run_tensors(instance, &y, 1, &y, 1, &error), BAD_ARGUMENT, "must be int64");
    FAILS(model_run_tensors(NULL, &x, 1, &y, 1, &error), BAD_ARGUMENT, "null");
    FAILS(look_up(0, NULL, &error), BAD_ARGUMENT, "null");
    FAILS(look_up(10, rows, &error), BAD_INPUT, "lookup");
    x.strides = strides;
    FAILS(model_run_tensors(instance, &x, 1, &y, 1, &error), BAD_ARGUMENT, "row-major");
    x.strides = NULL, y.data = ids;
    FAILS(model_run_tensors(instance, &x, 1, &y, 1, &error), BAD_ARGUMENT, "overlaps");
    y.data = rows;
    EXPECT(!model_run_tensors(instance, &x, 1, &y, 1, &error) && !memcmp(rows, table[0], sizeof table[0]));
    FAILS(model_run_allocating(instance, &x, 1, &y, 1, &error), BAD_ARGUMENT, "allocates nothing");
}

int main(int argc, char **argv) {
    static int64_t weights[1024];
    model_error error = {""};
    model_instance *second;
    float rows[12];
    FILE *file = fopen(argv[argc - 1], "rb");
    size_t bytes = fread(weights, 1, sizeof weights, file);
    fclose(file);
    EXPECT(!model_create(NULL, &instance, &error));
    for (int id = 0; id < 10; id++) {
        EXPECT(!look_up(id, rows, &error));
        memcpy(table[id], rows, sizeof table[id]);
    }
    FAILS(model_create(NULL, &second, &error), BUSY, "one instance");
    EXPECT(!second && !model_destroy(instance));
    FAILS(look_up(0, rows, &error), BAD_ARGUMENT, "destroyed");
    misuse_weights((char *)weights, bytes);
    misuse_tensors();

    pthread_t threads[3];
    int ids[] = {1, 2, 3};
    for (int k = 0; k < 3; k++) EXPECT(!pthread_create(&threads[k], NULL, contend, &ids[k]));
    for (int k = 0; k < 3; k++) pthread_join(threads[k], NULL);
    EXPECT(!model_destroy(instance));
    return fwrite(table, sizeof table, 1, stdout) != 1;
}
