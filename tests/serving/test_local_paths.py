"""No export holds a path of the machine that made it."""

import json
import pickle
import re
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from rllib_ckpt.serving.export.plain import LocalPaths
from tests.configs import EXPORTS_LSTMS, STACKS, brief
from tests.serving import runs

run = runs.run


def contents(export):
    if export.suffix == ".pt2":
        with zipfile.ZipFile(export) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    files = export.rglob("*") if export.is_dir() else [export]
    return b"".join(file.read_bytes() for file in files if file.is_file())


def paths_in(export, *folders):
    folders = [
        *folders,
        Path(__file__).parents[2],
        Path(torch.__file__).parents[1],
        sys.base_prefix,
    ]
    return re.findall("|".join(re.escape(str(each)) for each in folders).encode(), contents(export))


@pytest.mark.ray_version
@pytest.mark.parametrize("format", ["onnx", "pt2", "safetensors"])
def test_a_graph_holds_no_stack_trace(run, tmp_path, format):
    path = run("old-lstm" if EXPORTS_LSTMS else "old-own-model").path
    rc.export(path, out := tmp_path / f"policy.{format}", trusted=True)
    assert paths_in(out, path.parent, tmp_path) == []


@pytest.mark.ray_version
@pytest.mark.parametrize("stack, is_stock", zip(STACKS, [False, True], strict=True))
def test_a_plain_checkpoint_trains_on_without_them(build, stack, is_stock, tmp_path, monkeypatch):
    (project := tmp_path / "my project" / "maps").mkdir(parents=True)
    (level := project / "level.txt").write_text("CartPole-v1")
    logs = tmp_path / "logs"

    # Defined here, these are pickled by value, with the name of this file.
    class Level(gym.Wrapper):
        def __init__(self, config):
            assert config["topic"] == "/robot/arm/joints"
            super().__init__(gym.make(Path(config["level"]).read_text()))

    class Logging(RLlibCallback):
        def on_train_result(self, *, result, **kwargs):
            result["logs"] = logs

    settings = {"level": str(level), "topic": "/robot/arm/joints"}
    config = brief("PPO", stack).environment(Level, env_config=settings).callbacks(Logging)
    (algorithm := build(config, 1, stock=is_stock)).save(str(saved := tmp_path / "saved"))
    (saved / "notes.json").write_text(json.dumps({"logs": algorithm.logdir}))
    (saved / "notes.pkl").write_bytes(pickle.dumps([algorithm.logdir]))

    monkeypatch.chdir(project.parent)
    notes = rc.export(saved, out := tmp_path / "plain")
    assert f"{level} is now maps/level.txt" in "\n".join(notes)
    assert paths_in(out, tmp_path.name, Path(algorithm.logdir).parent) == []
    assert rc.load(out / "notes.pkl") == [rc.load(out / "notes.json")["logs"]]
    copy = Algorithm.from_checkpoint(str(out))
    try:
        assert copy.train()["logs"] == Path("logs")
    finally:
        copy.stop()

    torch.save({"logs": str(logs)}, saved / "mine.pt")
    with pytest.raises(rc.CheckpointError, match=r"mine\.pt holds a path"):
        rc.export(saved, tmp_path / "refused")


def test_what_counts_as_a_path():
    paths = LocalPaths()
    changed = {
        "/home/me/train/data.csv": "data.csv",
        "/home/me/test/data.csv": "test/data.csv",
        "local:///home/me/episodes/": "episodes/",
        "sim --map=/Users/me/a.map --fast": "sim --map=a.map --fast",
        r"C:\Users\me\b.map": "b.map",
    }
    assert {text: paths.in_text(text) for text in changed} == changed
    kept = [
        "/World/envs/env_0",
        "s3://home/me/data",
        "https://a.org/home/me",
        "/dev/dri/card0",
        "a/tmp/b",
    ]
    assert list(map(paths.in_text, kept)) == kept
