"""PyTorch's symbolic numbers, which are SymPy expressions, as our sizes and formulas."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

from tilewright import te
from tilewright.errors import UnsupportedError
from tilewright.frontend.pytorch.aten import Formula
from tilewright.graph.graph import Graph
from tilewright.graph.sizes import term
from tilewright.ir.index import Index, Size, size
from tilewright.ir.term import Term


def _real(x: Term) -> Term:
    return x.astype("float64")


_BINARY: dict[str, Callable[[Term, Term], Term]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": te.maximum,
    "Min": te.minimum,
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: _real(a) / _real(b)),
    "FloatPow": lambda a, b: _real(a) ** _real(b),
}
_UNARY: dict[str, Callable[[Term], Term]] = {
    "Abs": abs,
    "Identity": lambda x: x,
    "Not": operator.invert,
    "ToFloat": _real,
    "TruncToInt": lambda x: x.astype("int64"),
    "FloorToInt": lambda x: te.floor(_real(x)).astype("int64"),
    "CeilToInt": lambda x: te.ceil(_real(x)).astype("int64"),
    "OpaqueUnaryFn_sqrt": lambda x: te.sqrt(_real(x)),
}


@dataclass
class Symbols:
    graph: Graph
    known: dict[Formula, Term] = field(default_factory=dict)

    def knows(self, formula: int | Formula) -> bool:
        return isinstance(formula, int) or formula in self.known or formula.free_symbols <= self.known.keys()

    def learn(self, formula: Formula, n: Size) -> None:
        """That a size of PyTorch's is one of ours. It may be a multiple of a symbol, plus a number."""
        if self.knows(formula):
            return
        symbol, *others = formula.free_symbols
        offset, scale = formula.subs(symbol, 0), formula.coeff(symbol)
        if not others and scale.is_Integer and scale > 0 and formula == scale * symbol + offset:
            self.known[symbol] = term(size((n - int(offset)) // int(scale)))
        else:
            self.known[formula] = term(n)

    def size(self, formula: int | Formula) -> Size:
        if isinstance(formula, int):
            return formula
        found = self.term(formula)
        return (
            size(found.expr) if isinstance(found.expr, Index) else self.graph.integer_of(found, str(formula))
        )

    def term(self, formula: Formula) -> Term:
        kind = type(formula).__name__
        if formula in self.known:
            return self.known[formula]
        if kind in ("BooleanTrue", "BooleanFalse"):
            return te.const(bool(formula), "bool")
        if formula.is_Number:
            return term(int(formula)) if formula.is_Integer else te.const(float(formula), "float64")
        parts = [self.term(part) for part in formula.args]
        if kind in ("Pow", "PowByNatural") and formula.args[1].is_Integer and formula.args[1] > 0:
            kind, parts = "Mul", parts[:1] * int(formula.args[1])
        if kind in _UNARY:
            return _UNARY[kind](*parts)
        if kind not in _BINARY:
            raise UnsupportedError(f"the symbolic number {formula} is not supported. Use fixed shapes.")
        if any(part.dtype == "float64" for part in parts):
            parts = list(map(_real, parts))
        return self.graph.simplified(reduce(_BINARY[kind], parts))
