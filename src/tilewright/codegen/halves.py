"""float16 is only stored and converted. Arithmetic on it is float32's, rounded."""

from tilewright.ir.expr import Op, cast, op
from tilewright.ir.node import Expr


def widen(expr: Expr) -> Expr:
    """A rewrite rule. It leaves selections, and casts to and from float32."""
    if not isinstance(expr, Op) or "float16" not in (types := {x.dtype for x in (expr, *expr.args)}):
        return expr
    if expr.name == "cast":
        return expr if "float32" in types else cast(cast(expr.args[0], "float32"), expr.dtype)
    if expr.name in ("select", "mux", "shuffle", "bitcast"):
        return expr
    return cast(op(expr.name, *(cast(arg, "float32") for arg in expr.args)), expr.dtype)
