"""Random expressions under random legal schedules give the interpreter's answer."""

import os
import re
from random import Random

import numpy as np
import pytest
from kernel_runner import assert_matches_interpreter
from lower.random_kernels import TAILS, KernelMaker, random_schedule

from tilewright.ir.layout import Layout
from tilewright.ir.loops import Allocate, statements
from tilewright.lower import lower
from tilewright.schedule import Schedule
from tilewright.schedule.nest import Split

SEEDS = range(int(os.environ.get("TILEWRIGHT_TEST_SEEDS", "300")))


def case(seed):
    random = Random(seed)
    maker = KernelMaker(random)
    return maker, random_schedule(maker.make(), random)


@pytest.mark.parametrize(
    "seed", [*SEEDS[:50], *(pytest.param(n, marks=pytest.mark.slow) for n in SEEDS[50:])]
)
def test_schedule_keeps_the_result(seed):
    maker, s = case(seed)
    print(s.plan.kernel, s, sep="\n")
    assert_matches_interpreter(s.plan, np.random.default_rng(seed), maker.sizes)


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_printed_trace_replays_to_the_same_loops(seed):
    _, s = case(seed)
    replayed = Schedule(s.plan.kernel)
    exec(str(s), {"s": replayed, "Layout": Layout})
    assert str(lower(replayed.plan)) == str(lower(s.plan))


@pytest.mark.slow
def test_the_cases_cover_every_primitive_and_tail():
    seen = set()
    for maker, s in map(case, SEEDS):
        seen |= maker.kinds | set(re.findall(r"^s\.(\w+)", str(s), re.MULTILINE))
        for name, nest in s.plan.nests.items():
            extents = nest.extents()
            for split in (r for r in nest.relations if isinstance(r, Split)):
                whole = extents[split.parent].constant
                if whole is None:
                    seen.add(f"{split.tail} of a symbolic extent")
                elif whole > split.factor and whole % split.factor:
                    seen.add(split.tail)
            seen |= {"blocked reduction"} if nest.k_blocks else set()
            if nest.loops and nest.loops[-1].kind == "vector" and nest.reduces(nest.order[-1]):
                seen.add("vector reduction")
            if nest.place and has_recomputed_halo(s.plan, name):
                seen.add("recomputed halo")
    for_gpus = {"bind", "set_scope", "double_buffer", "swizzle", "as_matmul", "auto_unroll"}  # see gpu/
    primitives = {name for name in vars(Schedule) if not name.startswith("_")} - {
        *for_gpus,
        "loops",
        "stages",
    }
    tails = {*TAILS, *(f"{tail} of a symbolic extent" for tail in TAILS)}
    kinds = {"symbolic", "argmax", "gather", "blocked reduction", "vector reduction", "recomputed halo"}
    assert primitives | tails | kinds <= seen


def has_recomputed_halo(plan, name):
    """The stage is read at several offsets, and only a part of it is stored at a time."""
    tensor = plan.nests[name].stage.outputs[0]
    reads = {x for user in plan.consumers(name) for x in plan.nests[user].stage.loads if x.array is tensor}
    if len(reads) < 2 or tensor in plan.layouts or not all(isinstance(n, int) for n in tensor.shape):
        return False
    buffers = [x.buffer for x in statements(lower(plan).body) if isinstance(x, Allocate)]
    return any(
        b.name == name and isinstance(b.elements, int) and b.elements < np.prod(tensor.shape) for b in buffers
    )
