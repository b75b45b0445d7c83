"""What the three fakes share: handles, memory, and queues whose work is done only when it is waited for."""

import ctypes
import hashlib
import itertools
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import gpu_shim
import numpy as np

from tilewright.runtime.gpu import Limits

_BLOCK, _MANY = (1024, 1024, 1024), 2**31 - 1
DEVICES = {
    "cuda": Limits(
        "cuda",
        "Fake A100",
        "sm_80",
        32,
        1024,
        (1024, 1024, 64),
        (_MANY, 65535, 65535),
        166912,
        512,
        108,
        True,
    ),
    "rocm": Limits(
        "rocm", "Fake MI50", "gfx906", 64, 1024, _BLOCK, (_MANY, 65536, 65536), 65536, 512, 60, True
    ),
    "metal": Limits("metal", "Fake M1", "", 32, 1024, _BLOCK, (_MANY,) * 3, 32768, 31, 8, False),
}
LAUNCH_SECONDS = 2e-6  # on the device's clock, of any launch
UNWRITTEN = 0xCD
_FIRST_HANDLE = 0x7E0000000000  # too large for a C int, as real ones are
_serial_numbers = itertools.count(1)


class Refusal(Exception):
    """An error that a real driver returns to a correct caller: "memory", "image", "fault" or "injected"."""


