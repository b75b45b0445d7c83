"""A library's weights file, and its C source: the runtime, the model's tables and an engine, as one unit."""

import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.deploy.engine import EngineCode, c_array, c_string, shipped
from tilewright.errors import UnsupportedError, printable
from tilewright.ir.expr import DTYPES, LOW_BIT_TYPES, itemsize
from tilewright.runtime import TensorSpec
from tilewright.runtime.gpu.dlpack import DEVICE_TYPES
from tilewright.runtime.program import RUN_NUMBER

MAGIC = b"\x89TWW\r\n\x1a\n"
VERSION = 1

_UNIT = 64
_HEADER = struct.Struct("<8sQQ40x")

FUNCTIONS = tuple(re.findall(r"^tw_status tw_(\w+)\(", shipped("package/model.h"), re.MULTILINE))

_STRUCTS = re.findall(r"^typedef struct tw_(\w+)", shipped("package/model.h"), re.MULTILINE)
_HEADERS = ("errno", "stdarg", "stdio", "stdlib", "string")
_PARTS = ("engine.h", "ports.c", "checksum.c", "system.c", "weights.c", "runtime.c")
# DLPack's codes, by the start of a type's name. The first that matches counts.
_CODES = {
    "float8_e4m3fnuz": 11,
    "float8_e4m3fn": 10,
    "float8_e5m2fnuz": 13,
    "float8_e5m2": 12,
    "float8_e8m0": 14,
    "float4": 17,
    "float": 2,
    "bfloat": 4,
    "int": 0,
    "uint": 1,
    "bool": 6,
}


# The weights file. Its table of contents is compiled into the one library that can read it.
#
#     header    magic, version, and an identity, which is a checksum of the table; then zeros
#     sections  one for each array that differs from those before it, padded with zeros
#
# Each part is a multiple of 64 bytes. Numbers are little-endian, and checksums are XXH64.


@dataclass(frozen=True)
class Weights:
    chunks: list[bytes | memoryview]  # of the file
    table: str  # for native/weights.c


def weights_header(identity: int) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, identity)


def weights_file(arrays: Sequence[NDArray[np.uint8]]) -> Weights:
    chunks: list[bytes | memoryview] = []
    offsets: dict[tuple[int, int], int] = {}
    sections, end = [], _HEADER.size
    for array in arrays:
        digest, padding = xxhash.xxh64(array.data), bytes(-array.size % _UNIT)
        digest.update(padding)
        size, checksum = array.size + len(padding), digest.intdigest()
        key = size, checksum
        if key not in offsets:
            offsets[key], end = end, end + size
            chunks += [array.data, padding]
        sections.append(f"{{{offsets[key]}u, {size}u, {checksum}u}}")
    header = weights_header(xxhash.xxh64_intdigest("".join(sections).encode()))
    escaped = "".join(f"\\{byte:o}" for byte in header)
    return Weights(
        [header, *chunks],
        f"#define TW_MAGIC_BYTES {len(MAGIC)}\n#define TW_WEIGHTS_BYTES {end}u\n"
        f'static const char tw_weights_header[] = "{escaped}";\n'
        "struct tw_section { uint64_t offset; size_t bytes; uint64_t checksum; };\n"
        + c_array("struct tw_section", "tw_sections", sections),
    )


def library_source(name: str, engine: EngineCode, weights: Weights) -> str:
    return "".join(
        [
            "#define _GNU_SOURCE\n#define _DARWIN_C_SOURCE\n",
            *(f"#include <{header}.h>\n" for header in _HEADERS),
            *(f"#define tw_{word} {name}_{word}\n" for word in (*FUNCTIONS, *_STRUCTS)),
            "#pragma GCC visibility push(default)\n",
            shipped("package/model.h"),
            "#pragma GCC visibility pop\n",
            *model_tables(name, engine),
            weights.table,
            *(f'#line 1 "{part}"\n{shipped(f"native/{part}")}' for part in _PARTS),
            f'#line 1 "engine"\n{engine.source}',
        ]
    )


def model_tables(name: str, engine: EngineCode) -> Iterator[str]:
    inputs = [spec for spec in engine.inputs if spec.name != RUN_NUMBER]
    sizes = list(dict.fromkeys(size for spec in inputs for size in spec.symbolic_dims))
    numbers = {
        "NAME": c_string(name),
        "UPPER_NAME": c_string(name.upper()),
        "DEVICE_NAME": c_string(engine.device),
        "DEVICE_TYPE": DEVICE_TYPES[engine.device],
        "INPUTS": len(inputs),
        "OUTPUTS": len(engine.outputs),
        "IS_STATE(k)": next((f"((k) == {k})" for k, spec in enumerate(inputs) if spec.in_place), 0),
        "COUNTS_RUNS": len(engine.inputs) - len(inputs),
        "INPUT_SIZES": len(sizes),
        "SIZES": len(sizes) + sum(len(spec.symbolic_dims) for spec in engine.outputs),
        "MOST_DIMENSIONS": max((len(spec.shape) for spec in engine.outputs), default=0),
    }
    yield from (f"#define TW_{key} {value}\n" for key, value in numbers.items())
    yield c_array("const char *", "tw_size_names", (c_string(printable(n)) for n in sizes))
    yield from _ports("input", inputs, (sizes.index(size) for spec in inputs for size in spec.symbolic_dims))
    yield from _ports("output", engine.outputs, itertools.count(len(sizes)))


def _ports(side: str, specs: Sequence[TensorSpec], positions: Iterator[int]) -> Iterator[str]:
    """`positions` says where each symbolic dimension in turn lies among a call's sizes."""
    ports = []
    for k, spec in enumerate(specs):
        shape, names, places = (f"tw_{side}{k}_{part}" for part in ("shape", "names", "sizes"))
        yield c_array("int64_t", shape, (-1 if isinstance(n, str) else n for n in spec.shape))
        yield c_array("const char *", names, (c_string(n) if isinstance(n, str) else 0 for n in spec.shape))
        yield c_array("int", places, (next(positions) if isinstance(n, str) else 0 for n in spec.shape))
        described = f"{c_string(spec.name)}, {c_string(spec.dtype)}, {_dlpack_type(spec)}"
        ports.append(f"{{{described}, {len(spec.shape)}, {shape}, {names}, {itemsize(spec.dtype)}}}")
    yield c_array("tw_port", f"tw_{side}s", ports)
    yield c_array("const int *", f"tw_{side}_sizes", (f"tw_{side}{k}_sizes" for k in range(len(specs))))


def _dlpack_type(spec: TensorSpec) -> str:
    if spec.dtype not in (*DTYPES, *LOW_BIT_TYPES):
        raise UnsupportedError(f"cannot export {spec.name!r}: DLPack has no type for {spec.dtype}.")
    code = next(code for start, code in _CODES.items() if spec.dtype.startswith(start))
    return f"{{{code}, {LOW_BIT_TYPES.get(spec.dtype) or 8 * itemsize(spec.dtype)}, 1}}"
