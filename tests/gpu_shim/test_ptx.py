"""The emulators of inline PTX, on kernels that NVRTC accepts too."""

import numpy as np
import pytest

import gpu_shim
from gpu_shim import KernelError
from gpu_shim.handwritten import launch, source
from tilewright.codegen.gpu.toolchain import compile_source
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

BASE = "uint base = (uint)__cvta_generic_to_shared(s);"
COPY = (
    """asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" :: "r"({}), "l"({}), "r"({}));"""
)
COMMIT, WAIT = (
    'asm volatile("cp.async.commit_group;");',
    'asm volatile("cp.async.wait_group {};" ::: "memory");',
)
PROXY = 'asm volatile("fence.proxy.async.shared::cta;" ::: "memory");'
FENCE = 'asm volatile("wgmma.fence.sync.aligned;" ::: "memory");'
FINISH = 'asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");'


def multiply(body, a, b, threads, shape):
    text = source("cuda", body, threads, types=("ushort", "ushort", "float"))
    compile_source(text, parse_target("cuda -arch=sm_90"))
    c = np.zeros(shape, np.float32)
    buffers = [np.ascontiguousarray(a), np.ascontiguousarray(b), c]
    gpu_shim.load("cuda", text, "k").launch((1, 1, 1), (threads, 1, 1), 16384, buffers, [0])
    return c


def halves(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float16)


def test_conversions_round_to_even_and_pack_the_first_operand_high():
    body = """uint both; ushort h;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(2048 + a[t]), "f"(0.0f));
        asm("cvt.f32.f16 %0, %1;" : "=f"(b[t]) : "h"((ushort)(both >> 16)));
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(-2.0f));
        if (h != 0xc000) b[t] = 0;"""
    np.testing.assert_array_equal(launch("cuda", body), np.arange(2048, 2112).astype(np.float16))


@pytest.mark.parametrize("depth", [8, 16])
def test_ldmatrix_feeds_mma(depth):
    x, y = ("%0, %1", "%0") if depth == 8 else ("%0, %1, %2, %3", "%0, %1")
    left, right = ("%4, %5", "%8") if depth == 8 else ("%4, %5, %6, %7", "%8, %9")
    body = f"""{BASE} ushort* h = (ushort*)s; uint x[4] = {{}}, y[2] = {{}}; float d[4] = {{1, 1, 1, 1}};
        for (int i = t; i < 16 * {depth}; i += 32) h[i] = a[i], h[256 + i] = b[i % {8 * depth}];
        BARRIER
        asm volatile("ldmatrix.sync.aligned.m8n8.x{depth // 4}.shared.b16 {{{x}}}, [%4];"
            : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])
            : "r"(base + t % 16 * {2 * depth} + t / 16 * 16));
        asm volatile("ldmatrix.sync.aligned.m8n8.x{depth // 8}.trans.shared.b16 {{{y}}}, [%2+512];"
            : "+r"(y[0]), "+r"(y[1]) : "r"(base + t % {depth} * 16));
        asm("mma.sync.aligned.m16n8k{depth}.row.col.f32.f16.f16.f32 "
            "{{%0, %1, %2, %3}}, {{{left}}}, {{{right}}}, {{%0, %1, %2, %3}};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
        for (int i = 0; i < 4; ++i) c[t * 2 + i % 2 + i / 2 * 64] = d[i];"""
    a, b = halves(16, depth), halves(depth, 8)
    np.testing.assert_array_equal(multiply(body, a, b, 32, (16, 8)), a @ b + 1)


def two_copies(wait, index):
    """The first group fills s[:32], with the last of each four zero, and the second group fills s[32:]."""
    first, second = (
        COPY.format("base + t * 16", "a + t * 4", 12),
        COPY.format("base + t * 16", "a + t * 4", 16),
    )
    return f"{BASE} if (t < 8) {first} {COMMIT} if (t / 8 == 1) {second} {COMMIT} {wait} b[t] = s[{index}];"


def test_a_copy_lands_at_its_wait_and_fills_with_zeros():
    got = launch("cuda", two_copies(WAIT.format(1) + "BARRIER", "t % 32"))
    np.testing.assert_array_equal(got, np.tile(np.arange(32) * (np.arange(32) % 4 < 3), 2))


@pytest.mark.parametrize(
    ("wait", "complaint"),
    [(WAIT.format(1) + "BARRIER", "before the wait"), ("BARRIER" + WAIT.format(0), "before the wait|races")],
)
def test_a_copy_needs_its_wait_and_then_a_barrier(wait, complaint):
    with pytest.raises(KernelError, match=complaint):
        launch("cuda", two_copies(wait, "t"))


def warpgroup_product(span, transposed):
    """64 x 64 by 64 x 64. Each operand is cut along its contiguous axis into panels of `span` bytes."""
    mode, panel = {128: 1, 64: 2, 32: 3}[span], 64 * span
    step = f"k * {span}" if transposed else f"k * 2 / {span} * {panel} + k * 2 % {span}"
    sums = ", ".join(f"%{n}" for n in range(32))
    flag = int(transposed)
    return f"""{BASE} float d[32] = {{}};
        for (int i = t; i < 4096; i += 128) {{
          int at = i % 64 * 2 / {span} * {panel} + i / 64 * {span} + i * 2 % {span};
          at ^= at / 128 % {span // 16} * 16;
          ((ushort*)s)[at / 2] = a[i], ((ushort*)s)[4096 + at / 2] = b[i];
        }}
        {PROXY} BARRIER {FENCE}
        for (int k = 0; k < 64; k += 16) {{
          unsigned long long x = {mode << 62 | span // 2 << 32 | panel // 16 << 16}ull | (base + {step}) / 16;
          asm volatile("{{ .reg .pred p; setp.ne.b32 p, 1, 0; "
              "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
              "{{{sums}}}, %32, %33, p, 1, 1, {flag}, {flag}; }}"
              : {", ".join(f'"+f"(d[{n}])' for n in range(32))} : "l"(x), "l"(x + 512));
        }}
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); {FINISH}
        asm volatile("" : "+f"(d[0]) :: "memory");
        for (int i = 0; i < 32; ++i)
          c[(t / 32 * 16 + t % 32 / 4 + (i & 2) * 4) * 64 + i / 4 * 8 + t % 4 * 2 + i % 2] = d[i];"""


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("span", [32, 64, 128])
def test_wgmma_reads_swizzled_operands(span, transposed):
    a, b = halves(2, 64, 64)
    operands = (a.T, b) if transposed else (a, b.T)
    np.testing.assert_array_equal(
        multiply(warpgroup_product(span, transposed), *operands, 128, a.shape), a @ b
    )


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (PROXY, "", "no fence.proxy.async"),
        ("BARRIER", "", "races"),
        (FENCE, "", "no wgmma.fence"),
        (FINISH, "", "no wait for a wgmma"),
        (FINISH, f"BARRIER s[t] = 0; {FINISH}", "before the wait for the wgmma"),
        (FINISH, f"BARRIER {FINISH} s[t] = 0;", "races"),
    ],
    ids=["proxy fence", "barrier", "fence", "wait", "reuse before the wait", "reuse before a barrier"],
)
def test_wgmma_needs_all_of_its_ordering(old, new, complaint):
    with pytest.raises(KernelError, match=complaint):
        multiply(warpgroup_product(128, False).replace(old, new), *halves(2, 64, 64), 128, (64, 64))


def test_an_unknown_instruction_is_named():
    with pytest.raises(KernelError, match="no emulator for `brev"):
        launch("cuda", 'asm("brev.b32 %0, %0;" : "+r"(t));')
