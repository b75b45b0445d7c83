"""What every GPU's estimates share. Times are in cycles."""

from tilewright.target import Gpu

LATENCY = 600  # of a load from global memory
LAUNCH = 2000  # from the end of one launch to the start of the next
_MOST_RESIDENT = 16  # blocks on one unit


def resident_blocks(gpu: Gpu, threads: int, shared_bytes: int, registers: float) -> int:
    """How many such blocks a unit runs at once. It is 0 if one does not fit, or would spill."""
    if shared_bytes > gpu.shared_bytes or registers > gpu.max_registers:
        return 0
    by_shared = max(gpu.unit_shared_bytes // (shared_bytes + 1024), 1)
    by_threads = max(gpu.unit_threads // threads, 1)
    return min(by_shared, by_threads, int(gpu.unit_registers / threads / registers), _MOST_RESIDENT)


def slowest(*times: float) -> float:
    """Of things that overlap, but never perfectly."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def streamed(gpu: Gpu, nbytes: float) -> float:
    """A launch that only moves so many bytes."""
    return LAUNCH + 2 * LATENCY + nbytes / gpu.units / gpu.cache_bytes_per_cycle
