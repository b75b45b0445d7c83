"""Race Tilewright against ONNX Runtime and OpenVINO, and check its answers. Prints a Markdown table."""

import argparse
import contextlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import peers

import tilewright as tw
from tilewright.bench.agreement import error, standard_for
from tilewright.bench.job import compare
from tilewright.bench.rounds import is_same_build, paired
from tilewright.target import parse_target

MODELS = (
    *("resnet18", "resnet50", "resnet50-int8", "mobilenetv2", "vgg16", "retinaface-resnet50"),
    *("minilm", "minilm-int8", "distilbert", "distilgpt2", "vit-base", "whisper-tiny-encoder"),
)
DYNAMIC_MODELS = (
    *("ocr-detector", "ocr-recogniser", "silero-vad", "resnet50-open", "mobilenetv2-open"),
    *("minilm", "minilm-int8", "distilgpt2"),
)
OTHER_SIZES = ("resnet50@8x3x224x224", "resnet50@1x3x160x160", "minilm@1x16", "minilm@1x384")
TITLES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "untuned": "Untuned",
    "tuned": "Tuned",
    "again": "Noise",
}


def model_and_feeds(folder, name, temporary):
    """NAME@SHAPE is a copy of the model in which every input has that shape, filled by repetition."""
    base, _, size = name.partition("@")
    path = folder / f"{base}.onnx"
    feeds = peers.inputs(path)
    if not size:
        return path, feeds
    shape, model = [int(n) for n in size.split("x")], onnx.load(path)
    for port in model.graph.input:
        for dimension, n in zip(port.type.tensor_type.shape.dim, shape, strict=True):
            dimension.dim_value = n
    for port in model.graph.output:
        port.type.tensor_type.ClearField("shape")
    model.graph.ClearField("value_info")
    onnx.save(model, path := temporary / f"{name}.onnx")
    return path, {key: np.resize(array, shape) for key, array in feeds.items()}


def compile_variants(path, shapes, records, seconds, args):
    """Tilewright's models by name: untuned, and tuned if there are records."""
    options = {
        "target": args.target,
        "threads": args.threads,
        "input_shapes": shapes,
        "precision": args.precision,
    }
    if seconds > 0:
        tw.tune(path, records=records, seconds=seconds, **options)
    variants = {"untuned": tw.compile(path, records=None, **options)}
    if records.exists():
        variants["tuned"] = tw.compile(path, records=records, **options)
    return variants


