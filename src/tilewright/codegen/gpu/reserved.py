"""The names that a kernel cannot have, because its language or our own source uses them."""

import re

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
_OPENCL = r"""
global local private generic pipe uniform vec_step read_only write_only read_write complex imaginary quad
(get|as|convert|native|half|fast|async|work_group|sub_group|cl|CLK?)_\w+ v(load|store)\w*
(read|write)_image\w+ abs_diff barrier bitselect (read_|write_)?mem_fence (max|min)mag pown prefetch rootn
shuffle2? upsample is(not)?equal is(greater|less)\w* is(un)?ordered (image\w+|sampler|event|queue)_t
"""
_METAL = r"""
metal device thread threadgroup\w* vertex fragment simd\w* quad_\w+ packed_\w+ texture\w+ as_type fast precise
access array determinant matrix reflect refract sampler saturate transpose vec
"""
_WORDS: dict[GpuKind, tuple[str, ...]] = {
    "cuda": (_CPLUSPLUS, _RUNTIMES),
    "rocm": (_CPLUSPLUS, _RUNTIMES),
    "metal": (_CPLUSPLUS, _SHADERS, _METAL),
    "opencl": (_SHADERS, _OPENCL),
}


def is_reserved(name: str, kind: GpuKind) -> bool:
    return any(re.fullmatch(word, name) for words in (_EVERYWHERE, *_WORDS[kind]) for word in words.split())
