"""Shapes and values by their inputs' names, as people type them. A name may hold any character."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tilewright.errors import InputError

_SIZE = r"(?:[0-9]{1,18}|-1|\?)"
_SIZES = rf"{_SIZE}(?:(?:\s*+[,xX\u00d7]\s*+|\s++){_SIZE})*"
_INSIDE = rf"\s*+(?:{_SIZES}\s*+,?\s*+)?"


@dataclass(frozen=True)
class Syntax:
    pattern: str  # of what follows a name
    convert: Callable[[str], object]
    example: str

    def read(self, text: str, earlier: Mapping[str, object]) -> dict[str, object]:
        """Each name is the shortest that leaves a whole shape or value after it."""
        entry = re.compile(rf"[\s,;]*+(.+?)\s*[:=]\s*+({self.pattern})(?:[\s,;]++|\Z)", re.DOTALL)
        found, position = dict(earlier), 0
        while position < len(text) or not position:
            try:
                if not (match := entry.match(text, position)) or match[1] in found:
                    raise ValueError
                found[match[1]], position = self.convert(match[2]), match.end()
            except ValueError:
                message = f'cannot read {text[position:]!r}. Name each input once, as in "{self.example}"'
                raise InputError(message) from None
        return found


def _shape(text: str) -> tuple[int | None, ...]:
    return tuple(None if n in ("?", "-1") else int(n) for n in re.findall(_SIZE, text))


SHAPES = Syntax(rf"\[{_INSIDE}\]|\({_INSIDE}\)|{_SIZES}", _shape, "a:[1,3,224,224] b:1x-1")
VALUES = Syntax(r"\[[^\[\]]*\]|[^\s,;:=\[\]]+", json.loads, "axes:[0,2] k:5")
