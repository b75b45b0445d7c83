"""Compile one kernel's source for a GPU. That needs no device."""

from dataclasses import dataclass, field

from tilewright.target.gpu import Gpu


@dataclass(frozen=True)
class Binary:
    image: bytes = field(repr=False)  # a cubin, an HSACO, or the text itself where the driver compiles
    registers: int = 0  # of one thread, as the vendor's compiler reports; 0 where that is not known
    spilled_bytes: int = 0


def compile_source(text: str, gpu: Gpu, cache: bool = False) -> Binary:
    """Safe to call from several threads, which then compile side by side."""
    return Binary(text.encode())
