"""Export a model, check that C and C++ get Python's numbers from it, and race it against Python's runtime."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import peers

import tilewright as tw

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))
from exported import Loaded, assert_same, execute, run_on_files  # noqa: E402


def build(args, feeds, folder):
    shapes = None if args.open else {name: array.shape for name, array in feeds.items()}
    model = tw.compile(args.model, threads=args.threads, input_shapes=shapes, records=args.records)
    start = time.perf_counter()
    tw.export(model, folder)
    print(f"export, once compiled: {time.perf_counter() - start:.1f} s")
    for path in (*sorted(folder.glob("libmodel.*")), folder / "model.weights"):
        print(f"{path.name}: {path.stat().st_size:,} bytes")

    execute("cmake", "-S", HERE / "exported_app", "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={folder}")
    execute("cmake", "--build", folder / "build")
    sizes = {f"{n}={m}" for x in model.inputs for n, m in zip(x.shape, feeds[x.name].shape) if n != m}
    ordered, expected = {x.name: feeds[x.name] for x in model.inputs}, list(model.run(feeds).values())
    for program in ("from_c", "from_cxx"):
        command = ["env", "-i", folder / "build" / program, *sizes]
        assert_same(run_on_files(command, folder, ordered, expected, cwd="/"), expected)
        print(f"{program}, with an empty environment: the same bits as Python")
    model.save(folder / "model.tw")


def race(args, feeds, folder):
    start = time.perf_counter()
    with Loaded(folder, threads=args.threads) as library:
        print(f"loading and creating: {1e3 * (time.perf_counter() - start):.0f} ms")
        model = tw.load(folder / "model.tw", threads=args.threads)
        runs = {"Python": lambda: model.run(feeds), "library": lambda: library.run(feeds)}
        for name, result in peers.race(runs, args.rounds).items():
            ratio, clean = result["ratio"], result["clean_rounds"]
            print(f"{name}: {result['median_ms']:.2f} ms, {ratio:.3f} of Python's, in {clean} clean rounds")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="NAME.onnx; NAME.npz beside it gives the inputs")
    parser.add_argument("--open", action="store_true", help="keep the model's dynamic shapes")
    parser.add_argument("--records", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=24, help="0 only builds and checks")
    parser.add_argument("--folder", type=Path, help="keeps the export, or has it from an earlier run")
    args = parser.parse_args()
    feeds = peers.inputs(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch)).resolve()
        if not (folder / "model.tw").exists():
            build(args, feeds, folder)
        if args.rounds:
            race(args, feeds, folder)


if __name__ == "__main__":
    main()
