"""The classes of RLlib that signatures name, so that their modules are spelled in one place."""
# ruff: noqa: F401

from typing import TypeAlias

from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.learner import Learner, LearnerGroup
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModule, RLModuleSpec
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.models.modelv2 import ModelV2
from ray.rllib.policy.policy import Policy, PolicySpec
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.replay_buffers import ReplayBuffer
from ray.rllib.utils.typing import ResultDict, StateDict

Holder: TypeAlias = EnvRunner | Learner  # of modules or policies
