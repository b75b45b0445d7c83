"""What a language model needs beside its graph. It travels in the program, and so in a `.tw` file."""

import json
from dataclasses import asdict, dataclass, field

from tilewright.errors import InputError
from tilewright.frontend import Port

STATE_ROOM = 1024  # the capacity of a state that is made up, for timing


@dataclass(frozen=True)
class Language:
    context: int  # the most tokens of a sequence
    tokenizer: str = ""  # as in a tokenizer.json
    why_no_tokenizer: str = ""
    chat_template: str = ""
    named_tokens: dict[str, str] = field(default_factory=dict)  # for the template, such as bos_token
    stop_tokens: list[int] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)

    @staticmethod
    def from_json(text: str) -> "Language":
        return Language(**json.loads(text))


def decoder_ports(
    width: int, dtype: str, vocabulary: int, capacity: int | None = None
) -> tuple[list[Port], list[Port]]:
    """As `graph/decoder.py` makes them."""
    inputs = [Port("tokens", "int64", ("tokens",)), Port("position", "int64", ())]
    return [*inputs, Port("state", dtype, (capacity or "capacity", width))], [
        Port("logits", "float32", (vocabulary,))
    ]


def check_nothing_given(shapes: object, values: object) -> None:
    if shapes or values:
        raise InputError("a language model takes no input_shapes or input_values. Leave them out.")
