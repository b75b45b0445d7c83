"""The description of a CPU that schedules and code generation work from, and its instruction sets."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from tilewright.runtime.host import architecture
from tilewright.runtime.wasm import FEATURES, TRIPLE

# Every set that LLVM may pick instructions from, by LLVM's name, with those that it builds on. A target
# turns each one on or off, so the code uses no more than `Cpu.required_features` says.
INSTRUCTION_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "sse2": (),
        "sse3": ("sse2",),
        "ssse3": ("sse3",),
        "sse4.1": ("ssse3",),
        "sse4.2": ("sse4.1",),
        "sse4a": ("sse3",),
        "popcnt": (),
        "lzcnt": (),
        "movbe": (),
        "bmi": (),
        "bmi2": (),
        "tbm": (),
        "gfni": ("sse2",),
        "avx": ("sse4.2",),
        "f16c": ("avx",),
        "fma": ("avx",),
        "avx2": ("avx",),
        "avxvnni": ("avx2",),
        "avxvnniint8": ("avx2",),
        "avxvnniint16": ("avx2",),
        "avxifma": ("avx2",),
        "avxneconvert": ("avx2",),
        "avx512f": ("avx2", "fma", "f16c"),
        "avx512cd": ("avx512f",),
        "avx512dq": ("avx512f",),
        "avx512bw": ("avx512f",),
        "avx512vl": ("avx512f",),
        "avx512vnni": ("avx512f",),
        "avx512ifma": ("avx512f",),
        "avx512vpopcntdq": ("avx512f",),
        "avx512vbmi": ("avx512bw",),
        "avx512vbmi2": ("avx512bw",),
        "avx512bitalg": ("avx512bw",),
        "avx512bf16": ("avx512bw",),
        "avx512fp16": ("avx512bw", "avx512dq", "avx512vl"),
    },
    "aarch64": {
        "fp-armv8": (),
        "neon": ("fp-armv8",),
        "lse": (),
        "rcpc": (),
        "rdm": ("neon",),
        "dotprod": ("neon",),
        "complxnum": ("neon",),
        "sha3": ("neon",),
        "fullfp16": ("fp-armv8",),
        "fp16fml": ("fullfp16", "neon"),
        "bf16": ("neon",),
        "i8mm": ("neon",),
        "sve": ("fullfp16",),
        "sve2": ("sve",),
        "sme": ("bf16", "fullfp16"),
    },
    "wasm32": {"simd128": (), "relaxed-simd": ("simd128",)},
}

# Off unless asked for: they gain our fixed-width kernels nothing, and would tie a model to one maker.
UNWANTED = frozenset({"sse4a", "tbm", "sve", "sve2", "sme"})

# Floating point is passed in these registers, so LLVM cannot do without them.
BASELINE = {"x86_64": "sse2", "aarch64": "neon"}

# Attributes that may be named, and are passed on, but that no generated instruction depends on.
PASSED_ON = {
    "x86_64": (
        *("adx", "aes", "amx-bf16", "amx-int8", "amx-tile", "clflushopt", "clwb", "crc32", "cx16"),
        *("fsgsbase", "pclmul", "prfchw", "rdrnd", "rdseed", "sahf", "sha", "xsave", "xsavec", "xsaveopt"),
        *("fast-gather", "prefer-256-bit", "prefer-no-gather", "prefer-no-scatter"),
    ),
    "aarch64": ("aes", "crc", "sha2", "v8a"),
}

# Names for several sets at once, as found in targets written for other compilers.
BUNDLES: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {},
    "aarch64": {
        "v8.1a": ("lse", "rdm"),
        "v8.2a": ("lse", "rdm"),
        "v8.3a": ("lse", "rdm", "rcpc", "complxnum"),
        "v8.4a": ("lse", "rdm", "rcpc", "complxnum", "dotprod"),
        "v8.5a": ("lse", "rdm", "rcpc", "complxnum", "dotprod"),
        "v8.6a": ("lse", "rdm", "rcpc", "complxnum", "dotprod", "bf16", "i8mm"),
    },
}


@dataclass(frozen=True)
class VectorUnit:
    name: str
    bytes: int
    registers: int


_VECTOR_UNITS = {  # widest first
    "avx512f": VectorUnit("avx512", 64, 32),
    "avx2": VectorUnit("avx2", 32, 16),
    "avx": VectorUnit("avx", 32, 16),
    "neon": VectorUnit("neon", 16, 32),
    "simd128": VectorUnit("simd128", 16, 16),
}


def vector_unit(enabled: Collection[str]) -> VectorUnit:
    return next((unit for name, unit in _VECTOR_UNITS.items() if name in enabled), VectorUnit("sse", 16, 16))


def with_prerequisites(architecture: str, names: Iterable[str]) -> frozenset[str]:
    """The named sets and all that they build on."""
    found = set(names)
    for name, needs in reversed(INSTRUCTION_SETS[architecture].items()):  # each follows what it needs
        if name in found:
            found.update(needs)
    return frozenset(found)


def without(architecture: str, enabled: Iterable[str], dropped: str) -> frozenset[str]:
    """What is left when one set goes, along with all that build on it."""
    return frozenset(name for name in enabled if dropped not in with_prerequisites(architecture, [name]))


@dataclass(frozen=True)
class Rates:
    """What moving data costs one core, for the analytic cost models. The defaults suit AMD's Zen."""

    l3: float = 14.0  # bytes a cycle
    memory: float = 6.0
    crossing: float = 6.0  # from the core that has just written them
    reread: float = 0.0036  # cycles lost for each byte of packed weights that comes from L2 again
    scattered: float = 0.0036  # and for each byte of the broadcast operand
    refetch: float = 0.0  # and for each byte of weights, in each block of rows after the first
    load: float = 0.06  # the share of a microkernel's load time that its arithmetic does not hide
    crowded: float = 0.0  # lost by a tile that fills the registers, which LLVM then moves about
    exposed: float = 0.3  # likewise, of the time that memory takes
    transform: float = 1.0  # Winograd's transforms, as a multiple of what their instructions need
    integer_transform: float = 1.0


