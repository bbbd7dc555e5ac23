"""A frozen module is written and probed once, and left alone by a restore, until it changes."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.rllib.networks import probe, refill, stock_networks
from rllib_ckpt.state.compare import compare
from tests.configs import STACKS, brief, learner_of, runner_weights, same, weights_of

IDLE = ["p2", "p3"]  # p0 trains, and p1 plays against it
WIDE = {"fcnet_hiddens": [1024, 1024]}  # whose files are mapped
AMBIENT = {"shift": 0.0}


class Shifted(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        found = super()._forward(batch, **kwargs)
        return {**found, "action_dist_inputs": found["action_dist_inputs"] + AMBIENT["shift"]}


class Exporting(PPO):
    def save_checkpoint(self, folder):
        super().save_checkpoint(folder)
        file_of(folder, "p2").write_bytes(b"mine")


class Promoting(PPO):
    def add_module(self, *args, **kwargs):
        network_of(self, "p2").load_state_dict(network_of(self, "p0").state_dict())
        return super().add_module(*args, **kwargs)


def league(stack, model=None, **settings):
    config = brief("PPO", stack, "multi", **settings)
    if model:
        config.rl_module(model_config=model) if stack == "new" else config.training(model=model)
    return config.multi_agent(policies=["p0", "p1", *IDLE], policies_to_train=["p0"])


def network_of(algorithm, name):
    if algorithm.learner_group is None:
        return algorithm.get_policy(name).model
    return learner_of(algorithm).module[name]


def weight_of(algorithm, name):
    return list(network_of(algorithm, name).parameters())[-1]


def file_of(folder, name):
    (found,) = Path(folder).glob(f"**/{name}/*_state.pkl")
    return found


def linked(a, b):
    return [name for name in ("p0", *IDLE) if file_of(a, name).samefile(file_of(b, name))]


def saved(algorithm, folder):
    algorithm.save(folder)
    algorithm._ckpt.writer.wait()
    return folder


@pytest.fixture
def passes(monkeypatch):
    """The networks that a probe has run."""
    found, outputs = [], probe.outputs
    monkeypatch.setattr(probe, "outputs", lambda n, inputs: found.append(n) or outputs(n, inputs))
    return found


@pytest.mark.ray_version
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_a_later_save_links_the_files_and_keeps_the_probe(
    build, stack, background, passes, tmp_path
):
    algorithm = build(league(stack), 1, background=background)
    first = saved(algorithm, tmp_path / "a")
    algorithm.train()
    passes.clear()
    second = saved(algorithm, tmp_path / "b")
    assert linked(first, second) == IDLE
    assert network_of(algorithm, "p0") in passes
    assert not any(network_of(algorithm, name) in passes for name in IDLE)

    saved(algorithm, second)  # over itself
    shutil.rmtree(first)
    assert rc.verify(second).ok
    (other := build(league(stack))).restore(second)
    assert same(weights_of(other), weights_of(algorithm))
    other.train()
    if stack == "new":
        assert RLModule.from_checkpoint(file_of(second, "p2").parent).state_dict()


@pytest.mark.slow
def test_a_remote_learner_links_and_leaves_alone_too(build, tmp_path):
    algorithm = build(league("new", num_learners=1), 1)
    first, then = saved(algorithm, tmp_path / "a"), algorithm.get_weights()
    algorithm.train()
    assert linked(first, saved(algorithm, tmp_path / "b")) == IDLE
    algorithm.restore(first)
    assert not compare(algorithm.get_weights(), then)


@pytest.mark.parametrize("model", [None, WIDE], ids=["small", "mapped"])
@pytest.mark.parametrize("stack", STACKS)
def test_one_edited_number_is_saved_and_taken_back(build, stack, model, tmp_path):
    algorithm = build(league(stack, model), 1)
    first, then = saved(algorithm, tmp_path / "a"), weights_of(algorithm)
    weight_of(algorithm, "p2").data[-1] += 1  # which no version counter shows
    second, now = saved(algorithm, tmp_path / "b"), weights_of(algorithm)
    assert linked(first, second) == ["p3"]
    for folder, expected in ((first, then), (second, now), (first, then)):
        algorithm.restore(folder)
        assert same(weights_of(algorithm), expected)


@pytest.mark.parametrize("model", [None, WIDE], ids=["small", "mapped"])
@pytest.mark.parametrize("stack", STACKS)
def test_a_restore_leaves_alone_what_it_has(build, stack, model, passes, monkeypatch, tmp_path):
    algorithm = build(league(stack, model), 1)
    saved(algorithm, tmp_path)
    then, version = weights_of(algorithm), weight_of(algorithm, "p2")._version
    algorithm.train()
    filled, fill = [], refill.fill_weights
    monkeypatch.setattr(
        refill, "fill_weights", lambda h: filled.extend(h._ckpt_refill.weights) or fill(h)
    )
    passes.clear()
    algorithm.restore(tmp_path)
    assert same(weights_of(algorithm), then) and weight_of(algorithm, "p2")._version == version
    assert network_of(algorithm, "p0") in passes and network_of(algorithm, "p2") not in passes
    assert not any("p2" in copy.file.name for copy in filled)


def test_the_runners_still_get_what_the_learner_has_already(build, tmp_path):
    algorithm = build(league("new"), 1)
    saved(algorithm, tmp_path)
    then = runner_weights(algorithm.env_runner)
    next(algorithm.env_runner.module["p2"].parameters()).data += 1
    algorithm.restore(tmp_path)
    assert same(runner_weights(algorithm.env_runner), then)


@pytest.mark.parametrize("model", [None, WIDE], ids=["small", "mapped"])
@pytest.mark.parametrize("stack", STACKS)
def test_a_new_activation_is_refused_and_undone(build, stack, model, tmp_path):
    algorithm = build(league(stack, model), 1)
    saved(algorithm, tmp_path / "a")
    algorithm.train()
    weight_of(algorithm, "p3").data += 1
    for layer in network_of(algorithm, "p2").modules():
        for name in [n for n, each in layer.named_children() if type(each) is torch.nn.Tanh]:
            setattr(layer, name, torch.nn.Sigmoid())
    now, acting = weights_of(algorithm), runner_weights(algorithm.env_runner)
    with pytest.raises(rc.CheckpointError, match="probe/p2"):
        algorithm.restore(tmp_path / "a")
    assert same(weights_of(algorithm), now) and same(runner_weights(algorithm.env_runner), acting)
    saved(algorithm, tmp_path / "b")
    with pytest.raises(rc.CheckpointError, match="probe/p2"):
        build(league(stack, model)).restore(tmp_path / "b")


def test_the_users_code_is_probed_each_time_since_it_may_read_a_global(
    build, monkeypatch, tmp_path
):
    specs = {name: RLModuleSpec(Shifted if name == "p2" else None) for name in ("p0", "p1", *IDLE)}
    config = league("new").rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    algorithm = build(config, 1)
    first = saved(algorithm, tmp_path / "a")
    monkeypatch.setitem(AMBIENT, "shift", 1.0)
    assert linked(first, saved(algorithm, tmp_path / "b")) == IDLE
    algorithm.restore(tmp_path / "b")
    with pytest.raises(rc.CheckpointError, match="probe/p2"):
        algorithm.restore(first)


@pytest.mark.parametrize("stack", STACKS)
def test_nan_in_a_frozen_module_is_found_after_it_was_known_clean(build, stack, tmp_path):
    algorithm = build(league(stack), 1)
    saved(algorithm, tmp_path)
    weight_of(algorithm, "p2").data[-1] = float("nan")
    for _ in range(2):
        with pytest.raises(rc.CheckpointError, match=r"p2/.* holds NaN"):
            algorithm.save(tmp_path)


@pytest.mark.parametrize("stack", STACKS)
def test_damage_is_named_with_its_sharers_and_not_passed_on(build, stack, said, tmp_path):
    algorithm = build(league(stack), 1)
    first, second = saved(algorithm, tmp_path / "a"), saved(algorithm, tmp_path / "b")
    with file_of(first, "p2").open("r+b") as file:
        file.seek(-20, os.SEEK_END)
        file.write(b"rot")
    assert rc.verify(second).shares_damage == [str(first)]
    with pytest.raises(rc.CheckpointError, match="damaged"):
        algorithm.restore(second)
    third = saved(algorithm, tmp_path / "c")
    assert linked(second, third) == ["p3"] and rc.verify(third).ok
    assert any("writes its data anew" in line for line in said())


@pytest.mark.parametrize("stack", STACKS)
def test_a_run_can_still_fall_back_after_damage_to_a_frozen_module(build, stack, tmp_path):
    list(rc.Run(tmp_path, every=1, keep=3).train(build(league(stack)), 5))
    third, fourth, fifth = (tmp_path / f"checkpoint_00000{number}" for number in (3, 4, 5))
    assert linked(third, fifth) == IDLE and not linked(fourth, fifth)
    with file_of(fifth, "p2").open("r+b") as file:
        file.write(b"rot")
    rc.Run(tmp_path).resume(algorithm := build(league(stack)))
    assert algorithm.iteration == 4


def test_a_run_that_keeps_one_shares_nothing_with_its_milestones(build, tmp_path):
    list(rc.Run(tmp_path, every=1, keep=1, keep_every=3).train(build(league("new")), 5))
    assert not linked(tmp_path / "checkpoint_000003", tmp_path / "checkpoint_000005")


def test_a_module_that_is_added_back_may_write_to_a_frozen_one(build, tmp_path):
    config = league("new")
    config.algo_class = Promoting
    algorithm = build(config, 1)
    spec = RLModuleSpec.from_module(network_of(algorithm, "p0"))
    algorithm.add_module("champion", spec, new_should_module_be_updated=["p0"])
    algorithm.train()
    saved(algorithm, tmp_path)
    then = weights_of(algorithm)
    algorithm.remove_module("champion")
    algorithm.restore(tmp_path)
    assert same(weights_of(algorithm), then)


@pytest.mark.parametrize("stack", STACKS)
def test_a_save_over_a_checkpoint_spares_those_that_share_its_files(build, stack, said, tmp_path):
    algorithm = build(league(stack), 1)
    first, second = saved(algorithm, tmp_path / "a"), saved(algorithm, tmp_path / "b")
    saved(build(league(stack, seed=7)), second)
    assert not linked(first, second) and rc.verify(first).ok and rc.verify(second).ok
    assert rc.verify(saved(algorithm, tmp_path / "c")).ok
    assert not any("damaged" in line for line in said())


def test_nothing_is_linked_where_the_users_code_writes_too(build, tmp_path):
    config = league("new")
    config.algo_class = Exporting
    algorithm = build(config)
    algorithm.save_to_path(tmp_path / "a")
    algorithm.save(tmp_path / "b")
    assert rc.verify(tmp_path / "a").ok


@pytest.mark.ray_version
@pytest.mark.parametrize("kind", ["PPO", "PPO lstm", "DQN", "SAC"])
@pytest.mark.parametrize("stack", STACKS)
def test_rllibs_own_networks_share_their_weights_with_the_probe(build, stack, kind):
    name, *features = kind.split()
    network = network_of(build(brief(name, stack, *features), 1), "default_policy")
    copied = stock_networks.copy_to_run(network)
    assert all(a is b for a, b in zip(copied.parameters(), network.parameters(), strict=True))
    assert not {*map(id, copied.modules())} & {*map(id, network.modules())}
    list(network.modules())[-1].register_forward_hook(print)
    assert stock_networks.copy_to_run(network) is None
