"""A part of a module's weights loads, as on stock, and RLlib's own self-play runs."""

import functools

import numpy as np
import pytest
import torch
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.multi_agent.utils.self_play_callback import SelfPlayCallback

import rllib_ckpt as rc
from tests.configs import STACKS, TwoCartPoles, brief, runner_weights, same, tiny, weights_of
from tests.rllib.test_restoring import runners_hold
from tests.scenarios.test_self_play import add_rival, league
from tests.verification.verdicts import assert_green

MODULE = "learner_group/learner/rl_module/default_policy"


def changed(before, after):
    return {key for key in before if not torch.equal(before[key], after[key])}


def by_set_state(algorithm, weights):
    algorithm.set_state({"learner_group": {"learner": {"rl_module": weights}}})


@pytest.mark.ray_version
@pytest.mark.parametrize(
    "stack, load",
    [("new", by_set_state), ("new", rc.PPO.set_weights), ("old", rc.PPO.set_weights)],
)
def test_one_layer_loads_reaches_the_runners_and_is_told_once(build, stack, load, said):
    algorithm = build(brief("PPO", stack, "eval"), 1)
    key = "pi.net.mlp.0.bias" if stack == "new" else "_logits._model.0.bias"
    before = weights_of(algorithm)
    layer = {key: np.ones_like(before[f"default_policy/{key}"])}
    for _ in range(2):
        load(algorithm, {"default_policy": {**layer, "stranger": np.ones(99)}})
    after = weights_of(algorithm)
    assert changed(before, after) == {f"default_policy/{key}"} and runners_hold(algorithm, after)
    (warning,) = said()
    assert "untouched" in warning and "unused: stranger" in warning and key not in warning
    for wrong, message in (({key: np.ones(7)}, "shape"), ({"stranger": np.ones(2)}, "None of")):
        with pytest.raises(rc.CheckpointError, match=message):
            load(algorithm, {"default_policy": wrong})
    with pytest.raises(rc.CheckpointError, match="nobody"):
        load(algorithm, {"nobody": layer})
    renamed = {
        k.replace(key, "head"): 2 * v for k, v in algorithm.get_weights()["default_policy"].items()
    }
    with pytest.raises(rc.CheckpointError, match=f"no head, and its {key} .*rename="):
        load(algorithm, {"default_policy": renamed})
    assert same(weights_of(algorithm), after)


@pytest.mark.parametrize("stack", STACKS)
def test_weights_under_a_wrong_id_are_refused_while_a_policy_gets_none(build, stack):
    before = weights_of(algorithm := build(brief("PPO", stack, "multi")))
    given = {key: value + 1 for key, value in algorithm.get_weights()["p0"].items()}
    with pytest.raises(rc.CheckpointError, match=r"no \w+ pl, and no weights .* p1"):
        algorithm.set_weights({"p0": given, "pl": given})
    assert same(weights_of(algorithm), before)
    algorithm.set_weights({"p0": given, "p1": given, "spare": given})
    assert changed(before, weights_of(algorithm)) == before.keys()


