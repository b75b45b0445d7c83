"""Kernels as a GPU's own source and binaries, with a description of how to launch them.

`docs/frozen.md` defines the description.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from tilewright.codegen import GpuCode
from tilewright.codegen.gpu import toolchain
from tilewright.codegen.gpu.dialects import DIALECTS, is_reserved
from tilewright.codegen.gpu.printer import kernel_name, print_launch
from tilewright.deploy.kernel import KernelSource, fixed_sizes
from tilewright.driver import compilation_of
from tilewright.errors import InputError, TargetError, UnsupportedError
from tilewright.frontend import Source
from tilewright.graph.origins import refusal
from tilewright.ir.expr import itemsize
from tilewright.ir.index import symbols
from tilewright.kernels import build
from tilewright.kernels.function import code_of, program_at
from tilewright.lower.gpu import LaunchLoops
from tilewright.options import Options
from tilewright.runtime import TensorSpec
from tilewright.runtime.gpu import GpuProgram
from tilewright.runtime.program import RUN_NUMBER
from tilewright.schedule import Schedule
from tilewright.target import Device, Gpu

VERSION = 1

_SOURCES = {"cuda": "cu", "rocm": "hip", "metal": "metal", "opencl": "cl"}
_BINARIES = {"cuda": "cubin", "rocm": "hsaco"}
_FIXED = "frozen kernels have fixed launch sizes"


def frozen_files(
    what: Source | KernelSource, name: str, device: Device, options: Options
) -> dict[str, bytes]:
    if not isinstance(device, Gpu) or device.kind not in _SOURCES:
        raise TargetError(
            "only a GPU's kernels can be frozen, and only for the target 'cuda', 'rocm', 'metal' or "
            "'opencl'. For a CPU's kernel as plain source, choose the target 'c' without freezing."
        )
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or is_reserved(name, device.kind):
        language = DIALECTS[device.kind].language
        raise InputError(f"{name!r} cannot name a kernel in {language}. Choose another, such as 'my_kernel'.")
    if isinstance(what, Schedule | list | tuple):
        function = build(what, target=device, records=options.records)
        sizes = fixed_sizes(function.schedule.plan.kernel, options.input_shapes, _FIXED)
        program, codes = cast(GpuProgram, program_at(function, sizes)), [cast(GpuCode, code_of(function))]
    else:
        program, codes = _of_model(what, device, options)

    loops = {
        (kernel_name(launch), binary.image): launch
        for code in codes
        for launch, binary in zip(code.function.launches, code.build())
    }
    files: dict[str, bytes] = {}
    kernels = []
    for number, kernel in enumerate(program.kernels):
        symbol = name if len(program.kernels) == 1 else f"{name}_{number}"
        forms = dict(_forms(loops[kernel.name, kernel.image], symbol, device))
        files |= dict(forms.values())
        kernels.append({"symbol": symbol} | {form: path for form, (path, _) in forms.items()})
    if program.constant_spans:
        files[f"{name}.bin"] = program.constants.tobytes()
    return files | {f"{name}.json": _formatted(_description(program, name, kernels)).encode()}


def _of_model(model: Source, gpu: Gpu, options: Options) -> tuple[GpuProgram, list[GpuCode]]:
    compilation = compilation_of(model, gpu, options)
    graph, calls = compilation.graph, compilation.lower()
    if graph.regions:
        raise UnsupportedError(
            f"{_FIXED} and a fixed order, but {graph.regions[0].label} branches or repeats. "
            "Export the model as a library instead."
        )
    unknown = symbols(*(n for value in graph.inputs for n in value.shape))
    if unknown := unknown or [var for call in calls for var in call.group.sizes]:
        names = ", ".join(dict.fromkeys(repr(var.name) for var in unknown))
        raise refusal(graph, unknown, f"{_FIXED}, but only a run knows {names}.")
    program: GpuProgram = compilation.link(calls)
    if program.fixed_launches is None:
        raise UnsupportedError(
            "frozen kernels run with no help from the host, but this model has it look at values between "
            "launches. Export the model as a library instead."
        )
    return program, [cast(GpuCode, call.kernel.code) for call in calls]


def _forms(launch: LaunchLoops, symbol: str, gpu: Gpu) -> Iterator[tuple[str, tuple[str, bytes]]]:
    """Each form's key in the description, with its file's name and contents."""
    text = print_launch(launch, DIALECTS[gpu.kind], symbol)
    yield "source", (f"{symbol}.{_SOURCES[gpu.kind]}", text.encode())
    if gpu.kind in _BINARIES:
        yield "binary", (f"{symbol}.{_BINARIES[gpu.kind]}", toolchain.compile_source(text, gpu, True).image)
    if gpu.kind == "cuda":
        yield "ptx", (f"{symbol}.ptx", toolchain.translate(text, gpu, "ptx").encode())


def _description(program: GpuProgram, name: str, kernels: Sequence[Mapping[str, str]]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "name": name,
        "target": program.kind,
        "arch": program.arch,
        "needs_float64": program.needs_float64,
        "buffers": [
            *(_tensor("run_number" if x.name == RUN_NUMBER else "input", x) for x in program.inputs),
            *(_tensor("output", x) for x in program.outputs),
            *(
                {"role": "weights", "bytes": nbytes, "file": f"{name}.bin", "offset": offset}
                for offset, nbytes in program.constant_spans
            ),
            *({"role": "workspace", "bytes": nbytes} for nbytes in program.temporaries),
        ],
        "launches": [
            {
                **kernels[launch.kernel],
                "grid": launch.grid,
                "block": kernel.threads,
                "dynamic_shared_bytes": kernel.shared_bytes if program.kind == "cuda" else 0,
                "warp": kernel.warp,
                "buffers": launch.buffers,
                "sizes": launch.sizes,
            }
            for launch in program.fixed_launches or ()
            for kernel in [program.kernels[launch.kernel]]
        ],
        "checks": [{"buffer": buffer, "message": message} for buffer, message in program.failures],
    }


def _tensor(role: str, spec: TensorSpec) -> dict[str, Any]:
    shape = spec.shape_with()
    nbytes = math.prod(shape) * itemsize(spec.dtype)
    return {
        "role": role,
        "bytes": nbytes,
        "name": spec.name,
        "type": spec.dtype,
        "shape": shape,
        "layout": "row-major",
    }


def _formatted(description: Mapping[str, Any]) -> str:
    """JSON with a line for each buffer and launch."""

    def rows(items: Iterable[object]) -> str:
        return "[" + ",".join(f"\n    {json.dumps(item)}" for item in items) + "\n  ]"

    fields = (
        f"\n  {json.dumps(key)}: {rows(value) if isinstance(value, list) and value else json.dumps(value)}"
        for key, value in description.items()
    )
    return "{" + ",".join(fields) + "\n}\n"
