"""`tilewright chat`: a conversation with a language model."""

from __future__ import annotations

import argparse
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tilewright.cli import flags
from tilewright.errors import InputError, printable

if TYPE_CHECKING:
    from tilewright.language import TokenSequence

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a model must not send to a terminal
_HELP = "/clear starts again, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."
_SAMPLING = {
    "temperature": (float, "0 always takes the likeliest token (default: 0.8)"),
    "top_k": (int, "choose among this many tokens, or all for 0 (default: 40)"),
    "top_p": (float, "choose among the likeliest tokens that add up to this (default: 0.95)"),
    "min_p": (float, "leave out tokens below this share of the likeliest (default: 0.05)"),
    "repetition_penalty": (float, "above 1, recent tokens are less likely (default: 1)"),
    "max_tokens": (int, "the most in one answer"),
    "seed": (int, "makes the answers repeatable"),
}


def add_chat(commands: flags.Subcommands) -> None:
    parser = commands.add("chat", "talk with a language model", "model.gguf", _chat)
    parser.add_argument(
        "model", metavar="MODEL", help="a .gguf file, an ONNX folder, hf://..., or a .tw file"
    )
    flags.threads_flag(parser)
    parser.add_argument(
        "--system", metavar="TEXT", help="the system's message, which starts the conversation"
    )
    parser.add_argument(
        "--context", type=flags.count, metavar="N", help="the most tokens (default: the model's)"
    )
    parser.add_argument("--tuning-records", metavar="FILE", help="records that `tune` wrote")
    for name, (kind, purpose) in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=purpose)


def _chat(args: argparse.Namespace) -> None:
    from tilewright.language import LanguageModel

    model = LanguageModel(args.model, threads=args.threads, context=args.context, records=args.tuning_records)
    options = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    if args.system is not None and not model.has_chat_template:
        raise InputError("this model has no chat template, so it takes no --system.")
    opening = [] if args.system is None else [{"role": "system", "content": args.system}]
    messages, sequence = opening, model.start()
    sequence.generate([0], **options)  # a wrong option is refused before anything is typed
    if sys.stdin is None:
        raise InputError("standard input is closed. Type your messages there, or pipe them in.")
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (which gives `input` its editing keys)
        print(
            _HELP if model.has_chat_template else f"This model continues each line. {_HELP}", file=sys.stderr
        )
    for line in _lines():
        if line == "/exit":
            return
        if line == "/help":
            print(_HELP, file=sys.stderr)
            continue
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _answer(sequence, model.encode(asked if model.has_chat_template else line), options)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {printable(str(error))} /clear forgets the conversation.", file=sys.stderr)
            continue
        messages = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print(f"\n{_HELP}", file=sys.stderr)
            continue
        except UnicodeDecodeError:
            raise InputError(f"the input is not in {sys.stdin.encoding}. Save it in that.") from None
        if line := line.removeprefix("\ufeff").strip():
            yield line


def _answer(sequence: TokenSequence, prompt: list[int], options: dict[str, Any]) -> str:
    """Print it as it comes, and then the speeds."""
    known = next(
        (at for at, (a, b) in enumerate(zip(sequence.tokens, prompt)) if a != b), len(sequence.tokens)
    )
    pieces, start, first = list[str](), time.perf_counter(), None
    with warnings.catch_warnings(record=True) as heard:  # which wait for the end of the line
        try:
            for piece in sequence.generate(prompt, **options):
                first = first or (time.perf_counter(), len(sequence.tokens))
                pieces.append(piece)
                print(_CONTROLS.sub(lambda found: printable(found[0]), piece), end="", flush=True)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
    print(flush=True)
    for warning in heard:
        print(f"warning: {warning.message}", file=sys.stderr)
    if first and (made := len(sequence.tokens) - first[1]):
        read = max(len(prompt) - known, 1)
        speeds = f"prompt: {read} tokens at {read / (first[0] - start):.0f} tokens/s; "
        print(
            f"[{speeds}answer: {made} at {made / (time.perf_counter() - first[0]):.1f} tokens/s]",
            file=sys.stderr,
        )
    return "".join(pieces)
