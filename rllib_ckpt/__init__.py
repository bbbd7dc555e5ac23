"""Exact, proven and portable checkpoints for Ray RLlib and Tune.

The names below and `rllib_ckpt.testing` are public. Each is imported on first use, so that
importing the package loads neither ray nor torch.
"""

import importlib

from rllib_ckpt.errors import CheckpointError as CheckpointError
from rllib_ckpt.systems import load_condas_cpp_library

load_condas_cpp_library()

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
    "TuneCallback": "api.tune",
    "load_policy": "serving.policy",
    "load_algorithm": "api.load_algorithm",
    "warm_start": "api.reusing.warm_start",
    "preview": "api.preview",
    "diff": "api.diff",
    "Run": "api.running.run",
    "evaluate": "api.evaluating.evaluate",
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
