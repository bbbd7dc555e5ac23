"""All in which `load_algorithm` differs between RLlib's two API stacks."""

from typing import Any, Protocol

from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig
from rllib_ckpt.transfer.loading.load_job import Job
from rllib_ckpt.transfer.loading.stacks import new_loading, old_loading

SWITCHES = ("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2")


class Loading(Protocol):
    """The steps, in the order in which a load takes them."""

    IS_NEW: bool  # the value of both `SWITCHES`
    HAS_LEARNERS: bool  # and aggregators and Ray Data. A config has their settings in any case.

    def saved_policies(self, job: Job, asked: list[str]) -> list[str]:
        """Returns the ids of the saved policies, if the run can take those `asked` for."""

    def upgrade(self, job: Job, saved: dict[str, Any], config: AlgorithmConfig) -> None:
        """Changes the `saved` settings to those with which today's RLlib builds what was saved."""

    def complete_policies(self, job: Job, specs: dict[str, dict], config: AlgorithmConfig) -> None:
        """Adds to the fields of each `PolicySpec` what was saved beside the config."""

    def complete(self, job: Job, config: AlgorithmConfig) -> None:
        """Finishes a config that has the saved settings, also for `env=None` or `input_=None`."""

    def has_spaces(self, job: Job, config: AlgorithmConfig) -> bool:
        """Tells whether the config can be built without an env."""

    def state(self, job: Job, algorithm: Algorithm) -> dict[str, Any]:
        """Returns the state that today's `set_state` takes, where `restore` cannot read it."""

    def not_held(self, job: Job, algorithm: Algorithm) -> list[str]:
        """Describes what stock RLlib does not save on this stack."""


def stack_for(subject: Checkpoint | AlgorithmConfig) -> Loading:
    if isinstance(subject, Checkpoint):
        return new_loading if subject.stack == "new" else old_loading
    return new_loading if compat.is_new_stack(subject) else old_loading
