"""Expressions and memory accesses as LLVM values. What depends on a vector loop's variable is a vector."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce

import numpy as np

from tilewright.codegen.arithmetic import binary, convert, operate, reinterpret
from tilewright.codegen.builder import Builder, LlvmValue, literal, type_name, type_suffix
from tilewright.codegen.dots import dot, unzip
from tilewright.ir.expr import TRUE, Array, Const, Op, itemsize
from tilewright.ir.index import Atom, Clamped, Compound, Index, Var, index, is_moving, total
from tilewright.ir.loops import Access
from tilewright.ir.node import Expr, substitute

_ZERO, _ONE = literal(0, "int64"), literal(1, "int64")
_HARMLESS_BYTES = 2048  # the widest vector; a load whose predicate is false reads these instead
_MOST_SCALE = 2**12
_WINDOW = 1024  # bytes: neighbouring loads with one predicate share the choice between the two addresses


def stored_type(dtype: str) -> str:
    return "uint8" if dtype == "bool" else dtype


def _soonest_first(roots: Sequence[Expr]) -> list[Op]:
    """Order each operation right after its last load, which keeps few loaded values live at once."""
    loads, ready = itertools.count(1), dict[Expr, int]()

    def visit(expr: Expr) -> int:
        if expr not in ready:
            if isinstance(expr, Op):
                ready[expr] = max(map(visit, expr.args))
            else:
                ready[expr] = next(loads) if isinstance(expr, Access) else 0
        return ready[expr]

    for root in roots:
        visit(root)
    return sorted((expr for expr in ready if isinstance(expr, Op)), key=ready.__getitem__)


def _is_modest(value: Index) -> bool:
    """Whether it only counts elements that are in memory, a few times over. A hash of an index does not."""
    if isinstance(value, Var | Clamped):
        return True
    if isinstance(value, Compound):
        moving = [part for part in value.parts if is_moving(part)]
        return (value.kind != "mul" or len(moving) < 2) and all(map(_is_modest, value.parts))
    is_small = abs(value.offset) < 2**32 and sum(map(abs, value.terms.values())) <= _MOST_SCALE
    return is_small and all(map(_is_modest, value.terms))


class LlvmValues:
    """Accesses have one index here, the offset in elements."""

    def __init__(self, builder: Builder) -> None:
        self.b = builder
        self.variables: dict[Expr, LlvmValue] = {}
        self.pointers: dict[Array, LlvmValue] = {}
        self.lane: Var | None = None
        self._clock = self._forgotten = 0
        self._written: dict[Array, int] = {}
        self._memo: dict[Expr, LlvmValue] = {}
        self._indices: dict[Hashable, LlvmValue] = {}

    def of(self, exprs: Sequence[Expr]) -> list[LlvmValue]:
        """The values of one statement's expressions."""
        self._memo = {}
        if len(exprs) > 1:
            for expr in _soonest_first(exprs):
                self._value(expr)
        return [self._value(expr) for expr in exprs]

    def forget_loads(self) -> None:
        """Any buffer may have changed."""
        self._clock = self._forgotten = self._clock + 1
        self._written = {}

    def store(self, target: Access, value: LlvmValue) -> None:
        b, lanes = self.b, self._lanes(target)
        value = b.splat(convert(b, value, "uint8") if value.dtype == "bool" else value, lanes or value.lanes)
        pointer, align = self.address(target, value.lanes), itemsize(target.dtype)
        self._clock += 1
        self._written[target.array] = self._clock
        mask = self._value(target.predicate)
        if not (mask.lanes or pointer.lanes):
            b.branch(mask, lambda: b.do(f"store {value}, {pointer}, align {align}"))
            return
        value, pointer, mask = b.widen(value), b.widen(pointer), self._mask(b.splat(mask, value.lanes))
        name = self._masked("scatter" if pointer.lanes else "store", value, pointer)
        b.declare("void", name, value.type, pointer.type, "i32", mask.type)
        b.do(f"call void @{name}({value}, {pointer}, i32 {align}, {mask})")

    def address(self, element: Access, lanes: int = 0, back: int = 0) -> LlvmValue:
        """One pointer if `lanes` elements lie side by side from there, and otherwise a pointer for each.

        It is so many elements `back` from the one that is accessed.
        """
        offset, base = element.indices[0], self.pointers[element.array]
        if offset.reads:
            return self._address(element, lanes, back)
        if (key := (base, element.dtype, lanes, back, self._key(offset))) not in self._indices:
            self._indices[key] = self._address(element, lanes, back)
        return self._indices[key]

    def _address(self, element: Access, lanes: int, back: int) -> LlvmValue:
        offset, kind = element.indices[0], type_name(stored_type(element.dtype))
        varying = self._varying(offset)
        pointer = self.pointers[element.array]
        steps = self._parts({a: c for a, c in offset.terms.items() if a not in varying}, offset.offset - back)
        if lanes and varying != {self.lane: 1}:
            steps.append(self.b.splat(self._value(total(varying.items())), lanes))
        # WebAssembly puts a constant in the instruction only where adding it cannot wrap.
        only_adds = offset.offset >= back and all(c > 0 and a.range[0] >= 0 for a, c in offset.terms.items())
        never_wraps = (
            "nuw " if "simd128" in self.b.module.features and only_adds and element.predicate is TRUE else ""
        )
        for step in steps:
            if step.depth > pointer.depth > 0:
                # Hides how outer loops got here. LLVM's strength reduction spent half a compile on that.
                pointer = self.b.pure(f"freeze {pointer}", "ptr", pointer.lanes, pointer)
            text = f"getelementptr {never_wraps}{kind}, {pointer}, {step}"
            pointer = self.b.pure(text, "ptr", step.lanes, pointer, step)
        return pointer

    def _lanes(self, expr: Expr) -> int:
        return self.variables[self.lane].lanes if self.lane is not None and self.lane in expr.free else 0

    def _value(self, expr: Expr) -> LlvmValue:
        found = self._memo.get(expr)
        if found is None:
            compute = self._index if isinstance(expr, Compound) and not expr.reads else self._compute
            found = self._memo[expr] = compute(expr)
        return found

    def _index(self, expr: Expr) -> LlvmValue:
        """Cached across statements, since with dynamic shapes all those of a microkernel repeat it."""
        if (key := self._key(expr)) not in self._indices:
            self._indices[key] = self._compute(expr)
        return self._indices[key]

    def _key(self, expr: Expr) -> Hashable:
        return expr, self.lane, *map(self.variables.get, expr.free)

    def _counted_on(self, digit: Compound) -> LlvmValue | None:
        """A tile's rows are neighbouring pixels. The first needs a division, and the others count on."""
        b, (value, divisor) = self.b, digit.parts
        if value.offset < 1 or digit.reads or self._lanes(digit):
            return None
        before = (value - 1) // divisor, (value - 1) % divisor
        if not any(self._key(x) in self._indices for x in before):
            return None
        quotient, rest = map(self._value, before)
        rest = binary(b, "add", rest, _ONE)
        carries = operate(b, "eq", rest, self._value(divisor))
        if digit.kind == "div":
            return binary(b, "add", quotient, convert(b, carries, "int64"))
        return operate(b, "select", carries, _ZERO, rest)

    def _compute(self, expr: Expr) -> LlvmValue:
        b = self.b
        match expr:
            case Const():
                return literal(expr.value, expr.dtype)
            case Var():
                return self.variables[expr]
            case Access():
                return self._load(expr)
            case Op(name="select", args=(test, Access() as element, Const() as fill)) if (
                element.predicate is test and not self._lanes(test) and self._is_one_load(element)
            ):  # LLVM would branch round each of these loads
                return self._load(element, np.array(fill.value, fill.dtype).tobytes())
            case Op(name="cast", dtype="int32", args=(Index() as n,)) if n.constant is not None:
                return literal(n.offset, "int32")  # an immediate, which takes no register
            case Op(name="cast"):
                return convert(b, self._value(expr.args[0]), expr.dtype)
            case Op(name="bitcast"):
                return reinterpret(b, "bitcast", self._value(expr.args[0]), expr.dtype)
            case Op(name="word"):
                return self._word(expr.args)
            case Op(name=name) if name.startswith("dot."):
                return dot(b, name.removeprefix("dot."), *map(self._value, expr.args))
            case Op(name=name) if name.startswith("unzip."):
                return unzip(b, int(name.removeprefix("unzip.")), *map(self._value, expr.args))
            case Op():
                return operate(b, expr.name, *map(self._value, expr.args))
            case Clamped():
                last = self._value(expr.extent - 1)
                return operate(b, "max", operate(b, "min", self._value(expr.args[0]), last), _ZERO)
            case Compound(kind="div" | "mod") if (
                expr.parts[1].terms and self._lanes(expr) and _is_modest(expr)
            ):
                return self._divide_as_floats(expr)
            case Compound(kind="div" | "mod") if expr.parts[0].range[0] >= 0:
                if expr.parts[1].terms and (counted := self._counted_on(expr)):
                    return counted
                value, divisor = map(self._value, expr.parts)
                if expr.parts[1].terms:  # hoisted out of an empty loop, it could divide by that extent
                    divisor = operate(b, "max", divisor, _ONE)
                return binary(b, "udiv" if expr.kind == "div" else "urem", value, divisor)
            case Compound():
                return reduce(lambda x, y: operate(b, expr.kind, x, y), map(self._value, expr.parts))
        assert isinstance(expr, Index)
        return reduce(lambda x, y: binary(b, "add", x, y), self._parts(expr.terms, expr.offset) or [_ZERO])

    def _divide_as_floats(self, digit: Compound) -> LlvmValue:
        """Vectors have no integer division, and the floor of a float64 quotient is exact below 2^53."""
        b, (value, divisor) = self.b, map(self._value, digit.parts)
        divisor = operate(b, "max", divisor, _ONE)
        ratio = operate(b, "div", convert(b, value, "float64"), convert(b, divisor, "float64"))
        floor = b.widen(operate(b, "floor", ratio))
        quotient = b.resize(reinterpret(b, "fptosi", floor, "int64"), ratio.lanes)
        return (
            quotient if digit.kind == "div" else binary(b, "sub", value, binary(b, "mul", quotient, divisor))
        )

    def _parts(self, terms: Mapping[Atom, int], constant: int) -> list[LlvmValue]:
        """The addends, outermost first so that partial sums hoist, and the constant last."""
        parts = [
            self._value(atom) if c == 1 else binary(self.b, "mul", self._value(atom), literal(c, "int64"))
            for atom, c in terms.items()
        ]
        parts.sort(key=lambda part: (part.lanes, part.depth))
        return [*parts, literal(constant, "int64")] if constant else parts

    def _load(self, element: Access, fill: bytes = b"\0") -> LlvmValue:
        """A single load whose predicate is false gives copies of `fill`."""
        b, dtype, align = self.b, stored_type(element.dtype), itemsize(element.dtype)
        lanes = self._lanes(element.indices[0])
        if lanes and not self._lanes(element.predicate) and self._is_strided(element):
            return self._load_lanes(element, lanes)
        mask, back = self._value(element.predicate), 0
        if element.predicate is not TRUE and not mask.lanes and self._is_one_load(element):
            back = element.indices[0].offset % (_WINDOW // align)
        pointer = self.address(element, lanes, back)
        if mask.lanes and not lanes:
            mask = self._mask(mask)
            mask = b.call(f"llvm.vector.reduce.or.{type_suffix('bool', mask.lanes)}", "bool", 0, mask)
        loaded = lanes
        if pointer.lanes or mask.lanes:
            pointer, mask = b.widen(pointer), self._mask(b.splat(mask, lanes))
            loaded = mask.lanes
            zeros = LlvmValue("zeroinitializer", dtype, loaded)
            name = self._masked("gather" if pointer.lanes else "load", zeros, pointer)
            b.declare(zeros.type, name, pointer.type, "i32", mask.type, zeros.type)
            text = f"call {zeros.type} @{name}({pointer}, i32 {align}, {mask}, {zeros})"
        else:
            if element.predicate is not TRUE:
                name, spelt = f"@harmless.{fill.hex()}", "".join(f"\\{byte:02X}" for byte in fill)
                length = _WINDOW + _HARMLESS_BYTES
                data = f'[{length} x i8] c"{spelt * (length // len(fill))}"'
                b.module.declarations[f"{name} = private constant {data}, align 64"] = None
                pointer = operate(b, "select", mask, pointer, LlvmValue(name, "ptr"))
                pointer = b.pure(f"getelementptr i8, {pointer}, i64 {back * align}", "ptr", 0, pointer)
            text = f"load {type_name(dtype, lanes)}, {pointer}, align {align}"
        value = b.resize(b.read(text, dtype, loaded, self._version(element.array)), lanes)
        return convert(b, value, "bool") if element.dtype == "bool" else value

    def _word(self, parts: Sequence[Expr]) -> LlvmValue:
        """Narrow integers side by side in 32 bits. A single part is where they all lie in memory."""
        b, (first, *others) = self.b, parts
        if isinstance(first, Access) and not others:
            lanes = self._lanes(first)
            text = f"load {type_name('int32', lanes)}, {self.address(first)}, align 1"
            return b.read(text, "int32", lanes, self._version(first.array))
        word, bits = literal(0, "int32"), 32 // len(parts)
        for step, part in enumerate(parts):
            wide = reinterpret(b, "zext", self._value(part), "int32")
            word = binary(b, "or", word, binary(b, "shl", wide, literal(step * bits, "int32")))
        return word

    def _version(self, array: Array) -> int:
        """Changes whenever the array may have, so that an earlier load is not reused."""
        return self._written.get(array, self._forgotten)

    def _varying(self, offset: Index) -> dict[Atom, int]:
        return {atom: c for atom, c in offset.terms.items() if self.lane in atom.free}

    def _is_one_load(self, element: Access) -> bool:
        return self._varying(element.indices[0]) in ({}, {self.lane: 1})

    def _is_strided(self, element: Access) -> bool:
        varying = self._varying(element.indices[0])
        return list(varying) == [self.lane] and varying != {self.lane: 1}

    def _load_lanes(self, element: Access, lanes: int) -> LlvmValue:
        """At a fixed stride, scalar loads need no vector of addresses, and gathers are slow on many CPUs."""
        assert self.lane is not None
        result = LlvmValue("poison", element.dtype, lanes)
        for lane in range(lanes):
            one = self._value(substitute(element, {self.lane: index(lane)}))
            result = self.b.pure(f"insertelement {result}, {one}, i64 {lane}", one.dtype, lanes, result, one)
        return result

    def _mask(self, mask: LlvmValue) -> LlvmValue:
        """For an intrinsic. WebAssembly's back end aborts if it sees that a long mask is a comparison."""
        b, mask = self.b, self.b.widen(mask)
        if mask.lanes < 32 or "simd128" not in b.module.features:
            return mask
        one = b.pure('call i32 asm "", "=r,0"(i32 1)', "int32", 0)
        return binary(b, "and", mask, b.splat(b.pure(f"trunc {one} to i1", "bool", 0, one), mask.lanes))

    @staticmethod
    def _masked(action: str, value: LlvmValue, pointer: LlvmValue) -> str:
        suffixes = (type_suffix(v.dtype, v.lanes) for v in (value, pointer))
        return f"llvm.masked.{action}.{'.'.join(suffixes)}"
