"""Any RLlib checkpoint from Ray 1.4 on, as one `view.Checkpoint`. Imports no ray."""

import re
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.reading.files.records import Findings, fields_of, lineage
from rllib_ckpt.reading.releases import inference, new_stack, old_stack, settings
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.storage.names import CONSTRUCTOR, KEY
from rllib_ckpt.storage.reader import Source

# Each era's name, the files that tell it, and its reader. The first row that matches applies.
_ERAS = [
    ("component tree", r"(learner_group|env_runner)/.*", new_stack.read_tree),
    ("first Learner", r"learner/module_state/.*", new_stack.read_first_learner),
    ("policy folders", r"algorithm_state\.\w+|policies/.*", old_stack.read_folder),
    ("one policy", r"policy_state\.\w+", old_stack.read_policy),
    ("one module", r"module_state\.\w+", new_stack.read_module),
    ("single file", r".*", old_stack.read_single_file),
]
# RLlib's name for an algorithm, and how its classes have been named. Subclasses come first.
_ALGORITHMS = {
    "APPO": "(?<![A-Z])APPO|AsyncPPO",
    "PPO": "PPO",
    "IMPALA": "IMPALA|Impala|VTrace",
    **{name: name for name in ("CQL", "TQC", "IQL", "SAC", "R2D2", "DQN", "SimpleQ", "BC")},
    **{name: name for name in ("MARWIL", "DreamerV3", "A2C", "A3C", "TD3", "DDPG", "PG")},
}
# What SAC's two models lack in a whole config comes from RLlib's defaults, and not from SAC's.
_SAC_MODELS = ("policy_model_config", "q_model_config")
_PLAIN_MODEL = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "post_fcnet_activation": "relu",
}
_CONNECTOR = "_env_to_module_connector"


class NotRLlibs(UsageError):
    """The files are another library's."""


def read(
    source: Source,
    *,
    trusted: bool = False,
    config: dict[str, Any] | None = None,
    optimizers: bool = True,
    findings: Findings | None = None,
) -> Checkpoint:
    """The torch checkpoint in `source`. Some files are read on demand, so keep it open.

    Args:
        trusted: Whether to import the classes and run the code in the files. What cannot be
            rebuilt is still a `Record`, and `.folder.findings.missing` says why.
        config: Settings that take the place of the saved ones, by old or new names. They are no
            longer among `.assumed`.
        optimizers: False skips the file with the new stack's optimizer state.
        findings: Where to note what is found, and with which unpickler a trusted file is read.
    """
    source.check_unread(buffers=False)
    folder = Folder(source, trusted)
    folder.findings = findings or folder.findings
    # Since Ray 2.1, a pickle within a state is bytes that its owner expects back as such.
    folder.nested = not folder.first(r"algorithm_state\.\w+")
    checkpoint = describe(folder, config, optimizers)
    if checkpoint is None:
        raise NotRLlibs(f"{source} is no RLlib checkpoint. `rllib_ckpt.load` opens other files.")
    if checkpoint.framework != "torch":
        raise CheckpointError(
            f"{source} is a TensorFlow checkpoint (framework {checkpoint.framework}), "
            "and only torch is supported. `rllib_ckpt.load` gives its weights as arrays."
        )
    checkpoint.extras = schema.algorithm_extras(checkpoint.state.get(KEY))
    return checkpoint


def describe(
    folder: Folder, config: dict[str, Any] | None = None, optimizers: bool = True
) -> Checkpoint | None:
    """The view of `folder`, whatever its framework, or None if it is not RLlib's."""
    era = next(((name, read) for name, files, read in _ERAS if folder.first(files)), None)
    if era is None:
        return None
    name, read_era = era
    problem = f"{folder} is laid out like an RLlib checkpoint ({name}), but does not hold one"
    with explained(problem, "It may be damaged; `rllib_ckpt.load` shows what it holds."):
        if (checkpoint := read_era(folder)) is None:
            return None
        checkpoint.era = name
        if optimizers and checkpoint.stack == "new":
            new_stack.add_optimizers(checkpoint)
        _identify(checkpoint)
        _configure(checkpoint, settings.modernise(config))
    return checkpoint


def outline(folder: Folder) -> Checkpoint | None:
    """What the algorithm's own files tell, without any network. None before Ray 2.1."""
    if not folder.first(r"algorithm_state\.\w+"):
        return None
    with explained(f"{folder} is laid out like an RLlib checkpoint, but does not hold one"):
        checkpoint = (new_stack if CONSTRUCTOR in folder.names else old_stack).outline(folder)
        _identify(checkpoint)
    return checkpoint


def _names(cls: object) -> list[str]:
    return [cls] if isinstance(cls, str) else lineage(cls)


def _algorithm(names: list[str], suffix: str) -> tuple[str, str] | None:
    """RLlib's algorithm, and the letters of a variant of it: MAPPO is ("PPO", "MA").

    RLlib's own classes tell first, then the names that the user gave.
    """
    for name in sorted(names, key=lambda name: not name.startswith("ray.")):
        for algorithm, spellings in _ALGORITHMS.items():
            found = re.search(f"([A-Z]*?)({spellings}){suffix}$", name.rpartition(".")[2])
            if found and name != "abc.ABC":
                return algorithm, found[1]
    return None


