"""Mistakes that users make, each in a class of its own."""

import numpy as np
import torch
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.connectors.connector_v2 import ConnectorV2

import rllib_ckpt as rc


class AnnealedModule(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.temperature = 1.0
        self.calls = 0

    def _forward_train(self, batch, **kwargs):
        self.temperature *= 0.9
        self.calls += 1
        out = super()._forward_train(batch, **kwargs)
        return {**out, "action_dist_inputs": out["action_dist_inputs"] / self.temperature}


class VolatileBufferModule(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.register_buffer("centre", torch.zeros(4), persistent=False)

    def _forward(self, batch, **kwargs):
        self.centre += 0.01 * (batch["obs"].mean(0) - self.centre)
        return super()._forward({**batch, "obs": batch["obs"] - self.centre}, **kwargs)


class Centre(ConnectorV2):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.mean = np.zeros(4, np.float32)

    def __call__(self, *, episodes, batch, **kwargs):
        for episode in episodes:
            obs = episode.get_observations(-1)
            self.mean = 0.9 * self.mean + 0.1 * obs
            episode.set_observations(at_indices=-1, new_data=obs - self.mean)
        return batch


class RewardScale(ConnectorV2):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale = 1.0

    def __call__(self, *, episodes, batch, **kwargs):
        self.scale *= 0.5
        for episode in episodes:
            episode.rewards.data = episode.rewards.data * self.scale
        return batch


class PenaltyLearner(PPOTorchLearner):
    def build(self):
        super().build()
        self.penalty = 1.0
        self.updates = 0

    def compute_loss_for_module(self, **kwargs):
        size = kwargs["fwd_out"]["action_dist_inputs"].square().mean()
        return super().compute_loss_for_module(**kwargs) + self.penalty * size

    def after_gradient_based_update(self, **kwargs):
        super().after_gradient_based_update(**kwargs)
        self.penalty *= 0.5
        self.updates += 1


class Warming(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 1e-3 * self.steps
        return super().step()


class WarmingLearner(PPOTorchLearner):
    def configure_optimizers_for_module(self, module_id, config=None):
        params = self.get_parameters(self.module[module_id])
        self.register_optimizer(module_id=module_id, optimizer=Warming(params), params=params)


class ForgetfulLearner(rc.LearnerMixin, PPOTorchLearner):
    def set_state(self, state):
        super().set_state({key: value for key, value in state.items() if key != "optimizer"})


class RoundingPolicy(rc.PolicyMixin, PPOTorchPolicy):
    def get_state(self):
        state = super().get_state()
        state["weights"] = {key: value.round(4) for key, value in state["weights"].items()}
        return state


class NoneToZeroPolicy(rc.PolicyMixin, PPOTorchPolicy):
    """The workaround that people shared."""

    def set_state(self, state):
        super().set_state(state)
        self._optimizers[0].param_groups[0]["foreach"] = 0


class NoFilterPolicy(rc.PolicyMixin, PPOTorchPolicy):
    def restore_connectors(self, state):
        pass


class PenaltyPolicy(PPOTorchPolicy):
    penalty = 1.0

    def loss(self, model, dist_class, train_batch):
        return super().loss(model, dist_class, train_batch) * self.penalty

    def update_kl(self, kl):
        self.penalty *= 0.5
        return super().update_kl(kl)


class AmnesicPPO(rc.PPO):
    def load_checkpoint(self, checkpoint_dir):
        pass


class UnpicklablePPO(rc.PPO):
    def get_state(self, *args, **kwargs):
        return {**super().get_state(*args, **kwargs), "feed": (step for step in range(3))}
