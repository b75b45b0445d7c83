"""A GPU program as the constant tables that `engine.c` reads, and the whole source of its engine."""

from collections.abc import Iterator
from itertools import accumulate

from tilewright.deploy.engine import Engine, c_array, c_string, shipped
from tilewright.deploy.gpu.script import print_script
from tilewright.deploy.platforms import Platform
from tilewright.errors import TargetError
from tilewright.runtime.gpu import GpuProgram

_LACKS = {"macos": ("cuda", "rocm"), "windows": ("metal",)}


def gpu_engine(program: GpuProgram, platform: Platform) -> Engine:
    if program.kind in _LACKS.get(platform.system, ()):
        raise TargetError(f"{platform} has no {program.kind} driver. Choose another target or platform.")
    files = [shipped(f"gpu/{name}") for name in ("driver.h", f"{program.kind}.c", "device.c", "engine.c")]
    return Engine(
        program.kind,
        program.inputs,
        program.outputs,
        "\n".join([*files[:2], *_counts(program), *_tables(program), *files[2:], print_script(program)]),
        (program.constants,),
        libraries=("dl",) if platform.system == "linux" else (),
    )


def _counts(program: GpuProgram) -> Iterator[str]:
    facts = {
        "KIND": f"TW_{program.kind.upper()}",
        "ARCH": c_string(program.arch),
        "NEEDS_FLOAT64": int(program.needs_float64),
        "KERNELS": len(program.kernels),
        "TEMPLATES": len(program.launches),
        "BUFFERS": len(program.least_bytes),
        "CONSTANTS": len(program.constant_spans),
        "CHECKS": len(program.failures),
    }
    return (f"#define TW_GPU_{name} {value}" for name, value in facts.items())


def _tables(program: GpuProgram) -> Iterator[str]:
    kernels = []
    for k, x in enumerate(program.kernels):
        # Drivers read an ELF file's headers in place.
        yield c_array("__attribute__((aligned(16))) unsigned char", f"tw_gpu_image{k}", x.image)
        needs = _braced(*x.threads), x.shared_bytes, x.warp, int(x.overlaps)
        kernels.append(_braced(c_string(x.name), f"tw_gpu_image{k}", *needs))
    firsts = accumulate((len(x.buffers) for x in program.launches), initial=0)
    templates = (
        _braced(x.kernel, first, len(x.buffers), len(x.sizes), _braced(*x.grid))
        for x, first in zip(program.launches, firsts)
    )
    yield c_array("tw_gpu_kernel", "tw_gpu_kernels", kernels)
    yield c_array("tw_gpu_template", "tw_gpu_templates", templates)
    yield c_array("int", "tw_gpu_operands", (number for x in program.launches for number in x.buffers))
    yield c_array("size_t", "tw_gpu_least", program.least_bytes)
    yield c_array("size_t", "tw_gpu_constant_starts", (start for start, _ in program.constant_spans))
    yield c_array("int", "tw_gpu_flags", (number for number, _ in program.failures))
    yield c_array("const char *", "tw_gpu_failures", (c_string(message) for _, message in program.failures))
    yield c_array("const char *", "tw_gpu_refusals", map(c_string, program.refusals))


def _braced(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"
