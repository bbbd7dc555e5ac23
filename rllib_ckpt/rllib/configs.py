"""Subclasses that a live config is given. No state, dict or pickle of the config names them."""

import copy
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from typing_extensions import Self

from rllib_ckpt.rllib.classes import combined
from rllib_ckpt.rllib.options import fit


class Unsaved(AlgorithmConfig):
    """Goes before a config's own class, which is the one that leaves the object."""

    def to_dict(self) -> dict[str, Any]:
        return self._ckpt_plain().to_dict()

    def get_state(self) -> dict[str, Any]:
        return self._ckpt_plain().get_state()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        plain = self._ckpt_plain()
        return type(plain), (), vars(plain)

    def _ckpt_plain(self) -> AlgorithmConfig:
        """A shallow copy, of the config's own class."""
        plain = object.__new__(next(c for c in type(self).__mro__ if not issubclass(c, Unsaved)))
        vars(plain).update(vars(self))
        return plain


class _Enabled(Unsaved):
    """Has our classes in it when it is handed on, whatever was set after `enable`.

    Tune and a stock Algorithm take only its dict or its state, and know nothing of `algo_class`.
    """

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        memo[id(self)] = copied = object.__new__(type(self))
        copied.__dict__.update(copy.deepcopy(vars(self), memo))
        return copied

    def _ckpt_plain(self) -> AlgorithmConfig:
        fit(plain := super()._ckpt_plain())
        return plain


def keep_fitted(config: AlgorithmConfig) -> None:
    if not isinstance(config, _Enabled):
        config.__class__ = combined(type(config).__name__, _Enabled, type(config))
