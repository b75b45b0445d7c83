"""One function for each ONNX operator: an OnnxNode in, the Values of its outputs out.

Each module ends in its own `CONVERTERS` table. A new operator is a function and a row there.
"""

from tilewright.frontend.onnx.converters import (
    constants,
    control,
    elementwise,
    fourier,
    grouped_attention,
    indexing,
    legacy,
    matrices,
    normalisation,
    ort_attention,
    ort_fusions,
    ort_quantised,
    packed,
    quantisation,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    sorting,
    windows,
)
from tilewright.frontend.onnx.node import Converter

OPSETS = range(7, 30)  # a later opset may give an operator another meaning

CONVERTERS: dict[str, Converter] = {
    **constants.CONVERTERS,
    **control.CONVERTERS,
    **elementwise.CONVERTERS,
    **fourier.CONVERTERS,
    **grouped_attention.CONVERTERS,
    **indexing.CONVERTERS,
    **legacy.CONVERTERS,
    **matrices.CONVERTERS,
    **normalisation.CONVERTERS,
    **ort_attention.CONVERTERS,
    **ort_fusions.CONVERTERS,
    **ort_quantised.CONVERTERS,
    **packed.CONVERTERS,
    **quantisation.CONVERTERS,
    **recurrent.CONVERTERS,
    **reductions.CONVERTERS,
    **sampling.CONVERTERS,
    **sequences.CONVERTERS,
    **shapes.CONVERTERS,
    **sorting.CONVERTERS,
    **windows.CONVERTERS,
}
