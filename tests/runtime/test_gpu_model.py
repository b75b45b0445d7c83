import dataclasses
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fake_drivers import fake_driver
from runtime.gpu_programs import NEGATIVE, SIZE, scale_twice
from runtime.programs import triple_it

import tilewright as tw
from tilewright.runtime import read_program, write_program
from tilewright.runtime.gpu import GpuProgram

pytestmark = pytest.mark.slow

PIXELS = np.arange(SIZE, dtype=np.float32)


@pytest.fixture
def path(tmp_path):
    write_program(scale_twice("metal"), tmp_path / "m.tw")
    return tmp_path / "m.tw"


def test_a_model_checks_its_feeds_and_raises_its_failures():
    model = tw.Model(scale_twice("opencl").engine(threads=4))
    assert np.array_equal(model.run({"pixels": np.repeat(PIXELS, 2)[::2]})["y"], 1.5 * PIXELS)
    assert model.threads == 1
    assert repr(model).endswith("on opencl device 0>")
    with pytest.raises(tw.InputError, match="has type float64"):
        model.run({"pixels": PIXELS.astype("float64")})
    with pytest.raises(tw.InputError, match=NEGATIVE):
        model.run({"pixels": PIXELS - 1})


def test_a_model_is_made_and_saved_with_no_device_but_neither_run_nor_loaded(tmp_path):
    with fake_driver("cuda", count=0):
        model = tw.Model(scale_twice("cuda").engine())
        model.save(tmp_path / "m.tw")
        with pytest.raises(tw.TargetError, match="no device"):
            model.run({"pixels": PIXELS})
        with pytest.raises(tw.TargetError, match="no device"):
            tw.load(tmp_path / "m.tw")


def test_threads_that_race_to_the_first_run_open_the_device_once():
    with fake_driver("metal") as gpu, ThreadPoolExecutor(4) as threads:
        model = tw.Model(scale_twice("metal").engine())
        results = threads.map(lambda n: model.run({"pixels": PIXELS * n})["y"][2], range(8))
        assert list(results) == [3 * n for n in range(8)]
        assert len(gpu.held("queue")) == 1


def test_every_field_but_the_ordinal_comes_back_from_a_file(tmp_path):
    program = scale_twice("metal", warp=32, overlaps=True, shared_bytes=np.int64(64))
    program = dataclasses.replace(
        program, arch="some", needs_float64=True, device=3, language="{}", state_slots=(0, 64)
    )
    write_program(program, tmp_path / "m.tw")
    read = read_program(tmp_path / "m.tw")
    assert (read.constants.tobytes(), read.device) == (program.constants.tobytes(), 0)
    for name in {field.name for field in dataclasses.fields(GpuProgram)} - {"constants", "device"}:
        assert getattr(read, name) == getattr(program, name)


@pytest.mark.parametrize("statement", [["launch", 2, 1, 1, 1, 5], ["launch", 0, 1, 1, 1], ["launch"], 7, []])
def test_a_file_whose_script_does_not_fit_its_templates_is_refused(statement, path, monkeypatch):
    program = scale_twice("metal")
    with monkeypatch.context() as patched:
        patched.setattr(GpuProgram, "least_launches", program.least_launches)
        write_program(dataclasses.replace(program, script=[statement]), path)
    with pytest.raises(tw.ModelError, match="header is not valid"):
        read_program(path)


def test_a_damaged_kernel_is_noticed(path):
    path.write_bytes(path.read_bytes().replace(b"x[i] * scale", b"x[i] + scale"))
    with pytest.raises(tw.ModelError, match="checksum of its code"):
        read_program(path)


def test_load_takes_the_ordinal_of_a_device(path):
    with fake_driver("metal", count=2) as gpu:
        model = tw.load(path, device=1)
        assert {thing.device for thing in gpu.held()} == {1}
        assert np.array_equal(model.run({"pixels": PIXELS})["y"], 1.5 * PIXELS)
        with pytest.raises(tw.TargetError, match="no metal device 2"):
            tw.load(path, device=2)
        with pytest.raises(tw.InputError, match="ordinal, such as 0, not 'cuda'"):
            tw.load(path, device="cuda")


def test_a_model_for_a_cpu_takes_no_device(tmp_path):
    write_program(triple_it(), tmp_path / "m.tw")
    with pytest.raises(tw.InputError, match="compiled for a CPU"):
        tw.load(tmp_path / "m.tw", device=0)


def test_a_saved_cubin_runs_in_another_process_with_no_compiler(tmp_path):
    script = (
        "import sys, tilewright as tw\n"
        f"print(tw.load(sys.argv[1]).run({{'pixels': [2] * {SIZE}}})['y'][0], 'onnx' in sys.modules)"
    )
    with fake_driver("cuda"):
        tw.Model(scale_twice("cuda").engine()).save(tmp_path / "m.tw")
        assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.tw"]) == b"3.0 False\n"
