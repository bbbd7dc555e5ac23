"""A script whose networks have changed resumes with all that still has a place."""

import functools
import re
import sys

import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

import rllib_ckpt as rc
from rllib_ckpt.rllib.user_state import changes
from rllib_ckpt.state import renaming
from rllib_ckpt.state.optimizers import Parameters
from tests.configs import (
    STACKS,
    brief,
    by_agent,
    learner_of,
    runner_weights,
    same,
    tiny,
    weights_of,
)

pytestmark = [pytest.mark.ray_version, pytest.mark.parametrize("stack", STACKS)]

# The layers of each edition, in the order in which they are made.
EDITIONS = {
    "first": ["body", "head", "value"],
    "reordered": ["value", "head", "body"],
    "renamed": ["trunk", "head", "value"],
    "grown": ["body", "extra", "head", "value"],
    "compiled": ["body", "head", "value"],
}
Layer = nn.Linear
SIZES = {"body": (4, 6), "trunk": (4, 6), "extra": (6, 6), "head": (6, 2), "value": (6, 1)}


def make_layers(network, edition):
    for name in EDITIONS[edition]:
        layer = Layer(*SIZES[name])
        is_compiled = edition == "compiled" and name == "body"
        setattr(
            network,
            name,
            torch.compile(layer, backend="eager") if is_compiled else layer,
        )


def features(network, obs):
    for name in ("body", "trunk", "extra"):
        if (layer := getattr(network, name, None)) is not None:
            obs = getattr(layer, "_orig_mod", layer)(obs.float()).tanh()
    return obs


class Module(DefaultPPOTorchRLModule):
    edition = None  # as when the class's code is edited, which no saved spec records

    def setup(self):
        make_layers(self, self.edition or self.model_config["edition"])

    def get_initial_state(self):
        return {}

    def get_non_inference_attributes(self):
        return []

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.head(features(self, batch["obs"]))}

    _forward_train = _forward

    def compute_values(self, batch, embeddings=None):
        return self.value(features(self, batch["obs"])).squeeze(-1)


class Model(TorchModelV2, nn.Module):
    def __init__(self, *args, edition):
        TorchModelV2.__init__(self, *args)
        nn.Module.__init__(self)
        make_layers(self, Module.edition or edition)

    def forward(self, input_dict, state, seq_lens):
        self._features = features(self, input_dict["obs"])
        return self.head(self._features), state

    def value_function(self):
        return self.value(self._features).squeeze(-1)


def script(stack, edition, *more, **settings):
    config, given = brief("PPO", stack, *more, **settings), {"edition": edition}
    if stack == "new":
        return config.rl_module(rl_module_spec=RLModuleSpec(Module), model_config=given)
    return config.training(model={"custom_model": Model, "custom_model_config": given})


def moments(algorithm):
    """Adam's first moment of each parameter that has one, by the parameter's name."""

    def of(networks, optimizers):
        return {
            f"{owner}/{name}".replace("_orig_mod.", ""): optimizer.state[each]["exp_avg"].clone()
            for owner, network in networks.items()
            for name, each in network.named_parameters()
            for optimizer in optimizers
            if each in optimizer.state
        }

    if algorithm.learner_group is None:
        policies = dict(algorithm.env_runner.policy_map.items())
        optimizers = [each for policy in policies.values() for each in policy._optimizers]
        return of({i: policy.model for i, policy in policies.items()}, optimizers)
    found = algorithm.learner_group.foreach_learner(
        lambda learner: of(
            {i: module.unwrapped() for i, module in learner.module.items()},
            list(learner._named_optimizers.values()),
        )
    )
    return next(iter(found)).get()


def replaced(values, old, new):
    return {key.replace(old, new): value for key, value in values.items()}


def part(values, word):
    return {key: value for key, value in values.items() if word in key}


