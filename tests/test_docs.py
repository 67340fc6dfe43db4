"""The manual's examples run, and it names everything public."""

import inspect
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import adasto

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    with jax.numpy_rank_promotion("allow"):
        for example in examples(page):
            exec(compile(example, page.name, "exec"), names)
        for name in [name for name in names if name.startswith("test_")]:
            names[name](adasto_runs=lambda cpu, accelerator=None: cpu)
    plt.close("all")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_reference_covers_every_public_name():
    sections = dict(
        re.findall(r"## `(.+?)`\n(.*?)(?=\n## |\Z)", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    )
    modules = [x for name in adasto.__all__ if inspect.ismodule(x := getattr(adasto, name))]
    for module in (adasto, *modules):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                assert f"`{name}`" in sections[module.__name__]
                assert value.__doc__
