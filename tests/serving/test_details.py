"""`details=True` gives the numbers of the live networks, and those that old releases recorded."""

import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import MultiDiscrete
from ray import cloudpickle
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.rllib.sac_catalogs import JointCriticCatalog
from rllib_ckpt.serving.building import build_actor
from rllib_ckpt.serving.policy import Policy
from tests.configs import RELEASES, STACKS, brief, learner_of
from tests.reading.views import read_checkpoint
from tests.serving import runs
from tests.serving.runs import CHOICE, TORQUE, VECTOR, run  # noqa: F401

OBS = np.random.default_rng(0).uniform(-1, 5, (5, 3)).astype(np.float32)
MAKE = {"new": runs.new, "old": runs.old}


def close(found, expected):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def module_of(algo):
    return learner_of(algo).module["default_policy"]


@pytest.mark.parametrize("name", RELEASES)
def test_an_old_release_gives_its_own_numbers(samples, name):
    expected = np.load(samples / "releases" / name / "expected.npz")
    policy = rc.load_policy(
        samples / "releases" / name / "checkpoint", config=runs.unrecorded(name)
    )
    # Only at every third step, so a recurrent state has to advance at the others too.
    for t, obs in enumerate(expected["obs"]):
        if t % 3:
            policy.act(obs)
            continue
        action, details = policy.act(obs, details=True)
        close(np.asarray(action), expected["actions"][t])
        names = {"logits": "distribution_inputs", "values": "value", "q_values": "q_values"}
        for recorded in names.keys() & expected.keys():
            close(details[names[recorded]], expected[recorded][t])


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_each_part_of_a_multi_discrete_action_has_its_probabilities(build, stack):
    algo = build(MAKE[stack]((VECTOR, MultiDiscrete([2, 3]))), 1)
    actions, details = rc.load_policy(algo).act_batch(OBS, details=True)
    assert list(details) == ["probabilities", "distribution_inputs", "value"]
    for i, part in enumerate([slice(0, 2), slice(2, 5)]):
        expected = torch.tensor(details["distribution_inputs"][:, part]).softmax(1)
        close(details["probabilities"][:, part], expected)
        assert (expected.argmax(1).numpy() == actions[:, i]).all()
    if stack == "new":
        close(details["value"], module_of(algo).compute_values({"obs": torch.tensor(OBS)}))
    else:
        close(details["value"], algo.get_policy().compute_actions(OBS)[2]["vf_preds"])


@pytest.mark.ray_version
def test_a_recurrent_critic_keeps_its_state_while_no_details_are_asked_for(build):
    algo = build(runs.new((VECTOR, CHOICE), use_lstm=True, vf_share_layers=False), 1)
    policy, module = rc.load_policy(algo), module_of(algo)
    start = {
        net: {k: torch.as_tensor(v)[None] for k, v in state.items()}
        for net, state in module.get_initial_state().items()
    }
    values = module.compute_values({"obs": torch.tensor(OBS)[None], "state_in": start})
    for obs in OBS[:-1]:
        policy.act(obs)
    close(policy.act(OBS[-1], details=True)[1]["value"], values[0, -1])


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_dqn_gives_the_expected_q_values_of_its_atoms(build, stack):
    algo = build(MAKE[stack]((VECTOR, CHOICE), config=DQNConfig).training(num_atoms=3, hiddens=[8]))
    actions, details = rc.load_policy(algo).act_batch(OBS, details=True)
    if stack == "new":
        expected = module_of(algo).compute_q_values({"obs": torch.tensor(OBS)})["qf_preds"]
    else:
        expected = algo.get_policy().compute_actions(OBS)[2]["q_values"]
    close(details["q_values"], expected)
    assert list(details) == ["probabilities", "distribution_inputs", "q_values"]
    assert (details["q_values"].argmax(1) == actions).all()


def test_a_temperature_changes_the_probabilities_and_not_the_q_values(build, tmp_path):
    config = MAKE["old"]((VECTOR, CHOICE), config=DQNConfig)
    config.training(hiddens=[8], categorical_distribution_temperature=4.0)
    algo = build(config.env_runners(exploration_config={"type": "SoftQ", "temperature": 0.5}))
    policy = algo.get_policy()
    expected = compute_q_values(policy, policy.model, {"obs": torch.tensor(OBS)})[0]
    _, details = rc.load_policy(algo).act_batch(OBS, details=True)
    close(details["q_values"], expected)
    close(details["probabilities"], (expected / 2).softmax(1))
    assert "q_values" in rc.export(algo, tmp_path / "policy.pt2", details=True)[1]


