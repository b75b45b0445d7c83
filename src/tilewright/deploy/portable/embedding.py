"""Weights as a C constant. They are numbers and not bytes, so they suit any byte order."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.assemble.static import StaticProgram, c_type

_ON_A_LINE = 16
_SPELLED = {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY", str(-(2**63)): "INT64_MIN"}


def embedded_weights(program: StaticProgram) -> str:
    """One struct, whose members lie where the weights file has them."""
    starts = [*program.constant_types, program.constants.size]
    arrays = [
        program.constants[start:end].view(dtype)
        for dtype, start, end in zip(program.constant_types.values(), starts, starts[1:])
        if end > start
    ] or [np.zeros(64, "uint8")]
    nbytes = sum(array.nbytes for array in arrays)
    members = "".join(f"  {c_type(x.dtype.name)} part{n}[{x.size}];\n" for n, x in enumerate(arrays))
    values = "".join(f"{{\n{''.join(_lines(array))}}},\n" for array in arrays)
    return (
        "/* Included by the model's source, and by nothing else. */\n"
        f"static const struct {{\n{members}}} tw_embedded = {{\n{values}}};\n"
        f"typedef char tw_weights_have_no_gaps[sizeof tw_embedded == {nbytes} ? 1 : -1];\n"
    )


def _lines(array: NDArray[Any]) -> Iterator[str]:
    suffix = {"float32": "f", "uint64": "u"}.get(array.dtype.name, "")
    with np.printoptions(legacy=False):  # the older styles drop digits
        words = [_SPELLED.get(text) or text + suffix for text in map(str, array)]
    return (",".join(words[at : at + _ON_A_LINE]) + ",\n" for at in range(0, len(words), _ON_A_LINE))
