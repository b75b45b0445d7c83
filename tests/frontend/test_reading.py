import os
import sys
import threading
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx_builder import Builder, check_model, randn

import tilewright as tw
from tilewright.errors import InputError, ModelError
from tilewright.frontend.onnx import read_model
from tilewright.frontend.onnx.reading import self_contained
from tilewright.frontend.onnx.tensors import array_of, refer
from tilewright.runtime.twfile import MAGIC


def small_model():
    b = Builder()
    return b.model(b.node("Add", b.input(randn(5), "x"), np.ones(5, "float32")))


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "not an ONNX file"),
        (MAGIC + b"rest", "compiled Tilewright"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, contents, cause):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(ModelError, match=cause):
        read_model(tmp_path / "m.onnx")


def test_a_missing_file_and_a_directory(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        read_model(tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="is a directory"):
        read_model(tmp_path)


def test_a_file_cut_anywhere_is_truncated(tmp_path):
    data = small_model().SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(ModelError, match="is a truncated"):
            read_model(tmp_path / "m.onnx")


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    path = tmp_path / "inner" / "m.onnx"
    path.parent.mkdir()
    onnx.save(small_model(), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    check_model(path, {"x": randn(5)}, [randn(5) + 1])
    bare = onnx.load(path, load_external_data=False)
    with pytest.raises(ModelError, match="Pass the model's path"):
        read_model(bare)
    (path.parent / "w.bin").rename(tmp_path / "w.bin")
    with pytest.raises(ModelError, match=r"'w\.bin' .* is missing"):
        read_model(path)
    (path.parent / "w.bin").write_bytes(b"short")
    with pytest.raises(ModelError, match="is truncated"):
        read_model(path)
    bare.graph.initializer[0].external_data[0].value = "../w.bin"
    path.write_bytes(bare.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_model(path)


def large_model(size=40_000):
    b = Builder()
    x = b.node("Add", b.input(randn(size), "x"), b.constant(randn(size) * 2, "odd name"))
    model = b.model(b.node("Mul", x, randn(1, size)))
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT  # as onnx.load leaves it
    return model, {"x": randn(size)}, [(randn(size) + randn(size) * 2) * randn(1, size)]


@pytest.mark.parametrize("external", [{}, {"location": "w.bin"}, {"all_tensors_to_one_file": False}])
def test_large_weights_stay_in_their_file_until_they_are_needed(tmp_path, external):
    model, feeds, expected = large_model()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=bool(external), **external)
    read = read_model(tmp_path / "m.onnx")
    assert read.ByteSize() < 2000
    np.testing.assert_array_equal(array_of(read.graph.initializer[0], "it"), randn(40_000) * 2)
    check_model(tmp_path / "m.onnx", feeds, expected)
    owned = self_contained(read)
    for file in tmp_path.iterdir():
        file.write_bytes(b"")
    check_model(owned, feeds, expected)


def test_a_large_file_that_is_cut_or_of_another_kind_is_named(tmp_path):
    data = large_model()[0].SerializeToString()
    for contents, cause in (
        (data[:200_000], "truncated"),
        (data[:-4], "truncated"),
        (MAGIC + data, "compiled"),
    ):
        (tmp_path / "m.onnx").write_bytes(contents)
        with pytest.raises(ModelError, match=cause):
            read_model(tmp_path / "m.onnx")


def test_external_data_with_no_length_is_as_long_as_its_tensor(tmp_path):
    model = small_model()
    weights = model.graph.initializer[0]
    (tmp_path / "w.bin").write_bytes(b"abc" + weights.raw_data + b"and more")
    weights.ClearField("raw_data")
    refer(weights, "w.bin", 3, 20)
    del weights.external_data[2]
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    check_model(tmp_path / "m.onnx", {"x": randn(5)}, [randn(5) + 1])


def test_links_lead_only_to_where_the_model_itself_is(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    onnx.save(small_model(), blobs / "1", save_as_external_data=True, location="w.bin", size_threshold=0)
    (blobs / "w.bin").rename(blobs / "2")
    (snapshot / "m.onnx").symlink_to("../blobs/1")
    (snapshot / "w.bin").symlink_to("../blobs/2")
    check_model(snapshot / "m.onnx", {"x": randn(5)}, [randn(5) + 1])
    (snapshot / "copy.onnx").write_bytes((blobs / "1").read_bytes())
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_model(snapshot / "copy.onnx")


def in_the_hubs_cache(cache, shared):
    """The snapshot of a model with external data. The `shared` files are in the store of all repositories."""
    blobs, snapshot = (
        cache / "models--me--net/blobs",
        cache / "models--me--net/snapshots" / ("c" * 40) / "onnx",
    )
    blobs.mkdir(parents=True), snapshot.mkdir(parents=True)
    onnx.save(
        small_model(), snapshot / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    for name, digit in (("m.onnx", "a"), ("w.bin", "b")):
        blob = (snapshot / name).rename(blobs / (digit * 64))
        (snapshot / name).symlink_to(f"../../../blobs/{blob.name}")
        if name in shared:
            (cache / "blobs" / (digit * 2)).mkdir(parents=True)
            blob.rename(cache / "blobs" / (digit * 2) / blob.name)
            blob.symlink_to(f"../../blobs/{digit * 2}/{blob.name}")
    return snapshot


@pytest.mark.parametrize("shared", [(), ("m.onnx",), ("w.bin",), ("m.onnx", "w.bin")])
def test_in_the_hubs_cache_links_lead_to_its_blobs_and_nowhere_else(tmp_path, shared):
    snapshot = in_the_hubs_cache(cache := tmp_path / "hub", shared)
    (tmp_path / "linked").symlink_to(snapshot)
    for folder in (snapshot, tmp_path / "linked"):
        assert array_of(read_model(folder / "m.onnx").graph.initializer[0], "it").tolist() == [1] * 5
    blob = (snapshot / "w.bin").resolve()
    for secret in (tmp_path / "token", cache / "token", tmp_path / "blobs/bb" / blob.name):
        secret.parent.mkdir(parents=True, exist_ok=True)
        secret.write_bytes(bytes(20))
        blob.unlink()
        blob.symlink_to(secret)
        with pytest.raises(ModelError, match="outside the model's folder"):
            read_model(snapshot / "m.onnx")


def test_external_data_comes_from_the_same_commit_as_its_model(tmp_path, monkeypatch):
    snapshot, revisions = in_the_hubs_cache(tmp_path, ()), []

    def download(repository, name, revision):
        revisions.append(revision)
        return str(snapshot.parent / name)

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    read_model("hf://me/net@main/onnx/m.onnx")
    assert revisions == ["main", "c" * 40]


def test_a_model_comes_through_a_pipe_which_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[small_model().SerializeToString()], daemon=True).start()
    tw.export(pipe, tmp_path / "dist", target="c")
    assert (tmp_path / "dist/model.c").exists()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The downloads asked of a hub that is a folder."""
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return str((tmp_path / name).resolve(strict=True))

    (tmp_path / "onnx").mkdir()
    onnx.save(
        small_model(),
        tmp_path / "onnx/m.onnx",
        save_as_external_data=True,
        location="w.bin",
        size_threshold=0,
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    return asked


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("hf://me/net/onnx/m.onnx", None),
        ("hf://me/net@v2/onnx/m.onnx", "v2"),
        ("hf://me/net@refs/pr/3/onnx/m.onnx", "refs/pr/3"),
        ("hf://me/net/onnx/m.onnx@v2", "v2"),
    ],
)
def test_a_model_on_the_hub_comes_with_its_external_data(hub, address, revision):
    model = self_contained(read_model(address))
    assert hub == [("me/net", "onnx/m.onnx", revision), ("me/net", "onnx/w.bin", revision)]
    check_model(model, {"x": randn(5)}, [randn(5) + 1])


def test_the_hubs_failures_are_named(hub, monkeypatch):
    with pytest.raises(InputError, match="does not name a file"):
        read_model("hf://me/net")
    with pytest.raises(ModelError, match=r"cannot download 'other\.onnx' from me/net"):
        read_model("hf://me/net/other.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ModelError, match="pip install 'huggingface-hub"):
        read_model("hf://me/net/onnx/m.onnx")


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initialiser_is_made_dense(indices):
    b = Builder()
    model = b.model(b.node("Add", b.input(randn(2, 3), "x"), "w"))
    values, at = numpy_helper.from_array(np.float32([7, 9]), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, at, (2, 3)))
    check_model(model, b.feeds, [randn(2, 3) + np.float32([[0, 7, 0], [0, 0, 9]])])
    model.graph.sparse_initializer[0].dims[1] = 2
    with pytest.raises(ModelError, match="damaged sparse tensor"):
        check_model(model, b.feeds, [])


def test_any_name_survives_saving_and_an_initialiser_is_not_an_input(tmp_path):
    b, name = Builder(), 'a/b:0 "%@\\\n\u00e9\u4e2d'
    model = b.model(b.node("Add", b.input(randn(5), name), b.input(randn(5), "w"), name=name + "'"))
    model.graph.initializer.append(numpy_helper.from_array(np.ones(5, "float32"), "w"))
    tw.compile(model).save(tmp_path / "m.tw")
    outputs = tw.load(tmp_path / "m.tw").run({name: randn(5)})
    assert outputs[name + "':0"].tolist() == (randn(5) + 1).tolist()
