"""What a newly built Algorithm needs so that its run can be repeated and checked.

RLlib has no hook after all `on_algorithm_init` callbacks, or after a subclass's `__init__`. Work
that has to follow those is done just before the first step, save, restore or check.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.rllib import as_built, mapping, ordering, remote, settings
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.rllib.checkpointer import Checkpointer
from rllib_ckpt.rllib.classes import combined, fitted
from rllib_ckpt.rllib.envs import nesting
from rllib_ckpt.rllib.options import NOT_ADOPTED, options_of
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, ResultDict
from rllib_ckpt.rllib.runners import in_flight, own_state
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import baseline, scopes, used_objects
from rllib_ckpt.schema import Facts
from rllib_ckpt.state.origins import is_a, is_ours, is_stock
from rllib_ckpt.storage.names import KEY

# Other files that git does not track, such as the run's own, leave a tree clean.
_CODE = b".py", b".ipynb", b".yaml", b".yml"
# How git begins a header, an untracked file, and a submodule that only has untracked files.
_NO_CHANGE = b"#", b"?", b"1 .M S..U"
_GIT_SECONDS = 10


def begin(algorithm: Algorithm) -> None:
    """Gives the Algorithm its Checkpointer, before RLlib's own set-up if that is still to come."""
    origins = git_facts()
    if replaced := _replaced_envs(algorithm.config):
        origins["replaced_envs"] = replaced
    algorithm._ckpt = Checkpointer(settings.of_config(algorithm.config), origins=origins)


def _replaced_envs(config: AlgorithmConfig) -> list[str]:
    """Returns its env names for which a reader would take Gymnasium's env, and not the user's."""
    names = {each for each in envs_of(config).values() if isinstance(each, str)}
    return sorted(filter(compat.is_registered_env, filter(nesting.is_gym_id, names)))


def envs_of(config: AlgorithmConfig) -> dict[str, object]:
    """Returns its envs, by the setting that holds each."""
    return {"env": config.env, "evaluation_config": (config.evaluation_config or {}).get("env")}


def require_replaced_envs(facts: Facts, envs: Collection[object]) -> None:
    """Raises if one of a saved config's `envs` would be Gymnasium's, and was the user's."""
    for name in facts.get("replaced_envs", ()):
        if name in envs and not compat.is_registered_env(name):
            raise CheckpointError(
                f"The run made its env {name!r} by `register_env`, and Gymnasium's of that name "
                "may be another task. Call `ray.tune.register_env` first, or give `load_algorithm` "
                "the `env`."
            )


def git_facts() -> Facts:
    """Describes the repository around the script, or else around the folder it was started in."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    folders = [os.environ.get("TUNE_ORIG_WORKING_DIR", ".")]  # a trial works in another
    if script and not Path(script).is_relative_to(sys.prefix):  # as a command or a Ray worker is
        folders.insert(0, str(Path(script).parent))
    status = "status", "--porcelain=2", "--branch", "--untracked-files=all", "-z"
    for folder in folders:
        command = ["git", "--no-optional-locks", "-C", folder, *status]
        try:
            done = subprocess.run(command, capture_output=True, check=True, timeout=_GIT_SECONDS)
        except (OSError, subprocess.SubprocessError):  # no git, or no repository
            continue
        head, *lines = done.stdout.rstrip(b"\0").split(b"\0")
        if (commit := head.split()[-1].decode()) != "(initial)":
            changed = [line for line in lines if not line.startswith(_NO_CHANGE)]
            new = [line for line in lines if line.startswith(b"?") and line.endswith(_CODE)]
            return {"git": {"commit": commit, "clean": not changed and not new}}
    return {}


def prepare(algorithm: Algorithm) -> None:
    """Seeds what stock leaves unseeded, fixes the order of things, and keeps a copy of it all."""
    versions.require()
    config = algorithm.config
    if not hasattr(algorithm, "_ckpt"):  # a subclass's `setup` went around the mixin's
        begin(algorithm)
    used_objects.note_build(algorithm)
    buffer_saving.seed(algorithm)
    limits: list[str | None] = []
    for group in remote.runner_groups(algorithm).values():
        remote.answering(group, seconds=remote.longest_wait(config))  # they may still be starting
        if group.local_env_runner is not None:
            mapping.introduce(algorithm, group.local_env_runner)
        limits += remote.on_runners(group, own_state.start).values()
    if options_of(config).exact_resume:
        in_flight.warn(algorithm, in_flight.limits_of_config(algorithm))
        in_flight.warn(algorithm, limits, loses_envs=True)
        if buffer_saving.of(algorithm) and not buffer_saving.stored(algorithm):
            in_flight.warn(algorithm, ["save_buffer is False"])
        _fix_order(algorithm)
    _record_rest(algorithm)
    as_built.record(algorithm)


def _fix_order(algorithm: Algorithm) -> None:
    own_state.sort_sets(algorithm)
    logger = type(algorithm.metrics)
    algorithm.metrics.__class__ = combined(logger.__name__, ordering.OrderedMetrics, logger)
    for buffer in buffer_saving.of(algorithm).values():
        if is_a(buffer, "MultiAgentEpisodeReplayBuffer"):
            buffer.__class__ = combined(type(buffer).__name__, ordering.OrderedReplay, type(buffer))
    if compat.is_asynchronous(algorithm):
        return
    order_gradients(algorithm)
    for group in (*remote.runner_groups(algorithm).values(), algorithm.learner_group):
        if manager := getattr(group, "_worker_manager", None):
            manager.__class__ = ordering.OrderedActorManager


def order_gradients(algorithm: Algorithm) -> None:
    """Fixes the order of the Learners' sums: after the build, and after a module is added."""
    if options_of(algorithm.config).exact_resume and not compat.is_asynchronous(algorithm):
        in_flight.warn(algorithm, stack_of(algorithm).order_gradients(algorithm))


