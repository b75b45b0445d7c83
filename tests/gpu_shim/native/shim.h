// What a kernel in any dialect can ask of the emulated GPU. It includes nothing, so kernels compile fast.
#pragma once

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;

#define SHIM_VECTORS(scalar)                                    \
  typedef scalar scalar##2 __attribute__((ext_vector_type(2))); \
  typedef scalar scalar##3 __attribute__((ext_vector_type(3))); \
  typedef scalar scalar##4 __attribute__((ext_vector_type(4)));
SHIM_VECTORS(float) SHIM_VECTORS(int) SHIM_VECTORS(uint)

extern "C" {
uint3 shim_block();
uint3 shim_thread();
uint shim_lane();
const long* shim_argument(int position);
void shim_barrier();
uint shim_shuffle(uint value, uint from_lane, bool whole_warp = true);

uint ptx_shared_address(const void* pointer);
uint4 ptx_ldmatrix(uint address, int count, bool transposed);
float4 ptx_mma(int depth, bool brain, uint4 a, uint4 b, float4 c);
int4 ptx_mma_bytes(int rows, int depth, bool a_signed, bool b_signed, uint4 a, uint4 b, int4 c);
void ptx_copy(uint address, const void* source, uint bytes, uint source_bytes);
void ptx_copy_commit();
void ptx_copy_wait(uint groups);
void ptx_proxy_fence();
void ptx_wgmma_fence();
void ptx_wgmma(int columns, bool brain, float* const* sums, unsigned long a, unsigned long b, bool adds, int sign,
               bool a_transposed, bool b_transposed);
void ptx_wgmma_commit();
void ptx_wgmma_wait(uint groups);
}

#ifndef __OPENCL_CPP_VERSION__
inline int shim_byte(uint word, int n, bool is_signed) {
  return is_signed ? (signed char)(word >> 8 * n) : (uchar)(word >> 8 * n);
}

inline int shim_dot(bool a_signed, uint a, bool b_signed, uint b, uint c) {
  for (int n = 0; n < 4; ++n) c += shim_byte(a, n, a_signed) * shim_byte(b, n, b_signed);
  return c;
}

extern "C" uint4 tw_shared[];

namespace shim {

// Buffers and sizes come first. Metal's two positions are the last parameters: the block's, the thread's.
template <class P> struct Parameter {
  static P at(int position, int) { return (P)*shim_argument(position); }
};
template <> struct Parameter<uint3> {
  static uint3 at(int position, int count) { return position == count - 2 ? shim_block() : shim_thread(); }
};

template <class, int... positions> struct Positions {};

template <class... P, int... positions> void call(void (*entry)(P...), Positions<int, positions...>) {
  entry(Parameter<P>::at(positions, sizeof...(P))...);
}
template <class... P> void call(void (*entry)(P...)) {
  call(entry, __make_integer_seq<Positions, int, sizeof...(P)>{});
}

}  // namespace shim
#endif