def _identify(checkpoint: Checkpoint) -> None:
    folder, config = checkpoint.folder, checkpoint.config
    stated = folder.get(r"rllib_checkpoint\.json", r"metadata\.json")
    checkpoint.ray_version = stated.get("ray_version", checkpoint.ray_version)
    modules = [name for module in checkpoint.modules.values() for name in _names(module.cls)]
    saved = fields_of(checkpoint.state.get("config"))
    configs = _names(config.get("class")) + _names(saved.get("algo_class"))
    checkpoint.algorithm, checkpoint.variant = (
        _algorithm([n for n in _names(checkpoint.algorithm_class) if n.startswith("ray.")], "")
        or _algorithm([name for name in configs if name.startswith("ray.")], "(Config)?")
        or _algorithm(modules, r"(Rainbow)?(Torch|TF\d?|Tf)\w*(Policy|RLModule)\w*")
        or _algorithm(_names(checkpoint.algorithm_class), "")
        or (None, "")
    )
    checkpoint.framework = config.get("framework_str") or "torch"
    weights = [key for module in checkpoint.modules.values() for key in module.weights]
    if checkpoint.framework == "torch" and (
        any(re.search(r"(TF\d?|Tf)(Policy|RLModule)", name) for name in modules)
        or any(key.endswith(("/kernel", "/kernel:0")) for key in weights)
        or ("0" in weights and not config.get("framework_str"))  # a list, as a heuristic's may be
    ):
        checkpoint.framework = "tf"


def _configure(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    """Complete the config of the algorithm and of each policy."""
    checkpoint.saved_config = checkpoint.config
    if checkpoint.stack == "old":
        _complete_spaces(checkpoint, given)
    if checkpoint.stack == "old" and checkpoint.framework == "torch":
        checkpoint.algorithm = checkpoint.algorithm or _likely_algorithm(checkpoint)
        if not checkpoint.config:
            _infer(checkpoint, given)
        if old_stack.is_before_ray_1_5(checkpoint):
            checkpoint.config = inference.as_before_ray_1_5(checkpoint.algorithm, checkpoint.config)
    checkpoint.config = settings.merge(checkpoint.config, given)
    if checkpoint.stack == "new":
        is_unsaved = checkpoint.era == "first Learner" and checkpoint.config.get(_CONNECTOR)
        if is_unsaved and _CONNECTOR not in given:
            checkpoint.assumed.append("env_to_module_connector (its state was not saved)")
        return
    for module in checkpoint.modules.values():
        module.config = settings.merge(settings.merge(checkpoint.config, module.config), given)
    if checkpoint.era != "single file":
        for config in (checkpoint.config, *(each.config for each in checkpoint.modules.values())):
            for key in config.keys() & _SAC_MODELS:
                config[key] = _PLAIN_MODEL | fields_of(config[key])


def _complete_spaces(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    """The first releases save none with a policy."""
    for module in checkpoint.modules.values():
        config = checkpoint.config | module.config | given
        for name in ("observation_space", "action_space"):
            if getattr(module, name) is None and not isinstance(config.get(name), str):
                setattr(module, name, config.get(name))


def _likely_algorithm(checkpoint: Checkpoint) -> str | None:
    """Where no class tells. A policy class of None stands for the algorithm's default."""
    modules = checkpoint.modules
    if checkpoint.config and checkpoint.era != "single file":
        return None
    for key, module in modules.items():
        if name := inference.algorithm(module, learner_stats(checkpoint, key)):
            return name
    return _algorithm_of_trial(checkpoint) or inference.algorithm_of_config(checkpoint.config)


def _algorithm_of_trial(checkpoint: Checkpoint) -> str | None:
    """Tune and RLlib start the name of a trial's folder with it, as in PPO_CartPole-v0_0."""
    home = checkpoint.folder.source.home
    for folder in (home, home.parent):
        first, separator, _ = folder.name.partition("_")
        name = first.removesuffix("Trainer").replace("Impala", "IMPALA")
        if separator and name in _ALGORITHMS:
            return name
    return None


def _infer(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    """Up to Ray 1.10 there is no config, and only under Tune is there a params.json."""
    inferred: dict[str, Any] = {}
    unknown: dict[str, str] = {}
    for module in checkpoint.modules.values():
        shown = inference.infer(checkpoint.algorithm, module)
        inferred = inferred or shown
        module.config = settings.merge(shown, module.config)  # a policy's own settings are saved
        open_points = inference.unknown(checkpoint.algorithm, module)
        unknown |= {k: v for k, v in open_points.items() if k not in _flat(module.config)}
    if "normalize_actions" in unknown and old_stack.is_before_ray_1_5(checkpoint):
        then = inference.as_before_ray_1_5(checkpoint.algorithm, {})
        unknown["normalize_actions"] = str(then["normalize_actions"])
    checkpoint.config = {"framework_str": "torch", **inferred}
    supplied = _flat(given)
    checkpoint.assumed += [
        f"{key} (by default {value})" for key, value in unknown.items() if key not in supplied
    ]


def learner_stats(checkpoint: Checkpoint, policy_id: str) -> dict[str, Any]:
    """The last training statistics, which only Ray 1.x kept in its state."""
    info = checkpoint.state.get("train_exec_impl", {}).get("info") or {}
    stats = fields_of(fields_of(info.get("learner")).get(policy_id))
    return stats.get("learner_stats", stats)  # some optimizers left that level out


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, dict) and not prefix
        flat |= _flat(value, f"{key}.") if nested else {f"{prefix}{key}": value}
    return flat
