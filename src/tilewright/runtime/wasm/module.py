"""Link a program's objects into one WebAssembly module, and describe it for `engine.js`."""

import functools
import importlib.util
import subprocess
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import Error, TargetError, UnsupportedError, install_command
from tilewright.runtime.link import compile_unoptimised
from tilewright.runtime.program import ENTRY, Program, TensorSpec
from tilewright.runtime.wasm import FEATURES, TRIPLE

_ADDRESSABLE = 2**32
_STACK_BYTES, _STATIC_BYTES = 1 << 20, 1 << 22  # of each thread; and the most of all a module's own memory
_EXPORTS = (ENTRY, "tw_prepare", "tw_thread", "tw_pool_create", "__stack_pointer")
_SHARED_MEMORY = b"\x03env\x06memory\x02\x03"  # an import, up to the flags of its limits


def shipped(name: str) -> str:
    return resources.files("tilewright.runtime").joinpath(name).read_text(encoding="utf-8")


def find_linker() -> list[str]:
    if not ((spec := importlib.util.find_spec("ziglang")) and spec.origin):
        raise TargetError(f"WebAssembly is linked by zig. Install it with: {install_command('export')}")
    return [str(Path(spec.origin).with_name("zig")), "wasm-ld"]


def linked(program: Program) -> tuple[bytes, dict[str, Any]]:
    """The module, and what JSON must say of it."""
    fixed = [spec for spec in (*program.inputs, *program.outputs) if not spec.symbolic_dims]
    needed = program.constants.size + program.arena_bytes + sum(map(_nbytes, fixed))
    if needed > _ADDRESSABLE - 16 * _STATIC_BYTES:
        raise UnsupportedError(
            f"the model needs {needed / 2**30:.1f} GiB, and WebAssembly's 32-bit memory holds at most 4. Use "
            "a quantised model, smaller input shapes, or winograd=False."
        )
    code = _link([*program.objects, _pool()])
    return code, {
        "sharedFlag": code.index(_SHARED_MEMORY) + len(_SHARED_MEMORY) - 1,
        "stackBytes": _STACK_BYTES,
        "staticBytes": _STATIC_BYTES,
        "weightBytes": program.constants.size,
        "arenaBytes": program.arena_bytes,
        "scratchBytes": program.scratch_bytes,
        "blocks": program.blocks,
        "inputs": list(map(_port, program.inputs)),
        "outputs": list(map(_port, program.outputs)),
    }


def _port(spec: TensorSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "type": spec.dtype,
        "dims": spec.shape,
        "itemBytes": np.dtype(spec.dtype).itemsize,
    }


def _nbytes(spec: TensorSpec) -> int:
    return int(np.prod(spec.shape_with(), dtype=object)) * np.dtype(spec.dtype).itemsize


@functools.cache
def _pool() -> bytes:
    features = ",".join(f"+{name}" for name in FEATURES)
    return compile_unoptimised(shipped("pool.ll") + shipped("pool_web.ll"), TRIPLE, "mvp", features)


def _link(objects: list[bytes]) -> bytes:
    flags = ["--no-entry", "--import-memory", "--shared-memory", "--import-undefined", "--strip-all"]
    flags += [
        "--stack-first",
        f"-zstack-size={_STACK_BYTES}",
        f"--max-memory={_ADDRESSABLE}",
        "--compress-relocations",
    ]
    flags += [f"--export={name}" for name in _EXPORTS]
    try:
        with tempfile.TemporaryDirectory(prefix="tilewright-") as folder:
            for number, image in enumerate(objects):
                Path(folder, f"{number}.o").write_bytes(image)
            command = [*find_linker(), *flags, *(f"{n}.o" for n in range(len(objects))), "-o", "linked"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, errors="replace")
            return Path(folder, "linked").read_bytes()
    except OSError as error:
        raise Error(f"cannot link in a temporary folder: {error}. Make room, or set TMPDIR.") from error
    except subprocess.CalledProcessError as error:
        raise Error(f"wasm-ld failed: {error.stderr.strip()[-2000:]}") from None
