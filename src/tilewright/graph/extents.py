"""How large a model's tensors may be, and which are small enough to compute while compiling."""

import math
from collections.abc import Sequence

from tilewright import limits
from tilewright.errors import UnsupportedError
from tilewright.ir.evaluate import is_quick
from tilewright.ir.expr import Array, itemsize
from tilewright.ir.index import known
from tilewright.ir.stage import Tensor, stages_behind


def check_rank(rank: int, subject: str) -> None:
    if rank > limits.RANK:
        raise UnsupportedError(
            f"{subject} has {rank:,} axes, past the limit of {limits.RANK}. Merge some with a Reshape."
        )


def check_extent(x: Array, subject: str) -> None:
    """Open sizes count as 1. So do those of 0, since the others still make up strides."""
    check_rank(len(x.shape), subject)
    if math.prod(n for n in x.shape if isinstance(n, int) and n) * itemsize(x.dtype) > limits.TENSOR_BYTES:
        raise UnsupportedError(
            f"{subject}, of {x.dtype}{list(x.shape)}, is past the limit on memory, of "
            f"{limits.TENSOR_BYTES >> 30:,} GiB for one tensor. Check the sizes that lead to it."
        )


def is_worth_folding(result: Tensor, operands: Sequence[Tensor]) -> bool:
    """Weights of any size are transformed now, but what would grow huge is left to the run."""
    most = max([limits.FOLDED_ELEMENTS, *map(_elements, operands)])
    return all(_elements(stage.outputs[0]) <= most for stage in stages_behind([result])) and is_quick(result)


def _elements(x: Array) -> int:
    return math.prod(map(known, x.shape))
