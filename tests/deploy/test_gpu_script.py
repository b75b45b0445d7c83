"""A script that is printed as C does what the Python runtime's interpreter does."""

import ctypes
import itertools
from dataclasses import replace

import numpy as np
import pytest
from exported import execute
from runtime.gpu_programs import scale_twice

from tilewright.deploy.gpu_engine import print_script
from tilewright.ir.expr import COMPARISONS, DTYPES, FLOATS
from tilewright.runtime.gpu.program import OPERATIONS, Interpreter

pytestmark = pytest.mark.slow

RECORDER = """
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
typedef struct { struct { int status; } driver; char **buffers; int64_t *results; } tw_engine;
static void tw_gpu_queue(tw_engine *e, int number, const int64_t *numbers) { *e->results++ = *numbers; }
static uint64_t tw_gpu_read(tw_engine *e, int buffer, int64_t position, size_t width) {
    uint64_t bits = 0;
    memcpy(&bits, e->buffers[buffer] + position * width, width);
    return bits;
}
static int tw_gpu_script(tw_engine *e, int64_t *sizes);
int run(char **buffers, int64_t *results) { return tw_gpu_script(&(tw_engine){{0}, buffers, results}, 0); }
"""
ON_FLOATS = {"floor", "ceil", "sqrt", "round", "exp", "log", "pow"}
ON_INTEGERS = {"mod", "and", "or", "xor", "not"}
UNARY = {"neg", "abs", "not", *ON_FLOATS - {"pow"}}
COUNT = 9


class Recorder:
    def __init__(self, buffers):
        self.buffers, self.results = buffers, []

    def launch(self, template, value):
        self.results.append(int(value))

    def read(self, dtype, buffer, position):
        return self.buffers[buffer][position]


def samples(dtype):
    if dtype in FLOATS:
        return np.array([0, 1, -1, 2.5, -3.5, 0.3, 300, np.inf, np.nan], dtype)
    extremes = [0, 1] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.array([x % 2**64 for x in (0, 1, -1, 2, -3, 7, 100, *map(int, extremes))], np.uint64).astype(
        dtype
    )


def formulas(dtype):
    """Every operation that the type has, on the elements i and j of its samples."""
    a, b = (["read", dtype, DTYPES.index(dtype), position] for position in "ij")
    names = set(OPERATIONS) - {"cast", "select"} - (ON_INTEGERS if dtype in FLOATS else ON_FLOATS)
    for name in sorted({"and", "or", "xor", "not", "eq", "ne"} if dtype == "bool" else names):
        yield [name, "bool" if name in COMPARISONS else dtype, *([a] if name in UNARY else [a, b])]
    yield from (["cast", other, a] for other in DTYPES if other != dtype)
    yield ["select", dtype, ["lt", "bool", "i", "j"], a, b]


def for_each_pair(body):
    for name in "ji":
        step = ["let", name, ["sum", 1, 1, name]]
        body = [["let", name, 0], ["while", ["lt", "bool", name, COUNT], [*body, step]]]
    return body


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_operation_on_every_type_agrees(tmp_path):
    below = ["sum", -4, 1, "i"]
    on_sizes = [
        [name, "int64", [name, "size", below, "j"], 3] for name in ("mul", "div", "mod", "min", "max")
    ]
    cases = [*on_sizes, *(formula for dtype in DTYPES for formula in formulas(dtype))]
    scaled = [
        ["round", "float64", ["mul", "float64", ["cast", "float64", x], ["cast", "float64", 64.0]]]
        if x[1] in FLOATS
        else x
        for x in cases
    ]
    script = [*for_each_pair([["launch", 0, ["cast", "int64", x]] for x in scaled]), ["fail", 2]]
    recorder = Recorder([samples(dtype) for dtype in DTYPES])
    assert Interpreter(recorder, []).run(script) == 2

    (tmp_path / "script.c").write_text(RECORDER + print_script(replace(scale_twice("opencl"), script=script)))
    execute(
        "cc",
        "-std=c99",
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        "script.c",
        "-lm",
        "-o",
        "script.so",
        cwd=tmp_path,
    )
    buffers, results = (
        np.int64([x.ctypes.data for x in recorder.buffers]),
        np.zeros(len(recorder.results), np.int64),
    )
    assert ctypes.CDLL(tmp_path / "script.so").run(buffers.ctypes, results.ctypes) == 2
    places = itertools.product(range(COUNT), range(COUNT), cases)
    assert [
        (x, ours, theirs) for x, ours, theirs in zip(places, results, recorder.results) if ours != theirs
    ] == []
