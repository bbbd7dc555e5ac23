"""The new API stack: an Algorithm's Learners, and what they share with its runners."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Literal

import ray
import torch
from ray.rllib.connectors.env_to_module import MeanStdFilter as FilterConnector
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.utils import force_list
from ray.rllib.utils.filter import MeanStdFilter
from ray.rllib.utils.metrics import (
    ENV_RUNNER_RESULTS,
    NUM_AGENT_STEPS_SAMPLED_LIFETIME,
    NUM_ENV_STEPS_SAMPLED_LIFETIME,
)

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, logger
from rllib_ckpt.rllib import fitting, layout, mapping, ordering, remote, settings
from rllib_ckpt.rllib.checkpointer import (
    Commit,
    Digests,
    FromStock,
    RestorePlan,
    RestoreRequest,
    SaveRequest,
    checkpointer_of,
)
from rllib_ckpt.rllib.classes import behind_mixin, fitted, mixin_for
from rllib_ckpt.rllib.layout import LEARNER_FOLDER
from rllib_ckpt.rllib.learner import record_baseline, untrained_ids
from rllib_ckpt.rllib.networks import connectors, modules, probe
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    Holder,
    LearnerGroup,
    Policy,
    RLModuleSpec,
    StateDict,
)
from rllib_ckpt.rllib.remote import Job, Result
from rllib_ckpt.rllib.stacks import in_learner
from rllib_ckpt.rllib.stacks import new_runners as runners
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.convert import sharing_memory
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.storage.files import FolderSink, Sink
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import CONSTRUCTOR, KEY
from rllib_ckpt.storage.reader import Source

NAME: Literal["new", "old"] = "new"
NETWORKS = "learner_group"
WRITES_ITSELF: str | None = NETWORKS
COMPONENTS: tuple[str, ...] = (NETWORKS, "env_runner", "eval_env_runner", *connectors.PIPELINES)
NO_CLIP: float | None = math.inf
SYNCS_THROUGH_RAY = True
BUFFERS_HOLD_EPISODES = True
_SLOTS = {"train": "env_runner", "eval": "eval_env_runner"}  # of each group of runners


# Building


def fit(config: AlgorithmConfig) -> None:
    config["_learner_class"] = fitted(config.learner_class)
    if config.env_runner_cls is fitted(RolloutWorker):  # the stack was switched since
        config["env_runner_cls"] = None


def join_callbacks(ours: type, callbacks: list[Any]) -> object:
    return callbacks


def learner_class(algorithm: Algorithm) -> type:
    return algorithm.config.learner_class


# Networks, optimizers and filters


members = modules.of


def policies(holder: Holder) -> dict[str, Policy]:
    return {}


def networks(holder: Holder) -> dict[str, torch.nn.Module]:
    return {i: each for i, each in modules.of(holder).items() if isinstance(each, torch.nn.Module)}


def target_networks(holder: Holder, member_id: str) -> list[torch.nn.Module]:
    return []


def optimizers(learner: Holder, member_id: str) -> list[torch.optim.Optimizer]:
    return list(learner._named_optimizers.values())


def model_settings(holder: Holder, member_id: str) -> Any:
    return modules.of(holder)[member_id].model_config


def filters(holder: Holder | Algorithm) -> dict[Hashable, MeanStdFilter]:
    central = getattr(holder, "env_to_module_connector", None)
    for connector in connectors.flat(getattr(holder, "_env_to_module", central)):
        if isinstance(connector, FilterConnector):
            connector.get_state()  # which makes them
            return connector._filters
    return {}


def set_weights(algorithm: Algorithm, weights: StateDict) -> None:
    algorithm.set_state({NETWORKS: {"learner": {"rl_module": weights}}})


def sync_offline_evaluation(algorithm: Algorithm) -> None:
    if (group := getattr(algorithm, "offline_eval_runner_group", None)) is not None:
        seconds = algorithm.config.offline_evaluation_timeout_s
        group.foreach_runner(
            lambda runner: setattr(runner, "_weights_seq_no", 0), timeout_seconds=seconds
        )
        group.sync_weights(
            from_worker_or_learner_group=algorithm.learner_group,
            inference_only=algorithm.config.offline_eval_rl_module_inference_only,
        )


# Learning


def on_learners(algorithm: Algorithm, job: Job[Result]) -> list[Result]:
    return remote.on_learners(algorithm.learner_group, job)


def on_first_learner(algorithm: Algorithm, job: Job[Result]) -> Result:
    return remote.on_first_learner(algorithm.learner_group, job)


def local_learner(algorithm: Algorithm) -> Holder | None:
    return algorithm.learner_group._learner


def steps_sampled(algorithm: Algorithm) -> int:
    if algorithm.config.count_steps_by == "agent_steps":
        key = ENV_RUNNER_RESULTS, NUM_AGENT_STEPS_SAMPLED_LIFETIME
        return int(sum(algorithm.metrics.peek(key, default={}).values()))
    key = ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
    return int(algorithm.metrics.peek(key, default=0))


def uses_buffer(config: AlgorithmConfig) -> bool:
    return not config.is_offline  # whose algorithms inherit one that stays empty


def repeats_evaluation(algorithm: Algorithm) -> bool:
    return "evaluation" in algorithm.metrics.stats


def order_gradients(algorithm: Algorithm) -> list[str | None]:
    if algorithm.config.num_learners <= 2:  # the sum of two has no order
        return []
    return on_learners(algorithm, ordering.order_gradients)


def without_updates(algorithm: Algorithm) -> contextlib.AbstractContextManager[object]:
    return getattr(local_learner(algorithm), "_ckpt_updating", contextlib.nullcontext())


def record_baselines(algorithm: Algorithm) -> None:
    on_learners(algorithm, record_baseline)


def remove_member(algorithm: Algorithm, member_id: str) -> None:
    if member_id in algorithm.config.policies:
        is_online = algorithm.env_runner_group is not None
        algorithm.remove_module(member_id, remove_from_env_runners=is_online)


# Saving


def get_state(
    algorithm: Algorithm,
    with_extras: Callable[[Algorithm, Callable[[], StateDict]], StateDict],
    components: layout.Names,
    not_components: layout.Names,
    **kwargs: Any,
) -> StateDict:
    for name in [*force_list(components), *force_list(not_components)]:
        _check_component_name(algorithm, name.split("/")[0], always=True)
    get_stock = behind_mixin(algorithm).get_state
    stock = partial(get_stock, components, not_components=not_components, **kwargs)
    return with_extras(algorithm, stock) if components is None else stock()


def capture(algorithm: Algorithm, request: SaveRequest) -> tuple[schema.Networks, Digests | None]:
    group, config = algorithm.learner_group, algorithm.config
    survey = partial(in_learner.survey, request=request, is_multi_agent=config.is_multi_agent)
    networks, digests = remote.on_first_learner(group, survey)
    if config.is_multi_agent:
        networks["mapping"] = mapping.capture(algorithm)
    # A rank of an asynchronous group may be waiting for the others inside an update.
    has_ranks = len(group) > 1 or (request.exact and group.is_remote)
    if has_ranks and not compat.is_asynchronous(algorithm):
        networks["ranks"] = remote.on_learners(group, partial(in_learner.get_rank, request=request))
    return networks, digests


def trained_digests(learner: Holder) -> Digests:
    frozen = untrained_ids(learner) if learner.config.is_multi_agent else []
    return {m: modules.digests(each) for m, each in modules.of(learner).items() if m not in frozen}


def frozen_folders(algorithm: Algorithm) -> list[str]:
    frozen = on_first_learner(algorithm, untrained_ids) if algorithm.config.is_multi_agent else []
    return [f"{LEARNER_FOLDER}rl_module/{module_id}" for module_id in frozen]


def write(algorithm: Algorithm, sink: Sink, state: StateDict) -> None:
    group = algorithm.learner_group
    if NETWORKS in state:  # `save_to_path(state=...)`
        job = partial(in_learner.hand_over, state=state[NETWORKS]["learner"])
        sink.add(remote.on_first_learner(group, job).value)
    elif group.is_local:
        in_learner.write(group._learner, sink)
    elif isinstance(sink, FolderSink) and _sees(group, sink.folder, only=0)[0]:
        there = FolderSink(sink.folder, sink.durable, sink.linkable)
        there = remote.on_first_learner(group, partial(in_learner.write_there, sink=there))
        sink.entries |= there.entries
        sink.flushed |= there.flushed
    else:
        sink.add(remote.on_first_learner(group, in_learner.hand_over).value)
    layout.write_tree(sink, "", algorithm, {**state, NETWORKS: {}})


def whole_state(algorithm: Algorithm) -> StateDict:
    return algorithm.get_state()


def save_as_stock(algorithm: Algorithm, folder: str) -> None:
    Algorithm.save_to_path(algorithm, folder)


# Restoring


def read_constructor(source: Source) -> tuple[type, dict[str, Any]]:
    saved = pickler.read(source, CONSTRUCTOR)
    return saved["class"], saved["ctor_args_and_kwargs"][0][0]


def request_of(arguments: dict[str, Any], has_saved_config: bool) -> RestoreRequest:
    return RestoreRequest()


def load(
    algorithm: Algorithm, from_path: Callable[..., None], folder: str, arguments: StateDict
) -> None:
    algorithm.restore_from_path(folder)


def set_state(algorithm: Algorithm, apply: Callable[..., None], state: StateDict) -> None:
    for name in state:
        _check_component_name(algorithm, name, always=len(state) == 1)
    apply(algorithm, state)


def set_rest(algorithm: Algorithm, rest: StateDict) -> None:
    behind_mixin(algorithm).set_state(rest)


def read(
    algorithm: Algorithm, source: Source, request: RestoreRequest, in_place: bool
) -> StateDict:
    state, group = layout.read_tree(source, skip=LEARNER_FOLDER), algorithm.learner_group
    if not any(name.startswith(LEARNER_FOLDER) for name in source.names):
        raise DamageError.missing(source, LEARNER_FOLDER + "state.pkl")
    if group.is_local:
        state[NETWORKS]["learner"] = in_learner.read(group._learner, source, in_place)
        return state
    sees = _sees(group, source.folder)
    carried = None if all(sees) else ray.put(source.carried(LEARNER_FOLDER))
    sources = [source if each else carried for each in sees]
    remote.on_each_learner(
        group, lambda rank: partial(in_learner.stage_files, source=sources[rank], in_place=in_place)
    )
    state[NETWORKS]["learner"] = in_learner.Staged.READ
    return state


def from_stock(algorithm: Algorithm, source: Source, state: StateDict) -> FromStock:
    folder = LEARNER_FOLDER + "rl_module/"
    inside = [name.removeprefix(folder) for name in source.names if name.startswith(folder)]
    module_ids = sorted({name.split("/")[0] for name in inside if "/" in name})
    networks: schema.Networks = {"module_ids": module_ids, "specs": {}}
    config = None
    with contextlib.suppress(CheckpointError):  # stock's `restore` needs none of its classes
        config = read_constructor(source)[1]
        if algorithm.config.is_multi_agent:
            for module_id in module_ids:
                made = pickler.read(source, f"{folder}{module_id}/{CONSTRUCTOR}")
                spec = RLModuleSpec(made["class"], **made["ctor_args_and_kwargs"][1])
                overrides = config["algorithm_config_overrides_per_module"].get(module_id)
                networks["specs"][module_id] = pickler.dumps((spec, overrides))
        if set(config["policies"]) > set(checkpointer_of(algorithm).initial_settings["policies"]):
            networks["mapping"] = mapping.of_function(config["policy_mapping_fn"])
    return FromStock(networks, settings.of_stock(config))


def stock_functions(state: StateDict) -> list[tuple[str, object]]:
    return []  # `from_stock` has put the mapping function where our own states have it


def as_component(component: str, state: StateDict) -> StateDict:
    return layout.nested(component, state)


def saved_and_live_ids(algorithm: Algorithm, plan: RestorePlan) -> tuple[list[str], list[str]]:
    live = on_first_learner(algorithm, in_learner.module_ids)
    return plan.networks.get("module_ids", live), live


def review(
    algorithm: Algorithm, plan: RestorePlan
) -> tuple[RestorePlan, list[Finding], dict[str, fitting.Moves]]:
    if (given := plan.state.get(NETWORKS, {}).get("learner")) is None:
        return plan, [], {}
    load = _staged(algorithm, plan, given)
    if checkpointer_of(algorithm).has_used_objects:
        on_learners(algorithm, partial(in_learner.inherit_firsts, load=load))
    job = partial(in_learner.review, load=load, specs=plan.networks.get("specs", {}))
    findings, moves, refits = on_first_learner(algorithm, job)
    findings = [each for each in findings if not _is_of_later_module(each, plan)]
    for runner in plan.runners("train").values() if plan.renaming else ():
        for name, each in runner.get("unshared", {}).items():
            if "spec" in each and each["weights"]:  # a module that only the runners have
                module = fitting.built_from(pickler.loads(each["spec"]))
                match = fitting.of_module(name, module, each["weights"], plan.renaming)
                findings = findings + match.findings()
                moves = moves | fitting.moves_of({name: match})
    state = {**plan.state, NETWORKS: {**plan.state[NETWORKS], "learner": load.staged}}
    return dataclasses.replace(plan, state=state, refits=refits), findings, moves


def _is_of_later_module(finding: Finding, plan: RestorePlan) -> bool:
    """Tells whether it calls an optimizer new whose module a rollback is going to remove."""
    module_id, is_optimizer, _ = finding.name.rpartition("/optimizer:")
    staying = *plan.networks.get("module_ids", [module_id]), *plan.policy_change.fresh
    is_new = finding.outcome == "new" and bool(is_optimizer)
    return is_new and plan.origin == "ours" and module_id not in staying


def prepare(algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
    slot, commits = plan.state.get(NETWORKS, {}), list[Commit]()
    if unknown := sorted(slot.keys() - {"learner"}):
        raise CheckpointError(f"learner_group has no component {unknown[0]!r}.")
    if slot.get("learner") is not None:
        load = _staged(algorithm, plan, slot["learner"])
        added, removed = _match_modules(algorithm, plan)
        check = partial(in_learner.check, load=load, added=[*added], removed=removed)
        on_learners(algorithm, check)
        is_online = algorithm.env_runner_group is not None
        remove = partial(algorithm.remove_module, remove_from_env_runners=is_online)
        commits += [*added.values(), *(partial(remove, module_id) for module_id in removed)]
        commits.append(partial(_set_learners, algorithm, plan, load))
    elif plan.origin == "partial":
        commits += _prepare_runners_weights(algorithm, plan)
    commits += _prepare_pipelines(algorithm, plan)
    return [*commits, partial(_set_mapping_and_steps, algorithm, plan)]


def replay(learner: Holder, probes: dict[str, schema.Probe]) -> list[Difference]:
    return probe.replay_all(modules.of(learner), probes, untrained_ids(learner))


def restore_rngs(algorithm: Algorithm, networks: schema.Networks) -> list[str]:
    group, ranks = algorithm.learner_group, networks.get("ranks", [])
    if len(ranks) != len(group):
        return [] if compat.is_asynchronous(algorithm) else ["num_learners has changed"]
    if ranks:
        remote.on_each_learner(group, lambda i: partial(in_learner.restore_rngs, rank=ranks[i]))
    return []


def recount(algorithm: Algorithm, buffers: Iterable[object]) -> None:
    if not versions.COUNTS_ARE_METRICS:
        return
    report = versions.report_totals
    reports = [*on_learners(algorithm, report), *map(report, buffers)]
    for group in remote.runner_groups(algorithm).values():
        reports += remote.on_runners(group, report).values()
    versions.take_totals(algorithm, reports)


def hold(algorithm: Algorithm) -> StateDict:
    on_learners(algorithm, in_learner.hold)
    rest = behind_mixin(algorithm).get_state(None, not_components=NETWORKS)
    return {**rest, NETWORKS: {"learner": in_learner.Staged.UNDO}}


def release(algorithm: Algorithm) -> None:
    on_learners(algorithm, in_learner.release)


def catch_up(algorithm: Algorithm) -> Callable[[EnvRunner], None]:
    saved = mapping.capture(algorithm) if algorithm.config.is_multi_agent else None
    return partial(runners.set_weights, weights=_acting_weights(algorithm), saved_mapping=saved)


def _check_component_name(algorithm: Algorithm, name: str, always: bool) -> None:
    known = [*COMPONENTS, "metrics_logger", "training_iteration", KEY]
    known += [component for component, _ in algorithm.get_checkpointable_components()]
    closed = always and type(algorithm).set_state is mixin_for(type(algorithm)).set_state
    layout.check_component("Algorithm", name, known, closed)


def _staged(
    algorithm: Algorithm, plan: RestorePlan, state: StateDict | in_learner.Staged
) -> in_learner.Load:
    if not isinstance(state, in_learner.Staged):
        given = state if algorithm.learner_group.is_local else ray.put(state)
        on_learners(algorithm, partial(in_learner.stage_given, state=given))
        state = in_learner.Staged.GIVEN
    is_whole, keeps_trainable = "module_ids" in plan.networks, "policies_to_train" in plan.changed
    return in_learner.Load(state, is_whole, keeps_trainable, plan.policy_change, plan.refits)


def _match_modules(algorithm: Algorithm, plan: RestorePlan) -> tuple[dict[str, Commit], list[str]]:
    """Returns the modules that the saved run had added, each with what adds it, and removed."""
    if "module_ids" not in plan.networks:
        return {}, []
    checkpointer, saved = checkpointer_of(algorithm), plan.networks["module_ids"]
    live = on_first_learner(algorithm, in_learner.module_ids)
    samplers = plan.runners("train")
    acting = samplers[max(samplers)].get("inference_only") if samplers else None

    def add(module_id: str, spec: RLModuleSpec, overrides: dict[str, object] | None) -> None:
        # The Learner builds all of a module whatever the spec says, and a runner does not.
        spec.inference_only = (acting or {}).get(module_id, spec.inference_only)
        acts = algorithm.env_runner_group is not None and (acting is None or module_id in acting)
        algorithm.add_module(
            module_id,
            spec,
            config_overrides=overrides,
            add_to_env_runners=acts,
            add_to_eval_env_runners=plan.evaluates(module_id),
        )
        checkpointer.restored_modules[module_id] = acts

    added: dict[str, Commit] = {}
    for name in (name for name in saved if name not in live):
        if name not in plan.networks.get("specs", {}) or not algorithm.config.is_multi_agent:
            raise CheckpointError(f"The config has no module {name!r}, only {live}.")
        saved_spec = pickler.loads(plan.networks["specs"][name])
        advice = "Add that module before the restore."
        pickler.refuse_foreign(saved_spec, f"The saved spec of module {name!r}", advice)
        added[name] = partial(add, name, *saved_spec)
    if plan.origin != "ours" or not algorithm.config.is_multi_agent:
        return added, []
    # One that the user has added to the config stays, and the check of the weights reports it.
    wanted = checkpointer.initial_settings["policies"] if "policies" in plan.changed else ()
    staying = {*saved, *wanted, *plan.policy_change.fresh}
    return added, [name for name in live if name not in staying]


def _set_learners(algorithm: Algorithm, plan: RestorePlan, load: in_learner.Load) -> None:
    group, ranks = algorithm.learner_group, plan.networks.get("ranks", [])
    if "metrics_logger" in plan.state:  # a stock state does not say where its schedules stood
        load = dataclasses.replace(load, timestep=_env_steps(algorithm))
    # The first Learner's own state is in RLlib's slot.
    others = dict(list(enumerate(ranks))[1:]) if len(ranks) == len(group) else {}
    trainable, untouched, warnings = remote.on_each_learner(
        group, lambda i: partial(in_learner.restore, load=load, rank=others.get(i))
    )[0]
    algorithm.config["policies_to_train"] = group.config["policies_to_train"] = trainable
    for warning in warnings:
        logger.warning("%s", warning)
    with sharing_memory():
        weights = _acting_weights(algorithm)
    sync_offline_evaluation(algorithm)
    for name, each in remote.runner_groups(algorithm).items():
        sent = dict(weights["rl_module"])
        if name == "train" and algorithm.config.is_multi_agent:
            for module_id in untouched:  # whose weights the runners keep, as on stock
                sent.pop(module_id, None)
        remote.send(each, runners.set_weights, {**weights, "rl_module": sent})


def _prepare_runners_weights(algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
    """Checks the runners' weights in a state without the Learner's. They last until a sync."""
    commits: list[Commit] = []
    for name, group in remote.runner_groups(algorithm).items():
        if weights := remote.fetched(plan.state.get(_SLOTS[name], {}).get("rl_module")):
            told = remote.on_runners(group, partial(runners.check_some, weights=weights))
            commits.append(partial(remote.send, group, runners.set_some, weights))
            warn = checkpointer_of(algorithm).warn_once
            commits += [partial(warn, line) for lines in told.values() for line in lines]
    return commits


def _prepare_pipelines(algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
    """Checks RLlib's connector slots, for the Algorithm and each runner without a saved state."""

    def pipelines_in(slot: StateDict) -> StateDict:
        return {name: slot[name] for name in connectors.PIPELINES if name in slot}

    central = pipelines_in({**plan.state, **plan.state.get("env_runner", {})})
    strict = plan.origin == "stock"
    if strict and algorithm.config.is_online and len(central) < len(connectors.PIPELINES):
        raise CheckpointError("The checkpoint has no env_runner with its two connector folders.")
    commits = [
        connectors.prepare_by_name(pipeline, saved, name, strict)
        for name, saved in central.items()
        if (pipeline := getattr(algorithm, name, None)) is not None
    ]
    for name, group in remote.runner_groups(algorithm).items():
        count, indices = group.num_remote_env_runners(), [0, *group.healthy_worker_ids()]
        lacking = [index for index in indices if plan.share(name, index, count) is None]
        saved = {**central, **pipelines_in(plan.state.get(_SLOTS[name], {}))}
        if saved:
            check = partial(runners.check_pipelines, saved=saved, strict=strict and name == "train")
            remote.on_runners(group, check, lacking)
            job = partial(runners.set_pipelines, saved=saved)
            commits.append(partial(remote.set_up, group, dict.fromkeys(lacking, job)))
    return commits


