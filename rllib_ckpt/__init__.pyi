# What `__init__.py` imports on first use, for type checkers.
from rllib_ckpt.api.diff import diff as diff
from rllib_ckpt.api.enable import enable as enable
from rllib_ckpt.api.export import export as export
from rllib_ckpt.api.inspect import inspect as inspect
from rllib_ckpt.api.preview import preview as preview
from rllib_ckpt.api.verify import verify as verify
from rllib_ckpt.errors import CheckpointError as CheckpointError
from rllib_ckpt.evaluation.evaluate import evaluate as evaluate
from rllib_ckpt.reading.load import load as load
from rllib_ckpt.rllib.algorithm import AlgorithmMixin as AlgorithmMixin
from rllib_ckpt.rllib.learner import LearnerMixin as LearnerMixin
from rllib_ckpt.rllib.policy import PolicyMixin as PolicyMixin
from rllib_ckpt.runs.run import Run as Run
from rllib_ckpt.runs.tune import TuneCallback as TuneCallback
from rllib_ckpt.serving.policy import load_policy as load_policy
from rllib_ckpt.state.convert import to_torch as to_torch
from rllib_ckpt.state.devices import to_device as to_device
from rllib_ckpt.transfer.load_algorithm import load_algorithm as load_algorithm
from rllib_ckpt.transfer.warm.warm_start import warm_start as warm_start
from rllib_ckpt.verification.callback import VerifyCallback as VerifyCallback
from rllib_ckpt.verification.report import Report as Report

class PPO(AlgorithmMixin): ...
class DQN(AlgorithmMixin): ...
