"""Build the emulated GPU, and kernels for it, with clang."""

import atexit
import functools
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

NATIVE = Path(__file__).parent / "native"
_HOST = [
    "-std=c++20",
    "-fPIC",
    "-shared",
    "-fno-exceptions",
    "-fsigned-char",
    "-fno-strict-aliasing",
    "-fsigned-char",
]
_HOST += ["-march=native"] * (platform.machine() == "x86_64")
_UNDEFINED = "array-bounds,integer-divide-by-zero,shift-exponent,signed-integer-overflow"
# Unoptimised, so that it compiles fast and makes exactly the accesses that its text does.
_KERNEL = f"""
    -O0 -w -gline-tables-only -gdwarf-4 -nostartfiles -fno-sanitize-link-runtime
    -fsanitize=thread,{_UNDEFINED} -fsanitize-trap={_UNDEFINED} -ftrap-function=shim_undefined
    -fno-sanitize-thread-func-entry-exit -mllvm -tsan-instrument-memintrinsics=0
    -mllvm -tsan-instrument-read-before-write
""".split()
_AS_OPENCL = ["-x", "clcpp", "-cl-std=clc++2021", "--target=spir64", "-cl-no-stdinc", "-fsyntax-only"]
_AS_OPENCL += ["-Xclang", "-cl-ext=-all,+cl_khr_fp16", "-Werror", "-Wno-unknown-attributes"]


class KernelError(Exception):
    """A kernel that does not compile, or does something that is wrong on a GPU."""


@functools.cache
def machine() -> Path:
    library = _folder() / "machine.so"
    flags = ["-O2", "-fno-semantic-interposition", "-fno-threadsafe-statics", "-Wall", "-Werror"]
    _clang([*_HOST, *flags, NATIVE / "machine.cpp", "-lm", "-o", library])
    return library


def build_kernel(text: str) -> Path:
    library = Path(tempfile.mkdtemp(dir=_folder())) / "kernel.so"
    text = text.replace("#pragma METAL fp", "#pragma clang fp")
    _clang([*_HOST, *_KERNEL, "-I", NATIVE, machine(), "-x", "c++", "-", "-o", library], text)
    return library


def check_metal(text: str) -> None:
    """Raises if a pointer is in the wrong address space, or a type is one that Metal lacks."""
    if found := re.search(r"\b(double|long long|\d+u?ll)\b", re.sub(r"//.*", "", text), re.IGNORECASE):
        raise KernelError(f"Metal has no {found[0]}")
    _clang([*_AS_OPENCL, "-I", NATIVE, "-"], text)


def source_line(library: Path, offset: int) -> int:
    """The line of the kernel's own text that made the code at `offset`, or 0."""
    if not shutil.which("addr2line"):
        return 0
    places = subprocess.run(["addr2line", "-ie", library, hex(offset)], capture_output=True, text=True).stdout
    return int([0, *re.findall(r"kernel:(\d+)", places)][-1])


def _clang(arguments: list, text: str = "") -> None:
    clang = shutil.which("clang-19") or shutil.which("clang")
    assert clang, "the shim needs clang: `apt install clang-19 g++`"
    done = subprocess.run([clang, *arguments], input=text, capture_output=True, text=True)
    if done.returncode:
        raise KernelError(f"does not compile:\n{done.stderr}")


@functools.cache
def _folder() -> Path:
    folder = tempfile.mkdtemp(prefix="tilewright-shim-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