def pasted(algorithm, path):
    """The arguments that the refusal prints, after which nothing has changed."""
    before = weights_of(algorithm)
    with pytest.raises(rc.CheckpointError) as error:
        algorithm.restore(path)
    assert same(weights_of(algorithm), before) and algorithm.iteration == 0
    assert rc.preview(algorithm, path).refusal == str(error.value)
    return eval(f"dict({str(error.value).rpartition('this: ')[2]})")


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_new_layer_costs_nothing_else(build, stack, remote, tmp_path, said):
    more = {"num_env_runners": 1, "num_learners": 2 * (stack == "new")} if remote else {}
    (saved := build(script(stack, "first", **more), 2)).save(tmp_path / "a")
    weights, state = weights_of(saved), moments(saved)
    saved.stop()
    options = {"start_fresh": ["extra.*"]}
    if not remote:
        assert pasted(build(script(stack, "grown")), tmp_path / "a") == options
    algorithm = build(script(stack, "grown", **more), verify_every=1, **options)
    built = part(weights_of(algorithm), "extra")
    algorithm.restore(tmp_path / "a")
    assert same(weights_of(algorithm), weights | built) and same(moments(algorithm), state)
    for each in algorithm.env_runner_group.foreach_env_runner(runner_weights):
        assert same(each, weights | built)
    assert any("New: extra.*: starts fresh" in line for line in said())
    result = algorithm.train()
    assert result["training_iteration"] == 3 and result["checkpoint_check"]["ok"]
    assert result["num_env_steps_sampled_lifetime"] == 48


@pytest.mark.parametrize("resumed", [False, True])
def test_the_arguments_may_stay_in_the_script(build, stack, resumed, tmp_path, said):
    options = {"start_fresh": ["extra.*"]}
    saved = build(script(stack, "grown"), **options)
    if resumed:
        build(script(stack, "first"), 1).save(tmp_path / "a")
        saved.restore(tmp_path / "a")
    saved.train()
    saved.save(tmp_path / "b")
    count = len(said())
    (algorithm := build(script(stack, "grown"), **options)).restore(tmp_path / "b")
    assert same(weights_of(algorithm), weights_of(saved)) and len(said()) == count
    assert same(moments(algorithm), moments(saved))


class Counting(nn.Linear):
    calls = 0


def test_a_layers_attributes_go_with_it(build, stack, tmp_path, monkeypatch):
    def network(algorithm):
        owner = learner_of(algorithm)
        return owner.model if stack == "old" else owner.module["default_policy"]

    monkeypatch.setattr(sys.modules[__name__], "Layer", Counting)
    saved = build(script(stack, "first"), 1)
    network(saved).body.calls, network(saved).head.calls = torch.arange(3), 7
    network(saved).body.bias.requires_grad = False
    saved.save(tmp_path)
    algorithm = build(script(stack, "renamed"), renamed={"body": "trunk"}, start_fresh=["head.*"])
    algorithm.restore(tmp_path)
    assert network(algorithm).head.calls == 0
    layer = network(algorithm).trunk
    assert torch.equal(layer.calls, torch.arange(3)) and not layer.bias.requires_grad


def test_a_removed_layer_is_refused_until_it_is_named(build, stack, tmp_path):
    (saved := build(script(stack, "grown"), 1)).save(tmp_path)
    options = pasted(build(script(stack, "first")), tmp_path)
    (algorithm := build(script(stack, "first"), **options)).restore(tmp_path)
    assert same(moments(algorithm) | part(moments(saved), "extra"), moments(saved))


def test_a_part_that_fits_starts_fresh_too(build, stack, tmp_path, said):
    (saved := build(script(stack, "first"), 1)).save(tmp_path)
    algorithm = build(script(stack, "first"), start_fresh=["head", "haed.*"])
    built = part(weights_of(algorithm), "head")
    algorithm.restore(tmp_path)
    assert same(weights_of(algorithm), weights_of(saved) | built)
    assert moments(algorithm).keys() == moments(saved).keys() - built.keys()
    assert said()[-1].count("matches nothing") == 1 and "'haed.*' matches" in said()[-1]


@pytest.mark.parametrize("edition", ["renamed", "reordered", "compiled"])
def test_the_same_network_in_other_words_resumes_exactly(
    build, stack, edition, tmp_path, monkeypatch
):
    (saved := build(script(stack, "first"), 1, exact_resume=True)).save(tmp_path)
    state = moments(saved)
    saved.train()
    monkeypatch.setattr(Module, "edition", edition)
    options = pasted(build(script(stack, "first")), tmp_path) if edition == "renamed" else {}
    assert options in ({}, {"renamed": {"body": "trunk"}})
    (algorithm := build(script(stack, "first"), exact_resume=True, **options)).restore(tmp_path)
    assert same(replaced(moments(algorithm), "trunk", "body"), state)
    algorithm.train()
    weights = replaced(replaced(weights_of(algorithm), "trunk", "body"), "_orig_mod.", "")
    assert same(weights, weights_of(saved))


