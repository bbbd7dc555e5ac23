"""Unusual but healthy code checks green, and a real fault in such code is still found."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.lr_scheduler import CyclicLR, LinearLR

import rllib_ckpt as rc
from tests.configs import STACKS, brief, learner_of, same, weights_of
from tests.scenarios.test_self_play import add_rival
from tests.verification.verdicts import assert_green


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.25)


def scripted(layer):
    return torch.jit.script(nn.Sequential(layer, nn.Dropout(0.1)))


class Aliasing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.alias = layer, layer.weight.data
        self.mask = nn.Parameter(torch.tensor([0.0, -torch.inf]), requires_grad=False)

    def forward(self, obs):
        return self.layer(obs) + obs @ self.alias.T * self.mask.exp()


PARTS = {
    "spectral_norm": parametrizations.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "orthogonal": parametrizations.orthogonal,
    "hooked spectral_norm": nn.utils.spectral_norm,
    "hooked weight_norm": nn.utils.weight_norm,
    "pruned": pruned,
    "scripted": scripted,
    "traced": lambda layer: torch.jit.trace(layer, torch.ones(1, 4)),
    "aliased": Aliasing,
}


def part(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PARTS[name](nn.Linear(4, 2))


class Module(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.pi, self.vf = part(self.model_config["part"]), nn.Linear(4, 1)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.pi(batch["obs"].float())}

    def compute_values(self, batch, embeddings=None):
        return self.vf(batch["obs"].float()).squeeze(-1)


class Model(TorchModelV2, nn.Module):
    def __init__(self, *args, name):
        TorchModelV2.__init__(self, *args, name="model")
        nn.Module.__init__(self)
        self.pi, self.vf = part(name), nn.Linear(4, 1)

    def forward(self, input_dict, state, seq_lens):
        self._value_out = self.vf(input_dict["obs"].float()).squeeze(-1)
        return self.pi(input_dict["obs"].float()), state

    def value_function(self):
        return self._value_out


def with_part(stack, name):
    if stack == "new":
        return brief().rl_module(rl_module_spec=RLModuleSpec(Module), model_config={"part": name})

    class Named(Model):
        def __init__(self, *args):
            super().__init__(*args[:4], name=name)

    return brief("PPO", "old").training(model={"custom_model": Named})


@pytest.mark.parametrize(
    "stack, name", [*(("new", n) for n in PARTS), ("old", "spectral_norm"), ("old", "scripted")]
)
def test_torchs_special_layers_are_green(build, stack, name, tmp_path):
    ends = []
    for every in (0, 1):
        algorithm = build(with_part(stack, name), 1, verify_every=every)
        result = algorithm.train()
        ends.append(weights_of(algorithm))
    assert_green(result)
    assert same(*ends) and not result["checkpoint_check"]["notes"]
    algorithm.save(tmp_path)
    assert "probe of default_policy" in rc.verify(tmp_path, trusted=True).checked


@pytest.mark.parametrize("name", ["orthogonal", "scripted"])
def test_a_lost_weight_in_such_a_layer_is_still_found(build, name):
    class Dropping(rc.LearnerMixin, PPOTorchLearner):
        def set_state(self, state):
            super().set_state({key: value for key, value in state.items() if key != "rl_module"})

    report = rc.verify(build(with_part("new", name).training(learner_class=Dropping), 1))
    assert report.differences[0].path.startswith("learner/rl_module/default_policy/pi.")


class HalfObservations(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in self.single_agent_episode_iterator(episodes):
            half = episode.get_observations(-1).astype(np.float16)
            self.add_batch_item(batch, "obs", half, episode)
        return batch


def test_what_on_algorithm_init_did_is_in_the_twin(build):
    def halve(*, algorithm, **kwargs):
        algorithm.env_runner.module.half()

    config = brief().env_runners(env_to_module_connector=lambda *_: HalfObservations())
    assert_green(build(config.callbacks(on_algorithm_init=halve), verify_every=1).train())


@pytest.mark.parametrize("stack", STACKS)
def test_what_a_subclass_did_at_the_end_of_its_init_is_in_the_twin(build, stack):
    class Finishing(PPO):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            if stack == "new":
                networks = self.get_module(), learner_of(self).module["default_policy"]
            else:
                networks = [self.get_policy().model]
            for network in networks:
                network.pi.register_forward_hook(lambda _, __, logits: logits.clamp(-0.1, 0.1))

    (config := with_part(stack, "pruned")).algo_class = Finishing
    assert_green(build(config, verify_every=1).train())


class Drawing(nn.Module):
    def __init__(self, layer, draw):
        super().__init__()
        self.layer, self.gain = layer, DRAWS[draw](self)

    def forward(self, obs):
        return self.layer(obs) * torch.as_tensor(self.gain, dtype=torch.float32).mean()

    def number(self):
        return random.uniform(1, 2)

    def integers(self):
        return torch.randint(1, 10**6, (2,)) // 10**3

    def unseeded(self):
        return np.random.default_rng().random()


DRAWS = {"number": Drawing.number, "integers": Drawing.integers, "unseeded": Drawing.unseeded}


@pytest.mark.parametrize(
    "stack, draw, seed, ok",
    [
        ("new", "integers", None, False),
        ("old", "number", None, False),
        ("new", "unseeded", 1, False),
        ("new", "number", 1, True),
    ],
)
def test_a_networks_unsaved_draw_is_found_if_a_new_build_draws_another(
    build, stack, draw, seed, ok, monkeypatch
):
    monkeypatch.setitem(PARTS, draw, lambda layer: Drawing(layer, draw))
    report = rc.verify(build(with_part(stack, draw).update_from_dict({"seed": seed}), 1))
    assert report.ok == ok and report.complete, report
    assert ok or report.differences[0].path.endswith("pi.gain")


class Projecting(PPOTorchLearner):
    def build(self):
        super().build()
        self.scale, self.unused = torch.tensor([2.4, 3.0, 0.21, 3.5]), torch.randn(4)
        self.projection = torch.randn(4)

    def compute_loss_for_module(self, *, batch, **kwargs):
        weight = (batch["obs"] / self.scale @ self.projection).exp().mean()
        return super().compute_loss_for_module(batch=batch, **kwargs) * weight


class SavingItsProjection(Projecting):
    def get_state(self, *args, **kwargs):
        return {**super().get_state(*args, **kwargs), "projection": self.projection}

    def set_state(self, state):
        super().set_state(state)
        self.projection = state.get("projection", self.projection)


def test_an_unsaved_random_draw_is_never_green_without_a_seed(build):
    torch.manual_seed(0)  # one draw of four numbers in twelve is in order, and passes for a grid
    report = rc.verify(build(brief(seed=None).training(learner_class=Projecting), 1))
    assert report.ok and not report.complete and "learner/projection" in report.skipped[0]
    assert "scale" not in report.skipped[0]
    for seed, cls in ((1, Projecting), (None, SavingItsProjection)):
        report = rc.verify(build(brief(seed=seed).training(learner_class=cls), 1))
        assert report.ok and report.complete, report


@pytest.mark.parametrize("stack", STACKS)
def test_a_stock_league_whose_build_we_never_saw(build, stack):
    algorithm = build(brief("PPO", stack, "multi", kl_coeff=0.0, use_kl_loss=False), 1, stock=True)
    add_rival(algorithm)
    report = rc.verify(algorithm)
    assert report.complete and "update" in report.checked, report


def test_an_untrained_dreamers_nan_is_no_damage(build, tmp_path, said):
    (algorithm := build(brief("DreamerV3"))).save(tmp_path)
    assert rc.verify(algorithm).ok and rc.verify(tmp_path).ok and said() == []


class Unset(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.scale = layer, nn.Parameter(torch.ones(2), requires_grad=False)
        self.best = nn.Parameter(torch.tensor([0.0, torch.nan]), requires_grad=False)

    def forward(self, obs):
        return self.layer(obs)


@pytest.mark.parametrize("stack", STACKS)
def test_a_fixed_parameter_may_hold_nan_only_if_it_was_built_so(build, stack, monkeypatch):
    monkeypatch.setitem(PARTS, "unset", Unset)
    assert_green((algorithm := build(with_part(stack, "unset"), verify_every=1)).train())
    owner = learner_of(algorithm)
    (owner.model if stack == "old" else owner.module["default_policy"]).pi.scale[0] = torch.nan
    assert [each.path for each in rc.verify(algorithm).differences] == ["default_policy/pi.scale"]


@pytest.mark.parametrize("stack", STACKS)
def test_a_result_may_hold_a_number_that_no_float_can(build, stack, tmp_path):
    class Counting(RLlibCallback):
        def on_train_result(self, *, result, **kwargs):
            result.update(states=2**1024, debt=-(2**1024))

    algorithm = build(brief("PPO", stack).callbacks(Counting), verify_every=1)
    (result,) = rc.Run(tmp_path, every=1).train(algorithm, 1)
    assert_green(result)
    assert rc.verify(tmp_path).ok


@pytest.mark.parametrize("lr", [3e-3, 1e-3])
def test_a_scheduler_keeps_its_own_base_unless_the_lr_has_changed(build, lr, tmp_path):
    def config(lr):
        cyclic = partial(CyclicLR, base_lr=1e-5, max_lr=1e-2, step_size_up=5, cycle_momentum=False)
        return brief(lr=lr).experimental(_torch_lr_scheduler_classes=[LinearLR, cyclic])

    def bases(algorithm):
        (schedulers,) = learner_of(algorithm)._lr_schedulers["default_policy"].values()
        return [each.base_lrs[0] for each in schedulers]

    assert_green((saved := build(config(3e-3), verify_every=1)).train())
    saved.save(tmp_path)
    (restored := build(config(lr))).restore(tmp_path)
    assert bases(restored) == (bases(saved) if lr == 3e-3 else [lr, bases(saved)[1]])
