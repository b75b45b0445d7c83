"""Each scalar operation as LLVM instructions, on scalars or on vectors. `ir/expr.py` gives the meanings."""

from tilewright.codegen.builder import Builder, LlvmValue, literal, type_name, type_suffix
from tilewright.ir.expr import FLOATS, itemsize

_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {
    **{"abs": "fabs", "sqrt": "sqrt", "fma": "fmuladd"},
    **{"floor": "floor", "ceil": "ceil", "round": "nearbyint"},
}


def operate(b: Builder, name: str, *operands: LlvmValue) -> LlvmValue:
    lanes = max(v.lanes for v in operands)
    if name == "select":
        test, x, y = operands[0], b.splat(operands[1], lanes), b.splat(operands[2], lanes)
        return b.pure(f"select {test}, {x}, {y}", x.dtype, lanes, test, x, y)
    if name == "mux":
        result = operands[-1]
        for number, option in enumerate(operands[1:-1]):
            chosen = operate(b, "eq", operands[0], literal(number, "int64"))
            result = operate(b, "select", chosen, option, result)
        return result
    if operands[0].dtype in FLOATS and name in ("min", "max"):
        return _float_extreme(b, name, *operands)
    args = [b.splat(v, lanes) for v in operands]
    return (_on_floats if args[0].dtype in FLOATS else _on_integers)(b, name, *args)


def binary(b: Builder, instruction: str, x: LlvmValue, y: LlvmValue, dtype: str = "") -> LlvmValue:
    lanes = max(x.lanes, y.lanes)
    x, y = b.splat(x, lanes), b.splat(y, lanes)
    return b.pure(f"{instruction} {x}, {y.name}", dtype or x.dtype, lanes, x, y)


def convert(b: Builder, x: LlvmValue, dtype: str) -> LlvmValue:
    return b.resize(_convert(b, b.widen(x, "poison"), dtype), x.lanes)


def _convert(b: Builder, x: LlvmValue, dtype: str) -> LlvmValue:
    source = x.dtype
    if "float16" in (source, dtype):
        return _convert_fp16(b, x, dtype)
    if dtype == "bool":
        return operate(b, "ne", x, literal(0, source))
    if source in FLOATS and dtype not in FLOATS:
        suffixes = f"{type_suffix(dtype, x.lanes)}.{type_suffix(source, x.lanes)}"
        return b.call(f"llvm.fpto{_sign(dtype)}i.sat.{suffixes}", dtype, x.lanes, x)
    if dtype in FLOATS and source not in FLOATS:
        return reinterpret(b, f"{_sign(source)}itofp", x, dtype)
    if source != "bool" and itemsize(source) == itemsize(dtype):
        return x._replace(dtype=dtype)
    widens = source == "bool" or itemsize(source) < itemsize(dtype)
    if source in FLOATS:
        return reinterpret(b, "fpext" if widens else "fptrunc", x, dtype)
    extension = "sext" if _sign(source) == "s" else "zext"
    return reinterpret(b, extension if widens else "trunc", x, dtype)


def reinterpret(b: Builder, instruction: str, x: LlvmValue, dtype: str) -> LlvmValue:
    return b.pure(f"{instruction} {x} to {type_name(dtype, x.lanes)}", dtype, x.lanes, x)


def _convert_fp16(b: Builder, x: LlvmValue, dtype: str) -> LlvmValue:
    """Between float32 and the bits of a float16, on a CPU that has an instruction for it."""
    half = f"<{x.lanes} x half>" if x.lanes else "half"
    first, second = ("fptrunc", "bitcast") if dtype == "float16" else ("bitcast", "fpext")
    middle = b.pure(f"{first} {x} to {half}", "float16", x.lanes, x)
    return b.pure(f"{second} {half} {middle.name} to {type_name(dtype, x.lanes)}", dtype, x.lanes, middle)


def _sign(dtype: str) -> str:
    return "s" if dtype.startswith("int") else "u"


