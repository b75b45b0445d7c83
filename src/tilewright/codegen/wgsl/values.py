"""Expressions as WGSL. Each gets a name, so no operand needs brackets and none is computed twice."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce

from tilewright.codegen.c.values import identifier
from tilewright.codegen.wgsl import arithmetic as wgsl
from tilewright.codegen.wgsl.legalise import is_narrow
from tilewright.codegen.wgsl.memory import Memory
from tilewright.ir.expr import FALSE, TRUE, Array, Lane, Op, Pack, bytes_of, const, op, value_of
from tilewright.ir.index import Clamped, Compound, Index, Var, known
from tilewright.ir.loops import Access, Buffer, buffer_of
from tilewright.ir.node import Expr
from tilewright.lower.gpu.shared import total_bytes


class WgslValues:
    """`lines` collects the definitions that the names so far rely on."""

    def __init__(self, memories: Mapping[Buffer, Memory], starts: Mapping[Buffer, int]) -> None:
        self._memories, self._starts = memories, starts
        self.lines: list[str] = []
        self.indices: dict[Index, str] = {}  # as an i32, for the rest of the scope
        self._values: dict[Expr, str] = {}  # for one statement
        self._named: dict[Var | Array, str] = {}
        self._counts: Counter[str] = Counter()

    def name(self, thing: Var | Array) -> str:
        if thing not in self._named:
            self._named[thing] = self._fresh(identifier(thing.name))
        return self._named[thing]

    def end_statement(self) -> list[str]:
        """The definitions. What was read from memory is forgotten, since the statement may change it."""
        if any(isinstance(x, Access) for x in self._values):
            self.indices = {x: name for x, name in self.indices.items() if not x.reads}
        found, self.lines, self._values = self.lines, [], {}
        return found

    def text(self, expr: Expr) -> str:
        """In the form of its type, so an index is a pair of words."""
        if (number := value_of(expr)) is not None:
            return wgsl.literal(number, expr.dtype)
        if expr not in self._values:
            self._values[expr] = self.define(self._compute(expr))
        return self._values[expr]

    def narrow(self, expr: Expr) -> str:
        """An int64 that is known to fit, as an i32."""
        if not isinstance(expr, Index) or not _is_plain(expr):
            return self.define(f"bitcast<i32>({self.text(expr)}.x)")
        if isinstance(expr, Var):
            return self.name(expr)
        if not expr.terms:
            return wgsl.literal(expr.offset, "int32")
        if expr not in self.indices:
            self.indices[expr] = self.define(self._index(expr))
        return self.indices[expr]

    def store(self, target: Access, value: Expr) -> str:
        """The statement. It only uses names, so all of a store's can follow all of its reads."""
        if _is_void(target):
            return ""
        buffer, offset = buffer_of(target), self.narrow(target.indices[0])
        if memory := self._memories.get(buffer):
            at, bit = memory.place(offset, buffer.dtype, self._starts.get(buffer, 0))
            text = " ".join(memory.write(at, bit, target.dtype, self._at_run_time([value])[0]))
        else:
            text = f"{self.name(buffer)}[{offset}] = {self.text(value)};"
        return text if target.predicate is TRUE else f"if ({self.text(target.predicate)}) {{ {text} }}"

    def _read(self, access: Access) -> str:
        buffer, zero = buffer_of(access), f"{wgsl.type_of(access.dtype)}()"
        if _is_void(access):
            return zero
        offset, test = self.narrow(access.indices[0]), self.text(access.predicate)
        if access.predicate is not TRUE:
            offset = self.define(f"select(0i, {offset}, {test})")
        if memory := self._memories.get(buffer):
            value = memory.read(
                *memory.place(offset, buffer.dtype, self._starts.get(buffer, 0)), access.dtype
            )
        else:
            value = f"{self.name(buffer)}[{offset}]"
        return value if access.predicate is TRUE else f"select({zero}, {value}, {test})"

    def _compute(self, expr: Expr) -> str:
        match expr:
            case Access():
                return self._read(expr)
            case Index():
                return f"tw_i64({self.narrow(expr)})" if _is_plain(expr) else self._wide(expr)
            case Op(name="lt" | "le" | "eq" | "ne") if all(map(_is_plain, expr.args)):
                return wgsl.operate(expr.name, "int32", [*map(self.narrow, expr.args)])
            case Op(name="cast", args=(value,)) if _is_plain(value) and value_of(value) is None:
                return wgsl.convert(self.narrow(value), "int32", expr.dtype)
            case Op(name="mux", args=(which, *options, otherwise)):
                text = self.text(otherwise)
                for number, option in enumerate(options):
                    test = self.text(op("eq", which, const(number, which.dtype)))
                    text = self.define(f"select({text}, {self.text(option)}, {test})")
                return text
        args, last = self._at_run_time(expr.args), expr.args[-1].dtype
        match expr:
            case Lane():
                return wgsl.lane(args[0], last, expr.number)
            case Pack():
                return wgsl.pack(expr.dtype, args)
            case Op(name="cast"):
                return wgsl.convert(args[0], last, expr.dtype)
            case Op(name="bitcast"):
                return wgsl.from_bits(wgsl.to_bits(args[0], last), expr.dtype)
        assert isinstance(expr, Op)
        return wgsl.operate(expr.name, last, args)

    def _at_run_time(self, args: Sequence[Expr]) -> list[str]:
        """Arithmetic on literals alone would be an error if it overflowed. On names it is not."""
        are_literals = all(value_of(x) is not None for x in args)
        return [self.define(self.text(x)) if are_literals else self.text(x) for x in args]

    def _index(self, expr: Index) -> str:
        if not isinstance(expr, Compound):
            terms = [self.narrow(x) if n == 1 else f"{self.narrow(x)} * {n}" for x, n in expr.terms.items()]
            return " + ".join([*terms, str(expr.offset)] if expr.offset else terms)
        parts, divisor = [self.narrow(part) for part in expr.parts], expr.parts[-1].constant
        if expr.kind == "mul":
            return " * ".join(parts)
        if divisor and expr.kind in ("div", "mod"):
            divides = expr.kind == "div"
            if divisor.bit_count() == 1:
                return (
                    f"{parts[0]} >> {divisor.bit_length() - 1}u" if divides else f"{parts[0]} & {divisor - 1}"
                )
            if expr.parts[0].range[0] >= 0:
                return f"i32(u32({parts[0]}) {'/' if divides else '%'} {divisor}u)"
        return wgsl.operate(expr.kind, "int32", parts)

    def _wide(self, expr: Index) -> str:
        def folded(name: str, *texts: str) -> str:
            return reduce(lambda a, b: self.define(wgsl.operate(name, "int64", [a, b])), texts)

        if isinstance(expr, Clamped):
            inside = folded("min", self.text(expr.args[0]), self.text(expr.extent - 1))
            return folded("max", inside, wgsl.literal(0, "int64"))
        if isinstance(expr, Compound):
            return folded(expr.kind, *map(self.text, expr.parts))
        terms = [folded("mul", self.text(x), wgsl.literal(n, "int64")) for x, n in expr.terms.items()]
        return folded("add", *terms, wgsl.literal(expr.offset, "int64"))

    def define(self, text: str) -> str:
        name = self._fresh("t")
        self.lines.append(f"let {name} = {text};")
        return name

    def _fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem] - 1}"


def _is_plain(expr: Expr) -> bool:
    """Whether it is an index that 32-bit arithmetic gives."""
    if not isinstance(expr, Index) or isinstance(expr, Clamped) or not is_narrow(expr):
        return False
    numbers = (expr.offset, *expr.terms.values())
    return all(abs(n) < 2**31 for n in numbers) and all(
        isinstance(x, Index) and is_narrow(x) for x in expr.args
    )


def _is_void(access: Access) -> bool:
    """Whether it never happens. A constant offset outside an array is an error, even in dead code."""
    buffer, offset = buffer_of(access), access.indices[0].constant
    if access.predicate is FALSE:
        return True
    if offset is None or buffer.scope == "global":
        return offset is not None and offset < 0
    nbytes = total_bytes(buffer) if buffer.scope == "shared" else known(buffer.nbytes)
    return not 0 <= offset * bytes_of(buffer.dtype) < nbytes
