"""GGUF's tensors as packed matrices. Every code and scale keeps its value, and only their order changes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tilewright.errors import UnsupportedError
from tilewright.frontend.gguf.reading import GgufTensor
from tilewright.graph.graph import Value
from tilewright.graph.packed import Factor, PackedMatrix, bit_fields

Part: TypeAlias = Callable[[NDArray[np.uint8]], NDArray[Any]]  # of each block, from its bytes
_FLOATS = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": np.dtype(ml_dtypes.bfloat16)}


@dataclass(frozen=True)
class _Format:
    nbytes: int  # of a block
    bits: int
    zero: int
    codes: Part
    factors: tuple[tuple[str, int, str, Part], ...]  # as in a `Factor`


def _fields(start: int, stop: int, bits: int, run: int, blocks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return bit_fields(blocks[:, start:stop], bits, run)


def _with_high_bits(low: tuple[int, int, int], high: tuple[int, int, int, int]) -> Part:
    return lambda blocks: _fields(*low[:2], 4, low[2], blocks) | _fields(*high, blocks) << 4


def _half(at: int, blocks: NDArray[np.uint8]) -> NDArray[np.float16]:
    return blocks[:, at : at + 2].copy().view(np.float16)


def _six_bits(start: int, nibble: int, blocks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Of eight scales or minima, the last four keep their top bits in the bytes of the first."""
    first, last = blocks[:, start : start + 4], blocks[:, 12:16]
    return np.concatenate([first & 63, last >> nibble & 15 | first >> 6 << 4], axis=1)


_SCALE = "scale", 32, "float16", partial(_half, 0)
_OFFSET = "offset", 32, "float16", partial(_half, 2)
_K_FACTORS: tuple[tuple[str, int, str, Part], ...] = (
    ("scale", 256, "float16", partial(_half, 0)),
    ("scale", 32, "uint8", partial(_six_bits, 4, 0)),
    ("offset", 256, "float16", lambda blocks: -_half(2, blocks)),
    ("offset", 32, "uint8", partial(_six_bits, 8, 4)),
)
_Q6_FACTORS: tuple[tuple[str, int, str, Part], ...] = (
    ("scale", 256, "float16", partial(_half, 208)),
    ("scale", 16, "int8", lambda blocks: blocks[:, 192:208].view(np.int8)),
)
_FORMATS = {
    "Q8_0": _Format(34, 8, 128, lambda blocks: blocks[:, 2:] ^ 128, (_SCALE,)),
    "Q4_0": _Format(18, 4, 8, partial(_fields, 2, 18, 4, 16), (_SCALE,)),
    "Q4_1": _Format(20, 4, 0, partial(_fields, 4, 20, 4, 16), (_SCALE, _OFFSET)),
    "Q5_0": _Format(22, 5, 16, _with_high_bits((6, 22, 16), (2, 6, 1, 1)), (_SCALE,)),
    "Q5_1": _Format(24, 5, 0, _with_high_bits((8, 24, 16), (4, 8, 1, 1)), (_SCALE, _OFFSET)),
    "Q4_K": _Format(144, 4, 0, partial(_fields, 16, 144, 4, 32), _K_FACTORS),
    "Q5_K": _Format(176, 5, 0, _with_high_bits((48, 176, 32), (16, 48, 1, 32)), _K_FACTORS),
    "Q6_K": _Format(210, 6, 32, _with_high_bits((0, 128, 64), (128, 192, 2, 32)), _Q6_FACTORS),
}


def check_format(tensor: GgufTensor) -> None:
    known = [*_FLOATS, *(_FORMATS if len(tensor.shape) == 2 else ())]
    if tensor.format not in known:
        raise UnsupportedError(
            f"the tensor {tensor.name!r} is in {tensor.format}, and these are supported: {', '.join(known)}. "
            "Use another of the model's files, such as Q4_0, Q4_K_M or Q8_0."
        )


def vector(tensor: GgufTensor, order: NDArray[np.intp] | None = None) -> Value:
    numbers = tensor.read(range(tensor.shape[0])).view(_FLOATS[tensor.format]).ravel().astype(np.float32)
    return Value.of(numbers if order is None else numbers[order], tensor.name)


def matrix(tensor: GgufTensor, order: NDArray[np.intp] | None = None) -> PackedMatrix:
    """`order` lists the file's rows as the matrix is to have them."""
    count, depth = tensor.shape

    def read(rows: slice) -> NDArray[np.uint8]:
        if order is None:
            return tensor.read(range(count)[rows])
        first = int(order[rows].min())
        return tensor.read(range(first, int(order[rows].max()) + 1))[order[rows] - first]

    if (dtype := _FLOATS.get(tensor.format)) is not None:
        return PackedMatrix.of(tensor.name, (count, depth), lambda rows: read(rows).view(dtype), dtype.name)
    known = _FORMATS[tensor.format]

    def part(of_blocks: Part, rows: slice) -> NDArray[Any]:
        data = read(rows)
        return of_blocks(data.reshape(-1, known.nbytes)).reshape(len(data), -1)

    factors = [Factor(*factor[:3], partial(part, factor[3])) for factor in known.factors]
    return PackedMatrix.of(
        tensor.name, (count, depth), partial(part, known.codes), known.bits, known.zero, *factors
    )