@pytest.mark.parametrize("learners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_runners_module_seeds_a_new_run(build, learners, tmp_path, said):
    (source := build(brief(seed=2), 1)).get_module().save_to_path(tmp_path)
    actor = runner_weights(source.env_runner)
    by_component = build(brief(num_learners=learners))
    before = weights_of(by_component)
    by_component.restore_from_path(tmp_path, component=MODULE)
    assert "critic_encoder" in said()[0]
    spec = RLModuleSpec(load_state_path=str(tmp_path))
    by_spec = build(brief(num_learners=learners).rl_module(rl_module_spec=spec), verify_every=1)
    for algorithm in (by_component, by_spec):
        assert same(weights_of(algorithm), {**before, **actor}) and runners_hold(algorithm, actor)
    assert_green(by_spec.train())


def test_weights_for_the_runners_alone(build, said):
    algorithm = build(brief())
    before, bias = weights_of(algorithm), np.ones(8, np.float32)
    algorithm.set_state({"env_runner": {"rl_module": {"pi.net.mlp.0.bias": bias}}})
    assert (algorithm.get_module().pi.net.mlp[0].bias == 1).all() and "untouched" in said()[0]
    assert same(weights_of(algorithm), before)


@pytest.mark.ray_version
def test_an_inference_only_state_loads_without_the_critic(build, said):
    source, target = build(brief(seed=2), 1), build(brief())
    before = weights_of(target)
    target.set_state(
        source.get_state(not_components="learner_group/learner/optimizer", inference_only=True)
    )
    assert same(weights_of(target), {**before, **runner_weights(source.env_runner)})
    assert any("critic_encoder" in warning for warning in said())


def test_a_whole_state_stays_strict(build):
    algorithm = build(brief())
    state = algorithm.get_state()
    del state["learner_group"]["learner"]["rl_module"]["default_policy"]["vf.net.mlp.0.bias"]
    for part in (state, {"learner_group": state["learner_group"]}):
        with pytest.raises(rc.CheckpointError, match=r"vf\.net\.mlp\.0\.bias is missing"):
            algorithm.set_state(part)


@pytest.mark.parametrize("on_learners", [True, False])
def test_an_opponent_that_only_the_runners_know_comes_back(build, on_learners, tmp_path):
    config = brief("PPO", "new", "multi", "lstm").multi_agent(policies_to_train=["p0"])
    saved = build(config, 1, verify_every=1)
    spec = RLModuleSpec.from_module(saved.get_module("p0"))
    saved.add_module(
        "rival", spec, new_agent_to_module_mapping_fn=league, add_to_learners=on_learners
    )
    saved.get_module("rival").set_state(saved.get_module("p0").get_state())
    acting = runner_weights(saved.env_runner)
    saved.set_weights({"p0": saved.get_weights()["p0"]})
    assert same(runner_weights(saved.env_runner), acting)
    report = rc.verify(saved)
    assert report.ok and report.complete, report
    saved.save(tmp_path)
    (restored := build(config)).restore(tmp_path)
    assert same(runner_weights(restored.env_runner), acting)


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_a_league_with_a_remote_runner_is_green(build, stack):
    algorithm = build(brief("PPO", stack, "multi", num_env_runners=1), 1, verify_every=1)
    add_rival(algorithm)
    assert_green(algorithm.train())


class Duel(TwoCartPoles):
    """RLlib's callback wants the agents 0 and 1."""

    def __init__(self, config=None):
        super().__init__()
        for name in ("games", "observation_spaces", "action_spaces"):
            setattr(self, name, dict(enumerate(getattr(self, name).values())))
        self.agents = self.possible_agents = [0, 1]


@pytest.mark.parametrize("runners", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_rllibs_self_play_callback_promotes_three_times(build, runners, tmp_path, said):
    config = tiny(num_env_runners=runners, train_batch_size=128).environment(Duel)
    config.callbacks(functools.partial(SelfPlayCallback, win_rate_threshold=-1))
    config.multi_agent(
        policies={"main", "other"},
        policies_to_train=["main"],
        policy_mapping_fn=lambda agent, *_, **__: ["main", "other"][agent],
    )
    algorithm = build(config, verify_every=1, save_attributes="listed")
    for _ in range(4):
        assert_green(algorithm.train())
    weights = weights_of(algorithm)
    assert torch.equal(weights["main_v4/pi.net.mlp.0.weight"], weights["main/pi.net.mlp.0.weight"])
    assert runners_hold(algorithm, weights)
    if not runners:  # its counter is not saved, so that it adds `main_v1` again
        algorithm.save(tmp_path)
        (restored := build(config)).restore(tmp_path)
        restored.train()
        assert any("main_v1 came back" in warning for warning in said())
        assert rc.verify(restored).ok and weights_of(restored).keys() == weights.keys()
