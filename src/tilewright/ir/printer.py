"""Expressions, stages and loops as readable text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from tilewright.ir import loops
from tilewright.ir.expr import TRUE, Array, Const, Hole, Lane, Load, Op, Pack, value_of
from tilewright.ir.index import Clamped, Compound, Index, Size, Var, index
from tilewright.ir.loops import Access, Address, Block, LoopFunction
from tilewright.ir.node import Expr, walk
from tilewright.ir.stage import Kernel, Reducer, Stage

Names: TypeAlias = Mapping[Expr | Array, str]

_INFIX = {
    **{"or": ("|", 2), "xor": ("^", 3), "and": ("&", 4), "add": ("+", 5), "sub": ("-", 5)},
    **{"lt": ("<", 1), "le": ("<=", 1), "eq": ("==", 1), "ne": ("!=", 1)},
    **{"mul": ("*", 6), "div": ("//", 6), "mod": ("%", 6)},
}


def format_expr(expr: Expr, names: Names | None = None, binding: int = 0) -> str:
    """The expression, in brackets if it binds less tightly than `binding`."""
    if names and expr in names:
        return names[expr]
    listed = partial(_listed, names=names)
    match expr:
        case Var() | Hole():
            return _name(expr.name)
        case Const():
            return f"{expr.value:.9g}" if isinstance(expr.value, float) else str(expr.value)
        case Load():
            outside = f" or {format_expr(expr.outside)}" if value_of(expr.outside) else ""
            return f"{(names or {}).get(expr.array) or _name(expr.array.name)}[{listed(expr.args)}{outside}]"
        case Access():
            when = "" if expr.predicate is TRUE else f" if {format_expr(expr.predicate, names)}"
            run = "" if expr.dtype == expr.array.dtype else f" as {expr.dtype}"
            return f"{_name(expr.array.name)}[{listed(expr.indices)}{run}{when}]"
        case Lane():
            return f"{format_expr(expr.args[0], names)}.{expr.number}"
        case Address():
            return f"&{listed(expr.args)}"
        case Pack():
            return f"<{listed(expr.args)}>"
        case Clamped():
            return f"clamp({listed(expr.args)})"
        case Op() | Compound():
            name = expr.name if isinstance(expr, Op) else expr.kind
            if name not in _INFIX:
                return f"{expr.dtype if name == 'cast' else name}({listed(expr.args)})"
            symbol, level = _INFIX[name]
            if name == "div" and "float" in expr.dtype:
                symbol = "/"
            parts = [format_expr(arg, names, level + 1 if i else level) for i, arg in enumerate(expr.args)]
            text = f" {symbol} ".join(parts)
        case _:
            assert isinstance(expr, Index)
            parts = [
                format_expr(atom, names, 5) if c == 1 else f"{c} * {format_expr(atom, names, 7)}"
                for atom, c in expr.terms.items()
            ]
            level = 5 if parts else 9
            if expr.offset or not parts:
                parts.append(str(expr.offset))
            text = " + ".join(parts).replace("+ -1 * ", "- ").replace("+ -", "- ")
    return f"({text})" if level < binding else text


def format_stages(stages: Iterable[Stage], given: Names | None = None) -> str:
    """`given` replaces the names of tensors and variables."""
    lines = []
    for stage in stages:
        body, names = _shared(stage.formulas, given)
        where = f" where {format_expr(stage.needed, given)}" if stage.is_conditional else ""
        lines.append(f"for {_ranges(stage.axes, names) or 'one element'}{where}:")
        if reduction := stage.reduction:
            terms = f"{_listed(reduction.terms, names)} for {_ranges(reduction.axes, names)}"
            body.append(f"{_listed(reduction.totals, names)} = {_reducer(reduction.reducer)}({terms})")
        point = _listed(stage.axes, names)
        for tensor, value in zip(stage.outputs, stage.values):
            body.append(f"{names.get(tensor) or _name(tensor.name)}[{point}] = {format_expr(value, names)}")
        lines += [f"  {line}" for line in body]
        if procedure := stage.procedure:
            lines += _suite(f"then for {_ranges(procedure.tasks) or 'one task'}", procedure.body)
    return "\n".join(lines)


def describe_kernel(kernel: Kernel) -> str:
    """The kernel on one line, with none of the user's names.

    Tuning records are kept under this text, so a change to how stages print needs a migration.
    """
    names: dict[Expr | Array, str] = {var: f"n{i}" for i, var in enumerate(kernel.sizes)}
    tensors = (*kernel.inputs, *(tensor for stage in kernel.stages for tensor in stage.outputs))
    names.update((tensor, f"x{i}") for i, tensor in enumerate(tensors))
    for stage in kernel.stages:
        names.update((axis, f"i{i}") for i, axis in enumerate(stage.axes))
        names.update((axis, f"k{i}") for i, axis in enumerate(stage.reduce_axes) if axis not in names)
    inputs = [f"{t.dtype}[{','.join(format_expr(index(n), names) for n in t.shape)}]" for t in kernel.inputs]
    body = " ".join(format_stages(kernel.stages, names).split())
    return f"kernel({', '.join(inputs)}) -> {', '.join(names[t] for t in kernel.outputs)}: {body}"


def format_shape(shape: Sequence[Size]) -> str:
    """As one word: 1x3x8, or [batch,3,8] where an x would run into a name."""
    sizes = [str(n).replace(" ", "") for n in shape]
    return "x".join(sizes) if all(map(str.isdigit, sizes)) else f"[{','.join(sizes)}]"


def format_function(function: LoopFunction) -> str:
    arguments = [*map(_declaration, function.buffers), *map(format_expr, function.sizes)]
    return "\n".join(_suite(f"function({', '.join(arguments)})", function.body))


def _listed(exprs: Iterable[Expr], names: Names | None = None) -> str:
    return ", ".join(format_expr(expr, names) for expr in exprs)


def _reducer(reducer: Reducer) -> str:
    if reducer.is_sum:
        return "sum"
    return f"reduce[{_listed(reducer.merged)} from {_listed(reducer.identity)}]"


def _name(name: str) -> str:
    if "+" in name and name.replace("+", "_").replace(".", "_").isidentifier():
        return name.replace("+", "_")  # a fused loop
    return name if name.replace(".", "_").isidentifier() else repr(name)


def _ranges(axes: Sequence[Var], names: Names | None = None) -> str:
    return ", ".join(f"{format_expr(axis, names)} < {format_expr(index(axis.size), names)}" for axis in axes)


def _declaration(array: Array) -> str:
    return f"{_name(array.name)}: {array.dtype}[{', '.join(map(str, array.shape))}]"


def _shared(roots: Sequence[Expr], given: Names | None = None) -> tuple[list[str], Names]:
    """A `let` for each common subexpression, which keeps the text as small as the DAG."""
    uses = Counter(arg for expr in walk(roots) for arg in expr.args)
    lines: list[str] = []
    names = dict(given or {})
    seen: set[Expr] = set()

    def visit(expr: Expr) -> None:
        if expr not in seen:
            seen.add(expr)
            for arg in expr.args:
                visit(arg)
            if isinstance(expr, Op) and uses[expr] > 1:
                lines.append(f"let t{len(lines)} = {format_expr(expr, names)}")
                names[expr] = f"t{len(lines) - 1}"

    for root in roots:
        visit(root)
    return lines, names


def _suite(head: str, body: Block) -> list[str]:
    return [f"{head}:", *(f"  {line}" for line in _block(body))]


def _block(block: Block) -> Iterator[str]:
    for statement in block:
        match statement:
            case loops.For(var, body, kind, thread):
                marker = "" if kind == "serial" else f"{thread or kind} "
                yield from _suite(f"{marker}for {_ranges([var])}", body)
            case loops.If(condition, body, otherwise):
                yield from _suite(f"if {format_expr(condition)}", body)
                if otherwise:
                    yield from _suite("else", otherwise)
            case loops.While(condition, body):
                yield from _suite(f"while {format_expr(condition)}", body)
            case loops.Let(var, value):
                yield f"let {format_expr(var)} = {format_expr(value)}"
            case loops.Store(targets, values):
                lines, names = _shared([*targets, *values])
                yield from (*lines, f"{_listed(targets, names)} = {_listed(values, names)}")
            case loops.Allocate(buffer, body):
                yield f"allocate {buffer.scope} {_declaration(buffer)}"
                yield from _block(body)
            case loops.Subnormals(flushed, body):
                yield from _suite(f"{'flush' if flushed else 'keep'} subnormals", body)
            case loops.Prefetch(buffer, offset):
                yield f"prefetch {_name(buffer.name)} + {format_expr(offset)}"
            case loops.Call(symbol, arguments):
                yield f"call {symbol}({_listed(arguments)})"
            case loops.Fail(status):
                yield f"fail {status}"
            case loops.CooperativeStage(stage, body, ahead):
                yield from _suite(f"together {_name(stage)}{', ahead' if ahead else ''}", body)
            case loops.Barrier():
                yield "barrier"
            case loops.Combine(totals, _, _, thread):
                yield f"combine {_listed(totals)} along {thread}"
            case loops.MatrixProduct(instruction, accumulators, left, right, axes):
                product = f"{format_expr(left)} * {format_expr(right)} for {_ranges(axes)}"
                yield f"{format_expr(accumulators)}... += {instruction}({product})"
            case loops.Instruction(text, results, operands):
                yield f"{text} {_listed((*results, *operands))}"
