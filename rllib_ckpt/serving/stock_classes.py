"""From the names in a checkpoint to RLlib's own classes, and a refusal of all others."""

import importlib
import re
from typing import Any

import torch
from gymnasium import spaces
from ray.rllib.utils.spaces.repeated import Repeated
from ray.rllib.utils.spaces.simplex import Simplex

from rllib_ckpt import credentials
from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files.records import Record, name_of, short_name
from rllib_ckpt.reading.releases.view import Checkpoint, is_space, to_space
from rllib_ckpt.rllib.migrated import FloatObservations
from rllib_ckpt.rllib.sac_catalogs import JointCriticCatalog, OldStackSACCatalog
from rllib_ckpt.state.origins import origin

# Where each class is today, below `ray.rllib`. They have moved and been renamed between releases.
_CONNECTORS = {
    "common": """AddObservationsFromEpisodesToBatch AddStatesFromEpisodesToBatch
        AddTimeDimToBatchAndZeroPad AgentToModuleMapping BatchIndividualItems
        FrameStacking ModuleToAgentUnmapping NumpyToTensor TensorToNumpy""",
    "env_to_module": "MeanStdFilter WriteObservationsToEpisodes",
    "module_to_env": """GetActions ListifyDataForVectorEnv NormalizeAndClipActions
        RemoveSingleTsTimeRankFromBatch""",
}
_HOMES = {
    name: f"connectors.{folder}.{re.sub('(?<=.)(?=[A-Z])', '_', name).lower()}"
    for folder, names in _CONNECTORS.items()
    for name in names.split()
}
_HOMES |= {
    "FlattenObservations": "connectors.env_to_module",
    "PrevActionsPrevRewards": "connectors.env_to_module.prev_actions_prev_rewards",
    "UnBatchToIndividualItems": "connectors.module_to_env.unbatch_to_individual_items",
    "AddIsFirstsToBatch": "algorithms.dreamerv3.utils.add_is_firsts_to_batch",
    "DreamerV3TorchRLModule": "algorithms.dreamerv3.torch.dreamerv3_torch_rl_module",
    "MultiRLModule": "core.rl_module.multi_rl_module",
    "Catalog": "core.models.catalog",
}
_RENAMED = {
    "_FrameStacking": "FrameStacking",
    "MultiAgentRLModule": "MultiRLModule",
    "DQNRainbowTorchRLModule": "DefaultDQNTorchRLModule",
    "DQNRainbowCatalog": "DQNCatalog",
    "MARWILTorchRLModule": "DefaultPPOTorchRLModule",
    "MARWILCatalog": "PPOCatalog",
}
for _name in ("PPO", "APPO", "DQN", "SAC", "CQL", "IQL", "TQC", "BC"):
    _RENAMED[f"{_name}TorchRLModule"] = f"Default{_name}TorchRLModule"
    _HOMES[f"Default{_name}TorchRLModule"] = (
        f"algorithms.{_name}.torch.default_{_name}_torch_rl_module".lower()
    )
for _name in ("PPO", "DQN", "SAC", "TQC", "BC", "DreamerV3"):
    _HOMES[f"{_name}Catalog"] = f"algorithms.{_name}.{_name}_catalog".lower()

# Classes among RLlib's examples that need no trust, by their module below `ray.rllib.examples`.
# Each was read: importing and building it runs no script, and opens no file or connection.
_VETTED_EXAMPLES = {
    "RandomRLModule": "rl_modules.classes.random_rlm",
    "AlwaysSameHeuristicRLM": "rl_modules.classes.rock_paper_scissors_heuristic_rlm",
    "BeatLastHeuristicRLM": "rl_modules.classes.rock_paper_scissors_heuristic_rlm",
    "ActionMaskingTorchRLModule": "rl_modules.classes.action_masking_rlm",
    "LSTMContainingRLModule": "rl_modules.classes.lstm_containing_rlm",
    "TinyAtariCNN": "rl_modules.classes.tiny_atari_cnn_rlm",
    "VPGTorchRLModule": "rl_modules.classes.vpg_torch_rlm",
    "RandomPolicy": "_old_api_stack.policy.random_policy",
    "TorchActionMaskModel": "_old_api_stack.models.action_mask_model",
}
_EXAMPLES = "ray.rllib.examples."
# Ours, which `load_algorithm` gives a run of an earlier release or of the old stack.
_OURS = {cls.__name__: cls for cls in (JointCriticCatalog, OldStackSACCatalog, FloatObservations)}

