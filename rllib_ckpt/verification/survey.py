"""The state of one side, read from its objects' attributes and never from `get_state()`."""

import dataclasses
import enum
import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.util.metrics import Metric

from rllib_ckpt.reading.releases.results import as_float
from rllib_ckpt.rllib import settings
from rllib_ckpt.rllib.networks import connectors, learned_attributes, modules
from rllib_ckpt.rllib.pickling.copies import LOCKS
from rllib_ckpt.rllib.pickling.stand_ins import Absent, Uncopied
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    ConnectorV2,
    EnvRunner,
    Learner,
    ModelV2,
    Policy,
    RLModule,
    RLModuleSpec,
)
from rllib_ckpt.rllib.user_state.ownership import is_users, own_attributes
from rllib_ckpt.rllib.user_state.scopes import callbacks_of
from rllib_ckpt.state import attributes
from rllib_ckpt.state.compare import Difference, compare, is_same_plain
from rllib_ckpt.state.optimizers import state_of_scaler
from rllib_ckpt.state.tree import PLAIN, Path, leaves
from rllib_ckpt.verification.twin import Side

# Not state, or surveyed in their own right.
NOT_STATE = (
    *(Absent, gym.Space, AlgorithmConfig, Catalog, RLModuleSpec, MetricsLogger, Metric),
    *(Learner, RLModule, Policy, ModelV2, EnvRunner, torch.device, *LOCKS),
)
# RLlib's and torch's wiring, caches of the last pass, and the episodes under way.
_WIRING = re.compile(
    r"_ckpt.*|config|(policy|model)_config|training|_(parameters|buffers|modules)|_.*_hooks?(_.*)?"
    r"|_ctor_kwargs|_is_stateful|_flat_weight.*|.*_struct|_catalog_ctor_error|_device|devices?"
    # Learners
    r"|_module(_spec|_obj|_optimizers)?|_params|_(named_)?optimizers?(_parameters|_lr_schedules)?"
    r"|_optimizer_name_to_module|_learner_.*|_weights_seq_no|_placement_group|_node|_rank|iterator"
    r"|_temp_losses|_gpu_loader.*|_agg_event|_(submitted|num)_updates(_lock)?|_model_io_lock"
    r"|_update_kwargs|_torchdynamo.*|inference_only"
    r"|_compiled_update_initialized|entropy_coeff_schedulers_per_module|epsilon_schedule"
    # Policies
    r"|(unwrapped_|target_)?models?|model_gpu_towers|(agent|action)_connectors|exploration"
    r"|callbacks|view_requirements|_view_requirements|_loaded_batches|_dummy_batch|tower_stats"
    r"|_features|_last_(flat_in|output)|_value_out|q_func_vars|target_q_func_vars|_state_inputs"
    r"|(actor|alpha|alpha_prime)_optim|critic_optims|_is_ratio|[vp]_loss|total_loss"
    r"|explained_variance|td_error|last_timestep|_states|agent_collectors|timers|_is_training"
)
# torch's hooks for weight norm, spectral norm and pruning compute `weight` from these at each pass.
_RECOMPUTED = ("_g", "_orig")
_ARRAYS = (torch.Tensor, torch.nn.Parameter, np.ndarray)
# The settings that follow from the process, and the one that `add_module` rewrites.
_CONFIG_WIRING = re.compile("gpu|num_learners|input|output|worker_index|env_runners|module_spec")
_OPTIMIZER_WIRING = ("state", "param_groups", "defaults", "step", "_opt_called")


class Kind(enum.Enum):
    LEARNED = "any difference is a failure"
    UNSAVED = "a failure if it changes behaviour"


@dataclasses.dataclass(slots=True)
class Slot:
    """A value, and where it lies, so that an experiment can replace it."""

    value: Any
    kind: Kind = Kind.LEARNED
    holder: Any = None
    name: str = ""


Survey = dict[Path, Slot]


