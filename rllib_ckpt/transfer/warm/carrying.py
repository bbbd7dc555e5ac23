"""What has to go with the weights: filters, and the state of wrappers and connectors.

Each is loaded, skipped on request, or refused. What a module that gets no weights acts with stays.
"""

from collections.abc import Hashable, Iterable

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases.roles import Shape
from rllib_ckpt.reading.releases.view import Checkpoint, Filter, pooled
from rllib_ckpt.rllib.envs import wrappers
from rllib_ckpt.state.compare import compare
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.warm import learned, transplant
from rllib_ckpt.transfer.warm.plan import FILTER, Plan
from rllib_ckpt.transfer.warm.sources import full_name

_NORMALIZERS = {
    "observation": "wrappers.NormalizeObservation",
    "reward": "wrappers.NormalizeReward",
}
_UNTRUSTED = "loading its state runs the checkpoint's code. If you trust that, pass trusted=True"


# Filters


def add_filters(plan: Plan, agent_id: Hashable) -> None:
    shapes, checkpoint = transplant.filter_shapes(plan.target), plan.source.checkpoint
    before = {
        i: plan.stack.filters_before(i, shapes, plan.seats_of(i)) for i in plan.shapes if shapes
    }
    plan.mine += [full_name(i, FILTER) for i, keys in before.items() if keys]
    for target_id, source_id in plan.pairs.items():
        name, keys = full_name(target_id, FILTER), before.get(target_id, {})
        saved = checkpoint.filters(source_id) if checkpoint else {}
        plan.theirs += [full_name(source_id, FILTER)] * bool(saved)
        if plan.selection.skips(target_id, FILTER) or not plan.takes_inputs(target_id):
            continue
        if saved and not keys:
            problem = "the weights were trained with a MeanStdFilter, and the target has none"
            plan.refuse(name, f"{problem}. {plan.stack.how_to_add_a_filter(plan.target.config)}")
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
    if source_id == target_id and agent in saved and _takes_turns(checkpoint, source_id, agent):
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


def _takes_turns(checkpoint: Checkpoint, module_id: str, agent: Hashable) -> bool:
    """Tells whether the record shows it sharing a seat with a module that has played `agent`.

    Where seats are drawn by lot, a short record lacks some of each module's.
    """
    recorded = checkpoint.seats()
    others = recorded.get(str(agent), set())
    return any(module_id in each and each & others for each in recorded.values())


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
        theirs = learned.survey(source.algorithm, (), with_data=True)
        mine = learned.survey(plan.target, list(theirs.data), with_data=True)
        saved = pooled(theirs.normalizers)
        _refuse_unrecorded(plan, mine, theirs)
    else:
        tried = list(learned.saved_wrappers(checkpoint)) if checkpoint else []
        mine = learned.survey(plan.target, tried, with_data=False)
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
    if not (saved or present) or _is_skipped(plan, name):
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


def _add_wrappers(plan: Plan, checkpoint: Checkpoint, mine: learned.Survey) -> None:
    keys = []
    for key, entry in learned.saved_wrappers(checkpoint).items():
        plan.theirs.append(name := _name(key))
        if _is_skipped(plan, name) or not _lasting(schema.names_in(entry), key, mine):
            continue
        if key not in mine.episodic:
            if not _may_be_statistics(checkpoint, entry):
                continue
            plan.refuse(name, "it has state in the source's env, and the target's env has none")
        elif others := plan.bystanders():
            plan.refuse(name, f"the env has one for all agents, {_shared_with(others)}")
        elif not checkpoint.folder.trusted:
            plan.refuse(name, _UNTRUSTED)
        else:
            keys.append(key)
            plan.loaded[name] = name
    plan.transplant.wrappers = learned.state_of_wrappers(checkpoint, keys)


def _add_connectors(plan: Plan, checkpoint: Checkpoint, mine: learned.Survey) -> None:
    """Adds the user's connectors. Whether one that is left out matters shows in the proof."""
    keys = []
    for key in learned.saved_connectors(checkpoint):
        plan.theirs.append(name := _name(key))
        if _is_skipped(plan, name) or key not in mine.connectors or plan.bystanders():
            continue
        if not checkpoint.folder.trusted:
            plan.refuse(name, _UNTRUSTED)
            continue
        keys.append(key)
        plan.loaded[name] = name
    if keys:
        plan.transplant.connectors = learned.state_of_connectors(checkpoint, keys)


def _lasting(names: Iterable[str], key: str, mine: learned.Survey) -> list[str]:
    """Returns the attributes of a wrapper on which an action of a later episode may depend."""
    episodic = mine.episodic.get(key, set())
    return [] if episodic is None else [name for name in names if name not in episodic]


def _may_be_statistics(checkpoint: Checkpoint, entry: schema.ChangedAttributes) -> bool:
    """Tells statistics from counts, and from the state of an env that holds one for each agent."""
    is_wrapper = list(checkpoint.modules) == [DEFAULT_ID] or "env" in entry["present"]
    has_floats = any(isinstance(value, float) for value in entry["plain"].values())
    return is_wrapper and (has_floats or bool(entry["pieces"]))


def _refuse_unrecorded(plan: Plan, mine: learned.Survey, theirs: learned.Survey) -> None:
    """Refuses any difference, as without `enable` nothing tells the learned from the set."""
    for key in sorted(theirs.data.keys() & mine.data.keys()):
        names, name = _lasting(theirs.data[key], key, mine), _name(key)
        expected, found = ({n: s.data[key].get(n) for n in names} for s in (theirs, mine))
        differences = compare(expected, found)
        plan.theirs += [name] * bool(differences)
        if differences and not _is_skipped(plan, name):
            plan.refuse(
                name,
                f"the source's differs from the target's ({differences[0]}). To have what it "
                "learns loaded, build the source with `enable`",
            )


def _name(key: str) -> str:
    kind = key.partition("/")[2]
    return f"wrappers.{kind}" if wrappers.is_wrapper(key) else f"connectors.{kind}"


def _is_skipped(plan: Plan, name: str) -> bool:
    return plan.selection.skips(DEFAULT_ID, name)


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
