import numpy as np
import pytest

import tilewright as tw
from tilewright.language.sampling import Sampling

CHANCES = np.array([0.1, 0.5, 0.02, 0.3, 0.08])
PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 5, 0, 3, 0]),
        ({"top_p": 0.85}, [1, 5, 0, 3, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.1}, [1, 5, 0, 3, 0.8]),
        ({"repetition_penalty": 2}, [0.1, 0.25, 0.02, 0.3, 0.08]),
    ],
)
def test_tokens_come_as_often_as_the_options_say(options, weights):
    sampling, random, logits = (
        Sampling(**PLAIN | options),
        np.random.default_rng(0),
        np.float32(np.log(CHANCES)),
    )
    counts = np.bincount([sampling.choose(logits, [1, 1], random) for _ in range(2000)], minlength=5)
    np.testing.assert_allclose(counts / 2000, np.divide(weights, sum(weights)), atol=0.035)
    assert not counts[np.equal(weights, 0)].any()


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(tw.ModelError, match="not finite"):
        Sampling().choose(np.float32([1, np.nan]), [0], np.random.default_rng(0))
