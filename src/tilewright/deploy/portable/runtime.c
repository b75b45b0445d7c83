/* The one instance, and its runs. Nothing here allocates or calls the system. */

/* C99 has nothing atomic. The last kind of flag is safe against interrupts, but not against threads. */
#if __STDC_VERSION__ >= 201112L && !defined(__STDC_NO_ATOMICS__)
#include <stdatomic.h>
#endif
#if defined(ATOMIC_INT_LOCK_FREE) && ATOMIC_INT_LOCK_FREE == 2
typedef atomic_int tw_flag;
static int tw_swap(tw_flag *flag, int value) { return atomic_exchange(flag, value); }
#elif defined(__GCC_ATOMIC_INT_LOCK_FREE) && __GCC_ATOMIC_INT_LOCK_FREE == 2
typedef int tw_flag;
static int tw_swap(tw_flag *flag, int value) { return __atomic_exchange_n(flag, value, __ATOMIC_SEQ_CST); }
#elif defined(_MSC_VER)
#include <intrin.h>
typedef volatile long tw_flag;
static int tw_swap(tw_flag *flag, int value) { return (int)_InterlockedExchange(flag, value); }
#else
typedef volatile int tw_flag;
static int tw_swap(tw_flag *flag, int value) {
    int before = *flag;
    *flag = value;
    return before;
}
#endif

#define TW_FIRST_OUTPUT (TW_INPUTS + TW_COUNTS_RUNS)

struct tw_instance {
    const unsigned char *weights; /* null unless it has been created */
    int64_t runs;
    tw_flag taken, running;
};

static tw_instance tw_only;

/* Called through this, the kernels cannot be moved out from between the changes of a flag. */
static int (*const volatile tw_steps)(const unsigned char *, void *const *) = tw_main;

static tw_status tw_find_weights(const tw_options *options, const unsigned char **weights, tw_error *error) {
    const char *name = "options.weights", *file = (const char *)options->weights;
    const uint16_t one = 1;
    if (options->weights_path)
        return tw_fail(error, TW_BAD_ARGUMENT, "this model opens no file. Give the file's contents as %s.", name);
    if (!file) {
#ifdef TW_EMBEDS
        *weights = (const unsigned char *)&tw_embedded;
        return TW_OK;
#else
        return tw_fail(error, TW_BAD_WEIGHTS, "the weights are not built in. Give the contents of " TW_WEIGHTS_NAME
            " as %s.", name);
#endif
    }
    if (!*(const char *)&one)
        return tw_fail(error, TW_BAD_WEIGHTS, TW_WEIGHTS_NAME " is little-endian, and this processor is not. "
            "Build the weights in.");
    if ((uintptr_t)file % 8)
        return tw_fail(error, TW_BAD_ARGUMENT, "%s are used where they lie, so align them to 8 bytes.", name);
    tw_status status = tw_check_header(name, file, options->weights_bytes, error);
    if (status) return status;
    tw_hash hash = tw_hash_start();
    tw_hash_stripes(&hash, file + TW_HEADER_BYTES, tw_sections[0].bytes);
    *weights = (const unsigned char *)file + TW_HEADER_BYTES;
    return tw_check_section(name, 0, &hash, error);
}

tw_status tw_create(const tw_options *given, tw_instance **instance, tw_error *error) {
    tw_options options = TW_DEFAULT_OPTIONS;
    const unsigned char *weights = NULL;
    (void)tw_size_names, (void)tw_input_sizes, (void)tw_output_sizes; /* every shape is static */
    if (!instance) return tw_is_null("instance", error);
    *instance = NULL;
    tw_status status = tw_read_options(given, &options, error);
    if (status) return status;
    if (options.device_index)
        return tw_fail(error, TW_NO_DEVICE, "options.device_index is %d, but the only CPU is 0.", (int)options.device_index);
    if ((status = tw_find_weights(&options, &weights, error))) return status;
    if (tw_swap(&tw_only.taken, 1))
        return tw_fail(error, TW_BUSY, "the model's memory is static, so it has one instance. Destroy that first.");
    tw_only.weights = weights;
    tw_only.runs = 0;
    *instance = &tw_only;
    return tw_succeed(error);
}

tw_status tw_destroy(tw_instance *instance) {
    if (!instance) return TW_OK;
    if (instance != &tw_only) return TW_BAD_ARGUMENT;
    if (tw_swap(&instance->running, 1)) return TW_BUSY;
    instance->weights = NULL;
    tw_swap(&instance->running, 0);
    tw_swap(&instance->taken, 0);
    return TW_OK;
}

typedef struct tw_call {
    void *tensors[TW_FIRST_OUTPUT + TW_OUTPUTS + 1];
    size_t bytes[TW_FIRST_OUTPUT + TW_OUTPUTS + 1];
} tw_call;

