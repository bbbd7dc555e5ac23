"""SAC's networks as earlier releases and the old API stack built them.

Checkpoints refer to these by name. An export for stock RLlib carries them by value, so this module
imports nothing of ours.
"""

from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.algorithms.sac import sac_catalog
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.configs import MLPEncoderConfig, MLPHeadConfig
from ray.rllib.core.models.torch.encoder import TorchMLPEncoder

# Whether today's critic has one encoder for the observation and another for the action.
IS_SPLIT_TODAY = hasattr(SACCatalog, "_build_qf_encoder_continuous")


class JointEncoder(TorchMLPEncoder):
    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> Any:
        joined = torch.cat((inputs[Columns.OBS], inputs[Columns.ACTIONS]), dim=-1)
        return super()._forward({Columns.OBS: joined}, **kwargs)


class JointCriticCatalog(SACCatalog):
    """One MLP over observation and action, where today's catalog has one for each."""

    def _build_qf_encoder_continuous(self, framework: str) -> Any:
        model = self._model_config_dict
        size = self.observation_space.shape[0] + self.action_space.shape[0]
        return JointEncoder(_mlp(size, model["fcnet_hiddens"], model["fcnet_activation"]))


class SquashedGaussian(sac_catalog.TorchSquashedGaussian):
    """A Gaussian that also squashes the deterministic action. RLlib's squashes only samples."""

    def to_deterministic(self) -> Any:
        deterministic = super().to_deterministic()
        deterministic.loc = torch.tanh(self.loc)
        return deterministic


class OldStackSACCatalog(SACCatalog):
    """A joint critic with the layers of `critic_hiddens` and `critic_activation`."""

    def build_qf_encoder(self, framework: str) -> Any:
        model, size = self._model_config_dict, self.observation_space.shape[0]
        is_continuous = isinstance(self.action_space, spaces.Box)
        size += self.action_space.shape[0] if is_continuous else 0
        config = _mlp(size, model["critic_hiddens"], model["critic_activation"])
        # Before the split, it was the module that joined the two.
        return JointEncoder(config) if is_continuous and IS_SPLIT_TODAY else TorchMLPEncoder(config)

    def build_qf_head(self, framework: str) -> Any:
        config = MLPHeadConfig(
            input_dims=self._model_config_dict["critic_hiddens"][-1:],
            hidden_layer_dims=[],
            output_layer_dim=int(getattr(self.action_space, "n", 1)),
        )
        return config.build(framework=framework)

    def get_action_dist_cls(self, framework: str) -> Any:
        if isinstance(self.action_space, spaces.Box):
            return SquashedGaussian
        return super().get_action_dist_cls(framework)


def _mlp(inputs: int, hiddens: list[int], activation: str) -> MLPEncoderConfig:
    return MLPEncoderConfig(
        input_dims=(inputs,),
        hidden_layer_dims=hiddens[:-1],
        hidden_layer_activation=activation,
        output_layer_dim=hiddens[-1],
        output_layer_activation=activation,
    )
