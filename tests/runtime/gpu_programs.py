"""A small GPU program written by hand in each dialect, to test the runtimes without the compiler."""

import functools

import numpy as np

from tilewright.codegen.gpu.dialects import DIALECTS
from tilewright.codegen.gpu.toolchain import compile_source
from tilewright.runtime import TensorSpec
from tilewright.runtime.gpu import GpuKernel, GpuProgram, Launch
from tilewright.runtime.gpu.program import script_of
from tilewright.target import parse_target

SIZE, THREADS = 100, 64
SCALES = np.float32([3, 0.5])
NEGATIVE = "the first pixel is negative"
TARGETS = {"cuda": "cuda -arch=sm_80", "rocm": "rocm -mcpu=gfx906", "metal": "metal", "opencl": "opencl"}

_BODY = """ {{
  {long} i = ({long}){block} * {threads} + {thread};
  if (i == 0) flag[0] = x[0] < 0;
  if (i < n) y[i] = x[i] * scale[0];
}}
"""


@functools.cache
def source(kind):
    """y = x * scale, and flag says whether x starts below zero."""
    dialect = DIALECTS[kind]
    buffers = [("const float", "x"), ("const float", "scale"), ("float", "y"), ("uchar", "flag")]
    parameters = [
        *(dialect.buffer.format(type=t, restrict="", name=n, slot=i) for i, (t, n) in enumerate(buffers)),
        dialect.size.format(name="n", slot=len(buffers)),
        *dialect.implicit,
    ]
    head = dialect.kernel.format(
        name="scale_it", parameters=", ".join(parameters), threads=THREADS, x=THREADS, y=1, z=1
    )
    block, thread = (text.format(axis="x", number=0) for text in (dialect.block, dialect.thread))
    body = _BODY.format(long=dialect.integers["int64"], block=block, thread=thread, threads=THREADS)
    return dialect.preamble + head + body


def making(*launches):
    """The fields of a program that makes these launches."""
    return {"templates": tuple(launch.template for launch in launches), "script": script_of(launches)}


def scale_twice(kind, size=SIZE, **kernel_fields):
    """y = pixels * 3 * 0.5 by way of a temporary. `unwritten` is never written, and `none` is empty."""
    gpu = parse_target(TARGETS[kind])
    fields = {"threads": (THREADS, 1, 1), "shared_bytes": 0, **kernel_fields}
    pixels, y = (TensorSpec(name, (size,), "float32") for name in ("pixels", "y"))
    grid = (-(-size // THREADS), 1, 1)
    launches = Launch(0, grid, (0, 4, 7, 8), (size,)), Launch(0, grid, (7, 5, 1, 8), (size,))
    return GpuProgram(
        kind,
        gpu.arch,
        (GpuKernel("scale_it", compile_source(source(kind), gpu).image, **fields),),
        **making(*launches),
        inputs=(pixels,),
        outputs=(y, TensorSpec("unwritten", (3,), "uint8"), TensorSpec("none", (0, 2), "int64")),
        constants=SCALES.view(np.uint8),
        constant_spans=((0, 4), (4, 4), (8, 0)),
        temporaries=(4 * size, 1, 0),
        failures=((8, NEGATIVE),),
    )


def run(executable, pixels):
    """The failure, and the outputs."""
    outputs = [np.empty_like(pixels), np.zeros(3, np.uint8), np.empty((0, 2), np.int64)]
    return executable.run([pixels], outputs), *outputs


def check(executable, seed=0, size=SIZE):
    pixels = np.random.default_rng(seed).random(size, np.float32)
    failure, y, *_ = run(executable, pixels)
    assert failure is None
    assert np.array_equal(y, pixels * SCALES[0] * SCALES[1])
