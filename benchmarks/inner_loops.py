"""The inner loops that a model gets on CPUs that are not here: their spills, and llvm-mca's estimate.

A kernel's main loop is taken to be the innermost one in which multiplying instructions are most, and densest.
"""

import argparse
import collections
import re
import subprocess
from pathlib import Path

import peers

from tilewright.driver import compilation_of
from tilewright.link.op_counts import op_counts, spec_of
from tilewright.options import Options
from tilewright.target import parse_target

CHIPS = ("haswell", "znver3", "neoverse-n1", "neoverse-v1", "apple-m1")
PRODUCT = re.compile(r"\s(vfn?madd|vpdp|v?pmaddubsw|fml[as]|[su]+dot|[su]?mla)")
WORD_PRODUCT = re.compile(r"\sv?pmaddwd")  # also what widens the sums of bytes
SPILL = re.compile(r"mm\d+.*\(%rsp\)|\(%rsp\).*mm\d|\s(ld|st)u?[rp]\s+q.*\[(sp|x29)")


def innermost_loops(assembly):
    """The instructions from each label to a jump back to it, where there is no other such loop inside."""
    lines = [line for line in assembly.splitlines() if not re.match(r"\s+[.;]", line)]
    labels, last = {}, -1
    for number, line in enumerate(lines):
        if line.endswith(":"):
            labels[line[:-1]] = number
        elif (start := labels.get((line.split() or [""])[-1], -1)) > last:
            yield lines[start : number + 1]
            last = number


def count(pattern, loop):
    return sum(bool(pattern.search(line)) for line in loop)


def products(loop):
    return count(PRODUCT, loop) or count(WORD_PRODUCT, loop)


def cycles(loop, cpu, mca):
    text = "\n".join(re.sub(r"\.?LBB\w+", "top", line) for line in loop[1:] if not line.endswith(":"))
    command = [mca, f"-mtriple={cpu.triple}", f"-mcpu={cpu.name}", "-iterations=50", "--all-views=false"]
    done = subprocess.run([*command, "--summary-view"], input=f"top:\n{text}", capture_output=True, text=True)
    found = re.search(r"Total Cycles:\s+(\d+)", done.stdout)
    return int(found[1]) / 50 if found else float("nan")


def report(path, chip, args):
    cpu, shapes = parse_target(f"llvm -mcpu={chip}", 2), {k: x.shape for k, x in peers.inputs(path).items()}
    calls = compilation_of(path, cpu, Options(input_shapes=shapes)).lower()
    work, first = collections.Counter(), {}
    for call in calls:
        work[first.setdefault(call.kernel, call)] += op_counts(call)[0]
    for call, operations in work.most_common(args.kernels):
        loops = innermost_loops(call.kernel.code.source("asm"))
        loop = max(loops, key=lambda lines: products(lines) ** 2 / len(lines), default=[""])
        main = call.group.anchor or call.group.nodes[0]
        print(
            f"| {path.stem} | {chip} | {main.op.__name__} {spec_of(call).shapes} "
            f"| {operations / work.total():.0%} | {products(loop)} | {len(loop) - 1} | {count(SPILL, loop)} "
            f"| {products(loop) / cycles(loop, cpu, args.mca):.2f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="NAME.onnx, with NAME.npz beside it")
    parser.add_argument("--chips", nargs="+", default=CHIPS, help=f"default: {' '.join(CHIPS)}")
    parser.add_argument("--kernels", type=int, default=5, help="how many, from the most work down")
    parser.add_argument("--mca", default="llvm-mca-19")
    args = parser.parse_args()
    print("| Model | CPU | Kernel | Work | Products | Instructions | Spills | Products a cycle |")
    print("| --- | --- | --- | --: | --: | --: | --: | --: |")
    for path in args.models:
        for chip in args.chips:
            report(path, chip, args)


if __name__ == "__main__":
    main()
