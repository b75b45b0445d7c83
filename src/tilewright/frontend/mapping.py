"""Leaves large weights in their files, where they are mapped rather than copied."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

WORTH_MAPPING = 1 << 16  # bytes
_GRAPH, _INITIALISER, _RAW_DATA = 7, 5, 9  # field numbers, each in the message before it
_LENGTH_PREFIXED, _FIXED_BYTES = 2, {0: 0, 1: 8, 5: 4}  # protobuf's wire types
_HOLDS = {  # by field number, the messages on the way to a subgraph
    "model": {_GRAPH: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}

# A mapping holds a file descriptor, so the tensors of one file share it.
_mappings: weakref.WeakValueDictionary[tuple[int, ...], mmap.mmap] = weakref.WeakValueDictionary()


def mapped(path: str | Path) -> memoryview:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if not status.st_size:
            return memoryview(b"")
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if (mapping := _mappings.get(key)) is None:
            mapping = _mappings[key] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return memoryview(mapping)


def without_weights(path: Path) -> bytes:
    """A model's file, with each large initialiser restated as external data in that same file."""
    data = mapped(path)

    def rewritten(start: int, end: int, field: int, change: Callable[[int, int], bytes]) -> bytes:
        parts: list[bytes | memoryview] = []
        last = b""  # of two values for `data_location`, the later counts
        for number, head, body, stop in _fields(data, start, end):
            if number != field or stop - body < WORTH_MAPPING:
                parts.append(data[head:stop])
            elif field == _RAW_DATA:
                last = change(body, stop)
            else:
                parts.append(change(body, stop))
        return b"".join([*parts, last])

    def graph(start: int, end: int) -> bytes:
        return _field(_GRAPH, rewritten(start, end, _INITIALISER, tensor))

    def tensor(start: int, end: int) -> bytes:
        return _field(_INITIALISER, rewritten(start, end, _RAW_DATA, reference))

    def reference(start: int, end: int) -> bytes:
        proto = onnx.TensorProto()
        refer(proto, path.name, start, end - start)
        return bytes(proto.SerializeToString())

    return rewritten(0, len(data), _GRAPH, graph)


def nests_deeper(model: bytes, most: int) -> bool:
    """Whether a file that protobuf refuses has more levels of subgraphs than that."""
    data, pending = memoryview(model), [("model", 0, len(model), -1)]
    while pending:
        kind, start, end, depth = pending.pop()
        if depth > most:
            return True
        with contextlib.suppress(DecodeError):
            for number, _, body, stop in _fields(data, start, end):
                if inner := _HOLDS[kind].get(number):
                    pending.append((inner, body, stop, depth + (inner in ("graph", "function"))))
    return False


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def refer(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def external_fields(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def external_bytes(tensor: onnx.TensorProto) -> memoryview:
    """Of a tensor whose reference `read_model` has checked and completed."""
    fields = external_fields(tensor)
    return mapped(fields["location"])[int(fields["offset"]) :][: int(fields["length"])]


def _fields(data: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field of a message: its number, and where it starts, its contents start, and it ends."""
    while at < end:
        tag, body = _varint(data, at, end)
        if tag & 7 == _LENGTH_PREFIXED:
            length, body = _varint(data, body, end)
        elif tag & 7 in _FIXED_BYTES:
            length = _FIXED_BYTES[tag & 7] or _varint(data, body, end)[1] - body
        else:
            raise DecodeError
        if body + length > end:
            raise DecodeError
        yield tag >> 3, at, body, body + length
        at = body + length


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : min(start + 10, end)]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise DecodeError


def _field(number: int, contents: bytes) -> bytes:
    groups = [len(contents) >> shift & 127 for shift in range(0, len(contents).bit_length() or 1, 7)]
    return (
        bytes([number << 3 | _LENGTH_PREFIXED, *(group | 128 for group in groups[:-1]), groups[-1]])
        + contents
    )
