"""A model's files may be saved again at any moment, and there may be any number of them."""

import gc
import logging
import os
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_builder import Builder

import tilewright as tw
from tilewright.activity import LOG
from tilewright.frontend.onnx import import_model, open_onnx, read_model, tensors

SIZE = 20_000
ONES = np.ones(SIZE, np.float32)


def scaled_by(n, first_use=False):
    """It gives 2n for ones."""
    b = Builder()
    y = b.node("Add", b.node("Mul", b.input(ONES, "x"), ONES * n), ONES * n)
    model = b.model(y)
    if first_use:
        model.graph.input[0].type.tensor_type.ClearField("shape")
    return model


def saved(model, folder, external):
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="w.bin")
    return folder / "m.onnx"


@pytest.fixture(params=["in memory", "spilled"])
def copies(request, monkeypatch, tmp_path_factory):
    if request.param == "spilled":
        monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("spills")))
        monkeypatch.setattr(tensors, "_WORTH_SPILLING", 1)
        monkeypatch.setattr(tensors, "_ROOM_LEFT", 0)
    return request.param


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize("moment", ["converting nodes: 2", "generating kernels"])
def test_saving_again_in_mid_compile_gives_the_old_model_or_an_error(
    tmp_path, caplog, monkeypatch, copies, external, finished, moment
):
    path, new = saved(scaled_by(1), tmp_path / "a", external), saved(scaled_by(10), tmp_path / "b", external)

    def save_again(record):
        if record.getMessage().startswith(moment):
            for file in path.parent.iterdir():
                file.write_bytes((new.parent / file.name).read_bytes() if finished else b"")

    caplog.set_level(logging.DEBUG, LOG.name)
    monkeypatch.setattr(LOG, "filters", [save_again])
    if moment == "generating kernels":
        (y,) = tw.compile(path).run({"x": ONES}).values()
        assert (y == 2).all()
    else:
        with pytest.raises(tw.ModelError, match="changed while it was being read"):
            tw.compile(path)
    assert path.read_bytes() == (new.read_bytes() if finished else b"")


@pytest.mark.parametrize("first_use", [False, True])
@pytest.mark.parametrize("name", ["m.onnx", "w.bin"])
def test_a_change_to_either_file_is_seen_even_if_its_time_is_set_back(tmp_path, name, first_use):
    opened = open_onnx(path := saved(scaled_by(1, first_use), tmp_path / "a", True))
    before = (file := path.with_name(name)).stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock ticks
        file.write_bytes(file.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(tw.ModelError, match=f"{name}' changed"):
        tw.compile(opened)
    if not first_use:
        with pytest.raises(tw.ModelError, match=f"{name}' changed"):
            tw.tune(opened, records=tmp_path / "records.jsonl")


def test_a_file_for_each_tensor_needs_no_descriptor_for_each(tmp_path, copies):
    b = Builder()
    y = b.input(np.ones(300, np.float32), "x")
    for n in range(100):
        y = b.node("Sub", np.full(300, n, np.float32), y)
    onnx.save(b.model(y), tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 20, limits[1]))
    try:
        graph = import_model(read_model(tmp_path / "m.onnx"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [x.tolist() for x in graph.interpret(b.feeds).values()] == [[51] * 300]


@pytest.mark.parametrize("copies", ["spilled"], indirect=True)
def test_a_spilled_tensor_has_no_name_and_goes_with_its_array(tmp_path, copies, monkeypatch):
    def spills():
        return Path("/proc/self/maps").read_text().count(folder)

    folder, tensor = (
        os.environ["TMPDIR"],
        read_model(saved(scaled_by(3), tmp_path / "a", False)).graph.initializer[0],
    )
    array = np.frombuffer(tensors.external_bytes(tensor), np.float32)[5:]
    gc.collect()
    assert (array == 3).all() and (spills(), os.listdir(folder)) == (1, [])
    del array
    assert spills() == 0

    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    assert tensors.external_bytes(tensor) == (ONES * 3).tobytes()


def test_a_loaded_model_outlives_its_file(tmp_path):
    tw.compile(scaled_by(1)).save(path := tmp_path / "m.tw")
    model = tw.load(path)
    for contents in (bytes(path.stat().st_size), b""):
        path.write_bytes(contents)
        assert [y.max() for y in model.run({"x": ONES}).values()] == [2]
