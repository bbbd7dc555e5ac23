"""Modules and policies that come and go during training, and restoring one of them."""

import gymnasium as gym
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule

import rllib_ckpt as rc
from tests.configs import STACKS, brief, by_agent, runner_weights, same, tiny, weights_of


def league(agent, *args, **kwargs):
    return {"left": "p0", "right": "rival"}[agent]


def add_rival(algorithm, mapping=league):
    if algorithm.learner_group is None:
        cls = type(algorithm.get_policy("p0"))
        algorithm.add_policy("rival", cls, policy_mapping_fn=mapping, policies_to_train=["p0"])
    else:
        algorithm.add_module(
            "rival",
            RLModuleSpec.from_module(algorithm.get_module("p0")),
            new_agent_to_module_mapping_fn=mapping,
            new_should_module_be_updated=["p0"],
        )


def mapping_of(algorithm):
    runner = algorithm.env_runner
    return getattr(runner, "policy_mapping_fn", runner.config.policy_mapping_fn)


def trained_in_one_iteration(algorithm):
    before = weights_of(algorithm)
    algorithm.train()
    after = weights_of(algorithm)
    return {key.split("/")[0] for key in before if not torch.equal(before[key], after[key])}


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_an_added_module_comes_back_and_a_rollback_removes_it(build, stack, tmp_path):
    saved = build(tiny("PPO", stack, "multi", "eval"), 1)
    saved.save(early := tmp_path / "early")
    add_rival(saved)
    saved.train()
    assert rc.verify(saved).ok
    saved.save(late := tmp_path / "late")
    rebuilt = Algorithm.from_checkpoint(str(late))
    rebuilt.save(again := tmp_path / "again")
    (fresh := build(tiny("PPO", stack, "multi", "eval"))).restore(again)
    for algorithm in (fresh, rebuilt):
        assert same(weights_of(algorithm), weights_of(saved)) and mapping_of(algorithm) is league
        assert any(key.startswith("rival/") for key in runner_weights(algorithm.eval_env_runner))
        assert trained_in_one_iteration(algorithm) == {"p0"}
        algorithm.restore(early)
        assert mapping_of(algorithm) is by_agent
        assert not any(key.startswith("rival/") for key in weights_of(algorithm))
        assert trained_in_one_iteration(algorithm) == {"p0", "p1"}
    rebuilt.stop()


@pytest.mark.parametrize("stack", STACKS)
def test_a_module_added_under_stock_comes_back(build, stack, tmp_path):
    stock = build(brief("PPO", stack, "multi"), 1, stock=True)
    add_rival(stock)
    stock.save(str(tmp_path))
    (ours := build(brief("PPO", stack, "multi"))).restore(tmp_path)
    assert same(weights_of(ours), weights_of(stock)) and mapping_of(ours) is league


@pytest.mark.parametrize("stack", STACKS)
def test_a_changed_trainable_set_wins(build, stack, tmp_path):
    build(brief("PPO", stack, "multi"), 1).save(tmp_path)
    algorithm = build(brief("PPO", stack, "multi").multi_agent(policies_to_train=["p1"]))
    algorithm.restore(tmp_path)
    assert trained_in_one_iteration(algorithm) == {"p1"}


@pytest.mark.parametrize("stack", STACKS)
def test_a_module_that_the_checkpoint_lacks_is_an_error(build, stack, tmp_path):
    build(brief("PPO", stack, "multi")).save(tmp_path)
    algorithm = build(brief("PPO", stack, "multi").multi_agent(policies=["p0", "p1", "p2"]))
    with pytest.raises(rc.CheckpointError, match="p2"):
        algorithm.restore(tmp_path)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_one_component(build, stack, tmp_path):
    algorithm = build(brief("PPO", stack, "multi"), 1)
    algorithm.save(tmp_path)
    then = runner_weights(algorithm.env_runner)
    folder = "learner_group/learner/rl_module" if stack == "new" else "policies"
    for path in (tmp_path, tmp_path / folder / "p1"):
        algorithm.train()
        algorithm.restore_from_path(path, component=f"{folder}/p1")
        now = runner_weights(algorithm.env_runner)
        assert {key[:2] for key in now if not torch.equal(now[key], then[key])} == {"p0"}
    for path in (tmp_path, tmp_path / folder / "p1"):
        for typo in (f"{folder}/p7", f"x{folder}/p1"):
            with pytest.raises(rc.CheckpointError, match=r"p7|xlearner_group|xpolicies"):
                algorithm.restore_from_path(path, component=typo)


