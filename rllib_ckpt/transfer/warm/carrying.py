"""What has to go with the weights: filters, and the state of wrappers and connectors.

Each is loaded, skipped on request, or refused. What a module that gets no weights acts with stays.
What takes a runner or an env runs in its process.
"""

import copy
from collections.abc import Collection, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import short_name
from rllib_ckpt.reading.releases.roles import Shape
from rllib_ckpt.reading.releases.view import Checkpoint, Filter, pooled, sampling
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.envs import nesting, normalizers, wrappers
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.envs.wrappers import data_of
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state import changes
from rllib_ckpt.schema import Attributes
from rllib_ckpt.serving import saved_networks
from rllib_ckpt.serving.saved_networks import rebuilding
from rllib_ckpt.serving.stacks import new_pipelines
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.warm import transplant, warm_stacks
from rllib_ckpt.transfer.warm.plan import FILTER, Plan, full_name
from rllib_ckpt.transfer.warm.transplant import ConnectorState, own_connectors, own_wrappers

_NORMALIZERS = {
    "observation": "wrappers.NormalizeObservation",
    "reward": "wrappers.NormalizeReward",
}
_UNTRUSTED = "loading its state runs the checkpoint's code. If you trust that, pass trusted=True"

_TRIAL_STEPS = 3


class Survey(NamedTuple):
    """A runner's wrappers and connectors."""

    normalizers: list[list[schema.Normalizer]]  # of each env
    episodic: dict[str, set[str] | None]  # of the user's wrappers that were tried out
    connectors: list[str]  # the user's
    data: dict[str, Attributes]  # of the user's wrappers and connectors, if it was asked for


# Filters


def add_filters(plan: Plan, agent_id: Hashable) -> None:
    shapes, checkpoint = transplant.filter_shapes(plan.target), plan.source.checkpoint
    config, ids = plan.target.config, plan.shapes if shapes else ()
    before = {i: warm_stacks.filters_before(config, i, shapes, plan.seats_of(i)) for i in ids}
    plan.mine += [full_name(i, FILTER) for i, keys in before.items() if keys]
    for target_id, source_id in plan.pairs.items():
        name, keys = full_name(target_id, FILTER), before.get(target_id, {})
        saved = checkpoint.filters(source_id) if checkpoint else {}
        plan.theirs += [full_name(source_id, FILTER)] * bool(saved)
        if plan.selection.skips(target_id, FILTER) or not plan.takes_inputs(target_id):
            continue
        if saved and not keys:
            problem = "the weights were trained with a MeanStdFilter, and the target has none"
            plan.refuse(name, f"{problem}. {warm_stacks.how_to_add_a_filter(config)}")
        elif keys and not saved:
            plan.refuse(name, f"the target has a MeanStdFilter, and {_lack(plan, True)}")
        for key, agent in keys.items() if saved else ():
            plan.givers[target_id, agent] = giver = _giver(plan, target_id, saved, agent, agent_id)
            chosen = saved[giver].reordered(plan.input_positions(target_id))
            if obstacle := _put_filter(plan, target_id, key, chosen, shapes[key]):
                plan.refuse(name, obstacle)
            plan.loaded[name] = full_name(source_id, FILTER)


def _giver(
    plan: Plan, target_id: str, saved: dict[Hashable, Filter], agent: Hashable, given: Hashable
) -> Hashable:
    """Returns the source's agent whose filter the target's `agent` is to have."""
    checkpoint, source_id = plan.source.checkpoint, plan.pairs[target_id]
    if None in saved or checkpoint is None:
        return None
    if given is not None:
        if named := [each for each in saved if str(each) == str(given)]:
            return named[0]
        raise UsageError(f"{plan.source.name} has no agent {given!r}. The agents: {list(saved)}.")
    if source_id == target_id and agent in saved:
        # Where seats are drawn by lot, a short record lacks some of each module's. So it is enough
        # that the module shares a seat with one that has played the agent.
        recorded = checkpoint.seats()
        others = recorded.get(str(agent), set())
        if any(source_id in each and each & others for each in recorded.values()):
            return agent
    played = plan.agents_played(checkpoint, source_id, saved)
    candidates = played or list(saved)
    is_one = Filter.is_like(*(saved[each] for each in candidates))
    if agent in candidates and (played is not None or is_one):
        return agent
    if is_one:
        return candidates[0]
    problem = f"{source_id!r} has played {candidates}"
    advice = ""
    if played is None:
        problem = f"it does not record which of {candidates} {source_id!r} has played"
        if not checkpoint.folder.trusted:
            advice = ", or pass trusted=True to have its policy_mapping_fn asked"
    raise UsageError(
        f"Each agent of {plan.source.name} has its own filter, and {problem}. Pass the one whose "
        f"filter is to be loaded as agent_id{advice}."
    )


