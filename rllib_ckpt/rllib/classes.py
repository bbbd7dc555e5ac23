"""The one factory that adds a mixin to a class.

The result keeps its base's name. Those of stock classes can be imported from this module by
that name, so that checkpoints refer to them and embed no code.
"""

import importlib
import re
from typing import Any

from ray.rllib.algorithms.registry import get_policy_class

from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.state import origins

_MIXINS = {
    "Algorithm": ("algorithm", "AlgorithmMixin"),
    "Learner": ("learner", "LearnerMixin"),
    "TorchPolicy": ("policy", "PolicyMixin"),
    "TorchPolicyV2": ("policy", "PolicyMixin"),
    "RolloutWorker": ("worker", "WorkerMixin"),
}
_made: dict[tuple[type, ...], type] = {}


def fitted(base: type) -> Any:
    """Returns `base` with the mixin for its kind. Another class, as a scripted Policy, stays."""
    mixin = mixin_for(base)
    if mixin is None or issubclass(base, mixin):
        return base
    if issubclass(base, Algorithm) and not origins.is_stock(base):
        # The user's `save_checkpoint` comes first, and its `super()` is ours.
        stock = next(c for c in base.__mro__ if origins.is_stock(c) and issubclass(c, Algorithm))
        return combined(base.__name__, base, fitted(stock))
    return combined(base.__name__, mixin, base)


def combined(name: str, *bases: type) -> Any:
    if bases not in _made:
        text = bases[-1].__doc__ or bases[0].__doc__
        _made[bases] = type(name, bases, {"__module__": __name__, "__doc__": text})
    return _made[bases]


def mixin_for(base: type) -> Any:
    """Returns the mixin for that kind of class, or None. The mixins import this module."""
    for cls in base.__mro__:
        if cls.__name__ in _MIXINS and origins.is_stock(cls):
            module, name = _MIXINS[cls.__name__]
            return getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return None


def behind_mixin(obj: object) -> Any:
    """Returns what `super()` gives in a method of the object's mixin."""
    return super(mixin_for(type(obj)), obj)


def __getattr__(name: str) -> Any:
    if name.endswith("TorchPolicy"):
        base = get_policy_class(name)
    elif name == "RolloutWorker":
        base = _stock("evaluation.rollout_worker", name)
    elif match := re.fullmatch(r"(\w+)TorchLearner", name):
        base = _stock("algorithms.{0}.torch.{0}_torch_learner".format(match[1].lower()), name)
    else:
        base = _stock("algorithms.{0}.{0}".format(name.lower()), name) if name.isalnum() else None
    if base is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return fitted(base)


def _stock(module: str, name: str) -> type | None:
    try:
        return getattr(importlib.import_module(f"ray.rllib.{module}"), name, None)
    except ModuleNotFoundError:
        return None
