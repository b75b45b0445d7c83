"""CUDA C to a cubin or to PTX, by NVIDIA's NVRTC library, which needs no driver."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from tilewright.errors import TargetError, UnsupportedError
from tilewright.fork import delaying_forks
from tilewright.runtime.gpu.driver import FOR_ANY_CUDA
from tilewright.target.gpu import Gpu

FORMS = ("ptx",)


def version() -> tuple[int, ...]:
    return tuple(_call("Version"))


def options(arch: str, gpu: Gpu) -> tuple[str, ...]:
    (known,) = _call("GetSupportedArchs")
    if gpu.capability not in known:
        raise TargetError(
            f"NVRTC {'.'.join(map(str, version()))} cannot compile for {gpu.arch}.\n"
            f"  It knows {', '.join(f'sm_{n}' for n in known)}. Choose one, or install another NVRTC."
        )
    # Newer versions start the driver to use its cache, and a hit there has no log to read registers from.
    uncached = ("--no-cache",) if version() >= (12, 9) else ()
    return (f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=-v", *uncached)


def build(text: str, options: Sequence[str]) -> tuple[bytes, int, int]:
    image, log = _compile(text, options, "CUBIN")
    registers, spills = (re.findall(rf"(\d+) {what}", log) for what in ("registers", "bytes spill stores"))
    return image, max(map(int, registers), default=0), sum(map(int, spills))


def translate(text: str, options: Sequence[str], form: str) -> str:
    return _compile(text, options, form.upper())[0].rstrip(b"\0").decode()


@delaying_forks()
def _compile(text: str, options: Sequence[str], product: str) -> tuple[bytes, str]:
    (program,) = _call("CreateProgram", text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = _library().nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise UnsupportedError(f"NVRTC could not compile a kernel ({status.name}):\n{log}")
        return _fetch(program, product), log
    finally:
        _call("DestroyProgram", program)


def _fetch(program: object, what: str) -> bytes:
    (size,) = _call(f"Get{what}Size", program)
    room = bytearray(size)
    _call(f"Get{what}", program, room)
    return bytes(room)


@delaying_forks()
def _call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(_library(), f"nvrtc{name}")(*arguments)
    if status:
        raise TargetError(f"nvrtc{name} failed with {status.name}. Install NVRTC again.")
    return list(results)


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise TargetError(
            f"compiling for CUDA needs NVRTC, which did not load: {reason}\n"
            f"  On Linux, install it with: {FOR_ANY_CUDA}"
        ) from None
    return nvrtc
