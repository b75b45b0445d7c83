"""Models go to other processes, and can be copied."""

import copy
import multiprocessing
import operator
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_builder import Builder, one_node, randn

import tilewright as tw
from tilewright.compat import onnx_backend
from tilewright.runtime import engine_of

X, W = randn(3, 20), randn(20, 24)


def product(dims=None):
    b = Builder()
    return b.model(b.node("MatMul", b.input(X, "x", dims), W))


def at_first_use():
    proto = product()
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    return proto


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    (fixed := tw.compile(product(), threads=1)).save(path := tmp_path_factory.mktemp("models") / "m.tw")
    return [fixed, tw.load(path), tw.compile(product(["n", 20])), tw.compile(at_first_use())]


def assert_is_the_product(outputs):
    np.testing.assert_allclose(*outputs, X @ W, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_the_same_model(models, copied):
    for model in (*models, tw.compile(product(), target="opencl")):
        assert_is_the_product(model.run({"x": X}).values())
        twin = copied(model)
        assert (repr(twin), twin.threads) == (repr(model), model.threads)
        assert_is_the_product(twin.run({"x": X}).values())
    assert engine_of(copied(models[0])).program.constants.ctypes.data % 4096 == 0
    assert_is_the_product(copied(tw.InferenceSession(product())).run(None, {"x": X}))
    assert_is_the_product(copied(onnx_backend.prepare(product())).run([X]))


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_model_runs_in_a_pool_of_processes(models, method):
    """The first comes to a process that has never heard of bfloat16."""
    narrow = tw.compile(one_node("Cast", X, to=onnx.TensorProto.BFLOAT16)[0])
    with multiprocessing.get_context(method).Pool(1) as pool:
        (y,) = pool.apply_async(narrow.run, [{"x0": X}]).get(120).values()
        results = pool.map_async(operator.methodcaller("run", {"x": X}), models).get(120)
    np.testing.assert_array_equal(y, X.astype(ml_dtypes.bfloat16))
    for outputs in results:
        assert_is_the_product(outputs.values())


def test_a_copy_draws_the_random_numbers_that_its_original_would():
    model = tw.compile(one_node("RandomUniformLike", X)[0])
    (first,) = model.run({"x0": X}).values()
    (twins,), (second,) = (x.run({"x0": X}).values() for x in (copy.deepcopy(model), model))
    assert (twins == second).all() and (first != second).any()


@pytest.mark.filterwarnings("ignore:no record")
def test_a_model_compiled_at_first_use_needs_neither_its_file_nor_its_records(tmp_path):
    onnx.save(at_first_use(), tmp_path / "m.onnx", save_as_external_data=True)
    (tmp_path / "records").touch()
    model = tw.compile(tmp_path / "m.onnx", records=tmp_path / "records")
    for file in tmp_path.iterdir():
        file.unlink()
    assert_is_the_product(pickle.loads(pickle.dumps(model)).run({"x": X}).values())
