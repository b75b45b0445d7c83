"""Load one kernel's text, and launch it."""

import ctypes
import functools
import math
import re
import threading
from collections.abc import Sequence

import numpy as np

from gpu_shim import compiler, ptx
from gpu_shim.compiler import KernelError
from tilewright.codegen.gpu.dialects import DIALECTS

_HEADERS = {"cuda": '#include "cuda.h"', "rocm": '#include "hip.h"', "metal": ""}
_BOUND = r"(?:__launch_bounds__|amdgpu_flat_work_group_size|max_total_threads_per_threadgroup)\((\d+)"
_MAX_THREADS, _MAX_ARGUMENTS, _MAX_SHARED_BYTES = 1024, 1024, 256 << 10
_one_at_a_time = threading.RLock()


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint * 3),
        *((name, ctypes.c_uint) for name in ("warp", "shared_bytes", "buffer_count")),
        *((name, ctypes.c_void_p) for name in ("arguments", "buffer_bytes", "loaded_bytes", "failed_at")),
        ("failure", ctypes.c_char * 256),
    )


class Kernel:
    def __init__(self, kind: str, text: str, name: str, warp: int) -> None:
        self.kind, self.text, self.name, self.warp = kind, text, name, warp
        signature = re.search(rf"\bvoid\b[^;{{}}]*?\b{re.escape(name)}\(([^{{]*)\)\s*{{", text)
        if signature is None:
            raise KernelError(f"the text has no kernel called {name}")
        parameters = [p for p in signature[1].split(",") if p.strip() and "uint3" not in p]
        self.buffer_count = sum("*" in p for p in parameters)
        self.size_count = len(parameters) - self.buffer_count
        if kind == "metal" and not all(f"[[buffer({n})]]" in p for n, p in enumerate(parameters)):
            raise KernelError(f"{name} does not number its buffers in order")
        self.max_threads = int(bound[1]) if (bound := re.search(_BOUND, text)) else _MAX_THREADS

        # The pool becomes the machine's own, whose accesses it watches.
        pool = re.escape(DIALECTS[kind].pool).replace(r"\{lines\}", r"(\d+)")
        declared = re.search(pool, text)
        self.static_shared_bytes = 16 * int(declared[1]) if declared and declared.groups() else 0
        body = ptx.emulate(re.sub(pool, "", text))
        entry = f'extern "C" void shim_entry() {{ shim::call({name}); }}'
        with _one_at_a_time:
            _machine()
        self._path = compiler.build_kernel(
            f'{_HEADERS[kind]}\n#line 1 "kernel"\n{body}\n#line 1 "entry"\n{entry}'
        )
        self._library = ctypes.CDLL(self._path)

    def launch(
        self,
        grid: Sequence[int],
        threads: Sequence[int],
        shared_bytes: int,
        buffers: Sequence[np.ndarray],
        sizes: Sequence[int] = (),
    ) -> list[int]:
        """Runs in place, and gives the bytes loaded from each buffer. Only CUDA heeds `shared_bytes`."""
        shared_bytes = shared_bytes if self.kind == "cuda" else self.static_shared_bytes
        self._check(grid, threads, shared_bytes, buffers, sizes)
        arguments, lengths, loaded = np.zeros((3, _MAX_ARGUMENTS), np.int64)
        arguments[: len(buffers) + len(sizes)] = [*(buffer.ctypes.data for buffer in buffers), *sizes]
        lengths[: len(buffers)] = [buffer.nbytes for buffer in buffers]
        entry = ctypes.cast(self._library.shim_entry, ctypes.c_void_p)
        tables = (table.ctypes.data for table in (arguments, lengths, loaded))
        launch = _Launch(entry, tuple(grid), tuple(threads), self.warp, shared_bytes, len(buffers), *tables)
        with _one_at_a_time:
            _machine().shim_launch(ctypes.byref(launch))
        if launch.failure:
            raise KernelError(f"{self.name}: {launch.failure.decode()}{self._quote(launch.failed_at)}")
        return loaded[: len(buffers)].tolist()

    def _check(self, grid, threads, shared_bytes, buffers, sizes) -> None:
        assert all(buffer.flags.c_contiguous for buffer in buffers)
        if (len(buffers), len(sizes)) != (self.buffer_count, self.size_count):
            raise KernelError(f"{self.name} takes {self.buffer_count} buffers and {self.size_count} sizes")
        if min(*grid, *threads) < 1 or math.prod(threads) > min(self.max_threads, _MAX_THREADS):
            raise KernelError(f"{self.name} cannot run as {grid} blocks of {threads} threads")
        if not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
            raise KernelError(f"{self.name} cannot have {shared_bytes} bytes of shared memory")

    def _quote(self, return_address: int | None) -> str:
        if not return_address:
            return ""
        found = (ctypes.c_void_p * 4)()  # a Dl_info, whose second field is where the library is loaded
        ctypes.CDLL(None).dladdr(ctypes.c_void_p(return_address), found)
        line = compiler.source_line(self._path, return_address - 1 - found[1])
        return f"\n  line {line}: {self.text.splitlines()[line - 1].strip()[:300]}" if line else ""


@functools.cache
def load(kind: str, text: str, name: str, warp: int = 64) -> Kernel:
    """Only ROCm has a choice of `warp`. CUDA's and Metal's are 32 wide."""
    return Kernel(kind, text, name, warp if kind == "rocm" else 32)


@functools.cache
def _machine() -> ctypes.CDLL:
    return ctypes.CDLL(compiler.machine())
