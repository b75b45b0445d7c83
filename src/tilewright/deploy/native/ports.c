/* Messages, descriptions and the checks of arguments. Nothing here allocates or calls the system. */

static tw_status tw_fail(tw_error *error, tw_status status, const char *format, ...) {
    if (!error) return status;
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    if (length >= (int)sizeof error->message) { /* cut between characters, so that it is still UTF-8 */
        char *end = error->message + sizeof error->message - sizeof "...";
        while (end > error->message && (*end & 0xC0) == 0x80) end--;
        strcpy(end, "...");
    }
    return status;
}

static tw_status tw_succeed(tw_error *error) {
    if (error) error->message[0] = 0;
    return TW_OK;
}

static tw_status tw_is_null(const char *name, tw_error *error) {
    return tw_fail(error, TW_BAD_ARGUMENT, "`%s` is a null pointer.", name);
}

/* ---- Checking */

typedef struct tw_text {
    char chars[200];
} tw_text;

/* As in [batch, 3], with names only if they are given. */
static tw_text tw_show_shape(const int64_t *shape, const char *const *names, int32_t ndim) {
    tw_text text = {"["};
    for (int32_t i = 0; i < ndim; i++) {
        size_t used = strlen(text.chars), room = sizeof text.chars - used - 1;
        if (names && names[i]) snprintf(text.chars + used, room, "%s%s", i ? ", " : "", names[i]);
        else snprintf(text.chars + used, room, "%s%lld", i ? ", " : "", (long long)shape[i]);
    }
    strcat(text.chars, "]");
    return text;
}

static int tw_is_dynamic(const tw_port *port) {
    for (int32_t i = 0; i < port->ndim; i++)
        if (port->size_names[i]) return 1;
    return 0;
}

/* Whether such a tensor can exist. An empty one is held to the same limit, since strides are still computed.
 */
static int tw_count_bytes(const tw_port *port, const int64_t *shape, size_t *bytes) {
    size_t product = port->element_bytes, filled = 1;
    for (int32_t i = 0; i < port->ndim; i++) {
        if (shape[i] < 0 || (uint64_t)shape[i] > PTRDIFF_MAX / product) return 0;
        if (shape[i]) product *= (size_t)shape[i];
        else filled = 0;
    }
    *bytes = filled * product;
    return 1;
}

#define TW_HAS_STREAMS (TW_DEVICE_TYPE == TW_CUDA || TW_DEVICE_TYPE == TW_ROCM)

static int tw_is_on_gpu(const tw_tensor *tensor) {
    return TW_HAS_STREAMS && (int32_t)tensor->device.device_type == TW_DEVICE_TYPE;
}

static tw_status tw_check_streams(tw_error *error) {
    if (TW_HAS_STREAMS) return TW_OK;
    return tw_fail(error, TW_BAD_ARGUMENT, "only cuda and rocm have streams, and the model was compiled for "
        TW_DEVICE_NAME ". Use " TW_NAME "_run_tensors.");
}

static tw_status tw_check_tensor(
    const char *side, const tw_port *port, const tw_tensor *tensor, size_t *bytes, tw_error *error) {
    enum { CUDA_HOST = 3, ROCM_HOST = 11 }; /* pinned memory, which the CPU can read */
    tw_dtype got = tensor->dtype, wanted = port->dtype;
    int32_t device = tensor->device.device_type;
    if (device != TW_CPU && device != CUDA_HOST && device != ROCM_HOST && !tw_is_on_gpu(tensor))
        return tw_fail(error, TW_BAD_ARGUMENT,
            "%s '%s' has the device type %d. Pass it in the CPU's memory, type 1%s.", side, port->name,
            (int)device, TW_HAS_STREAMS ? ", or in that of the model's own device" : "");
    if (got.code != wanted.code || got.bits != wanted.bits || got.lanes != 1)
        return tw_fail(error, TW_BAD_ARGUMENT,
            "%s '%s' has the type {code %d, bits %d, lanes %d}, but must be %s, which is {%d, %d, 1}.",
            side, port->name, got.code, got.bits, got.lanes, port->type_name, wanted.code, wanted.bits);
    if (tensor->ndim != port->ndim)
        return tw_fail(error, TW_BAD_ARGUMENT, "%s '%s' has %d dimensions, but its shape must be %s.", side,
            port->name, (int)tensor->ndim, tw_show_shape(port->shape, port->size_names, port->ndim).chars);
    if (port->ndim && !tensor->shape)
        return tw_fail(error, TW_BAD_ARGUMENT, "the shape of %s '%s' is a null pointer.", side, port->name);
    int fits = 1;
    for (int32_t i = 0; i < port->ndim; i++)
        fits &= port->size_names[i] ? tensor->shape[i] >= 0 : tensor->shape[i] == port->shape[i];
    if (!fits)
        return tw_fail(error, TW_BAD_ARGUMENT, "%s '%s' has the shape %s, but must be %s.", side, port->name,
            tw_show_shape(tensor->shape, NULL, port->ndim).chars,
            tw_show_shape(port->shape, port->size_names, port->ndim).chars);
    if (!tw_count_bytes(port, tensor->shape, bytes))
        return tw_fail(error, TW_BAD_ARGUMENT, "%s '%s' has the shape %s, which no memory can hold.", side,
            port->name, tw_show_shape(tensor->shape, NULL, port->ndim).chars);
    if (*bytes && !tensor->data)
        return tw_fail(error, TW_BAD_ARGUMENT, "the data of %s '%s' is a null pointer.", side, port->name);
    return TW_OK;
}

