"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support.paths import ROOT

import tfkiln
from tfkiln.backends import table

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
DEMO = "examples/waves/model"


def examples_of(page):
    """The commands and the programs that use the model in the repository, and so need nothing else."""
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python" and DEMO in code:
            yield ["-c", code]
        elif language == "sh":
            lines = [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]
            yield from (["-m", *words] for words in lines if words[:1] == ["tfkiln"] and DEMO in words)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples_of(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for arguments in examples_of(page):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_demo_tells_its_waves_apart():
    done = subprocess.run([sys.executable, ROOT / "examples/waves/classify.py"], capture_output=True, text=True)
    assert len(re.findall(r"of a (\w+) wave: \1,", done.stdout)) == 3


def test_fine_tuning_on_litert_lowers_the_loss():
    done = subprocess.run([sys.executable, ROOT / "examples/waves/fine_tune.py"], capture_output=True, text=True)
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", done.stdout))
    assert last < first / 2


@pytest.mark.parametrize(("script", "name"), [("generate_walkthrough", "walkthrough"), ("generate_core_table", "core")])
def test_a_generated_page_is_up_to_date(script, name):
    done = subprocess.run([sys.executable, ROOT / f"scripts/{script}.py"], capture_output=True, text=True, check=True)
    assert done.stdout == next(ROOT.glob(f"docs/**/{name}.md")).read_text(), f"run scripts/{script}.py"


def test_the_manuals_back_ends_work_once_they_are_in_the_table(tmp_path, monkeypatch, capsys):
    page, defined = next(ROOT.glob("docs/**/adding-a-back-end.md")).read_text(), {"__name__": "builtins"}
    for code in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(code, defined)
    monkeypatch.setitem(table.EXPORTERS, "listing", defined["Listing"])
    monkeypatch.setitem(table.BACKENDS, "pointwise", defined["Pointwise"])
    model, x = tfkiln.load(ROOT / "docs/examples/tiny.mlir"), np.arange(128.0).reshape(2, 64)
    for keep in (False, True):
        model.convert(tmp_path / "model.ops", keep_composites=keep)
        assert ("core.clamp" in (tmp_path / "model.ops").read_text()) == keep
    defined["describe"](next(iter(model._core().functions.values())).body, {}, {"arg0_0": 2})
    assert "div ['v3', 'v5'] {} [[2, 64]]" in capsys.readouterr().out
    run = model.compile("pointwise")
    np.testing.assert_array_equal(run(x)["output_0"], model.compile("reference")(x)["output_0"])
    assert "Sum" in run.host_ops and "Sub" not in run.host_ops
