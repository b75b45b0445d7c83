"""Run a scheduled kernel in any GPU dialect, on the CPU, and compare it with the interpreter."""

import gpu_shim
import numpy as np
from kernel_runner import assert_close, random_inputs

from tilewright.codegen import GpuCode
from tilewright.codegen.gpu.binary import Binary
from tilewright.ir.evaluate import evaluate
from tilewright.ir.index import resolve
from tilewright.runtime.gpu import GpuExecutable
from tilewright.target import parse_target

T4, A100, H100 = (parse_target(f"nvidia/nvidia-{name}") for name in ("t4", "a100", "h100"))
M1, VEGA = parse_target("apple/m1-gpu"), parse_target("rocm -mcpu=gfx906")


class Job:
    """A kernel with random inputs. The vendors' compilers are left out: the shim runs the text itself."""

    def __init__(self, plan, gpu, rng, sizes=None):
        self.plan, self.sizes, kernel = plan, sizes or {}, plan.kernel
        self.code = GpuCode(plan, gpu)
        self.code._binaries = [Binary(text.encode()) for text in self.code.texts]
        self.program = self.code.program(self.sizes)
        self.arrays = random_inputs(kernel, rng, self.sizes)
        self.inputs = [plan.layout(t).pack(array) for t, array in zip(kernel.inputs, self.arrays)]

    def in_shim(self, change=lambda text: text):
        texts = [change(kernel.image.decode()) for kernel in self.program.kernels]
        return gpu_shim.run(self.program, texts, self.inputs)

    def on_device(self):
        program = GpuCode(self.plan, self.code.gpu).program(self.sizes)
        outputs = [np.empty(spec.shape, spec.dtype) for spec in program.outputs]
        GpuExecutable(program, poison=True).run(self.inputs, outputs)
        return outputs

    def check(self, flats, tolerance=1e-5):
        kernel = self.plan.kernel
        expected = evaluate(kernel.outputs, dict(zip(kernel.inputs, self.arrays)), self.sizes)
        for tensor, flat, want in zip(kernel.outputs, flats, expected, strict=True):
            got = self.plan.layout(tensor).unpack(flat, [resolve(n, self.sizes) for n in tensor.shape])
            assert_close(got, want, tolerance)


def assert_matches_interpreter(plan, gpu, rng, sizes=None):
    job = Job(plan, gpu, rng, sizes)
    job.check(job.on_device() if gpu.kind == "opencl" else job.in_shim())
    return job
