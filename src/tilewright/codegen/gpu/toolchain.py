"""Compile one kernel's source for a GPU. That needs no device.

A compiler that is missing, or too old for the GPU, is a `TargetError`. Source that it refuses is an
`UnsupportedError`.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

from tilewright.cache import entry_name
from tilewright.codegen.gpu import hip, nvrtc
from tilewright.codegen.objects import cached
from tilewright.errors import InputError
from tilewright.target.gpu import Gpu

# Each has FORMS, `version`, `options`, `translate`, and `build`, which gives the fields of a `Binary`.
_COMPILERS = {"cuda": nvrtc, "rocm": hip}
_FIGURES = struct.Struct("<II")


@dataclass(frozen=True)
class Binary:
    """What a vendor's compiler makes of one kernel."""

    image: bytes = field(repr=False)  # a cubin, an HSACO, or the text itself where the driver compiles
    registers: int = 0  # of one thread, as the vendor's compiler reports; 0 where that is not known
    spilled_bytes: int = 0


def compile_source(text: str, gpu: Gpu, cache: bool = False) -> Binary:
    """Safe to call from several threads, which then compile side by side."""
    if (compiler := _COMPILERS.get(gpu.kind)) is None:
        return Binary(text.encode())
    options = compiler.options(image_arch([text], gpu), gpu)

    def make() -> bytes:
        binary = Binary(*compiler.build(text, options))
        return _FIGURES.pack(binary.registers, binary.spilled_bytes) + binary.image

    entry = cached(entry_name(compiler.version(), options, text), make) if cache else make()
    return Binary(entry[_FIGURES.size :], *_FIGURES.unpack_from(entry))


def version(gpu: Gpu) -> object:
    """Of the vendor's compiler, if it runs here and not in the driver."""
    return _COMPILERS[gpu.kind].version() if gpu.kind in _COMPILERS else None


def image_arch(texts: Iterable[str], gpu: Gpu) -> str:
    """What the kernels' images run on. Hopper's `wgmma` is in no later processor, and the "a" says so."""
    return "sm_90a" if gpu.arch == "sm_90" and any("wgmma" in text for text in texts) else gpu.arch


def forms(gpu: Gpu) -> tuple[str, ...]:
    """What `translate` can make of this GPU's source."""
    return tuple(_COMPILERS[gpu.kind].FORMS) if gpu.kind in _COMPILERS else ()


def translate(text: str, gpu: Gpu, form: str) -> str:
    if form not in forms(gpu):
        known = ", ".join(map(repr, ("source", *forms(gpu))))
        raise InputError(f"a {gpu.kind} kernel has no form {form!r}. It has: {known}.")
    compiler = _COMPILERS[gpu.kind]
    return str(compiler.translate(text, compiler.options(image_arch([text], gpu), gpu), form))
