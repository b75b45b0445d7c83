/* A model compiled by Tilewright.
 *
 * Every call returns a status. If it fails and `error` is not NULL, it leaves a message there.
 * No call aborts, prints, or reads the environment, and one that fails leaves its instance usable.
 * Any number of threads may use one instance at once, until it is destroyed.
 */
#ifndef TW_H_INCLUDED
#define TW_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add functions, statuses, and fields at the ends of the options, the description
 * and a port. */
#define TW_INTERFACE_VERSION 1

typedef int32_t tw_status;
enum {
    TW_OK = 0,
    TW_BAD_ARGUMENT = 1,  /* a null pointer, or a wrong count, index, option, shape or type */
    TW_BAD_WEIGHTS = 2,   /* missing, truncated, damaged, or those of another model */
    TW_NO_DEVICE = 3,     /* no such GPU, no driver, or a CPU that lacks an instruction set */
    TW_OUT_OF_MEMORY = 4,
    TW_BAD_INPUT = 5,     /* the model refused a value or a size, such as a token out of range */
    TW_DEVICE_FAILED = 6, /* a GPU's driver reported an error */
    TW_BUSY = 7           /* only for the target c, whose static memory allows one instance and one run */
};

typedef struct tw_error {
    char message[1024]; /* UTF-8, and empty after a call that succeeds */
} tw_error;

/* DLPack's numbers for the kinds of device. */
enum { TW_CPU = 1, TW_CUDA = 2, TW_OPENCL = 4, TW_METAL = 8, TW_ROCM = 10 };

/* Include dlpack.h first, and a tensor is its DLTensor. Otherwise it is a struct with the same layout. */
#ifdef DLPACK_DLPACK_H_
typedef DLDataType tw_dtype;
typedef DLTensor tw_tensor;
#else
typedef struct tw_dtype {
    uint8_t code, bits;
    uint16_t lanes;
} tw_dtype;

typedef struct tw_device {
    int32_t device_type, device_id;
} tw_device;

typedef struct tw_tensor {
    void *data;
    tw_device device; /* the CPU or, for a model on CUDA or ROCm, the instance's own device */
    int32_t ndim;
    tw_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements, or NULL for row-major order */
    uint64_t byte_offset;
} tw_tensor;
#endif

/* ---- Describing the model. This needs no instance, and the results last while the library is loaded. */

typedef struct tw_description {
    int32_t interface_version; /* of the library */
    int32_t device_type;       /* what it was compiled for */
    size_t input_count, output_count;
} tw_description;

typedef struct tw_port {
    const char *name;
    const char *type_name; /* NumPy's, such as "float32" */
    tw_dtype dtype;
    int32_t ndim;
    const int64_t *shape;          /* -1 for a symbolic dimension */
    const char *const *size_names; /* NULL where a size is fixed. Inputs' sizes of one name are equal. */
    size_t element_bytes;
} tw_port;

tw_status tw_describe(const tw_description **description, tw_error *error);
tw_status tw_input(size_t index, const tw_port **port, tw_error *error);
tw_status tw_output(size_t index, const tw_port **port, tw_error *error);

/* ---- Instances. Each has its own weights, memory and threads. */

typedef struct tw_instance tw_instance;

/* Start from TW_DEFAULT_OPTIONS. A field that is 0 takes its default. */
typedef struct tw_options {
    uint32_t size;            /* sizeof(tw_options), which tells the library what fields there are */
    int32_t threads;          /* default: as compiled for. Never more than the process can keep busy. */
    int32_t device_type;      /* default: the description's, and any other is refused */
    int32_t device_index;     /* among the devices of that type */
    const char *weights_path; /* UTF-8. Default: @name@.weights, beside the file that holds this code. */
    const void *weights;      /* or that file's contents, which are copied */
    size_t weights_bytes;
} tw_options;

#define TW_DEFAULT_OPTIONS {sizeof(tw_options), 0, 0, 0, NULL, NULL, 0}

/* `options` may be NULL. */
tw_status tw_create(const tw_options *options, tw_instance **instance, tw_error *error);

/* Joins the instance's threads and frees all that it holds. NULL is allowed. With no instance left, the
 * library may be unloaded. */
tw_status tw_destroy(tw_instance *instance);

/* ---- Running. Inputs and outputs come in the order of their ports.
 * A run changes no input but a language model's `state`, which is the cache of one sequence. */

/* On plain pointers to row-major elements, for a model with no dynamic shape. */
tw_status tw_run(tw_instance *instance, const void *const *inputs, size_t input_count,
    void *const *outputs, size_t output_count, tw_error *error);

/* On tensors, with any strides in the host's memory and row-major on a GPU. The outputs must have the shapes
 * that the model gives them. With a tensor on a GPU, the run is on the default stream, and is waited for. */
tw_status tw_run_tensors(tw_instance *instance, const tw_tensor *inputs, size_t input_count,
    const tw_tensor *outputs, size_t output_count, tw_error *error);

/* As tw_run_tensors, in order on a CUstream or a hipStream_t, where NULL is the default stream. It returns
 * without waiting, unless a tensor is in the host's memory or the host must look at a result. */
tw_status tw_run_on_stream(tw_instance *instance, const tw_tensor *inputs, size_t input_count,
    const tw_tensor *outputs, size_t output_count, void *stream, tw_error *error);

/* Overwrites `outputs` with new row-major tensors, for when their shapes are not known beforehand.
 * They outlive the instance, until they are released. After a failure there is nothing to release. */
tw_status tw_run_allocating(tw_instance *instance, const tw_tensor *inputs, size_t input_count,
    tw_tensor *outputs, size_t output_count, tw_error *error);

/* Frees tensors that tw_run_allocating made, and clears them, so that doing it twice is harmless. */
tw_status tw_release(tw_tensor *outputs, size_t count);

/* Makes a port's tensor from a plain pointer. `shape` has port->ndim sizes, or is NULL for the port's own.
 * Neither the data nor the shape is copied. */
tw_status tw_wrap(const tw_port *port, const void *data, const int64_t *shape,
    tw_tensor *tensor, tw_error *error);

#ifdef __cplusplus
}
#endif
#endif
