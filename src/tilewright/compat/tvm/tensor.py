"""Tensors and their operations, as views of native tensors and stages."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from tilewright import ExpressionError, te
from tilewright.compat.tvm import expression, native
from tilewright.compat.tvm.expression import IntImm, IterVar, PrimExpr, ScalarOperators, Value, convert
from tilewright.compat.tvm.gaps import lacking, warn_unused
from tilewright.compat.tvm.native import Size, Term, pointwise

# Walking `input_tensors` makes new `Tensor` objects, so a tag is kept by its native stage.
_tags: WeakKeyDictionary[native.Stage, str] = WeakKeyDictionary()


def elementwise(name: str, formula: Callable[..., Value]) -> Callable[..., Any]:
    """`formula` over any mix of tensors, which broadcast, and scalars."""

    def call(*operands: Value) -> Any:
        tensors = [x.native for x in operands if isinstance(x, Tensor)]

        def element(*terms: Term) -> Term:
            loaded = map(PrimExpr, terms)
            values = [next(loaded) if isinstance(x, Tensor) else convert(x) for x in operands]
            return convert(formula(*values)).exact

        if not tensors:
            return formula(*map(convert, operands))
        return tagged(pointwise(f"T_{name}", element, *tensors), "broadcast")

    return call


def _operator(name: str, function: Callable[..., Any], swap: bool = False) -> Callable[[Any, Value], Any]:
    def method(a: Tensor, b: Value) -> Any:
        in_formula = not a.ndim and isinstance(b, ScalarOperators) and not isinstance(b, Tensor)
        apply = function if in_formula else elementwise(name, function)
        first = a.asobject() if in_formula else a
        return apply(b, first) if swap else apply(first, b)

    return method


class Tensor(ScalarOperators):
    def __init__(self, tensor: native.Tensor, op: Operation | None = None) -> None:
        self.native, self._op = tensor, op
        self.name, self.dtype, self.ndim = tensor.name, tensor.dtype, tensor.rank
        self.shape: list[IntImm | PrimExpr] = [expression.from_size(n) for n in tensor.shape]

    @property
    def op(self) -> Operation:
        return self._op or (ComputeOp(self.native.stage) if self.native.stage else PlaceholderOp(self.native))

    @property
    def value_index(self) -> int:
        return self.op.outputs.index(self.native)

    def asobject(self) -> PrimExpr:
        return self()

    def astype(self, dtype: str) -> Any:
        return elementwise("cast", lambda x: x.astype(dtype))(self)

    def __call__(self, *indices: Value) -> PrimExpr:
        return PrimExpr(self.native[tuple(convert(at).term for at in indices)])

    def __getitem__(self, indices: Value | tuple[Value, ...]) -> Any:
        return _Slice(self, ())[indices]

    def __iter__(self) -> NoReturn:
        raise ExpressionError(f"{self.name!r} is a single tensor: index it, as in {self.name}[i].")

    __add__, __radd__ = _operator("add", operator.add), _operator("add", operator.add, swap=True)
    __sub__, __rsub__ = _operator("subtract", operator.sub), _operator("subtract", operator.sub, swap=True)
    __mul__, __rmul__ = _operator("multiply", operator.mul), _operator("multiply", operator.mul, swap=True)
    __truediv__ = _operator("divide", operator.truediv)
    __rtruediv__ = _operator("divide", operator.truediv, swap=True)

    def __neg__(self) -> Any:
        return elementwise("negative", operator.neg)(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self.native is other.native

    same_as = __eq__

    def __hash__(self) -> int:
        return id(self.native)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, op.name={self.name})"


class _Slice(ScalarOperators):
    """A tensor with some of its indices, so that `a[i][j]` works."""

    def __init__(self, tensor: Tensor, indices: tuple[Value, ...]) -> None:
        self._tensor, self._indices = tensor, indices

    def asobject(self) -> PrimExpr:
        return self._tensor(*self._indices)

    def __getitem__(self, indices: Value | tuple[Value, ...]) -> ScalarOperators:
        longer = _Slice(self._tensor, self._indices + (indices if isinstance(indices, tuple) else (indices,)))
        return longer if len(longer._indices) < self._tensor.ndim else longer.asobject()


class Operation:
    def __init__(self, outputs: Sequence[native.Tensor], reads: Sequence[native.Tensor], tag: str) -> None:
        self.outputs, self.name, self.num_outputs, self.tag = outputs, outputs[0].name, len(outputs), tag
        self.input_tensors = [Tensor(tensor) for tensor in reads]

    def output(self, index: int) -> Tensor:
        return Tensor(self.outputs[index], self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and self.outputs[0] is other.outputs[0]

    same_as = __eq__

    def __hash__(self) -> int:
        return id(self.outputs[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


class PlaceholderOp(Operation):
    def __init__(self, tensor: native.Tensor) -> None:
        super().__init__([tensor], [], "")


class ComputeOp(Operation):
    def __init__(self, stage: native.Stage) -> None:
        super().__init__(stage.outputs, stage.reads, _tags.get(stage, ""))
        self.axis = [IterVar(axis, reduces=False, last=axis is stage.axes[-1]) for axis in stage.axes]
        self.reduce_axis = [IterVar(axis, reduces=True) for axis in stage.reduce_axes]
        self.body = [PrimExpr(Term(e)) for e in (stage.reduction.terms if stage.reduction else stage.values)]


def tagged(tensor: native.Tensor, tag: str) -> Tensor:
    if tensor.stage:
        _tags[tensor.stage] = tag
    return Tensor(tensor)


def to_shape(shape: Value | Sequence[Value]) -> list[Size]:
    return [expression.to_size(n) for n in (shape if isinstance(shape, Sequence) else [shape])]


def placeholder(shape: Value | Sequence[Value], dtype: Any = None, name: str = "placeholder") -> Tensor:
    return Tensor(te.placeholder(to_shape(shape), expression.element_type(dtype or "float32"), name))


def compute(
    shape: Value | Sequence[Value],
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: object = None,
    varargs_names: Sequence[str] = (),
) -> Any:
    """A tensor or, if the formula gives several values, a tuple of them."""
    warn_unused("te.compute", {"attrs": attrs or None}, "schedules come from the formula's structure.")
    parameters = inspect.signature(fcompute).parameters.values()
    names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD and p.default is p.empty]

    def formula(*point: Term) -> list[Term]:
        values = fcompute(*(PrimExpr(at, "int32") for at in point))
        return [convert(v).exact for v in (values if isinstance(values, list | tuple) else [values])]

    extents = to_shape(shape)
    if len(names) != len(extents) and not any(p.kind == p.VAR_POSITIONAL for p in parameters):
        raise ExpressionError(f"{name!r} has {len(extents)} axes, but its formula takes {len(names)}.")
    outputs = [tagged(t, tag) for t in te.compute_many(extents, formula, name, [*names, *varargs_names])]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


__getattr__ = lacking(__name__)
