"""Which policy plays which agent, as the new stack asks for it."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Hashable
from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ckpt.errors import UsageError
from rllib_ckpt.evaluation.envs import multi_agent_layer
from rllib_ckpt.reading.files.records import Record
from rllib_ckpt.reading.releases.view import Filter
from rllib_ckpt.rllib.envs.nesting import Env, agents_of
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.rllib.migrated import map_as_on_old_stack, map_to
from rllib_ckpt.rllib.ray_internals.compat import registered_env
from rllib_ckpt.serving import stock_classes
from rllib_ckpt.serving.seating import function_of
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.loading.load_job import Job, trained_by
from rllib_ckpt.transfer.migrating.refusals import refusal

SHARED_ID = "shared_policy"
Episode = list[Any]  # one agent's observations


@dataclasses.dataclass
class Cast:
    module_ids: list[str]  # with those that start fresh
    mapping: Callable[..., str] | None  # None in a single-agent run, whose one agent is None
    playing: dict[Hashable, set[str]]  # by agent
    lacks_spaces: bool = False  # the env states no spaces by agent, as the old stack allowed
    played: dict[Hashable, list[Episode]] = dataclasses.field(default_factory=dict)  # by agent


def cast_of(job: Job, env: Env | None) -> Cast:
    checkpoint = job.checkpoint
    inner = multi_agent_layer(env) if env else None
    ids = [*checkpoint.modules, *job.policy_change.fresh]
    if ids == [DEFAULT_ID] and inner is None:
        return Cast(ids, None, {None: {DEFAULT_ID}})
    if inner is None:
        raise UsageError(
            f"The policies {ids} need their multi-agent env. Pass it as env=... (--env on the "
            "command line)."
        )
    agents = agents_of(inner) or list(inner.reset()[0])
    if ids == [DEFAULT_ID]:  # by which id the new stack tells a single-agent run
        ids, checkpoint.modules = [SHARED_ID], {SHARED_ID: checkpoint.modules[DEFAULT_ID]}
        job.notes.append(f"{DEFAULT_ID} plays several agents, and is now called {SHARED_ID}")
    function = job.overrides.get("policy_mapping_fn", function_of(checkpoint))
    mapping = functools.partial(map_to, ids[0]) if len(ids) == 1 else adapted(job, function, agents)
    playing = {agent: modules_playing(mapping, agent) for agent in agents}
    for agent, found in playing.items():
        if not found or not found <= set(ids):
            problem = f"gives {sorted(found, key=str)} for" if found else "fails for"
            raise UsageError(
                f"The policy_mapping_fn {problem} agent {agent!r}, and the policies are {ids}. "
                "Pass `policy_mapping_fn=lambda agent_id, episode, **kwargs: ...`."
            )
    actions = inner.action_spaces or getattr(inner.action_space, "spaces", None)
    has_spaces = isinstance(actions, dict) and set(agents) <= set(actions)
    return Cast(ids, mapping, playing, lacks_spaces=not (has_spaces and inner.possible_agents))


def with_spaces_by_agent(job: Job, env: Any, cast: Cast) -> type:
    """Returns an env class in which each agent has the spaces of a policy that plays it."""
    if isinstance(env, str):
        env = registered_env(env) or pkgutil.resolve_name(":".join(env.rsplit(".", 1)))
    modules = job.checkpoint.modules
    players = {a: modules[min(ids & modules.keys() or modules)] for a, ids in cast.playing.items()}
    observations = {agent: module.observation_space for agent, module in players.items()}
    actions = {agent: module.action_space for agent, module in players.items()}
    job.notes.append(f"the env is given the agents {list(players)}, with their policies' spaces")

    class EnvWithSpacesByAgent(MultiAgentEnv):
        """RLlib takes a class, and this one is pickled by value. It makes the user's own env."""

        def __new__(cls, config: object = None) -> Any:
            made = env(config)
            inner = made.unwrapped
            inner.observation_spaces, inner.action_spaces = dict(observations), dict(actions)
            inner.possible_agents = list(observations)
            inner.agents = inner.agents or list(observations)
            return made

    return EnvWithSpacesByAgent


def trained_ids(job: Job, cast: Cast) -> Any:
    """Returns `policies_to_train`. After `add_policy`, the worker's is later than the config's."""
    checkpoint = job.checkpoint
    decides = trained_by(job.worker.get("is_policy_to_train"))
    is_saved = decides is not None and "policies_to_train" not in job.overrides
    chosen = decides if is_saved else checkpoint.config.get("policies_to_train")
    if chosen is None or len(cast.module_ids) == 1:
        return None
    chosen = stock_classes.real(chosen, "policies_to_train", checkpoint)
    try:
        saved = [
            i for i in checkpoint.modules if (chosen(i, None) if callable(chosen) else i in chosen)
        ]
    except Exception:  # it decides by the batch
        return chosen
    return [*saved, *job.policy_change.fresh]


def filter_by_agent(job: Job, cast: Cast) -> dict[Hashable, str]:
    """Returns the policy whose saved filter each agent gets. The old stack keeps one per policy."""
    modules = {i: each for i, each in job.checkpoint.modules.items() if each.weights}
    filters: dict[str, Filter] = {i: each.filter for i, each in modules.items() if each.filter}
    if not filters:
        return {}
    if bare := [i for i in modules if i not in filters]:
        raise refusal(
            f"Policy {next(iter(filters))}", f"an observation filter that {bare[0]} lacks"
        )
    chosen = {}
    for agent, playing in cast.playing.items():
        if not (theirs := sorted(playing & filters.keys())):
            continue
        if not filters[theirs[0]].is_like(*(filters[i] for i in theirs[1:])):
            raise refusal(f"Agent {agent!r}", f"one observation filter for each of {theirs}")
        chosen[agent] = theirs[0]
    for policy_id, saved in filters.items():
        if not any(saved.is_like(filters[i]) for i in chosen.values()):
            raise refusal(f"Policy {policy_id}", "an observation filter and no agent to play")
    return chosen


def adapted(job: Job, function: Any, agents: list[Hashable]) -> Callable[..., str]:
    """Returns a `policy_mapping_fn` that the new stack can call."""
    if isinstance(function, Record) and not is_rllibs(function):
        advice = ", or pass `policy_mapping_fn=...` to `load_algorithm`"
        raise stock_classes.refusal(function.name, "policy_mapping_fn", job.checkpoint, advice)
    if all(modules_playing(function, agent) for agent in agents):
        return function
    return functools.partial(map_as_on_old_stack, function)
