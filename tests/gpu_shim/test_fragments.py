"""The shim's tensor cores against the layouts that CUTLASS gives for the real ones.

CuTe states a layout as the shape and the strides of a thread's number and of a value's, each with its fastest
digit first. Together they give an offset into a column-major matrix: M x K for A, N x K for B, M x N for C.
The figures are from its `mma_traits_sm75.hpp`, `mma_traits_sm80.hpp`, `mma_traits_sm90_gmma.hpp` and
`copy_traits_sm75.hpp`. Registers are filled on the host by those figures alone, so the shim cannot agree
with a mistake of the compiler's.
"""

import numpy as np
import pytest

import gpu_shim
from gpu_shim.handwritten import source
from tilewright.codegen.gpu.toolchain import compile_source
from tilewright.target import parse_target

pytestmark = pytest.mark.slow


def offsets(threads, values):
    """[thread, value], where each is a list of (extent, stride)."""

    def flat(digits):
        extents, strides = zip(*digits)
        return np.dot(strides, np.unravel_index(np.arange(np.prod(extents)), extents, order="F"))

    return flat(threads)[:, None] + flat(values)


ROWS_8X8 = offsets([(4, 16), (8, 1)], [(2, 8)])
ROWS_8X16 = offsets([(4, 32), (8, 1)], [(4, 8)])
ROWS_16X8 = offsets([(4, 32), (8, 1)], [(2, 16), (2, 8)])
# For A, B and C, by M, K and the bytes of an element.
LAYOUTS = {
    (16, 8, 2): (ROWS_16X8, ROWS_8X8, ROWS_16X8),
    (16, 16, 2): (
        offsets([(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)]),
        offsets([(4, 16), (8, 1)], [(2, 8), (2, 64)]),
        ROWS_16X8,
    ),
    (8, 16, 1): (ROWS_8X16, ROWS_8X16, ROWS_8X8),
    (16, 32, 1): (
        offsets([(4, 64), (8, 1)], [(4, 16), (2, 8), (2, 256)]),
        offsets([(4, 32), (8, 1)], [(4, 8), (2, 128)]),
        ROWS_16X8,
    ),
}
DTYPES = {"f16": "float16", "bf16": "bfloat16", "s8": "int8", "u8": "uint8"}


def run(body, a, b, c, threads=32, arch="sm_80"):
    """`a` and `b` are words to the kernel. NVRTC must accept it too."""
    text = source("cuda", body, threads, types=("uint", "uint", "float" if c.dtype == "f" else "int"))
    compile_source(text, parse_target(f"cuda -arch={arch}"))
    buffers = [np.ascontiguousarray(x) for x in (a, b, c)]
    gpu_shim.load("cuda", text, "k").launch((1, 1, 1), (threads, 1, 1), 16384, buffers, [0])
    return buffers[2]


def numbers(shape, kind):
    low, high = {"s8": (-128, 128), "u8": (0, 256)}.get(kind, (-9, 10))
    return np.random.default_rng([*shape, high]).integers(low, high, shape)


def braces(start, count):
    return "{" + ", ".join(f"%{n}" for n in range(start, start + count)) + "}"


def bound(constraint, name, count):
    return ", ".join(f'"{constraint}"({name}[t * {count} + {n}])' for n in range(count))


