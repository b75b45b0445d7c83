"""The vendors' compilers, with no device."""

import dataclasses
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu_shim.handwritten import source

from tilewright.codegen.gpu import hip, nvrtc
from tilewright.codegen.gpu.toolchain import compile_source, forms, image_arch, translate
from tilewright.errors import InputError, TargetError, UnsupportedError
from tilewright.target import parse_target

pytestmark = pytest.mark.slow

CUDA, ROCM = parse_target("cuda -arch=sm_75"), parse_target("rocm -mcpu=gfx906")
BOTH = pytest.mark.parametrize("gpu", [CUDA, ROCM], ids=["cuda", "rocm"])
REVERSE = "s[t] = a[t]; BARRIER b[t] = s[63 - t];"
# More live values than each of 1,024 threads has registers for.
CROWDED = """float sums[200] = {};
    for (int k = 0; k < n; ++k) {
      _Pragma("unroll") for (int i = 0; i < 200; ++i) sums[i] = sums[i] * a[k * t] + sums[(i + 1) % 200] + i;
    }
    _Pragma("unroll") for (int i = 0; i < 200; ++i) b[i * 1024 + t] = sums[i];"""


@pytest.fixture
def nothing_installed(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr(hip, "_hiprtc", lambda: None)
    nvrtc._library.cache_clear()
    hip._clang.cache_clear()


@pytest.mark.parametrize("arch", ["gfx803", "gfx906", "gfx90a", "gfx942", "gfx1100"])
def test_hip_becomes_a_code_object_for_its_processor(arch):
    binary = compile_source(source("rocm", REVERSE), parse_target(f"rocm -mcpu={arch}"))
    assert binary.image.startswith(b"\x7fELF")
    assert f"amdgcn-amd-amdhsa--{arch}".encode() in binary.image


@pytest.mark.parametrize("version", [4, 5])
def test_the_code_object_has_the_version_asked_for(version):
    image = compile_source(source("rocm", REVERSE), dataclasses.replace(ROCM, code_object=version)).image
    assert image[8] == version - 2  # the ELF's ABI version


@BOTH
def test_registers_and_spills_are_read_back(gpu):
    light, heavy = (compile_source(source(gpu.kind, body, 1024), gpu) for body in (REVERSE, CROWDED))
    assert 0 < light.registers < 32 and light.spilled_bytes == 0
    assert 32 <= heavy.registers <= 64 and heavy.spilled_bytes > 500


def test_only_wgmma_ties_an_image_to_hopper():
    hopper, fence = parse_target("cuda -arch=sm_90"), 'asm volatile("wgmma.fence.sync.aligned;");'
    texts = [source("cuda", body, 128) for body in (REVERSE, fence)]
    assert (image_arch(texts[:1], hopper), image_arch(texts, hopper)) == ("sm_90", "sm_90a")
    assert ".target sm_90a" in translate(texts[1], hopper, "ptx")


@pytest.mark.parametrize(
    ("gpu", "form", "sign"),
    [(CUDA, "ptx", "bar.sync"), (ROCM, "llvm", "amdgpu_kernel"), (ROCM, "asm", "s_endpgm")],
)
def test_source_translates_to_the_other_forms(gpu, form, sign):
    assert form in forms(gpu)
    assert sign in translate(source(gpu.kind, REVERSE), gpu, form)


def test_metal_stays_text_and_has_no_other_form():
    gpu = parse_target("apple/m1-gpu")
    assert compile_source("text", gpu).image == b"text"
    with pytest.raises(InputError, match=r"no form 'ptx'\. It has: 'source'"):
        translate("text", gpu, "ptx")


@BOTH
def test_refused_source_is_an_error_with_the_compilers_words(gpu):
    with pytest.raises(UnsupportedError, match="nonsense"):
        compile_source(source(gpu.kind, "b[t] = nonsense;"), gpu)


def test_a_processor_that_nvrtc_lacks_is_refused_with_those_it_has():
    with pytest.raises(TargetError, match=r"(?s)sm_10.*sm_80"):
        compile_source(source("cuda", REVERSE), dataclasses.replace(CUDA, arch="sm_10"))


@pytest.mark.parametrize(
    ("gpu", "advice"), [(CUDA, "pip install .*nvidia-cuda-nvrtc"), (ROCM, "apt install clang-19 lld-19")]
)
def test_a_missing_compiler_is_named(nothing_installed, gpu, advice):
    with pytest.raises(TargetError, match=advice):
        compile_source(source(gpu.kind, REVERSE), gpu)


@BOTH
def test_the_cache_serves_a_binary_until_the_compiler_changes(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    compiler, builds = {"cuda": nvrtc, "rocm": hip}[gpu.kind], []
    build, version, text = compiler.build, compiler.version(), source(gpu.kind, REVERSE)
    monkeypatch.setattr(compiler, "build", lambda *args: builds.append(args) or build(*args))
    assert compile_source(text, gpu, cache=True) == compile_source(text, gpu, cache=True)
    assert len(builds) == 1
    monkeypatch.setattr(compiler, "version", lambda: version * 2)
    compile_source(text, gpu, cache=True)
    assert len(builds) == 2


@BOTH
def test_threads_each_get_their_own_kernel(gpu):
    texts = [source(gpu.kind, REVERSE).replace(" k(", f" kernel{n}(") for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for n, binary in enumerate(pool.map(lambda text: compile_source(text, gpu), texts)):
            assert f"kernel{n}".encode() in binary.image
