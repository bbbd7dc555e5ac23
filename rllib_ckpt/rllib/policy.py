"""The old API stack's mixin."""

import sys
from typing import Any

from torch.optim import Optimizer

from rllib_ckpt import interrupts, schema
from rllib_ckpt.errors import CheckpointError, logger
from rllib_ckpt.rllib import fitting, pending_gradients, settings
from rllib_ckpt.rllib.fitting import OPTIMIZERS
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.networks import learned_attributes as learned
from rllib_ckpt.rllib.pickling.copies import shallow
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import Policy, SampleBatch, StateDict
from rllib_ckpt.rllib.user_state import baseline, changes, scopes
from rllib_ckpt.state import attributes, optimizers, origins
from rllib_ckpt.state.convert import (
    copy_of,
    has_moved,
    is_sharing,
    pack,
    pack_placed,
    to_torch,
    unpack_placed,
)
from rllib_ckpt.state.weights import (
    Leftovers,
    check_some_weights,
    check_weights,
    damaged_by_stock,
    load_weights,
    named_like,
)
from rllib_ckpt.storage.names import KEY

WHERE = "A policy's state"
# These hold no tensors, or none whose kind needs a record.
_AS_THEY_ARE = ("weights", "policy_spec", "connector_configs")


class PolicyMixin(compat.Mixin):
    """Lossless, complete and strict `get_state` and `set_state` for a torch `Policy`.

    Put it first: `class MyPolicy(PolicyMixin, PPOTorchPolicy)`. It serves `TorchPolicy` and
    `TorchPolicyV2`. It also saves those attributes of your own that change.
    """

    _ckpt_start: schema.PolicyStart | None = None
    _ckpt_batch: SampleBatch | None = None  # the last minibatch, for the probe and the check
    _ckpt_warned: frozenset[Leftovers] = frozenset()
    _ckpt_has_weights = False  # True while a restore sets a state whose weights it has already

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        start(self)

    def learn_on_batch(self, batch: SampleBatch) -> StateDict:
        with self._lock:
            self._ckpt_batch = batch
            return super().learn_on_batch(batch)

    def learn_on_loaded_batch(self, offset: int = 0, buffer_index: int = 0) -> StateDict:
        with self._lock:  # stock takes it on a CPU only
            if self.device.type != "cpu" or len(self.devices) > 1:  # or it calls `learn_on_batch`
                # The rows that the first device is about to train on, cut as stock cuts them.
                loaded, config = self._loaded_batches[buffer_index], self.config
                size = config.get("minibatch_size") or config.get("sgd_minibatch_size")
                size = size if size and size > 0 else config["train_batch_size"]
                size //= len(self.devices)
                if not loaded or size >= sum(map(len, loaded)):
                    self._ckpt_batch = next(iter(loaded), None)
                else:
                    self._ckpt_batch = loaded[0][offset : offset + size]
            return super().learn_on_loaded_batch(offset, buffer_index)

    def get_weights(self) -> StateDict:
        if origins.is_stock(super().get_weights):
            return pack(dict(self.model.state_dict()))[0]
        return super().get_weights() if is_sharing() else copy_of(super().get_weights())

    def set_weights(self, weights: StateDict) -> None:
        if not origins.is_stock(super().set_weights):
            return super().set_weights(weights)
        if self._ckpt_has_weights:
            return
        live = self.model.state_dict()
        weights = named_like(live, weights)
        if weights.keys() == live.keys():
            check_weights(live, weights, _name(self))
        else:
            leftovers = check_some_weights(live, weights, _name(self))
            weights = {key: weights.get(key, value) for key, value in pack(dict(live))[0].items()}
            if leftovers not in self._ckpt_warned:
                self._ckpt_warned |= {leftovers}
                logger.warning("%s", leftovers.message(_name(self)))
        super().set_weights(weights)
        if narrowed := damaged_by_stock(weights):
            load_weights(self.model, narrowed)

    def get_state(self) -> StateDict:
        with self._lock, compat.hidden_from_overrides(self, "get_state", "get_weights"):
            # Stock converts the optimizers' state inline, with no method to override, and can
            # crash. So it gets a view of the policy whose optimizers have no state.
            view = shallow(self, _optimizers=list(map(_Stateless, self._optimizers)))
            before = dict(vars(view))
            state = super(PolicyMixin, view).get_state()
            assigned = {n: v for n, v in vars(view).items() if v is not before.get(n, view)}
            self.__dict__.update(assigned)  # by the user's own `get_state`
            plain = {key: state.pop(key) for key in _AS_THEY_ARE if key in state}
            state[OPTIMIZERS] = [optimizer.state_dict() for optimizer in self._optimizers]
            state, kinds = pack_placed({**state, KEY: _capture_extras(self)}, self.device)
        extras: schema.PolicyExtras = state[KEY]
        extras["kinds"] = kinds
        if spec := plain.get("policy_spec"):
            # Stock saves a name, which would bring back the stock class.
            spec.update(policy_class=type(self), config=dict(self.config))
        return {**plain, **state}

    def set_state(self, state: StateDict) -> None:
        extras = check_state(self, state)
        plain = {key: state[key] for key in _AS_THEY_ARE if key in state}
        state = {key: value for key, value in state.items() if key not in plain}
        moved = extras is not None and has_moved(extras["kinds"], self.device)
        if extras:
            state = unpack_placed(state, extras["kinds"], self.device)
            extras = schema.parse(schema.PolicyExtras, state[KEY], WHERE)
            saved = state.get(OPTIMIZERS) or []
        else:
            saved = to_torch(state.get(OPTIMIZERS) or [], self.device)
            state = copy_of({**state, OPTIMIZERS: []})
        spec = plain.get("policy_spec") or {}
        old = spec.get("config") or {}
        with self._lock, interrupts.held():
            if _is_swapped_in(self, old):
                self.config, self._ckpt_start = dict(old), extras["start"] if extras else None
                self.agent_connectors = self.action_connectors = None
            now = _start(self)["settings"]
            then = extras["start"]["settings"] if extras else _settings(self, old)
            outdated = learned.outdated(self, then, now)
            values = {**(extras["kept"] if extras else {}), **attributes.take(self, outdated)}
            if (target := values.get("target_model")) and hasattr(self, "target_model"):
                values["target_model"] = named_like(self.target_model.state_dict(), target)
            _set_optimizers(self, saved, extras)
            if spec:  # the config stays ours: it holds the settings that the user has now
                plain["policy_spec"] = {**spec, "config": None}
            super().set_state({**plain, **state, OPTIMIZERS: []})
            changes.put(scopes.of_policy(self), extras and extras.get("changes"), moved)
            attributes.put(self, values, moved)
            if extras:
                _set_extras(self, extras, moved)
                if saved:  # the part that only acts has neither optimizers nor gradients
                    pending_gradients.put(self, extras.get("gradients", {}))
            else:
                _mend_stock_state(self, state, outdated)
            if not extras or any(then.get(k, v) != v for k, v in now.items()):
                self.on_global_var_update({"timestep": self.global_timestep})  # the schedules

    def restore_connectors(self, state: StateDict) -> None:
        connectors.restore_in_place(self, state)


