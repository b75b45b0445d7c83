"""Run real libraries, unchanged and with their defaults, on ONNX Runtime and under `install()`.

The time to a first result is a whole process's: its imports, loading the model, and one task. Ours is taken
with an empty cache and again with a full one. For the steady time, one process of each kind stays up and they
take turns at the task. The speed-up is the median of the paired ratios. It fails if the answers differ.
"""

import argparse
import inspect
import multiprocessing
import os
import statistics
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np

MINILM = "Xenova/all-MiniLM-L6-v2"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOLERANCE = 1e-3  # of an answer's largest value
SETTLING = 0.2  # seconds, for the other process's threads to stop spinning
SENTENCES = [" ".join(x.split()) for x in inspect.getdoc(statistics).split("\n\n") if len(x) > 40][:16]


# Each opens a library, and returns a task. A task returns a list of texts and arrays.


def magika():
    from magika import Magika

    identifier, files = Magika(), sorted(Path(statistics.__file__).parent.glob("c*.py"))[:16]
    contents = [path.read_bytes() for path in files] + [Path(sys.executable).read_bytes()]

    def task():
        results = [identifier.identify_bytes(data) for data in contents]
        return [*(str(x.output.label) for x in results), np.array([x.score for x in results])]

    return task


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = {"sources": ModelSource(hf=MINILM), "model_file": "onnx/model.onnx"}
    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, normalization=True, dim=384, **source)
    model = TextEmbedding(MINILM, specific_model_path=os.environ["MINILM_FOLDER"])
    return lambda: [np.array(list(model.embed(SENTENCES)))]


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    files = {"file_name": "onnx/model.onnx"}
    model = SentenceTransformer(os.environ["MINILM_FOLDER"], backend="onnx", model_kwargs=files)
    return lambda: [model.encode(SENTENCES)]


def rapidocr():
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page, lines = Image.new("RGB", (960, 540), "white"), textwrap.wrap(" ".join(SENTENCES), 60)[:10]
    ImageDraw.Draw(page).multiline_text(
        (30, 20), "\n".join(lines), "black", ImageFont.load_default(26), spacing=24
    )
    reader, pixels = RapidOCR(params={"Global.log_level": "error"}), np.array(page)

    def task():
        result = reader(pixels)
        return [*result.txts, np.array(result.scores), result.boxes]

    return task


def piper_tts():
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(os.environ["PIPER_VOICE"])
    settings = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # since runtimes draw other random numbers
    text = "The quick brown fox jumps over the lazy dog. A second sentence is a little longer than the first."
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(text, settings)]


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, t = load_silero_vad(onnx=True), np.arange(160_000) / 16_000
    pitch = np.cumsum(120 + 30 * np.sin(5 * t)) / 16_000
    vowel = sum(
        np.sin(2 * np.pi * k * pitch) * np.exp(-((k - 5 - 3 * np.sin(9 * t)) ** 2) / 8) for k in range(1, 30)
    )
    audio = torch.from_numpy((0.1 * vowel * (np.sin(2 * t) > 0)).astype(np.float32))
    return lambda: [str(get_speech_timestamps(audio, model)), model.audio_forward(audio, 16_000).numpy()]


LIBRARIES = {
    x.__name__.replace("_", "-"): x
    for x in (magika, fastembed, sentence_transformers, rapidocr, piper_tts, silero_vad)
}


def serve(name, is_ours, pipe):
    if is_ours:
        from tilewright.compat.onnxruntime import install

        install()
    task = LIBRARIES[name]()
    pipe.send(task())
    while pipe.recv():
        task()  # which wakes the threads and fills the caches
        start = time.perf_counter()
        task()
        pipe.send(time.perf_counter() - start)


class Worker:
    def __init__(self, name, is_ours):
        context, start = multiprocessing.get_context("spawn"), time.perf_counter()
        self.pipe, far = context.Pipe()
        self.process = context.Process(target=serve, args=(name, is_ours, far), daemon=True)
        self.process.start()
        far.close()
        self.answer = self.pipe.recv()
        self.first = time.perf_counter() - start

    def seconds(self):
        time.sleep(SETTLING)
        self.pipe.send(True)
        return self.pipe.recv()

    def end(self):
        self.pipe.send(False)
        self.process.join()


def difference(ours, theirs):
    """The largest over all the answers, or infinity if a text or a shape differs."""
    found = [0 if len(ours) == len(theirs) else np.inf]
    for a, b in zip(ours, theirs):
        if isinstance(b, str):
            found.append(0 if a == b else np.inf)
        else:
            found.append(np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf)
    return np.max(found)


def race(name, rounds):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TILEWRIGHT_CACHE=folder, TILEWRIGHT_CACHE_SIZE="", ORT_DISABLE_TELEMETRY="1")
        Worker(name, False).end()  # which brings the files into memory
        (cold := Worker(name, True)).end()
        ours, theirs = Worker(name, True), Worker(name, False)
        times = {ours: [], theirs: []}
        for turn in range(rounds):
            for worker in (ours, theirs)[:: 1 if turn % 2 else -1]:
                times[worker].append(worker.seconds())
        ours.end()
        theirs.end()
    speedup = statistics.median(b / a for a, b in zip(times[ours], times[theirs]))
    error = max(difference(worker.answer, theirs.answer) for worker in (cold, ours))
    steady = (f"{1e3 * statistics.median(times[worker]):.0f}" for worker in (theirs, ours))
    firsts = (f"{worker.first:.1f}" for worker in (theirs, cold, ours))
    print("|", " | ".join([name, *firsts, *steady, f"{speedup:.2f}", f"{error:.0e}"]), "|", flush=True)
    return error <= TOLERANCE


def download():
    from huggingface_hub import hf_hub_download

    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        hf_hub_download(MINILM, f"{name}.json")
    os.environ["MINILM_FOLDER"] = str(Path(hf_hub_download(MINILM, "onnx/model.onnx")).parents[1])
    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    os.environ["PIPER_VOICE"] = hf_hub_download("rhasspy/piper-voices", VOICE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", metavar="LIBRARY", help=f"of {', '.join(LIBRARIES)}")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    download()
    print("| Library | Their first, s | Our first, s | Our later, s | Their ms | Our ms | Speed-up | Error |")
    print("| --- |" + " --: |" * 7)
    if differing := [name for name in args.libraries or LIBRARIES if not race(name, args.rounds)]:
        sys.exit(f"The answers differ for {', '.join(differing)}.")


if __name__ == "__main__":
    main()
