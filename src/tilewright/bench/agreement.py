"""How far one runtime's answers are from another's, and whether they agree, differ or cannot be judged."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from tilewright.frontend.onnx import describe_model
from tilewright.ir.expr import LOW_BIT_TYPES
from tilewright.runtime.containers import tensors_in

Outputs: TypeAlias = Sequence[NDArray[Any]]

TOLERANCE = 2e-4
_FP16_TOLERANCE, _QUANTISED_TOLERANCE = 1e-2, 5e-2
_FP16_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_MASK, _APART = 5e3, 100  # a mask's value is at least this large, and so many times any other
_OUTLIER = 3  # times the peers' difference from each other, beyond which rounding does not explain ours


@dataclass(frozen=True)
class Standard:
    """How near two answers must be."""

    tolerance: float = TOLERANCE
    quantised: bool = False
    is_given: bool = False  # by the user, so nothing beyond it is excused


class Judgement(NamedTuple):
    verdict: Literal["agree", "differ", "cannot tell"]
    reason: str  # a sentence


_PLAIN = Standard()


def standard_for(
    model: onnx.ModelProto, precision: str, tolerance: float | None = None, outputs: Outputs = ()
) -> Standard:
    """A rounding that falls the other way moves a quantised result by a whole step, in every runtime.

    A model need not declare the types of its `outputs`.
    """
    described, results = describe_model(model), [x.dtype.name for x in outputs]
    quantised = any("Quantize" in name or "QLinear" in name for name in described.operators)
    quantised |= any(name in LOW_BIT_TYPES for name in results)
    if tolerance is not None:
        return Standard(tolerance, quantised, is_given=True)
    if quantised:
        return Standard(_QUANTISED_TOLERANCE, quantised)
    types = [*results, *(port.dtype for port in (*described.inputs, *described.outputs))]
    has_fp16_weights = any(t.data_type in _FP16_TYPES for t in model.graph.initializer)
    if has_fp16_weights or precision != "float32" or any("float16" in name for name in types):
        return Standard(_FP16_TOLERANCE)
    return Standard()


def decoded(answer: Outputs, ours: Outputs) -> list[NDArray[Any]]:
    """A copy of a peer's answer. For a type that NumPy lacks, a peer gives the bits under another name."""
    found = [np.array(x) for result in answer for x in tensors_in(result)]
    for n, (x, own) in enumerate(zip(found, ours)):
        bits = LOW_BIT_TYPES.get(own.dtype.name, 16 if own.dtype.name == "bfloat16" else 0)
        if bits and x.dtype != own.dtype and x.nbytes == math.ceil(own.size * bits / 8):
            code = onnx.helper.np_dtype_to_tensor_dtype(own.dtype)
            tensor = onnx.helper.make_tensor("", code, own.shape, x.tobytes(), raw=True)
            found[n] = onnx.numpy_helper.to_array(tensor)
    return found


def error(outputs: Outputs, expected: Outputs, standard: Standard = _PLAIN) -> float:
    """The worst difference from the expected outputs, over each one's largest finite value.

    It is infinite if a shape, an integer, a truth value, an infinity or a NaN is not matched exactly.
    """
    if [x.shape for x in outputs] != [x.shape for x in expected]:
        return math.inf
    return max((_difference(got, want, standard) for got, want in zip(outputs, expected)), default=0.0)


def judge(ours: Outputs, answers: Mapping[str, Outputs], standard: Standard) -> Judgement:
    """`answers` are the peers', by their titles. One is enough to agree with, since they may differ."""
    errors = {title: error(ours, answer, standard) for title, answer in answers.items()}
    nearest, allowed = min(errors, key=errors.__getitem__), f"{standard.tolerance:.1e} is allowed"
    if errors[nearest] <= standard.tolerance:
        if all(np.isnan(x.astype(np.float64)).all() for x in ours):
            return _cannot_tell("every output is empty or NaN, in the peer too")
        gap = f"The largest relative difference is {errors[nearest]:.1e}"
        return Judgement("agree", f"The answers agree with {nearest}'s. {gap}, and {allowed}.")
    doubt = None
    for n in range(len(ours)):  # each alone, since the peers may disagree on only some
        theirs = [answer[n : n + 1] for answer in answers.values()]
        gap_to = min(error(ours[n : n + 1], x, standard) for x in theirs)
        if gap_to <= standard.tolerance:
            continue
        found = f"output {n} differs from the nearest peer's {_amount(gap_to)}"
        spreads = [error(a, b, standard) for a, b in itertools.combinations(theirs, 2)]
        # A peer that gives a NaN where we and another do not says nothing of our rounding.
        spread = max((x for x in spreads if math.isfinite(x) or math.isinf(gap_to)), default=0.0)
        if not standard.is_given and gap_to <= _OUTLIER * spread:
            doubt = doubt or f"{found}, but the peers' own answers differ {_amount(spread)}"
        elif not (standard.is_given or spreads) and standard.tolerance > TOLERANCE and math.isfinite(gap_to):
            doubt = doubt or f"{found}, and there is no second peer to show how much of that is rounding"
        else:
            return Judgement("differ", f"The answers differ: {found}, and {allowed}.")
    if doubt:
        return _cannot_tell(doubt)
    return Judgement("agree", f"The answers agree: each output is near one peer's, where {allowed}.")


def _cannot_tell(why: str) -> Judgement:
    return Judgement("cannot tell", f"Cannot tell whether the answers are right: {why}.")


def _amount(difference: float) -> str:
    if math.isinf(difference):
        return "in a shape, an integer, a truth value, an infinity or a NaN"
    return f"by a relative {difference:.1e}"


def _difference(got: NDArray[Any], want: NDArray[Any], standard: Standard) -> float:
    if "float" not in got.dtype.name:
        if np.array_equal(got, want):
            return 0.0
        # Narrow integers may be rounded measures, such as pixels. Wide ones are indices and counts.
        if got.dtype == bool or got.itemsize > 2 or not (standard.quantised or standard.is_given):
            return math.inf
    is_in_steps = standard.quantised and "float" not in got.dtype.name
    least_range = 1 if got.dtype.name in LOW_BIT_TYPES else 1 / _QUANTISED_TOLERANCE  # allows one step
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if not (np.isfinite(got[finite]).all() and np.array_equal(got[~finite], want[~finite], equal_nan=True)):
        return math.inf
    gaps, sizes = np.abs(got[finite] - want[finite]), np.abs(want[finite])
    if is_in_steps:  # the zero point is unknown, so compare with the range
        return float(gaps.max() / max(np.ptp(want), least_range))
    # Relative to a mask's -1e9, any scores would agree. So the unmasked values are scaled separately.
    masked = sizes >= _MASK
    others = sizes.max(where=~masked, initial=1)
    if masked.any() and sizes[masked].min() > _APART * others:
        return float(max(gaps[masked].max() / sizes.max(), gaps.max(where=~masked, initial=0) / others))
    return float(gaps.max(initial=0) / (sizes.max(initial=0) or 1))