def survey(side: Side) -> Survey:
    parts = [_policies(side)]
    if side.algorithm is not None:
        parts.append(_algorithm(side.algorithm))
    if side.learner is not None:
        parts += [_learner(side.learner), _runner(side)]
    elif isinstance(side.alone, RLModule):
        parts += [_network(module, (name,)) for name, module in side.networks().items()]
    return {path: slot for part in parts for path, slot in part}


def is_run(path: Path) -> bool:
    """No stage of a check runs the Algorithm or a callback."""
    return path[0] != "algorithm" and path[1:2] != ("callbacks",)


def differences(live: Survey, twin: Survey) -> dict[Path, list[Difference]]:
    found = {}
    for path in dict.fromkeys([*live, *twin]):
        if path in live and path in twin and is_same_plain(live[path].value, twin[path].value):
            continue
        pair = [{path[-1]: side[path].value} if path in side else {} for side in (live, twin)]
        values = [value for side in pair for value in side.values()]
        if any(isinstance(value, Absent) for value in values):
            continue
        # RLlib makes per-module values at first use, so a missing one is its start value.
        for lazy in (v for v in values if isinstance(v, defaultdict) and v.default_factory):
            for key in [key for other in values if isinstance(other, dict) for key in other]:
                lazy[key]
        expected, restored = map(_unfolded, pair)
        if each := compare(expected, restored, path[:-1], ignored=NOT_STATE):
            found[path] = each
    return found


def _unfolded(value: Any) -> Any:
    """With each object that learns as its class and what it has learned, without its wiring."""
    if type(value) in PLAIN or type(value) in _ARRAYS:
        return value
    if isinstance(value, torch.optim.Optimizer):
        return {"class": type(value).__name__, **{p[0]: s.value for p, s in _optimizer(value, ())}}
    if isinstance(value, torch.nn.Module):
        found = _network(value, (), fields=False)
        learned = {path[0]: slot.value for path, slot in found if slot.kind is Kind.LEARNED}
        return {"class": type(value).__name__, **learned}
    if isinstance(value, torch.amp.GradScaler):
        return state_of_scaler(value)
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        return {"class": type(value).__name__, **value.state_dict()}
    if isinstance(value, NOT_STATE):
        return value
    if attributes.has_state_dict(value):
        return {"class": type(value).__name__, "state_dict": _unfolded(value.state_dict())}
    if type(value) is dict or isinstance(value, defaultdict):
        return {key: _unfolded(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_unfolded, value))
    return set(value) if isinstance(value, set) else value


def uncopied(found: Survey) -> dict[Path, str]:
    """The class name of each attribute, or item of one, that refused to be copied."""
    return {
        path: leaf._ckpt_name
        for path, slot in found.items()
        if slot.kind is Kind.UNSAVED
        for _, leaf in leaves(slot.value)
        if isinstance(leaf, Uncopied)
    }


def lend_stand_ins(live: Survey, twin: Survey) -> None:
    """Code that opens its file or starts its actor at first use must not do so for the twin."""
    holders = {id(live[path].holder): twin[path].holder for path in live.keys() & twin.keys()}
    for path, slot in live.items():
        is_lacking = path not in twin or twin[path].value is None
        if isinstance(slot.value, Absent) and is_lacking and id(slot.holder) in holders:
            vars(holders[id(slot.holder)])[slot.name] = slot.value


def _algorithm(algorithm: Algorithm) -> Iterator[tuple[Path, Slot]]:
    yield ("algorithm", "training_iteration"), Slot(algorithm.iteration)
    counts = {key: value for key, value in algorithm._counters.items() if value}
    saved = hasattr(algorithm, "_ckpt") or not compat.is_new_stack(algorithm.config)
    yield ("algorithm", "counters"), Slot(counts if saved else {})
    for path, stats in leaves(algorithm.metrics.stats):
        if any(str(key).endswith("_lifetime") for key in path) and isinstance(stats.peek(), Real):
            yield ("algorithm", "metrics", *path), Slot(as_float(stats.peek()))
    if hasattr(algorithm, "_ckpt"):  # or nothing tells what a new one would hold
        yield from _fields(algorithm, ("algorithm",), own_attributes(algorithm))
        yield from _callbacks(algorithm, ("algorithm",))


