"""A runner's envs, on both stacks: their wrappers' state, listed attributes and action spaces."""

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import gymnasium as gym
import tree
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rllib_ckpt import credentials, schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib import settings
from rllib_ckpt.rllib.envs import nesting, snapshot, subprocesses, wrappers
from rllib_ckpt.rllib.envs.nesting import Env, layers
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.ray_types import EnvRunner, RLlibCallback
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.rllib.user_state import algorithm_attributes, marks, scopes, sharing
from rllib_ckpt.schema import Attributes
from rllib_ckpt.state import renaming
from rllib_ckpt.state.attributes import DECLARATION, declared, put, take
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.origins import is_a

Result = TypeVar("Result")


def vector_of(runner: EnvRunner) -> Any:
    return stack_of(runner).runners.vector_of(runner)


def sub_envs(runner: EnvRunner) -> list[Env]:
    return stack_of(runner).runners.sub_envs(runner)


def are_in_subprocesses(runner: EnvRunner) -> bool:
    return isinstance(vector_of(runner), gym.vector.AsyncVectorEnv)


def local(runner: EnvRunner) -> list[Env]:
    """Returns the envs that are in the runner's process. The old stack's may be actors."""
    return [] if are_in_subprocesses(runner) else list(filter(nesting.is_env, sub_envs(runner)))


def on_each(runner: EnvRunner, *jobs: Callable[[Env], Result]) -> list[Result]:
    """Runs the jobs, in turn, on the runner's envs, each in the process that it lives in."""
    if are_in_subprocesses(runner):
        count = vector_of(runner).num_envs
        turns = list(itertools.islice(itertools.cycle(jobs), count))
        return subprocesses.in_subprocesses(vector_of(runner), turns)
    return [job(env) for env, job in zip(local(runner), itertools.cycle(jobs))]


def note_made(runner: EnvRunner) -> None:
    for env in local(runner)[:1]:
        wrappers.note_made(env)


class NewEnvs(RLlibCallback):
    """A callback for envs that the new stack makes anew, for a curriculum or after a failure."""

    def on_environment_created(self, *, env_runner: EnvRunner, **kwargs: object) -> None:
        record_wrappers(env_runner, is_remade=True)
        if options_of(env_runner.config).exact_resume:
            on_each(env_runner, snapshot.watch)


def record_wrappers(runner: EnvRunner, is_remade: bool = False) -> None:
    """Records the baselines of the envs and their wrappers.

    A restore makes envs anew only for another `env_config`. Otherwise it finds the first ones, so
    it is from those that a later env has to differ.
    """
    config, stack = runner.config, stack_of(runner).runners
    credentials.remember(config.env_config)
    with sharing.apart():
        given = {"env_config": _described(runner), "by": marks.script_of(stack.env_maker(runner))}
        setup = wrappers.Setup(
            scopes.saves_unlisted(config),
            given,
            scopes.seed_of(config),
            is_played=stack.plays_at_build(runner),
            is_exact=options_of(config).exact_resume,
        )
        then, firsts = vars(runner).get("_ckpt_first_envs", (None, []))
        earlier = firsts if is_remade and then == given["env_config"] else []
        jobs = [
            partial(wrappers.record, setup=setup, place=f"{runner.worker_index}.{i}", earlier=each)
            for i, each in enumerate(earlier or [{}] * config.num_envs_per_env_runner)
        ]
        found = on_each(runner, *jobs)
    if not is_remade:
        runner._ckpt_first_envs = given["env_config"], found


def capture_wrappers(runner: EnvRunner, saved: schema.Runner) -> None:
    unlisted = scopes.saves_unlisted(runner.config)
    is_exact = options_of(runner.config).exact_resume
    found = on_each(runner, partial(wrappers.take, saves_unlisted=unlisted, is_exact=is_exact))
    if any(packed[0]["objects"] for packed, _ in found):
        saved["wrappers"] = [packed for packed, _ in found]
    if any(normalizers for _, normalizers in found):
        saved["normalizers"] = [normalizers for _, normalizers in found]
    if unlisted and (envs := local(runner)):
        seen = wrappers.set_up_of(envs[0])
        if any(seen.values()):
            saved["set_up"] = seen


def are_as_built(runner: EnvRunner) -> bool:
    """Tells whether the envs are from the first `env_config`, and not from a curriculum's."""
    then, _ = vars(runner).get("_ckpt_first_envs", (_described(runner), []))
    return then == _described(runner)


def _described(runner: EnvRunner) -> object:
    return credentials.without(settings.describe(runner.config.env_config))


