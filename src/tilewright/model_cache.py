"""Whole compiled models in the cache, under a key of everything that decides them.

An entry is a `.tw` file, and beside it a `.json` file of what compiling said, which a hit says again.
A model that is a single file also has a summary, so that a hit imports no front end and no compiler.
"""

import hashlib
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llvmlite
import numpy as np

from tilewright import __version__, cache
from tilewright.activity import announce
from tilewright.errors import Error, ModelError, recording_warnings, warn
from tilewright.frontend import Frontend, Port, Source, open_model
from tilewright.options import Options, RecordsSnapshot, Report
from tilewright.runtime import AnyProgram, read_program, write_atomically, write_program
from tilewright.runtime.feeds import Shapes, Values
from tilewright.runtime.files import SourceFile
from tilewright.target import Device

if TYPE_CHECKING:
    from tilewright.graph.graph import Graph

_ROOM_LEFT = 1 << 30  # on the disk, which the cache must not fill


def _own_digest() -> str:
    """Of Tilewright's source, since a clone changes while its version does not."""
    digest = hashlib.sha256(__version__.encode())
    for folder, folders, names in os.walk(os.path.dirname(__file__)):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".ll", ".wgsl")):
                with suppress(OSError), open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read() + b"\0")
    return digest.hexdigest()


_IMPORTED = _own_digest()  # the code that this process runs, even if it is upgraded meanwhile


@dataclass(frozen=True)
class _Summary:
    digest: str
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    defaults: Sequence[Port]
    metadata: Mapping[str, Any]


class _Summarised(Frontend):
    """A model that has been opened before. It is opened again only if it must be compiled."""

    def __init__(self, path: str, file: SourceFile, summary: _Summary, opened: Frontend | None) -> None:
        self.files, self._path, self._summary, self._opened = (file,), path, summary, opened

    def digest(self) -> str:
        return self._summary.digest

    def ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        return self._summary.inputs, self._summary.outputs

    def defaults(self) -> Sequence[Port]:
        return self._summary.defaults

    def metadata(self) -> Mapping[str, Any]:
        return self._summary.metadata

    def to_graph(self, shapes: Shapes | None, values: Values | None) -> "Graph":
        return self._open().to_graph(shapes, values)

    def in_memory(self) -> Frontend:
        return self._open().in_memory()

    def node_count(self) -> int:
        return self._open().node_count()

    def weights_digest(self) -> str | None:
        return self._open().weights_digest()

    def sample_shapes(self) -> Shapes:
        return self._open().sample_shapes()

    def index_limit(self, name: str) -> int:
        return self._open().index_limit(name)

    def _open(self) -> Frontend:
        opened = self._opened or open_model(self._path)
        if opened.files != self.files:
            raise ModelError(
                f"{self._path!r} changed while it was being read. Try again once it has been saved."
            )
        self._opened = opened
        return opened


def open_cached(source: Source) -> Frontend:
    """As `open_model`, but a file whose contents have been seen before is not parsed until it has to be."""
    if not (isinstance(source, str | os.PathLike) and cache.most_bytes() and os.path.isfile(source)):
        return open_model(source)
    path, file = os.fsdecode(source), SourceFile.at(source)
    entry = _summary_entry(file)
    if entry and (summary := _read_summary(entry)):
        return _Summarised(path, file, summary, None)
    opened = open_model(source)
    digest = opened.digest() if opened.files == (file,) else None
    if not (entry and digest):
        return opened
    summary = _Summary(digest, *opened.ports(), opened.defaults(), opened.metadata())
    with suppress(OSError, TypeError, Error):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(entry, [json.dumps(asdict(summary)).encode()], durable=False)
    return _Summarised(path, file, summary, opened)


def _summary_entry(file: SourceFile) -> Path | None:
    contents, onnx = file.digest(), importlib.util.find_spec("onnx")
    if contents is None or onnx is None or onnx.origin is None:
        return None
    entry = _path_for(contents, SourceFile.at(onnx.origin))  # which shows an upgrade, with no import
    return entry and entry.with_suffix(".json")