_TORCH = re.compile(r"torch\.nn\.(modules\.activation\.[A-Z]\w+|init\.[a-z_]+_)")


class NeedsTrust(UsageError):
    """The policy cannot be rebuilt without the user's own code."""


def builtin(name: str) -> Any:
    """Returns RLlib's class of that name, from whichever release, or None."""
    name = _RENAMED.get(name, name)
    if name not in _HOMES:
        return None
    return getattr(importlib.import_module(f"ray.rllib.{_HOMES[name]}"), name)


def is_rllibs(code: object) -> bool:
    """Tells whether a class or function, its record or its name is RLlib's own.

    RLlib's examples are scripts, and count as the user's.
    """
    return origin(code if isinstance(code, str) else name_of(code)) == "ray"


def vetted_example(name: str) -> Any:
    """Returns the installed Ray's class for a full name from any release, or None.

    The module comes from our table, and never from the name.
    """
    short = name.rpartition(".")[2]
    if not name.startswith(_EXAMPLES) or short not in _VETTED_EXAMPLES:
        return None
    return getattr(importlib.import_module(_EXAMPLES + _VETTED_EXAMPLES[short]), short)


def real(value: Any, role: str, checkpoint: Checkpoint) -> Any:
    """Returns `value` with RLlib's classes, torch's activations and spaces for their records."""
    if type(value) is dict:
        return {key: real(item, f"{role}.{key}", checkpoint) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(real(item, role, checkpoint) for item in value)
    if isinstance(value, str) and checkpoint.folder.trusted:  # or it could ask for any variable
        return credentials.refilled(value)[0]
    value = to_space(value) if is_space(value) else value
    if not isinstance(value, Record):
        return value
    found = _named(value) if value.is_reference else _instance(value, role, checkpoint)
    if found is None:
        raise refusal(value.name, role, checkpoint)
    return found


def _named(record: Record) -> Any:
    """Returns the class or function that a record names, if it needs no trust."""
    name, whose = short_name(record), origin(record.name)
    if whose == "ray":
        return builtin(name) if record.name.startswith("ray.rllib.") else None
    if whose == "example":
        # Not a Policy, which would import the callbacks that its arguments name.
        return None if name.endswith("Policy") else vetted_example(record.name)
    if whose == "ours":
        return _OURS.get(name)
    if _TORCH.fullmatch(record.name):
        return getattr(torch.nn.init if ".init." in record.name else torch.nn, name, None)
    return None


def _instance(record: Record, role: str, checkpoint: Checkpoint) -> Any:
    """Returns RLlib's model config as a dict, or a space that the reader does not know."""
    if record.args is None or not record.name.startswith(("ray.rllib.", "gymnasium.spaces.")):
        return None
    kind, fields = short_name(record), record.fields
    if kind == "DefaultModelConfig":
        return real(fields, role, checkpoint)
    if kind == "Simplex":
        return Simplex(tuple(fields.get("shape") or fields["_shape"]), dtype=fields["dtype"])
    if kind == "Repeated":
        return Repeated(real(to_space(fields["child_space"]), role, checkpoint), fields["max_len"])
    if kind == "Tuple":
        return spaces.Tuple(real(fields["spaces"], role, checkpoint))
    if kind == "Dict":
        return spaces.Dict(real(list(fields["spaces"].items()), role, checkpoint))
    return None


def refusal(name: str, role: str, checkpoint: Checkpoint, advice: str = "") -> CheckpointError:
    """Returns the error that says why the code called `name` is not at hand, and what to do."""
    folder = checkpoint.folder
    if not folder.trusted:
        return NeedsTrust(
            f"{folder} uses {name} as its {role}, which is not built into RLlib. If "
            "you trust the checkpoint, pass trusted=True (--trusted on the command line), "
            "which imports and runs the code that it names."
        )
    missing = folder.findings.missing
    why = missing.get(name) or "; ".join(list(dict.fromkeys(missing.values()))[:3]) or "not found"
    return CheckpointError(
        f"{folder} uses {name} as its {role}, which cannot be rebuilt here ({why}). "
        f"Make it importable under that name{advice}."
    )
