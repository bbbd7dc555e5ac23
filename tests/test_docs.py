"""Every Python sample of the manual runs, a page at a time, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

from tests.configs import brief

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SLOW = ("README", "tune", "serving", "runs", "migrating")


def samples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in filter(samples_of, PAGES)
    ],
)
def test_the_samples_run(build, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build(brief(), 1).save("checkpoint")
    exec("\n".join(samples_of(page)), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
