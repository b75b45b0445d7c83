"""The main computations of a model, each with its ranked candidates."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from functools import cached_property

from tilewright.graph.algorithms import DIRECT, algorithms
from tilewright.graph.graph import Node, Value
from tilewright.graph.group import Group
from tilewright.graph.partition import Partition
from tilewright.ir.choose import Choices, Chooser
from tilewright.ir.index import Index
from tilewright.ir.stage import stages_behind
from tilewright.schedule import Schedule
from tilewright.spaces import Candidate, automatic, candidates
from tilewright.target import Device
from tilewright.tuning.records import Record
from tilewright.tuning.task import Task, count_flops


class ModelTask(Task):
    """One main computation, tuned once for all the groups that have it, whatever their epilogues."""

    def __init__(
        self,
        groups: list[Group],
        readers: list[Group],
        model: Partition,
        target: Device,
        winograd: bool,
    ) -> None:
        """`readers` are those of the first group's result, which decide its border."""
        assert groups[0].anchor
        self.groups, self.readers, self.model, self.target = groups, readers, model, target
        self.anchor, self.uses = groups[0].anchor, len(groups)
        self.algorithms = self.variants = algorithms(groups[0], winograd)
        self.key, self.title = task_key(groups[0]), _title(self.anchor)
        self.sizes = {own: own.typical for own in groups[0].sizes.values()}

    def recorded(self, records: Iterable[Record]) -> Choices | None:
        """With open sizes and no record of its own, it follows the latest tuning at fixed ones."""
        records = list(records)
        if (found := super().recorded(records)) is not None or not self.anchor.symbols:
            return found
        pattern = re.escape(task_key(self.groups[0], "\0")).replace("\0", r"\d+")
        fixed, keys = copy.copy(self), dict.fromkeys(record.task for record in reversed(records))
        fixed.sizes = {}
        for fixed.key in filter(re.compile(pattern).fullmatch, keys):
            if best := fixed.best(records):
                return best.choices
        return None

    def report_missed(self, chooser: Chooser) -> None:
        if not self.anchor.symbols:  # what suited fixed sizes is not always on offer for open ones
            super().report_missed(chooser)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """Over all algorithms, best first."""
        found = [
            Candidate({"algorithm": name, **candidate.choices}, candidate.cycles)
            for name, group in self.variants.items()
            for candidate in candidates(group.kernel(self.model.layouts), self.target)
        ]
        return sorted(found, key=lambda candidate: candidate.cycles)

    @cached_property
    def flops(self) -> int:
        """Of the direct form, so that the rates of different algorithms compare."""
        return count_flops(
            stages_behind([self.anchor.define()[1]]), {var: var.typical for var in self.anchor.symbols}
        )

    def schedule(self, choices: Choices) -> Schedule:
        """The first group's kernel, laid out as in the whole model and scheduled by these choices."""
        group = self.variants[str(choices.get("algorithm", DIRECT))]
        s = Schedule(group.kernel(self.model.layouts_for([group, *self.readers])))
        automatic(s, self.target, Chooser(choices))
        return s


def find_tasks(model: Partition, target: Device, winograd: bool) -> list[ModelTask]:
    by_key: dict[str, list[Group]] = {}
    readers: dict[Value, list[Group]] = {}
    checks = {check.failed for graph in model.graph.nested() for check in graph.checks}
    for group in model.groups:
        if group.anchor and group.output not in checks:
            by_key.setdefault(task_key(group), []).append(group)
        for value in group.inputs:
            readers.setdefault(value, []).append(group)
    return [
        ModelTask(groups, readers.get(groups[0].output, []), model, target, winograd)
        for groups in by_key.values()
    ]


def task_key(group: Group, open_size: str = "") -> str:
    """What records are kept under. It is stored, so a change here needs a migration of old records.

    An open size is spelt as `open_size`, or else as its formula.
    """
    node = group.anchor
    assert node
    inputs = [
        f"{'const ' if v.data is not None else ''}{v.dtype}{_spelt(v.shape, open_size)}" for v in node.inputs
    ]
    attrs = [f"{name}={_spelt(value, open_size)}" for name, value in sorted(node.attrs.items())]
    return f"{node.op.__name__}({', '.join(inputs + attrs)})" + " in float16" * group.half


def _title(node: Node) -> str:
    stride = max(node.attrs.get("strides", ()), default=1)
    shapes = " ".join("x".join(map(str, value.shape)) for value in node.inputs)
    return f"{node.op.__name__} {shapes}" + f" /{stride}" * (stride > 1)


def _spelt(value: object, open_size: str) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_spelt(item, open_size) for item in value)}]"
    return open_size if open_size and isinstance(value, Index) else str(value)
