"""What an untuned model gets."""

import re

import numpy as np
import pytest
from onnx_builder import Builder, randn, run_model
from spaces.workloads import conv, kernel_of, matmul, scheduled

from tilewright.backends import backend_of, candidates, compile_kernel
from tilewright.ir.choose import Chooser
from tilewright.ir.layout import Layout
from tilewright.lower import lower
from tilewright.schedule import Schedule
from tilewright.spaces import Candidate, pick
from tilewright.target import parse_target

CONV = conv((1, 64, 28, 28), (64, 64, 3, 3), pads=[1] * 4)
KERNELS = {
    "direct": (CONV, "direct"),
    "winograd": (CONV, "winograd4"),
    "matmul": (matmul((120, 256), (256, 192)), "direct"),
}
MULTIPLY_ADDS = {
    "skylake-avx512": r"vfmadd\d+ps\s.*%zmm",
    "haswell": r"vfmadd\d+ps\s.*%ymm",
    "neoverse-n1": r"fmla(\.4s|\s+v\d+\.4s)",
}


@pytest.mark.parametrize("algorithm", ["direct", "winograd2", "winograd4", "winograd6"])
def test_a_convolution_replays_from_its_printed_trace(algorithm):
    kernel = kernel_of(conv((1, 19, 13, 11), (37, 19, 3, 3), pads=[1] * 4), algorithm)
    s, replayed = scheduled(kernel, parse_target("cpu", threads=2), {}), Schedule(kernel)
    exec(str(s), {"s": replayed, "Layout": Layout})
    assert str(lower(replayed.plan)) == str(lower(s.plan)) != str(lower(Schedule(kernel).plan))


def innermost_loops(text):
    """The bodies of the loops that are one basic block."""
    blocks = re.split(r"^(\.?LBB\w+):.*$", text, flags=re.MULTILINE)
    jumps = [
        re.search(rf"{re.escape(label)}$", body, re.MULTILINE)
        for label, body in zip(blocks[1::2], blocks[2::2])
    ]
    return [jump.string[: jump.end()] for jump in jumps if jump]


@pytest.mark.parametrize("chip", MULTIPLY_ADDS)
@pytest.mark.parametrize("name", KERNELS)
def test_the_inner_loop_is_mostly_whole_vector_multiply_adds(name, chip):
    cpu = parse_target(f"llvm -mcpu={chip}", threads=2)
    text = compile_kernel(scheduled(kernel_of(*KERNELS[name]), cpu, {}).plan, cpu).source("asm")
    shares = [len(re.findall(MULTIPLY_ADDS[chip], loop)) / loop.count("\n") for loop in innermost_loops(text)]
    assert max(shares) > 0.4


@pytest.mark.parametrize("name", KERNELS)
def test_candidates_are_distinct_and_come_best_first(name):
    found = candidates(kernel_of(*KERNELS[name]), parse_target("llvm -mcpu=haswell", threads=2))
    assert len({tuple(c.choices.items()) for c in found}) == len(found) > 10
    assert [c.cycles for c in found] == sorted(c.cycles for c in found)
    assert pick(found, Chooser()) == found[0].choices


def test_a_later_choice_is_made_among_what_the_earlier_ones_allow():
    ranked = [Candidate({"vectors": v, "rows": r}, 0) for v, r in ((2, 12), (4, 6), (4, 5))]
    chooser = Chooser({"vectors": 4, "rows": 12})
    assert pick(ranked, chooser) == {"vectors": 4, "rows": 6}
    assert chooser.missed == ["rows"]


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "ReduceMean", "ReduceSum"])
def test_a_sum_over_a_large_blocked_image_keeps_its_small_terms(op_type):
    b, image, weights = Builder(), 1 + randn(1, 1, 503, 499) / 100, randn(17, 1, 1, 1)
    y = b.node(op_type, b.node("Conv", b.input(image), weights), *[[2, 3]] * op_type.startswith("Reduce"))
    total = image.sum(dtype="float64") / (1 if op_type == "ReduceSum" else image.size)
    np.testing.assert_allclose(run_model(b.model(y), b.feeds)[0].ravel(), total * weights.ravel(), rtol=2e-5)


def test_winograd_keeps_its_space_under_an_epilogue_that_reads_a_value_twice():
    b = Builder()
    y = b.node("Conv", b.input(randn(1, 32, 12, 12)), randn(32, 32, 3, 3), randn(32), pads=[1] * 4)
    gated, cpu = b.model(b.node("Mul", y, b.node("Sigmoid", y))), parse_target("cpu", threads=2)
    found, plain = (candidates(kernel_of(model, "winograd4"), cpu)[0] for model in (gated, CONV))
    assert found.choices.keys() == plain.choices.keys()


@pytest.mark.parametrize("target", ["llvm -mcpu=haswell", "cuda -arch=sm_80"])
def test_choices_that_are_on_offer_are_applied_with_no_ranking(target, monkeypatch):
    kernel, device = kernel_of(*KERNELS["matmul"]), parse_target(target, threads=2)
    spaces = backend_of(device).spaces
    ranked = spaces.candidates(kernel, device)

    def applied(choices):
        spaces.apply(s := Schedule(kernel), device, choices)
        return str(s)

    worst = str(scheduled(kernel, device, ranked[-1].choices))
    assert applied({}) == applied(ranked[0].choices) != worst
    nearest = pick(ranked, Chooser(impossible := {**ranked[-1].choices, "rows": 1000}))
    assert applied(impossible) == applied(nearest)
    monkeypatch.delattr("tilewright.spaces.space.ranked")
    assert applied({"algorithm": "direct", **ranked[-1].choices}) == worst
