"""Find a kernel's space: inline what is not worth storing, then match what is left."""

import math

from tilewright.ir.choose import Choose
from tilewright.ir.expr import TRUE, Op
from tilewright.ir.index import index
from tilewright.ir.node import walk
from tilewright.ir.stage import Kernel, Stage, contraction_operands, is_aligned, is_inside
from tilewright.schedule import Schedule
from tilewright.spaces import gpu
from tilewright.spaces.attention import Attention, AttentionSpace, copy_operands
from tilewright.spaces.bands import BandSpace
from tilewright.spaces.contraction import ContractionSpace
from tilewright.spaces.general import GeneralSpace
from tilewright.spaces.paired import PairedSpace
from tilewright.spaces.space import Candidate, Space, pick
from tilewright.spaces.winograd import Chain, WinogradSpace, is_transform
from tilewright.target import Cpu, Device

_CHEAP = {"add", "sub", "mul", "neg", "min", "max", "select", "cast"}
_TALLEST = 80  # of a formula that is inlined; the passes over one recurse
_MOST_LOADS = 32  # that inlining one stage may put into its readers on a GPU
_MOST_REPEATED = 2  # cheap operations that are worth doing again to save a store and a load


def automatic(s: Schedule, device: Device, choose: Choose) -> None:
    """Schedule any kernel."""
    space = _match(s, device)
    before = s.plan.nests
    space.apply(pick(_ranked(space), choose))
    # The choices are for the main computation. The rest get defaults.
    for name in [name for name, nest in before.items() if s.plan.nests.get(name) is nest]:
        if isinstance(device, Cpu) and isinstance(space, GeneralSpace):
            break
        if contraction := _contraction(s, device, name):
            contraction.apply(_ranked(contraction)[0].choices)
        else:
            (
                GeneralSpace(s, device) if isinstance(device, Cpu) else gpu.GeneralSpace(s, device)
            ).schedule_alone(name)


def candidates(kernel: Kernel, device: Device) -> list[Candidate]:
    """The choices that `automatic` can be given for a kernel, best first."""
    return _ranked(_match(Schedule(kernel), device))


def _contraction(s: Schedule, device: Device, stage: str) -> Space | None:
    if isinstance(device, Cpu):
        return ContractionSpace.match(s, device, stage)
    return gpu.ContractionSpace.match(s, device, stage)


def _ranked(space: Space) -> list[Candidate]:
    return sorted(space.candidates(), key=lambda candidate: candidate.cycles)


def _match(s: Schedule, device: Device) -> Space:
    packing = copy_operands(s) if isinstance(device, Cpu) else []
    # A stage that several read, as x in x * sigmoid(x), may have only one reader after the first pass.
    for reductions in (False, False, True):
        for name in [name for name in s.plan.nests if name not in packing]:
            if bool(s.plan.nests[name].stage.reduction) == reductions and _worth_inlining(s, name, device):
                s.compute_inline(name)
    certain = [name for name, nest in s.plan.nests.items() if not nest.stage.is_conditional]
    heaviest = max(reversed(certain), key=lambda name: _steps(s.plan.nests[name].stage))
    chain = Chain.find(s)
    if not isinstance(device, Cpu):
        if chain:
            return gpu.WinogradSpace(s, device, chain)
        return gpu.ContractionSpace.match(s, device, heaviest) or gpu.GeneralSpace(s, device)
    if chain:
        return WinogradSpace(s, device, chain)
    if packing and (attention := Attention.find(s)):
        return AttentionSpace(s, device, attention)
    if banded := BandSpace.match(s, device):
        return banded
    if paired := PairedSpace.match(s, device, heaviest):
        return paired
    contraction = ContractionSpace.match(s, device, heaviest)
    return contraction.with_better_columns() if contraction else GeneralSpace(s, device)


def _worth_inlining(s: Schedule, name: str, device: Device) -> bool:
    if s.plan.is_output(name):
        return False
    stage = s.plan.nests[name].stage
    if stage.procedure or stage.is_conditional or max(expr.height for expr in stage.exprs) > _TALLEST:
        return False
    users = [s.plan.nests[user].stage for user in s.plan.consumers(name)]
    reads = [(user, read) for user in users for read in user.loads if read.array in stage.outputs]
    in_place = len(users) == 1 and all(is_aligned(read, user.axes) for user, read in reads)
    if any(user.procedure for user in users):  # which may read an element any number of times
        return not (stage.reduction or any(isinstance(x, Op) for x in walk(stage.values)))
    if any(user.is_conditional for user in users):  # its space decides
        return False
    if stage.reduction:
        return in_place and not users[0].reduction and not is_transform(users[0])
    if is_transform(stage) or any(map(is_transform, users)):
        return in_place and not users[0].reduction
    operations = [x.name for x in walk(stage.values) if isinstance(x, Op)]
    if in_place or not operations or not stage.loads:
        return True
    if len(users) > 1 and _is_epilogue(s, name):
        return False
    # A concatenation is larger than its parts, but evaluates all of them for each of its elements.
    repeats = sum(_steps(user) for user, _ in reads) / max(_steps(stage), 1)
    cheap = len(operations) <= _MOST_REPEATED and _CHEAP.issuperset(operations)
    if not isinstance(device, Cpu):  # storing it would take a launch, and arithmetic there is nearly free
        copies = all(x in ("cast", "select", "and", "lt", "le") for x in operations)
        loads = len(reads) * len(stage.loads)
        return loads <= _MOST_LOADS and (copies or repeats <= 4 or not any(user.reduction for user in users))
    if any(user.reduction and is_inside(read) is not TRUE for user, read in reads):
        return False  # padding costs nothing in a load, but needs a branch round a formula
    return repeats <= (3 if cheap else 1)


def _is_epilogue(s: Schedule, name: str) -> bool:
    """Whether the stage could finish a contraction's sums while they are still in registers."""
    stage = s.plan.nests[name].stage
    return any(
        contraction_operands(nest.stage)
        and s.plan.consumers(other) == [name]
        and all(is_aligned(x, stage.axes) for x in stage.loads if x.array in nest.stage.outputs)
        for other, nest in s.plan.nests.items()
    )


def _steps(stage: Stage) -> float:
    return math.prod(min(index(axis.size).range[1], 2**20) for axis in (*stage.axes, *stage.reduce_axes))
