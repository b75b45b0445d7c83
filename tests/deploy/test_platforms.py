"""Libraries for other machines. Those for Linux run under QEMU, which can also pose as an older CPU."""

import re
from dataclasses import replace

import numpy as np
import pytest
from exported import (
    Failure,
    Loaded,
    assert_same,
    execute,
    export_with,
    link_example,
    lookup,
    mixture,
    run_on_files,
)
from onnx_builder import run_onnxruntime
from small_models import assert_close, convolution

import tilewright as tw
from tilewright.deploy import cpu_engine
from tilewright.deploy.platforms import PLATFORMS
from tilewright.deploy.source import FUNCTIONS
from tilewright.runtime import read_program, write_program
from tilewright.runtime.host import architecture, host_features, host_triple
from tilewright.target.cpu import INSTRUCTION_SETS

pytestmark = pytest.mark.slow


def emulated(family, chip, folder):
    root = () if family == architecture(host_triple()) else ("-L", f"/usr/{family}-linux-gnu")
    return f"qemu-{family}", *root, "-cpu", chip, "-E", f"LD_LIBRARY_PATH={folder}"


def test_an_aarch64_library_is_right_and_checks_its_cpu(tmp_path):
    model, feeds = mixture()
    tw.export(model, tmp_path, target="llvm -mcpu=neoverse-n1", platform="linux-aarch64", threads=2)
    example, expected = link_example(tmp_path, "linux-aarch64", "libmodel.so"), run_onnxruntime(model, feeds)
    assert_close(
        run_on_files([*emulated("aarch64", "neoverse-n1", tmp_path), example], tmp_path, feeds, expected),
        expected,
    )
    files = sorted(tmp_path.glob("*.bin"))
    printed = execute(*emulated("aarch64", "cortex-a53", tmp_path), example, *files, status=1)
    assert "this CPU lacks: lse, rcpc, rdm, dotprod, fullfp16." in printed


def test_one_library_runs_the_best_code_that_its_cpu_can(tmp_path):
    model, feeds = convolution()
    levels = ["llvm -mcpu=x86-64-v3", "llvm -mcpu=x86-64-v4"]
    tw.export(model, tmp_path, target=levels, platform="linux-x86_64")
    code = execute("llvm-objdump-19", "--disassemble", tmp_path / "libmodel.so")
    assert "%zmm" in code and "%ymm" in code
    example, expected = link_example(tmp_path, "linux-x86_64", "libmodel.a"), run_onnxruntime(model, feeds)
    for runner in (emulated("x86_64", "Haswell", tmp_path), ()):
        assert_close(run_on_files([*runner, example], tmp_path, feeds, expected), expected)
    for chip, missing in (
        ("Nehalem", "lzcnt, movbe, bmi, bmi2, avx, f16c, fma, avx2"),
        ("Haswell,-xsave", "avx, f16c, fma, avx2"),
    ):
        printed = execute(
            *emulated("x86_64", chip, tmp_path), example, *sorted(tmp_path.glob("*.bin")), status=1
        )
        assert f"this CPU lacks: {missing}." in printed


def test_the_richer_code_is_preferred_in_whatever_order_it_is_given(tmp_path):
    model, feeds = convolution(size=13)
    plain, rich = (
        list(tw.compile(model, target=t).run(feeds).values()) for t in ("llvm -mcpu=generic", "cpu")
    )
    assert not np.array_equal(plain, rich)
    with Loaded(export_with(model, tmp_path, target=["llvm -mcpu=generic", "cpu"])) as loaded:
        assert_same(loaded.run(feeds), rich)


def test_the_library_finds_the_same_instruction_sets_as_llvm(tmp_path):
    for family, words in cpu_engine._BITS.items():
        assert {name for bits in words.values() for name in bits} == set(INSTRUCTION_SETS[family])
    every = tuple(INSTRUCTION_SETS[architecture(host_triple())])
    tw.compile(lookup()).save(path := tmp_path / "model.tw")
    write_program(replace(read_program(path), features=every), path)
    with pytest.raises(Failure) as refusal:
        Loaded(export_with(path, tmp_path))
    assert refusal.value.status == 3
    assert (
        set(re.search(r"lacks: (.*)\. Export", str(refusal.value))[1].split(", "))
        == set(every) - host_features()
    )


@pytest.mark.parametrize(
    ("platform", "target"),
    [
        ("macos-aarch64", "apple/m2-cpu"),
        ("macos-x86_64", "cpu"),
        ("windows-x86_64", ["cpu", "llvm -mtriple=x86_64-pc-windows-msvc -mcpu=x86-64-v2"]),
    ],
)
def test_libraries_for_macos_and_windows_link(tmp_path, platform, target):
    tw.export(mixture()[0], tmp_path, platform=platform, target=target)
    shared, on_windows = PLATFORMS[platform].shared("model"), platform.startswith("windows")
    link_example(tmp_path, platform, "libmodel.a", "static.exe")
    program = link_example(
        tmp_path, platform, "model.lib" if on_windows else shared, "shared.exe"
    ).read_bytes()
    assert (b"model.dll" if on_windows else b"@rpath/libmodel.dylib") in program
    if on_windows:
        listed = execute("llvm-readobj-19", "--coff-exports", tmp_path / shared)
    else:
        listed = execute("llvm-objdump-19", "--macho", "--exports-trie", tmp_path / shared)
    assert set(re.findall(r"model_(\w+)$", listed, re.MULTILINE)) == set(FUNCTIONS)
