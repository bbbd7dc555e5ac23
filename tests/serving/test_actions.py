"""`load_policy` repeats what real evaluation runners sent, and what old releases computed."""

import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOTorchPolicy
from ray.rllib.models import MODEL_DEFAULTS

import rllib_ckpt as rc
from tests.configs import RELEASES
from tests.serving import runs

run = runs.run

QUICK = [
    *("new-filter", "new-dict", "new-frames", "new-previous", "new-team", "new-dqn"),
    *("old-dict", "old-lstm", "old-pixels", "old-team", "old-own-model"),
]
# Stock cannot build the first, and loses a filter of the second.
ONLY_OURS = ["old-dqn", "new-two-filters"]
OURS = ["new-team", "new-sac", "new-appo", "new-lstm", "old-team", "old-sac", "old-own-model"]


def assert_repeats(name, recorded):
    assert recorded.sent
    for agent, episodes in recorded.sent.items():
        policy = rc.load_policy(recorded.path, runs.policy_for(name, agent), trusted="own" in name)
        runs.assert_sent(runs.play(policy, episodes), episodes)


@pytest.mark.parametrize("name", runs.cases(QUICK, sorted(runs.CONFIGS.keys() - ONLY_OURS)))
def test_a_stock_checkpoint_repeats_the_evaluation(run, name):
    assert_repeats(name, run(name))


@pytest.mark.parametrize("name", runs.cases(["new-filter", "old-filter", *ONLY_OURS], OURS))
def test_our_checkpoint_repeats_the_evaluation(run, name):
    assert_repeats(name, run(name, ours=True))


@pytest.mark.slow
@pytest.mark.parametrize("local", [True, False])
def test_the_filter_of_remote_runners_is_found(cluster, tmp_path, local):
    config = runs.CONFIGS["new-filter"]().evaluation(evaluation_interval=None)
    algo = config.env_runners(num_env_runners=1, create_local_env_runner=local).build_algo()
    try:
        algo.train()
        algo.save(str(tmp_path))

        def sample(runner):
            runner._env_to_module[runs.Filter][0]._update_stats = False
            runs.SENT.clear()
            runner.sample(num_episodes=2, explore=False)
            return runs.SENT[None]

        [episodes] = algo.env_runner_group.foreach_env_runner(sample, local_env_runner=False)
    finally:
        algo.stop()
    runs.assert_sent(runs.play(rc.load_policy(tmp_path), episodes), episodes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [BCConfig, MARWILConfig, CQLConfig, IQLConfig])
def test_an_offline_algorithm_repeats_the_evaluation(cluster, tmp_path, kind):
    row = {"obs": [0.1, 0.2, 0.3], "new_obs": [0.3, 0.2, 0.1], "actions": [0.5, 0.5]}
    row |= {"rewards": 1.0, "terminateds": True, "truncateds": False, "eps_id": "a"}
    (tmp_path / "data.json").write_text(json.dumps(row))
    config = runs.new((runs.VECTOR, runs.TORQUE), config=kind)
    config.environment(observation_space=runs.VECTOR, action_space=runs.TORQUE)
    config.lr = None if kind is CQLConfig else config.lr  # it refuses its own default
    config.offline_data(input_=[str(tmp_path / "data.json")], input_read_method="read_json")
    algo = config.offline_data(dataset_num_iters_per_learner=1).build_algo()
    try:
        algo.save(str(tmp_path / "checkpoint"))
        runs.SENT.clear()
        algo.evaluate()
    finally:
        algo.stop()
    episodes = runs.SENT[None]
    runs.assert_sent(runs.play(rc.load_policy(tmp_path / "checkpoint"), episodes), episodes)


@pytest.mark.parametrize("name", RELEASES)
def test_an_old_release_gives_its_own_actions(samples, name):
    expected = np.load(samples / "releases" / name / "expected.npz")
    policy = rc.load_policy(
        samples / "releases" / name / "checkpoint", config=runs.unrecorded(name)
    )
    actions = [policy.act(obs) for obs in expected["obs"]]
    np.testing.assert_allclose(actions, expected["actions"], rtol=0, atol=1e-5)


def test_what_is_not_recorded_has_to_be_supplied(samples, tmp_path):
    source = samples / "releases" / "ray-1.10.0-ppo-cartpole"
    obs = np.random.default_rng(0).normal(0, 3, (200, 4))
    with pytest.raises(
        rc.CheckpointError, match=r"on: model.fcnet_activation \(by default tanh\)\."
    ):
        rc.load_policy(source / "checkpoint")
    as_trained = rc.load_policy(source / "checkpoint", config=runs.unrecorded(source.name))

    model = {"fcnet_hiddens": [16, 16], "fcnet_activation": "relu"}
    trial = shutil.copytree(source / "checkpoint", tmp_path / "trial")
    trial.chmod(0o755)
    given = rc.load_policy(trial, config={"model": model}).act_batch(obs)
    assert (given != as_trained.act_batch(obs)).any()
    (trial / "params.json").write_text(json.dumps({"framework": "torch", "model": model}))
    assert (rc.load_policy(trial).act_batch(obs) == given).all()


def test_a_published_checkpoint_fits_its_env(samples):
    policy, env = rc.load_policy(samples / "public" / "new-pendulum-ppo"), gym.make("Pendulum-v1")
    assert (policy.observation_space, policy.action_space) == (
        env.observation_space,
        env.action_space,
    )
    assert policy.act(env.reset(seed=0)[0]) in env.action_space


@pytest.mark.parametrize("actions", [Discrete(3), MultiDiscrete([2, 3])])
def test_an_lstm_that_sees_discrete_actions_is_built_as_old_releases_did(tmp_path, actions):
    """Today's stock RLlib fails on the type of the number, so the test hands it a Python one."""
    legacy = type(actions)(getattr(actions, "nvec", 3))
    vars(legacy).update({"n": 3} if legacy.shape == () else {"nvec": legacy.nvec.astype(object)})
    config = {"exploration_config": {"type": "StochasticSampling"}}
    config["model"] = MODEL_DEFAULTS | runs.PREVIOUS | {"fcnet_hiddens": [8], "lstm_cell_size": 8}
    stock = PPOTorchPolicy(Box(-9, 9, (3,)), legacy, config)
    stock.action_space = actions
    stock.export_checkpoint(str(tmp_path))

    policy, state, action = (
        rc.load_policy(tmp_path),
        stock.get_initial_state(),
        0 * actions.sample(),
    )
    for t, obs in enumerate(np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)):
        action, state, _ = stock.compute_single_action(
            obs, state, prev_action=action, prev_reward=float(t), explore=False
        )
        np.testing.assert_array_equal(policy.act(obs, reward=t), action)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["new-filter", "old-filter"])
def test_it_starts_no_cluster_and_imports_no_env(run, name):
    code = """if True:
        import sys, ray, rllib_ckpt
        rllib_ckpt.load_policy(sys.argv[1]).act([0, 0, 0])
        assert not ray.is_initialized() and "tests.serving.runs" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, run(name).path], check=True)
