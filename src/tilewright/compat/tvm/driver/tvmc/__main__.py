"""The `tvmc` command. It has only TVM's flags, so that what was a unique prefix there is one here."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import tilewright as tw
from tilewright.compat.tvm import native
from tilewright.compat.tvm.driver import tvmc
from tilewright.compat.tvm.workload import of_model

_TARGET_OPTIONS = {
    "llvm": "mattr mcpu mtriple num-cores",
    "cuda": "arch max_num_threads",
    "rocm": "mattr mcpu mtriple",
}
# A flag that ends in = takes a value, and one that ends in + takes several.
_MODEL_FLAGS = """model-format= target-host= tuning-records= desired-layout= desired-layout-ops+
    mixed-precision mixed-precision-ops+ mixed-precision-calculation-type= mixed-precision-acc-type="""
_FLAGS = {
    "compile": f"""{_MODEL_FLAGS} cross-compiler= cross-compiler-options= disabled-pass= dump-code=
        dump-offloads= executor= module-name= pass-config= print-pass-times runtime=""",
    "tune": f"""{_MODEL_FLAGS} cache-line-bytes= early-stopping= enable-autoscheduler include-simple-tasks
        log-estimated-latency max-local-memory-per-block= max-shared-memory-per-block= max-threads-per-block=
        max-vthread-extent= min-repeat-ms= num-cores= number= parallel= repeat= rpc-key= rpc-tracker= timeout=
        tuner= vector-unit-bytes= warp-size=""",
    "run": "device= end-to-end fill-mode= print-time print-top= profile rpc-key= rpc-tracker=",
}
_KINDS: dict[str, dict[str, Any]] = {"=": {}, "+": {"nargs": "+"}}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tvmc", description="TVM's command line, over Tilewright's compiler.")
    parser.add_argument("--version", action="version", version=f"tilewright {tw.__version__}")
    parser.add_argument("-v", "--verbose", action="count")
    commands = parser.add_subparsers(dest="command", required=True)
    compile, tune, run = (
        commands.add_parser(name, help=f"{name} a model", argument_default=argparse.SUPPRESS)
        for name in _FLAGS
    )
    for command, flags, execute in zip((compile, tune, run), _FLAGS.values(), (_compile, _tune, _run)):
        command.set_defaults(execute=execute)
        command.add_argument("FILE")
        for flag in flags.split():
            command.add_argument(f"--{flag.rstrip('=+')}", **_KINDS.get(flag[-1], {"action": "store_true"}))
    for command in (compile, tune):
        command.add_argument("--target", default="llvm")
        command.add_argument("--input-shapes", help='as in "data:[1,3,224,224]"')
        for kind, keys in _TARGET_OPTIONS.items():
            for key in keys.split():
                command.add_argument(f"--target-{kind}-{key}", dest=f"-{key}", metavar="VALUE")
    compile.add_argument("-o", "--output", default="module.tar")
    compile.add_argument("-f", "--output-format")
    compile.add_argument("-O", "--opt-level", type=int)
    compile.add_argument("-v", "--verbose", action="count")
    tune.add_argument("-o", "--output", required=True)
    tune.add_argument("--trials", type=int)
    tune.add_argument("--tasks", type=native.task_numbers, help='"list", or numbers as in 0,2-4')
    run.add_argument("-i", "--inputs")
    run.add_argument("-o", "--outputs")
    run.add_argument("--repeat", type=int)
    run.add_argument("--number", type=int)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    execute, path = options.pop("execute"), options.pop("FILE")
    del options["command"], options["verbose"]
    return native.cli.reporting(lambda: execute(path, options))


def _loaded(path: str, options: dict[str, Any]) -> tuple[tvmc.TVMCModel, str]:
    """The model and the target, whose flags are taken out of the options."""
    text = options.pop("input_shapes", None)
    shapes: Any = text and native.SHAPES.read(text, {})
    model = tvmc.load(path, options.pop("model_format", None), shapes)
    added = [f"{key}={options.pop(key)}" for key in list(options) if key.startswith("-")]
    return model, " ".join([options.pop("target"), *added])


def _compile(path: str, options: dict[str, Any]) -> None:
    tvmc.compile(*_loaded(path, options), package_path=options.pop("output"), **options)


def _tune(path: str, options: dict[str, Any]) -> None:
    model, target = _loaded(path, options)
    if options.get("tasks") == "list":
        print(*native.list_tasks([x.native for x in of_model(model.mod, target, model.params)]), sep="\n")
    else:
        tvmc.tune(model, target, options.pop("output"), options.pop("tuning_records", None), **options)


def _run(path: str, options: dict[str, Any]) -> None:
    """`tilewright run` has the same flags, but for these few. It always times from end to end."""
    tvmc.check_local(options)
    options.pop("end_to_end", None)
    if "number" in options:
        options["repeat"] = options.get("repeat", 1) * options.pop("number")
    if "outputs" in options:  # as NumPy names it
        options["outputs"] = options["outputs"].removesuffix(".npz") + ".npz"
        native.check_not_a_source(options["outputs"], native.sources_at(path), "Name another file with -o.")
    package = tvmc.TVMCPackage(path)
    words = [f"--{name.replace('_', '-')}" + ("" if x is True else f"={x}") for name, x in options.items()]
    args = native.cli.build_parser().parse_args(["run", *words, "--", package.lib_path])
    args.execute(args)


if __name__ == "__main__":
    sys.exit(main())
