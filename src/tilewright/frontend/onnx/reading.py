"""Open an ONNX model from a path, the hub or memory, or say what is wrong with it or its external data."""

import copy
import hashlib
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from tilewright import limits
from tilewright.errors import Error, InputError, ModelError, UnsupportedError
from tilewright.frontend import GGUF_MAGIC, Frontend, Port
from tilewright.frontend.hub import SCHEME, HubFile, is_cached_beside
from tilewright.frontend.onnx import tensors
from tilewright.frontend.onnx.description import ModelDescription, describe_model, shortest_table
from tilewright.frontend.onnx.importer import import_model
from tilewright.frontend.onnx.traversal import graphs_in, too_deep
from tilewright.frontend.onnx.wire_format import OWN_FILE, WORTH_SKIPPING, nests_deeper, without_weights
from tilewright.graph.graph import Graph
from tilewright.runtime.feeds import Shapes, Values
from tilewright.runtime.files import LFS_EXPLANATION, LFS_START, SourceFile
from tilewright.runtime.twfile import MAGIC

_LOOKALIKES = {
    MAGIC: "a compiled Tilewright model, not an ONNX file. Load it with tw.load() or `tilewright run`.",
    GGUF_MAGIC: "a GGUF language model, not an ONNX file. Use tw.LanguageModel or `tilewright chat`.",
    LFS_START: LFS_EXPLANATION,
    b"PK\x03\x04": (
        "a zip archive, not an ONNX file. If torch.export.save wrote it, end its name in .pt2. If it is a "
        "PyTorch checkpoint, load it into its module, and compile that."
    ),
}
_ORT_FORMAT = b"ORTM"  # a flatbuffer's identifier
_IR_VERSION_TAG = b"\x08"  # the field that writers put first


@dataclass
class OnnxModel(Frontend):
    proto: onnx.ModelProto  # its large weights are still in their files, as pinned external data
    files: tuple[SourceFile, ...] = ()
    is_on_disk: bool = False  # whether the files hold all of it

    def ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        return self._description.inputs, self._description.outputs

    def defaults(self) -> Sequence[Port]:
        return self._description.defaults

    @cached_property
    def _description(self) -> ModelDescription:
        return describe_model(self.proto)

    def to_graph(self, shapes: Shapes | None, values: Values | None) -> Graph:
        graph = import_model(self.proto, shapes, values)
        self.check_whole()
        return graph

    def in_memory(self) -> "OnnxModel":
        proto = self_contained(self.proto)
        self.check_whole()
        return OnnxModel(proto)

    def digest(self) -> str | None:
        """A model that was given in memory may have been decrypted there, so it never goes to the disk."""
        digests = [file.digest() for file in self.files if self.is_on_disk]
        is_whole = all(SourceFile.at(file.path) == file for file in self.files)
        return repr((onnx.__version__, digests)) if digests and all(digests) and is_whole else None

    def weights_digest(self) -> str:
        model, digest = self.proto, hashlib.sha256()
        for tensor in _tensors(model):
            digest.update(repr((tensor.data_type, list(tensor.dims))).encode())
            if tensor.data_type != onnx.TensorProto.STRING:
                digest.update(tensors.array_of(tensor, f"the tensor {tensor.name!r}").tobytes())
        nodes = [node for owner in (*_graphs(model), *model.functions) for node in owner.node]
        names = [t.name for graph in _graphs(model) for t in graph.initializer]
        digest.update(repr([names, *((x.domain, x.op_type, *x.input, *x.output) for x in nodes)]).encode())
        attributes = [
            *(a for x in nodes for a in x.attribute),
            *(a for f in model.functions for a in f.attribute_proto),
        ]
        plain = (a for a in attributes if not any(map(a.HasField, ("t", "g", "sparse_tensor"))))
        digest.update(b"".join(x.SerializeToString() for x in (*plain, *model.opset_import)))
        return digest.hexdigest()[:32]

    def metadata(self) -> Mapping[str, Any]:
        model = self.proto
        return {
            "producer_name": model.producer_name,
            "graph_name": model.graph.name,
            "domain": model.domain,
            "description": model.doc_string,
            "graph_description": model.graph.doc_string,
            "version": model.model_version,
            "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
        }

    def node_count(self) -> int:
        return sum(self._description.operators.values())

    def index_limit(self, name: str) -> int:
        return shortest_table(name, self.proto.graph)

    def check_whole(self) -> None:
        """Once its weights are read. Files are saved in turn, so even a later change can mean a mixture."""
        if len(self.files) > 1:
            for file in self.files:
                file.check_unchanged()

    def __reduce__(self) -> tuple[object, ...]:
        """The weights go one by one, since protobuf writes no message of more than 2 GB."""
        bare = onnx.ModelProto()
        bare.CopyFrom(self.proto)
        del bare.graph.initializer[:]
        return _with_weights, (bare, list(self.proto.graph.initializer), self.files, self.is_on_disk)


