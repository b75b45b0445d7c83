"""Execution providers, as targets."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from tilewright.compat.onnxruntime.capi.onnxruntime_pybind11_state import as_also
from tilewright.errors import InputError, TargetError, warn
from tilewright.runtime.gpu.tensors import GpuId
from tilewright.target import parse_target

Settings: TypeAlias = Mapping[str, Any]
Providers: TypeAlias = Sequence[str | tuple[str, Settings]]

CPU = "CPUExecutionProvider"
_TARGETS = {
    **dict.fromkeys(("CUDAExecutionProvider", "TensorrtExecutionProvider"), "cuda"),
    **dict.fromkeys(("ROCMExecutionProvider", "MIGraphXExecutionProvider"), "rocm"),
    CPU: "cpu",
}


class Provider(NamedTuple):
    name: str
    target: str
    settings: Settings

    @staticmethod
    def for_kind(kind: str) -> "Provider":
        return Provider(next((name for name, target in _TARGETS.items() if target == kind), CPU), kind, {})

    def with_cpu(self) -> dict[str, dict[str, str]]:
        """The options of a session's providers, of which the CPU's is always the last."""
        own = {"device_id": 0, **self.settings} if self.name != CPU else {}
        return {self.name: {key: str(value) for key, value in own.items()}, CPU: {}}


def get_all_providers() -> list[str]:
    return list(_TARGETS)


def get_available_providers() -> list[str]:
    return [provider for provider, target in _TARGETS.items() if not _absence(target)]


def get_device() -> str:
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def present_gpu(ordinal: int) -> GpuId | None:
    """Whichever vendor's is here, since programs call both "cuda"."""
    for gpu in (GpuId("cuda", ordinal), GpuId("rocm", ordinal)):
        with suppress(TargetError):
            gpu.queue()
            return gpu
    return None


def paired(providers: Providers | None, options: Sequence[Settings] | None) -> list[tuple[str, Settings]]:
    """Each provider with its settings, in whichever of the two ways they were given."""
    found: list[tuple[str, Settings]] = []
    for position, provider in enumerate([providers] if isinstance(providers, str) else providers or ()):
        match provider:
            case str():
                found.append((provider, options[position] if options and position < len(options) else {}))
            case (str() as name, Mapping() as settings):
                found.append((name, settings))
            case _:
                message = f"a provider is a name, or a name and a dict of options, not {provider!r}."
                raise as_also(InputError(message), ValueError)
    return found


def choose(providers: Sequence[tuple[str, Settings]]) -> Provider:
    """As in ONNX Runtime, one that is not there is passed over with a warning."""
    for name, settings in providers:
        if name == CPU:
            break
        target = f"{_TARGETS.get(name)} -device-index={settings.get('device_id', 0)}"
        reason = _absence(target) if name in _TARGETS else "Tilewright has nothing like it."
        if not reason:
            return Provider(name, target, dict(settings))
        warn(f"{name} is passed over: {reason}")
    return Provider(CPU, "cpu", {})


def _absence(target: str) -> str:
    try:
        parse_target(target)
    except TargetError as error:
        return str(error)
    return ""
