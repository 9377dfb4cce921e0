"""The manual's code runs, and what it copies from the code is current."""

import re
import runpy

import pytest
import torch
from support import ROOT, STRICT, run_command

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    )


def with_marks(page):
    downloads = any("HuggingFaceTB/" in block for block in blocks(page, "python"))
    return pytest.param(
        page, id=page.name, marks=[pytest.mark.pretrained, pytest.mark.each_torch] * downloads
    )


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if blocks(page, "python")])
def test_a_pages_code_runs_with_no_fallback(page):
    output = run_command("-c", "\n".join(blocks(page, "python")), env=STRICT)
    promised = re.findall(r"^print\(.*\)  # (.*)$", "\n".join(blocks(page, "python")), re.MULTILINE)
    assert promised
    assert set(promised) <= set(output.splitlines())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it lacks some of the ops")
def test_the_op_coverage_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "op_coverage.py"))
    assert script["page"]() == script["PAGE"].read_text(encoding="utf-8")


@pytest.mark.parametrize(("language", "file"), [("json", "scale.json"), ("wgsl", "scale.wgsl.jinja")])
def test_the_kernel_in_the_manual_is_the_example(language, file):
    assert blocks(ROOT / "docs" / "kernels.md", language) == [
        (ROOT / "examples" / "scale" / file).read_text()
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
