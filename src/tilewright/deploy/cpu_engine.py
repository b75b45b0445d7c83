"""The engine for CPUs: one or more programs, of which the library runs the first that its CPU can."""

import struct
from collections.abc import Callable, Iterator, Sequence

from tilewright.codegen import compile_object
from tilewright.deploy.engine import EngineCode, c_array, c_string, shipped
from tilewright.deploy.platforms import Platform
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


def cpu_engine(programs: Sequence[Program], name: str, platform: Platform) -> EngineCode:
    programs = sorted(programs, key=lambda p: ("avx512f" in p.features, len(p.features)), reverse=True)
    baseline = parse_target({"mtriple": platform.triple, "mcpu": "generic"})
    assert isinstance(baseline, Cpu)
    pool = compile_object(pool_source(platform.architecture, platform.system), baseline)
    objects = [_renamed(pool, f"{name}_tw_")]
    for k, program in enumerate(programs):
        objects += [_renamed(image, f"{name}_tw{k}_") for image in program.objects]
    source = [
        shipped("native/processor.c"),
        *(f"#define {function} {name}_{function}\n" for function in POOL_FUNCTIONS),
        *_variants(programs, name, platform),
        shipped("native/cpu.c"),
    ]
    weights = tuple(program.constants for program in programs)
    return EngineCode(
        "cpu", programs[0].inputs, programs[0].outputs, "".join(source), weights, tuple(objects)
    )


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
    key = macos_key(name)
    on_macos = c_string(key) if key else 0
    for (leaf, subleaf, word), bits in _BITS[architecture].items():
        if name in bits:
            return f"{{{c_string(name)}, {on_macos}, {leaf}u, {subleaf}, {word}, {bits[name]}, {state}}}"
    raise UnsupportedError(f"a library cannot test for {name}. Leave it out with -mattr=-{name}.")


# Rename and hide the symbols of finished objects, so that several programs can be linked into one.
#
# A saved program has no source to compile again, and the tools that do this are not on every machine.
# Each format keeps its names in a table of strings, which LLVM puts last or which can be moved there.

_OURS = b"tw_"
# Code for Microsoft's tools names the stack probe differently from MinGW. It also asks for a marker that
# nothing reads, so any symbol will do for that.
_ALIASES = {b"__chkstk": b"___chkstk_ms", b"_fltused": b"memcpy"}

_Rename = Callable[[bytes], bytes | None]


def _renamed(image: bytes, prefix: str) -> bytes:
    """An object in which each name that began with `tw_` begins with `prefix`, and is not exported."""
    data = bytearray(image)

    def rename(name: bytes) -> bytes | None:
        return prefix.encode() + name[len(_OURS) :] if name.startswith(_OURS) else _ALIASES.get(name)

    if image.startswith(b"\x7fELF"):
        _in_elf(data, rename)
    elif image.startswith(b"\xcf\xfa\xed\xfe"):
        _in_macho(data, rename)
    else:
        _in_coff(data, rename)
    return bytes(data)


def _name_at(strings: bytearray, offset: int) -> bytes:
    return bytes(strings[offset : strings.index(0, offset)])


def _add(strings: bytearray, name: bytes, data: bytearray, field: int) -> None:
    struct.pack_into("<I", data, field, len(strings))
    strings += name + b"\0"


def _in_elf(data: bytearray, rename: _Rename) -> None:
    symbol_table, hidden = 2, 2
    first, size, count = struct.unpack_from("<Q10xHH", data, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", data, first + k * size) for k in range(count)]
    start, length, link = next(rest for kind, *rest in sections if kind == symbol_table)
    _, offset, used, _ = sections[link]
    strings = data[offset : offset + used]
    for at in range(start, start + length, 24):
        if name := rename(_name_at(strings, struct.unpack_from("<I", data, at)[0])):
            _add(strings, name, data, at)
            data[at + 5] |= hidden
    struct.pack_into("<QQ", data, first + link * size + 0x18, len(data), len(strings))
    data += strings


def _in_macho(data: bytearray, rename: _Rename) -> None:
    symbol_table, defined_external, private = 2, 0x0F, 0x10
    command = 32
    while (header := struct.unpack_from("<II", data, command))[0] != symbol_table:
        command += header[1]
    start, count, offset, used = struct.unpack_from("<4I", data, command + 8)
    strings = data[offset : offset + used]
    for at in range(start, start + 16 * count, 16):
        if name := rename(_name_at(strings, struct.unpack_from("<I", data, at)[0])[1:]):
            _add(strings, b"_" + name, data, at)
            if data[at + 4] == defined_external:
                data[at + 4] |= private
    strings += bytes(-len(strings) % 8)
    struct.pack_into("<II", data, command + 16, offset, len(strings))
    data[offset:] = strings


def _in_coff(data: bytearray, rename: _Rename) -> None:
    """Here nothing is exported unless it is listed."""
    at, count = struct.unpack_from("<II", data, 8)
    end = at + 18 * count
    strings = data[end:]
    while at < end:
        is_short, offset = struct.unpack_from("<II", data, at)
        if name := rename(bytes(data[at : at + 8]).rstrip(b"\0") if is_short else _name_at(strings, offset)):
            struct.pack_into("<I", data, at, 0)
            _add(strings, name, data, at + 4)
        at += 18 * (1 + data[at + 17])  # past its auxiliary records
    struct.pack_into("<I", strings, 0, len(strings))
    data[end:] = strings
