"""Race the back end of torch.compile against eager mode and Inductor with freezing, on pretrained models.

Both compilers start from empty caches, and ours goes first, so it pays for warming PyTorch's tracer up.
With --sizes it only checks the answers, at three sizes of input.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time

import torch
import transformers

from tilewright.bench.rounds import paired, race


def images(batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def tokens(batch, length):
    """Later rows are padded."""
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return {"input_ids": torch.randint(5, 20_000, (batch, length)), "attention_mask": mask.long()}


def patches(batch, side):
    return {**images(batch, side), "interpolate_pos_encoding": side != 224}


def translation(batch, length):
    return {**tokens(batch, length), "decoder_input_ids": tokens(batch, length // 2)["input_ids"]}


def speech(batch, length):
    return {
        "input_features": torch.randn(batch, 80, 3000),
        "decoder_input_ids": tokens(batch, length)["input_ids"],
    }


FLOATS = ("pixel_values", "input_features")
MODELS = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", images, (224, 160, 256)),
    "vit-base": ("AutoModelForImageClassification", "google/vit-base-patch16-224", patches, (224, 224, 160)),
    "bert-base": ("AutoModel", "google-bert/bert-base-uncased", tokens, (128, 31, 200)),
    "t5-small": ("AutoModelForSeq2SeqLM", "google-t5/t5-small", translation, (128, 31, 200)),
    "whisper-tiny": ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", speech, (16, 5, 40)),
    "smollm2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", tokens, (128, 31, 200)),
}


def error(got, expected):
    return float((got[0] - expected[0]).abs().max() / expected[0].abs().max())


def check_sizes(name, model, make, sizes):
    compiled = torch.compile(model, backend="tilewright")
    feeds = [make(batch, size) for batch, size in enumerate(sizes, 1)]
    errors = [error(compiled(**x), model(**x)) for x in feeds]
    print(f"| {name} | {' | '.join(f'{x:.0e}' for x in errors)} |", flush=True)
    # Some inputs are so ill-conditioned that eager mode is itself far from float64's answer.
    doubtful = [(x, gap, model(**x)) for x, gap in zip(feeds, errors) if gap > 2e-4]
    for x, gap, eager in doubtful:
        own = error(eager, model.double()(**{k: v.double() if k in FLOATS else v for k, v in x.items()}))
        print(f"Where ours is {gap:.0e} from eager mode, that is {own:.0e} from float64.")
        if gap > 3 * own:
            raise SystemExit(f"{name} differs from eager mode.")


def race_model(name, model, feeds, seconds):
    runs, firsts = {"eager": lambda: model(**feeds)}, {}
    if any(isinstance(x, torch.nn.Conv2d) for x in model.modules()):
        other = copy.deepcopy(model).to(memory_format=torch.channels_last)
        runs["channels last"] = lambda: other(**feeds)
    for backend, options in (("tilewright", None), ("inductor", {"freezing": True})):
        compiled = torch.compile(copy.deepcopy(model), backend=backend, options=options)
        start = time.perf_counter()
        with torch._inductor.config.patch(freezing=bool(options)):  # which tracing reads too
            compiled(**feeds)
        firsts[backend] = time.perf_counter() - start
        runs[backend] = lambda compiled=compiled: compiled(**feeds)
    with torch.compiler.set_stance("fail_on_recompile"):
        times, gap = race(runs, budget=seconds), error(runs["tilewright"](), runs["eager"]())
    ours = times.pop("tilewright")
    speedup = paired(min(times.values(), key=lambda x: x["ratio"]), ours)
    eager = min(x["median_ms"] for key, x in times.items() if key != "inductor")
    cells = [f"{x:.1f}" for x in (eager, times["inductor"]["median_ms"], ours["median_ms"])]
    cells += [f"{speedup:.2f}", f"{firsts['inductor']:.0f}", f"{firsts['tilewright']:.0f}", f"{gap:.0e}"]
    print(f"| {name} | {' | '.join(cells)} |{'' if ours['clean_rounds'] else ' (busy)'}", flush=True)
    return speedup


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS)[:3], help=f"of: {' '.join(MODELS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=15, help="of racing, for each model")
    parser.add_argument("--sizes", action="store_true")
    args, figures = parser.parse_args(), []
    torch.set_num_threads(args.threads)
    if not args.sizes:
        print("| Model | Eager ms | Inductor ms | Our ms | Speed-up | Its first s | Our first s | Error |")
        print(f"| --- |{' --: |' * 7}")
    for name in args.names:
        kind, repository, make, sizes = MODELS[name]
        model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.no_grad():
            if args.sizes:
                check_sizes(name, model, make, sizes)
            else:
                figures.append(race_model(name, model, make(1, sizes[0]), args.seconds))
    if figures:
        print(f"| Geometric mean | | | | {statistics.geometric_mean(figures):.2f} | | | |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/theirs", TILEWRIGHT_CACHE=f"{caches}/ours")
        main()