def review(runner: EnvRunner, saved: schema.Runner) -> list[Finding]:
    unlisted, listed = scopes.saves_unlisted(runner.config), saved["state"][0]["envs"]
    job = partial(wrappers.review, saves_unlisted=unlisted)
    jobs = [partial(job, saved=each) for each in saved.get("wrappers", ())]
    found = [each for some in (on_each(runner, *jobs) if jobs else ()) for each in some]
    for env, values in zip(local(runner), listed, strict=False):
        found += algorithm_attributes.unclaimed(values, nesting.nested(env).values())
    return found


def restore_wrappers(
    runner: EnvRunner, saved: list[schema.Packed], put_listed: Callable[[], None]
) -> str | None:
    """Returns what to say, if an env cannot take its data."""
    if not saved:
        return None
    unlisted = scopes.saves_unlisted(runner.config)

    def on_all(job: Callable[..., Result]) -> list[Result]:
        return on_each(runner, *(partial(job, saved=s, saves_unlisted=unlisted) for s in saved))

    with sharing.apart(sharing.Session(is_restore=True)):  # what the trials change is put again
        has_changed = any(on_all(wrappers.try_out))
    sharing.current().note_change()
    put_listed()
    messages = on_all(wrappers.put)
    if has_changed:  # an env or a wrapper also keeps count of the episode under way
        stack_of(runner).runners.restart_episodes(runner)
    return next(filter(None, messages), None)


def doubts_of(runner: EnvRunner) -> dict[wrappers.Place, str]:
    """Returns what to say of the restored values that have outlasted a reset.

    One env's reset may have picked the same object again, so all of them have to agree.
    """
    found = [item for each in on_each(runner, wrappers.doubts_of) for item in each.items()]
    gone = {at for at, text in found if not text}
    return {at: text for at, text in found if at not in gone}


def capture_attributes(runner: EnvRunner) -> list[dict[str, Attributes]]:
    found = []
    for env in sub_envs(runner):
        if taken := {name: take(each) for name, each in _by_name(env).items() if declared(each)}:
            found.append(taken)
    return found


def put_attributes(runner: EnvRunner, saved: list[dict[str, Attributes]], moved: bool) -> None:
    if not saved or not (found := sub_envs(runner)):
        return
    new_name = renaming.current().new_name
    for env, by_name in zip(found, itertools.cycle(saved)):
        parts = {name: name.partition("#") for name in by_name}
        values = {new_name(kind) + "".join(rest): by_name[n] for n, (kind, *rest) in parts.items()}
        for name, each in _by_name(env).items():
            # Format 1 has one entry for all the layers of a class.
            put(each, values.get(name, values.get(type(each).__name__, {})), moved)


def sampled_spaces(runner: EnvRunner) -> list[gym.Space]:
    """Returns the spaces from which random actions are drawn, each with a generator of its own."""
    holders = stack_of(runner).runners.explorers(runner)
    spaces = [getattr(h, name, None) for h in holders for name in ("action_space", "action_spaces")]
    spaces += [getattr(holder, name) for holder, name in own_spaces(runner)]
    structs = [get_base_struct_from_space(s) if isinstance(s, gym.Space) else s for s in spaces]
    return [space for space in tree.flatten(structs) if isinstance(space, gym.Space)]


def own_spaces(runner: EnvRunner) -> list[tuple[Any, str]]:
    """Returns where modules and policies hold an action space, from which a random one draws."""
    return [
        (holder, name)
        for _, holder in sorted(stack_of(runner).members(runner).items())
        for name, value in vars(holder).items()
        if "action_space" in name and isinstance(value, gym.Space)
    ]


def seed_spaces(runner: EnvRunner, seed: int) -> None:
    for position, space in enumerate(sampled_spaces(runner)):
        space.seed(seed + 1000 * (runner.worker_index or 0) + position)


def refuse_unreachable_state(runner: EnvRunner) -> None:
    vector = vector_of(runner)
    if isinstance(vector, gym.vector.AsyncVectorEnv):
        declares = any(vector.call("has_wrapper_attr", DECLARATION))
        setting = "gym_env_vectorize_mode='sync'"
    elif is_a(vector, "RemoteBaseEnv"):
        declares = any(hasattr(layer, DECLARATION) for layer in layers(runner.env))
        setting = "remote_worker_envs=False"
    else:
        return
    if declares:
        raise UsageError(
            f"The env has `{DECLARATION}`, which cannot be saved from another process. "
            f"Use {setting}."
        )


def close(envs: list[gym.Env]) -> None:
    for env in envs:
        with contextlib.suppress(Exception):  # it is being thrown away
            env.close()


def _by_name(env: Env) -> dict[str, Env]:
    numbered = scopes.numbered("", nesting.nested(env).values())
    return {key.removeprefix("/"): each for key, each in numbered.items()}
