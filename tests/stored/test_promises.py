"""`promised.txt` is the public surface: each name with its signature, each subcommand with its flags, and
the C header's declarations. A release may add lines to it, or optional parameters to a line, and no more.

`tw.ops` is pinned by its page, and the faces for TVM and ONNX Runtime by those two interfaces.
"""

import argparse
import inspect
import re
from pathlib import Path

import pytest

import tilewright as tw
from tilewright import cluster
from tilewright.cli import build_parser
from tilewright.compat import onnx_backend, onnxruntime
from tilewright.deploy.engine import shipped

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
PROMISED = [line for line in (HERE / "promised.txt").read_text().splitlines() if line]

# The compiler shares these classes with its users, so only part of each is public.
PARTLY_PUBLIC = {
    tw.TensorSpec: ("name", "shape", "dtype", "kind"),
    tw.Layout: ("__init__",),
    tw.te.Tensor: ("name", "shape", "dtype", "rank", "__getitem__", "padded"),
    tw.te.Term: ("dtype", "astype"),
}
ORT_FUNCTIONS = ("get_available_providers", "get_device", "install", "set_default_logger_severity")
MADE_BY_FUNCTIONS = (tw.Model, tw.Function, tw.TokenSequence)


def spelt(name, value):
    if not inspect.isfunction(value):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def members(cls):
    if cls in PARTLY_PUBLIC:
        fields = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}
        return [name for name in PARTLY_PUBLIC[cls] if hasattr(cls, name) or name in fields]
    special = ("__call__",) if cls in MADE_BY_FUNCTIONS else ("__init__", "__call__")
    return [name for name in vars(cls) if name[0] != "_" or name in special]


def python_surface():
    faces = {
        "tw": (tw, tw.__all__),
        "tw.te": (tw.te, tw.te.__all__),
        "tw.cluster": (cluster, cluster.__all__),
        "tw.compat.onnx_backend": (onnx_backend, functions_of(onnx_backend)),
        "tw.compat.onnxruntime": (onnxruntime, ORT_FUNCTIONS),
    }
    for prefix, (module, names) in faces.items():
        for name in names:
            value, path = getattr(module, name), f"{prefix}.{name}"
            if not inspect.isclass(value):
                yield spelt(path, value)
            elif issubclass(value, Exception):
                yield f"{path} derives from {', '.join(base.__name__ for base in value.__bases__)}"
            else:
                yield from (spelt(f"{path}.{x}", getattr(value, x, None)) for x in members(value))


def functions_of(module):
    own = inspect.getmembers(module, lambda x: inspect.isfunction(x) and x.__module__ == module.__name__)
    return [name for name, _ in own if name[0] != "_"]


def command_surface(parser=None, words="tilewright"):
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand, inner in action.choices.items():
                yield f"{words} {subcommand}"
                yield from command_surface(inner, f"{words} {subcommand}")
        elif action.dest != "help":
            takes = "" if action.nargs == 0 else f" <{'|'.join(action.choices or ['value'])}>"
            takes += "..." * (action.nargs in ("+", "*")) + " required" * action.required
            yield f"{words} {', '.join(action.option_strings)}".rstrip() + takes


def declarations(header):
    """Each constant, structure and function, without comments."""
    text = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    found = re.findall(
        r"^#define TW_\w+ [^\n]+|\bTW_\w+ = \w+|^typedef \w+ (?:\w+ )?(?:{.*?} )?\w+;|^\w+ tw_\w+\(.*?\);",
        text,
        re.MULTILINE | re.DOTALL,
    )
    return [" ".join(declaration.split()) for declaration in found]


def surface():
    return [*python_surface(), *command_surface(), *declarations(shipped("package/model.h"))]


def test_every_promise_is_kept():
    assert sorted(set(PROMISED) - set(surface())) == []


def test_nothing_is_public_by_accident():
    assert sorted(set(surface()) - set(PROMISED)) == []


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    flags = set(re.findall(r"--[\w-]+", " ".join(command_surface())))
    assert sorted(flag for flag in flags if not re.search(rf"{flag}(?![\w-])", manual)) == []


@pytest.mark.parametrize("name", cluster.__all__)
def test_the_page_on_clusters_gives_each_signature(name):
    assert f"| `{spelt(name, getattr(cluster, name))}`".replace("'", '"') in (DOCS / "cluster.md").read_text()
