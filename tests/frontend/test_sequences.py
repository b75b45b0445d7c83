"""Sequences and optionals whose lengths and shapes only a run knows."""

import pickle

import numpy as np
import onnx
import pytest
from onnx_builder import assert_same, check_runs, parsed, poisoned, randn

import tilewright as tw
from tilewright.cli import main
from tilewright.frontend.onnx import import_model
from tilewright.runtime import engine_of

NUMBERS = {"zero": 0, "one": 1, "last": -1, "first": [0], "yes": True}


def repeat_interleave(axis):
    """As PyTorch exports it."""
    return parsed(
        f"""g (float[a, b] x, int64[n] counts) => (float[c, d] y) {{
          shape = Shape(counts)
          n = Gather(shape, zero)
          ones = ConstantOfShape<value = int64[1] {{1}}>(shape)
          slices = SplitToSequence<axis = {axis}>(x, ones)
          times = SplitToSequence(counts, ones)
          none = SequenceEmpty()
          parts = Loop(n, yes, none) <body = b (int64 i, bool go, seq(float[]) so_far)
              => (bool again, seq(float[]) more) {{
            slice = SequenceAt(slices, i)
            count = SequenceAt(times, i)
            target = Concat<axis = 0>({"single, count" if axis else "count, single"})
            part = Expand(slice, target)
            more = SequenceInsert(so_far, part)
            again = Identity(go)
          }}>
          y = ConcatFromSequence<axis = {axis}>(parts)
        }}""",
        single=[1],
        **NUMBERS,
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_one_program_repeats_slices_at_any_length(axis):
    model, rng = poisoned(repeat_interleave(axis)), np.random.default_rng(0)
    for n in (1, 5, 2000, 3):
        x, counts = randn(*np.roll([n, 3], axis)), rng.integers(0, 4, n)
        assert_same(model.run({"x": x, "counts": counts})["y"], np.repeat(x, counts, axis))


@pytest.mark.parametrize("n", [7, 100])
def test_a_known_count_of_trips_may_be_unrolled_or_not(n):
    x, counts = randn(n, 3), np.arange(n) % 3
    model = poisoned(repeat_interleave(0), {"x": x.shape, "counts": counts.shape})
    assert_same(model.run({"x": x, "counts": counts})["y"], np.repeat(x, counts, 0))


KEEP_POSITIVE = """g (float[n, 3] x) => (seq(float[3]) kept, int64 count) {
  rows = SplitToSequence<keepdims = 0>(x)
  n = SequenceLength(rows)
  none = SequenceEmpty()
  kept = Loop(n, yes, none) <body = b (int64 i, bool go, seq(float[]) so_far)
      => (bool again, seq(float[]) more) {
    row = SequenceAt(rows, i)
    total = ReduceSum<keepdims = 0>(row)
    good = Greater(total, nought)
    more = If(good) <then_branch = t () => (seq(float[]) a) { a = SequenceInsert(so_far, row) },
                     else_branch = e () => (seq(float[]) b) { b = Identity(so_far) }>
    again = Identity(go)
  }>
  count = SequenceLength(kept)
}"""


def test_a_loop_appends_in_place_even_under_a_condition():
    model = parsed(KEEP_POSITIVE, nought=0.0, **NUMBERS)
    check_runs(model, *({"x": x} for x in (randn(9, 3), -abs(randn(2, 3)), randn(300, 3))))
    (loop,) = import_model(model).regions
    assert loop.appended == {0, 1}


def test_a_loop_reads_what_it_has_appended_and_stops_by_it():
    model = parsed(
        """g (float[2] x, float limit) => (float[n, 2] y) {
          start = SequenceConstruct(x)
          all = Loop(most, yes, start) <body = b (int64 i, bool go, seq(float[]) s)
              => (bool again, seq(float[]) more) {
            before = SequenceAt(s, last)
            next = Add(before, x)
            more = SequenceInsert(s, next)
            top = ReduceMax<keepdims = 0>(next)
            again = Less(top, limit)
          }>
          y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
        }""",
        most=5000,
        **NUMBERS,
    )
    check_runs(model, *({"x": np.float32([1, 0.5]), "limit": np.array(n, "f")} for n in (0, 7, 1500)))


@pytest.mark.parametrize("seed", range(6))
def test_edits_at_positions_that_are_fed_match_onnx_runtime(seed):
    rng, lines, count = np.random.default_rng(seed), [], 2
    for k in range(4):
        position = rng.choice([f", p{k}", f", p{k}", "", ", zero", ", last"])
        if count > 1 and rng.random() < 0.4:
            lines.append(f"s{k + 1} = SequenceErase(s{k}{position})")
            count -= 1
        else:
            lines.append(f"s{k + 1} = SequenceInsert(s{k}, {rng.choice(['x', 'v'])}{position})")
            count += 1
    model = parsed(
        f"""g (seq(float[?, 2]) s0, float[n, 2] x, float[3] v, int64 p0, int64 p1, int64 p2, int64 p3,
               int64 q) => (seq(float[]) s4, float[] picked) {{
              {" ".join(lines)} picked = SequenceAt(s4, q) }}""",
        **NUMBERS,
    )
    model.graph.output[1].type.tensor_type.ClearField("shape")

    def feeds(length):
        positions = {
            name: np.array(rng.integers(1 - length, length - 1)) for name in ("p0", "p1", "p2", "p3", "q")
        }
        return {"s0": [randn(k, 2) for k in range(length)], "x": randn(4, 2), "v": randn(3), **positions}

    check_runs(model, *(feeds(length) for length in (2, 3, 5, 5, 6)))


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (1, 0), (-1, 0), (0, 1), (2, 1), (-1, 1)])
def test_a_sequence_that_is_fed_is_joined_along_any_axis(axis, new_axis):
    model = parsed(
        "g (seq(float[?, ?, ?]) s) => (float[] y)"
        f"{{ y = ConcatFromSequence<axis = {axis}, new_axis = {new_axis}>(s) }}"
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    shapes = [[2, 3, 4] for _ in range(3)]
    for k, shape in enumerate(shapes * (not new_axis)):
        shape[axis] = 2 * k
    compiled = check_runs(
        model, {"s": [randn(*x) + k for k, x in enumerate(shapes)]}, {"s": [randn(1, 2, 3)]}
    )
    with pytest.raises(tw.InputError, match="shapes that cannot be joined"):
        compiled.run({"s": [randn(2, 3, 4), randn(3, 4, 5)]})
    with pytest.raises(tw.InputError, match="the sequence is empty"):
        compiled.run({"s": []})


@pytest.mark.parametrize("axis", [0, 1])
def test_a_tensor_is_split_by_sizes_that_are_fed(axis):
    model = parsed(
        f"""g (float[a, b] x, int64 each, int64[k] sizes) => (seq(float[]) even, seq(float[]) listed) {{
          even = SplitToSequence<axis = {axis}>(x, each)
          listed = SplitToSequence<axis = {axis}>(x, sizes)
        }}"""
    )
    feeds = [
        {"x": randn(7, 7), "each": np.array(n), "sizes": np.array(s)} for n, s in ((3, [2, 0, 5]), (9, [7]))
    ]
    compiled = check_runs(model, *feeds)
    with pytest.raises(tw.InputError, match="do not add up"):
        compiled.run(feeds[0] | {"sizes": np.array([3, 3])})


@pytest.mark.parametrize("dims", ["n, 3", "4, 3"])
def test_unbind_drops_its_axis_as_pytorch_exports_it(dims):
    text = f"g (float[{dims}] x) => (seq(float[3]) y) {{ y = SplitToSequence<keepdims = 0>(x, one) }}"
    check_runs(parsed(text, one=1), {"x": randn(4, 3)})


MAPPED = """g (seq(float[?]) s, optional(float[1]) gain) => (seq(float[?]) y) {
  has = OptionalHasElement(gain)
  factor = If(has) <then_branch = t () => (float[1] a) { a = OptionalGetElement(gain) },
                    else_branch = e () => (float[1] b) { b = Identity(two) }>
  y = SequenceMap(s, factor) <body = m (float[?] x, float[1] f) => (float[?] z) { z = Mul(x, f) }>
}"""


def test_sequences_and_optionals_are_inputs_and_outputs_of_a_saved_model(tmp_path):
    tw.compile(parsed(MAPPED, two=[2.0])).save(tmp_path / "m.tw")
    model, s = pickle.loads(pickle.dumps(tw.load(tmp_path / "m.tw"))), [randn(3), randn(0), randn(70)]
    assert [(x.name, x.kind) for x in (*model.inputs, *model.outputs)] == [
        ("s", "sequence"),
        ("gain", "optional"),
        ("y", "sequence"),
    ]
    for gain, factor in (({}, 2), ({"gain": None}, 2), ({"gain": [3.0]}, 3)):
        assert_same(model.run({"s": s, **gain})["y"], [x * factor for x in s])
    assert model.run({"s": []}) == {"y": []}
    with pytest.raises(tw.InputError, match=r"input 's\[1\]' has shape \[2, 2\]"):
        model.run({"s": [randn(3), randn(2, 2)]})
    with pytest.raises(tw.InputError, match=r"is a sequence\. Give a list of arrays"):
        model.run({"s": 1.0})


@pytest.mark.parametrize("table", [[[1, 2], [1, 3]], [[1, 5], [1, -1]], [[2, 4]], [[-1, 4]]])
def test_a_table_that_does_not_describe_its_data_fails_the_run(table):
    """As a caller in C might give it."""
    engine = engine_of(poisoned(parsed("g (seq(float[?]) s) => (int64 n) { n = SequenceLength(s) }")))
    assert "does not describe" in engine._execute([randn(4), np.array(table)], [4, len(table)], None, None)


def test_an_optional_output_is_none_in_some_runs():
    model = parsed(
        """g (bool c, float[n] x) => (optional(float[n]) y) {
          y = If(c) <then_branch = t () => (optional(float[n]) a) { a = Optional(x) },
                     else_branch = e () => (optional(float[n]) b) { b = Optional<type = float[n]>() }>
        }"""
    )
    check_runs(model, *({"c": np.array(c), "x": randn(3)} for c in (True, False)))


def test_a_position_outside_a_sequence_names_the_node():
    model = poisoned(parsed("g (seq(float[2]) s, int64 p) => (float[2] y) { y = SequenceAt(s, p) }"))
    for p in (2, -3, 2**62):
        with pytest.raises(tw.InputError, match=r"SequenceAt.*has no position"):
            model.run({"s": [randn(2), randn(2)], "p": p})
    assert_same(model.run({"s": [randn(2), -randn(2)], "p": -1})["y"], -randn(2))


@pytest.mark.slow
def test_sequences_run_on_a_gpu():
    check_runs(
        parsed(KEEP_POSITIVE, nought=0.0, **NUMBERS), {"x": randn(9, 3)}, {"x": randn(2, 3)}, target="opencl"
    )
    x, counts = randn(3, 4), np.array([2, 0, 1, 3])
    y = poisoned(repeat_interleave(1), target="opencl").run({"x": x, "counts": counts})["y"]
    assert_same(y, np.repeat(x, counts, 1))


def test_the_command_line_lists_a_sequence_along_a_first_axis(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(MAPPED, two=[2.0]), "m.onnx")
    np.savez("in.npz", s=randn(2, 5), gain=np.float32([3]))
    assert main(["run", "m.onnx", "-i", "in.npz", "-o", "out.npz"]) == 0
    with np.load("out.npz") as outputs:
        assert_same([outputs[f"output_0_{k}"] for k in range(2)], list(3 * randn(2, 5)))


def appending(trips, inputs, nodes, before="", again="again = Identity(go)", after="y = Identity(parts)"):
    return f"""g ({inputs}) => ({"seq(float[?])" if "Identity" in after else "float[?, ?, ?]"} y) {{
      {before} parts = Loop({trips}, yes, none) <body = b (int64 i, bool go, seq(float[?]) so_far)
        => (bool again, seq(float[?]) more) {{ {nodes} more = SequenceInsert(so_far, part) {again} }}>
      {after} }}"""


def test_a_loop_over_an_empty_sequence_does_not_convert_its_body():
    before = "none = SequenceEmpty() rows = SplitToSequence<keepdims = 0>(x) n = SequenceLength(rows)"
    model = parsed(appending("n", "float[0, 2] x", "part = SequenceAt(rows, i)", before), **NUMBERS)
    check_runs(model, {"x": randn(0, 2)})


def test_a_short_loop_may_come_to_depend_on_data_after_its_first_trip():
    again = """top = ReduceMax<keepdims = 0>(part) is_first = Equal(i, zero)
      again = If(is_first) <then_branch = t () => (bool p) { p = Identity(go) },
                            else_branch = e () => (bool q) { q = Greater(top, half) }>"""
    text = appending("three", "float[3, 70] x", "part = Gather(x, i)", "none = SequenceEmpty()", again)
    model = parsed(text, three=3, half=0.5, **NUMBERS)
    check_runs(model, *({"x": np.full((3, 70), n, "f")} for n in (0, 1)))


def test_a_list_that_a_loop_builds_can_be_a_shape():
    after = "shape = ConcatFromSequence<axis = 0, new_axis = 1>(parts) y = Reshape(x, shape)"
    text = appending(
        "k", "float[8] x, int64 k", "part = Add(one, one)", "none = SequenceEmpty<dtype = 7>()", after=after
    )
    model = parsed(text.replace("seq(float[?])", "seq(int64)"), **NUMBERS)
    assert tw.compile(model).run({"x": randn(8), "k": np.array(3)})["y"].shape == (2, 2, 2)


def test_a_loop_whose_trips_need_what_earlier_ones_made_is_unrolled():
    model = parsed(
        """g (float[2, 3] x) => (float[?, ?] y) {
          y, unused = Loop(two, yes, x, first) <body = b (int64 i, bool go, float[?, ?] a, int64[1] axis)
            => (bool again, float[?, ?] summed, int64[1] next) {
              summed = ReduceSum(a, axis) next = Add(axis, one) again = Identity(go) }> }""",
        two=2,
        **NUMBERS,
    )
    check_runs(model, {"x": randn(2, 3)})
