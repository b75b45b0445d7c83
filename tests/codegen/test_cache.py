import os
import subprocess
import sys

import numpy as np
import pytest
from host_targets import FOREIGN
from onnx_builder import one_node, randn

import tilewright as tw
from tilewright.codegen import objects
from tilewright.driver import compile_program
from tilewright.target import parse_target

MODEL, FEEDS = one_node("Relu", randn(37))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def misses(monkeypatch):
    """The kernels that LLVM was asked for."""
    texts, compile_object = [], objects.compile_object
    monkeypatch.setattr(objects, "compile_object", lambda *args: texts.append(args) or compile_object(*args))
    return texts


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def compile_and_check():
    (got,) = tw.compile(MODEL).run(FEEDS).values()
    np.testing.assert_array_equal(got, np.maximum(FEEDS["x0"], 0))


def test_a_kernel_is_compiled_once(folder, misses):
    compile_and_check()
    compile_and_check()
    assert len(misses) == len(entries(folder)) == 1


def test_another_target_or_shape_is_another_entry(folder):
    compile_and_check()
    compile_program(MODEL, parse_target(FOREIGN))
    tw.compile(one_node("Relu", randn(38))[0])
    assert len(entries(folder)) == 3


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_and_check()
    assert len(entries(tmp_path / "tilewright")) == 1


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:]])
def test_a_damaged_entry_is_compiled_again_and_mended(folder, misses, damage):
    compile_and_check()
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    compile_and_check()
    compile_and_check()
    assert len(misses) == 2


def test_an_entry_under_another_kernels_name_is_not_used(folder):
    tw.compile(one_node("Neg", randn(37))[0])
    (other,) = entries(folder)
    compile_and_check()
    (entry,) = set(entries(folder)) - {other}
    entry.write_bytes(other.read_bytes())
    compile_and_check()


def test_a_folder_that_cannot_be_written_only_costs_time(folder, misses):
    folder.write_text("a file, so that not even root can make the folder")
    compile_and_check()
    compile_and_check()
    assert len(misses) == 2


def test_processes_that_share_a_cache_while_it_is_damaged_each_get_what_they_asked_for(folder):
    script = """
import random, sys
from tilewright import cache
from tilewright.codegen.objects import cached
rng = random.Random(sys.argv[1])
for _ in range(300):
    image = (name := rng.choice("abc")).encode() * 100_000
    assert cached(name, lambda: image) == image
    with open(cache.root() / "kernels" / name, "r+b") as entry:
        rng.choice([entry.truncate, entry.seek, lambda at: entry.write(b"z" * at)])(rng.randrange(1000))
"""
    sharers = [subprocess.Popen([sys.executable, "-c", script, seed]) for seed in "12"]
    assert [sharer.wait() for sharer in sharers] == [0, 0]
    assert sorted(path.name for path in entries(folder)) == ["a", "b", "c"]


def test_a_hit_counts_as_a_use_unless_others_could_have_written_it(folder, misses):
    compile_and_check()
    (entry,) = entries(folder)
    os.utime(entry, (0, 0))
    compile_and_check()
    assert entry.stat().st_mtime > 0 and len(misses) == 1
    entry.parent.chmod(0o777)
    compile_and_check()
    assert len(misses) == 2