def check_state(policy: Policy, state: StateDict) -> schema.PolicyExtras | None:
    """Raises unless it fits. Returns our extras, still packed."""
    if "weights" not in state:
        raise CheckpointError("The policy state has no `weights`.")
    if origins.is_stock(super(PolicyMixin, policy).set_weights):
        check_weights(policy.model.state_dict(), state["weights"], _name(policy))
    if (saved := state.get(OPTIMIZERS)) and len(saved) != len(policy._optimizers):
        raise CheckpointError(
            f"{OPTIMIZERS}: the state has {len(saved)} optimizers, "
            f"and the policy has {len(policy._optimizers)}."
        )
    return schema.parse(schema.PolicyExtras, state[KEY], WHERE) if state.get(KEY) else None


def start(policy: Policy) -> None:
    """Notes the settings that a new policy starts from, to tell later which the user changed."""
    versions.require()
    if targets := getattr(policy, "target_models", None):
        policy.target_model = next(iter(targets.values()))  # on a GPU, stock trains a copy
    policy._ckpt_scalars = settings.scalars(policy.config)
    policy._ckpt_start = schema.PolicyStart(
        optimizers=[optimizers.start_of(optimizer) for optimizer in policy._optimizers],
        settings=_settings(policy, policy.config),
    )
    baseline.record(scopes.of_policy(policy))


