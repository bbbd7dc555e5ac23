"""`evaluate` of an exported file gives the returns of its checkpoint, or says what it lacks."""

import enum
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from tests.configs import STACKS, tiny

PLAY = {"episodes": 3, "max_steps": 20, "trusted": True}


class Stairs(gym.Env):
    """Pays by its level, which a curriculum raises, and by its config."""

    observation_space, action_space = gym.spaces.Box(0, 9, (2,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, config):
        self.level, self.pay, self.visits = 1, config.get("pay", 1) + len(config.get("log", "")), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = np.float32([self.level, self.np_random.random()])
        self.visits.clear()
        return self.position.copy(), {}

    def step(self, action):
        self.visits.append(self.level)
        return (
            self.position.copy(),
            self.pay * (self.level + float(action[0])),
            len(self.visits) == 4,
            False,
            {},
        )


class Curriculum(RLlibCallback):
    def on_episode_end(self, *, env, **kwargs):
        env.envs[0].unwrapped.level = 3


class Maps(Curriculum):
    def on_episode_end(self, *, env, **kwargs):
        env.envs[0].unwrapped.map = "maps/hard.txt"


class Mapped(Stairs):
    def __init__(self, config):
        super().__init__(config)
        self.map = None


def normalized(config):
    env = gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    env = gym.wrappers.TransformObservation(
        env, lambda obs: np.clip(obs, -1, 1), env.observation_space
    )
    return gym.wrappers.NormalizeReward(env)


def shipped(build, config, folder, **options):
    build(config, 1).save(path := folder / "saved")
    rc.export(path, file := folder / "policy.pt2", **options)
    return path, file


def assert_alike(found, expected):
    np.testing.assert_allclose(found.returns, expected.returns, rtol=1e-4)
    assert (found.task, found.players, found.wins) == (
        expected.task,
        expected.players,
        expected.wins,
    )


def test_it_plays_the_stage_that_the_curriculum_had_reached(build, tmp_path):
    config = tiny().environment(Stairs, env_config={"pay": 1}).callbacks(Curriculum)
    config.evaluation(evaluation_config={"explore": False})
    path, file = shipped(build, config, tmp_path)
    assert_alike(found := rc.evaluate(file, **PLAY), rc.evaluate(path, **PLAY))
    assert found.task["state"] == {"Stairs.level": 3}
    assert_alike(*(rc.evaluate(each, fresh_env=True, **PLAY) for each in (file, path)))
    with pytest.raises(rc.CheckpointError, match=r"had changed Stairs\.level"):
        rc.evaluate(file, env_config={"pay": 2}, **PLAY)


class Mode(enum.IntEnum):
    HARD = 1


def test_it_holds_no_path_address_or_secret_and_asks_for_them(build, tmp_path):
    private = {"log": "db.internal:5432", "api_key": "hunter2hunter2", "user": "alice"}
    private |= {"sim": {"password": 24681357}, "kind": Mode.HARD}
    config = tiny().environment(Mapped, env_config={"pay": 2, "mode": "hard", **private})
    path, file = shipped(build, config.callbacks(Maps), tmp_path, trusted=True)
    texts = "db.internal", "hunter2", "alice", "24681357", "maps/hard"
    assert not [text for text in texts if text.encode() in file.read_bytes()]
    with pytest.raises(rc.CheckpointError, match=re.escape(f"does not hold {sorted(private)}")):
        rc.evaluate(file, **PLAY)
    with pytest.raises(rc.CheckpointError, match="changed `map` of Mapped"):
        rc.evaluate(file, env_config=private, **PLAY)
    options = {"env_config": private, "fresh_env": True, **PLAY}
    assert_alike(*(rc.evaluate(each, **options) for each in (file, path)))


class Meddling(Stairs):
    made = 0

    def __init__(self, config):
        super().__init__(config)
        Meddling.made += 1
        if Meddling.made > config.get("licences", 99):
            sys.exit("no licence left")
        if "file" in config:
            Path(config["file"]).write_text("new run")


@pytest.mark.skipif(sys.platform != "linux", reason="Only there is the user's env played.")
def test_the_env_that_an_export_plays_changes_nothing(build, tmp_path, monkeypatch):
    log = tmp_path / "log"
    for env_config, is_played in [
        ({}, True),
        ({"file": str(log)}, False),
        ({"licences": 1}, False),
    ]:
        monkeypatch.setattr(Meddling, "made", 0)
        algo = build(tiny().environment(Meddling, env_config=env_config))
        log.write_text("days of training")
        notes = " ".join(rc.export(algo, tmp_path / "policy.pt2"))
        assert ("the env's" in notes) == is_played
        assert (Meddling.made, log.read_text()) == (1, "days of training")


@pytest.mark.parametrize("stack", STACKS)
def test_an_env_of_gymnasiums_has_no_curriculum(build, tmp_path, stack):
    path, file = shipped(build, tiny("PPO", stack, "box"), tmp_path)
    assert_alike(*(rc.evaluate(each, env_config={"g": 2.0}, **PLAY) for each in (file, path)))


def test_it_plays_only_the_agent_whose_filter_it_has(build, tmp_path):
    config = tiny("PPO", "new", "multi", "filter")
    config.multi_agent(policies=["both"], policy_mapping_fn=lambda *_, **__: "both")
    last = max(config.env({}).possible_agents)
    path, file = shipped(build, config, tmp_path, agent_id=last)
    with pytest.raises(rc.CheckpointError, match=f"has the filter of agent {last}"):
        rc.evaluate(file, **PLAY)
    expected = rc.evaluate(path, opponent="random", side=[last], **PLAY)
    assert_alike(rc.evaluate(file, opponent="random", **PLAY), expected)


def test_it_does_not_guess_its_side(build, tmp_path):
    build(tiny("PPO", "new", "multi"), 1, stock=True).save(str(tmp_path / "stock"))
    rc.export(tmp_path / "stock", file := tmp_path / "policy.pt2", policy_id="p1")
    with pytest.raises(rc.CheckpointError, match="as side="):
        rc.evaluate(file, opponent="random", **PLAY)


@pytest.mark.parametrize("wrappers", [True, False])
def test_observations_are_normalised_once(build, tmp_path, wrappers):
    tune.register_env("normalized", normalized)
    path, file = shipped(build, tiny().environment("normalized"), tmp_path, wrappers=wrappers)
    assert_alike(rc.evaluate(file, **PLAY), rc.evaluate(path, **PLAY))
    if wrappers:
        assert_alike(*(rc.evaluate(each, "Pendulum-v1", **PLAY) for each in (file, path)))
    else:
        with pytest.raises(rc.CheckpointError, match="what NormalizeObservation gives"):
            rc.evaluate(file, "Pendulum-v1", **PLAY)


class Counted(gym.Wrapper):
    def __init__(self, config=None):
        super().__init__(normalized(config))
        self.resets = 0

    def reset(self, **kwargs):
        self.resets += 1
        return super().reset(**kwargs)


def test_it_leaves_the_statistics_of_the_callers_env(build, tmp_path):
    _, file = shipped(build, tiny().environment(Counted), tmp_path, wrappers=False)
    rc.evaluate(file, mine := Counted(), **PLAY)
    assert mine.get_wrapper_attr("obs_rms").count < 1


def test_it_plays_all_agents_or_a_side_or_the_opponent(build, tmp_path):
    config = tiny("PPO", "new", "multi", "lstm")
    policy_id = min(config.policies)
    path, file = shipped(build, config, tmp_path, policy_id=policy_id, trusted=True)
    for options in ({}, {"opponent": "random"}, {"opponent": file}):
        expected = rc.evaluate(path, policy_id=policy_id, **options, **PLAY)
        assert_alike(rc.evaluate(file, **options, **PLAY), expected)
    with pytest.raises(rc.CheckpointError, match="Export that"):
        rc.evaluate(file, opponent=path, **PLAY)
