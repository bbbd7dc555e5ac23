"""The old API stack: an Algorithm's policies, on its central worker and on those that act."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, Literal

import torch
from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.connectors.agent.synced_filter import SyncedFilterAgentConnector
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.utils.filter import MeanStdFilter
from ray.rllib.utils.metrics import NUM_AGENT_STEPS_SAMPLED, NUM_ENV_STEPS_SAMPLED

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, UsageError, logger
from rllib_ckpt.rllib import fitting, layout, policy, remote, settings
from rllib_ckpt.rllib.checkpointer import (
    Commit,
    Digests,
    FromStock,
    RestorePlan,
    RestoreRequest,
    SaveRequest,
    checkpointer_of,
)
from rllib_ckpt.rllib.classes import behind_mixin, combined, fitted
from rllib_ckpt.rllib.fitting import OPTIMIZERS
from rllib_ckpt.rllib.networks import connectors, modules, probe, refill
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    Holder,
    Policy,
    StateDict,
)
from rllib_ckpt.rllib.remote import Job, Result
from rllib_ckpt.rllib.stacks import old_runners as runners
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.state import attributes, origins
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.convert import copy_of, pack, sharing_memory
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.tree import preserved
from rllib_ckpt.state.weights import check_some_ids
from rllib_ckpt.storage.files import Sink
from rllib_ckpt.storage.names import ALGORITHM_STATE
from rllib_ckpt.storage.reader import Source

NAME: Literal["new", "old"] = "old"
NETWORKS = "worker"
WRITES_ITSELF: str | None = None
COMPONENTS: tuple[str, ...] = (NETWORKS, "eval_policy_mapping_fn")
NO_CLIP: float | None = None
SYNCS_THROUGH_RAY = False
BUFFERS_HOLD_EPISODES = False


# Building


def fit(config: AlgorithmConfig) -> None:
    config["env_runner_cls"] = fitted(config.env_runner_cls or RolloutWorker)
    buffer = getattr(config, "replay_buffer_config", None) or {}
    if "Episode" in (name := str(buffer.get("type"))):
        # The default buffer is the new stack's, which stock refuses here.
        kind = f"MultiAgent{'Prioritized' if 'Prioritized' in name else ''}ReplayBuffer"
        renamed = {"alpha": "prioritized_replay_alpha", "beta": "prioritized_replay_beta"}
        given = {renamed.get(key, key): value for key, value in buffer.items()}
        config["replay_buffer_config"] = {**given, "type": kind}


def join_callbacks(ours: type, callbacks: list[Any]) -> object:
    """Makes the one class that the old stack takes. Ours goes first, and calls `super()`."""
    others = [each for each in callbacks if each is not ours]
    single = len(others) == 1 and isinstance(others[0], type)
    rest = others[0] if single else make_multi_callbacks(others)
    return combined(rest.__name__, ours, rest) if ours in callbacks else rest


def learner_class(algorithm: Algorithm) -> type:
    return type(algorithm.env_runner)


# Networks, optimizers and filters


def policies(holder: Holder) -> dict[str, Policy]:
    return {i: holder.policy_map[i] for i in sorted(holder.policy_map.keys())}


members = policies


def networks(holder: Holder) -> dict[str, torch.nn.Module]:
    models = _models_of(holder.policy_map)
    return {i: model for i, model in models.items() if isinstance(model, torch.nn.Module)}


def target_networks(holder: Holder, member_id: str) -> list[torch.nn.Module]:
    return list((getattr(holder.policy_map[member_id], "target_models", None) or {}).values())


def optimizers(learner: Holder, member_id: str) -> list[torch.optim.Optimizer]:
    return list(getattr(learner.policy_map[member_id], "_optimizers", []))


def model_settings(holder: Holder, member_id: str) -> Any:
    return holder.policy_map[member_id].config


def filters(holder: Holder | Algorithm) -> dict[Hashable, MeanStdFilter]:
    return {
        policy_id: connector.filter
        for policy_id, each in getattr(holder, "policy_map", {}).items()
        for connector in connectors.flat(each.agent_connectors)
        if isinstance(connector, SyncedFilterAgentConnector)
    }


def set_weights(algorithm: Algorithm, weights: StateDict) -> None:
    central = algorithm.env_runner
    known = {i: each for i, each in weights.items() if i in central.policy_map}
    if weights and not known:
        raise _no_such(next(iter(weights)), central)
    if (leftovers := check_some_ids(list(central.policy_map), weights, "policy")).unused:
        logger.warning("%s", leftovers.message("the given policies"))
    remote.drain(algorithm)
    central.set_weights(known)
    _send_weights(algorithm, list(known))


def sync_offline_evaluation(algorithm: Algorithm) -> None:
    """Does nothing: the old stack has no such runners."""


# Learning


def on_learners(algorithm: Algorithm, job: Job[Result]) -> list[Result]:
    return [on_first_learner(algorithm, job)]


def on_first_learner(algorithm: Algorithm, job: Job[Result]) -> Result:
    with compat.all_policies_loaded(algorithm.env_runner):
        return job(algorithm.env_runner)


def local_learner(algorithm: Algorithm) -> Holder | None:
    return algorithm.env_runner


def untrained(learner: Holder) -> list[str]:
    """Returns the ids of the policies that training does not change."""
    trains = learner.is_policy_to_train
    return [i for i in learner.policy_map.keys() if trains and not trains(i, None)]  # noqa: SIM118


def steps_sampled(algorithm: Algorithm) -> int:
    by_agent = algorithm.config.count_steps_by == "agent_steps"
    name = NUM_AGENT_STEPS_SAMPLED if by_agent else NUM_ENV_STEPS_SAMPLED
    return int(algorithm._counters.get(name, 0))


def uses_buffer(config: AlgorithmConfig) -> bool:
    return True


def repeats_evaluation(algorithm: Algorithm) -> bool:
    return False


def order_gradients(algorithm: Algorithm) -> list[str | None]:
    return []


@contextlib.contextmanager
def without_updates(algorithm: Algorithm) -> Iterator[None]:
    remote.drain(algorithm)  # whose thread needs the locks
    with contextlib.ExitStack() as stack:
        for _, each in sorted(algorithm.env_runner.policy_map.cache.items()):
            stack.enter_context(getattr(each, "_lock", contextlib.nullcontext()))
        yield


def record_baselines(algorithm: Algorithm) -> None:
    for group in remote.runner_groups(algorithm).values():
        remote.on_runners(group, runners.record_baselines)


def remove_member(algorithm: Algorithm, member_id: str) -> None:
    _send_to_all(algorithm, partial(runners.set_policies, removed=[member_id]), {})


# Saving


def get_state(
    algorithm: Algorithm,
    with_extras: Callable[[Algorithm, Callable[[], StateDict]], StateDict],
    components: layout.Names,
    not_components: layout.Names,
    **kwargs: Any,
) -> StateDict:
    return algorithm.__getstate__()


def capture(algorithm: Algorithm, request: SaveRequest) -> tuple[schema.Networks, Digests | None]:
    central = algorithm.env_runner
    saved = {i: each for i, each in central.policy_map.items() if not is_left_out(central, i)}
    batches = {i: getattr(each, "_ckpt_batch", None) for i, each in saved.items()}
    known: Digests = {policy_id: {} for policy_id in central.policy_map}
    return probe.capture(_models_of(saved), batches, request, _frozen(central)), known


def trained_digests(learner: Holder) -> Digests:
    return {policy_id: modules.digests(model) for policy_id, model in networks(learner).items()}


def is_left_out(holder: Holder, member_id: str) -> bool:
    """Tells whether `checkpoint_trainable_policies_only` keeps a policy out of a save."""
    if not holder.config.checkpoint_trainable_policies_only or not holder.is_policy_to_train:
        return False
    return not holder.is_policy_to_train(member_id)


def frozen_folders(algorithm: Algorithm) -> list[str]:
    return [f"policies/{policy_id}" for policy_id in _frozen(algorithm.env_runner)]


def write(algorithm: Algorithm, sink: Sink, state: StateDict) -> None:
    layout.write_policies(sink, state)


def whole_state(algorithm: Algorithm) -> StateDict:
    return algorithm.__getstate__()


def save_as_stock(algorithm: Algorithm, folder: str) -> None:
    os.mkdir(folder)
    Algorithm.save_checkpoint(algorithm, folder)


# Restoring


def read_constructor(source: Source) -> tuple[type, dict[str, Any]]:
    saved = pickler.read(source, ALGORITHM_STATE)
    return saved["algorithm_class"], saved["config"]


def request_of(arguments: dict[str, Any], has_saved_config: bool) -> RestoreRequest:
    return RestoreRequest(has_saved_config=has_saved_config, policy_ids=arguments.get("policy_ids"))


def load(
    algorithm: Algorithm, from_path: Callable[..., None], folder: str, arguments: StateDict
) -> None:
    from_path(algorithm, folder)
    if (function := arguments.get("policy_mapping_fn")) is not None:
        _send_to_all(algorithm, runners.set_mapping, function)
    if (trainable := arguments.get("policies_to_train")) is not None:
        _send_to_all(algorithm, runners.set_trainable, trainable)


def set_state(algorithm: Algorithm, apply: Callable[..., None], state: StateDict) -> None:
    algorithm.__setstate__(state)


def set_rest(algorithm: Algorithm, rest: StateDict) -> None:
    with preserved(algorithm, local_replay_buffer=None):  # or stock would miss the buffer's data
        behind_mixin(algorithm).__setstate__(rest)


def read(
    algorithm: Algorithm, source: Source, request: RestoreRequest, in_place: bool
) -> StateDict:
    central, plain = algorithm.env_runner, {}
    if in_place and not origins.is_overridden(central, "get_state", "remove_policy"):
        plain = {i: each for i, each in central.policy_map.items() if _has_plain_state(each)}
    large = refill.large_files(source)
    files = {layout.policy_file(i): each for i, each in plain.items()}
    filling = refill.begin(central, source, {n: _targets(files[n]) for n in large if n in files})
    state = layout.read_policies(source, request.policy_ids, filling.read)
    saved = state[NETWORKS]["policy_states"]
    # The user's code, which builds an added policy or loads any, might write to another.
    is_plain = len(plain) == len(central.policy_map) and saved.keys() <= plain.keys()
    for i in saved.keys() & {*_frozen(central)} if is_plain else ():
        filling.leave_alone(i, layout.policy_file(i), plain[i].model, saved[i].get("weights"))
    return state


def from_stock(algorithm: Algorithm, source: Source, state: StateDict) -> FromStock:
    return FromStock(settings=settings.of_stock(state.get("config")))


def stock_functions(state: StateDict) -> list[tuple[str, object]]:
    if not (worker := state.get(NETWORKS)):
        return []
    return [
        ("policy_mapping_fn", worker.get("policy_mapping_fn")),
        ("policies_to_train", worker.get("is_policy_to_train")),
    ]


def as_component(component: str, state: StateDict) -> StateDict:
    folder, _, policy_id = component.partition("/")
    if folder != "policies" or not policy_id:
        raise UsageError(f"On the old API stack a component is 'policies/<id>', not {component!r}.")
    return {NETWORKS: {"policy_states": {policy_id: state}}}


def saved_and_live_ids(algorithm: Algorithm, plan: RestorePlan) -> tuple[list[str], list[str]]:
    live = sorted(algorithm.env_runner.policy_map.keys())
    return list(plan.state.get(NETWORKS, {}).get("policy_ids", live)), live


def review(
    algorithm: Algorithm, plan: RestorePlan
) -> tuple[RestorePlan, list[Finding], dict[str, fitting.Moves]]:
    if not (saved := plan.state.get(NETWORKS)):
        return plan, [], {}
    live, states, findings, moves = algorithm.env_runner.policy_map, {}, [], {}
    for policy_id, state in saved["policy_states"].items():
        fitted = fitting.Fitted(state, [], {})
        if policy_id not in live:
            if plan.renaming.renamed or plan.renaming.start_fresh:  # it is fitted once it is built
                moves[policy_id] = fitting.Moves({}, {}, is_whole=False)
        elif isinstance(each := live[policy_id], policy.PolicyMixin):
            if origins.is_stock(super(policy.PolicyMixin, each).set_weights):
                found = fitting.policy_state(each, policy_id, state, plan.renaming)
                # The user's own `set_state` may convert what would be refused.
                if origins.is_ours(each.set_state) or not any(f.refusal for f in found.findings):
                    fitted = found
            findings += fitted.findings
            findings += fitting.of_attributes(scopes.of_policy(each), fitted.state)
        states[policy_id] = fitted.state
        moves |= fitted.moves
    state = {**plan.state, NETWORKS: {**saved, "policy_states": states}}
    return dataclasses.replace(plan, state=state), findings, moves


def prepare(algorithm: Algorithm, plan: RestorePlan) -> list[Commit]:
    if not (saved := plan.state.get(NETWORKS)):
        return []
    live, states = algorithm.env_runner.policy_map, saved["policy_states"]
    removed = _match_policies(algorithm, plan)
    # The workers that only act need no optimizers, and no config but an added policy's.
    acting = {}
    for policy_id, state in states.items():
        acting[policy_id] = {**runners.acting_part(state), "weights": state.get("weights")}
        if policy_id in live and _has_plain_state(live[policy_id]):
            with sharing_memory():  # Ray sends arrays without a copy, unlike tensors that stand in
                acting[policy_id]["weights"] = pack(state.get("weights"))[0]
        if policy_id not in live:
            acting[policy_id]["policy_spec"] = state["policy_spec"]
        elif origins.is_ours(live[policy_id].set_state):  # the user's own may convert it first
            policy.check_state(live[policy_id], state)
            connectors.rebuilt(live[policy_id], state)
    commits: list[Commit] = []
    if plan.purpose != "undo":
        commits.append(partial(refill.fill_weights, algorithm.env_runner))
    for name, group in remote.runner_groups(algorithm).items():
        job = partial(runners.set_policies, removed=removed)
        if name == "train":
            commits.append(partial(remote.send, group, job, acting, states))
        else:
            wanted = {i: each for i, each in acting.items() if i in live or plan.evaluates(i)}
            commits.append(partial(remote.send, group, job, wanted, None))
        if plan.origin != "partial" and "policies_to_train" not in plan.changed:
            trainable = saved.get("is_policy_to_train")
            commits.append(partial(remote.send, group, runners.set_trainable, trainable))
        has_own = plan.extras is not None and name in plan.extras["runners"]
        if plan.origin != "partial" and "policy_mapping_fn" not in plan.changed and not has_own:
            function = saved.get("policy_mapping_fn") if name == "train" else None
            function = function or plan.state.get("eval_policy_mapping_fn")
            commits.append(partial(remote.send, group, runners.set_mapping, function))
    if plan.renaming and (added := [i for i in states if i not in live]):
        commits.append(partial(_send_weights, algorithm, added))  # each drew its own fresh parts
    if plan.purpose == "undo" and saved["raw"]:
        commits.append(partial(_put_raw, algorithm, saved["raw"]))
    return commits


def replay(learner: Holder, probes: dict[str, schema.Probe]) -> list[Difference]:
    return probe.replay_all(_models_of(learner.policy_map), probes, _frozen(learner))


def restore_rngs(algorithm: Algorithm, networks: schema.Networks) -> list[str]:
    return []  # the policies learn in the Algorithm's process


def recount(algorithm: Algorithm, buffers: Iterable[object]) -> None:
    """Does nothing: the Algorithm alone keeps the counters."""


def hold(algorithm: Algorithm) -> StateDict:
    """Copies the state, but for the optimizers' tensors, which a restore replaces."""
    with sharing_memory():
        worker = algorithm.env_runner.get_state()
    for policy_id, state in worker["policy_states"].items():
        kept = ["weights"] if policy_id in refill.left_alone(algorithm.env_runner) else []
        shared = {key: state.pop(key) for key in (OPTIMIZERS, "policy_spec", *kept) if key in state}
        worker["policy_states"][policy_id] = {**copy_of(state), **shared}
    # The user's `get_state` may round what the undo has to put back.
    worker["raw"] = {
        policy_id: copy_of(attributes.take(each, ["model", "_optimizers"]))
        for policy_id, each in algorithm.env_runner.policy_map.items()
        if isinstance(each, policy.PolicyMixin)
        if origins.is_overridden(each, "get_state", "get_weights")
        or origins.is_overridden(algorithm.env_runner, "get_state")
    }
    counters = copy_of(algorithm._counters)
    return {NETWORKS: worker, "counters": counters, "training_iteration": algorithm.iteration}


