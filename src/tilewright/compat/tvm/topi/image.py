"""`topi.image`: resizing."""

from collections.abc import Sequence

from tilewright import UnsupportedError, ops
from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.tensor import Tensor
from tilewright.compat.tvm.topi.results import native_layout, result

_METHODS = {"nearest_neighbor": "nearest", "linear": "linear", "bilinear": "linear"}
# For each kind of coordinates, TVM's names for the way that the native "nearest" rounds.
_ROUNDINGS = {
    "asymmetric": ("", "floor"),
    "align_corners": ("", "round", "round_prefer_ceil"),
    "half_pixel": ("round", "round_prefer_ceil"),
}


def resize2d(
    data: Tensor,
    roi: object,
    size: Sequence[int],
    layout: str = "NCHW",
    method: str = "linear",
    coordinate_transformation_mode: str = "half_pixel",
    rounding_method: str = "",
) -> Tensor:
    """In TVM too, `roi` matters only to a kind of coordinates that is refused here."""
    mode = coordinate_transformation_mode
    if method not in _METHODS or mode not in _ROUNDINGS:
        raise UnsupportedError(
            f"a {method} resize with {mode} coordinates is not supported. "
            f"The methods are {', '.join(_METHODS)}, and the coordinates {', '.join(_ROUNDINGS)}."
        )
    if _METHODS[method] == "nearest" and rounding_method not in _ROUNDINGS[mode]:
        raise UnsupportedError(
            f"a nearest resize with {mode} coordinates needs rounding_method={_ROUNDINGS[mode][-1]!r}."
        )
    resized = ops.resize(
        data.native, size=size, method=_METHODS[method], coordinates=mode, layout=native_layout(layout)
    )
    return result(resized, "resize", data, tag="injective")


__getattr__ = lacking(__name__, "tw.ops.resize takes any number of spatial axes.")
