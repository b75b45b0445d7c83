// 4 x 8 x 4 threads a block, 8448 bytes of shared memory
typedef float2 tw_float2;
typedef float4 tw_float4;
typedef uint2 tw_uint2;
typedef uint4 tw_uint4;
static inline tw_float4 tw_pack4_float32(float a, float b, float c, float d) { tw_float4 v; v.x = a; v.y = b; v.z = c; v.w = d; return v; }

__kernel __attribute__((reqd_work_group_size(4, 8, 4))) void mine_0(
    __global const float* restrict a_0,
    __global const float* restrict b_0,
    __global float* restrict c_0) {
  __local tw_uint4 tw_shared[528];
  __local float* const c_left_0 = (__local float*)(tw_shared + 0);
  __local float* const c_right_0 = (__local float*)(tw_shared + 272);
  __local float* const c_product_partial_0 = (__local float*)(tw_shared + 0);
  const int thread_z_0 = (int)get_local_id(2);
  const int block_x_0 = (int)get_group_id(0);
  {
    const int thread_z_1 = (int)get_local_id(2);
    const int thread_y_0 = (int)get_local_id(1);
    const int thread_x_0 = (int)get_local_id(0);
    float sums_0[8];
    #pragma unroll
    for (int m_outer_outer_0 = 0; m_outer_outer_0 < 2; ++m_outer_outer_0) {
      sums_0[m_outer_outer_0 * 4] = 0.0f;
      sums_0[m_outer_outer_0 * 4 + 1] = 0.0f;
      sums_0[m_outer_outer_0 * 4 + 2] = 0.0f;
      sums_0[m_outer_outer_0 * 4 + 3] = 0.0f;
    }
    {
      const int thread_z_2 = (int)get_local_id(2);
      const int thread_y_1 = (int)get_local_id(1);
      const int thread_x_1 = (int)get_local_id(0);
      #pragma unroll
      for (int m_k_outer_outer_0 = 0; m_k_outer_outer_0 < 2; ++m_k_outer_outer_0) {
        const int t_0 = block_x_0 >> 1;
        const int t_1 = thread_y_1 >> 2;
        const int t_2 = thread_y_1 & 3;
        const bool t_3 = ((t_0 * 16 + t_1 + thread_z_2 * 2 + m_k_outer_outer_0 * 8) < 37) && (0 <= (- t_2 * 4 - thread_x_1 + 11));
        const tw_float4 t_4 = t_3 ? (*(__global tw_float4*)(a_0 + (t_0 * 768 + t_1 * 48 + t_2 * 16 + thread_z_2 * 96 + thread_x_1 * 4) + (m_k_outer_outer_0 * 384))) : tw_pack4_float32(0.0f, 0.0f, 0.0f, 0.0f);
        *(__local tw_float4*)(c_left_0 + (t_1 * 68 + t_2 * 16 + thread_z_2 * 136 + thread_x_1 * 4 + m_k_outer_outer_0 * 544)) = t_4;
      }
    }
    {
      const int thread_z_3 = (int)get_local_id(2);
      const int thread_y_2 = (int)get_local_id(1);
      const int thread_x_2 = (int)get_local_id(0);
      #pragma unroll
      for (int k_n_outer_outer_0 = 0; k_n_outer_outer_0 < 8; ++k_n_outer_outer_0) {
        const int t_5 = thread_y_2 >> 2;
        const int t_6 = block_x_0 & 1;
        const int t_7 = thread_y_2 & 3;
        const bool t_8 = ((t_5 + thread_z_3 * 2 + k_n_outer_outer_0 * 8) < 48) && ((t_6 * 16 + t_7 * 4 + thread_x_2) < 29);
        const float t_9 = b_0[t_8 ? (t_5 * 29 + t_6 * 16 + t_7 * 4 + thread_z_3 * 58 + thread_x_2 + k_n_outer_outer_0 * 232) : 0];
        c_right_0[thread_z_3 * 32 + thread_y_2 * 4 + thread_x_2 + k_n_outer_outer_0 * 128] = t_8 ? t_9 : 0.0f;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll
    for (int k_inner_inner_inner_0 = 0; k_inner_inner_inner_0 < 16; ++k_inner_inner_inner_0) {
      #pragma unroll
      for (int m_outer_outer_1 = 0; m_outer_outer_1 < 2; ++m_outer_outer_1) {
        const int t_10 = m_outer_outer_1 * 4;
        const float t_11 = c_left_0[thread_z_1 * 16 + thread_y_0 * 68 + k_inner_inner_inner_0 + m_outer_outer_1 * 544];
        const tw_float4 t_12 = *(__local tw_float4*)(c_right_0 + (thread_z_1 * 256 + thread_x_0 * 4 + k_inner_inner_inner_0 * 16));
        const int t_13 = m_outer_outer_1 * 4 + 1;
        const int t_14 = m_outer_outer_1 * 4 + 2;
        const int t_15 = m_outer_outer_1 * 4 + 3;
        const float t_16 = sums_0[t_10] + (t_11 * t_12.x);
        const float t_17 = sums_0[t_13] + (t_11 * t_12.y);
        const float t_18 = sums_0[t_14] + (t_11 * t_12.z);
        const float t_19 = sums_0[t_15] + (t_11 * t_12.w);
        sums_0[t_10] = t_16;
        sums_0[t_13] = t_17;
        sums_0[t_14] = t_18;
        sums_0[t_15] = t_19;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll
    for (int m_outer_outer_2 = 0; m_outer_outer_2 < 2; ++m_outer_outer_2) {
      const tw_float4 t_20 = tw_pack4_float32(sums_0[m_outer_outer_2 * 4], sums_0[m_outer_outer_2 * 4 + 1], sums_0[m_outer_outer_2 * 4 + 2], sums_0[m_outer_outer_2 * 4 + 3]);
      *(__local tw_float4*)(c_product_partial_0 + (thread_z_1 * 384 + thread_y_0 * 24 + thread_x_0 * 4 + m_outer_outer_2 * 192)) = t_20;
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (thread_z_0 < 2) {
    const int thread_z_4 = (int)get_local_id(2);
    const int thread_y_3 = (int)get_local_id(1);
    const int thread_x_3 = (int)get_local_id(0);
    float sums_1[4];
    {
      sums_1[0] = 0.0f;
      sums_1[1] = 0.0f;
      sums_1[2] = 0.0f;
      sums_1[3] = 0.0f;
    }
    #pragma unroll
    for (int k_inner_outer_0 = 0; k_inner_outer_0 < 4; ++k_inner_outer_0) {
      const tw_float4 t_21 = *(__local tw_float4*)(c_product_partial_0 + (thread_z_4 * 192 + thread_y_3 * 24 + thread_x_3 * 4 + k_inner_outer_0 * 384));
      const float t_22 = sums_1[0] + t_21.x;
      const float t_23 = sums_1[1] + t_21.y;
      const float t_24 = sums_1[2] + t_21.z;
      const float t_25 = sums_1[3] + t_21.w;
      sums_1[0] = t_22;
      sums_1[1] = t_23;
      sums_1[2] = t_24;
      sums_1[3] = t_25;
    }
    const float t_26 = sums_1[0];
    const float t_27 = sums_1[1];
    const float t_28 = sums_1[2];
    const float t_29 = sums_1[3];
    const int t_30 = block_x_0 >> 1;
    const bool t_31 = (t_30 * 16 + thread_z_4 * 8 + thread_y_3) < 37;
    const int t_32 = block_x_0 & 1;
    if (t_31) *(c_0 + (t_30 * 464 + t_32 * 16 + thread_z_4 * 232 + thread_y_3 * 29 + thread_x_3 * 4)) = t_26;
    if (t_31 && ((t_32 * 16 + thread_x_3 * 4 + 1) < 29)) *(c_0 + (t_30 * 464 + t_32 * 16 + thread_z_4 * 232 + thread_y_3 * 29 + thread_x_3 * 4) + 1) = t_27;
    if (t_31 && ((t_32 * 16 + thread_x_3 * 4 + 2) < 29)) *(c_0 + (t_30 * 464 + t_32 * 16 + thread_z_4 * 232 + thread_y_3 * 29 + thread_x_3 * 4) + 2) = t_28;
    if (t_31 && ((t_32 * 16 + thread_x_3 * 4 + 3) < 29)) *(c_0 + (t_30 * 464 + t_32 * 16 + thread_z_4 * 232 + thread_y_3 * 29 + thread_x_3 * 4) + 3) = t_29;
  }
}
