import functools
import json
import threading
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from ray import tune
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.state.rng import get_rngs
from rllib_ckpt.verification.twin import recent_steps
from tests.configs import STACKS, brief, learner_of, same, tiny, weights_of
from tests.verification import faults


def with_module(cls):
    return brief().rl_module(rl_module_spec=RLModuleSpec(cls))


def with_learner(cls):
    return brief().training(learner_class=cls)


def with_policy(cls, *features):
    return brief("PPO", "old", *features).multi_agent(policies={"default_policy": PolicySpec(cls)})


def with_connector(cls):
    return brief().env_runners(env_to_module_connector=lambda *_: cls())


def with_algorithm(cls):
    (config := brief()).algo_class = cls
    return config


MODULE, POLICY = "rl_module/default_policy", "policies/default_policy"
OPTIMIZER = "learner/optimizer/default_policy_default_optimizer"
FAULTS = {
    f"learner/{MODULE}/temperature": lambda: with_module(faults.AnnealedModule),
    f"env_runner/{MODULE}/centre": lambda: with_module(faults.VolatileBufferModule),
    "env_runner/env_to_module_connector/Centre/mean": lambda: with_connector(faults.Centre),
    "learner/learner_connector/RewardScale/scale": lambda: brief().training(
        learner_connector=lambda *_: faults.RewardScale()
    ),
    "learner/penalty": lambda: with_learner(faults.PenaltyLearner),
    f"{OPTIMIZER}/steps": lambda: with_learner(faults.WarmingLearner),
    f"{OPTIMIZER}/state/0": lambda: with_learner(faults.ForgetfulLearner),
    f"{POLICY}/weights/_logits._model.0.weight": lambda: with_policy(faults.RoundingPolicy),
    f"{POLICY}/optimizer/0/param_groups/0/foreach": lambda: with_policy(faults.NoneToZeroPolicy),
    f"{POLICY}/agent_connectors/MeanStdObservationFilterAgentConnector/running_stats/mean_array": (
        lambda: with_policy(faults.NoFilterPolicy, "filter")
    ),
    f"{POLICY}/penalty": lambda: with_policy(faults.PenaltyPolicy),
    f"learner/{MODULE}/pi.log_std_clip_param_const": lambda: with_algorithm(faults.AmnesicPPO),
    "save": lambda: with_algorithm(faults.UnpicklablePPO),
}


@pytest.mark.parametrize("path", FAULTS)
def test_a_planted_fault_is_found_where_it_is(build, path):
    report = rc.verify(build(FAULTS[path](), 1, save_attributes="listed"))
    assert path in [difference.path for difference in report.differences], report


@pytest.mark.parametrize("path", [*list(FAULTS)[:5], f"{POLICY}/penalty"])
def test_an_unlisted_attribute_is_no_fault_by_default(build, path):
    report = rc.verify(build(FAULTS[path](), 2))
    assert report.ok and report.complete and not report.notes, report


def test_a_debug_counter_is_a_note_even_beside_a_fault(build):
    report = rc.verify(build(with_learner(faults.PenaltyLearner), 2, save_attributes="listed"))
    found = report.differences[0]
    assert (found.path, found.expected, found.found, found.size) == (
        "learner/penalty",
        0.25,
        1,
        0.75,
    )
    assert [note.path for note in report.notes] == ["learner/updates"]
    assert "checkpoint_attributes" in str(report)


def test_declaring_the_attribute_mends_it(build):
    def declaring(cls, name):
        return type(cls.__name__, (cls,), {"checkpoint_attributes": (name,)})

    config = with_module(declaring(faults.AnnealedModule, "temperature"))
    config.training(learner_class=declaring(faults.PenaltyLearner, "penalty"))
    config.env_runners(env_to_module_connector=lambda *_: declaring(faults.Centre, "mean")())
    report = rc.verify(build(config, 2, save_attributes="listed"))
    assert report.ok and {note.path.split("/")[-1] for note in report.notes} == {"calls", "updates"}
    config = with_policy(declaring(faults.PenaltyPolicy, "penalty"))
    assert rc.verify(build(config, 2, save_attributes="listed")).ok


@pytest.mark.parametrize("stack", STACKS)
def test_nan_in_weights(build, stack):
    algorithm = build(brief("PPO", stack), 1)
    owner = learner_of(algorithm)
    network = owner.model if stack == "old" else owner.module["default_policy"]
    name, parameter = list(network.named_parameters())[-1]
    parameter.data[0] = torch.nan
    assert rc.verify(algorithm).differences[0].path == f"default_policy/{name}"


HEALTHY = [
    "PPO filter schedules box",
    "PPO lstm",
    "PPO multi filter",
    "PPO dict",
    "DQN",
    "DQN multi",
]


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_run_is_green_and_fully_checked(build, stack, kind):
    name, *features = kind.split()
    algorithm = build(tiny(name, stack, *features, store_buffer_in_checkpoints=True))
    for iterations in (0, 2):
        for _ in range(iterations):
            algorithm.train()
        report = rc.verify(algorithm)
        assert (report.differences, report.notes, report.skipped) == ([], [], []), report
        assert report.checked[:3] == ["state", "forward", "update"]


@pytest.mark.ray_version
@pytest.mark.parametrize(
    "name, path",
    [("PPO", "learner/curr_kl_coeffs_per_module"), ("SAC", "learner/curr_log_alpha")],
)
def test_stock_losses_are_reported(build, name, path):
    config = tiny(name).callbacks(functools.partial(rc.VerifyCallback, on_mismatch="warn"))
    summary = (algorithm := build(config, stock=True)).train()["checkpoint_check"]
    assert not summary["ok"] and summary["first_difference"].startswith(f"{path}/default_policy")
    assert any(d.path.startswith("update/loss") for d in rc.verify(algorithm).differences)