def _put_filter(
    plan: Plan, target_id: str, key: Hashable, chosen: Filter, shapes: list[Shape]
) -> str | None:
    """Adds a filter to the plan, or returns why it cannot be loaded."""
    if chosen.shapes != shapes:
        return "the target's MeanStdFilter is for observations of another shape than the source's"
    if not chosen.is_like(plan.transplant.filters.setdefault(key, chosen)):
        return f"agent {key!r} has one filter, and gets another module's already"
    if key in plan.seating and (others := plan.bystanders(key)):
        present = plan.view.filters(target_id)[key]
        if any(each.count for each in present.stats) and not chosen.is_like(present):
            return f"agent {key!r} has one filter, {_shared_with(others)}"
    return None


# Wrappers and connectors


def add_learned(plan: Plan) -> None:
    source = plan.source
    if source.algorithm is plan.target or not any(map(plan.takes_inputs, plan.pairs)):
        return
    checkpoint = source.checkpoint
    if source.algorithm and checkpoint and not checkpoint.extras:
        theirs = _survey(source.algorithm, (), with_data=True)
        mine = _survey(plan.target, list(theirs.data), with_data=True)
        saved = pooled(theirs.normalizers)
        _refuse_unrecorded(plan, mine, theirs)
    else:
        tried = list(_saved_wrappers(checkpoint)[0]) if checkpoint else []
        mine = _survey(plan.target, tried, with_data=False)
        saved = checkpoint.normalizers() if checkpoint else []
    present = pooled(mine.normalizers)
    for of, name in _NORMALIZERS.items():
        wanted, found = ([n for n in each if n["of"] == of] for each in (saved, present))
        _add_normalizers(plan, name, wanted, found)
    if checkpoint:
        _add_wrappers(plan, checkpoint, mine)
        _add_connectors(plan, checkpoint, mine)


def _add_normalizers(
    plan: Plan, name: str, saved: list[schema.Normalizer], present: list[schema.Normalizer]
) -> None:
    plan.theirs += [name] * bool(saved)
    plan.mine += [name] * bool(present)
    if not (saved or present) or plan.selection.skips(DEFAULT_ID, name):
        return
    if len(saved) == 1:  # as from one agent's env to those of many
        saved = saved * max(len(present), 1)
    if not present:
        problem = "the weights were trained behind it, and the target's env has none"
    elif not saved:
        problem = f"the target's env has one, and {_lack(plan, False)}"
    elif differences := compare(_setting(saved), _setting(present)):
        problem = f"it is not placed or shaped as in the source's env ({differences[0]})"
    elif _would_change(saved, present) and (others := plan.bystanders()):
        problem = f"the env has one for all agents, {_shared_with(others)}"
    else:
        plan.transplant.normalizers += saved
        plan.loaded[name] = name
        return
    if name == _NORMALIZERS["observation"] or _takes_reward(plan):
        plan.refuse(name, problem)


def _setting(normalizers: list[schema.Normalizer]) -> list[dict[str, object]]:
    """Returns what their statistics do not bring along."""
    return [
        {"shape": each["mean"].shape, "clip": each.get("clip"), "outside": each["outside"]}
        for each in normalizers
    ]


def _would_change(saved: list[schema.Normalizer], present: list[schema.Normalizer]) -> bool:
    return any(
        mine["count"] >= 1 and compare((mine["mean"], mine["variance"]), (s["mean"], s["variance"]))
        for s, mine in zip(saved, present, strict=True)
    )


def _takes_reward(plan: Plan) -> bool:
    listed = plan.view.env_to_module.connectors if plan.view.env_to_module else []
    models = [plan.view.modules[i].config.get("model", {}) for i in plan.transplant.weights]
    settings = [*(each.kwargs for each in listed), *models]
    keys = "n_prev_rewards", "lstm_use_prev_reward", "attention_use_n_prev_rewards"
    return any(each.get(key) for each in settings for key in keys)


