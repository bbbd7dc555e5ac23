"""An env keeps what it has learned, and follows its edited code and settings."""

import itertools

import gymnasium as gym
import numpy as np
import packaging.version
import pytest
from ray import tune
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rllib_ckpt as rc
from rllib_ckpt.rllib.envs import nesting
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.testing import assert_resumes_exactly
from tests.configs import STACKS, brief, tiny
from tests.user_state.test_saving_unasked import restored_from

NOTHING = np.zeros(1, "f")


class Base(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return NOTHING.copy(), {}

    def step(self, action):
        self.t += 1
        self.level += 1
        return NOTHING.copy(), self.reward(), self.t == 5, False, {}

    def reward(self):
        return 1.0


def walk(scale=1.0, bonus=0.0):
    class Walk(Base):
        def __init__(self, config):
            self.level, self.scale = 0, config.get("scale", scale)
            self.reward = lambda: self.scale + bonus

    return Walk


def with_fixed_reset():
    class Walk(walk()):
        def reset(self, **kwargs):
            self.prize = 3.0
            return super().reset(**kwargs)

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, self.prize, *rest

    return Walk


def of(runner):
    return runner_envs.on_each(runner, lambda env: vars(env.unwrapped)["level"])


def last_reward(algorithm):
    return runner_envs.sub_envs(algorithm.env_runner)[0].step(0)[1]


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("edited", [walk(scale=3.0), walk(bonus=2.0), with_fixed_reset()])
def test_an_edit_takes_effect_and_the_level_stays(build, stack, exact, edited, tmp_path, said):
    saved = build(brief("PPO", stack).environment(walk()), 1, exact_resume=exact)
    config = brief("PPO", stack).environment(edited)
    restored = restored_from(build, saved, config, tmp_path, exact_resume=exact)
    assert of(restored.env_runner) == of(saved.env_runner) > [0]
    assert "Walk" in said()[0] and exact == any("env was edited" in each for each in said())
    restored.train()
    assert last_reward(restored) == 3.0


def test_envs_in_subprocesses_keep_their_levels_under_a_new_name(build, tmp_path):
    def config(cls):
        settings = {"gym_env_vectorize_mode": gym.VectorizeMode.ASYNC, "num_envs_per_env_runner": 2}
        return brief(**settings).environment(cls)

    (saved := build(config(walk()), 1)).save(tmp_path)
    renamed = type("Stroll", (Base,), {"__init__": walk().__init__})
    with pytest.raises(rc.CheckpointError, match=r"renamed={'Walk': 'Stroll'}"):
        build(config(renamed)).restore(tmp_path)
    (restored := build(config(renamed), renamed={"Walk": "Stroll"})).restore(tmp_path)
    assert of(restored.env_runner) == of(saved.env_runner) > [0, 0]


@pytest.mark.parametrize("stack", STACKS)
def test_a_changed_evaluation_env_is_applied(build, stack, tmp_path):
    def config(scale):
        evaluation = {"evaluation_config": {"env_config": {"scale": scale}}}
        found = brief("PPO", stack).environment(walk())
        return found.evaluation(evaluation_interval=1, evaluation_duration=1, **evaluation)

    saved = build(config(1.0), 1, exact_resume=True)
    restored = restored_from(build, saved, config(2.0), tmp_path, exact_resume=True)
    assert of(restored.eval_env_runner) == of(saved.eval_env_runner) > [0]
    assert runner_envs.sub_envs(restored.eval_env_runner)[0].unwrapped.scale == 2.0
    mine, theirs = (
        runner_envs.sub_envs(each.env_runner)[0].unwrapped for each in (restored, saved)
    )
    restored.train(), saved.train()
    assert (mine.t, mine.level) == (theirs.t, theirs.level)


class Stairs(Base):
    def __init__(self, config):
        self.level, self.task = 0, dict(config["task"])


def promote(*, algorithm, **kwargs):
    if algorithm.iteration == 1:
        runner = algorithm.env_runner
        runner.config["env_config"] = {"task": {**runner.config.env_config["task"], "floor": 9}}
        runner.make_env()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("edit, floor", [({"loud": True}, 9), ({"floor": 3}, 3)])
def test_an_edit_of_env_config_leaves_the_curriculums_key(
    build, exact, edit, floor, tmp_path, said
):
    def config(**edit):
        task = {"floor": 0, "loud": False, **edit}
        return (
            brief()
            .environment(Stairs, env_config={"task": task})
            .callbacks(on_train_result=promote)
        )

    saved = build(config(), 2, exact_resume=exact)
    restored = restored_from(build, saved, config(**edit), tmp_path, exact_resume=exact)
    assert runner_envs.sub_envs(restored.env_runner)[0].unwrapped.task == {
        "loud": False,
        **edit,
        "floor": floor,
    }
    assert of(restored.env_runner) == of(saved.env_runner) > [0]
    assert ("first 0, saved 9, now 3" in said()[0]) == (floor == 3)
    restored_from(build, saved, config(), tmp_path, exact_resume=exact)
    assert "9 -> 0" not in str(said())


class Given(Base):
    def __init__(self, horizon):
        self.level, self.horizon = 0, horizon


@pytest.mark.parametrize("stack", STACKS)
def test_an_edit_of_the_function_that_makes_the_env(build, stack, tmp_path):
    config = brief("PPO", stack, seed=None).environment("given")
    tune.register_env("given", lambda _: Given(200))
    saved = build(config, 1, exact_resume=True)
    tune.register_env("given", lambda _: Given(300))
    restored = restored_from(build, saved, config, tmp_path, exact_resume=True)
    assert runner_envs.sub_envs(restored.env_runner)[0].unwrapped.horizon == 300
    assert of(restored.env_runner) == of(saved.env_runner)


class Dealing(Base):
    def __init__(self, config=None):
        self.level = int(self.np_random.integers(999))
        self.goal = np.float32(self.np_random.integers(9, size=4))
        self.reset()

    def reset(self, **kwargs):
        self.hand = {int(self.np_random.integers(99)): 0.5}
        return super().reset(**kwargs)

    def reward(self):
        return float(self.goal.sum() + self.level)


@pytest.mark.parametrize("stack", STACKS)
def test_what_a_constructor_draws_is_no_edit(build, stack, tmp_path, said):
    saved = build(config := brief("PPO", stack).environment(Dealing), 1, exact_resume=True)
    restored = restored_from(build, saved, config, tmp_path, exact_resume=True)
    assert last_reward(restored) == last_reward(saved) and said() == []


class Loader:
    def __init__(self, year):
        self.rows, self.cursor = [year], 0


class Episodic(Base):
    def __init__(self, config):
        self.level, self.year = 0, config["year"]

    def reset(self, **kwargs):
        self.equal, self.parts, self.object = np.ones(2), {"a": [1]}, Loader(0)
        return super().reset(**kwargs)


class Loading(Episodic):
    table = None

    def reset(self, **kwargs):
        self.table = self.table or [self.year]
        self.deck = getattr(self, "deck", [self.year, 0])
        self.deck.reverse()
        self.loader = getattr(self, "loader", None) or Loader(self.year)
        self.loader.cursor += 1
        return super().reset(**kwargs)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("exact", [False, True])
def test_what_an_env_has_loaded_under_other_settings_is_named(build, stack, exact, tmp_path, said):
    def config(year):
        return brief("PPO", stack).environment(Loading, env_config={"year": year})

    saved = build(config(2023), 1, exact_resume=exact)
    restored_from(build, saved, config(2024), tmp_path, exact_resume=exact)
    if stack == "old":  # whose build resets the env, so the merge sees the edit
        assert "Loading.table: now [2024]" in said()[0] and "From the checkpoint" not in str(said())
    else:
        assert "Loading.table: [2023]. If it stems from the old settings" in said()[1]
        assert "Loading.loader: a Loader." in said()[1] and "Loading.deck" in said()[1]
        assert said()[1].count("Loading.") == 3


def test_what_an_env_has_loaded_is_not_named_if_it_fits_or_starts_fresh(build, tmp_path, said):
    def config(year):
        return brief().environment(Loading, env_config={"year": year})

    restored_from(build, saved := build(config(2023), 1), config(2023), tmp_path)
    assert said() == []
    names = ["Loading.table", "Loading.deck", "Loading.loader"]
    fresh = restored_from(build, saved, config(2024), tmp_path, start_fresh=names)
    fresh.train()
    assert runner_envs.sub_envs(fresh.env_runner)[0].unwrapped.table == [2024]
    assert "From the checkpoint" not in str(said())


def test_the_state_of_an_episode_is_not_named_after_an_edit(build, tmp_path, said):
    def config(year):
        return brief(num_envs_per_env_runner=2).environment(Episodic, env_config={"year": year})

    build(config(2023), 1).save(tmp_path)
    preview = rc.preview(restored := build(config(2024)), tmp_path)
    assert "Episodic.equal" in preview.restored and "If it stems from" in repr(preview)
    assert not hasattr(runner_envs.sub_envs(restored.env_runner)[0].unwrapped, "t")
    for _ in range(2):  # the second finds envs that have been reset
        restored.restore(tmp_path)
    assert len(said()) == 1 and "From the checkpoint" not in said()[0]


def test_what_only_a_remote_evaluation_env_has_loaded_is_named(build, tmp_path, said):
    def config(year):
        found = brief().environment(Loading, env_config={"year": 2000})
        return found.evaluation(
            evaluation_interval=1,
            evaluation_duration=1,
            evaluation_num_env_runners=1,
            evaluation_config={"env_config": {"year": year}},
        )

    restored_from(build, build(config(2023), 1), config(2024), tmp_path)
    assert "Loading.table: [2023]. If" in said()[1] and said()[1].count("Loading.") == 3


FLOOR = [0]


class Remade(Base):
    def __init__(self, config):
        self.level, self.floor = 0, FLOOR[0]


@pytest.mark.parametrize("exact", [False, True])
def test_an_env_that_was_made_anew_in_training_is_no_edit(build, exact, tmp_path, said):
    saved = build(config := brief().environment(Remade), 1, exact_resume=exact)
    FLOOR[0] = 4
    saved.env_runner.make_env()
    FLOOR[0] = 0
    restored = restored_from(build, saved, config, tmp_path, exact_resume=exact)
    assert runner_envs.sub_envs(restored.env_runner)[0].unwrapped.floor == 4 and said() == []


CONNECTIONS = {}


class Connecting(Base):
    def __init__(self, config):
        self.level, self.client = 0, -1

    def reset(self, **kwargs):
        if self.client < 0:
            self.client = len(CONNECTIONS)
            CONNECTIONS[self.client] = self
        assert CONNECTIONS[self.client] is self, "not connected"
        return super().reset(**kwargs)


def test_an_env_that_cannot_be_reset_with_one_value_keeps_the_others(build, tmp_path, said):
    config = brief().environment(Connecting)
    runner_envs.sub_envs((saved := build(config, 1)).env_runner)[0].unwrapped.level = 70
    restored = restored_from(build, saved, config, tmp_path)
    assert "cannot be reset with its saved client (AssertionError: not connected" in said()[0]
    assert runner_envs.sub_envs(restored.env_runner)[0].unwrapped.level == 70
    assert restored.train()["training_iteration"] == 2


class ConnectingWrapper(gym.Wrapper):
    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.client, self.resets = None, 0

    def reset(self, **kwargs):
        self.client, self.resets = self.client or id(self), self.resets + 1
        assert self.client == id(self), "not connected"
        return super().reset(**kwargs)


def test_a_wrapper_that_cannot_be_reset_with_one_value_keeps_the_others(build, tmp_path, said):
    def wrapper(algo):
        envs = nesting.nested(runner_envs.sub_envs(algo.env_runner)[0]).values()
        return next(each for each in envs if isinstance(each, ConnectingWrapper))

    config = brief().environment(ConnectingWrapper)
    wrapper(saved := build(config, 1)).resets = 70
    restored = restored_from(build, saved, config, tmp_path)
    assert "cannot be reset with its saved client (AssertionError: not connected" in said()[0]
    assert wrapper(restored).resets >= 70
    assert restored.train()["training_iteration"] == 2


class Drift(MultiAgentEnv):
    """RLlib's check steps it with random actions at the build. It hands out its own array."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["a"]
        self.observation_spaces = {"a": gym.spaces.Box(-99, 99, (2,))}
        self.action_spaces = {"a": gym.spaces.Discrete(2)}
        self.total, self.noise = 0.0, np.random.default_rng().random(3)

    def reset(self, *, seed=None, options=None):
        self.t, self.frames = 0, np.zeros((1, 2), "f")
        return {"a": self.frames[0]}, {}

    def step(self, actions):
        self.t += 1
        self.total += float(actions["a"])
        self.frames[0, actions["a"]] += 0.1
        return {"a": self.frames[0]}, {"a": 1.0}, {"__all__": self.t == 150}, {"__all__": False}, {}


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_an_env_that_reuses_its_observation_resumes_exactly(cluster, stack, said):
    config = tiny("PPO", stack).environment(Drift)
    config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *a, **k: "p")
    assert_resumes_exactly(rc.enable(config, exact_resume=True), before=1, after=1)
    assert said() == []


def normalised_car(config):
    """Its state is an array after a reset, and a tuple after a step."""
    return gym.wrappers.NormalizeObservation(gym.make("MountainCar-v0"))


def test_an_array_that_steps_turn_into_a_tuple_resumes_exactly(cluster, said):
    tune.register_env("normalised-car", normalised_car)
    config = tiny().environment("normalised-car")
    assert_resumes_exactly(rc.enable(config, exact_resume=True), before=1, after=1)
    assert said() == []


class Market(Drift):
    """RLlib's check resets it at the build, so each build starts with other values."""

    def __init__(self, config):
        super().__init__()
        self.noise, self.prices = None, {"a": config["price"]}

    def reset(self, **kwargs):
        drawn = next(DRAWS)
        self.way, self.places = np.array([drawn, 0]), {"a": drawn}
        self.prices["a"] += 1
        return super().reset(**kwargs)


DRAWS = itertools.count()


def test_a_multi_agent_env_is_named_for_what_its_reset_keeps(build, tmp_path, said):
    def config(price):
        found = brief().environment(Market, env_config={"price": price})
        return found.multi_agent(policies={"p"}, policy_mapping_fn=lambda *a, **k: "p")

    restored_from(build, build(config(10), 1), config(20), tmp_path)
    assert "Market.prices.a: 12, as it looks like chance that it starts as 21" in said()[1]
    assert "Market.way" not in str(said()) and "Market.places" not in str(said())


class Auction(Drift):
    """Its first orders are those of RLlib's check, and differ from build to build."""

    def __init__(self, config):
        super().__init__()
        self.noise, self.orders = None, {}

    def step(self, actions):
        self.orders = self.orders or {f"order {np.random.default_rng().integers(9999)}": True}
        return super().step(actions)


def test_what_rllibs_check_left_in_an_env_is_not_logged_as_an_edit(build, tmp_path, said):
    config = brief().environment(Auction)
    config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *a, **k: "p")
    restored_from(build, build(config, 1), config, tmp_path)
    assert said() == []


class Launching(Base):
    def __init__(self, config):
        self.level, self.sim, self.views = 0, None, {}

    def reset(self, **kwargs):
        self.sim = self.sim or packaging.version.Version("1")  # any library's object will do
        self.views["main"] = self.sim
        return super().reset(**kwargs)


def test_data_that_refers_to_a_later_simulator_costs_no_other_data(build, tmp_path):
    config = brief().environment(Launching)
    runner_envs.sub_envs((saved := build(config, 1)).env_runner)[0].unwrapped.level = 70
    restored = restored_from(build, saved, config, tmp_path)
    assert runner_envs.sub_envs(restored.env_runner)[0].unwrapped.level == 70
    assert restored.train()["training_iteration"] == 2
