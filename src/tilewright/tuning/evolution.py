"""New points for a space that is too large to hold: bred from the quickest, and a few from anywhere."""

from collections.abc import Sequence
from random import Random

from tilewright.ir.choose import Choices, Chooser, Option
from tilewright.select.task import Task
from tilewright.spaces import Candidate

PARENTS = 8


def offspring(task: Task, parents: Sequence[Choices], random: Random, attempts: int) -> list[Candidate]:
    """`parents` come quickest first. The space takes the nearest option, or any where none is wanted."""
    found = (task.point(Chooser(_wanted(parents, random, n), random)) for n in range(attempts))
    return [candidate for candidate in found if candidate]


def _wanted(parents: Sequence[Choices], random: Random, attempt: int) -> Choices:
    if not parents or attempt % 8 == 7:
        return {}
    if attempt % 2 == 0:  # a neighbour of the best, for coordinate descent
        return _mutated(parents[0], random)
    mother, father = (parents[min(random.choices(range(len(parents)), k=2))] for _ in range(2))
    child = {name: random.choice((option, father.get(name, option))) for name, option in mother.items()}
    return _mutated(child, random)


def _mutated(choices: Choices, random: Random) -> Choices:
    changed: dict[str, Option] = dict(choices)
    if changed:
        option = changed.pop(name := random.choice(list(changed)))
        if isinstance(option, int) and random.random() < 0.5:
            changed[name] = round(option * 2 ** random.choice((-1, -0.5, 0.5, 1)))
    return changed
