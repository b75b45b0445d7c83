"""The report says what is true of a model, says what is missing, and shows well in a browser."""

import html
import re
import sys
from dataclasses import replace

import browser
import numpy as np
import onnx
import pytest
from host_targets import FOREIGN
from onnx_builder import Builder, parsed, randn
from small_models import classifier, decoder, embedding, running_sums

from tilewright.cli import main
from tilewright.options import Options
from tilewright.report import page
from tilewright.report.charts import Costs, curves_of, memory_of, overall
from tilewright.report.findings import examine
from tilewright.report.plots import Axis
from tilewright.select.records import Record, by_task
from tilewright.target import parse_target
from tilewright.tuning.record_files import append_records

ODD = "</pre></title><script>document.title='ran'</script><img src=x>\"'&amp;{{7*7}}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def findings():
    return examine(classifier()[0], parse_target("cpu", 1), Options(), {}, print)


def record_of(task, choices, **fields):
    return Record(task.key, task.target.device, task.target.threads, choices, **fields)


def report(model, *flags, name="net.onnx"):
    onnx.save(model, name)
    assert main(["report", name, "--threads", "1", "-o", "page.html", *flags]) == 0
    with open("page.html", encoding="utf-8") as file:
        return file.read()


def words(source):
    return " ".join(html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", source)).split())


def history(task):
    """Four trials, the default's first. The quickest was never checked, so it does not count."""
    results = [(4e-3, True), (1e-3, False), (None, False), (2e-3, True)]
    return [
        record_of(task, candidate.choices, seconds=s, checked=ok, failure=None if s else "crash")
        for candidate, (s, ok) in zip(task.candidates, results)
    ]


def test_kernels_have_their_work_and_a_time(findings):
    (conv,) = [k for k in findings.kernels if k.kind == "conv"]
    direct = 2 * 16 * 16 * 9 * 12 * 12
    assert direct / 6 < conv.operations < 2 * direct  # Winograd's algorithm does fewer
    assert conv.spec.operators[-1] == "relu"
    assert all(k.seconds > 0 and k.least > 0 for k in findings.kernels)
    assert "No tuning records were given" in words(page.render(findings, "net"))


def test_the_memory_picture_is_the_programs_arena_and_nothing_in_it_overlaps(findings):
    memory = memory_of(findings, Costs.of(findings.kernels).colours)
    assert 0 <= findings.program.arena_bytes - memory.planned < 64
    assert 16 * 12 * 12 * 4 <= memory.peak <= memory.planned <= memory.unshared
    boxes = memory.plot.marks
    for a, b in ((a, b) for n, a in enumerate(boxes) for b in boxes[:n]):
        together = a.x < b.x + b.width and b.x < a.x + a.width
        assert not together or min(a.y + a.height, b.y + b.height) <= max(a.y, b.y) + 1e-9


def test_a_curve_follows_only_checked_records(findings):
    records = by_task(history(findings.tasks[0]))
    (curve,) = curves_of(findings.tasks, records)
    assert (curve.untuned, curve.now, curve.trials, curve.failures) == (4e-3, 2e-3, 4, 1)
    assert curve.plot.lines[0].points[:3] == [(1, 4), (4, 4), (4, 2)]
    assert overall([curve]).lines[0].points[-1] == pytest.approx((4, 2))


def test_a_verdict_for_the_default_or_a_pruned_file_shows_no_gain(findings):
    default, *_, winner = trials = history(task := findings.tasks[0])
    verdict = winner.overruled_by(record_of(task, default.choices))

    def said(*records):
        return words(page.render(replace(findings, records=by_task(records)), "net", "r.jsonl"))

    assert "went from 4 ms to 4 ms" in said(*trials, verdict)
    assert "came to 2 ms" in said(replace(trials[1], seconds=9e-3, checked=True), winner)
    assert "follows a verdict, and has no trial" in said(verdict)


def test_records_show_as_curves_and_tasks_without_any_say_why(findings):
    append_records("r.jsonl", history(findings.tasks[0]))
    text = words(report(classifier()[0], "--tuning-records", "r.jsonl"))
    assert "Tuned 1 of 4" in text and "4 ms to 2 ms in 4 trials, 1 failed" in text
    assert text.count("never tuned at these shapes") == 3 and text.count("From a record") == 1


def test_records_for_another_machine_are_named_as_such(findings):
    append_records("r.jsonl", [replace(x, device="x86_64/far/sse") for x in history(findings.tasks[0])])
    with pytest.warns(UserWarning, match="untuned"):
        found = examine(classifier()[0], findings.device, Options(records="r.jsonl"), {}, print)
    text = words(page.render(found, "net", "r.jsonl"))
    assert "None of the records applies" in text and "x86_64/far/sse" in text


@pytest.mark.parametrize(("target", "source"), [(FOREIGN, "Source (LLVM IR)"), ("metal", "kernel void")])
def test_a_target_that_cannot_run_here_gets_all_but_the_times(target, source, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "Metal", None)
    text = words(report(classifier()[0], "--target", target))
    assert "The model was not run" in text and "A roofline needs times" in text
    assert "Where the work is" in text and "Each box is an intermediate" in text and source in text
    assert "the page has no times" in capsys.readouterr().err


@pytest.mark.slow
def test_a_gpu_is_timed_but_has_no_roofline():
    text = words(report(classifier()[0], "--target", "opencl"))
    assert "by the device's clock" in text and "The limits of a GPU are not measured" in text


@pytest.mark.slow
def test_dynamic_shapes_are_stated_and_inputs_fix_them():
    assert "batch = 1, length = 128, past = 0." in words(report(decoder()))
    np.savez("in.npz", rows=randn(5, 3))
    text = words(report(running_sums(), "-i", "in.npz"))
    assert "rows float32[5, 3]" in text and "made up" not in text and "dynamic shapes" not in text


def test_an_input_that_sets_a_rank_must_be_given(capsys):
    b = Builder()
    model = b.model(b.node("Squeeze", b.node("Relu", b.input(randn(1, 4, 1))), b.input([0], "axes")))
    onnx.save(model, "net.onnx")
    assert main(["report", "net.onnx"]) == 1 and '--input-values "axes:..."' in capsys.readouterr().err
    assert "Time in kernels" in words(report(model, "--input-values", "axes:[2]"))
    np.savez("in.npz", axes=[0])
    assert "compiled for exactly the inputs below" in words(report(model, "-i", "in.npz"))


def test_a_run_that_fails_gives_its_reason():
    np.savez("in.npz", ids=[0, 1, 99])
    assert re.search(r"The model was not run.{0,80}lookup", words(report(embedding()[0], "-i", "in.npz")))


def test_a_join_that_needs_no_kernel_says_so():
    b = Builder()
    x = b.input(randn(1, 16, 8, 8))
    joined = b.node("Concat", *(b.node("Conv", x, randn(16, 16, 1, 1)) for _ in range(2)), axis=1)
    assert words(report(b.model(b.node("Conv", joined, randn(16, 32, 1, 1))))).count("never called") == 1


def test_a_model_that_computes_nothing_has_a_page():
    b = Builder()
    text = words(report(b.model(b.node("Identity", b.input(np.zeros((0, 3), "float32"))))))
    assert "There is nothing to tune" in text and "The model has no intermediates" in text


def test_listings_stop_at_the_budget_and_say_where_the_rest_is(findings, monkeypatch):
    whole = page.render(findings, "net")
    monkeypatch.setattr(page, "LISTED_BYTES", 0)
    small = page.render(findings, "net")
    assert "inspect --show llvm" in small and "inspect --show" not in whole
    assert small.count("<pre>") * 3 == whole.count("<pre>") == 3 * len(findings.kernels)


def test_the_model_is_never_overwritten(capsys):
    onnx.save(classifier()[0], "net.onnx")
    assert main(["report", "net.onnx", "-o", "net.onnx"]) == 1
    assert "would destroy an input" in capsys.readouterr().err


def test_axes_end_at_round_numbers():
    assert Axis.linear("", 17.7).ticks == (0, 5, 10, 15, 20)
    assert Axis.linear("", 2, whole=True).ticks == (0, 1, 2)
    assert (axis := Axis.log("", [1, 100])).ticks == (1, 3, 10, 30, 100) and axis.place(10) == 50


LOOK = """(d, w) => {
    const link = d.querySelector("#time a[href]").getAttribute("href"), kernel = d.querySelector(link);
    const hidden = !kernel.checkVisibility();
    w.location.hash = link;
    const revealed = hidden && kernel.checkVisibility();
    d.querySelectorAll("details").forEach(x => x.open = true);
    const inside = (a, b) => a.left >= b.left - 9 && a.right <= b.right + 9 && a.bottom <= b.bottom + 9;
    const box = x => x.getBoundingClientRect();
    return {
        title: d.title,
        text: d.body.innerText,
        revealed,
        foreign: d.querySelectorAll("script, img, link, iframe, [src], [href]:not([href^='#'])").length,
        dead: [...d.querySelectorAll("[href]")].filter(a => !d.querySelector(a.getAttribute("href"))).length,
        spill: d.documentElement.scrollWidth - d.documentElement.clientWidth,
        marks: [...d.querySelectorAll(".plot")].map(x => x.querySelectorAll("rect, circle").length),
        strays: [...d.querySelectorAll("rect, circle")]
            .filter(x => !inside(box(x), box(x.closest("figure")))).length,
        label: Math.min(...[...d.querySelectorAll("svg text")].map(x => box(x).height)),
        background: w.getComputedStyle(d.body).backgroundColor,
    };
}"""


@pytest.mark.slow
@pytest.mark.parametrize("dark", [False, True])
def test_in_a_browser_it_fits_any_screen_and_names_stay_text(tmp_path, dark):
    b = Builder()
    x = b.input(randn(8, 64), ODD, [ODD + "rows", 64])
    hidden = b.node("Relu", b.node("MatMul", x, randn(64, 64)), name=ODD + "hidden")
    report(b.model(b.node("MatMul", hidden, randn(64, 32))), name='<b>é & "x".onnx')
    for seen in browser.ask(tmp_path / "page.html", LOOK, widths=(340, 1200), dark=dark):
        assert seen["title"].startswith('<b>é & "x".onnx')
        assert all(ODD + ending in seen["text"] for ending in (" float32", "rows = 1", "hidden"))
        assert (seen["foreign"], seen["dead"], seen["spill"], seen["strays"]) == (0, 0, 0, 0)
        assert seen["revealed"] and seen["marks"][:2] == [2, 2] and seen["label"] >= 11
        assert seen["background"] == ("rgb(20, 23, 28)" if dark else "rgb(255, 255, 255)")


@pytest.mark.slow
def test_cheaper_arithmetic_is_shown_as_speed_against_error_and_layer_by_layer():
    model = parsed(
        "g (float[64, 256] x) => (y) { h = MatMul(x, v)  y = MatMul(h, w) }",
        v=randn(256, 256),
        w=randn(256, 32) * np.float32(1e30),
    )
    source = report(model, "--precision", "float16")
    assert "Layers: 1 in float16, 1 in float32" in words(source) and "Speed against error" in source
    errors = dict(re.findall(r"<title>(\w+)[^<:]*: (\d\.\de-\d\d)</title>", source))
    assert 1e-5 < float(errors["float16"]) < float(errors["bfloat16"]) < 1e-2
    assert 'id="arithmetic"' not in report(model)
