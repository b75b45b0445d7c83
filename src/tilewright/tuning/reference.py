"""Compare a candidate's numbers with the reference interpreter's, on random inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import FLOATS
from tilewright.ir.index import Var, resolve
from tilewright.ir.printer import describe_kernel
from tilewright.ir.stage import Kernel, Tensor

Arrays: TypeAlias = Mapping[Tensor, NDArray[Any]]

# Of the output's largest value. A sum that differs in its last bit can round to the next half.
TOLERANCE, _HALF_TOLERANCES = 2e-4, {"float16": 4e-3, "bfloat16": 3.2e-2}
_KEPT_BYTES = 1 << 29


def random_inputs(kernel: Kernel, sizes: Mapping[Var, int]) -> Arrays:
    """The same ones each time."""
    rng = np.random.default_rng(0)
    return {t: _random(rng, [resolve(n, sizes) for n in t.shape], t.dtype) for t in kernel.inputs}


class Reference:
    """Keeps its latest answers, since the interpreter can take a thousand times as long as a GPU."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, tuple[int, ...]], list[NDArray[Any]]] = {}

    def accepts(
        self, kernel: Kernel, sizes: Mapping[Var, int], inputs: Arrays, got: Sequence[NDArray[Any]]
    ) -> bool:
        """`inputs` are those of `random_inputs`."""
        key = describe_kernel(kernel), tuple(sizes[var] for var in kernel.sizes)
        expected = self._kept.pop(key, None) or evaluate(kernel.outputs, inputs, sizes)
        while sum(array.nbytes for arrays in self._kept.values() for array in arrays) > _KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        self._kept[key] = expected
        stored = (tensor.dtype for stage in kernel.stages for tensor in stage.outputs)
        tolerance = max(_HALF_TOLERANCES.get(dtype, TOLERANCE) for dtype in stored)
        if all(_agrees(a, b, tolerance) for a, b in zip(got, expected)):
            return True
        rounds = any(tensor.dtype == "float32" for stage in kernel.stages for tensor in stage.outputs)
        if rounds and all(map(_rounded_alike, got, expected)):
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
        return all(_agrees(a, b, tolerance, c) for a, b, c in zip(got, expected, nearby))


def _agrees(
    got: NDArray[Any], want: NDArray[Any], tolerance: float, nearby: NDArray[Any] | None = None
) -> bool:
    if want.dtype.name not in FLOATS:
        return bool(np.array_equal(got, want))
    got, want = (np.asarray(x, np.promote_types(x.dtype, np.float32)) for x in (got, want))
    with np.errstate(invalid="ignore"):
        allowed = tolerance * _largest(want) + (0 if nearby is None else 100 * _largest(want - nearby))
        doubtful = ~(np.abs(got - want) <= allowed)  # wrong, or else not finite
    return bool(np.array_equal(got[doubtful], want[doubtful], equal_nan=True))


def _rounded_alike(got: NDArray[Any], want: NDArray[Any]) -> bool:
    """Requantised sums that are all but a tie may round either way, and a residual sum may scale that."""
    if want.dtype.name not in ("uint8", "int8", "int16"):
        return False
    gaps = np.abs(got.astype(np.int32) - want)
    return bool(gaps.max(initial=0) <= 4 and np.count_nonzero(gaps) <= 1 + gaps.size // 2000)


def _largest(values: NDArray[Any]) -> float:
    return float(np.abs(values).max(where=np.isfinite(values), initial=0))


def _random(rng: np.random.Generator, shape: list[int], dtype: str) -> Any:
    if dtype in FLOATS:
        return np.asarray(rng.random(shape, np.float32) - np.float32(0.5), dtype)
    return rng.integers(0, 2 if dtype == "bool" else 8, shape).astype(dtype)
