"""Matrices that stay packed, in a few bits for each number. Unpacking is part of their readers' formulas.

A matrix has a row for each output. Its number is `scale * (code - zero) + offset`, where the code is unsigned
and the others hold for a block of the row. Each of those is the product of the `factors` that have its role,
which lets a format scale its scales.

The codes are int32 words of shape (panels, groups, words, PANEL): a group of one row's codes, for each of a
panel's rows in turn. A group holds a plane of the low bits and then, if there are more, one of the high bits.
A plane's bytes give all their lowest fields, then the next, so a shift and a mask of one word give four
neighbouring codes, as a dot-product instruction takes them. Codes that are floats take a word each.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add, mul, or_
from typing import NamedTuple

from tilewright import te
from tilewright.errors import ExpressionError
from tilewright.ir.expr import FLOATS, byte_dot
from tilewright.ir.index import product
from tilewright.ir.stage import Role, Tensor, labelled
from tilewright.ir.term import Operand, Term, fma, reinterpreted, shifted
from tilewright.ops.indexing import wrapped
from tilewright.ops.quantisation import ROUNDER
from tilewright.ops.rounding import LEAST_UNIT

PANEL = 16
GROUPS = (32, 16)  # the numbers that a group may have
PLANES = {2: (2,), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # the bits of each, by those of a code
EACH_BYTE = 0x01010101


class Packing(NamedTuple):
    rows: int
    depth: int  # the length of a row
    bits: int = 0  # of a code, unless it is a float
    zero: int = 0  # unless a factor gives it
    factors: tuple[tuple[str, int], ...] = ()  # each one's role, and how many numbers share an element of it

    @property
    def group(self) -> int:
        return next(n for n in GROUPS if all(block % n == 0 for _, block in self.factors))

    @property
    def groups(self) -> int:
        return -(-self.depth // self.group)


class _Row(NamedTuple):
    """Reads one group of one row."""

    packing: Packing
    tensors: Sequence[Tensor]  # the codes, and then the factors, of shape (panels, blocks, PANEL)
    row: Term
    group: Term

    def factor(self, role: str) -> Term | None:
        found = [
            x[self.row // PANEL, self.group // (block // self.packing.group), self.row % PANEL]
            for x, (own, block) in zip(self.tensors[1:], self.packing.factors)
            if own == role
        ]
        return reduce(mul, [x.astype("float32") for x in found]) if found else None

    def word(self, number: Operand) -> Term:
        return self.tensors[0][self.row // PANEL, self.group, number, self.row % PANEL]

    def code(self, at: Term) -> Term:
        parts, low = [], 0
        for bits in PLANES[self.packing.bits]:
            run = self.packing.group * bits // 8
            word = self.word(self.packing.group * low // 32 + at % run // 4)
            field = shifted("shr", word, at % 4 * 8 + at // run * bits) & (2**bits - 1)
            parts.append(shifted("shl", field, low) if low else field)
            low += bits
        return reduce(or_, parts)

    def four_codes(self, number: int) -> Term:
        """As the bytes of a word."""
        parts, low = [], 0
        for bits in PLANES[self.packing.bits]:
            field, at = divmod(number, self.packing.group * bits // 32)
            word, places = self.word(self.packing.group * low // 32 + at), low - field * bits
            if places:
                word = shifted("shl" if places > 0 else "shr", word, abs(places))
            parts.append(word if bits == 8 else word & (EACH_BYTE * (2**bits - 1) << low))
            low += bits
        return reduce(or_, parts)

    def number(self, at: Term) -> Term:
        if self.tensors[0].dtype in FLOATS:
            return self.word(at).astype("float32")
        code, (scale, zero, offset) = self.code(at).astype("float32"), self.factors()
        if zero is not None or self.packing.zero:
            code = code - (self.packing.zero if zero is None else zero)
        return code * scale if offset is None else fma(code, scale, offset)

    def factors(self) -> tuple[Term, Term | None, Term | None]:
        scale = self.factor("scale")
        assert scale is not None
        return scale, self.factor("zero"), self.factor("offset")


def packed_gather(indices: Tensor, *matrix: Tensor, packing: Packing) -> Tensor:
    """Some of the rows, in float32."""

    def element(*at: Term) -> Term:
        row = te.clamp(wrapped(indices[at[:-1]], packing.rows), 0, packing.rows - 1)
        return _Row(packing, matrix, row, at[-1] // packing.group).number(at[-1] % packing.group)

    return te.compute((*indices.shape, packing.depth), element, "gather")


def packed_matmul(
    x: Tensor, *matrix: Tensor, packing: Packing, in_bytes: bool, rounded: str = "float32"
) -> Tensor:
    """`x` times the transposed matrix. With `in_bytes`, each group of `x` is first rounded to int8.

    Otherwise the weights are `rounded` to that type, which tensor cores need. For a single row they
    stay exact, since rounding would only add to its work.
    """
    if x.dtype != "float32" or x.shape[-1:] != (packing.depth,):
        raise ExpressionError(
            f"cannot multiply {x.dtype}{list(x.shape)} by weights that take {packing.depth} float32 inputs."
        )
    if in_bytes:
        return _byte_products(x, matrix, packing)
    k = te.reduce_axis(packing.depth, "k")

    def number(at: Term, row: Term) -> Term:
        exact = _Row(packing, matrix, row, at // packing.group).number(at % packing.group)
        return exact if product(x.shape[:-1]) == 1 else exact.astype(rounded).astype("float32")

    def element(*at: Term) -> Term:
        return te.sum(x[(*at[:-1], k)] * weights[k, at[-1]], over=k)

    weights = labelled(Role.UNPACKED, te.compute((packing.depth, packing.rows), number, "unpacked"))
    return labelled(Role.PACKED_PRODUCTS, te.compute((*x.shape[:-1], packing.rows), element, "matmul"))


def _byte_products(x: Tensor, matrix: Sequence[Tensor], packing: Packing) -> Tensor:
    """Each group's products are summed exactly, as integers, and then scaled."""
    size, groups = packing.group, (*x.shape[:-1], packing.groups)
    has_offsets = any(role != "scale" for role, _ in packing.factors)
    t, u, g = te.reduce_axis(size, "t"), te.reduce_axis(size, "t"), te.reduce_axis(packing.groups, "k")

    def given(group: Sequence[Term], at: Term) -> Term:
        return x.padded((*group[:-1], group[-1] * size + at), 0)

    def rounded(*at: Term) -> Term:
        step = steps[at[:-1]]
        ratio = given(at[:-1], at[-1]) * te.select(step < LEAST_UNIT, 0, 1 / step)
        return reinterpreted(ratio + ROUNDER, "int32").astype("int8")

    def sum_of(*at: Term) -> tuple[Term, Term]:
        total = te.sum(rounds[(*at, u)].astype("int32"), over=u)
        return total * -packing.zero, total.astype("float32") * steps[at]

    steps = te.compute(groups, lambda *at: te.max(abs(given(at, t)), over=t) * (1 / 127), "steps")
    labelled(Role.GROUP_STEPS, steps)
    rounds = labelled(Role.GROUP_BYTES, te.compute((*groups, size), rounded, "bytes"))
    starts, sums = te.compute_many(groups, sum_of, "sums")
    labelled(Role.GROUP_SUMS, starts)

    def element(*at: Term) -> Term:
        row, group = _Row(packing, matrix, at[-1], g), (*at[:-1], g)
        words = [row.four_codes(n).expr for n in range(size // 4)]
        start = starts[group] if packing.zero else te.const(0, "int32")
        products = byte_dot(packing.bits, words, [rounds[(*group, n)].expr for n in range(size)], start.expr)
        scale, zero, offset = row.factors()
        term = Term(products).astype("float32") * (scale * steps[group])
        if has_offsets:
            shifts = [
                shift for shift in (offset, None if zero is None else -zero * scale) if shift is not None
            ]
            term = term + reduce(add, shifts) * sums[group]
        return te.sum(term, over=g)

    return labelled(Role.PACKED_PRODUCTS, te.compute((*x.shape[:-1], packing.rows), element, "matmul"))
