"""Writes the table in docs/onnx-operators.md, from the converters and the bodies that ONNX defines.

python tests/operator_table.py
"""

import textwrap
from pathlib import Path

from onnx import defs

from tilewright.frontend.onnx.converters import CONVERTERS, OPSETS
from tilewright.frontend.onnx.functions import body_versions

PAGE = Path(__file__).parent.parent / "docs" / "onnx-operators.md"
HEADING = "## The table\n"

NOTES = {
    "AveragePool": "`count_include_pad` never counts what `ceil_mode` adds beyond the pads",
    "BatchNormalization": "Training mode from opset 14 on",
    "Col2Im": "`block_shape` must be known",
    "Det": "The size of the matrices must be known",
    "DFT": "Computed as matmuls, in about n^1.5 steps for any length n",
    "Div": "Integers round towards zero, and give 0 for a divisor of 0",
    "Dropout": "Random in training mode",
    "Gemm": "For integers, `alpha` and `beta` must be whole and not negative",
    "GridSample": "In the grid, NaN counts as -1, and so does an infinity that is to be reflected",
    "MaxPool": "NaN wins. A window of floats that holds only padding gives the lowest finite number.",
    "MelWeightMatrix": "Its inputs must be known",
    "Mod": "Integers give 0 for a divisor of 0",
    "Resize": "Interpolated integers are rounded and saturated. With `scales`, `roi` changes no size.",
    "RoiAlign": "With no `sampling_ratio`, a bin of over 4,096 pixels a side is an error",
    "DequantizePacked": "Not the formats with codebooks or under 2 bits, nor `nvfp4` and `q2_0`",
    "SplitToSequence": "`keepdims=0` also drops the axis beside a `split` of 1, as in ONNX Runtime",
    "STFT": "`frame_step` and `frame_length` must be known",
    "NonMaxSuppression": "A score must be above `score_threshold`",
    "TopK": "NaN counts as the largest value. The result is always sorted.",
    "Unique": "All NaNs count as one value, which sorts last",
    **dict.fromkeys(("CumProd", "CumSum"), "The axis must be known"),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), "Repeated indices apply in row-major order"),
    **dict.fromkeys(
        ("GRU", "LSTM", "RNN"),
        "The hidden size must be known. `clip` bounds the gates' inputs. An empty sequence ends in state 0.",
    ),
}


def table():
    """Each operator of the default domain, by the schemas that are in force in some supported opset."""
    names = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    rows, missing = ["| Operator | Opsets | Built from | Notes |", "| --- | --- | --- | --- |"], []
    for name in sorted(names, key=str.lower):
        schemas = {opset: defs.get_schema(name, opset) for opset in OPSETS if defs.has(name, opset)}
        opsets = [
            opset
            for opset, schema in schemas.items()
            if name in CONVERTERS or any(since <= opset for since in body_versions(schema))
        ]
        if opsets:
            source = "its own converter" if name in CONVERTERS else "its function body"
            span = " to ".join(map(str, dict.fromkeys([opsets[0], opsets[-1]])))
            rows.append(f"| {name} | {span} | {source} | {NOTES.get(name, '')} |".replace("|  |", "| |"))
        else:
            missing.append(name)
    summary = f"{len(rows) - 2} of the {len(names)} operators. Refused: {', '.join(missing)}."
    others = f"Of other domains: {', '.join(sorted(name for name in CONVERTERS if not defs.has(name)))}."
    return "\n".join(["", *textwrap.wrap(summary, 110), "", *textwrap.wrap(others, 110), "", *rows, ""])


def page():
    return PAGE.read_text().partition(HEADING)[0] + HEADING + table()


if __name__ == "__main__":
    PAGE.write_text(page())
