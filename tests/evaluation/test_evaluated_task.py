"""`evaluate` plays the task that a run was evaluated on."""

import collections
import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    MultiAgentObservationPreprocessor,
)

import rllib_ckpt as rc
from rllib_ckpt.rllib.runners import runner_envs
from tests.configs import STACKS, TwoCartPoles, brief
from tests.evaluation.test_evaluate import command

STAIRS = f"{__name__}:Stairs"


class Stairs(gym.Env):
    """It pays its level and its bonuses, whatever the action."""

    observation_space = gym.spaces.Box(-9, 9, (1,), np.float32)
    action_space = gym.spaces.Box(-3, 3, (1,), np.float32)
    tip = 0

    def __init__(self, config):
        self.level, self.bonus = config["level"], dict(config.get("bonus", {}))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.ones(1, np.float32)
        return self.seen, {"goal": 5.0}

    def step(self, action):
        return self.seen, float(self.level + sum(self.bonus.values()) + self.tip), True, False, {}


class Echo(Stairs):
    def step(self, action):
        return self.seen, float(action[0]), True, False, {}


class Scaled(gym.Wrapper):
    factor = 1

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward * self.factor, *rest


class Shifted(gym.Wrapper):
    shift = 0

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return obs + np.float32(self.shift), info


class Wrapped(Scaled):
    def __init__(self, config):
        super().__init__(Shifted(Echo(config)))


@dataclasses.dataclass
class Level:
    height: int

    def __add__(self, other):
        return self.height + other


