"""Restoring PPO and DQN, fresh or as a rollback, by each of RLlib's calls."""

import copy
import shutil

import adabelief_pytorch
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn.dqn_torch_policy import DQNTorchPolicy
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.state.compare import compare
from tests.configs import (
    STACKS,
    brief,
    learner_of,
    optimizer_of,
    runner_weights,
    same,
    target_updates,
    tiny,
    weights_of,
)

pytestmark = pytest.mark.ray_version


def all_runners(algorithm, function):
    groups = filter(None, (algorithm.env_runner_group, algorithm.eval_env_runner_group))
    return [result for group in groups for result in group.foreach_env_runner(function)]


def runners_hold(algorithm, weights):
    found = all_runners(algorithm, runner_weights)
    return all(torch.equal(value, weights[key]) for each in found for key, value in each.items())


def filter_count(runner):
    if hasattr(runner, "policy_map"):
        return runner.filters["default_policy"].running_stats.n
    return runner._env_to_module.connectors[0].get_state()[None]["running_stats"][0]["num_pushes"]


def coefficients(algorithm):
    def of_learner(learner):
        entropy = learner.entropy_coeff_schedulers_per_module["default_policy"].get_current_value()
        return learner.curr_kl_coeffs_per_module["default_policy"].item(), entropy.item()

    if algorithm.learner_group is None:
        policy = algorithm.get_policy()
        return policy.kl_coeff, policy.entropy_coeff, policy.cur_lr, policy.num_grad_updates
    return next(iter(algorithm.learner_group.foreach_learner(of_learner))).get()


class AdaBeliefPolicy(DQNTorchPolicy):
    def optimizer(self):
        return [adabelief_pytorch.AdaBelief(self.model.parameters(), print_change_log=False)]


def test_report_none_in_param_groups(build, tmp_path):
    config = tiny("DQN", "old").multi_agent(
        policies={"default_policy": PolicySpec(AdaBeliefPolicy)}
    )
    saved = build(config, 1)
    optimizer_of(saved).param_groups[0]["fake"] = [None]
    saved.save(tmp_path)
    (restored := build(config)).restore(tmp_path)
    group = optimizer_of(restored).param_groups[0]
    assert group["fake"] == [None] and [None, None, None] in group["buffer"]
    assert compare(optimizer_of(saved).state_dict(), optimizer_of(restored).state_dict()) == []
    assert restored.train()["training_iteration"] == 2


@pytest.mark.parametrize("stock", [True, False])
def test_report_other_outputs_after_a_rollback(build, stock, tmp_path):
    algorithm = build(brief("PPO", "new", "eval"), 2, stock=stock)
    algorithm.save(str(tmp_path))
    then = weights_of(algorithm)
    algorithm.train()
    algorithm.restore(str(tmp_path))
    assert runners_hold(algorithm, then) is not stock
    assert rc.verify(algorithm).ok is not stock


def test_stock_cannot_build_old_dqn(build):
    config = tiny("DQN", "old", replay_buffer_config={"type": "MultiAgentReplayBuffer"})
    with pytest.raises(TypeError):
        build(config, stock=True)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_call_reaches_every_runner(build, stack, remote, tmp_path):
    config = tiny("PPO", stack, "filter", "schedules", "eval")
    if remote:
        config.env_runners(num_env_runners=2).evaluation(evaluation_num_env_runners=1)
        config.learners(num_learners=int(stack == "new"))
    algorithm = build(config, 2)
    algorithm.save(tmp_path)
    state, weights = algorithm.get_state(), weights_of(algorithm)
    counts = all_runners(algorithm, filter_count)
    values = coefficients(algorithm)
    calls = algorithm.restore, algorithm.restore_from_path, lambda _: algorithm.set_state(state)
    algorithm.train()
    assert coefficients(algorithm) != values
    for call in calls:
        algorithm.train()
        assert not same(weights_of(algorithm), weights)
        assert all_runners(algorithm, filter_count)[0] > counts[0]  # the filter goes on syncing
        call(tmp_path)
        assert same(weights_of(algorithm), weights) and runners_hold(algorithm, weights)
        assert all_runners(algorithm, filter_count) == counts
        assert algorithm.iteration == 2
        assert coefficients(algorithm) == values
    assert rc.verify(algorithm).ok


def test_the_step_count_goes_on_after_a_rollback(build, tmp_path):
    (algorithm := build(brief(), 2)).save(tmp_path)
    algorithm.train()
    algorithm.restore(tmp_path)
    assert algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"] == 3 * 16


@pytest.mark.parametrize("stack", STACKS)
def test_from_checkpoint_keeps_targets_and_the_buffer(build, stack, tmp_path, said):
    saved = build(tiny("DQN", stack, store_buffer_in_checkpoints=True), 3)
    saved.save(tmp_path)
    restored = Algorithm.from_checkpoint(str(tmp_path))
    a, b = learner_of(saved), learner_of(restored)
    if stack == "old":
        assert not same(a.target_model.state_dict(), a.model.state_dict())
        assert same(a.target_model.state_dict(), b.target_model.state_dict())
    else:
        assert target_updates(b) == target_updates(a) == {"default_policy": 40}
    assert same(weights_of(saved), weights_of(restored))
    assert len(restored.local_replay_buffer) == len(saved.local_replay_buffer) == 72
    assert (tmp_path / "local_replay_buffer.pkl").exists() and said() == []
    restored.train()
    restored.stop()


