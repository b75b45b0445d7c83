"""Answers agree, differ or cannot be judged."""

import math

import numpy as np
import pytest
from onnx_builder import Builder, randn
from small_models import classifier

from tilewright.bench.agreement import Standard, error, judge, standard_for

PLAIN, QUANTISED = Standard(), Standard(5e-2, quantised=True)


@pytest.mark.parametrize(
    ("got", "want", "expected"),
    [
        ([1.0, 4.5], [1.0, 4.0], 0.125),
        ([-math.inf, math.nan, 3.0], [-math.inf, math.nan, 2.0], 0.5),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.nan], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([50_000, 7], [50_000, 8], math.inf),
        ([1.0], [[1.0]], math.inf),
        ([], [], 0),
        ([2**60], [2**60 + 1], math.inf),
        *(
            (np.array([30_000, 7], t), np.array([30_000, 8], t), math.inf)
            for t in ("int16", "uint32", "uint64")
        ),
        ([-1e9, 2.0, 1.0], [-1e9, 2.0, -1.0], 1),
        ([1e9, 1e-7], [1e9, 0.0], 1e-7),
        ([8e3, 3e3], [8e3, 4e3], 0.125),
    ],
)
def test_the_difference_is_relative_and_misses_nothing(got, want, expected):
    assert error([np.array(got)], [np.array(want)]) == expected


def test_coarser_types_get_wider_tolerances():
    b = Builder()
    quantised = b.model(b.node("QuantizeLinear", b.input(randn(4)), np.float32(0.1)))
    cases = [(classifier()[0], "float32"), (classifier()[0], "float16"), (quantised, "float32")]
    assert [standard_for(*case).tolerance for case in cases] == [2e-4, 1e-2, 5e-2]


def one(*values, dtype="float32"):
    return [np.array(values, dtype)]


CASES = {
    "near one peer": ("agree", QUANTISED, one(1, 0.51), [one(1, 0.5), one(1, 0.9)]),
    "peers far apart": ("cannot tell", QUANTISED, one(1, 0.7), [one(1, 0.5), one(1, 0.9)]),
    "float peers far apart": ("cannot tell", PLAIN, one(1, 0.7), [one(1, 0.5), one(1, 0.9)]),
    "far beyond their spread": ("differ", QUANTISED, one(1, -0.7), [one(1, 0.5), one(1, 0.6)]),
    "a given tolerance": ("differ", Standard(0.1, is_given=True), one(1, 0.7), [one(1, 0.5), one(1, 0.9)]),
    "no second peer": ("cannot tell", QUANTISED, one(1, 0.7), [one(1, 0.5)]),
    "no need of a second": ("differ", PLAIN, one(1, 0.7), [one(1, 0.5)]),
    "our NaN": ("differ", QUANTISED, one(1, math.nan), [one(1, 0.5), one(1, 0.9)]),
    "a peer's NaN": ("differ", PLAIN, one(1, 0.7), [one(1, 0.5), one(1, math.nan)]),
    "the same NaN": ("agree", PLAIN, one(1, math.nan, -math.inf), [one(1, math.nan, -math.inf)]),
    "nothing but NaN": ("cannot tell", PLAIN, one(math.nan), [one(math.nan)]),
    "nothing at all": ("cannot tell", PLAIN, one(), [one()]),
    "an index": ("differ", QUANTISED, one(900, dtype=int), [one(901, dtype=int)] * 2),
    "three indices": ("cannot tell", QUANTISED, one(1, dtype=int), [one(2, dtype=int), one(3, dtype=int)]),
    "one step": ("agree", QUANTISED, one(2, 1, dtype="uint8"), [one(2, 0, dtype="uint8")] * 2),
    "one step of few": ("differ", QUANTISED, one(2, 1, dtype="int4"), [one(2, 0, dtype="int4")] * 2),
    "a high zero": ("differ", QUANTISED, one(250, 255, dtype="uint8"), [one(255, 250, dtype="uint8")] * 2),
    "another output": ("differ", PLAIN, one(2) + one(5), [one(1) + one(4), one(3) + one(4)]),
    "a peer for each": ("agree", PLAIN, one(1) + one(5), [one(1) + one(4), one(3) + one(5)]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_verdict_is_only_what_the_answers_show(name):
    verdict, standard, ours, answers = CASES[name]
    assert judge(ours, dict(zip("AB", answers)), standard).verdict == verdict