class ShowGoal(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            goal = np.float32([episode.get_infos(-1).get("goal", 0)])
            episode.set_observations(new_data=goal, at_indices=-1)
        return batch


class AddRival(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        rival = {"left": "right", "right": "left"}
        return {a: obs - 30 * observations[rival[a]][::-1] for a, obs in observations.items()}


def stairs(stack="new", env=Stairs, evaluation=None, **env_config):
    config = brief("PPO", stack, "box").environment(env, env_config={"level": 1, **env_config})
    if evaluation is not None:
        overrides = {"explore": False, **evaluation}
        config.evaluation(evaluation_interval=9, evaluation_duration=1, evaluation_config=overrides)
    return config


def own_return(algorithm):
    return pytest.approx(algorithm.evaluate()["env_runners"]["episode_return_mean"], rel=1e-5)


def env_of(runner):
    return runner_envs.sub_envs(runner)[0]


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_the_evaluations_env_config_and_its_own_curriculum(build, stack, tmp_path):
    evaluation = {"env_config": {"bonus": {"b": 20}}}
    algorithm = build(stairs(stack, evaluation=evaluation, bonus={"a": 100, "b": 0}))
    algorithm.save(tmp_path)
    assert rc.evaluate(tmp_path, Stairs).mean == 121 == own_return(algorithm)
    assert rc.evaluate(tmp_path, Stairs, config={"evaluation_config": None}).mean == 101

    env_of(algorithm.env_runner).unwrapped.level = 7
    env_of(algorithm.eval_env_runner).unwrapped.level = 3
    algorithm.save(tmp_path)
    found = rc.evaluate(tmp_path, Stairs)
    assert found.mean == rc.evaluate(algorithm).mean == 123 and "Stairs.level=3" in str(found)
    for flag, expected in [("bonus.a=0", 23), ("level=2", 122), ("level=1", 121)]:
        assert command(tmp_path, "--env", STAIRS, "--set", flag, "--json")["mean"] == expected
    assert rc.evaluate(tmp_path, Stairs, fresh_env=True).mean == 121
    assert rc.evaluate(tmp_path, Stairs({"level": 4})).mean == 4


def test_all_play_the_newest_stage_of_a_curriculum(build, tmp_path, monkeypatch):
    runner = (algorithm := build(stairs(), 1)).env_runner
    algorithm.save(early := tmp_path / "checkpoint_000001")
    runner.config.environment(env_config={"level": 5})
    runner.make_env()
    env_of(runner).unwrapped.bonus["a"] = 10
    monkeypatch.setattr(Stairs, "tip", 100)
    algorithm.train()
    algorithm.save(tmp_path / "checkpoint_000002")
    Stairs.tip = 0
    assert [rc.evaluate(each, Stairs).mean for each in (early, tmp_path)] == [1, 115]
    for flags in (["--env", STAIRS], ["--trusted"]):
        found = command(tmp_path, "--all", *flags, "--json")
        assert [each["mean"] for each in found["checkpoints"]] == [115, 115] and Stairs.tip == 0
    assert found["task"]["env_config"] == {"level": 5}
    assert "Stairs, level=5" in command(tmp_path, "--all", "--env", STAIRS)

    env_of(runner).unwrapped.level = Level(8)
    algorithm.save(early)
    assert rc.evaluate(early, trusted=True).mean == 18
    with pytest.raises(rc.CheckpointError, match=r"`level` of Stairs.*--trusted"):
        rc.evaluate(early, Stairs)


def test_all_share_a_wrapper_that_pays_and_keep_one_that_only_shows(build, tmp_path):
    env = env_of((algorithm := build(stairs(env=Wrapped), 1)).env_runner)
    algorithm.save(early := tmp_path / "checkpoint_000001")
    algorithm.train()
    env.set_wrapper_attr("factor", 10)
    env.set_wrapper_attr("shift", -4)
    algorithm.save(tmp_path / "checkpoint_000002")
    expected = 10 * rc.evaluate(early, Wrapped).mean, rc.evaluate(tmp_path, Wrapped).mean
    found = command(tmp_path, "--all", "--trusted", "--json")["checkpoints"]
    found.sort(key=lambda each: each["iteration"])
    assert tuple(each["mean"] for each in found) == pytest.approx(expected)


@pytest.mark.parametrize("stack", STACKS)
def test_a_live_stock_algorithm(cluster, stack):
    algorithm = stairs(stack, evaluation={"env_config": {"bonus": {"a": 10}}}).build_algo()
    env_of(algorithm.eval_env_runner).unwrapped.level = 3
    assert rc.evaluate(algorithm).mean == 13 == own_return(algorithm)
    algorithm.stop()


class Recalling(gym.RewardWrapper):
    def __init__(self, config):
        super().__init__(Stairs(config))
        self.tips = collections.deque([0], maxlen=1)

    def reward(self, reward):
        return reward + self.tips[0]


def test_a_live_stock_wrapper_gives_its_deque(cluster):
    algorithm = stairs(env=Recalling).build_algo()
    env_of(algorithm.env_runner).get_wrapper_attr("tips").append(5)
    assert rc.evaluate(algorithm, episodes=1).mean == 6
    algorithm.stop()


class Sharing(Stairs):
    def __init__(self, config):
        super().__init__(config)
        self.floors = [Level(0)]
        self.by_name = {"ground": self.floors[0]}

    def step(self, action):
        return self.seen, float(self.by_name["ground"] is self.floors[0]), True, False, {}


def test_the_objects_that_a_live_stock_envs_attributes_share_stay_shared(cluster):
    algorithm = stairs(env=Sharing).build_algo()
    assert rc.evaluate(algorithm, episodes=1).mean == 1
    algorithm.stop()


@pytest.mark.parametrize(
    "stack, overrides",
    [
        ("new", {"env_to_module_connector": lambda *_: ShowGoal()}),
        ("new", {"normalize_actions": False}),
        ("old", {"normalize_actions": False}),
    ],
)
def test_the_evaluations_own_env_and_way_to_act(build, stack, overrides, tmp_path):
    overrides = {k.replace("env_to", "_env_to"): v for k, v in overrides.items()}
    algorithm = build(stairs(stack, evaluation={"env": Echo, **overrides}))
    algorithm.save(tmp_path)
    found = rc.evaluate(tmp_path, episodes=1, trusted=True).mean
    assert found == own_return(algorithm)
    assert found != rc.evaluate(tmp_path, Echo, config={"evaluation_config": None}).mean
    with pytest.raises(rc.CheckpointError, match=r"own env_runner_cls.*evaluation_config=null"):
        rc.evaluate(tmp_path, Echo, config={"evaluation_config": {"env_runner_cls": object}})


class SameStart(TwoCartPoles):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=0)


@pytest.mark.ray_version
def test_a_connector_gets_all_agents_and_the_evaluation_its_own_mapping(build, tmp_path):
    config = brief("PPO", "new", "multi").environment(SameStart)
    config.env_runners(env_to_module_connector=lambda *_: AddRival())
    overrides = {"explore": False, "policy_mapping_fn": lambda *_, **__: "p1"}
    config.evaluation(evaluation_interval=9, evaluation_duration=1, evaluation_config=overrides)
    (algorithm := build(config, 1)).save(tmp_path)
    found = rc.evaluate(tmp_path, episodes=1, trusted=True)
    assert found.mean == own_return(algorithm) and found.players == [{"left": "p1", "right": "p1"}]
    for opponent in ("p1", f"{tmp_path}:p1"):
        duel = rc.evaluate(tmp_path, episodes=1, policy_id="p1", opponent=opponent, trusted=True)
        assert duel.agent_returns == found.agent_returns
    duel = rc.evaluate(tmp_path, episodes=1, policy_id="p0", opponent="random", trusted=True)
    assert duel.players == [{"left": "p0", "right": None}]


def test_an_atari_game_is_wrapped_and_scored_as_on_the_old_stack(build, tmp_path):
    pytest.importorskip("ale_py")
    config = brief("PPO", "old", evaluation_config={"explore": False}, evaluation_interval=9)
    config.environment("ale_py:ALE/SpaceInvaders-v5", env_config={"frameskip": 16})
    config.training(model={"dim": 12, "conv_filters": [[2, [12, 12], 1]]})
    (algorithm := build(config.evaluation(evaluation_duration=1))).save(tmp_path)
    found = rc.evaluate(tmp_path, episodes=1, trusted=True)
    runner = algorithm.eval_env_runner
    runner.set_weights(algorithm.get_weights())
    reset = runner.env.unwrapped.reset
    runner.env.unwrapped.reset = lambda **_: reset(seed=0)
    games = []
    while len(games) < 2:  # the first has begun before
        runner.sample()
        games += runner.get_metrics()
    assert found.returns == [games[1].episode_reward] != [0]
    assert found.lengths[0] > games[1].episode_length / 2  # all three lives


class SetsUp(RLlibCallback):
    def on_algorithm_init(self, *, algorithm, **kwargs):
        runner_envs.sub_envs(algorithm.env_runner)[0].unwrapped.level = 4


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_what_a_callback_set_in_the_build_is_part_of_the_task(build, stack, tmp_path):
    config = brief("PPO", stack, env=Stairs, env_config={"level": 1}).callbacks(SetsUp)
    (algorithm := build(config)).save(tmp_path)
    assert rc.evaluate(tmp_path, Stairs, 1).mean == rc.evaluate(algorithm, episodes=1).mean == 4
    assert rc.evaluate(tmp_path, Stairs, 1, env_config={"level": 2}).mean == 2


def test_a_key_undoes_a_curriculum_only_by_naming_its_attribute(build, tmp_path):
    saved = {"level": 1, "bonus": {}, "unread": 0}
    config = brief(env=Stairs, env_config=saved)
    algorithm = build(config.evaluation(evaluation_config={"env_config": {"level": 1}}))
    runner_envs.sub_envs(algorithm.env_runner)[0].unwrapped.level = 3
    algorithm.save(tmp_path)
    assert rc.evaluate(tmp_path, Stairs, 1).mean == 1

    def played(**changes):
        training = {"evaluation_config": None}
        return rc.evaluate(tmp_path, Stairs, 1, env_config=changes, config=training).mean

    assert [played(), played(bonus={}), played(unread=1), played(level=1)] == [3, 3, 3, 1]
    for changes in ({"unread": 0}, {"difficulty": 0}):
        with pytest.raises(rc.CheckpointError, match=r"had changed Stairs.level.*fresh_env"):
            played(**changes)


class Halving(gym.ObservationWrapper):
    def observation(self, obs):
        return obs / 2


def halved(config):
    return Halving(Stairs(config))


@pytest.mark.parametrize("stack", STACKS)
def test_a_wrapper_of_observations_is_missed_though_it_has_no_state(build, stack, tmp_path):
    tune.register_env("halved", halved)
    config = brief("PPO", stack, env="halved", env_config={"level": 1})
    build(config.evaluation(evaluation_config=config.to_dict())).save(tmp_path)
    assert rc.evaluate(tmp_path, halved, 1, trusted=True).mean == 1
    with pytest.raises(rc.CheckpointError, match="had Halving around its env"):
        rc.evaluate(tmp_path, Stairs, 1, trusted=True)


class DelayObservation(Halving):
    def __init__(self, config):
        super().__init__(Stairs(config))


def test_a_wrapper_of_the_users_may_have_the_name_of_one_of_gymnasiums(build, tmp_path):
    build(stairs(env=DelayObservation)).save(tmp_path)
    assert rc.evaluate(tmp_path, DelayObservation, 1).mean == 1


@pytest.mark.parametrize("stack", STACKS)
def test_a_few_episodes_do_not_tell_a_mapping(build, stack, tmp_path):
    (algorithm := build(brief("PPO", stack, "multi"), 1)).save(tmp_path)
    with pytest.raises(rc.CheckpointError, match=r"too few episodes are on record.*trusted=True"):
        rc.evaluate(tmp_path, TwoCartPoles, 1)
    for _ in range(25):
        algorithm.env_runner.sample()
    algorithm.save(tmp_path)
    assert set(rc.evaluate(tmp_path, TwoCartPoles, 1).players[0].values()) == {"p0", "p1"}
