"""Putting our classes into a config, and taking the paths of its first weights out of it."""

import copy
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import force_list
from typing_extensions import Self

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.classes import combined
from rllib_ckpt.rllib.options import is_among, options_of
from rllib_ckpt.rllib.ordering import sorted_dict
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import RLlibCallback
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.storage.files import NO_MSGPACK

# From these a new-stack run took its first weights. RLlib reads the path at every build, while a
# checkpoint holds every weight and outlives the path.
_SEED_FIELDS = ("load_state_path", "modules_to_load")
# The settings that hold specs. A dict of overrides may use either name.
_SPEC_HOLDERS = ("_rl_module_spec", "rl_module_spec", "evaluation_config")


def fit(config: AlgorithmConfig) -> None:
    """Puts our classes into a config: in `enable`, and again when it is handed on or built."""
    if config.framework_str != "torch":
        raise UsageError(
            f"rllib_ckpt supports torch only, and this config's framework is "
            f"{config.framework_str!r}. TensorFlow is not supported: use config.framework('torch')."
        )
    if config._use_msgpack_checkpoints:
        raise UsageError(f"_use_msgpack_checkpoints: {NO_MSGPACK}")
    if isinstance(mode := config.gym_env_vectorize_mode, str):
        config["gym_env_vectorize_mode"] = versions.vectorize_mode(mode)
    if versions.RAY < (2, 53):  # the config may come from a later release's checkpoint
        vars(config).pop(versions.METRIC_CLASSES, None)
    options, stack = options_of(config), stack_of(config)
    if ours := options.callback:
        callbacks = force_list(config.callbacks_class)
        if not is_among(ours, callbacks):
            callbacks = [ours, *(each for each in callbacks if each is not RLlibCallback)]
        joined = callbacks[0] if len(callbacks) == 1 else stack.join_callbacks(ours, callbacks)
        config["callbacks_class"] = joined
    if options.exact_resume and isinstance(config.policies, dict):
        config["policies"] = sorted_dict(config.policies)  # they may have been given as a set
    stack.fit(config)


class Unsaved(AlgorithmConfig):
    """A mixin for a live config. No state, dict or pickle of the config names the subclass."""

    def to_dict(self) -> dict[str, Any]:
        return self._ckpt_plain().to_dict()

    def get_state(self) -> dict[str, Any]:
        return self._ckpt_plain().get_state()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        plain = self._ckpt_plain()
        return type(plain), (), vars(plain)

    def _ckpt_plain(self) -> AlgorithmConfig:
        """Returns a shallow copy, of the config's own class."""
        plain = object.__new__(next(c for c in type(self).__mro__ if not issubclass(c, Unsaved)))
        vars(plain).update(vars(self))
        return plain


class _Enabled(Unsaved):
    """A config that has our classes in it when it is handed on, whatever was set after `enable`.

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


def without_seed_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a config's state whose specs load nothing. The given specs stay."""
    return {
        key: _without(value) if key in _SPEC_HOLDERS else value for key, value in config.items()
    }


def _without(value: Any) -> Any:
    if isinstance(value, dict):
        return without_seed_paths(value)
    if not isinstance(value, AlgorithmConfig | RLModuleSpec | MultiRLModuleSpec):
        return value
    value = copy.copy(value)
    fields = vars(value)
    fields.update(without_seed_paths(fields))
    for name in fields.keys() & _SEED_FIELDS:
        fields[name] = None
    if isinstance(specs := fields.get("rl_module_specs"), dict):
        fields["rl_module_specs"] = {module_id: _without(each) for module_id, each in specs.items()}
    return value


def seedless(described: object) -> object:
    """Returns a setting as `settings.describe` gives it, but without the seed paths."""
    if not isinstance(described, dict):
        return described
    return {key: seedless(item) for key, item in described.items() if key not in _SEED_FIELDS}
