"""What the old API stack has, and the new stack's default modules and connectors do not."""

from typing import Any

import numpy as np
import tree
from gymnasium import spaces

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases.view import Checkpoint, Module
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.old_networks import is_preprocessed
from rllib_ckpt.transfer.loading.states import OLD_CONNECTORS
from rllib_ckpt.transfer.migrating.translating import OFFLINE

ALGORITHMS = ("PPO", "APPO", "IMPALA", "DQN", "SAC", "BC", "MARWIL")
KEEP_THE_WEIGHTS = (
    "To keep its weights, build a new-stack algorithm and call "
    "`rllib_ckpt.warm_start(algorithm, path)`."
)
# By the setting that turns it on.
_IN_MODEL = {
    "custom_model": "a custom ModelV2",
    "custom_action_dist": "a custom action distribution",
    "custom_preprocessor": "a custom preprocessor",
    "use_attention": "an attention net",
}
_IN_LSTM = {
    "lstm_use_prev_action": "an LSTM that takes the previous action",
    "lstm_use_prev_reward": "an LSTM that takes the previous reward",
}
_IN_CONFIG = {
    "noisy": "noisy layers",
    "observation_fn": "an observation function",
    "_use_beta_distribution": "a Beta distribution",
}
_ATARI_SHAPES = ((128,), (210, 160, 3))  # by which the old stack rescales any observation


class NoCounterpart(CheckpointError):
    """The old-stack policy cannot be expressed on the new stack."""


def refusal(subject: str, what: str) -> NoCounterpart:
    return NoCounterpart(
        f"{subject} has {what}, for which the new API stack has no counterpart. {KEEP_THE_WEIGHTS}"
    )


def check(checkpoint: Checkpoint) -> None:
    """By the settings alone, so that no code is needed to be told."""
    if checkpoint.algorithm not in ALGORITHMS:
        raise NoCounterpart(
            f"{checkpoint.folder} is of {checkpoint.algorithm or 'an unknown algorithm'}, and only "
            f"{', '.join(ALGORITHMS)} move to the new API stack. {KEEP_THE_WEIGHTS}"
        )
    for policy_id, module in checkpoint.modules.items():
        found = [*_in_settings(module.config), *_in_algorithm(checkpoint, module)]
        found += _in_observations(module)
        if found and module.weights:
            raise refusal(f"Policy {policy_id}", found[0])


def _in_settings(config: dict[str, Any]) -> list[str]:
    found = [f"{what} ({key})" for key, what in _IN_CONFIG.items() if config.get(key)]
    for name in ("model", "policy_model_config", "q_model_config"):
        model = fields_of(config.get(name))
        table = _IN_MODEL | (_IN_LSTM if model.get("use_lstm") else {})
        found += [f"{what} ({name}.{key})" for key, what in table.items() if model.get(key)]
    return found


def _in_algorithm(checkpoint: Checkpoint, module: Module) -> list[str]:
    config = module.config
    if checkpoint.algorithm == "DQN" and config.get("dueling", True):
        if config.get("num_atoms", 1) > 1:
            return ["a dueling head that is also distributional (num_atoms)"]
        if not config.get("hiddens", True):
            return ["a dueling head without layers (hiddens=[])"]
    if checkpoint.algorithm in OFFLINE and module.filter:
        return ["an observation filter in offline training"]
    if _holds_integers(module.action_space):
        return ["actions in a Box of integers"]
    is_continuous = isinstance(module.action_space, spaces.Box)
    if checkpoint.algorithm == "SAC" and is_continuous and not config.get("normalize_actions", 1):
        return ["actions that are not squashed (normalize_actions=False)"]
    if checkpoint.algorithm == "SAC" and not is_continuous and not config.get("twin_q", True):
        return ["discrete actions and a single critic (twin_q=False)"]
    return []


def _in_observations(module: Module) -> list[str]:
    found = [f"the connector {c}" for c in module.connectors if c not in OLD_CONNECTORS]
    if not isinstance(module.observation_space, spaces.Space):
        return found
    if module.filter and _holds_integers(module.observation_space):
        found.append("an observation filter whose output is rounded to the integers of its Box")
    for leaf in tree.flatten(ops.leaves(module.observation_space)):
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) and leaf.start.any():
            found.append(f"observations of {leaf}, which do not start at 0")
        if leaf.shape in _ATARI_SHAPES and is_preprocessed(module):
            found.append(f"the Atari preprocessor for observations of shape {leaf.shape}")
    return found


def _holds_integers(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.integer)
