"""Exports models, and runs the libraries as a C programmer would."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from onnx import TensorProto
from onnx_builder import Builder, randn

import tilewright as tw
from tilewright.deploy import job
from tilewright.deploy.library import Toolchain
from tilewright.deploy.platforms import PLATFORMS

PROGRAMS = Path(__file__).parent / "deploy" / "programs"
STRICT = ("-Wall", "-Wextra", "-Werror")
SANITIZED = ("clang-19", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def export_with(model, folder, sanitize=False, **options):
    """For this machine by the system's compiler, which is quicker than zig, and with warnings as errors."""

    def toolchain(platform):
        return Toolchain(platform, (*(SANITIZED if sanitize else ["cc"]), "-Wall", "-Werror"), ("ar",))

    with mock.patch.object(job, "find_toolchain", toolchain):
        tw.export(model, folder, **options)
    return Path(folder)


def execute(*command, status=0, env=None, **options):
    """What a command prints, on both streams."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert done.returncode == status, f"{command}: {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def assert_same(ours, theirs):
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def write_raw(folder, stem, arrays):
    paths = [Path(folder) / f"{stem}{k}.bin" for k in range(len(arrays))]
    for path, array in zip(paths, arrays):
        path.write_bytes(np.asarray(array).tobytes())
    return paths


def run_on_files(command, folder, feeds, like, **options):
    """Run a program that takes raw inputs and outputs. `like` gives the outputs' types and shapes."""
    inputs, outputs = (
        write_raw(folder, "in", list(feeds.values())),
        write_raw(folder, "out", [[] for _ in like]),
    )
    execute(*command, *inputs, *outputs, **options)
    return [np.fromfile(path, x.dtype).reshape(x.shape) for path, x in zip(outputs, like)]


def run_example(folder, feeds, like, name="model", sizes=(), sanitize=False, env=None):
    """The outputs of example.c, built as its comment says and run from another directory."""
    compiler = SANITIZED if sanitize else ("cc",)
    execute(
        *compiler, "-std=c99", *STRICT, "example.c", "-L.", f"-l{name}", f"-Wl,-rpath,{folder}", cwd=folder
    )
    return run_on_files([folder / "a.out", *sizes], folder, feeds, like, cwd="/", env=env)


def link_example(folder, platform, library, output="example"):
    """example.c, for any platform."""
    zig = (sys.executable, "-m", "ziglang", "cc", "-target", PLATFORMS[platform].zig)
    execute(*zig, "-O2", "-s", "example.c", library, "-o", output, cwd=folder)
    return folder / output


def run_like_a_test_runner(
    folder, feeds, expected, sanitize=False, rounds=100, counts_threads=True, env=None
):
    """Load, create, run and destroy from several threads, and unload, twice. Results must equal `expected`.

    A GPU's driver keeps threads of its own, so there they cannot be counted.
    """
    program, compiler = folder / "test_runner", SANITIZED if sanitize else ("cc",)
    execute(*compiler, *STRICT, f"-I{folder}", PROGRAMS / "test_runner.c", "-pthread", "-ldl", "-o", program)
    shapes = [np.int64(np.shape(x)) for x in feeds.values()]
    for stem, arrays in {"in": list(feeds.values()), "shape": shapes, "expected": list(expected)}.items():
        write_raw(folder, stem, arrays)
    printed = execute(program, folder.name, rounds, int(counts_threads), cwd=folder.parent, env=env)
    assert printed == f"{2 * rounds} instances ran\n"


class Options(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in ("size", "threads", "device_type", "device_index")),
        *(
            ("weights_path", ctypes.c_char_p),
            ("weights", ctypes.c_char_p),
            ("weights_bytes", ctypes.c_size_t),
        ),
    )


