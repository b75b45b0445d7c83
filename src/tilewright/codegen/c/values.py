"""The expressions, memory accesses and statements that every language of C's family has."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tilewright.codegen.c.arithmetic import CArithmetic
from tilewright.ir import loops
from tilewright.ir.expr import FALSE, TRUE, Array, Const, Lane, Op, const
from tilewright.ir.index import Clamped, Compound, Index, Var, index
from tilewright.ir.loops import Access, Block, For, If, Let, Statement, Store, While
from tilewright.ir.node import Expr, walk

_LONGEST = 100  # characters of an expression, beyond which it gets a name


def identifier(text: str) -> str:
    """The letters and digits of a user's name. With a number after it, it is no dialect's keyword."""
    return re.sub(r"^[\d_]+|_+$", "", re.sub(r"[^a-z0-9]+", "_", text.lower()))[:32].rstrip("_") or "v"


def _is_narrow(value: Index) -> bool:
    """Whether every partial sum fits in an int."""
    return abs(value.offset) + sum(abs(c) * max(map(abs, a.range)) for a, c in value.terms.items()) < 2**31


class CValues:
    """`lines` collects the definitions that the texts so far rely on. An access has one index, its offset."""

    def __init__(self, arithmetic: CArithmetic) -> None:
        self.c = arithmetic
        self.lines: list[str] = []
        self.named: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._memo: dict[Expr, str] = {}
        self._uses: Counter[Expr] = Counter()

    def name(self, thing: Var | Array, stem: str = "") -> str:
        if thing not in self.named:
            self.named[thing] = self._fresh(identifier(stem or thing.name))
        return self.named[thing]

    def begin(self, roots: Sequence[Expr]) -> None:
        """Start on the expressions of one statement."""
        self._memo = {}
        self._uses = Counter([*roots, *(arg for expr in walk(roots) for arg in expr.args)])

    def text(self, expr: Expr) -> str:
        if expr not in self._memo:
            text = self._compute(expr)
            # All of a warp must reach a shuffle, so it cannot stand in one arm of a selection.
            once = isinstance(expr, Op) and expr.name in ("shuffle", "mux")
            is_trivial = not expr.args or isinstance(expr, Lane)
            if not is_trivial and (once or self._uses[expr] > 1 or len(text) > _LONGEST):
                text = self.define(self.type(expr), text)
            self._memo[expr] = text
        return self._memo[expr]

    def define(self, kind: str, text: str) -> str:
        if re.fullmatch(r"t_\d+", text):
            return text
        name = self._fresh("t")
        self.lines.append(f"const {kind} {name} = {bare(text)};")
        return name

    def type(self, expr: Expr) -> str:
        return "int" if isinstance(expr, Index) and _is_narrow(expr) else self.c.type(expr.dtype)

    def element(self, access: Access) -> str:
        """As something that can be assigned to."""
        return f"{self.name(access.array)}[{bare(self.text(access.indices[0]))}]"

    def _read(self, access: Access) -> str:
        return self.element(access)

    def _zero(self, dtype: str) -> Expr:
        return const(0, dtype)

    def _compute(self, expr: Expr) -> str:
        c = self.c
        match expr:
            case Const():
                return c.literal(expr.value, expr.dtype)
            case Access():
                zero = self._zero(expr.dtype)
                value = self.text(zero) if expr.predicate is FALSE else self._read(expr)
                if expr.predicate not in (TRUE, FALSE):
                    value = f"({self.text(expr.predicate)} ? {value} : {self.text(zero)})"
                return f"({value} != 0)" if expr.dtype == "bool" else value
            case Op(name="cast", args=(value,)):
                return c.convert(self.text(value), value.dtype, expr.dtype)
            case Op(name="bitcast", args=(value,)):
                return c.bitcast(f"({c.type(value.dtype)}){self.text(value)}", value.dtype, expr.dtype)
            case Op():
                return c.operate(expr.name, expr.args[-1].dtype, [self.text(arg) for arg in expr.args])
        assert isinstance(expr, Index)
        return self._index(expr)

    def _index(self, expr: Index) -> str:
        c, kind = self.c, self.type(expr)
        match expr:
            case Var():
                return self.name(expr)
            case Clamped():
                inside = c.operate("min", "int64", [self.text(expr.args[0]), self.text(expr.extent - 1)])
                return f"({kind}){c.operate('max', 'int64', [inside, '0'])}"
            case Compound(kind="mul"):
                return f"(({kind}){' * '.join(map(self.text, expr.parts))})"
            case Compound():
                return self._compound(expr)
        if not expr.terms:
            return c.literal(expr.offset, "int32" if kind == "int" else "int64")
        widened = "" if kind == "int" else f"({kind})"
        parts = []
        for atom, n in expr.terms.items():
            factor = "" if abs(n) == 1 else f" * {abs(n)}"
            parts.append(f"{'-' if n < 0 else '+'} {widened}{self.text(atom)}{factor}")
        if expr.offset:
            parts.append(f"{'-' if expr.offset < 0 else '+'} {abs(expr.offset)}")
        return f"({' '.join(parts).removeprefix('+ ')})"

    def _compound(self, expr: Compound) -> str:
        """A quotient or a remainder by a constant gets strength reduction, and needs no helper."""
        first, second = expr.parts
        dtype = "int32" if _is_narrow(first) and _is_narrow(second) else "int64"
        a, b, divisor = self.text(first), self.text(second), second.constant
        if divisor and expr.kind in ("div", "mod"):
            divides = expr.kind == "div"
            if divisor.bit_count() == 1 and divisor < 2**31:
                return f"({a} >> {divisor.bit_length() - 1})" if divides else f"({a} & {divisor - 1})"
            if first.range[0] >= 0:
                return f"({self.type(expr)})(({self.c.type('u' + dtype)}){a} {'/' if divides else '%'} {b})"
        return self.c.operate(expr.kind, dtype, [a, b])

    def _fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem] - 1}"


def bare(text: str) -> str:
    """Without brackets around the whole of it."""
    depths = list(accumulate((char == "(") - (char == ")") for char in text))
    return text[1:-1] if len(text) > 1 and 0 not in depths[:-1] else text


class CPrinter:
    """Prints statements. A dialect prints its own in `_statement`, and passes on the rest."""

    def __init__(self, values: CValues) -> None:
        self.values = values

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            yield from self._statement(statement, len(block) == 1)

    def _statement(self, statement: Statement, alone: bool) -> Iterator[str]:
        """One that is `alone` in its block needs no braces to keep its names to itself."""
        values = self.values
        match statement:
            case For(var, body) if var.size == 1:
                yield from self._scoped(loops.with_values(body, {var: index(0)}), alone)
            case For(var, body):
                extent = index(var.size)
                name, stop = values.name(var), self._text(extent)
                yield from self._with_definitions(*self._pragmas(statement))
                stop = stop if stop.isalnum() else f"({stop})"
                head = f"for ({values.type(extent)} {name} = 0; {name} < {stop}; ++{name}) "
                yield from self._braced(head, body)
            case If(condition, body, otherwise):
                test = self._text(condition)
                yield from self._with_definitions()
                yield from self._braced(f"if ({test}) ", body)
                if otherwise:
                    yield from self._braced("else ", otherwise)
            case While(condition, body):
                test = self._text(condition)
                first = self._with_definitions(f"if (!({test})) break;")
                yield from self._braced("while (true) ", body, *first)
            case Let(var, value):
                kind, text = values.type(var), self._text(value)
                yield from self._with_definitions(f"const {kind} {values.name(var)} = ({kind})({text});")
            case Store():
                yield from self._store(statement)

    def _pragmas(self, loop: For) -> list[str]:
        return []

    def _scoped(self, body: Block, alone: bool, *first: str) -> Iterator[str]:
        if alone:
            yield from (*first, *self.block(body))
        else:
            yield from self._braced("", body, *first)

    def _braced(self, head: str, body: Block, *first: str) -> Iterator[str]:
        yield from (f"{head}{{", *(f"  {line}" for line in (*first, *self.block(body))), "}")

    def _text(self, expr: Expr) -> str:
        self.values.begin([expr])
        return bare(self.values.text(expr))

    def _with_definitions(self, *lines: str) -> list[str]:
        found, self.values.lines = [*self.values.lines, *lines], []
        return found

    def _store(self, store: Store) -> list[str]:
        values = self.values
        targets = [target for target in store.targets if isinstance(target, Access)]
        values.begin([*store.values, *(arg for target in targets for arg in target.args)])
        results = [values.text(value) for value in store.values]
        read = {x.array for x in loops.accesses((Store((), store.values),))}
        if len(targets) > 1 and any(t.array in read or loops.buffer_of(t).scope == "global" for t in targets):
            results = [values.define(values.type(value), text) for value, text in zip(store.values, results)]
        lines = []
        for target, result in zip(targets, results):
            test = "" if target.predicate is TRUE else f"if ({bare(values.text(target.predicate))}) "
            lines.append(f"{test}{bare(values.element(target))} = {bare(result)};")
        return self._with_definitions(*lines)
