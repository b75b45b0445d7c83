"""Tell a profile about a GPU's launches, as a CPU's entry tells it about kernels."""

from collections.abc import Callable
from typing import Any

from tilewright.runtime.gpu.program import GpuProgram
from tilewright.runtime.program import FINISHED, ProfileHook


def report_launch(
    program: GpuProgram, launch: int, seconds: float, value_of: Callable[[Any], int], observer: ProfileHook
) -> None:
    """A step's work goes with its first launch, and FINISHED brings the device's nanoseconds."""
    for number, step in enumerate(program.steps or ()):
        if launch in step.launches:
            observer(number, *(value_of(formula) * (launch == step.launches[0]) for formula in step.work))
            observer(FINISHED, max(round(seconds * 1e9), 1), 0, 0)
