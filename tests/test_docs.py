"""The manual is true: its tutorial runs, and it lists exactly what is public."""

import inspect
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from compiling import tasks_of
from exported import STRICT, execute, export_with, lookup
from onnx_builder import check_node, randn
from small_models import assert_right, convolution
from spaces.test_microkernel import by_default, product

import tilewright as tw
from tilewright import backends, frontend
from tilewright.deploy.engine import shipped
from tilewright.frontend.onnx.converters import CONVERTERS
from tilewright.spaces import CPU_SPACES
from tilewright.target import parse_target
from tilewright.target.instructions import INSTRUCTIONS

DOCS = Path(__file__).parent.parent / "docs"
API = (DOCS / "api.md").read_text()


@pytest.mark.slow
def test_the_kernel_tutorial_runs(tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "kernels.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})
    assert (tmp_path / "matmul.tw").exists()


@pytest.mark.slow
def test_the_gpu_examples_run():
    exec("\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "gpu.md").read_text(), re.DOTALL)), names := {})
    assert "mma.sync" in str(names["s"])
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "gpu-kernels.md").read_text(), re.DOTALL)), names
    )
    assert "dp4a" in str(names["s"])


@pytest.fixture
def names(monkeypatch):
    """What the examples for contributors define. What they register is undone afterwards."""
    monkeypatch.setattr(frontend, "OPENERS", [])
    monkeypatch.setattr(backends, "BACKENDS", dict(backends.BACKENDS))
    monkeypatch.setitem(INSTRUCTIONS, "udot", None)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "contributing.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), defined := {"__name__": "builtins"})
    return defined


def test_the_contributors_front_end_works(names, tmp_path):
    np.save(path := tmp_path / "layer.npy", randn(20, 7))
    model = tw.compile(path)
    np.testing.assert_allclose(model.run({"x": randn(3, 20)})["y"], randn(3, 20) @ randn(20, 7), atol=1e-5)
    with pytest.raises(tw.InputError, match="another file"):
        model.save(path)


def test_the_contributors_back_end_works(names):
    (model, feeds), host = convolution(64, 28), parse_target("cpu")
    device = names["SmallCpu"](**vars(host))
    assert [len(tasks_of(model, x)[0].variants) > 1 for x in (host, device)] == [True, False]
    assert_right(tw.compile(model, target=device), model, feeds)


def test_the_contributors_instruction_is_used(names):
    kernel, cpu = product(("uint8", "uint8", "int32")), parse_target("llvm -mcpu=neoverse-n1")
    assert "udot" in backends.compile_kernel(by_default(kernel, cpu), cpu).source("asm")


def test_the_contributors_operator_and_space_work(names, monkeypatch):
    monkeypatch.setitem(CONVERTERS, "Softsign", names["CONVERTERS"]["Softsign"])
    check_node("Softsign", randn(5, 37))

    spaces = replace(CPU_SPACES, by_structure=(names["RowSpace"], *CPU_SPACES.by_structure))
    x = tw.te.placeholder((5, 37))
    f = tw.build([x, names["softsign"](x)], space=spaces.choose)
    assert "vectorize" in str(f.schedule)
    np.testing.assert_allclose(f(randn(5, 37)), randn(5, 37) / (1 + abs(randn(5, 37))), rtol=1e-6)


def test_the_pages_on_the_code_name_only_files_that_exist():
    pages = "".join((DOCS / name).read_text() for name in ("architecture.md", "contributing.md"))
    paths, roots = (
        re.findall(r"`([\w./]+(?:\.py|\.ll|\.h|\.txt|/))`", pages),
        (DOCS.parent, Path(tw.__path__[0])),
    )
    assert paths and [path for path in paths if not any((root / path).exists() for root in roots)] == []


@pytest.mark.slow
@pytest.mark.parametrize(("language", "compiler"), [("c", "cc -std=c99"), ("cpp", "g++ -std=c++17")])
def test_the_deployment_examples_run(tmp_path, language, compiler):
    (code,) = re.findall(rf"```{language}\n(.*?)```", (DOCS / "deployment.md").read_text(), re.DOTALL)
    (export_with(lookup(), tmp_path) / f"main.{language}").write_text(code)
    execute(*compiler.split(), *STRICT, "-pedantic", f"main.{language}", "libmodel.a", cwd=tmp_path)
    assert execute(tmp_path / "a.out") == "4\n"


def test_the_deployment_page_lists_every_function_and_status_of_the_header():
    names = re.findall(r"^tw_status tw(_\w+)\(|^    TW(_\w+) = ", shipped("package/model.h"), re.MULTILINE)
    page = (DOCS / "deployment.md").read_text().lower()
    assert len(names) > 15 and [n for n in map("".join, names) if f"`model{n.lower()}" not in page] == []


def test_the_package_exports_what_the_page_lists():
    assert set(re.findall(r"`tw\.([A-Za-z]\w*)", API)) == set(tw.__all__)
    assert all(hasattr(tw, name) for name in tw.__all__)


def test_every_name_of_te_and_every_public_method_is_listed():
    methods = [
        name for owner in (tw.Model, tw.Function, tw.Schedule) for name in vars(owner) if name[0] != "_"
    ]
    assert [name for name in (*tw.te.__all__, *methods) if not re.search(rf"[`.]{name}\b", API)] == []


@pytest.mark.parametrize(
    ("owner", "prefix"), [(tw, "tw."), (tw.te, ""), (tw.Schedule, ""), (tw.Function, "f.")]
)
def test_listed_signatures_name_the_real_parameters(owner, prefix):
    listed = re.findall(rf"^\| `{re.escape(prefix)}(\w+)\(([^`]*)\)`", API, re.MULTILINE)
    listed = [(name, text) for name, text in listed if hasattr(owner, name) and "..." not in text]
    assert listed
    for name, text in listed:
        real = [p for p in inspect.signature(getattr(owner, name)).parameters if p != "self"]
        assert re.findall(r"(?:^|, )\*?([a-z]\w*)", text) == real


@pytest.mark.slow
def test_the_pytorch_examples_run():
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "pytorch.md").read_text(), re.DOTALL)),
        names := {},
    )
    np.testing.assert_allclose(names["y"], names["model"](names["x"]).detach(), atol=1e-5)