@dataclass
class Machine:
    folder: Path
    devices: list[Limits]
    memory: int
    faulty_launch: int | None = None
    launches: int = 0
    clock: float = 0.0
    lost: bool = False
    live: dict = field(default_factory=dict)  # by handle
    misuses: list[str] = field(default_factory=list)
    api: object = None  # the vendor's side of the fake
    calls: list[str] = field(default_factory=list)  # that came through a library, and can fail
    copied: list[tuple[str, int]] = field(default_factory=list)  # "in" or "out", and bytes, across the bus
    defaults: dict = field(default_factory=dict)  # each device's default stream
    failing_call: int | None = None  # a position in `calls`

    def check(self, condition, complaint):
        """Complaints are kept too, since one raised in a finalizer or under ctypes would be lost."""
        if not condition:
            self.misuses.append(complaint)
            raise AssertionError(complaint)

    def attempt(self, name, call):
        """Make a call, unless it is to fail. One that waits or tidies up has its effect even so."""
        self.calls.append(name)
        if len(self.calls) - 1 != self.failing_call:
            return call()
        if re.search("Synchronize|Free|Destroy|Unload|Release|Pop", name):
            call()
        raise Refusal("injected")

    def create(self, sort, device, **fields):
        handle = _FIRST_HANDLE + (next(_serial_numbers) << 32)
        self.live[handle] = SimpleNamespace(sort=sort, device=device, handle=handle, **fields)
        return handle

    def get(self, sort, handle, device):
        found = self.live.get(int(handle or 0))
        self.check(found and found.sort == sort, f"{handle} is not a live {sort}")
        self.check(found.device == device, f"a {sort} of device {found.device} is used on device {device}")
        return found

    def destroy(self, sort, handle, device):
        del self.live[self.get(sort, handle, device).handle]

    def stream(self, handle, device):
        """The handles 0 and 1 are the default one."""
        if int(handle or 0) > 1:
            return self.get("stream", handle, device)
        return self.defaults.setdefault(device, SimpleNamespace(steps=[]))

    def memory_at(self, address, device):
        """From an address to the end of its buffer."""
        return self.get("buffer", int(address) >> 32 << 32, device).data[int(address) % 2**32 :]

    def held(self, sort=None):
        return [thing for thing in list(self.live.values()) if sort in (None, thing.sort)]

    def allocate(self, nbytes, device, sort="buffer"):
        self.check(nbytes > 0, "an allocation is empty")
        if sum(buffer.data.size for buffer in self.held("buffer")) + nbytes > self.memory:
            raise Refusal("memory")
        raw = np.full(nbytes + 256, UNWRITTEN, np.uint8)
        return self.create(sort, device, data=raw[-raw.ctypes.data % 256 :][:nbytes])

    def remember(self, image, text, arch):
        (self.folder / hashlib.sha256(image).hexdigest()).write_text(json.dumps([text, arch]))

    def load_image(self, image, device):
        path = self.folder / hashlib.sha256(image).hexdigest()
        if not path.exists():
            raise Refusal("image")
        text, arch = json.loads(path.read_text())
        present = self.devices[device].arch
        if arch.removesuffix("a")[:-1] != present[:-1] if arch.startswith("sm_") else arch != present:
            raise Refusal("image")
        return self.create("module", device, text=text, functions=[])

    def unload(self, module, device):
        for function in self.get("module", module, device).functions:
            del self.live[function]
        self.destroy("module", module, device)

    def function(self, module, name, device):
        module = self.get("module", module, device)
        module.functions.append(self.create("function", device, **self.signature(module.text, name)))
        return module.functions[-1]

    def signature(self, text, name):
        head = re.search(rf"\b{name}\(([^{{]*)\)\s*{{", text)
        self.check(head, f"the source has no kernel {name}")
        parameters = [p for p in head[1].split(",") if p.strip() and "position_in" not in p]
        buffers = sum("*" in parameter for parameter in parameters)
        return {"text": text, "name": name, "buffers": buffers, "arguments": len(parameters)}

    def launch(self, function, grid, threads, shared_bytes, arguments):
        """One step for `drain`. The arguments are the buffers' handles, and then the sizes."""
        limits = self.devices[function.device]
        self.check(len(arguments) == function.arguments, f"{function.name} got {len(arguments)} arguments")
        within = all(1 <= n <= most for n, most in zip((*grid, *threads), limits.max_grid + limits.max_block))
        self.check(within and math.prod(threads) <= limits.max_threads, f"{grid} of {threads} is too large")

        def step(visibly):
            self.check(function.handle in self.live, f"{function.name} runs after it was unloaded")
            buffers = [self.memory_at(x, function.device) for x in arguments[: function.buffers]]
            self.check(all(x.ctypes.data % 16 == 0 for x in buffers), f"{function.name} got an odd address")
            self.launches += 1
            self.clock += LAUNCH_SECONDS
            if self.launches - 1 == self.faulty_launch:
                self.lost = True
                raise Refusal("fault")
            if visibly:
                kernel = gpu_shim.load(limits.kind, function.text, function.name, limits.warp)
                kernel.launch(grid, threads, shared_bytes, buffers, list(arguments[function.buffers :]))

        return step

    def copy(self, buffer, address, nbytes, device, to_host):
        self.copied.append(("out" if to_host else "in", nbytes))
        host = np.asarray((ctypes.c_uint8 * nbytes).from_address(address))
        return self.move(*((host, buffer) if to_host else (buffer, host)), nbytes, device)

    def move(self, target, source, nbytes, device):
        """Each end is an array, or an address on the device."""

        def ends():
            return [x if isinstance(x, np.ndarray) else self.memory_at(x, device) for x in (target, source)]

        def step(visibly):
            to, of = ends()
            to[:nbytes] = of[:nbytes]

        self.check(all(0 < nbytes <= x.size for x in ends()), "a copy overruns its buffer")
        return step

    def fill(self, buffer, value, nbytes, device):
        return self.move(buffer, np.full(nbytes, value, np.uint8), nbytes, device)

    def stamp(self, event):
        def step(visibly):
            event.time = self.clock

        step.is_stamp = True
        return step

    def wait_for(self, stream):
        self.drain(stream.steps)

    def wait_for_all(self, device):
        """The newest stream first, so that work which was left out of order shows."""
        for stream in [*reversed(self.held("stream")), self.stream(0, device)]:
            if getattr(stream, "device", device) == device:
                self.wait_for(stream)

    def drain(self, steps):
        """Launches between events are only being timed, so the slow shim is spared them."""
        pending, steps[:] = list(steps), []
        if self.lost:
            raise Refusal("fault")
        visibly = not any(hasattr(step, "is_stamp") for step in pending)
        for step in pending:
            step(visibly)
