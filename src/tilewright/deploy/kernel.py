"""A single kernel as a program with its tensors' names and shapes. On a CPU its sizes may stay open."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

from tilewright.assemble.constants import plain_bytes
from tilewright.assemble.cpu_host import CpuHost
from tilewright.codegen import CpuCode, compile_object, emit_entry, standalone
from tilewright.codegen.blocks import BLOCK_FUNCTIONS
from tilewright.deploy.fixed_sizes import fixed_sizes, program_at
from tilewright.driver import Shapes
from tilewright.errors import OpenInputsError
from tilewright.graph.graph import Value
from tilewright.ir.expr import op
from tilewright.ir.index import Index, Size, Var, index, name_of, symbols
from tilewright.ir.loops import Block, Call, Fail, Function, Let, Statement, Store, byte_buffer, when
from tilewright.ir.node import Expr
from tilewright.ir.stage import Kernel, Tensor
from tilewright.runtime import Program, TensorSpec, allocate
from tilewright.runtime.gpu import GpuProgram
from tilewright.schedule import Plan
from tilewright.target import Cpu, Device


def kernel_program(plan: Plan, device: Device, shapes: Shapes | None) -> Program | GpuProgram:
    kernel = plan.kernel
    if kernel.sizes and isinstance(device, Cpu) and not shapes:
        return _with_open_sizes(plan, device)
    sizes = fixed_sizes(kernel, shapes, "a GPU's kernel, or one given input_shapes, must have fixed sizes")
    return program_at(sizes, plan, standalone(plan, device, cache=True))


def _with_open_sizes(plan: Plan, cpu: Cpu) -> Program:
    kernel, code = plan.kernel, CpuCode(plan, cpu, cache=True)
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
    body += host.reserve_scratch(code.code.scratch_bytes)
    body.append(Call(code.object[0], (*map(host.start, (*inputs, *outputs, code)), *code.function.sizes)))
    body += (x for k, y in enumerate(outputs, len(inputs)) for x in host.hand_over(k, y))

    entry = Function((byte_buffer("constants"), host.arena, *host.given.values()), (), tuple(body))
    texts = emit_entry(entry, host.views), BLOCK_FUNCTIONS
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
        scratch_bytes=scratch if isinstance(scratch := code.code.scratch_bytes, int) else 0,
        failures=tuple(failures),
        threads=cpu.threads,
        blocks=host.blocks,
    )


def _labels(values: Sequence[Value]) -> dict[Index, str]:
    """A name for each open size. Two symbols that share theirs are still two sizes."""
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
    for var in (var for var in kernel.sizes if var in unknown):
        tensors: Sequence[Tensor] = (*kernel.inputs, *kernel.outputs)
        holders = tuple(t.name for t in tensors if var in symbols(*t.shape))
        raise OpenInputsError(f"no input's shape gives the size {var.name!r}.", shapes=holders[:1])
