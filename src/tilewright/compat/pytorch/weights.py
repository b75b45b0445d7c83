"""Notice any change to a weight, without reading it at every call.

A tensor's version counter misses writes through `.data`, and tensors made in inference mode have none. So its
storage is marked as copy-on-write, with no other owner. Nothing is copied, but PyTorch takes the mark off
before it lets anything write. The contents are then hashed, to tell a write from a careless read.

Memory that something else can write to, such as a NumPy array or another process, is hashed every time.
"""

import re
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from tilewright.fork import new_lock

_OWN_USES = 2  # of a storage: by its one tensor, and by its Python object
_PRIVATE_FILE = re.compile(rb"(?m)^(\w+)-(\w+) ...p \S+ \S+ \d+ +(/.*)$")

_watches: "weakref.WeakKeyDictionary[Any, Watch]" = weakref.WeakKeyDictionary()
_lock = new_lock()


class Watch:
    """Of one storage, for all the graphs that use it, since only the first to look sees the mark gone."""

    def __init__(self) -> None:
        self._digest, self._generation = b"", 0
        self._is_marked = self._is_foreign = False

    def generation(self, tensor: Any) -> int:
        """A number that grows whenever the storage's contents have changed."""
        if not (self._is_marked and torch._C._is_cow_tensor(tensor)):
            with _lock:
                self._look(tensor)
        return self._generation

    def _look(self, tensor: Any) -> None:
        self._is_marked, storage = False, tensor.untyped_storage()
        digest = xxhash.xxh3_128_digest(np.from_dlpack(_bytes_of(storage)).data)
        if digest != self._digest:
            self._digest, self._generation = digest, self._generation + 1
        if self._is_foreign or _may_be_an_array(storage):
            return
        if not _mark(tensor) and tensor.is_cpu and _is_in_a_checkpoint(storage):
            storage._swap_data_ptr_(storage.clone())  # as if it had been read, for all the tensors in it
        self._is_marked = _mark(tensor)
        self._is_foreign = not self._is_marked


def watch_of(tensor: Any) -> Watch:
    with _lock:
        return _watches.setdefault(tensor.untyped_storage(), Watch())


def _bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()


def _mark(tensor: Any) -> bool:
    with suppress(RuntimeError):  # for memory that PyTorch did not allocate
        torch._lazy_clone(tensor.detach())
    return bool(torch._C._is_cow_tensor(tensor))


def _may_be_an_array(storage: Any) -> bool:
    """`.numpy()` makes a storage's size fixed, and its array holds the storage by a tensor of its own."""
    return not storage.resizable() and torch._C._storage_Use_Count(storage._cdata) > _OWN_USES


def _is_in_a_checkpoint(storage: Any) -> bool:
    """Whether it lies in a private mapping of a safetensors or zip file. Only Linux tells."""
    address = storage.data_ptr()
    with suppress(OSError):
        for start, end, path in re.findall(_PRIVATE_FILE, Path("/proc/self/maps").read_bytes()):
            if int(start, 16) <= address < int(end, 16):
                with open(path, "rb") as file:
                    return bool(re.match(rb"(?s).{8}\{|PK", file.read(9)))
    return False
