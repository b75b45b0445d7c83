"""Run a scheduled kernel natively, with every buffer between guard zones and all scratch poisoned."""

import ctypes
import mmap

import numpy as np

from tilewright.backends import compile_kernel
from tilewright.ir.evaluate import evaluate
from tilewright.ir.index import resolve
from tilewright.runtime import Executable
from tilewright.target import parse_target

HOST = parse_target("cpu", threads=2)
_libc = ctypes.CDLL(None)


def fenced(count, dtype, at_end):
    """Poisoned elements that touch a page which cannot be read or written, and the poison around them."""
    nbytes, page = count * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = (nbytes // page + 1) * page
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        assert _libc.mprotect(ctypes.c_void_p(whole.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    usable = whole[page : page + room]
    usable[:] = 0xFF
    cut = room - nbytes if at_end else nbytes
    return (usable[cut:].view(dtype), usable[:cut]) if at_end else (usable[:cut].view(dtype), usable[cut:])


def run_plan(plan, arrays, sizes=None, cpu=HOST):
    """The kernel's outputs. It runs twice, with the fence first after each buffer and then before it."""
    kernel, sizes = plan.kernel, sizes or {}
    program = compile_kernel(plan, cpu).program(sizes)
    executable = Executable(program, cpu.threads, poison=True)
    for at_end in (True, False):
        buffers = [fenced(spec.shape[0], spec.dtype, at_end) for spec in (*program.inputs, *program.outputs)]
        for tensor, array, (flat, _) in zip(kernel.inputs, arrays, buffers):
            plan.layout(tensor).pack(array, flat)
        assert executable.call([flat.ctypes.data for flat, _ in buffers]) == 0
        assert all((guard == 0xFF).all() for _, guard in buffers)
    results = []
    for tensor, (flat, _) in zip(kernel.outputs, buffers[len(arrays) :]):
        layout = plan.layout(tensor)
        results.append(layout.unpack(flat, [resolve(n, sizes) for n in tensor.shape]))
        if layout.border:
            marked = layout.pack(np.full(results[-1].shape, 7, tensor.dtype), np.full_like(flat, 7))
            assert (
                flat[(marked == layout.fill) & _real_lanes(layout, results[-1].shape)] == layout.fill
            ).all()
    return results


def _real_lanes(layout, shape):
    bordered = [n + sum(layout.margins(axis)) for axis, n in enumerate(shape)]
    return type(layout)(layout.digits, skew=layout.skew).pack(np.ones(bordered, bool))


def random_inputs(kernel, rng, sizes=None):
    shapes = [[resolve(n, sizes or {}) for n in tensor.shape] for tensor in kernel.inputs]
    return [
        (rng.standard_normal(shape) if "float" in t.dtype else rng.integers(-9, 10, shape)).astype(t.dtype)
        for t, shape in zip(kernel.inputs, shapes)
    ]


def assert_matches_interpreter(plan, rng, sizes=None, cpu=HOST, tolerance=1e-5):
    """Integers are exact, and floats within `tolerance` of the output's largest value."""
    kernel = plan.kernel
    arrays = random_inputs(kernel, rng, sizes)
    expected = evaluate(kernel.outputs, dict(zip(kernel.inputs, arrays)), sizes)
    for got, want in zip(run_plan(plan, arrays, sizes, cpu), expected):
        assert_close(got, want, tolerance)


def assert_close(got, want, tolerance=1e-5):
    """A result of 16 bits may also have been rounded the other way."""
    if "float" in want.dtype.name:
        scale = float(np.abs(want[np.isfinite(want)]).max(initial=1))
        step = {"float16": 2**-10, "bfloat16": 2**-7}.get(want.dtype.name, 0)
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=step, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(got, want)
