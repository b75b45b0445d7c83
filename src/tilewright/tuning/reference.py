"""Compare a candidate's numbers with the reference interpreter's, on random inputs."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.ir.choose import Choices
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import FLOATS, INTEGERS, LOW_BIT_TYPES, Const, Op
from tilewright.ir.index import Var, resolve
from tilewright.ir.node import Expr, walk
from tilewright.ir.printer import describe_kernel
from tilewright.ir.stage import Kernel, Tensor
from tilewright.select.model_tasks import ModelTask
from tilewright.select.task import Task

Arrays: TypeAlias = Mapping[Tensor, NDArray[Any]]

# Of the output's largest value. A sum that differs in its last bit can round to the next half.
TOLERANCE, _HALF_TOLERANCES = 2e-4, {"float16": 4e-3, "bfloat16": 3.2e-2}
_KEPT_BYTES = 1 << 29


class Case(NamedTuple):
    """A candidate that is `given` these inputs must compute what `kernel` does from `inputs`."""

    given: Arrays
    kernel: Kernel
    inputs: Arrays


def case_of(task: Task, kernel: Kernel, choices: Choices) -> Case:
    """How to check the kernel that these choices gave."""
    if not isinstance(task, ModelTask):
        inputs = random_inputs(kernel, task.sizes)
        return Case(inputs, kernel, inputs)
    # Every algorithm must match the direct form, which is also the quickest to interpret.
    direct, group = task.groups[0], task.variant(choices)
    # With random weights and scales, nearly every quantised result would saturate.
    is_quantised = task.anchor.inputs[0].dtype in INTEGERS
    # Another algorithm derives its weights from the real ones.
    derived = () if group is direct else task.anchor.inputs
    real = {
        direct.tensors[x]: direct.data(x)
        for x in direct.inputs
        if direct.is_constant(x) and (is_quantised or x in derived)
    }
    inputs = random_inputs(plain := direct.kernel({}), task.sizes, real)
    given = {x: inputs[direct.tensors[x]] if x in direct.inputs else group.data(x) for x in group.inputs}
    return Case({group.tensors[x]: array for x, array in given.items()}, plain, inputs)


def random_inputs(kernel: Kernel, sizes: Mapping[Var, int], constants: Arrays | None = None) -> Arrays:
    """The same ones each time. Beside real `constants`, bytes are quantised values and span their range."""
    rng, found = np.random.default_rng(0), {}
    for t in kernel.inputs:
        shape = [resolve(n, sizes) for n in t.shape]
        if constants and t in constants:
            found[t] = constants[t]
        elif constants and t.dtype in ("uint8", "int8"):
            found[t] = rng.integers(0, 256, shape).astype(t.dtype)
        else:
            found[t] = _random(rng, shape, t.dtype)
    return found


class Reference:
    """Keeps its latest answers, since the interpreter can take a thousand times as long as a GPU."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], list[NDArray[Any]]] = {}
        self._lock = threading.Lock()

    def accepts(
        self, kernel: Kernel, sizes: Mapping[Var, int], inputs: Arrays, got: Sequence[NDArray[Any]]
    ) -> bool:
        digests = (xxhash.xxh3_64_intdigest(array.tobytes()) for array in inputs.values())
        key = describe_kernel(kernel), *(sizes[var] for var in kernel.sizes), *digests
        with self._lock:
            expected = self._kept.pop(key, None) or evaluate(kernel.outputs, inputs, sizes)
            while sum(array.nbytes for arrays in self._kept.values() for array in arrays) > _KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
            self._kept[key] = expected
        stored = (tensor.dtype for stage in kernel.stages for tensor in stage.outputs)
        tolerance = max(_HALF_TOLERANCES.get(dtype, TOLERANCE) for dtype in stored)
        if all(agrees(a, b, tolerance) for a, b in zip(got, expected)):
            return True
        roundings = sum(_rounds(x) for stage in kernel.stages for x in walk(stage.exprs))
        if roundings and all(_rounded_alike(a, b, roundings) for a, b in zip(got, expected)):
            return True
        # A result that cancels is mostly rounding error. Inputs moved by an ulp or so show how much.
        rng = np.random.default_rng(1)
        nudged = {
            t: (a * (1 + _random(rng, list(a.shape), t.dtype) * 1e-6)).astype(a.dtype)
            if t.dtype in FLOATS
            else a
            for t, a in inputs.items()
        }
        nearby = evaluate(kernel.outputs, nudged, sizes)
        return all(agrees(a, b, tolerance, c) for a, b, c in zip(got, expected, nearby))


def agrees(
    got: NDArray[Any], want: NDArray[Any], tolerance: float, nearby: NDArray[Any] | None = None
) -> bool:
    if want.dtype.name not in FLOATS:
        return bool(np.array_equal(got, want))
    got, want = (np.asarray(x, np.promote_types(x.dtype, np.float32)) for x in (got, want))
    with np.errstate(invalid="ignore"):
        allowed = tolerance * _largest(want) + (0 if nearby is None else 100 * _largest(want - nearby))
        doubtful = ~(np.abs(got - want) <= allowed)  # wrong, or else not finite
    return bool(np.array_equal(got[doubtful], want[doubtful], equal_nan=True))


def _rounds(expr: Expr) -> bool:
    """Whether it takes a float to a whole number. Adding one whose last bit is worth 1 does that."""
    if not (isinstance(expr, Op) and expr.args[-1].dtype in FLOATS):
        return False
    if expr.name == "add":
        return any(isinstance(x, Const) and 2**23 <= x.value < 2**24 for x in expr.args)
    return expr.name in ("round", "floor", "ceil") or (expr.name == "cast" and expr.dtype not in FLOATS)


def _rounded_alike(got: NDArray[Any], want: NDArray[Any], roundings: int) -> bool:
    """A fused multiply-add may tip a rare value that is all but a tie, by one step.

    Only where the result is rounded again, as after a residual sum, can that step be scaled up.
    """
    if want.dtype.name not in ("uint8", "int8", "uint16", "int16", *LOW_BIT_TYPES):
        return False
    gaps = np.abs(_steps(got) - _steps(want))
    # A float32 is out by a few parts in 2**24 of the largest value, which is this share of a step.
    near_a_tie = 4 * 2**-24 * 256**want.itemsize * roundings
    most = 2 + 2 * near_a_tie * gaps.size
    return bool(gaps.max(initial=0) <= (1 if roundings == 1 else 4) and np.count_nonzero(gaps) <= most)


def _steps(values: NDArray[Any]) -> NDArray[Any]:
    """Each value's place among all those of its type."""
    if values.dtype.name not in LOW_BIT_TYPES:
        return values.astype(np.int32)
    levels = np.unique(np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32))
    return np.searchsorted(levels, values.astype(np.float32))


def _largest(values: NDArray[Any]) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0))


def _random(rng: np.random.Generator, shape: list[int], dtype: str) -> Any:
    if dtype in FLOATS:
        return np.asarray(rng.random(shape, np.float32) - np.float32(0.5), dtype)
    least = 1 if dtype == "float8_e8m0fnu" else 0  # it has no zero, and a NaN would hide every sum
    return rng.integers(least, 2 if dtype == "bool" else 8, shape).astype(dtype)
