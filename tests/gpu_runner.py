"""Run a scheduled kernel in any GPU dialect, on the CPU, and compare it with the interpreter."""

from dataclasses import replace

import gpu_shim
import numpy as np
from kernel_runner import assert_close, random_inputs

from tilewright.backends import compile_kernel
from tilewright.codegen.gpu.toolchain import Binary
from tilewright.ir.evaluate import evaluate
from tilewright.ir.index import resolve
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.target import parse_target

T4, A100, H100 = (parse_target(f"nvidia/nvidia-{name}") for name in ("t4", "a100", "h100"))
M1, VEGA = parse_target("apple/m1-gpu"), parse_target("rocm -mcpu=gfx906")

# Not asked of a device, so that it is the same everywhere. Oclgrind allows as much.
OPENCL = replace(M1, kind="opencl", name="any", warp=1, float64=True, max_arguments=128)


class Job:
    """A kernel with random inputs. The vendors' compilers are left out: the shim runs the text itself."""

    def __init__(self, plan, gpu, rng, sizes=None):
        self.plan, self.sizes, kernel = plan, sizes or {}, plan.kernel
        self.code = compile_kernel(plan, gpu)
        self.code._binaries = [Binary(text.encode()) for text in self.code.texts]
        self.program = self.code.program(self.sizes)
        self.arrays = random_inputs(kernel, rng, self.sizes)
        self.inputs = [plan.layout(t).pack(array) for t, array in zip(kernel.inputs, self.arrays)]

    def in_shim(self, change=lambda text: text):
        texts = [change(kernel.image.decode()) for kernel in self.program.kernels]
        return gpu_shim.run(self.program, texts, self.inputs)

    def on_device(self):
        program = compile_kernel(self.plan, self.code.gpu).program(self.sizes)
        outputs = [np.empty(spec.shape, spec.dtype) for spec in program.outputs]
        GpuExecutable(program, poison=True).run(self.inputs, outputs)
        return outputs

    def check(self, flats, tolerance=1e-5):
        kernel = self.plan.kernel
        expected = evaluate(kernel.outputs, dict(zip(kernel.inputs, self.arrays)), self.sizes)
        for tensor, flat, want in zip(kernel.outputs, flats, expected, strict=True):
            got = self.plan.layout(tensor).unpack(flat, [resolve(n, self.sizes) for n in tensor.shape])
            assert_close(got, want, tolerance)


def assert_jobs_match(jobs, tolerance=1e-5):
    """OpenCL's run under Oclgrind, all in one process, and the others in the shim."""
    opencl = [job for job in jobs if job.program.kind == "opencl"]
    results = gpu_shim.oclgrind([(job.program, job.inputs) for job in opencl]) if opencl else []
    for job, (outputs, _) in zip(opencl, results):
        job.check(outputs, tolerance)
    for job in jobs:
        if job not in opencl:
            job.check(job.in_shim(), tolerance)
        if job.program.kind == "metal":
            for text in job.code.texts:
                gpu_shim.check_metal(text)
