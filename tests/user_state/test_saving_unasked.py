"""Attributes that have changed since the build come back, and saving them harms nothing."""

import collections
import dataclasses
import enum
import json
import tempfile
import threading

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from click.testing import CliRunner
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state.scopes import callbacks_of
from rllib_ckpt.state import columns
from rllib_ckpt.state.compare import compare
from rllib_ckpt.testing import assert_resumes_exactly, assert_round_trip
from tests.configs import STACKS, brief, learner_of, tiny
from tests.elsewhere import assert_resumes
from tests.verification import faults


def restored_from(build, saved, config, path, **options):
    saved.save(path)
    (restored := build(config, **options)).restore(path)
    return restored


def callback_of(algorithm):
    return callbacks_of(algorithm)[-1]


class Phase(enum.Enum):
    WARMING = 1
    RUNNING = 2


@dataclasses.dataclass
class Best:
    score: float
    weights: torch.Tensor


class Everything(RLlibCallback):
    def __init__(self):
        self.count, self.name, self.phase, self.best = 0, "", Phase.WARMING, None
        self.recent, self.visits = collections.deque(maxlen=2), collections.Counter()
        self.table = collections.defaultdict(list)
        self.mean, self.rng = np.zeros(2, np.float16), np.random.default_rng(0)
        self.generator = torch.Generator().manual_seed(0)
        self.net = torch.nn.Linear(2, 1)
        self.optimizer = torch.optim.Adam(self.net.parameters())

    def on_train_result(self, **kwargs):
        self.count += 1
        self.name, self.phase = f"stage {self.count}", Phase.RUNNING
        self.recent.append(self.rng.random())
        self.visits[self.count, "a"] += 1
        self.table["a"].append({self.count})
        self.mean += 1
        self.net(torch.rand(2, generator=self.generator)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.best = Best(self.count, self.net.weight.detach().clone())
        self.later = (self.count, None)

    def values(self):
        parts = {"net": self.net.state_dict(), "optimizer": self.optimizer.state_dict()}
        own = {name: value for name, value in vars(self).items() if "_ckpt" not in name}
        return {**own, **parts, "generator": self.generator.get_state()}


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_each_kind_of_data_comes_back_and_goes_on(build, stack, tmp_path, said):
    config = brief("PPO", stack).callbacks(Everything)
    saved = build(config, 2, verify_every=1)
    restored = restored_from(build, saved, config, tmp_path)
    for _ in range(2):
        assert compare(callback_of(saved).values(), callback_of(restored).values()) == []
        saved.train()
        restored.train()
    assert callback_of(restored).phase is Phase.RUNNING and said() == []


def test_a_rollback_takes_back_what_changed_since(build, tmp_path):
    (algorithm := build(brief().callbacks(Everything))).save(tmp_path)
    weight = callback_of(algorithm).net.weight.detach().clone()
    algorithm.train()
    algorithm.restore(tmp_path)
    found = callback_of(algorithm)
    assert (found.count, found.best, list(found.recent)) == (0, None, [])
    assert found.net.weight.equal(weight) and not found.optimizer.state
    assert not hasattr(found, "later")


class Annealing(PPO):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = 1.0

    def training_step(self):
        self.bonus *= 0.5
        torch.rand(int(self.bonus * 16))
        return super().training_step()


def normalized(_):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")))


def with_own_classes(stack, **settings):
    ray.tune.register_env("normalized-cartpole", normalized)
    config = tiny("PPO", stack, algo_class=Annealing, **settings).environment("normalized-cartpole")
    if stack == "old":
        return config.multi_agent(policies={"default_policy": PolicySpec(faults.PenaltyPolicy)})
    config.training(learner_class=faults.PenaltyLearner)
    config.training(learner_connector=lambda *_: faults.RewardScale())
    config.env_runners(env_to_module_connector=lambda *_: faults.Centre())
    return config.rl_module(rl_module_spec=RLModuleSpec(faults.VolatileBufferModule))


REMOTE = pytest.param(
    {"num_env_runners": 2, "num_learners": 1}, marks=pytest.mark.slow, id="actors"
)


@pytest.mark.parametrize("settings", [pytest.param({}, id="local"), REMOTE])
@pytest.mark.parametrize("stack", STACKS)
def test_a_run_of_own_classes_resumes_exactly(build, elsewhere, stack, settings, tmp_path, said):
    config = with_own_classes(stack, **settings)
    algorithm = build(config, 2, exact_resume=True, verify_every=1)
    assert_resumes(elsewhere, algorithm, config, tmp_path)
    assert said() == []


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("settings", [{}, {"gym_env_vectorize_mode": gym.VectorizeMode.ASYNC}])
def test_a_wrapper_keeps_its_statistics_without_exact_resume(build, stack, settings, tmp_path):
    def statistics(algorithm):
        return runner_envs.on_each(
            algorithm.env_runner, lambda env: vars(env.get_wrapper_attr("obs_rms"))
        )

    config = with_own_classes(stack, num_envs_per_env_runner=2, **settings)
    restored = restored_from(build, saved := build(config, 1), config, tmp_path)
    assert compare(statistics(saved), statistics(restored)) == []
    assert statistics(saved)[1]["count"] > 30 and restored.train()["training_iteration"] == 2


def test_inspect_and_diff_show_them(build, tmp_path):
    (algorithm := build(with_own_classes("new"), 1)).save(tmp_path / "first")
    listed = json.loads(CliRunner().invoke(main, ["inspect", "--json", f"{tmp_path}/first"]).stdout)
    assert listed["attributes"]["algorithm"] == ["bonus"]
    assert listed["attributes"]["learner"] == ["penalty", "updates"]
    assert listed["attributes"]["env_runner/wrappers/NormalizeObservation"] == ["obs_rms"]
    assert (
        "learner: penalty, updates"
        in CliRunner().invoke(main, ["inspect", f"{tmp_path}/first"]).stdout
    )
    algorithm.bonus = 7.0
    (found,) = rc.diff(tmp_path / "first", algorithm)
    assert found.path.endswith("algorithm/bonus") and (found.expected, found.found) == (0.5, 7.0)


class Counting(RLlibCallback):
    def __init__(self):
        self.count, self.other = 0, 0

    def on_train_result(self, *, algorithm, **kwargs):
        self.count += 1
        self.other += 1


class Excluding(Counting):
    checkpoint_exclude = ("other",)


class Listing(Counting):
    checkpoint_attributes = ("count",)


@pytest.mark.parametrize(
    "cls, options", [(Excluding, {}), (Listing, {"save_attributes": "listed"})]
)
def test_opting_out(build, cls, options, tmp_path):
    config = brief().callbacks(cls)
    restored = restored_from(build, build(config, 2, **options), config, tmp_path)
    assert (callback_of(restored).count, callback_of(restored).other) == (2, 0)


def test_a_misspelt_option_is_refused():
    with pytest.raises(rc.CheckpointError, match=r"save_attributes.*'changed'.*'listed'"):
        rc.enable(brief(), save_attributes="all")


class Journal(Counting):
    def __init__(self):
        super().__init__()
        self.opened = False

    def on_train_result(self, **kwargs):
        super().on_train_result(**kwargs)
        if not self.opened:
            self.file, self.opened = tempfile.TemporaryFile("w"), True  # noqa: SIM115
        self.file.write("line")


class Holding(Counting):
    def __init__(self):
        super().__init__()
        self.lock, self.log = threading.Lock(), tempfile.TemporaryFile("w")  # noqa: SIM115

    def on_train_result(self, *, algorithm, **kwargs):
        super().on_train_result(algorithm=algorithm)
        self.algorithm, self.runners = algorithm, [algorithm.env_runner]


def test_an_object_that_gained_a_handle_comes_back_but_for_its_flags(build, tmp_path, said):
    config = brief().callbacks(Journal)
    report = rc.verify(saved := build(config, 1))
    assert report.ok and "Journal/opened" in str(report)
    restored = restored_from(build, saved, config, tmp_path)
    assert any("opened of Journal" in each and "`file`" in each for each in said())
    assert not callback_of(restored).opened and restored.train()["training_iteration"] == 2
    assert callback_of(restored).count == 2


def test_handles_from_the_build_and_references_stay_as_they_are(build, tmp_path):
    config = brief().callbacks(Holding)
    found = callback_of(restored_from(build, build(config, 2, verify_every=1), config, tmp_path))
    assert found.count == 2 and not found.log.closed and not hasattr(found, "algorithm")


class Decaying(PPOTorchLearner):
    def build(self):
        super().build()
        self.strength, self.updates = self.config.learner_config_dict["strength"], 0

    def after_gradient_based_update(self, **kwargs):
        super().after_gradient_based_update(**kwargs)
        self.strength *= 0.5
        self.updates += 1


@pytest.mark.parametrize("strength, expected", [(8.0, 2.0), (3.0, 3.0)])
def test_a_value_from_a_changed_setting_comes_from_the_config(build, strength, expected, tmp_path):
    def config(strength):
        return brief().training(learner_class=Decaying, learner_config_dict={"strength": strength})

    found = learner_of(restored_from(build, build(config(8.0), 2), config(strength), tmp_path))
    assert (found.strength, found.updates) == (expected, 2)


def test_the_check_sees_what_on_train_result_leaves(build):
    def spoil(*, algorithm, **kwargs):
        next(learner_of(algorithm).module["default_policy"].parameters()).data.fill_(torch.nan)

    with pytest.raises(rc.CheckpointError, match="NaN"):
        build(brief().callbacks(on_train_result=spoil), 1, verify_every=1)


class League(PPOTorchLearner):
    checkpoint_attributes = ("opponents", "teacher")

    def build(self):
        super().build()
        self.opponents, self.teacher = [], None


@pytest.mark.parametrize("saved_as", ["changed", "listed"])
def test_a_listed_attribute_that_gains_a_module_comes_back_as_one(build, saved_as, tmp_path):
    config = brief().training(learner_class=League)
    live = learner_of(saved := build(config, save_attributes=saved_as))
    live.teacher, live.opponents = torch.nn.Linear(2, 2), [torch.nn.Linear(2, 3)]
    assert_round_trip(live)
    found = learner_of(restored_from(build, saved, config, tmp_path))
    assert found.teacher.weight.equal(live.teacher.weight)
    assert found.opponents[0].bias.equal(live.opponents[0].bias)


class CountingBuffer(EpisodeReplayBuffer):
    replay_count = 0

    def sample(self, *args, **kwargs):
        self.replay_count += 1
        return super().sample(*args, **kwargs)


def test_a_buffers_own_attribute_comes_back_whatever_its_name(build, tmp_path):
    config = tiny("DQN", store_buffer_in_checkpoints=True)
    config.replay_buffer_config = {"type": CountingBuffer, "capacity": 64}
    restored = restored_from(build, saved := build(config, 1), config, tmp_path)
    assert restored.local_replay_buffer.replay_count == saved.local_replay_buffer.replay_count > 0
    assert rc.verify(saved).ok


def test_the_check_does_not_take_the_savers_word_for_a_buffer(build, monkeypatch):
    def lossy(node, treatment, encode=columns.encode):
        return encode({k: v for k, v in node.items() if k != "replay_count"}, treatment)

    config = tiny("DQN", store_buffer_in_checkpoints=True)
    config.replay_buffer_config = {"type": CountingBuffer, "capacity": 64}
    monkeypatch.setattr(columns, "encode", lossy)
    assert rc.verify(build(config, 1)).differences[0].path == "local_replay_buffer/replay_count"


class Maze(gym.Wrapper):
    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.walls = float(config["maze"].sum())

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * self.walls, *rest


def build_walls(*, algorithm, **kwargs):
    if algorithm.iteration == 1:
        runner = algorithm.env_runner
        runner.config.environment(env_config={"maze": np.eye(9)})
        runner.make_env()


def test_a_large_array_that_a_curriculum_puts_into_env_config_comes_back(build, tmp_path):
    config = tiny().environment(Maze, env_config={"maze": np.ones((9, 9))})
    config.callbacks(on_train_result=build_walls)
    restored = restored_from(build, build(config, 2), config, tmp_path)
    assert runner_envs.sub_envs(restored.env_runner)[0].get_wrapper_attr("walls") == 9
    assert_resumes_exactly(rc.enable(config, exact_resume=True))


@pytest.mark.slow
def test_connectors_in_aggregator_actors_come_back(build, tmp_path):
    def scales(algorithm):
        def scale(actor):
            return [
                c.scale for c in connectors.flat(actor._learner_connector) if hasattr(c, "scale")
            ]

        return [each.get() for each in algorithm._aggregator_actor_manager.foreach_actor(scale)]

    config = tiny("APPO", num_aggregator_actors_per_learner=1, num_env_runners=1)
    config.training(learner_connector=lambda *_: faults.RewardScale())
    restored = restored_from(build, saved := build(config, 2, verify_every=1), config, tmp_path)
    assert scales(restored) == scales(saved) and scales(saved)[0][0] < 1