def _float_extreme(b: Builder, name: str, x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """`x < y ? x : y` is one instruction, and gives y if either is NaN. So only x needs a test."""
    if not y.name.startswith("%"):
        x, y = y, x
    wins = operate(b, "lt", x, y) if name == "min" else operate(b, "lt", y, x)
    best = operate(b, "select", wins, x, y)
    return operate(b, "select", operate(b, "ne", x, x), x, best)


def _on_floats(b: Builder, name: str, x: LlvmValue, *rest: LlvmValue) -> LlvmValue:
    if name in _FLOAT:
        return binary(b, _FLOAT[name], x, rest[0])
    if name in _FLOAT_TESTS:
        if x.lanes and name in ("lt", "le") and "simd128" in b.module.features:
            # Unfenced, LLVM takes a choice of the lesser for an instruction that treats NaN otherwise.
            x = b.call(f"llvm.arithmetic.fence.{type_suffix(x.dtype, x.lanes)}", x.dtype, x.lanes, x)
        return binary(b, f"fcmp {_FLOAT_TESTS[name]}", x, rest[0], "bool")
    if name == "neg":
        return b.pure(f"fneg {x}", x.dtype, x.lanes, x)
    if (name, x.dtype) == ("fma", "float32") and "relaxed-simd" in b.module.features:
        return _relaxed_multiply_add(b, x, *rest)
    if name in _INTRINSICS:
        return b.call(f"llvm.{_INTRINSICS[name]}.{type_suffix(x.dtype, x.lanes)}", x.dtype, x.lanes, x, *rest)
    # The rest (fmod, and every float64 function) call the C library, a lane at a time.
    function = f"{name}f" if x.dtype == "float32" else name
    if not x.lanes:
        return b.call(function, x.dtype, 0, x, *rest)
    result = LlvmValue("poison", x.dtype, x.lanes)
    for lane in range(x.lanes):
        scalars = [b.pure(f"extractelement {v}, i64 {lane}", v.dtype, 0, v) for v in (x, *rest)]
        one = b.call(function, x.dtype, 0, *scalars)
        result = b.pure(f"insertelement {result}, {one}, i64 {lane}", x.dtype, x.lanes, result, one)
    return result


def _relaxed_multiply_add(b: Builder, *operands: LlvmValue) -> LlvmValue:
    """WebAssembly has it only for four lanes. A scalar takes that too, so that all lanes round alike."""
    lanes = operands[0].lanes
    whole = [b.resize(v, max(b.widen(v).lanes, 4)) if lanes else b.splat(v, 4) for v in operands]

    def shuffled(x: LlvmValue, y: LlvmValue, picks: range) -> LlvmValue:
        listed = ", ".join(f"i32 {n}" for n in picks)
        return b.pure(f"shufflevector {x}, {y}, <{len(picks)} x i32> <{listed}>", x.dtype, len(picks), x, y)

    def part(start: int, count: int) -> LlvmValue:
        if count > 4:
            return shuffled(part(start, count // 2), part(start + count // 2, count // 2), range(count))
        fours = (shuffled(v, v, range(start, start + 4)) for v in whole)
        return b.call("llvm.wasm.relaxed.madd.v4f32", "float32", 4, *fours)

    found = part(0, whole[0].lanes)
    return (
        b.resize(found, lanes) if lanes else b.pure(f"extractelement {found}, i64 0", found.dtype, 0, found)
    )


def _on_integers(b: Builder, name: str, x: LlvmValue, *rest: LlvmValue) -> LlvmValue:
    sign, zero = _sign(x.dtype), literal(0, x.dtype)
    match name:
        case "lt" | "le" | "eq" | "ne":
            return binary(b, f"icmp {sign if name in ('lt', 'le') else ''}{name}", x, rest[0], "bool")
        case "min" | "max":
            return b.call(f"llvm.{sign}{name}.{type_suffix(x.dtype, x.lanes)}", x.dtype, x.lanes, x, rest[0])
        case "not":
            return binary(b, "xor", x, literal(-1, x.dtype))
        case "neg":
            return operate(b, "sub", zero, x)
        case "abs":
            return operate(b, "select", operate(b, "lt", x, zero), operate(b, "sub", zero, x), x)
        case "div" | "mod":
            return _floor_divide(b, name, x, rest[0])
        case "shr":
            return binary(b, "ashr" if sign == "s" else "lshr", x, rest[0])
    return binary(b, name, x, rest[0])


def _floor_divide(b: Builder, name: str, x: LlvmValue, y: LlvmValue) -> LlvmValue:
    """The hardware traps on a divisor of 0, and on the least integer over -1, so neither reaches it."""
    sign, zero, one = _sign(x.dtype), literal(0, x.dtype), literal(1, x.dtype)
    by_zero = operate(b, "eq", y, zero)
    by_minus_one = operate(b, "eq", y, literal(-1, x.dtype)) if sign == "s" else literal(False, "bool")
    safe = operate(b, "select", operate(b, "or", by_zero, by_minus_one), one, y)
    rest = binary(b, f"{sign}rem", x, safe)
    unlike = operate(b, "ne", operate(b, "lt", rest, zero), operate(b, "lt", safe, zero))
    overshot = operate(b, "and", operate(b, "ne", rest, zero), unlike)
    if name == "mod":
        return operate(b, "select", overshot, operate(b, "add", rest, safe), rest)
    quotient = operate(b, "sub", binary(b, f"{sign}div", x, safe), convert(b, overshot, x.dtype))
    quotient = operate(b, "select", by_minus_one, operate(b, "neg", x), quotient)
    return operate(b, "select", by_zero, zero, quotient)
