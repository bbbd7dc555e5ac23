"""With default arguments, a loaded policy acts as the saved one did, or is refused."""

import json
import random

import numpy as np
import onnxruntime
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.networks import probe
from tests.reading.views import read_checkpoint
from tests.serving import runs

run = runs.run
OBS = np.float32([1, 2, 3])


def tripled(cls, method, column):
    original = getattr(cls, method)
    return lambda self, batch, *args, **kwargs: original(
        self, {**batch, column: batch[column] * 3}, *args, **kwargs
    )


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("new-own-module", (runs.Doubled, "_forward", "obs")),
        ("old-own-model", (runs.StackedFrames, "forward", "frames")),
    ],
)
def test_an_edited_network_is_refused_by_every_reader(run, name, edit, monkeypatch, tmp_path):
    path = run(name, ours=True).path
    before = rc.load_policy(path, trusted=True).act(OBS)
    monkeypatch.setattr(*edit[:2], tripled(*edit))
    calls = [lambda: rc.load_policy(path, trusted=True), lambda: rc.evaluate(path, trusted=True)]
    for out in ("policy.pt2", "policy.safetensors", "plain"):
        calls.append(lambda out=out: rc.export(path, tmp_path / out, trusted=True))
    for call in calls:
        with pytest.raises(
            probe.ProbeError, match=r"other outputs.*'accept_changed_outputs': True"
        ):
            call()
    accepted = rc.load_policy(path, trusted=True, config={"accept_changed_outputs": True})
    assert not np.allclose(accepted.act(OBS), before) and not list(tmp_path.iterdir())


def test_a_given_setting_that_changes_the_outputs_is_refused(run):
    with pytest.raises(probe.ProbeError):
        config = {"model_config": {"fcnet_activation": "relu"}}
        rc.load_policy(run("new-filter", ours=True).path, config=config)


class Annealed(DefaultPPOTorchRLModule):
    scale = 1.0

    def _forward(self, batch, **kwargs):
        return super()._forward(batch | {"obs": batch["obs"] * self.scale}, **kwargs)


def test_attributes_that_only_the_runners_have_changed_are_no_edit(build, tmp_path):
    spec = RLModuleSpec(module_class=Annealed)
    algo = build(runs.new((runs.VECTOR, runs.TORQUE)).rl_module(rl_module_spec=spec), 1)
    plain = rc.load_policy(algo).act(OBS * 4)
    algo.env_runner.module.scale = 4.0
    algo.save(tmp_path)
    np.testing.assert_array_equal(rc.load_policy(tmp_path, trusted=True).act(OBS), plain)


class Sampling(torch.nn.Linear):
    def forward_inference(self, batch):
        return {"logits": self(batch["obs"]), "drawn": torch.randint(2, (3,)).float()}


def test_a_draw_that_was_recorded_by_chance_is_no_difference():
    network, inputs = Sampling(3, 1), {"obs": OBS}
    outputs, _ = probe.outputs(network, inputs)
    for drawn, is_possible in [([1, 0, 1], True), ([0, 0, 0], True), ([2, 0, 0], False)]:
        outputs["forward_inference/drawn"] = np.float32(drawn)
        recorded = {"inputs": inputs, "outputs": outputs, "device": "cpu"}
        assert bool(probe.replay(network, recorded, "name")) != is_possible


@pytest.mark.ray_version
@pytest.mark.parametrize("ours", [True, False])
def test_json_and_inputs_by_name_have_the_envs_order_of_keys(run, ours, tmp_path):
    recorded, config = run("old-ordered", ours), None
    obs, _, action = recorded.episodes[0][0]
    request = json.loads(json.dumps({key: obs[key].tolist() for key in sorted(obs)}))
    if not ours:
        for call in (
            lambda: rc.load_policy(recorded.path).act(request),
            lambda: rc.export(recorded.path, tmp_path / "policy.onnx"),
        ):
            with pytest.raises(UsageError, match=r"config={'key_order': \['a', 'b'\]} if"):
                call()
        with pytest.raises(UsageError, match=r"key_order is \['b'\], and the keys are"):
            rc.load_policy(recorded.path, config={"key_order": ["b"]})
        config = {"key_order": ["b", "a"]}
    policy = rc.load_policy(recorded.path, config=config)
    rc.export(recorded.path, tmp_path / "policy.onnx", config=config)
    feed = {f"obs.{key}": value[None] for key, value in obs.items()}
    [[exported]] = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, feed)
    for found in (policy.act(obs), policy.act(request), exported):
        np.testing.assert_allclose(found, action, atol=1e-5)


