"""What a language model needs beside its graph. It travels in the program, and so in a `.tw` file."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from tilewright.errors import InputError
from tilewright.frontend import Frontend, Port
from tilewright.runtime.feeds import Shapes, Values
from tilewright.runtime.program import STATE_ROOM

if TYPE_CHECKING:
    from tilewright.graph.graph import Graph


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


class DecoderFrontend(Frontend):
    """Of a model that `graph/decoder.py` builds. Its subclass sets the sizes of the ports."""

    vocabulary: int
    state: Port

    @abstractmethod
    def build(self) -> "Graph": ...

    def ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        inputs = [Port("tokens", "int64", ("tokens",)), Port("position", "int64", ()), self.state]
        return inputs, [Port("logits", "float32", (self.vocabulary,))]

    def to_graph(self, shapes: Shapes | None, values: Values | None) -> "Graph":
        if shapes or values:
            raise InputError("a language model takes no input_shapes or input_values. Leave them out.")
        return self.build()

    def sample_shapes(self) -> Shapes:
        return {"state": self.state.spec.shape_with([STATE_ROOM]), "tokens": (1,)}

    def index_limit(self, name: str) -> int:
        return {"tokens": self.vocabulary, "position": 1}.get(name, 0)
