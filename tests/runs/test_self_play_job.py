"""One job from end to end: self-play, pre-empted twice, then ranked, fine-tuned and exported."""

import json
import os
import subprocess
import sys
from signal import SIGKILL, SIGTERM

import numpy as np
import pytest
import ray
import torch

import rllib_ckpt as rc
from tests.cli.test_train import run as cli

GAME = "pettingzoo.classic.tictactoe_v3"


def positions(game):
    for seed in range(5):
        (env := game.env()).reset(seed=seed)
        moves = np.random.default_rng(seed)
        while not any(env.terminations.values()):
            yield (obs := env.observe(env.agent_selection))
            env.step(moves.choice(np.flatnonzero(obs["action_mask"])))


@pytest.mark.slow
def test_the_whole_job(build, tmp_path):
    game = pytest.importorskip(GAME)
    import onnxruntime
    import safetensors.torch

    from tests.runs import self_play

    def launch(folder, hash_seed, *signal):
        address = ray.get_runtime_context().gcs_address
        command = [sys.executable, self_play.__file__, address, folder, *map(str, signal)]
        return subprocess.call(command, env=os.environ | {"PYTHONHASHSEED": str(hash_seed)})

    straight, cut = rc.Run(tmp_path / "straight"), rc.Run(folder := tmp_path / "cut")
    assert launch(tmp_path / "straight", 0) == 0
    assert launch(folder, 1, int(SIGTERM), 3) == 128 + SIGTERM
    assert launch(folder, 2, int(SIGKILL), 7) == -SIGKILL
    assert launch(folder, 3) == 0
    assert rc.diff(straight.latest, cut.latest) == []
    report = rc.verify(folder, trusted=True)
    assert report.ok and report.complete

    flags = "--all", "--env", GAME, "--opponent", "random", "--episodes", 20, "--trusted", "--json"
    code, text = cli("evaluate", folder, *flags)
    ranked = json.loads(text)["checkpoints"]
    assert code == 0 and len(ranked) == len(cut.checkpoints) and ranked[0]["wins"] > 0
    for each in ranked:  # an illegal move would cost its player 1, and give the other nothing
        assert not np.sum(list(each["agent_returns"].values()), axis=0).any()
    best = ranked[0]["checkpoint"]

    policy, seen = rc.load_policy(best, "main", trusted=True), list(positions(game))
    expected = policy.act_batch(seen)
    obs = {key: np.stack([each[key] for each in seen]) for key in policy.observation_space}
    assert obs["action_mask"][np.arange(len(seen)), expected].all()
    for name in ("a.onnx", "a.pt2", "a.safetensors"):
        rc.export(best, tmp_path / name, policy_id="main", trusted=True)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    [by_onnx] = session.run(["actions"], {f"obs.{key}": value for key, value in obs.items()})
    by_torch = torch.export.load(tmp_path / "a.pt2").module()(rc.to_torch(obs))
    assert by_onnx.tolist() == by_torch.tolist() == expected.tolist()

    tuned = build(self_play.config())
    rc.warm_start(tuned, best, modules={"main": "main", "first": "main"})
    weights = safetensors.torch.load_file(tmp_path / "a.safetensors")
    assert rc.diff(weights, dict(tuned.get_module("first").state_dict())) == []
    tuned.train()
    resumed = rc.load_algorithm(cut.latest, lr=0.001, trusted=True)
    try:
        assert resumed.train()["checkpoint_check"]["ok"]
        assert "main_v3" in resumed.config.policies
    finally:
        resumed.stop()