def by_lot(agent, *args, **kwargs):
    return "p0" if agent == 1 else random.choice(["p0", "p1"])


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", [runs.new, runs.old])
def test_the_record_of_who_played_lasts_as_long_as_the_mapping(build, stack, tmp_path):
    def seats_in(algo):
        algo.save(tmp_path)
        return read_checkpoint(tmp_path).seats()

    config = stack(dict.fromkeys([0, 1], (runs.VECTOR, runs.TORQUE)), env=runs.Team)
    config.multi_agent(policies={"p0", "p1"}, policy_mapping_fn=by_lot)
    played = {"0": {"p0", "p1"}, "1": {"p0"}}
    algo = build(config)
    assert seats_in(algo) == {}
    algo.train(), algo.train(), algo.train()
    assert seats_in(algo) == played
    (resumed := build(config)).restore(tmp_path)
    assert seats_in(resumed) == played
    if stack is runs.new:
        algo.env_runner.config["policy_mapping_fn"] = lambda *_, **__: "p1"
    else:
        algo.env_runner.set_policy_mapping_fn(lambda *_, **__: "p1")
    assert seats_in(algo) == {}
    algo.train()
    assert seats_in(algo) == {"0": {"p1"}, "1": {"p1"}}


def test_a_module_gets_the_filter_of_the_agent_that_it_played(cluster, tmp_path):
    agents = dict.fromkeys([0, 1], (runs.VECTOR, runs.TORQUE))
    config = runs.new(agents, lambda: runs.Filter(multi_agent=True), env=runs.Team)
    config = rc.enable(runs.team(config, {0: "p1", 1: "p0"}), verify_every=0)
    episodes = runs.record(config, tmp_path).sent[1]
    runs.assert_sent(runs.play(rc.load_policy(tmp_path, "p0"), episodes), episodes)


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize(
    ("name", "folder"), [("new-team", "learner_group/learner/rl_module"), ("old-team", "policies")]
)
def test_a_policys_folder_brings_the_checkpoint_around_it(run, name, folder, ours):
    recorded = run(name, ours)
    policy, episodes = rc.load_policy(recorded.path / folder / "fast"), recorded.sent["scout"]
    runs.assert_sent(runs.play(policy, episodes), episodes)


@pytest.mark.parametrize("name", ["new-previous", "old-lstm"])
def test_what_is_not_finite_is_an_error_that_leaves_the_state_alone(run, name):
    policy = rc.load_policy(run(name).path)
    for obs, reward, action in run(name).episodes[0]:
        for bad, earned in [([np.nan, 0, 0], 0), ([0, np.inf, 0], 0), (obs, np.nan)]:
            with pytest.raises(UsageError, match=r"but the policy takes (finite )?numbers"):
                policy.act(bad, reward=earned)
        np.testing.assert_allclose(policy.act(obs, reward=reward), action, atol=1e-5)


class AddsGoal(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            goal = (episode.get_infos(-1) or {}).get("goal", 0)
            episode.set_observations(new_data=episode.get_observations(-1) + goal, at_indices=-1)
        return batch


@pytest.mark.ray_version
@pytest.mark.parametrize("is_team", [False, True])
def test_a_connector_that_reads_info_gets_it_or_asks_for_it(build, is_team):
    config = runs.new((runs.VECTOR, runs.TORQUE), AddsGoal)
    if is_team:
        agents = dict.fromkeys([0, 1], (runs.VECTOR, runs.TORQUE))
        config = runs.team(runs.new(agents, AddsGoal, env=runs.Team), {0: "p", 1: "p"})
    policy = rc.load_policy(build(config))
    with pytest.raises(UsageError, match=r"reads 'goal' from the env's info.* info=..."):
        policy.act(OBS)
    expected = [policy.act(OBS + goal, info={}) for goal in (2, 0)]
    np.testing.assert_array_equal(policy.act(OBS, info={"goal": 2}), expected[0])
    policy.reset()
    of_vector_env = {"goal": np.float32([2, 9]), "_goal": np.array([True, False])}
    for info in (of_vector_env, [{"goal": 2}, {}]):
        np.testing.assert_allclose(policy.act_batch([OBS, OBS], info=info), expected, atol=1e-6)


def test_a_sac_model_config_that_was_replaced_whole_has_rllibs_activation(build, tmp_path):
    models = {f"{net}_model_config": {"fcnet_hiddens": [6]} for net in ("policy", "q")}
    config = runs.old((runs.VECTOR, runs.TORQUE), config=SACConfig).update_from_dict(models)
    (algo := build(config, stock=True)).save(str(tmp_path))
    expected = algo.compute_single_action(OBS, explore=False)
    np.testing.assert_allclose(rc.load_policy(tmp_path).act(OBS), expected, atol=1e-6)
    for stack in ("old", "new"):
        loaded = rc.load_algorithm(tmp_path, api_stack=stack, trusted=True)
        np.testing.assert_allclose(rc.load_policy(loaded).act(OBS), expected, atol=1e-6)
        loaded.stop()


def test_a_connector_has_the_numbers_that_the_build_gave_it(build, tmp_path):
    config = runs.new((runs.VECTOR, runs.TORQUE))
    config.env_runners(env_to_module_connector=lambda env, *_: runs.Shifted(by=3.0 if env else 0.0))
    build(config).save(tmp_path)
    plain = {"env_to_module_connector": lambda *_: runs.Shifted(by=0.0)}
    expected = rc.load_policy(tmp_path, trusted=True, config=plain).act(OBS + 3)
    np.testing.assert_array_equal(rc.load_policy(tmp_path, trusted=True).act(OBS), expected)
