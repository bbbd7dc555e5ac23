"""How a loaded policy is used, and what it says to wrong use."""

import pickle
import shutil

import numpy as np
import pytest
import torch
import tree
from ray import cloudpickle
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.utils.spaces.space_utils import batch, unbatch, unsquash_action

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.serving.stacks import new_acting, rebuild_network
from rllib_ckpt.serving.stock_classes import NeedsTrust
from tests import devices
from tests.reading.views import read_checkpoint
from tests.serving import runs

run, other = runs.run, devices.other
OBS = np.float32([1, 2, 3])


@pytest.mark.parametrize(
    "name", ["new-dict", "new-frames", "new-previous", "old-dict", "old-lstm", "old-ordered"]
)
def test_a_batch_plays_episodes_that_start_at_different_times(run, name):
    episodes, policy = run(name).episodes, rc.load_policy(run(name).path)
    actions = [[] for _ in episodes]
    # Row i starts its episode at step i, and is fed its first observation until then.
    for t in range(runs.LENGTH + len(episodes) - 1):
        policy.reset([row >= t for row in range(len(episodes))])
        steps = [episode[np.clip(t - i, 0, runs.LENGTH - 1)] for i, episode in enumerate(episodes)]
        obs = [step[0] for step in steps]
        sent = policy.act_batch(batch(obs) if t % 2 else obs, reward=[s[1] or 0 for s in steps])
        for row, action in enumerate(unbatch(sent)):
            actions[row] += [action] if 0 <= t - row < runs.LENGTH else []
    runs.assert_sent(actions, episodes)


def test_dict_keys_may_come_in_any_order_and_as_lists(run):
    def scrambled(obs):
        return dict(reversed(tree.map_structure(lambda x: x.tolist(), obs).items()))

    for name in ["new-dict", "old-dict"]:
        episodes = run(name).episodes
        changed = [[(scrambled(obs), *rest) for obs, *rest in episode] for episode in episodes]
        runs.assert_sent(runs.play(rc.load_policy(run(name).path), changed), episodes)


def test_a_value_outside_the_box_is_no_error(run):
    obs, policy = run("old-dict").episodes[0][0][0], rc.load_policy(run("old-dict").path)
    assert policy.act(obs | {"z": OBS * 100})["move"] in runs.TORQUE


def test_the_caller_may_reuse_its_observation_buffer(run):
    episodes, policy = run("new-frames").episodes, rc.load_policy(run("new-frames").path)
    buffer = np.empty_like(episodes[0][0][0])
    for obs, _, action in episodes[0]:
        buffer[:] = obs
        np.testing.assert_allclose(policy.act(buffer), action, atol=1e-6)
        np.testing.assert_array_equal(buffer, obs)


@pytest.mark.parametrize("name", ["new-frames", "new-previous"])
def test_an_endless_episode_is_cut_without_effect(run, name, monkeypatch):
    monkeypatch.setattr(new_acting, "_CUT_EVERY", 2)
    episodes = run(name).episodes
    runs.assert_sent(runs.play(rc.load_policy(run(name).path), episodes), episodes)


@pytest.mark.parametrize("name", ["new-filter", "old-lstm", "new-dqn"])
def test_exploring_samples_within_the_action_space(run, name):
    policy = rc.load_policy(run(name).path)
    actions = policy.act_batch([OBS] * 32, explore=True)
    assert len(np.unique(actions, axis=0)) > 1
    assert all(action in policy.action_space for action in actions)


def test_noisy_layers_are_quiet_unless_exploring(cluster, tmp_path):
    config = runs.CONFIGS["old-dqn"]().training(noisy=True, sigma0=50.0)
    greedy = {"type": "EpsilonGreedy", "initial_epsilon": 0.0, "final_epsilon": 0.0}
    runs.record(rc.enable(config.env_runners(exploration_config=greedy), verify_every=0), tmp_path)
    policy = rc.load_policy(tmp_path)
    assert len({policy.act(OBS, explore=True) for _ in range(30)}) > 1
    assert len({policy.act(OBS) for _ in range(30)}) == 1


