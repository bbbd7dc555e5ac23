"""What `exact_resume` adds: the envs, the episodes under way and the generators of each process."""

import sys
from collections.abc import Iterable
from functools import partial

import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.rllib import mapping, ordering, remote
from rllib_ckpt.rllib.checkpointer import Digests, RestorePlan, checkpointer_of
from rllib_ckpt.rllib.envs import nesting, snapshot, subprocesses, wrappers
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.envs.snapshot import Inexact
from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import data, scopes, sharing
from rllib_ckpt.state.devices import to_device
from rllib_ckpt.state.origins import is_a
from rllib_ckpt.state.rng import get_rngs, set_rngs
from rllib_ckpt.state.tree import children
from rllib_ckpt.state.weights import load_weights

_SHAPING = {"env", "env_config", "num_env_runners", "num_envs_per_env_runner", "policies"}
_VERSIONS = (*sys.version_info[:2], *versions.RAY)
_WHOLE = "complete_update"
_FEW = 256
_REBUILT = ("env_fns", "spec", "metadata")
_ENVS_LOST = " Episodes start anew at a restore. The envs keep what they have learned."


def shaping(is_evaluation: bool) -> set[str]:
    """Returns the settings that shaped the envs and episodes which an exact resume puts back."""
    return _SHAPING | {"evaluation_config"} if is_evaluation else _SHAPING


def warn(algorithm: Algorithm, reasons: Iterable[str | None], loses_envs: bool = False) -> None:
    for reason in filter(None, reasons):
        checkpointer_of(algorithm).why_inexact.add(reason)
        checkpointer_of(algorithm).warn_once(
            f"exact_resume: a resumed run will not be bit-identical, because {reason}."
            + (_ENVS_LOST if loses_envs else "")
        )