def _read_summary(entry: Path) -> _Summary | None:
    def port(name: str, dtype: str, dims: list[Any] | None, kind: str) -> Port:
        return Port(name, dtype, None if dims is None else tuple(dims), kind)

    try:
        fields = json.loads(entry.read_bytes())
        inputs, outputs, defaults = (
            [port(**x) for x in fields[key]] for key in ("inputs", "outputs", "defaults")
        )
        summary = _Summary(fields["digest"], inputs, outputs, defaults, fields["metadata"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    cache.touch(entry)
    return summary


def cached_program(
    model: Frontend, device: Device, options: Options, report: Report, make: Callable[[Report], AnyProgram]
) -> AnyProgram:
    """What `make` gives, from the cache if it is there. Any records in `options` must be a snapshot."""
    limit = cache.most_bytes()
    entry = _entry(model, device, options) if limit else None
    if entry is None:
        return make(report)
    if found := _read(entry):
        program, warnings, reports = found
        program = program.on_device(device.index)
        for text in warnings:
            warn(text)
    else:
        reports = []
        with recording_warnings() as warnings:
            program = make(reports.append)
        with suppress(OSError, Error):
            _write(entry, program, {"warnings": warnings, "reports": reports}, limit)
    for text in reports:
        report(text)
    return program


def _entry(model: Frontend, device: Device, options: Options) -> Path | None:
    """The entry's path with no suffix, or None if this compile is not to be cached."""
    try:
        described = _describe(options)
    except (AttributeError, TypeError, ValueError):
        return None  # compiling will say what is wrong with them
    contents = model.digest()
    if contents is None:
        return None
    compilers: list[object] = [sys.version, np.__version__, llvmlite.__version__]
    if device.kind != "cpu":
        from tilewright.codegen.gpu import toolchain

        compilers.append(toolchain.version(device))
    return _path_for(contents, described, device, compilers)


def _path_for(*identity: object) -> Path | None:
    """None if there is no folder that can be trusted."""
    with suppress(OSError, RuntimeError):
        folder = cache.root() / "models"
        if cache.is_private(folder):
            return folder / cache.entry_name(_IMPORTED, *identity)
    return None


def _describe(options: Options) -> object:
    """Data with a repr that leaves nothing out. An option that is not named here is described as it is."""
    shapes, values, records = options.input_shapes, options.input_values, options.records
    if shapes is not None and not all(isinstance(x, list | tuple | np.ndarray) for x in shapes.values()):
        raise TypeError("a shape that may be read only once")
    return (
        replace(options, input_shapes=None, input_values=None, records=None),
        None if shapes is None else [(name, list(shape)) for name, shape in shapes.items()],
        None if values is None else [(name, _describe_value(value)) for name, value in values.items()],
        (records.path, records.by_task) if isinstance(records, RecordsSnapshot) else records,
    )


def _describe_value(value: object) -> object:
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError("not numbers")
    return type(value), array.dtype, array.shape, hashlib.sha256(array.tobytes()).hexdigest()


def _read(entry: Path) -> tuple[AnyProgram, list[str], list[str]] | None:
    """The program, its warnings and its reports, unless the entry is missing or damaged."""
    try:
        said = json.loads(entry.with_suffix(".json").read_bytes())
        found = read_program(entry.with_suffix(".tw")), [*said["warnings"]], [*said["reports"]]
    except (OSError, ValueError, LookupError, TypeError, Error):
        return None
    cache.touch(entry.with_suffix(".json"), entry.with_suffix(".tw"))
    return found


def _write(entry: Path, program: AnyProgram, said: Mapping[str, list[str]], limit: int) -> None:
    nbytes = program.constants.size + sum(map(len, program.images))
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    has_room = nbytes < limit and nbytes + _ROOM_LEFT < shutil.disk_usage(entry.parent).free
    if has_room and cache.is_private(entry.parent) and _own_digest() == _IMPORTED:
        announce("caching the model")
        write_atomically(entry.with_suffix(".json"), [json.dumps(said).encode()], durable=False)
        write_program(program, entry.with_suffix(".tw"), durable=False)
    cache.shrink_to(limit)
