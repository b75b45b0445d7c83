"""The options that say how a model is compiled. Every job that compiles takes them from here."""

import inspect
import logging
import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypedDict, TypeVar

from tilewright.errors import InputError
from tilewright.runtime.feeds import Shapes, Values
from tilewright.select.records import ByTask, Path, read_by_task

Report: TypeAlias = Callable[[str], object]  # hears how the records applied
LOG_REPORT: Report = logging.getLogger("tilewright").info
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is compiled, whatever the device. `tw.compile` says what each means."""

    records: Path | None = None
    input_shapes: Shapes | None = None
    winograd: bool = True
    precision: str = "float32"
    input_values: Values | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.tolerance is None:
            return
        if not (isinstance(self.tolerance, numbers.Real) and 0 < self.tolerance < 1):
            raise InputError(
                f"the tolerance is a number between 0 and 1, such as 1e-2, not {self.tolerance!r}."
            )
        if self.precision != "float32":
            raise InputError("a tolerance chooses each layer's precision. Give one of the two, not both.")

    @staticmethod
    def given_to(job: str, records: Path | None, keywords: "OptionKeywords") -> "Options":
        for name in keywords.keys() - OptionKeywords.__annotations__.keys():
            raise TypeError(f"{job}() got an unexpected keyword argument {name!r}")
        return Options(records=records, **keywords)

    def with_records_read(self) -> "Options":
        """The same, whatever happens to the file of records from now on."""
        if self.records is None or isinstance(self.records, RecordsSnapshot):
            return self
        by_task = read_by_task(self.records)
        return replace(self, records=RecordsSnapshot(os.fsdecode(self.records), by_task))


class OptionKeywords(TypedDict, total=False):
    """The same for type checkers, but for `records`, which each job takes for itself."""

    input_shapes: Shapes | None
    winograd: bool
    precision: str
    input_values: Values | None
    tolerance: float | None


DEFAULTS = Options()


def takes_options(job: F) -> F:
    """Spell out a public function's `**options` after its `threads`, so that `help` shows them."""
    signature = inspect.signature(job)
    own = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
    added = [p for p in inspect.signature(Options).parameters.values() if p.name not in signature.parameters]
    at = own.index(signature.parameters["threads"]) + 1
    vars(job)["__signature__"] = signature.replace(parameters=[*own[:at], *added, *own[at:]])
    return job


@dataclass(frozen=True)
class RecordsSnapshot:
    """Stands for a file of records as it was, for compiling after it has changed or gone."""

    path: str
    by_task: ByTask

    def __fspath__(self) -> str:
        return self.path