def priorities(algorithm):
    buffer = algorithm.local_replay_buffer
    if hasattr(buffer, "replay_buffers"):
        return list(buffer.replay_buffers["default_policy"]._it_sum.value)
    return list(buffer._sum_segment.value)


@pytest.mark.parametrize("stack", STACKS)
def test_a_rollback_brings_back_the_priorities(build, stack):
    algorithm = build(tiny("DQN", stack, store_buffer_in_checkpoints=True), 2)
    state, then = algorithm.get_state(), priorities(algorithm)
    algorithm.train()
    algorithm.set_state(state)
    assert priorities(algorithm) == then and len(set(then)) > 10
    algorithm.train()


@pytest.mark.parametrize("stack", STACKS)
def test_a_larger_buffer_takes_the_data(build, stack, tmp_path):
    config = tiny("DQN", stack, store_buffer_in_checkpoints=True)
    build(config, 2).save(tmp_path)
    config.replay_buffer_config["capacity"] = 2048
    (larger := build(config)).restore(tmp_path)
    assert (larger.local_replay_buffer.capacity, len(larger.local_replay_buffer)) == (2048, 48)
    larger.train()


@pytest.mark.parametrize("stack", STACKS)
def test_resuming_without_the_buffer_warns_once(build, stack, tmp_path, said):
    algorithm = build(tiny("DQN", stack), 1, save_buffer=False)
    algorithm.save(tmp_path)
    algorithm.restore(tmp_path)
    algorithm.restore(tmp_path)
    assert len(said()) == 1 and "save_buffer" in said()[0]


def test_two_connectors_of_one_class(build, tmp_path):
    config = brief().env_runners(
        env_to_module_connector=lambda *_: [MeanStdFilter(), MeanStdFilter()]
    )
    saved = build(config, 1)
    saved.save(tmp_path)
    (restored := build(config)).restore(tmp_path)
    means = [
        [c._filters[None].running_stats.mean for c in each.env_runner._env_to_module.connectors[:2]]
        for each in (saved, restored)
    ]
    assert np.array_equal(*means) and not np.array_equal(*means[0])


@pytest.mark.parametrize("stack", STACKS)
def test_a_dropped_filter_is_an_error(build, stack, tmp_path):
    build(brief("PPO", stack, "filter"), 1).save(tmp_path)
    with pytest.raises(rc.CheckpointError, match="MeanStdFilter"):
        build(brief("PPO", stack)).restore(tmp_path)


def test_the_other_stack_is_an_error(build, tmp_path):
    build(brief("PPO", "old")).save(tmp_path)
    with pytest.raises(rc.CheckpointError, match="old API stack"):
        build(brief()).restore(tmp_path)


@pytest.mark.parametrize("stack", STACKS)
def test_a_stock_checkpoint_restores_strictly(build, stack, tmp_path):
    config = tiny("PPO", stack, "filter", "schedules")
    stock = build(config.copy(), 2, stock=True)
    stock.save(str(whole := tmp_path / "whole"))
    (ours := build(config)).restore(whole)
    assert same(weights_of(ours), weights_of(stock)) and runners_hold(ours, weights_of(stock))
    assert compare(optimizer_of(stock).state_dict(), optimizer_of(ours).state_dict()) == []
    assert filter_count(ours.env_runner) == filter_count(stock.env_runner)
    assert coefficients(ours)[1] == coefficients(stock)[1] < 0.1
    holding = {file.parent for file in whole.rglob("*state.pkl") if file.stat().st_size > 20}
    folders = {f for each in holding for f in (each, *each.parents) if whole in f.parents}
    for position, folder in enumerate(folders):
        shutil.copytree(whole, damaged := tmp_path / str(position))
        shutil.rmtree(damaged / folder.relative_to(whole))
        with pytest.raises(rc.CheckpointError):
            ours.restore(damaged)
    assert len(folders) >= 2


def test_a_state_can_be_edited_and_saved(build, tmp_path):
    algorithm = build(brief(), 1)
    state = algorithm.get_state()
    weights = state["learner_group"]["learner"]["rl_module"]["default_policy"]
    weights["pi.net.mlp.0.weight"] += 1
    before = copy.deepcopy(state)
    algorithm.save_to_path(tmp_path, state=state)
    algorithm.restore_from_path(tmp_path)
    found = runner_weights(algorithm.env_runner)["default_policy/pi.net.mlp.0.weight"]
    assert np.array_equal(found, weights["pi.net.mlp.0.weight"])
    assert compare(before, state) == []


def test_a_rollback_does_not_call_the_modules_that_it_removes_new(build, tmp_path, said):
    algorithm = build(brief("PPO", "new", "multi"), 1)
    algorithm.save(str(tmp_path))
    algorithm.add_module("later", RLModuleSpec.from_module(learner_of(algorithm).module["p0"]))
    assert not rc.preview(algorithm, tmp_path).new
    algorithm.restore(str(tmp_path))
    assert "later" not in learner_of(algorithm).module
    assert not [line for line in said() if "differs" in line]
