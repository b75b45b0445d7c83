"""A GPU program's script as JavaScript. `runtime/gpu/program.py` defines it, and `webgpu.js` runs it.

An integer or a boolean is a BigInt, and a float a Number.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.runtime.gpu.program import GpuProgram, Script, exchanged

_PREAMBLE = """\
// The host's part of a run. It gives the outputs' dynamic sizes, or else the number of a failure.

const isFloat = (a) => typeof a === "number";
const min = (a, b) => (a < b || a !== a ? a : b), max = (a, b) => (a > b || a !== a ? a : b);
const floored = (a, b) => ((a % b) + b) % b;
const mod = (a, b) => (b === 0n ? 0n : floored(a, b));
const div = (a, b) => (isFloat(a) ? a / b : b === 0n ? 0n : (a - floored(a, b)) / b);
const round = (a) => (Math.abs(a % 1) === 0.5 ? 2 * Math.round(a / 2) : Math.round(a));
const saturated = (a, low, high) => (a <= low ? low : a >= high ? high : BigInt(Math.trunc(a) || 0));
const wrapped = (a, low, high) => floored(a - low, high - low + 1n) + low;
const whole = (a, low, high) => (isFloat(a) ? saturated : wrapped)(a, low, high);
"""
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "pow": "**"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_FORMS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in _INFIX.items()},
    **{name: f"{name}({{}}, {{}})" for name in ("min", "max", "div", "mod")},
    **{name: f"Math.{name}({{}})" for name in ("floor", "ceil", "sqrt", "exp", "log")},
    **{"neg": "-{}", "abs": "max({0}, -{0})", "not": "~{}", "round": "round({})", "cast": "{}"},
    "select": "{} ? {} : {}",
}


def print_script(program: GpuProgram) -> str:
    lines = list(_lines(program.script))
    given = len({n for spec in program.inputs for n in spec.symbolic_dims})
    found = sum(len(spec.symbolic_dims) for spec in program.outputs)
    sizes = [exchanged(k) for k in range(given + found)]
    names = dict.fromkeys([*sizes, *re.findall(r"\bv\d+\b", "\n".join(lines))])
    lines = [f"let [{', '.join(names)}] = given;", *lines, f"return [{', '.join(sizes[given:])}];"]
    body = "".join(f"  {line}\n" for line in lines)
    return f"{_PREAMBLE}\nexport async function script(host, given) {{\n{body}}}\n"


def _lines(script: Script) -> Iterator[str]:
    for statement in script:
        match statement:
            case ["let", name, value]:
                yield f"{name} = {_formula(value)};"
            case ["if" | "while" as keyword, condition, *blocks]:
                for head, block in zip((f"{keyword} ({_formula(condition)})", "else"), blocks):
                    if block or head != "else":
                        yield from (f"{head} {{", *(f"  {line}" for line in _lines(block)), "}")
            case ["fail", status]:
                yield f"return {status};"
            case [action, number, *arguments]:
                yield f"host.{action}({number}, {', '.join(map(_formula, arguments))});"


def _formula(formula: Any) -> str:
    """It can stand as an operand."""
    match formula:
        case str():
            return formula
        case int() | float():
            text = json.dumps(formula) if isinstance(formula, float) else f"{int(formula)}n"
            return f"({text})" if text[0] == "-" else text
        case ["sum", offset, *parts]:
            terms = [f"{_formula(n)} * {_formula(x)}" for n, x in zip(parts[::2], parts[1::2])]
            return f"({' + '.join([*terms, _formula(offset)])})"
        case ["mul", "size", *parts]:
            return f"({' * '.join(map(_formula, parts))})"
        case [name, "size", a, b]:
            second = f"max({_formula(b)}, 1n)" if name in ("div", "mod") else _formula(b)
            return f"{name}({_formula(a)}, {second})"
        case ["read", dtype, buffer, position]:
            array = f"{'Big' if 'int64' in dtype else ''}{dtype.replace('bool', 'uint8').capitalize()}Array"
            element = f"await host.element({array}, {buffer}, {_formula(position)})"
            return _as_type(element if "float" in dtype else f"BigInt({element})", dtype)
        case ["not", "bool", operand]:
            return f"BigInt(!{_formula(operand)})"
    name, dtype, *parts = formula
    return _as_type(_FORMS[name].format(*map(_formula, parts)), dtype)


def _as_type(text: str, dtype: str) -> str:
    if dtype == "bool":
        return f"BigInt(({text}) != 0)"
    if dtype in ("float32", "float64"):
        return f"Math.fround(Number({text}))" if dtype == "float32" else f"Number({text})"
    if np.dtype(dtype).kind not in "iu":
        raise UnsupportedError(
            f"through WebGPU in a browser, a size or a condition cannot be of type {dtype}. "
            "Cast it to float32, or export with no target."
        )
    return f"whole({text}, {np.iinfo(dtype).min}n, {np.iinfo(dtype).max}n)"
