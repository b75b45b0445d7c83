"""What a model's records are kept under. It is stored, so a change here needs a migration of old records."""

from tilewright.graph.graph import Node
from tilewright.graph.group import Group
from tilewright.ir.index import Index


def task_key(group: Group, open_size: str = "") -> str:
    """An open size is spelt as `open_size`, or else as its formula."""
    assert group.anchor
    calls = (_call(node, open_size) for node in (group.anchor, *group.chained))
    return " then ".join(calls) + " in float16" * group.half


def _call(node: Node, open_size: str) -> str:
    inputs = [
        f"{'const ' if v.data is not None else ''}{v.dtype}{_spelt(v.shape, open_size)}" for v in node.inputs
    ]
    attrs = [f"{name}={_spelt(value, open_size)}" for name, value in sorted(node.attrs.items())]
    return f"{node.op.__name__}({', '.join(inputs + attrs)})"


def _spelt(value: object, open_size: str) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(_spelt(item, open_size) for item in value)}]"
    return open_size if open_size and isinstance(value, Index) else str(value)