def test_loading_and_acting_leave_the_random_generators_alone(run):
    path, before = run("new-dict").path, torch.get_rng_state()
    rc.load_policy(path).act(run("new-dict").episodes[0][0][0])
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["new-dqn", "old-team"])
def test_it_acts_the_same_on_another_device(run, other, name):
    agent = "guard" if name == "old-team" else None
    policy = rc.load_policy(run(name).path, runs.policy_for(name, agent), device=other)
    assert {p.device.type for p in policy._actor.network.parameters()} == {other}
    episodes = run(name).sent[agent]
    runs.assert_sent(runs.play(policy, episodes), episodes)
    runs.assert_sent(runs.play(rc.to_device(policy, "cpu"), episodes), episodes)


@pytest.mark.parametrize(
    ("name", "obs", "message"),
    [
        ("new-filter", [1, 2], r"obs has shape \(2,\), but the policy takes shape \(3,\)"),
        ("new-filter", [OBS], "use act_batch"),
        ("new-filter", (OBS, {}), r"env.reset\(\)"),
        ("new-filter", None, "obs is a NoneType"),
        ("new-dict", {"a": 0}, r"has the keys \['a'\].* \['z', 'a', 'm'\]"),
        ("new-dict", {"z": OBS, "a": -1, "m": ([0, 0], OBS)}, r"obs\['a'\] is -1.* Discrete\(3\)"),
        ("new-dict", {"z": OBS, "a": 1, "m": ([0, 0], [1])}, r"obs\['m'\]\[1\] has shape"),
    ],
)
def test_a_wrong_observation_is_named(run, name, obs, message):
    with pytest.raises(UsageError, match=message):
        rc.load_policy(run(name).path).act(obs)


@pytest.mark.parametrize("name", ["new-previous", "old-lstm"])
def test_a_missing_reward_or_a_changed_batch_is_an_error(run, name):
    policy = rc.load_policy(run(name).path)
    policy.act(OBS)
    with pytest.raises(UsageError, match="previous reward"):
        policy.act(OBS)
    with pytest.raises(UsageError, match="1 episodes are under way, and 2"):
        policy.act_batch([OBS, OBS], reward=[0, 0])
    with pytest.raises(UsageError, match="1 rows"):
        policy.reset([3])


@pytest.mark.parametrize("name", ["new-team", "old-team"])
@pytest.mark.parametrize("policy_id", [None, "quick"])
def test_among_several_policies_one_must_be_named(run, name, policy_id):
    with pytest.raises(UsageError, match=r"Give one of \['fast', 'slow'\]"):
        rc.load_policy(run(name).path, policy_id)


def test_agents_with_filters_of_their_own_are_told_apart(cluster, tmp_path):
    agents = dict.fromkeys([0, 1, 2], (runs.VECTOR, runs.TORQUE))
    config = runs.new(agents, lambda: runs.Filter(multi_agent=True), env=runs.Team)
    recorded = runs.record(runs.team(config, {0: "main", 1: "p1", 2: "main"}), tmp_path)

    def check(agent, *args, **kwargs):
        episodes = recorded.sent[agent]
        runs.assert_sent(runs.play(rc.load_policy(tmp_path, *args, **kwargs), episodes), episodes)

    check(0, "main", agent_id=0)
    check(2, "main", agent_id="2")
    check(1, "p1", trusted=True)
    with pytest.raises(UsageError, match=r"The agents \[0, 1, 2\] .* Give agent_id"):
        check(1, "p1")
    with pytest.raises(UsageError, match=r"The agents \[0, 2\] .* Give agent_id"):
        rc.load_policy(tmp_path, "main", trusted=True)


@pytest.mark.parametrize(
    ("name", "culprit"),
    [
        ("new-own-module", "Doubled"),
        ("new-own-connector", "Shifted"),
        ("old-own-model", "StackedFrames"),
    ],
)
def test_the_users_own_classes_need_trust(run, name, culprit):
    with pytest.raises(NeedsTrust, match=f"tests.serving.runs.{culprit} .*trusted=True"):
        rc.load_policy(run(name).path)
    episodes = run(name).episodes
    runs.assert_sent(runs.play(rc.load_policy(run(name).path, trusted=True), episodes), episodes)


def edited(source, target, file, change):
    shutil.copytree(source, target)
    state = pickle.loads((target / file).read_bytes())
    change(state)
    (target / file).write_bytes(cloudpickle.dumps(state))
    return target