def release(algorithm: Algorithm) -> None:
    refill.end(algorithm.env_runner)


def catch_up(algorithm: Algorithm) -> Callable[[EnvRunner], None]:
    return lambda _: None  # stock's `restore_env_runners` sends the policies


def _frozen(central: Holder) -> list[str]:
    """Does what `untrained` does, without a call to the user's function, which may need a batch."""
    if origins.is_stock(central.is_policy_to_train):
        return untrained(central)
    loaded = central.policy_map.cache.items() if central.is_policy_to_train else ()
    return [i for i, each in loaded if getattr(each, "_ckpt_batch", None) is None]


def _models_of(by_id: dict[str, Policy]) -> dict[str, object]:
    return {policy_id: getattr(each, "model", None) for policy_id, each in by_id.items()}


def _has_plain_state(each: Policy) -> bool:
    accessors = "get_state", "set_state", "get_weights", "set_weights"
    return isinstance(each, policy.PolicyMixin) and not origins.is_overridden(each, *accessors)


def _targets(each: Policy) -> refill.Targets:
    if each.device.type != "cpu":
        return refill.Targets()
    values = each.model.state_dict().values() if isinstance(each.model, torch.nn.Module) else ()
    dtypes = {v.dtype for v in values if torch.is_tensor(v) and v.is_floating_point()}
    # Stock's `set_weights` rounds to float32, which must not happen to the only copy.
    return refill.Targets(
        {("weights",): each.model} if dtypes <= {torch.float32} else {},
        {(OPTIMIZERS, position): optimizer for position, optimizer in enumerate(each._optimizers)},
    )


