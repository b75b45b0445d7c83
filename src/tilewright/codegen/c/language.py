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


C99 = Language("C99", "", "{name}{suffix}", "static inline", {dtype: f"{dtype}_t" for dtype in INTEGERS})
