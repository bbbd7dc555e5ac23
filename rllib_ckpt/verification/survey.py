"""The state of one side, read from its objects' attributes and never from `get_state()`."""

import contextlib
import dataclasses
import enum
import fnmatch
import functools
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
from rllib_ckpt.rllib import pending_gradients, settings
from rllib_ckpt.rllib.networks import connectors, learned_attributes
from rllib_ckpt.rllib.pickling.copies import LOCKS, Absent, Uncopied, fingerprint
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
from rllib_ckpt.rllib.user_state.scopes import callbacks_of, is_users, own_attributes
from rllib_ckpt.state import attributes, reach
from rllib_ckpt.state.compare import Difference, compare, is_same_plain
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.optimizers import state_of_scaler
from rllib_ckpt.state.origins import is_a
from rllib_ckpt.state.tree import CONTAINERS, PLAIN, Path, children, leaves

# Not state, or surveyed in their own right.
NOT_STATE = (
    *(Absent, gym.Space, AlgorithmConfig, Catalog, RLModuleSpec, MetricsLogger, Metric),
    *(Learner, RLModule, Policy, ModelV2, EnvRunner, torch.device, *LOCKS),
)
# The names of RLlib's and torch's wiring, of caches of the last pass, and of episodes under way.
_WIRING_OF = {
    "networks": """config policy_config model_config training _parameters _buffers _modules
        _ctor_kwargs _is_stateful _catalog_ctor_error _device device devices inference_only""",
    "Learners": """_module _module_spec _module_obj _module_optimizers _params _named_optimizers
        _optimizer _optimizers _optimizer_parameters _optimizer_lr_schedules _update_kwargs
        _optimizer_name_to_module _weights_seq_no _placement_group _node _rank iterator _temp_losses
        _agg_event _submitted_updates _submitted_updates_lock _num_updates _num_updates_lock
        _model_io_lock _compiled_update_initialized entropy_coeff_schedulers_per_module
        epsilon_schedule""",
    "policies": """model models unwrapped_model target_model target_models model_gpu_towers
        agent_connectors action_connectors exploration callbacks view_requirements
        _view_requirements _loaded_batches _dummy_batch tower_stats _features _last_flat_in
        _last_output _value_out q_func_vars target_q_func_vars _state_inputs actor_optim alpha_optim
        alpha_prime_optim critic_optims _is_ratio v_loss p_loss total_loss explained_variance
        td_error last_timestep _states agent_collectors timers _is_training""",
}
_WIRING = frozenset(name for names in _WIRING_OF.values() for name in names.split())
_WIRING_GLOBS = (
    *("_ckpt*", "_flat_weight*", "_learner_*", "_gpu_loader*", "_torchdynamo*", "*_struct"),
    *("_*_hook", "_*_hooks", "_*_hook_*", "_*_hooks_*"),
)
# torch's hooks for weight norm, spectral norm and pruning compute `weight` from these at each pass.
_RECOMPUTED = ("_g", "_orig")
_ARRAYS = (torch.Tensor, torch.nn.Parameter, np.ndarray)
# In the names of the settings that follow from the process, and of one that `add_module` rewrites.
_CONFIG_WIRING = "gpu num_learners input output worker_index env_runners module_spec"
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
Slots = Iterator[tuple[Path, Slot]]


def is_run(path: Path) -> bool:
    """Tells whether a stage of a check runs its holder. None runs the Algorithm or a callback."""
    return path[0] != "algorithm" and path[1:2] != ("callbacks",)


def differences(live: Survey, twin: Survey) -> dict[Path, list[Difference]]:
    found = {}
    for path in dict.fromkeys([*live, *twin]):
        if path in live and path in twin and _is_surely_same(live[path], twin[path]):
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


def _is_surely_same(live: Slot, twin: Slot) -> bool:
    """Answers quickly, also for a long history of the user's. If False, they may be the same."""
    if is_same_plain(live.value, twin.value):
        return True
    if type(live.value) not in (*PLAIN, *_ARRAYS) and is_users(live.holder):
        with contextlib.suppress(Exception):
            return fingerprint(live.value, _is_not_state) == fingerprint(twin.value, _is_not_state)
    return False


def _is_not_state(kind: type) -> bool:
    return issubclass(kind, NOT_STATE) and not issubclass(kind, torch.nn.Module)


def _unfolded(value: Any) -> Any:
    """Returns it with each object that learns as its class and what it has learned."""
    if type(value) in PLAIN or type(value) in _ARRAYS:
        return value
    if isinstance(value, torch.optim.Optimizer):
        learned = {path[0]: slot.value for path, slot in of_optimizer(value, ())}
        return {"class": type(value).__name__, **learned}
    if isinstance(value, torch.nn.Module):
        found = of_network(value, (), with_fields=False)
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
    # Not `map_leaves`: a defaultdict has to count as a dict, and other subclasses as they are.
    if type(value) in (dict, list, tuple) or isinstance(value, defaultdict):
        items = {key: _unfolded(item) for key, item in children(value) or ()}
        return items if isinstance(value, dict) else type(value)(items.values())
    return set(value) if isinstance(value, set) else value


def uncopied(found: Survey) -> dict[Path, str]:
    """Returns the class name of each attribute, or item of one, that refused to be copied."""
    return {
        path: leaf._ckpt_name
        for path, slot in found.items()
        if slot.kind is Kind.UNSAVED and type(slot.value) not in PLAIN
        for leaf in reach.instances_in(slot.value, (Uncopied,), through=CONTAINERS)
    }


