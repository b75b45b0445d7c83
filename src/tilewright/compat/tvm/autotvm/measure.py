"""Measuring options. The native tuner builds in this process, and measures candidates in one worker."""

from typing import Any, NamedTuple

from tilewright.compat.tvm.gaps import lacking, warn_unused

_BUILDING = "candidates are compiled in this process, as the tuner needs them."
_TIMING = "the tuner times each candidate against the best so far, until it can tell them apart."


class MeasureInput(NamedTuple):
    target: Any
    task: Any
    config: Any


class MeasureResult(NamedTuple):
    costs: tuple[Any, ...]  # the seconds of a call, or why it failed
    error_no: int
    all_cost: float
    timestamp: float


class LocalBuilder:
    def __init__(
        self, timeout: float | None = None, n_parallel: int | None = None, **options: object
    ) -> None:
        asked = {"timeout": timeout, "n_parallel": n_parallel, **options}
        warn_unused("LocalBuilder", asked, _BUILDING)


class LocalRunner:
    def __init__(self, timeout: float | None = None, number: int | None = None, **options: object) -> None:
        warn_unused("LocalRunner", {"timeout": timeout, "number": number, **options}, _TIMING)


class RPCRunner:
    """It is refused when it is to measure: scripts set one up even if they do not tune."""

    def __init__(self, *args: object, **options: object) -> None:
        pass


def measure_option(builder: LocalBuilder | str, runner: LocalRunner | RPCRunner | str) -> dict[str, object]:
    return {"builder": builder, "runner": runner}


__getattr__ = lacking(__name__, "Candidates are measured on this machine: use LocalRunner.")
