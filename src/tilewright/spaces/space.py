"""What a search space is, and how a kernel finds its own: inline what is not worth storing, then match."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from tilewright.ir.choose import Choices, Choose, Chooser, Option
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import index
from tilewright.ir.node import walk
from tilewright.ir.stage import Kernel, Role, Stage, contraction_operands, is_aligned
from tilewright.schedule import Schedule
from tilewright.target import Device

D = TypeVar("D", bound=Device)

_TALLEST = 80  # of a formula that is inlined, since the passes over one recurse


class Candidate(NamedTuple):
    choices: Choices
    cycles: float  # estimated, from start to end with all threads at work


class Space(Protocol):
    """Made for one schedule, whose simple stages have been inlined."""

    @property
    def name(self) -> str: ...

    def candidates(self) -> Iterable[Candidate]:
        """Every point of the space. Estimating one takes arithmetic only, no lowering."""

    def apply(self, choices: Choices) -> None:
        """Schedule the kernel as one of the candidates says."""


class Recomputation(NamedTuple):
    """What inlining a stage would make its readers do."""

    stage: Stage
    reads: list[tuple[Stage, Load]]  # each load of the stage, with its reader
    operations: list[str]  # in the stage's formula
    repeats: float  # how many times each element would be computed


@dataclass(frozen=True)
class Spaces(Generic[D]):
    """The automatic schedules of one kind of device."""

    matchers: tuple[Callable[[Schedule, D], Space | None], ...]  # the first that gives a space wins
    worth_recomputing: Callable[[Recomputation], bool]
    schedule_rest: Callable[[Schedule, D, str], None]  # for each stage that the kernel's space left alone
    before_inlining: Callable[[Schedule], None] = lambda s: None

    def candidates(self, kernel: Kernel, device: D) -> list[Candidate]:
        """The choices that `apply` can be given for a kernel, best first."""
        return ranked(self._match(Schedule(kernel), device))

    def space_name(self, kernel: Kernel, device: D) -> str:
        return self._match(Schedule(kernel), device).name

    def apply(self, s: Schedule, device: D, choices: Choices) -> None:
        """Schedule a kernel by these choices, or by the nearest on offer. With none, it gets the best."""
        self.choose(s, device, Chooser(choices))

    def choose(self, s: Schedule, device: D, choose: Choose) -> None:
        """Schedule a kernel, asking for each choice in turn. This is a space as a user would write one."""
        space = self._match(s, device)
        self._apply(s, device, space, pick(ranked(space), choose))

    def _apply(self, s: Schedule, device: D, space: Space, choices: Choices) -> None:
        before = s.plan.nests
        space.apply(choices)
        # The choices are for the main computation. The rest get defaults.
        for name in [name for name, nest in before.items() if s.plan.nests.get(name) is nest]:
            self.schedule_rest(s, device, name)

    def _match(self, s: Schedule, device: D) -> Space:
        self.before_inlining(s)
        # A stage that several read, as x in x * sigmoid(x), may have only one reader after the first pass.
        for reductions in (False, False, True):
            for name in list(s.plan.nests):
                if bool(s.plan.nests[name].stage.reduction) == reductions and self._worth_inlining(s, name):
                    s.compute_inline(name)
        return next(space for match in self.matchers if (space := match(s, device)))

    def _worth_inlining(self, s: Schedule, name: str) -> bool:
        stage = s.plan.nests[name].stage
        if s.plan.is_output(name) or stage.role is Role.COPY:
            return False
        if stage.procedure or stage.is_conditional or max(expr.height for expr in stage.exprs) > _TALLEST:
            return False
        users = [s.plan.nests[user].stage for user in s.plan.consumers(name)]
        reads = [(user, read) for user in users for read in user.loads if read.array in stage.outputs]
        in_place = len(users) == 1 and all(is_aligned(read, user.axes) for user, read in reads)
        operations = [x.name for x in walk(stage.values) if isinstance(x, Op)]
        if any(user.procedure for user in users):  # which may read an element any number of times
            return not (stage.reduction or operations)
        if any(user.is_conditional for user in users):  # its space decides
            return False
        if stage.reduction:
            return in_place and not users[0].reduction and not is_transform(users[0])
        if is_transform(stage) or any(map(is_transform, users)):
            return in_place and not users[0].reduction
        if in_place or not operations or not stage.loads:
            return True
        if len(users) > 1 and _is_epilogue(s, name):
            return False
        # A concatenation is larger than its parts, but evaluates all of them for each of its elements.
        repeats = sum(_steps(user) for user, _ in reads) / max(_steps(stage), 1)
        return self.worth_recomputing(Recomputation(stage, reads, operations, repeats))


def ranked(space: Space) -> list[Candidate]:
    return sorted(space.candidates(), key=lambda candidate: candidate.cycles)


def pick(ranked: Sequence[Candidate], choose: Choose) -> Choices:
    """Narrow the candidates one choice at a time. An option ranks as the best that it still allows."""
    taken: dict[str, Option] = {}
    while open_names := [name for name in ranked[0].choices if name not in taken]:
        name = open_names[0]
        taken[name] = choose(name, list(dict.fromkeys(c.choices[name] for c in ranked)))
        ranked = [c for c in ranked if c.choices[name] == taken[name]]
    return taken


def heaviest_stage(s: Schedule) -> str:
    """The kernel's main computation."""
    certain = [name for name, nest in s.plan.nests.items() if not nest.stage.is_conditional]
    return max(reversed(certain), key=lambda name: _steps(s.plan.nests[name].stage))


def is_transform(stage: Stage) -> bool:
    """Whether the stage yields several values that share their work."""
    return isinstance(stage.values[0], Op) and stage.values[0].name == "mux"


def _is_epilogue(s: Schedule, name: str) -> bool:
    """Whether the stage could finish a contraction's accumulators while they are still in registers."""
    stage = s.plan.nests[name].stage
    return any(
        contraction_operands(nest.stage)
        and s.plan.consumers(other) == [name]
        and all(is_aligned(x, stage.axes) for x in stage.loads if x.array in nest.stage.outputs)
        for other, nest in s.plan.nests.items()
    )


def _steps(stage: Stage) -> float:
    return math.prod(min(index(axis.size).range[1], 2**20) for axis in (*stage.axes, *stage.reduce_axes))