def limits_of_config(algorithm: Algorithm) -> list[str]:
    config = algorithm.config
    causes = {
        "sampling and learning are asynchronous": compat.is_asynchronous(algorithm),
        "the position in the offline data is not saved": config.input_ != "sampler",
        "RLlib compiles the whole update from the second one on, which changes the rounding": (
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
    if is_a(runner_envs.vector_of(runner), "RemoteBaseEnv"):
        return "the envs run in actors of their own"
    return vars(runner).get("_ckpt_env_fault")


def note_fault(runner: EnvRunner, fault: str) -> None:
    """Stops saving the runner's envs, so that no restore goes on from a wrong state."""
    runner._ckpt_env_fault = fault


def capture(runner: EnvRunner, learned: Digests) -> schema.InFlight:
    saved = schema.InFlight(rngs=get_rngs(), versions=_VERSIONS, limit=limit_of_runner(runner))
    # Also of a runner without envs, from which a league copies.
    _capture_unsent(runner, learned, saved)
    if saved["limit"] or runner_envs.vector_of(runner) is None:
        return saved
    try:
        _capture_episodes(runner, saved)
    except Inexact as error:
        saved["limit"] = str(error)
    except Exception as error:
        saved["limit"] = f"the envs or their episodes do not pickle ({error})"
    return saved


def restore(algorithm: Algorithm, plan: RestorePlan, has_buffers: bool) -> None:
    """Restores the envs, episodes and generators. This comes last, as envs refer to policies."""
    stack, rngs = stack_of(algorithm), plan.extras["rngs"] if plan.extras else None
    is_wanted = options_of(algorithm.config).exact_resume
    if is_wanted and rngs:
        for name, group in remote.runner_groups(algorithm).items():
            changed = sorted(shaping(name == "eval") & plan.changed.keys())
            warn(algorithm, [f"{setting} has changed" for setting in changed], loses_envs=True)
            saved, jobs = {} if changed else plan.runners(name), {}
            for index in (0, *group.healthy_worker_ids()):
                state = saved[index].get("exact") if index in saved else None
                jobs[index] = partial(restore_in_flight, saved=state, expected=bool(saved))
            warn(algorithm, remote.set_up(group, jobs).values(), loses_envs=True)
        warn(algorithm, stack.restore_rngs(algorithm, plan.networks))
        set_rngs(rngs)
        return
    if is_wanted:
        warn(algorithm, ["the checkpoint was written without it"])
    if has_buffers and stack.BUFFERS_HOLD_EPISODES:
        # The episodes under way would not join their beginnings in the restored buffer.
        remote.on_runners(algorithm.env_runner_group, partial(restore_in_flight, saved=None))


def restore_in_flight(
    runner: EnvRunner, saved: schema.InFlight | None, expected: bool = False
) -> str | None:
    """Returns why the result is not exact, if it is not. The episodes then start anew."""
    stack = stack_of(runner).runners
    ordering.set_episode_ids(runner, None)  # a buffer may hold those that the seed gives
    if saved is None:
        stack.restart_episodes(runner)
        return f"EnvRunner {runner.worker_index} was not saved" if expected else None
    if "unsent" in saved:
        _put_unsent(runner, pickler.loads(saved["unsent"]))
    if "weights_seq_no" in saved:
        runner._weights_seq_no = saved["weights_seq_no"]
    limit = saved["limit"]
    if "flight" in saved and saved["versions"] != _VERSIONS:
        limit = "the envs and episodes were pickled by another version of Python or Ray"
    elif "flight" in saved:
        try:
            _put_episodes(runner, saved)
        except Inexact as error:
            limit = str(error)
        except Exception as error:  # too late to undo the restore, and all else is in place
            limit = f"the saved envs do not load ({error!r})"
    if limit:
        stack.restart_episodes(runner)
    if runner.worker_index:  # a local runner shares the Algorithm's
        set_rngs(saved["rngs"])
    return limit


def outside(runner: EnvRunner) -> dict[str, object]:
    """Returns what envs and episodes may refer to, and the restoring runner has its own of."""
    return {**stack_of(runner).runners.outside(runner), **mapping.links_with_function(runner)}


def _by_path(found: Iterable[nesting.Nested]) -> dict[str, object]:
    return {f"env {i}{path}": env for i, each in enumerate(found) for path, env in each.items()}


def _capture_episodes(runner: EnvRunner, saved: schema.InFlight) -> None:
    # The old stack tells nobody of an env that it makes anew.
    runner_envs.on_each(runner, snapshot.watch)
    links, vector = outside(runner), runner_envs.vector_of(runner)
    snapshots = [snapshot.take(env, links) for env in runner_envs.local(runner)]
    holders = stack_of(runner).runners.episode_holders(runner) or []
    is_own_env = runner_envs.are_in_subprocesses(runner) or vector in runner_envs.local(runner)
    of_vector = {} if is_own_env else vars(vector)
    episodes: schema.Episodes = {
        "fields": [{name: getattr(holder, name) for name in names} for holder, names in holders],
        "vector": {name: value for name, value in of_vector.items() if name not in _REBUILT},
        "envs": [each.states for each in snapshots],
        "ids": vars(runner).get("_ckpt_episode_ids"),
        "spaces": [space._np_random for space in runner_envs.sampled_spaces(runner)],
        "metrics": runner.metrics.get_state(),
    }
    if runner_envs.are_in_subprocesses(runner):
        saved["elsewhere"] = runner_envs.on_each(runner, _dump_with_rngs)
    saved["outlines"] = [each.outline for each in snapshots]
    inside = _by_path(each.envs for each in snapshots)
    if not any(each.is_replayed for each in snapshots):  # which would change them once more
        holders_of = sharing.current().holders
        links |= {k: v for k, v in _values_in(inside).items() if len(holders_of[id(v)]) > 1}
    saved["flight"] = relinking.dumps(episodes, links | inside, _arrays_in(inside))


def _values_in(inside: dict[str, object]) -> dict[str, object]:
    """Returns the envs' attributes. One that an env shares is restored already, and stays."""
    return {f"{path}.{k}": v for path, env in inside.items() for k, v in vars(env).items()}


def _arrays_in(inside: dict[str, object]) -> set[int]:
    """Returns the ids of the envs' own arrays.

    An env may hand out a view of one as an observation, and go on writing to it.
    """
    values = [value for name, value in _values_in(inside).items() if "._ckpt" not in name]
    for _ in range(2):
        values += [item for each in values for item in _few_parts(each)]
    arrays = [each for each in values if type(each) is np.ndarray and not each.dtype.hasobject]
    bases = [(each, relinking.base_of(each)) for each in arrays]
    return {id(b) for a, b in bases if a.nbytes == b.nbytes and b.flags.c_contiguous}


def _few_parts(value: object) -> list[object]:
    held = vars(value) if scopes.is_users_plain(value) and hasattr(value, "__dict__") else value
    is_small = isinstance(held, dict | list | tuple) and len(held) <= _FEW
    return [item for _, item in children(held) or ()] if is_small else []


def _put_episodes(runner: EnvRunner, saved: schema.InFlight) -> None:
    links, vector = outside(runner), runner_envs.vector_of(runner)
    before = runner_envs.local(runner)
    # Format 1 has no outlines. Its envs are inside the pickle, and replace the runner's.
    pairs = zip(before, saved["outlines"], strict=True) if "outlines" in saved else ()
    opened = [snapshot.open_up(env, outline, links) for env, outline in pairs]
    inside = _by_path(each.envs for each in opened)
    links |= _values_in(inside) | inside
    loaded = relinking.loads(saved["flight"], links, inside.values(), relinking.GAP)
    episodes = schema.parse(schema.Episodes, loaded, "Their state")
    for each, states in zip(opened, episodes.get("envs", ()), strict=True):
        snapshot.put(each, states)
    if relinking.has_gaps(saved["flight"]):  # such as in an episode's infos
        data.close_gaps(episodes, relinking.names_of(links))
    vars(vector).update(episodes["vector"])
    if "outlines" not in saved:
        runner_envs.close([env for env in before if env is not vector])
    holders = stack_of(runner).runners.episode_holders(runner) or []
    for (holder, _), fields in zip(holders, episodes["fields"], strict=True):
        for name, value in fields.items():
            setattr(holder, name, value)
    if "elsewhere" in saved:
        _put_elsewhere(runner, saved)
    runner_envs.on_each(runner, wrappers.follow_copies)
    spaces = runner_envs.sampled_spaces(runner)
    for space, generator in zip(spaces, episodes["spaces"], strict=False):
        space._np_random = generator
    runner.metrics.set_state(episodes["metrics"])
    _put_unsent(runner, episodes.get("unsent", {}))
    if getattr(runner, "_cached_to_module", None) and runner._device.type != "cpu":
        runner._cached_to_module = to_device(runner._cached_to_module, runner._device)
    ordering.set_episode_ids(runner, episodes.get("ids"))


def _put_elsewhere(runner: EnvRunner, saved: schema.InFlight) -> None:
    jobs = [partial(_load_with_rngs, saved=each) for each in saved["elsewhere"]]
    runner_envs.on_each(runner, *jobs)
    if not runner._needs_initial_reset:
        are_done = [not episode.is_reset for episode in getattr(runner, versions.EPISODES)]
        subprocesses.set_done(runner_envs.vector_of(runner), are_done)


def _dump_with_rngs(env: Env) -> tuple[schema.Pickled, schema.Pickled, schema.Rngs]:
    return *snapshot.dumps(env), get_rngs()


def _load_with_rngs(env: Env, saved: tuple[schema.Pickled, schema.Pickled, schema.Rngs]) -> None:
    snapshot.loads(env, saved[0], saved[1])
    set_rngs(saved[2])


def _capture_unsent(runner: EnvRunner, learned: Digests, saved: schema.InFlight) -> None:
    """Saves the runner's weights where they are not the learned ones, which a restore sends.

    A sync may have left a module out, been due only later, or been ignored for its sequence number.
    """
    unsent = {}
    for name, network in stack_of(runner).networks(runner).items():
        if modules.differs(network, learned.get(name, {})):
            unsent[name] = dict(network.state_dict())
        elif weights := modules.unsent(network):
            unsent[name] = weights
    if unsent:
        saved["unsent"] = pickler.dumps(unsent)
    if learned and hasattr(runner, "_weights_seq_no"):
        saved["weights_seq_no"] = runner._weights_seq_no


def _put_unsent(runner: EnvRunner, weights: dict[str, schema.Attributes]) -> None:
    for name, network in stack_of(runner).networks(runner).items():
        if weights.get(name):
            load_weights(network, weights[name])
