"""A single kernel as a program with its tensors' names and shapes. On a CPU its shapes may stay dynamic."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias, cast

from tilewright.codegen import CpuCode, compile_object, emit_entry
from tilewright.codegen.entry import block_functions
from tilewright.errors import OpenInputsError
from tilewright.graph.graph import Value
from tilewright.ir.expr import op
from tilewright.ir.index import Index, Size, Var, index, name_of, symbols
from tilewright.ir.loops import Block, Call, Fail, Let, LoopFunction, Statement, Store, flat_buffer, when
from tilewright.ir.node import Expr
from tilewright.ir.stage import Kernel, Tensor
from tilewright.kernels.function import (
    Function,
    check_not_negative,
    code_of,
    find_sizes,
    given_shapes,
    program_at,
)
from tilewright.link.calls import plain_bytes
from tilewright.link.cpu import CpuHost
from tilewright.runtime import Program, TensorSpec, allocate
from tilewright.runtime.feeds import Shapes
from tilewright.runtime.model import AnyProgram
from tilewright.schedule import Plan, Schedule
from tilewright.target import Cpu, Device

KernelSource: TypeAlias = Schedule | list[Tensor] | tuple[Tensor, ...]  # what `build` takes


def fixed_sizes(kernel: Kernel, shapes: Shapes | None, reason: str) -> dict[Var, int]:
    """The value of each symbolic dimension. `shapes` may name outputs, since one can appear only there."""
    given = given_shapes((*kernel.outputs, *kernel.inputs), shapes, "tensor", "whole numbers")
    settled = {var for tensor in given for var in symbols(*tensor.shape)}
    for var in kernel.sizes:
        if var not in settled:
            raise _needs_shape(kernel, var, f"{reason}, but {var.name!r} is symbolic.")
    sizes = find_sizes(kernel, given)
    check_not_negative(kernel, sizes)
    return sizes


def kernel_program(function: Function, device: Device, shapes: Shapes | None) -> AnyProgram:
    plan, code = function.schedule.plan, code_of(function)
    if plan.kernel.sizes and device.kind == "cpu" and not shapes:
        return _with_dynamic_shapes(plan, cast(CpuCode, code), device)
    reason = "a GPU's kernel, or one given input_shapes, must have fixed sizes"
    return program_at(function, fixed_sizes(plan.kernel, shapes, reason))


def _with_dynamic_shapes(plan: Plan, code: CpuCode, cpu: Cpu) -> Program:
    """Its entry works out each symbol from the inputs' shapes, checks them, and calls the kernel."""
    kernel = plan.kernel
    inputs, outputs = (
        [Value(plan.names[t], t.shape, t.dtype) for t in side] for side in (kernel.inputs, kernel.outputs)
    )
    nbytes: dict[Hashable, Size] = {y: plain_bytes(y) for y in outputs if symbols(*y.shape)}
    nbytes[code] = code.code.workspace_bytes
    host = CpuHost([*inputs, *outputs], nbytes, [[*nbytes]], {}, roomy=0)
    labels, failures = _labels([*inputs, *outputs]), list[str]()

    def require(condition: Expr, message: str) -> Block:
        failures.append(message)
        return when(condition, tuple, lambda: (Fail(len(failures)),))

    extents = dict.fromkeys(n for x in inputs for n in x.shape if isinstance(n, Index))
    given = {n: Var("given", least=0) for n in extents}
    found = [n for y in outputs for n in y.shape if isinstance(n, Index)]
    body: list[Statement] = [Let(var, host.size_entry(k)) for k, var in enumerate(given.values())]
    for var, formula in _solved(kernel, given):
        body += (*require(op("lt", index(0), formula), f"{var.name} must be at least 1."), Let(var, formula))
    for n, var in given.items():
        body += require(op("eq", n, var), f"the size {labels[n]!r} does not agree with the other sizes.")
    for k, n in enumerate(found, len(given)):
        body += require(op("le", index(0), n), f"the inputs are too small: {labels[n]} would be negative.")
        body.append(Store((host.size_entry(k),), (n,)))
    body += (x for item in nbytes for x in host.reserve(item))
    scratch = code.code.scratch_bytes
    body += host.reserve_scratch(scratch)
    body.append(Call(code.object[0], (*map(host.start, (*inputs, *outputs, code)), *code.function.sizes)))
    body += (x for k, y in enumerate(outputs, len(inputs)) for x in host.hand_over(k, y))

    entry = LoopFunction((flat_buffer("constants"), host.arena, *host.given.values()), (), tuple(body))
    texts = emit_entry(entry, host.views), block_functions(cpu.triple)
    specs = [
        TensorSpec(x.name, tuple(n if isinstance(n, int) else labels[n] for n in x.shape), x.dtype)
        for x in (*inputs, *outputs)
    ]
    return Program(
        triple=cpu.triple,
        features=cpu.required_features,
        objects=(code.object[1], *(compile_object(text, cpu) for text in texts)),
        inputs=tuple(specs[: len(inputs)]),
        outputs=tuple(specs[len(inputs) :]),
        constants=allocate(0),
        arena_bytes=host.arena_bytes,
        scratch_bytes=scratch if isinstance(scratch, int) else 0,
        failures=tuple(failures),
        threads=cpu.threads,
        blocks=host.blocks,
    )


def _labels(values: Sequence[Value]) -> dict[Index, str]:
    """A distinct name for each symbolic dimension, even if two symbols have the same one."""
    labels: dict[Index, str] = {}
    for n in dict.fromkeys(n for value in values for n in value.shape if isinstance(n, Index)):
        label = name_of(n)
        while label in labels.values():
            label += "'"
        labels[n] = label
    return labels


def _solved(kernel: Kernel, given: Mapping[Index, Var]) -> Iterator[tuple[Var, Index]]:
    """Each symbol, as a formula of the sizes that the caller gives and of the symbols before it."""
    unknown = set(kernel.sizes)
    for _ in kernel.sizes:  # a round finds at least one more, if any can be found
        for extent, value in given.items():
            match [(atom, scale) for atom, scale in extent.terms.items() if atom.free & unknown]:
                case [(Var() as var, scale)]:
                    unknown.remove(var)
                    rest = value - (extent - var * scale)
                    yield var, index(rest // scale if scale > 0 else (0 - rest) // -scale)
    for var in kernel.sizes:
        if var in unknown:
            raise _needs_shape(kernel, var, f"no input's shape gives the size {var.name!r}.")


def _needs_shape(kernel: Kernel, var: Var, message: str) -> OpenInputsError:
    """It names the first tensor whose shape would settle the dimension."""
    holders = [t.name for t in (*kernel.inputs, *kernel.outputs) if var in symbols(*t.shape)]
    return OpenInputsError(message, shapes=tuple(holders[:1]))