/* With no memory to copy a tensor into, generated code must be able to use it where it lies. */
static tw_status tw_bind(tw_call *call, size_t at, int is_output, const tw_port *port, const tw_tensor *tensor,
    tw_error *error) {
    const char *side = is_output ? "output" : "input";
    tw_status status = tw_check_tensor(side, port, tensor, &call->bytes[at], error);
    if (status || !call->bytes[at]) return status;
    if (!tw_is_dense(port, tensor))
        return tw_fail(error, TW_BAD_ARGUMENT, "%s '%s' must be row-major, and aligned to an element.", side, port->name);
    uintptr_t start = (uintptr_t)(call->tensors[at] = tw_first_element(tensor));
    for (size_t k = 0; is_output && k < at; k++) {
        uintptr_t other = (uintptr_t)call->tensors[k];
        if (start < other + call->bytes[k] && other < start + call->bytes[at])
            return tw_fail(error, TW_BAD_ARGUMENT, "output '%s' overlaps another tensor. Give it its own memory.", port->name);
    }
    return TW_OK;
}

static tw_status tw_execute(tw_instance *instance, const tw_tensor *inputs, const tw_tensor *outputs, tw_error *error) {
    tw_call call = {{NULL}, {0}};
    tw_status status = TW_OK;
    if (instance != &tw_only) return tw_fail(error, TW_BAD_ARGUMENT, "`instance` is not this model's.");
    for (size_t k = 0; k != TW_INPUTS && !status; k++) status = tw_bind(&call, k, 0, &tw_inputs[k], &inputs[k], error);
    for (size_t k = 0; k != TW_OUTPUTS && !status; k++)
        status = tw_bind(&call, TW_FIRST_OUTPUT + k, 1, &tw_outputs[k], &outputs[k], error);
    if (status) return status;
    if (tw_swap(&instance->running, 1))
        return tw_fail(error, TW_BUSY, "the model's memory is static, and another run is using it. Try again after that.");
    int64_t number = instance->runs++;
    if (TW_COUNTS_RUNS) call.tensors[TW_INPUTS] = &number;
    int failure = instance->weights ? tw_steps(instance->weights, call.tensors) : -1;
    tw_swap(&instance->running, 0);
    if (failure < 0) return tw_fail(error, TW_BAD_ARGUMENT, "the instance has been destroyed.");
    return failure ? tw_fail(error, TW_BAD_INPUT, "%s", tw_failures[failure - 1]) : tw_succeed(error);
}

tw_status tw_run(tw_instance *instance, const void *const *inputs, size_t input_count, void *const *outputs,
    size_t output_count, tw_error *error) {
    tw_tensor tensors[TW_INPUTS + TW_OUTPUTS + 1] = {{0}};
    tw_status status = tw_check_call(instance, inputs, input_count, outputs, output_count, error);
    if (status) return status;
    for (size_t k = 0; k != TW_INPUTS; k++) tensors[k] = tw_tensor_of(&tw_inputs[k], inputs[k], tw_inputs[k].shape);
    for (size_t k = 0; k != TW_OUTPUTS; k++)
        tensors[TW_INPUTS + k] = tw_tensor_of(&tw_outputs[k], outputs[k], tw_outputs[k].shape);
    return tw_execute(instance, tensors, tensors + TW_INPUTS, error);
}

tw_status tw_run_tensors(tw_instance *instance, const tw_tensor *inputs, size_t input_count, const tw_tensor *outputs,
    size_t output_count, tw_error *error) {
    tw_status status = tw_check_call(instance, inputs, input_count, outputs, output_count, error);
    return status ? status : tw_execute(instance, inputs, outputs, error);
}

tw_status tw_run_on_stream(tw_instance *instance, const tw_tensor *inputs, size_t input_count, const tw_tensor *outputs,
    size_t output_count, void *stream, tw_error *error) {
    tw_status status = tw_check_call(instance, inputs, input_count, outputs, output_count, error);
    (void)stream;
    return status ? status : tw_check_streams(error);
}

tw_status tw_run_allocating(tw_instance *instance, const tw_tensor *inputs, size_t input_count, tw_tensor *outputs,
    size_t output_count, tw_error *error) {
    if (outputs && output_count == TW_OUTPUTS) memset(outputs, 0, output_count * sizeof *outputs);
    tw_status status = tw_check_call(instance, inputs, input_count, outputs, output_count, error);
    return status ? status : tw_fail(error, TW_BAD_ARGUMENT, "this model allocates nothing. Every output has its "
        "port's shape, so give it memory and use " TW_NAME "_run or " TW_NAME "_run_tensors.");
}

tw_status tw_release(tw_tensor *outputs, size_t count) { return count && !outputs ? TW_BAD_ARGUMENT : TW_OK; }
