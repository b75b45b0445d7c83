"""Learn all that ten minutes can tell about a GPU. It needs no network, and writes one file to send to us.

    pip install ".[cuda13,llm]" pytest onnxruntime torch    # or cuda12, rocm, metal, opencl
    python benchmarks/gpu.py

1. It runs tests/hardware, the most basic first, and meanwhile compiles what is to be raced.
2. It races matmuls, ResNet-50, BERT and a decoder against PyTorch, and profiles each of our kernels.
3. It races the two networks on this machine's CPU against ONNX Runtime.
4. It tunes for as long as is left, keeps every measurement, and races again.

Every test and race has a process of its own, so a fault or a hang costs only that one. Each result is a line
of JSON, written as soon as it is known. `gpu_races.py` has the method of the races.
"""

import argparse
import contextlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from tilewright.runtime import available_threads

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ("matmul-4096", "matmul-1024", "resnet50", "bert", "decoder")
PACKAGES = ("torch", "onnx", "onnxruntime", "cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
PYTEST = (sys.executable, "-m", "pytest", "--verbosity=-1", "--tb=short", "-p", "no:cacheprovider")
ONLY_PYTEST = ("-o", "addopts=--import-mode=importlib")  # the project's own options need pytest-xdist
# By which share of the time each step must have ended. What one leaves goes to the next.
TESTS, RACES, CPU_RACES = 0.5, 0.75, 0.85


def note(path, **facts):
    with open(path, "a") as file:
        file.write(json.dumps(facts) + "\n")


class Session:
    def __init__(self, args, folder):
        self.args, self.folder, self.start, self.running = args, folder, time.monotonic(), set()

    def left(self, share=1.0):
        return self.start + share * self.args.seconds - time.monotonic()

    def run(self, kind, name, command, limit):
        """Notes how a process ends, and returns what it printed."""
        start, printed, outcome = time.monotonic(), "", "no time left"
        if limit > 1:
            process = subprocess.Popen(
                [*map(str, command)],
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
            self.running.add(process)
            try:
                printed = process.communicate(timeout=limit)[0]
                outcome = (
                    "failed" if process.returncode > 0 else "crashed" if process.returncode else "passed"
                )
            except subprocess.TimeoutExpired as error:
                printed, outcome = (error.output or b"").decode(errors="replace"), "timed out"
            self.stop(process)
        if kind == "test" and outcome == "passed" and "1 passed" not in printed:
            outcome = "skipped"
        seconds, shown = round(time.monotonic() - start, 1), kind == "machine" or outcome != "passed"
        note(
            self.args.output,
            **{kind: name},
            outcome=outcome,
            seconds=seconds,
            printed=printed[-6000:] * shown,
        )
        print(f"{self.args.seconds - self.left():4.0f} s  {kind} {name}: {outcome}", flush=True)
        return printed

    def stop(self, process):
        """With its own children, such as the tuner's worker."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self.running.discard(process)

    def job(self, name, workload, precision, limit):
        args, script = self.args, Path(__file__).resolve().with_name("gpu_races.py")
        settings = {"target": args.target, "folder": str(self.folder), "output": str(args.output)}
        settings |= {"workload": workload, "precision": precision, "small": args.small, "seconds": limit}
        self.run(
            "job",
            f"{name} {workload} {precision}",
            [sys.executable, script, name, json.dumps(settings)],
            limit,
        )

    def describe_machine(self):
        versions = {x.name: x.version for x in metadata.distributions() if x.name in PACKAGES}
        host = {
            "system": platform.platform(),
            "python": platform.python_version(),
            "cores": available_threads(),
        }
        note(
            self.args.output,
            target=self.args.target,
            small=self.args.small,
            fake=self.args.fake,
            **host,
            **versions,
        )
        tools = [(sys.executable, "-m", "tilewright", "devices"), ("git", "describe", "--always", "--dirty")]
        tools += [("nvidia-smi",), ("rocm-smi", "--showproductname"), ("lscpu",)]
        for command in (x for x in tools if shutil.which(x[0])):
            self.run("machine", " ".join(command).removeprefix(f"{sys.executable} -m "), command, 60)

    def test_and_compile(self, races):
        kind, pytest = self.args.target.split()[0], (*PYTEST, *ONLY_PYTEST)
        wanted = f"{kind} and ({self.args.tests})" if self.args.tests else kind
        listed = self.run(
            "job", "list tests", [*pytest, "--collect-only", "tests/hardware", "-k", wanted], 60
        )
        cores = available_threads()
        with (
            ThreadPoolExecutor(max(1, min(cores // 2, 8))) as testers,
            ThreadPoolExecutor(1 + cores // 4) as builders,
        ):
            try:
                work = [
                    testers.submit(
                        lambda x: self.run("test", x, [*pytest, x], min(self.left(TESTS), 150)), test
                    )
                    for test in listed.splitlines()
                    if "::" in test
                ]
                work += [builders.submit(lambda x: self.job("build", *x, self.left(TESTS)), x) for x in races]
                for each in work:
                    each.result()
            finally:  # after Ctrl-C, nothing more starts
                for pool in (testers, builders):
                    pool.shutdown(wait=False, cancel_futures=True)
                for process in list(self.running):
                    self.stop(process)

    def all(self):
        args, first = self.args, self.args.precisions[0]
        races = [(x, p) for p in args.precisions for x in args.workloads if x != "decoder" or p == first]
        on_cpu = [(x, "cpu") for x in args.workloads if x in ("resnet50", "bert")]
        self.describe_machine()
        self.test_and_compile([*races, *on_cpu])
        for name, share, pairs in (("race", RACES, races), ("race_on_cpu", CPU_RACES, on_cpu)):
            for done, pair in enumerate(pairs):  # so that one that hangs leaves time for the others
                self.job(name, *pair, self.left(share) / max((len(pairs) - done) / 3, 1))
        tuned = [x for x in args.workloads if x in ("matmul-4096", "resnet50")]
        for done, workload in enumerate(tuned):
            self.job("tune", workload, first, self.left() * (1 if done == len(tuned) - 1 else 0.35))


def summarise(path):
    """Whether all went well."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    print("\n| Race | Peer | Peer's µs | Our µs | Speed | Peer / itself | Our error |")
    print("| --- | --- | --: | --: | --: | --: | --: |")
    for x in (x for x in lines if "race" in x):
        times = f"{x['peer_us']:,.0f} | {x['our_us']:,.0f} | {x['speed']:.2f} | {x['noise']:.2f}"
        print(f"| {x['race']} | {x['peer']} | {times} | {x['error']:.1e} |")
    if any(x.get("small") or x.get("fake") for x in lines):
        print("This was a rehearsal, so its times mean nothing.")
    outcomes = {kind: Counter(x["outcome"] for x in lines if kind in x) for kind in ("test", "job")}
    for kind, counts in outcomes.items():
        print(f"{kind.title()}s: {', '.join(f'{n} {outcome}' for outcome, n in counts.items()) or 'none'}")
    print(f"All of it is in {path}.")
    return outcomes["test"]["passed"] and not any(x["failed"] or x["crashed"] for x in outcomes.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="cuda", choices=("cuda", "rocm", "metal", "opencl"))
    parser.add_argument("--seconds", type=float, default=570, help="for everything (default: 570)")
    parser.add_argument("--output", type=Path, help="a new file (default: gpu-DATE-TIME.jsonl)")
    parser.add_argument("--workloads", nargs="*", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument("--precisions", nargs="+", default=["float16", "float32"], help="the first is tuned")
    parser.add_argument("--tests", help="only these, as for pytest -k")
    parser.add_argument("--small", action="store_true", help="rehearse with tiny models, on any device")
    parser.add_argument("--fake", action="store_true", help="rehearse against the tests' fake driver")
    args = parser.parse_args()
    args.output = (args.output or Path(time.strftime("gpu-%Y%m%d-%H%M%S.jsonl"))).resolve()
    try:
        args.output.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"cannot make {args.output}: {error.strerror}. Give another --output.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tilewright-")))
        os.environ["TILEWRIGHT_CACHE"] = str(folder / "cache")
        if args.small:
            os.environ["TILEWRIGHT_TEST_ANY_DEVICE"] = "1"
        if args.fake:
            sys.path.append(str(ROOT / "tests"))
            from fake_drivers import fake_driver

            stack.enter_context(fake_driver(args.target))
        session = Session(args, folder)
        stack.callback(lambda: [*map(session.stop, list(session.running))])
        with contextlib.suppress(KeyboardInterrupt):
            session.all()
    sys.exit(not summarise(args.output))


if __name__ == "__main__":
    main()
