"""What the tuner needs to know about something that can be tuned."""

import math
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence

from tilewright.ir.choose import Choices, Chooser
from tilewright.ir.index import Var, resolve
from tilewright.ir.stage import Stage, contraction_operands
from tilewright.schedule import Schedule
from tilewright.spaces import Candidate
from tilewright.target import Device
from tilewright.tuning.records import Record, identity


class Task(ABC):
    key: str  # what its records are kept under
    title: str  # a short form, for people
    target: Device
    uses: int = 1  # in one inference
    sizes: Mapping[Var, int] = {}  # the values of symbolic sizes to measure at
    algorithms: Container[object] | None = None  # those that may be chosen, if that is a choice
    uncertainty: float = 0.09  # the standard deviation of the log of a candidate's estimate

    @property
    @abstractmethod
    def candidates(self) -> Sequence[Candidate]:
        """Where the search starts, best first."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def schedule(self, choices: Choices) -> Schedule:
        """The kernel as these choices schedule it."""

    def more_candidates(self, best: Choices, attempts: int) -> Sequence[Candidate]:
        """For a space that is too large to list: some points near `best`, and some elsewhere."""
        return ()

    @property
    def measured_at(self) -> tuple[int, ...]:
        return tuple(self.sizes[var] for var in sorted(self.sizes, key=lambda var: var.serial))

    def own(self, records: Iterable[Record]) -> list[Record]:
        """The records of this task, on this kind of device with this many threads."""
        mine = self.key, self.target.device, self.target.threads
        found = [record for record in records if (record.task, record.device, record.threads) == mine]
        # Times at other sizes do not compare. With no sizes in mind, those that were tuned last count.
        sizes = self.measured_at or (found[-1].sizes if found else ())
        return [record for record in found if record.sizes == sizes]

    def best(self, records: Iterable[Record]) -> Record | None:
        usable = [
            record
            for record in self.own(records)
            if record.checked
            and (self.algorithms is None or record.choices.get("algorithm") in self.algorithms)
        ]
        return min((r for r in usable if r.seconds), key=lambda record: record.seconds or 0, default=None)

    def recorded(self, records: Iterable[Record]) -> Choices | None:
        return best.choices if (best := self.best(records)) else None

    def no_record_in(self, path: str | os.PathLike[str]) -> str:
        where = identity(self.target.device, self.target.threads)
        return (
            f"no record in {os.fspath(path)!r} is for {self.title} on {where}, "
            "so it gets the default schedule."
        )

    def report_missed(self, chooser: Chooser) -> None:
        if chooser.missed:
            names = ", ".join(chooser.missed)
            warnings.warn(
                f"{self.title}: the recorded {names} is not on offer; took the nearest", stacklevel=2
            )


def count_flops(stages: Iterable[Stage], sizes: Mapping[Var, int]) -> int:
    """Two for each step of a contraction, and one for each step of any other stage."""
    return sum(
        math.prod(resolve(axis.size, sizes) for axis in (*stage.axes, *stage.reduce_axes))
        * (2 if contraction_operands(stage) else 1)
        for stage in stages
    )
