"""Which of the user's attributes change while a checkpoint is taken and checked.

A thread of the user's may write to one at any time. It then differs from its saved value, though
the save was right.
"""

from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner, Learner
from rllib_ckpt.rllib.user_state import changes, scopes

# By where its object is, that object's name, and "Class.attribute".
Digests = dict[tuple[str, ...], object]


def of(algorithm: Algorithm) -> Digests:
    """In the Algorithm, its first Learner, and its local and first remote runner."""
    found = _of(scopes.of_algorithm(algorithm), "algorithm")
    if algorithm.learner_group is not None:
        found |= remote.on_first_learner(algorithm.learner_group, _of_learner)
    if group := next(iter(remote.runner_groups(algorithm).values()), None):
        indices = [0, *sorted(group.healthy_worker_ids())[:1]]
        for each in remote.on_runners(group, _of_runner, only=indices).values():
            found |= each
    return found


def changed(before: Digests, after: Digests) -> frozenset[str]:
    """As "Class.attribute"."""
    return frozenset(key[-1] for key in before if before[key] != after.get(key, before[key]))


def _of_learner(learner: Learner) -> Digests:
    return _of(scopes.of_learner(learner), "learner")


def _of_runner(runner: EnvRunner) -> Digests:
    found = _of(scopes.of_runner(runner), where := f"runner {runner.worker_index}")
    for name, policy in getattr(runner, "policy_map", {}).items():
        found |= _of(scopes.of_policy(policy), f"{where}/{name}")
    return found


def _of(scope: scopes.Scope, where: str) -> Digests:
    return {
        (where, key, f"{type(scope.owners[key]).__name__}.{name}"): digest
        for (key, name), digest in changes.fingerprints(scope).items()
    }
