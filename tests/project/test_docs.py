import re

import pytest

from support.pages import ROOT, run_samples, samples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# ONNX Runtime's page runs in that runtime's own environment, under `make test-ort`.
RUNNABLE = [page for page in PAGES if samples(page) and page.name != "onnxruntime.md"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_samples_of_a_page_run_in_order(page, tmp_path):
    run_samples(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
