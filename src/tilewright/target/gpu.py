"""The description of a GPU that schedules and code generation work from."""

from dataclasses import dataclass

from tilewright.runtime.gpu.limits import Limits


@dataclass(frozen=True)
class Gpu(Limits):
    """Its hard limits, and the figures that rank schedules. Rates are per unit and per cycle."""

    unit_threads: int  # that can be resident at once
    unit_shared_bytes: int
    unit_registers: int  # of 32 bits
    max_registers: int  # of one thread, beyond which it spills
    fma_per_cycle: float  # float32
    matrix_fma_per_cycle: float  # float16 on tensor cores, by the best instruction; 0 if it has none
    memory_bytes_per_cycle: float
    cache_bytes_per_cycle: float  # from the cache that all units share
    code_object: int = 5  # the version of ROCm's code objects
    index: int = 0  # which of this machine's devices of its kind

    @property
    def capability(self) -> int:
        """CUDA's compute capability, such as 75. It is 0 for the other kinds."""
        return int(self.arch.removeprefix("sm_")) if self.kind == "cuda" else 0

    @property
    def device(self) -> str:
        """The identity that tuning records are kept under, such as "cuda/sm_75/40 units" or "metal/Apple M1".

        Drivers spell one card's name in many ways, so the name counts only where there is no architecture.
        """
        parts = (self.arch, f"{self.units} units") if self.arch else (self.name,)
        return "/".join(filter(None, (self.kind, *parts)))

    @property
    def threads(self) -> int:
        """Of the host, which only launches kernels."""
        return 1
