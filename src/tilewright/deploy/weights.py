"""The weights file. Only the library that it was exported with reads it, so that holds its table of contents.

    header    magic, version, and an identity, which is a checksum of the table; then zeros
    sections  one for each array that differs from those before it, padded with zeros

Each part is a multiple of 64 bytes. Numbers are little-endian, and checksums are XXH64.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.deploy.engine import c_array

MAGIC = b"\x89TWW\r\n\x1a\n"
VERSION = 1

_UNIT = 64
_HEADER = struct.Struct("<8sQQ40x")


@dataclass(frozen=True)
class Weights:
    chunks: list[bytes | memoryview]  # of the file
    table: str  # for native/weights.c


def weights_file(arrays: Sequence[NDArray[np.uint8]]) -> Weights:
    chunks: list[bytes | memoryview] = []
    offsets: dict[tuple[int, int], int] = {}
    sections, end = [], _HEADER.size
    for array in arrays:
        digest, padding = xxhash.xxh64(array.data), bytes(-array.size % _UNIT)
        digest.update(padding)
        size, checksum = key = array.size + len(padding), digest.intdigest()
        if key not in offsets:
            offsets[key], end = end, end + size
            chunks += [array.data, padding]
        sections.append(f"{{{offsets[key]}u, {size}u, {checksum}u}}")
    header = _HEADER.pack(MAGIC, VERSION, xxhash.xxh64_intdigest("".join(sections).encode()))
    escaped = "".join(f"\\{byte:o}" for byte in header)
    return Weights(
        [header, *chunks],
        f"#define TW_MAGIC_BYTES {len(MAGIC)}\n#define TW_WEIGHTS_BYTES {end}u\n"
        f'static const char tw_weights_header[] = "{escaped}";\n'
        "struct tw_section { uint64_t offset; size_t bytes; uint64_t checksum; };\n"
        + c_array("struct tw_section", "tw_sections", sections),
    )
