"""`tilewright inspect`."""

import argparse
import math
from collections.abc import Iterator

from tilewright.assemble import Lowered
from tilewright.cli.files import is_compiled
from tilewright.cli.options import options_of
from tilewright.driver import lower_source
from tilewright.errors import InputError, OpenInputsError, UnsupportedError
from tilewright.frontend import ModelDescription, describe_model, import_model, read_model
from tilewright.ir.expr import DTYPES, TINY
from tilewright.runtime import read_program
from tilewright.runtime.gpu import GpuProgram
from tilewright.target import parse_target


def execute(args: argparse.Namespace) -> None:
    lines = _compiled(args.model) if is_compiled(args) else _form(args) if args.show else _onnx(args)
    for line in lines:
        print(line)


def _onnx(args: argparse.Namespace) -> Iterator[str]:
    model = describe_model(proto := read_model(args.model))
    yield f"ONNX model, opset {model.opset}"
    yield from ("Inputs:", *(f"  {port}" for port in model.inputs))
    yield from ("Outputs:", *(f"  {port}" for port in model.outputs))
    yield from (
        "Operators:",
        *(f"  {count:5}  {repr(name)[1:-1]}" for name, count in model.operators.items()),
    )
    problems = list(_unsupported(model))
    try:
        if not problems:  # only converting a node shows whether its attributes and types are supported
            import_model(proto, args.input_shapes, args.input_values)
            yield "Everything in it is supported."
    except OpenInputsError as error:
        names = ", ".join(map(repr, (*error.values, *error.shapes)))
        yield from (f"It is compiled at first use, for {names}:", f"  {error}")
    except UnsupportedError as error:
        problems.append(str(error))
    if problems:
        yield from ("Unsupported:", *(f"  {problem}" for problem in problems))


def _unsupported(model: ModelDescription) -> Iterator[str]:
    for operator in dict.fromkeys(node.operator for node in model.unsupported):
        names = [repr(node.name) for node in model.unsupported if node.operator == operator]
        yield f"{repr(operator)[1:-1]}: {', '.join(names)}"
    for port in (*model.inputs, *model.outputs):
        if port.dtype not in (*DTYPES, *TINY, "undefined"):
            yield f"the type {port.dtype}, of {port.name!r}"


def _compiled(path: str) -> Iterator[str]:
    program = read_program(path)
    if isinstance(program, GpuProgram):
        yield f"Compiled model for {program.kind} {program.arch}".strip()
        threads = max((math.prod(kernel.threads) for kernel in program.kernels), default=0)
        shared = max((kernel.shared_bytes for kernel in program.kernels), default=0)
        yield (
            f"Needs: {threads} threads and {shared} bytes shared in a block"
            + ", float64" * program.needs_float64
        )
        yield f"Launches: {len(program.launches)}, of {len(program.kernels)} kernels"
        code, arena = [kernel.image for kernel in program.kernels], sum(program.temporaries)
    else:
        yield f"Compiled model for {program.triple}, {program.threads} threads"
        yield f"Needs: {' '.join(program.features)}"
        code, arena = list(program.objects), program.arena_bytes
    for title, specs in (("Inputs:", program.inputs), ("Outputs:", program.outputs)):
        yield from (
            title,
            *(
                f"  {spec.name!r}: {spec.dtype}[{', '.join(map(str, spec.shape))}]"
                for spec in specs
                if spec.name
            ),
        )
    sizes = {"code": sum(map(len, code)), "weights": program.constants.size, "arena": arena}
    memory = ", ".join(f"{name} {nbytes / 1e6:.2f} MB" for name, nbytes in sizes.items())
    grows = any(spec.open_sizes for spec in (*program.inputs, *program.outputs))
    yield f"Memory: {memory}" + ", and more as its open sizes need" * grows


def _form(args: argparse.Namespace) -> Iterator[str]:
    device = parse_target(args.target, args.threads)
    parts, steps = lower_source(args.model, device, options_of(args))
    if args.show == "graph":
        yield str(parts.graph)
        return
    first: dict[Lowered, int] = {}
    for number, step in enumerate(steps):
        names = " + ".join(node.op.__name__ for node in step.group.nodes)
        yield f"# kernel {number}: {step.group.output.name!r} = {names}"
        if first.setdefault(step.kernel, number) == number:
            yield _text(step.kernel, args.show) + "\n"
        else:
            yield f"# the same as kernel {first[step.kernel]}\n"


def _text(kernel: Lowered, form: str) -> str:
    forms = {"kernels": kernel.schedule.plan.kernel, "schedules": kernel.schedule}
    if form not in (known := (*forms, *kernel.code.forms)):
        raise InputError(f"this target has no form {form!r}. Choose from: graph, {', '.join(known)}.")
    return str(forms[form]) if form in forms else kernel.code.source(form)
