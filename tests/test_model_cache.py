"""The cache of whole models is never stale, and only ever saves time."""

import json
import os
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx_builder import Builder, randn

import tilewright as tw
from tilewright import cache, compiler, driver, model_cache
from tilewright.cli import main
from tilewright.options import Options
from tilewright.runtime import files
from tilewright.target import parse_target

SIZE = 40_000  # floats, which is enough to stay in the file while a model is opened
X = randn(2, SIZE)


def scaled_by(factor):
    b = Builder()
    x, shift = b.input(X, "x", ["batch", SIZE]), b.input(np.float32([0]), "shift")
    return b.model(b.node("Add", b.node("Mul", x, np.full(SIZE, factor, "f")), shift))


def save(factor, path="m.onnx", external=False):
    if external and os.path.exists("w.bin"):
        os.remove("w.bin")  # ONNX would append to it
    onnx.save(scaled_by(factor), path, save_as_external_data=external, location="w.bin")
    return path


def factor_of(model):
    (got,) = model.run({"x": X, "shift": np.float32([0])}).values()
    return round(float(got[0, 0] / X[0, 0]))


def entries():
    return sorted(file.path for file in cache.files_in("models") if file.path.suffix == ".tw")


@pytest.fixture(autouse=True)
def compiles(tmp_path, monkeypatch):
    """An empty cache, and a list that grows with each real compile."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TILEWRIGHT_CACHE_SIZE")
    monkeypatch.setattr(model_cache, "_ROOM_LEFT", 0)
    found, real = [], compiler.compile_graph
    monkeypatch.setattr(compiler, "compile_graph", lambda *given: found.append(1) or real(*given))
    return found


def test_the_same_contents_are_compiled_once_whatever_their_name_or_the_job(compiles):
    assert factor_of(tw.compile(save(3))) == factor_of(tw.compile(save(3, "copy.onnx"))) == 3
    (got,) = tw.InferenceSession("m.onnx").run(None, {"x": X, "shift": np.float32([1])})
    np.testing.assert_array_equal(got, X * 3 + 1)
    assert main(["compile", "m.onnx"]) == 0 and factor_of(tw.load("m.tw")) == 3
    assert len(compiles) == 1


def test_a_second_session_is_the_same_and_imports_neither_onnx_nor_the_compiler():
    model = scaled_by(3)
    onnx.helper.set_model_props(model, {"labels": "cat\ndog"})
    onnx.save(model, "m.onnx")
    script = """
import sys, tilewright as tw
session = tw.InferenceSession("m.onnx")
print(session.get_inputs(), session.get_outputs(), session.get_modelmeta())
print([name for name in ("onnx", "tilewright.compiler", "tilewright.graph") if name in sys.modules])
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2))
    assert second == first.splitlines()[0] + "\n[]\n"
    assert "['batch', 40000]" in second and "'labels': 'cat" in second


def test_a_file_that_changes_after_its_summary_was_read_is_not_cached_as_the_old_one():
    model_cache.open_cached(save(3))
    opened = model_cache.open_cached("m.onnx")
    os.replace(save(5, "new.onnx"), "m.onnx")
    with pytest.raises(tw.ModelError, match="changed while it was being read"):
        tw.compile(opened)
    assert factor_of(tw.compile(save(3))) == 3


def test_another_onnx_compiles_again(compiles, monkeypatch):
    tw.compile(save(3, external=True))
    monkeypatch.setattr("onnx.__version__", "another")
    tw.compile("m.onnx")
    assert len(compiles) == 2


@pytest.mark.parametrize("external", [False, True])
def test_new_weights_of_the_same_size_and_time_are_compiled(external):
    weights = "w.bin" if external else "m.onnx"
    assert factor_of(tw.compile(save(3, external=external))) == 3
    before = os.stat(weights)
    save(5, external=external)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert factor_of(tw.compile("m.onnx")) == 5


def test_each_option_and_device_has_its_own_entry(compiles):
    variants = [
        {},
        {"threads": 7},
        {"winograd": False},
        {"input_shapes": {"x": (2, SIZE)}},
        {"input_shapes": {"x": (3, SIZE)}},
        {"input_values": {"shift": [1.0]}},
        {"input_values": {"shift": [2.0]}},
        {"target": "metal"},
        {"target": "metal", "precision": "float16"},
    ]
    for options in variants * 2:
        tw.compile(save(3), **options)
    assert len(compiles) == len(variants)


def test_a_gpus_program_comes_back_for_the_device_that_was_named(compiles):
    device = parse_target("metal -device-index=1")
    assert [driver.compile_program(save(3), device).device for _ in range(2)] == [1, 1]
    assert len(compiles) == 1


@pytest.mark.parametrize("name", ["tilewright.model_cache._IMPORTED", "llvmlite.__version__"])
def test_another_compiler_compiles_again(name, compiles, monkeypatch):
    tw.compile(save(3))
    monkeypatch.setattr(name, "another")
    tw.compile("m.onnx")
    assert len(compiles) == 2


def test_nothing_is_stored_once_the_source_has_been_upgraded_under_a_process(monkeypatch):
    monkeypatch.setattr(model_cache, "_own_digest", lambda: "newer")
    tw.compile(save(3))
    assert entries() == []


