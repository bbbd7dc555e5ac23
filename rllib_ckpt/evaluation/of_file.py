"""Making ready to play an exported file, on the task that `shipping.py` has put into it."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.evaluation import atari, envs, players
from rllib_ckpt.evaluation.episodes import Request, Stage
from rllib_ckpt.evaluation.wrapping import (
    GENERATORS,
    OF_POLICY,
    OR_FRESH,
    Wrapping,
    is_of_task,
    require_wrappers,
)
from rllib_ckpt.rllib.envs.nesting import Env, layers, nested
from rllib_ckpt.rllib.envs.normalizers import bearing_on_actions
from rllib_ckpt.serving import exported
from rllib_ckpt.serving.as_json import decode
from rllib_ckpt.serving.exported import FileActor
from rllib_ckpt.state.tree import preserved


@contextlib.contextmanager
def staged(path: Any, asked: Request) -> Iterator[Stage]:
    env, changes, is_bare = asked.env, asked.env_config, asked.config == {"env_config": None}
    unfit = {"config": None if is_bare else asked.config, "policy_id": asked.policy_id}
    actor = exported.load(path, asked.trusted, asked.device, **unfit)
    task, saved = actor.about["task"], actor.about["task"]["env_config"]

    def real(value: Any, role: str) -> Any:
        if role == "env_config" and not is_bare and (keys := saved["withheld"] - changes.keys()):
            raise UsageError(
                f"{path} does not hold {sorted(keys)} of its env_config. Pass them as "
                "env_config={...} (--set KEY=VALUE), or all of it with config={'env_config': None}."
            )
        return value

    settings = envs.updated({} if is_bare else decode(saved["values"]), changes)
    recipe = envs.Recipe(str(path), asked.trusted, task["env"], settings, real, task["worker"])
    recipe.replaced = task.get("replaced_envs", ())  # which an earlier release's file lacks
    with envs.opened(recipe, env, asked.renders) as made, contextlib.ExitStack() as stack:
        recipe.require_used(changes, env)
        wrapped = atari.with_atari_wrappers(made, task["atari"], settings)
        wrapping = Wrapping(decode(task["normalizers"]), wrapped)
        wrapping.require_statistics(path, asked.fresh_env)
        wrapping.keep_statistics(stack)
        _normalize_once(actor, wrapping, stack)
        values = [] if asked.fresh_env else _attributes(actor, wrapping, asked)
        with explained(f"The env cannot take its state from {path}", f"To go on, {OR_FRESH}."):
            shown = _lasting(made, values)
        if shown and changes:
            raise UsageError(
                f"The run had changed {', '.join(shown)}, and nothing tells whether env_config is "
                f"to undo that. Leave it out, or {OR_FRESH}."
            )
        anew = functools.partial(_put, [each for each in values if isinstance(each[0], OF_POLICY)])
        seated = players.Players(wrapping, actor, *_opposition(actor, made, asked))
        yield Stage(made, seated, anew, actor.source, recipe.task(env, shown))


def _opposition(actor: FileActor, env: Env, asked: Request) -> tuple[Any, list[players.Side]]:
    """Returns the opponent, and the sides that the file takes against it."""
    if asked.opponent is None:
        return None, []
    if not (opponent := players.ready_made(asked.opponent, asked.trusted)):
        raise UsageError(f"A file does not play against {asked.opponent!r}. Export that too.")
    agents = players.seats_in(env)
    if asked.side is not None:
        return opponent, [players.named_side(agents, asked.side)]
    task = actor.about["task"]
    had = task["only"] or task["agents"]
    own = [agent for agent in agents if had is None or str(agent) in had]
    fitting = players.best_fitting(env, own or agents, actor)
    if len(agents) > 2 or not (own or len(fitting) == 1):
        raise UsageError(f"Name the policy's agents among {agents} as side=[...] (--side).")
    return opponent, [(agent,) for agent in fitting]


def _normalize_once(actor: FileActor, wrapping: Wrapping, stack: contextlib.ExitStack) -> None:
    """Lets either the file or the env apply the statistics, as the file was exported."""
    path, normalizes = actor.source["path"], actor.about["task"]["wrappers"]
    bearing = bearing_on_actions(wrapping.missing, actor.takes_reward)
    if bearing and not normalizes:
        raise UsageError(
            f"{path} takes what {bearing[0]['wrapper']} gives, and this env has no such wrapper. "
            "Give as env (--env) one that is wrapped as in the run."
        )
    if normalizes and actor.takes_reward and wrapping.tap:
        raise UsageError(f"{path} normalises rewards itself. Give an env (--env) that does not.")
    is_after = False  # the normaliser, where an export has allowed only a clip
    for each in reversed(layers(wrapping.env)) if normalizes else ():
        is_after |= isinstance(each, gym.wrappers.NormalizeObservation)
        if is_after and isinstance(each, gym.ObservationWrapper):
            stack.enter_context(preserved(each, observation=lambda obs: obs))


_Values = list[tuple[object, str, Any]]  # a layer of the env, an attribute, and its saved value


def _attributes(actor: FileActor, wrapping: Wrapping, asked: Request) -> _Values:
    """Returns what the run had changed in the env and the user's wrappers."""
    path, task, found = actor.source["path"], actor.about["task"], []
    require_wrappers(path, task["needs"], env := wrapping.env)
    present, changes = list(nested(env).values()), asked.env_config
    for key, saved in task["state"].items():
        kind, _, number = key.partition("#")
        alike = [each for each in present if kind in (cls.__name__ for cls in type(each).__mro__)]
        for owner in alike[int(number or 1) - 1 :][:1]:
            if envs.is_built(asked.env) and not isinstance(owner, gym.Wrapper):
                continue
            for name in saved["withheld"]:
                if not _is_reset(env, owner, name):
                    raise UsageError(
                        f"The run had changed `{name}` of {kind}, which {path} does not hold. Give "
                        f"an env that has it, and {OR_FRESH}."
                    )
            values = decode(saved["values"]).items()
            found += [(owner, name, v) for name, v in values if name.strip("_") not in changes]
    return found


def _is_reset(env: Env, owner: object, name: str) -> bool:
    """Tells whether an attribute is a matter of chance, or a reset gives it a value of its own."""
    if isinstance(getattr(owner, name, None), GENERATORS):
        return True
    with contextlib.suppress(Exception), preserved(owner, **{name: (other := object())}):
        env.reset(seed=0)
        return getattr(owner, name) is not other
    return False


def _lasting(env: Env, values: _Values) -> dict[str, Any]:
    """Puts them in, and returns the task's numbers and texts that differ and outlast a reset."""
    if not values:
        return {}
    env.reset(seed=0)
    built = [getattr(owner, name, None) for owner, name, _ in values]
    _put(values)
    env.reset(seed=0)
    found = {}
    for (owner, name, saved), first in zip(values, built, strict=True):
        if is_of_task(owner, saved, getattr(owner, name, None), first):
            found[f"{type(owner).__name__}.{name}"] = saved
    _put(values)
    return found


def _put(values: _Values) -> None:
    for owner, name, value in values:
        if not (isinstance(value, gym.Space) and value == getattr(owner, name, None)):
            vars(owner)[name] = copy.deepcopy(value)