def _add_wrappers(plan: Plan, checkpoint: Checkpoint, mine: Survey) -> None:
    entries, saved = _saved_wrappers(checkpoint)
    objects = {}
    for key, entry in entries.items():
        plan.theirs.append(name := _name(key))
        lasting = _lasting(schema.names_in(entry), key, mine)
        if plan.selection.skips(DEFAULT_ID, name) or not lasting:
            continue
        if key not in mine.episodic:
            # Counts are no statistics, nor is the state of an env that holds one for each agent.
            is_wrapper = list(checkpoint.modules) == [DEFAULT_ID] or "env" in entry["present"]
            has_floats = any(isinstance(value, float) for value in entry["plain"].values())
            if is_wrapper and (has_floats or entry["pieces"]):
                plan.refuse(name, "it has state in the source's env, and the target's env has none")
        elif others := plan.bystanders():
            plan.refuse(name, f"the env has one for all agents, {_shared_with(others)}")
        elif not checkpoint.folder.trusted:
            plan.refuse(name, _UNTRUSTED)
        else:
            objects[key] = saved[0]["objects"][key]
            plan.loaded[name] = name
    if objects:
        plan.transplant.wrappers = {**saved[0], "objects": objects}, saved[1]


def _add_connectors(plan: Plan, checkpoint: Checkpoint, mine: Survey) -> None:
    """Adds the user's connectors. Whether one that is left out matters shows in the proof."""
    changed, keys = saved_connectors(checkpoint), []
    for key in changed:
        plan.theirs.append(name := _name(key))
        is_wanted = key in mine.connectors and not plan.selection.skips(DEFAULT_ID, name)
        if not is_wanted or plan.bystanders():
            continue
        if not checkpoint.folder.trusted:
            plan.refuse(name, _UNTRUSTED)
            continue
        keys.append(key)
        plan.loaded[name] = name
    if not keys:
        return
    # Their state is taken from connectors that are rebuilt as for serving.
    saved = checkpoint.env_to_module, checkpoint.module_to_env
    with rebuilding(checkpoint, "the connectors"):
        built = own_connectors(p and new_pipelines.build(checkpoint, p, "cpu") for p in saved)
    for key in keys:
        names = {name.partition(".")[0] for name in changed[key]}
        values = {name: getattr(built[key], name) for name in names}
        plan.transplant.connectors[key] = ConnectorState(built[key].get_state(), values)


def _lasting(names: Iterable[str], key: str, mine: Survey) -> list[str]:
    """Returns the attributes of a wrapper on which an action of a later episode may depend."""
    episodic = mine.episodic.get(key, set())
    return [] if episodic is None else [name for name in names if name not in episodic]


def _refuse_unrecorded(plan: Plan, mine: Survey, theirs: Survey) -> None:
    """Refuses any difference, as without `enable` nothing tells the learned from the set."""
    for key in sorted(theirs.data.keys() & mine.data.keys()):
        names, name = _lasting(theirs.data[key], key, mine), _name(key)
        expected, found = ({n: s.data[key].get(n) for n in names} for s in (theirs, mine))
        differences = compare(expected, found)
        plan.theirs += [name] * bool(differences)
        if differences and not plan.selection.skips(DEFAULT_ID, name):
            plan.refuse(
                name,
                f"the source's differs from the target's ({differences[0]}). To have what it "
                "learns loaded, build the source with `enable`",
            )


def _name(key: str) -> str:
    kind = key.partition("/")[2]
    return f"wrappers.{kind}" if wrappers.is_wrapper(key) else f"connectors.{kind}"


def _lack(plan: Plan, is_always_saved: bool) -> str:
    source = plan.source
    is_known = source.algorithm or (source.checkpoint and source.checkpoint.extras)
    if is_known or (is_always_saved and plan.has_connectors):
        return "the weights were trained without one"
    return "the source holds no statistics for it"


def _shared_with(others: list[str]) -> str:
    return (
        f"and {', '.join(others)} would act otherwise with the source's. "
        "Load that too, with `modules`"
    )


# What they have learned, in a checkpoint. They go by keys in `scopes`, as in "wrappers/Scale".


def _saved_wrappers(checkpoint: Checkpoint) -> tuple[dict[str, schema.ChangedAttributes], Any]:
    """Returns the user's wrappers whose state has changed, and the saved state of all."""
    saved = next((r["wrappers"][0] for r in checkpoint.runners() if "wrappers" in r), None)
    entries = wrappers.users_entries(saved[0]) if saved else {}
    changed = {k: v for k, v in entries.items() if wrappers.is_wrapper(k) and schema.names_in(v)}
    return changed, saved