def _callbacks(holder: Algorithm | EnvRunner, path: Path) -> Iterator[tuple[Path, Slot]]:
    for callback in callbacks_of(holder):
        where = (*path, "callbacks", type(callback).__name__)
        yield from _fields(callback, where, own_attributes(callback))


def _learner(learner: Learner) -> Iterator[tuple[Path, Slot]]:
    path = ("learner",)
    yield from _fields(learner, path)
    yield from _config(learner.config, path)
    trains = {m: learner.should_module_be_updated(m) for m in _ids_if_static(learner)}
    yield (*path, "should_module_be_updated"), Slot(trains)
    for module_id, module in modules.of(learner).items():
        yield from _network(module, (*path, "rl_module", module_id))
        if hasattr(learner, "entropy_coeff_schedulers_per_module"):
            schedule = learner.entropy_coeff_schedulers_per_module[module_id]
            name = (*path, "entropy_coeff_schedulers_per_module", module_id)
            yield name, Slot(schedule._curr_value, Kind.UNSAVED, schedule, "_curr_value")
    for name, optimizer in learner._named_optimizers.items():
        yield from _optimizer(optimizer, (*path, "optimizer", name))
    yield from _pipeline(learner._learner_connector, (*path, "learner_connector"))


def _ids_if_static(learner: Learner) -> list[str]:
    """A function that decides may need a batch."""
    return [] if callable(learner.config.policies_to_train) else list(learner.module.keys())


def _runner(side: Side) -> Iterator[tuple[Path, Slot]]:
    path, runner = ("env_runner",), side.runner
    yield from _callbacks(runner, path)
    if runner is not None and runner.config.is_multi_agent and hasattr(side.algorithm, "_ckpt"):
        trained = runner.config.policies_to_train
        is_listing = trained is not None and not callable(trained)
        yield (*path, "policies_to_train"), Slot(sorted(trained) if is_listing else None)
    for module_id, module in modules.of(runner).items():
        unsent = modules.training_only(side.networks().get(module_id))  # which no sync fills
        found = _network(module, (*path, "rl_module", module_id))
        yield from (
            (where, slot) for where, slot in found if not f"{where[-1]}.".startswith(unsent)
        )
    for name, pipeline in connectors.pipelines_of(runner).items():
        yield from _pipeline(pipeline, (*path, name))


def _policies(side: Side) -> Iterator[tuple[Path, Slot]]:
    if side.learner is None:
        yield from _callbacks(side.runner, ("worker",))
    for policy_id, policy in side.policies().items():
        path = ("policies", policy_id)
        yield from _fields(policy, path)
        yield from _config(policy.config, path)
        yield from _network(getattr(policy, "model", None), (*path, "weights"))
        target = next(iter(getattr(policy, "target_models", {}).values()), None)
        yield from _network(target, (*path, "target_model"), fields=False)
        yield from _exploration(getattr(policy, "exploration", None), (*path, "exploration"))
        for position, optimizer in enumerate(getattr(policy, "_optimizers", [])):
            yield from _optimizer(optimizer, (*path, "optimizer", position))
        for name in ("agent_connectors", "action_connectors"):
            yield from _pipeline(getattr(policy, name), (*path, name))


def _exploration(exploration: object, path: Path) -> Iterator[tuple[Path, Slot]]:
    for where, slot in _fields(exploration, path):
        if slot.kind is Kind.UNSAVED and compat.is_a(slot.value, "Exploration"):
            yield from _exploration(slot.value, where)  # which has wiring of its own
        else:
            yield where, slot


def _config(config: settings.Config, path: Path) -> Iterator[tuple[Path, Slot]]:
    """A curriculum may have written into it."""
    values = config if isinstance(config, dict) else vars(config)
    for name, value in settings.scalars(config).items():
        if not _CONFIG_WIRING.search(name):
            yield (*path, "config", name), Slot(value, Kind.UNSAVED, values, name)