def test_a_mistyped_component_of_a_state_is_an_error(build):
    algorithm = build(brief("PPO", "new", "multi"))
    weights = algorithm.learner_group.get_weights()
    states = {
        "learnergroup": {"learnergroup": {}},
        "lerner": {"learner_group": {"lerner": {}}},
        "rl_modul": {"learner_group": {"learner": {"rl_modul": weights}}},
        "p7": {"learner_group": {"learner": {"rl_module": {"p7": weights["p0"]}}}},
    }
    for typo, state in states.items():
        with pytest.raises(rc.CheckpointError, match=typo):
            algorithm.set_state(state)
    with pytest.raises(rc.CheckpointError, match="env_runner"):
        algorithm.get_state(components="env_runer")


@pytest.mark.ray_version
def test_from_checkpoint_picks_policies_on_the_old_stack(build, tmp_path):
    saved = build(brief("PPO", "old", "multi"), 1)
    saved.save(tmp_path)
    for cls in (Algorithm, rc.PPO):
        options = {"policy_ids": ["p1"], "policy_mapping_fn": lambda *_, **__: "p1"}
        only = cls.from_checkpoint(str(tmp_path), **options)
        assert same(weights_of(only), {k: v for k, v in weights_of(saved).items() if k[1] == "1"})
        assert trained_in_one_iteration(only) == {"p1"}
        only.stop()


class Rivals:
    def __init__(self, name):
        self.name = name

    def __call__(self, agent, *args, **kwargs):
        return "p0" if agent == "left" else self.name


@pytest.mark.parametrize("stack", STACKS)
def test_a_mapping_object_comes_back_with_its_attributes(build, stack, tmp_path):
    def config():
        return brief("PPO", stack, "multi").multi_agent(policy_mapping_fn=Rivals("p1"))

    add_rival(saved := build(config()), Rivals("rival"))
    saved.save(tmp_path)
    (restored := build(config())).restore(tmp_path)
    assert mapping_of(restored)("right") == "rival"


def test_only_the_trainable_policies(build, tmp_path):
    config = brief("PPO", "old", "multi", checkpoint_trainable_policies_only=True)
    (saved := build(config.multi_agent(policies_to_train=["p0"]), 1, verify_every=1)).save(tmp_path)
    (restored := build(config.debugging(seed=2))).restore(tmp_path)
    then, now = weights_of(saved), weights_of(restored)
    assert {key[:2] for key in now if not torch.equal(now[key], then[key])} == {"p1"}


class OwnModule(DefaultPPOTorchRLModule):
    pass


def test_reports_on_a_league_do_not_repeat_themselves(build, tmp_path):
    specs = {name: RLModuleSpec(OwnModule) for name in ("p0", "p1")}
    env = gym.make("CartPole-v1")
    specs["random"] = RLModuleSpec(RandomRLModule, env.observation_space, env.action_space)
    config = brief("PPO", "new", "multi")
    config.multi_agent(policies=list(specs), policies_to_train=["p0"])
    config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    algorithm = build(config)
    algorithm.save(tmp_path)
    untrusted = rc.verify(tmp_path)
    assert len(untrusted.skipped) == 2 and str(untrusted).count("--trusted") == 1
    assert rc.verify(tmp_path, trusted=True).complete  # a random player has nothing to probe
    report = rc.warm_start(build(config), tmp_path, modules=["p0"])
    rows = [line.split() for line in str(report).splitlines() if "p1/" in line]
    assert rows == [["unused", "-", "p1/*"], ["untouched", "p1/*", "-"]] and len(report.unused) > 1