@pytest.mark.parametrize(
    "setting",
    [
        {"exploration_config": {"type": "marker.Exploration"}},
        {"exploration_config": {"type": "Curiosity", "sub_exploration": {"type": "marker.X"}}},
        {"exploration_config": {"type": "EpsilonGreedy", "epsilon_schedule": "marker.X"}},
        {"model": {"custom_model": "marker.Model"}},
    ],
)
def test_a_name_in_the_config_imports_nothing(run, tmp_path, monkeypatch, setting):
    (tmp_path / "marker.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    path = edited(
        run("old-pixels").path,
        tmp_path / "checkpoint",
        "policies/default_policy/policy_state.pkl",
        lambda state: state["policy_spec"]["config"].update(setting),
    )
    with pytest.raises(NeedsTrust, match="marker"):
        rc.load_policy(path)
    assert not (tmp_path / "ran").exists()


def test_weights_that_do_not_fit_are_refused(run, tmp_path):
    file = "learner_group/learner/rl_module/default_policy/module_state.pkl"
    path = edited(
        run("new-filter").path, tmp_path / "c", file, lambda s: s.pop("pi.net.mlp.0.bias")
    )
    with pytest.raises(rc.CheckpointError, match=r"pi.net.mlp.0.bias is missing"):
        rc.load_policy(path)
    with pytest.raises(rc.CheckpointError, match=r"shape \[8\], the model's is \[9\]"):
        rc.load_policy(run("new-filter").path, config={"model_config": {"fcnet_hiddens": [9]}})


def test_a_setting_that_nothing_reads_is_named(run):
    with pytest.raises(UsageError, match="reads 'model_config', and not 'model'"):
        rc.load_policy(run("new-filter").path, config={"model": {"fcnet_activation": "relu"}})
    with pytest.raises(UsageError, match=r"no such settings.*normalise_actions"):
        rc.load_policy(run("new-filter").path, config={"normalise_actions": False})


def test_a_given_setting_replaces_the_recorded_scaling(run):
    path = run("new-filter").path
    raw = rc.load_policy(path, config={"normalize_actions": False}).act(OBS)
    np.testing.assert_allclose(unsquash_action(raw, runs.TORQUE), rc.load_policy(path).act(OBS))


def module_in(path):
    return rebuild_network(read_checkpoint(path), "default_policy")


def test_a_module_saved_alone_acts_once_its_connectors_are_given(run, tmp_path):
    module_in(run("new-dqn").path).save_to_path(tmp_path)
    with pytest.raises(
        UsageError, match=r"depend on: env_to_module_connector \(by default None\)\."
    ):
        rc.load_policy(tmp_path)
    policy = rc.load_policy(tmp_path, config={"env_to_module_connector": None})
    runs.assert_sent(runs.play(policy, run("new-dqn").episodes), run("new-dqn").episodes)


def test_the_rebuilt_module_has_its_value_head(run):
    module = module_in(run("new-filter").path)
    assert module.compute_values({"obs": torch.ones(2, 3)}).shape == (2,)


class Adapting(runs.Scaled):
    checkpoint_attributes = ("by",)


class Tempered(runs.DefaultPPOTorchRLModule):
    checkpoint_attributes = ("gain",)
    gain = 1.0

    def _forward(self, batch, **kwargs):
        return super()._forward(batch | {"obs": batch["obs"] * self.gain}, **kwargs)


def test_declared_attributes_are_restored(cluster, tmp_path):
    config = runs.new((runs.VECTOR, runs.TORQUE), Adapting)
    config.rl_module(rl_module_spec=RLModuleSpec(module_class=Tempered))
    algo = rc.enable(config, verify_every=0).build_algo()
    try:
        algo.env_runner._env_to_module[Adapting][0].by = 3.0
        for module in [
            algo.env_runner.module,
            algo.learner_group._learner.module["default_policy"],
        ]:
            module.gain = -2.0
        algo.save(tmp_path)
        runs.SENT.clear()
        algo.env_runner.sample(num_episodes=2, explore=False)
    finally:
        algo.stop()
    episodes = runs.SENT[None]
    runs.assert_sent(runs.play(rc.load_policy(tmp_path, trusted=True), episodes), episodes)
