"""Link object files into this process with LLVM's ORC JIT: no linker and no files."""

import ctypes
import functools
import mmap
import re
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tilewright.errors import ModelError
from tilewright.fork import hold_across_forks
from tilewright.runtime.host import architecture, host_triple

hold_across_forks(llvm.ffi.lib._lock)  # private, so pyproject.toml caps llvmlite at the tested release


class Library:
    """Linked code, which is unmapped when this object is dropped."""

    def __init__(self, objects: Iterable[bytes], exports: Iterable[str]) -> None:
        _initialize()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for image in objects:
            builder.add_object_img(image)
        for name in exports:
            builder.export_symbol(name)
        # JITLink keeps an object's sections together. The older linker maps them one by one, and in
        # a process with gigabytes of weights they can land beyond the reach of a relative address.
        jit = llvm.create_lljit_compiler(use_jit_link=True)
        try:
            self._symbols = builder.link(jit, "program")
        except RuntimeError as error:
            raise ModelError(f"cannot link the model's code: {error}. Compile the model again.") from error
        # Not at exit, when a daemon thread may still be running the code.
        weakref.finalize(self, _unload, self._symbols, jit).atexit = False

    def address(self, name: str) -> int:
        return int(self._symbols[name])


def compile_unoptimised(source: str, triple: str, cpu: str = "", features: str = "") -> bytes:
    """LLVM IR as an object file that any CPU of that architecture can run.

    Every process compiles the thread pool, whose time goes in waiting anyway.
    """
    _initialize()
    if triple != host_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=0, reloc=relocation_model(triple), codemodel="small"
    )
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    with module:  # closed here, since it must not outlive its context
        return bytes(machine.emit_object(module))


def relocation_model(triple: str) -> str:
    """A WebAssembly module has a memory of its own, so its addresses are fixed."""
    return "static" if architecture(triple) == "wasm32" else "pic"


def unmap_llvm() -> None:
    """Give back the 60 MB of LLVM's own file that linking has mapped. Any later use maps them again."""
    for start, stop in _unchanged_mappings():
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


@functools.cache
def _unchanged_mappings() -> list[tuple[int, int]]:
    """Those that cannot be written and were not relocated. Only Linux tells."""
    try:
        table = Path("/proc/self/smaps").read_bytes()
    except OSError:
        return []
    mapping = rb"^(\w+)-(\w+) r-.p .*/libllvmlite\.so\n((?:[A-Z].*\n)*)"
    return [
        (int(start, 16), int(stop, 16))
        for start, stop, counts in re.findall(mapping, table, re.MULTILINE)
        if len(re.findall(rb"\n(?:Anonymous|Swap): +0 kB", counts)) == 2
    ]


@functools.cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


def _unload(symbols: Any, jit: Any) -> None:
    symbols.close()
    jit.close()
