"""The main computations of a model, each with its ranked candidates."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from tilewright.graph.graph import Node
from tilewright.graph.group import FusionGroup
from tilewright.graph.passes import Partition
from tilewright.ir.choose import Choices, Chooser
from tilewright.ir.index import Index, Var
from tilewright.ir.printer import format_shape
from tilewright.ir.stage import Stage, stages_behind
from tilewright.schedule import Schedule
from tilewright.select.algorithms import DIRECT
from tilewright.select.records import ByTask, best_of
from tilewright.select.task import Task
from tilewright.spaces import Candidate, Refinements, Spaces, pick, refined
from tilewright.target import Device

_SHARING = ("block", "shared", "parts", "band", "bands")  # the choices that divide the work among threads
_NO_WORSE = 0.02  # of an estimate's log


def task_key(group: FusionGroup, symbolic: str = "") -> str:
    """What a model's records are kept under. It is stored, so a change here needs a migration of old records.

    A symbolic dimension is spelt as `symbolic`, or else as its formula.
    """
    assert group.anchor
    calls = (_call(node, symbolic) for node in (group.anchor, *group.chained))
    manner = f" in {group.fp16}" if group.fp16 else " by bands" if group.has_banded_input else ""
    return " then ".join(calls) + manner


def _call(node: Node, symbolic: str) -> str:
    inputs = [f"{'const ' if v.is_constant else ''}{v.dtype}{_spelt(v.shape, symbolic)}" for v in node.inputs]
    attrs = [f"{name}={_spelt(value, symbolic)}" for name, value in sorted(node.attrs.items())]
    return f"{node.op.__name__}({', '.join(inputs + attrs)})"


def _spelt(value: object, symbolic: str) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_spelt(item, symbolic) for item in value)}]"
    return symbolic if symbolic and isinstance(value, Index) else str(value)


class ModelTask(Task):
    """One main computation, tuned once for all the groups that have it, whatever their epilogues."""

    def __init__(
        self,
        groups: list[FusionGroup],
        variants: dict[str, FusionGroup],
        readers: list[FusionGroup],
        model: Partition,
        target: Device,
        spaces: Spaces[Any],
    ) -> None:
        """`variants` are the first group's, as are `readers`, which decide its result's halo."""
        assert groups[0].anchor
        self.groups, self.readers, self.model, self.target = groups, readers, model, target
        self.anchor, self.uses, self._spaces = groups[0].anchor, len(groups), spaces
        self._main = (self.anchor, *groups[0].chained)
        self._is_dynamic = any(node.symbols for node in self._main)
        self.algorithms = self.variants = variants
        self.key, self.title = task_key(groups[0]), " then ".join(map(_title, self._main))
        self.sizes = {own: own.typical for own in groups[0].sizes.values()}

    def recorded(self, records: ByTask) -> Choices | None:
        """A dynamic shape with no record of its own follows the latest tuning at fixed sizes."""
        if (found := super().recorded(records)) is not None:
            return found
        for fixed in self.at_fixed_sizes(records):
            if best := fixed.best(records):
                return best.choices
        return None if self.own(records) else self.borrowed(records)

    def borrowed(self, records: ByTask) -> Choices | None:
        """The best at the nearest number, shared out anew, unless the estimate says that it loses by that."""
        here, listed = self.target, records.get(self.key, ())
        others = [
            x
            for x in listed
            if x.is_usable and self.allows(x) and x.device == here.device and x.sizes == self.measured_at
        ]
        counts = sorted({x.threads for x in others if 0 < x.threads != here.threads})
        nearest = min(counts, key=lambda n: abs(math.log(n / here.threads)), default=0)
        if not (best := best_of(x for x in others if x.threads == nearest)):
            return None
        kept, default = {k: x for k, x in best.choices.items() if k not in _SHARING}, self.candidates[0]
        alike = (c for c in self.candidates if all(kept.get(k, x) == x for k, x in c.choices.items()))
        most = max(default.cycles, 1) * math.exp(min(best.features.get("behind", 0), 1) + _NO_WORSE)
        if (found := next(alike, None)) and found.cycles <= most:
            return self.nearest(Chooser({**kept, **found.choices}))
        return None

    def nearest(self, chooser: Chooser) -> Choices:
        """The choices on offer that are nearest to those that the chooser wants."""
        point = pick(self.candidates, chooser)
        if chooser.wanted.keys() - point.keys():
            point = refined(point, self.refinements(point), chooser.wanted)
            chooser.taken |= point
        return point

    def refinements(self, point: Choices) -> Refinements:
        return self._spaces.refinements(self.variant(point).kernel(self.model.layouts), self.target, point)

    def at_fixed_sizes(self, records: ByTask) -> Iterator[Task]:
        """With a dynamic shape, this task at each fixed size that `records` hold, the latest first."""
        if self._is_dynamic:
            pattern = re.escape(task_key(self.groups[0], "\0")).replace("\0", r"\d+")
            for key in filter(re.compile(pattern).fullmatch, reversed(list(records))):
                fixed = copy.copy(self)
                fixed.key, fixed.sizes = key, {}
                yield fixed

    def report_missed(self, chooser: Chooser) -> None:
        if not self._is_dynamic:  # what suited fixed sizes is not always on offer for symbolic ones
            super().report_missed(chooser)

    @cached_property
    def candidates(self) -> list[Candidate]:
        """Over all algorithms, best first."""
        found = [
            Candidate({"algorithm": name, **candidate.choices}, candidate.cycles)
            for name, group in self.variants.items()
            for candidate in self._spaces.candidates(group.kernel(self.model.layouts), self.target)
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
        self._spaces.apply(s, self.target, choices)
        return s

    def variant(self, choices: Choices) -> FusionGroup:
        return self.variants[str(choices.get("algorithm", DIRECT))]


def _title(node: Node) -> str:
    stride = max(node.attrs.get("strides", ()), default=1)
    shapes = " ".join(format_shape(value.shape) for value in node.inputs)
    return f"{node.op.__name__} {shapes}" + (f" /{stride}" if stride > 1 else "")
