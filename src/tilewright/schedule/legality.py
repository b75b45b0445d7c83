"""What makes a plan valid. Every primitive is checked against all of it, so none can undo another's rule."""

import math
from collections.abc import Iterable, Iterator, Mapping

from tilewright.ir.index import Index
from tilewright.ir.stage import loads_in
from tilewright.schedule.nest import Loop, Nest, Split
from tilewright.schedule.plan import Plan
from tilewright.target.instructions import INSTRUCTIONS, MATRIX_INSTRUCTIONS, dot_named

MOST_LANES = 256
MOST_COPIES = 2048  # of one statement, by unrolling


def problems(plan: Plan, changed: Iterable[str]) -> Iterator[str]:
    """Why a plan is not valid, given that only the loops of the `changed` stages are new."""
    for name in changed:
        nest = plan.nests[name]
        yield from _loop_problems(nest)
        for tag in (loop.tag for loop in nest.loops if loop.tag in INSTRUCTIONS):
            if not INSTRUCTIONS[tag].suits(nest.stage, plan.kernel):
                yield f"{tag} would saturate, unless it reads a model's own weights of 7 bits."
    # Consumers first: checking a placement follows those of the stage's consumers.
    for name, nest in reversed(list(plan.nests.items())):
        if nest.place and (problem := _placement_problem(plan, name, nest.place)):
            yield f"{problem}\n  Legal places for {name!r}: {', '.join(_legal_places(plan, name))}."
            return
    for name, nest in plan.nests.items():
        if any(hint.tensor not in nest.stage.reads for hint in nest.prefetches):
            yield f"{name!r} would no longer read the tensor that it prefetches. Prefetch last."
        above = [*plan.enclosing(name), *((name, loop) for loop in nest.order)]
        parallel = [
            f"{loop} of {parent!r}"
            for parent, loop in above
            if Loop(loop, "parallel") in plan.nests[parent].loops
        ]
        if len(parallel) > 1:
            yield f"{' and '.join(parallel)} would both be parallel. Fuse them, or keep only the outer one."


def _legal_places(plan: Plan, stage: str) -> list[str]:
    places = [(parent, loop) for parent, nest in plan.nests.items() for loop in nest.order]
    legal = [place for place in places if not _placement_problem(plan, stage, place)]
    return ["root", *(f"{loop} of {parent!r}" for parent, loop in legal)]


def _placement_problem(plan: Plan, stage: str, place: tuple[str, str]) -> str | None:
    parent, loop = place
    order = list(plan.nests)
    if parent not in plan.nests or loop not in plan.nests[parent].order:
        return f"{stage!r} is computed at {loop} of {parent!r}, which would be gone. Place stages last."
    if plan.is_output(stage):
        return f"{stage!r} is an output, so all of it is computed once, at the root."
    if plan.nests[stage].stored_at is not None:
        return f"as_matmul has replaced the axes of {stage!r}, so all of it is computed at the root."
    for name in (stage, parent):
        if plan.nests[name].stage.procedure:
            return f"{name!r} ends in a procedure, which works on whole tensors at the root."
    if order.index(parent) <= order.index(stage):
        return f"{parent!r} does not use {stage!r}."
    nest = plan.nests[parent]
    depth = nest.order.index(loop)
    if nest.loops[depth].kind == "vector":
        return f"nothing can be computed inside the vector loop {loop}."
    if nest.stage.reduction and depth >= nest.microkernel_start:
        return f"{loop} is in the microkernel of {parent!r}, which runs once for each step of its reduction."
    for consumer in plan.consumers(stage):
        if consumer != parent and place not in plan.enclosing(consumer):
            return f"{consumer!r} also reads {stage!r}, and it runs outside {loop} of {parent!r}."
    read_by_epilogue = {read.array for read in loads_in(nest.stage.values)}
    in_k_loop = nest.stage.reduction and depth >= nest.k_loop_start
    if in_k_loop and read_by_epilogue.intersection(plan.nests[stage].stage.outputs):
        return f"{parent!r} reads {stage!r} after its reduction loop {loop} has ended."
    return None


def extent_problems(nest: Nest, extents: Mapping[str, Index]) -> Iterator[str]:
    """Why loops of these extents cannot be vectors or be unrolled."""
    copies = 1.0
    for loop in nest.loops:
        most = extents[loop.name].range[1]
        if loop.is_fixed and math.isinf(most):
            yield f"{loop.name} has the symbolic extent {extents[loop.name]}. Split off a fixed part first."
        if loop.kind == "vector" and most > MOST_LANES:
            yield f"{loop.name} has {most} steps, and a vector at most {MOST_LANES} lanes. Split it."
        if loop.kind in ("unrolled", "virtual"):
            copies *= max(most, 1)
    if copies > MOST_COPIES:
        yield f"unrolling would make {copies:.0f} copies, and the limit is {MOST_COPIES}. Split first."
    for split in nest.relations:
        if isinstance(split, Split) and split.parts and math.isinf(extents[split.parent].range[1]):
            yield f"{split.parent} has a symbolic extent, so it cannot be cut into parts. Give a factor."
    if nest.matrix_instruction in MATRIX_INSTRUCTIONS:
        yield from _matrix_problems(nest, extents)


