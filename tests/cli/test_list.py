"""`rllib-ckpt list`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from ray import tune

import rllib_ckpt as rc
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


def test_it_opens_only_the_manifests_and_imports_neither_ray_nor_torch(build, tmp_path):
    list(rc.Run(tmp_path, every=1).train(build(brief()), 2))
    script = (
        "import sys; from rllib_ckpt.cli import main; opened = set();"
        "sys.addaudithook(lambda event, args: event == 'open' and opened.add(str(args[0])));"
        "main(['list', sys.argv[1]], standalone_mode=False);"
        "print({'ray', 'torch'} & set(sys.modules), [n for n in opened if n.endswith('.pkl')])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.endswith("set() []\n")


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
