"""Every scalar operation in every dialect, against the interpreter. The real compilers take each text too."""

import gpu_shim
import ml_dtypes
import numpy as np
import pytest
from codegen.operations import assert_identical, exact_operations, pairs, with_constants

from tilewright import te
from tilewright.backends import compile_kernel
from tilewright.errors import UnsupportedError
from tilewright.ir.evaluate import evaluate
from tilewright.ir.expr import DTYPES, FLOATS, bitcast
from tilewright.ir.stage import Kernel
from tilewright.ir.term import Term
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.schedule import Schedule
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

TARGETS = {
    "cuda": "cuda -arch=sm_75",
    "rocm": "rocm -mcpu=gfx906",
    "metal": "apple/m1-gpu",
    "opencl": "opencl",
}
FUNCTIONS = {name: getattr(te, name) for name in ("exp", "log", "tanh", "erf", "sin", "cos")}


def cases(dtypes):
    return pytest.mark.parametrize(
        ("kind", "dtype"), [(k, t) for k in TARGETS for t in dtypes if (k, t) != ("metal", "float64")]
    )


def as_bits(x):
    return (Term(bitcast(x.expr, f"uint{x.dtype[-2:]}")) if x.dtype in FLOATS else x).astype("uint64")


def both_ways(formulas, arrays, kind):
    """(the dialect's results, the interpreter's). They are rows of one buffer, since Metal has only 31."""
    inputs = tuple(te.placeholder(array.shape, array.dtype.name) for array in arrays)

    def results(i):
        return [f(*(x[i] for x in inputs)) for f in formulas]

    bits, copy = te.compute_many(
        (len(formulas), arrays[0].size),
        lambda row, i: [te.mux(row, [*map(as_bits, results(i))]), inputs[0][i]],
        "y",
    )
    s = Schedule(Kernel(inputs, (bits, copy)))
    blocks, threads = s.split("y", "i", 32)
    s.reorder("y", blocks, threads, "row")
    s.bind("y", blocks, "block.x")
    s.bind("y", threads, "thread.x")
    s.unroll("y", "row")
    rows, copies = (
        x.reshape(len(formulas), -1)
        for x in run(compile_kernel(s.plan, parse_target(TARGETS.get(kind, kind))), arrays)
    )
    assert copies[0].tobytes() == arrays[0].tobytes()
    expected = evaluate(te.compute_many(arrays[0].shape, results), dict(zip(inputs, arrays)))
    return [row.astype(f"u{like.itemsize}").view(like.dtype) for row, like in zip(rows, expected)], expected


def run(code, arrays):
    program = code.program({})
    if program.kind in ("opencl", "webgpu"):
        results = [np.empty(spec.shape, spec.dtype) for spec in program.outputs]
        GpuExecutable(program).run(arrays, results)
        return results
    if program.kind == "metal":
        gpu_shim.check_metal(*code.texts)
    return gpu_shim.run(program, code.texts, arrays)


@cases(DTYPES)
def test_exact_operations_match_the_interpreter(kind, dtype):
    operations = exact_operations(dtype)
    operations |= {name: lambda a, _, f=f: f(a) for name, f in with_constants(dtype).items()}
    if kind == "metal":
        del operations["as float64"]
    if kind == "opencl" and dtype in FLOATS:  # PoCL miscompiles the floor of a constant NaN
        del operations["floordiv(x, nan)"], operations["floordiv(nan, x)"]
    assert_identical(operations, *both_ways(operations.values(), pairs(dtype), kind))


@cases(FLOATS)
def test_mathematical_functions_match_the_interpreter(kind, dtype):
    functions = {"pow": te.power} | {name: lambda a, _, f=f: f(a) for name, f in FUNCTIONS.items()}
    if (kind, dtype) == ("rocm", "float64"):
        with pytest.raises(UnsupportedError, match="Use float32"):
            both_ways(functions.values(), pairs(dtype), kind)
        return
    info = ml_dtypes.finfo(dtype)
    for name, ours, theirs in zip(functions, *both_ways(functions.values(), pairs(dtype), kind)):
        np.testing.assert_allclose(
            ours.astype(float), theirs.astype(float), 8 * float(info.eps), 2 * float(info.tiny), err_msg=name
        )


@cases(["float8_e4m3fn", "int4"])
def test_low_bit_types_convert_as_in_the_interpreter(kind, dtype):
    def there_and_back(x):
        return te.select(x > 9.0, te.const(1, dtype), x.astype(dtype)).astype("float32")

    assert_identical(
        [dtype], *both_ways([there_and_back], [np.linspace(-10, 10, 201, dtype="float32")], kind)
    )
