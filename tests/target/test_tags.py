import re
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops, te
from tilewright.errors import TargetError
from tilewright.runtime import available_threads, cpu
from tilewright.target import parse_target
from tilewright.target.gpu import ARCHITECTURES
from tilewright.target.known_cpus import CHIPS
from tilewright.target.options import CPU_TAGS, GPU_TAGS

PAGE = Path(__file__).parents[2] / "docs/targets.md"


@pytest.mark.parametrize(
    ("tag", "flags"),
    [
        ("aws/cpu/c5.large", "-mcpu=skylake-avx512 -num-cores=1"),
        ("AWS/cpu/c5.24xlarge", "-mcpu=cascadelake -num-cores=48"),
        ("raspberry-pi/4b-aarch64", "-mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -mattr=+neon -num-cores=4"),
        ("apple/m1-cpu", "-mtriple=arm64-apple-darwin -mcpu=apple-m1 -num-cores=4"),
        (
            "aws/cpu/c5.9xlarge --num-cores=3 -mattr=-avx512f",
            "-mcpu=skylake-avx512 -mattr=-avx512f -num-cores=3",
        ),
    ],
)
def test_a_tag_stands_for_options(tag, flags):
    assert parse_target(tag) == parse_target(f"llvm {flags}")


@pytest.mark.parametrize("tag", CPU_TAGS)
def test_every_tag_reads_in_every_form(tag):
    assert parse_target(tag) == parse_target({"tag": tag}) == parse_target(f'{{"tag": "{tag}"}}')


def test_a_dict_says_the_same_as_flags_and_is_left_alone():
    fields = {"kind": "llvm", "mcpu": "haswell", "mattr": ("+gfni", "-fma"), "num-cores": 4, "mtriple": None}
    assert parse_target(fields) == parse_target("llvm -mcpu=haswell -mattr=+gfni,-fma -num-cores=4")
    assert fields["kind"] == "llvm"


def test_options_that_only_tvm_acts_on_are_accepted():
    assert parse_target("llvm -keys=x86,cpu -device=arm_cpu -model=unknown -link-params=0") == parse_target()
    assert parse_target({"kind": "llvm", "tag": "", "keys": ["cpu"], "libs": []}) == parse_target()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("aws/cpu/c5.4xlarg", "unknown target tag .* Did you mean 'aws/cpu/c5.4xlarge'"),
        ("c5.12xlarge", "Did you mean 'aws/cpu/c5.12xlarge'"),
        ("ibm/z", "Choose from: aws/cpu/c5.large"),
        ("llvm -libs=cblas", "-libs=cblas.* Remove the option"),
        ({"libs": ["mkl"]}, "-libs=mkl"),
        ({"num_cores": 2}, "Did you mean 'num-cores'"),
        ({"num-cores": 2.5}, "whole number"),
    ],
)
def test_a_bad_target_is_explained(target, message):
    with pytest.raises(TargetError, match=message):
        parse_target(target)


def test_more_cores_than_the_machine_has_start_no_more_threads(monkeypatch):
    pools, shared_pool = [], cpu.shared_pool
    monkeypatch.setattr(cpu, "shared_pool", lambda n: pools.append(shared_pool(n)) or pools[-1])
    a, b = te.placeholder((97, 64), name="a"), te.placeholder((64, 80), name="b")
    kernel = tw.build([a, b, ops.matmul(a, b)], target="llvm --num-cores=4096")
    assert (kernel(np.ones((97, 64), "float32"), np.ones((64, 80), "float32")) == 64).all()
    assert {pool.threads for pool in pools} == {available_threads()}


def test_the_page_names_every_tag_and_processor():
    architectures = {name for named in ARCHITECTURES.values() for name in named}
    cards = {tag for tag, card in GPU_TAGS.items() if card.arch in ("", *architectures)}
    assert {*CPU_TAGS, *CHIPS, *architectures, *cards} <= set(re.findall(r"`([^`\s]+)`", PAGE.read_text()))
