"""Tune models to a tolerance, and race the result against our own float32 and int16.

The samples are real: crops of two photographs, and passages of Python's language reference. The error is
on inputs that the tuner never saw, from the other photograph or other topics. Needs the extra `examples`.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import peers
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_image
from tokenizers import Tokenizer

import tilewright as tw
from tilewright.bench.rounds import paired

MODELS = ("resnet50", "minilm", "distilbert", "distilgpt2", "vit-base")
SAMPLES, UNSEEN = 12, 24


def crops(like, photograph, count):
    (name,), rng = like, np.random.default_rng(0)
    image = Image.fromarray(load_sample_image(photograph))
    for _ in range(count):
        side = int(rng.integers(160, min(image.size)))
        x, y = (int(rng.integers(n - side)) for n in image.size)
        pixels = np.asarray(image.resize(like[name].shape[:1:-1], box=(x, y, x + side, y + side)))
        yield {name: np.float32((pixels / 255 - 0.45) / 0.23).transpose(2, 0, 1)[None]}


def passages(path, like, first, count):
    """A decoder's cache is what the model itself makes of the earlier tokens."""
    pasts, length = [name for name in like if name.startswith("past")], like["attention_mask"].shape[1]
    repository = "distilbert/distilgpt2" if pasts else "distilbert/distilbert-base-uncased"
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    texts = [" ".join(text.split()) for text in dict.fromkeys(topics.values()) if len(text) > 1000]
    model = tw.compile(path) if pasts else None
    for text in texts[first : first + count]:
        ids = np.array([tokenizer.encode(text).ids[:length]])
        if not model:
            yield {**like, "input_ids": ids}
            continue
        prompt = {"input_ids": ids[:, :-1], "position_ids": np.arange(length - 1)[None]}
        prompt |= {"attention_mask": np.ones_like(ids[:, :-1])} | {
            name: like[name][:, :, :0] for name in pasts
        }
        _, *presents = model.run(prompt).values()
        yield {**like, "input_ids": ids[:, -1:], **dict(zip(pasts, presents))}


def error(model, exact, feeds):
    pairs = zip(model.run(feeds).values(), exact.run(feeds).values())
    return max(np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs)


def measure(path, args, records):
    like = peers.inputs(path)
    if "input_ids" in like:
        samples, unseen = [*passages(path, like, 0, SAMPLES)], [*passages(path, like, SAMPLES, UNSEEN)]
    else:
        samples, unseen = [*crops(like, "china.jpg", SAMPLES)], [*crops(like, "flower.jpg", UNSEEN)]
    options = {"threads": args.threads, "input_shapes": {name: x.shape for name, x in like.items()}}
    tw.tune(path, records=records, samples=samples, tolerance=args.tolerance, seconds=args.tune, **options)
    models = {name: tw.compile(path, precision=name, **options) for name in ("float32", "int16")}
    models["tuned"] = tw.compile(path, records=records, tolerance=args.tolerance, **options)
    times = peers.race({name: lambda x=x: x.run(unseen[0]) for name, x in models.items()}, 24, budget=8)
    worst = max(error(models["tuned"], models["float32"], feeds) for feeds in unseen)
    return [paired(times[name], times["tuned"]) for name in ("float32", "int16")], worst


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models_dir", type=Path, help="the folder that make_models.py filled")
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(MODELS)}")
    parser.add_argument("--tolerance", type=float, default=1e-2)
    parser.add_argument("--tune", type=float, default=60, metavar="SECONDS")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_intermixed_args()
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names or MODELS:
            rows[name] = measure(args.models_dir / f"{name}.onnx", args, Path(folder, f"{name}.jsonl"))
    print("| Model | Over float32 | Over int16 | Error on unseen inputs |\n| --- | --: | --: | --: |")
    for name, (ratios, worst) in rows.items():
        print(f"| {name} | {ratios[0]:.2f} | {ratios[1]:.2f} | {worst:.1e} |")
    means = map(statistics.geometric_mean, zip(*(ratios for ratios, _ in rows.values())))
    print("| Geometric mean | {:.2f} | {:.2f} | |".format(*means))


if __name__ == "__main__":
    main()
