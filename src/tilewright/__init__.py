"""Tilewright: an auto-tuning deep-learning compiler. `docs/api.md` lists what is public."""

import importlib
from typing import TYPE_CHECKING

from tilewright import fork  # noqa: F401  (its hooks must be there before anything else is imported)
from tilewright.errors import (
    Error,
    ExpressionError,
    InputError,
    ModelError,
    ScheduleError,
    TargetError,
    TuningError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from tilewright import ops, te
    from tilewright.compat.onnxruntime import InferenceSession
    from tilewright.deploy.job import export
    from tilewright.driver import compile, tune
    from tilewright.ir.layout import Layout
    from tilewright.kernels import Function, build
    from tilewright.language import LanguageModel, TokenSequence
    from tilewright.runtime import Model, TensorSpec, load
    from tilewright.schedule import Schedule
else:
    # Imported at first use, so that loading a saved model never pays for the compiler or for ONNX.
    _HOMES = {
        **dict.fromkeys(("compile", "tune"), "driver"),
        **dict.fromkeys(("Function", "build"), "kernels"),
        **dict.fromkeys(("Model", "TensorSpec", "load"), "runtime"),
        **dict.fromkeys(("LanguageModel", "TokenSequence"), "language"),
        "export": "deploy.job",
        "InferenceSession": "compat.onnxruntime",
        "Layout": "ir.layout",
        "Schedule": "schedule",
    }

    def __getattr__(name: str) -> object:
        if name in ("ops", "te"):
            return importlib.import_module(f"tilewright.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
        return getattr(importlib.import_module(f"tilewright.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__version__ = "0.2.0"
__all__ = [
    "Error",
    "ExpressionError",
    "Function",
    "InferenceSession",
    "InputError",
    "LanguageModel",
    "Layout",
    "Model",
    "ModelError",
    "Schedule",
    "ScheduleError",
    "TargetError",
    "TensorSpec",
    "TokenSequence",
    "TuningError",
    "UnsupportedError",
    "build",
    "compile",
    "export",
    "load",
    "ops",
    "te",
    "tune",
]