def _with_weights(
    proto: onnx.ModelProto, weights: list[onnx.TensorProto], files: tuple[SourceFile, ...], is_on_disk: bool
) -> OnnxModel:
    proto.graph.initializer.extend(weights)
    return OnnxModel(proto, files, is_on_disk)


def read_model(source: object) -> onnx.ModelProto:
    return open_onnx(source).proto


@dataclass(frozen=True)
class Supplied:
    """Weights from elsewhere than the model and the files beside it."""

    folder: str = ""  # of the external data of a model in memory
    tensors: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # in place of initialisers
    files: Mapping[str, memoryview] = field(default_factory=dict)  # in place of external data, by location


def open_onnx(source: object, supplied: Supplied | None = None) -> OnnxModel:
    if isinstance(source, OnnxModel):
        return source
    remote, files = None, dict[str, SourceFile]()
    if isinstance(source, bytes | onnx.ModelProto):
        model = _parse(source, "the model") if isinstance(source, bytes) else source
        if not model.HasField("graph"):
            raise ModelError("the ModelProto has no graph.")
        model = copy.deepcopy(model) if supplied and model is source else model
        path = Path(supplied.folder, "the model") if supplied and supplied.folder else None
    elif isinstance(source, str | os.PathLike):
        remote = HubFile.at(source) if isinstance(source, str) and source.startswith(SCHEME) else None
        path = remote.download() if remote else Path(os.fsdecode(source))
        remote = remote and remote.at_commit_of(path)
        contents, files[OWN_FILE] = _contents(path)
        model = _parse(contents, repr(os.fsdecode(source)))
    else:
        raise InputError(f"a model is a path, bytes or an onnx.ModelProto, not a {type(source).__name__}.")
    is_on_disk = bool(files) and not (supplied and (supplied.tensors or supplied.files))
    if supplied:
        _supply(model, supplied)
    for tensor in _external_tensors(model):
        if path is None:
            raise ModelError(
                f"the tensor {tensor.name!r} is in an external file, and a model in memory has no folder to "
                "find it in. Pass the model's path."
            )
        location = tensors.external_fields(tensor).get("location", "")
        where = "data" if location == OWN_FILE else f"external data {location!r}"
        subject = f"the {where} of the tensor {tensor.name!r}"
        try:
            if location not in files:
                files[location] = SourceFile.at(_data_file(path, location, remote, subject))
            _complete(tensor, files[location], subject)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ModelError(f"cannot read {subject}: {error}.") from None
    return OnnxModel(model, tuple(files.values()), is_on_disk)


def _supply(model: onnx.ModelProto, supplied: Supplied) -> None:
    for tensor in (t for graph in graphs_in(model.graph) for t in graph.initializer):
        if (array := supplied.tensors.get(tensor.name)) is not None:
            own = f"{tensors.type_name(tensor.data_type)}{list(tensor.dims)}"
            if own != (given := f"{array.dtype.name}{list(array.shape)}"):
                raise InputError(f"the initialiser {tensor.name!r} is {own}, so {given} cannot replace it.")
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    contents = {os.path.normpath(location): data for location, data in supplied.files.items()}
    for tensor in _external_tensors(model):
        fields = tensors.external_fields(tensor)
        if (data := contents.get(os.path.normpath(fields.get("location", "")))) is not None:
            offset, length = _span(tensor, len(data), f"the data given for {fields.get('location')!r}")
            _inline(tensor, data[offset : offset + length])


