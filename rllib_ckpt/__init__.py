"""Exact, proven and portable checkpoints for Ray RLlib and Tune.

The names below and `rllib_ckpt.testing` are public. Each is imported on first use, so that
importing the package loads neither ray nor torch.
"""

import importlib
from typing import TYPE_CHECKING

from rllib_ckpt.errors import CheckpointError as CheckpointError

if TYPE_CHECKING:
    from rllib_ckpt.api.diff import diff as diff
    from rllib_ckpt.api.enable import enable as enable
    from rllib_ckpt.api.load_algorithm import load_algorithm as load_algorithm
    from rllib_ckpt.api.tune import TuneCallback as TuneCallback
    from rllib_ckpt.api.verify import verify as verify
    from rllib_ckpt.reading.load import load as load
    from rllib_ckpt.rllib.algorithm import AlgorithmMixin as AlgorithmMixin
    from rllib_ckpt.rllib.learner import LearnerMixin as LearnerMixin
    from rllib_ckpt.rllib.policy import PolicyMixin as PolicyMixin
    from rllib_ckpt.serving.policy import load_policy as load_policy
    from rllib_ckpt.state.convert import to_torch as to_torch
    from rllib_ckpt.state.devices import to_device as to_device
    from rllib_ckpt.verification.callback import VerifyCallback as VerifyCallback
    from rllib_ckpt.verification.report import Report as Report

    class PPO(AlgorithmMixin): ...

    class DQN(AlgorithmMixin): ...

else:  # a type checker that saw `__getattr__` would accept any name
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
        "diff": "api.diff",
    }
    __all__ = ["CheckpointError", *_HOMES]

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
