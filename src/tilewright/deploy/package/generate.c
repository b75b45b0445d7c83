/* Continues a prompt with the likeliest token at each step, and prints the new tokens' numbers.
 *
 *     cc example.c -L. -l@name@ -Wl,-rpath,"$PWD"
 *     ./a.out 20 504 3575 282
 *
 * The first number is how many tokens to make, and the others are the prompt. The state is the cache of one
 * sequence: start it as zeros, and pass it again, with the same shape, at every step.
 */
#include <stdio.h>
#include <stdlib.h>

#include "@name@.h"

enum { TOKENS, POSITION, STATE, INPUTS };

static tw_error error;

static void stop(const char *problem) {
    fprintf(stderr, "@name@: %s\n", problem);
    exit(1);
}

static void check(tw_status status) {
    if (status != TW_OK) stop(error.message);
}

static void *allocate(int64_t count, size_t size) {
    void *memory = calloc((size_t)count, size);
    if (!memory) stop("out of memory");
    return memory;
}

static int64_t number(const char *word) {
    char *end;
    long long value = strtoll(word, &end, 10);
    if (end == word || *end || value < 0 || value > INT32_MAX) stop("each argument must be a whole number");
    return value;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s COUNT TOKEN ...\n", argv[0]);
        return 2;
    }
    int64_t wanted = number(argv[1]), count = argc - 2, position = 0;
    int64_t *tokens = (int64_t *)allocate(count, sizeof *tokens);
    for (int64_t i = 0; i < count; i++) tokens[i] = number(argv[i + 2]);

    const tw_port *ports[INPUTS], *result;
    for (size_t k = 0; k < INPUTS; k++) check(tw_input(k, &ports[k], &error));
    check(tw_output(0, &result, &error));
    const int64_t *declared = ports[STATE]->shape;
    int64_t shape[2] = {declared[0] < 0 ? count + wanted : declared[0], declared[1]};
    void *state = allocate(shape[0] * shape[1], ports[STATE]->element_bytes);
    float *logits = (float *)allocate(result->shape[0], sizeof *logits);

    tw_instance *instance;
    tw_tensor inputs[INPUTS], output;
    check(tw_create(NULL, &instance, &error));
    check(tw_wrap(ports[POSITION], &position, NULL, &inputs[POSITION], &error));
    check(tw_wrap(ports[STATE], state, shape, &inputs[STATE], &error));
    check(tw_wrap(result, logits, NULL, &output, &error));
    for (int64_t made = 0; made < wanted; made++) {
        check(tw_wrap(ports[TOKENS], tokens, &count, &inputs[TOKENS], &error));
        check(tw_run_tensors(instance, inputs, INPUTS, &output, 1, &error));
        int64_t best = 0;
        for (int64_t i = 1; i < result->shape[0]; i++)
            if (logits[i] > logits[best]) best = i;
        printf("%lld\n", (long long)best);
        position += count;
        tokens[0] = best;
        count = 1;
    }
    tw_destroy(instance);
    free(logits);
    free(state);
    free(tokens);
    return 0;
}
