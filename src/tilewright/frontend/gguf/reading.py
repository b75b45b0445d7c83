"""Open a GGUF file, or say what is wrong with it. Its tensors stay in it until they are linked."""

import os
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.activity import announce
from tilewright.errors import ModelError, UnsupportedError, install_command
from tilewright.frontend import GGUF_MAGIC
from tilewright.runtime.files import LFS_EXPLANATION, LFS_START, SourceFile

T = TypeVar("T")


@dataclass(frozen=True)
class GgufTensor:
    name: str
    format: str  # such as Q4_0
    shape: tuple[int, ...]  # with the rows first
    file: SourceFile
    offset: int
    nbytes: int

    def read(self, rows: range) -> NDArray[np.uint8]:
        """The bytes of each. The file is not mapped, so that saving it again cannot end the process."""
        width = self.nbytes // self.shape[0]
        data = np.empty((len(rows), width), np.uint8)
        try:
            with open(self.file.path, "rb") as file:
                file.seek(self.offset + rows.start * width)
                file.readinto(data.data)
                self.file.check_unchanged(file.fileno())
        except OSError as error:
            raise ModelError(f"cannot read {self.file.path!r}: {error.strerror or error}.") from None
        return data


@dataclass(frozen=True)
class GgufFile:
    source: SourceFile
    fields: dict[str, Any]
    tensors: dict[str, GgufTensor]

    def field(self, key: str, kind: type[T], default: T | None = None) -> T:
        if (value := self.fields.get(key, default)) is None:
            raise ModelError(f"{self.source.path!r} lacks the key {key!r}. Convert the model again.")
        if not isinstance(value, kind):
            raise UnsupportedError(
                f"the key {key!r} is a {type(value).__name__}, not the usual {kind.__name__}."
            )
        return value


def read_gguf(path: str) -> GgufFile:
    try:
        import gguf
    except ImportError:
        raise ModelError(f"reading GGUF needs the gguf package: {install_command('llm')}") from None

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: object = None) -> Any:
            """Its own is slow over a vocabulary, and reads on past the end of a file that was cut."""
            return np.frombuffer(self.data, dtype, int(count), int(offset))

    source = SourceFile.at(path)
    _check_start(path)
    announce("reading", f" {os.path.basename(path)!r}")
    try:
        reader = Reader(path)
        fields = {key: _contents(field, gguf) for key, field in reader.fields.items()}
    except (ArithmeticError, LookupError, RecursionError, ValueError) as error:
        is_cut = "buffer" in str(error)
        state = "truncated" if is_cut else f"damaged, or newer than the gguf package ({error})"
        raise ModelError(f"{path!r} is {state}. Download or convert it again.") from None
    tensors = {
        x.name: GgufTensor(
            x.name, x.tensor_type.name, tuple(x.shape.tolist()[::-1]), source, x.data_offset, x.n_bytes
        )
        for x in reader.tensors
    }
    source.check_unchanged()
    if reader.byte_order != "I":
        raise UnsupportedError(f"{path!r} is big-endian. Use the model's little-endian file.")
    if fields.get("split.count", 1) not in (0, 1):
        raise UnsupportedError(
            f"{path!r} is one part of a model. Join the parts with `llama-gguf-split --merge`."
        )
    return GgufFile(source, fields, tensors)


def _contents(field: Any, gguf: Any) -> Any:
    """Some tokens of old files are not UTF-8."""
    if field.types[:2] == [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING]:
        return [field.parts[at].tobytes().decode(errors="replace") for at in field.data]
    return field.contents()


def _check_start(path: str) -> None:
    try:
        with open(path, "rb") as file:
            start = file.read(len(LFS_START))
    except FileNotFoundError:
        raise ModelError(f"the model {path!r} does not exist.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path!r}: {error}.") from None
    if start == LFS_START:
        raise ModelError(f"{path!r} is {LFS_EXPLANATION}")
    if not start.startswith(GGUF_MAGIC):
        raise ModelError(
            f"{path!r} is {'not a GGUF file' if start else 'empty'}. Download or convert it again."
        )
