"""`InferenceSession`. Its private attributes are ONNX Runtime's too, since wrappers read them."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.compat.onnxruntime.binding import IOBinding, OrtValue, plain
from tilewright.compat.onnxruntime.capi.onnxruntime_pybind11_state import as_also
from tilewright.compat.onnxruntime.native import ModelMetadata, NativeSession, NodeArg
from tilewright.compat.onnxruntime.options import RunOptions, SessionOptions, snapshot
from tilewright.compat.onnxruntime.providers import CPU, Providers, Settings, paired
from tilewright.errors import Error, InputError
from tilewright.fork import Threads
from tilewright.frontend import Source
from tilewright.runtime.model import Feeds

_MOST_ASYNCHRONOUS = 4  # runs at once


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
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options_initial, self._sess_options = sess_options, snapshot(sess_options)
        self._enable_fallback, self._fallback_providers = bool(options.get("enable_fallback", True)), [CPU]
        self._read_config_from_model = False
        self.__source, self.__keywords = path_or_bytes, options
        self.__start(paired(providers, provider_options) or list(self._sess_options._providers.items()))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: RunOptions | None = None
    ) -> list[Any]:
        return self._sess.run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = {name: plain(value) for name, value in input_dict_ort_values.items()}
        return [OrtValue(x) for x in self._sess.run(output_names, feeds, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """The callback gets the outputs, the user's data, and a message that is empty unless it failed."""
        native, names, feeds = self._sess, list(output_names or ()), dict(input_feed)
        native.check_complete(feeds)

        def work() -> None:
            try:
                outputs, message = native.run(names, feeds, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or type(error).__name__
            try:
                callback(outputs, user_data, message)
            except Exception as error:  # a future would keep it to itself
                sys.excepthook(type(error), error, error.__traceback__)

        _background(os.getpid()).submit(work)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if iobinding._session is not self:
            raise as_also(InputError("a binding serves only the session that made it."), ValueError)
        try:
            if not iobinding._bound:
                raise InputError("no output is bound. Call bind_output for each one that you want.")
            iobinding._take(
                self._sess.outputs([*iobinding._bound], iobinding._inputs, run_options, iobinding._buffers())
            )
        except Error as error:
            raise as_also(error, RuntimeError) from None

    def get_inputs(self) -> list[NodeArg]:
        return _copied(self._inputs_meta)

    def get_outputs(self) -> list[NodeArg]:
        return _copied(self._outputs_meta)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return _copied(self._overridable_initializers)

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
        if not self._sess.serves(wanted):
            self.__start(wanted)

    def disable_fallback(self) -> None:
        """That is from a GPU to the CPU when a run fails, which never happens here."""
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        pass

    def end_profiling(self) -> str:
        """The name of the profile's file, or nothing if there is no profile."""
        return self._sess.end_profiling()

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    def __start(self, providers: Sequence[tuple[str, Settings]]) -> None:
        self._sess = native = NativeSession(self.__source, self._sess_options, providers, self.__keywords)
        self._inputs_meta, self._outputs_meta = native.inputs_meta, native.outputs_meta
        self._overridable_initializers, self._model_meta = native.overridable_initializers, native.model_meta
        self._providers, self._provider_options = native.get_providers(), native.get_provider_options()
        self._profiling_start_time_ns = native.profiling_start_time_ns


def _copied(arguments: Sequence[NodeArg]) -> list[NodeArg]:
    """Programs fill in the shapes that they are given."""
    return [NodeArg(x.name, x.type, list(x.shape)) for x in arguments]


@functools.cache
def _background(process: int) -> Threads:
    """One for each process, since threads do not survive a fork."""
    return Threads(_MOST_ASYNCHRONOUS, "tilewright-run")
