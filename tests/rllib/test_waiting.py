"""Nothing waits for ever: not for a runner, a learner thread or our own lock."""

import os
import threading
import time
from pathlib import Path

import gymnasium as gym
import pytest
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo.appo_torch_policy import APPOTorchPolicy
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.user_state.algorithm_attributes import callbacks_of
from tests.configs import STACKS, brief, runner_weights, same, tiny, weights_of
from tests.rllib.test_restoring import runners_hold
from tests.verification.verdicts import assert_green


class Stalling(gym.Wrapper):
    """Runner 1 stands still for as long as a file exists."""

    def __init__(self, config):
        super().__init__(gym.make("CartPole-v1"))
        self.mark = Path(config["mark"]) if config.worker_index == 1 else None

    def step(self, action):
        while self.mark and self.mark.exists():
            time.sleep(0.05)
        return super().step(action)


class Levels(RLlibCallback):
    checkpoint_attributes = ("level",)
    level = 0


def levels(algorithm, value=None):
    def level(runner):
        if value is not None:
            callbacks_of(runner)[-1].level = value + runner.worker_index
        return callbacks_of(runner)[-1].level

    return algorithm.env_runner_group.foreach_env_runner(level, local_env_runner=False)


def until_all_are_back(algorithm):
    group = algorithm.env_runner_group
    while group.num_healthy_remote_workers() < group.num_remote_workers():
        algorithm.restore_env_runners(group)
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_a_hung_or_dead_runner_is_left_out_and_catches_up(build, stack, tmp_path, said):
    config = tiny("PPO", stack, num_env_runners=2, sample_timeout_s=3).callbacks(Levels)
    config.environment(Stalling, env_config={"mark": str(mark := tmp_path / "stall")})
    config.reporting(metrics_episode_collection_timeout_s=1)
    config.sync_filters_on_rollout_workers_timeout_s = 1
    algorithm = build(config.fault_tolerance(delay_between_env_runner_restarts_s=0), verify_every=1)
    levels(algorithm, 10)
    assert_green(algorithm.train())
    algorithm.save(whole := tmp_path / "whole")
    weights = weights_of(algorithm)
    levels(algorithm, 20)
    algorithm.train()

    mark.touch()
    actor = algorithm.env_runner_group._worker_manager.actors()[1]
    actor.sample.remote()
    report = rc.verify(algorithm)
    assert report.ok and "update" in report.checked and "EnvRunner 1" in report.skipped[0]
    algorithm.save(tmp_path / "without")
    algorithm.restore(whole)
    algorithm.save(carried := tmp_path / "carried")
    assert algorithm.restore_env_runners(algorithm.env_runner_group) == []
    assert sum("EnvRunner 1 did not answer" in warning for warning in said()) == 1
    mark.unlink()
    until_all_are_back(algorithm)
    assert levels(algorithm) == [11, 12] and runners_hold(algorithm, weights)

    levels(algorithm, 30)
    os.kill(ray.get(actor.apply.remote(lambda _: os.getpid())), 9)
    algorithm.restore(carried)
    until_all_are_back(algorithm)
    assert levels(algorithm) == [11, 12] and runners_hold(algorithm, weights)
    assert_green(algorithm.train())


running = threading.Event()


class StallingLearner(APPOTorchLearner):
    def compute_loss_for_module(self, **kwargs):
        running.wait()
        return super().compute_loss_for_module(**kwargs)


class StallingPolicy(APPOTorchPolicy):
    def loss(self, *args):
        running.wait()
        return super().loss(*args)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_a_stuck_learner_thread_gives_no_torn_checkpoint(build, stack, tmp_path, monkeypatch):
    running.set()
    config = tiny("APPO", stack, min_sample_timesteps_per_iteration=32)
    config.multi_agent(policies={"default_policy": PolicySpec(StallingPolicy)})
    algorithm = build(config.training(learner_class=StallingLearner), 1)
    remote.drain(algorithm)
    running.clear()
    try:
        algorithm.train()
        with monkeypatch.context() as patch:
            patch.setattr(remote, "longest_wait", lambda config: 0.3)
            with pytest.raises(rc.CheckpointError, match=r"torn.*sample_timeout_s"):
                algorithm.save(tmp_path)
            report = rc.verify(algorithm)
    finally:
        running.set()
    assert report.ok and "learner thread" in report.skipped[0] and not list(tmp_path.iterdir())
    algorithm.save(tmp_path)
    assert rc.verify(tmp_path).ok


@pytest.mark.slow
def test_the_check_does_not_wait_for_a_learner_that_hangs(build, tmp_path):
    def hang(_):
        while mark.exists():
            time.sleep(0.05)

    algorithm = build(
        brief(num_learners=1, sample_timeout_s=1, env_runner_health_probe_timeout_s=1)
    )
    (mark := tmp_path / "hang").touch()
    hanging = algorithm.learner_group._workers[0].apply.remote(hang)
    assert "Learner 0 did not answer within 5 s" in rc.verify(algorithm).skipped[0]
    mark.unlink()
    ray.get([hanging, algorithm.learner_group._workers[0].apply.remote(bool)])
    assert rc.verify(algorithm).complete


class SavingAtOnce(RLlibCallback):
    def on_algorithm_init(self, *, algorithm, **kwargs):
        algorithm.save(algorithm.config.custom_folder)

    def on_checkpoint_loaded(self, *, algorithm, **kwargs):
        algorithm._iteration += 100
        algorithm.save(algorithm.config.custom_folder)


@pytest.mark.ray_version
@pytest.mark.timeout(120)
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("cls", [Algorithm, rc.PPO])
def test_a_callback_may_save_during_from_checkpoint(build, stack, cls, tmp_path, said):
    saved = build(brief("PPO", stack, custom_folder=str(tmp_path)).callbacks(SavingAtOnce), 1)
    saved.save(tmp_path)
    rebuilt = cls.from_checkpoint(str(tmp_path))
    assert same(runner_weights(rebuilt.env_runner), runner_weights(saved.env_runner))
    rebuilt.stop()
    assert "being loaded from it" in said()[0]
    (reader := build(brief("PPO", stack))).restore(tmp_path)
    assert reader.iteration == 101 and same(weights_of(reader), weights_of(saved))
