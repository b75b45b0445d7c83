// What NVRTC declares with no header, as far as our sources use it.
#include "shim.h"

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define blockIdx shim_block()
#define threadIdx shim_thread()
#define __syncthreads shim_barrier
#define __cvta_generic_to_shared(pointer) ((unsigned long)ptx_shared_address(pointer))
#define make_float2(...) (float2{__VA_ARGS__})
#define make_float4(...) (float4{__VA_ARGS__})
#define make_uint2(...) (uint2{__VA_ARGS__})
#define make_uint4(...) (uint4{__VA_ARGS__})

template <class T> __forceinline__ T __shfl_xor_sync(uint members, T value, int mask) {
  return __builtin_bit_cast(T, shim_shuffle(__builtin_bit_cast(uint, value), shim_lane() ^ mask, !~members));
}
__forceinline__ float __fmul_rn(float x, float y) { return x * y; }  // a call is never fused into a sum
__forceinline__ double __dmul_rn(double x, double y) { return x * y; }
template <class T> __forceinline__ T min(T x, T y) { return __builtin_elementwise_min(x, y); }
template <class T> __forceinline__ T max(T x, T y) { return __builtin_elementwise_max(x, y); }

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
extern "C" {
UNARY(exp) UNARY(log) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos) UNARY(sqrt)
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc)
BINARY(pow) BINARY(fmin) BINARY(fmax) BINARY(copysign)
double fma(double, double, double);
float fmaf(float, float, float);
}
#undef UNARY
#undef BINARY
