"""Files that an earlier release wrote must keep working. Never write these again: add new ones beside them.

Versions 1 and 3 were made from `classifier()` and version 2 from `running_sums()`: the models for
"llvm -mcpu=x86-64" on Linux and for "opencl", and the records for TARGET. Version 4 multiplies each
tensor of a sequence by an optional gain, or else by 2. Its decoder is a `TinyGguf` of one layer.
Its decoder for Metal is `onnx_decoder("Concat")`.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from compiling import calls_of
from fake_drivers import fake_driver
from small_models import assert_close, classifier
from tiny_decoders import check_feeding, onnx_decoder, onnx_logits, some_tokens

import tilewright as tw
from tilewright.compat.tvm.driver import tvmc
from tilewright.options import Options
from tilewright.runtime import TensorSpec, read_program
from tilewright.runtime.host import host_triple, platform
from tilewright.runtime.model import profile
from tilewright.target import parse_target

HERE = Path(__file__).parent
TARGET = parse_target("llvm -mcpu=haswell", threads=2)
IMAGE = np.sin(np.arange(16 * 12 * 12)).astype("float32").reshape(1, 16, 12, 12)
LOGITS = np.float32([[3.9555, 0.2679, 0.3570, -2.5089, -2.8417, 1.1855, -6.8249, -1.1343, 2.0949, 6.1258]])


def header_of(path):
    data = path.read_bytes()
    return json.loads(data[32 : 32 + int.from_bytes(data[12:16], "little")])


def test_what_tvmc_saved_opens():
    model = tvmc.TVMCModel(model_path=HERE / "version1_tvmc_model.tar")
    result = tvmc.run(tvmc.compile(model), inputs={"image": IMAGE})
    assert_close(result.outputs.values(), [LOGITS])
    package = tvmc.TVMCPackage(HERE / "version1_tvmc_package.tar")
    assert Path(package.lib_path).read_bytes() == (HERE / "version1.tw").read_bytes()


def test_a_version_1_model_opens_anywhere():
    program = read_program(HERE / "version1.tw")
    assert (platform(program.triple), program.threads) == (("x86_64", "linux"), 2)
    assert program.inputs == (TensorSpec("image", (1, 16, 12, 12), "float32"),)
    assert program.outputs == (TensorSpec("logits:0", (1, 10), "float32"),)


def test_a_version_1_model_runs_on_its_platform_and_is_refused_on_others():
    if platform(host_triple()) == ("x86_64", "linux"):
        assert_close(tw.load(HERE / "version1.tw").run({"image": IMAGE}).values(), [LOGITS])
    else:
        with pytest.raises(tw.TargetError, match="built for x86_64"):
            tw.load(HERE / "version1.tw")


@pytest.mark.slow
def test_a_version_1_model_for_a_gpu_runs():
    assert_close(tw.load(HERE / "version1_opencl.tw").run({"image": IMAGE}).values(), [LOGITS])


@pytest.mark.parametrize("name", ["version1_opencl.tw", "version3_opencl.tw"])
def test_fixed_launches_become_a_script_as_they_are_read(name):
    stored, program = header_of(HERE / name), read_program(HERE / name)
    assert stored.get("script") is None
    launches = stored["launches"]
    assert program.script == [["launch", k, *x["grid"], *x["sizes"]] for k, x in enumerate(launches)]
    assert [(x.kernel, [*x.buffers]) for x in program.templates] == [
        (x["kernel"], x["buffers"]) for x in launches
    ]


@pytest.mark.slow
def test_fixed_launches_are_still_saved_as_version_3_has_them(tmp_path):
    tw.load(HERE / "version3_opencl.tw").save(tmp_path / "again.tw")
    assert header_of(tmp_path / "again.tw").items() >= header_of(HERE / "version3_opencl.tw").items()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["version2.tw", "version2_opencl.tw"])
def test_a_version_2_model_runs_its_loop_at_any_size(name):
    assert read_program(HERE / name).outputs == (TensorSpec("sums:1", ("steps", 3), "float32"),)
    if "opencl" in name or platform(host_triple()) == ("x86_64", "linux"):
        model = tw.load(HERE / name)
        for rows in (IMAGE.reshape(-1, 3)[:steps] for steps in (4, 0, 50)):
            assert_close(model.run({"rows": rows}).values(), [rows.cumsum(0)])


@pytest.mark.slow
def test_a_version_3_model_describes_its_kernels_and_an_older_one_asks_to_be_compiled_again():
    assert read_program(HERE / "version3.tw").kernels[-1].name == "logits:0"
    assert_close(tw.load(HERE / "version3_opencl.tw").run({"image": IMAGE}).values(), [LOGITS])
    if platform(host_triple()) == ("x86_64", "linux"):
        model = tw.load(HERE / "version3.tw")
        assert_close(model.run({"image": IMAGE}).values(), [LOGITS])
        assert profile(model, {"image": IMAGE}, runs=1)[-1].spec.name == "logits:0"
        with pytest.raises(tw.UnsupportedError, match="Compile the model again"):
            profile(tw.load(HERE / "version1.tw"), {"image": IMAGE})


def test_a_version_4_model_takes_a_sequence_and_an_optional():
    assert read_program(HERE / "version4.tw").outputs[0].holds == TensorSpec(
        "y", ("?",), "float32", "sequence"
    )
    if platform(host_triple()) == ("x86_64", "linux"):
        model, rows = tw.load(HERE / "version4.tw"), [LOGITS[0], LOGITS[0, :3]]
        assert_close(model.run({"s": rows})["y"], [2 * x for x in rows])
        assert_close(model.run({"s": rows, "gain": [3.0]})["y"], [3 * x for x in rows])


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "line",
    (HERE / "version1.jsonl").read_text().splitlines(),
    ids=lambda line: json.loads(line)["task"].partition("(")[0],
)
def test_each_version_1_record_still_applies(tmp_path, line):
    """A key that is spelt differently now, or a choice that is no longer offered, is a warning."""
    record, path = json.loads(line), tmp_path / "one.jsonl"
    path.write_text(line)
    calls_of(classifier()[0], TARGET, Options(records=path))
    record["choices"]["marker"] = 1  # shows that the record is the one followed
    path.write_text(json.dumps(record))
    with pytest.warns(UserWarning, match="the recorded marker is not on offer"):
        calls_of(classifier()[0], TARGET, Options(records=path))


def test_a_version_4_decoder_keeps_its_state_and_its_tokenizer():
    assert [spec.in_place for spec in read_program(HERE / "version4_decoder.tw").inputs] == [
        False,
        False,
        True,
    ]
    if platform(host_triple()) == ("x86_64", "linux"):
        sequence = tw.LanguageModel(HERE / "version4_decoder.tw").start()
        list(sequence.generate("the", max_tokens=4, temperature=0))
        assert sequence.tokens[-6:] == (79, 85, 200, 148, 108, 108)


@pytest.mark.slow
def test_a_version_4_decoder_for_a_gpu_moves_its_caches_as_they_grow(monkeypatch):
    monkeypatch.setattr("tilewright.language.model._FIRST_ROWS", 4)
    tokens = some_tokens(6)
    with fake_driver("metal") as gpu:
        sequence = tw.LanguageModel(HERE / "version4_metal_decoder.tw").start()
        check_feeding(sequence, tokens, onnx_logits(onnx_decoder("Concat"), tokens), [3, 5, 6], 1e-4)
        del sequence
        assert not gpu.held()
