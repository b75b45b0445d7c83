"""One function for each ONNX operator: an OnnxNode in, the Values of its outputs out."""

from tilewright.frontend.converters import (
    casts,
    constants,
    elementwise,
    indexing,
    matrices,
    normalisation,
    reductions,
    resize,
    shapes,
    windows,
)
from tilewright.frontend.node import Converter

OPSETS = range(7, 30)  # a later opset may give an operator another meaning

CONVERTERS: dict[str, Converter] = {
    **casts.CONVERTERS,
    **constants.CONVERTERS,
    **elementwise.CONVERTERS,
    **indexing.CONVERTERS,
    **matrices.CONVERTERS,
    **normalisation.CONVERTERS,
    **reductions.CONVERTERS,
    **resize.CONVERTERS,
    **shapes.CONVERTERS,
    **windows.CONVERTERS,
}
