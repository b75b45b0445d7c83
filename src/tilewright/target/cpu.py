"""The description of a CPU that schedules and code generation work from."""

from dataclasses import dataclass

from tilewright.runtime.host import architecture
from tilewright.target.features import INSTRUCTION_SETS, vector_unit


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str  # LLVM's
    features: tuple[str, ...]  # each with + or -, handed to LLVM as they are
    vector_bytes: int
    vector_registers: int
    fma_per_cycle: float  # of whole vectors
    l1: int  # bytes of data cache; the first two levels are one core's, the third is shared
    l2: int
    l3: int
    threads: int

    @property
    def required_features(self) -> tuple[str, ...]:
        """The instruction sets that generated code may use, which a loader must find on its host."""
        known = INSTRUCTION_SETS[architecture(self.triple)]
        return tuple(name for name in known if f"+{name}" in self.features)

    @property
    def converts_halves(self) -> bool:
        """Whether it has instructions between float16 and float32."""
        return architecture(self.triple) == "aarch64" or "f16c" in self.required_features

    @property
    def has_spare_adders(self) -> bool:
        """Whether a vector addition can start beside each multiply-add, and both broadcast as they load."""
        return self.name == "znver4" and self.vector_bytes == 64

    @property
    def device(self) -> str:
        """The identity that tuning records are kept under, such as "x86_64/znver4/avx512"."""
        return f"{architecture(self.triple)}/{self.name}/{vector_unit(self.required_features).name}"
