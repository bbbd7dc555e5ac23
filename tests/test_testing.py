"""The helpers for users' own regression tests."""

import json

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.testing import assert_pinned_actions, assert_resumes_exactly, assert_round_trip
from tests.configs import STACKS, brief, learner_of, same, tiny, weights_of
from tests.simulators.envs import Native
from tests.verification import faults


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", ["PPO lstm filter", "DQN", "SAC"])
def test_every_kind_of_subject_round_trips(build, stack, kind):
    name, *features = kind.split()
    algorithm = build(config := brief(name, stack, *features), 2)
    before, owner = weights_of(algorithm), learner_of(algorithm)
    modules = [owner.module, owner.module["default_policy"]] if stack == "new" else []
    for subject in (config, algorithm, owner, *modules):
        assert_round_trip(subject)
    assert same(weights_of(algorithm), before)


def test_each_kind_of_subject_can_fail(build):
    config = brief().training(learner_class=faults.PenaltyLearner)
    config.rl_module(rl_module_spec=RLModuleSpec(faults.VolatileBufferModule))
    algorithm = build(config, 1, save_attributes="listed")
    old = brief("PPO", "old").multi_agent(
        policies={"default_policy": (faults.PenaltyPolicy, None, None, {})}
    )
    subjects = [
        (brief(), "curr_kl_coeffs_per_module"),
        (algorithm, r"learner/penalty: expected 0\.5, found 1"),
        (learner_of(algorithm), "learner/penalty"),
        (algorithm.get_module(), "centre"),
        (build(old, 1, save_attributes="listed").get_policy(), "penalty"),
    ]
    for subject, message in subjects:
        with pytest.raises(AssertionError, match=message):
            assert_round_trip(subject)
    with pytest.raises(rc.CheckpointError, match="not str"):
        assert_round_trip("checkpoint")


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", ["PPO dict", "SAC"])
def test_an_exact_resume_passes(cluster, stack, kind):
    name, *features = kind.split()
    assert_resumes_exactly(rc.enable(tiny(name, stack, *features), exact_resume=True))


def test_the_first_state_that_parts_is_named(cluster):
    with pytest.raises(AssertionError, match=r"Right after the restore.*\n.*curr_kl_coeffs"):
        assert_resumes_exactly(tiny())
    with pytest.raises(AssertionError, match=r"(?s)After iteration 3.*exact_resume=True"):
        assert_resumes_exactly(rc.enable(tiny()))
    config = rc.enable(
        tiny().training(learner_class=faults.PenaltyLearner),
        exact_resume=True,
        save_attributes="listed",
    )
    with pytest.raises(AssertionError, match=r"(?s)After iteration 2.*note: learner/penalty"):
        assert_resumes_exactly(config, before=1, after=1)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("features", ["box lstm", "dict"])
def test_pinned_actions(build, stack, features, tmp_path):
    checkpoint, pin = tmp_path / "checkpoint", tmp_path / "actions.json"
    build(brief("PPO", stack, *features.split()), 1).save(checkpoint)
    with pytest.raises(AssertionError, match="Commit it"):
        assert_pinned_actions(checkpoint, pin)
    assert_pinned_actions(checkpoint, pin)
    with pytest.raises(AssertionError, match="other observations"):
        assert_pinned_actions(checkpoint, pin, observations=[])
    pinned = json.loads(pin.read_text())
    action = pinned["actions"][5][0]
    if "box" in features:  # another machine's rounding, which is large beside an action near 0
        pinned["actions"][5][0] = [action[0] + 5e-5]
        pin.write_text(json.dumps(pinned))
        assert_pinned_actions(checkpoint, pin)
    pinned["actions"][5][0] = [action[0] + 0.01] if "box" in features else 1 - action
    pin.write_text(json.dumps(pinned))
    with pytest.raises(AssertionError, match="actions/5"):
        assert_pinned_actions(checkpoint, pin)


class Unseeded(Native):
    def noise(self):
        return np.random.default_rng().normal()


class Noisy(gym.RewardWrapper):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))

    def reward(self, reward):
        return np.random.default_rng().normal()


def test_a_failure_names_its_cause(cluster):
    def cause(config):
        with pytest.raises(AssertionError) as caught:
            assert_resumes_exactly(rc.enable(config, exact_resume=True), before=1, after=1)
        return str(caught.value).splitlines()[-1]

    assert "Cause: the restored env Unseeded differs" in cause(tiny().environment(Unseeded))
    assert "two uninterrupted runs" in cause(tiny().environment(Noisy))
