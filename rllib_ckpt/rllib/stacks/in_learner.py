"""The parts of an Algorithm's save and restore that run in a Learner's process."""

import contextlib
import dataclasses
import enum
import os
import types
from collections import defaultdict
from collections.abc import Iterator

import ray

from rllib_ckpt import schema
from rllib_ckpt.rllib import fitting, layout, remote
from rllib_ckpt.rllib import learner as learning
from rllib_ckpt.rllib.checkpointer import Digests, PolicyChange, SaveRequest, Trainable
from rllib_ckpt.rllib.layout import LEARNER_FOLDER
from rllib_ckpt.rllib.networks import modules, probe, refill
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Learner, RLModuleSpec, StateDict
from rllib_ckpt.rllib.stacks import dropping
from rllib_ckpt.rllib.user_state import scopes, used_objects
from rllib_ckpt.state import attributes, origins, renaming
from rllib_ckpt.state.convert import (
    copy_of,
    has_moved,
    is_sharing,
    pack_placed,
    sharing_memory,
    unpack_placed,
)
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.rng import get_rngs, set_rngs
from rllib_ckpt.state.tree import preserved
from rllib_ckpt.storage.files import FolderSink, MemorySink, Sink
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.storage.reader import Source
from rllib_ckpt.systems import IS_POSIX


class Staged(enum.Enum):
    """A stand-in for the Learner's state, which waits in each Learner's process."""

    READ = "from its files"
    GIVEN = "by the caller"
    UNDO = "before the commit"
    RAW = "past the user's `get_state`, which may round what the undo has to put back"


@dataclasses.dataclass(frozen=True)
class Load:
    staged: Staged
    needs_all_modules: bool
    keeps_trainable: bool  # the user has changed `policies_to_train`
    policy_change: PolicyChange
    refits: bool
    timestep: int | None = None


def identity(_: Learner | None, path: str) -> tuple[str, int, int, int] | None:
    """Returns a value that is equal in two processes only if `path` is one folder for both.

    The node's id does not tell: a Ray Client has the head node's, and a disk of its own.
    """
    try:
        if IS_POSIX:  # which makes NFS ask its server. Windows opens no folder.
            os.close(os.open(path, os.O_RDONLY))
        found = os.stat(path)
    except OSError:
        return None
    return ray.get_runtime_context().get_node_id(), found.st_dev, found.st_ino, found.st_ctime_ns


def module_ids(learner: Learner) -> list[str]:
    return list(learner.module.keys())


def survey(
    learner: Learner, request: SaveRequest, is_multi_agent: bool
) -> tuple[schema.Networks, Digests | None]:
    networks, untrained = modules.of(learner), learning.untrained_ids(learner)
    with learning.between_updates(learner):
        found = probe.capture(networks, learner._ckpt_batch, request, untrained)
    found["module_ids"] = list(networks)
    if not is_multi_agent:
        return found, None
    overrides = learner.config.algorithm_config_overrides_per_module
    found["specs"] = {
        module_id: pickler.dumps((RLModuleSpec.from_module(module), overrides.get(module_id)))
        for module_id, module in networks.items()
    }
    return found, {m: modules.digests(networks[m]) if m in untrained else {} for m in networks}


def write(learner: Learner, sink: Sink, state: StateDict | None = None) -> None:
    with sharing_memory(), learning.between_updates(learner):
        layout.write_tree(sink, LEARNER_FOLDER, learner, state or learner.get_state())


def write_there(learner: Learner, sink: FolderSink) -> FolderSink:
    write(learner, sink)
    return sink


def hand_over(learner: Learner, state: StateDict | None = None) -> remote.Bulk:
    sink = vars(learner).setdefault("_ckpt_sink", MemorySink())
    sink.clear()
    write(learner, sink, state)
    return remote.Bulk(sink.files)


