"""Python's side of the thread pool in `pool.ll`: compiling it, sharing it and surviving a fork."""

import ctypes
import functools
import os
import weakref
from importlib import resources

from tilewright.errors import Error, UnsupportedError
from tilewright.fork import new_lock
from tilewright.runtime.host import available_threads, checked_threads, host_triple, platform
from tilewright.runtime.link import Library, compile_unoptimised

# Arm's `yield` does nothing on most cores; `isb` idles for about as long as x86's `pause`.
_SPIN_HINTS = {
    "x86_64": ("@llvm.x86.sse2.pause()", "@llvm.x86.sse2.pause()"),
    "aarch64": ("@llvm.aarch64.isb(i32)", "@llvm.aarch64.isb(i32 15)"),
}
_MONOTONIC_CLOCKS = {"linux": "1", "macos": "6"}

POOL_FUNCTIONS = ("tw_parallel_for", "tw_pool_create", "tw_pool_reset", "tw_pool_destroy")


class ThreadPool:
    """The caller and `threads - 1` workers, started by the first region and joined when this is dropped."""

    def __init__(self, threads: int) -> None:
        code = _code()
        self.threads = threads
        self.parallel_for = code.parallel_for
        self.address: int = code.create(threads)
        if not self.address:
            raise Error(f"out of memory: cannot make a pool of {threads} threads. Free some memory.")
        # Not at exit, when a daemon thread may still be running a model.
        weakref.finalize(self, code.destroy, self.address).atexit = False


def shared_pool(threads: int) -> ThreadPool:
    """The process's pool of that size, or of as many threads as can really run at once."""
    threads = min(checked_threads(threads), available_threads())
    with _lock:
        pool = _pools.get(threads)
        if pool is None:
            pool = _pools[threads] = ThreadPool(threads)
        return pool


def pool_source(architecture: str, system: str) -> str:
    """The whole pool as LLVM IR."""
    declaration, call = _SPIN_HINTS[architecture]
    relax = f"define internal void @relax() nounwind {{\n  call void {call}\n  ret void\n}}\n"
    names = "pool.ll", "pool_windows.ll" if system == "windows" else "pool_posix.ll"
    portable, calls = (resources.files("tilewright.runtime").joinpath(name).read_text() for name in names)
    calls = calls.replace("CLOCK_MONOTONIC", _MONOTONIC_CLOCKS.get(system, ""))
    return f"{portable}{calls}\ndeclare void {declaration}\n{relax}"


class _Code:
    """The pool's native functions."""

    def __init__(self) -> None:
        architecture, system = platform(host_triple())
        if architecture not in _SPIN_HINTS or system not in ("linux", "macos"):
            raise UnsupportedError(
                f"cannot run models on {host_triple()} yet: Python runs them on Linux or macOS, "
                "on x86-64 or AArch64. On Windows, use WSL, or export a library."
            )
        self._library = Library(
            [compile_unoptimised(pool_source(architecture, system), host_triple())], POOL_FUNCTIONS
        )
        self.parallel_for, create, reset, destroy = map(self._library.address, POOL_FUNCTIONS)
        self.create = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(create)
        self.reset = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(reset)
        self.destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)


_code = functools.cache(_Code)
_pools: weakref.WeakValueDictionary[int, ThreadPool] = weakref.WeakValueDictionary()
_lock = new_lock()


def _recover_from_fork() -> None:
    """Only the forking thread lives on, so whatever the workers were doing is forgotten."""
    for pool in list(_pools.values()):
        _code().reset(pool.address)


os.register_at_fork(after_in_child=_recover_from_fork)
