"""Names for whole machines, spelt as TVM's target tags are."""

from typing import NamedTuple

from tilewright.runtime.gpu.program import GpuKind

_AWS_C5 = {  # size: (CPU, physical cores)
    "large": ("skylake-avx512", 1),
    "xlarge": ("skylake-avx512", 2),
    "2xlarge": ("skylake-avx512", 4),
    "4xlarge": ("skylake-avx512", 8),
    "9xlarge": ("skylake-avx512", 18),
    "12xlarge": ("cascadelake", 24),
    "18xlarge": ("skylake-avx512", 36),
    "24xlarge": ("cascadelake", 48),
}

# The options that each tag stands for.
CPU_TAGS: dict[str, dict[str, str]] = {
    **{f"aws/cpu/c5.{size}": {"mcpu": cpu, "num-cores": str(n)} for size, (cpu, n) in _AWS_C5.items()},
    "raspberry-pi/4b-aarch64": {"mcpu": "cortex-a72", "mtriple": "aarch64-linux-gnu", "num-cores": "4"},
    # Only the performance cores count: work is shared evenly, so the slow ones would set the pace.
    "apple/m1-cpu": {"mcpu": "apple-m1", "mtriple": "arm64-apple-darwin", "num-cores": "4"},
    "apple/m2-cpu": {"mcpu": "apple-m2", "mtriple": "arm64-apple-darwin", "num-cores": "4"},
}


class Card(NamedTuple):
    kind: GpuKind
    name: str
    arch: str
    units: int


_NVIDIA = {  # architecture: {card: multiprocessors}. Those before sm_75 are here to be refused clearly.
    "sm_53": {"jetson-nano": 1},
    "sm_60": {"tesla-p100": 56},
    "sm_61": {"geforce-gtx-1080-ti": 28},
    "sm_70": {"nvidia-v100": 80},
    "sm_75": {
        "nvidia-t4": 40,
        "geforce-rtx-2060": 30,
        "geforce-rtx-2070": 36,
        "geforce-rtx-2080": 46,
        "geforce-rtx-2080-ti": 68,
    },
    "sm_80": {"nvidia-a100": 108, "nvidia-a30": 56},
    "sm_86": {
        "nvidia-a10": 72,
        "nvidia-a10g": 80,
        "nvidia-a40": 84,
        "rtx-a6000": 84,
        "geforce-rtx-3060": 28,
        "geforce-rtx-3070": 46,
        "geforce-rtx-3080": 68,
        "geforce-rtx-3090": 82,
    },
    "sm_87": {"jetson-orin-nano": 8, "jetson-agx-orin-32gb": 14, "jetson-agx-orin-64gb": 16},
    "sm_89": {"nvidia-l4": 58, "nvidia-l40s": 142, "geforce-rtx-4080": 76, "geforce-rtx-4090": 128},
    "sm_90": {"nvidia-h100": 132, "nvidia-h200": 132},
    "sm_100": {"nvidia-b200": 148},
    "sm_120": {"geforce-rtx-5090": 170},
}

GPU_TAGS = {
    **{
        f"nvidia/{card}": Card("cuda", card, arch, units)
        for arch, cards in _NVIDIA.items()
        for card, units in cards.items()
    },
    # Named as Metal names them, since records are kept under that.
    "apple/m1-gpu": Card("metal", "Apple M1", "", 8),
    "apple/m2-gpu": Card("metal", "Apple M2", "", 10),
    "amd/radeon-pro-5500m": Card("metal", "AMD Radeon Pro 5500M", "", 24),
}