def _start(policy: Policy) -> schema.PolicyStart:
    if policy._ckpt_start is None:  # a subclass's `__init__` went around the mixin's
        start(policy)
        _start(policy)["optimizers"] = []
        baseline.of(policy).starts.clear()  # it may have trained since
    return policy._ckpt_start


def _settings(policy: Policy, config: StateDict) -> StateDict:
    read = sorted(learned.settings_read(policy))
    return {name: settings.describe(config[name]) for name in read if name in config}


def _parts(policy: Policy) -> StateDict:
    return {name: getattr(policy, name, None) for name in ("model", "exploration", "callbacks")}


def _capture_extras(policy: Policy) -> schema.PolicyExtras:
    extras: schema.PolicyExtras = {
        "format_version": schema.FORMAT_VERSION,
        "start": {**_start(policy), "optimizers": fitting.starts_of_policy(policy)},
        "gradients": pending_gradients.take(policy),
        "kept": learned.take(policy),
        "parts": {name: learned.take(part) for name, part in _parts(policy).items()},
        "edits": settings.edits(policy._ckpt_scalars, policy.config),
        "changes": changes.take(scopes.of_policy(policy)),
    }
    if registered := _registered_model(policy):
        extras["registered"] = registered
    return extras


def _registered_model(policy: Policy) -> dict[str, str]:
    """Returns the name that stands for its model's class, with where another process imports it."""
    name = (policy.config.get("model") or {}).get("custom_model")
    bases = type(getattr(policy, "model", None)).__mro__
    # RLlib makes a subclass to add an LSTM, or the heads of DQN.
    cls = next(each for each in bases if origins.origin(each) != "ray")
    is_users = origins.is_users_class(cls) or origins.origin(cls) == "example"
    if not isinstance(name, str) or not is_users or cls.__module__ == "__main__":
        return {}
    is_found = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
    return {name: f"{cls.__module__}:{cls.__qualname__}"} if is_found else {}


def _set_extras(policy: Policy, extras: schema.PolicyExtras, moved: bool) -> None:
    for name, part in _parts(policy).items():
        attributes.put(part, extras["parts"][name] if part is not None else {}, moved)
    changes.mend(scopes.of_policy(policy), extras.get("changes"))
    settings.apply_edits(policy._ckpt_scalars, policy.config, extras["edits"])
    for target in list(getattr(policy, "target_models", {}).values())[1:]:
        target.load_state_dict(policy.target_model.state_dict())


def _set_optimizers(
    policy: Policy, saved: list[StateDict], extras: schema.PolicyExtras | None
) -> None:
    then = dict(enumerate(extras["start"]["optimizers"] if extras else []))
    now = dict(enumerate(_start(policy)["optimizers"]))
    for i, (optimizer, state) in enumerate(zip(policy._optimizers, saved, strict=False)):
        if not extras:
            optimizers.retype(optimizer, state)
        optimizers.restore_optimizer(optimizer, state, str(i), then.get(i), now.get(i))


def _mend_stock_state(policy: Policy, state: StateDict, outdated: list[str]) -> None:
    policy.num_grad_updates = state.get("num_grad_updates", policy.num_grad_updates)
    if hasattr(policy, "target_models") and hasattr(policy, "update_target"):
        policy.update_target(tau=1.0)  # it was not saved, and the online network is nearest
    if "cur_lr" in outdated:
        for group in (g for optimizer in policy._optimizers for g in optimizer.param_groups):
            optimizers.set_hyperparameter(group, "lr", policy.config["lr"])


def _name(policy: Policy) -> str:
    return f"policy {policy.config.get('__policy_id', type(policy).__name__)}"


def _is_swapped_in(policy: Policy, saved_config: StateDict) -> bool:
    """Tells whether a PolicyMap is reusing this object for another policy."""
    other = saved_config.get("__policy_id") not in (None, policy.config.get("__policy_id"))
    return other and bool(policy.config.get("policy_states_are_swappable"))


class _Stateless:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def state_dict(self) -> StateDict:
        return {"state": {}, "param_groups": []}
