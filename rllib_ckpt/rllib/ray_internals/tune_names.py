"""Tune's registry: the name that it gives one of our Algorithm classes, and the user's envs."""

from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.registry import ALGORITHMS
from ray.tune.registry import ENV_CREATOR, _global_registry

_SUFFIX = "_rllib_ckpt"


def registered_env(name: str) -> Callable[[Any], Any] | None:
    """What `tune.register_env` was given. Asking starts no cluster."""
    is_known = _global_registry.contains(ENV_CREATOR, name)
    return _global_registry.get(ENV_CREATOR, name) if is_known else None


class TuneName:
    """As a class's `_name`, which Tune prefers to `__name__`.

    Our `PPO` would otherwise replace stock's for everyone who asks the registry for "PPO".
    """

    def __get__(self, instance: object, owner: type) -> str:
        if instance is not None or owner.__name__ not in ALGORITHMS:
            raise AttributeError("_name")
        return _Suffixed(owner.__name__ + _SUFFIX)


class _Suffixed(str):
    def __ne__(self, other: object) -> bool:
        """`Tuner.restore` asks this, and experiments of release 0.1 hold the bare name."""
        return other not in (str(self), self.removesuffix(_SUFFIX))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)
