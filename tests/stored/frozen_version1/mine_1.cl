// 8 x 8 x 1 threads a block, 4608 bytes of shared memory
typedef float2 tw_float2;
typedef float4 tw_float4;
typedef uint2 tw_uint2;
typedef uint4 tw_uint4;

__kernel __attribute__((reqd_work_group_size(8, 8, 1))) void mine_1(
    __global const float* restrict b_0,
    __global float* restrict d_0,
    __global const float* restrict c_0) {
  __local tw_uint4 tw_shared[288];
  __local float* const d_left_0 = (__local float*)(tw_shared + 0);
  __local float* const d_right_0 = (__local float*)(tw_shared + 144);
  const int block_x_0 = (int)get_group_id(0);
  const int thread_y_0 = (int)get_local_id(1);
  const int thread_x_0 = (int)get_local_id(0);
  float sums_0[4];
  #pragma unroll
  for (int m_inner_outer_outer_0 = 0; m_inner_outer_outer_0 < 2; ++m_inner_outer_outer_0) {
    #pragma unroll
    for (int n_inner_outer_outer_0 = 0; n_inner_outer_outer_0 < 2; ++n_inner_outer_outer_0) {
      sums_0[m_inner_outer_outer_0 * 2 + n_inner_outer_outer_0] = 0.0f;
    }
  }
  {
    const int thread_y_1 = (int)get_local_id(1);
    const int thread_x_1 = (int)get_local_id(0);
    #pragma unroll
    for (int m_k_outer_outer_0 = 0; m_k_outer_outer_0 < 8; ++m_k_outer_outer_0) {
      const int t_0 = (int)((uint)block_x_0 / 3);
      const int t_1 = thread_y_1 >> 2;
      const int t_2 = thread_y_1 & 3;
      const bool t_3 = ((t_0 * 16 + t_1 + m_k_outer_outer_0 * 2) < 37) && ((t_2 * 8 + thread_x_1) < 29);
      const float t_4 = c_0[t_3 ? (t_0 * 464 + t_1 * 29 + t_2 * 8 + thread_x_1 + m_k_outer_outer_0 * 58) : 0];
      d_left_0[t_1 * 36 + t_2 * 8 + thread_x_1 + m_k_outer_outer_0 * 72] = t_3 ? t_4 : 0.0f;
    }
  }
  {
    const int thread_y_2 = (int)get_local_id(1);
    const int thread_x_2 = (int)get_local_id(0);
    #pragma unroll
    for (int n_k_outer_outer_0 = 0; n_k_outer_outer_0 < 8; ++n_k_outer_outer_0) {
      const int t_5 = thread_y_2 & 3;
      const bool t_6 = (t_5 * 8 + thread_x_2) < 29;
      const int t_7 = thread_y_2 >> 2;
      const float t_8 = b_0[t_6 ? (t_7 * 29 + (int)((uint)block_x_0 % 3) * 464 + t_5 * 8 + thread_x_2 + n_k_outer_outer_0 * 58) : 0];
      d_right_0[t_7 * 36 + t_5 * 8 + thread_x_2 + n_k_outer_outer_0 * 72] = t_6 ? t_8 : 0.0f;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int k_inner_outer_0 = 0; k_inner_outer_0 < 2; ++k_inner_outer_0) {
    #pragma unroll
    for (int k_inner_inner_0 = 0; k_inner_inner_0 < 16; ++k_inner_inner_0) {
      #pragma unroll
      for (int m_inner_outer_outer_1 = 0; m_inner_outer_outer_1 < 2; ++m_inner_outer_outer_1) {
        #pragma unroll
        for (int n_inner_outer_outer_1 = 0; n_inner_outer_outer_1 < 2; ++n_inner_outer_outer_1) {
          const int t_9 = m_inner_outer_outer_1 * 2 + n_inner_outer_outer_1;
          const float t_10 = d_left_0[thread_y_0 * 36 + k_inner_outer_0 * 16 + k_inner_inner_0 + m_inner_outer_outer_1 * 288] * d_right_0[thread_x_0 * 36 + k_inner_outer_0 * 16 + k_inner_inner_0 + n_inner_outer_outer_1 * 288];
          sums_0[t_9] = sums_0[t_9] + t_10;
        }
      }
    }
  }
  #pragma unroll
  for (int m_inner_outer_outer_2 = 0; m_inner_outer_outer_2 < 2; ++m_inner_outer_outer_2) {
    #pragma unroll
    for (int n_inner_outer_outer_2 = 0; n_inner_outer_outer_2 < 2; ++n_inner_outer_outer_2) {
      const int t_11 = (int)((uint)block_x_0 / 3);
      if ((t_11 * 16 + thread_y_0 + m_inner_outer_outer_2 * 8) < 37) *(d_0 + (t_11 * 768 + (int)((uint)block_x_0 % 3) * 16 + thread_y_0 * 48 + thread_x_0) + (m_inner_outer_outer_2 * 384 + n_inner_outer_outer_2 * 8)) = sums_0[m_inner_outer_outer_2 * 2 + n_inner_outer_outer_2];
    }
  }
}
