"""Checkpoints of Ray 1.4 to 1.9, which leave the spaces and the algorithm to Tune's files."""

import numpy as np
import pytest
from gymnasium import spaces

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import Record
from tests.reading import ray1
from tests.reading.views import read_checkpoint

PPO_STATS = {"cur_kl_coeff": 0.2}
OBSERVATIONS = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")


def params(named=False, actions=None, **more):
    """The policy "narrow" has a model of its own."""
    policies = {}
    for key, own in [("wide", {}), ("narrow", {"model": {"fcnet_hiddens": [6]}})]:
        fields = (None, ray1.box(4), actions or ray1.discrete(2), own)
        policies[key] = Record("ray.rllib.policy.policy.PolicySpec", fields) if named else fields
    model = {"fcnet_hiddens": [8], "vf_share_layers": True}
    return {"framework": "torch", "model": model, "multiagent": {"policies": policies}, **more}


def states():
    return {"wide": ray1.ppo_state(8), "narrow": ray1.ppo_state(6)}


def logits(state):
    def layer(name, x):
        weight, bias = (state["weights"][f"{name}._model.0.{each}"] for each in ("weight", "bias"))
        return x @ weight.T + bias

    return layer("_logits", np.tanh(layer("_hidden_layers.0", OBSERVATIONS)))


@pytest.mark.parametrize("named", [False, True], ids=["tuple", "PolicySpec"])
@pytest.mark.parametrize("trusted", [False, True])
def test_each_policy_acts_with_its_spaces_and_settings_from_params(tmp_path, named, trusted):
    ray1.write_1_4(tmp_path, states(), params(named), PPO_STATS)
    for key, state in states().items():
        policy = rc.load_policy(tmp_path, policy_id=key, trusted=trusted)
        assert list(policy.act_batch(OBSERVATIONS)) == list(logits(state).argmax(1))


def test_the_reprs_in_params_json_are_no_spaces(tmp_path):
    ray1.write_1_4(tmp_path, states(), params(), PPO_STATS)
    (tmp_path / "params.pkl").unlink()
    with pytest.raises(UsageError, match="does not hold the env's spaces"):
        rc.load_policy(tmp_path, policy_id="narrow")
    given = {"observation_space": spaces.Box(-9, 9, (4,)), "action_space": spaces.Discrete(2)}
    policy = rc.load_policy(tmp_path, policy_id="narrow", config=given)
    assert list(policy.act_batch(OBSERVATIONS)) == list(logits(states()["narrow"]).argmax(1))


@pytest.mark.parametrize(
    ("trial", "stats", "settings", "algorithm"),
    [
        ("trial", {"mean_IS": 1.0, "var_gnorm": 1.0}, {}, "APPO"),
        ("IMPALA_CartPole-v0_0", {}, {}, "IMPALA"),
        ("trial", {}, {"clip_param": 0.1}, "PPO"),
        ("trial", {}, {}, None),
    ],
)
def test_what_tells_the_algorithm(tmp_path, trial, stats, settings, algorithm):
    file = ray1.write_1_4(tmp_path / trial, states(), params(**settings), stats)
    assert read_checkpoint(file).algorithm == algorithm


def test_actions_are_clipped_and_not_scaled_as_they_were_then(tmp_path):
    torque = ray1.box(1, low=np.float32([-2]), high=np.float32([2]))
    ray1.write_1_4(tmp_path, states(), params(actions=torque), PPO_STATS)
    actions = rc.load_policy(tmp_path, policy_id="wide").act_batch(OBSERVATIONS)
    assert np.allclose(actions, logits(states()["wide"])[:, :1].clip(-2, 2), atol=1e-5)
