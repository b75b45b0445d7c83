"""Made-up inputs are ones that the model accepts."""

import numpy as np
import pytest
from onnx_builder import Builder, randn

from tilewright.errors import InputError
from tilewright.frontend import open_model
from tilewright.frontend.samples import sample_inputs


def language_model():
    b, one = Builder(), np.int64([[0]])
    ids, kinds, positions = (
        b.input(one, name, ["batch", "length"]) for name in ("ids", "kinds", "position_ids")
    )
    b.input(one, "attention_mask", ["batch", "past_length + 1"])
    b.input(randn(1, 0, 8), "keys", ["batch", "past_length", 8])
    b.input(np.int64(3), "count")
    looked_up = [(500, b.node("Cast", ids, to=6)), (2, kinds), (512, positions)]
    return b.model(b.node("Sum", *(b.node("Gather", randn(rows, 4), x) for rows, x in looked_up)))


def test_ids_fit_their_tables_and_masks_cover_an_empty_cache():
    feeds = sample_inputs(open_model(language_model()), {})
    assert feeds["ids"].shape == (1, 128) and feeds["ids"].min() >= 0 and 400 < feeds["ids"].max() < 500
    assert set(feeds["kinds"].flat) == {0, 1} and feeds["position_ids"].tolist() == [list(range(128))]
    assert feeds["attention_mask"].tolist() == [[1] * 128] and feeds["keys"].shape == (1, 0, 8)
    assert feeds["count"].tolist() == 1 and feeds["keys"].dtype == np.float32


def test_what_is_given_sets_the_sizes_of_the_rest():
    ids = np.zeros((3, 5), np.int64)
    feeds = sample_inputs(open_model(language_model()), {"ids": ids}, {"keys": (None, 7, 8)})
    assert feeds["ids"] is ids and feeds["kinds"].shape == (3, 5) and feeds["keys"].shape == (3, 7, 8)


def test_values_take_the_inputs_types():
    assert (
        sample_inputs(open_model(language_model()), {}, values={"keys": [[[1] * 8]]})["keys"].dtype
        == np.float32
    )
    with pytest.raises(InputError, match="does not suit the input 'count'"):
        sample_inputs(open_model(language_model()), {}, values={"count": "many"})


def test_a_misspelt_input_gets_near_matches():
    with pytest.raises(InputError, match="Did you mean 'ids'"):
        sample_inputs(open_model(language_model()), {"idz": np.zeros((1, 1), np.int64)})
