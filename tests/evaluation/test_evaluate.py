"""`evaluate`, and its command."""

import dataclasses
import json
import math
import random
import subprocess
import sys

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from ray import tune
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.rllib.runners import runner_envs
from tests.configs import RELEASES, STACKS, Latecomers, TwoCartPoles, brief, by_agent, tiny


def command(*args, code=0):
    result = CliRunner().invoke(main, ["evaluate", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in args else result.output


def by_hand(policy, env, seeds, see=lambda obs: obs):
    returns = []
    for seed in seeds:
        (obs, _), total, done = env.reset(seed=seed), 0.0, False
        policy.reset()
        while not done:
            obs, reward, *ends, _ = env.step(policy.act(see(obs)))
            total, done = total + reward, any(ends)
        returns.append(total)
    return returns


def short_pendulum(config=None):
    return gym.make("Pendulum-v1", max_episode_steps=10)


@pytest.fixture(scope="module")
def run(cluster, tmp_path_factory):
    config = brief("PPO", "new", "box", env_config={"max_episode_steps": 10}, lr=0.05)
    algorithm = rc.enable(config, verify_every=0).build_algo()
    list(rc.Run(folder := tmp_path_factory.mktemp("run"), every=1).train(algorithm, 3))
    algorithm.stop()
    return folder


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_it_plays_as_a_loop_over_load_policy_does(build, stack, tmp_path):
    config = brief("PPO", stack, "box", "lstm", "filter", env_config={"max_episode_steps": 10})
    build(config, 1).save(tmp_path)
    found = rc.evaluate(tmp_path, episodes=3, seed=5)
    expected = by_hand(rc.load_policy(tmp_path), short_pendulum(), [5, 6, 7])
    assert found.returns == pytest.approx(expected) and found.lengths == [10] * 3
    assert found.mean == pytest.approx(np.mean(expected))
    assert found.standard_error == pytest.approx(np.std(expected, ddof=1) / math.sqrt(3))


def test_equal_returns_have_no_standard_error(run):
    found = rc.evaluate(run, episodes=1)
    assert dataclasses.replace(found, returns=[-3.0000000000000013] * 10).standard_error == 0


def test_exploring_is_seeded_and_leaves_the_generators_alone(run):
    before = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    first, again = (rc.evaluate(run, episodes=2, explore=True).returns for _ in range(2))
    assert first == again != rc.evaluate(run, episodes=2).returns
    assert rc.evaluate(run, episodes=1, seed=1, explore=True).returns == first[1:]
    after = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    np.testing.assert_equal(before, after)
    torch.rand(1)  # what the process has drawn so far must not matter
    assert rc.evaluate(run, episodes=2, explore=True).returns == first


def test_the_env_may_be_given_in_any_form(run):
    tune.register_env("my_pendulum", short_pendulum)
    path = "tests.evaluation.test_evaluate"
    forms = ["Pendulum-v1", "Pendulum", short_pendulum(), short_pendulum, lambda: short_pendulum()]
    forms += ["my_pendulum", f"{path}.short_pendulum", f"{path}:short_pendulum"]
    expected = rc.evaluate(run, episodes=1).returns
    assert all(rc.evaluate(run, env, episodes=1).returns == expected for env in forms)
    assert rc.evaluate(run, episodes=1, max_steps=4).lengths == [4]


def test_an_env_may_have_the_name_of_its_module(run, tmp_path, monkeypatch):
    (package := tmp_path / "my_envs").mkdir()
    (package / "__init__.py").write_text("from .Short import Short")
    (package / "Short.py").write_text(f"from {__name__} import short_pendulum as Short")
    monkeypatch.syspath_prepend(tmp_path)
    assert rc.evaluate(run, "my_envs.Short", 1).returns == rc.evaluate(run, episodes=1).returns


@pytest.mark.parametrize(
    "options, message",
    [
        ({"env": "CartPole-v1"}, "this env takes Discrete"),
        ({"env": "MountainCarContinuous-v0"}, "this env takes Box"),
        ({"env": "Pendulm-v1"}, "no env 'Pendulm-v1'"),
        ({"env": "no.such.Env"}, "does not import"),
        ({"env": 3}, "env must be"),
        ({"env": short_pendulum(), "env_config": {"g": 1}}, "takes no config"),
        ({"env_config": {"gravity": 1}}, "--config env_config=null"),
        ({"episodes": 0}, "episodes must be"),
        ({"video": "a.txt"}, r"\.gif or \.mp4"),
    ],
)
def test_wrong_use_is_named(run, options, message):
    with pytest.raises(rc.CheckpointError, match=message):
        rc.evaluate(run, **options)


def test_an_env_that_differs_from_the_trained_one_is_named(run, build, tmp_path):
    with pytest.raises(rc.CheckpointError, match=r"this env takes Box\(-1"):
        rc.evaluate(run, gym.wrappers.RescaleAction(short_pendulum(), -1, 1), episodes=1)
    build(brief("PPO", "new", "multi")).save(tmp_path)
    (env := TwoCartPoles()).action_spaces["right"] = gym.spaces.Discrete(9)
    with pytest.raises(rc.CheckpointError, match=r"takes Discrete\(9\)"):
        rc.evaluate(tmp_path, env, trusted=True)


def test_code_that_the_checkpoint_names_needs_trust(build, tmp_path, monkeypatch):
    (tmp_path / "litters.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    build(brief().environment("litters:CartPole-v1")).save(tmp_path / "saved")
    (tmp_path / "litters.py.ran").unlink()
    del sys.modules["litters"]
    assert "--trusted" in command(tmp_path / "saved", code=2)
    command(tmp_path / "saved", "--env", "CartPole-v1", "--episodes", 1)
    assert not (tmp_path / "litters.py.ran").exists()
    command(tmp_path / "saved", "--trusted", "--episodes", 1)
    assert (tmp_path / "litters.py.ran").exists()


@pytest.mark.parametrize("stack", STACKS)
def test_each_agent_is_played_by_its_policy(build, stack, tmp_path):
    build(tiny("PPO", stack, "multi", "filter", "lstm"), 1).save(tmp_path)
    env, expected = TwoCartPoles(), []
    policies = {a: rc.load_policy(tmp_path, by_agent(a), agent_id=a) for a in env.agents}
    for seed in range(3):
        (obs, _), ended, length = env.reset(seed=seed), {"__all__": False}, 0
        for policy in policies.values():
            policy.reset()
        while not ended["__all__"]:
            obs, _, ended, *_ = env.step({a: policies[a].act(each) for a, each in obs.items()})
            length += 1
        expected.append(length)
    found = rc.evaluate(tmp_path, episodes=3, trusted=True)
    assert found.agent_returns == {"left": expected, "right": expected}
    assert found.returns == [2 * each for each in expected] and found.lengths == expected
    assert len(rc.evaluate(tmp_path, TwoCartPoles, episodes=2, policy_id="p1").returns) == 2


def test_latecomers_and_a_random_opponent_repeat(build, tmp_path):
    config = tiny("PPO", "new", "multi", "shared").multi_agent(policies_to_train=["p0"])
    specs = {"p0": RLModuleSpec(), "p1": RLModuleSpec(RandomRLModule)}
    build(config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs)), 1).save(
        tmp_path
    )
    first, again = (rc.evaluate(tmp_path, Latecomers, 6, trusted=True) for _ in range(2))
    assert first == again and first.agent_returns["host"] == first.lengths
    assert first.agent_returns["left"] == [length - 1 for length in first.lengths]
    with pytest.raises(rc.CheckpointError, match=r"'p1'\] have played it.*--trusted"):
        rc.evaluate(tmp_path, Latecomers)


class Normalized(gym.wrappers.NormalizeReward):
    def __init__(self, config=None):
        super().__init__(gym.wrappers.NormalizeObservation(short_pendulum()))


class Centred(gym.ObservationWrapper):
    """Subtracts a number that grows with each episode."""

    def __init__(self, config=None):
        super().__init__(short_pendulum())
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
        self.offset = 0.0

    def reset(self, **kwargs):
        self.offset += 0.5
        return super().reset(**kwargs)

    def observation(self, obs):
        return obs - np.float32(self.offset)


@pytest.mark.parametrize("stack", STACKS)
def test_a_wrappers_statistics_are_applied_once_and_the_rewards_are_raw(build, stack, tmp_path):
    algorithm = build(tiny("PPO", stack, "box", lr=0.05).environment(Normalized), 2)
    algorithm.save(tmp_path)
    (env,) = runner_envs.sub_envs(algorithm.env_runner)
    stats = env.get_wrapper_attr("obs_rms")
    policy = rc.load_policy(tmp_path, wrappers=False)

    def normalize(obs):
        return np.float32((obs - stats.mean) / np.sqrt(stats.var + 1e-8))

    expected = by_hand(policy, short_pendulum(), range(3), normalize)
    assert expected != pytest.approx(by_hand(policy, short_pendulum(), range(3)))
    for env in (None, short_pendulum, mine := Normalized()):
        found = rc.evaluate(tmp_path, env, episodes=3, trusted=env is None)
        assert found.returns == pytest.approx(expected)
    assert mine.env.obs_rms.count < 1 and mine.update_running_mean
    mine.env.epsilon = 9.0  # which is a part of what the policy has seen
    assert rc.evaluate(tmp_path, mine, episodes=3).returns == pytest.approx(expected)
    assert mine.env.epsilon == 9.0


def test_a_wrapper_of_the_users_gets_its_state(build, tmp_path):
    (algorithm := build(tiny("PPO", "new", "box", lr=0.05).environment(Centred), 1)).save(tmp_path)
    offset = np.float32(
        runner_envs.sub_envs(algorithm.env_runner)[0].get_wrapper_attr("offset") + 0.5
    )
    expected = by_hand(rc.load_policy(tmp_path), short_pendulum(), range(2), lambda x: x - offset)
    assert rc.evaluate(tmp_path, episodes=2, trusted=True).returns == pytest.approx(expected)
    assert rc.evaluate(tmp_path, Centred, episodes=2).returns == pytest.approx(expected)
    with pytest.raises(rc.CheckpointError, match=r"had Centred around its env.*--fresh-env"):
        rc.evaluate(tmp_path, short_pendulum, episodes=1)
    bare = by_hand(rc.load_policy(tmp_path), short_pendulum(), [0])
    assert rc.evaluate(tmp_path, short_pendulum, 1, fresh_env=True).returns == pytest.approx(bare)


@pytest.mark.parametrize("env", [Centred, Normalized])
def test_a_wrapper_that_learns_is_refused_without_its_state(run, env):
    with pytest.raises(rc.CheckpointError, match="--fresh-env"):
        rc.evaluate(run, env, episodes=1)
    assert rc.evaluate(run, env, episodes=1, fresh_env=True).lengths == [10]


@pytest.mark.parametrize("name", ["a.gif", "new folder/a.MP4"])
def test_a_video_of_the_first_episode(run, tmp_path, name):
    found = command(run, "--episodes", 2, "--video", tmp_path / name, "--json")
    assert found["returns"] == rc.evaluate(run, episodes=2).returns
    frames = imageio.mimread(tmp_path / name)
    assert len(frames) == 11 and frames[0].shape[:2] == (500, 500)
    with pytest.raises(rc.CheckpointError, match="render_mode='rgb_array'"):
        rc.evaluate(run, short_pendulum(), video=tmp_path / "b.gif")
    assert not (tmp_path / "b.gif").exists()


def test_all_ranks_on_the_same_seeds_and_plots(run, tmp_path):
    means = {str(path): rc.evaluate(path, episodes=2, seed=3).mean for path in run.glob("check*")}
    found = command(run, "--all", "--episodes", 2, "--seed", 3, "--json")["checkpoints"]
    ranked = sorted(means.items(), key=lambda item: -item[1])
    assert [(each["checkpoint"], each["mean"]) for each in found] == ranked
    assert sorted(each["steps"] for each in found) == [16, 32, 48] and len({*means.values()}) == 3

    (broken := run / "checkpoint_000009").mkdir()
    text = command(run, "--plot", tmp_path / "a.png", "--episodes", 1, code=1)
    broken.rmdir()
    assert "Not played: checkpoint_000009" in text and imageio.imread(tmp_path / "a.png").ndim == 3


def test_it_starts_no_cluster_and_shows_a_bar_on_a_terminal(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    script = (
        "import ray, sys, rllib_ckpt as rc; rc.evaluate(sys.argv[1]); print(ray.is_initialized())"
    )
    done = subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True)
    assert done.stdout == "False\n" and "10/10" in done.stderr


@pytest.mark.parametrize("name", RELEASES)
def test_a_checkpoint_of_an_old_release(samples, name):
    env = "Pendulum-v1" if "pendulum" in name else "CartPole-v1"
    path = samples / "releases" / name
    config = {"model": {"fcnet_activation": "tanh"}} if "1.10" in name else None
    if "adabelief" in name:
        config["policy_class"] = "DQNTorchPolicy"
    expected = by_hand(rc.load_policy(path, config=config), gym.make(env), [0])
    assert rc.evaluate(path, env, episodes=1, config=config).returns == pytest.approx(expected)
    if name == "ray-1.10.0-ppo-cartpole":
        assert "--config KEY=VALUE" in command(path, "--env", env, code=2)
        flags = "--env", env, "--episodes", 1, "--config", "model.fcnet_activation=tanh", "--json"
        assert command(path, *flags)["returns"] == pytest.approx(expected)
