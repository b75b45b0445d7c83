"""A model's name, which goes into symbols, modules and file names."""

import re

from tilewright.deploy.engine import shipped
from tilewright.errors import InputError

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


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,63}", name):
        raise InputError(
            f"the name {name!r} cannot start a C function's. Use up to 64 letters and digits, with single "
            "underscores between them and a letter first, as in my_model."
        )
    if (
        name in _KEYWORDS.split()
        or name.lower() in _OF_THE_SYSTEM.split()
        or re.match("(?i)(tw|pthread)(_|$)", name)
    ):
        raise InputError(f"the name {name!r} is taken in C, C++ or Swift. Use another, such as 'my_{name}'.")
    return name


def swift_module(name: str) -> str:
    return name[0].upper() + name[1:]


def for_model(path: str, name: str, **fields: str) -> bytes:
    """A shipped file with `name` in place of the prefix `tw`, and each `@field@` filled in."""
    words = {"name": name, "Name": swift_module(name), **fields}
    values = {
        "tw_": f"{name}_",
        "TW_": f"{name.upper()}_",
        **{f"@{key}@": text for key, text in words.items()},
    }
    return re.sub(r"\b(tw|TW)_|@\w+@", lambda found: values[found[0]], shipped(path)).encode()
