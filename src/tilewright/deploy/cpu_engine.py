"""The engine for CPUs: one or more programs, of which the library runs the first that its CPU can."""

from collections.abc import Iterator, Sequence

from tilewright.codegen import compile_object
from tilewright.deploy.engine import Engine, c_array, c_string, shipped
from tilewright.deploy.platforms import Platform
from tilewright.deploy.symbols import renamed
from tilewright.errors import UnsupportedError
from tilewright.runtime import Program
from tilewright.runtime.host import macos_key
from tilewright.runtime.pool import POOL_FUNCTIONS, pool_source
from tilewright.target import Cpu, parse_target
from tilewright.target.cpu import with_prerequisites

_EAX, _EBX, _ECX, _EDX = range(4)
# Where a CPU reports each instruction set, as (leaf, subleaf, word): {name: bit}. See native/processor.c.
_BITS: dict[str, dict[tuple[int, int, int], dict[str, int]]] = {
    "x86_64": {
        (1, 0, _EDX): {"sse2": 26},
        (1, 0, _ECX): {
            **{"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20},
            **{"movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
        },
        (7, 0, _EBX): {
            **{"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17},
            **{"avx512ifma": 21, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
        },
        (7, 0, _ECX): {
            **{"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8},
            **{"avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14},
        },
        (7, 0, _EDX): {"avx512fp16": 23},
        (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
        (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10},
        (0x80000001, 0, _ECX): {"lzcnt": 5, "sse4a": 6, "tbm": 21},
    },
    "aarch64": {
        (0, 0, 1): {
            **{"fp-armv8": 0, "neon": 1, "lse": 8, "fullfp16": 10, "rdm": 12, "complxnum": 14},
            **{"rcpc": 15, "sha3": 17, "dotprod": 20, "sve": 22, "fp16fml": 23},
        },
        (0, 0, 2): {"sve2": 1, "i8mm": 13, "bf16": 14, "sme": 23},
    },
}
_STATES = {"avx512f": 0xE6, "avx": 0x06}  # the registers that the system must save, as bits of XCR0


def cpu_engine(programs: Sequence[Program], name: str, platform: Platform) -> Engine:
    programs = sorted(programs, key=lambda p: ("avx512f" in p.features, len(p.features)), reverse=True)
    baseline = parse_target({"mtriple": platform.triple, "mcpu": "generic"})
    assert isinstance(baseline, Cpu)
    pool = compile_object(pool_source(platform.architecture, platform.system), baseline)
    objects = [renamed(pool, f"{name}_tw_")]
    for k, program in enumerate(programs):
        objects += [renamed(image, f"{name}_tw{k}_") for image in program.objects]
    source = [
        shipped("native/processor.c"),
        *(f"#define {function} {name}_{function}\n" for function in POOL_FUNCTIONS),
        *_variants(programs, name, platform),
        shipped("native/cpu.c"),
    ]
    weights = tuple(program.constants for program in programs)
    return Engine("cpu", programs[0].inputs, programs[0].outputs, "".join(source), weights, tuple(objects))


def _variants(programs: Sequence[Program], name: str, platform: Platform) -> Iterator[str]:
    rows = []
    for k, program in enumerate(programs):
        features = (_feature(feature, platform.architecture) for feature in program.features)
        yield f"int32_t {name}_tw{k}_main(void *, void *, void *, void **);\n"
        yield c_array("tw_feature", f"tw_features{k}", features)
        yield c_array("const char *", f"tw_failures{k}", map(c_string, program.failures))
        sizes = f"{program.arena_bytes}u, {program.scratch_bytes}u, {program.blocks}, {program.threads}"
        rows.append(f"{{{name}_tw{k}_main, tw_features{k}, tw_failures{k}, {sizes}}}")
    yield c_array("tw_variant", "tw_variants", rows)


def _feature(name: str, architecture: str) -> str:
    needs = with_prerequisites(architecture, [name])
    state = next((bits for feature, bits in _STATES.items() if feature in needs), 0)
    on_macos = c_string(key) if (key := macos_key(name)) else 0
    for (leaf, subleaf, word), bits in _BITS[architecture].items():
        if name in bits:
            return f"{{{c_string(name)}, {on_macos}, {leaf}u, {subleaf}, {word}, {bits[name]}, {state}}}"
    raise UnsupportedError(f"a library cannot test for {name}. Leave it out with -mattr=-{name}.")
