"""A policy that was trained behind Gymnasium's normalising wrappers."""

import copy

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from ray import tune

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.runners import runner_envs
from tests.configs import EXPORTS_LSTMS, STACKS, tiny

RAW = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32) * 4


def normalized(env):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


def clipped(env):
    env = normalized(env)
    return gym.wrappers.TransformObservation(
        env, lambda x: np.clip(x, -1, 1), env.observation_space
    )


def squashed(env):
    env = normalized(env)
    return gym.wrappers.TransformObservation(env, np.tanh, env.observation_space)


@pytest.fixture
def trained(build, tmp_path):
    """Returns the checkpoint, and what the env's frozen wrappers make of `RAW`."""

    def trained(wrap, config=None):
        tune.register_env("wrapped", lambda _: wrap(gym.make("Pendulum-v1")))
        (algorithm := build((config or tiny()).environment("wrapped"), 2)).save(tmp_path / "saved")
        trained.algorithm, (env,) = algorithm, runner_envs.sub_envs(algorithm.env_runner)
        layers = [
            each for each in runner_envs.layers(env) if isinstance(each, gym.ObservationWrapper)
        ]
        seen = RAW
        for layer in map(copy.copy, reversed(layers)):
            layer.update_running_mean = False
            seen = [layer.observation(obs) for obs in seen]
        return tmp_path / "saved", np.array(seen)

    return trained


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("wrap", [normalized, clipped])
def test_the_statistics_are_applied_as_the_caller_says(trained, wrap, stack):
    path, seen = trained(wrap, tiny("PPO", stack))
    with pytest.raises(UsageError, match=r"NormalizeObservation.*wrappers=True.*wrappers=False"):
        rc.load_policy(path)
    plain, policy = (rc.load_policy(path, wrappers=wanted) for wanted in (False, True))
    expected = plain.act_batch(seen)
    for _ in range(2):  # they are frozen
        np.testing.assert_allclose(policy.act_batch(RAW), expected, atol=1e-6)
    assert not np.allclose(plain.act_batch(RAW), expected, atol=1e-4)


@pytest.mark.parametrize("format", ["onnx", "pt2"])
def test_an_export_holds_them(trained, format, tmp_path):
    (path, seen), out = trained(clipped), tmp_path / f"policy.{format}"
    result = CliRunner().invoke(main, ["export", str(path), str(out), "--wrappers"])
    assert result.exit_code == 0 and "warning" not in result.output, result.output
    if format == "onnx":
        (found,) = onnxruntime.InferenceSession(out).run(None, {"obs": RAW})
    else:
        found = torch.export.load(out).module()(torch.tensor(RAW)).detach().numpy()
    expected = rc.load_policy(path, wrappers=False).act_batch(seen)
    np.testing.assert_allclose(np.reshape(found, expected.shape), expected, atol=1e-5)


def test_no_export_guesses_whether_observations_are_raw(trained, tmp_path):
    path, _ = trained(normalized)
    for name in ("policy.pt2", "policy.safetensors", "plain"):
        with pytest.raises(UsageError, match=r"NormalizeObservation.*--wrappers.*--no-wrappers"):
            rc.export(path, tmp_path / name)
        assert not (tmp_path / name).exists()
    rc.export(path, tmp_path / "plain", wrappers=False)
    with pytest.raises(UsageError, match="saved by stock RLlib, and so holds no statistics"):
        rc.load_policy(tmp_path / "plain", wrappers=True)


def test_a_reward_that_the_policy_reads_is_scaled_too(trained, tmp_path):
    config = tiny("PPO", "old", "lstm")
    config.model["lstm_use_prev_reward"] = True
    path, seen = trained(normalized, config)
    (env,) = runner_envs.sub_envs(trained.algorithm.env_runner)
    scale = np.sqrt(env.return_rms.var + 1e-8)
    plain, policy = (rc.load_policy(path, wrappers=wanted) for wanted in (False, True))
    for raw, obs in zip(RAW, seen, strict=True):
        expected = plain.act(obs, reward=-90 / scale)
        np.testing.assert_allclose(policy.act(raw, reward=-90), expected, atol=1e-6)
    out = tmp_path / "policy.pt2"  # an export is compared with `load_policy` before it is written
    result = CliRunner().invoke(main, ["export", str(path), str(out), "--wrappers"])
    assert result.exit_code == 0 or (not EXPORTS_LSTMS and "needs a newer torch" in result.output)


def test_a_later_wrapper_whose_code_is_not_saved_is_refused(trained):
    with pytest.raises(rc.CheckpointError, match="TransformObservation changed the observation"):
        rc.load_policy(trained(squashed)[0], wrappers=True)


class Doubling(gym.Wrapper):
    def step(self, action):
        obs, *rest = super().step(action)
        return obs * 2, *rest


def test_a_later_wrapper_that_may_change_observations_is_refused(trained):
    path, _ = trained(lambda env: Doubling(normalized(env)))
    with pytest.raises(UsageError, match="Doubling came after NormalizeObservation"):
        rc.load_policy(path, wrappers=True)
    assert len(rc.load_policy(path, wrappers=True, config={"harmless": ["Doubling"]}).act(RAW[0]))


def test_without_such_wrappers_observations_are_raw_anyway(trained):
    path, _ = trained(lambda env: env)
    actions = [rc.load_policy(path, wrappers=each).act_batch(RAW) for each in (None, True)]
    np.testing.assert_array_equal(*actions)


def test_a_live_stock_algorithm_has_them_too(build):
    tune.register_env("wrapped", lambda _: normalized(gym.make("Pendulum-v1")))
    algorithm = build(tiny().environment("wrapped"), 1, stock=True)
    with pytest.raises(UsageError, match="wrappers=True"):
        rc.load_policy(algorithm)
    plain, policy = (rc.load_policy(algorithm, wrappers=wanted) for wanted in (False, True))
    assert not np.allclose(plain.act_batch(RAW), policy.act_batch(RAW), atol=1e-4)
