"""The microkernel's forms, and that a new dot-product instruction takes only its row."""

import re
from dataclasses import replace

import numpy as np
import pytest
from kernel_runner import HOST, random_inputs, run_plan

from tilewright import te
from tilewright.backends import compile_kernel
from tilewright.ir.stage import Kernel
from tilewright.schedule import Schedule
from tilewright.spaces import CPU_SPACES
from tilewright.spaces.microkernel import DotMicrokernel, Microkernel, PairedMicrokernel
from tilewright.target import parse_target
from tilewright.target.cpu import INSTRUCTION_SETS
from tilewright.target.instructions import INSTRUCTIONS, DotInstruction, OperandLayout

WORDS = OperandLayout.WORDS, OperandLayout.WORDS

# Instructions that are not shipped, each with a target that has it.
NEW = {
    "udot": (
        DotInstruction(
            1, 4, 4, ("uint8", "uint8", "int32"), WORDS, "dotprod", "aarch64.neon.udot.v4i32.v16i8", "uint8"
        ),
        "llvm -mcpu=neoverse-n1",
    ),
}


def product(types, rows=13, depth=37, columns=35):
    """With constant weights, and a tail in every loop."""
    a, b, k = (
        te.placeholder((rows, depth), types[0]),
        te.placeholder((depth, columns), types[1]),
        te.reduce_axis(depth),
    )
    c = te.compute(
        (rows, columns), lambda i, j: te.sum(a[i, k].astype(types[2]) * b[k, j].astype(types[2]), k), "c"
    )
    return Kernel((a, b), (c,), constants=frozenset({b}))


def by_default(kernel, cpu):
    CPU_SPACES.apply(s := Schedule(kernel), cpu, {})
    return s.plan


def assert_right(plan):
    a, b = random_inputs(plan.kernel, np.random.default_rng(0))
    (got,) = run_plan(plan, [a, b])
    np.testing.assert_allclose(got, a.astype("float64") @ b.astype("float64"), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", NEW)
def test_a_registered_instruction_reaches_the_machine_code_of_an_untuned_kernel(name, monkeypatch):
    instruction, target = NEW[name]
    monkeypatch.delitem(INSTRUCTIONS, name, raising=False)
    kernel, cpu = product(instruction.types), parse_target(target, threads=2)
    assert "tensorized" not in {x.kind for nest in by_default(kernel, cpu).nests.values() for x in nest.loops}
    monkeypatch.setitem(INSTRUCTIONS, name, instruction)
    assert name in compile_kernel(by_default(kernel, cpu), cpu).source("asm")
    if instruction.feature in HOST.required_features:
        assert_right(by_default(kernel, HOST))


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_row_names_a_feature_and_an_intrinsic_that_llvm_has(name):
    """LLVM takes an intrinsic that it does not know for a function to call."""
    row = INSTRUCTIONS[name]
    (family,) = [family for family, known in INSTRUCTION_SETS.items() if row.feature in known]
    generic = f"llvm -mtriple={family}-linux-gnu -mcpu=generic -mattr=+{row.feature}"
    cpu = parse_target("wasm" if family == "wasm32" else generic)
    kernel = product(row.types)
    s = Schedule(replace(kernel, small=kernel.constants))
    microkernel = DotMicrokernel(cpu=cpu, lanes=row.n, accumulator=row.accumulator, instruction=name)
    microkernel.apply(s, "c", "i", "j", ["k"])
    code = compile_kernel(s.plan, cpu)
    assert name in code.instructions and not re.search(r"(call|bl)\w*\s+llvm\.", code.source("asm"))


def test_the_fastest_instruction_is_taken_wherever_its_row_is(monkeypatch):
    monkeypatch.setitem(INSTRUCTIONS, "vpmaddwd", replace(INSTRUCTIONS["vpmaddwd"], n=4))
    monkeypatch.setitem(INSTRUCTIONS, "last", replace(INSTRUCTIONS["vpmaddwd"], n=8))
    plan, cpu = Schedule(product(("int16", "int16", "int32"))).plan, parse_target("llvm -mcpu=haswell")
    assert next(DotMicrokernel.all_for(plan, "c", cpu)).instruction == "last"


@pytest.mark.parametrize("chip", ["x86-64", "haswell", "znver4", "neoverse-n1"])
def test_every_size_on_offer_fits_the_registers(chip):
    cpu = parse_target(f"llvm -mcpu={chip}")
    forms = [
        Microkernel(cpu=cpu),
        *DotMicrokernel.all_for(Schedule(product(("int16",) * 2 + ("int32",))).plan, "c", cpu),
    ]
    if cpu.has_spare_adders:
        forms.append(PairedMicrokernel(cpu=cpu))
    for form in forms:
        registers = [microkernel.registers for microkernel in form.sizes(100, 8)]
        assert cpu.vector_registers // 2 < max(registers) <= cpu.vector_registers


def test_a_microkernel_alone_makes_a_whole_schedule():
    kernel, microkernel = product(("float32",) * 3), Microkernel(cpu=HOST, rows=3, vectors=2)
    s = Schedule(kernel)
    outer = microkernel.apply(s, "c", "i", "j", ["k"])
    s.set_layout(kernel.inputs[1], microkernel.operand_layout(column=1, k=0))
    *around, _, rows, vectors, lanes = s.loops("c")
    extents = s.plan.nests["c"].extents()
    assert around == [*outer.tiles, outer.panels, *outer.k_loops]
    assert [extents[loop].range[1] for loop in (rows, vectors, lanes)] == [3, 2, 16]
    assert_right(s.plan)
