"""Any RLlib checkpoint from Ray 1.4 on, as one `view.Checkpoint`. Imports no ray."""

import re
from collections.abc import Iterable
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.files.records import Findings, fields_of, lineage
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.stacks import ERAS, layouts_of
from rllib_ckpt.reading.releases.view import ALGORITHMS, Checkpoint
from rllib_ckpt.state.origins import is_stock
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.storage.reader import Source

# What follows the algorithm in the name of a network's class, as in DQNRainbowTorchRLModule.
_NETWORK_ENDING = r"(Rainbow)?(Torch|TF\d?|Tf)\w*(Policy|RLModule)\w*"
_TENSORFLOW_CLASS = re.compile(r"(TF\d?|Tf)(Policy|RLModule)")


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
    """Reads the checkpoint in `source` as torch's. Some files are read on demand, so keep it open.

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
    checkpoint = describe(folder, config, optimizers, as_torch=True)
    if checkpoint is None:
        raise NotRLlibs(f"{source} is no RLlib checkpoint. `rllib_ckpt.load` opens other files.")
    checkpoint.extras = schema.algorithm_extras(checkpoint.state.get(KEY))
    for runner in checkpoint.runners():
        checkpoint.normalizers_by_env += runner.get("normalizers", ())
    return checkpoint


def describe(
    folder: Folder, config: object = None, optimizers: bool = True, as_torch: bool = False
) -> Checkpoint | None:
    """Reads `folder`, whatever its framework. Returns None if it is not RLlib's."""
    era = next(((name, read) for name, files, read in ERAS if folder.first(files)), None)
    if era is None:
        return None
    name, read_era = era
    problem = f"{folder} is laid out like an RLlib checkpoint ({name}), but does not hold one"
    with explained(problem, "It may be damaged; `rllib_ckpt.load` shows what it holds."):
        if (checkpoint := read_era(folder)) is None:
            return None
        checkpoint.era = name
        _identify(checkpoint)
        checkpoint.saved_config = checkpoint.config
        given = setting_names.modernise(config)
        if as_torch and checkpoint.framework != "torch":
            from rllib_ckpt.reading.releases import tensorflow  # listings need no torch

            tensorflow.convert(checkpoint, given)
        layouts_of(checkpoint).complete(checkpoint, given, optimizers)
    return checkpoint


def outline(folder: Folder) -> Checkpoint | None:
    """Reads the algorithm's own files, without any network. Returns None before Ray 2.1."""
    if not folder.first(r"algorithm_state\.\w+"):
        return None
    with explained(f"{folder} is laid out like an RLlib checkpoint, but does not hold one"):
        checkpoint = layouts_of(folder).outline(folder)
        _identify(checkpoint)
    return checkpoint


def _identify(checkpoint: Checkpoint) -> None:
    """Sets its release of Ray, its algorithm and its framework."""
    folder, config = checkpoint.folder, checkpoint.config
    stated = folder.get(r"rllib_checkpoint\.json", r"metadata\.json")
    checkpoint.ray_version = stated.get("ray_version", checkpoint.ray_version)
    modules = [name for module in checkpoint.modules.values() for name in _names(module.cls)]
    saved = fields_of(checkpoint.state.get("config"))
    configs = _names(config.get("class")) + _names(saved.get("algo_class"))
    checkpoint.algorithm, checkpoint.variant = (
        _algorithm(filter(is_stock, _names(checkpoint.algorithm_class)), "")
        or _algorithm(filter(is_stock, configs), "(Config)?")
        or _algorithm(modules, _NETWORK_ENDING)
        or _algorithm(_names(checkpoint.algorithm_class), "")
        or (None, "")
    )
    checkpoint.framework = config.get("framework_str") or "torch"
    weights = [key for module in checkpoint.modules.values() for key in module.weights]
    if checkpoint.framework == "torch" and (
        any(map(_TENSORFLOW_CLASS.search, modules))
        or any(key.endswith(("/kernel", "/kernel:0")) for key in weights)
        or ("0" in weights and not config.get("framework_str"))  # a list, as a heuristic's may be
    ):
        checkpoint.framework = "tf"


def _names(cls: object) -> list[str]:
    return [cls] if isinstance(cls, str) else lineage(cls)


def _algorithm(names: Iterable[str], suffix: str) -> tuple[str, str] | None:
    """Returns RLlib's algorithm, and the letters of a variant of it: MAPPO is ("PPO", "MA").

    RLlib's own classes tell first, then the names that the user gave.
    """
    for name in sorted(names, key=lambda name: not is_stock(name)):
        for algorithm, spellings in ALGORITHMS.items():
            found = re.search(f"([A-Z]*?)({spellings}){suffix}$", name.rpartition(".")[2])
            if found and name != "abc.ABC":
                return algorithm, found[1]
    return None