def of_network(network: object) -> Survey:
    return dict(_network(network, ()))


def _network(network: object, path: Path, fields: bool = True) -> Iterator[tuple[Path, Slot]]:
    if not isinstance(network, torch.nn.Module):
        return
    for prefix, layer in network.named_modules():
        prefix += "." if prefix else ""
        for name, value in (*layer._parameters.items(), *layer._buffers.items()):
            unsaved = name in layer._non_persistent_buffers_set
            kind = (
                Kind.UNSAVED if unsaved and name not in attributes.declared(layer) else Kind.LEARNED
            )
            yield (*path, prefix + name), Slot(value, kind, layer._buffers, name)
        if fields and not isinstance(layer, torch.jit.ScriptModule):  # whose own are C++ wiring
            for (name,), slot in _fields(layer, ()):
                if not any(name + suffix in layer._parameters for suffix in _RECOMPUTED):
                    yield (*path, prefix + name), slot


def _optimizer(optimizer: torch.optim.Optimizer, path: Path) -> Iterator[tuple[Path, Slot]]:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    index = {id(parameter): position for position, parameter in enumerate(parameters)}
    state = {
        index.get(id(key), key): value for key, value in optimizer.state.items() if value != {}
    }
    groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    yield (*path, "state"), Slot(state)
    yield (*path, "param_groups"), Slot(groups)
    names = [n for n in vars(optimizer) if n not in _OPTIMIZER_WIRING and not _is_wiring(n)]
    plain = [name for name in names if not isinstance(vars(optimizer)[name], dict)]
    yield from _fields(optimizer, path, plain)


def _pipeline(pipeline: ConnectorV2 | None, path: Path) -> Iterator[tuple[Path, Slot]]:
    seen: dict[str, int] = defaultdict(int)
    for connector in connectors.flat(pipeline):
        name = type(connector).__name__
        seen[name] += 1
        here = (*path, name if seen[name] == 1 else f"{name}#{seen[name]}")
        if compat.is_a(connector, "MeanStdFilter"):
            if connector._filters is None:
                connector._init_new_filters()
            stats = {agent: each.running_stats for agent, each in connector._filters.items()}
            yield (*here, "running_stats"), Slot(stats.get(None, stats))
        elif compat.is_a(connector, "SyncedFilterAgentConnector"):
            yield (*here, "running_stats"), Slot(getattr(connector.filter, "running_stats", None))
        if is_users(connector):
            yield from _fields(connector, here, own_attributes(connector))


def _fields(obj: object, path: Path, names: list[str] | None = None) -> Iterator[tuple[Path, Slot]]:
    if not hasattr(obj, "__dict__") or isinstance(obj, Absent):
        return
    rows = {row.name: row for row in learned_attributes.rows(obj)}
    declared = [name for name in attributes.declared(obj) if name in vars(obj)]
    for name in dict.fromkeys([*(vars(obj) if names is None else names), *declared]):
        learned = name in declared or (name in rows and not rows[name].cosmetic)
        # A caller that gives the names has picked the user's, whatever they are called.
        if not learned and _is_wiring(name) and (names is None or name.startswith("_ckpt")):
            continue
        value = vars(obj)[name]
        is_code = callable(value) and not isinstance(value, (torch.nn.Module, Absent))
        if name != "target_model" and (learned or not is_code):
            yield (*path, name), Slot(value, Kind.LEARNED if learned else Kind.UNSAVED, obj, name)


@functools.lru_cache(maxsize=4096)
def _is_wiring(name: str) -> bool:
    return bool(_WIRING.fullmatch(name))


def replace(slot: Slot, path: Path, values: dict[Path, Any]) -> None:
    """Give the slot the other side's value, or remove it if that side has none."""
    fields = slot.holder if isinstance(slot.holder, dict) else vars(slot.holder)
    if path in values:
        fields[slot.name] = values[path]
    else:
        del fields[slot.name]
