"""What is done to a config after `enable`, or to an Algorithm while it is built."""

import copy
import pickle

import pytest
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.evaluation.rollout_worker import RolloutWorker

import rllib_ckpt as rc
from tests.configs import STACKS, brief
from tests.rllib.test_enabling import MyLearner
from tests.verification.verdicts import assert_green


class Level(RLlibCallback):
    level = 0

    def on_train_result(self, *, result, **kwargs):
        self.level += 1
        result["level"] = self.level


class MyWorker(RolloutWorker):
    pass


CHANGES = {
    "callbacks": lambda config, stack: config,
    "copy": lambda config, stack: copy.deepcopy(config.copy()),
    "class": lambda config, stack: (
        config.training(learner_class=MyLearner)
        if stack == "new"
        else config.env_runners(env_runner_cls=MyWorker)
    ),
}


def assert_protected(algorithm, folder):
    assert_green(algorithm.train())
    algorithm.save(folder)
    algorithm.stop()
    loaded = Algorithm.from_checkpoint(str(folder))
    assert loaded.train()["level"] == 2 and type(loaded.config) is PPOConfig
    loaded.stop()


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_enable(cluster, stack, change, tmp_path):
    config = CHANGES[change](rc.enable(brief("PPO", stack)), stack).callbacks(Level)
    assert_protected(PPO(config if change == "copy" else config.to_dict()), tmp_path)


@pytest.mark.parametrize("stack", STACKS)
def test_another_stack_after_enable(cluster, stack, tmp_path):
    is_new = stack == "new"
    config = rc.enable(brief("PPO", "old" if is_new else "new")).api_stack(is_new, is_new)
    assert_protected(PPO(config.callbacks(Level).to_dict()), tmp_path)


def test_an_enabled_config_travels_as_its_own_class():
    config = rc.enable(brief()).callbacks(Level)
    unpickled = pickle.loads(pickle.dumps(config))
    assert type(unpickled) is config.get_state()["class"] is PPOConfig
    assert unpickled.callbacks_class == [rc.VerifyCallback, Level]


@pytest.mark.parametrize("stack", STACKS)
def test_a_dict_that_lost_our_callback_is_refused(cluster, stack):
    settings = rc.enable(brief("PPO", stack)).to_dict() | {"callbacks": Level}
    with pytest.raises(rc.CheckpointError, match="Call `enable` last"):
        PPO(settings)


@pytest.mark.slow
def test_callbacks_after_enable_under_tune(build, tmp_path):
    config = rc.enable(brief()).callbacks(Level)
    at_end = tune.CheckpointConfig(checkpoint_at_end=True)
    stop = {"training_iteration": 1}
    run = tune.RunConfig("e", str(tmp_path), stop=stop, checkpoint_config=at_end, verbose=0)
    (trial,) = tune.Tuner("PPO", param_space=config, run_config=run).fit()
    assert_green(trial.metrics)
    (resumed := build(config)).restore(trial.checkpoint.path)
    assert resumed.train()["level"] == 2


def with_partner(agent, *args, **kwargs):
    return {"left": "p0", "right": "partner"}[agent]


class AddsPartner(RLlibCallback):
    everywhere = True

    def on_algorithm_init(self, *, algorithm, **kwargs):
        if algorithm.config.enable_rl_module_and_learner:
            algorithm.add_module(
                "partner",
                RLModuleSpec.from_module(algorithm.get_module("p0")),
                add_to_learners=self.everywhere,
                add_to_env_runners=self.everywhere,
                new_agent_to_module_mapping_fn=with_partner,
            )
            return
        like = algorithm.get_policy("p0")
        algorithm.add_policy(
            "partner",
            type(like),
            observation_space=like.observation_space,
            action_space=like.action_space,
            policy_mapping_fn=with_partner,
            add_to_env_runners=self.everywhere,
        )


class AddsPartnerToEvaluation(AddsPartner):
    everywhere = False


def members(runner):
    if hasattr(runner, "policy_map"):
        return copy.deepcopy(runner.get_weights())
    return {
        i: copy.deepcopy(each.get_state(inference_only=True)) for i, each in runner.module.items()
    }


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("callback", [AddsPartner, AddsPartnerToEvaluation])
def test_a_member_that_the_build_adds(build, stack, callback, tmp_path):
    config = brief("PPO", stack, "multi", "eval", evaluation_interval=1).callbacks(callback)
    (saved := build(config, 1)).save(tmp_path)
    for load in (
        Algorithm.from_checkpoint,
        rc.PPO.from_checkpoint,
        lambda path: rc.load_algorithm(path, trusted=True),
    ):
        loaded = load(str(tmp_path))
        for runner in ("env_runner", "eval_env_runner"):
            assert not rc.diff(members(getattr(saved, runner)), members(getattr(loaded, runner)))
        assert rc.verify(loaded).ok
        loaded.train()
        loaded.stop()


def test_a_module_that_the_build_removes(build, tmp_path):
    def remove(*, algorithm, **kwargs):
        algorithm.remove_module("p1", new_agent_to_module_mapping_fn=lambda *_, **__: "p0")

    config = brief("PPO", "new", "multi").callbacks(on_algorithm_init=remove)
    (saved := build(config, 1)).save(tmp_path)
    loaded = Algorithm.from_checkpoint(str(tmp_path))
    assert not rc.diff(members(saved.env_runner), members(loaded.env_runner))
    loaded.stop()


def test_adding_a_module_twice_is_still_refused(build):
    config = brief("PPO", "new", "multi").multi_agent(policies=["p0", "partner"])
    with pytest.raises(ValueError, match="already exists"):
        build(config.multi_agent(policy_mapping_fn=with_partner).callbacks(AddsPartner))


@pytest.mark.slow
def test_three_learners_resume_exactly(build, tmp_path, said):
    config = brief("PPO", "new", "multi", num_learners=3, train_batch_size=32)
    config.callbacks(AddsPartner)
    (saved := build(config, 1, exact_resume=True)).save(tmp_path)
    saved.train()
    expected = saved.learner_group.get_weights()
    saved.stop()
    (resumed := build(config)).restore(tmp_path)
    resumed.train()
    assert not rc.diff(expected, resumed.learner_group.get_weights()) and said() == []
