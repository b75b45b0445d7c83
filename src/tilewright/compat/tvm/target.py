"""`tvm.target`. The native parser reads every spelling."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

from tilewright import TargetError
from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.native import Device, find_devices, parse_target, warn

_entered: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


class Target:
    def __init__(self, target: Spelling, host: Spelling | None = None) -> None:
        if isinstance(target, Mapping):
            host = host or target.get("host")
            target = json.dumps({key: value for key, value in target.items() if key != "host"})
        self._text = str(target)
        self.native: Device = target.native if isinstance(target, Target) else _parsed(self._text)
        native = self.native
        self.host: Target | None = Target(host) if host else None
        self.attrs: dict[str, str | int]
        if native.kind != "cpu":
            self.kind, self.keys = SimpleNamespace(name=native.kind), [native.kind, "gpu"]
            self.mcpu = self.arch = native.arch
            self.attrs = {
                **({"arch" if native.kind == "cuda" else "mcpu": native.arch} if native.arch else {}),
                "max_num_threads": native.max_threads,
                "max_threads_per_block": native.max_threads,
                "max_shared_memory_per_block": native.shared_bytes,
                "max_function_args": native.max_arguments,
                "thread_warp_size": native.warp,
            }
            vars(self).update(self.attrs)
        else:
            self.kind, self.keys, self.mcpu = SimpleNamespace(name="llvm"), ["cpu"], native.name
            self.attrs = {"mcpu": native.name, "mtriple": native.triple, "num-cores": native.threads}

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        if not _entered.get() and not allow_none:
            raise TargetError("no target is current. Enter one: `with tvm.target.Target('llvm'):`.")
        return _entered.get()[-1] if _entered.get() else None

    def with_host(self, host: Spelling | None = None) -> Target:
        return Target(self, host)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __repr__(self) -> str:
        return self._text


Spelling: TypeAlias = Target | str | Mapping[str, Any]


def _parsed(text: str) -> Device:
    try:
        if text == "cuda":
            find_devices("cuda")
    except TargetError:
        warn(
            "there is no CUDA device to ask, so the target 'cuda' is sm_75. For another, give -arch or a tag."
        )
        text = "cuda -arch=sm_75"
    return parse_target(text)


def chosen(target: Spelling | None) -> Target:
    """The given target, or else the current one, or else this machine."""
    return Target(target or Target.current() or "llvm")


def cuda(model: str = "unknown", arch: str | None = None, options: str | Sequence[str] = ()) -> Target:
    return _with_options(f"cuda -arch={arch}" if arch else "cuda", options)


def rocm(model: str = "unknown", options: str | Sequence[str] = ()) -> Target:
    return _with_options("rocm", options)


def _with_options(text: str, options: str | Sequence[str] | None) -> Target:
    return Target(" ".join([text, *([options] if isinstance(options, str) else options or ())]))


create = Target
__getattr__ = lacking(__name__, "Write Target('llvm'), or another of those that docs/targets.md lists.")
