"""Networks that share a layer through a global, in a process that holds several of them."""

import threading

import numpy as np
import pytest
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

import rllib_ckpt as rc
from tests.configs import brief, same, weights_of

OBS = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
TRUNK = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
DIRECT = nn.Linear(4, 4)


class Global(TorchModelV2, nn.Module):
    def __init__(self, *args):
        TorchModelV2.__init__(self, *args)
        nn.Module.__init__(self)
        self.trunk, self.head = self.make_trunk(), nn.Linear(4, 3)
        self.in_order = [self.trunk, self.head]

    def make_trunk(self):
        return TRUNK

    def forward(self, input_dict, state, seq_lens):
        self.out = self.outputs(input_dict["obs"].float())
        return self.out[:, :2], state

    def outputs(self, x):
        for layer in self.in_order:
            x = layer(x)
        return x

    def value_function(self):
        return self.out[:, 2]


class MadeOnce(Global):
    first = None

    def make_trunk(self):
        MadeOnce.first = MadeOnce.first or nn.Linear(4, 4)
        return MadeOnce.first


class Aliased(Global):
    def __init__(self, *args):
        super().__init__(*args)
        self.by_name = self.trunk._modules

    def outputs(self, x):
        return self.head(self.by_name["0"](x))


class Direct(Global):
    def make_trunk(self):
        return DIRECT

    def outputs(self, x):
        return self.head(DIRECT(x))


class Module(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.trunk, self.head = TRUNK, nn.Linear(4, 3)

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.head(self.trunk(batch[Columns.OBS]))[:, :2]}

    def compute_values(self, batch, embeddings=None):
        return self.head(self.trunk(batch[Columns.OBS]))[:, 2]


def config_of(network):
    if network is Module:
        return brief("PPO", "new").rl_module(rl_module_spec=RLModuleSpec(Module))
    return brief("PPO", "old").training(model={"custom_model": network})


def logits(policy):
    return policy.act_batch(OBS, details=True)[1]["distribution_inputs"]


@pytest.mark.parametrize("stock", [True, False], ids=["stock", "enabled"])
@pytest.mark.parametrize("network", [Global, MadeOnce, Aliased, Module])
def test_a_loaded_policy_shares_no_layer_with_a_run_or_another(build, tmp_path, network, stock):
    algo = build(config_of(network), 1, stock)
    algo.save(str(tmp_path / "early"))
    early = rc.load_policy(tmp_path / "early", trusted=True)
    expected = logits(early)
    algo.train()
    algo.save(str(tmp_path / "late"))
    late, trained = rc.load_policy(tmp_path / "late", trusted=True), weights_of(algo)
    later = logits(late)
    assert (logits(early) == expected).all() and (later != expected).any()

    assert (logits(rc.load_policy(tmp_path / "early", trusted=True)) == expected).all()
    rc.evaluate(tmp_path / "early", episodes=1, trusted=True)
    assert same(weights_of(algo), trained)
    algo.train()
    assert (logits(late) == later).all()
    assert not any(each.equal(trained[key]) for key, each in weights_of(algo).items())


@pytest.mark.parametrize("network", [Global, MadeOnce, Aliased, Module])
def test_a_run_that_is_built_later_does_not_train_a_loaded_policy(
    build, tmp_path, monkeypatch, network
):
    build(config_of(network), 1).save(str(tmp_path))
    monkeypatch.setitem(globals(), "TRUNK", nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    monkeypatch.setattr(MadeOnce, "first", None)  # as in a new process
    opponent = rc.load_policy(tmp_path, trusted=True)
    expected = logits(opponent)
    build(config_of(network), 1)
    assert (logits(opponent) == expected).all()


class Stored(Module):
    def setup(self):
        super().setup()
        self.encode = lambda x: TRUNK(x)

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.head(self.encode(batch[Columns.OBS]))[:, :2]}


class Picked(Stored):
    def setup(self):
        super().setup()
        self.encode = self.shared

    def shared(self, x):
        return TRUNK(x)


class Hooked(Module):
    def setup(self):
        super().setup()
        self.trunk.register_forward_hook(self.keep)

    def keep(self, layer, inputs, outputs):
        self.features = outputs.detach()

    def _forward(self, batch, **kwargs):
        self.trunk(batch[Columns.OBS])
        return {Columns.ACTION_DIST_INPUTS: self.head(vars(self).pop("features"))[:, :2]}


class Locked(Module):
    def setup(self):
        super().setup()
        self.trunk.lock = threading.Lock()


@pytest.mark.parametrize("network", [Stored, Picked, Hooked, Locked])
def test_other_ways_to_a_global_are_right_or_refused(build, tmp_path, monkeypatch, network):
    monkeypatch.setitem(globals(), "TRUNK", nn.Linear(4, 4))
    algo = build(brief().rl_module(rl_module_spec=RLModuleSpec(network)), 1, stock=True)
    algo.save(str(tmp_path))
    outputs = algo.get_module().forward_inference({Columns.OBS: torch.tensor(OBS)})
    expected = outputs[Columns.ACTION_DIST_INPUTS].detach().numpy()
    algo.train()
    trained = weights_of(algo)
    if network is Hooked:
        assert np.allclose(logits(rc.load_policy(tmp_path, trusted=True)), expected)
    else:
        with pytest.raises(rc.CheckpointError, match="the global `TRUNK`"):
            rc.load_policy(tmp_path, trusted=True)
    assert same(weights_of(algo), trained)

    monkeypatch.setitem(globals(), "TRUNK", nn.Linear(4, 4))  # as in a new process
    assert np.allclose(logits(rc.load_policy(tmp_path, trusted=True)), expected)


SCALE, SHIFT = np.ones(4, "f"), {"by": 0.0}


class Scaled(Module):
    def setup(self):
        super().setup()
        self.scale, self.shift = SCALE, SHIFT

    def _forward(self, batch, **kwargs):
        obs = batch[Columns.OBS] * torch.tensor(self.scale) + self.shift["by"]
        return super()._forward({Columns.OBS: obs})


def test_a_loaded_policy_has_its_own_copy_of_global_data(build, tmp_path):
    algo = build(brief().rl_module(rl_module_spec=RLModuleSpec(Scaled)), 1)
    SCALE[:], SHIFT["by"] = 2, 0.5
    algo.save(str(tmp_path))
    expected = logits(rc.load_policy(algo))
    SCALE[:], SHIFT["by"] = 3, 1.5
    assert (logits(rc.load_policy(tmp_path, trusted=True)) == expected).all()
    assert SCALE[0] == 3 and SHIFT["by"] == 1.5


def test_a_global_that_forward_names_is_filled_only_if_no_other_network_has_it(
    build, tmp_path, monkeypatch
):
    algo = build(config_of(Direct), 1)
    algo.save(str(tmp_path))
    expected = logits(rc.load_policy(tmp_path, trusted=True))
    algo.train()
    trained = weights_of(algo)
    with pytest.raises(rc.CheckpointError, match="computes with the global `DIRECT`"):
        rc.load_policy(tmp_path, trusted=True)
    assert same(weights_of(algo), trained)

    monkeypatch.setitem(globals(), "DIRECT", nn.Linear(4, 4))  # as in a new process
    assert (logits(rc.load_policy(tmp_path, trusted=True)) == expected).all()
