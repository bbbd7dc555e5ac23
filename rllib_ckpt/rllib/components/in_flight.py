"""What `exact_resume` adds: the envs, the episodes under way and the generators of each process."""

import sys
from collections.abc import Iterable
from functools import partial

from rllib_ckpt import schema
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.components import envs
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.plans import RestorePlan
from rllib_ckpt.rllib.ray_internals import compat, pickling, remote, versions
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.state.devices import to_device
from rllib_ckpt.state.rng import get_rngs, set_rngs

# An exact resume puts back the very envs and episodes, which these settings shaped.
SHAPING = {"env", "env_config", "num_env_runners", "num_envs_per_env_runner", "policies"}

_VERSIONS = (*sys.version_info[:2], *versions.RAY)
_WHOLE = "complete_update"
_REBUILT = ("env_fns", "spec", "metadata")


def warn(algorithm: Algorithm, reasons: Iterable[str | None]) -> None:
    for reason in filter(None, reasons):
        checkpointer_of(algorithm).warn_once(
            f"exact_resume: a resumed run will not be bit-identical, because {reason}. "
            "Everything else is saved and restored."
        )


def limits_of_config(algorithm: Algorithm) -> list[str]:
    config = algorithm.config
    causes = {
        "sampling and learning are asynchronous": compat.is_asynchronous(algorithm),
        "the position in the offline data is not saved": config.input_ != "sampler",
        "RLlib compiles the whole update only after the first, and that rounds otherwise": (
            config.torch_compile_learner and config.torch_compile_learner_what_to_compile == _WHOLE
        ),
        "min_time_s_per_iteration lets the clock end an iteration (set it to 0)": bool(
            config.min_time_s_per_iteration
        ),
    }
    return [reason for reason, applies in causes.items() if applies]


def limit_of_runner(runner: EnvRunner) -> str | None:
    if stack_of(runner).runners.episode_holders(runner) is None:
        return f"{type(runner).__name__} does not keep its episodes where RLlib's runners do"
    return envs.why_not_saveable(runner)


def capture(runner: EnvRunner) -> schema.InFlight:
    stack, vector = stack_of(runner).runners, envs.vector_of(runner)
    saved = schema.InFlight(rngs=get_rngs(), versions=_VERSIONS, limit=limit_of_runner(runner))
    if saved["limit"] or vector is None:
        return saved
    holders = stack.episode_holders(runner) or []
    episodes: schema.Episodes = {
        "fields": [{name: getattr(holder, name) for name in names} for holder, names in holders],
        "vector": {k: v for k, v in vars(vector).items() if k not in _REBUILT},
        "spaces": [space._np_random for space in envs.sampled_spaces(runner)],
        "metrics": runner.metrics.get_state(),
        "unsent": {name: modules.unsent(module) for name, module in modules.of(runner).items()},
    }
    try:
        saved["flight"] = pickling.dumps(episodes, stack.outside(runner))
    except Exception as error:
        saved["limit"] = f"the envs or their episodes do not pickle ({error})"
    return saved


def restore(algorithm: Algorithm, plan: RestorePlan, has_buffers: bool) -> None:
    """The last step. Envs refer to the restored policies, so they cannot be loaded earlier."""
    stack, rngs = stack_of(algorithm), plan.extras["rngs"] if plan.extras else None
    is_wanted = options_of(algorithm.config).exact_resume
    if is_wanted and rngs:
        changed = sorted(SHAPING & plan.changed.keys())
        warn(algorithm, [f"{setting} has changed" for setting in changed])
        for name, group in remote.runner_groups(algorithm).items():
            saved, jobs = {} if changed else plan.runners(name), {}
            for index in (0, *group.healthy_worker_ids()):
                state = saved[index].get("exact") if index in saved else None
                jobs[index] = partial(restore_in_flight, saved=state, expected=bool(saved))
            warn(algorithm, remote.set_up(group, jobs).values())
        warn(algorithm, stack.restore_rngs(algorithm, plan.networks))
        set_rngs(rngs)
        return
    if is_wanted:
        warn(algorithm, ["the checkpoint was written without it"])
    if has_buffers and stack.NAME == "new":
        # The episodes under way would not join their beginnings in the restored buffer.
        remote.on_runners(algorithm.env_runner_group, partial(restore_in_flight, saved=None))


def restore_in_flight(
    runner: EnvRunner, saved: schema.InFlight | None, expected: bool = False
) -> str | None:
    """Returns why the result is not exact, if it is not. The episodes then start anew."""
    stack = stack_of(runner).runners
    if saved is None:
        stack.restart_episodes(runner)
        return f"EnvRunner {runner.worker_index} was not saved" if expected else None
    limit = saved["limit"]
    if "flight" in saved and saved["versions"] != _VERSIONS:
        limit = "the envs and episodes were pickled by another version of Python or Ray"
    elif "flight" in saved:
        try:
            episodes = pickling.loads(saved["flight"], stack.outside(runner))
            _put_episodes(runner, schema.parse(schema.Episodes, episodes, "Their state"))
        except Exception as error:  # too late to undo the restore, and all else is in place
            limit = f"the saved envs do not load ({error!r})"
    if limit:
        stack.restart_episodes(runner)
    if runner.worker_index:  # a local runner shares the Algorithm's
        set_rngs(saved["rngs"])
    return limit


def _put_episodes(runner: EnvRunner, saved: schema.Episodes) -> None:
    vector = envs.vector_of(runner)
    replaced = [env for env in envs.sub_envs(runner) if env is not vector]
    vars(vector).update(saved["vector"])
    envs.close(replaced)
    holders = stack_of(runner).runners.episode_holders(runner) or []
    for (holder, _), fields in zip(holders, saved["fields"], strict=True):
        for name, value in fields.items():
            setattr(holder, name, value)
    for space, generator in zip(envs.sampled_spaces(runner), saved["spaces"], strict=False):
        space._np_random = generator
    runner.metrics.set_state(saved["metrics"])
    for name, module in modules.of(runner).items():
        if weights := saved["unsent"].get(name):
            module.load_state_dict(weights, strict=False)
    if getattr(runner, "_cached_to_module", None) and runner._device.type != "cpu":
        runner._cached_to_module = to_device(runner._cached_to_module, runner._device)
