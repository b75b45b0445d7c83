/* A model compiled by Tilewright.
 *
 * Every call returns a status. If it fails and `error` is not NULL, it leaves a message there.
 * No call aborts, prints, or reads the environment, and one that fails leaves its instance usable.
 * Any number of threads may use one instance at once, until it is destroyed.
 */
#ifndef MODEL_H_INCLUDED
#define MODEL_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add functions, statuses, and fields at the ends of the options, the description
 * and a port. */
#define MODEL_INTERFACE_VERSION 1

typedef int32_t model_status;
enum {
    MODEL_OK = 0,
    MODEL_BAD_ARGUMENT = 1,  /* a null pointer, or a wrong count, index, option, shape or type */
    MODEL_BAD_WEIGHTS = 2,   /* missing, truncated, damaged, or those of another model */
    MODEL_NO_DEVICE = 3,     /* no such GPU, no driver, or a CPU that lacks an instruction set */
    MODEL_OUT_OF_MEMORY = 4,
    MODEL_BAD_INPUT = 5,     /* the model refused a value or a size, such as a token out of range */
    MODEL_DEVICE_FAILED = 6, /* a GPU's driver reported an error */
    MODEL_BUSY = 7           /* only for the target c, whose static memory allows one instance and one run */
};

typedef struct model_error {
    char message[1024]; /* UTF-8, and empty after a call that succeeds */
} model_error;

/* DLPack's numbers for the kinds of device. */
enum { MODEL_CPU = 1, MODEL_CUDA = 2, MODEL_OPENCL = 4, MODEL_METAL = 8, MODEL_ROCM = 10 };

/* Include dlpack.h first, and a tensor is its DLTensor. Otherwise it is a struct with the same layout. */
#ifdef DLPACK_DLPACK_H_
typedef DLDataType model_dtype;
typedef DLTensor model_tensor;
#else
typedef struct model_dtype {
    uint8_t code, bits;
    uint16_t lanes;
} model_dtype;

typedef struct model_device {
    int32_t device_type, device_id;
} model_device;

typedef struct model_tensor {
    void *data;
    model_device device; /* the CPU, even for a model that runs on a GPU */
    int32_t ndim;
    model_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements, or NULL for row-major order */
    uint64_t byte_offset;
} model_tensor;
#endif

/* ---- Describing the model. This needs no instance, and the results last while the library is loaded. */

typedef struct model_description {
    int32_t interface_version; /* of the library */
    int32_t device_type;       /* what it was compiled for */
    size_t input_count, output_count;
} model_description;

typedef struct model_port {
    const char *name;
    const char *type_name; /* NumPy's, such as "float32" */
    model_dtype dtype;
    int32_t ndim;
    const int64_t *shape;          /* -1 where a size is open */
    const char *const *size_names; /* NULL where a size is fixed. Inputs' sizes of one name are equal. */
    size_t element_bytes;
} model_port;

model_status model_describe(const model_description **description, model_error *error);
model_status model_input(size_t index, const model_port **port, model_error *error);
model_status model_output(size_t index, const model_port **port, model_error *error);

/* ---- Instances. Each has its own weights, memory and threads. */

typedef struct model_instance model_instance;

/* Start from MODEL_DEFAULT_OPTIONS. A field that is 0 takes its default. */
typedef struct model_options {
    uint32_t size;            /* sizeof(model_options), which tells the library what fields there are */
    int32_t threads;          /* default: as compiled for. Never more than the process can keep busy. */
    int32_t device_type;      /* default: the description's, and any other is refused */
    int32_t device_index;     /* among the devices of that type */
    const char *weights_path; /* UTF-8. Default: model.weights, beside the file that holds this code. */
    const void *weights;      /* or that file's contents, which are copied */
    size_t weights_bytes;
} model_options;

#define MODEL_DEFAULT_OPTIONS {sizeof(model_options), 0, 0, 0, NULL, NULL, 0}

/* `options` may be NULL. */
model_status model_create(const model_options *options, model_instance **instance, model_error *error);

/* Joins the instance's threads and frees all that it holds. NULL is allowed. With no instance left, the
 * library may be unloaded. */
model_status model_destroy(model_instance *instance);

/* ---- Running. Inputs and outputs come in the order of their ports. */

/* On plain pointers to row-major elements, for a model with no open size. */
model_status model_run(model_instance *instance, const void *const *inputs, size_t input_count,
    void *const *outputs, size_t output_count, model_error *error);

/* On tensors, with any strides. The outputs must have the shapes that the model gives them. */
model_status model_run_tensors(model_instance *instance, const model_tensor *inputs, size_t input_count,
    const model_tensor *outputs, size_t output_count, model_error *error);

/* Overwrites `outputs` with new row-major tensors, for when their shapes are not known beforehand.
 * They outlive the instance, until they are released. After a failure there is nothing to release. */
model_status model_run_allocating(model_instance *instance, const model_tensor *inputs, size_t input_count,
    model_tensor *outputs, size_t output_count, model_error *error);

/* Frees tensors that model_run_allocating made, and clears them, so that doing it twice is harmless. */
model_status model_release(model_tensor *outputs, size_t count);

/* Makes a port's tensor from a plain pointer. `shape` has port->ndim sizes, or is NULL for the port's own.
 * Neither the data nor the shape is copied. */
model_status model_wrap(const model_port *port, const void *data, const int64_t *shape,
    model_tensor *tensor, model_error *error);

#ifdef __cplusplus
}
#endif
#endif
