"""What only measuring decides: refinements of a schedule, the graph passes' choices, and other threads."""

import itertools
import json
import pickle
from dataclasses import replace
from functools import partial

import pytest
from compiling import tasks_of
from host_targets import TARGETS
from onnx_builder import parsed, randn
from small_models import assert_right

import tilewright as tw
from tilewright.backends import backend_of
from tilewright.compiler import Compilation, run_passes
from tilewright.driver import compilation_of
from tilewright.frontend import open_model
from tilewright.ir.choose import Chooser
from tilewright.options import Options
from tilewright.runtime import Model
from tilewright.select.records import Record, by_task
from tilewright.target import parse_target
from tilewright.tuning.cost_model import CostModel
from tilewright.tuning.passes import PassesTuner
from tilewright.tuning.runner import TrialFailure
from tilewright.tuning.search import Search
from tilewright.tuning.timing import RunModels, Timing, timer_for

DENSE = parsed("g (float[61, 70] x) => (y) { y = MatMul(x, w) }", w=randn(70, 150)), {"x": randn(61, 70)}
CPU = parse_target("cpu", 2)


def bottleneck(sizes="1, 16, 32, 32"):
    return parsed(
        f"""g (float[{sizes}] x) => (y) {{
            a = Conv(x, u)  b = Conv<group = 40, pads = [1, 1, 1, 1]>(a, v)  c = Conv(b, w)
            p = Conv<pads = [1, 1, 1, 1]>(c, z)  q = Concat<axis = 1>(p, c)
            y = MaxPool<kernel_shape = [2, 2]>(q) }}""",
        u=randn(40, 16, 1, 1),
        v=randn(40, 1, 3, 3),
        w=randn(32, 40, 1, 1),
        z=randn(24, 32, 3, 3),
    )


IMAGE = {"x": randn(1, 16, 32, 32)}
ATTENTION = parsed(
    "g (float[2, 9, 9] x) => (y) { t = Neg(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x) }"
)


def trial(task, choices, seconds, **fields):
    where = {"device": task.target.device, "threads": task.target.threads, **fields}
    return Record(task.key, choices=choices, seconds=seconds, checked=True, **where)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_each_refinement_changes_the_code_and_not_the_answer(target):
    compilation = compilation_of(DENSE[0], parse_target(target, 2), Options(winograd=False))
    (task,) = compilation.tasks
    point = next(x.choices for x in task.candidates if x.choices["block"] == 1 and x.choices["vectors"] == 1)
    offered = task.refinements(point)
    assert offered.keys() == {"unroll", "prefetch", "order", "lanes"}
    changes = [{}, *({name: x} for name, options in offered.items() for x in options)]
    changes.append({name: options[0] for name, options in offered.items()})
    programs = [compilation.build({task: {**point, **change}}) for change in changes]
    assert len({program.objects for program in programs}) == len(changes)
    for program in programs:
        assert_right(Model(program.engine()), *DENSE)


def test_the_search_tries_refinements_of_the_best_and_resumes_from_one():
    (task,) = tasks_of(DENSE[0], CPU, Options(winograd=False))
    default = task.candidates[0].choices
    records = [trial(task, x.choices, 1 if x.choices == default else 2) for x in task.candidates]
    search = Search(task, by_task([*records, trial(task, {**default, "unroll": 2}, 0.5)]), CostModel())
    search.look_ahead()
    assert search.queue and all(default.items() < x.items() and "unroll" in x for x in search.queue)
    assert {**default, "unroll": 2} not in search.queue


