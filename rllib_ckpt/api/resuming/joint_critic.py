"""The new stack's SAC critic as earlier releases built it. Checkpoints refer to it by name."""

from typing import Any

import torch
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.configs import MLPEncoderConfig
from ray.rllib.core.models.torch.encoder import TorchMLPEncoder

from rllib_ckpt.reading.view import Module


class JointEncoder(TorchMLPEncoder):
    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> Any:
        joined = torch.cat((inputs[Columns.OBS], inputs[Columns.ACTIONS]), dim=-1)
        return super()._forward({Columns.OBS: joined}, **kwargs)


class JointCriticCatalog(SACCatalog):
    """One MLP over observation and action, where today's catalog has one for each."""

    def _build_qf_encoder_continuous(self, framework: str) -> Any:
        model = self._model_config_dict
        config = MLPEncoderConfig(
            input_dims=(self.observation_space.shape[0] + self.action_space.shape[0],),
            hidden_layer_dims=model["fcnet_hiddens"][:-1],
            hidden_layer_activation=model["fcnet_activation"],
            output_layer_dim=self.latent_dims[0],
            output_layer_activation=model["fcnet_activation"],
        )
        return JointEncoder(config)


def has_joint_critic(module: Module) -> bool:
    is_split_today = hasattr(SACCatalog, "_build_qf_encoder_continuous")
    is_continuous = hasattr(module.action_space, "low")
    return is_split_today and is_continuous and "qf_encoder.net.mlp.0.weight" in module.weights
