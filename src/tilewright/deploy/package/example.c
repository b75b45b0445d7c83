/* Runs the model on raw files: first one for each input, and then one to write for each output.
 *
 *     cc example.c -L. -l@name@ -Wl,-rpath,"$PWD"
 *     ./a.out input.bin output.bin
 *
 * The -Wl flag tells the program where the library is; LD_LIBRARY_PATH would do as well.
 * An input's last dynamic size follows from the length of its file. Any others are 1, unless they are given
 * before the files, as in batch=2.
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

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) stop("@name@", "out of memory");
    return memory;
}

static size_t bytes_of(const tw_port *port, const int64_t *shape) {
    size_t bytes = port->element_bytes;
    for (int i = 0; i < port->ndim; i++) bytes *= (size_t)shape[i];
    return bytes;
}

static void show(FILE *stream, const char *label, const tw_port *port, const int64_t *shape) {
    fprintf(stream, "%s %s: %s[", label, port->name, port->type_name);
    for (int i = 0; i < port->ndim; i++) {
        if (shape[i] < 0) fprintf(stream, "%s%s", i ? ", " : "", port->size_names[i]);
        else fprintf(stream, "%s%lld", i ? ", " : "", (long long)shape[i]);
    }
    fprintf(stream, "]\n");
}

typedef struct input {
    const tw_port *port;
    int64_t *shape; /* -1 where a size is not known yet */
} input;

/* Gives a value to every size that has the first `length` characters of `name`. Returns how many do. */
static int set_size(input *inputs, const char *name, size_t length, int64_t value) {
    int found = 0;
    for (; inputs->port; inputs++)
        for (int i = 0; i < inputs->port->ndim; i++) {
            const char *own = inputs->port->size_names[i];
            if (own && strlen(own) == length && !strncmp(own, name, length))
                inputs->shape[i] = value, found++;
        }
    return found;
}

static void fit_shape(input *inputs, const input *one, size_t bytes) {
    const char *last = NULL;
    for (int i = one->port->ndim; i--;) {
        if (one->shape[i] >= 0) continue;
        const char *name = one->port->size_names[i];
        set_size(inputs, name, strlen(name), 1);
        last = last ? last : name;
    }
    for (size_t low = 0, high = bytes; last;) { /* by bisection, since one name may be several sizes */
        size_t middle = (low + high) / 2;
        double product = (double)one->port->element_bytes;
        set_size(inputs, last, strlen(last), (int64_t)middle);
        for (int i = 0; i < one->port->ndim; i++) product *= (double)one->shape[i];
        if (low == high) break;
        if (product < (double)bytes) low = middle + 1;
        else high = middle;
    }
}

static void *read_file(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    long length = !file || fseek(file, 0, SEEK_END) ? -1 : ftell(file);
    if (length < 0 || fseek(file, 0, SEEK_SET)) stop(path, "cannot open it");
    void *data = allocate(*bytes = (size_t)length, 1);
    if (fread(data, 1, *bytes, file) != *bytes) stop(path, "cannot read it");
    fclose(file);
    return data;
}

static void write_file(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file)) stop(path, "cannot write it");
}

static void usage(const char *program, const tw_description *about) {
    const tw_port *port;
    fprintf(stderr, "usage: %s [SIZE=N ...] INPUT ... OUTPUT ..., with a raw file for each of:\n", program);
    for (size_t k = 0; k < about->input_count + about->output_count; k++) {
        int is_input = k < about->input_count;
        check(is_input ? tw_input(k, &port, &error) : tw_output(k - about->input_count, &port, &error));
        show(stderr, is_input ? "  input" : "  output", port, port->shape);
    }
    exit(2);
}

int main(int argc, char **argv) {
    const tw_description *about;
    check(tw_describe(&about, &error));
    size_t input_count = about->input_count, output_count = about->output_count;
    if ((size_t)argc <= input_count + output_count) usage(argv[0], about);
    char **paths = argv + argc - input_count - output_count;

    input *inputs = (input *)allocate(input_count, sizeof *inputs);
    for (size_t k = 0; k < input_count; k++) {
        check(tw_input(k, &inputs[k].port, &error));
        inputs[k].shape = (int64_t *)allocate((size_t)inputs[k].port->ndim, sizeof(int64_t));
        memcpy(inputs[k].shape, inputs[k].port->shape, (size_t)inputs[k].port->ndim * sizeof(int64_t));
    }
    for (char **word = argv + 1; word < paths; word++) {
        char *equals = strrchr(*word, '='), *end = NULL;
        int64_t value = equals && equals[1] ? strtoll(equals + 1, &end, 10) : -1;
        if (value < 0 || *end || !set_size(inputs, *word, (size_t)(equals - *word), value))
            usage(argv[0], about);
    }

    tw_tensor *tensors = (tw_tensor *)allocate(input_count + output_count, sizeof *tensors);
    for (size_t k = 0; k < input_count; k++) {
        size_t bytes;
        void *data = read_file(paths[k], &bytes);
        fit_shape(inputs, &inputs[k], bytes);
        show(stdout, "input", inputs[k].port, inputs[k].shape);
        if (bytes_of(inputs[k].port, inputs[k].shape) != bytes)
            stop(paths[k], "its length does not fit the shape");
        check(tw_wrap(inputs[k].port, data, inputs[k].shape, &tensors[k], &error));
    }

    tw_instance *instance;
    tw_options options = TW_DEFAULT_OPTIONS;
    tw_tensor *outputs = tensors + input_count;
    check(tw_create(&options, &instance, &error));
    check(tw_run_allocating(instance, tensors, input_count, outputs, output_count, &error));
    tw_destroy(instance);

    for (size_t k = 0; k < output_count; k++) {
        const tw_port *port;
        check(tw_output(k, &port, &error));
        show(stdout, "output", port, outputs[k].shape);
        write_file(paths[input_count + k], outputs[k].data, bytes_of(port, outputs[k].shape));
    }
    tw_release(outputs, output_count);
    for (size_t k = 0; k < input_count; k++) free(tensors[k].data), free(inputs[k].shape);
    free(tensors);
    free(inputs);
    return 0;
}