def read(learner: Learner, source: Source, in_place: bool) -> StateDict:
    owners, accessors = (learner, learner.module), ("get_state", "set_state", "remove_module")
    files, targets, networks = {}, {}, modules.of(learner)
    if in_place and not any(origins.is_overridden(each, *accessors) for each in owners):
        files = {
            module_id: f"{LEARNER_FOLDER}rl_module/{module_id}/module_state.pkl"
            for module_id, module in networks.items()
            if not origins.is_overridden(module, *accessors)
        }
        targets = {name: refill.Targets({(): networks[m]}) for m, name in files.items()}
        if learner._device.type == "cpu":
            named = learner._named_optimizers.items()
            targets[f"{LEARNER_FOLDER}state.pkl"] = refill.Targets(
                optimizers={("optimizer", name, "state"): each for name, each in named}
            )
    filling = refill.begin(learner, source, targets)
    state = layout.read_tree(source, LEARNER_FOLDER, read=filling.read)
    source.check_unread(lambda name: name.startswith(LEARNER_FOLDER))
    weights = state.get("rl_module", {})
    # The user's code, which builds an added module or loads any, might write to another.
    is_plain = len(files) == len(networks) and weights.keys() <= networks.keys()
    for m in weights.keys() & {*learning.untrained_ids(learner)} if is_plain else ():
        if filling.leave_alone(m, files[m], networks[m], weights[m]):
            del weights[m]
    return state


def stage_files(learner: Learner, source: Source | ray.ObjectRef, in_place: bool) -> None:
    _staged(learner)[Staged.READ] = read(learner, remote.fetched(source), in_place)


def stage_given(learner: Learner, state: StateDict | ray.ObjectRef) -> None:
    _staged(learner)[Staged.GIVEN] = remote.fetched(state)


def hold(learner: Learner) -> None:
    """Copies the state, but for the optimizers and metrics, which a restore replaces."""
    left_alone = [f"rl_module/{module_id}" for module_id in refill.left_alone(learner)]
    with sharing_memory():
        state = learner.get_state(not_components=left_alone) if left_alone else learner.get_state()
    shared = {key: state.pop(key) for key in ("optimizer", "metrics_logger") if key in state}
    _staged(learner)[Staged.UNDO] = {**copy_of(state), **shared}
    owners = learner, learner.module, *modules.of(learner).values()
    if any(origins.is_overridden(each, "get_state") for each in owners):
        raw = attributes.take(_tensors(learner), ["networks", "optimizers"])
        _staged(learner)[Staged.RAW] = copy_of(raw)


def release(learner: Learner) -> None:
    _staged(learner).clear()
    refill.end(learner)


def inherit_firsts(learner: Learner, load: Load) -> None:
    extras = _state_to_load(learner, load).get(KEY) or {}
    used_objects.inherit_on_learner(learner, extras.get("changes"))


def review(
    learner: Learner, load: Load, specs: dict[str, schema.Pickled]
) -> tuple[list[Finding], dict[str, fitting.Moves], bool]:
    """Returns the findings, the moves, and whether the state needs rewriting.

    `specs` has those of the saved modules.
    """
    state, names = _state_to_load(learner, load), renaming.current()
    if "optimizer" not in state or (state.get(KEY) or {}).get("inference_only"):
        return [], {}, False
    added = [m for m in specs if m not in learner.module] if names else []
    more = {m: fitting.built_from(pickler.loads(specs[m])[0], inference_only=False) for m in added}
    with learning.between_updates(learner):
        fitted = fitting.learner_state(learner, state, names, more)
    if not origins.is_ours(learner.set_state) and any(each.refusal for each in fitted.findings):
        fitted = fitting.Fitted(state, [], {})  # the user's own may convert the state first
    own = fitting.of_attributes(scopes.of_learner(learner), fitted.state)
    return [*fitted.findings, *own], fitted.moves, fitted.state is not state


def check(learner: Learner, load: Load, added: list[str], removed: list[str]) -> None:
    """Raises unless the state fits, once the commit has `added` and `removed` those modules."""
    state = _state_to_load(learner, load)
    weights = state.get("rl_module", {})
    if load.needs_all_modules:
        unsaved = {*removed, *load.policy_change.fresh, *refill.left_alone(learner)}
        modules.require_all([m for m in module_ids(learner) if m not in unsaved], weights)
    if added:
        state["rl_module"] = {m: each for m, each in weights.items() if m not in added}
    if origins.is_ours(learner.set_state):  # the user's own may convert the state first
        learning.check_state(learner, state)


