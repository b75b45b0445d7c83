"""An operator applied to placeholders. A model's layers repeat, so each such definition is made once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias

from tilewright.ir.expr import Array
from tilewright.ir.index import Size
from tilewright.ir.node import Expr
from tilewright.ir.stage import Tensor

Definition: TypeAlias = tuple[Sequence[Tensor], Tensor]  # the placeholders and the result


def shared_definition(
    op: Callable[..., Tensor], inputs: Sequence[Array], attrs: Mapping[str, Any]
) -> Definition:
    """Equal calls may give the very same tensors, so two of these must never meet in one kernel."""
    return _defined(_Call(op, tuple((x.shape, x.dtype) for x in inputs), _spelt(list(attrs.items())), attrs))


def placeholder_number(tensor: Array) -> int | None:
    """Which input a tensor stands for, when a definition's error names it."""
    is_input = isinstance(tensor, Tensor) and tensor.stage is None
    return int(tensor.name.removeprefix("in")) if is_input else None


@dataclass(frozen=True)
class _Call:
    op: Callable[..., Tensor]
    inputs: tuple[tuple[tuple[Size, ...], str], ...]
    spelling: Hashable
    attrs: Mapping[str, Any] = field(compare=False)


@lru_cache(maxsize=512)
def _defined(call: _Call) -> Definition:
    tensors = [Tensor(f"in{i}", shape, dtype) for i, (shape, dtype) in enumerate(call.inputs)]
    return tensors, call.op(*tensors, **call.attrs)


def _spelt(attribute: object) -> Hashable:
    """Numbers go by their text, which tells 0.0 from -0.0 and 1 from 1.0."""
    if isinstance(attribute, list | tuple):
        return tuple(map(_spelt, attribute))
    return attribute if isinstance(attribute, Expr) else repr(attribute)