def test_stocks_lost_buffer_is_reported(build):
    report = rc.verify(build(tiny("DQN", store_buffer_in_checkpoints=True), 1, stock=True))
    assert "local_replay_buffer/length" in [difference.path for difference in report.differences]


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", ["PPO filter lstm eval", "DQN"])
def test_looking_changes_nothing(build, stack, kind, tmp_path):
    ends, (name, *features) = [], kind.split()
    for every in (0, 1):
        algorithm = build(tiny(name, stack, *features), verify_every=every)
        for _ in range(3):
            assert ("checkpoint_check" in algorithm.train()) == bool(every)
            if every:
                algorithm.save(tmp_path)
        ends.append((weights_of(algorithm), get_rngs()))
    assert same(ends[0][0], ends[1][0]) and ends[0][1] == ends[1][1]


def test_a_failure_raises_and_keeps_its_evidence(build):
    algorithm = build(with_learner(faults.PenaltyLearner), verify_every=5, save_attributes="listed")
    with pytest.raises(rc.CheckpointError, match="learner/penalty") as caught:
        algorithm.train()
    kept = Path(caught.value.report.kept)
    assert json.loads((kept / "report.json").read_text())["differences"][0]["expected"] == 0.5
    algorithm.restore(kept)


class CountedCartPole(CartPoleEnv):
    made = 0

    def __init__(self, config=None):
        super().__init__()
        CountedCartPole.made += 1
        self.seen = []

    def step(self, action):
        self.seen.append((result := super().step(action))[0].tolist())
        return result


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_the_twin_makes_no_env_and_plays_raw_observations(build, stack):
    algorithm = build(tiny("PPO", stack, "filter").environment(CountedCartPole), 3)
    runner, made = algorithm.env_runner, CountedCartPole.made
    env = runner.env.unwrapped.envs[0].unwrapped if stack == "new" else runner.env
    steps = len(env.seen)
    assert rc.verify(algorithm).ok
    assert (CountedCartPole.made, len(env.seen)) == (made, steps)
    assert sum(obs.tolist() in env.seen for obs, _ in recent_steps(runner)) >= 3


class Resourceful(PPOTorchLearner):
    def build(self):
        super().build()
        self.lock, self.log = threading.Lock(), open("/dev/null", "w")  # noqa: SIM115

    def compute_loss_for_module(self, **kwargs):
        with self.lock:
            self.log.write("step")
        return super().compute_loss_for_module(**kwargs)


def test_locks_and_files_do_not_stop_the_check(build):
    report = rc.verify(build(with_learner(Resourceful), 1))
    assert report.ok and report.skipped == report.notes == []


class Levels(gym.Wrapper):
    checkpoint_attributes = ("level",)

    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        self.level = 0

    def reset(self, **kwargs):
        self.level += 1
        return super().reset(**kwargs)


class Curriculum(RLlibCallback):
    checkpoint_attributes = ("stage", "episodes")

    def __init__(self):
        self.stage, self.episodes, self.forgotten = 0, [], 0

    def on_train_result(self, **kwargs):
        self.stage += 1
        self.forgotten += 1

    def on_episode_end(self, **kwargs):
        self.episodes.append(len(self.episodes))


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_callbacks_and_envs_declare_state_too(build, stack, tmp_path):
    def state(algorithm):
        runner = algorithm.env_runner
        if stack == "old":
            return algorithm.callbacks.stage, runner.callbacks.episodes, runner.env.level
        level = runner.env.unwrapped.envs[0].get_wrapper_attr("level")
        return algorithm.callbacks[-1].stage, runner._callbacks[-1].episodes, level

    config = tiny("PPO", stack).environment(Levels).callbacks(Curriculum)
    (saved := build(config, 2, save_attributes="listed")).save(tmp_path)
    (restored := build(config)).restore(tmp_path)
    assert state(restored) == state(saved) and all(state(saved))
    assert [note.path for note in rc.verify(saved).notes] == [
        "algorithm/callbacks/Curriculum/forgotten"
    ]


def test_a_declared_attribute_must_exist(build):
    cls = type("Typo", (PPOTorchLearner,), {"checkpoint_attributes": ("penalti",)})
    with pytest.raises(rc.CheckpointError, match="penalti"):
        build(with_learner(cls)).get_state()


@pytest.mark.ray_version
def test_declared_state_that_cannot_be_kept_is_loud(build, tmp_path, said):
    build(brief().environment(Levels).callbacks(Curriculum)).save(tmp_path)
    build(brief()).restore(tmp_path)
    assert all(
        f"{name}: this run has no such class" in said()[0] for name in ("Levels", "Curriculum")
    )
    with pytest.raises(rc.CheckpointError, match="another process"):
        build(brief(gym_env_vectorize_mode=gym.VectorizeMode.ASYNC).environment(Levels))


def test_declared_state_in_the_old_stacks_remote_envs_is_refused(build, cluster):
    tune.register_env("levels", Levels)  # given the class, stock asks for the old `gym` package
    config = brief("PPO", "old", remote_worker_envs=True, num_envs_per_env_runner=2)
    with pytest.raises(rc.CheckpointError, match="remote_worker_envs=False"):
        build(config.environment("levels"))