def saved_connectors(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Returns the connectors that have learned something, each with its changed attributes."""
    runner, found = saved_networks.runner_state(checkpoint), dict[str, list[str]]()
    objects = changes.parsed(runner["changes"])["objects"] if "changes" in runner else {}
    saved = checkpoint.env_to_module, checkpoint.module_to_env
    to_module = saved[0].connectors if saved[0] else []
    its_filter = next((each for each in to_module if each.is_filter), None)
    for name, pipeline in zip(connectors.PIPELINES, saved, strict=True):
        classes = []
        for each in pipeline.connectors if pipeline else ():
            classes.append(kind := short_name(each.cls))
            key = f"{name}/{kind}" + (f"#{n}" if (n := classes.count(kind)) > 1 else "")
            changed = schema.names_in(objects[key]) if key in objects else []
            changed += [n for e in runner.get(name, ()) if e["class"] == kind for n in e["kept"]]
            if (each.state or changed) and each is not its_filter:
                found[key] = changed
    return found


# What they have learned, in a live Algorithm


def _survey(algorithm: Algorithm, tried: Collection[str], with_data: bool) -> Survey:
    """Surveys the runners that sample, or those that evaluate if there are no others."""
    job, found = partial(_survey_runner, tried=tried, with_data=with_data), list[Survey]()
    for group in remote.runner_groups(algorithm).values():
        found = sampling(remote.on_runners(group, job))
        if any(each.normalizers for each in found):
            break
    of_envs = [env for each in found for env in each.normalizers]
    return found[0]._replace(normalizers=of_envs) if found else Survey([], {}, [], {})


def _survey_runner(runner: EnvRunner, tried: Collection[str], with_data: bool) -> Survey:
    own = own_connectors(connectors.pipelines_of(runner).values())
    found = runner_envs.on_each(runner, partial(_survey_env, tried=tried, with_data=with_data))
    first = found[0] if found else Survey([], {}, [], {})
    data = {key: data_of(each) for key, each in own.items() if with_data and not each.get_state()}
    of_envs = [env for each in found for env in each.normalizers]
    return Survey(of_envs, first.episodic, list(own), first.data | data)


def _survey_env(env: Env, tried: Collection[str], with_data: bool) -> Survey:
    own = own_wrappers(env)
    episodic = {key: _episodic_attributes(own[key]) for key in own if key in tried}
    data = {key: data_of(each) for key, each in own.items() if with_data}
    return Survey([normalizers.of(env)], episodic, [], data)


# Trying out a copy of a wrapper, to see which of its attributes an action can depend on


class _Echo(gym.Env):
    """Stands for what the wrapper wraps, and starts each episode alike."""

    def __init__(self, env: Env) -> None:
        spaces = copy.deepcopy((env.observation_space, env.action_space))
        self.observation_space, self.action_space = spaces
        self.first = self.obs = self.observation_space.sample()
        self.action = None

    def reset(self, **_: Any) -> Any:
        return copy.deepcopy(self.first), {}

    def step(self, action: Any) -> Any:
        self.obs, self.action = self.observation_space.sample(), action
        return copy.deepcopy(self.obs), 0.0, False, False, {}


def _episodic_attributes(wrapper: Env) -> set[str] | None:
    """Returns the attributes that steps change and a reset sets back, such as a stack of frames.

    None if no attribute matters, as it passes observations and actions on like a counter.
    """
    held = {id(each): each for each in vars(wrapper).values() if nesting.is_env(each)}
    if isinstance(wrapper, gym.RewardWrapper) or len(held) != 1:  # or an env made of others
        return None
    [(address, env)] = held.items()
    try:
        with rngs_preserved():
            inner = _Echo(env)
            copied = copy.deepcopy(wrapper, {address: inner})
            changed, start = compare(copied.reset()[0], inner.first), data_of(copied)
            for _ in range(_TRIAL_STEPS):
                action = inner.action_space.sample()
                changed += compare(copied.step(copy.deepcopy(action))[0], inner.obs)
                changed += compare(action, inner.action)
            end = data_of(copied)
            copied.reset()
    except Exception:  # it needs the real env
        return set()
    if not changed and not isinstance(wrapper, gym.ObservationWrapper | gym.ActionWrapper):
        return None
    again = data_of(copied)
    return {n for n, v in start.items() if compare(v, end.get(n)) and not compare(v, again.get(n))}