def record_baselines(algorithm: Algorithm) -> None:
    """Records all baselines again, at the end of a subclass's `__init__`."""
    for group in remote.runner_groups(algorithm).values():
        remote.on_runners(group, own_state.record_baseline)
    _record_rest(algorithm)


def _record_rest(algorithm: Algorithm) -> None:
    stack_of(algorithm).record_baselines(algorithm)
    remote.on_aggregators(algorithm, own_state.record_aggregator)
    baseline.record(scopes.of_algorithm(algorithm))
    buffer_saving.record_baselines(algorithm)


def adopt(algorithm: Algorithm) -> None:
    """Gives our mixin to an Algorithm whose class lacks it, as `Tuner("PPO")` makes it.

    The class does not travel in a config's dict, but the check's callback does. Without `enable`,
    the Algorithm stays stock.
    """
    config = algorithm.config
    if hasattr(algorithm, "_ckpt") or config.framework_str != "torch":
        return
    part = stack_of(algorithm).learner_class(algorithm)
    if not hasattr(config, KEY):
        when_built(algorithm, as_built.record)
        return
    if fitted(part) is not part:
        algorithm.cleanup()
        raise UsageError(f"{part.__name__} lacks our mixin: {NOT_ADOPTED}.")
    # In a Tune trial, Ray's own subclass holds a copy of each of stock's methods.
    algorithm.__class__ = fitted(getattr(algorithm, "__ray_actor_class__", type(algorithm)))
    config["algo_class"] = type(algorithm)
    begin(algorithm)
    when_built(algorithm, prepare)


def when_built(algorithm: Algorithm, action: Callable[[Algorithm], None]) -> None:
    if "_ckpt_when_built" in vars(algorithm):
        return

    def first_step() -> ResultDict:
        finish_build(algorithm)
        return type(algorithm).step(algorithm)

    vars(algorithm).update(_ckpt_when_built=(action, first_step), step=first_step)


def finish_build(algorithm: Algorithm) -> None:
    action, first_step = vars(algorithm).pop("_ckpt_when_built", (None, None))
    if action is None:
        return
    if vars(algorithm).get("step") is first_step:
        del algorithm.step
    action(algorithm)


def notice_end_of_init(cls: type) -> None:
    """Makes the user's `__init__` call the Algorithm's `_ckpt_after_init`, if it has one by then.

    What a script does to the Algorithm after that is a change, and no part of the build.
    """
    original = cls.__init__  # type: ignore[misc]
    if is_stock(original) or is_ours(original) or hasattr(original, "_ckpt_noticed"):
        return

    # It names nothing of ours, since the user's class may be pickled by value.
    @functools.wraps(original)
    def __init__(self, *args, **kwargs):  # type: ignore[no-untyped-def]
        original(self, *args, **kwargs)
        if after_init := vars(self).get("_ckpt_after_init"):
            after_init(self)

    vars(__init__)["_ckpt_noticed"] = True
    cls.__init__ = __init__  # type: ignore[misc]
