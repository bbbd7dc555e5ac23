"""The parts of an Algorithm's save and restore that run in a Learner's process."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ckpt.rllib import compat, layout, modules, pickling, probe, remote
from rllib_ckpt.rllib import learner as learning
from rllib_ckpt.rllib.layout import LEARNER_FOLDER
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.convert import copy_of, is_sharing, sharing_memory
from rllib_ckpt.state.placement import has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.rng import get_rngs, set_rngs
from rllib_ckpt.state.weights import non_finite
from rllib_ckpt.storage.files import FolderSink, MemorySink, Sink
from rllib_ckpt.storage.names import KEY

_TRAINABLE = "should_module_be_updated"


class Loaded(NamedTuple):
    """What the Algorithm needs to know of a state that a Learner has taken."""

    trainable: Any  # its `policies_to_train`
    untouched: list[str]  # the untrained modules that the state did not hold
    warnings: list[str]


def identity(_: Any, path: str) -> tuple[str, int, int, int] | None:
    """Equal in two processes only if `path` is one folder for both.

    The node's id does not tell: a Ray Client has the head node's, and a disk of its own.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    found = os.fstat(descriptor)
    os.close(descriptor)
    return ray.get_runtime_context().get_node_id(), found.st_dev, found.st_ino, found.st_ctime_ns


def module_ids(learner: Any) -> list[str]:
    return list(learner.module.keys())


def survey(learner: Any, digest: bool | None, with_specs: bool) -> dict[str, Any]:
    networks = modules.by_id(learner.module)
    found: dict[str, Any] = {"module_ids": list(networks), "probes": {}, "non_finite": []}
    with learning.between_updates(learner):
        for module_id, module in networks.items() if digest is not None else ():
            batch = learner._ckpt_batch.get(module_id)
            if recorded := probe.record(module, batch, bool(digest)):
                found["probes"][module_id] = recorded
            found["non_finite"] += [f"{module_id}/{name}" for name in non_finite(module)]
    if with_specs:
        untrained = learning.untrained_ids(learner)
        found["held"] = {
            m: modules.digests(networks[m]) if m in untrained else {} for m in networks
        }
        overrides = learner.config.algorithm_config_overrides_per_module
        found["specs"] = {
            module_id: pickling.dumps((RLModuleSpec.from_module(module), overrides.get(module_id)))
            for module_id, module in networks.items()
        }
    return found


def replay(learner: Any, probes: dict[str, Any]) -> list[Difference]:
    found = []
    for module_id, module in modules.by_id(learner.module).items():
        if recorded := probes.get(module_id):
            found += probe.replay(module, recorded, module_id)
    return found


def write_learner(learner: Any, sink: Sink, state: Any = None) -> None:
    with sharing_memory(), learning.between_updates(learner):
        layout.write_tree(sink, LEARNER_FOLDER, learner, state or learner.get_state())


def write_there(learner: Any, folder: str, durable: bool) -> dict[str, Any]:
    write_learner(learner, sink := FolderSink(folder, durable))
    return sink.entries


def hand_over(learner: Any, state: Any = None) -> remote.Bulk:
    sink = vars(learner).setdefault("_ckpt_sink", MemorySink())
    sink.files = {}
    write_learner(learner, sink, state)
    return remote.Bulk(sink.files)


def read_learner(_: Any, source: Any) -> dict[str, Any]:
    source = remote.fetched(source)
    state = layout.read_tree(source, LEARNER_FOLDER)
    source.check_unread(lambda name: name.startswith(LEARNER_FOLDER))
    return state


def given(_: Any, state: Any) -> Any:
    return remote.fetched(state)


def hold(learner: Any) -> None:
    """A restore replaces optimizer state and metrics, so only the rest needs a copy."""
    with sharing_memory():
        state = learner.get_state()
    shared = {key: state.pop(key) for key in ("optimizer", "metrics_logger") if key in state}
    learner._ckpt_held = {**copy_of(state), **shared}


def held(learner: Any) -> dict[str, Any]:
    return learner._ckpt_held


def release(learner: Any) -> None:
    vars(learner).pop("_ckpt_held", None)


def set_learner(
    learner: Any,
    fetch: Callable[[Any], dict[str, Any]],
    own: dict[str, Any] | None,
    whole: bool,
    keep_trainable: bool,
    timestep: int | None,
) -> Loaded:
    state = dict(fetch(learner))
    if whole:
        modules.require_all(learner.module, state.get("rl_module", {}))
    if keep_trainable:
        state.pop(_TRAINABLE, None)
    given, newest = list(state.get("rl_module", ())), learner._weights_seq_no
    warnings: list[str] = []
    learner._ckpt_warn = warnings.append
    try:
        with sharing_memory(getattr(fetch, "func", None) is read_learner or is_sharing()):
            learner.set_state(state)
    finally:
        del learner._ckpt_warn
    if own:
        _set_rank(learner, own)
    if KEY not in state and timestep is not None:
        learning.follow_schedules(learner, timestep)
    if hasattr(learner, "_learner_thread") and newest > learner._weights_seq_no:
        # Later weights are still on their way to the runners, which take any higher number.
        learner._weights_seq_no = newest + 1
    untouched = [m for m in learning.untrained_ids(learner) if m not in given]
    return Loaded(learner.config.policies_to_train, untouched, warnings)


def get_rank(learner: Any, exactly: bool) -> dict[str, Any]:
    """What is not averaged across Learners, such as the KL coefficient and SAC's temperature."""
    networks = modules.by_id(learner.module).values()
    averaged = {id(p) for module in networks for p in getattr(module, "parameters", list)()}
    optimizers = {
        name: entry
        for name, entry in learner._get_optimizer_state().items()
        for params in [learner._optimizer_parameters[learner._named_optimizers[name]]]
        if not averaged.issuperset(map(id, params))
    }
    own = {"own": learning.own_state(learner), "metrics": learner.metrics.get_state()}
    state = pack_placed({**own, "optimizers": optimizers}, learner._device)
    return {"state": state, "rngs": exactly and get_rngs()}


def _set_rank(learner: Any, saved: dict[str, Any]) -> None:
    packed, kinds = saved["state"]
    state = unpack_placed(packed, kinds, learner._device)
    learning.set_optimizers(learner, state["optimizers"], state["own"])
    learning.set_own_state(learner, state["own"], has_moved(kinds, learner._device))
    learner.metrics.set_state(compat.readable_metrics(state["metrics"]))


def land(_: Any, own: dict[str, Any]) -> None:
    if own["rngs"]:
        set_rngs(own["rngs"])