@pytest.mark.parametrize("editions", [("first", "compiled"), ("compiled", "first")])
@pytest.mark.parametrize("call", ["restore", "set_weights", "warm_start"])
def test_compiling_never_matters(build, stack, editions, call, tmp_path):
    (saved := build(script(stack, editions[0]), 1)).save(tmp_path)
    algorithm = build(script(stack, editions[1]))
    if call == "restore":
        algorithm.restore(tmp_path)
    elif call == "set_weights":
        algorithm.set_weights(saved.get_weights())
    else:
        rc.warm_start(algorithm, tmp_path)
    expected = replaced(weights_of(saved), "_orig_mod.", "")
    for found in (weights_of(algorithm), runner_weights(algorithm.env_runner)):
        assert same(replaced(found, "_orig_mod.", ""), expected)


@pytest.mark.parametrize("stock", [False, True])
def test_a_checkpoint_without_parameter_names(build, stack, stock, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Parameters, "start", lambda _, live: live.start)  # as formats 1 to 5 save
        (saved := build(script(stack, "first"), 1, stock=stock)).save(str(tmp_path))
    (algorithm := build(script(stack, "renamed"), renamed={"body": "trunk"})).restore(tmp_path)
    assert same(replaced(moments(algorithm), "trunk", "body"), moments(saved))
    options = pasted(build(script(stack, "grown")), tmp_path)
    assert any(each.startswith("optimizer:") for each in options["start_fresh"])
    (algorithm := build(script(stack, "grown"), **options)).restore(tmp_path)
    assert same(part(weights_of(algorithm), "body"), part(weights_of(saved), "body"))
    assert not moments(algorithm) and algorithm.train()["training_iteration"] == 2


@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_a_deeper_stock_network_with_targets(build, stack, name, tmp_path):
    def deeper():
        config, sizes = tiny(name, stack), {"fcnet_hiddens": [8, 5]}
        if stack == "new":
            return config.rl_module(model_config={**sizes, "head_fcnet_hiddens": [8]})
        return config.training(**{"model" if name == "DQN" else "q_model_config": sizes})

    (saved := build(tiny(name, stack), 2)).save(tmp_path)
    algorithm = build(deeper(), verify_every=1, **pasted(build(deeper()), tmp_path))
    algorithm.restore(tmp_path)
    kept = moments(algorithm)
    assert kept and all(
        any(torch.equal(a, b) for b in moments(saved).values()) for a in kept.values()
    )
    assert algorithm.train()["checkpoint_check"]["ok"]


def by_side(agent, *args, **kwargs):
    return {"left": "main", "right": "p1"}[agent]


def with_policies(config, policies, mapping=by_agent):
    return config.multi_agent(policies=policies, policy_mapping_fn=mapping)


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_a_renamed_policy(build, stack, name, tmp_path, said):
    def edited():
        return with_policies(brief(name, stack, "multi"), ["main", "p1"], by_side)

    (saved := build(brief(name, stack, "multi", store_buffer_in_checkpoints=True), 2)).save(
        tmp_path
    )
    options = pasted(build(edited()), tmp_path)
    assert options == {"renamed": {"p0": "main"}}
    config = edited().update_from_dict({"store_buffer_in_checkpoints": True})
    (algorithm := build(config, verify_every=1, **options)).restore(tmp_path)
    assert same(weights_of(algorithm), replaced(weights_of(saved), "p0/", "main/"))
    assert same(moments(algorithm), replaced(moments(saved), "p0/", "main/"))
    assert any("From the checkpoint: main: was p0" in line for line in said())
    if (name, stack) == ("DQN", "old"):
        then, now = (a.local_replay_buffer.replay_buffers for a in (saved, algorithm))
        assert len(now["main"]) == len(then["p0"]) > 0 and "p0" not in now
    if (name, stack) == ("PPO", "new"):
        then, now = (learner_of(a).curr_kl_coeffs_per_module for a in (saved, algorithm))
        assert now["main"] == then["p0"] and "p0" not in now
    if (name, stack) == ("DQN", "new"):
        algorithm.save(tmp_path / "again")
        algorithm.restore(tmp_path / "again")
        then, now = saved.local_replay_buffer, algorithm.local_replay_buffer
        assert now.get_num_timesteps("main") == then.get_num_timesteps("p0") > 0
        assert {each.module_for("left") for each in now.episodes} == {"main"}
    assert algorithm.train()["checkpoint_check"]["ok"]


