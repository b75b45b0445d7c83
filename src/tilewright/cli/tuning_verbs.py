"""The flags of the verbs that tune."""

from tilewright.cli.flags import Verb, count, model_flags, seconds


def add_tuning_verbs(verb: Verb) -> None:
    tune = verb("tune", "measure schedules for a model", "tune model.onnx -o model.jsonl --time 120")
    model_flags(tune, "an ONNX file", records=False)
    tune.add_argument(
        "-o", "--output", metavar="FILE", help="records to append to (default: MODEL.jsonl, here)"
    )
    tune.add_argument("--time", type=seconds, metavar="SECONDS", help="stop after this long (default: 60)")
    tune.add_argument("--trials", type=count, metavar="N", help="stop after this many measurements")
