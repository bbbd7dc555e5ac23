"""The manual is short and true: its samples run, and its links, names and messages exist."""

import ast
import inspect
import os
import re
import sys
from pathlib import Path

import pytest

import rllib_ckpt as rc
from rllib_ckpt import cli
from tests.manual import blocks_of, follow, samples_of

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
TUTORIAL = DOCS / "tutorial.md"
FOR_USERS = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
PAGES = [*FOR_USERS, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("contributing/*.md"))]
SLOW = ("README", "tune", "shipping", "runs", "old-checkpoints")


def test_the_users_pages_are_few_and_short():
    assert len(FOR_USERS) <= 10
    assert sum(len(page.read_text().split()) for page in FOR_USERS) <= 12_000


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in filter(samples_of, PAGES)
        if page != TUTORIAL
    ],
)
def test_the_samples_run_in_an_empty_folder(cluster, page, tmp_path, monkeypatch):
    if any("import mlflow" in sample for sample in samples_of(page)):
        monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.chdir(tmp_path)
    exec("\n".join(samples_of(page)), names := {"__name__": "__main__"})
    if algo := names.get("algo"):
        algo.stop()
    if mlflow := names.get("mlflow"):
        steps = mlflow.last_active_run().data.metrics["num_env_steps_sampled_lifetime"]
        assert steps == names["run"].history[-1]["num_env_steps_sampled_lifetime"]


def test_no_python_sample_escapes_that_test():
    for page in PAGES:
        for language, text in blocks_of(page):
            assert language in ("python", "sh", "diff", "text"), page
            assert language != "text" or not re.search(r"\b(rc|algo)\.\w+\(", text), page


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    follow(TUTORIAL)
    output = "".join(capfd.readouterr())
    [edited] = re.findall(r"^This run differs.*\n", TUTORIAL.read_text(), re.MULTILINE)
    assert edited in output and "Resumed from" in output and "Delivered after" in output
    history = (run := rc.Run("runs/courier")).history
    assert [row["training_iteration"] for row in history] == list(range(1, 26))
    returns = [row["env_runners/episode_return_mean"] for row in history]
    lengths = [row["env_runners/episode_len_mean"] for row in history]
    assert max(returns[:10]) > returns[-1] and min(lengths[:10]) > 1.5 * lengths[-1]
    assert rc.load_policy("courier.onnx").source["checkpoint"] == run.best.name


def test_the_reference_has_every_name_argument_and_option():
    page = (DOCS / "reference.md").read_text()
    for name in rc.__all__:
        found = getattr(rc, name)
        takes = inspect.signature(found).parameters if inspect.isfunction(found) else ()
        rows = page if name == "enable" else "".join(re.findall(rf".*`{name}\b.*", page))
        assert [each for each in (name, *takes) if not re.search(rf"\b{each}\b", rows)] == []
    for name, command in cli.main.commands.items():
        [row] = re.findall(rf"^\|.*`{name} [A-Z].*", page, re.MULTILINE)
        options = {each for p in command.params for each in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"--[\w-]+", row)) == {o for o in options if o.startswith("--")}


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
    for file in [DOCS / "contributing" / "architecture.md", *source]:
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
    page = (DOCS / "limits.md").read_text(encoding="utf-8")
    tables = re.findall(r"^\| Message \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    quotes = [re.findall(r"`(.+?)`", cell) for cell in cells]
    assert quotes and all(quotes)

    files = (ROOT / "rllib_ckpt").rglob("*.py")
    source = "\n".join(text for file in files for text in texts_in(file))
    patterns = {q: ".+".join(map(re.escape, q.split("..."))) for row in quotes for q in row}
    assert [quote for quote, pattern in patterns.items() if not re.search(pattern, source)] == []
