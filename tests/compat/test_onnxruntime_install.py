"""`install()`, each time in a process of its own."""

import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from onnx_builder import parsed, randn

pytestmark = pytest.mark.slow

HIDE = "import sys; sys.modules['onnxruntime'] = None\n"
INSTALL = "from tilewright.compat.onnxruntime import install; install()\n"
LIBRARY = """
import importlib.metadata, importlib.util, sys
import numpy as np
import onnxruntime as rt
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
assert rt.__version__
session = rt.InferenceSession("m.onnx", rt.SessionOptions(), providers=rt.get_available_providers()[-1:])
assert isinstance(session, InferenceSession)
assert session.run(None, {"x": np.ones((2, 8), "f")})[0].shape == (2, 64)
try:
    rt.InferenceSession("missing.onnx")
except NoSuchFile:
    print(type(session).__module__.split(".")[0], __name__, *sys.argv[1:])
"""


@pytest.fixture
def python(tmp_path):
    onnx.save(
        parsed("g (float[n, 8] x) => (float[n, 64] y) { m = MatMul(x, w) y = Gelu(m) }", 20, w=randn(8, 64)),
        tmp_path / "m.onnx",
    )
    onnx.save(
        parsed("g (string[n] x) => (string[n] y) { y = StringConcat(x, x) }", 20), tmp_path / "text.onnx"
    )

    def run(script, *command, status=0):
        (tmp_path / "script.py").write_text(script)
        words = [sys.executable, *(command or ["script.py"])]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.mark.parametrize("before", ["", HIDE, "import onnxruntime\n", INSTALL])
def test_a_librarys_own_import_gives_our_sessions(python, before):
    assert python(before + INSTALL + LIBRARY).stdout == "tilewright __main__\n"


def test_a_script_or_a_module_runs_with_no_edit(python):
    for program in (["script.py"], ["-m", "script"]):
        done = python(LIBRARY, "-m", "tilewright.compat.onnxruntime", *program, "--fallback", "--", "-h")
        assert done.stdout == "tilewright __main__ --fallback -- -h\n"
    assert "does not exist" in python("", "-m", "tilewright.compat.onnxruntime", "absent.py", status=2).stderr


def test_a_spawned_process_gets_our_sessions_too(python):
    script = """
        import multiprocessing
        from onnxruntime import InferenceSession

        def work():
            return InferenceSession.__module__

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(work))
    """
    assert python(
        textwrap.dedent(script), "-m", "tilewright.compat.onnxruntime", "script.py"
    ).stdout.startswith("tilewright")


def test_only_a_fallback_that_was_asked_for_takes_a_refused_model(python):
    script = """
        import numpy as np, onnxruntime as rt
        options = rt.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = rt.GraphOptimizationLevel.ORT_ENABLE_BASIC
        print(*rt.InferenceSession("text.onnx", options).run(None, {"x": np.array(["a"], object)})[0])
        print(rt.InferenceSession("m.onnx")._sess.real)
    """
    command = "-m", "tilewright.compat.onnxruntime"
    assert "StringConcat" in python(textwrap.dedent(script), *command, "script.py", status=1).stderr
    done = python(textwrap.dedent(script), *command, "--fallback", "script.py")
    assert done.stdout == "aa\nNone\n"
    assert "ONNX Runtime runs text.onnx, because Tilewright refuses it" in done.stderr
    assert (
        "needs ONNX Runtime itself"
        in python(HIDE + INSTALL.replace("()", "(fallback=True)"), status=1).stderr
    )


def test_the_packages_own_tools_keep_working(python, tmp_path):
    script = """
        import numpy as np, onnxruntime
        from onnxruntime import quantization

        class Reader(quantization.CalibrationDataReader):
            samples = iter([{"x": np.eye(8, dtype="f")}])

            def get_next(self):
                return next(self.samples, None)

        quantization.quant_pre_process("m.onnx", "prepared.onnx", skip_symbolic_shape=True)
        quantization.quantize_static("prepared.onnx", "q.onnx", Reader())
        session = onnxruntime.InferenceSession("q.onnx")
        assert session._sess.compiled
        np.save("y.npy", session.run(None, {"x": np.eye(8, dtype="f")})[0])
    """
    python(INSTALL + textwrap.dedent(script))
    assert "com.microsoft.nchwc" in {x.domain for x in onnx.load(tmp_path / "prepared.onnx").opset_import}
    assert np.abs(np.load(tmp_path / "y.npy") - np.maximum(randn(8, 64), 0)).max() < 0.25


def test_a_thread_makes_a_session_after_the_main_one_has_returned(python):
    script = """
        import threading, numpy as np, onnxruntime

        def serve():
            threading.main_thread().join()
            session = onnxruntime.InferenceSession("m.onnx")
            session.run_async(None, {"x": np.ones((2, 8), "f")}, lambda y, *_: print(y[0].shape), None)

        threading.Thread(target=serve).start()
    """
    assert python(INSTALL + textwrap.dedent(script)).stdout == "(2, 64)\n"
