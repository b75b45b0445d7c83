"""Run a model through any back end, on this machine or emulated."""

import platform
import subprocess
import sys

from exported import execute, run_on_files
from fake_drivers import fake_driver
from onnx_builder import poisoned

import tilewright as tw
from tilewright.driver import compile_program
from tilewright.options import Options
from tilewright.runtime.host import host_features
from tilewright.target import parse_target

# By vector unit: LLVM's name for a processor, its platform, and QEMU's name for one that runs its code.
CPUS = {
    "sse": ("x86-64", "x86_64", "max"),
    "avx2": ("haswell", "x86_64", "max"),
    "avx512": ("skylake-avx512", "x86_64", None),
    "neon": ("neoverse-n1", "aarch64", "neoverse-n1"),
}
C_COMPILERS = ("gcc", "clang-19")
GPUS = ("cuda", "rocm", "metal", "opencl")


def is_native(unit):
    name, machine, _ = CPUS[unit]
    needed = parse_target(f"llvm -mcpu={name}").required_features
    return machine == platform.machine() and host_features().issuperset(needed)


def can_run(unit):
    return is_native(unit) or CPUS[unit][2] is not None


BACK_ENDS = (*filter(can_run, CPUS), *C_COMPILERS, *GPUS)


def compile_for(unit, model):
    return compile_program(model, parse_target(f"llvm -mcpu={CPUS[unit][0]}", 2), Options())


def run_on(back_end, model, feeds, like, folder):
    """The outputs, in the types and shapes of `like`."""
    if back_end in C_COMPILERS:  # in its own dialect and for this processor, where it fuses all that it can
        tw.export(model, folder, target="c")
        command = [back_end, "-O2", "-march=native", "example.c", "model.c", "-lm", "-o", "example"]
        subprocess.run(command, cwd=folder, check=True)
        return run_on_files(["./example"], folder, feeds, like, cwd=folder)
    if back_end == "opencl":
        return list(tw.compile(model, target=back_end).run(feeds).values())
    if back_end in GPUS:
        with fake_driver(back_end):
            return list(tw.compile(model, target=back_end).run(feeds).values())
    if is_native(back_end):
        return list(poisoned(model, target=f"llvm -mcpu={CPUS[back_end][0]}").run(feeds).values())
    return run_in_qemu(model, feeds, like, folder, *CPUS[back_end])


def run_in_qemu(model, feeds, like, folder, chip, machine, emulated, **options):
    tw.export(model, folder, target=f"llvm -mcpu={chip}", platform=f"linux-{machine}", threads=2, **options)
    compiler = (sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu")
    execute(*compiler, "example.c", "libmodel.a", "-o", "example", cwd=folder)
    qemu = (f"qemu-{machine}", "-L", f"/usr/{machine}-linux-gnu", "-cpu", emulated)
    return run_on_files([*qemu, "./example"], folder, feeds, like, cwd=folder)