def _set_mapping_and_steps(algorithm: Algorithm, plan: RestorePlan) -> None:
    steps = plan.state.get("env_runner", {}).get(NUM_ENV_STEPS_SAMPLED_LIFETIME)
    if plan.origin != "partial":
        steps = _env_steps(algorithm)
    saved = None if "policy_mapping_fn" in plan.changed else plan.networks.get("mapping")
    mapping.restore(algorithm, saved)
    for group in remote.runner_groups(algorithm).values():
        if steps is not None:
            remote.send(group, runners.set_steps, steps)
        if saved and plan.origin == "stock":  # ours has each runner's own
            remote.send(group, mapping.restore, saved)


def _acting_weights(algorithm: Algorithm) -> StateDict:
    state = algorithm.learner_group.get_state("learner/rl_module", inference_only=True)["learner"]
    return {key: state[key] for key in ("rl_module", "weights_seq_no")}


def _env_steps(algorithm: Algorithm) -> int:
    offline = algorithm.metrics.peek(NUM_ENV_STEPS_SAMPLED_LIFETIME, default=0)
    key = ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
    return int(algorithm.metrics.peek(key, default=offline))


def _sees(group: LearnerGroup, folder: str, only: int | None = None) -> list[bool]:
    """Tells for each Learner whether it has this very folder under the same path."""
    look = partial(in_learner.identity, path=folder)
    here = look(None)
    return [bool(there) and there == here for there in remote.on_learners(group, look, only)]
