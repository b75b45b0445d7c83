"""Read a target, as flags, a tag, JSON or a dict, into options.

Tags name whole machines, and are spelt as TVM's are.
"""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.errors import TargetError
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
    "arm/rasp4b64": {"mcpu": "cortex-a72", "mtriple": "aarch64-linux-gnu"},
    **{f"arm/{board}": {"mtriple": "aarch64-linux-gnu"} for board in ("rk3399", "ultra96")},
    **{f"arm/{phone}": {"mtriple": "aarch64-linux-android"} for phone in ("mate10", "pixel2")},
    # Only the performance cores count: work is shared evenly, so the slow ones would set the pace.
    "apple/m1-cpu": {"mcpu": "apple-m1", "mtriple": "arm64-apple-darwin", "num-cores": "4"},
    "apple/m2-cpu": {"mcpu": "apple-m2", "mtriple": "arm64-apple-darwin", "num-cores": "4"},
}

GPU_KINDS: tuple[GpuKind, ...] = ("cuda", "rocm", "metal", "opencl", "webgpu")
WASM = "wasm"
_CPU_KINDS = ("cpu", "llvm", WASM)
_ANY_GPU = (
    *("device-index", "num-cores", "max_num_threads", "max_threads_per_block", "max_shared_memory_per_block"),
    *("thread_warp_size", "registers_per_block", "max_function_args"),
)
_OPTIONS = {
    None: ("mcpu", "mtriple", "mattr", "num-cores"),
    "cuda": ("arch", "mcpu", *_ANY_GPU),
    "rocm": ("mcpu", "arch", "mtriple", "mattr", "code-object-version", *_ANY_GPU),
    "metal": _ANY_GPU,
    "opencl": _ANY_GPU,
    "webgpu": _ANY_GPU,
}
# With these TVM picks among its own schedules, labels its logs and stores weights. None changes a result.
_WITHOUT_EFFECT = (
    *("keys", "device", "model", "tag", "link-params", "host"),
    *("l2_cache_size_bytes", "texture_spatial_limit", "image_base_address_alignment"),
)

Pairs = list[tuple[str, str]]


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
        "nvidia-titan-rtx": 72,
        **{f"quadro-rtx-{n}": units for n, units in ((4000, 36), (5000, 48), (6000, 72), (8000, 72))},
        **{f"rtx-{n}": units for n, units in ((3000, 30), (4000, 40), (5000, 48))},
        "t1000": 14,
        "t2000": 16,
    },
    "sm_80": {"nvidia-a100": 108, "nvidia-a30": 56},
    "sm_86": {
        "nvidia-a2": 10,
        "nvidia-a10": 72,
        "nvidia-a10g": 80,
        "nvidia-a16": 10,
        "nvidia-a40": 84,
        "rtx-a6000": 84,
        "geforce-rtx-3060": 28,
        "geforce-rtx-3070": 46,
        "geforce-rtx-3070-ti": 48,
        "geforce-rtx-3080": 68,
        "geforce-rtx-3080-ti": 80,
        "geforce-rtx-3090": 82,
        "geforce-rtx-3090-ti": 84,
    },
    "sm_87": {"jetson-orin-nano": 8, "jetson-agx-orin-32gb": 14, "jetson-agx-orin-64gb": 16},
    "sm_89": {"nvidia-l4": 58, "nvidia-l40s": 142, "geforce-rtx-4080": 76, "geforce-rtx-4090": 128},
    "sm_90": {"nvidia-h100": 132, "nvidia-h200": 132},
    "sm_100": {"nvidia-b100": 148, "nvidia-b200": 148},
    "sm_120": {"geforce-rtx-5060-ti": 36, "geforce-rtx-5090": 170},
}

GPU_TAGS = {
    **{
        f"nvidia/{card}": Card("cuda", card, arch, units)
        for arch, cards in _NVIDIA.items()
        for card, units in cards.items()
    },
    # Named as Metal names them, since records are kept under that.
    "apple/m1-gpu": Card("metal", "Apple M1", "", 8),
    "apple/m1-gpu-restricted": Card("metal", "Apple M1", "", 8),
    "apple/m2-gpu": Card("metal", "Apple M2", "", 10),
    "amd/radeon-pro-5500m": Card("metal", "AMD Radeon Pro 5500M", "", 24),
}
_TAG_OPTIONS = {**CPU_TAGS, "apple/m1-gpu-restricted": {"max_threads_per_block": "256"}}


