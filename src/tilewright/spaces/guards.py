"""The stages that stand by a fast algorithm: a guard that looks at its inputs, and the direct form."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ir.stage import Tensor, loads_in
from tilewright.schedule import Plan


class Fallback(NamedTuple):
    """`direct` is computed only where `guard` says so. `patch` copies its inputs, if they need padding."""

    guard: str
    direct: str
    patch: str | None

    @staticmethod
    def find(plan: Plan) -> Fallback | None:
        for name, nest in plan.nests.items():
            if nest.stage.is_conditional:
                (test,) = loads_in([nest.stage.needed])
                assert isinstance(test.array, Tensor)
                staged = [x for tensor in nest.stage.reads if (x := plan.names[tensor]) in plan.nests]
                own = [x for x in staged if plan.consumers(x) == [name]]
                return Fallback(plan.names[test.array], name, own[0] if own else None)
        return None
