import ctypes
import sys
import threading
import time

import llvmlite.binding as llvm
import numpy as np
import pytest
from runtime.programs import PRELUDE, run_alone

from tilewright.errors import InputError, UnsupportedError
from tilewright.runtime import available_threads, pool
from tilewright.runtime.host import host_triple
from tilewright.runtime.link import Library, compile_unoptimised

Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
ParallelFor = ctypes.CFUNCTYPE(None, ctypes.c_void_p, Task, ctypes.c_void_p, ctypes.c_int64)

# Plain adds, so an index that is run twice, skipped or run after its region's end shows in the sums.
STRESS = """
define internal void @bump(ptr %counts, i64 %begin, i64 %end, i64 %thread) {
entry:
  br label %loop
loop:
  %i = phi i64 [%begin, %entry], [%next, %loop]
  %slot = getelementptr i64, ptr %counts, i64 %i
  %old = load i64, ptr %slot
  %new = add i64 %old, 1
  store i64 %new, ptr %slot
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}
define void @stress(ptr %context, ptr %counts, i64 %regions) {
entry:
  br label %loop
loop:
  %region = phi i64 [0, %entry], [%next, %loop]
  %count = urem i64 %region, 200
  call void @parallel(ptr %context, ptr @bump, ptr %counts, i64 %count)
  %next = add i64 %region, 1
  %more = icmp slt i64 %next, %regions
  br i1 %more, label %loop, label %done
done:
  ret void
}
"""


def parallel_for(workers, count, task):
    callback = Task(lambda _, begin, end, thread: task(begin, end, thread))
    ParallelFor(workers.parallel_for)(workers.address, callback, None, count)


def ranges(workers, count):
    seen = []
    parallel_for(workers, count, lambda *call: seen.append(call))
    return sorted(seen)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_ranges_cover_the_count_exactly_once(threads):
    workers = pool.ThreadPool(threads)
    for count in (-5, 0, 1, 2, 3, 7, 8, 97, 1000, 2**40 + 1):
        seen = ranges(workers, count)
        edges = [0, *(end for _, end, _ in seen)]
        assert [begin for begin, _, _ in seen] == edges[:-1]
        assert edges[-1] == max(count, 0)
        assert all(begin < end and 0 <= thread < threads for begin, end, thread in seen)


@pytest.mark.parametrize(("threads", "callers"), [(2, 1), (5, 1), (2, 3)])
def test_many_short_regions_lose_no_work(threads, callers):
    workers = pool.ThreadPool(threads)
    library = Library([compile_unoptimised(PRELUDE + STRESS, host_triple())], ["stress"])
    stress = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, ctypes.c_int64)(library.address("stress"))
    context = (ctypes.c_void_p * 4)(workers.parallel_for, workers.address)
    counts = np.zeros((callers, 200), np.int64)
    running = [threading.Thread(target=stress, args=(context, row.ctypes.data, 200_000)) for row in counts]
    for thread in running:
        thread.start()
    for thread in running:
        thread.join()
    assert (counts == 1000 * np.arange(199, -1, -1)).all()


def test_sleeping_workers_wake_and_start_on_their_own_shares():
    workers, meeting, first = pool.ThreadPool(3), threading.Barrier(3, timeout=60), {}

    def task(begin, end, thread):
        if thread not in first:
            first[thread] = begin
            meeting.wait()

    for _ in range(3):
        first.clear()
        parallel_for(workers, 300, task)
        assert first == {0: 0, 1: 100, 2: 200}
        time.sleep(0.02)


def test_a_stuck_thread_has_its_share_stolen():
    done, rest_done = [], threading.Event()

    def task(begin, end, thread):
        if begin == 0:
            rest_done.wait(60)
        done.append(begin)
        if len(done) == 15:
            rest_done.set()

    parallel_for(pool.ThreadPool(2), 16, task)
    assert done[-1] == 0


def test_a_busy_pool_leaves_the_range_to_its_caller():
    workers, entered, release = pool.ThreadPool(2), threading.Event(), threading.Event()
    holder = threading.Thread(
        target=parallel_for, args=(workers, 2, lambda *_: (entered.set(), release.wait(60)))
    )
    holder.start()
    entered.wait(60)
    seen = ranges(workers, 100)
    release.set()
    holder.join()
    assert seen == [(0, 100, 0)]


def test_pools_are_shared_and_capped():
    assert pool.shared_pool(10_000) is pool.shared_pool(available_threads())
    assert pool.shared_pool(10_000).threads == available_threads()


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(InputError, match="threads must be"):
        pool.shared_pool(threads)


@pytest.mark.parametrize(
    ("architecture", "triple"),
    [
        ("x86_64", "x86_64-apple-darwin"),
        ("aarch64", "arm64-apple-darwin"),
        ("aarch64", "aarch64-unknown-linux"),
        ("x86_64", "x86_64-pc-windows-gnu"),
    ],
)
def test_the_pool_compiles_for_other_platforms(architecture, triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    assert machine.emit_object(llvm.parse_assembly(pool.pool_source(architecture, pool.platform(triple)[1])))


def test_windows_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(pool, "host_triple", lambda: "x86_64-pc-windows-msvc")
    with pytest.raises(UnsupportedError, match="WSL"):
        pool._Code()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_workers_end_with_the_last_model():
    run_alone("""
        import os, time
        from runtime.programs import check, triple_it
        from tilewright.runtime import Model, available_threads

        def threads():
            return set(os.listdir("/proc/self/task"))

        before = threads()
        first, second = Model(triple_it().engine(2)), Model(triple_it().engine(2))
        check(first), check(second)
        del first
        assert len(threads() - before) == min(2, available_threads()) - 1
        del second
        while threads() - before:  # a joined thread leaves /proc a moment later
            time.sleep(0.001)
    """)


def test_forks_and_exit_are_clean_while_other_threads_run_and_link():
    run_alone("""
        import os, signal, threading
        from runtime.programs import check, triple_it
        from tilewright.runtime import Model, pool

        models = [Model(triple_it().engine(2))]

        def forever(action):
            while True:
                action()

        for action in (lambda: check(models[0], 1), lambda: Model(triple_it().engine(2))):
            threading.Thread(target=forever, args=(action,), daemon=True).start()
        for seed in range(2, 14):
            with pool._lock:
                child = os.fork()
            if child == 0:
                signal.alarm(60)
                if seed % 2:
                    check(models[0], seed)
                    check(Model(triple_it().engine(2)), seed)
                    if os.path.exists("/proc/self/task"):
                        assert len(os.listdir("/proc/self/task")) == pool.shared_pool(2).threads
                models.clear()
                os._exit(0)
            check(models[0], seed + 100)
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_child_can_drop_a_pool_that_it_never_used():
    run_alone("""
        import os, signal
        from runtime.programs import check, triple_it
        from tilewright.runtime import Model

        model = Model(triple_it().engine(2))
        check(model)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            check(model)
        else:
            signal.alarm(60)
            del model
    """)
