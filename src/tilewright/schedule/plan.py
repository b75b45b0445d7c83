"""A whole kernel's schedule as an immutable value, and the error that shows one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from tilewright.errors import ScheduleError
from tilewright.ir.layout import Layout
from tilewright.ir.loops import Scope
from tilewright.ir.stage import Kernel, Tensor
from tilewright.schedule.nest import Nest, fresh_name


@dataclass(frozen=True)
class Storage:
    """How a stage's result is kept. `ir.loops.Buffer` says what each field means."""

    scope: Scope = "global"
    copies: int = 1
    swizzle: int = 0


@dataclass(frozen=True)
class Plan:
    """`nests` has producers first, each under the name of its first output."""

    kernel: Kernel
    tensors: Mapping[str, Tensor]
    nests: Mapping[str, Nest]
    layouts: Mapping[Tensor, Layout]
    storage: Mapping[Tensor, Storage]

    @staticmethod
    def of(kernel: Kernel) -> Plan:
        """Every stage on its own, in plain serial loops."""
        tensors: dict[str, Tensor] = {}
        for tensor in (*kernel.inputs, *(t for stage in kernel.stages for t in stage.outputs)):
            tensors[fresh_name(tensor.name, tensors)] = tensor
        names = {tensor: name for name, tensor in tensors.items()}
        nests = {names[stage.outputs[0]]: Nest.of(stage) for stage in kernel.stages}
        return Plan(kernel, tensors, nests, kernel.layouts, {})

    @cached_property
    def names(self) -> dict[Tensor, str]:
        return {tensor: name for name, tensor in self.tensors.items()}

    @cached_property
    def has_threads(self) -> bool:
        """Whether it is for a GPU."""
        return any(loop.kind in ("thread", "virtual") for nest in self.nests.values() for loop in nest.loops)

    @property
    def operand_layouts(self) -> list[Layout]:
        """Of the kernel's inputs, and then of its outputs."""
        return [self.layout(tensor) for tensor in (*self.kernel.inputs, *self.kernel.outputs)]

    def layout(self, tensor: Tensor) -> Layout:
        return self.layouts.get(tensor) or Layout.plain(tensor.rank)

    def stored(self, stage: str) -> Storage:
        return self.storage.get(self.nests[stage].stage.outputs[0], Storage())

    def is_output(self, stage: str) -> bool:
        return any(tensor in self.kernel.outputs for tensor in self.nests[stage].stage.outputs)

    def consumers(self, stage: str) -> list[str]:
        outputs = set(self.nests[stage].stage.outputs)
        return [name for name, nest in self.nests.items() if outputs.intersection(nest.stage.reads)]

    def attached_at(self, place: tuple[str, str] | None) -> list[str]:
        """The stages computed at a (stage, loop), or for None at the root."""
        return [name for name, nest in self.nests.items() if nest.place == place]

    def enclosing(self, stage: str) -> Iterator[tuple[str, str]]:
        """Each (stage, loop) that a stage runs under, from the innermost out."""
        place = self.nests[stage].place
        while place:
            parent = self.nests[place[0]]
            for loop in parent.order[parent.order.index(place[1]) :: -1]:
                yield place[0], loop
            place = parent.place

    def __str__(self) -> str:
        return "\n".join(line for name in self.attached_at(None) for line in self._outline(name, ""))

    def _outline(self, name: str, indent: str) -> Iterator[str]:
        nest = self.nests[name]
        extents = nest.extents()
        for loop in nest.loops[len(nest.ceded) :]:
            marker = "" if loop.kind == "serial" else f"{loop.tag or loop.kind} "
            yield f"{indent}{marker}for {loop.name} < {extents[loop.name]}"
            indent += "  "
            for attached in self.attached_at((name, loop.name)):
                yield from self._outline(attached, indent)
        yield f"{indent}compute {name!r}"
        if nest.stage.procedure:
            yield f"run the procedure of {name!r}"


class IllegalPlan(Exception):
    """How a primitive or a pass says no. Its caller adds what was asked, and raises ScheduleError."""


def explained(request: str, reason: object, loops: object) -> ScheduleError:
    outline = str(loops).replace("\n", "\n    ")
    return ScheduleError(f"cannot {request}:\n  {reason}\n  The loops are:\n    {outline}")


def refuse(reason: str) -> NoReturn:
    raise IllegalPlan(reason)
