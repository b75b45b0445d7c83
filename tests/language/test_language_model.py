import copy
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from exported import STRICT, Failure, Loaded, execute, export_with
from tiny_decoders import TOKENS, TinyGguf, some_tokens

import tilewright as tw
from tilewright.cli import main

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    tw.LanguageModel(TinyGguf(layers=1, tied=False).write(folder / "m.gguf"), threads=2).save(folder / "m.tw")
    return folder / "m.tw"


@pytest.fixture(scope="module")
def lm(path):
    return tw.LanguageModel(path)


def greedy(lm, prompt, count):
    sequence, made = lm.start(), []
    for _ in range(count):
        made.append(int(sequence.feed(made[-1:] or prompt).argmax()))
    return made


def test_sequences_are_alive_at_once_and_on_several_threads(lm):
    prompts = [some_tokens(n) for n in (3, 40, 70, 300)]
    alone = [greedy(lm, prompt, 8) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: greedy(lm, prompt, 8), prompts)) == alone


def test_a_sequence_that_is_cut_back_forgets_the_rest(lm):
    sequence, tokens = lm.start(), some_tokens(80)
    sequence.feed(tokens[:10])
    expected = sequence.feed([5])
    sequence.feed(tokens)
    sequence.truncate(10)
    np.testing.assert_array_equal(sequence.feed([5]), expected)
    assert sequence.tokens == (*tokens[:10], 5)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([], "no tokens"),
        ([1, len(TOKENS)], f"the token {len(TOKENS)}, at index 1, is not in the vocabulary"),
        ([-1], "the token -1, at index 0"),
        *((x, "a list of whole numbers") for x in ([1.5], "text", [[1]], [1, [2]], [2**70], [True], None)),
        ([1] * 399, "401 tokens do not fit in the context of 400"),
    ],
)
def test_bad_tokens_are_named_and_change_nothing(lm, tokens, message):
    sequence = lm.start()
    sequence.feed([7, 8])
    with pytest.raises(tw.InputError, match=message):
        sequence.feed(tokens)
    assert sequence.tokens == (7, 8)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * 500, {}, "do not fit in the context"),
        ([{"content": "hi"}], {}, "a message is like"),
        (["hi"], {}, "a prompt is one text, a list of messages or"),
        ("a\ud83d", {}, "not valid Unicode at"),
        ("hi", {"temperature": -1}, "temperature must be"),
        ("hi", {"top_p": 2}, "top_p must be a number from 0 to 1"),
        ("hi", {"max_tokens": 1.5}, "max_tokens must be"),
        ("hi", {"stop": [""]}, "none may be empty"),
    ],
)
def test_generate_refuses_at_once(lm, prompt, options, message):
    with pytest.raises(tw.InputError, match=message):
        lm.generate(prompt, **options)


def test_text_is_a_users_message_unless_it_is_raw(lm):
    sequence = lm.start()
    list(sequence.generate("the", max_tokens=1))
    assert lm.decode(sequence.tokens) == "<|im_start|>user\nthe<|im_end|>\n<|im_start|>assistant\n"
    list(sequence.generate("<|im_start|>the", max_tokens=1, raw=True))
    assert [TOKENS[n] for n in sequence.tokens] == ["<|im_start|>", "the"]


def test_greedy_generation_follows_the_logits(lm):
    sequence, made = lm.start(), greedy(lm, [9, 8, 7], 12)
    assert 1 not in made
    text = "".join(sequence.generate([9, 8, 7], max_tokens=12, temperature=0))
    assert sequence.tokens == (9, 8, 7, *made[:-1])
    assert text.rstrip("\ufffd") == lm.decode(made).rstrip("\ufffd")


def test_a_seed_repeats_an_answer(lm):
    answers = ["".join(lm.generate("hi", max_tokens=30, seed=seed)) for seed in (1, 1, 2)]
    assert answers[0] == answers[1] != answers[2]


