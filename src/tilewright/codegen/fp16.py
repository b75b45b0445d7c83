"""float16 and bfloat16 are only stored and converted. Arithmetic on them is float32's, rounded."""

from collections.abc import Callable

from tilewright import te
from tilewright.codegen.low_bit import decoded, encoded, rounded_bits
from tilewright.ir.expr import FP16_TYPES, LOW_BIT_TYPES, Const, Op, bitcast, cast, itemsize, op
from tilewright.ir.node import Expr
from tilewright.ir.term import Term, reinterpreted, shifted

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def widener(native: bool) -> Callable[[Expr], Expr]:
    """A rewrite rule. It leaves selections and, if the device has them, float16's casts with float32."""

    def wide(x: Expr) -> Expr:
        if x.dtype in LOW_BIT_TYPES:
            return decoded(Term(x)).expr
        if x.dtype not in FP16_TYPES:
            return x
        if isinstance(x, Const) or (x.dtype == "float16" and native):
            return cast(x, "float32")
        if x.dtype == "bfloat16":
            return reinterpreted(shifted("shl", _bits(x), 16), "float32").expr
        return _from_float16(_bits(x)).expr

    def converted(x: Expr, dtype: str) -> Expr:
        if dtype in LOW_BIT_TYPES:
            return encoded(Term(x) if "int" in dtype else _as_float32(Term(x)), dtype).expr
        if dtype not in FP16_TYPES:
            return cast(x, dtype)
        single = _as_float32(Term(x))
        if dtype == "float16" and native:
            return cast(single.expr, dtype)
        bits = (_to_float16 if dtype == "float16" else _to_bfloat16)(single)
        return reinterpreted(bits.astype("uint16"), dtype).expr

    def widen(expr: Expr) -> Expr:
        if not isinstance(expr, Op) or expr.name in ("select", "mux", "shuffle", "bitcast"):
            return expr
        if expr.name == "word" or expr.name.startswith("dot."):  # an instruction takes them as they are
            return expr
        if not any(x.dtype in FP16_TYPES or x.dtype in LOW_BIT_TYPES for x in (expr, *expr.args)):
            return expr
        args = [wide(arg) for arg in expr.args]
        return converted(args[0] if expr.name == "cast" else op(expr.name, *args), expr.dtype)

    return widen


def _as_float32(x: Term) -> Term:
    """Round to odd, which avoids double rounding when the result is narrowed further."""
    nearest = x.astype("float32")
    if x.dtype == "float32" or itemsize(x.dtype) < 4:
        return nearest
    back = nearest.astype(x.dtype)
    overshot = te.select(x < 0, back < x, back > x)
    truncated = reinterpreted(nearest, "int32") - overshot.astype("int32")
    return reinterpreted(truncated | (back != x).astype("int32"), "float32")


def _to_bfloat16(x: Term) -> Term:
    bits = reinterpreted(x, "int32")
    return te.select(x != x, shifted("shr", bits, 16) | 0x40, rounded_bits(bits, 16))


def _to_float16(x: Term) -> Term:
    bits = reinterpreted(x, "int32")
    size = bits & 0x7FFFFFFF
    # A float32 near 0.5 has steps of 2^-24, which are float16's subnormals.
    subnormal = reinterpreted(reinterpreted(size, "float32") + 0.5, "int32") - 0x3F000000
    finite = te.select(size < 0x38800000, subnormal, te.minimum(rounded_bits(size - _REBIAS, 13), 0x7C00))
    return te.select(x != x, 0x7E00, finite) | (shifted("shr", bits, 16) & 0x8000)


def _from_float16(bits: Term) -> Term:
    size = bits & 0x7FFF
    normal = shifted("shl", size, 13) + _REBIAS
    subnormal = reinterpreted(size.astype("float32") * 2.0**-24, "int32")
    wide = te.select(size < 0x400, subnormal, te.select(size < 0x7C00, normal, normal + _REBIAS))
    return reinterpreted(wide | shifted("shl", bits & 0x8000, 16), "float32")


def _bits(half: Expr) -> Term:
    return Term(bitcast(half, "uint16")).astype("int32")
