"""What one kind of device adds to the C runtime (see `native/engine.h`), and helpers that write C."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import resources

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime import TensorSpec

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
continue decltype default delete do double dynamic_cast else enum explicit export extern false float for
friend goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
protected public register reinterpret_cast requires restrict return short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true try typedef typeid typename union unsigned
using virtual void volatile wchar_t while xor xor_eq"""
# These would hide a library, header, function or module of the system.
_OF_THE_SYSTEM = """c m dl rt gcc gcc_s system thrd timer epoll memfd assert complex ctype endian errno
features fenv inttypes limits linux locale malloc math memory sched signal std stdarg stddef stdint stdio
stdlib string strings time unistd unix wchar windows swift foundation darwin glibc package cuda opencl
amdhip64 sem cnd mtx tss svc clnt dispatch objc os"""


@dataclass(frozen=True, eq=False)
class EngineCode:
    """The C source, objects and weights that run one model inside a library."""

    device: str  # one of DLPack's DEVICE_TYPES
    inputs: tuple[TensorSpec, ...]  # the program's, so the last may be RUN_NUMBER
    outputs: tuple[TensorSpec, ...]
    source: str  # C99 with only static definitions: tables, and the three functions of an engine
    weights: tuple[NDArray[np.uint8], ...]  # `tw_load_weights` takes an index into these
    objects: tuple[bytes, ...] = ()  # whose symbols are hidden, and start with the model's name
    libraries: tuple[str, ...] = ()  # of the system, as for -l, beyond the C library, libm and threads
    files: Mapping[str, bytes] = field(default_factory=dict)  # more for the folder, by relative path


def shipped(path: str) -> str:
    """The text of a file in this package."""
    return resources.files("tilewright.deploy").joinpath(path).read_text(encoding="utf-8")


def c_string(text: str) -> str:
    """A literal for any text. A question mark is escaped because two of them can start a trigraph."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'


def c_array(kind: str, name: str, items: Iterable[object]) -> str:
    """A constant array. It ends with an element of zeros, since C has no empty ones."""
    listed = [str(item) for item in items]
    zero = "{0}" if kind.startswith(("tw_", "struct ")) and not kind.endswith("*") else "0"
    return f"static {kind} const {name}[] = {{{', '.join([*listed, zero])}}};\n"


def checked_name(name: object) -> str:
    """A model's name goes into symbols, modules and file names, so it must be free in all of them."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,63}", name):
        raise InputError(
            f"the name {name!r} cannot start a C function's. Use up to 64 letters and digits, with single "
            "underscores between them and a letter first, as in my_model."
        )
    is_reserved = name in _KEYWORDS.split() or name.lower() in _OF_THE_SYSTEM.split()
    if is_reserved or re.match("(?i)(tw|pthread)(_|$)", name):
        raise InputError(f"the name {name!r} is taken in C, C++ or Swift. Use another, such as 'my_{name}'.")
    return name


def swift_module(name: str) -> str:
    return name[0].upper() + name[1:]


def for_model(path: str, name: str, **fields: str) -> bytes:
    """A shipped file with `name` in place of the prefix `tw`, and each `@field@` filled in."""
    words = {"name": name, "Name": swift_module(name), **fields}
    values = {"tw_": f"{name}_", "TW_": f"{name.upper()}_"}
    values |= {f"@{key}@": text for key, text in words.items()}
    return re.sub(r"\b(tw|TW)_|@\w+@", lambda found: values[found[0]], shipped(path)).encode()
