"""LLVM IR to object files."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import llvmlite.binding as llvm

from tilewright.runtime.host import architecture
from tilewright.target import Cpu


def compile_object(text: str, cpu: Cpu) -> bytes:
    with _optimised(text, cpu) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, cpu: Cpu) -> str:
    with _optimised(text, cpu) as (machine, module):
        return str(machine.emit_assembly(module))


@contextmanager
def _optimised(text: str, cpu: Cpu) -> Iterator[tuple[Any, Any]]:
    """Only SROA runs, to put the register tiles in registers. More passes take longer and gain nothing."""
    machine = _machine(cpu.triple, cpu.name, cpu.features)
    context = llvm.create_context()
    with llvm.parse_assembly(text, context) as module:  # closed here: it must not outlive its context
        module.triple, module.data_layout = cpu.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
        with _in_source_order() if architecture(cpu.triple) == "aarch64" else nullcontext():
            yield machine, module


@contextmanager
def _in_source_order() -> Iterator[None]:
    """On Arm, LLVM's scheduler hoists the loads of later steps until it must spill a tile's sums.

    The switch is the whole process's, so it is only ever off under LLVM's lock.
    """
    with llvm.ffi.lib._lock:
        llvm.set_option("tilewright", "-enable-misched=false")
        try:
            yield
        finally:
            llvm.set_option("tilewright", "-enable-misched=true")


@functools.cache
def _machine(triple: str, name: str, features: tuple[str, ...]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=name, features=",".join(features), opt=2, reloc="pic", codemodel="small"
    )
