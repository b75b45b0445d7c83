"""Random graphs, through every pass and the default schedules, give ONNX Runtime's answers."""

import os

import pytest
from graph.random_models import ModelMaker
from host_targets import TARGETS
from onnx import printer
from onnx_builder import run_model, run_onnxruntime
from small_models import assert_close

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("TILEWRIGHT_TEST_GRAPHS", "80")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_onnxruntime(seed):
    model, feeds = ModelMaker(seed).make()
    print(
        *(f"{name}: {array.shape}" for name, array in feeds.items()),
        *map(printer.to_text, model.graph.node),
        sep="\n",
    )
    ours = run_model(model, feeds, target=TARGETS[seed % len(TARGETS)], threads=1 + seed % 2)
    assert_close(ours, run_onnxruntime(model, feeds))


def test_the_graphs_mix_every_kind_of_operator():
    seen = {node.op_type for seed in SEEDS for node in ModelMaker(seed).make()[0].graph.node}
    wanted = (
        "Conv MaxPool AveragePool Concat Resize Add Transpose Reshape MatMul Softmax Slice Pad ReduceMean"
    )
    assert seen >= set(wanted.split())
