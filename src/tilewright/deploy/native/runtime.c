/* Creating and running an instance, for every engine. */

#define TW_FIRST_OUTPUT (TW_INPUTS + TW_COUNTS_RUNS)

struct tw_instance {
    tw_engine *engine;
    int64_t runs;
    int32_t device_index;
};

/* Generated code works on the caller's tensor if it can, and otherwise on `copy`. */
typedef struct tw_binding {
    const tw_tensor *given; /* null for an output that we allocate, which is then `copy` */
    tw_tensor copy;
    size_t bytes;
} tw_binding;

typedef struct tw_request {
    tw_call call; /* first, so that the engine's pointer to it is also one to the request */
    tw_binding bindings[TW_TENSORS + 1];
    int64_t run_number;
    int32_t device_index;
} tw_request;

/* ---- Instances */

tw_status tw_create(const tw_options *given, tw_instance **instance, tw_error *error) {
    tw_options options = TW_DEFAULT_OPTIONS;
    tw_error unread;
    if (!instance) return tw_is_null("instance", error);
    *instance = NULL;
    tw_status status = tw_read_options(given, &options, error);
    if (status) return status;
    tw_instance *made = calloc(1, sizeof *made);
    if (!made) return tw_fail(error, TW_OUT_OF_MEMORY, "out of memory for an instance.");
    if ((status = tw_engine_create(&options, &made->engine, error ? error : &unread))) {
        free(made);
        return status;
    }
    made->device_index = options.device_index;
    *instance = made;
    return tw_succeed(error);
}

tw_status tw_destroy(tw_instance *instance) {
    if (!instance) return TW_OK;
    tw_engine_destroy(instance->engine);
    free(instance);
    return TW_OK;
}

/* ---- Running */

/* Copies from `axis` inwards between a tensor's elements and dense ones. Returns the end of the dense ones.
 */
static char *tw_copy_strided(
    const tw_port *port, const tw_tensor *tensor, int32_t axis, char *element, char *dense, int into_tensor) {
    size_t bytes = port->element_bytes;
    if (tensor->strides && axis < port->ndim && (axis < port->ndim - 1 || tensor->strides[axis] != 1)) {
        for (int64_t i = 0; i < tensor->shape[axis]; i++) {
            char *next = element + i * tensor->strides[axis] * (int64_t)bytes;
            dense = tw_copy_strided(port, tensor, axis + 1, next, dense, into_tensor);
        }
        return dense;
    }
    for (; axis < port->ndim; axis++) bytes *= (size_t)tensor->shape[axis];
    memcpy(into_tensor ? element : dense, into_tensor ? dense : element, bytes);
    return dense + bytes;
}

/* One allocation, which starts at the tensor's shape. */
static tw_status tw_new_tensor(
    const tw_port *port, const int64_t *shape, tw_tensor *tensor, size_t *bytes, tw_error *error) {
    size_t alignment = 256, numbers = 2 * (size_t)port->ndim; /* DLPack asks for that alignment */
    int64_t *block =
        tw_count_bytes(port, shape, bytes) ? malloc(numbers * sizeof *block + alignment + *bytes) : NULL;
    if (!block)
        return tw_fail(error, TW_OUT_OF_MEMORY, "out of memory for '%s', of shape %s. Use smaller inputs.",
            port->name, tw_show_shape(shape, NULL, port->ndim).chars);
    *tensor = (tw_tensor){tw_align(block + numbers, alignment), {TW_CPU, 0}, port->ndim, port->dtype, block,
        block + port->ndim, 0};
    int64_t stride = 1;
    for (int32_t i = port->ndim; i--; stride *= shape[i])
        tensor->shape[i] = shape[i], tensor->strides[i] = stride;
    return TW_OK;
}

/* Generated code assumes that an output overlaps nothing. */
static int tw_overlaps(const tw_request *request, size_t position, const char *start) {
    uintptr_t ours = (uintptr_t)start, end = ours + request->bindings[position].bytes;
    for (size_t k = 0; k < position; k++) {
        uintptr_t other = (uintptr_t)request->call.tensors[k];
        if (ours < other + request->bindings[k].bytes && other < end) return 1;
    }
    return 0;
}

