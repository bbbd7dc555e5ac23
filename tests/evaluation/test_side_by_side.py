"""Episodes that are played together give the returns that they give one at a time."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.connectors.env_to_module import FlattenObservations, PrevActionsPrevRewards
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.serving.policy import Policy
from tests.configs import STACKS, brief, tiny
from tests.evaluation.test_evaluate import Normalized, by_hand, short_pendulum

SHORT = {"env_config": {"max_episode_steps": 10}}


@pytest.fixture
def batches(monkeypatch):
    """The number of rows in each call of `act_batch`."""
    sizes, act_batch = [], Policy.act_batch

    def counted(self, obs, **kwargs):
        sizes.append(len(obs))
        return act_batch(self, obs, **kwargs)

    monkeypatch.setattr(Policy, "act_batch", counted)
    return sizes


@pytest.fixture(scope="module")
def saved(cluster, tmp_path_factory):
    algorithm = rc.enable(brief("PPO", "new", "box", "lstm", **SHORT), verify_every=0).build_algo()
    algorithm.save(folder := tmp_path_factory.mktemp("saved"))
    algorithm.stop()
    return folder


def remembering(kind):
    if kind == "previous":
        return brief("PPO", "new").env_runners(
            env_to_module_connector=lambda *_: [
                PrevActionsPrevRewards(n_prev_actions=2, n_prev_rewards=2),
                FlattenObservations(),
            ]
        )
    if kind == "attention":
        sizes = {f"attention_{name}": 4 for name in ("dim", "memory_inference", "memory_training")}
        return brief("PPO", "old").training(model={"use_attention": True, "max_seq_len": 4} | sizes)
    config = brief("PPO", kind, "lstm", "filter")
    previous = {"lstm_use_prev_reward": True}
    return config.training(model=previous) if kind == "old" else config


@pytest.mark.parametrize("kind", [*STACKS, "previous", "attention"])
def test_each_row_keeps_its_past_as_others_end(build, kind, tmp_path, batches):
    build(remembering(kind), 1).save(tmp_path)
    found = rc.evaluate(tmp_path, episodes=40, seed=3)
    policy, env, expected = rc.load_policy(tmp_path), gym.make("CartPole-v1"), []
    for seed in range(3, 43):
        (obs, _), length, done = env.reset(seed=seed), 0, False
        policy.reset()
        while not done:
            obs, _, *ends, _ = env.step(policy.act(obs, reward=float(length > 0)))
            length, done = length + 1, any(ends)
        expected.append(length)
    assert found.returns == found.lengths == expected and len(set(expected)) > 2
    assert max(batches) == 32 and sum(batches) == sum(expected)


@pytest.mark.parametrize("name, stack", [("DQN", "old"), ("DQN", "new"), ("SAC", "old")])
def test_other_algorithms_and_a_step_limit(build, name, stack, batches):
    algorithm = build(tiny(name, stack))
    found = rc.evaluate(algorithm, episodes=3, max_steps=7)
    alone = [rc.evaluate(algorithm, None, 1, seed, max_steps=7).mean for seed in range(3)]
    assert found.returns == pytest.approx(alone) and batches == [3] * 7


def test_an_exported_file(saved, tmp_path, batches):
    rc.export(saved, file := tmp_path / "policy.onnx")
    batches.clear()
    expected = by_hand(rc.load_policy(file), short_pendulum(), range(3))
    assert rc.evaluate(file, episodes=3).returns == pytest.approx(expected) and batches == [3] * 10


def normalized(config=None):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(short_pendulum()))


def test_the_copies_have_the_saved_state(build, tmp_path, batches):
    algorithm = build(tiny("PPO", "new", "box").environment(Normalized), 1)
    runner_envs.sub_envs(algorithm.env_runner)[0].unwrapped.g = 3.0
    algorithm.train()
    algorithm.save(tmp_path)
    for env in (normalized, short_pendulum):
        batches.clear()
        found = rc.evaluate(tmp_path, env, 3)
        alone = [rc.evaluate(tmp_path, env, 1, seed).mean for seed in range(3)]
        assert found.returns == pytest.approx(alone) and batches == [3] * 10
        assert found.task["state"] == {"PendulumEnv.g": 3.0}


def test_all_play_what_the_one_env_drew_when_it_was_made(saved, batches):
    gravities = itertools.count(3.0)
    found = rc.evaluate(saved, lambda: gym.make("Pendulum-v1", 10, g=next(gravities)), 3)
    expected = by_hand(rc.load_policy(saved), gym.make("Pendulum-v1", 10, g=3.0), range(3))
    assert found.returns == pytest.approx(expected) and batches and next(gravities) == 4.0


class Harder(PendulumEnv):
    def reset(self, **kwargs):
        self.g += 1
        return super().reset(**kwargs)


def with_its_own_method():
    env = short_pendulum()
    env.unwrapped._get_obs = env.unwrapped._get_obs
    return env


@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.wrappers.TimeLimit(Harder(), 10),
        lambda: gym.wrappers.TransformReward(short_pendulum(), lambda reward: 2 * reward),
        lambda: gym.wrappers.RecordEpisodeStatistics(short_pendulum()),
        lambda: gym.wrappers.NormalizeObservation(short_pendulum()),
        with_its_own_method,
    ],
)
def test_any_other_env_plays_one_at_a_time(saved, make, batches):
    found = rc.evaluate(saved, make, 3, fresh_env=True)
    expected = by_hand(rc.load_policy(saved), make(), range(3))
    assert found.returns == pytest.approx(expected) and not batches


class Centring(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        return super()._forward({"obs": batch["obs"] - batch["obs"].mean()}, **kwargs)


def test_so_do_a_network_of_the_users_and_exploring(build, saved, batches):
    config = brief("PPO", "new", "box", **SHORT).rl_module(rl_module_spec=RLModuleSpec(Centring))
    rc.evaluate(build(config), episodes=3)
    rc.evaluate(saved, episodes=3, explore=True)
    assert not batches


def test_draws_from_a_global_generator_stay_each_seeds_own(saved, monkeypatch):
    def windy(self, action, step=PendulumEnv.step):
        return step(self, action + (np.random.normal() if self.state[1] > 1 else 0))

    monkeypatch.setattr(PendulumEnv, "step", windy)
    alone = [rc.evaluate(saved, episodes=1, seed=seed).mean for seed in range(4)]
    assert rc.evaluate(saved, episodes=4).returns == alone


def test_an_error_is_that_of_its_episode(saved, monkeypatch):
    def failing(self, seed, options, reset=PendulumEnv.reset):
        if seed == 33:
            raise OSError("seed 33")
        return reset(self, seed=seed)

    monkeypatch.setattr(PendulumEnv, "reset", failing)
    with pytest.raises(OSError, match="seed 33"):
        rc.evaluate(saved, episodes=35)
