"""Walks protobuf's wire format, to leave a model's large weights unread and to tell why it does not parse."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from tilewright.frontend.onnx.tensors import refer

WORTH_SKIPPING = 1 << 16  # bytes
OWN_FILE = "\0"  # as a location, the model's own file. No other can have this name.
_GRAPH, _INITIALISER, _RAW_DATA = 7, 5, 9  # field numbers, each in the message before it
_LENGTH_PREFIXED, _FIXED_BYTES = 2, {0: 0, 1: 8, 5: 4}  # protobuf's wire types
_HOLDS = {  # by field number, the messages on the way to a subgraph
    "model": {_GRAPH: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}


class _FileBytes:
    """Slices of a file, each read when it is asked for."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __getitem__(self, span: slice) -> bytes:
        self._file.seek(span.start)
        return self._file.read(span.stop - span.start)


def without_weights(file: BinaryIO) -> bytes:
    """A model's file, with each large initialiser restated as external data in that same file."""
    data = _FileBytes(file)

    def rewritten(start: int, end: int, field: int, change: Callable[[int, int], bytes]) -> bytes:
        parts: list[bytes] = []
        last = b""  # of two values for `data_location`, the later counts
        for number, head, body, stop in _fields(data, start, end):
            if number != field or stop - body < WORTH_SKIPPING:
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
        refer(proto, OWN_FILE, start, end - start)
        return bytes(proto.SerializeToString())

    return rewritten(0, os.fstat(file.fileno()).st_size, _GRAPH, graph)


def nests_deeper(model: bytes, most: int) -> bool:
    """Whether a file that protobuf refuses has more levels of subgraphs than that."""
    pending = [("model", 0, len(model), -1)]
    while pending:
        kind, start, end, depth = pending.pop()
        if depth > most:
            return True
        with contextlib.suppress(DecodeError):
            for number, _, body, stop in _fields(model, start, end):
                if inner := _HOLDS[kind].get(number):
                    pending.append((inner, body, stop, depth + (inner in ("graph", "function"))))
    return False


def _fields(data: bytes | _FileBytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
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


def _varint(data: bytes | _FileBytes, start: int, end: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : min(start + 10, end)]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise DecodeError


def _field(number: int, contents: bytes) -> bytes:
    groups = [len(contents) >> shift & 127 for shift in range(0, len(contents).bit_length() or 1, 7)]
    head = bytes([number << 3 | _LENGTH_PREFIXED, *(group | 128 for group in groups[:-1]), groups[-1]])
    return head + contents