static char *tw_first_element(const tw_tensor *tensor) { return (char *)tensor->data + tensor->byte_offset; }

/* Whether generated code can use a tensor, which is not empty, where it lies. */
static int tw_is_dense(const tw_port *port, const tw_tensor *tensor) {
    int64_t stride = 1;
    for (int32_t i = tensor->strides ? port->ndim : 0; i--; stride *= tensor->shape[i])
        if (tensor->shape[i] > 1 && tensor->strides[i] != stride) return 0;
    return (uintptr_t)tw_first_element(tensor) % port->element_bytes == 0;
}

/* A caller built against a later header may pass more fields, as long as it does not use them. */
static tw_status tw_read_options(const tw_options *given, tw_options *options, tw_error *error) {
    if (!given) return TW_OK;
    if (given->size < sizeof *options || given->size > 4096)
        return tw_fail(error, TW_BAD_ARGUMENT,
            "options.size is %u, not the size of the options. Start from " TW_UPPER_NAME "_DEFAULT_OPTIONS.",
            (unsigned)given->size);
    for (size_t at = sizeof *options; at < given->size; at++)
        if (((const char *)given)[at])
            return tw_fail(error, TW_BAD_ARGUMENT,
                "the options use a field that is newer than this library. Export the model again.");
    *options = *given;
    if (options->threads < 0)
        return tw_fail(error, TW_BAD_ARGUMENT, "options.threads is %d. Give 1 or more, or 0 for the default.",
            (int)options->threads);
    if (options->device_index < 0)
        return tw_fail(error, TW_BAD_ARGUMENT, "options.device_index is %d. Devices count from 0.",
            (int)options->device_index);
    if (options->device_type && options->device_type != TW_DEVICE_TYPE)
        return tw_fail(error, TW_NO_DEVICE,
            "options.device_type is %d, but the model was compiled for " TW_DEVICE_NAME
            ", type %d. Export it with another target.",
            (int)options->device_type, TW_DEVICE_TYPE);
    if (options->weights && options->weights_path)
        return tw_fail(error, TW_BAD_ARGUMENT, "the options give both weights and weights_path. Give one.");
    return !options->weights && options->weights_bytes ? tw_is_null("options.weights", error) : TW_OK;
}

static tw_status tw_check_call(const tw_instance *instance, const void *inputs, size_t input_count,
    const void *outputs, size_t output_count, tw_error *error) {
    if (!instance) return tw_is_null("instance", error);
    if (input_count != TW_INPUTS || output_count != TW_OUTPUTS)
        return tw_fail(error, TW_BAD_ARGUMENT,
            "the counts of inputs and outputs are %zu and %zu, but must be %d and %d.", input_count,
            output_count, TW_INPUTS, TW_OUTPUTS);
    if (input_count && !inputs) return tw_is_null("inputs", error);
    return output_count && !outputs ? tw_is_null("outputs", error) : TW_OK;
}

/* ---- Describing */

tw_status tw_describe(const tw_description **description, tw_error *error) {
    static const tw_description ours = {TW_INTERFACE_VERSION, TW_DEVICE_TYPE, TW_INPUTS, TW_OUTPUTS};
    if (!description) return tw_is_null("description", error);
    *description = &ours;
    return tw_succeed(error);
}

static tw_status tw_find_port(const char *side, const tw_port *ports, size_t count, size_t index,
    const tw_port **port, tw_error *error) {
    if (!port) return tw_is_null("port", error);
    *port = index < count ? &ports[index] : NULL;
    if (*port) return tw_succeed(error);
    return tw_fail(
        error, TW_BAD_ARGUMENT, "there is no %s %zu: the model has %zu, counted from 0.", side, index, count);
}

tw_status tw_input(size_t index, const tw_port **port, tw_error *error) {
    return tw_find_port("input", tw_inputs, TW_INPUTS, index, port, error);
}

tw_status tw_output(size_t index, const tw_port **port, tw_error *error) {
    return tw_find_port("output", tw_outputs, TW_OUTPUTS, index, port, error);
}

static tw_tensor tw_tensor_of(const tw_port *port, const void *data, const int64_t *shape) {
    return (tw_tensor){(void *)data, {TW_CPU, 0}, port->ndim, port->dtype, (int64_t *)shape, NULL, 0};
}

tw_status tw_wrap(
    const tw_port *port, const void *data, const int64_t *shape, tw_tensor *tensor, tw_error *error) {
    if (!port || !tensor) return tw_is_null(port ? "tensor" : "port", error);
    if (!shape && tw_is_dynamic(port))
        return tw_fail(error, TW_BAD_ARGUMENT, "'%s' has a dynamic shape, %s, so give its shape.", port->name,
            tw_show_shape(port->shape, port->size_names, port->ndim).chars);
    size_t bytes;
    tw_tensor made = tw_tensor_of(port, data, shape ? shape : port->shape);
    tw_status status = tw_check_tensor("the tensor", port, &made, &bytes, error);
    if (!status) *tensor = made;
    return status ? status : tw_succeed(error);
}
