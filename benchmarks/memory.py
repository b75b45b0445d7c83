"""The peak memory of a process that loads a model and runs it, against ONNX Runtime's. Linux only.

Each is a fresh interpreter that imports NumPy and its runtime, and nothing else.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
from race import DYNAMIC_MODELS, MODELS

import tilewright as tw

PROCESS = """
import sys, numpy
path, inputs, threads = sys.argv[1:]
feeds = dict(numpy.load(inputs))
{load}
for _ in range(3):
    {run}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
OURS = PROCESS.format(
    load="import tilewright\nmodel = tilewright.load(path, int(threads))", run="model.run(feeds)"
)
THEIRS = PROCESS.format(
    load="import onnxruntime\noptions = onnxruntime.SessionOptions()\n"
    "options.intra_op_num_threads = int(threads)\n"
    "session = onnxruntime.InferenceSession(path, options, providers=['CPUExecutionProvider'])",
    run="session.run(None, feeds)",
)


def peak_megabytes(script, model, inputs, threads):
    command = [sys.executable, "-c", script, model, inputs, str(threads)]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout) * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models_dir", type=Path, help="the folder that make_models.py filled")
    parser.add_argument("names", nargs="*", help="default: those of race.py")
    parser.add_argument("--dynamic", action="store_true", help="leave shapes dynamic")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-winograd", dest="winograd", action="store_false")
    args = parser.parse_intermixed_args()
    print("| Model | ONNX MB | `.tw` MB | ONNX Runtime's peak MB | Our peak MB | Ours over theirs |")
    print("| --- | --: | --: | --: | --: | --: |")
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.names or (DYNAMIC_MODELS if args.dynamic else MODELS):
            source, saved = args.models_dir / f"{name}.onnx", Path(folder, "model.tw")
            shapes = None if args.dynamic else {key: x.shape for key, x in peers.inputs(source).items()}
            tw.compile(source, threads=args.threads, input_shapes=shapes, winograd=args.winograd).save(saved)
            theirs, ours = (
                peak_megabytes(script, path, source.with_suffix(".npz"), args.threads)
                for script, path in ((THEIRS, source), (OURS, saved))
            )
            ratios.append(ours / theirs)
            sizes = [*(path.stat().st_size / 1e6 for path in (source, saved)), theirs, ours]
            print(f"| {name} | {' | '.join(f'{n:.0f}' for n in sizes)} | {ratios[-1]:.2f} |", flush=True)
    print(f"| Geometric mean | | | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
