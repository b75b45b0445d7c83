"""Shared memory: allocate buffers by their live ranges, and insert a barrier wherever threads could race."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.ir import loops
from tilewright.ir.index import index, known
from tilewright.ir.loops import Block, Buffer, Statement
from tilewright.runtime.memory import round_up


def _alignment(buffer: Buffer) -> int:
    """A swizzle repeats every eight rows, counted from address 0."""
    return 8 * buffer.swizzle or 16


def copy_bytes(buffer: Buffer) -> int:
    return round_up(known(buffer.nbytes), _alignment(buffer))


def total_bytes(buffer: Buffer) -> int:
    return buffer.copies * copy_bytes(buffer)


def place_buffers(body: Block) -> dict[Buffer, int]:
    """Offsets in bytes. Buffers that are never in use at the same time overlap."""
    lives, offsets = _live_ranges(body), dict[Buffer, int]()
    for buffer in sorted(lives, key=lambda buffer: -_alignment(buffer)):
        start = 0
        for other in sorted(offsets, key=offsets.__getitem__):
            if not lives[buffer].isdisjoint(lives[other]) and offsets[other] < start + total_bytes(buffer):
                start = max(start, round_up(offsets[other] + total_bytes(other), _alignment(buffer)))
        offsets[buffer] = start
    return offsets


def _is_step(statement: Statement) -> bool:
    """Whether threads go through it with no need to wait for each other."""
    inner = itertools.islice(loops.statements((statement,)), 1, None)
    return not any(isinstance(x, loops.CooperativeStage | loops.Barrier) for x in inner)


def _live_ranges(body: Block) -> dict[Buffer, set[int]]:
    """For each buffer, the numbers of the steps during which it holds something."""
    touches: dict[Buffer, set[int]] = {}
    loop_steps: list[set[int]] = []
    numbers = itertools.count()

    def visit(block: Block) -> Iterator[int]:
        for statement in block:
            if _is_step(statement):
                yield (number := next(numbers))
                for buffer in loops.buffers_in((statement,), "shared"):
                    touches.setdefault(buffer, set()).add(number)
                continue
            steps = set(visit((*getattr(statement, "body", ()), *getattr(statement, "otherwise", ()))))
            if isinstance(statement, loops.For) and statement.kind != "thread":
                loop_steps.append(steps)
            yield from steps

    list(visit(body))
    # What a loop touches without holding all its uses must last through every step of that loop.
    for own in touches.values():
        own.update(*(steps for steps in loop_steps if own & steps and not own <= steps))
    return {buffer: set(range(min(own), max(own) + 1)) for buffer, own in touches.items()}


@dataclass(frozen=True)
class _Pending:
    """What has been touched since the last barrier."""

    read: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()

    def __or__(self, other: "_Pending") -> "_Pending":
        return _Pending(self.read | other.read, self.written | other.written)


def with_barriers(body: Block, offsets: Mapping[Buffer, int]) -> Block:
    def overlap(some: frozenset[Buffer], others: frozenset[Buffer]) -> bool:
        return any(
            offsets[a] < offsets[b] + total_bytes(b) and offsets[b] < offsets[a] + total_bytes(a)
            for a in some
            for b in others
        )

    def visit(block: Block, pending: _Pending) -> tuple[Block, _Pending]:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, loops.Barrier):
                pending = _Pending()
            elif _is_step(statement):
                step = _touched(statement)
                if overlap(pending.written, step.read | step.written) or overlap(pending.read, step.written):
                    result.append(loops.Barrier())
                    pending = _Pending()
                pending |= step
            elif isinstance(statement, loops.If):
                (first, a), (second, b) = visit(statement.body, pending), visit(statement.otherwise, pending)
                statement, pending = loops.If(statement.condition, first, second), a | b
            else:
                assert isinstance(statement, loops.For | loops.CooperativeStage | loops.Allocate)
                inner, after = visit(statement.body, pending)
                if isinstance(statement, loops.For) and statement.kind != "thread":
                    # A later step starts from what the one before it left. Barriers only add up.
                    inner, after = visit(inner, pending | after)
                    after = after if index(statement.var.size).range[0] > 0 else after | pending
                statement, pending = replace(statement, body=inner), after
            result.append(statement)
        return tuple(result), pending

    return visit(body, _Pending())[0]


def _touched(step: Statement) -> _Pending:
    if isinstance(step, loops.CooperativeStage) and step.ahead:
        return _Pending()
    results = [y for x in loops.statements((step,)) if isinstance(x, loops.Instruction) for y in x.results]
    touched = frozenset(loops.buffers_in((step,), "shared"))
    return _Pending(touched, touched & {*loops.written_buffers((step,)), *map(loops.buffer_of, results)})