@dataclass(frozen=True)
class TargetOptions:
    gpu: GpuKind | None
    tag: str  # the target's first word, in lower case
    pairs: Pairs  # a later one overrides an earlier

    def text(self, key: str) -> str | None:
        return dict(self.pairs).get(key)

    def number(self, key: str, least: int = 1) -> int | None:
        text = self.text(key)
        if text is not None and not (re.fullmatch(r"[0-9]{1,9}", text) and int(text) >= least):
            raise TargetError(f"{key} must be a whole number, {least} or more, not '{text}'.")
        return None if text is None else int(text)

    @property
    def mattr(self) -> tuple[str, ...]:
        names = [name.strip() for key, value in self.pairs if key == "mattr" for name in value.split(",")]
        return tuple(filter(None, names))


def read_options(target: str | Mapping[str, object]) -> TargetOptions:
    if isinstance(target, str) and target.lstrip().startswith("{"):
        target = _read_json(target)
    first, given = _read_flags(target) if isinstance(target, str) else _read_fields(target)
    gpu, given = _gpu_kind(first), [(key.lower(), value.lower()) for key, value in given]
    for key, value in given:
        if key == "libs" and value:
            raise TargetError(
                f"cannot call the libraries of -libs={value}: Tilewright generates every kernel itself. "
                "Remove the option."
            )
        if key in ("libs", *_WITHOUT_EFFECT):
            continue
        if key not in _OPTIONS[gpu]:
            raise unknown(f"{gpu or 'target'} option", key, _OPTIONS[gpu])
        if not value and key != "mattr":
            raise TargetError(f"target option '{key}' needs a value: write -{key}=VALUE.")
    return TargetOptions(gpu, first.lower(), [*_TAG_OPTIONS.get(first.lower(), {}).items(), *given])


def unknown(what: str, name: str, known: Collection[str]) -> TargetError:
    """An error that offers the nearest names, or all of them if none is near."""
    if near := difflib.get_close_matches(name.lower(), known):
        return TargetError(f"unknown {what} '{name}'. Did you mean {' or '.join(map(repr, near))}?")
    return TargetError(f"unknown {what} '{name}'. Choose from: {', '.join(known)}.")


def _gpu_kind(first: str) -> GpuKind | None:
    name = first.lower()
    if name in _CPU_KINDS or name in CPU_TAGS:
        return None
    if name in GPU_TAGS:
        return GPU_TAGS[name].kind
    if name in GPU_KINDS:
        return name
    if "/" in name:
        raise unknown("target tag", first, [*CPU_TAGS, *GPU_TAGS])
    raise unknown("target", first, [*_CPU_KINDS, *GPU_KINDS, *CPU_TAGS, *GPU_TAGS])


def _read_flags(text: str) -> tuple[str, Pairs]:
    kind, *words = text.split() or [""]
    pairs = []
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            raise TargetError(f"cannot read '{word}' in target '{text}'. Options look like -mcpu=znver4.")
        key, equals, value = word.lstrip("-").partition("=")
        if not equals and words and not words[0].startswith("-"):
            value = words.pop(0)
        pairs.append((key, value))
    return kind, pairs


def _read_json(text: str) -> Mapping[str, object]:
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise TargetError(
            f'the target is not valid JSON ({error}). Write it like {{"kind": "llvm", "mcpu": "znver4"}}.'
        ) from error


def _read_fields(fields: Mapping[str, object]) -> tuple[str, Pairs]:
    fields = {str(key).lower(): value for key, value in fields.items()}
    kind, tag = (str(fields.get(key) or "").lower() for key in ("kind", "tag"))
    names_a_card = tag in GPU_TAGS and GPU_TAGS[tag].kind == kind
    pairs = [
        (key, ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
        for key, value in fields.items()
        if key != "kind" and value is not None
    ]
    return (tag if names_a_card else kind or tag or "cpu"), pairs
