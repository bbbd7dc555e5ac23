"""What plays no part in acting does not keep a policy from it, and a refusal says what to do."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModule, RLModuleSpec
from ray.rllib.examples._old_api_stack.models.action_mask_model import TorchActionMaskModel
from ray.rllib.examples._old_api_stack.policy.random_policy import RandomPolicy
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.rl_modules.classes import BeatLastHeuristicRLM
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.torch_action_dist import TorchCategorical
from ray.rllib.policy.policy import Policy, PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.reading.files.records import Record
from rllib_ckpt.serving.stock_classes import NeedsTrust, real
from tests.configs import STACKS, brief
from tests.reading.views import read_checkpoint
from tests.serving import runs

OBS = np.float32([1, 2, 3])
BOTH = pytest.mark.parametrize("stock", [True, False], ids=["stock", "enabled"])


@pytest.fixture
def saved(build, tmp_path):
    def save(config, iterations=0, stock=False):
        build(config, iterations, stock).save(str(tmp_path / "saved"))
        return tmp_path / "saved"

    return save


class Echo(RLModule):
    def _forward(self, batch, **kwargs):
        return {"actions": np.array(batch["obs"])}


class EchoPolicy(Policy):
    def compute_actions(self, obs_batch, state_batches=None, prev_reward_batch=None, **kwargs):
        return [int(obs.argmax()) for obs in obs_batch], [], {}

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass


class FollowsReward(EchoPolicy):
    def compute_actions(self, obs_batch, state_batches=None, prev_reward_batch=None, **kwargs):
        return np.array([int(reward > 0) for reward in prev_reward_batch]), [], {}


def follow(prev_reward_batch=None, **kwargs):
    return np.array([int(reward > 0) for reward in prev_reward_batch])


class Delegates(EchoPolicy):
    def compute_actions(self, obs_batch, state_batches=None, **kwargs):
        return follow(**kwargs), [], {}


class FollowsBatch(EchoPolicy):
    def compute_actions_from_input_dict(self, input_dict, **kwargs):
        assert not input_dict["terminateds"].any()
        return (input_dict["rewards"] > 0).astype(int), [], {}


def against(opponent):
    """A learning policy and a scripted one."""
    game = dict.fromkeys(["me", "you"], (Discrete(4), Discrete(4)))
    roles = {"me": "main", "you": "opponent"}
    if issubclass(opponent, Policy):
        config = runs.team(runs.old(game, env=runs.Team), roles)
        config.multi_agent(policies={"main": PolicySpec(), "opponent": PolicySpec(opponent)})
    else:
        config = runs.new(
            game, lambda: runs.Flatten(multi_agent=True, agent_ids=["me"]), env=runs.Team
        )
        specs = {"main": RLModuleSpec(), "opponent": RLModuleSpec(opponent)}
        runs.team(config, roles).rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    return config.multi_agent(policies_to_train=["main"])


@BOTH
@pytest.mark.ray_version
@pytest.mark.parametrize(
    ("opponent", "answers_to_1"),
    [
        (RandomRLModule, {0, 1, 2, 3}),
        (RandomPolicy, {0, 1, 2, 3}),
        (BeatLastHeuristicRLM, {2}),
        (Echo, {1}),
        (EchoPolicy, {1}),
    ],
)
def test_a_scripted_policy_acts_and_so_does_its_rival(saved, opponent, answers_to_1, stock):
    path, is_ours = saved(against(opponent), 1, stock), opponent in (Echo, EchoPolicy)
    assert rc.load_policy(path, "main").act(1) in Discrete(4)
    if is_ours:
        with pytest.raises(NeedsTrust, match="Echo"):
            rc.load_policy(path, "opponent")
    policy = rc.load_policy(path, "opponent", trusted=is_ours)
    assert policy.act(1) in answers_to_1
    actions, details = policy.act_batch([1] * 100, details=True)
    assert set(actions) == answers_to_1 and details == {}
    with pytest.raises(rc.CheckpointError, match="has no torch network"):
        rc.export(path, path.parent / "policy.pt2", policy_id="opponent", trusted=is_ours)


@pytest.mark.filterwarnings("ignore:.*without its connectors")
@pytest.mark.parametrize("weights", [None, [1, 2]])
def test_a_scripted_policy_may_have_any_weights(saved, weights):
    class Odd(EchoPolicy):
        def get_weights(self):
            return weights

    path = saved(against(Odd), 0, True)
    assert rc.load_policy(path, "opponent", trusted=True).act(2) == 2


def test_a_scripted_module_saved_alone_acts(tmp_path):
    BeatLastHeuristicRLM(observation_space=Discrete(4), action_space=Discrete(3)).save_to_path(
        tmp_path
    )
    assert rc.load_policy(tmp_path, config={"env_to_module_connector": None}).act(1) == 2


@pytest.mark.parametrize("opponent", [FollowsReward, FollowsBatch, Delegates])
def test_a_scripted_policy_that_looks_at_rewards_gets_them(saved, opponent):
    policy = rc.load_policy(saved(against(opponent)), "opponent", trusted=True)
    assert [policy.act(0, reward=reward) for reward in (0, 1, -1)] == [0, 1, 0]
    with pytest.raises(rc.CheckpointError, match="previous reward"):
        policy.act(0)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_rllibs_action_masking_needs_no_trust(saved, stack):
    settings = {"action_space": Discrete(40), "observation_space": Box(-1.0, 1.0, (3,))}
    config = brief("PPO", stack).environment(ActionMaskEnv, env_config=settings)
    if stack == "new":
        config.rl_module(rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule))
    else:
        config.training(model={"custom_model": TorchActionMaskModel})
    policy = rc.load_policy(saved(config, 1))
    for allowed in (3, 17):
        mask = np.eye(40, dtype=np.float32)[allowed]
        action, details = policy.act({"action_mask": mask, "observations": OBS}, details=True)
        assert action == allowed and (details["probabilities"] == mask).all() and "value" in details


def test_a_vetted_policy_is_not_built_with_a_files_arguments(saved):
    checkpoint = read_checkpoint(saved(brief()))
    with pytest.raises(rc.CheckpointError, match="trusted=True"):
        real(Record(f"{RandomPolicy.__module__}.RandomPolicy"), "RLModule class", checkpoint)


def test_a_setting_that_todays_rllib_ignores_changes_no_network(saved):
    path = saved(brief("PPO", "old", vf_share_layers=True), 0, True)
    assert rc.load_policy(path).act([0.0] * 4) in (0, 1)


def test_the_name_of_an_example_script_imports_nothing(saved):
    script = "ray.rllib.examples.rl_modules.action_masking_rl_module"
    checkpoint = read_checkpoint(saved(brief()))
    vetted = real(Record(f"{script}.ActionMaskingTorchRLModule"), "module", checkpoint)
    assert vetted is ActionMaskingTorchRLModule
    with pytest.raises(NeedsTrust):
        real(Record(f"{script}.parser"), "module", checkpoint)
    assert script not in sys.modules


@BOTH
@pytest.mark.ray_version
def test_a_module_that_only_the_learner_has_is_no_choice(saved, stock):
    env = gym.make("CartPole-v1")
    helper = RLModuleSpec(Echo, env.observation_space, env.action_space, learner_only=True)
    specs = {"default_policy": RLModuleSpec(), "helper": helper}
    config = brief().rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    path, obs = saved(config, stock=stock), np.random.default_rng(0).normal(size=(20, 4))
    named = rc.load_policy(path, "default_policy")
    assert (rc.load_policy(path).act_batch(obs) == named.act_batch(obs)).all()
    assert rc.evaluate(path, episodes=1).mean > 0


def test_curiosity_plays_no_part_in_acting(build, tmp_path):
    curious = {"type": "Curiosity", "feature_dim": 4, "feature_net_config": {"fcnet_hiddens": []}}
    curious["sub_exploration"] = {"type": "StochasticSampling"}
    config = runs.old((runs.VECTOR, runs.CHOICE)).env_runners(exploration_config=curious)
    algo = build(config, stock=True)
    algo.save(str(tmp_path))
    assert any(key.startswith("_curiosity_") for key in algo.get_policy().get_weights())
    expected = algo.get_policy().compute_single_action(OBS)[2]["action_dist_inputs"]
    for given in (None, {"exploration_config": {"type": "StochasticSampling"}}):
        _, details = rc.load_policy(tmp_path, config=given).act(OBS, details=True)
        assert (details["distribution_inputs"] == expected).all()


@pytest.mark.parametrize(
    ("key", "cls"),
    [("custom_model", FullyConnectedNetwork), ("custom_action_dist", TorchCategorical)],
)
def test_unregistered_code_is_named_with_the_call_that_registers_it(saved, key, cls):
    path = saved(runs.old((runs.VECTOR, runs.CHOICE)))
    config, name = {"model": {key: f"my_{key}"}}, f"my_{key}"
    for trusted in (False, True):
        with pytest.raises(rc.CheckpointError, match=rf"ModelCatalog.register_{key}\('{name}'"):
            rc.load_policy(path, trusted=trusted, config=config)
    getattr(ModelCatalog, f"register_{key}")(name, cls)
    policy = rc.load_policy(path, trusted=True, config=config)
    assert policy.act(OBS) == rc.load_policy(path).act(OBS)


def test_a_custom_preprocessor_is_not_skipped_in_silence(saved):
    path = saved(runs.old((runs.VECTOR, runs.CHOICE)))
    with pytest.raises(rc.CheckpointError, match=r"register_custom_preprocessor\('mine'"):
        rc.load_policy(path, trusted=True, config={"model": {"custom_preprocessor": "mine"}})


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_a_trial_of_a_class_from_with_resources_exports(cluster, tmp_path, stack):
    run_config = tune.RunConfig(
        storage_path=str(tmp_path),
        stop={"training_iteration": 1},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        verbose=0,
    )
    trainable, config = tune.with_resources(rc.PPO, {"cpu": 1}), brief("PPO", stack)
    checkpoint = (
        tune.Tuner(trainable, param_space=config, run_config=run_config).fit()[0].checkpoint
    )
    for name in ("policy.pt2", "policy.safetensors", "plain"):
        rc.export(checkpoint, tmp_path / name)
    files = (tmp_path / "plain").rglob("*.pkl")
    assert not [file for file in files if b"rllib_ckpt." in file.read_bytes()]
    algo = Algorithm.from_checkpoint(str(tmp_path / "plain"))
    algo.stop()
    assert algo.iteration == 1
