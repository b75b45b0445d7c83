"""A kernel for a GPU in each of its forms, and alone as a program on its buffers as they lie in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.codegen.gpu import toolchain
from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.linking import GpuCall, link_calls
from tilewright.codegen.gpu.printer import print_launch
from tilewright.ir.index import Var, resolve
from tilewright.lower import lower_for_gpu
from tilewright.runtime import TensorSpec
from tilewright.runtime.gpu import GpuProgram
from tilewright.schedule import Plan
from tilewright.target import Gpu


class GpuCode:
    """It is compiled when its program or its registers are first asked for."""

    def __init__(self, plan: Plan, gpu: Gpu, cache: bool = False) -> None:
        self.function, self.gpu = lower_for_gpu(plan, gpu), gpu
        self.texts = [print_launch(launch, DIALECTS[gpu.kind]) for launch in self.function.launches]
        self.forms = ("loops", "source", *toolchain.forms(gpu))
        self._inputs, self._cache = len(plan.kernel.inputs), cache
        self._binaries: list[toolchain.Binary] | None = None

    @property
    def binaries(self) -> list[toolchain.Binary]:
        if self._binaries is None:  # not a cached property, whose lock would let only one kernel compile
            self._binaries = [toolchain.compile_source(text, self.gpu, self._cache) for text in self.texts]
        return self._binaries

    @property
    def spilled_bytes(self) -> int:
        return sum(binary.spilled_bytes for binary in self.binaries)

    def source(self, form: str = "source") -> str:
        if form == "loops":
            return str(self.function)
        return "\n".join(
            text if form == "source" else toolchain.translate(text, self.gpu, form) for text in self.texts
        )

    def call(self, buffers: Sequence[int]) -> GpuCall:
        return GpuCall(self.function, self.texts, self.binaries, buffers)

    def program(self, sizes: Mapping[Var, int]) -> GpuProgram:
        """The kernel alone, with its buffers as they lie in memory for inputs and outputs."""
        function = self.function
        specs = [TensorSpec(b.name, (resolve(b.elements, sizes),), b.dtype) for b in function.buffers]
        return replace(
            link_calls([self.call(range(len(specs) + len(function.temporaries)))], self.gpu, sizes),
            inputs=tuple(specs[: self._inputs]),
            outputs=tuple(specs[self._inputs :]),
            temporaries=tuple(resolve(buffer.nbytes, sizes) for buffer in function.temporaries),
        )
