"""TVM's interface for kernels and models, from 0.8 on. `docs/tvm.md` says what it covers and how it differs.

In: a script's models, tensor expressions, directives and tuning calls. Out: Tilewright's own jobs, through
its public interface or else `native.py`. A directive takes effect, warns or raises; none is dropped.
"""

from typing import Any

from tilewright import Error as TVMError
from tilewright.compat.tvm import (
    auto_scheduler,
    autotvm,
    contrib,
    ir,
    meta_schedule,
    nd,
    relax,
    relay,
    rpc,
    runtime,
    target,
    te,
    testing,
    tir,
    topi,
    transform,
)
from tilewright.compat.tvm.driver import build, lower
from tilewright.compat.tvm.driver import tvmc as tvmc  # which makes it an attribute of `driver`
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import lacking, module_of, settings
from tilewright.compat.tvm.nd import cpu, cuda, device, metal, opencl, rocm

__all__ = [
    "IRModule",
    "TVMError",
    "auto_scheduler",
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
    "relax",
    "relay",
    "rocm",
    "rpc",
    "runtime",
    "target",
    "te",
    "testing",
    "tir",
    "topi",
    "transform",
]


def compile(mod: tir.PrimFunc | IRModule, target: target.Spelling | None = None, **options: Any) -> Any:
    is_model = isinstance(mod, IRModule) and isinstance(mod.functions.get("main"), relax.Function)
    builder: Any = relax.build if is_model else build
    return builder(mod, target=target, **options)


__version__ = "0.21.0"  # the newest whose interface is covered
gpu, cl, context = cuda, opencl, device

dlight = module_of(  # whatever is built unscheduled gets the automatic schedule
    "dlight",
    gpu=module_of("dlight.gpu", **settings("Fallback", "GEMV", "GeneralReduction", "Matmul", "Reduction")),
    **transform.part_of_every_build("ApplyDefaultSchedule"),
)
error = module_of("error", TVMError=TVMError)
s_tir = module_of("s_tir", Schedule=tir.Schedule, dlight=dlight, meta_schedule=meta_schedule)
tirx = tir

_SCRIPT = "Write the kernel with te.compute, and make it a function with te.create_prim_func."
script = module_of(
    "script", _SCRIPT, **{x: module_of(f"script.{x}", _SCRIPT) for x in ("ir", "relax", "tir")}
)
__getattr__ = lacking(__name__)
