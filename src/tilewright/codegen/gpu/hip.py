"""HIP to an HSACO, by ROCm's hiprtc library, or else by any clang that has lld."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tilewright.errors import TargetError, UnsupportedError
from tilewright.target.gpu import Gpu

FORMS = {"llvm": ("-S", "-emit-llvm"), "asm": ("-S",)}

_OLDEST_CLANG = 17
_CLANGS = ("clang-19", *(f"clang-{n}" for n in range(30, _OLDEST_CLANG - 1, -1)), "clang", "amdclang")
_DEVICE_ONLY = ("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpulib", "-nogpuinc")


def version() -> str:
    if (library := _hiprtc()) is None:
        return _clang()[1]
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.hiprtcVersion(ctypes.byref(major), ctypes.byref(minor))
    # That number stays the same across releases of ROCm, but the library's real name does not.
    return f"hiprtc {major.value}.{minor.value} {os.path.realpath(library._name)}"


def options(arch: str, gpu: Gpu) -> tuple[str, ...]:
    return (f"--offload-arch={arch}", f"-mcode-object-version={gpu.code_object}", "-O3", "-std=c++17")


def build(text: str, options: Sequence[str]) -> tuple[bytes, int, int]:
    library = _hiprtc()
    image = _by_clang(text, options) if library is None else _by_hiprtc(library, text, options)
    # Scalar registers spill into vector ones, which are counted already.
    return image, _figure(image, ".vgpr_count"), 4 * _figure(image, ".vgpr_spill_count")


def translate(text: str, options: Sequence[str], form: str) -> str:
    return _by_clang(text, (*options, *FORMS[form])).decode()


def _figure(image: bytes, key: str) -> int:
    """A number in the ELF's note. That is MessagePack, where a short key starts with its length."""
    _, found, rest = image.partition(bytes([0xA0 + len(key)]) + key.encode())
    if not found:
        return 0
    return rest[0] if rest[0] < 0x80 else int.from_bytes(rest[1 : 1 + (1 << rest[0] - 0xCC)], "big")


def _by_hiprtc(library: ctypes.CDLL, text: str, options: Sequence[str]) -> bytes:
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(library, f"hiprtcGet{what}Size")(program, ctypes.byref(size))
        room = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"hiprtcGet{what}")(program, room)
        return room.raw[: size.value]

    status = library.hiprtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.hip", 0, None, None)
    if status:
        raise TargetError(f"hiprtcCreateProgram failed with status {status}. Check the install of ROCm.")
    try:
        words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if status := library.hiprtcCompileProgram(program, len(options), words):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            _check_chip_is_known("hiprtc", log)
            raise UnsupportedError(f"hiprtc could not compile a kernel (status {status}):\n{log}")
        return fetch("Code")
    finally:
        library.hiprtcDestroyProgram(ctypes.byref(program))


def _by_clang(text: str, options: Sequence[str]) -> bytes:
    clang = _clang()[0]
    with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
        Path(folder, "kernel.hip").write_text(text)
        command = [clang, *_DEVICE_ONLY, *options, "kernel.hip", "-o", "kernel.out"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            _check_chip_is_known(clang, done.stderr)
            raise UnsupportedError(f"{clang} could not compile a kernel:\n{done.stderr}")
        return Path(folder, "kernel.out").read_bytes()


def _check_chip_is_known(compiler: str, log: str) -> None:
    if chip := re.search(r"(?:invalid target ID|unsupported \w+ gpu architecture).*?(gfx\w+)", log):
        raise TargetError(
            f"{compiler} does not know {chip[1]}. Check that name with rocminfo, and install a ROCm or a "
            "clang that is as new as the chip."
        )


def _rocm() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


@functools.cache
def _hiprtc() -> ctypes.CDLL | None:
    for name in (str(_rocm() / "lib" / "libhiprtc.so"), "libhiprtc.so"):
        with suppress(OSError):
            return ctypes.CDLL(name)
    return None


@functools.cache
def _clang() -> tuple[str, str]:
    """The path and the version of the first clang that can both compile and link for AMD's GPUs."""
    for path in filter(None, map(shutil.which, (*_CLANGS, str(_rocm() / "llvm" / "bin" / "clang")))):
        banner = _ask(path, "--version").partition("\n")[0]
        major = re.search(r"version (\d+)", banner)
        recent = major is not None and int(major[1]) >= _OLDEST_CLANG
        if recent and "amdgcn" in _ask(path, "-print-targets") and _has_linker(path):
            return os.path.abspath(path), banner
    raise TargetError(
        f"this needs clang {_OLDEST_CLANG} or later with lld, to compile for ROCm, and none was found.\n"
        "  Install them with `apt install clang-19 lld-19`, or install ROCm (and set ROCM_PATH if it is "
        "not in /opt/rocm)."
    )


def _has_linker(clang: str) -> bool:
    return shutil.which(_ask(clang, "-print-prog-name=lld").strip()) is not None


def _ask(clang: str, question: str) -> str:
    try:
        return subprocess.run([clang, question], capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""
