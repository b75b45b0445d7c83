"""The main computations of a model, each with its ranked candidates."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from tilewright.graph.graph import Node, Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.partition import Partition
from tilewright.ir.choose import Choices, Chooser
from tilewright.ir.index import Index, Var
from tilewright.ir.printer import format_shape
from tilewright.ir.stage import Stage, stages_behind
from tilewright.schedule import Schedule
from tilewright.select.algorithms import DIRECT, algorithms
from tilewright.select.task import ByTask, Task
from tilewright.spaces import Candidate, automatic, candidates
from tilewright.target import Device

_MOST_ASKED = 3  # of a task's groups, for their algorithms


# What a model's records are kept under. It is stored, so a change here needs a migration of old records.


def task_key(group: FusionGroup, open_size: str = "") -> str:
    """An open size is spelt as `open_size`, or else as its formula."""
    assert group.anchor
    calls = (_call(node, open_size) for node in (group.anchor, *group.chained))
    return " then ".join(calls) + " in float16" * group.half


def _call(node: Node, open_size: str) -> str:
    inputs = [
        f"{'const ' if v.data is not None else ''}{v.dtype}{_spelt(v.shape, open_size)}" for v in node.inputs
    ]
    attrs = [f"{name}={_spelt(value, open_size)}" for name, value in sorted(node.attrs.items())]
    return f"{node.op.__name__}({', '.join(inputs + attrs)})"


def _spelt(value: object, open_size: str) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_spelt(item, open_size) for item in value)}]"
    return open_size if open_size and isinstance(value, Index) else str(value)


class ModelTask(Task):
    """One main computation, tuned once for all the groups that have it, whatever their epilogues."""

    def __init__(
        self,
        groups: list[FusionGroup],
        readers: list[FusionGroup],
        model: Partition,
        target: Device,
        variants: dict[str, FusionGroup],
    ) -> None:
        """`variants` are the first group's, as are `readers`, which decide its result's border."""
        assert groups[0].anchor
        self.groups, self.readers, self.model, self.target = groups, readers, model, target
        self.anchor, self.uses = groups[0].anchor, len(groups)
        self._main = (self.anchor, *groups[0].chained)
        self._is_open = any(node.symbols for node in self._main)
        self.algorithms = self.variants = variants
        self.key, self.title = task_key(groups[0]), " then ".join(map(_title, self._main))
        self.sizes = {own: own.typical for own in groups[0].sizes.values()}

    def recorded(self, records: ByTask) -> Choices | None:
        """With open sizes and no record of its own, it follows the latest tuning at fixed ones."""
        if (found := super().recorded(records)) is not None:
            return found
        return next((best.choices for x in self.at_fixed_sizes(records) if (best := x.best(records))), None)

    def at_fixed_sizes(self, records: ByTask) -> Iterator[Task]:
        """With open sizes, this task at each of the fixed ones that `records` hold, the latest first."""
        if self._is_open:
            pattern = re.escape(task_key(self.groups[0], "\0")).replace("\0", r"\d+")
            for key in filter(re.compile(pattern).fullmatch, reversed(list(records))):
                fixed = copy.copy(self)
                fixed.key, fixed.sizes = key, {}
                yield fixed

    def report_missed(self, chooser: Chooser) -> None:
        if not self._is_open:  # what suited fixed sizes is not always on offer for open ones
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
    def work(self) -> tuple[Sequence[Stage], Mapping[Var, int]]:
        """Of the direct form, so that the rates of different algorithms compare."""
        stages = stages_behind([node.define()[1] for node in self._main])
        return stages, {var: var.typical for node in self._main for var in node.symbols}

    def schedule(self, choices: Choices) -> Schedule:
        """The first group's kernel, laid out as in the whole model and scheduled by these choices."""
        group = self.variant(choices)
        s = Schedule(group.kernel(self.model.layouts_for([group, *self.readers])))
        automatic(s, self.target, Chooser(choices))
        return s

    def variant(self, choices: Choices) -> FusionGroup:
        return self.variants[str(choices.get("algorithm", DIRECT))]


def find_tasks(model: Partition, target: Device, winograd: bool) -> list[ModelTask]:
    by_key: dict[str, list[FusionGroup]] = {}
    readers: dict[Value, list[FusionGroup]] = {}
    checks = {check.failed for graph in model.graph.nested() for check in graph.checks}
    for group in model.groups:
        if group.anchor and group.output not in checks:
            by_key.setdefault(task_key(group), []).append(group)
        for value in group.inputs:
            readers.setdefault(value, []).append(group)
    tasks = []
    for groups in by_key.values():
        # One layer whose weights keep it direct must not hold back its like.
        offers = {group: algorithms(group, winograd, target) for group in groups[:_MOST_ASKED]}
        first = max(offers, key=lambda group: len(offers[group]))
        ordered = [first, *(group for group in groups if group is not first)]
        tasks.append(ModelTask(ordered, readers.get(first.output, []), model, target, offers[first]))
    return tasks


def _title(node: Node) -> str:
    stride = max(node.attrs.get("strides", ()), default=1)
    shapes = " ".join(format_shape(value.shape) for value in node.inputs)
    return f"{node.op.__name__} {shapes}" + f" /{stride}" * (stride > 1)
