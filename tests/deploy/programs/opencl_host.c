/* A host for any frozen OpenCL kernels. Standard input has the description's numbers and names, in order.
 * Buffer N starts as the file N.bin, and is written back there. */
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) if (!(condition)) return fprintf(stderr, "failed: %s\n", #condition), 1

static size_t number(void) {
    size_t n;
    if (scanf("%zu", &n) != 1) exit(2);
    return n;
}

static FILE *open_buffer(size_t n, const char *mode) {
    char path[32];
    snprintf(path, sizeof path, "%zu.bin", n);
    return fopen(path, mode);
}

int main(void) {
    static char data[1 << 22], path[256], symbol[256];
    const char *text = data;
    cl_platform_id platform;
    cl_device_id device;
    cl_mem buffers[64];
    size_t bytes[64], count = number();
    MUST(count <= 64 && !clGetPlatformIDs(1, &platform, NULL));
    MUST(!clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL));
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    for (size_t n = 0; n < count; n++) {
        FILE *file = open_buffer(n, "rb");
        MUST(file && (bytes[n] = fread(data, 1, sizeof data, file)) && !fclose(file));
        MUST(buffers[n] = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes[n], data, NULL));
    }
    while (scanf("%255s %255s", path, symbol) == 2) {
        FILE *file = fopen(path, "rb");
        MUST(file);
        size_t length = fread(data, 1, sizeof data, file), global[3], block[3];
        fclose(file);
        cl_program program = clCreateProgramWithSource(context, 1, &text, &length, NULL);
        MUST(!clBuildProgram(program, 1, &device, "", NULL, NULL));
        cl_kernel kernel = clCreateKernel(program, symbol, NULL);
        cl_uint slot = 0;
        for (int axis = 0; axis < 3; axis++) global[axis] = number();
        for (int axis = 0; axis < 3; axis++) global[axis] *= block[axis] = number();
        for (size_t n = number(); n--;) MUST(!clSetKernelArg(kernel, slot++, sizeof(cl_mem), &buffers[number()]));
        for (size_t n = number(); n--;) MUST(!clSetKernelArg(kernel, slot++, 8, &(cl_long){(cl_long)number()}));
        MUST(!clEnqueueNDRangeKernel(queue, kernel, 3, NULL, global, block, 0, NULL, NULL));
    }
    for (size_t n = 0; n < count; n++) {
        FILE *file = open_buffer(n, "wb");
        MUST(!clEnqueueReadBuffer(queue, buffers[n], CL_TRUE, 0, bytes[n], data, 0, NULL, NULL));
        MUST(file && fwrite(data, 1, bytes[n], file) == bytes[n] && !fclose(file));
    }
    return 0;
}
