"""Turn what a user feeds a model into arrays that native code can read, or say what is wrong."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright.errors import InputError, printable
from tilewright.runtime.gpu.tensors import DeviceTensor
from tilewright.runtime.program import TensorSpec

Dims: TypeAlias = Sequence[int | str | None]  # a name, None or -1 is a symbolic dimension
Shapes: TypeAlias = Mapping[str, Dims]
Values: TypeAlias = Mapping[str, ArrayLike]
Shaped = TypeVar("Shaped", NDArray[Any], DeviceTensor)

# The kinds of array that Python values of each kind may become.
_WIDER_KINDS = {"b": "biufc", "i": "iufc", "u": "iufc", "f": "fc", "c": "c"}


def check_names(feeds: object, inputs: Sequence[TensorSpec]) -> None:
    """Raise unless `feeds` maps exactly the inputs' names. An optional may be left out."""
    expected = f"The model takes {', '.join(map(str, inputs)) or 'no inputs'}."
    if not isinstance(feeds, Mapping):
        raise InputError(f"run takes a dict of arrays by input name, not {type(feeds).__name__}. {expected}")
    names = [spec.name for spec in inputs]
    problems = []
    for name in feeds:
        if name not in names:
            near = near_matches(name, names)
            problems.append(f"unknown input {name!r}" + (f" (did you mean {near}?)" if near else ""))
    problems += [f"missing input {x.name!r}" for x in inputs if x.name not in feeds and not x.is_optional]
    if problems:
        raise InputError(f"{'; '.join(problems)}. {expected}")


def unknown_name(kind: str, name: object, known: Collection[str], owner: str = "model") -> InputError:
    """`kind` is a word such as "input"."""
    hint = f" Did you mean {near}?" if (near := near_matches(name, known)) else ""
    listed = ", ".join(map(repr, known)) or "none"
    return InputError(f"the {owner} has no {kind} {name!r}.{hint} Its {kind}s are: {listed}.")


def near_matches(name: object, known: Collection[str], cutoff: float = 0.6) -> str:
    """Whatever their letter case, and joined by "or"."""
    near = difflib.get_close_matches(str(name).lower(), {other.lower() for other in known}, cutoff=cutoff)
    return " or ".join(repr(other) for match in near for other in known if other.lower() == match)


def as_input(value: object, spec: TensorSpec, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`value` as a contiguous, aligned array in native byte order; copied only if it is not one."""
    array = value if type(value) is np.ndarray else _to_array(value, spec, dtype)
    if array.shape != spec.shape:
        array = fitted(array, spec)
    if spec.in_place and not (array is value and array.dtype == dtype and array.flags.carray):
        raise InputError(
            f"input {spec.name!r} is changed in place, so it must be a writable, contiguous array of "
            f"{spec.dtype}."
        )
    if array.dtype == dtype:
        flags = array.flags
        if flags.c_contiguous and flags.aligned:
            return array
    elif array.dtype.name != dtype.name:  # the name leaves out the byte order
        raise wrong_type(array.dtype, spec)
    return np.array(array, dtype, order="C")


def fitted(array: Shaped, spec: TensorSpec) -> Shaped:
    """An array or a device tensor, if its shape is one that the input can have."""
    if not spec.shape and array.size == 1:
        return array.reshape(())
    if not _fits(array.shape, spec):
        raise InputError(
            f"input {spec.name!r} has shape {list(array.shape)}, but the model was compiled for "
            f"[{', '.join(map(printable, spec.shape))}]. Transpose or resize it to fit or, if the model "
            "has dynamic shapes, compile with input_shapes that match."
        )
    return array


def wrong_type(dtype: np.dtype[Any], spec: TensorSpec) -> InputError:
    return InputError(
        f"input {spec.name!r} has type {dtype.name}, but the model takes {spec.dtype}. "
        f"Convert it with .astype({spec.dtype!r})."
    )


def typed_array(value: object, name: str, dtype: str) -> NDArray[Any]:
    """As `as_input`, for an input of any shape."""
    array = _to_array(value, TensorSpec(name, ("...",), dtype), np.dtype(dtype))
    return as_input(array, TensorSpec(name, array.shape, dtype), np.dtype(dtype))


def symbolic_sizes(arrays: Sequence[NDArray[Any]], inputs: Sequence[TensorSpec]) -> dict[str, int]:
    """The value of each of the inputs' symbolic dimensions, in the order that they first appear."""
    found: dict[str, int] = {}
    for array, spec in zip(arrays, inputs):
        for name, n in zip(spec.shape, array.shape):
            if isinstance(name, str) and found.setdefault(name, n) != n:
                first = next(other for other in inputs if name in other.shape)
                raise InputError(
                    f"the size {name!r} is {found[name]} in the input {first.name!r} but {n} in "
                    f"{spec.name!r}. The model gives both one name, so they must be equal."
                )
    return found


def _fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    agree = all(m == n or isinstance(m, str) for m, n in zip(spec.shape, shape))
    return agree and len(shape) == len(spec.shape)


def _to_array(value: object, spec: TensorSpec, dtype: np.dtype[Any]) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} is not an array ({error}). Expected {spec}.") from error
    if type(value) not in (list, tuple, bool, int, float, complex):
        return array  # it has a type of its own, which must be the right one
    kind = "f" if "float" in dtype.name else "i" if "int" in dtype.name else dtype.kind  # as for bfloat16
    if array.size and kind not in _WIDER_KINDS.get(array.dtype.kind, ""):
        raise InputError(
            f"input {spec.name!r} holds {array.dtype.name} values, but the model takes {spec.dtype}."
        )
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    kept = np.isinf(converted) == np.isinf(array) if kind in "fc" else converted == array
    if not kept.all():
        raise InputError(f"input {spec.name!r} holds {array[~kept][0]}, which does not fit {spec.dtype}.")
    return converted
