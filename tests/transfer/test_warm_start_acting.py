"""After a warm start the target acts as the source does, or it was refused and is as it was."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.rllib.envs.nesting import layers
from rllib_ckpt.rllib.runners import runner_envs
from tests.configs import STACKS, brief, same, weights_of
from tests.transfer import reuse_envs
from tests.transfer.test_warm_start import assert_alike, details, plain, save

RELU = {"fcnet_activation": "relu"}


def refused(target, source, message, **options):
    before = weights_of(target)
    with pytest.raises(rc.CheckpointError, match=f"(?s){message}"):
        rc.warm_start(target, source, **options)
    assert same(weights_of(target), before)


def assert_acts_alike(source, target, **options):
    assert_alike(details(source, **options), details(target, **options), "distribution_inputs")


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_another_activation_is_refused_from_every_source_that_shows_it(stack, build, tmp_path):
    source, target = build(plain("PPO", stack, model=RELU), stock=True), build(plain(seed=2))
    path = save(source, tmp_path / "source")
    part = source.get_policy() if stack == "old" else source.get_module()
    for each in (source, path, part):
        refused(target, each, "expected.*='relu'.*='tanh'.*accept_changed_outputs=True")
    refused(target, path, "expected.*found", skip=["vf", "*critic*"])  # the actor is whole
    refused(target, path, "='relu'.*='tanh'", only="encoder")
    assert len(rc.warm_start(target, path, only="pi").loaded) == 2
    assert not rc.warm_start(target, path, accept_changed_outputs=True).untouched


@pytest.mark.parametrize("stack", STACKS)
def test_another_scaling_of_actions_is_refused(stack, build):
    source = build(plain("PPO", stack, "box", normalize_actions=False))
    refused(build(plain("PPO", "new", "box")), source, "actions on random observations")


def test_a_layer_that_one_side_lacks_is_refused(build):
    shallow, deep = build(plain()), build(plain(model={"fcnet_hiddens": [8, 8]}))
    refused(shallow, deep, "would not act as")
    refused(deep, shallow, "would not act as")
    assert rc.warm_start(deep, shallow, skip="*.mlp.2").untouched


class Scaled(DefaultPPOTorchRLModule):
    factor = 1.0

    def _forward(self, batch, **kwargs):
        outputs = super()._forward(batch, **kwargs)
        return outputs | {"action_dist_inputs": outputs["action_dist_inputs"] * self.factor}


class Doubled(Scaled):
    factor = 2.0


@pytest.mark.parametrize("stock", [False, True])
def test_a_users_network_is_compared_without_its_code(stock, build, tmp_path):
    def config(cls, **settings):
        return plain(**settings).rl_module(rl_module_spec=RLModuleSpec(cls))

    path = save(source := build(config(Scaled), stock=stock), tmp_path / "source")
    refused(build(config(Doubled)), path, "network: expected.*Scaled" if stock else "probe")
    rc.warm_start(target := build(config(Scaled, seed=2)), path)
    assert_acts_alike(source, target)


class Centring(SingleAgentObservationPreprocessor):
    def __init__(self):
        super().__init__()
        self.mean = np.zeros(4, np.float32)

    def preprocess(self, observation, episode):
        self.mean = 0.99 * self.mean + 0.01 * (observation + 1)
        return observation - self.mean


def test_a_users_connector_brings_its_state(build, tmp_path):
    def config(**settings):
        return plain(**settings).env_runners(env_to_module_connector=lambda *_: Centring())

    path = save(source := build(config(), 1), tmp_path / "source")
    refused(build(plain()), source, "would not act as")
    target = build(config(seed=2), stock=True)
    refused(target, path, r"connectors\.Centring.*trusted=True")
    refused(source, target, r"connectors\.Centring.*`enable`")
    assert "connectors.Centring" in rc.warm_start(target, path, trusted=True).loaded
    means = [each.env_runner._env_to_module[Centring][0].mean for each in (source, target)]
    assert means[0].any() and np.array_equal(*means)


class Shifting(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.shift = np.ones(4, np.float32)

    def step(self, action):
        obs, *rest = self.env.step(action)
        self.shift = self.shift + 0.01 * obs
        return obs - self.shift, *rest


class Counting(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.steps = 0

    def step(self, action):
        self.steps += 1
        return self.env.step(action)


class Delta(gym.Wrapper):
    last = None

    def reset(self, **kwargs):
        self.last, info = self.env.reset(**kwargs)
        return self.last * 0, info

    def step(self, action):
        before, (self.last, *rest) = self.last, self.env.step(action)
        return self.last - before, *rest


class Wrapped(gym.Wrapper):
    def __init__(self, config):
        env = gym.make("CartPole-v1")
        for wrapper in config["wrappers"]:
            env = wrapper(env)
        super().__init__(env)


def wrapped(stack, *wrappers, **settings):
    config = plain("PPO", stack, **settings)
    return config.environment(Wrapped, env_config={"wrappers": wrappers})


def in_every_env(algorithm, kind, look):
    def job(runner):
        return [
            look(e) for env in runner_envs.local(runner) for e in layers(env) if isinstance(e, kind)
        ]

    groups = filter(None, [algorithm.env_runner_group, algorithm.eval_env_runner_group])
    return [each for group in groups for found in group.foreach_env_runner(job) for each in found]


@pytest.mark.parametrize(
    ("stack", "stock", "runners"),
    [
        pytest.param("new", False, 0, marks=pytest.mark.ray_version),
        ("old", True, 0),
        pytest.param("new", True, 1, marks=pytest.mark.slow),
    ],
)
def test_a_normalisers_statistics_reach_every_env(stack, stock, runners, build, tmp_path):
    kind = gym.wrappers.NormalizeObservation
    source = build(wrapped(stack, kind), 1, stock=stock)
    config = wrapped(stack, kind, seed=2, num_envs_per_env_runner=2, num_env_runners=runners)
    target, bare = build(config.evaluation(evaluation_interval=1), stock=stock), build(plain())
    path = save(source, tmp_path / "source")
    refused(bare, source, r"has none.*skip=\['wrappers.NormalizeObservation'\]")
    refused(target, bare, "trained without one")
    if stock:
        refused(target, path, "holds no statistics")
    report = rc.warm_start(target, source if stock else path)
    assert "wrappers.NormalizeObservation" in report.loaded

    def look(wrapper):
        return wrapper.obs_rms.mean.tolist(), wrapper.obs_rms.var.tolist()

    found = in_every_env(target, kind, look)
    assert len(found) >= 4 and found == in_every_env(source, kind, look) * len(found)
    target.train()


@pytest.mark.parametrize(("stack", "stock"), [("new", True), ("old", False)])
def test_a_users_wrapper_brings_its_state_if_actions_depend_on_it(stack, stock, build, tmp_path):
    path = save(source := build(wrapped(stack, Delta, Shifting, Counting), 1), tmp_path / "source")
    target = build(wrapped(stack, Delta, Shifting, Counting, seed=2), stock=stock)
    refused(target, path, r"trusted=True.*skip=\['wrappers.Shifting'\]")
    unused = rc.warm_start(target, path, trusted=True).unused
    assert sorted(unused) == ["wrappers.Counting", "wrappers.Delta"]
    shifts = [in_every_env(each, Shifting, lambda w: w.shift.tolist()) for each in (source, target)]
    assert shifts[0] == shifts[1] and in_every_env(target, Counting, lambda w: w.steps) < [16]
    target.train()


def test_a_failure_on_the_way_leaves_the_normaliser(build):
    kind = gym.wrappers.NormalizeObservation
    source = build(wrapped("new", kind), 1)
    target = build(wrapped("new", kind).evaluation(evaluation_interval=1))

    def fail(*_):
        hook.remove()
        raise RuntimeError("not now")

    hook = target.eval_env_runner.module.register_load_state_dict_pre_hook(fail)
    refused(target, source, "not now")
    assert max(in_every_env(target, kind, lambda w: w.obs_rms.count)) < 1


def by_episode(agent, episode, **_):
    return "p0" if hash(episode.id_) % 2 == (agent == "left") else "p1"


@pytest.mark.ray_version
def test_a_filter_that_an_untouched_module_shares_is_not_replaced(build):
    def league(seed):
        config = brief("PPO", "new", "multi", "filter", seed=seed)
        return build(config.multi_agent(policy_mapping_fn=by_episode), 1)

    def seats(algorithm, module_id):
        found = [details(algorithm, module_id, agent_id=a) for a in ("left", "right")]
        return torch.tensor(np.stack([each["distribution_inputs"] for each in found]))

    source, target = league(1), league(2)
    before = seats(target, "p0")
    refused(target, source, r"p0 would act.*skip=\['p1/observation_filter'\]", modules={"p1": "p0"})
    report = rc.warm_start(target, source, modules={"p1": "p0"}, skip="p1/observation_filter")
    assert "p0/observation_filter" in report.untouched
    rc.warm_start(target, target, modules={"p1": "p0"})  # a snapshot needs no other filter
    assert torch.equal(seats(target, "p0"), before) and torch.equal(seats(target, "p1"), before)
    rc.warm_start(target, source)
    assert torch.equal(seats(target, "p1"), seats(source, "p1"))


def test_a_short_record_of_seats_that_are_drawn_by_lot_is_enough(build, tmp_path):
    config = plain("PPO", "new", "multi", "shared", "filter")
    source, target = build(config, 1), build(config.copy().debugging(seed=2))
    rc.warm_start(target, save(source, tmp_path / "source"))
    assert_acts_alike(source, target, policy_id="p0", agent_id="right")


def test_whose_filter_it_is_is_not_guessed(build, tmp_path):
    config = brief("PPO", "new", "multi", "filter")
    config.multi_agent(policy_mapping_fn=lambda a, *_, **__: "p0" if a == "right" else "p1")
    path = save(source := build(config, 1, stock=True), tmp_path / "source")
    target = build(brief("PPO", "new", "multi", "filter", seed=2))  # in which p0 plays left
    refused(target, path, "does not record.*agent_id.*trusted=True")
    rc.warm_start(target, path, modules=["p0"], agent_id="right")
    assert_acts_alike(source, target, policy_id="p0")
    rc.warm_start(target, path, trusted=True)
    assert_acts_alike(source, target, policy_id="p1")


def test_an_order_of_keys_that_is_not_recorded_has_to_be_given(build, tmp_path):
    config = plain(env=reuse_envs.UnsortedAlike)
    target = build(config.env_runners(env_to_module_connector=lambda *_: FlattenObservations()))
    source = build(plain("PPO", "old", env=reuse_envs.UnsortedAlike), stock=True)
    refused(target, path := save(source, tmp_path / "source"), "config={'key_order'")
    assert not rc.warm_start(target, path, config={"key_order": ["z", "side", "a"]}).untouched
