"""The `.tw` file: one Program or GpuProgram, with no pickle and a checksum over every byte.

    preamble  magic, version, the header's size and checksum; then a checksum of those four
    header    JSON: the small fields, and each section's size and checksum. A GPU's has the key "gpu".
    sections  the objects or the kernels' images, and then the constants, back to back

Numbers are little-endian and checksums are 64-bit XXH3. The preamble is the same in every version,
so that a newer file is told apart from a damaged one. Checksums catch accidents, not forgeries.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import os
import struct
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from tilewright import limits
from tilewright.errors import InputError, ModelError
from tilewright.runtime import files
from tilewright.runtime.gpu.program import GpuKernel, GpuKind, GpuProgram, Launch, script_of
from tilewright.runtime.memory import allocate
from tilewright.runtime.program import Program, TensorSpec

_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)

MAGIC = b"\x89TWR\r\n\x1a\n"  # as in PNG, a transfer in text mode changes it
# 2 added dynamic shapes, 3 what each kernel is and the context's `profile`, and 4 containers and state.
VERSION = 4

_PREAMBLE = struct.Struct("<8sIIQ")
_CHECKSUM = struct.Struct("<Q")
_CHUNK = 256 << 10  # hashed while the read has left it in the cache
T = TypeVar("T")


def is_tw_file(path: object) -> bool:
    """Whether something is the path of one, by its first bytes or by its name."""
    if not isinstance(path, str | os.PathLike):
        return False
    if not _has_magic(path):
        return os.fsdecode(path).endswith(".tw")
    if os.fsdecode(path).lower().endswith(".onnx"):  # which people run without trusting its author
        raise ModelError(
            f"'{path}' is named as ONNX, but is a compiled model, which holds native code. "
            "If you trust it, rename it to end in .tw."
        )
    return True


def write_program(
    program: Program | GpuProgram,
    path: str | os.PathLike[str],
    sources: Iterable[files.SourceFile] = (),
    durable: bool = True,
) -> None:
    """It may replace another compiled model, but no other of its `sources`, and no ONNX file."""
    _check_path(path)
    if not _has_magic(path):
        files.check_not_a_source(path, sources, "Save to another file.")
        if os.fsdecode(path).lower().endswith(".onnx") and os.path.isfile(path) and os.path.getsize(path):
            raise InputError(f"writing '{path}' would destroy an ONNX model. Save to a .tw file.")
    sections: list[bytes | memoryview] = [*program.images, program.constants.data]
    fields = {
        **(_cpu_fields(program) if program.kind == "cpu" else _gpu_fields(program)),
        "inputs": [_spec_fields(spec) for spec in program.inputs],
        "outputs": [_spec_fields(spec) for spec in program.outputs],
        "failures": program.failures,
        "sections": [(len(section), xxhash.xxh3_64_intdigest(section)) for section in sections],
    }
    header = json.dumps(fields, default=int).encode()  # a size may be one of NumPy's integers
    preamble = _PREAMBLE.pack(MAGIC, VERSION, len(header), xxhash.xxh3_64_intdigest(header))
    checksum = _CHECKSUM.pack(xxhash.xxh3_64_intdigest(preamble))
    files.write_atomically(path, [preamble, checksum, header, *sections], durable)


def read_program(path: str | os.PathLike[str]) -> Program | GpuProgram:
    """Read and verify a file, whichever machine it was built for."""
    return read_prepared(path, lambda program: program)


def read_prepared(path: str | os.PathLike[str], prepare: Callable[[Program | GpuProgram], T]) -> T:
    """`prepare` gets the program while its constants are still blank, and so take up no memory."""
    _check_path(path)
    with _reading(path):
        file = open(path, "rb")  # noqa: SIM115
    with file:
        with _reading(path):
            program, checksum = _read_all_but_constants(file)
        prepared = prepare(program)
        with _reading(path):
            _fill_constants(file, program.constants, checksum)
    return prepared


def _has_magic(path: str | os.PathLike[str]) -> bool:
    if os.path.isfile(path):  # looking into a pipe would wait for its writer, and use up what it holds
        with contextlib.suppress(OSError), open(path, "rb") as file:  # the reader says what is wrong
            return file.read(len(MAGIC)) == MAGIC
    return False


@contextlib.contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror or error}. Check the path.") from error
    except (AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise _spoilt(path, f"damaged: its header is not valid ({error!r})") from error


def _read_all_but_constants(file: io.BufferedReader) -> tuple[Program | GpuProgram, int]:
    """The program, and the checksum that its constants must have."""
    header = _read_header(file)
    size = os.fstat(file.fileno()).st_size
    if not all(type(length) is int and length >= 0 for length, _ in header["sections"]):
        raise ValueError("a section's length cannot be")
    expected = file.tell() + sum(length for length, _ in header["sections"])
    if size != expected:
        state = "truncated" if size < expected else "damaged"
        raise _spoilt(file.name, f"{state}: it has {size:,} bytes and should have {expected:,}")
    *sections, (constant_bytes, constants_checksum) = header["sections"]
    code = [_read_bytes(file, length, checksum, "code") for length, checksum in sections]
    assemble = _gpu_program if "gpu" in header else _cpu_program
    # Copied and not mapped: weights want huge pages, and must outlive changes to the file.
    return assemble(header, code, allocate(constant_bytes)), constants_checksum


def _read_header(file: io.BufferedReader) -> Any:
    preamble, checksum = file.read(_PREAMBLE.size), file.read(_CHECKSUM.size)
    if preamble.startswith(files.LFS_START):
        raise ModelError(f"'{file.name}' is {files.LFS_EXPLANATION}")
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise ModelError(
            f"'{file.name}' is not a Tilewright model. "
            "If it is an ONNX file, compile it with tw.compile or `tilewright compile`."
        )
    if len(checksum) < _CHECKSUM.size:
        raise _spoilt(file.name, "truncated" if preamble else "empty")
    if checksum != _CHECKSUM.pack(xxhash.xxh3_64_intdigest(preamble)):
        raise _spoilt(file.name, "damaged: the checksum of its preamble is wrong")
    _, version, length, header_checksum = _PREAMBLE.unpack(preamble)
    if not 1 <= version <= VERSION:
        raise ModelError(
            f"'{file.name}' has format version {version}, and this Tilewright reads up to version {VERSION}. "
            "Upgrade Tilewright, or compile the model again."
        )
    return json.loads(_read_bytes(file, length, header_checksum, "header"))


def _read_bytes(file: io.BufferedReader, length: int, checksum: int, part: str) -> bytes:
    data = file.read(min(length, os.fstat(file.fileno()).st_size))  # which would first allocate that much
    if len(data) < length:
        raise _spoilt(file.name, f"truncated in its {part}")
    if xxhash.xxh3_64_intdigest(data) != checksum:
        raise _spoilt(file.name, f"damaged: the checksum of its {part} is wrong")
    return data


def _fill_constants(file: io.BufferedReader, constants: NDArray[np.uint8], checksum: int) -> None:
    view, digest = constants.data, xxhash.xxh3_64()
    for start in range(0, constants.size, _CHUNK):
        chunk = view[start : start + _CHUNK]
        file.readinto(chunk)
        digest.update(chunk)
    if digest.intdigest() != checksum:
        raise _spoilt(file.name, "damaged: the checksum of its constants is wrong")


def _check_path(path: object) -> None:
    # `open` would take an integer for a file descriptor, and close it.
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a .tw file, not {type(path).__name__}.")


def _spoilt(path: object, state: str) -> ModelError:
    return ModelError(f"'{path}' is {state}. Copy it again, or compile the model again.")


# The header holds the programs' fields by name, so renaming one of those changes the format.


def _spec_fields(spec: TensorSpec) -> dict[str, Any]:
    """Without those that have their defaults."""
    stored = dataclasses.asdict(spec)
    return {x.name: stored[x.name] for x in dataclasses.fields(spec) if stored[x.name] != x.default}


def _cpu_fields(program: Program) -> dict[str, Any]:
    names = (
        "triple",
        "features",
        "arena_bytes",
        "scratch_bytes",
        "threads",
        "blocks",
        "language",
        "precision",
    )
    kernels = program.kernels and [vars(kernel) for kernel in program.kernels]
    return {name: getattr(program, name) for name in names} | {"kernels": kernels}


def _cpu_program(header: Any, code: Sequence[bytes], constants: NDArray[np.uint8]) -> Program:
    program = _record(Program, header, objects=tuple(code), constants=constants)
    _check_types(program)
    if not program.threads or program.blocks > limits.NODES:
        raise ValueError("its threads or blocks cannot be")
    return program


def _gpu_fields(program: GpuProgram) -> dict[str, Any]:
    """The device's ordinal is left out: it means nothing on another machine.

    Each template is stored as a launch. A script that only makes those in order is left out too.
    """
    launches = program.least_launches
    return {
        "gpu": program.kind,
        "arch": program.arch,
        "kernels": [{k: v for k, v in vars(kernel).items() if k != "image"} for kernel in program.kernels],
        "launches": [vars(launch) for launch in launches],
        "constant_spans": program.constant_spans,
        "temporaries": program.temporaries,
        "needs_float64": program.needs_float64,
        "script": None if program.script == script_of(launches) else program.script,
        "refusals": program.refusals,
        "language": program.language,
        "state_slots": program.state_slots,
        "steps": program.steps and [dataclasses.asdict(step) for step in program.steps],
    }


def _gpu_program(header: Any, code: Sequence[bytes], constants: NDArray[np.uint8]) -> GpuProgram:
    if header["gpu"] not in typing.get_args(GpuKind):
        raise ValueError(f"no back end is called {header['gpu']}")
    kernels = zip(header["kernels"], code, strict=True)
    launches = [_record(Launch, fields) for fields in header["launches"]]
    if header.get("script") is None:
        header["script"] = script_of(launches)
    program = _record(
        GpuProgram,
        header,
        kind=header["gpu"],
        kernels=tuple(_record(GpuKernel, fields, image=image) for fields, image in kernels),
        templates=tuple(launch.template for launch in launches),
        constants=constants,
        device=0,
    )
    _check_types(program)
    _check_numbers(program)
    return program


def _record(kind: type[T], stored: dict[str, Any], /, **given: object) -> T:
    """A dataclass from its JSON. A field that an older version lacks takes its default."""
    for name, hint in _hints(kind).items():
        if name in stored and name not in given:
            try:
                given[name] = _decoded(stored[name], hint)
            except ValueError:
                raise ValueError(f"its {name} cannot be") from None
    return kind(**given)


def _decoded(value: Any, hint: Any) -> Any:
    """JSON as the type that a field declares, or else a ValueError. Any int is a count or a size."""
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        for part in parts:
            with contextlib.suppress(ValueError):
                return _decoded(value, part)
    elif dataclasses.is_dataclass(hint) and type(value) is dict:
        return _record(origin, value)
    elif origin is tuple and type(value) is list:
        hints = parts[:1] * len(value) if parts[-1] is ... else parts
        return tuple(_decoded(*pair) for pair in zip(value, hints, strict=True))
    elif hint is Any or (type(value) is origin and (hint is not int or 0 <= value < 2**63)):
        return value
    raise ValueError


# Whether a program from a file is well formed. That it describes its code is taken on trust.


def _check_types(program: Program | GpuProgram) -> None:
    for specs in (program.inputs, program.outputs):
        for spec, table in itertools.zip_longest(specs, specs[1:]):
            if spec.holds and not (
                table
                and (spec.dtype, len(spec.shape), table.dtype, len(table.shape))
                == (spec.holds.dtype, 1, "int64", 2)
            ):
                raise ValueError(f"{spec.name!r} lacks the table of its shapes")
    for spec in (*program.inputs, *program.outputs):
        if (dtype := np.dtype(spec.dtype)).name != spec.dtype or dtype.hasobject or not dtype.itemsize:
            raise ValueError(f"no tensor is of type {spec.dtype}")


def _check_numbers(program: GpuProgram) -> None:
    kernels, buffers, templates = len(program.kernels), len(program.least_bytes), program.templates
    used = [*(n for x in templates for n in x.buffers), *(n for n, _ in program.failures)]
    if any(x.kernel >= kernels for x in templates) or any(n >= buffers for n in used):
        raise ValueError("it uses a kernel or a buffer that it lacks")
    if any(start + length > program.constants.size for start, length in program.constant_spans):
        raise ValueError("it uses constants that it lacks")
    if any(launch.template != x for launch, x in zip(program.least_launches, templates)):
        raise ValueError("its script launches a kernel with the wrong sizes")
