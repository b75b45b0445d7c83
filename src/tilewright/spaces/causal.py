"""Causal attention, a chunk of keys at a time. Neither keys nor values are ever transposed.

For a prompt, a vector holds queries, and a key's or a value's numbers are broadcast. A tile of queries goes
through its chunks in one thread. For a single token, a vector lies along a key or a value, which is read
once for all the heads of its group, and the threads share the chunks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.ir.choose import Choices
from tilewright.ir.index import known
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Role
from tilewright.schedule import Schedule
from tilewright.spaces.general import GeneralSpace
from tilewright.spaces.machine import LANES, estimate
from tilewright.spaces.space import stages_by_role
from tilewright.target import Cpu

_SOFTMAX = Role.CHUNK_PEAKS, Role.WEIGHTS, Role.CHUNK_MASSES
_MERGING = Role.PEAKS, Role.SHARES, Role.INVERSE_MASSES
_SPARE_REGISTERS = 4


@dataclass(frozen=True)
class CausalAttentionSpace:
    s: Schedule
    cpu: Cpu
    stages: Mapping[Role, str]

    name = "causal attention"

    @staticmethod
    def match(s: Schedule, cpu: Cpu) -> CausalAttentionSpace:
        return CausalAttentionSpace(s, cpu, stages_by_role(s.plan))

    def points(self) -> Iterator[Choices]:
        """The sums of a microkernel are `rows` by `vectors`."""
        for vectors in (3, 1) if self._is_prompt else (4, 2, 1):
            spare = self.cpu.vector_registers - self._width(vectors) - 1
            fitting = [n for n in (8, 6, 4, 3, 2) if n * self._width(vectors) <= spare]
            for rows in fitting[:2] or ([1] if vectors == 1 else []):
                yield {"rows": rows, "vectors": vectors}

    def cycles(self, choices: Choices) -> float:
        rows, vectors = int(choices["rows"]), int(choices["vectors"])
        nests = [self.s.plan.nests[self.stages[role]] for role in (Role.SCORES, Role.MIXED_VALUES)]
        products = sum(math.prod(estimate(axis.size) for axis in nest.axes.values()) for nest in nests)
        rate = self.cpu.fma_per_cycle * self.cpu.vector_bytes / 4 * self.cpu.threads
        return products / rate * (1 + 0.5 / rows + 0.5 / self._width(vectors))

    def apply(self, choices: Choices) -> None:
        rows, vectors = int(choices["rows"]), int(choices["vectors"])
        (self._for_prompt if self._is_prompt else self._for_one_token)(rows, vectors)

    def _for_prompt(self, rows: int, vectors: int) -> None:
        s, stages, general = self.s, self.stages, GeneralSpace(self.s, self.cpu)
        chunks, out = stages[Role.CHUNKS], stages[Role.ATTENDED]
        transposed = s.cache_read(stages[Role.SCORES], stages[Role.QUERIES])
        self._swap_last_axes(transposed)
        for role in (Role.SCORES, Role.MIXED_VALUES):
            self._multiply(stages[role], -3, -2, rows, vectors)
        whole = known(s.plan.tensors[out].shape[-1]) // LANES
        for name in (
            transposed,
            *(x for role, x in stages.items() if role not in (Role.SCORES, Role.MIXED_VALUES)),
        ):
            general.arrange(name, 3, whole)
        tile = s.fuse(out, *s.loops(out)[:3])
        s.parallel(out, tile)
        self._attach((Role.CHUNKS, *_MERGING), out, tile)
        self._attach(
            (Role.KEYS, Role.VALUES, Role.SCORES, *_SOFTMAX, Role.MIXED_VALUES), chunks, s.loops(chunks)[3]
        )
        for name in (transposed, stages[Role.QUERIES]):
            s.compute_at(name, out, tile)

    def _for_one_token(self, rows: int, vectors: int) -> None:
        s, stages, general = self.s, self.stages, GeneralSpace(self.s, self.cpu)
        scores, chunks = stages[Role.SCORES], stages[Role.CHUNKS]
        for role in (
            Role.SCORES,
            Role.MASKED_SCORES,
            Role.WEIGHTS,
            Role.MIXED_VALUES,
            Role.CHUNKS,
            Role.SHARES,
            Role.ATTENDED,
        ):
            self._swap_last_axes(stages[role])
        self._multiply(stages[Role.MIXED_VALUES], -2, -3, rows, vectors)
        *_, key, head, depth = s.loops(scores)
        tiles, head = s.split(
            scores,
            head,
            min((self.cpu.vector_registers - _SPARE_REGISTERS) // self._width(1), 8),
            tail="peel",
        )
        steps, lane = s.split(scores, depth, LANES, tail="peel")
        s.reorder(scores, key, tiles, steps, head, lane)
        for loop in (steps, head):
            s.unroll(scores, loop)
        s.vectorize(scores, lane)
        for role in (Role.QUERIES, Role.MASKED_SCORES, *_SOFTMAX, Role.CHUNKS, *_MERGING, Role.ATTENDED):
            general.arrange(stages[role], 3, 4)
        batch, group, tile, chunk = s.loops(chunks)[:4]
        s.reorder(chunks, batch, tile, chunk, group)
        each = s.fuse(chunks, batch, tile, chunk, group)
        s.parallel(chunks, each)
        self._attach((Role.SCORES, Role.MASKED_SCORES, *_SOFTMAX, Role.MIXED_VALUES), chunks, each)
        self._prefetch(scores, key)
        self._prefetch(stages[Role.MIXED_VALUES], s.loops(stages[Role.MIXED_VALUES])[-4])

    def _prefetch(self, stage: str, key: str) -> None:
        """In a decoder's cache, what lies after a key or a value is the next group's, which is read next."""
        for tensor in self.s.plan.nests[stage].stage.reads:
            if tensor in self.s.plan.kernel.inputs and tensor.rank == 4:
                self.s.prefetch(stage, tensor, key, key)

    def _multiply(self, stage: str, broadcast: int, along: int, rows: int, vectors: int) -> None:
        """The two axes are positions among the stage's loops, of which the last is its reduction."""
        s, order = self.s, self.s.loops(stage)
        tiles, row = s.split(stage, order[broadcast], rows, tail="peel")
        panels, inside = s.split(stage, order[along], vectors * LANES, tail="peel")
        vector, lane = s.split(stage, inside, LANES, tail="mask")
        s.reorder(stage, panels, tiles, order[-1], row, vector, lane)
        for loop in (row, vector):
            s.unroll(stage, loop)
        s.vectorize(stage, lane)

    def _attach(self, roles: tuple[Role, ...], host: str, loop: str) -> None:
        for role in reversed(roles):
            self.s.compute_at(self.stages[role], host, loop)

    def _swap_last_axes(self, stage: str) -> None:
        *leading, a, b = Layout.plain(self.s.plan.tensors[stage].rank).digits
        self.s.set_layout(stage, Layout((*leading, b, a)))

    @property
    def _is_prompt(self) -> bool:
        return Role.KEYS in self.stages

    def _width(self, vectors: int) -> int:
        """In registers."""
        return max(vectors * LANES * 4 // self.cpu.vector_bytes, 1)
