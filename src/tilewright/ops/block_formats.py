"""GGUF's quantised formats. Each is a formula for one number of a block, from that block's bytes."""

from collections.abc import Callable
from dataclasses import dataclass

from tilewright import te
from tilewright.ir.stage import Tensor
from tilewright.ir.term import Operand, Term, reinterpreted, shifted

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class Block:
    """Reads the fields of one block, which are little-endian. Integers come as int32."""

    blocks: Tensor
    number: Term

    def byte(self, at: Operand) -> Term:
        return self.blocks[self.number, at].astype("int32")

    def signed(self, at: Operand) -> Term:
        return self.blocks[self.number, at].astype("int8").astype("int32")

    def half(self, at: int) -> Term:
        return reinterpreted(self._word(at, 2).astype("uint16"), "float16").astype("float32")

    def single(self, at: int) -> Term:
        return reinterpreted(self._word(at, 4), "float32")

    def field(self, start: int, j: Term, bits: int, run: int) -> Term:
        """The j-th field of so many bits. A `run` of bytes gives all its lowest fields, then the next."""
        each = 8 // bits
        byte = self.byte(start + j // (run * each) * run + j % run)
        return te.mux(j // run % each, [_bits(byte, k * bits, bits) for k in range(each)])

    def _word(self, at: int, count: int) -> Term:
        word = self.byte(at)
        for k in range(1, count):
            word = word | shifted("shl", self.byte(at + k), 8 * k)
        return word


@dataclass(frozen=True)
class BlockFormat:
    numbers: int
    nbytes: int
    formula: Callable[[Block, Term], Term]


def dequantise_blocks(blocks: Tensor, *, format: str) -> Tensor:
    """A row of float32 for each row of bytes."""
    known = FORMATS[format]
    shape = blocks.shape[0], known.numbers
    return te.compute(shape, lambda i, j: known.formula(Block(blocks, i), j), "dequantise_blocks")


def _bits(x: Term, lowest: int, count: int) -> Term:
    field: Term = (shifted("shr", x, lowest) if lowest else x) & (2**count - 1)
    return field


def _real(x: Term) -> Term:
    return x.astype("float32")


def _level(levels: tuple[int, ...], which: Term) -> Term:
    """By halves, since which one it is depends on data."""
    if len(levels) == 1:
        return te.const(levels[0], "float32")
    half = len(levels) // 2
    return te.select((which & half) != 0, _level(levels[half:], which), _level(levels[:half], which))


def _five_bits(b: Block, j: Term, start: int) -> Term:
    return b.field(start + 4, j, 4, 16) + 16 * b.field(start, j, 1, 1)


def _q2_k(b: Block, j: Term) -> Term:
    pair = b.byte(j // 16)
    scale, least = b.half(80) * _real(_bits(pair, 0, 4)), b.half(82) * _real(_bits(pair, 4, 4))
    return scale * _real(b.field(16, j, 2, 32)) - least


def _q3_k(b: Block, j: Term) -> Term:
    scale = b.field(96, j // 16, 4, 8) + 16 * b.field(104, j // 16, 2, 4) - 32
    return b.half(108) * _real(scale) * _real(b.field(32, j, 2, 32) + 4 * b.field(0, j, 1, 32) - 4)


def _with_six_bit_scales(b: Block, j: Term, q: Term) -> Term:
    """Of eight scales and eight minima, the last four keep their top bits in the bytes of the first."""
    group = j // 32

    def six_bits(start: int, nibble: int) -> Term:
        first, last = b.byte(start + group % 4), b.byte(12 + group % 4)
        return _real(
            te.select(group < 4, _bits(first, 0, 6), _bits(last, nibble, 4) + 16 * _bits(first, 6, 2))
        )

    return b.half(0) * six_bits(4, 0) * _real(q) - b.half(2) * six_bits(8, 4)


def _q6_k(b: Block, j: Term) -> Term:
    q = b.field(0, j, 4, 64) + 16 * b.field(128, j, 2, 32) - 32
    return b.half(208) * _real(b.signed(192 + j // 16)) * _real(q)


def _iq4_xs(b: Block, j: Term) -> Term:
    scale = b.field(4, j // 32, 4, 1) + 16 * b.field(2, j // 32, 2, 1) - 32
    return b.half(0) * _real(scale) * _level(_IQ4_LEVELS, b.field(8, j, 4, 16))


def _mxfp4(b: Block, j: Term) -> Term:
    exponent = b.byte(0)  # half of its power of two is subnormal for the two lowest
    bits = te.select(exponent < 2, (exponent + 1) * 2**21, shifted("shl", exponent - 1, 23))
    return reinterpreted(bits, "float32") * _level(_TWICE_FP4, b.field(1, j, 4, 16))


FORMATS = {
    "q4_0": BlockFormat(32, 18, lambda b, j: b.half(0) * _real(b.field(2, j, 4, 16) - 8)),
    "q4_1": BlockFormat(32, 20, lambda b, j: b.half(0) * _real(b.field(4, j, 4, 16)) + b.half(2)),
    "q5_0": BlockFormat(32, 22, lambda b, j: b.half(0) * _real(_five_bits(b, j, 2) - 16)),
    "q5_1": BlockFormat(32, 24, lambda b, j: b.half(0) * _real(_five_bits(b, j, 4)) + b.half(2)),
    "q8_0": BlockFormat(32, 34, lambda b, j: b.half(0) * _real(b.signed(2 + j))),
    "q8_1": BlockFormat(32, 36, lambda b, j: b.half(0) * _real(b.signed(4 + j))),
    "q2_k": BlockFormat(256, 84, _q2_k),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, lambda b, j: _with_six_bit_scales(b, j, b.field(16, j, 4, 32))),
    "q5_k": BlockFormat(
        256, 176, lambda b, j: _with_six_bit_scales(b, j, b.field(48, j, 4, 32) + 16 * b.field(16, j, 1, 32))
    ),
    "q6_k": BlockFormat(256, 210, _q6_k),
    "q8_k": BlockFormat(256, 292, lambda b, j: b.single(0) * _real(b.signed(4 + j))),
    "iq4_nl": BlockFormat(32, 18, lambda b, j: b.half(0) * _level(_IQ4_LEVELS, b.field(2, j, 4, 16))),
    "iq4_xs": BlockFormat(256, 136, _iq4_xs),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
}
