"""`rllib-ckpt list`."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
from ray import tune

import rllib_ckpt as rc
from rllib_ckpt.errors import StorageError
from rllib_ckpt.reading.catalog import listing
from rllib_ckpt.storage import finding, manifest
from rllib_ckpt.storage.location import Location, locate
from tests.buffers.filling import full, rot, wide
from tests.cli.test_train import run
from tests.configs import RELEASES, STACKS, brief, tiny


def listed(path, code=0):
    found, text = run("list", path, "--json")
    assert found == code, text
    return json.loads(text)["checkpoints"]


def column(rows, name):
    return [row[name] for row in rows]


@pytest.mark.parametrize("stack", STACKS)
def test_plain_saves_have_their_steps_and_return(build, stack, tmp_path):
    algorithm, returns = build(tiny("PPO", stack)), []
    algorithm.save(tmp_path / "untrained")
    for name in ("z", "[b]a\x1b[2J", "final"):
        returns.append(algorithm.train()["env_runners"]["episode_return_mean"])
        algorithm.save(tmp_path / name)
    rows = listed(tmp_path)
    assert column(rows, "iteration") == [0, 1, 2, 3] and column(rows, "return") == [None, *returns]
    assert column(rows, "steps") == [None, 64, 128, 192] and 0 <= rows[0]["age"] < 600
    assert [row["name"] for row in rows if row["newest"]] == ["final"]
    assert [row["return"] for row in rows if row["best"]] == [max(returns)]
    files = [file for file in (tmp_path / "z").rglob("*") if file.is_file()]
    assert rows[1]["size"] == sum(file.stat().st_size for file in files)
    _, text = run("list", tmp_path)
    assert "[b]a" in text and text.replace("\n", "").isprintable()

    algorithm.restore(tmp_path / "z")
    algorithm.save(tmp_path / "again")
    (row,) = listed(tmp_path / "again")
    assert (row["steps"], row["return"]) == (64, returns[0])


def test_the_runs_own_metric_and_damage(build, tmp_path):
    algorithm = build(brief())
    for result in rc.Run(tmp_path, every=1, best="loss", mode="min").train(algorithm, 5):
        result["loss"] = [0.003, 0.002, 0.001, 4, 5][algorithm.iteration - 1]
    os.truncate(tmp_path / "checkpoint_000003" / "algorithm_state.pkl", 5)
    (tmp_path / "checkpoint_000004" / "rllib_ckpt.json").unlink()
    (tmp_path / "checkpoint_000005" / "rllib_ckpt.json").write_text("{")
    (tmp_path / "checkpoint_000006").mkdir()
    rows = listed(tmp_path, code=1)
    assert column(rows, "health") == ["ok", "ok", *["damaged"] * 4]
    _, text = run("list", tmp_path)
    assert text.splitlines()[2].endswith("newest, best") and "0.002" in text.splitlines()[2]
    assert "checkpoint_000003: algorithm_state.pkl: expected" in text and "lowest loss" in text
    assert run("list", tmp_path / "nowhere")[0] == 2


def test_it_imports_neither_ray_nor_torch(build, tmp_path):
    list(rc.Run(tmp_path, every=1).train(build(brief()), 2))
    script = (
        "import sys; from rllib_ckpt.cli import main;"
        "main(['list', sys.argv[1]], standalone_mode=False);"
        "print({'ray', 'torch'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.endswith("set()\n")


def test_only_what_was_hashed_is_ok_and_the_marks_come_first(build, tmp_path, monkeypatch):
    algorithm = build(brief())
    for result in rc.Run(tmp_path, every=1, best="loss", mode="min").train(algorithm, 5):
        result["loss"] = algorithm.iteration
    monkeypatch.setattr(listing, "_HASHED_BYTES", 3.5 * listed(tmp_path)[0]["size"])
    assert column(listed(tmp_path), "health") == ["ok", "unchecked", "unchecked", "ok", "ok"]
    monkeypatch.undo()

    monkeypatch.setattr(listing, "_HASHED_CHECKPOINTS", 4)
    for name in ("checkpoint_000001", "checkpoint_000005"):
        rot(tmp_path / name / "algorithm_state.pkl")
    rows = listed(tmp_path, code=1)
    assert column(rows, "health") == ["damaged", "ok", "unchecked", "ok", "damaged"]
    assert rows[1]["best"] and rows[3]["newest"]
    entries = listing.entries(finding.checkpoints(locate(tmp_path)))
    assert {entry.health for entry in entries} == {"unchecked"}


def test_a_linked_segment_is_read_once_and_its_damage_is_shared(build, tmp_path, monkeypatch):
    algorithm = full(build, wide("new"))
    for name in "abc":
        algorithm.save(tmp_path / name)
    segment = max((tmp_path / "c").rglob("segment-*"), key=lambda file: file.stat().st_nlink)
    assert segment.stat().st_nlink == 3
    total = sum(column(listed(tmp_path), "size"))
    monkeypatch.setattr(listing, "_HASHED_BYTES", total - 2 * segment.stat().st_size)
    assert column(listed(tmp_path), "health") == ["ok"] * 3
    monkeypatch.setattr(listing, "_HASHED_CHECKPOINTS", 1)
    rot(segment)
    rows = listed(tmp_path, code=1)
    assert column(rows, "health") == ["damaged"] * 3 and not any(column(rows, "newest"))
    assert all((tmp_path / row["name"] / row["problem"].split(":")[0]).exists() for row in rows)


def test_a_failed_request_is_no_damage_but_a_bad_block_is(build, tmp_path, monkeypatch):
    build(brief()).save(tmp_path)

    def fail(self):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Location, "open", fail)
    number = errno.ETIMEDOUT
    with pytest.raises(StorageError):
        listing.entries([locate(tmp_path)])
    number = errno.EIO
    assert listing.entries([locate(tmp_path)])[0].health == "damaged"


def test_one_that_the_run_has_rolled_back_past_is_marked(build, tmp_path):
    list(rc.Run(tmp_path, every=1).train(build(brief()), 3))
    stated = manifest.read(locate(second := tmp_path / "checkpoint_000002"))
    stated["run"] |= {"branch": 1, "forks": [[0, 1]]}
    (second / "rllib_ckpt.json").write_bytes(manifest.encode(stated, stated["files"]))
    rows = listed(tmp_path)
    assert [row["iteration"] for row in rows if row["abandoned"]] == [3]
    assert [row["iteration"] for row in rows if row["newest"]] == [2]
    assert run("list", tmp_path)[1].splitlines()[1].endswith("abandoned")


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", ["new", pytest.param("old", marks=pytest.mark.slow)])
def test_stock_checkpoints_get_their_return_from_tunes_results(cluster, stack, tmp_path):
    every = tune.CheckpointConfig(checkpoint_frequency=2)
    stop = {"training_iteration": 4}
    where = tune.RunConfig("e", str(tmp_path), stop=stop, checkpoint_config=every, verbose=0)
    (result,) = tune.Tuner("PPO", param_space=tiny("PPO", stack), run_config=where).fit()
    returns = list(result.metrics_dataframe["env_runners/episode_return_mean"])
    shutil.copytree(result.path, tmp_path / "e" / "second")
    with open(tmp_path / "e" / "second" / "result.json", "a") as file:
        file.write('{"training_iteration": 4, "cut sho')
    rows = listed(tmp_path / "e")
    assert column(rows, "iteration") == [2, 4] * 2 and column(rows, "steps") == [128, 256] * 2
    assert column(rows, "return") == pytest.approx(returns[1::2] * 2)
    assert column(rows, "newest") == [False, True] * 2 and sum(column(rows, "best")) == 1
    assert set(column(rows, "health")) == {"unchecked"}
    assert rc.inspect(result.path)["return"] == pytest.approx(returns[-1])


@pytest.mark.parametrize("name", RELEASES)
def test_a_checkpoint_of_an_old_release(samples, name):
    (row,) = listed(samples / "releases" / name)
    assert row["iteration"] == rc.inspect(samples / "releases" / name)["iteration"]
