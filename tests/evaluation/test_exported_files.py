"""`evaluate` of an exported file gives the returns of its checkpoint, or says what it lacks."""

import gymnasium as gym
import numpy as np
import pytest
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from tests.configs import tiny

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
        self.map = "maps/easy.txt"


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


def test_it_holds_no_path_address_or_secret_and_asks_for_them(build, tmp_path):
    private = {"log": "db.internal:5432", "api_key": "hunter2hunter2"}
    config = tiny().environment(Mapped, env_config={"pay": 2, "mode": "hard", **private})
    path, file = shipped(build, config.callbacks(Maps), tmp_path, trusted=True)
    assert not [
        text for text in (*private.values(), "maps/hard") if text.encode() in file.read_bytes()
    ]
    with pytest.raises(rc.CheckpointError, match=r"does not hold \['api_key', 'log'\]"):
        rc.evaluate(file, **PLAY)
    with pytest.raises(rc.CheckpointError, match="changed `map` of Mapped"):
        rc.evaluate(file, env_config=private, **PLAY)
    assert_alike(
        *(rc.evaluate(each, env_config=private, fresh_env=True, **PLAY) for each in (file, path))
    )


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


def test_it_plays_all_agents_or_a_side_or_the_opponent(build, tmp_path):
    config = tiny("PPO", "new", "multi", "lstm")
    policy_id = min(config.policies)
    path, file = shipped(build, config, tmp_path, policy_id=policy_id)
    for options in ({}, {"opponent": "random"}, {"opponent": file}):
        expected = rc.evaluate(path, policy_id=policy_id, **options, **PLAY)
        assert_alike(rc.evaluate(file, **options, **PLAY), expected)
    with pytest.raises(rc.CheckpointError, match="Export that"):
        rc.evaluate(file, opponent=path, **PLAY)
