"""From what is wanted for each task to the choices that each of its groups is compiled with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.activity import counted
from tilewright.graph.group import FusionGroup
from tilewright.ir.choose import Choices, Chooser
from tilewright.select.model_tasks import ModelTask
from tilewright.select.task import Task
from tilewright.spaces import pick


@dataclass(frozen=True)
class Decision:
    choices: Choices = field(default_factory=dict)
    measured: bool = False


def decide(tasks: Sequence[ModelTask], wanted: Mapping[Task, Choices | None]) -> dict[FusionGroup, Decision]:
    found: dict[FusionGroup, Decision] = {}
    for task in counted(tasks, "choosing schedules"):
        choices = pick(task.candidates, chooser := Chooser(wanted.get(task) or {}))
        # A record of the default gives just what no record does.
        found |= dict.fromkeys(task.groups, Decision(choices, measured=choices != task.candidates[0].choices))
        task.report_missed(chooser)
    return found