def test_a_hit_says_what_compiling_said_until_the_records_change(compiles, tmp_path):
    b, said, cpu = Builder(), [], parse_target("cpu")
    onnx.save(b.model(b.node("MatMul", b.input(randn(8, 32)), randn(32, 32))), "m.onnx")
    (tmp_path / "r.jsonl").touch()
    for _ in range(2):
        with pytest.warns(UserWarning, match="the model is untuned"):
            driver.compile_program("m.onnx", cpu, Options(records="r.jsonl"), said.append)
    assert len(compiles) == 1 and said[0] == said[1] and said[0].startswith("0 of 1 kernels")
    tw.tune("m.onnx", records="r.jsonl", trials=1, quiet=True)
    driver.compile_program("m.onnx", cpu, Options(records="r.jsonl"), said.append)
    assert len(compiles) == 2 and said[2].startswith("1 of 1 kernels")


@pytest.mark.parametrize("suffix", [".tw", ".json"])
@pytest.mark.parametrize("damage", [lambda x: x[:-9], lambda x: b"[]", lambda x: x[:-2] + b"\xff\xff"])
def test_a_damaged_entry_is_compiled_again_and_replaced(suffix, damage, compiles):
    tw.compile(save(3))
    file = entries()[0].with_suffix(suffix)
    file.write_bytes(damage(file.read_bytes()))
    assert [factor_of(tw.compile("m.onnx")) for _ in range(2)] == [3, 3]
    assert len(compiles) == 2


def test_a_cached_model_still_protects_the_files_that_it_came_from():
    tw.compile(save(3, external=True))
    with pytest.raises(tw.InputError, match="would destroy an input"):
        tw.compile("m.onnx").save("w.bin")


@pytest.mark.parametrize("options", [{"input_shapes": 3}, {"input_values": {"shift": [[1], 2]}}])
def test_bad_options_get_their_own_error(options):
    with pytest.raises(tw.InputError, match=r"input_shapes maps|'shift'"):
        tw.compile(save(3), **options)


def test_a_model_that_is_given_in_memory_never_reaches_the_disk():
    for model in (scaled_by(3), scaled_by(3).SerializeToString()):
        assert factor_of(tw.compile(model)) == 3
    assert entries() == []


def test_only_a_private_folder_is_used(compiles):
    tw.compile(save(3))
    folder = entries()[0].parent
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    tw.compile("m.onnx")
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_made_costs_only_time(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", save(3))
    assert factor_of(tw.compile("m.onnx")) == 3


def test_the_model_that_was_used_longest_ago_makes_room(compiles, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", "400 kB")  # for two models
    for factor in (2, 3, 2, 4, 2, 4):
        assert factor_of(tw.compile(save(factor))) == factor
        for file in cache.files_in("models"):  # whatever the clock's resolution
            os.utime(file.path, (file.used - 9, file.used - 9))
    assert (len(compiles), len(entries())) == (3, 2)
    assert sum(file.nbytes for part in cache.PARTS for file in cache.files_in(part)) <= 400_000


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("0", 0), (" 20gb", 20 * 10**9), ("1.5M", 1_500_000), ("2 GiB", 2 << 30), ("", 5 * 10**9)],
)
def test_a_size_is_read_as_people_write_it(text, nbytes, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", text)
    assert cache.most_bytes() == nbytes


def test_a_size_that_is_no_size_is_named(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", "lots")
    with pytest.raises(tw.InputError, match="TILEWRIGHT_CACHE_SIZE is 'lots'"):
        tw.compile(save(3))


def test_the_command_shows_and_clears_only_what_is_ours(capsys):
    tw.compile(save(3))
    (own := entries()[0].parent / "mine.tw").write_text("the user's")
    counts = []
    for words in (["cache"], ["cache", "clear"]):
        assert main([*words, "--json"]) == 0
        shown = json.loads(capsys.readouterr().out)
        counts.append((shown["models"]["count"], shown["kernels"]["count"]))
    assert counts == [(1, 1), (0, 0)] and own.exists()
    assert main(["cache"]) == 0 and "0 models, 0.0 MB" in capsys.readouterr().out


@pytest.mark.slow
def test_processes_share_a_cache_while_it_is_cleared():
    script = f"""
import numpy as np, tilewright as tw
from tilewright import cache
for turn in range(12):
    (y,) = tw.compile("m.onnx").run({{"x": np.ones((1, {SIZE}), "f"), "shift": np.float32([0])}}).values()
    assert (y == 3).all()
    if turn % 3 == 0:
        cache.shrink_to(0)
"""
    save(3)
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]


def test_a_huge_file_is_hashed_once_and_a_write_through_a_mapping_is_still_seen(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", "1MB")
    monkeypatch.setattr(files, "_WORTH_REMEMBERING", 1)
    monkeypatch.setattr(files, "_COARSEST_TICK", 2 * 10**7)
    hashed = mock.Mock(wraps=files._digest)
    monkeypatch.setattr(files, "_digest", hashed)
    mapped, digests = np.memmap(path := tmp_path / "weights", mode="w+", shape=100), []
    for value in (1, 2):
        mapped[0] = value
        time.sleep(0.05)
        digests += [files.SourceFile.at(path).digest() for _ in range(2)]
    assert digests[0] == digests[1] != digests[2] == digests[3]
    assert hashed.call_count == (4 if files._is_in_memory(path.stat()) else 2)
