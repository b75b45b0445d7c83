import mmap

import numpy as np
import pytest
from onnx_builder import Builder, randn
from runtime.programs import run_alone

import tilewright as tw
from tilewright.errors import Error
from tilewright.runtime import allocate


@pytest.mark.parametrize("nbytes", [0, 1, 4097, (3 << 20) + 1])
def test_memory_is_zeroed_aligned_and_writable(nbytes):
    memory = allocate(nbytes)
    huge = nbytes > 2 << 20 and hasattr(mmap, "MADV_HUGEPAGE")
    assert memory.shape == (nbytes,)
    assert memory.flags.writeable
    assert not memory.any()
    assert memory.ctypes.data % (2 << 20 if huge else mmap.PAGESIZE) == 0


@pytest.mark.parametrize("nbytes", [2**62, 2**70])
def test_running_out_is_an_error(nbytes):
    with pytest.raises(Error, match="out of memory"):
        allocate(nbytes)


def test_a_forked_child_writes_to_its_own_copy():
    run_alone("""
        import os
        from tilewright.runtime import allocate

        memory = allocate(64)
        if child := os.fork():
            os.waitpid(child, 0)
            assert not memory.any()
        memory[:] = 1
    """)


def test_loading_never_holds_llvm_and_the_weights_together_and_llvm_still_works(tmp_path):
    b, path = Builder(), tmp_path / "wide.tw"
    tw.compile(b.model(b.node("MatMul", b.input(randn(1, 4096), "x"), np.ones((4096, 4096), "f")))).save(path)
    run_alone(f"""
        import re, sys, numpy as np, tilewright as tw, tilewright.runtime
        def peak():
            status = open("/proc/self/status").read() if sys.platform == "linux" else "VmHWM: 0"
            return int(re.search(r"VmHWM:\\s+(\\d+)", status)[1]) * 1024
        before = peak()
        for first in (True, False):
            (y,) = tw.load({str(path)!r}).run({{"x": np.ones((1, 4096), "f")}}).values()
            assert (y == 4096).all()
            assert not first or peak() - before < 4 * 4096 * 4096
    """)
