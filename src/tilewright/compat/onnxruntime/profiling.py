"""A session's profile, in the format of Chrome's traces, as ONNX Runtime writes it."""

import itertools
import json
import os
import threading
import time
from contextlib import suppress
from typing import Any

from tilewright.errors import OpenInputsError
from tilewright.runtime import Engine, write_atomically
from tilewright.runtime.model import Buffers, Feeds, Outputs
from tilewright.runtime.program import FINISHED

_MOST_EVENTS = 1_000_000


class Profiler:
    def __init__(self, prefix: str) -> None:
        self.start_ns, self._zero = time.time_ns(), time.perf_counter_ns()
        stamp = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(self.start_ns // 10**9))
        self._stem = f"{prefix}_{stamp}_{self.start_ns // 10**6 % 1000:03}"
        self._folder = os.getcwd()
        self._events: list[dict[str, Any]] = []

    def loaded(self) -> None:
        self._add("Session", "session_initialization", self._zero, time.perf_counter_ns() - self._zero)

    def run(self, engine: Engine, provider: str, feeds: Feeds, into: Buffers) -> Outputs:
        """A kernel is named after the tensor that it computes, and its operator is all that were fused."""
        specs, told = None, list[tuple[tuple[int, ...], int]]()
        with suppress(OpenInputsError):
            specs = engine.program.kernel_specs
        start = time.perf_counter_ns()
        outputs = engine.run(
            feeds, (lambda *x: told.append((x, time.perf_counter_ns()))) if specs else None, into
        )
        self._add("Session", "model_run", start, time.perf_counter_ns() - start)
        for ((number, *_), begin), ((_, on_device, *_), end) in itertools.pairwise(told):
            if specs and number != FINISHED:
                spec = specs[number]
                facts = {"op_name": "+".join(spec.operators), "provider": provider, "shapes": spec.shapes}
                self._add("Node", f"{spec.name}_kernel_time", begin, on_device or end - begin, facts)
        return outputs

    def write(self) -> str:
        """The name of the file, which is a new one."""
        stem = self._stem if os.getcwd() == self._folder else os.path.join(self._folder, self._stem)
        names = (f"{stem}{f'_{n}' if n else ''}.json" for n in itertools.count())
        path = next(name for name in names if not os.path.lexists(name))
        write_atomically(path, [json.dumps(self._events, indent=0).encode()])
        return path

    def _add(self, category: str, name: str, start: int, nanoseconds: int, facts: Any = None) -> None:
        if len(self._events) < _MOST_EVENTS:
            times = {"ts": (start - self._zero) // 1000, "dur": nanoseconds // 1000}
            place = {"pid": os.getpid(), "tid": threading.get_native_id()}
            self._events.append(
                {"cat": category, "name": name, "ph": "X", **place, **times, "args": facts or {}}
            )