@contextlib.contextmanager
def busy_cores(count):
    """Other processes that spin for as long as this one lives, at most."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100000))"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield


def race_model(path, feeds, records, args):
    shapes = None if args.dynamic else {name: x.shape for name, x in feeds.items()}
    seconds = 0 if "@" in path.name else args.tune
    variants = compile_variants(path, shapes, records, seconds, args)
    # Two copies of one build can differ in speed, which is no gain from tuning. So it runs once.
    same_build = "tuned" in variants and is_same_build(variants["untuned"], variants["tuned"])
    if same_build:
        del variants["tuned"]
    runs = peers.peers(path, feeds, args.threads, not args.dynamic)
    answers = {name: [np.array(x) for x in run()] for name, run in runs.items()}
    standard = standard_for(onnx.load(path), args.precision)
    outputs = {name: list(model.run(feeds).values()) for name, model in variants.items()}
    errors = {name: error(ours, answers["onnxruntime"], standard) for name, ours in outputs.items()}
    verdicts = {
        name: compare(ours, runs, answers, standard, path, feeds, args.threads)._asdict()
        for name, ours in outputs.items()
    }
    runs["again"] = peers.onnxruntime(path, feeds, args.threads, not args.dynamic)
    runs |= {name: lambda model=model: model.run(feeds) for name, model in variants.items()}
    with busy_cores(args.busy):
        times = peers.race(runs, args.rounds, budget=args.seconds)
    # Chosen once, not per round: the best of two noisy times would flatter the peers.
    faster = min(peers.PEERS, key=lambda name: times[name]["ratio"])
    speedups = {name: paired(times[faster], times[name]) for name in variants}
    speedups["again"] = paired(times["onnxruntime"], times["again"])
    if same_build:
        for figures in (times, speedups, errors):
            figures["tuned"] = figures["untuned"]
    return {
        "times": times,
        "faster_peer": faster,
        "speedups": speedups,
        "same_build": same_build,
        "errors": errors,
        "verdicts": verdicts,
    }


def describe_machine(threads, dynamic=False):
    cpuinfo = Path("/proc/cpuinfo")
    brand = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    packages = ("tilewright", "llvmlite", "onnxruntime", "openvino")
    return {
        "cpu": f"{brand[1] if brand else platform.processor()} ({parse_target().device})",
        "threads": threads,
        "dynamic": dynamic,
        "versions": {name: metadata.version(name) for name in packages},
    }


def means(results):
    """Over the models at their own sizes. A mean over only some of them would not compare with the others."""
    speedups = [result["speedups"] for name, result in results.items() if "@" not in name]
    shared = [name for name in TITLES if speedups and all(name in found for found in speedups)]
    return {name: statistics.geometric_mean(found[name] for found in speedups) for name in shared}


def table(results, machine):
    ours = [name for name in ("untuned", "tuned") if any(name in r["errors"] for r in results.values())]
    timed, compared = [*peers.PEERS, *ours], [*ours, "again"]
    header = [
        "Model",
        *(f"{TITLES[name]} ms" for name in timed),
        *(f"{TITLES[name]} ratio" for name in compared),
        *(f"{TITLES[name]} error" for name in ours),
    ]
    rows, doubts = [header, ["---", *["--:"] * (len(header) - 1)]], []
    for model, result in sorted(results.items(), key=lambda item: "@" in item[0]):
        milliseconds = {name: times["median_ms"] for name, times in result["times"].items()}
        same = ["tuned"] if result["same_build"] else []
        rows.append(
            [
                model,
                *cells(milliseconds, timed, ".2f", same),
                *cells(result["speedups"], compared, ".2f", same),
                *cells(result["errors"], ours, ".1e", same),
            ]
        )
        for name, found in result["verdicts"].items():
            if found["verdict"] != "agree":
                doubts.append(f"{model}, {name}: {found['reason']}")
        if not all(times["clean_rounds"] and times["settled"] for times in result["times"].values()):
            doubts.append(f"Distrust {model}: the machine was busy, or some threads never went to sleep.")
    mean = ["Geometric mean", *[""] * len(timed), *cells(means(results), compared, ".2f"), *[""] * len(ours)]
    rows.insert(2 + sum("@" not in name for name in results), mean)
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    notes = [
        f"{machine['cpu']}, {machine['threads']} threads; {versions}.",
        "A ratio is the faster peer's time over ours. Noise is ONNX Runtime's time over its own.",
    ]
    if any(result["same_build"] for result in results.values()):
        notes.append('"same": tuning changed no schedule, so the mean counts the untuned figure.')
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *notes, *doubts])


def cells(values, names, style, same=()):
    return ["same" if x in same else format(values[x], style) if x in values else "" for x in names]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models_dir", type=Path, help="the folder that make_models.py filled")
    parser.add_argument(
        "names",
        nargs="*",
        help=f"NAME or NAME@SHAPE; default: {' '.join((*MODELS, *OTHER_SIZES))}",
    )
    parser.add_argument("--precision", default="float32", help="ours; the peers stay in float32")
    parser.add_argument("--target", default="cpu", help="ours, to leave out some of this CPU's instructions")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--dynamic",
        action="store_true",
        help=f"leave shapes dynamic for everyone; the default models are then: {' '.join(DYNAMIC_MODELS)}",
    )
    parser.add_argument(
        "--tune", type=float, default=0, metavar="SECONDS", help="for each model at its own size"
    )
    parser.add_argument("--rounds", type=int, default=24, help="at most, for each model")
    parser.add_argument("--seconds", type=float, default=25, help="after which a model gets no more rounds")
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="race beside N spinning processes")
    parser.add_argument("--records-dir", type=Path, help="keep NAME.jsonl here, and use any that exist")
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write every round's times, keeping its other models"
    )
    args = parser.parse_intermixed_args()
    args.names = args.names or (DYNAMIC_MODELS if args.dynamic else (*MODELS, *OTHER_SIZES))
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be 1 or more")
    bases = dict.fromkeys(name.partition("@")[0] for name in args.names)
    files = [args.models_dir / f"{base}.{kind}" for base in bases for kind in ("onnx", "npz")]
    if missing := [str(file) for file in files if not file.exists()]:
        parser.error(f"missing {', '.join(missing)}: run make_models.py first")
    return args


def main():
    args = parse_arguments()
    machine, results = describe_machine(args.threads, args.dynamic), {}
    if args.json and args.json.exists():
        earlier = json.loads(args.json.read_text())
        results = earlier.pop("models")
        if earlier != machine:
            sys.exit(f"{args.json} is for {earlier}, and this run is {machine}. Name another file.")
        if not all("same_build" in result for result in results.values()):
            sys.exit(f"{args.json} does not say which builds were the same. Name another file.")
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.records_dir or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in args.names:
            path, feeds = model_and_feeds(args.models_dir, name, Path(temporary))
            results[name] = race_model(path, feeds, folder / f"{name}.jsonl", args)
            ratios = (
                f"{TITLES[key].lower()} {value:.2f}" for key, value in results[name]["speedups"].items()
            )
            same = " (tuned is the same build)" if results[name]["same_build"] else ""
            print(f"{name}: {', '.join(ratios)}{same}", file=sys.stderr)
            if args.json:  # after each model, so that an interrupted run keeps what it measured
                args.json.write_text(json.dumps({**machine, "models": results}, indent=1))
    print(table(results, machine))
    if wrong := [
        name
        for name, result in results.items()
        if any(found["verdict"] != "agree" for found in result["verdicts"].values())
    ]:
        sys.exit(f"not shown to agree with a peer: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
