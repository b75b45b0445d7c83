"""`tvm.transform`: the context that scripts put around a build, and passes, which are plain functions."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import reduce
from typing import TypeAlias

from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import lacking, warn_unused

Pass: TypeAlias = Callable[[IRModule], IRModule]

FIXED = "Tilewright's passes are fixed, and it always optimises."
_TUNERS = ("relay.backend.use_auto_scheduler", "relay.backend.use_meta_schedule")  # records always apply


class PassContext(AbstractContextManager["PassContext"]):
    def __init__(self, opt_level: int = 2, *, config: Mapping[str, object] = {}, **options: object) -> None:
        options["config"] = [key for key in config or () if not key.startswith(_TUNERS)]
        asked = {name: value or None for name, value in options.items()}
        asked["opt_level"] = opt_level if opt_level < 2 else None
        warn_unused("PassContext", asked, FIXED)

    def __exit__(self, *_: object) -> None:
        pass


def Sequential(passes: Iterable[Pass] = (), opt_level: int = 0, name: str = "sequential") -> Pass:
    steps = list(passes)
    return lambda mod: reduce(lambda result, step: step(result), steps, type(mod)(mod.functions))


def part_of_every_build(*names: str) -> dict[str, Callable[..., Pass]]:
    """TVM's passes that change no result, and whose work compiling does in its own way."""
    return dict.fromkeys(names, lambda *args, **options: Sequential())


__getattr__ = lacking(__name__, "Tilewright's passes are fixed. Change the loops with a schedule.")