/* Decides where a tensor of this shape lies during the run. */
static tw_status tw_bind(tw_request *request, size_t position, const tw_port *port, const int64_t *shape,
    void **data, tw_error *error) {
    tw_binding *binding = &request->bindings[position];
    const tw_tensor *given = binding->given;
    int is_input = position + 1 <= TW_FIRST_OUTPUT;
    if (given && binding->bytes && tw_is_on_gpu(given)) {
        if (given->device.device_id != request->device_index || !tw_is_dense(port, given))
            return tw_fail(error, TW_BAD_ARGUMENT, "'%s' is on a GPU, so it must be aligned, in row-major order "
                "and on the instance's device, %d.", port->name, (int)request->device_index);
        request->call.on_gpu[position] = 1;
    }
    if (given && binding->bytes && tw_is_dense(port, given)) {
        *data = tw_first_element(given);
        if (is_input || tw_is_on_gpu(given) || tw_is_dynamic(port) || !tw_overlaps(request, position, *data)) return TW_OK;
    }
    if (TW_IS_STATE(position) && binding->bytes)
        return tw_fail(error, TW_BAD_ARGUMENT,
            "input '%s' is changed in place, so it must be aligned and in row-major order.", port->name);
    tw_status status = tw_new_tensor(port, shape, &binding->copy, &binding->bytes, error);
    *data = binding->copy.data;
    if (!status && is_input && binding->bytes)
        tw_copy_strided(port, given, 0, tw_first_element(given), *data, 0);
    return status;
}

static tw_status tw_place_output(tw_call *call, size_t output, void **data, size_t *bytes, tw_error *error) {
    tw_request *request = (tw_request *)call;
    tw_binding *binding = &request->bindings[TW_FIRST_OUTPUT + output];
    const tw_port *port = &tw_outputs[output];
    int64_t shape[TW_MOST_DIMENSIONS + 1];
    for (int32_t i = 0; i < port->ndim; i++)
        shape[i] = port->size_names[i] ? call->sizes[tw_output_sizes[output][i]] : port->shape[i];
    if (binding->given && memcmp(shape, binding->given->shape, (size_t)port->ndim * sizeof *shape))
        return tw_fail(error, TW_BAD_ARGUMENT,
            "output '%s' has the shape %s, but in this run it must be %s. " TW_NAME
            "_run_allocating makes outputs of any shape.",
            port->name, tw_show_shape(binding->given->shape, NULL, port->ndim).chars,
            tw_show_shape(shape, NULL, port->ndim).chars);
    tw_status status = tw_bind(request, TW_FIRST_OUTPUT + output, port, shape, data, error);
    *bytes = binding->bytes;
    return status;
}

static tw_status tw_find_sizes(const tw_tensor *inputs, int64_t *sizes, tw_error *error) {
    const char *sources[TW_INPUT_SIZES + 1] = {NULL};
    for (size_t k = 0; k != TW_INPUTS; k++) {
        const tw_port *port = &tw_inputs[k];
        for (int32_t i = 0; i < port->ndim; i++) {
            if (!port->size_names[i]) continue;
            int number = tw_input_sizes[k][i];
            if (sources[number] && sizes[number] != inputs[k].shape[i])
                return tw_fail(error, TW_BAD_ARGUMENT,
                    "the size '%s' is %lld in the input '%s' but %lld in '%s'. The model gives both one "
                    "name, so they must be equal.",
                    port->size_names[i], (long long)sizes[number], sources[number],
                    (long long)inputs[k].shape[i], port->name);
            sources[number] = port->name, sizes[number] = inputs[k].shape[i];
        }
    }
    return TW_OK;
}

static tw_status tw_bind_all(
    tw_request *request, const tw_tensor *inputs, const tw_tensor *outputs, tw_error *error) {
    tw_status status = TW_OK;
    for (size_t k = 0; k != TW_INPUTS && !status; k++) {
        request->bindings[k].given = &inputs[k];
        request->call.has_stream |= tw_is_on_gpu(&inputs[k]);
        status = tw_check_tensor("input", &tw_inputs[k], &inputs[k], &request->bindings[k].bytes, error);
        if (!status)
            status = tw_bind(request, k, &tw_inputs[k], inputs[k].shape, &request->call.tensors[k], error);
    }
    for (size_t k = 0, at = TW_FIRST_OUTPUT; k != TW_OUTPUTS && !status; k++, at++) {
        const tw_port *port = &tw_outputs[k];
        if (outputs) {
            request->bindings[at].given = &outputs[k];
            request->call.has_stream |= tw_is_on_gpu(&outputs[k]);
            status = tw_check_tensor("output", port, &outputs[k], &request->bindings[at].bytes, error);
        }
        if (!status && !tw_is_dynamic(port))
            status = tw_bind(request, at, port, port->shape, &request->call.tensors[at], error);
    }
    return status ? status : tw_find_sizes(inputs, request->call.sizes, error);
}

