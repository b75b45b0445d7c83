import numpy as np
import pytest
from kernel_runner import assert_matches_interpreter

from tilewright import ops, te
from tilewright.backends import automatic, candidates
from tilewright.ir.choose import Chooser
from tilewright.ir.stage import Kernel
from tilewright.schedule import Schedule
from tilewright.target import parse_target


def attention(heads, queries, keys, depth, width):
    q, k, v = (te.placeholder((*heads, *shape)) for shape in ((queries, depth), (keys, depth), (keys, width)))
    scores = ops.batch_matmul(q, k, transpose_b=True)
    return Kernel.of([q, k, v, ops.matmul(ops.softmax(ops.mul(scores, 0.25)), v)])


@pytest.mark.parametrize(
    "target", ["cpu", "llvm -mcpu=x86-64-v2"] if "x86" in parse_target().triple else ["cpu"]
)
@pytest.mark.parametrize("sizes", [((2, 3), 29, 71, 7, 37), ((), 53, 5, 33, 5), ((1,), 5, 2053, 4, 16)])
def test_blocks_of_queries_are_right(sizes, target):
    kernel, cpu = attention(*sizes), parse_target(target, threads=2)
    ranked = candidates(kernel, cpu)
    for candidate in ranked[:: len(ranked) // 2]:
        assert set(candidate.choices) == {"queries", "shared"}
        automatic(s := Schedule(kernel), cpu, Chooser(candidate.choices))
        assert_matches_interpreter(s.plan, np.random.default_rng(0), cpu=cpu)


def test_few_heads_are_shared_by_their_queries_among_many_threads():
    best = candidates(attention((6,), 1500, 1500, 64, 64), parse_target("cpu", threads=64))[0].choices
    assert best["shared"] and 6 * 1500 / best["queries"] >= 64