def lend_stand_ins(live: Survey, twin: Survey) -> None:
    """Gives the twin the live side's stand-ins, so that it opens no file and starts no actor."""
    holders = {id(live[path].holder): twin[path].holder for path in live.keys() & twin.keys()}
    for path, slot in live.items():
        is_lacking = path not in twin or twin[path].value is None
        if isinstance(slot.value, Absent) and is_lacking and id(slot.holder) in holders:
            vars(holders[id(slot.holder)])[slot.name] = slot.value


def of_algorithm(algorithm: Algorithm | None, saves_counters: bool) -> Slots:
    if algorithm is None:
        return
    yield ("algorithm", "training_iteration"), Slot(algorithm.iteration)
    counts = {key: value for key, value in algorithm._counters.items() if value}
    yield ("algorithm", "counters"), Slot(counts if saves_counters else {})
    for path, stats in leaves(algorithm.metrics.stats):
        if any(str(key).endswith("_lifetime") for key in path) and isinstance(stats.peek(), Real):
            yield ("algorithm", "metrics", *path), Slot(as_float(stats.peek()))
    if hasattr(algorithm, "_ckpt"):  # or nothing tells what a new one would hold
        yield from of_fields(algorithm, ("algorithm",), own_attributes(algorithm))
        yield from of_callbacks(algorithm, ("algorithm",))


def of_callbacks(holder: Algorithm | EnvRunner, path: Path) -> Slots:
    for callback in callbacks_of(holder):
        where = (*path, "callbacks", type(callback).__name__)
        yield from of_fields(callback, where, own_attributes(callback))


def of_config(config: settings.Config, path: Path) -> Slots:
    """Yields its scalar settings, into which a curriculum may have written."""
    values = config if isinstance(config, dict) else vars(config)
    for name, value in settings.scalars(config).items():
        if not any(word in name for word in _CONFIG_WIRING.split()):
            yield (*path, "config", name), Slot(value, Kind.UNSAVED, values, name)


def of_network(network: object, path: Path, with_fields: bool = True) -> Slots:
    if not isinstance(network, torch.nn.Module):
        return
    for prefix, layer in network.named_modules():
        prefix += "." if prefix else ""
        for name, value in (*layer._parameters.items(), *layer._buffers.items()):
            is_saved = name not in layer._non_persistent_buffers_set
            kind = Kind.LEARNED if is_saved or name in attributes.declared(layer) else Kind.UNSAVED
            yield (*path, prefix + name), Slot(value, kind, layer._buffers, name)
        # The fields of a ScriptModule are C++ wiring.
        if with_fields and not isinstance(layer, torch.jit.ScriptModule):
            for (name,), slot in of_fields(layer, ()):
                if not any(name + suffix in layer._parameters for suffix in _RECOMPUTED):
                    yield (*path, prefix + name), slot


def of_optimizer(optimizer: torch.optim.Optimizer, path: Path) -> Slots:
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
    yield from of_fields(optimizer, path, plain)


def of_pipeline(pipeline: ConnectorV2 | None, path: Path) -> Slots:
    seen: dict[str, int] = defaultdict(int)
    for connector in connectors.flat(pipeline):
        name = type(connector).__name__
        seen[name] += 1
        here = (*path, name if seen[name] == 1 else f"{name}#{seen[name]}")
        if is_a(connector, "MeanStdFilter"):
            if connector._filters is None:
                connector._init_new_filters()
            stats = {agent: each.running_stats for agent, each in connector._filters.items()}
            yield (*here, "running_stats"), Slot(stats.get(None, stats))
        elif is_a(connector, "SyncedFilterAgentConnector"):
            yield (*here, "running_stats"), Slot(getattr(connector.filter, "running_stats", None))
        if is_users(connector):
            yield from of_fields(connector, here, own_attributes(connector))


def of_fields(obj: object, path: Path, names: list[str] | None = None) -> Slots:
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
    return name in _WIRING or any(fnmatch.fnmatchcase(name, glob) for glob in _WIRING_GLOBS)


def replace(slot: Slot, path: Path, values: dict[Path, Any]) -> None:
    """Gives the slot the other side's value, or removes it if that side has none."""
    fields = slot.holder if isinstance(slot.holder, dict) else vars(slot.holder)
    if path in values:
        fields[slot.name] = values[path]
    else:
        del fields[slot.name]


def weights(network: object) -> dict[str, torch.Tensor]:
    found = network.named_parameters() if isinstance(network, torch.nn.Module) else ()
    return {name: each.detach() for name, each in found}


def carried_on(owner: Learner | Policy) -> dict[str, Any]:
    """Returns what an update leaves for the next: coefficients, and gradients that may add up."""
    names = [
        row.name
        for row in learned_attributes.rows(owner)
        if not row.cosmetic and row.name != "target_model"
    ]
    spent = set(map(id, pending_gradients.spent(owner)))
    gradients = {
        f"{name}/{position}": each.grad.detach()
        for name, optimizer in pending_gradients.optimizers_of(owner).items()
        for position, each in pending_gradients.parameters_of(optimizer).items()
        if each.grad is not None and id(each) not in spent
    }
    return {**copy_of(attributes.take(owner, names)), "gradients": gradients}
