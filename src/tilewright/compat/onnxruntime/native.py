"""What stands behind a session, where ONNX Runtime has its native one: a compiled model, or a fallback."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.compat.onnxruntime.binding import plain, type_text
from tilewright.compat.onnxruntime.capi.onnxruntime_pybind11_state import (
    Fail,
    NoSuchFile,
    RuntimeException,
    as_also,
)
from tilewright.compat.onnxruntime.compiled import Compiled
from tilewright.compat.onnxruntime.options import RunOptions, SessionOptions
from tilewright.compat.onnxruntime.profiling import Profiler
from tilewright.compat.onnxruntime.providers import Provider, Settings, choose
from tilewright.compat.onnxruntime.real import REAL
from tilewright.errors import Error, InputError, ModelError, UnsupportedError, warn
from tilewright.frontend import Port, Source
from tilewright.options import OptionKeywords
from tilewright.runtime import Engine, TensorSpec
from tilewright.runtime.feeds import check_names, near_matches, unknown_name
from tilewright.runtime.gpu.engine import GpuEngine
from tilewright.runtime.gpu.executable import Place
from tilewright.runtime.gpu.tensors import gpu_of
from tilewright.runtime.model import Buffers, Feeds, Outputs

_OUR_KEYWORDS = {"target", "records", "threads", "scheduler", "certificates", *OptionKeywords.__annotations__}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class NativeSession:
    def __init__(
        self,
        source: Source,
        options: SessionOptions,
        providers: Sequence[tuple[str, Settings]],
        keywords: Mapping[str, Any],
    ) -> None:
        self._source, self.session_options, self._wanted = source, options, providers
        self._our_keywords = {name: x for name, x in keywords.items() if name in _OUR_KEYWORDS}
        self._their_keywords = {name: x for name, x in keywords.items() if name not in _OUR_KEYWORDS}
        for name in self._their_keywords:
            if near := near_matches(name, _OUR_KEYWORDS, cutoff=0.85):
                warn(f"the argument {name!r} is ignored. Did you mean {near}?")
        self.compiled: Compiled | None = None
        self.real: Any = None
        self.profiling_start_time_ns = 0
        self._profiler: Profiler | None = None
        try:
            if REAL.is_calling():
                self._hand_over()
            else:
                self._compile(choose(providers))
        except Error as error:
            self._refused(error)

    def run(self, names: Sequence[str] | None, feeds: Feeds, options: RunOptions | None = None) -> list[Any]:
        for name in names or ():
            if name not in self._output_names:
                raise as_also(unknown_name("output", name, self._output_names))
        outputs = self.outputs(names or self._output_names, feeds, options)
        return [outputs[name] for name in names or self._output_names]

    def outputs(
        self, names: Sequence[str], feeds: Feeds, options: RunOptions | None, into: Buffers = None
    ) -> Outputs:
        """At least those that are named."""
        if options:
            _check_wanted(options)
        outputs = None
        try:
            if self.compiled:
                outputs = self._run_compiled(self.compiled, feeds, into)
        except UnsupportedError as error:  # of a model that is compiled at first use
            self._refused(error)
        except Error as error:
            is_a_nodes = str(error).startswith("node ")  # for which ONNX Runtime has three classes
            raise (
                as_also(as_also(error), Fail, RuntimeException) if is_a_nodes else as_also(error)
            ) from None
        if outputs is None:
            outputs = dict(zip(names, self.real.run(names, {name: plain(x) for name, x in feeds.items()})))
        if options:
            _check_wanted(options)
        return outputs

    def check_complete(self, feeds: Feeds) -> None:
        """ONNX Runtime checks this in Python, and so raises a ValueError."""
        specs = self.compiled.engine.inputs if self.compiled else ()
        if any(x.name not in feeds and not x.is_optional for x in specs):
            defaults = {x.name for x in self.overridable_initializers} - {x.name for x in specs}
            try:
                check_names({name: None for name in feeds if name not in defaults}, specs)
            except InputError as error:
                raise as_also(error, ValueError) from None

    def serves(self, providers: Sequence[tuple[str, Settings]]) -> bool:
        return bool(self.compiled and (self.compiled.is_saved or choose(providers) == self._provider))

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self.real:
            return {
                name: self.real.get_provider_options().get(name, {}) for name in self.real.get_providers()
            }
        return self._provider.with_cpu()

    def end_profiling(self) -> str:
        if self.real:
            return str(self.real.end_profiling())
        profiler, self._profiler = self._profiler, None
        return (self._write_profile() or "") if profiler else ""

    def __getstate__(self) -> dict[str, Any]:
        """A profile stays with the process that began it."""
        return {name: x for name, x in vars(self).items() if name != "_write_profile"} | {"_profiler": None}

    def _compile(self, provider: Provider) -> None:
        options, keywords = self.session_options, self._our_keywords
        profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        self.compiled = compiled = Compiled(
            self._source, options, provider.target, {"threads": threads, **keywords}
        )
        engine = compiled.engine
        # A compiled model runs on the kind of device that it was compiled for, whatever the providers.
        self._provider = Provider.for_kind(engine.program.kind) if compiled.is_saved else provider
        self.inputs_meta = _arguments(engine.inputs, compiled.inputs)
        self.outputs_meta = _arguments(engine.outputs, compiled.outputs, completed=True)
        self.overridable_initializers = _arguments([x.spec for x in compiled.defaults], compiled.defaults)
        self.model_meta, self._output_names = (
            ModelMetadata(**compiled.metadata),
            [x.name for x in engine.outputs],
        )
        if profiler:
            profiler.loaded()
            self._profiler, self.profiling_start_time_ns = profiler, profiler.start_ns
            self._write_profile = weakref.finalize(self, profiler.write)

    def _refused(self, error: Error) -> None:
        is_refusal = isinstance(error, UnsupportedError | ModelError) and not isinstance(error, NoSuchFile)
        if not (is_refusal and REAL.takes_refusals):
            raise (as_also(as_also(error), Fail) if is_refusal else as_also(error)) from None
        name = os.fsdecode(self._source) if isinstance(self._source, str | os.PathLike) else "this model"
        warn(f"ONNX Runtime runs {name}, because Tilewright refuses it: {error}")
        self._hand_over()

    def _hand_over(self) -> None:
        real = REAL.session(self._source, self.session_options, self._wanted, **self._their_keywords)
        self.inputs_meta, self.outputs_meta = real.get_inputs(), real.get_outputs()
        self.overridable_initializers, self.model_meta = (
            real.get_overridable_initializers(),
            real.get_modelmeta(),
        )
        self._output_names = [x.name for x in self.outputs_meta]
        self.real, self.compiled = real, None

    def _run_compiled(self, compiled: Compiled, feeds: Feeds, into: Buffers) -> Outputs:
        if type(feeds) is dict and compiled.is_usual(feeds):
            try:
                return self._run_on(compiled.engine, feeds, into)
            except InputError:
                is_plain = all(isinstance(value, np.ndarray) for value in feeds.values())
                if is_plain and compiled.engine_for(feeds) is compiled.engine:
                    raise
        if not isinstance(feeds, Mapping):
            check_names(feeds, compiled.engine.inputs)
        self.check_complete(feeds)
        types = {x.name: x.dtype for x in compiled.engine.inputs if not x.is_sequence}
        feeds = {name: _converted(plain(value), types.get(name)) for name, value in feeds.items()}
        return self._run_on(compiled.engine_for(feeds), feeds, into)

    def _run_on(self, engine: Engine, feeds: Feeds, into: Buffers) -> Outputs:
        if isinstance(engine, GpuEngine):
            into = {**dict.fromkeys(self._output_names, Place.HOST), **(into or {})}
            into |= {name: Place.DEVICE for name, x in into.items() if gpu_of(x) not in (None, engine.gpu)}
            if (
                "user_compute_stream" in self._provider.settings
            ):  # a run is waited for, and so is what precedes it
                engine.gpu.synchronize()
        elif into:
            into = {name: x for name, x in into.items() if isinstance(x, np.ndarray)}
        if profiler := self._profiler:
            return profiler.run(engine, self._provider.name, feeds, into)
        return engine.run(feeds, None, into)


def _check_wanted(options: RunOptions) -> None:
    if options.terminate:
        raise as_also(Error("the run was ended, since the terminate flag of its RunOptions is set."))


def _converted(value: Any, dtype: str | None) -> Any:
    """A list of any numbers that the type holds exactly, such as [1, 0] for bool."""
    if isinstance(value, list) and dtype:
        with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            if np.array_equal(array := np.array(value).astype(dtype), value):
                return array
    return value


def _arguments(specs: Sequence[TensorSpec], ports: Sequence[Port], completed: bool = False) -> list[NodeArg]:
    """The shapes that the model declares, as ONNX Runtime gives them, or else those that we found."""
    declared, arguments = {port.name: port for port in ports}, []
    for spec in specs:
        port = declared.get(spec.name)
        kind = port.kind if port and port.dtype != "undefined" else spec.kind
        found: Sequence[int | str | None] = () if "..." in spec.shape else spec.shape
        shape = found if port is None or port.dims is None else port.dims
        if completed and len(shape) == len(found):
            shape = [m if n is None and isinstance(m, int) else n for n, m in zip(shape, found)]
        arguments.append(
            NodeArg(spec.name, type_text(spec.dtype, kind), [] if kind.endswith("sequence") else [*shape])
        )
    return arguments
