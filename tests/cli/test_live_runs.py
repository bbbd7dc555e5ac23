"""`verify`, `list` and `evaluate --all` on a run that writes and deletes checkpoints meanwhile."""

import json
import shutil

import pytest

import rllib_ckpt as rc
from rllib_ckpt.cli import ranking
from rllib_ckpt.reading.catalog import listing, newest
from rllib_ckpt.rllib import layout
from rllib_ckpt.storage import finding, unfinished
from rllib_ckpt.storage.location import locate
from tests.buffers.filling import rot
from tests.cli.test_train import run
from tests.configs import brief

STATE = "learner_group/learner/state.pkl"
COMMANDS = {
    "verify": (["verify"], "subject"),
    "list": (["list"], "path"),
    "evaluate": (["evaluate", "--all", "--episodes", 1], "checkpoint"),
}
each_command = pytest.mark.parametrize("command", COMMANDS)


@pytest.fixture
def saves(build, tmp_path):
    """Fills the run's folder with copies of one checkpoint."""
    build(brief()).save(tmp_path / "saved")

    def add(*names):
        for name in names:
            shutil.copytree(tmp_path / "saved", tmp_path / "run" / name)
        return tmp_path / "run"

    return add


def seen(command, folder):
    arguments, key = COMMANDS[command]
    code, text = run(*arguments, folder, "--json")
    rows = json.loads(text[text.index("{") :])["checkpoints"]
    return code, sorted(locate(row[key]).name for row in rows)


def after_each_search(monkeypatch, folder, *actions):
    search, left = finding.checkpoints, list(actions)

    def checkpoints(place):
        found = search(place)
        if left and place.path == locate(folder).path:
            left.pop(0)()
        return found

    monkeypatch.setattr(finding, "checkpoints", checkpoints)


@each_command
def test_what_is_pruned_is_left_out_and_damage_is_not(saves, monkeypatch, command):
    folder = saves(*(f"checkpoint_00000{n}" for n in (1, 2, 3, 4)))

    def prune():
        unfinished.delete(locate(folder / "checkpoint_000001"))
        unfinished.mark(locate(folder / "checkpoint_000002"))
        (folder / "checkpoint_000002" / "algorithm_state.pkl").unlink()

    after_each_search(monkeypatch, folder, prune)
    assert seen(command, folder) == (0, ["checkpoint_000003", "checkpoint_000004"])
    rot(folder / "checkpoint_000003" / STATE)
    assert seen(command, folder)[0] == 1


@each_command
def test_all_that_were_found_are_replaced(saves, monkeypatch, command):
    folder = saves("resume_point_000001")

    def roll():
        (old,) = folder.iterdir()
        saves(f"resume_point_{int(old.name[-6:]) + 1:06d}")
        unfinished.delete(locate(old))

    after_each_search(monkeypatch, folder, roll, roll, roll)
    assert seen(command, folder) == (0, ["resume_point_000004"])


def test_one_that_was_named_and_is_pruned_is_no_damage(saves, monkeypatch):
    named = saves("checkpoint_000001") / "checkpoint_000001"
    after_each_search(monkeypatch, named, lambda: unfinished.delete(locate(named)))
    with pytest.raises(rc.CheckpointError, match="was deleted before"):
        rc.verify(named)


@pytest.mark.parametrize(
    "command, owner, name", [("list", listing._Budget, "check"), ("evaluate", ranking, "evaluate")]
)
def test_one_is_pruned_at_the_last_moment(saves, monkeypatch, command, owner, name):
    folder, original = saves("checkpoint_000001", "checkpoint_000002"), getattr(owner, name)

    def too_late(*args, **kwargs):
        if args[-1].name == "checkpoint_000002":
            unfinished.delete(args[-1])
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, too_late)
    assert seen(command, folder) == (0, ["checkpoint_000001"])


@pytest.mark.parametrize("opened", [newest.opened, lambda at: layout.source_at(locate(at), True)])
@pytest.mark.parametrize("has_older", [False, True])
def test_a_reader_of_the_newest_follows_the_run(saves, monkeypatch, said, has_older, opened):
    folder = saves(*["checkpoint_000001"] * has_older, "resume_point_000002")

    def roll():
        unfinished.delete(locate(saves("resume_point_000003") / "resume_point_000002"))

    after_each_search(monkeypatch, folder, roll)
    with opened(folder) as source:
        assert source.origin.name == "resume_point_000003"
    assert not any("Falling back" in line for line in said())