class Port(ctypes.Structure):
    _fields_ = (
        *(("name", ctypes.c_char_p), ("type_name", ctypes.c_char_p)),
        *(("dtype", ctypes.c_uint8 * 4), ("ndim", ctypes.c_int32)),
        *(("shape", ctypes.POINTER(ctypes.c_int64)), ("size_names", ctypes.POINTER(ctypes.c_char_p))),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", ctypes.c_void_p), ("device", ctypes.c_int32 * 2)),
        *(("ndim", ctypes.c_int32), ("dtype", ctypes.c_uint8 * 4)),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
        ("byte_offset", ctypes.c_uint64),
    )


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Loaded:
    """An instance of a library in this process. A call that fails raises Failure."""

    def __init__(self, folder, name="model", **options):
        self._library, self._name = ctypes.CDLL(str(Path(folder) / f"lib{name}.so")), name
        self.instance, description = ctypes.c_void_p(), ctypes.POINTER(ctypes.c_size_t)()
        self.call("describe", ctypes.byref(description))
        self.inputs, self.outputs = (
            [self._port(side, k) for k in range(description[field])]
            for field, side in ((1, "input"), (2, "output"))
        )
        given = Options(size=ctypes.sizeof(Options), **options)
        self.call("create", ctypes.byref(given), ctypes.byref(self.instance))

    def call(self, function, *arguments):
        error = ctypes.create_string_buffer(1024)
        arguments = [ctypes.c_size_t(x) if isinstance(x, int) else x for x in arguments]
        if status := getattr(self._library, f"{self._name}_{function}")(*arguments, error):
            raise Failure(status, error.value.decode())

    def run(self, feeds):
        """The outputs, in order."""
        arrays = [np.asarray(feeds[port.name.decode()]) for port in self.inputs]
        inputs, outputs = self._tensors(self.inputs, arrays), (Tensor * len(self.outputs))()
        self.call("run_allocating", self.instance, inputs, len(inputs), outputs, len(outputs))
        results = [
            np.empty(y.shape[: y.ndim], port.type_name.decode()) for port, y in zip(self.outputs, outputs)
        ]
        for array, tensor in zip(results, outputs):
            ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
        self.call("release", outputs, len(outputs))
        return results

    def run_into(self, inputs, outputs, *stream):
        """On a `stream`, if one is given. Tensors of the fake drivers may be among the arrays."""
        ours, theirs = self._tensors(self.inputs, inputs), self._tensors(self.outputs, outputs)
        arguments = self.instance, ours, len(ours), theirs, len(theirs), *stream
        self.call("run_on_stream" if stream else "run_tensors", *arguments)

    def close(self):
        self.call("destroy", self.instance)
        self.instance = ctypes.c_void_p()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _port(self, side, index):
        self.call(side, index, ctypes.byref(port := ctypes.POINTER(Port)()))
        return port.contents

    @staticmethod
    def _tensors(ports, arrays):
        tensors = (Tensor * len(arrays))()
        for tensor, port, given in zip(tensors, ports, arrays):
            x = getattr(given, "like", given)
            assert x.dtype.name == port.type_name.decode()
            tensor.data, tensor.device, tensor.ndim, tensor.dtype = x.ctypes.data, (1, 0), x.ndim, port.dtype
            tensor.shape = (ctypes.c_int64 * x.ndim)(*x.shape)
            tensor.strides = (ctypes.c_int64 * x.ndim)(*(n // x.itemsize for n in x.strides))
            if x is not given:
                tensor.data, tensor.device = given.address, given.__dlpack_device__()
        return tensors


def lookup():
    """A model that gives rows of [[0, 1], [2, 3], [4, 5]], for any number of `ids`."""
    b = Builder()
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    return b.model(b.node("Gather", table, b.input(np.int64([0]), "ids", ["count"])))


DECODER_FEEDS = {"ids": np.int64([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]]), "cache": randn(2, 7, 8)}


def mixture():
    """(model, feeds) with a dynamic shape, parallel loops, large frames, fp16 and calls of the C library."""
    b = Builder()
    x = b.input(randn(2, 16, 12, 12), "image", ["batch", 16, 12, 12])
    y = b.node("Relu", b.node("Conv", x, randn(16, 16, 3, 3) / 12, pads=[1] * 4))
    wide = b.node("Cast", x, to=TensorProto.DOUBLE)
    angles = b.node("Sin", b.node("Mod", b.node("Exp", wide), np.float64(1.5), fmod=1))
    return b.model(b.node("Softmax", y), angles, b.node("Cast", x, to=TensorProto.FLOAT16)), b.feeds
