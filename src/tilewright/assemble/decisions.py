"""From what is wanted for each task to the choices that each of its groups is compiled with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.activity import counted
from tilewright.graph.group import Group
from tilewright.ir.choose import Choices, Chooser
from tilewright.spaces import pick
from tilewright.tuning.model_tasks import ModelTask
from tilewright.tuning.task import Task


@dataclass(frozen=True)
class Decision:
    choices: Choices = field(default_factory=dict)
    measured: bool = False


def decide(tasks: Sequence[ModelTask], wanted: Mapping[Task, Choices | None]) -> dict[Group, Decision]:
    found: dict[Group, Decision] = {}
    for task in counted(tasks, "choosing schedules"):
        choices = pick(task.candidates, chooser := Chooser(wanted.get(task) or {}))
        # A record of the default gives just what no record does.
        found |= dict.fromkeys(task.groups, Decision(choices, measured=choices != task.candidates[0].choices))
        task.report_missed(chooser)
    return found
