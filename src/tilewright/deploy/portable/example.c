/* Runs the model on raw files: first one for each input, and then one to write for each output.
 *
 *     cc -std=c99 -O3 example.c @name@.c -lm
 *     ./a.out input.bin output.bin
 *
 * If the weights are not built in, it reads @name@.weights from the folder that the program is in.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "@name@.h"

static tw_error error;

static void stop(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

static void check(tw_status status) {
    if (status != TW_OK) stop("@name@", error.message);
}

static void *allocate(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    if (!memory) stop("@name@", "out of memory");
    return memory;
}

static size_t bytes_of(const tw_port *port) {
    size_t bytes = port->element_bytes;
    for (int i = 0; i < port->ndim; i++) bytes *= (size_t)port->shape[i];
    return bytes;
}

static void *read_file(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    long length = !file || fseek(file, 0, SEEK_END) ? -1 : ftell(file);
    if (length < 0 || fseek(file, 0, SEEK_SET)) stop(path, "cannot open it");
    void *data = allocate(*bytes = (size_t)length);
    if (fread(data, 1, *bytes, file) != *bytes) stop(path, "cannot read it");
    fclose(file);
    return data;
}

int main(int argc, char **argv) {
    const tw_description *about;
    const tw_port *port;
    check(tw_describe(&about, &error));
    size_t inputs = about->input_count, count = inputs + about->output_count, bytes;
    if ((size_t)argc != count + 1) {
        fprintf(stderr, "usage: %s, with %d raw files to read and then %d to write\n", argv[0], (int)inputs,
            (int)about->output_count);
        return 2;
    }

    void **arrays = allocate(count * sizeof *arrays), *weights = NULL;
    for (size_t k = 0; k < count; k++) {
        check(k < inputs ? tw_input(k, &port, &error) : tw_output(k - inputs, &port, &error));
        arrays[k] = k < inputs ? read_file(argv[k + 1], &bytes) : allocate(bytes = bytes_of(port));
        if (bytes != bytes_of(port)) stop(argv[k + 1], "its length does not fit the input's shape");
    }

    tw_instance *instance;
    tw_options options = TW_DEFAULT_OPTIONS;
#ifdef TW_EXTERNAL_WEIGHTS
    char *path = strcpy(allocate(strlen(argv[0]) + sizeof "@name@.weights"), argv[0]), *slash = strrchr(path, '/');
    strcpy(slash ? slash + 1 : path, "@name@.weights");
    options.weights = weights = read_file(path, &options.weights_bytes);
    free(path);
#endif
    check(tw_create(&options, &instance, &error));
    check(tw_run(instance, (const void *const *)arrays, inputs, arrays + inputs, count - inputs, &error));
    tw_destroy(instance);

    for (size_t k = inputs; k < count; k++) {
        check(tw_output(k - inputs, &port, &error));
        FILE *file = fopen(argv[k + 1], "wb");
        if (!file || fwrite(arrays[k], 1, bytes_of(port), file) != bytes_of(port) || fclose(file))
            stop(argv[k + 1], "cannot write it");
    }
    for (size_t k = 0; k < count; k++) free(arrays[k]);
    free(arrays);
    free(weights);
    return 0;
}
