"""The manual's Python samples run, its links lead somewhere, and the messages it quotes exist."""

import ast
import re
from pathlib import Path

import pytest

from tests.configs import brief

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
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


def test_the_files_that_the_architecture_and_the_source_name_exist():
    source = sorted((ROOT / "rllib_ckpt").rglob("*.py"))
    paths = [*source, *(ROOT / "tests").rglob("*.py"), *(ROOT / "scripts").glob("*.py")]
    known = "".join(f"{path.as_posix()}\n" for path in paths)
    for file in [ROOT / "docs" / "architecture.md", *source]:
        named = re.findall(r"`([\w/]+\.py)`", file.read_text(encoding="utf-8"))
        assert [name for name in named if f"/{name}\n" not in known] == [], file


def texts_in(file):
    """Each string in the code but the docstrings, with "..." for an f-string's values."""
    nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "..." for p in node.values)
        elif isinstance(node, ast.Constant) and node not in docstrings:
            yield str(node.value)


def test_the_quoted_messages_are_in_the_source():
    """They are the code spans in the first column of each table that is headed "Message"."""
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    tables = re.findall(r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    quotes = [re.findall(r"`(.+?)`", cell) for cell in cells]
    assert quotes and all(quotes)

    files = (ROOT / "rllib_ckpt").rglob("*.py")
    source = "\n".join(text for file in files for text in texts_in(file))
    patterns = {q: ".+".join(map(re.escape, q.split("..."))) for row in quotes for q in row}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, source)] == []
