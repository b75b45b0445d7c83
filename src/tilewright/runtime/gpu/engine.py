"""The engine of a model on a GPU: which of a run's tensors are on the device, and a decoder's state there."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from tilewright.fork import new_lock
from tilewright.runtime.feeds import as_input, fitted, wrong_type
from tilewright.runtime.files import SourceFile
from tilewright.runtime.gpu.driver import check_not_forked
from tilewright.runtime.gpu.executable import GpuExecutable, Place, Tensor
from tilewright.runtime.gpu.program import GpuProgram
from tilewright.runtime.gpu.tensors import DeviceTensor, GpuId, borrowed, gpu_of, stream_number, zeros
from tilewright.runtime.model import Buffers, Feeds, LocalEngine, Outputs
from tilewright.runtime.program import ProfileHook, TensorSpec


class GpuEngine(LocalEngine):
    """Compiling and saving need no device, so it is opened when it is first needed."""

    program: GpuProgram

    def __init__(self, program: GpuProgram, threads: int | None, sources: tuple[SourceFile, ...]) -> None:
        super().__init__(program, threads, sources)
        self.gpu = GpuId(program.kind, program.device)
        self._executable: GpuExecutable | None = None
        self._opening = new_lock()
        # The host takes a container apart, so it needs both of its tensors.
        self._containers = {k + n for k, spec in enumerate(program.outputs) if spec.holds for n in (0, 1)}

    @property
    def where(self) -> str:
        return str(self.gpu)

    def open(self) -> GpuExecutable:
        check_not_forked(self.program.kind)
        with self._opening:
            if self._executable is None:
                self._executable = GpuExecutable(self.program)
            return self._executable

    def run(
        self, feeds: Feeds, hook: ProfileHook | None = None, into: Buffers = None, stream: int | None = None
    ) -> Outputs:
        inputs, sizes = self._checked(feeds, partial(self._take, stream))
        return self._named(self._execute(inputs, [*sizes.values()], hook, into, stream), sizes)

    def run_on(self, stream: object, feeds: Feeds) -> Outputs:
        return self.run(feeds, stream=stream_number(stream, self.program.kind))

    def grown_state(self, state: DeviceTensor | None, rows: int) -> DeviceTensor:
        """A decoder's state with that capacity, if it has a choice, and with the caches of a smaller one."""
        self.open()  # which says if the device does not suit
        spec = next(spec for spec in self.inputs if spec.in_place)
        grown = zeros(self.gpu, spec.shape_with([rows]), spec.dtype)
        if state is not None:
            held = state.shape[0]
            with self.gpu.queue().turn() as driver:
                for start, end in pairwise((*self.program.state_slots, state.nbytes // held)):
                    driver.copy(grown.handle, start * rows, state.handle, start * held, (end - start) * held)
                driver.finish()
        return grown

    def _take(self, stream: int | None, value: object, spec: TensorSpec, dtype: np.dtype[Any]) -> Tensor:
        if not gpu_of(value):
            return as_input(value, spec, dtype)
        tensor = fitted(borrowed(value, self.gpu, stream, f"input {spec.name!r}"), spec)
        if tensor.dtype != dtype:
            raise wrong_type(tensor.dtype, spec)
        return tensor

    def _execute(
        self,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        hook: ProfileHook | None,
        into: Buffers,
        stream: int | None = None,
    ) -> Sequence[Tensor] | str:
        stay = stream is not None or any(
            isinstance(x, DeviceTensor) and not spec.in_place for x, spec in zip(inputs, self.program.inputs)
        )
        usual, given = Place.DEVICE if stay else Place.HOST, into or {}
        outputs = [
            Place.HOST if k in self._containers else given.get(spec.name, usual)
            for k, spec in enumerate(self.program.outputs)
        ]
        return (self._executable or self.open()).call(inputs, sizes, outputs, hook, stream)

    def __str__(self) -> str:
        return f"on {self.where}"
