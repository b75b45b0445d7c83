"""Where a program keeps its intermediates, for those who ask."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from tilewright.ir.index import Size


@dataclass(frozen=True)
class MemoryPlan:
    """An item is a value or a kernel's workspace. It is in the arena, or takes its turn in a buffer."""

    touches: Sequence[Sequence[Hashable]]  # the items in use at each moment, with the step if it is one
    nbytes: Mapping[Hashable, Size]
    offsets: Mapping[Hashable, int]
    buffers: Mapping[Hashable, int]
