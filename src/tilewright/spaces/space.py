"""What a search space is, and how a kernel finds its own: inline what is not worth storing, then match."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from tilewright.errors import ScheduleError
from tilewright.ir.choose import Choices, Choose, Chooser, Option
from tilewright.ir.expr import Load, Op
from tilewright.ir.index import index
from tilewright.ir.node import walk
from tilewright.ir.stage import Kernel, Role, Stage, Tensor, contraction_operands, is_aligned, loads_in
from tilewright.schedule import Plan, Schedule
from tilewright.target import Device

D = TypeVar("D", bound=Device)
Refinements: TypeAlias = Mapping[str, Sequence[Option]]

_TALLEST = 80  # of a formula that is inlined, since the passes over one recurse


class Candidate(NamedTuple):
    choices: Choices
    cycles: float  # estimated, from start to end with all threads at work


class Space(Protocol):
    """Made for one schedule, whose simple stages have been inlined."""

    @property
    def name(self) -> str: ...

    def points(self) -> Iterable[Choices]:
        """Every set of choices on offer. Each is valid, and all have the same names."""

    def cycles(self, choices: Choices) -> float:
        """An estimate for one of the points. It takes arithmetic only, and no lowering."""

    def apply(self, choices: Choices) -> None:
        """Schedule the kernel as one of the points says."""


@runtime_checkable
class Refinable(Protocol):
    """A space with further choices that no estimate can rank, so that only measuring takes them."""

    def refinements(self, point: Choices) -> Refinements:
        """What `apply` takes beside this point. A choice that is left out is as the space would guess."""


Matcher: TypeAlias = Callable[[Schedule, D], Space | None]


class Recomputation(NamedTuple):
    """What inlining a stage would make its readers do."""

    stage: Stage
    reads: list[tuple[Stage, Load]]  # each load of the stage, with its reader
    operations: list[str]  # in the stage's formula
    repeats: float  # how many times each element would be computed


@dataclass(frozen=True)
class Spaces(Generic[D]):
    """The automatic schedules of one kind of device."""

    by_role: Mapping[Role, Matcher[D]]  # for a labelled kernel: the first of these roles that it has decides
    by_structure: tuple[Matcher[D], ...]  # for any other kernel: the first that gives a space
    worth_recomputing: Callable[[Recomputation], bool]
    schedule_rest: Callable[[Schedule, D, str], None]  # for each stage that the kernel's space leaves alone
    before_inlining: Callable[[Schedule], None] = lambda s: None

    def candidates(self, kernel: Kernel, device: D) -> list[Candidate]:
        """The choices that `apply` can be given for a kernel, best first."""
        return ranked(self._match(Schedule(kernel), device))

    def refinements(self, kernel: Kernel, device: D, point: Choices) -> Refinements:
        return _refinements(self._match(Schedule(kernel), device), point)

    def space_name(self, kernel: Kernel, device: D) -> str:
        return self._match(Schedule(kernel), device).name

    def apply(self, s: Schedule, device: D, choices: Choices) -> None:
        """Schedule a kernel by these choices, or by the nearest on offer. With none, it gets the best.

        Choices that are complete and on offer cost no ranking. Those that the space lacks are ignored.
        """
        space = self._match(s, device)
        offered = (point for point in space.points() if point.items() <= choices.items())
        point = next(offered, None) if choices else None
        point = point or pick(ranked(space), Chooser(choices))
        if choices.keys() - point.keys() - {"algorithm"}:
            point = refined(point, _refinements(space, point), choices)
        self._apply(s, device, space, point)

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
        roles = stages_by_role(s.plan)
        if not roles or is_empty(s):
            return next(space for match in self.by_structure if (space := match(s, device)))
        match = next((match for role, match in self.by_role.items() if role in roles), None)
        if match and (space := match(s, device)):
            return space
        # Another space would give the right answer, about ten times as slowly.
        listed = ", ".join(role.name.lower() for role in roles)
        raise ScheduleError(
            f"no search space for {device.device} takes this kernel, whose stages have the roles {listed}. "
            "A fast algorithm needs constant weights, and a device that it is meant for."
        )

    def _worth_inlining(self, s: Schedule, name: str) -> bool:
        stage = s.plan.nests[name].stage
        if s.plan.is_output(name) or stage.procedure or stage.is_conditional:
            return False
        if max(expr.height for expr in stage.exprs) > _TALLEST:
            return False
        users = [s.plan.nests[user].stage for user in s.plan.consumers(name)]
        reads = [(user, read) for user in users for read in user.loads if read.array in stage.outputs]
        in_place = len(users) == 1 and all(is_aligned(read, user.axes) for user, read in reads)
        is_elementwise = in_place and not users[0].reduction
        if stage.role and not (stage.role.takes_epilogue and is_elementwise and not users[0].role):
            return False  # its space places it
        operations = [x.name for x in walk(stage.values) if isinstance(x, Op)]
        if any(user.procedure for user in users):  # which may read an element any number of times
            return not (stage.reduction or operations)
        if any(user.is_conditional for user in users):
            return False
        if stage.reduction:
            return is_elementwise and not _is_mux(users[0])
        if _is_mux(stage) or any(map(_is_mux, users)):
            return is_elementwise
        if in_place or not operations or not stage.loads:
            return True
        if len(users) > 1 and _is_epilogue(s, name):
            return False
        # A concatenation is larger than its parts, but evaluates all of them for each of its elements.
        repeats = sum(_steps(user) for user, _ in reads) / max(_steps(stage), 1)
        return self.worth_recomputing(Recomputation(stage, reads, operations, repeats))


def ranked(space: Space) -> list[Candidate]:
    found = [Candidate(point, space.cycles(point)) for point in space.points()]
    return sorted(found, key=lambda candidate: candidate.cycles)


def apply_best(space: Space) -> None:
    space.apply(min(space.points(), key=space.cycles))


def pick(ranked: Sequence[Candidate], choose: Choose) -> Choices:
    """Narrow the candidates one choice at a time. An option ranks as the best that it still allows."""
    taken: dict[str, Option] = {}
    while open_names := [name for name in ranked[0].choices if name not in taken]:
        name = open_names[0]
        taken[name] = choose(name, list(dict.fromkeys(c.choices[name] for c in ranked)))
        ranked = [c for c in ranked if c.choices[name] == taken[name]]
    return taken


def refined(point: Choices, offered: Refinements, wanted: Choices) -> Choices:
    """The point, with those of the wanted refinements that are on offer."""
    return {**point, **{name: wanted[name] for name in offered if wanted.get(name) in offered[name]}}


def _refinements(space: Space, point: Choices) -> Refinements:
    return space.refinements(point) if isinstance(space, Refinable) else {}


def heaviest_stage(s: Schedule) -> str:
    """The kernel's main computation."""
    certain = [name for name, nest in s.plan.nests.items() if not nest.stage.is_conditional]
    return max(reversed(certain), key=lambda name: _steps(s.plan.nests[name].stage))


