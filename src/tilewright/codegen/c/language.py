"""How a language of C's family spells types and scalar operations."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.ir.expr import INTEGERS


@dataclass(frozen=True)
class Language:
    """Each text is a format string."""

    language: str
    bitcast: str  # of type, value; without one, the bits go through a union
    function: str  # a mathematical one, of name, suffix
    inline: str  # starts a helper function
    integers: Mapping[str, str]  # the types that do not have a GPU's usual name
    # Compilers fuse a product into a sum unless they are told not to, by a preamble or by these.
    spellings: Mapping[tuple[str, str], str]  # of operands, by operation and type


C99 = Language(
    language="C99",
    bitcast="",
    function="{name}{suffix}",
    inline="static inline",
    integers={dtype: f"{dtype}_t" for dtype in INTEGERS},
    spellings={("fma", "float32"): "TW_FMA(f, {}, {}, {})", ("fma", "float64"): "TW_FMA(, {}, {}, {})"},
)
