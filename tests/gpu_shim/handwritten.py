"""Small kernels for the shim's own tests, in any dialect."""

import numpy as np

import gpu_shim
from tilewright.codegen.gpu.dialects import DIALECTS


def source(kind, body, threads=64, lines=16, types=("float", "float")):
    """A kernel k(a, b, n) or k(a, b, c, n), in which thread t of `block` shares the floats s."""
    d = DIALECTS[kind]
    parameters = [d.buffer.format(type=t, restrict="", name="abc"[n], slot=n) for n, t in enumerate(types)]
    parameters += [d.size.format(name="n", slot=len(types)), *d.implicit]
    head = d.kernel.format(name="k", parameters=", ".join(parameters), threads=threads, x=threads, y=1, z=1)
    thread, block = (place.format(axis="x", number=0) for place in (d.thread, d.block))
    body = body.replace("BARRIER", d.barrier)
    return f"""{d.preamble}{head} {{
        {d.pool.format(lines=lines)}
        {d.shared_space}float* s = ({d.shared_space}float*)tw_shared;
        int t = {thread}, block = {block};
        {body}
    }}"""


def launch(kind, body, blocks=1, threads=64, **options):
    """What the kernel leaves in b, where a counts up from 0 and n is 5."""
    a, b = np.arange(64 * blocks, dtype=np.float32), np.zeros(64 * blocks, np.float32)
    kernel = gpu_shim.load(kind, source(kind, body, threads), "k", **options)
    kernel.launch((blocks, 1, 1), (threads, 1, 1), 256, [a, b], [5])
    return b
