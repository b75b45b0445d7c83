"""An export for browsers and Node.js: an ES module with its types, code, weights and an example page.

`model.js` here is what every such module runs on: it checks the feeds and loads the weights. The rest is left
to an engine, which for WebAssembly is in `runtime/wasm/`, and for WebGPU is `webgpu.js`.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright.deploy.engine import for_model, shipped
from tilewright.deploy.folder import Files
from tilewright.deploy.source import weights_header
from tilewright.deploy.web.script import print_script
from tilewright.errors import TargetError, UnsupportedError, warn
from tilewright.runtime import AnyProgram, Program, TensorSpec
from tilewright.runtime.gpu import GpuProgram
from tilewright.runtime.gpu.webgpu_limits import MOST_BLOCKS, UNIFORM_WORDS
from tilewright.runtime.program import RUN_NUMBER
from tilewright.runtime.wasm import TRIPLE, module
from tilewright.target import Device, Target, WebAssembly, parse_target
from tilewright.target.options import WASM

_ARRAYS = {"int64": "BigInt64Array", "uint64": "BigUint64Array", "bool": "Uint8Array"}
_WORDS_AT_ONCE = 1 << 22
_END_OF_KERNEL = "// end of kernel\n\n"


@dataclass(frozen=True)
class WebEngine:
    """What one kind of device adds to the export."""

    script: str  # which of `scripts` exports `create`, as `model.js` calls it
    scripts: Mapping[str, str]
    description: Any  # for `create`, as JSON can hold it
    files: Mapping[str, bytes]  # by the end of their names. `create` is given their addresses, in order.
    failures: Sequence[str]  # by the numbers that `run` gives, from 1


def web_devices(target: Target, threads: int | None) -> list[Device]:
    """Best first. There is always code for engines that lack relaxed SIMD."""
    device = parse_target(WASM if target == "cpu" else target, threads)
    if device.kind == "webgpu":
        return [device]
    if not isinstance(device, WebAssembly):
        raise _not_for_the_web(device.device)
    module.find_linker()  # so that a missing one is reported before compiling
    return list(dict.fromkeys([device, device.without_relaxed_simd()]))


def _not_for_the_web(what: str) -> TargetError:
    return TargetError(
        f"a browser cannot run code for {what}. Export the model's own file, with no target or with 'webgpu'."
    )


def _engine_for(programs: Sequence[AnyProgram]) -> WebEngine:
    first = programs[0]
    if first.kind == "webgpu":
        return _webgpu_engine(first)
    if first.arch != TRIPLE:
        raise _not_for_the_web(first.arch or first.kind)
    return _wasm_engine([program for program in programs if program.kind == "cpu"])


def _wasm_engine(programs: Sequence[Program]) -> WebEngine:
    """The programs differ only in their instructions. A browser takes the first that it can."""
    codes, descriptions = zip(*map(module.linked, programs))
    variants = [
        {**described, "relaxed": "relaxed-simd" in program.features, "threads": program.threads}
        for program, described in zip(programs, descriptions)
    ]
    if all(variant["relaxed"] for variant in variants):
        warn("this code needs relaxed SIMD. For engines that lack it too, export the model's own file.")
    scripts = {name: module.shipped(f"wasm/{name}") for name in ("engine.js", "worker.js")}
    endings = [".relaxed.wasm" if variant["relaxed"] else ".wasm" for variant in variants]
    scripts["wasm.js"] = shipped("web/wasm.js")
    return WebEngine("wasm.js", scripts, variants, dict(zip(endings, codes)), programs[0].failures)


def _webgpu_engine(program: GpuProgram) -> WebEngine:
    first_constant, first_flag = len(program.inputs) + len(program.outputs), len(program.refusals) + 1
    description = {
        "kernels": [kernel.name for kernel in program.kernels],
        "templates": [[x.kernel, *x.buffers] for x in program.templates],
        "leastBytes": program.least_bytes,
        "constants": [[k, *span] for k, span in enumerate(program.constant_spans, first_constant)],
        "outputs": [
            [[n if isinstance(n, int) else None for n in spec.shape], np.dtype(spec.dtype).itemsize]
            for spec in program.outputs
        ],
        "flags": [[buffer, k] for k, (buffer, _) in enumerate(program.failures, first_flag)],
        "weightBytes": program.constants.size,
        "separator": _END_OF_KERNEL,
        "mostBlocks": MOST_BLOCKS,
        "uniformWords": UNIFORM_WORDS,
    }
    scripts = {"webgpu.js": shipped("web/webgpu.js"), "script.js": print_script(program)}
    shaders = b"".join(image + _END_OF_KERNEL.encode() for image in program.images)
    failures = [*program.refusals, *(message for _, message in program.failures)]
    return WebEngine("webgpu.js", scripts, description, {".wgsl": shaders}, failures)


def web_files(programs: Sequence[AnyProgram], name: str) -> Files:
    """The programs have the same weights."""
    program = programs[0]
    for spec in (*program.inputs, *program.outputs):
        if spec.holds:
            raise UnsupportedError(
                f"the web's interface has only tensors, and {spec.name!r} is {spec.holds.type_text}, or "
                "varies in rank. Export the model with tensors of known ranks in its place."
            )
    inputs = [spec for spec in program.inputs if spec.name != RUN_NUMBER]
    engine, weights = _engine_for(programs), program.constants
    header = weights_header(xxhash.xxh64_intdigest(weights.data))
    description = {
        "inputs": list(map(_port, inputs)),
        "outputs": list(map(_port, program.outputs)),
        "countsRuns": len(inputs) < len(program.inputs),
        "failures": engine.failures,
        "weights": {
            "header": list(header),
            "bytes": weights.size,
            "checksum": _checksum(weights.view("<u4")),
        },
        "code": [_checksum(np.frombuffer(x, np.uint8).astype("<u4")) for x in engine.files.values()],
        "engine": engine.description,
    }
    fields = {
        "description": json.dumps(description),
        "script": engine.script,
        "files": ", ".join(f'new URL("./{name}{ending}", import.meta.url)' for ending in engine.files),
        "inputs": _members(inputs),
        "outputs": _members(program.outputs),
    }
    scripts = {**engine.scripts, "model.js": shipped("web/model.js")}
    package = {"name": name.lower(), "version": "0.0.0", "private": True, "type": "module"}
    package |= {"main": f"{name}.js", "types": f"{name}.d.ts"}
    return {
        f"{name}.js": for_model("web/module.js", name, **fields),
        f"{name}.d.ts": for_model("web/module.d.ts", name, **fields),
        f"{name}.weights": [header, weights.data],
        **{f"{name}{ending}": contents for ending, contents in engine.files.items()},
        **{f"{name}_runtime/{path}": text.encode() for path, text in scripts.items()},
        "package.json": f"{json.dumps(package, indent=2)}\n".encode(),
        "index.html": for_model("web/index.html", name),
    }


def _port(spec: TensorSpec) -> dict[str, object]:
    return {"name": spec.name, "type": spec.dtype, "dims": spec.shape, "array": _array_type(spec.dtype)}


def _array_type(dtype: str) -> str:
    """A type that JavaScript lacks is held as its bits."""
    kind = np.dtype(dtype)
    is_native = kind.kind in "iu" or dtype in ("float32", "float64")
    return _ARRAYS.get(dtype, f"{dtype.capitalize()}Array" if is_native else f"Uint{8 * kind.itemsize}Array")


def _members(specs: Iterable[TensorSpec]) -> str:
    by_name = {spec.name: _array_type(spec.dtype) for spec in specs}
    return "".join(f"  {json.dumps(name)}: Tensor<{array}>;\n" for name, array in by_name.items())


def _checksum(words: NDArray[np.uint32]) -> list[int]:
    """Fletcher's, on 32-bit words, since JavaScript is quick at nothing wider."""
    total = of_totals = 0
    for start in range(0, words.size, _WORDS_AT_ONCE):
        running = np.cumsum(words[start : start + _WORDS_AT_ONCE], dtype=np.uint32) + np.uint32(total)
        total, of_totals = int(running[-1]), (of_totals + int(running.sum(dtype=np.uint32))) % 2**32
    return [total, of_totals]
