"""A functional graph of ATen operators as plain data, which outlives PyTorch's tracing and can be pickled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from numpy.typing import NDArray

Formula: TypeAlias = Any  # a SymPy expression, of the symbols that PyTorch gave to sizes and numbers


@dataclass(frozen=True)
class TensorType:
    dtype: str
    dims: tuple[int | Formula, ...]
    order: tuple[int, ...] | None  # of its axes in memory, outermost first, if it fills its storage's start


@dataclass(frozen=True)
class Number:
    """A Python number that only a run decides."""

    dtype: str
    formula: Formula


@dataclass(frozen=True)
class Ref:
    """An input of the graph, or a result of one of its calls."""

    name: str
    position: int = 0
    type: TensorType | None = field(default=None, compare=False)


@dataclass(frozen=True)
class AtenCall:
    """It has all its arguments but those that its results' types tell, with a `Ref` for each tensor."""

    name: str
    operator: str  # such as "add.Tensor", or "prims.iota.default" outside ATen
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    results: Sequence[TensorType | Number | None]
    operand_type: str  # that a comparison promotes to
    label: str  # for messages: the operator that the model called, and where


@dataclass(frozen=True)
class AtenGraph:
    inputs: Mapping[str, TensorType | Number | None]  # None for what tracing took as fixed
    calls: Sequence[AtenCall]
    outputs: Sequence[Any]  # each a `Ref`, a `Number`, or a Python constant
    constants: Mapping[str, NDArray[Any]]
    examples: Mapping[Formula, int]  # the value of each symbol while tracing
