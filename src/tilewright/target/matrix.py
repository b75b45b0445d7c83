"""Tensor-core instructions: sums[row, column] += left[row, depth] * right[depth, column].

The operands are float16 and the sums float32. Within each tile of `rows` by 8 columns, thread t holds
four sums: in the rows 16 * (t // 32) + t % 32 // 4 and 8 below that, the column 2 * (t % 4) and the next.
"""

from dataclasses import dataclass

from tilewright.target.gpu import Gpu


@dataclass(frozen=True)
class MatrixInstruction:
    """A schedule gives it any multiple of its rows, columns and depth."""

    rows: int
    columns: int
    depth: int
    most_columns: int
    threads: int
    capabilities: range  # of the CUDA devices that have it
    asynchronous: bool  # it reads shared memory by itself, while the threads go on

    def fits(self, rows: float, columns: float, depth: float) -> bool:
        whole = rows % self.rows == columns % self.columns == depth % self.depth == 0
        return whole and min(rows, columns, depth) > 0 and columns <= self.most_columns


MATRIX_INSTRUCTIONS = {
    "mma.sync": MatrixInstruction(16, 16, 16, 256, 32, range(75, 1000), False),
    "wgmma": MatrixInstruction(64, 16, 16, 256, 128, range(90, 91), True),
}


def matrix_instructions(gpu: Gpu) -> list[str]:
    return [name for name, found in MATRIX_INSTRUCTIONS.items() if gpu.capability in found.capabilities]


def copies_asynchronously(gpu: Gpu) -> bool:
    """Whether it can fill shared memory from global memory with no thread waiting."""
    return gpu.capability >= 80