def _inline(tensor: onnx.TensorProto, data: memoryview) -> None:
    tensor.raw_data = bytes(data)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def self_contained(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of what `read_model` gave, which outlives its files and any change to the original."""
    whole = copy.deepcopy(model)
    for tensor in _external_tensors(whole):
        _inline(tensor, tensors.external_bytes(tensor))
    return whole


def _contents(path: Path) -> tuple[bytes, SourceFile]:
    try:
        with path.open("rb") as file:
            own, status = SourceFile.at(path, file.fileno()), os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):  # a pipe
                return file.read(), own
            try:
                return file.read() if status.st_size < WORTH_SKIPPING else without_weights(file), own
            except DecodeError:
                file.seek(0)
                raise _not_a_model(file.read(WORTH_SKIPPING), repr(str(path))) from None
            finally:
                own.check_unchanged(file.fileno())
    except IsADirectoryError:
        raise ModelError(f"{str(path)!r} is a directory. Name the .onnx file in it.") from None
    except FileNotFoundError:
        raise ModelError(f"the model {str(path)!r} does not exist.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {str(path)!r}: {error}.") from None


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
        # The opsets follow the graph, so a file cut between two fields parses but lacks them.
        whole = model.HasField("graph") and (model.opset_import or 0 < model.ir_version < 3)
        if whole and not data.startswith(tuple(_LOOKALIKES)):
            return model
    except (DecodeError, UnicodeDecodeError):
        if data.startswith(_IR_VERSION_TAG) and nests_deeper(data, limits.GRAPH_DEPTH):
            raise too_deep("subgraphs", limits.GRAPH_DEPTH) from None
    raise _not_a_model(data, name)


def _not_a_model(data: bytes, name: str) -> Error:
    if data[4:8] == _ORT_FORMAT:
        return UnsupportedError(
            f"{name} is in ONNX Runtime's own .ort format, which only it reads. "
            "Use the .onnx file that it was converted from."
        )
    for start, what in _LOOKALIKES.items():
        if data.startswith(start):
            return ModelError(f"{name} is {what}")
    if data.startswith(_IR_VERSION_TAG):
        return ModelError(f"{name} is a truncated or damaged ONNX file. Download or export it again.")
    return ModelError(f"{name} is not an ONNX file." if data else f"{name} is empty.")


def _external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return filter(tensors.is_external, _tensors(model))


def _function_attributes(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    defaults = [a for function in model.functions for a in function.attribute_proto]
    return defaults + [a for function in model.functions for node in function.node for a in node.attribute]


def _graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    inner = (g for a in _function_attributes(model) for g in ([a.g] if a.HasField("g") else a.graphs))
    return [graph for root in (model.graph, *inner) for graph in graphs_in(root)]


def _tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    graphs, attributes = _graphs(model), _function_attributes(model)
    attributes += [a for graph in graphs for node in graph.node for a in node.attribute]
    sparse = [t for graph in graphs for t in graph.sparse_initializer]
    sparse += [a.sparse_tensor for a in attributes if a.HasField("sparse_tensor")]
    stored = [t for graph in graphs for t in graph.initializer]
    stored += [a.t for a in attributes if a.HasField("t")]
    stored += [part for t in sparse for part in (t.values, t.indices)]
    return stored


def _data_file(model: Path, location: str, remote: HubFile | None, subject: str) -> Path:
    outside = ModelError(
        f"{subject} is outside the model's folder, so it is not read. Copy it beside the model."
    )
    if os.path.isabs(location) or ".." in PurePosixPath(os.path.normpath(location)).parts:
        raise outside
    if remote:
        return remote.beside(location).download()
    path = model.parent / location
    # A download cache may link the model and its data into one other folder.
    inside = any(map(path.resolve().is_relative_to, (model.parent.resolve(), model.resolve().parent)))
    if not (inside or is_cached_beside(model, path)):
        raise outside
    if not path.is_file():
        raise ModelError(f"{subject} is missing. It belongs beside {str(model)!r}.")
    with path.open("rb") as file:
        if file.read(len(LFS_START)) == LFS_START:
            raise ModelError(f"{subject} is {LFS_EXPLANATION}")
    return path


def _complete(tensor: onnx.TensorProto, file: SourceFile, subject: str) -> None:
    tensors.pin(tensor, file, *_span(tensor, os.path.getsize(file.path), subject))


def _span(tensor: onnx.TensorProto, size: int, subject: str) -> tuple[int, int]:
    """Its offset and its length, in external data of that size."""
    fields = tensors.external_fields(tensor)
    offset = int(fields.get("offset", 0))
    length = int(fields.get("length", 0)) or tensors.stored_bytes(tensor)
    if offset < 0 or length < 0 or offset + length > size:
        raise ModelError(
            f"{subject} is truncated: {size} bytes do not hold {length} at offset {offset}. Copy it again."
        )
    return offset, length
