"""LLVM IR to object files, and the kernel cache that keeps them on disk."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tilewright import cache
from tilewright.codegen.function import SYMBOL
from tilewright.errors import Error
from tilewright.runtime import write_atomically
from tilewright.runtime.host import architecture
from tilewright.runtime.link import relocation_model
from tilewright.target import Cpu

_RECIPE = 3  # changes whenever `objects.py` would make different code from the same text
_DIGEST_BYTES = 32
_HARMFUL_PASSES = {  # the options that turn one off, and on again
    # The scheduler hoists the loads of later steps until it must spill the accumulators.
    "aarch64": ("-enable-misched=false", "-enable-misched=true"),
    # Strength reduction forgets that addresses do not wrap, so each load would need an addition.
    "wasm32": ("-disable-lsr=true", "-disable-lsr=false"),
}


def compile_object(text: str, cpu: Cpu) -> bytes:
    with _optimised(text, cpu) as (machine, module):
        return bytes(machine.emit_object(module))


def assembly(text: str, cpu: Cpu) -> str:
    with _optimised(text, cpu) as (machine, module):
        return str(machine.emit_assembly(module))


@contextmanager
def _optimised(text: str, cpu: Cpu) -> Iterator[tuple[Any, Any]]:
    """Only SROA runs, to put the accumulators in registers. More passes take longer and gain nothing."""
    machine = _machine(cpu.triple, cpu.name, cpu.features)
    context = llvm.create_context()
    with llvm.parse_assembly(text, context) as module:  # closed here: it must not outlive its context
        module.triple, module.data_layout = cpu.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
        with _without(_HARMFUL_PASSES.get(architecture(cpu.triple))):
            yield machine, module


@contextmanager
def _without(switch: tuple[str, str] | None) -> Iterator[None]:
    """A switch is the whole process's, so it is only ever off under LLVM's lock."""
    if not switch:
        yield
        return
    with llvm.ffi.lib._lock:
        llvm.set_option("tilewright", switch[0])
        try:
            yield
        finally:
            llvm.set_option("tilewright", switch[1])


@functools.cache
def _machine(triple: str, name: str, features: tuple[str, ...]) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if architecture(triple) == "x86_64":  # or LLVM splits each vpdpwssd in two, for a latency that tiles hide
        features = (*features, "+fast-dpwssd")
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=name, features=",".join(features), opt=2, reloc=relocation_model(triple), codemodel="small"
    )


def cached_object(text: str, cpu: Cpu) -> tuple[str, bytes]:
    """A kernel's symbol, which is named after its text, and its object file."""
    symbol = cache.entry_name(_RECIPE, llvmlite.__version__, cpu.triple, cpu.name, cpu.features, text)
    return symbol, cached(symbol, lambda: compile_object(text.replace(f"@{SYMBOL}", f"@{symbol}"), cpu))


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """The cache only saves time: if it is damaged or read-only, we compile."""
    with suppress(OSError, RuntimeError):
        entry = cache.root() / "kernels" / name
        stored = entry.read_bytes()
        if stored[:_DIGEST_BYTES] == _seal(name, stored[_DIGEST_BYTES:]) and cache.is_private(entry.parent):
            cache.touch(entry)
            return stored[_DIGEST_BYTES:]
    image = make()
    with suppress(OSError, RuntimeError, Error):
        folder = cache.root() / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / name, [_seal(name, image), image], durable=False)
        cache.trim_once()
    return image


def _seal(name: str, image: bytes) -> bytes:
    return hashlib.sha256(name.encode() + image).digest()
