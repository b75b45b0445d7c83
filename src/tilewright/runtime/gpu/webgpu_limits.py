"""What every WebGPU device can do, and how a kernel is called. Browsers and Python share both.

Binding 0 is a uniform of `UNIFORM_WORDS` int32: the blocks along x, and then the kernel's sizes. Its buffers
follow. A grid longer than `MOST_BLOCKS` along x is cut into rows of that length, which multiply z.
"""

from tilewright.runtime.gpu.driver import Limits

MOST_BLOCKS, MOST_BUFFERS, UNIFORM_WORDS = 65535, 8, 64

LIMITS = Limits(
    kind="webgpu",
    name="",
    arch="",
    warp=1,
    max_threads=256,
    max_block=(256, 256, 64),
    max_grid=(2**30, MOST_BLOCKS, MOST_BLOCKS),
    shared_bytes=(16 << 10) - 16,  # the rest is for threads to agree on a branch
    max_arguments=UNIFORM_WORDS - 1,
    units=16,  # WebGPU does not tell
    float64=False,
)
