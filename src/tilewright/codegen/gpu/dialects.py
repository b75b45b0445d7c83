"""How CUDA C, HIP, Metal and OpenCL C differ. Sources include no header but Metal's own.

A 16-bit float is held as its 16 bits, and only ever converted, so no dialect needs half-precision arithmetic.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilewright.codegen.c.arithmetic import Language
from tilewright.runtime.gpu.program import GpuKind

_EVERYWHERE = r"""
tw_\w* \w*__\w* main true false NULL NAN INFINITY
(u?(char|short|int|long)|float|double|half|bfloat|bool)(\d+(x\d)?)? (u?int(\d+|ptr)|size|ptrdiff)_t
asm auto break case const continue default do else enum extern for goto if inline register restrict return
signed sizeof static struct switch typedef typeof union unsigned void volatile while
(a?(cos|sin|tan)(h|pi)?|atan2|cbrt|ceil|copysign|erfc?|exp(2|10|m1)?|fabs|fdim|floor|fma|fmax|fmin|fmod)f?
(frexp|hypot|ilogb|ldexp|[lt]gamma|log(2|10|1p|b)?|modf|nan|nextafter|pow|remainder|remquo|rint|round)f?
(r?sqrt|sincos|trunc)f? abs min max is(finite|inf|nan|normal) signbit printf
"""
_CPLUSPLUS = r"""
alignas alignof and and_eq bitand bitor catch class compl constexpr const_cast decltype delete dynamic_cast
explicit export friend mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
public reinterpret_cast static_assert static_cast std template this thread_local throw try typeid typename
using virtual wchar_t xor xor_eq
"""
_RUNTIMES = r"dim3 (block|thread)Idx (block|grid)Dim warpSize clock malloc free memcpy memset normf? assert"
_SHADERS = r"""
kernel constant all any clamp clz ctz cross degrees distance dot fract length mad mix normalize popcount
powr radians rotate select sign smoothstep step (add|sub|mad)_sat r?hadd (mul|mad)(24|_?hi) atomic\w*
"""
_OPENCL_WORDS = r"""
global local private generic pipe uniform vec_step read_only write_only read_write complex imaginary quad
(get|as|convert|native|half|fast|async|work_group|sub_group|cl|CLK?)_\w+ v(load|store)\w*
(read|write)_image\w+ abs_diff barrier bitselect (read_|write_)?mem_fence (max|min)mag pown prefetch rootn
shuffle2? upsample is(not)?equal is(greater|less)\w* is(un)?ordered (image\w+|sampler|event|queue)_t
"""
_METAL_WORDS = r"""
metal device thread threadgroup\w* vertex fragment simd\w* quad_\w+ packed_\w+ texture\w+ as_type fast precise
access array determinant matrix reflect refract sampler saturate transpose vec
"""
_WORDS: dict[GpuKind, tuple[str, ...]] = {
    "cuda": (_CPLUSPLUS, _RUNTIMES),
    "rocm": (_CPLUSPLUS, _RUNTIMES),
    "metal": (_CPLUSPLUS, _SHADERS, _METAL_WORDS),
    "opencl": (_SHADERS, _OPENCL_WORDS),
}


@dataclass(frozen=True)
class Dialect(Language):
    """Each text is a format string."""

    preamble: str
    kernel: str  # of name, parameters, threads, x, y, z
    buffer: str  # a parameter, of type, restrict, name, slot
    size: str  # a parameter, of name, slot
    restrict: str
    device_space: str
    shared_space: str
    pool: str  # declares `tw_shared`, of lines of 16 bytes
    block: str  # of axis, number
    thread: str
    barrier: str
    shuffle: str  # the 32 bits of `value` in the lane whose number differs by the bits of `mask`
    fp16: Mapping[str, str]  # the bodies of tw_widen(h) and tw_narrow(x)
    # Each dot product of the words a and b, added to c: of a and b ("s" or "u"), a_signed, b_signed
    dots: Mapping[str, str] = field(default_factory=dict)
    implicit: tuple[str, ...] = ()  # parameters that the driver fills
    lacks: frozenset[str] = frozenset()  # functions, which we write out
    converts_slowly: bool = False  # whether an integer becomes a float at a fraction of an addition's rate


_UNSIGNED = """\
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
"""
_BIT_CAST = """\
template <typename To, typename From> {inline} To tw_bits(From x) {{
  union {{ From from; To to; }} both = {{x}};
  return both.to;
}}
"""
_C_INTEGERS = {"int8": "signed char", "int64": "long long", "uint64": "unsigned long long"}
_SHADER_INTEGERS = {"int8": "char", "int64": "long", "uint64": "ulong"}
_CUDA_INLINE = "static __device__ __forceinline__"
_HIP_INLINE = "static inline __attribute__((device, always_inline))"
_HIP_BIT_CAST = _BIT_CAST.format(inline=_HIP_INLINE)
_HIP_VECTORS = "".join(
    f"typedef {scalar} tw_{scalar}{n} __attribute__((ext_vector_type({n})));\n"
    for scalar in ("float", "uint")
    for n in (2, 4)
)
_VECTORS = "".join(f"typedef {scalar}{n} tw_{scalar}{n};\n" for scalar in ("float", "uint") for n in (2, 4))

_CUDA = Dialect(
    language="CUDA C",
    preamble=_UNSIGNED + _VECTORS + _BIT_CAST.format(inline=_CUDA_INLINE),
    spellings={("mul", "float32"): "__fmul_rn({}, {})", ("mul", "float64"): "__dmul_rn({}, {})"},
    kernel='extern "C" __global__ void __launch_bounds__({threads}) {name}({parameters})',
    buffer="{type}* {restrict}{name}",
    size="long long {name}",
    restrict="__restrict__ ",
    device_space="",
    shared_space="",
    pool="extern __shared__ __align__(1024) tw_uint4 tw_shared[];",
    block="blockIdx.{axis}",
    thread="threadIdx.{axis}",
    barrier="__syncthreads();",
    shuffle="__shfl_xor_sync(0xffffffffu, {value}, {mask})",
    bitcast="tw_bits<{type}>({value})",
    function="{name}{suffix}",
    inline=_CUDA_INLINE,
    fp16={
        "widen": 'float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x;',
        "narrow": 'ushort h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h;',
    },
    dots={"dp4a": 'asm("dp4a.{a}32.{b}32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c;'},
    integers=_C_INTEGERS,
    converts_slowly=True,
)
_HIP = replace(
    _CUDA,
    language="HIP",
    preamble="#pragma clang fp contract(off)\n" + _UNSIGNED + _HIP_VECTORS + _HIP_BIT_CAST,
    spellings={},
    kernel='extern "C" __attribute__((global, amdgpu_flat_work_group_size({threads}, {threads}))) '
    "void {name}({parameters})",
    pool="static __attribute__((shared)) tw_uint4 tw_shared[{lines}];",
    block="__builtin_amdgcn_workgroup_id_{axis}()",
    thread="__builtin_amdgcn_workitem_id_{axis}()",
    barrier='__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); __builtin_amdgcn_s_barrier(); '
    '__builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");',
    shuffle="(uint)__builtin_amdgcn_ds_bpermute("
    "(__builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0u)) ^ {mask}) << 2, (int){value})",
    function="__builtin_{name}{suffix}",
    inline=_HIP_INLINE,
    fp16={
        "widen": "return (float)tw_bits<_Float16>(h);",
        "narrow": "return tw_bits<ushort>((_Float16)x);",
    },
    dots={
        "sdot4": "return __builtin_amdgcn_sdot4(a, b, c, false);",
        "sudot4": "return __builtin_amdgcn_sudot4({a_signed}, a, {b_signed}, b, c, false);",
    },
    lacks=frozenset({"exp", "log", "tanh", "erf", "pow", "sin", "cos"}),
    converts_slowly=False,
)
_METAL = Dialect(
    language="Metal",
    preamble="#include <metal_stdlib>\nusing namespace metal;\n#pragma METAL fp contract(off)\n" + _VECTORS,
    spellings={},
    kernel="[[max_total_threads_per_threadgroup({threads})]] kernel void {name}({parameters})",
    buffer="device {type}* {name} [[buffer({slot})]]",
    size="constant long& {name} [[buffer({slot})]]",
    restrict="",
    device_space="device ",
    shared_space="threadgroup ",
    pool="threadgroup int4 tw_shared[{lines}];",
    block="tw_block.{axis}",
    thread="tw_thread.{axis}",
    barrier="threadgroup_barrier(mem_flags::mem_threadgroup);",
    shuffle="simd_shuffle_xor({value}, (ushort){mask})",
    bitcast="as_type<{type}>({value})",
    function="{name}",
    inline="static inline",
    fp16={"widen": "return (float)as_type<half>(h);", "narrow": "return as_type<ushort>((half)x);"},
    integers=_SHADER_INTEGERS,
    implicit=(
        "uint3 tw_block [[threadgroup_position_in_grid]]",
        "uint3 tw_thread [[thread_position_in_threadgroup]]",
    ),
    lacks=frozenset({"erf", "tanh"}),
)
_OPENCL = Dialect(
    language="OpenCL C",
    preamble="#pragma OPENCL FP_CONTRACT OFF\n" + _VECTORS,
    spellings={},
    kernel="__kernel __attribute__((reqd_work_group_size({x}, {y}, {z}))) void {name}({parameters})",
    buffer="__global {type}* {restrict}{name}",
    size="long {name}",
    restrict="restrict ",
    device_space="__global ",
    shared_space="__local ",
    pool="__local tw_uint4 tw_shared[{lines}];",
    block="get_group_id({number})",
    thread="get_local_id({number})",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    shuffle="",
    bitcast="as_{type}({value})",
    function="{name}",
    inline="static inline",
    fp16={
        "widen": "return vload_half(0, (const half*)&h);",
        "narrow": "ushort h; vstore_half_rte(x, 0, (half*)&h); return h;",
    },
    integers=_SHADER_INTEGERS,
)
DIALECTS: dict[GpuKind, Dialect] = {"cuda": _CUDA, "rocm": _HIP, "metal": _METAL, "opencl": _OPENCL}


def is_reserved(name: str, kind: GpuKind) -> bool:
    """Whether a kernel cannot have this name, because its language or our own source uses it."""
    return any(re.fullmatch(word, name) for words in (_EVERYWHERE, *_WORDS[kind]) for word in words.split())
