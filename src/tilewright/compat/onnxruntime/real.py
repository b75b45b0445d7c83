"""The real ONNX Runtime, once `install` has taken its names. It serves its own tools, and any fallback."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import Any

from tilewright.compat.onnxruntime.options import SessionOptions
from tilewright.compat.onnxruntime.providers import Settings


@dataclass
class RealPackage:
    names: SimpleNamespace | None = None  # as they were
    takes_refusals: bool = False

    def is_calling(self) -> bool:
        """Whether a session is being made by the package's own code, such as its optimiser."""
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(__package__):
            frame = frame.f_back
        return bool(self.names) and frame.f_code.co_filename.startswith(self._folder())

    def session(
        self, source: Any, options: SessionOptions, providers: Sequence[tuple[str, Settings]], **keywords: Any
    ) -> Any:
        assert self.names
        source = source.SerializeToString() if hasattr(source, "SerializeToString") else source
        wanted = [(name, dict(settings)) for name, settings in providers] or None
        values = {
            name: self.names.OrtValue.ortvalue_from_numpy(x)
            for name, x in (options._initializers | options._external).items()
        }
        session = self.names.InferenceSession(source, self._options(options, values), wanted, **keywords)
        session.lent_values = values  # it does not keep them alive by itself
        return session

    def _folder(self) -> str:
        return os.path.join(os.path.dirname(getattr(self.names, "__file__", "")), "")

    def _options(self, ours: SessionOptions, values: dict[str, Any]) -> Any:
        assert self.names
        theirs = self.names.SessionOptions()
        for name in (
            x.name for x in fields(ours) if not x.name.startswith("_") and getattr(ours, x.name) != x.default
        ):
            value = getattr(ours, name)
            setattr(
                theirs,
                name,
                os.fspath(value)
                if isinstance(value, str | os.PathLike)
                else type(getattr(theirs, name))(int(value)),
            )
        for add, added in (
            (theirs.add_session_config_entry, ours._entries),
            (theirs.add_free_dimension_override_by_name, ours._by_name),
            (theirs.add_free_dimension_override_by_denotation, ours._by_denotation),
            (theirs.add_initializer, {name: values[name] for name in ours._initializers}),
        ):
            for pair in added.items():
                add(*pair)
        if ours._external:
            theirs.add_external_initializers([*ours._external], [values[name] for name in ours._external])
        if files := ours._files:
            theirs.add_external_initializers_from_files_in_memory(
                [*files], [*files.values()], [*map(len, files.values())]
            )
        for library in ours._libraries:
            theirs.register_custom_ops_library(library)
        return theirs


REAL = RealPackage()
