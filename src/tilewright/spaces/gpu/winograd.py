"""Winograd convolution in three launches: the input transform, a batch of products, the output transform.

A thread does both halves of a separable transform in registers, for one tile of one channel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir.choose import Choices
from tilewright.ir.index import typical
from tilewright.schedule import Schedule
from tilewright.spaces.gpu import machine
from tilewright.spaces.gpu.contraction import ContractionSpace
from tilewright.spaces.gpu.general import GeneralSpace
from tilewright.spaces.guards import Fallback
from tilewright.spaces.space import Candidate, Space
from tilewright.spaces.winograd import Chain
from tilewright.target import Gpu

_THREADS = 128


@dataclass(frozen=True)
class WinogradSpace:
    s: Schedule
    gpu: Gpu
    chain: Chain

    name = "winograd"

    @staticmethod
    def match(s: Schedule, gpu: Gpu) -> WinogradSpace | None:
        chain = Chain.find(s)
        return WinogradSpace(s, gpu, chain) if chain else None

    def candidates(self) -> Iterator[Candidate]:
        """The choices are those of the products."""
        spectra = [math.prod(self._shape(name)) for name in (self.chain.spectrum, self.chain.products)]
        transforms = sum(machine.streamed(self.gpu, 8 * elements) + machine.LATENCY for elements in spectra)
        return (Candidate(choices, cycles + transforms) for choices, cycles in self._products().candidates())

    def apply(self, choices: Choices) -> None:
        s, chain, tile = self.s, self.chain, self._shape(self.chain.rows)[0]
        self._products().apply(choices)
        down, across, *point = s.loops(chain.spectrum)
        self._one_tile_each(chain.columns, chain.spectrum, point, [down, across])
        batch, channel, y, x = s.loops(chain.output)
        y, x, down, across = s.tile(chain.output, y, x, tile, tile, tail="mask")
        thread = self._one_tile_each(chain.rows, chain.output, [batch, y, x, channel], [down, across])
        if fallback := Fallback.find(s.plan):  # the guard gets a launch of its own
            assert fallback.patch
            s.compute_inline(fallback.patch)
            t, i, j, k, *reduced = s.loops(fallback.direct)
            s.reorder(fallback.direct, t, k, i, *reduced, j)
            s.unroll(fallback.direct, j)
            s.compute_at(fallback.direct, chain.output, thread)

    def _products(self) -> Space:
        s, gpu, stage = self.s, self.gpu, self.chain.products
        return ContractionSpace.of(s, gpu, stage) or GeneralSpace(s, gpu, stage)

    def _shape(self, stage: str) -> list[int]:
        return [typical(n) for n in self.s.plan.nests[stage].stage.outputs[0].shape]

    def _one_tile_each(self, first: str, second: str, point: list[str], tile: list[str]) -> str:
        """Returns the threads' loop."""
        s, threads = self.s, min(_THREADS, self.gpu.max_threads, self.gpu.max_block[0])
        s.reorder(second, *point, *tile)
        block, thread = s.split(second, s.fuse(second, *point), threads)
        s.bind(second, block, "block.x")
        s.bind(second, thread, "thread.x")
        s.compute_at(first, second, thread)
        down, across, *rest = s.loops(first)
        s.reorder(first, *rest, across, down)
        for stage, loop in ((first, across), (first, down), *((second, loop) for loop in tile)):
            s.unroll(stage, loop)
        return thread
