"""Global and shared memory as arrays of words, since WGSL cannot cast a pointer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilewright.codegen.wgsl.arithmetic import WORDS, from_bits, to_bits, words_in
from tilewright.ir.expr import bytes_of


@dataclass(frozen=True)
class Memory:
    """An array of the widest unit that divides every access to it.

    Threads that write bytes would race for their word, so then the words are atomic.
    """

    name: str
    unit: int  # words
    is_atomic: bool

    @staticmethod
    def of(name: str, touched: Iterable[str], written: Iterable[str]) -> "Memory":
        """From the types of its accesses."""
        return Memory(
            name, min(map(words_in, touched), default=1), any(bytes_of(dtype) < 4 for dtype in written)
        )

    @property
    def element(self) -> str:
        return "atomic<u32>" if self.is_atomic else WORDS[self.unit]

    def place(self, offset: str, stored: str, start: int) -> tuple[str, str]:
        """The unit that holds an element, and the element's first bit in its word. `start` is in bytes."""
        units, width = 4 * self.unit, bytes_of(stored)
        if width < units:
            at = f"({offset} >> {(units // width).bit_length() - 1}u)"
        else:
            at = offset if width == units else f"{offset} * {width // units}"
        bit = f"(u32({offset} & {4 // width - 1}) * {8 * width}u)" if width < 4 else ""
        return f"{at} + {start // units}" if start else at, bit

    def read(self, at: str, bit: str, dtype: str) -> str:
        parts = [f"atomicLoad(&{x})" if self.is_atomic else x for x in self._units(at, dtype)]
        bits = parts[0] if len(parts) == 1 else f"{WORDS[words_in(dtype)]}({', '.join(parts)})"
        return from_bits(f"{bits} >> {bit}" if bytes_of(dtype) < 4 else bits, dtype)

    def write(self, at: str, bit: str, dtype: str, value: str) -> Sequence[str]:
        units, bits, n = self._units(at, dtype), to_bits(value, dtype), self.unit
        if bytes_of(dtype) < 4:
            mask = f"{256 ** bytes_of(dtype) - 1}u"
            return [
                f"atomicAnd(&{units[0]}, ~({mask} << {bit}));",
                f"atomicOr(&{units[0]}, ({bits} & {mask}) << {bit});",
            ]
        parts = [bits] if len(units) == 1 else [f"{bits}.{'xyzw'[k : k + n]}" for k in range(0, 4, n)]
        form = "atomicStore(&{}, {});" if self.is_atomic else "{} = {};"
        return [form.format(*pair) for pair in zip(units, parts)]

    def _units(self, at: str, dtype: str) -> list[str]:
        return [f"{self.name}[{at}{f' + {k}' if k else ''}]" for k in range(words_in(dtype) // self.unit)]