def restore(
    learner: Learner, load: Load, rank: schema.Rank | None
) -> tuple[Trainable, list[str], list[str]]:
    """Returns `policies_to_train`, the untrained modules that the state lacked, and warnings."""
    state = _state_to_load(learner, load)
    if load.keeps_trainable:
        state.pop("should_module_be_updated", None)
    given = {*state.get("rl_module", ()), *refill.left_alone(learner)}
    newest, warnings = learner._weights_seq_no, list[str]()
    if load.staged is not Staged.UNDO:
        refill.fill_weights(learner)
    with (
        preserved(learner, _ckpt_warn=warnings.append),
        sharing_memory(load.staged is Staged.READ or is_sharing()),
        _following(learner, load.policy_change),
    ):
        learner.set_state(state)
    if load.staged is Staged.UNDO:
        attributes.put(_tensors(learner), _staged(learner).get(Staged.RAW, {}))
    if rank:
        with _following(learner, load.policy_change):
            _set_rank(learner, rank, load)
    if KEY not in state and load.timestep is not None:
        learning.follow_schedules(learner, load.timestep)
    if hasattr(learner, "_learner_thread") and newest > learner._weights_seq_no:
        # Later weights are still on their way to the runners, which take any higher number.
        learner._weights_seq_no = newest + 1
    untouched = [m for m in learning.untrained_ids(learner) if m not in given]
    return learner.config.policies_to_train, untouched, warnings


def get_rank(learner: Learner, request: SaveRequest) -> schema.Rank:
    networks = modules.of(learner).values()
    averaged = {id(p) for module in networks for p in getattr(module, "parameters", list)()}
    optimizers = {}
    for name, entry in learner._get_optimizer_state().items():
        parameters = learner._optimizer_parameters[learner._named_optimizers[name]]
        if not averaged.issuperset(map(id, parameters)):
            optimizers[name] = entry
    extras = learning.capture_extras(learner)
    state = schema.RankState(own=extras, metrics=learner.metrics.get_state(), optimizers=optimizers)
    packed = pack_placed(state, learner._device)
    return {"state": packed, "rngs": get_rngs() if request.exact else False}


def restore_rngs(_: Learner, rank: schema.Rank) -> None:
    if rank["rngs"]:
        set_rngs(rank["rngs"])


def _state_to_load(learner: Learner, load: Load) -> StateDict:
    state = dict(_staged(learner)[load.staged])
    if load.policy_change:
        state = dropping.from_learner(state, load.policy_change)
    return fitting.learner_state(learner, state, renaming.current()).state if load.refits else state


@contextlib.contextmanager
def _following(learner: Learner, change: PolicyChange) -> Iterator[None]:
    """Makes the Learner's dicts by module id, such as SAC's temperatures, follow the change.

    A saved one replaces all that the live one holds. After the block, each has its entries for the
    fresh modules again, and none for the dropped.
    """
    built = {
        name: {module_id: value[module_id] for module_id in change.fresh if module_id in value}
        for name, value in vars(learner).items()
        if type(value) is dict or isinstance(value, defaultdict)
    }
    yield
    for name, entries in built.items():
        if isinstance(by_module := getattr(learner, name, None), dict):
            # The user's own such dicts come back under the saved ids.
            for module_id in (m for m in change.dropped if m not in learner.module):
                by_module.pop(module_id, None)
            for old, new in change.renamed.items():
                if old in by_module and old not in learner.module:
                    by_module[new] = by_module.pop(old)
            by_module.update(entries)


def _set_rank(learner: Learner, rank: schema.Rank, load: Load) -> None:
    packed, kinds = rank["state"]
    unpacked = unpack_placed(packed, kinds, learner._device)
    state = schema.parse(schema.RankState, unpacked, "A Learner's state")
    if load.policy_change:
        state = dropping.from_rank(state, load.policy_change)
    if load.refits:
        whole = _state_to_load(learner, dataclasses.replace(load, refits=False))
        whole |= {"optimizer": state["optimizers"], KEY: state["own"]}
        whole = fitting.learner_state(learner, whole, renaming.current()).state
        state = {**state, "optimizers": whole["optimizer"], "own": whole[KEY]}
    learning.set_optimizers(learner, state["optimizers"], state["own"])
    learning.set_extras(learner, state["own"], has_moved(kinds, learner._device))
    learner.metrics.set_state(versions.readable_metrics(state["metrics"]))


def _tensors(learner: Learner) -> types.SimpleNamespace:
    networks = {m: each for m, each in modules.of(learner).items() if hasattr(each, "state_dict")}
    return types.SimpleNamespace(networks=networks, optimizers=dict(learner._named_optimizers))


def _staged(learner: Learner) -> dict[Staged, StateDict]:
    return vars(learner).setdefault("_ckpt_staged", {})
