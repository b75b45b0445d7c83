"""Run a program for WebAssembly from Python, in a Node.js process, to test and to time it."""

import functools
import itertools
import json
import os
import shutil
import socket
import subprocess
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import Error, InputError, TargetError, UnsupportedError, plural
from tilewright.fork import new_lock
from tilewright.runtime.files import SourceFile
from tilewright.runtime.host import available_threads
from tilewright.runtime.model import Arrays, Buffers, LocalEngine
from tilewright.runtime.program import ProfileHook, Program
from tilewright.runtime.wasm.module import linked

_RELAXED = "--experimental-wasm-relaxed-simd"  # which versions before 21 need, and later ones may lack


@functools.cache
def node_command() -> list[str]:
    """Without V8's quick first tier, since no run would be as fast as the later ones."""
    if not (node := shutil.which("node")):
        raise TargetError(
            "WebAssembly runs in Node.js here, and `node` is not on the PATH. Install version 18 or later. "
            "Exporting for the web does not need it."
        )
    known = subprocess.run([node, "--v8-options"], capture_output=True, text=True).stdout
    return [node, *(flag for flag in ("--no-liftoff", _RELAXED) if flag.replace("no-", "") in known)]


class _Server:
    """It ends when its socket closes, however this process ends."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [*node_command(), str(Path(__file__).with_name("server.js")), str(theirs.fileno())]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )
            self._stream = ours.makefile("rwb")
        self.numbers, self.dropped, self._lock = itertools.count(), list[int](), new_lock()

    def ask(self, verb: str, arrays: Arrays = (), **fields: object) -> tuple[dict[str, Any], list[bytes]]:
        blobs = [array.reshape(-1).view(np.uint8).data for array in arrays]
        text = json.dumps({"verb": verb, "lengths": list(map(len, blobs)), **fields}).encode()
        with self._lock:
            try:
                self._stream.writelines([len(text).to_bytes(4, "little"), text, *blobs])
                self._stream.flush()
                answer = json.loads(self._stream.read(int.from_bytes(self._stream.read(4), "little")))
                results = [self._stream.read(length) for length in answer["lengths"]]
            except BaseException as error:  # the conversation is out of step
                self.process.kill()
                self.process.wait()
                if isinstance(error, OSError | ValueError):
                    raise Error("Node.js has stopped. The next run starts it again.") from None
                raise
        if "error" in answer:
            raise Error(f"in Node.js: {answer['error']}")
        return answer, results


_servers: dict[int, _Server] = {}  # by the process that owns each


def _server() -> _Server:
    if not (found := _servers.get(os.getpid())) or found.process.poll() is not None:
        found = _servers[os.getpid()] = _Server()
    return found


class NodeEngine(LocalEngine):
    """The module is loaded at the first run, and again after a fork."""

    program: Program

    def __init__(self, program: Program, threads: int | None, sources: tuple[SourceFile, ...]) -> None:
        super().__init__(program, threads, sources)
        self.threads = min(self._wanted_threads or program.threads, available_threads())
        self._loaded: tuple[_Server, int] | None = None

    @property
    def where(self) -> str:
        return f"{plural(self.threads, 'thread')} in Node.js"

    def open(self) -> tuple[_Server, int]:
        server = _server()
        if not self._loaded or self._loaded[0] is not server:
            (code, described), number = linked(self.program), next(server.numbers)
            dropped = [server.dropped.pop() for _ in range(len(server.dropped))]
            blobs = np.frombuffer(code, np.uint8), self.program.constants
            server.ask("load", blobs, id=number, program=described, threads=self.threads, dropped=dropped)
            weakref.finalize(self, server.dropped.append, number)
            self._loaded = server, number
        return self._loaded

    def again(self) -> float:
        """The seconds that the entry takes, on the inputs of the last run."""
        server, number = self.open()
        return max(float(server.ask("again", id=number)[0]["seconds"]), 1e-9)

    def time(self, feeds: Any, runs: int) -> list[float]:
        self.run(feeds)
        return [self.again() for _ in range(runs)]

    def _execute(
        self, inputs: Arrays, sizes: Sequence[int], hook: ProfileHook | None, into: Buffers
    ) -> Arrays | str:
        if hook:
            raise UnsupportedError("a model for WebAssembly cannot be profiled. Compile it for the CPU.")
        return self.execute(inputs, sizes)

    def execute(self, inputs: Arrays, sizes: Sequence[int] = (), poison: bool = False) -> list[Any]:
        """On the program's own inputs, unchecked. With `poison`, the arena starts full of NaN."""
        server, number = self.open()
        answer, blobs = server.ask("run", inputs, id=number, sizes=list(sizes), poison=poison)
        if "status" in answer:
            raise InputError(self.program.failures[int(answer["status"]) - 1])
        results = zip(blobs, self.program.outputs, answer["dims"])
        return [np.frombuffer(data, spec.dtype).reshape(dims).copy() for data, spec, dims in results]

    def __str__(self) -> str:
        return f"WebAssembly, threads={self.threads}"