def test_policies_that_are_new_fresh_or_removed(build, stack, tmp_path):
    def config(*policies):
        return with_policies(brief("PPO", stack, "multi"), ["p0", "p1", *policies])

    (saved := build(config(), 1)).save(tmp_path / "a")
    assert pasted(build(config("p2")), tmp_path / "a") == {"start_fresh": ["p2"]}
    algorithm = build(config("p2"), start_fresh=["p1", "p2"])
    built = weights_of(algorithm)
    algorithm.restore(tmp_path / "a")
    assert same(weights_of(algorithm), built | part(weights_of(saved), "p0/"))
    assert same(moments(algorithm), part(moments(saved), "p0/"))
    algorithm.train()
    algorithm.save(tmp_path / "b")
    smaller = build(config())
    assert rc.preview(smaller, tmp_path / "b").dropped == ["p2"]
    smaller.restore(tmp_path / "b")
    assert same(weights_of(smaller) | part(weights_of(algorithm), "p2/"), weights_of(algorithm))
    assert not part(weights_of(smaller), "p2/")


def test_a_league_member_follows_its_edited_class(build, stack, tmp_path, monkeypatch):
    saved = build(script(stack, "first", "multi"), 1)
    if stack == "new":
        saved.add_module("v1", RLModuleSpec.from_module(saved.get_module("p0")))
    else:
        saved.add_policy("v1", type(saved.get_policy("p0")))
    saved.save(tmp_path)
    monkeypatch.setitem(EDITIONS, "first", ["trunk", "extra", "head", "value"])
    options = {"renamed": {"body": "trunk"}, "start_fresh": ["extra"]}
    (algorithm := build(script(stack, "first", "multi"), **options)).restore(tmp_path)
    found = weights_of(algorithm)
    assert same(found, found | replaced(weights_of(saved), "body", "trunk"))
    assert same(part(runner_weights(algorithm.env_runner), "v1/"), part(found, "v1/"))


class Recording(RLlibCallback):
    def __init__(self, env_config=None):
        super().__init__()


@pytest.mark.slow
def test_the_renaming_holds_in_remote_runners(build, stack, tmp_path):
    def spy(runner):
        put = changes.put

        def noting(*args):
            changes.seen = renaming.current().renamed
            return put(*args)

        changes.put = noting

    build(brief("PPO", stack, num_env_runners=1)).save(tmp_path)
    algorithm = build(brief("PPO", stack, num_env_runners=1), renamed={"Old": "New"})
    on_remote = functools.partial(
        algorithm.env_runner_group.foreach_env_runner, local_env_runner=False
    )
    on_remote(spy)
    algorithm.restore(tmp_path)
    assert on_remote(lambda _: (changes.seen, bool(renaming.current()))) == [
        ({"Old": "New"}, False)
    ]


def test_a_preview_changes_nothing_and_tells_all(build, stack, tmp_path):
    build(script(stack, "first"), 1).save(tmp_path)
    config = script(stack, "grown", lr=0.125)
    algorithm, twin = (build(config, 1, start_fresh=["extra"], exact_resume=True) for _ in "ab")
    state = torch.get_rng_state()
    preview = rc.preview(algorithm, tmp_path)
    assert torch.equal(state, torch.get_rng_state()) and not preview.refusal
    assert same(weights_of(algorithm), weights_of(twin)) and same(moments(algorithm), moments(twin))
    assert preview.new == ["extra.weight", "extra.bias"] and preview.dropped == []
    assert "lr" in preview.edited and {"body.weight", "counters"} <= set(preview.restored)
    assert re.search(r"^edited +lr +0\.003 -> 0\.125$", str(preview), re.MULTILINE)
    with pytest.raises(rc.CheckpointError, match="enabled config"):
        rc.preview(config, tmp_path)


def test_the_log_is_in_the_scripts_words(build, stack, tmp_path, said):
    def config(level, mapping):
        callback = functools.partial(Recording, env_config={"level": level})
        found = brief("PPO", stack, "multi").multi_agent(policy_mapping_fn=mapping)
        return (
            found.callbacks(callback)
            if stack == "new"
            else found.environment(env_config={"level": level})
        )

    mappings = [lambda *_, **kwargs: "p0", lambda *_, **kwargs: "p1"]
    build(config(1, mappings[0])).save(tmp_path)
    build(config(1, mappings[0])).restore(tmp_path)
    assert said() == []
    build(config(2, mappings[1])).restore(tmp_path)
    (line,) = said()
    name = "callbacks_class.Recording.env_config" if stack == "new" else "env_config"
    assert "settings differ" in line and f" {name}.level (1 -> 2)" in line
    assert "policy_mapping_fn: the code or data of <lambda> has changed" in line and "#" not in line