@pytest.mark.parametrize(
    ("m", "k", "left", "right", "arch"),
    [
        (16, 8, "f16", "f16", "sm_75"),
        (16, 16, "f16", "f16", "sm_80"),
        (16, 16, "bf16", "bf16", "sm_80"),
        (8, 16, "u8", "s8", "sm_75"),
        (16, 32, "u8", "s8", "sm_80"),
        (16, 32, "s8", "u8", "sm_80"),
    ],
)
def test_mma_takes_its_fragments_as_cutlass_says(m, k, left, right, arch):
    size, a, b, c = (
        np.dtype(DTYPES[left]).itemsize,
        numbers((m, k), left),
        numbers((8, k), right),
        numbers((m, 8), ""),
    )
    wide, dtype, constraint = ("f32", "float32", "+f") if size == 2 else ("s32", "int32", "+r")
    layouts, types = LAYOUTS[m, k, size], (DTYPES[left], DTYPES[right], dtype)
    held = [x.ravel("F")[layout].astype(t) for x, layout, t in zip((a, b, c), layouts, types)]
    na, nb, nc = (x.nbytes // 128 for x in held)
    body = f"""asm("mma.sync.aligned.m{m}n8k{k}.row.col.{wide}.{left}.{right}.{wide} "
        "{braces(0, nc)}, {braces(nc, na)}, {braces(nc + na, nb)}, {braces(0, nc)};"
        : {bound(constraint, "c", nc)} : {bound("r", "a", na)}, {bound("r", "b", nb)});"""
    np.testing.assert_array_equal(run(body, *held, arch=arch), (a @ b.T + c).ravel("F")[layouts[2]])


@pytest.mark.parametrize(
    ("form", "bits"),
    [
        ("", offsets([(32, 32)], [(32, 1), (4, 1024)])),
        (".trans", offsets([(4, 256), (8, 16)], [(16, 1), (2, 128), (4, 1024)])),
    ],
)
def test_ldmatrix_deals_out_bits_as_cutlass_says(form, bits):
    """Thread t points at the bits from 128 t on, and `bits` says which each thread ends up with."""
    given = numbers((512,), "u8").astype(np.uint8)
    body = f"""for (int i = t; i < 128; i += 32) ((uint*)s)[i] = a[i];
        BARRIER
        asm volatile("ldmatrix.sync.aligned.m8n8.x4{form}.shared.b16 {braces(0, 4)}, [%4];"
            : {bound("=r", "c", 4)} : "r"((uint)__cvta_generic_to_shared(s) + 16 * t) : "memory");"""
    found = run(body, given, given, np.zeros((32, 4), np.int32)).view(np.uint8)
    expected = np.unpackbits(given, bitorder="little")[bits]
    np.testing.assert_array_equal(np.unpackbits(found, axis=1, bitorder="little"), expected)


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_wgmma_leaves_its_sums_as_cutlass_says(kind):
    """Each operand has rows of 16 terms, in the swizzle of 32 bytes, which is CuTe's Swizzle<1, 4, 3>."""
    a, b = numbers((64, 16), kind), numbers((16, 16), kind)
    body = f"""for (int i = t; i < 640; i += 128) ((uint*)s)[i ^ (i >> 3 & 4)] = i < 512 ? a[i] : b[i - 512];
        unsigned long long x = {3 << 62 | 16 << 32 | 1 << 16}ull | (uint)__cvta_generic_to_shared(s) / 16;
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        BARRIER
        asm volatile("{{ .reg .pred p; setp.ne.b32 p, 1, 0; wgmma.fence.sync.aligned; "
            "wgmma.mma_async.sync.aligned.m64n16k16.f32.{kind}.{kind} {braces(0, 8)}, %8, %9, p, 1, 1, 0, 0; "
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }}"
            : {bound("+f", "c", 8)} : "l"(x), "l"(x + 128) : "memory");"""
    found = run(body, a.astype(DTYPES[kind]), b.astype(DTYPES[kind]), np.zeros((128, 8), "f"), 128, "sm_90")
    layout = offsets([(4, 128), (8, 1), (4, 16)], [(2, 64), (2, 8), (2, 512)])
    np.testing.assert_array_equal(found, (a @ b.T).ravel("F")[layout])


@pytest.mark.parametrize(("left", "right"), [("u8", "s8"), ("s8", "u8")])
def test_dp4a_extends_each_byte_by_its_operands_type(left, right):
    a, b, c = numbers((32, 4), left), numbers((32, 4), right), numbers((32,), "")
    body = f"""asm("dp4a.{left[0]}32.{right[0]}32 %0, %1, %2, %0;" : "+r"(c[t]) : "r"(a[t]), "r"(b[t]));"""
    found = run(body, a.astype(DTYPES[left]), b.astype(DTYPES[right]), c.astype(np.int32), arch="sm_75")
    np.testing.assert_array_equal(found, (a * b).sum(1) + c)
