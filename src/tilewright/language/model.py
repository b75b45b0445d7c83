"""A compiled decoder with its tokenizer, and the sequences that it continues."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewright import cache, driver
from tilewright.errors import InputError, ModelError, warn
from tilewright.frontend import Source, is_gguf, open_onnx_decoder
from tilewright.frontend.hub import local_path
from tilewright.frontend.language import Language
from tilewright.language.sampling import Sampling, check_count
from tilewright.language.text import Messages, Text, until
from tilewright.runtime import Model, engine_of, load
from tilewright.runtime.gpu.engine import GpuEngine
from tilewright.runtime.link import unmap_llvm
from tilewright.runtime.memory import reserve
from tilewright.runtime.twfile import is_tw_file
from tilewright.select.records import Path

Prompt: TypeAlias = str | Messages | Sequence[int] | NDArray[np.integer]

_AT_ONCE = 256  # tokens of a prompt, which bounds the memory of a run
_FIRST_ROWS = 512  # of a cache on a GPU, which then doubles


class LanguageModel:
    """A .gguf file, an ONNX folder, either of those at hf://, or a .tw file that was saved from one.

    `context` is the most tokens of a sequence, if that is to be fewer than the model's own.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        threads: int | None = None,
        context: int | None = None,
        target: str = "cpu",
        records: Path | None = None,
    ) -> None:
        if context is not None:
            check_count("context", context, least=1)
        self._model = _opened(model, threads, target, records)
        program = engine_of(self._model).program
        if not program.language:
            raise ModelError(f"'{model}' is not a language model. Open it with tw.load.")
        self._language = Language.from_json(program.language)
        if context and context > self._language.context:
            raise InputError(
                f"the model's context is {self._language.context} tokens, so it cannot be {context}."
            )
        self._context = int(context or self._language.context)
        unmap_llvm()  # which leaves more room for the caches

    @property
    def context(self) -> int:
        return self._context

    @property
    def vocabulary_size(self) -> int:
        return self._model.outputs[0].shape_with()[0]

    @property
    def has_chat_template(self) -> bool:
        return bool(self._language.chat_template)

    def start(self) -> TokenSequence:
        """An empty sequence. Its cache takes memory only as it grows."""
        return TokenSequence(self)

    def generate(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """As `TokenSequence.generate`, on a new sequence."""
        return self.start().generate(prompt, **options)

    def encode(self, prompt: str | Messages, *, special: bool = False) -> list[int]:
        """The tokens of text, or of chat messages up to the assistant's answer.

        Only with `special` do the names of special tokens in the text stand for those tokens.
        """
        if isinstance(prompt, str):
            return self._text.encode(prompt, special)
        if special:
            raise InputError("special=True is for text. In messages, the names of special tokens stay text.")
        if not isinstance(prompt, list | tuple) or not prompt:
            raise InputError(f"expected text or a list of messages, not {prompt!r}.")
        return self._text.encode_chat(prompt)

    def decode(self, tokens: ArrayLike) -> str:
        return self._text.decode(self._checked(tokens).tolist())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.tw` file with its code, weights and tokenizer."""
        self._model.save(path)

    def __repr__(self) -> str:
        where = engine_of(self._model).where
        return f"<LanguageModel of {self.vocabulary_size} tokens, context {self.context}, {where}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_text"}

    @cached_property
    def _text(self) -> Text:
        return Text(self._language)

    def _checked(self, tokens: ArrayLike) -> NDArray[np.int64]:
        try:
            array = np.asarray(tokens)
        except ValueError:
            array = np.asarray(None)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            advice = " Take one row of a batch." if array.ndim > 1 else ""
            raise InputError(
                f"tokens are a list of whole numbers, such as `encode` gives, not {tokens!r:.80}.{advice}"
            )
        for at in np.flatnonzero((array < 0) | (array >= self.vocabulary_size))[:1]:
            raise InputError(
                f"the token {array[at]}, at index {at}, is not in the vocabulary, which is 0 to "
                f"{self.vocabulary_size - 1}. Use this model's own tokenizer."
            )
        return array.astype(np.int64)

    def _tokens_of(self, prompt: Prompt, raw: bool) -> list[int]:
        if isinstance(prompt, str):
            is_message = self.has_chat_template and not raw
            return self.encode([{"role": "user", "content": prompt}] if is_message else prompt, special=raw)
        given: Any = prompt
        if isinstance(given, list | tuple) and any(isinstance(x, Mapping) for x in given):
            return self.encode(given)
        if (
            np.isscalar(given)
            or isinstance(given, Mapping | None)
            or (isinstance(given, list) and str in map(type, given))
        ):
            raise InputError(
                f"a prompt is one text, a list of messages or a list of tokens, not {given!r:.80}."
            )
        return list(map(int, self._checked(given)))


class TokenSequence:
    """Some tokens, and their keys and values. One thread may use it at a time, and others their own."""

    def __init__(self, model: LanguageModel) -> None:
        self._owner, self._tokens = model, list[int]()
        spec, engine = model._model.inputs[-1], engine_of(model._model)
        self._gpu = engine if isinstance(engine, GpuEngine) else None
        self._state: Any = None if self._gpu else reserve(spec.shape_with([model.context]), spec.dtype)

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._tokens)

    def feed(self, tokens: ArrayLike) -> NDArray[np.float32]:
        """Append tokens, and give the logits of the one after them. If it fails, none is appended."""
        new, start = self._owner._checked(tokens), len(self._tokens)
        self._check_room(start + len(new), len(new))
        if self._gpu and (self._state is None or self._state.shape[0] < start + len(new)):
            # A GPU commits all the memory that it is asked for.
            rows = max(_FIRST_ROWS, 1 << (start + len(new)).bit_length())
            self._state = self._gpu.grown_state(self._state, min(rows, self._owner.context))
        for first in range(0, len(new), _AT_ONCE):
            feeds = {
                "tokens": new[first : first + _AT_ONCE],
                "position": np.array(start + first),
                "state": self._state,
            }
            logits = self._owner._model.run(feeds)["logits"]
        self._tokens += new.tolist()
        assert isinstance(logits, np.ndarray)
        return logits

    def truncate(self, length: int) -> None:
        """Forget all but the first tokens."""
        check_count("length", length)
        del self._tokens[length:]

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        repetition_penalty: float = Sampling.repetition_penalty,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        raw: bool = False,
    ) -> Iterator[str]:
        """The answer to a whole prompt, piece by piece. What the sequence shares with it is not read again.

        The prompt is text, chat messages or tokens. Text is a user's message if the model has a chat
        template. With `raw` it is continued as it is, and may name special tokens.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
        for name, count in {"max_tokens": max_tokens, "seed": seed}.items():
            check_count(name, 0 if count is None else count)
        stops = [stop] if isinstance(stop, str) else stop
        if not (isinstance(stops, Sequence) and all(isinstance(x, str) and x for x in stops)):
            raise InputError(f"stop is a text or a list of them, and none may be empty, but it is {stop!r}.")
        text, tokens = self._owner._text, self._owner._tokens_of(prompt, raw)
        self._check_room(len(tokens), len(tokens))
        chosen = self._continuation(tokens, max_tokens, sampling, np.random.default_rng(seed))
        is_chat = self._owner.has_chat_template and not raw
        return until(text.pieces(chosen, continues=not is_chat), stops)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy reads the tokens again, into a cache of its own."""
        return _sequence_of, (self._owner, self._tokens)

    def _continuation(
        self, prompt: list[int], most: int | None, sampling: Sampling, random: np.random.Generator
    ) -> Iterator[int]:
        pairs = enumerate(zip(self._tokens, prompt[:-1]))  # the last is always read, for its logits
        self.truncate(next((at for at, (a, b) in pairs if a != b), len(prompt) - 1))
        new, count = prompt[len(self._tokens) :], 0
        while count != most:
            if len(self._tokens) == self._owner.context:
                warn(f"the answer is cut short, since the context of {self._owner.context} tokens is full.")
                return
            token = sampling.choose(self.feed(new), self._tokens, random)
            if token in self._owner._language.stop_tokens:
                return
            read = self._tokens.copy()
            yield token
            if self._tokens != read:
                raise InputError(
                    "the sequence has changed since this answer began. Give each answer its own."
                )
            new, count = [token], count + 1

    def _check_room(self, total: int, new: int) -> None:
        if not new:
            raise InputError("there are no tokens to read. Give at least one.")
        if total > self._owner.context:
            raise InputError(
                f"{total} tokens do not fit in the context of {self._owner.context}. Shorten the prompt or "
                "the conversation, or give a larger context if the model has one."
            )


def _sequence_of(model: LanguageModel, tokens: list[int]) -> TokenSequence:
    sequence = model.start()
    if tokens:
        sequence.feed(tokens)
    return sequence


def _opened(model: object, threads: int | None, target: str, records: Path | None) -> Model:
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"a language model is a path or an hf:// address, not a {type(model).__name__}.")
    path = os.fsdecode(model)
    if is_tw_file(path):
        if target != "cpu" or records is not None:
            raise InputError(f"{path!r} is already compiled, so it takes no target or records.")
        return load(path, threads)
    source: Source = local_path(path) if is_gguf(path) else open_onnx_decoder(path)
    compiled = driver.compile(source, target=target, records=records, threads=threads)
    if 0 < cache.most_bytes() <= (nbytes := engine_of(compiled).program.constants.size):
        warn(
            f"{path!r} is compiled at every start, since its {nbytes / 1e9:.1f} GB do not fit in the cache. "
            "Save it as a .tw file, or raise TILEWRIGHT_CACHE_SIZE."
        )
    return compiled
