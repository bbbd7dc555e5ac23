"""Exact, proven and portable checkpoints for Ray RLlib and Tune.

The names below and `rllib_ckpt.testing` are public. Each is imported on first use, so that
importing the package loads neither ray nor torch.
"""

import importlib
import sys

from rllib_ckpt import moved
from rllib_ckpt.errors import CheckpointError as CheckpointError
from rllib_ckpt.systems import load_condas_cpp_library

load_condas_cpp_library()
sys.meta_path.append(moved.Finder())

_HOMES = {
    "to_torch": "state.convert",
    "to_device": "state.devices",
    "load": "reading.load",
    "PolicyMixin": "rllib.policy",
    "LearnerMixin": "rllib.learner",
    "AlgorithmMixin": "rllib.algorithm",
    "PPO": "rllib.classes",
    "DQN": "rllib.classes",
    "enable": "api.enable",
    "verify": "api.verify",
    "Report": "verification.report",
    "VerifyCallback": "verification.callback",
    "TuneCallback": "runs.tune",
    "load_policy": "serving.policy",
    "load_algorithm": "transfer.load_algorithm",
    "warm_start": "transfer.warm.warm_start",
    "preview": "api.preview",
    "diff": "api.diff",
    "Run": "runs.run",
    "evaluate": "evaluation.evaluate",
    "inspect": "api.inspect",
    "export": "api.export",
}
__all__ = ["CheckpointError", *_HOMES]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
