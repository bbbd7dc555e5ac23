"""Putting the mixins and the check into a config, for `enable` and `load_algorithm`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from ray.tune.registry import get_trainable_cls

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.classes import fitted
from rllib_ckpt.rllib.configs import fit, keep_fitted
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ray_types import AlgorithmConfig
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.verification.callback import VerifyCallback

Config = TypeVar("Config", bound=AlgorithmConfig)


def enable_with(config: Config, given: Mapping[str, Any]) -> Config:
    """Does what `enable` does, with its options in a dict, where None means not given."""
    if not isinstance(config, AlgorithmConfig):
        raise UsageError(f"enable takes an AlgorithmConfig, not {type(config).__name__}.")
    if config.algo_class is None:
        raise UsageError("The config has no algo_class. Start from one such as PPOConfig().")
    given = {name: value for name, value in given.items() if value is not None}
    options = dataclasses.replace(options_of(config), callback=VerifyCallback, **given)
    if config._is_frozen:  # that of a built Algorithm, which must not change under it
        config = config.copy(copy_frozen=False)
    config[KEY] = dict(vars(options))
    fit(config)
    keep_fitted(config)
    named = isinstance(config.algo_class, str)
    config.algo_class = fitted(get_trainable_cls(config.algo_class) if named else config.algo_class)
    return config
