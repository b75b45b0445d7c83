"""Open what `torch.export` makes: a program, its `.pt2` file, or a module that it has yet to trace."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tilewright.activity import announce
from tilewright.errors import Error, InputError, ModelError, UnsupportedError, printable
from tilewright.frontend.pytorch.aten import Number, Ref
from tilewright.frontend.pytorch.capture import as_array, captured, operator_name
from tilewright.frontend.pytorch.decompositions import decompositions
from tilewright.frontend.pytorch.model import AtenModel, converter_for
from tilewright.runtime.feeds import Shapes
from tilewright.runtime.files import SourceFile

_ALWAYS_ASSUMED = 2  # PyTorch reasons as if no dynamic size were less, and then allows 0 and 1 too


def open_saved(path: str) -> AtenModel:
    file = SourceFile.at(path)
    try:
        with open(path, "rb") as contents, warnings.catch_warnings(action="ignore"):
            program = torch.export.load(contents)
    except OSError as error:
        raise ModelError(f"cannot read {path!r}: {error.strerror or error}.") from None
    except Exception as error:  # PyTorch's errors have no common base
        raise ModelError(
            f"{path!r} is damaged, or is not a program that torch.export.save wrote ({_first_line(error)}). "
            "Export and save it again."
        ) from None
    file.check_unchanged()
    return replace(open_program(program), files=(file,), maker=str(torch.__version__))


def open_module(module: Any, example_inputs: object, shapes: Shapes | None) -> AtenModel:
    """It is traced at the examples' sizes. Those that `shapes` names, or gives as None or -1, are dynamic."""
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(
            "torch.export cannot trace TorchScript. Give the module that it was made from."
        )
    module = getattr(module, "_orig_mod", module)  # under torch.compile's wrapper
    arguments, keywords = _arguments(example_inputs)
    try:
        named = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise InputError(f"the example inputs do not fit {type(module).__name__}.forward: {error}.") from None
    dynamic = torch.export.ShapesCollection()
    for name, x in {**named, **keywords}.items():
        sizes = shapes.get(name) if isinstance(shapes, Mapping) else None
        if torch.is_tensor(x) and isinstance(sizes, list | tuple) and len(sizes) == x.ndim:
            others = (axis for axis, n in enumerate(sizes) if n != x.shape[axis])
            dynamic[x] = dict.fromkeys(others, torch.export.Dim.DYNAMIC)
    announce("tracing the module")
    try:
        with torch.no_grad(), torch.fx.experimental._config.patch(backed_size_oblivious=len(dynamic) > 0):
            program = torch.export.export(module, arguments, keywords, dynamic_shapes=dynamic or None)
    except Exception as error:
        raise UnsupportedError(
            f"torch.export cannot trace the module: {_first_line(error)}\n  Check the example inputs, or use "
            'torch.compile(module, backend="tilewright"), which takes any Python.'
        ) from error
    return open_program(program)


def _arguments(examples: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Each tensor is an input of its own, even if one was given twice."""
    if isinstance(examples, Mapping):
        given = (), dict(examples)
    else:
        given = tuple(examples) if isinstance(examples, list | tuple) else (examples,), {}
    found: tuple[tuple[Any, ...], dict[str, Any]] = pytree.tree_map_only(torch.Tensor, torch.clone, given)
    return found


def open_program(program: Any) -> AtenModel:
    """What it changes in place, be that an input or a buffer, is an input and an output of one name."""
    announce("decomposing operators")
    table = torch.export.default_decompositions()
    table.update({op: rule for op, rule in decompositions().items() if op not in table})
    for op in [op for op in table if converter_for(operator_name(op))]:
        del table[op]
    try:
        with warnings.catch_warnings(action="ignore"):
            functional = program.run_decompositions(table)
    except Error:
        raise
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot decompose the program: {_first_line(error)}") from error
    graph, signature = captured(functional.graph_module), functional.graph_signature
    held = {**functional.state_dict, **functional.constants}
    changed = {n: x.target for n, x in enumerate(signature.output_specs) if x.kind != OutputKind.USER_OUTPUT}
    inputs, weights = dict[str, str](), {}
    for own, spec in zip(graph.inputs, signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT or spec.target in changed.values():
            inputs |= {own: spec.target or own} if graph.inputs[own] else {}
        elif torch.is_tensor(held.get(spec.target)):
            weights[own] = as_array(held[spec.target])
    returned = [n for n in range(len(graph.outputs)) if n not in changed]
    named = {**dict(zip(returned, _output_names(functional.call_spec.out_spec))), **changed}
    outputs = {n: name for n, name in named.items() if name and isinstance(graph.outputs[n], Ref | Number)}
    if len(set(outputs.values())) < len(outputs):
        outputs |= {n: f"output_{k}" for k, n in enumerate(returned) if n in outputs}
    limits = {
        formula: (float(x.lower) if x.lower > _ALWAYS_ASSUMED else 0, float(x.upper))
        for formula, x in functional.range_constraints.items()
        if formula in graph.examples
    }
    return AtenModel(graph, inputs, weights, outputs, limits)


def _output_names(structure: Any) -> list[str]:
    """A key of a dict or a field's name, and otherwise "output" with the position."""
    if structure.is_leaf():
        return ["output"]
    keys = (
        structure.context
        if isinstance(structure.context, list)
        else getattr(structure.context, "_fields", ())
    )
    children = structure.children()
    if len(keys) != len(children) or not all(isinstance(key, str) for key in keys):
        keys = [f"output_{n}" for n in range(len(children))]
    return [
        key if child.is_leaf() else f"{key}.{name.removeprefix('output_')}"
        for key, child in zip(keys, children)
        for name in _output_names(child)
    ]


def _first_line(error: Exception) -> str:
    return printable(next(iter(str(error).strip().splitlines()), type(error).__name__))
