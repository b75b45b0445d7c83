"""ONNX's own node tests: none is wrong, only the listed ones are refused, and ONNX Runtime passes fewer."""

import os
import re

import node_suite
import numpy as np
import pytest

pytestmark = pytest.mark.slow

SHARES = 8  # so that pytest's workers can split the work
HOW_TO_UPDATE = (
    "If that is intended, run `python tests/node_suite.py --update`, with those names to save time, "
    "and commit tests/refused_node_tests.txt."
)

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


def assert_refusals_are_as_listed(outcomes):
    refused, listed = node_suite.refused_in(outcomes), node_suite.listed_refusals() & outcomes.keys()
    changes = [f"{name} is newly refused: {outcomes[name].detail}" for name in sorted(refused - listed)]
    changes += [f"{name} is no longer refused" for name in sorted(listed - refused)]
    assert not changes, "\n".join([*changes, HOW_TO_UPDATE])


@pytest.mark.parametrize("share", range(SHARES))
def test_no_node_test_is_wrong_or_newly_refused_and_more_pass_than_in_onnx_runtime(share):
    names = sorted(node_suite.all_cases())[share::SHARES]
    ours, theirs = node_suite.run_cases(names), node_suite.run_cases(names, node_suite.run_onnxruntime)
    failed = {name: outcome for name, outcome in ours.items() if outcome.kind in ("wrong", "crashed")}
    assert {name: outcome for name, outcome in failed.items() if not is_disputed(name, theirs[name])} == {}
    assert_refusals_are_as_listed(ours)
    passed = [sum(outcome.kind == "right" for outcome in found.values()) for found in (ours, theirs)]
    assert passed[0] > passed[1]


def test_every_listed_refusal_is_a_node_test():
    assert node_suite.listed_refusals() - node_suite.all_cases().keys() == set(), HOW_TO_UPDATE


def test_a_change_in_either_direction_fails_until_the_list_is_updated(tmp_path, monkeypatch):
    monkeypatch.setattr(node_suite, "REFUSED", tmp_path / "refused.txt")
    node_suite.REFUSED.write_text("test_add\ntest_neg\ntest_that_onnx_dropped\n")
    outcomes = {"test_abs": node_suite.Outcome("refused", "no Abs"), "test_neg": node_suite.Outcome("right")}
    with pytest.raises(
        AssertionError, match=r"(?s)test_abs is newly refused.*test_neg is no longer.*--update"
    ):
        assert_refusals_are_as_listed(outcomes)
    node_suite.update_refusals(outcomes)
    assert_refusals_are_as_listed(outcomes)
    assert node_suite.listed_refusals() == {"test_abs", "test_add"}


def test_a_crash_costs_one_case():
    def run(case, inputs):
        return os._exit(3) if case.name == "test_abs" else inputs

    outcomes = node_suite.run_cases(["test_abs", "test_identity", "test_neg"], run)
    assert [outcome.kind for outcome in outcomes.values()] == ["crashed", "right", "wrong"]
