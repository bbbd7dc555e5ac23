"""A live Algorithm as a `view.Checkpoint`, by way of a temporary checkpoint.

The Algorithm's own `save` is not used: it would report to Tune, write the replay buffer, and on
the stock old stack flush the filters.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.checkpoints import Checkpointable

from rllib_ckpt import schema
from rllib_ckpt.errors import explained
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib import draining, layout, remote, save
from rllib_ckpt.rllib.algorithm import AlgorithmMixin
from rllib_ckpt.rllib.checkpointer import SaveRequest, checkpointer_of
from rllib_ckpt.rllib.envs import normalizers
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import EnvRunner, StateDict
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.serving.normalizing import pooled
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage import commit, reader
from rllib_ckpt.storage.location import Location, locate
from rllib_ckpt.storage.names import LEARNER


@contextlib.contextmanager
def viewed(
    algorithm: Algorithm, *, config: dict[str, Any] | AlgorithmConfig | None = None
) -> Iterator[Checkpoint]:
    """A snapshot, read as trusted and without the Learner's optimizers. The run is not changed.

    Args:
        config: Settings that take the place of the Algorithm's.
    """
    name = f"the live {type(algorithm).__name__}"
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        target = locate(folder) / "live"
        with explained(f"Cannot take a snapshot of {name}"), rngs_preserved():
            _write(algorithm, target)
        source = reader.Source(target, origin=Location(target.fs, name))
        with rngs_preserved():  # unpickling runs the user's code
            checkpoint = eras.read(source, trusted=True, config=config, optimizers=False)
        yield checkpoint


def normalizers_of(algorithm: Algorithm) -> list[schema.Normalizer]:
    """With the statistics of all its envs that train."""
    group = remote.runner_groups(algorithm).get("train")
    found = remote.on_runners(group, _normalizers) if group else {}
    of_envs = [each for index, ones in found.items() if index or len(found) == 1 for each in ones]
    return pooled(of_envs)


def _normalizers(runner: EnvRunner) -> list[list[schema.Normalizer]]:
    return runner_envs.on_each(runner, normalizers.of)


def _write(algorithm: Algorithm, target: Location) -> None:
    is_enabled = isinstance(algorithm, AlgorithmMixin)
    is_new = compat.is_new_stack(algorithm.config)
    draining.drain(algorithm)
    if is_new and not is_enabled:
        state = algorithm.get_state(not_components=["eval_env_runner", f"{LEARNER}/optimizer"])
        Checkpointable.save_to_path(algorithm, target.path, state=state)
        return
    with commit.replacing(target, durable=False) as draft:
        state = _enabled_state(algorithm) if is_enabled else _stock_old_state(algorithm)
        if is_new:
            stack_of(algorithm).write(algorithm, draft, state)
        else:
            layout.write_policies(draft, _with_every_policy(algorithm, state))
        if is_enabled:
            draft.facts = save.facts(algorithm, [], algorithm.iteration)


def _enabled_state(algorithm: Algorithm) -> StateDict:
    with checkpointer_of(algorithm).doing(SaveRequest("check")):
        return algorithm.get_state(not_components=stack_of(algorithm).WRITES_ITSELF)


def _stock_old_state(algorithm: Algorithm) -> StateDict:
    worker = algorithm.env_runner
    return {
        "algorithm_class": type(algorithm),
        "config": algorithm.config.get_state(),
        "counters": dict(algorithm._counters),
        "training_iteration": algorithm.iteration,
        "worker": {
            "policy_ids": list(worker.policy_map.keys()),
            "policy_states": {},
            "policy_mapping_fn": worker.policy_mapping_fn,
            "is_policy_to_train": worker.is_policy_to_train,
            "filters": worker.get_filters(flush_after=False),
        },
    }


def _with_every_policy(algorithm: Algorithm, state: StateDict) -> StateDict:
    """Also those that `checkpoint_trainable_policies_only` leaves out."""
    worker, policies = algorithm.env_runner, dict(state["worker"]["policy_states"])
    with compat.all_policies_loaded(worker):
        for policy_id in state["worker"]["policy_ids"]:
            if policy_id not in policies:
                policies[policy_id] = worker.policy_map[policy_id].get_state()
    return {**state, "worker": {**state["worker"], "policy_states": policies}}
