"""TVM's interface for kernels, from 0.8 to 0.21. `docs/tvm.md` says what it covers and how it differs.

In: a script's tensor expressions, directives and tuning calls. Out: calls of `tw.te`, `tw.ops`,
`tw.Schedule`, `tw.build` and `tw.tune`. A directive takes effect, warns or raises; none is dropped.
"""

from tilewright.compat.tvm import (
    autotvm,
    contrib,
    ir,
    meta_schedule,
    nd,
    runtime,
    target,
    te,
    testing,
    tir,
    topi,
    transform,
)
from tilewright.compat.tvm.driver import build, compile, lower
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import lacking, stand_in
from tilewright.compat.tvm.nd import cpu, cuda, device, metal, opencl, rocm
from tilewright.errors import Error as TVMError

__all__ = [
    "IRModule",
    "TVMError",
    "autotvm",
    "build",
    "compile",
    "contrib",
    "cpu",
    "cuda",
    "device",
    "ir",
    "lower",
    "meta_schedule",
    "metal",
    "nd",
    "opencl",
    "rocm",
    "runtime",
    "target",
    "te",
    "testing",
    "tir",
    "topi",
    "transform",
]

__version__ = "0.21.0"  # the newest whose interface is covered
gpu, cl, context = cuda, opencl, device

_MODELS = "Export the model to ONNX, then use tw.tune and tw.compile."
_SCRIPT = "Write the kernel with te.compute, and make it a function with te.create_prim_func."
relay, relax = stand_in("relay", _MODELS), stand_in("relax", _MODELS)
script = stand_in("script", _SCRIPT)
auto_scheduler = stand_in("auto_scheduler", "tw.tune finds a space for any tensor expression by itself.")
dlight = stand_in("dlight", "Build the function unscheduled, and it gets Tilewright's automatic schedule.")
rpc = stand_in("rpc", "Save the kernel with export_library, and load it on the other machine.")
vars(relay)["testing"] = stand_in("relay.testing", _MODELS)
vars(script).update({name: stand_in(f"script.{name}", _SCRIPT) for name in ("ir", "relax", "tir")})

__getattr__ = lacking(__name__, "docs/tvm.md lists what is covered, and the native way to do the rest.")
