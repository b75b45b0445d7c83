"""`tilewright inspect`: describe an ONNX or `.tw` file, or print one of the compiler's forms of a model."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from tilewright.cli.flags import Subcommands, device_of, json_flag, model_flags, options_of
from tilewright.cli.printing import ports_json, print_json
from tilewright.errors import InputError, OpenInputsError, UnsupportedError, plural, printable

if TYPE_CHECKING:
    from tilewright.frontend import Frontend, Port
    from tilewright.frontend.onnx import ModelDescription
    from tilewright.link import CompiledKernel
    from tilewright.runtime.model import AnyProgram

_FORMS = ("graph", "kernels", "schedules", "loops", "source", "ptx", "llvm", "asm")


def add_inspect(commands: Subcommands) -> None:
    parser = commands.add("inspect", "show what is in a model", "model.onnx --show loops", _inspect)
    model_flags(parser, "an ONNX, .pt2 or .tw file")
    parser.add_argument("--show", choices=_FORMS, help="print one of the compiler's forms of an ONNX model")
    json_flag(parser)


def _inspect(args: argparse.Namespace) -> None:
    from tilewright.cli.files import is_compiled
    from tilewright.frontend import is_language_model, is_pt2
    from tilewright.runtime import read_program

    lines: Iterable[str]
    if is_compiled(args):
        program = read_program(args.model)
        fields, lines = _compiled_json(program), _compiled(program)
    elif not args.show:
        describe = _decoder if is_language_model(args.model) else _pytorch if is_pt2(args.model) else _onnx
        fields, lines = describe(args)
    elif args.json:
        raise InputError("--show prints text for people, and has no JSON form. Leave out --json.")
    else:
        lines = (line for text in _form(args) for line in text.split("\n"))
    if args.json:
        print_json(fields)
    else:
        for line in lines:
            print("\t".join(map(printable, line.split("\t"))))


def _decoder(args: argparse.Namespace) -> tuple[dict[str, object], Iterable[str]]:
    from tilewright.frontend import open_model
    from tilewright.frontend.language import Language

    opened = open_model(args.model)
    language = Language.from_json(opened.to_graph(args.input_shapes, args.input_values).language)
    inputs, outputs = opened.ports()
    fields = {"context": language.context, "inputs": _ports_json(inputs), "outputs": _ports_json(outputs)}
    lines = [f"Language model, with a context of {language.context} tokens"]
    lines += ["Inputs:", *_indented(inputs), "Outputs:", *_indented(outputs)]
    lines += [f"It takes only tokens: {language.why_no_tokenizer}"] if language.why_no_tokenizer else []
    return {"format": "decoder", **fields}, lines


def _ports_json(ports: Iterable[Port]) -> list[dict[str, object]]:
    return [{"name": x.name, "dtype": x.dtype, "shape": x.dims} for x in ports]


def _onnx(args: argparse.Namespace) -> tuple[dict[str, object], Iterable[str]]:
    from tilewright.frontend.onnx import describe_model, open_onnx

    opened = open_onnx(args.model)
    model = describe_model(opened.proto)
    fields, lines = _contents(args, opened, model.operators, list(_unsupported(model)))
    return {"format": "onnx", "opset": model.opset, **fields}, [f"ONNX model, opset {model.opset}", *lines]


def _pytorch(args: argparse.Namespace) -> tuple[dict[str, object], Iterable[str]]:
    from tilewright.frontend import open_pt2

    opened = open_pt2(args.model)
    fields, lines = _contents(args, opened, opened.operators(), [])
    return {"format": "pytorch", **fields}, ["PyTorch program", *lines]


def _contents(
    args: argparse.Namespace, opened: Frontend, operators: Mapping[str, int], problems: list[str]
) -> tuple[dict[str, object], Iterable[str]]:
    needed, verdict, (inputs, outputs) = OpenInputsError(""), [], opened.ports()
    try:
        if not problems:  # only converting a node shows whether its attributes and types are supported
            opened.to_graph(args.input_shapes, args.input_values)
            verdict = ["Everything in it is supported."]
    except OpenInputsError as error:
        needed, names = error, ", ".join(map(repr, (*error.values, *error.shapes)))
        verdict = [f"It is compiled at first use, for {names}:", *_indented(str(error).split("\n"))]
    except UnsupportedError as error:
        problems = str(error).split("\n")
    fields: dict[str, object] = {
        "inputs": _ports_json(inputs),
        "outputs": _ports_json(outputs),
        "operators": operators,
        "unsupported": problems,
        "needs": {"values": needed.values, "shapes": needed.shapes},
    }
    lines = ["Inputs:", *_indented(inputs), "Outputs:", *_indented(outputs)]
    lines += ["Operators:", *_indented(f"{count:5}  {name}" for name, count in operators.items())]
    lines += verdict or ["Unsupported:", *_indented(problems)]
    return fields, lines


def _indented(items: Iterable[object]) -> Iterator[str]:
    return (f"  {item}" for item in items)


def _unsupported(model: ModelDescription) -> Iterator[str]:
    from tilewright.ir.expr import DTYPES, LOW_BIT_TYPES

    for operator in dict.fromkeys(node.operator for node in model.unsupported):
        names = [repr(node.name) for node in model.unsupported if node.operator == operator]
        yield f"{operator}: {', '.join(names)}"
    for port in (*model.inputs, *model.outputs):
        if port.dtype not in (*DTYPES, *LOW_BIT_TYPES, "undefined"):
            yield f"the type {port.dtype}, of {port.name!r}"


def _compiled_json(program: AnyProgram) -> dict[str, object]:
    fields: dict[str, object] = {"format": "tw", "kind": program.kind, "arch": program.arch}
    if program.kind == "cpu":
        fields |= {"features": program.features, "threads": program.threads}
    return {**fields, **ports_json(program), "bytes": _memory(program)}


def _memory(program: AnyProgram) -> dict[str, int]:
    code = sum(map(len, program.images))
    return {"code": code, "weights": program.constants.size, "arena": program.arena_bytes}


def _compiled(program: AnyProgram) -> Iterator[str]:
    from tilewright.frontend.language import Language
    from tilewright.runtime.containers import user_specs

    if program.kind == "cpu":
        yield f"Compiled model for {program.triple}, {plural(program.threads, 'thread')}"
        yield f"Needs: {' '.join(program.features)}"
        if program.precision != "float32":
            yield f"Precision: {program.precision}"
        if program.language:
            yield f"Language model, with a context of {Language.from_json(program.language).context} tokens"
    else:
        yield f"Compiled model for {program.kind} {program.arch}".strip()
        threads = max((math.prod(kernel.threads) for kernel in program.kernels), default=0)
        shared = max((kernel.shared_bytes for kernel in program.kernels), default=0)
        needs = f"Needs: {threads} threads and {shared} bytes shared in a block"
        yield f"{needs}, float64" if program.needs_float64 else needs
        yield f"Launches: {len(program.templates)}, of {len(program.kernels)} kernels"
    for title, specs in (("Inputs:", program.inputs), ("Outputs:", program.outputs)):
        yield title
        for spec in user_specs(specs):
            if spec.name:
                yield f"  {spec.name!r}: {spec.type_text}[{', '.join(map(str, spec.shape))}]"
    memory = ", ".join(f"{name} {nbytes / 1e6:.2f} MB" for name, nbytes in _memory(program).items())
    if any(spec.symbolic_dims for spec in (*program.inputs, *program.outputs)):
        memory += ", and more as its dynamic shapes need"
    yield f"Memory: {memory}"


def _form(args: argparse.Namespace) -> Iterator[str]:
    from tilewright.driver import compilation_of

    compilation = compilation_of(args.model, device_of(args), options_of(args))
    if args.show == "graph":
        yield str(compilation.graph)
        return
    first: dict[CompiledKernel, int] = {}
    for number, call in enumerate(compilation.lower()):
        names = " + ".join(node.op.__name__ for node in call.group.nodes)
        yield f"# kernel {number}: {call.group.output.name!r} = {names}"
        if first.setdefault(call.kernel, number) == number:
            yield _text(call.kernel, args.show) + "\n"
        else:
            yield f"# the same as kernel {first[call.kernel]}\n"


def _text(kernel: CompiledKernel, form: str) -> str:
    forms = {"kernels": kernel.schedule.plan.kernel, "schedules": kernel.schedule}
    if form not in (known := (*forms, *kernel.code.forms)):
        raise InputError(f"this target has no form {form!r}. Choose from: graph, {', '.join(known)}.")
    return str(forms[form]) if form in forms else kernel.code.source(form)
