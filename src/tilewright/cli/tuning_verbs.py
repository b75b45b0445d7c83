"""The flags of the verbs that tune."""

import argparse

from tilewright.cli.flags import Verb, count, json_flag, model_flags, scheduler_flags, seconds, tasks


def add_tuning_verbs(verb: Verb) -> None:
    tune = verb("tune", "measure schedules for a model", "tune model.onnx -o model.jsonl --time 120")
    model_flags(tune, "an ONNX file", records=False)
    tune.add_argument(
        "-o", "--output", metavar="FILE", help="records to append to (default: MODEL.jsonl, here)"
    )
    tune.add_argument("--time", type=seconds, metavar="SECONDS", help="stop after this long (default: 60)")
    tune.add_argument("--trials", type=count, metavar="N", help="stop after this many measurements")
    tune.add_argument(
        "--tasks", type=tasks, metavar="TASKS", help='"list" to number them, or those to tune, as in 0,2-4'
    )
    scheduler_flags(tune, "measure on the workers of this scheduler")
    json_flag(tune)
    _add_records(verb)


def _add_records(verb: Verb) -> None:
    records = verb("records", "show, merge or prune tuning records", "records show model.jsonl")
    actions = records.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example: tilewright records {name} {example}"
        return actions.add_parser(name, help=summary, description=summary, epilog=epilog)

    show = action("show", "list each task's best record and its failures", "model.jsonl")
    json_flag(show)
    merge = action(
        "merge", "add the records of several files to one, each once", "a.jsonl b.jsonl -o all.jsonl"
    )
    for parser in (show, merge):
        parser.add_argument("files", nargs="+", metavar="FILE", help="records that `tune` wrote")
    merge.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to add to, or to make")
    prune = action("prune", "drop all but the records that compiling can use", "model.jsonl")
    prune.add_argument("file", metavar="FILE", help="the records to rewrite")