@pytest.mark.ray_version
@pytest.mark.parametrize("space", [TORQUE, CHOICE], ids=["box", "discrete"])
@pytest.mark.parametrize("stack", STACKS)
def test_sac_gives_the_smaller_of_its_critics(build, stack, space):
    algo = build(MAKE[stack]((VECTOR, space), config=SACConfig).training(**runs.SMALL_SAC))
    actions, details = rc.load_policy(algo).act_batch(OBS, explore=True, details=True)
    obs, chosen = torch.tensor(OBS), None
    if space is TORQUE:
        chosen = torch.tensor(2 * (actions - space.low) / (space.high - space.low) - 1)
    if stack == "new":
        expected = module_of(algo).compute_q_values({"obs": obs, "actions": chosen})
    else:
        model = algo.get_policy().model
        both = model.get_q_values(obs, chosen)[0], model.get_twin_q_values(obs, chosen)[0]
        expected = torch.minimum(*both).squeeze(1)
    close(details["q_values"], expected)
    assert details["q_values"].shape == ((5,) if space is TORQUE else (5, 7))
    assert "value" not in details


@pytest.mark.parametrize("names_catalog", [True, False], ids=["resumed", "before 2.55"])
def test_sac_with_one_mlp_as_its_critic(build, tmp_path, names_catalog):
    spec = RLModuleSpec(catalog_class=JointCriticCatalog)
    algo = build(runs.new((VECTOR, TORQUE), config=SACConfig).rl_module(rl_module_spec=spec))
    algo.save(tmp_path)
    checkpoint = read_checkpoint(tmp_path)
    if not names_catalog:
        checkpoint.modules["default_policy"].kwargs["catalog_class"] = None
    policy = Policy(build_actor(checkpoint, "default_policy", None, "cpu"))
    _, details = policy.act_batch(OBS, details=True)
    means = torch.tensor(details["distribution_inputs"][:, :2]).clamp(-1, 1)
    inputs = {"obs": torch.tensor(OBS), "actions": means}
    close(details["q_values"], module_of(algo).compute_q_values(inputs))


def test_sac_values_the_action_that_is_sent_and_not_a_mean_beyond_the_bounds(build):
    algo = build(runs.new((VECTOR, TORQUE), config=SACConfig))
    with torch.no_grad():
        list(module_of(algo).pi.parameters())[-1][:2] = 50
    actions, details = rc.load_policy(algo).act_batch(OBS, details=True)
    assert (actions == TORQUE.high).all()
    sent = {"obs": torch.tensor(OBS), "actions": torch.ones(5, 2)}
    close(details["q_values"], module_of(algo).compute_q_values(sent))


@pytest.mark.parametrize(
    ("name", "has_value"),
    [
        ("old-bc", False),
        ("old-marwil", True),
        *(
            pytest.param(f"{stack}-{name}", True, marks=pytest.mark.slow)
            for stack in STACKS
            for name in ("appo", "impala", "team")
        ),
    ],
)
def test_only_a_trained_value_head_gives_a_value(run, name, has_value):  # noqa: F811
    policy = rc.load_policy(run(name).path, runs.policy_for(name, "scout"))
    _, details = policy.act(OBS[0], details=True)
    assert ("value" in details) == has_value
    assert details.get("value", np.float32(0)).shape == ()


def test_ppo_without_its_critic_gives_no_value(build):
    algo = build(runs.new((VECTOR, TORQUE)).training(use_critic=False))
    assert list(rc.load_policy(algo).act(OBS[0], details=True)[1]) == ["distribution_inputs"]


def test_the_critic_is_built_at_first_use_and_needs_no_files(build, tmp_path):
    algo = build(brief(), 1)
    algo.save(str(tmp_path / "checkpoint"))
    policy = rc.load_policy(tmp_path / "checkpoint")
    shutil.rmtree(tmp_path / "checkpoint")
    assert not hasattr(policy._actor.details._critic, "vf")
    obs = np.ones((1, 4), np.float32)
    expected = learner_of(algo).module["default_policy"].compute_values({"obs": torch.tensor(obs)})
    copy = cloudpickle.loads(cloudpickle.dumps(policy))
    assert copy.act(obs[0], details=True)[1]["value"] == pytest.approx(expected.item())