def test_a_record_of_other_threads_gives_its_microkernel_unless_the_estimate_objects():
    (task,) = tasks_of(DENSE[0], CPU, Options(winograd=False))
    default = task.candidates[0].choices
    other = next(x.choices for x in task.candidates if x.choices["vectors"] != default["vectors"])
    tuned = trial(task, {**other, "block": 999, "unroll": 2}, 1, threads=1, features={"behind": 0.9})
    assert task.recorded(by_task([tuned])) == {**other, "unroll": 2}
    worst = replace(tuned, choices=task.candidates[-1].choices, features={"behind": -1})
    assert task.recorded(by_task([worst])) is None
    assert task.recorded(by_task([tuned, trial(task, default, 2)])) == default
    assert task.recorded(by_task([replace(tuned, device="x86_64/other/avx2")])) is None
    search = Search(task, by_task([tuned, trial(task, default, 2, threads=3, device="other")]), CostModel())
    search.note(trial(task, default, 2))
    search.look_ahead()
    assert search.queue[0] == {**other, "unroll": 2}


def test_loops_give_the_same_code_after_pickling():
    (task,) = tasks_of(DENSE[0], CPU)
    backend, plan = backend_of(CPU), task.schedule(task.candidates[0].choices).plan
    loops = backend.lower(plan, CPU)
    ours, theirs = (backend.emit(x, 2, CPU, False) for x in (loops, pickle.loads(pickle.dumps(loops))))
    assert ours.source("llvm") == theirs.source("llvm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "feeds", "wanted"),
    [
        *(
            (bottleneck(sizes), IMAGE, {"bands": bands, "channels": channels})
            for sizes, bands, channels in itertools.product(
                ["1, 16, 32, 32", "n, 16, h, w"], [2**15, 0], [32, 0]
            )
        ),
        (ATTENTION, {"x": randn(2, 9, 9)}, {"attention": "apart"}),
    ],
)
def test_every_choice_of_the_passes_gives_the_right_answer(model, feeds, wanted):
    partition = run_passes(open_model(model).to_graph(None, None), CPU, choose=(chooser := Chooser(wanted)))
    assert chooser.taken == wanted
    assert_right(Model(Compilation(partition, CPU).build().engine()), model, feeds)


class FewerKernelsWin:
    device, spoils = CPU, False

    def measure(self, job):
        if isinstance(job, RunModels):
            first, second = job.perform(timer_for(CPU))
            return first, [x + self.spoils for x in second]
        first, second = (len(program.kernels) for program in job.programs)
        return [Timing(first, 1), Timing(second, second / first)]


def tune_passes(path, runner):
    graph = partial(open_model(bottleneck()).to_graph, None, None)
    return PassesTuner(graph, Options(), None, runner, path).tune(float("inf"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:no record")
def test_a_winning_choice_of_the_passes_is_what_compiles_and_is_not_tried_again(tmp_path):
    def kernels(model, **options):
        return len(compilation_of(model, CPU, Options(**options)).partition.groups)

    best, (gained,) = tune_passes(path := tmp_path / "r.jsonl", FewerKernelsWin())
    assert gained.startswith("With bands = 32768, the model took 0.")
    assert kernels(bottleneck(), records=path) == len(best.partition.groups) < kernels(bottleneck())
    assert kernels(bottleneck("2, 16, 32, 32"), records=path) == kernels(bottleneck("2, 16, 32, 32"))
    assert_right(tw.compile(bottleneck(), records=path, threads=2), bottleneck(), IMAGE)
    tune_passes(path, FewerKernelsWin())
    tried = [json.dumps(json.loads(line)["choices"]) for line in path.read_text().splitlines()]
    assert len(tried) == len(set(tried))


@pytest.mark.slow
def test_a_choice_of_the_passes_that_changes_the_answer_is_never_taken(tmp_path):
    runner = FewerKernelsWin()
    runner.spoils = True
    assert tune_passes(path := tmp_path / "r.jsonl", runner)[1] == []
    assert "wrong answer" in path.read_text()


@pytest.mark.slow
def test_a_choice_of_the_passes_that_crashes_is_recorded_and_the_rest_are_tried(tmp_path):
    class SecondCrashes(FewerKernelsWin):
        def measure(self, job):
            if len(job.programs) > 1:
                raise TrialFailure("crash")

    path = tmp_path / "r.jsonl"
    assert tune_passes(path, SecondCrashes())[1] == []
    failures = [json.loads(line)["failure"] for line in path.read_text().splitlines()]
    assert len(failures) > 1 and set(failures) == {"crash"}
