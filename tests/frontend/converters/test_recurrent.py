import numpy as np
import pytest
from onnx_builder import Builder, randn, run_onnxruntime

import tilewright as tw

pytestmark = pytest.mark.slow

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, opset=14, size=19, fed_weights=False, **attrs):
    """A layer with every optional input, and with a symbolic length and batch."""
    b, count, rows = Builder(opset), 1 + (attrs.get("direction") == "bidirectional"), GATES[op_type] * size
    weights = [randn(count, rows, 5) / 2, randn(count, rows, size) / 4, randn(count, 2 * rows) / 2]
    order, lstm = -1 if attrs.get("layout") else 1, op_type == "LSTM"
    x = b.input(randn(1, 1, 5), "x", [*["time", "batch"][::order], 5])
    lengths = b.input(np.int32([1]), "lengths", ["batch"])
    states = [b.input(randn(1, 1, 1), name, [*[count, "batch"][::order], size]) for name in "hc"[: 1 + lstm]]
    weights = [b.input(w) if fed_weights else w for w in weights]
    peepholes = [randn(count, 3 * size) / 2] * lstm
    outputs = b.node(
        op_type, x, *weights, lengths, *states, *peepholes, outputs=2 + lstm, hidden_size=size, **attrs
    )

    def feeds(time, lengths):
        found = {"x": randn(time, len(lengths), 5), "lengths": np.int32(lengths)}
        return (
            b.feeds
            | found
            | {name: randn(count, len(lengths), size) / (n + 1) for n, name in enumerate(states)}
        )

    return b.model(*outputs), feeds


def assert_close(results, expected):
    for got, want in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [
        ("LSTM", {"direction": "bidirectional", "opset": 7}),
        ("LSTM", {"direction": "reverse", "input_forget": 1, "clip": 0.7, "fed_weights": True}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Softsign", "Elu"],
                "activation_alpha": [0.3, 0.8],
                "activation_beta": [0.4],
            },
        ),
        ("GRU", {"direction": "bidirectional", "clip": 0.9, "opset": 22}),
        (
            "GRU",
            {
                "linear_before_reset": 1,
                "activations": ["Sigmoid", "ScaledTanh"],
                "activation_alpha": [0.9],
                "activation_beta": [1.3],
            },
        ),
        ("RNN", {"direction": "bidirectional", "activations": ["Relu", "Softplus"], "clip": 2.0}),
        ("RNN", {"activations": ["Affine"], "activation_alpha": [0.5], "activation_beta": [0.1]}),
    ],
)
def test_one_compiled_layer_matches_onnx_runtime_at_any_length_and_batch(op_type, attrs):
    model, feeds = layer(op_type, **attrs)
    compiled = tw.compile(model)
    for given in (feeds(7, [7, 1, 4, 0, 6]), feeds(1, [1]), feeds(9, [3, 5])):
        assert_close(compiled.run(given), run_onnxruntime(model, given))


def test_layout_1_has_the_batch_first_in_every_input_and_output():
    (plain, feeds), (batch_first, _) = (layer("LSTM", direction="bidirectional", layout=n) for n in (0, 1))
    given = feeds(4, [4, 2, 3])
    y, h, c = run_onnxruntime(plain, given)
    results = tw.compile(batch_first).run(
        {k: v.swapaxes(0, 1) if v.ndim > 1 else v for k, v in given.items()}
    )
    assert_close(results, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_a_bidirectional_lstm_orders_its_gates_and_stores_the_reverse_pass_by_input_time():
    x, w, r = randn(5, 2, 3), randn(2, 16, 3), randn(2, 16, 4)
    y, h, c = np.zeros((5, 2, 2, 4)), np.zeros((2, 2, 4)), np.zeros((2, 2, 4))
    for d, times in enumerate((range(5), range(4, -1, -1))):
        for t in times:
            *gates, new = np.split(x[t] @ w[d].T + h[d] @ r[d].T, 4, axis=1)
            admit, show, keep = 1 / (1 + np.exp(-np.array(gates)))
            c[d] = keep * c[d] + admit * np.tanh(new)
            y[t, d] = h[d] = show * np.tanh(c[d])
    b = Builder()
    model = b.model(*b.node("LSTM", b.input(x), w, r, outputs=3, direction="bidirectional"))
    assert_close(tw.compile(model).run(b.feeds), [v.astype(np.float32) for v in (y, h, c)])


def test_a_length_beyond_the_sequence_is_named():
    model, feeds = layer("RNN")
    with pytest.raises(tw.InputError, match=r"RNN.*length is out of range"):
        tw.compile(model).run(feeds(3, [2, 4]))


def test_an_unknown_activation_is_refused():
    with pytest.raises(tw.UnsupportedError, match="activation 'Gelu'"):
        tw.compile(layer("RNN", activations=["Gelu"])[0])
