from itertools import combinations
from random import Random

import pytest

from tilewright.link.memory import ALIGNMENT, plan_arena


@pytest.mark.parametrize("roomy", [0, 2**30])
@pytest.mark.parametrize("seed", range(20))
def test_items_that_are_live_together_never_overlap(seed, roomy):
    random = Random(seed)
    sizes = {item: random.choice((0, 1, 64, 100, 640, 1000, 4096)) for item in range(40)}
    steps = [["input", *random.choices(range(max(0, n - 6), n + 1), k=2), n] for n in sizes]
    offsets, total = plan_arena(steps, sizes, roomy)
    last = {item: number for number, step in enumerate(steps) for item in step}
    assert all(offsets[item] % ALIGNMENT == 0 and offsets[item] + n <= total for item, n in sizes.items())
    for a, b in combinations(sizes, 2):
        if b <= last[a]:
            assert min(offsets[a] + sizes[a], offsets[b] + sizes[b]) <= max(offsets[a], offsets[b])


@pytest.mark.parametrize("roomy", [0, 2**30])
def test_a_chain_takes_turns_between_two_buffers(roomy):
    assert plan_arena([[n, n + 1] for n in range(9)], dict.fromkeys(range(10), 640), roomy)[1] == 1280


def test_sizes_share_memory_only_when_room_is_short():
    steps, sizes = [["big"], ["small"]], {"big": 640, "small": 64}
    assert plan_arena(steps, sizes, roomy=704)[1] == 704
    assert plan_arena(steps, sizes, roomy=703)[1] == 640
