"""The fakes object to the mistakes that they are there to catch."""

import ctypes
import sys

import pytest
from runtime.gpu_programs import check, scale_twice

from fake_drivers import fake_driver
from tilewright.runtime.gpu.executable import GpuExecutable

pytestmark = pytest.mark.slow


def test_a_buffer_that_is_used_after_it_was_freed():
    with pytest.raises(AssertionError, match="not a live buffer"), fake_driver("cuda") as gpu:
        executable = GpuExecutable(scale_twice("cuda"))
        temporary = gpu.live.pop(executable.buffers[7])
        try:
            check(executable)
        finally:
            gpu.live[temporary.handle] = temporary


def test_a_call_with_no_context():
    with pytest.raises(AssertionError, match="no current context"), fake_driver("cuda") as gpu:
        gpu.api.cuMemAlloc(16)


def test_a_handle_that_ctypes_cuts_to_32_bits():
    with pytest.raises(AssertionError, match="not a live buffer"), fake_driver("rocm"):
        library, buffer = sys.modules["tilewright.runtime.gpu.rocm"]._library(), ctypes.c_void_p()
        library.hipMalloc(ctypes.byref(buffer), ctypes.c_size_t(16))
        library.hipFree(buffer.value)


def test_an_encoder_that_is_left_open():
    with pytest.raises(AssertionError, match="is encoding"), fake_driver("metal") as gpu:
        with gpu.api.autorelease_pool():
            commands = gpu.api.MTLCopyAllDevices()[0].newCommandQueue().commandBuffer()
        commands.computeCommandEncoder()
        commands.commit()