static void tw_append_sizes(const int64_t *sizes, tw_error *error) {
    for (size_t k = 0; k != TW_INPUT_SIZES; k++) {
        tw_error before = *error;
        tw_fail(error, TW_OK, "%s%s %s is %lld%s", before.message, k ? "," : " In this run", tw_size_names[k],
            (long long)sizes[k], k + 1 == TW_INPUT_SIZES ? "." : "");
    }
}

/* The results go to `outputs`, or else are handed over in `allocated`. `stream` points to one, or is null. */
static tw_status tw_execute(tw_instance *instance, const tw_tensor *inputs, const tw_tensor *outputs,
    tw_tensor *allocated, void **stream, tw_error *error) {
    tw_request request;
    tw_error unread;
    memset(&request, 0, sizeof request);
    request.device_index = instance->device_index;
    request.call.has_stream = request.call.may_not_wait = stream != NULL;
    request.call.stream = stream ? *stream : NULL;
    error = error ? error : &unread;
    tw_status status = tw_bind_all(&request, inputs, outputs, error);
    if (!status && TW_COUNTS_RUNS) {
        request.run_number = __atomic_fetch_add(&instance->runs, 1, __ATOMIC_RELAXED);
        request.call.tensors[TW_INPUTS] = &request.run_number;
    }
    if (!status) status = tw_engine_run(instance->engine, &request.call, error);
    if (status == TW_BAD_INPUT) tw_append_sizes(request.call.sizes, error);
    for (size_t k = 0; k != TW_OUTPUTS && !status; k++) {
        tw_binding *binding = &request.bindings[TW_FIRST_OUTPUT + k];
        if (allocated) {
            allocated[k] = binding->copy;
            binding->copy.shape = NULL;
        } else if (binding->copy.data && binding->bytes) {
            tw_copy_strided(
                &tw_outputs[k], &outputs[k], 0, tw_first_element(&outputs[k]), binding->copy.data, 1);
        }
    }
    for (size_t k = 0; k != TW_TENSORS; k++) free(request.bindings[k].copy.shape);
    return status ? status : tw_succeed(error);
}

tw_status tw_run(tw_instance *instance, const void *const *inputs, size_t input_count, void *const *outputs,
    size_t output_count, tw_error *error) {
    tw_tensor tensors[TW_INPUTS + TW_OUTPUTS + 1];
    tw_status status = tw_check_call(instance, inputs, input_count, outputs, output_count, error);
    if (status) return status;
    for (size_t k = 0; k < input_count + output_count; k++) {
        const tw_port *port = k < input_count ? &tw_inputs[k] : &tw_outputs[k - input_count];
        if (tw_is_dynamic(port))
            return tw_fail(error, TW_BAD_ARGUMENT,
                "'%s' has a dynamic shape, %s, which a pointer cannot give. Use " TW_NAME "_wrap, and "
                TW_NAME "_run_tensors or " TW_NAME "_run_allocating.",
                port->name, tw_show_shape(port->shape, port->size_names, port->ndim).chars);
        tensors[k] = tw_tensor_of(port, k < input_count ? inputs[k] : outputs[k - input_count], port->shape);
    }
    return tw_execute(instance, tensors, tensors + TW_INPUTS, NULL, NULL, error);
}

tw_status tw_run_tensors(tw_instance *instance, const tw_tensor *inputs, size_t input_count,
    const tw_tensor *outputs, size_t output_count, tw_error *error) {
    tw_status status = tw_check_call(instance, inputs, input_count, outputs, output_count, error);
    return status ? status : tw_execute(instance, inputs, outputs, NULL, NULL, error);
}

tw_status tw_run_on_stream(tw_instance *instance, const tw_tensor *inputs, size_t input_count,
    const tw_tensor *outputs, size_t output_count, void *stream, tw_error *error) {
    tw_status status = tw_check_call(instance, inputs, input_count, outputs, output_count, error);
    if (!status) status = tw_check_streams(error);
    return status ? status : tw_execute(instance, inputs, outputs, NULL, &stream, error);
}

tw_status tw_run_allocating(tw_instance *instance, const tw_tensor *inputs, size_t input_count,
    tw_tensor *outputs, size_t output_count, tw_error *error) {
    if (outputs && output_count == TW_OUTPUTS) memset(outputs, 0, output_count * sizeof *outputs);
    tw_status status = tw_check_call(instance, inputs, input_count, outputs, output_count, error);
    return status ? status : tw_execute(instance, inputs, NULL, outputs, NULL, error);
}

tw_status tw_release(tw_tensor *outputs, size_t count) {
    if (count && !outputs) return TW_BAD_ARGUMENT;
    for (size_t k = 0; k < count; k++) {
        free(outputs[k].shape);
        memset(&outputs[k], 0, sizeof *outputs);
    }
    return TW_OK;
}