def test_an_answer_that_fills_the_context_says_so(path):
    lm = tw.LanguageModel(path, context=8)
    with pytest.warns(UserWarning, match="context of 8 tokens is full"):
        list((sequence := lm.start()).generate([9, 8, 7], temperature=0))
    assert len(sequence.tokens) == 8
    with pytest.raises(tw.InputError, match="context is 400 tokens, so it cannot be 401"):
        tw.LanguageModel(path, context=401)


def test_a_copy_of_a_sequence_has_its_own_cache(lm):
    sequence, alone = lm.start(), lm.start()
    for x in (sequence, alone):
        x.feed([9, 8, 7])
    branch = copy.copy(sequence)
    sequence.feed([5, 6])
    np.testing.assert_array_equal(branch.feed([4]), alone.feed([4]))
    assert sequence.tokens == (9, 8, 7, 5, 6)


def test_an_answer_does_not_go_on_after_its_sequence_has_changed(lm):
    sequence = lm.start()
    next(answer := sequence.generate([9, 8, 7], temperature=0))
    sequence.feed([5])
    with pytest.raises(tw.InputError, match="has changed since this answer began"):
        list(answer)


def test_a_message_may_come_in_parts(lm):
    parts = [{"type": "text", "text": "th"}, {"type": "text", "text": "e"}]
    assert lm.encode([{"role": "user", "content": parts}]) == lm.encode([{"role": "user", "content": "the"}])


def test_it_is_pickled(lm):
    tokens = lm.encode("the")
    assert greedy(pickle.loads(pickle.dumps(lm)), tokens, 3) == greedy(lm, tokens, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"position": -1}, "position is negative"),
        ({"position": 9}, "past the capacity of the state"),
        ({"position": 2**62}, "past the model's context"),
        ({"tokens": [1, 999]}, "a token is out of range"),
        ({"state": np.zeros((10, 64), np.float32)}, "changed in place"),
        ({"state": np.zeros((10, 128), np.float16)[:, ::2]}, "changed in place"),
    ],
)
def test_the_plain_model_checks_its_inputs_before_it_writes(path, change, message):
    feeds = {"tokens": [1, 2], "position": 0, "state": np.zeros((10, 64), np.float16), **change}
    with pytest.raises(tw.InputError, match=message):
        tw.load(path).run(feeds)
    assert not feeds["state"].any()


def test_portable_c_refuses_the_state(path):
    with pytest.raises(tw.UnsupportedError, match="grows in place is not supported on"):
        tw.export(path.with_suffix(".gguf"), path.parent / "out", target="c")


def test_an_exported_library_generates_tokens(lm, path, tmp_path):
    export_with(path, tmp_path)
    execute("cc", *STRICT, "example.c", "libmodel.a", "-lm", "-lpthread", "-o", "generate", cwd=tmp_path)
    assert [*map(int, execute(tmp_path / "generate", 12, 9, 8, 7).split())] == greedy(lm, [9, 8, 7], 12)
    strided = np.zeros((10, 128), np.float16)[:, ::2]
    with Loaded(tmp_path) as library, pytest.raises(Failure, match="'state' is changed in place"):
        library.run({"tokens": np.array([1]), "position": np.array(0), "state": strided})


def test_chat_answers_each_line_and_shows_its_speed(lm, path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffthe\r\n\n/clear\nthe\n/exit\nmore\n"))
    assert main(["chat", str(path), "--temperature", "0", "--max-tokens", "20"]) == 0
    out, err = capsys.readouterr()
    assert out[: len(out) // 2] * 2 == out
    assert "".join(filter(str.isalpha, "".join(lm.generate("the", temperature=0, max_tokens=20))))[:1] in out
    assert not set(out) & {"\x1b", "\r", "\x00"}
    assert err.count("tokens/s") == 4


def test_the_other_commands_take_it(path, capsys):
    assert main(["inspect", str(path.with_suffix(".gguf"))]) == main(["run", str(path)]) == 0
    assert "Language model, with a context of 400 tokens" in capsys.readouterr().out
