"""`tilewright inspect`."""

import argparse
import math
from collections.abc import Iterable, Iterator

from tilewright.cli.files import is_compiled
from tilewright.cli.options import options_of
from tilewright.cli.printing import print_json, tensors_json
from tilewright.driver import compilation_of
from tilewright.errors import InputError, OpenInputsError, UnsupportedError, printable
from tilewright.frontend.onnx import ModelDescription, describe_model, import_model, read_model
from tilewright.ir.expr import DTYPES, TINY
from tilewright.link import CompiledKernel
from tilewright.report.plots import counted
from tilewright.runtime import Program, read_program
from tilewright.runtime.gpu import GpuProgram
from tilewright.target import parse_target


def execute(args: argparse.Namespace) -> None:
    lines: Iterable[str]
    if is_compiled(args):
        program = read_program(args.model)
        fields, lines = _compiled_json(program), _compiled(program)
    elif not args.show:
        fields, lines = _onnx(args)
    elif args.json:
        raise InputError("--show prints text for people, and has no JSON form. Leave out --json.")
    else:
        lines = (line for text in _form(args) for line in text.split("\n"))
    if args.json:
        print_json(fields)
    else:
        for line in lines:
            print("\t".join(map(printable, line.split("\t"))))


def _onnx(args: argparse.Namespace) -> tuple[dict[str, object], Iterable[str]]:
    model = describe_model(proto := read_model(args.model))
    problems, needed, verdict = list(_unsupported(model)), OpenInputsError(""), []
    try:
        if not problems:  # only converting a node shows whether its attributes and types are supported
            import_model(proto, args.input_shapes, args.input_values)
            verdict = ["Everything in it is supported."]
    except OpenInputsError as error:
        needed, names = error, ", ".join(map(repr, (*error.values, *error.shapes)))
        verdict = [f"It is compiled at first use, for {names}:", *_indented(str(error).split("\n"))]
    except UnsupportedError as error:
        problems = str(error).split("\n")
    inputs, outputs = (
        [{"name": x.name, "dtype": x.dtype, "shape": x.dims} for x in ports]
        for ports in (model.inputs, model.outputs)
    )
    fields: dict[str, object] = {
        "format": "onnx",
        "opset": model.opset,
        "inputs": inputs,
        "outputs": outputs,
        "operators": model.operators,
        "unsupported": problems,
        "needs": {"values": needed.values, "shapes": needed.shapes},
    }
    return fields, (
        f"ONNX model, opset {model.opset}",
        *("Inputs:", *_indented(model.inputs), "Outputs:", *_indented(model.outputs)),
        *("Operators:", *_indented(f"{count:5}  {name}" for name, count in model.operators.items())),
        *(verdict or ("Unsupported:", *_indented(problems))),
    )


def _indented(items: Iterable[object]) -> Iterator[str]:
    return (f"  {item}" for item in items)


def _unsupported(model: ModelDescription) -> Iterator[str]:
    for operator in dict.fromkeys(node.operator for node in model.unsupported):
        names = [repr(node.name) for node in model.unsupported if node.operator == operator]
        yield f"{operator}: {', '.join(names)}"
    for port in (*model.inputs, *model.outputs):
        if port.dtype not in (*DTYPES, *TINY, "undefined"):
            yield f"the type {port.dtype}, of {port.name!r}"


def _compiled_json(program: Program | GpuProgram) -> dict[str, object]:
    own: dict[str, object]
    if isinstance(program, GpuProgram):
        own = {"kind": program.kind, "arch": program.arch}
    else:
        own = {
            "kind": "cpu",
            "arch": program.triple,
            "features": program.features,
            "threads": program.threads,
        }
    ports = {"inputs": tensors_json(program.inputs), "outputs": tensors_json(program.outputs)}
    return {"format": "tw", **own, **ports, "bytes": _memory(program)}


def _memory(program: Program | GpuProgram) -> dict[str, int]:
    if isinstance(program, GpuProgram):
        code, arena = [kernel.image for kernel in program.kernels], sum(program.temporaries)
    else:
        code, arena = list(program.objects), program.arena_bytes
    return {"code": sum(map(len, code)), "weights": program.constants.size, "arena": arena}


def _compiled(program: Program | GpuProgram) -> Iterator[str]:
    if isinstance(program, GpuProgram):
        yield f"Compiled model for {program.kind} {program.arch}".strip()
        threads = max((math.prod(kernel.threads) for kernel in program.kernels), default=0)
        shared = max((kernel.shared_bytes for kernel in program.kernels), default=0)
        yield (
            f"Needs: {threads} threads and {shared} bytes shared in a block"
            + ", float64" * program.needs_float64
        )
        yield f"Launches: {len(program.launches)}, of {len(program.kernels)} kernels"
    else:
        yield f"Compiled model for {program.triple}, {counted(program.threads, 'thread')}"
        yield f"Needs: {' '.join(program.features)}"
    for title, specs in (("Inputs:", program.inputs), ("Outputs:", program.outputs)):
        yield from (
            title,
            *(
                f"  {spec.name!r}: {spec.dtype}[{', '.join(map(str, spec.shape))}]"
                for spec in specs
                if spec.name
            ),
        )
    memory = ", ".join(f"{name} {nbytes / 1e6:.2f} MB" for name, nbytes in _memory(program).items())
    grows = any(spec.symbolic_dims for spec in (*program.inputs, *program.outputs))
    yield f"Memory: {memory}" + ", and more as its open sizes need" * grows


def _form(args: argparse.Namespace) -> Iterator[str]:
    device = parse_target(args.target, args.threads)
    compilation = compilation_of(args.model, device, options_of(args))
    if args.show == "graph":
        yield str(compilation.graph)
        return
    first: dict[CompiledKernel, int] = {}
    for number, step in enumerate(compilation.lower()):
        names = " + ".join(node.op.__name__ for node in step.group.nodes)
        yield f"# kernel {number}: {step.group.output.name!r} = {names}"
        if first.setdefault(step.kernel, number) == number:
            yield _text(step.kernel, args.show) + "\n"
        else:
            yield f"# the same as kernel {first[step.kernel]}\n"


def _text(kernel: CompiledKernel, form: str) -> str:
    forms = {"kernels": kernel.schedule.plan.kernel, "schedules": kernel.schedule}
    if form not in (known := (*forms, *kernel.code.forms)):
        raise InputError(f"this target has no form {form!r}. Choose from: graph, {', '.join(known)}.")
    return str(forms[form]) if form in forms else kernel.code.source(form)
