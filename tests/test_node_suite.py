"""ONNX's own node tests, against ONNX Runtime's score on them."""

import os
import re

import node_suite
import numpy as np
import pytest

pytestmark = pytest.mark.slow

SHARES = 8  # so that pytest's workers can split the work

# Their stored answers are not what their models compute. ONNX Runtime must miss them too, and agree with us.
DISPUTED = (
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",  # counts more than the pads
    r"dft_inverse(_opset19)?",  # has a rounding error of 2e-7 where the answer is 0
)


def is_disputed(name, peer):
    if peer.kind != "wrong" or not re.fullmatch(f"test_({'|'.join(DISPUTED)})", name):
        return False
    case = node_suite.all_cases()[name]
    (ours,), (theirs,) = (
        run(case, case.data_sets[0][0]) for run in (node_suite.run_tilewright, node_suite.run_onnxruntime)
    )
    return np.abs(ours - theirs).max() <= 1e-6 * np.abs(theirs).max()


@pytest.mark.parametrize("share", range(SHARES))
def test_more_node_tests_pass_than_in_onnx_runtime_and_none_is_wrong(share):
    names = sorted(node_suite.all_cases())[share::SHARES]
    ours, theirs = node_suite.run_cases(names), node_suite.run_cases(names, node_suite.run_onnxruntime)
    failed = {name: outcome for name, outcome in ours.items() if outcome.kind in ("wrong", "crashed")}
    assert {name: outcome for name, outcome in failed.items() if not is_disputed(name, theirs[name])} == {}
    passed = [sum(outcome.kind == "right" for outcome in found.values()) for found in (ours, theirs)]
    assert passed[0] > passed[1]


def test_a_crash_costs_one_case():
    def run(case, inputs):
        return os._exit(3) if case.name == "test_abs" else inputs

    outcomes = node_suite.run_cases(["test_abs", "test_identity", "test_neg"], run)
    assert [outcome.kind for outcome in outcomes.values()] == ["crashed", "right", "wrong"]
