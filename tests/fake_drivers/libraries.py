"""The fakes as shared libraries, for an exported model to open by the vendors' own names.

A stub that is loaded answers to its name from then on, so use this only in a process that is there for it.
"""

import ctypes
import functools
import importlib
import subprocess
import tempfile
from pathlib import Path

from fake_drivers.machine import Refusal

WORD = ctypes.c_int64
_WORDS = 11  # as many integers and pointers as any function takes
_FORWARD = f"""
#include <stdarg.h>
#include <string.h>
typedef long word;
#define WORDS(T) {", ".join(f"T a{k}" for k in range(_WORDS))}
#define FORWARD(name) \\
    word (*to_##name)(WORDS(word)); \\
    word name(WORDS(word)) {{ return to_##name(WORDS()); }}
"""


def serve(machine, kind):
    """From now on, the libraries of a kind lead to this machine."""
    vendor = importlib.import_module(f"fake_drivers.{kind}_library")
    for name, functions in vendor.libraries(machine).items():
        stub = _stub(name, tuple(functions), vendor.SOURCES.get(name, ""))
        for symbol, function in functions.items():
            stub.kept[symbol] = _callback(machine, symbol, function)
            address = ctypes.cast(stub.kept[symbol], ctypes.c_void_p).value
            ctypes.c_void_p.in_dll(stub, f"to_{symbol}").value = address


def returning_status(machine, name, function, types, refusals):
    """A C function of a vendor's, from a fake's. `types` say how each of its words is read."""

    def call(*words):
        arguments = [ctypes.cast(ctypes.pointer(WORD(w)), ctypes.POINTER(t))[0] for w, t in zip(words, types)]
        try:
            return machine.attempt(name, lambda: function(*arguments)) or 0
        except Refusal as refusal:
            return refusals[refusal.args[0]]

    return call


def _callback(machine, symbol, function):
    def call(*words):
        try:
            return function(*words) or 0
        except Exception as error:
            machine.misuses.append(f"{symbol}: {error!r}")
            return 0

    return ctypes.CFUNCTYPE(WORD, *[WORD] * _WORDS)(call)


@functools.cache
def _stub(name, symbols, more):
    text = _FORWARD + "".join(f"FORWARD({symbol})\n" for symbol in symbols) + more
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stub.so")
        command = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{name}", "-xc", "-", "-o", path]
        subprocess.run(command, input=text, text=True, check=True)
        stub = ctypes.CDLL(path)
    stub.kept = {}
    return stub
