"""Choose an algorithm and a schedule for each of a model's fusion groups, once for each distinct kernel."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from tilewright.activity import counted
from tilewright.graph.graph import Value
from tilewright.graph.group import FusionGroup
from tilewright.graph.passes import Partition
from tilewright.ir.choose import Choices, Chooser
from tilewright.ir.layout import Layout
from tilewright.schedule import Schedule
from tilewright.select.algorithms import DIRECT, Algorithms, variants
from tilewright.select.gemv_variants import gemv_schedule, with_one_row
from tilewright.select.model_tasks import ModelTask, task_key
from tilewright.select.task import Task
from tilewright.spaces import Spaces
from tilewright.target import Device

_MOST_ASKED = 3  # of a task's groups, for their algorithms


class Alternatives(Protocol):
    """What a back end gives selection to choose among."""

    @property
    def algorithms(self) -> Algorithms: ...

    @property
    def spaces(self) -> Spaces[Any]: ...

    @property
    def gemv_variants(self) -> bool: ...


@dataclass(frozen=True, eq=False)
class Selection:
    """A group under its chosen algorithm. Groups with the same kernel share one `schedule` object."""

    group: FusionGroup
    schedule: Schedule
    measured: bool = False  # whether tuning preferred it to the default
    gemv: "Selection | None" = None  # for the runs in which a matmul has a single row


class Selector:
    """Keeps all that it works out, since the tuner selects many times for one model."""

    def __init__(
        self, model: Partition, device: Device, backend: Alternatives, winograd: bool = True
    ) -> None:
        self._model, self._device, self._backend, self._winograd = model, device, backend, winograd
        self._variants: dict[FusionGroup, dict[str, FusionGroup]] = {}
        self._schedules: dict[Hashable, Schedule] = {}
        self._gemv_schedules: dict[Schedule, Schedule | None] = {}

    @cached_property
    def tasks(self) -> list[ModelTask]:
        """One for each distinct main computation."""
        by_key: dict[str, list[FusionGroup]] = {}
        readers: dict[Value, list[FusionGroup]] = {}
        checks = {check.failed for graph in self._model.graph.nested() for check in graph.checks}
        for group in self._model.groups:
            if group.anchor and group.output not in checks:
                by_key.setdefault(task_key(group), []).append(group)
            for value in group.inputs:
                readers.setdefault(value, []).append(group)
        tasks = []
        for groups in by_key.values():
            # One layer whose weights keep it direct must not hold back its like.
            first = max(groups[:_MOST_ASKED], key=lambda group: len(self._variants_of(group)))
            ordered = [first, *(group for group in groups if group is not first)]
            layers = ordered, self._variants_of(first), readers.get(first.output, [])
            tasks.append(ModelTask(*layers, self._model, self._device, self._backend.spaces))
        return tasks

    def _variants_of(self, group: FusionGroup) -> dict[str, FusionGroup]:
        if not self._winograd:
            return {DIRECT: group}
        if group not in self._variants:
            self._variants[group] = variants(group, self._backend.algorithms, self._device)
        return self._variants[group]

    def select(self, wanted: Mapping[Task, Choices | None]) -> list[Selection]:
        """One for each group, in order. A task that is not in `wanted` gets the best estimate."""
        chosen = self._choose(wanted)
        layouts = dict(self._model.layouts_for(chosen))
        selections = {}
        # A kernel that packs tied weights goes first, since their other readers take them as it leaves them.
        tied_first = sorted(chosen, key=lambda group: not _tied_weights(group, layouts))
        for group in counted(tied_first, "scheduling kernels"):
            choices, measured = chosen[group]
            schedule = self._schedule(group, layouts, choices)
            operands = dict(zip((*group.inputs, group.output), schedule.plan.operand_layouts))
            layouts |= {value: operands[value] for value in _tied_weights(group, layouts)}
            selections[group] = Selection(group, schedule, measured, self._gemv(group, schedule, operands))
        return [selections[group] for group in chosen]

    def _choose(self, wanted: Mapping[Task, Choices | None]) -> dict[FusionGroup, tuple[Choices, bool]]:
        """Each group's variant, with its choices and whether those were measured to beat the default."""
        chosen: dict[FusionGroup, tuple[FusionGroup, Choices, bool]]
        chosen = {group: (group, {}, False) for group in self._model.groups}
        for task in counted(self.tasks, "choosing schedules"):
            chooser = Chooser(wanted.get(task) or {})
            choices = task.nearest(chooser)
            task.report_missed(chooser)
            algorithm = str(choices["algorithm"])
            for group in task.groups:
                # What applies depends on the weights' values, so a group may lack its task's algorithm.
                variant = group if algorithm == DIRECT else self._variants_of(group).get(algorithm)
                if variant:
                    chosen[group] = variant, choices, choices != task.candidates[0].choices
        return {variant: (choices, measured) for variant, choices, measured in chosen.values()}

    def _schedule(self, group: FusionGroup, layouts: Mapping[Value, Layout], choices: Choices) -> Schedule:
        key = group.signature(layouts), tuple(choices.items())
        if key not in self._schedules:
            schedule = Schedule(group.kernel(layouts))
            self._backend.spaces.apply(schedule, self._device, choices)
            self._schedules[key] = schedule
        return self._schedules[key]

    def _gemv(self, group: FusionGroup, usual: Schedule, layouts: Mapping[Value, Layout]) -> Selection | None:
        single = with_one_row(group) if self._backend.gemv_variants else None
        if not single:
            return None
        if usual not in self._gemv_schedules:
            self._gemv_schedules[usual] = gemv_schedule(single, layouts, self._backend.spaces, self._device)
        schedule = self._gemv_schedules[usual]
        return Selection(single, schedule) if schedule else None


def _tied_weights(group: FusionGroup, layouts: Mapping[Value, Layout]) -> list[Value]:
    """The weights of its main computation that other kernels read too."""
    return [x for x in (group.anchor.inputs if group.anchor else ()) if x.data is not None and x in layouts]
