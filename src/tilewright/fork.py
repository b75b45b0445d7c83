"""Lets a forked child compile and run, whatever the parent's other threads were doing.

Only the forking thread lives on in a child, so a lock that another held would stay held for ever. Where the
lock guards state that is whole at every step, the child frees it. Otherwise the fork waits for the holder.
"""

# These two take locks of their own before a fork. The hooks that were registered last run first, and ours
# must, since the threads that it waits for need those locks.
import concurrent.futures.thread  # noqa: F401
import functools
import importlib
import logging  # noqa: F401
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")

# Native modules cannot be imported twice, so an import of these packages is allowed to finish.
_AWAITED_PACKAGES = ("tilewright", "numpy", "onnx", "google", "llvmlite", "ml_dtypes", "cuda")
_IMPORT_TIMEOUT = 10.0  # seconds, since the importer may be waiting for the thread that forks

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_searched_modules: set[str] = set()  # for the locks of cached properties
_gate = threading.RLock()  # held from before a fork until after it
_native_calls: dict[object, int] = {}  # the thread that is in each
_foreign_locks: list[AbstractContextManager[object]] = []
_taken: dict[int, ExitStack] = {}  # the locks that each forking thread holds


class Threads(ThreadPoolExecutor):
    """Python gives a pool no more work once the main thread has returned. Its caller then does the work."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        if threading.main_thread().is_alive():
            with suppress(RuntimeError):
                return super().submit(function, *arguments, **keywords)
        future = Future[T]()
        try:
            future.set_result(function(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


def new_lock() -> AbstractContextManager[object]:
    """A lock that a child finds free. What it guards must be usable if its holder stops at any point."""
    _locks.add(lock := threading.RLock())
    return lock


def hold_across_forks(lock: AbstractContextManager[object]) -> None:
    """For the re-entrant lock that a library holds in its native calls."""
    _foreign_locks.append(lock)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Goes around a call into a native library that has threads or locks of its own, as BLAS and NVRTC do."""
    call, thread = object(), threading.get_ident()
    try:
        if thread in _native_calls.copy().values():  # a fork is already waiting for the outer call
            _native_calls[call] = thread
        else:
            with _gate:
                _native_calls[call] = thread
        yield
    finally:
        _native_calls.pop(call, None)


def _before() -> None:
    deadline = time.monotonic() + _IMPORT_TIMEOUT
    while True:
        taken = _taken[threading.get_ident()] = ExitStack()
        taken.enter_context(_gate)
        while {*_native_calls.copy().values()} - {threading.get_ident()}:
            time.sleep(0.001)
        for lock in _foreign_locks:
            taken.enter_context(lock)
        # Asked last, since an import may have begun meanwhile. It may need those locks to finish.
        importing = any(name.partition(".")[0] in _AWAITED_PACKAGES for name in _imports_of_other_threads())
        if not importing or time.monotonic() > deadline:
            _find_cached_properties()
            return
        _release()
        time.sleep(0.005)


def _release() -> None:
    _taken.pop(threading.get_ident(), ExitStack()).close()


def _in_child() -> None:
    _release()
    _taken.clear()
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["_once_lock"] = threading.Lock()
    for name in _imports_of_other_threads():  # as if each had failed, so that it can be tried again
        del _module_locks()[name]
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]


def _find_cached_properties() -> None:
    """Until Python 3.12, each has one lock for all the instances of its class."""
    if sys.version_info < (3, 12):
        ours = {name for name in sys.modules.copy() if name.startswith("tilewright.")} - _searched_modules
        for name in ours:
            for owner in [*getattr(sys.modules.get(name), "__dict__", {}).values()]:
                members = [*vars(owner).values()] if isinstance(owner, type) else []
                _locks.update(vars(x)["lock"] for x in members if type(x) is functools.cached_property)
        _searched_modules.update(ours - _module_locks().keys())  # one that is being imported may gain more


def _imports_of_other_threads() -> list[str]:
    owners = {name: getattr(lock(), "owner", None) for name, lock in _module_locks().copy().items()}
    return [name for name, owner in owners.items() if owner not in (None, threading.get_ident())]


def _module_locks() -> dict[str, Any]:
    """Python keeps a weak reference to a lock for each module that is being imported."""
    return getattr(vars(importlib)["_bootstrap"], "_module_locks", {})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
