"""Front ends: a model in some framework's format in, a `Graph` of `ops` out.

Sizes that the model does not fix become symbols. A front end is imported only when a model needs it,
which one that is in the cache does not.
"""

import importlib.util
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, runtime_checkable

from tilewright.errors import InputError, UnsupportedError, install_command, printable
from tilewright.frontend.hub import local_path
from tilewright.runtime import TensorSpec
from tilewright.runtime.feeds import Shapes, Values
from tilewright.runtime.files import SourceFile

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram
    from torch.nn import Module

    from tilewright.frontend.pytorch.model import AtenModel
    from tilewright.graph.graph import Graph
else:
    ModelProto = ExportedProgram = Module = object

T = TypeVar("T")

GGUF_MAGIC = b"GGUF"
LANGUAGE_CONFIGS = ("genai_config.json", "config.json")  # a folder with either is opened as a language model


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size, a symbol or None; `dims` is None if the rank is unknown.

    The `kind` is as in a `TensorSpec`.
    """

    name: str
    dtype: str
    dims: tuple[int | str | None, ...] | None
    kind: str = "tensor"

    @property
    def shape_text(self) -> str:
        if self.dims is None:
            return "[...]"
        return f"[{', '.join('?' if d is None else printable(d) for d in self.dims)}]"

    @property
    def spec(self) -> TensorSpec:
        """As a model that is not yet compiled describes it."""
        dims = ("...",) if self.dims is None else tuple("?" if n is None else n for n in self.dims)
        return TensorSpec(self.name, dims, self.dtype, self.kind)

    def __str__(self) -> str:
        return f"{self.name!r}: {self.spec.type_text}{self.shape_text}"


@runtime_checkable
class Frontend(Protocol):
    """One version of a model, opened in its own format. A job may look at it more than once."""

    files: tuple[SourceFile, ...]  # that it was read from, which no result may replace

    def ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        """Its inputs and its outputs, as it declares them."""

    def defaults(self) -> Sequence[Port]:
        """Inputs that have a value of their own. Each is a constant unless it is given a shape or a value."""
        return ()

    def to_graph(self, shapes: Shapes | None, values: Values | None) -> "Graph":
        """Start from `inputs.new_graph`. Raise `OpenInputsError` if more shapes or values must be known."""

    def in_memory(self) -> "Frontend":
        """A copy that needs no file and can be pickled, for compiling at first use."""
        return self

    def digest(self) -> str | None:
        """Of all that `to_graph` depends on, for the model cache. With None, it is never cached."""
        return None

    def weights_digest(self) -> str | None:
        """Of its weights and operators, however they were stored. Tuned arithmetic is tied to it."""
        return self.digest()

    def metadata(self) -> Mapping[str, Any]:
        """What it says of itself, as JSON can hold it, by the fields of ONNX Runtime's `ModelMetadata`."""
        return {}

    def node_count(self) -> int:
        """How many operators it has in its own format, for the report."""
        return len(self.to_graph(None, None).nodes)

    def sample_shapes(self) -> Shapes:
        """For made-up inputs whose typical sizes would not do."""
        return {}

    def index_limit(self, name: str) -> int:
        """The length of the shortest table that this input indexes, or 0. Made-up inputs stay below it."""
        return 0


Source: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | ExportedProgram | Module | Frontend

# Each returns None for what is not in its format. What none takes is read as ONNX, which says what is wrong.
OPENERS: list[Callable[[object], Frontend | None]] = []


def fed_ports(inputs: Sequence[Port], defaults: Sequence[Port], *given: object) -> list[Port]:
    """The inputs, with those of the defaults that some of the `given` mappings name."""
    named = {name for mapping in given if isinstance(mapping, Mapping) for name in mapping}
    return [*inputs, *(port for port in defaults if port.name in named)]


def fed_shapes(ports: Sequence[Port], arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """As `input_shapes`. An array for a sequence lists its tensors along its first axis."""
    sequences = {port.name for port in ports if port.spec.is_sequence}
    return {name: x.shape[1:] if name in sequences else x.shape for name, x in arrays.items()}


def open_model(source: Source) -> Frontend:
    if isinstance(source, Frontend):
        return source
    for opener in OPENERS:
        if opened := opener(source):
            return opened
    if _is_from_pytorch(source, "nn", "Module"):
        raise InputError("a module needs example_inputs: a tensor, a tuple of them, or a dict by keyword.")
    if _is_from_pytorch(source, "export", "ExportedProgram"):
        from tilewright.frontend.pytorch.exported import open_program

        return open_program(source)
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        if is_pt2(path):
            return open_pt2(path)
        if is_gguf(path):
            from tilewright.frontend.gguf import GgufModel

            return GgufModel(local_path(path))
        if is_language_model(path):
            return open_onnx_decoder(path)
    from tilewright.frontend.onnx import open_onnx

    return open_onnx(source)


def traced(model: T, example_inputs: object, shapes: Shapes | None) -> T | Frontend:
    """A PyTorch module as it runs on these inputs. With none, any model is left as it is."""
    if example_inputs is None:
        return model
    if not _is_from_pytorch(model, "nn", "Module"):
        raise InputError("example_inputs are for a torch.nn.Module. For another model, give input_shapes.")
    from tilewright.frontend.pytorch.exported import open_module

    return open_module(model, example_inputs, shapes)


def _is_from_pytorch(source: object, package: str, kind: str) -> bool:
    """Nothing can be until the user has imported PyTorch."""
    return isinstance(source, getattr(sys.modules.get(f"torch.{package}"), kind, ()))


def is_pt2(path: str) -> bool:
    return re.search(r"\.pt2(@[^/]+)?$", path, re.IGNORECASE) is not None


def open_pt2(path: str) -> "AtenModel":
    if not importlib.util.find_spec("torch"):
        raise UnsupportedError(f"only PyTorch reads {path!r}. Install it with {install_command('torch')}.")
    from tilewright.frontend.pytorch.exported import open_saved

    return open_saved(os.fspath(local_path(path)))


def is_language_model(path: str) -> bool:
    return is_gguf(path) or any(os.path.isfile(os.path.join(path, name)) for name in LANGUAGE_CONFIGS)


def is_gguf(path: str) -> bool:
    """By its name, or by its first bytes, since Ollama names its files by their hashes."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            if file.read(len(GGUF_MAGIC)) == GGUF_MAGIC:
                return True
    return re.search(r"\.gguf(@[^/]+)?$", path, re.IGNORECASE) is not None and not os.path.isdir(path)


def open_onnx_decoder(source: str) -> Frontend:
    from tilewright.frontend.onnx.decoder import OnnxDecoder
    from tilewright.frontend.onnx.language_folder import LanguageFolder

    return OnnxDecoder(LanguageFolder(source))