# Fitted on an Ice Lake. Intel's other server cores have the same mesh, and so as slow a third level.
_USUAL, _MESH = (
    Rates(),
    Rates(
        l3=6,
        memory=4.5,
        crossing=2,
        reread=0.003,
        scattered=0.035,
        refetch=0.02,
        load=0.27,
        crowded=0.025,
        exposed=0.2,
        transform=1.7,
        integer_transform=5,
    ),
)
_MESHED = {"skylake-avx512", "cascadelake", "cooperlake", "icelake-server"}
_MESHED |= {"sapphirerapids", "emeraldrapids", "graniterapids"}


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
    kind: ClassVar[Literal["cpu"]] = "cpu"  # as `Gpu.kind`, and as the `kind` of a program for it

    @property
    def index(self) -> int:
        """Among this machine's devices of its kind."""
        return 0

    @property
    def required_features(self) -> tuple[str, ...]:
        """The instruction sets that generated code may use, which a loader must find on its host."""
        known = INSTRUCTION_SETS[architecture(self.triple)]
        return tuple(name for name in known if f"+{name}" in self.features)

    @property
    def converts_fp16(self) -> bool:
        """Whether it has instructions between float16 and float32."""
        return architecture(self.triple) == "aarch64" or "f16c" in self.required_features

    @property
    def rates(self) -> Rates:
        return _MESH if self.name in _MESHED else _USUAL

    @property
    def is_slow_on_subnormals(self) -> bool:
        return architecture(self.triple) == "x86_64"

    @property
    def is_quick_on_bfloat16(self) -> bool:
        """If it has such dot products. Intel's take as long as the multiply-adds that they replace."""
        return self.name not in _MESHED

    @property
    def is_compiled_again(self) -> bool:
        """Whether another compiler allocates the registers. V8 loads a whole trip's operands first."""
        return "+simd128" in self.features

    @property
    def has_spare_adders(self) -> bool:
        """Whether a vector addition can start beside each multiply-add, and both broadcast as they load."""
        return self.name == "znver4" and self.vector_bytes == 64

    @property
    def device(self) -> str:
        """The identity that tuning records are kept under, such as "x86_64/znver4/avx512"."""
        return f"{architecture(self.triple)}/{self.name}/{vector_unit(self.required_features).name}"


@dataclass(frozen=True)
class WebAssembly(Cpu):
    """Whatever runs the page. Its registers are x86's that V8 leaves free, and its caches a laptop's."""

    triple: str = TRIPLE
    name: str = "mvp"
    features: tuple[str, ...] = tuple(f"+{name}" for name in (*FEATURES, "simd128", "relaxed-simd"))
    vector_bytes: int = 16
    vector_registers: int = 15
    fma_per_cycle: float = 2.0
    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20
    threads: int = 4

    def without_relaxed_simd(self) -> "WebAssembly":
        return replace(self, features=tuple(name for name in self.features if name != "+relaxed-simd"))


@dataclass(frozen=True)
class PortableC(Cpu):
    """A processor that only the user's C compiler will know.

    It has registers and caches for the cost model, but no triple, and no instruction beyond C's.
    """

    triple: str = ""
    name: str = "c"
    features: tuple[str, ...] = ()
    vector_bytes: int = 16
    vector_registers: int = 16
    fma_per_cycle: float = 1.0
    l1: int = 32 << 10
    l2: int = 256 << 10
    l3: int = 8 << 20
    threads: int = 1

    required_features = ()
    device = "c"
