"""`InferenceSession`. Its private attributes are ONNX Runtime's too, since wrappers read them."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from tilewright.compat.onnxruntime.binding import IOBinding, OrtValue, plain, type_text
from tilewright.compat.onnxruntime.capi.onnxruntime_pybind11_state import Fail, as_also
from tilewright.compat.onnxruntime.compiled import Compiled
from tilewright.compat.onnxruntime.options import RunOptions, SessionOptions, snapshot
from tilewright.compat.onnxruntime.profiling import Profiler
from tilewright.compat.onnxruntime.providers import CPU, Provider, Providers, Settings, choose, paired
from tilewright.compat.onnxruntime.real import REAL
from tilewright.errors import Error, InputError, UnsupportedError, warn
from tilewright.frontend import Port, Source
from tilewright.options import OptionKeywords
from tilewright.runtime import Engine, TensorSpec
from tilewright.runtime.feeds import check_names, near_matches, unknown_name
from tilewright.runtime.model import Buffers, Feeds, Outputs

_OUR_KEYWORDS = {"target", "records", "threads", "scheduler", "certificates", *OptionKeywords.__annotations__}
_MOST_ASYNCHRONOUS = 4  # runs at once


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


class InferenceSession:
    """Compiles the model for the first provider that is here. `tilewright.compile`'s options go to it."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Settings] | None = None,
        **options: Any,
    ) -> None:
        self._source = path_or_bytes
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options_initial, self._sess_options = sess_options, snapshot(sess_options)
        self._enable_fallback, self._fallback_providers = bool(options.get("enable_fallback", True)), [CPU]
        self._read_config_from_model = False
        self._our_options = {name: x for name, x in options.items() if name in _OUR_KEYWORDS}
        self._their_options = {name: x for name, x in options.items() if name not in _OUR_KEYWORDS}
        for name in self._their_options:
            if near := near_matches(name, _OUR_KEYWORDS, cutoff=0.85):
                warn(f"the argument {name!r} is ignored. Did you mean {near}?")
        self._is_for_real_tools = REAL.is_calling()
        self._profiler: Profiler | None = None
        self._profiling_start_time_ns = 0
        self._start(paired(providers, provider_options) or list(self._sess_options._providers.items()))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        names = self._checked(output_names) if output_names else self._output_names
        outputs = self._run(names, input_feed, run_options)
        return [outputs[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = {name: plain(value) for name, value in input_dict_ort_values.items()}
        return [OrtValue(x) for x in self.run(output_names, feeds, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """The callback gets the outputs, the user's data, and a message that is empty unless it failed."""
        self._check_complete(input_feed)
        names, feeds = list(output_names or ()), dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(names, feeds, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, message)
            except Exception as error:  # a future would keep it to itself
                sys.excepthook(type(error), error, error.__traceback__)

        _background(os.getpid()).submit(work)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise as_also(InputError("a binding serves only the session that made it."), ValueError)
        try:
            if not iobinding._bound:
                raise InputError("no output is bound. Call bind_output for each one that you want.")
            iobinding._take(
                self._run([*iobinding._bound], iobinding._inputs, run_options, iobinding._buffers())
            )
        except Error as error:
            raise as_also(error, RuntimeError) from None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable_initializers)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Settings] | None = None
    ) -> None:
        wanted = paired(providers, provider_options)
        if not (self._compiled and (self._compiled.is_saved or choose(wanted) == self._provider)):
            self._start(wanted)

    def disable_fallback(self) -> None:
        """That is from a GPU to the CPU when a run fails, which never happens here."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        pass

    def end_profiling(self) -> str:
        """The name of the profile's file, or nothing if there is no profile."""
        if self._real:
            return str(self._real.end_profiling())
        profiler, self._profiler = self._profiler, None
        return (self._write_profile() or "") if profiler else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    @property
    def _sess(self) -> Any:
        """What wrappers read of the native session."""
        names = ("inputs_meta", "outputs_meta", "overridable_initializers", "model_meta")
        methods = ("run", "get_providers", "get_provider_options", "end_profiling")
        found = {name: getattr(self, f"_{name}") for name in names} | {
            name: getattr(self, name) for name in methods
        }
        return SimpleNamespace(**found, session_options=self._sess_options)

    def __getstate__(self) -> dict[str, Any]:
        """A profile stays with the process that began it."""
        return {name: x for name, x in vars(self).items() if name != "_write_profile"} | {"_profiler": None}

    def _start(self, providers: Sequence[tuple[str, Settings]]) -> None:
        self._wanted_providers = providers
        try:
            if self._is_for_real_tools:
                self._hand_over()
            else:
                self._compile(choose(providers))
        except UnsupportedError as error:
            self._refused(error)
        except Error as error:
            raise as_also(error) from None

    def _compile(self, provider: Provider) -> None:
        options, keywords = self._sess_options, self._our_options
        profiler = Profiler(options.profile_file_prefix) if options.enable_profiling else None
        if "target" in keywords and self._model_path and os.fsdecode(self._model_path).endswith(".tw"):
            raise InputError(f"'{self._model_path}' is already compiled, so leave out target.")
        threads = options.intra_op_num_threads if options.intra_op_num_threads > 0 else None
        compiled = Compiled(
            self._source, options, {"target": provider.target, "threads": threads, **keywords}
        )
        engine = compiled.engine
        self._compiled: Compiled | None = compiled
        self._real: Any = None
        # A compiled model runs on the kind of device that it was compiled for, whatever the providers.
        self._provider = Provider.for_kind(engine.program.kind) if compiled.is_saved else provider
        self._provider_options = self._provider.with_cpu()
        self._providers = list(self._provider_options)
        self._inputs_meta = _arguments(engine.inputs, compiled.inputs)
        self._outputs_meta = _arguments(engine.outputs, compiled.outputs)
        self._overridable_initializers = _arguments([x.spec for x in compiled.defaults], compiled.defaults)
        self._model_meta, self._output_names = (
            ModelMetadata(**compiled.metadata),
            [x.name for x in engine.outputs],
        )
        if profiler:
            profiler.loaded()
            self._profiler, self._profiling_start_time_ns = profiler, profiler.start_ns
            self._write_profile = weakref.finalize(self, profiler.write)

    def _refused(self, error: UnsupportedError) -> None:
        if not REAL.takes_refusals:
            raise as_also(error) from None
        warn(f"ONNX Runtime runs {self._model_path or 'this model'}, because Tilewright refuses it: {error}")
        self._hand_over()

    def _hand_over(self) -> None:
        real = REAL.session(self._source, self._sess_options, self._wanted_providers, **self._their_options)
        self._inputs_meta, self._outputs_meta = real.get_inputs(), real.get_outputs()
        self._overridable_initializers, self._model_meta = (
            real.get_overridable_initializers(),
            real.get_modelmeta(),
        )
        self._providers, self._provider_options = real.get_providers(), real.get_provider_options()
        self._output_names = [x.name for x in self._outputs_meta]
        self._real, self._compiled = real, None

    def _checked(self, names: Sequence[str]) -> Sequence[str]:
        for name in names:
            if name not in self._output_names:
                raise as_also(unknown_name("output", name, self._output_names))
        return names

    def _run(
        self, names: Sequence[str], feeds: Feeds, options: RunOptions | None, into: Buffers = None
    ) -> Outputs:
        if options:
            _check_wanted(options)
        try:
            outputs = self._run_compiled(self._compiled, feeds, into) if self._compiled else None
        except UnsupportedError as error:  # of a model that is compiled at first use
            outputs = None
            self._refused(error)
        except Error as error:
            raise as_also(error) from None
        if outputs is None:
            outputs = dict(zip(names, self._real.run(names, {name: plain(x) for name, x in feeds.items()})))
        if options:
            _check_wanted(options)
        return outputs

    def _run_compiled(self, compiled: Compiled, feeds: Feeds, into: Buffers) -> Outputs:
        if type(feeds) is dict and compiled.is_usual(feeds):
            try:
                return self._run_on(compiled.engine, feeds, into)
            except InputError:
                is_wrapped = any(isinstance(value, OrtValue) for value in feeds.values())
                if not is_wrapped and compiled.engine_for(feeds) is compiled.engine:
                    raise
        if not isinstance(feeds, Mapping):
            check_names(feeds, compiled.engine.inputs)
        self._check_complete(feeds)
        feeds = {name: plain(value) for name, value in feeds.items()}
        return self._run_on(compiled.engine_for(feeds), feeds, into)

    def _run_on(self, engine: Engine, feeds: Feeds, into: Buffers) -> Outputs:
        if profiler := self._profiler:
            return profiler.run(engine, self._providers[0], feeds, into)
        return engine.run(feeds, None, into)

    def _check_complete(self, feeds: Feeds) -> None:
        """ONNX Runtime checks this in Python, and so raises a ValueError."""
        specs = self._compiled.engine.inputs if self._compiled else ()
        if any(x.name not in feeds and not x.is_optional for x in specs):
            defaults = {x.name for x in self._overridable_initializers} - {x.name for x in specs}
            try:
                check_names({name: None for name in feeds if name not in defaults}, specs)
            except InputError as error:
                raise as_also(error, ValueError) from None


def _check_wanted(options: RunOptions) -> None:
    if options.terminate:
        raise as_also(Error("the run was ended, since the terminate flag of its RunOptions is set."), Fail)


@functools.cache
def _background(process: int) -> ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_MOST_ASYNCHRONOUS, "tilewright-run")


def _arguments(specs: Sequence[TensorSpec], ports: Sequence[Port]) -> list[NodeArg]:
    """The shapes that the model declares, as ONNX Runtime gives them, or else those that we found."""
    declared, arguments = {port.name: port for port in ports}, []
    for spec in specs:
        port = declared.get(spec.name)
        kind = port.kind if port and port.dtype != "undefined" else spec.kind
        shape = port.dims if port else None
        if shape is None:
            shape = () if "..." in spec.shape else spec.shape
        if kind.endswith("sequence"):
            shape = ()
        arguments.append(NodeArg(spec.name, type_text(spec.dtype, kind), list(shape)))
    return arguments
