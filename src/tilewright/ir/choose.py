"""The one way that a decision is left open, to be taken by a cost model, a record or a tuner."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import Protocol, TypeAlias, TypeVar

from tilewright.errors import InputError, ScheduleError

Option: TypeAlias = int | str
Choices: TypeAlias = Mapping[str, Option]
T = TypeVar("T")


class Choose(Protocol):
    def __call__(self, name: str, options: Iterable[T]) -> T:
        """One of `options`, which come best first. Any but an int or a str is recorded by its repr."""


@dataclass
class Chooser:
    """Takes the `wanted` option or else the nearest. With none wanted, the first or a `random` one."""

    wanted: Choices = field(default_factory=dict)
    random: Random | None = None
    taken: dict[str, Option] = field(default_factory=dict)
    depth: float = 0  # how far down their lists the options taken are, each from 0 to 1

    def __call__(self, name: str, options: Iterable[T]) -> T:
        if not isinstance(options, Iterable):
            raise InputError(f"the options of the choice {name!r} must be a list, not {options!r}.")
        if not isinstance(name, str) or name in self.taken:
            raise InputError(f"each choice needs a name of its own, as text, and {name!r} is not one.")
        listed, goal = list(options), self.wanted.get(name)
        if not listed:
            raise ScheduleError(f"the choice {name!r} has no options.")
        spelt = [_as_recorded(option) for option in listed]

        def distance(position: int) -> float:
            option = spelt[position]
            return abs(option - goal) if isinstance(option, int) and isinstance(goal, int) else option != goal

        if goal is None and self.random:
            best = self.random.randrange(len(listed))
        else:
            best = min(range(len(listed)), key=distance)
        self.taken[name] = spelt[best]
        self.depth += best / len(listed)
        return listed[best]

    @property
    def missed(self) -> list[str]:
        """The wanted choices that were not on offer."""
        return [name for name, option in self.wanted.items() if self.taken.get(name) != option]


def _as_recorded(option: object) -> Option:
    if isinstance(option, numbers.Integral):
        return int(option)
    return option if isinstance(option, str) else repr(option)


def key_of(choices: Choices) -> str:
    return repr(sorted(choices.items()))
