// The built-in functions of clang's AMDGPU target, as far as our sources use them.
#include "shim.h"

#define __builtin_amdgcn_workgroup_id_x() shim_block().x
#define __builtin_amdgcn_workgroup_id_y() shim_block().y
#define __builtin_amdgcn_workgroup_id_z() shim_block().z
#define __builtin_amdgcn_workitem_id_x() shim_thread().x
#define __builtin_amdgcn_workitem_id_y() shim_thread().y
#define __builtin_amdgcn_workitem_id_z() shim_thread().z
#define __builtin_amdgcn_fence(order, scope) ((void)0)
#define __builtin_amdgcn_s_barrier shim_barrier
#define __builtin_amdgcn_ds_bpermute(byte, value) ((int)shim_shuffle(value, (uint)(byte) / 4))
#define __builtin_amdgcn_sdot4(a, b, c, saturates) shim_dot(true, a, true, b, c)
#define __builtin_amdgcn_sudot4(a_signed, a, b_signed, b, c, saturates) shim_dot(a_signed, a, b_signed, b, c)
#define amdgpu_flat_work_group_size(least, most) used

// Each counts the lanes below this one that are in its half of a 64-bit mask.
#define SHIM_LANES_BELOW ((1ul << shim_lane()) - 1)
#define __builtin_amdgcn_mbcnt_lo(mask, base) ((uint)(base) + __builtin_popcount((mask) & SHIM_LANES_BELOW))
#define __builtin_amdgcn_mbcnt_hi(mask, base) \
  ((uint)(base) + __builtin_popcount((mask) & SHIM_LANES_BELOW >> 32))
