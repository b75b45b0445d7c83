"""The target `c`: a model or a kernel as C99 source for any tool chain, with static memory and one thread."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.backends import automatic
from tilewright.deploy.engine import EngineCode, c_array, c_string, for_model, shipped
from tilewright.deploy.folder import Files
from tilewright.deploy.kernel import KernelSource, fixed_sizes
from tilewright.deploy.source import model_tables, weights_file
from tilewright.driver import compilation_of
from tilewright.errors import InputError
from tilewright.frontend import Source
from tilewright.ir.choose import Chooser
from tilewright.link.c import StaticProgram, c_type, link_kernel_for_c
from tilewright.options import Options
from tilewright.schedule import Schedule
from tilewright.target.parse import parse_portable

_ON_A_LINE = 16
_SPELLED = {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY", str(-(2**63)): "INT64_MIN"}
MOST_EMBEDDED_BYTES = 16 << 20  # a C compiler needs some 50 times as much memory to read them
_LONGEST_MESSAGE = 1000  # C promises only so long a string, and an error holds no more
_PARTS = ("native/ports.c", "native/checksum.c", "portable/runtime.c")


def embedded_weights(program: StaticProgram) -> str:
    """The weights as a C struct of numbers, which suit any byte order. Each lies as in the weights file."""
    starts = [*program.constant_types, program.constants.size]
    arrays = [
        program.constants[start:end].view(dtype)
        for dtype, start, end in zip(program.constant_types.values(), starts, starts[1:])
        if end > start
    ] or [np.zeros(64, "uint8")]
    nbytes = sum(array.nbytes for array in arrays)
    members = "".join(f"  {c_type(x.dtype.name)} part{n}[{x.size}];\n" for n, x in enumerate(arrays))
    values = "".join(f"{{\n{''.join(_lines(array))}}},\n" for array in arrays)
    return (
        "/* Included by the model's source, and by nothing else. */\n"
        f"static const struct {{\n{members}}} tw_embedded = {{\n{values}}};\n"
        f"typedef char tw_weights_have_no_gaps[sizeof tw_embedded == {nbytes} ? 1 : -1];\n"
    )


def _lines(array: NDArray[Any]) -> Iterator[str]:
    suffix = {"float32": "f", "uint64": "u"}.get(array.dtype.name, "")
    with np.printoptions(legacy=False):  # the older styles drop digits
        words = [_SPELLED.get(text) or text + suffix for text in map(str, array)]
    return (",".join(words[at : at + _ON_A_LINE]) + ",\n" for at in range(0, len(words), _ON_A_LINE))


def static_program(what: Source | KernelSource, target: str, options: Options) -> StaticProgram:
    if options.records is not None:
        raise InputError(
            "tuning records time our own machine code, which the target 'c' does not use. Leave them out."
        )
    device = parse_portable(target)
    if isinstance(what, list | tuple):
        what = Schedule(what)
        automatic(what, device, Chooser())
    if isinstance(what, Schedule):
        sizes = fixed_sizes(what.plan.kernel, options.input_shapes, "the target 'c' has only static memory")
        return link_kernel_for_c(what.plan, sizes)
    compilation = compilation_of(what, device, options)
    program: StaticProgram = compilation.link(compilation.lower())
    return program


def portable_files(what: Source | KernelSource, name: str, target: str, options: Options) -> Files:
    program = static_program(what, target, options)
    embeds, weights = program.constants.size <= MOST_EMBEDDED_BYTES, weights_file([program.constants])
    sizes = {
        "arena": str(program.arena_bytes),
        "external": "" if embeds else f"#define {name.upper()}_EXTERNAL_WEIGHTS 1\n",
    }
    files: Files = {
        f"{name}.h": for_model("portable/notes.h", name, **sizes) + for_model("package/model.h", name),
        f"{name}.c": _source(program, name, weights.table).encode(),
        f"{name}.weights": weights.chunks,
        "example.c": for_model("portable/example.c", name),
    }
    return {**files, f"{name}_weights.h": embedded_weights(program).encode()} if embeds else files


def _source(program: StaticProgram, name: str, weights_table: str) -> str:
    public = dict.fromkeys(re.findall(r"\b(tw|TW)_(\w+)", shipped("package/model.h")))
    prefixes = {"tw": name, "TW": name.upper()}
    failures = [c_string(message[:_LONGEST_MESSAGE]) for message in program.failures]
    engine = EngineCode("cpu", program.inputs, program.outputs, program.source, (program.constants,))
    return "".join(
        [
            f"/* A model compiled by Tilewright. {name}.h says how to use it. */\n",
            f'#include "{name}.h"\n\n#include <stdarg.h>\n#include <stdio.h>\n',
            program.source,
            "\n/* ---- The interface */\n\n",
            *(f"#define {ours}_{rest} {prefixes[ours]}_{rest}\n" for ours, rest in public),
            f"#ifndef {name.upper()}_EXTERNAL_WEIGHTS\n",
            f'#define TW_EMBEDS\n#include "{name}_weights.h"\n#endif\n',
            "#define TW_PAGE 4096\n",
            *model_tables(name, engine),
            weights_table,
            c_array("const char *", "tw_failures", failures),
            *(f"\n{shipped(part)}" for part in _PARTS),
        ]
    )
