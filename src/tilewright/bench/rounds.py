"""Time several callables fairly on a machine whose speed drifts: in many short, paired rounds."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypedDict

from tilewright.runtime import Model, engine_of


class Times(TypedDict):
    median_ms: float
    min_ms: float
    ratio: float
    rounds_ms: list[float]
    clean_rounds: int
    cores: float
    settled: bool


def settle(limit: float = 2.0, window: float = 0.02) -> bool:
    """Sleep until no thread of this process uses the CPU; False if one still does after limit seconds."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < 0.05 * window:
            return True
    return False


def foreign_cpu() -> float:
    """A running count of the CPU seconds taken by other processes and the hypervisor (Linux; else 0)."""
    if not os.path.exists("/proc/stat"):
        return 0.0
    with open("/proc/stat") as stat:
        user, nice, system, _, _, irq, soft, steal = map(int, stat.readline().split()[1:9])
    return (user + nice + system + irq + soft + steal) / os.sysconf("SC_CLK_TCK") - time.process_time()


def burst(run: Callable[[], object], seconds: float) -> list[float]:
    """Call run back to back for about so long, at least once; the seconds each call took."""
    times, deadline = list[float](), time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def race(
    runs: Mapping[str, Callable[[], object]],
    rounds: int = 24,
    seconds: float = 0.04,
    budget: float = math.inf,
) -> dict[str, Times]:
    """Time a dict of callables in turns, the first place rotating from round to round.

    Thread pools spin after a call, which slows whoever runs next. So a turn waits for the process to go
    idle, warms up untimed (waking its own threads, refilling the caches), and only then is timed.
    Calls that all take over 0.15 s are not warmed. It ends after `budget` seconds, once each has gone first.
    A round in which other processes took over 0.15 of a core is dropped for all contestants.

    Compare by `ratio`: the median over rounds of a contestant's time over the first contestant's. Many
    short rounds cancel the machine's drift far better than a few long ones.

    Distrust the figures if `clean_rounds` is 0 (all rounds are then kept), or if `settled` is False for
    any contestant (its threads never went to sleep). `cores` is CPU time over wall time.
    """
    names = list(runs)
    brief = {name: min(burst(runs[name], 0.25)) < 0.15 for name in names}
    deadline = time.perf_counter() + budget
    settle()
    played, clean, settled = [], [], dict.fromkeys(names, True)
    for r in range(rounds):
        if r >= len(names) and time.perf_counter() > deadline:
            break
        turns, start, taken = {}, time.perf_counter(), foreign_cpu()
        for name in names[r % len(names) :] + names[: r % len(names)]:
            if any(brief.values()):
                burst(runs[name], seconds / 4)
            used = time.process_time()
            turns[name] = burst(runs[name], seconds), time.process_time() - used
            settled[name] &= settle()
        played.append(turns)
        if foreign_cpu() - taken < 0.15 * (time.perf_counter() - start):
            clean.append(turns)
    result: dict[str, Times] = {}
    for name in names:
        times, cpu = zip(*(turns[name] for turns in clean or played))
        medians = [1e3 * statistics.median(turn) for turn in times]
        first = result[names[0]]["rounds_ms"] if result else medians
        result[name] = {
            "median_ms": statistics.median(medians),
            "min_ms": 1e3 * min(map(min, times)),
            "ratio": statistics.median(a / b for a, b in zip(medians, first)),
            "rounds_ms": medians,
            "clean_rounds": len(clean),
            "cores": sum(cpu) / sum(map(sum, times)),
            "settled": settled[name],
        }
    return result


def paired(times: Times, over: Times) -> float:
    """The median of the per-round ratios, in which the machine's drift cancels."""
    return statistics.median(a / b for a, b in zip(times["rounds_ms"], over["rounds_ms"]))


def is_same_build(one: Model, other: Model) -> bool:
    """Whether two compilations of a model gave the same code, as when tuning kept every default.

    Two copies of one build can differ in speed by a quarter, so only builds that differ are worth racing.
    """
    return engine_of(one).program.same_code(engine_of(other).program)
