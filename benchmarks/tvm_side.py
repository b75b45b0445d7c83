"""TVM's half of `tuning_against_tvm.py`, which runs it in TVM's own environment.

It tunes one kernel with MetaSchedule, checks the winner, prints a line of JSON, and then answers each line
of its input with the seconds that a call of the winner takes.
"""

import json
import sys
import tempfile
import time
import types

import numpy as np
import tvm
from tvm import te

# Importing all of its intrinsics takes 30 s, in each build worker too. The search needs only those for x86.
intrinsics = sys.modules["tvm.s_tir.tensor_intrin"] = types.ModuleType("tvm.s_tir.tensor_intrin")
intrinsics.__path__ = [f"{tvm.s_tir.__path__[0]}/tensor_intrin"]

import tvm.s_tir.tensor_intrin.x86  # noqa: E402
from tvm.s_tir import meta_schedule as ms  # noqa: E402


def matmul(x, w):
    k = te.reduce_axis((0, x.shape[1]), "k")
    return te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k))


def conv(x, w):
    batch, channels, height, width = x.shape
    padded = te.compute(
        (batch, channels, height + 2, width + 2),
        lambda n, c, i, j: te.if_then_else(
            te.all(i >= 1, i <= height, j >= 1, j <= width), x[n, c, i - 1, j - 1], 0.0
        ),
        "padded",
    )
    c, u, v = (te.reduce_axis((0, n), name) for n, name in ((channels, "c"), (3, "u"), (3, "v")))
    return te.compute(
        (batch, w.shape[0], height, width),
        lambda n, o, i, j: te.sum(padded[n, c, i + u, j + v] * w[o, c, u, v], axis=[c, u, v]),
    )


def with_packed_weights(module, target, _=None):
    """TVM's own build function, less its import."""
    from tvm.driver import build
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    return build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module), target=target)


def main(kernel, arrays_path, trials, cores, chip):
    arrays = np.load(arrays_path)
    x, w = (te.placeholder(arrays[name].shape, name=name) for name in "xw")
    function = te.create_prim_func([x, w, {"matmul": matmul, "conv": conv}[kernel](x, w)])
    function = function.with_attr("layout_free_buffers", [1])
    target = tvm.target.Target({"kind": "llvm", "mcpu": chip, "num-cores": int(cores)})
    with tempfile.TemporaryDirectory() as folder:
        builder = ms.builder.LocalBuilder(max_workers=int(cores), f_build=with_packed_weights)
        start = time.perf_counter()
        database = ms.tune_tir(
            function, target, folder, int(trials), builder=builder, num_tuning_cores=int(cores), seed=0
        )
        seconds, records = time.perf_counter() - start, database.get_all_tuning_records()
        module = ms.tir_integration.compile_tir(database, function, target).mod
    # The numbers are checked with the packing left in, and the time is taken without it.
    given = [tvm.runtime.tensor(a) for a in (arrays["x"], arrays["w"], np.zeros_like(arrays["y"]))]
    tvm.driver.build(module, target=target)(*given)
    np.testing.assert_allclose(given[2].numpy(), arrays["y"], atol=2e-4 * np.abs(arrays["y"]).max())
    packed = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)["main"]
    shape = [int(n) for n in packed.params[1].shape]
    given[1] = tvm.runtime.tensor(np.resize(arrays["w"], shape))
    timer = with_packed_weights(module, target).time_evaluator("main", tvm.cpu(), number=5)
    good = sum(float(record.run_secs[0]) < 1e9 for record in records)
    print(json.dumps({"seconds": seconds, "trials": len(records), "good": good}), flush=True)
    for _ in sys.stdin:
        print(timer(*given).mean, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
