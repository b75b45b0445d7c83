"""The float32 polynomials, against float64."""

import math

import numpy as np
import pytest
from codegen.elementwise import both_ways
from host_targets import TARGETS

from tilewright import te
from tilewright.target import parse_target

NAN, INF, LARGEST = np.nan, np.inf, np.finfo(np.float32).max
# (the true function, its domain, the greatest error in units of the last place)
FUNCTIONS = {
    "exp": (np.exp, (-200, 88.7), 2),
    "log": (np.log, (1e-45, LARGEST), 3),
    "tanh": (np.tanh, (-LARGEST, LARGEST), 4),
    "erf": (np.vectorize(math.erf), (-LARGEST, LARGEST), 8),
    "sin": (np.sin, (-LARGEST, LARGEST), 0.6),
    "cos": (np.cos, (-LARGEST, LARGEST), 0.6),
}


def native(name, values, lanes=16, target="cpu"):
    return both_ways([getattr(te, name)], [np.array(values, np.float32)], lanes, parse_target(target))[0][0]


def ulps(got, expected):
    return np.abs(got - expected) / np.spacing(np.abs(expected).astype(np.float32))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_is_a_few_ulp(name, target):
    true, (low, high), allowed = FUNCTIONS[name]
    every_size = np.arange(1, 0x7F800000, 60_013, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every_size, -every_size, np.linspace(-10, 10, 50_001, dtype=np.float32)])
    x = x[(x >= low) & (x <= high)]
    error = ulps(native(name, x, target=target), true(x.astype(np.float64)))
    assert error.max() <= allowed, x[error.argmax()]


@pytest.mark.parametrize("lanes", [0, 16])
@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("exp", [NAN, INF, LARGEST, 88.73, 0, -104, -LARGEST, -INF], [NAN, INF, INF, INF, 1, 0, 0, 0]),
        ("log", [NAN, INF, 1, 0, -0.0, -1e-45, -1, -INF], [NAN, INF, 0, -INF, -INF, NAN, NAN, NAN]),
        ("tanh", [NAN, INF, LARGEST, 20, 0, -20, -INF], [NAN, 1, 1, 1, 0, -1, -1]),
        ("erf", [NAN, INF, LARGEST, 4, 0, -4, -INF], [NAN, 1, 1, 1, 0, -1, -1]),
        ("sin", [NAN, INF, 0, 1e-45, -INF], [NAN, NAN, 0, np.float32(1e-45), NAN]),
        ("cos", [NAN, INF, 0, 1e-45, -INF], [NAN, NAN, 1, 1, NAN]),
    ],
)
def test_extremes_are_exact(name, values, expected, lanes):
    np.testing.assert_array_equal(native(name, values, lanes), expected)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_no_digit_is_lost_next_to_a_multiple_of_half_pi(name):
    nearest_of_all = 16367173 * 2.0**72
    x = np.array([nearest_of_all, 2 * nearest_of_all, *np.arange(1, 100_000) * np.pi / 2], np.float32)
    assert ulps(native(name, x), getattr(np, name)(x.astype(np.float64))).max() <= 0.6


def test_powers_are_rounded_well_from_underflow_to_overflow():
    rng = np.random.default_rng(0)
    every_size = rng.integers(1, 0x7F800000, 50_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([every_size, rng.uniform(1.0001, 2, 50_000).astype(np.float32)])
    y = (rng.uniform(-152, 127.9, x.size) / np.log2(x.astype(np.float64))).astype(np.float32)
    (got,), _ = both_ways([te.power], [x, y], 16)
    assert ulps(got, x.astype(np.float64) ** y).max() <= 0.6


def test_powers_have_the_special_cases_of_c():
    sizes = np.array([0, 1e-45, 0.25, 0.5, 1, 2, 3, 2**24 - 1, 2**24, LARGEST, INF, NAN], np.float32)
    x, y = (grid.ravel() for grid in np.meshgrid([*sizes, *-sizes], [*sizes, *-sizes]))
    (got,), _ = both_ways([te.power], [x, y], 16)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float64) ** y).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=2e-7)
    assert (np.signbit(got) == np.signbit(expected))[~np.isnan(expected)].all()
