"""A session's model: opened as its options say, and compiled again for feeds that the first cannot take.

ONNX Runtime lets a feed replace an initialiser, and lets two inputs disagree about a dimension's name.
Code that allowed for either from the start would be slower for everyone.
"""

import os
import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.compat.onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, NoSuchFile, as_also
from tilewright.compat.onnxruntime.options import SessionOptions
from tilewright.driver import compile
from tilewright.errors import InputError, ModelError
from tilewright.fork import new_lock
from tilewright.frontend import Frontend, Port, Source
from tilewright.model_cache import open_cached
from tilewright.runtime import Engine, engine_of, load
from tilewright.runtime.feeds import Dims
from tilewright.runtime.files import SourceFile
from tilewright.runtime.model import Feeds

if TYPE_CHECKING:
    from tilewright.frontend.onnx.reading import OnnxModel

_FOLDER = "session.model_external_initializers_file_folder_path"
_MOST_KEPT = 8  # beside the first, since each holds its own copy of the weights


class Compiled:
    """`engine` takes the feeds that keep to what the model declares, and `engine_for` finds one for any."""

    def __init__(
        self, source: Source, options: SessionOptions, target: str, keywords: Mapping[str, Any]
    ) -> None:
        self._options, self._keywords, self._lock = options, dict(keywords), new_lock()
        self._others: dict[Hashable, Engine] = {}
        self._source: Source | None = None
        self._held: int | None = None
        self.inputs: Sequence[Port] = ()
        self.outputs: Sequence[Port] = ()
        self.defaults: Sequence[Port] = ()
        self.metadata: Mapping[str, Any] = {}
        # By its name alone: people open ONNX files of any name without trusting them to run native code.
        self.is_saved = isinstance(source, str | os.PathLike) and os.fsdecode(source).endswith(".tw")
        if not self.is_saved:
            self._keywords.setdefault("target", target)
        self.engine = self._load(source) if self.is_saved else self._compile(source)
        self._scalars = [x.name for x in self.engine.inputs if not x.shape and x.kind == "tensor"]
        self._names = {x.name for x in self.engine.inputs}

    def is_usual(self, feeds: Feeds) -> bool:
        """A quick test. If the first engine then refuses the feeds, another may still take them."""
        if self._others or feeds.keys() != self._names:
            return False
        return all(getattr(feeds[name], "ndim", 1) == 0 for name in self._scalars)

    def engine_for(self, feeds: Feeds) -> Engine:
        shapes = {**self._fed_defaults(feeds), **self._disagreements(feeds), **self._raised_scalars(feeds)}
        if not shapes or self._source is None:
            return self.engine
        key = tuple(sorted(shapes.items()))
        with self._lock:
            engine = self._others.pop(key, None) or self._compile_again(self._source, shapes)
            self._others[key] = engine
            if len(self._others) > _MOST_KEPT:
                del self._others[next(iter(self._others))]
        return engine

    def __getstate__(self) -> dict[str, Any]:
        """The other versions stay behind, and so does the open file."""
        return vars(self) | {"_others": {}, "_lock": None, "_held": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=new_lock())

    def _load(self, path: Any) -> Engine:
        options, others = self._options, [name for name in self._keywords if name != "threads"]
        if options._initializers or options._external or options._files:
            others.append("the options that replace its weights")
        if others:
            raise InputError(f"'{path}' is already compiled, so leave out {' and '.join(others)}.")
        try:
            return engine_of(load(path, self._keywords["threads"]))
        except ModelError as error:
            raise as_also(error, InvalidProtobuf if os.path.exists(path) else NoSuchFile) from None

    def _compile(self, source: Source) -> Engine:
        opened = self._open(source)
        self.metadata, self.defaults, (self.inputs, self.outputs) = (
            opened.metadata(),
            opened.defaults(),
            opened.ports(),
        )
        fixed = self._overridden(source)
        self.inputs = [replace(x, dims=fixed.get(x.name, x.dims)) for x in self.inputs]
        self.outputs = [replace(x, dims=_with_sizes(x.dims, self._options._by_name)) for x in self.outputs]
        if fixed:
            self._keywords["input_shapes"] = {**fixed, **(self._keywords.get("input_shapes") or {})}
        model = compile(opened, **self._keywords)
        if self._options.optimized_model_filepath:
            from tilewright.compat.onnxruntime.saving import save_optimised

            save_optimised(model, self._as_onnx(source), fixed, self._options)
        self._keep(source, opened)
        return engine_of(model)

    def _open(self, source: Source) -> Frontend:
        options = self._options
        try:
            if options._initializers or options._external or options._files or _FOLDER in options._entries:
                return self._as_onnx(source)
            return open_cached(source)
        except ModelError as error:
            is_missing = isinstance(source, str | os.PathLike) and not os.path.exists(source)
            raise as_also(error, NoSuchFile if is_missing else InvalidProtobuf) from None

    def _as_onnx(self, source: Source) -> "OnnxModel":
        from tilewright.frontend.onnx.reading import Supplied, open_onnx

        options = self._options
        files = {name: memoryview(data) for name, data in options._files.items()}
        tensors = options._external | options._initializers
        return open_onnx(source, Supplied(options._entries.get(_FOLDER, ""), tensors, files))

    def _overridden(self, source: Source) -> dict[str, tuple[int | str | None, ...]]:
        """The inputs with a dimension that the options fix."""
        found = {x.name: _with_sizes(x.dims, self._options._by_name) or () for x in self.inputs}
        if by_denotation := self._options._by_denotation:
            for x in (x for x in self._as_onnx(source).proto.graph.input if x.name in found):
                pairs = zip(x.type.tensor_type.shape.dim, found[x.name])
                found[x.name] = tuple(by_denotation.get(dim.denotation.lower(), n) for dim, n in pairs)
        return {x.name: found[x.name] for x in self.inputs if x.dims and x.dims != found[x.name]}

    # Compiling again.

    def _keep(self, source: Source, opened: Frontend) -> None:
        """A file is held open, so that it can be read again after it is deleted or replaced."""
        names = [n for x in self.inputs for n in x.dims or () if isinstance(n, str)]
        if not (self.defaults or len(set(names)) < len(names) or any(x.dims == () for x in self.inputs)):
            return
        self._files = opened.files
        if isinstance(source, bytes) or (isinstance(source, str) and source.startswith("hf://")):
            self._source = source
        elif isinstance(source, str | os.PathLike) and os.path.isfile(source):
            self._source, self._held = os.path.abspath(source), os.open(source, os.O_RDONLY)
            weakref.finalize(self, os.close, self._held)
        else:
            self._source = opened.in_memory()

    def _compile_again(self, source: Source, shapes: Mapping[str, Dims]) -> Engine:
        opened = source if isinstance(source, Frontend) else None
        if not opened and all(SourceFile.at(file.path) == file for file in self._files):
            with suppress(ModelError):
                opened = found if (found := self._open(source)).files == self._files else None
        shapes = {**(self._keywords.get("input_shapes") or {}), **shapes}
        model = opened or self._open(self._held_contents())
        try:
            return engine_of(compile(model, **{**self._keywords, "input_shapes": shapes}))
        except ModelError:
            return self.engine  # which takes one element for a scalar, or else says what does not fit

    def _held_contents(self) -> bytes:
        own, *others = self._files
        if self._held is not None and not others:
            contents = os.pread(self._held, os.fstat(self._held).st_size, 0)
            if SourceFile.at(own.path, self._held).identity == own.identity:
                return contents
        raise ModelError(
            f"these feeds need the model to be compiled again, but {own.path!r} or its external data has "
            "changed since the session was made. Make a new session."
        )

    def _fed_defaults(self, feeds: Feeds) -> dict[str, Dims]:
        fed = [x for x in self.defaults if x.name in feeds and x.name not in self._names]
        ranks = {x.name: len(_shape_of(feeds[x.name]) if x.dims is None else x.dims) for x in fed}
        return {name: (None,) * rank for name, rank in ranks.items()}

    def _disagreements(self, feeds: Feeds) -> dict[str, Dims]:
        """The shapes of the inputs that share a name for sizes that differ, with a name for each place."""
        ports = [
            x for x in (*self.inputs, *self.defaults) if x.name in feeds and x.dims and x.kind == "tensor"
        ]
        sizes: dict[object, set[int]] = {}
        for x in ports:
            for dim, n in zip(x.dims or (), _shape_of(feeds[x.name])):
                sizes.setdefault(dim, set()).add(n)
        loose = {dim for dim, found in sizes.items() if isinstance(dim, str) and len(found) > 1}
        own = {x.name: x.shape for x in self.engine.inputs}
        return {
            x.name: tuple(
                f"{x.name}.{d}" if n in loose else n for d, n in enumerate(own.get(x.name, x.dims or ()))
            )
            for x in ports
            if loose.intersection(x.dims or ())
        }

    def _raised_scalars(self, feeds: Feeds) -> dict[str, Dims]:
        """A scalar may be fed with axes, and the nodes that read it then see them."""
        shapes = {name: _shape_of(feeds[name]) for name in self._scalars if name in feeds}
        return {name: tuple(1 if n == 1 else None for n in x) for name, x in shapes.items() if x}


def _shape_of(value: Any) -> tuple[int, ...]:
    try:
        return tuple(np.shape(value))
    except ValueError:
        return ()  # the engine says what is wrong with it


def _with_sizes(
    dims: tuple[int | str | None, ...] | None, sizes: Mapping[str, int]
) -> tuple[int | str | None, ...] | None:
    return dims and tuple(sizes.get(n, n) if isinstance(n, str) else n for n in dims)