def stages_by_role(plan: Plan) -> dict[Role, str]:
    """The stages that an algorithm labelled."""
    found: dict[Role, str] = {}
    for name, nest in plan.nests.items():
        if (role := nest.stage.role) and role is not Role.COPY and found.setdefault(role, name) != name:
            raise ScheduleError(
                f"{found[role]!r} and {name!r} belong to two fast algorithms. Give each a kernel of its own."
            )
    return found


def summed_weights(plan: Plan, stage: str) -> Tensor | None:
    """The constant among the factors that a stage sums, if there is just one."""
    reduction = plan.nests[stage].stage.reduction
    read = {x.array for x in loads_in(reduction.terms if reduction else ())}
    weights = [tensor for tensor in plan.kernel.constants if tensor in read]
    return weights[0] if len(weights) == 1 else None


def tensor_of(read: Load) -> Tensor:
    assert isinstance(read.array, Tensor)
    return read.array


def is_packable(plan: Plan, read: Load) -> bool:
    """Whether a load is the only one of a constant, which can then be laid out to suit it."""
    reads = [x for nest in plan.nests.values() for x in nest.stage.loads if x.array is read.array]
    return read.array in plan.kernel.constants and len(reads) == 1


def is_empty(s: Schedule) -> bool:
    """Whether some extent is known to be 0."""
    return any(axis.size == 0 for nest in s.plan.nests.values() for axis in nest.axes.values())


def _is_mux(stage: Stage) -> bool:
    """Whether it picks one of several values, which is free only if the axis that picks is unrolled."""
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
