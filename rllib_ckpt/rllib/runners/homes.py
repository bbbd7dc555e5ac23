"""The parts of a run that live in one process, and whose objects may be shared among them."""

from contextlib import AbstractContextManager

from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import sharing
from rllib_ckpt.rllib.user_state.sharing import Session


def saving(algorithm: Algorithm) -> AbstractContextManager[Session]:
    return sharing.together(Session("driver", False, lambda: _of_algorithm(algorithm)))


def restoring(algorithm: Algorithm) -> AbstractContextManager[Session]:
    return sharing.apart(Session("driver", True, lambda: _of_algorithm(algorithm)))


def saving_runner(runner: EnvRunner) -> AbstractContextManager[Session]:
    """A local one is a part of its Algorithm's."""
    place = f"{_name(runner)} {runner.worker_index}"
    return sharing.together(Session(place, False, lambda: _of_runner(runner)))


def restoring_runner(runner: EnvRunner, is_last: bool) -> AbstractContextManager[Session]:
    """Its envs are restored in a later job than the rest, which `is_last`."""
    begun = vars(runner).pop("_ckpt_session", None)
    session = begun if is_last and begun else Session("", True, lambda: _of_runner(runner))
    if not is_last:
        runner._ckpt_session = session
    return sharing.together(session)


def log_folders(algorithm: Algorithm) -> list[str]:
    """Its own, and in a Tune trial also the one that Tune keeps."""
    found = [algorithm.logdir, getattr(algorithm._storage, "trial_fs_path", None)]
    return [str(each).rstrip("/") for each in found if each]


def _of_algorithm(algorithm: Algorithm) -> dict[str, object]:
    found: dict[str, object] = {"algorithm": algorithm}
    learner = stack_of(algorithm).local_learner(algorithm)
    if learner is not None and learner is not algorithm.env_runner:
        found["learner"] = learner
    for group in remote.runner_groups(algorithm).values():
        if group.local_env_runner is not None:
            found |= _of_runner(group.local_env_runner)
    return found


def _of_runner(runner: EnvRunner) -> dict[str, object]:
    policies = stack_of(runner).runners.loaded_policies(runner)
    found = {"": runner, **{f"/policies/{name}": each for name, each in policies.items()}}
    found |= {f"/envs/{index}": each for index, each in enumerate(runner_envs.local(runner))}
    return {_name(runner) + name: each for name, each in found.items()}


def _name(runner: EnvRunner) -> str:
    return "eval" if runner.config.in_evaluation else "train"
