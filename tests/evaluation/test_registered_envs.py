"""A run has given `register_env` one of Gymnasium's ids, and its reader has not."""

import gymnasium as gym
import pytest
from ray import tune
from ray.tune.registry import ENV_CREATOR, _global_registry

import rllib_ckpt as rc
from tests.configs import brief

NAME = "CartPole-v0"  # which no other test makes


def short(config):
    return gym.make("CartPole-v1", max_episode_steps=3)


@pytest.fixture
def forget():
    yield (forget := lambda: _global_registry.unregister(ENV_CREATOR, NAME))
    forget()


def test_gymnasiums_env_of_that_name_is_not_taken_for_it(build, forget, tmp_path):
    tune.register_env(NAME, short)
    build(brief().environment(NAME), 1).save(path := str(tmp_path / "checkpoint"))
    rc.export(path, file := str(tmp_path / "policy.onnx"))
    for each in (path, file):
        assert rc.evaluate(each, episodes=1).lengths == [3]
    forget()
    for each in (path, file):
        with pytest.raises(rc.CheckpointError, match="by `register_env`"):
            rc.evaluate(each, episodes=1)
        assert rc.evaluate(each, short, episodes=1).lengths == [3]
        assert rc.evaluate(each, NAME, episodes=1).lengths > [3]
    for load in (rc.load_algorithm, rc.PPO.from_checkpoint):
        with pytest.raises(rc.CheckpointError, match="by `register_env`"):
            load(path)
    rc.load_algorithm(path, env=NAME, verify_every=0).stop()


def test_nor_is_it_for_the_env_of_evaluation(build, forget, tmp_path):
    tune.register_env(NAME, short)
    build(brief().evaluation(evaluation_config={"env": NAME})).save(str(tmp_path))
    forget()
    with pytest.raises(rc.CheckpointError, match="by `register_env`"):
        rc.load_algorithm(tmp_path)
