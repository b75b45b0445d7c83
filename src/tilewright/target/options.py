"""Read a target, as flags, a tag, JSON or a dict, into options."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from tilewright.errors import TargetError
from tilewright.runtime.gpu.program import GpuKind
from tilewright.target.tags import CPU_TAGS, GPU_TAGS

GPU_KINDS: tuple[GpuKind, ...] = ("cuda", "rocm", "metal", "opencl")
_CPU_KINDS = ("cpu", "llvm")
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
}
# With these TVM picks among its own schedules, labels its logs and stores weights. None changes a result.
_WITHOUT_EFFECT = (
    *("keys", "device", "model", "tag", "link-params", "host"),
    *("l2_cache_size_bytes", "texture_spatial_limit", "image_base_address_alignment"),
)

Pairs = list[tuple[str, str]]


@dataclass(frozen=True)
class Options:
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


def read_options(target: str | Mapping[str, object]) -> Options:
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
    return Options(gpu, first.lower(), [*CPU_TAGS.get(first.lower(), {}).items(), *given])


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
    return tag if names_a_card else kind or tag or "cpu", [
        (key, ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
        for key, value in fields.items()
        if key != "kind" and value is not None
    ]
