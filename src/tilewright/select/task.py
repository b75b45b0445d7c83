"""A computation with several candidate schedules, and which of a file's records apply to it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence

from tilewright.errors import warn
from tilewright.ir.choose import Choices, Chooser
from tilewright.ir.index import Var
from tilewright.ir.stage import Stage
from tilewright.schedule import Schedule
from tilewright.select.records import ByTask, Record, best_of, identity
from tilewright.spaces import Candidate, Refinements
from tilewright.target import Device


class Task(ABC):
    key: str  # what its records are kept under
    title: str  # a short form, for people
    target: Device
    uses: int = 1  # in one inference
    sizes: Mapping[Var, int] = {}  # the values of symbolic sizes to measure at
    algorithms: Container[object] | None = None  # those that may be chosen, if that is a choice

    @property
    @abstractmethod
    def candidates(self) -> Sequence[Candidate]:
        """Best estimate first. The first is the default."""

    @property
    @abstractmethod
    def work(self) -> tuple[Sequence[Stage], Mapping[Var, int]]:
        """Its stages before any algorithm or schedule, and the values of their symbolic sizes."""

    @abstractmethod
    def schedule(self, choices: Choices) -> Schedule:
        """The kernel as these choices schedule it."""

    def refinements(self, point: Choices) -> Refinements:
        """Further choices that one of the candidates may be given."""
        return {}

    def borrowed(self, records: ByTask) -> Choices | None:
        """What suits this number of threads, going by the records of another."""
        return None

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
            warn(f"{self.title}: the recorded {names} is not on offer; took the nearest")
