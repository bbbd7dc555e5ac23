"""`load_policy` of a live Algorithm."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module import RLModuleSpec

import rllib_ckpt as rc
from tests.configs import STACKS, acts_like, brief, learner_of, same, weights_of, with_data
from tests.serving import runs

BOTH = pytest.mark.parametrize("stock", [True, False], ids=["stock", "enabled"])
OBS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


@BOTH
@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("remote", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_it_is_a_snapshot_that_leaves_the_run_as_it_was(build, tmp_path, stack, stock, remote):
    def config():
        sizes = {"num_env_runners": remote, "num_learners": remote * (stack == "new")}
        return brief("PPO", stack, "box", "filter", **sizes)

    undisturbed = weights_of(build(config(), 2, stock))
    algo = build(config(), 1, stock)
    policy = rc.load_policy(algo)
    before = policy.act_batch(OBS)
    algo.train()
    assert same(weights_of(algo), undisturbed)
    assert (policy.act_batch(OBS) == before).all()

    later = rc.load_policy(algo).act_batch(OBS)
    algo.save(str(tmp_path))
    assert (later == rc.load_policy(tmp_path).act_batch(OBS)).all()
    assert (later != before).any()


class Acting(RLlibCallback):
    def on_train_result(self, *, algorithm, result, **kwargs):
        result["torque"] = float(rc.load_policy(algorithm).act(OBS[0])[0])


@pytest.mark.slow
def test_a_trial_reports_no_checkpoint_for_it(cluster, tmp_path):
    config = rc.enable(brief("PPO", "new", "box").callbacks(Acting), verify_every=0)
    run_config = tune.RunConfig(
        storage_path=str(tmp_path),
        stop={"training_iteration": 1},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        verbose=0,
    )
    result = tune.Tuner(rc.PPO, param_space=config, run_config=run_config).fit()[0]
    assert abs(result.metrics["torque"]) <= 2 and result.checkpoint is None


def test_the_filters_of_the_stock_old_stack_are_not_flushed(build):
    algo = build(brief("PPO", "old", "filter"), stock=True)
    algo.env_runner.sample()
    rc.load_policy(algo)
    assert tree.flatten(algo.env_runner.filters["default_policy"].buffer)[0].num_pushes > 0


@BOTH
@pytest.mark.parametrize("stack", STACKS)
def test_it_needs_no_env_and_no_training(build, tmp_path, stack, stock):
    """On the new stack, RLlib builds only an offline algorithm without an env."""
    env = gym.make("Pendulum-v1")
    config = brief("PPO" if stack == "old" else "MARWIL", stack, "box")
    config = config if stack == "old" else with_data(config, tmp_path)
    config.environment(observation_space=env.observation_space, action_space=env.action_space)
    config.env = None
    algo = build(config, stock=stock)
    policy = rc.load_policy(algo)
    if stack == "old":
        expected = algo.get_policy().compute_actions(OBS)[2]["vf_preds"]
    else:
        module = learner_of(algo).module["default_policy"]
        expected = module.compute_values({"obs": torch.tensor(OBS)}).detach()
    np.testing.assert_allclose(policy.act_batch(OBS, details=True)[1]["value"], expected)


@BOTH
def test_the_users_own_module_needs_no_trust(build, stock):
    spec = RLModuleSpec(module_class=runs.Doubled)
    algo = build(brief("PPO", "new", "box").rl_module(rl_module_spec=spec), 1, stock)
    assert acts_like(rc.load_policy(algo), algo)


@BOTH
def test_policies_that_a_checkpoint_would_leave_out_are_there(build, stock):
    config = brief("PPO", "old", "multi").multi_agent(policies_to_train=["p0"])
    algo = build(config.checkpointing(checkpoint_trainable_policies_only=True), stock=stock)
    obs = np.ones(4, np.float32)
    expected = algo.get_policy("p1").compute_single_action(obs)[2]["vf_preds"]
    assert rc.load_policy(algo, "p1").act(obs, details=True)[1]["value"] == expected
