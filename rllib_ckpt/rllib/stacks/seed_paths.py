"""The new stack's `load_state_path`, from which a run took its first weights.

RLlib reads that path at every build. A checkpoint holds every weight, and outlives the path.
"""

import copy
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

_FIELDS = ("load_state_path", "modules_to_load")
# The settings that hold specs. A dict of overrides may use either name.
_HOLDERS = ("_rl_module_spec", "rl_module_spec", "evaluation_config")


def removed(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of a config's state whose specs load nothing. The given specs stay as they are."""
    return {key: _without(value) if key in _HOLDERS else value for key, value in config.items()}


def is_only_difference(then: object, now: object) -> bool:
    """Of two settings as `settings.describe` gives them."""
    return _described_without(then) == _described_without(now)


def _without(value: Any) -> Any:
    if isinstance(value, dict):
        return removed(value)
    if not isinstance(value, AlgorithmConfig | RLModuleSpec | MultiRLModuleSpec):
        return value
    value = copy.copy(value)
    fields = vars(value)
    fields.update(removed(fields))
    for name in fields.keys() & _FIELDS:
        fields[name] = None
    if isinstance(specs := fields.get("rl_module_specs"), dict):
        fields["rl_module_specs"] = {module_id: _without(each) for module_id, each in specs.items()}
    return value


def _described_without(value: object) -> object:
    if not isinstance(value, dict):
        return value
    return {key: _described_without(item) for key, item in value.items() if key not in _FIELDS}
