"""What a checkpoint records of its origin, and `on_save`."""

import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import rllib_ckpt as rc
from rllib_ckpt.rllib import preparing
from tests.cli.test_train import run as cli
from tests.configs import brief


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """Of a repository with a script, which the process seems to run from another folder."""

    def call(*arguments):
        user = "-c", "user.name=test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *user, *arguments], cwd=tmp_path, text=True)

    (script := tmp_path / "train.py").write_text("lr = 1")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(script), raising=False)
    call("init", "-q")
    call("add", ".")
    call("commit", "-qm", "Train")
    return call("rev-parse", "HEAD").strip()


def test_a_checkpoint_tells_where_it_comes_from(build, tmp_path, commit):
    build(brief(), 2).save(teacher := tmp_path / "teacher")
    metadata = {"data": Path("a/b"), "seed": np.int64(3), "api_key": "sk-12345678901234567890"}
    for end in (1, 2):
        rc.warm_start(algorithm := build(brief()), teacher)
        (tmp_path / "train.py").write_text("lr = 2")  # which the first job does not run
        list(rc.Run(tmp_path / "run", metadata=metadata).train(algorithm, end))
    first, second = map(rc.inspect, paths := rc.Run(tmp_path / "run").checkpoints)
    assert [first["git"], second["git"]] == [{"commit": commit, "clean": c} for c in (True, False)]
    assert first["resumed_from"] is None
    assert second["resumed_from"] == {"path": str(paths[0]), "iteration": 1}
    for facts in (first, second):
        assert facts["warm_started_from"] == [{"path": str(teacher), "iteration": 2}]
        assert facts["metadata"] == {"data": "a/b", "seed": 3, "api_key": "<secret>"}
    text = cli("inspect", paths[1])[1]
    assert f"{commit}, with uncommitted" in text and f"{teacher}, iteration 2" in text
    assert f"{paths[0]}, iteration 1" in text and "seed: 3" in text


def test_code_that_git_does_not_track_is_a_change(tmp_path, commit, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "env.py").touch()
    assert preparing.git_facts() == {"git": {"commit": commit, "clean": False}}
    monkeypatch.setenv("PATH", "")
    assert preparing.git_facts() == {}


def test_untracked_files_in_a_submodule_are_no_change(tmp_path, commit):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in "clone -q . lib", "add --no-warn-embedded-repo lib", "commit -qm Lib":
        subprocess.check_call([*git, *arguments.split()], cwd=tmp_path)
    (tmp_path / "lib" / "log.txt").touch()
    assert preparing.git_facts()["git"]["clean"]
    (tmp_path / "lib" / "train.py").write_text("lr = 2")
    assert not preparing.git_facts()["git"]["clean"]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("background", [False, True])
def test_on_save_gets_each_whole_checkpoint_in_the_users_thread(
    build, tmp_path, background, by_hand
):
    def on_save(path, is_best):
        assert threading.current_thread() is threading.main_thread() and rc.verify(path).ok
        seen.append((path.name[-1], is_best))

    run, seen = rc.Run(tmp_path, 1, 1, "score", on_save=on_save), []
    algorithm = build(brief(), background=background)
    results = (algorithm.train() for _ in range(4)) if by_hand else run.train(algorithm, 4)
    for result, score in zip(results, [2, 1, 3, 0], strict=True):
        result["score"] = score
        if by_hand:
            run.save(algorithm, result)
    assert seen == [("1", True), ("2", False), ("3", True), ("4", False)]


def test_an_error_in_on_save_loses_nothing(build, tmp_path):
    with pytest.raises(ZeroDivisionError):
        list(rc.Run(tmp_path, 2, on_save=lambda *_: 1 / 0).train(build(brief()), 4))
    assert rc.Run(tmp_path).latest.name == "checkpoint_000002"
