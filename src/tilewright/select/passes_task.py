"""The choices of a model's graph passes, as tuning records. They hold for any weights of the same shapes."""

import time
from dataclasses import dataclass

import xxhash

from tilewright import ops
from tilewright.graph.graph import Graph
from tilewright.graph.layers import Precision
from tilewright.ir.choose import Choices
from tilewright.ir.index import symbols, typical
from tilewright.select.records import ByTask, Record, best_of
from tilewright.target import Device


@dataclass(frozen=True)
class PassesTask:
    key: str
    target: Device
    sizes: tuple[int, ...]  # of all the inputs
    is_dynamic: bool

    @staticmethod
    def of(graph: Graph, device: Device, precision: Precision) -> "PassesTask":
        """The key is stored, so a change to it needs a migration of old records."""
        layers = [
            f"{node.op.__name__}{list(node.inputs[1].sizes) if node.inputs[1].is_constant else ''}"
            for body in graph.nested()
            for node in body.nodes
            if node.op in (ops.conv, ops.matmul)
        ]
        arithmetic = precision if isinstance(precision, str) else "mixed"
        key = f"passes of the layers {xxhash.xxh3_64_hexdigest(' '.join(layers).encode())} in {arithmetic}"
        shapes = [n for value in graph.inputs for n in value.shape]
        return PassesTask(key, device, tuple(map(typical, shapes)), bool(symbols(*shapes)))

    def own(self, records: ByTask) -> list[Record]:
        return [record for record in self._here(records) if record.sizes == self.sizes]

    def recorded(self, records: ByTask) -> Choices:
        """A dynamic shape with no record of its own follows the latest tuning."""
        own, here = self.own(records), self._here(records)
        if self.is_dynamic and not own:
            own = [record for record in here if record.sizes == here[-1].sizes]
        return best.choices if (best := best_of(own)) else {}

    def record(
        self, choices: Choices, seconds: float | None, checked: bool = False, failure: str | None = None
    ) -> Record:
        where = self.key, self.target.device, self.target.threads
        return Record(*where, choices, seconds, checked, failure, self.sizes, time=round(time.time(), 3))

    def _here(self, records: ByTask) -> list[Record]:
        here = self.target.device, self.target.threads
        return [record for record in records.get(self.key, ()) if (record.device, record.threads) == here]
