"""Which frozen modules or policies a check has passed, and which of those have not changed."""

import dataclasses
import functools
from collections.abc import Collection

from rllib_ckpt.errors import logger
from rllib_ckpt.rllib import as_built
from rllib_ckpt.rllib.learner import between_updates, untrained_ids
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.parts.ownership import is_framework
from rllib_ckpt.rllib.ray_internals import compat, remote
from rllib_ckpt.rllib.ray_internals.origins import is_overridden
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, Learner
from rllib_ckpt.rllib.stacks import old
from rllib_ckpt.verification import fingerprints, members
from rllib_ckpt.verification.members import Holder
from rllib_ckpt.verification.obstacles import NotChecked, attempt

Fingerprints = dict[str, bytes]  # by module or policy

# The user's own may treat a member differently from one save to the next, or expect all members.
_SAVING_AND_RESTORING = (
    *("save", "save_checkpoint", "save_to_path", "get_state", "__getstate__", "get_weights"),
    *("restore", "load_checkpoint", "restore_from_path", "set_state", "__setstate__"),
    *("set_weights", "state_dict", "load_state_dict"),
)


@dataclasses.dataclass
class Passed:
    fingerprints: Fingerprints = dataclasses.field(default_factory=dict)
    # Those that the last check could not do without, such as the opponent in its episode.
    needed: frozenset[str] = frozenset()

    def unchanged(self, now: Fingerprints) -> frozenset[str]:
        return frozenset(name for name in now if self.fingerprints.get(name) == now[name])


def passed_in(algorithm: Algorithm) -> Passed:
    return vars(algorithm).setdefault("_ckpt_passed", Passed())


def forget(algorithm: Algorithm) -> None:
    vars(algorithm).pop("_ckpt_passed", None)


def frozen_members(algorithm: Algorithm) -> Fingerprints:
    """Those that a check might leave out, as its Learner and runner hold them now."""
    try:
        with attempt():
            return _frozen_members(algorithm)
    except NotChecked:
        logger.debug("The check cannot leave out frozen modules, and compares all.", exc_info=True)
        return {}


def _frozen_members(algorithm: Algorithm) -> Fingerprints:
    built = as_built.of(algorithm) if hasattr(algorithm, "_ckpt") else None
    if built is None or is_overridden(algorithm, *_SAVING_AND_RESTORING):
        return {}
    if not compat.is_new_stack(algorithm.config):
        return _of_worker(algorithm.env_runner)
    if not algorithm.config.is_multi_agent or algorithm.env_runner_group is None:
        return {}
    learned, others = remote.on_first_learner(algorithm.learner_group, _of_learner)
    job, index = functools.partial(_of_runner, but=others), _runner_index(algorithm, built)
    acting, unfit = remote.on_runners(algorithm.env_runner_group, job, only=[index])[index]
    names = {*learned, *acting} - unfit
    return {name: learned.get(name, b"") + acting.get(name, b"") for name in names}


def _runner_index(algorithm: Algorithm, built: as_built.AsBuilt) -> int:
    return min(built.runners.keys() & algorithm.env_runner_group.healthy_worker_ids(), default=0)


def _of_learner(learner: Learner) -> tuple[Fingerprints, set[str]]:
    with between_updates(learner):
        found = _of(learner, untrained_ids(learner))
    return found, set(members.ids_of(learner)) - found.keys()


def _of_runner(runner: EnvRunner, but: set[str]) -> tuple[Fingerprints, set[str]]:
    found = _of(runner, set(members.ids_of(runner)) - but)
    return found, set(members.ids_of(runner)) - found.keys()


def _of_worker(worker: EnvRunner) -> Fingerprints:
    if (trains := worker.is_policy_to_train) is None:
        return {}
    names = [name for name in members.ids_of(worker) if not trains(name, None)]
    saved = {name for name in names if not old.is_left_out(worker, name)}
    return _of(worker, saved)


def _of(holder: Holder, names: Collection[str]) -> Fingerprints:
    if is_overridden(holder, *_SAVING_AND_RESTORING):
        return {}
    if hasattr(holder, members.POLICIES):
        classes = {name: spec.policy_class for name, spec in holder.policy_dict.items()}
        classes |= {name: type(each) for name, each in holder.policy_map.cache.items()}
    elif is_framework(type(holder.module)):
        classes = {name: type(each) for name, each in modules.of(holder).items()}
    else:  # the user's own MultiRLModule may tie its members together
        return {}
    plain = [name for name in names if not _saves_itself(classes[name])]
    return {name: found for name in plain if (found := fingerprints.of_member(holder, name))}


@functools.lru_cache(maxsize=64)
def _saves_itself(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if not is_framework(base)]
    return any(name in vars(base) for base in bases for name in _SAVING_AND_RESTORING)
