"""Making ready to play an exported file, on the task that `shipping.py` has put into it."""

import contextlib
import copy
import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium as gym

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.evaluation import envs
from rllib_ckpt.evaluation.episodes import Stage
from rllib_ckpt.evaluation.players import (
    OpponentChoice,
    Players,
    Side,
    best_fitting,
    named_side,
    ready_made,
    seats_in,
)
from rllib_ckpt.evaluation.wrapping import (
    OF_POLICY,
    OR_FRESH,
    Wrapping,
    is_passing,
    require_wrappers,
)
from rllib_ckpt.rllib.envs.nesting import Env, layers, nested
from rllib_ckpt.serving import exported
from rllib_ckpt.serving.as_json import decode
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.state.tree import PLAIN, preserved


@contextlib.contextmanager
def staged(
    path: Any,
    env: Any,
    env_config: Mapping[str, Any] | None,
    fresh_env: bool,
    opponent: OpponentChoice | None,
    side: Iterable[Hashable] | None,
    renders: bool,
    trusted: bool,
    config: Any,
    policy_id: str | None,
    device: Any,
) -> Iterator[Stage]:
    is_bare = config == {"env_config": None}
    actor = exported.load(
        path, trusted, device, config=None if is_bare else config, policy_id=policy_id
    )
    task, changes = actor.about["task"], dict(env_config or {})

    def real(value: Any, role: str) -> Any:
        if role == "env_config" and not is_bare and (keys := task["withheld"] - changes.keys()):
            raise UsageError(
                f"{path} does not hold {sorted(keys)} of its env_config. Pass them as "
                "env_config={...} (--set KEY=VALUE)."
            )
        return value

    settings = envs.updated({} if is_bare else decode(task["env_config"]), changes)
    recipe = envs.Recipe(str(path), trusted, task["env"], settings, real, task["worker"])
    with envs.opened(recipe, env, renders) as made, contextlib.ExitStack() as stack:
        recipe.require_used(changes, env)
        wrapped = envs.with_atari_wrappers(made, task["atari"], settings)
        wrapping = Wrapping(decode(task["normalizers"]), wrapped)
        wrapping.require_statistics(path, fresh_env)
        _normalize_once(actor, wrapping, stack)
        values = [] if fresh_env else _attributes(actor, made, envs.is_built(env), changes)
        with explained(
            f"The env cannot take its state from {path}", f"Give the env of the run, or {OR_FRESH}."
        ):
            shown = _lasting(made, values)
        if shown and changes:
            raise UsageError(
                f"The run had changed {', '.join(shown)}, and nothing tells whether env_config is "
                f"to undo that. Leave it out, or {OR_FRESH}."
            )
        of_policy = [each for each in values if isinstance(each[0], OF_POLICY)]
        players = _FilePlayers(actor, wrapping, opponent, side, trusted)
        yield Stage(
            made, players, functools.partial(_put, of_policy), actor.source, recipe.task(env, shown)
        )


class _FilePlayers(Players):
    """Lets the file play every agent that the opponent does not."""

    def __init__(
        self, actor: exported.FileActor, wrapping: Wrapping, given: Any, side: Any, trusted: bool
    ) -> None:
        self._actor, opponent, sides = actor, None, list[Side]()
        if given is not None:
            if not (opponent := ready_made(given, trusted)):
                raise UsageError(
                    f"A file plays against 'random' or another file, not {given!r}. Export that."
                )
            agents = seats_in(wrapping.env)
            if side is None and len(agents) > 2:
                raise UsageError(f"Name the policy's agents among {agents} as side=[...] (--side).")
            own = [agent for agent in agents if str(agent) in actor.about["task"]["agents"]]
            fitting = best_fitting(
                wrapping.env, own or agents, actor.observation_space, actor.action_space
            )
            sides = [(agent,) for agent in fitting] if side is None else [named_side(agents, side)]
        super().__init__(wrapping, opponent, sides)

    def _policy_of(self, agent: Hashable) -> str:
        return self._actor.source["policy_id"]

    def _action_space(self) -> gym.Space:
        return self._actor.action_space

    def _load(self, policy_id: str | None, agent: Hashable) -> Policy:
        envs.check_actions(self.wrapping.env, agent, self._actor.action_space)
        return Policy(self._actor.another())


def _normalize_once(
    actor: exported.FileActor, wrapping: Wrapping, stack: contextlib.ExitStack
) -> None:
    """Lets either the file or the env apply the statistics, as the file was exported."""
    path, normalizes = actor.source["path"], actor.about["task"]["wrappers"]
    bearing = [each for each in wrapping.missing if each["of"] != "reward" or actor.takes_reward]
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


def _attributes(
    actor: exported.FileActor, env: Env, is_built: bool, changes: dict[str, Any]
) -> _Values:
    """Returns what the run had changed in the env and the user's wrappers."""
    path, task, found = actor.source["path"], actor.about["task"], []
    present = list(nested(env).values())
    require_wrappers(path, set(task["needs"]) - {type(each).__name__ for each in present})
    for key, saved in task["state"].items():
        kind, _, number = key.partition("#")
        alike = [each for each in present if kind in (cls.__name__ for cls in type(each).__mro__)]
        for owner in alike[int(number or 1) - 1 :][:1]:
            if is_built and not isinstance(owner, gym.Wrapper):
                continue
            for name in saved["withheld"]:
                if not is_passing(env, owner, name):
                    raise UsageError(
                        f"The run had changed `{name}` of {kind}, which {path} does not hold. Give "
                        f"an env that has it, and {OR_FRESH}."
                    )
            values = decode(saved["values"]).items()
            found += [(owner, name, v) for name, v in values if name.strip("_") not in changes]
    return found


def _lasting(env: Env, values: _Values) -> dict[str, Any]:
    """Puts them in, and returns the task's numbers and texts that differ and outlast a reset."""
    built = [getattr(owner, name, None) for owner, name, _ in values]
    _put(values)
    if values:
        env.reset(seed=0)
    found: dict[str, Any] = {}
    for (owner, name, saved), first in zip(values, built, strict=True):
        three = saved, getattr(owner, name, None), first
        if all(type(each) in PLAIN for each in three) and three[0] == three[1] != three[2]:
            found |= (
                {} if isinstance(owner, OF_POLICY) else {f"{type(owner).__name__}.{name}": saved}
            )
    _put(values)
    return found


def _put(values: _Values) -> None:
    for owner, name, value in values:
        vars(owner)[name] = copy.deepcopy(value)
