"""The old API stack's mixin."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib import compat, connectors, kept, settings
from rllib_ckpt.state import attributes, optimizers
from rllib_ckpt.state.convert import copy_of, pack, to_torch
from rllib_ckpt.state.placement import has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.weights import (
    Leftovers,
    check_some_weights,
    check_weights,
    damaged_by_stock,
    load_weights,
)
from rllib_ckpt.storage.manifest import FORMAT_VERSION
from rllib_ckpt.storage.names import KEY

logger = logging.getLogger("rllib_ckpt")

OPTIMIZERS = "_optimizer_variables"
# These hold no tensors, or none whose kind needs a record.
_AS_THEY_ARE = ("weights", "policy_spec", "connector_configs")


class PolicyMixin(compat.Mixin):
    """Lossless, complete and strict `get_state` and `set_state` for a torch `Policy`.

    Put it first: `class MyPolicy(PolicyMixin, PPOTorchPolicy)`. It serves `TorchPolicy` and
    `TorchPolicyV2`. To save attributes of your own, list their names in `checkpoint_attributes`.
    """

    _ckpt_start: dict[str, Any] | None = None
    _ckpt_batch: Any = None  # the last minibatch: real inputs for the probe and the check
    _ckpt_said: frozenset[Leftovers] = frozenset()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        start(self)

    def learn_on_batch(self, batch: Any) -> Any:
        with self._lock:
            self._ckpt_batch = batch
            return super().learn_on_batch(batch)

    def learn_on_loaded_batch(self, offset: int = 0, buffer_index: int = 0) -> Any:
        with self._lock:  # stock takes it on a CPU only
            if self.device.type != "cpu" or len(self.devices) > 1:  # or it calls `learn_on_batch`
                self._ckpt_batch = _minibatch(self, offset, buffer_index)
            return super().learn_on_loaded_batch(offset, buffer_index)

    def get_weights(self) -> dict[str, Any]:
        exact = dict(self.model.state_dict())
        if compat.is_stock(super().get_weights):
            return pack(exact)[0]
        return super().get_weights()

    def set_weights(self, weights: dict[str, Any]) -> None:
        if not compat.is_stock(super().set_weights):
            return super().set_weights(weights)
        live = self.model.state_dict()
        if weights.keys() == live.keys():
            check_weights(live, weights, _name(self))
        else:
            leftovers = check_some_weights(live, weights, _name(self))
            weights = {key: weights.get(key, value) for key, value in pack(dict(live))[0].items()}
            if leftovers not in self._ckpt_said:
                self._ckpt_said |= {leftovers}
                logger.warning("%s", leftovers.message(_name(self)))
        super().set_weights(weights)
        if narrowed := damaged_by_stock(weights):
            load_weights(self.model, narrowed)

    def get_state(self) -> dict[str, Any]:
        with self._lock:
            with _optimizers_hidden(self):
                state = super().get_state()
            plain = {key: state.pop(key) for key in _AS_THEY_ARE if key in state}
            state[OPTIMIZERS] = [optimizer.state_dict() for optimizer in self._optimizers]
            state, kinds = pack_placed({**state, KEY: _own_state(self)}, self.device)
        state[KEY]["kinds"] = kinds
        if spec := plain.get("policy_spec"):
            # Stock saves a name, which would bring back the stock class.
            spec.update(policy_class=type(self), config=dict(self.config))
        return {**plain, **state}

    def set_state(self, state: dict[str, Any]) -> None:
        if "weights" not in state:
            raise CheckpointError("The policy state has no `weights`.")
        if compat.is_stock(super().set_weights):
            check_weights(self.model.state_dict(), state["weights"], _name(self))
        own = kept.own_part(state)
        plain = {key: state[key] for key in _AS_THEY_ARE if key in state}
        state = {key: value for key, value in state.items() if key not in plain}
        saved = state.get(OPTIMIZERS) or []
        moved = own is not None and has_moved(own["kinds"], self.device)
        if own:
            state = unpack_placed(state, own["kinds"], self.device)
            own, saved = state[KEY], state.get(OPTIMIZERS) or []
        else:
            state, saved = copy_of({**state, OPTIMIZERS: []}), to_torch(saved, self.device)
        spec = plain.get("policy_spec") or {}
        old = spec.get("config") or {}
        with self._lock:
            if _is_swapped_in(self, old):
                self.config, self._ckpt_start = dict(old), own and own["start"]
                self.agent_connectors = self.action_connectors = None
            now = _start(self)["settings"]
            then = own["start"]["settings"] if own else _settings(self, old)
            outdated = kept.outdated(self, then, now)
            values = {**(own["kept"] if own else {}), **attributes.take(self, outdated)}
            _set_optimizers(self, saved, own)
            if spec:  # the config stays ours: it holds the settings that the user has now
                plain["policy_spec"] = {**spec, "config": None}
            super().set_state({**plain, **state, OPTIMIZERS: []})
            attributes.put(self, values, moved)
            if own:
                _set_own_state(self, own, moved)
            else:
                _mend_stock_state(self, state, outdated)
            if not own or any(then.get(k, v) != v for k, v in now.items()):
                self.on_global_var_update({"timestep": self.global_timestep})  # the schedules

    def restore_connectors(self, state: dict[str, Any]) -> None:
        connectors.restore_in_place(self, state)


def start(policy: Any) -> None:
    """Note the settings that a new policy starts from, to tell later which the user changed."""
    compat.require(policy, "_optimizers", "_lock")
    if targets := getattr(policy, "target_models", None):
        policy.target_model = next(iter(targets.values()))  # on a GPU, stock trains a copy
    policy._ckpt_scalars = settings.scalars(policy.config)
    policy._ckpt_start = {
        "optimizers": [optimizers.start_of(optimizer) for optimizer in policy._optimizers],
        "settings": _settings(policy, policy.config),
    }


def _start(policy: Any) -> dict[str, Any]:
    if policy._ckpt_start is None:  # a subclass's `__init__` went around the mixin's
        start(policy)
        policy._ckpt_start = {**(policy._ckpt_start or {}), "optimizers": []}
    return policy._ckpt_start


def _settings(policy: Any, config: dict[str, Any]) -> dict[str, Any]:
    names = sorted(kept.settings_read(policy))
    return {name: settings.describe(config[name]) for name in names if name in config}


def _parts(policy: Any) -> dict[str, Any]:
    return {name: getattr(policy, name, None) for name in ("model", "exploration", "callbacks")}


def _own_state(policy: Any) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "start": _start(policy),
        "kept": kept.take(policy),
        "parts": {name: kept.take(part) for name, part in _parts(policy).items()},
        "edits": settings.edits(policy._ckpt_scalars, policy.config),
    }


def _set_own_state(policy: Any, own: dict[str, Any], moved: bool) -> None:
    for name, part in _parts(policy).items():
        attributes.put(part, own["parts"][name] if part is not None else {}, moved)
    settings.apply_edits(policy._ckpt_scalars, policy.config, own["edits"])
    for target in list(getattr(policy, "target_models", {}).values())[1:]:
        target.load_state_dict(policy.target_model.state_dict())


def _set_optimizers(policy: Any, saved: list[Any], own: dict[str, Any] | None) -> None:
    if saved and len(saved) != len(policy._optimizers):
        raise CheckpointError(
            f"{OPTIMIZERS}: the state has {len(saved)} optimizers, "
            f"and the policy has {len(policy._optimizers)}."
        )
    then = dict(enumerate(own["start"]["optimizers"] if own else []))
    now = dict(enumerate(_start(policy)["optimizers"]))
    for i, (optimizer, state) in enumerate(zip(policy._optimizers, saved, strict=False)):
        if not own:
            optimizers.retype(optimizer, state)
        optimizers.restore_optimizer(optimizer, state, str(i), then.get(i), now.get(i))


def _mend_stock_state(policy: Any, state: dict[str, Any], outdated: list[str]) -> None:
    policy.num_grad_updates = state.get("num_grad_updates", policy.num_grad_updates)
    if hasattr(policy, "target_models") and hasattr(policy, "update_target"):
        policy.update_target(tau=1.0)  # it was not saved, and the online network is nearest
    if "cur_lr" in outdated:
        for group in (g for optimizer in policy._optimizers for g in optimizer.param_groups):
            optimizers.set_hyperparameter(group, "lr", policy.config["lr"])


def _name(policy: Any) -> str:
    return f"policy {policy.config.get('__policy_id', type(policy).__name__)}"


def _minibatch(policy: Any, offset: int, buffer_index: int) -> Any:
    """The rows that the first device is about to train on, cut as stock cuts them."""
    loaded, config = policy._loaded_batches[buffer_index], policy.config
    size = config.get("minibatch_size") or config.get("sgd_minibatch_size")
    size = (size if size and size > 0 else config["train_batch_size"]) // len(policy.devices)
    if not loaded or size >= sum(map(len, loaded)):
        return next(iter(loaded), None)
    return loaded[0][offset : offset + size]


def _is_swapped_in(policy: Any, saved_config: dict[str, Any]) -> bool:
    """Whether a PolicyMap is reusing this object for another policy."""
    other = saved_config.get("__policy_id") not in (None, policy.config.get("__policy_id"))
    return other and bool(policy.config.get("policy_states_are_swappable"))


class _Stateless:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def state_dict(self) -> dict[str, Any]:
        return {"state": {}, "param_groups": []}


@contextlib.contextmanager
def _optimizers_hidden(policy: Any) -> Iterator[None]:
    """Stock converts the optimizers' state inline, with no method to override, and can crash."""
    real = policy._optimizers
    policy._optimizers = [_Stateless(optimizer) for optimizer in real]
    try:
        yield
    finally:
        policy._optimizers = real
