"""What the tuner needs to know about something that can be tuned."""

import math
import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

from tilewright.ir.choose import Choices, Chooser, key_of
from tilewright.ir.expr import INTEGERS, itemsize
from tilewright.ir.index import Size, Var, resolve
from tilewright.ir.stage import Stage, contraction_operands
from tilewright.schedule import Schedule
from tilewright.select.records import Record, best_of, identity, read_records
from tilewright.spaces import Candidate, pick
from tilewright.target import Device

CONSIDERED = 400  # candidates of each algorithm, at the start of a search

ByTask: TypeAlias = Mapping[str, Sequence[Record]]  # the task that was tuned last comes last


def by_task(records: Iterable[Record]) -> ByTask:
    found: dict[str, list[Record]] = {}
    for record in records:
        found[record.task] = found.pop(record.task, [])
        found[record.task].append(record)
    return found


def read_by_task(path: str | os.PathLike[str]) -> ByTask:
    return by_task(read_records(path))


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
        """Where the search starts. The first is the default."""

    @property
    @abstractmethod
    def work(self) -> tuple[Sequence[Stage], Mapping[Var, int]]:
        """Its stages before any algorithm or schedule, and the values of their symbolic sizes."""

    @abstractmethod
    def schedule(self, choices: Choices) -> Schedule:
        """The kernel as these choices schedule it."""

    @property
    def is_large(self) -> bool:
        """Whether it has points beyond those that the search starts with."""
        return len(self.candidates) > CONSIDERED

    def point(self, chooser: Chooser) -> Candidate | None:
        """The point that a chooser takes, if that is valid."""
        return self._by_choices[key_of(pick(self.candidates, chooser))]

    @cached_property
    def _by_choices(self) -> dict[str, Candidate]:
        return {key_of(candidate.choices): candidate for candidate in self.candidates}

    @cached_property
    def flops(self) -> int:
        """Two for each step of a contraction, and one for each step of any other stage."""
        return sum(self._steps(stage) * (2 if contraction_operands(stage) else 1) for stage in self.work[0])

    @cached_property
    def is_on_integers(self) -> bool:
        return any(read.dtype in INTEGERS for read in max(self.work[0], key=self._steps).loads[:1])

    @cached_property
    def traits(self) -> dict[str, float]:
        """Logs of the sizes that make two kernels alike. They are stored, so a name keeps its meaning."""
        main = max(self.work[0], key=self._steps)
        kept, summed = ([self._count(axis.size) for axis in axes] for axes in (main.axes, main.reduce_axes))
        operands = [self._count(*read.array.shape) * itemsize(read.dtype) for read in main.loads[:2]]
        sizes = {
            "flops": self.flops,
            "results": math.prod(kept),
            "second_axis": math.prod(kept[1:2]),
            "last_axis": math.prod(kept[-1:]),
            "terms": math.prod(summed),
            "window": math.prod(summed[1:]),
            "item_bytes": max((itemsize(read.dtype) for read in main.loads[:2]), default=1),
            **dict(zip(("left_bytes", "right_bytes"), operands)),
        }
        return {name: round(math.log(max(n, 1)), 3) for name, n in sizes.items()}

    def features(self, candidate: Candidate) -> dict[str, float]:
        estimate, least = (math.log(max(c.cycles, 1)) for c in (candidate, self.candidates[0]))
        return self.traits | {"estimate": round(estimate, 4), "behind": round(estimate - least, 4)}

    def record(self, choices: Choices) -> Record:
        """A record of these choices with no result yet."""
        candidate = self._by_choices.get(key_of(choices))
        return Record(
            self.key,
            self.target.device,
            self.target.threads,
            choices,
            sizes=self.measured_at,
            time=round(time.time(), 3),
            features=self.features(candidate) if candidate else {},
        )

    @property
    def measured_at(self) -> tuple[int, ...]:
        return tuple(self.sizes[var] for var in sorted(self.sizes, key=lambda var: var.serial))

    def own(self, records: ByTask) -> list[Record]:
        """The records of this task, on this kind of device with this many threads."""
        here = self.target.device, self.target.threads
        found = [record for record in records.get(self.key, ()) if (record.device, record.threads) == here]
        # Times at other sizes do not compare. With no sizes in mind, those that were tuned last count.
        sizes = self.measured_at or (found[-1].sizes if found else ())
        return [record for record in found if record.sizes == sizes]

    def allows(self, record: Record) -> bool:
        return self.algorithms is None or record.choices.get("algorithm") in self.algorithms

    def best(self, records: ByTask) -> Record | None:
        return best_of(filter(self.allows, self.own(records)))

    def recorded(self, records: ByTask) -> Choices | None:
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

    def _count(self, *sizes: Size) -> int:
        return math.prod(resolve(n, self.work[1]) for n in sizes)

    def _steps(self, stage: Stage) -> int:
        return self._count(*(axis.size for axis in (*stage.axes, *stage.reduce_axes)))
