"""Which workers are used, and when two may time at once. Devices that this machine lacks are only data."""

import fcntl
import tempfile
from dataclasses import replace

import pytest
from host_targets import FOREIGN

import tilewright as tw
from tilewright.cluster.matching import Offer, for_target, the_one_group
from tilewright.cluster.worker import device_lock
from tilewright.target import parse_target

pytestmark = pytest.mark.filterwarnings("error")

OWN = parse_target("cpu", 4)
ZEN, HASWELL, PI = (parse_target(f"llvm -mcpu={name}", 4) for name in ("znver3", "haswell", "cortex-a72"))
T4 = parse_target("nvidia/nvidia-t4")


@pytest.mark.parametrize("target", ["cpu", "llvm", {"kind": "llvm"}, OWN.device])
def test_a_bare_target_is_the_workers_own_device(target):
    own = replace(OWN, l2=12345)
    assert for_target(target, None, own) == own
    assert for_target(target, 2, own) == replace(own, threads=2)


@pytest.mark.slow
def test_a_target_with_options_is_read_on_the_worker():
    assert for_target("llvm -mcpu=generic", None, OWN) == parse_target("llvm -mcpu=generic", 4)
    assert for_target("llvm -num-cores=3", None, OWN).threads == 3
    assert for_target("opencl -max_num_threads=32", None, parse_target("opencl")).max_threads == 32


@pytest.mark.parametrize(
    ("target", "threads", "reason"),
    [
        ("cuda", None, "another kind"),
        (T4, None, "another kind"),
        ("cpu", 5, "fewer than 5"),
        (FOREIGN, 1, "but this is"),
    ],
)
def test_a_worker_says_why_it_cannot_serve(target, threads, reason):
    with pytest.raises(tw.TargetError, match=reason):
        for_target(target, threads, OWN)


def test_like_gpus_are_used_together_whatever_their_ordinals():
    second = replace(T4, index=1)
    assert the_one_group({"a": Offer(T4, T4), "b": Offer(second, second)}) == ["a", "b"]


def test_among_unlike_devices_the_user_must_choose():
    offers = {"a": Offer(ZEN, ZEN), "b": Offer(PI, PI), "c": Offer(replace(PI, threads=2), PI)}
    with pytest.raises(tw.TargetError, match="unlike devices") as refusal:
        the_one_group(offers)
    assert [line.split()[1::2] for line in str(refusal.value).splitlines()[1:]] == [
        [repr(x.device.device), str(x.device.threads)] for x in offers.values()
    ]


def test_a_newer_chip_that_could_run_the_code_is_passed_over_for_the_very_one():
    assert the_one_group(
        {"a": Offer(HASWELL, ZEN), "b": Offer(HASWELL, ZEN), "c": Offer(HASWELL, HASWELL)}
    ) == ["c"]


def test_of_chips_with_one_name_and_unlike_caches_the_most_numerous_are_used():
    large = replace(ZEN, l3=ZEN.l3 * 3)
    with pytest.warns(UserWarning, match="left out a, whose hardware differs"):
        assert the_one_group({"a": Offer(large, large), "b": Offer(ZEN, ZEN), "c": Offer(ZEN, ZEN)}) == [
            "b",
            "c",
        ]


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        (ZEN, replace(ZEN, threads=1), False),
        (T4, T4, False),
        (T4, replace(T4, index=1), True),
        (T4, ZEN, False),
        (ZEN, T4, False),
        (replace(T4, kind="opencl", index=1), T4, False),
    ],
)
def test_only_different_gpus_are_timed_at_once(tmp_path, monkeypatch, first, second, together):
    flock = fcntl.flock
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", lambda file, mode: flock(file, mode | fcntl.LOCK_NB))

    def gets_a_turn():
        try:
            with device_lock(second):
                return True
        except tw.TuningError:
            return False

    with device_lock(first):
        assert gets_a_turn() == together
    assert gets_a_turn()
