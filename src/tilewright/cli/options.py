"""The flags that say how a model is compiled, as the driver takes them."""

import argparse

from tilewright.compiler import Options


def options_of(args: argparse.Namespace) -> Options:
    return Options(
        records=getattr(args, "tuning_records", None),
        input_shapes=args.input_shapes,
        winograd=args.winograd,
        precision=args.precision,
        input_values=args.input_values,
    )