def _put_raw(algorithm: Algorithm, raw: dict[str, schema.Attributes]) -> None:
    for policy_id, values in raw.items():
        attributes.put(algorithm.env_runner.policy_map[policy_id], values)
    _send_weights(algorithm, list(raw))


def _send_weights(algorithm: Algorithm, policy_ids: list[str]) -> None:
    _send_to_all(algorithm, runners.set_weights, algorithm.env_runner.get_weights(policy_ids))


def _send_to_all(algorithm: Algorithm, job: Callable[[EnvRunner, Any], None], value: Any) -> None:
    for group in remote.runner_groups(algorithm).values():
        remote.send(group, job, value)


def _match_policies(algorithm: Algorithm, plan: RestorePlan) -> list[str]:
    """Returns the policies that were added after the save."""
    saved, live = plan.state[NETWORKS], algorithm.env_runner.policy_map
    if plan.origin == "partial":
        if unknown := [i for i in saved["policy_states"] if i not in live]:
            raise _no_such(unknown[0], algorithm.env_runner)
        return []
    later = sorted(set(live.keys()) - {*saved.get("policy_ids", ()), *plan.policy_change.fresh})
    configured = [i for i in later if i in checkpointer_of(algorithm).initial_settings["policies"]]
    if configured and ("policies" in plan.changed or plan.origin == "stock"):
        raise CheckpointError(
            f"The checkpoint has no policies/{configured[0]}. To load only some policies, use "
            "`restore_from_path(path, component=...)`."
        )
    return later


def _no_such(policy_id: str, worker: EnvRunner) -> CheckpointError:
    names = sorted(worker.policy_map.keys())
    return CheckpointError(f"There is no policy {policy_id!r}, only {names}.")
