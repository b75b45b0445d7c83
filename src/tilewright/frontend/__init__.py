"""Front ends: a model in some framework's format in, a `Graph` of `ops` out.

`interface.py` says what a front end offers. Sizes that the model does not fix become symbols.
"""

import os
from collections.abc import Callable
from typing import TypeAlias

from onnx import ModelProto

from tilewright.frontend.interface import Frontend, Port
from tilewright.frontend.onnx import open_onnx

__all__ = ["OPENERS", "Frontend", "Port", "Source", "open_model"]

Source: TypeAlias = str | os.PathLike[str] | bytes | ModelProto | Frontend

# Each returns None for what is not in its format. What none takes is read as ONNX, which says what is wrong.
OPENERS: list[Callable[[object], Frontend | None]] = []


def open_model(source: Source) -> Frontend:
    if isinstance(source, Frontend):
        return source
    for opener in OPENERS:
        if opened := opener(source):
            return opened
    return open_onnx(source)
