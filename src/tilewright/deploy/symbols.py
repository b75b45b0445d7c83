"""Rename and hide the symbols of finished objects, so that several programs can be linked into one.

A saved program has no source to compile again, and the tools that do this are not on every machine.
Each format keeps its names in a table of strings, which LLVM puts last or which can be moved there.
"""

import struct
from collections.abc import Callable

_OURS = b"tw_"
# Code for Microsoft's tools names the stack probe differently from MinGW. It also asks for a marker that
# nothing reads, so any symbol will do for that.
_ALIASES = {b"__chkstk": b"___chkstk_ms", b"_fltused": b"memcpy"}


def renamed(image: bytes, prefix: str) -> bytes:
    """An object in which each name that began with `tw_` begins with `prefix`, and is not exported."""
    data = bytearray(image)

    def rename(name: bytes) -> bytes | None:
        return prefix.encode() + name[len(_OURS) :] if name.startswith(_OURS) else _ALIASES.get(name)

    {b"\x7fELF": _in_elf, b"\xcf\xfa\xed\xfe": _in_macho}.get(image[:4], _in_coff)(data, rename)
    return bytes(data)


_Rename = Callable[[bytes], bytes | None]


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
            data[at + 4] |= private if data[at + 4] == defined_external else 0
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