def _matrix_problems(nest: Nest, extents: Mapping[str, Index]) -> Iterator[str]:
    name, loops = nest.matrix_instruction, nest.loops[-3:]
    wanted, sizes = MATRIX_INSTRUCTIONS[name], [extents[loop.name].range[1] for loop in loops]
    kinds = [(loop.kind, nest.reduces(loop.name)) for loop in loops]
    dtype = operands[0].dtype if (operands := wanted.operands(nest.stage)) else wanted.types[0]
    if kinds != [("tensorized", False)] * 2 + [("tensorized", True)] or not wanted.fits(
        sizes[0], sizes[1], sizes[2], dtype
    ):
        yield (
            f"{name} needs the last three loops to be rows, columns and a reduction, in multiples of "
            f"{wanted.m}, {wanted.n} and {wanted.depth(dtype)} steps, and at most {wanted.most_columns} "
            f"columns. They have {', '.join(f'{n:g}' for n in sizes)}. Pad with as_matmul, split and reorder."
        )


def _instruction_problems(nest: Nest, loop: Loop) -> Iterator[str]:
    wanted, last, extents = dot_named(loop.tag), nest.loops[-1], nest.extents()
    if not wanted.operands(nest.stage):
        fitting = [name for name, other in INSTRUCTIONS.items() if other.operands(nest.stage)]
        a, b, wide = wanted.types
        yield (
            f"{loop.tag} sums {wide}({a}) * {wide}({b}), "
            f"and the stage does not. Instructions that fit it: {', '.join(fitting) or 'none'}."
        )
    found = [(x.name, x.kind, nest.reduces(x.name), extents[x.name].range[1]) for x in nest.loops[-2:]]
    if found != [(loop.name, "tensorized", True, wanted.k), (last.name, "vector", False, wanted.n)]:
        yield (
            f"{loop.tag} needs the last two loops to be a reduction loop of {wanted.k} steps, and then a "
            f"spatial vector loop of {wanted.n}. Split, reorder and vectorize first."
        )


def _loop_problems(nest: Nest) -> Iterator[str]:
    if nest.place is None:  # an attached stage's extents are its region's, which lowering infers and checks
        yield from extent_problems(nest, nest.extents())
    for loop in nest.loops:
        shared = loop.kind in ("parallel", "thread", "virtual") and nest.reduces(loop.name)
        if shared and not loop.tag.startswith("thread."):
            yield f"{loop.name} is a reduction loop, whose steps depend on each other. Pick a spatial loop."
        elif shared and loop.name in nest.k_blocks:
            yield f"threads share the reduction loop {loop.name}, so no serial spatial loop can be inside it."
        if loop.kind == "vector" and loop is not nest.loops[-1]:
            yield f"the vector loop {loop.name} must be innermost, but {nest.order[-1]} is. Reorder first."
        if loop.kind == "tensorized" and loop.tag in MATRIX_INSTRUCTIONS:
            if loop not in nest.loops[-3:] or not nest.matrix_instruction or nest.k_blocks:
                yield f"{loop.tag} takes the last three loops, directly inside all other reduction loops."
            if not (wanted := MATRIX_INSTRUCTIONS[loop.tag]).operands(nest.stage):
                *others, last = dict.fromkeys(a for a, _ in wanted.capabilities)
                yield (
                    f"{loop.tag} takes 32-bit sums of {', '.join(others)} or {last} products, "
                    "and the stage is not that."
                )
        elif loop.kind == "tensorized":
            yield from _instruction_problems(nest, loop)
    for split in nest.relations:
        if isinstance(split, Split) and split.tail == "peel":
            outer, inner = ([nest.order.index(x) for x in nest.leaves(n)] for n in (split.outer, split.inner))
            if max(outer) >= min(inner):
                yield (
                    f"the tail of {split.parent} is peeled, so {split.inner} must stay inside {split.outer}. "
                    "Split with tail='guard' to order them freely."
                )
    for hint in nest.prefetches:
        if hint.at not in nest.order or hint.span not in nest.order:
            yield f"a prefetch uses {hint.span} and {hint.at}, and one would be gone. Prefetch last."
        elif not nest.order.index(hint.span) <= nest.order.index(hint.at) < nest.microkernel_start:
            yield f"to prefetch, {hint.at} must be inside {hint.span} or be it, and outside the microkernel."
