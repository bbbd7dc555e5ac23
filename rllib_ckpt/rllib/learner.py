"""The new API stack's mixin."""

from __future__ import annotations  # or a remote Learner's checkpoints would name their classes

import contextlib
from collections.abc import Callable, Iterable
from threading import RLock
from typing import Any

from pyarrow.fs import FileSystem
from ray.rllib.core import COMPONENT_OPTIMIZER, COMPONENT_RL_MODULE
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME
from torch.optim import Optimizer

from rllib_ckpt import interrupts, schema
from rllib_ckpt.errors import CheckpointError, logger
from rllib_ckpt.rllib import fitting, layout, mapping, pending_gradients, settings
from rllib_ckpt.rllib.layout import Names
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.networks import learned_attributes as learned
from rllib_ckpt.rllib.options import require_callback
from rllib_ckpt.rllib.ordering import SortedSet
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import Learner, StateDict
from rllib_ckpt.rllib.user_state import baseline, changes, scopes
from rllib_ckpt.state import attributes, optimizers, origins
from rllib_ckpt.state.convert import (
    copy_of,
    has_moved,
    pack_placed,
    sharing_memory,
    to_torch,
    unpack_placed,
)
from rllib_ckpt.state.weights import Leftovers
from rllib_ckpt.storage.location import CheckpointPath
from rllib_ckpt.storage.names import KEY

_COMPONENTS = [COMPONENT_RL_MODULE, COMPONENT_OPTIMIZER, "metrics_logger", "weights_seq_no"]
_COMPONENTS += ["should_module_be_updated"]
_WHERE = "The Learner's state"


class LearnerMixin(compat.Mixin):
    """Lossless, complete and strict `get_state` and `set_state` for a `TorchLearner`.

    Put it first: `class MyLearner(LearnerMixin, PPOTorchLearner)`. It also saves those attributes
    of your own that change.

    A state keeps each value's type, dtype, shape and bits, and shares no memory with the Learner. A
    weight that is missing, extra or of another shape is an error, unless only weights are set.
    """

    # A checkpoint from a remote Learner names each method of this class, so none may be renamed.
    _weights_seq_no: int
    # In an actor, an Algorithm's restore takes the warnings, to log them where the user looks.
    _ckpt_warn: Callable[[str], None] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        versions.require()

    def build(self) -> None:
        if self._is_built:
            return
        require_callback(self.config)
        self._ckpt_start = settings.scalars(self.config)
        self._ckpt_optimizers: dict[str, schema.OptimizerStart] = {}
        self._ckpt_timestep, self._ckpt_updating = 0, RLock()
        self._ckpt_warned: set[Leftovers] = set()
        # The last train batch: real inputs for the probe and the check.
        self._ckpt_batch: StateDict = {}
        super().build()
        modules.warm_up(self)
        record_baseline(self)
        if thread := getattr(self, "_learner_thread", None):
            self._model_io_lock = getattr(self, "_model_io_lock", RLock())  # from Ray 2.54 on
            update, lock = thread._update_method, self._model_io_lock

            def update_unseen(**kwargs: Any) -> Any:
                with lock:
                    return update(**kwargs)

            thread._update_method = update_unseen

    def register_optimizer(self, *, optimizer: Optimizer, **kwargs: Any) -> None:
        super().register_optimizer(optimizer=optimizer, **kwargs)
        name = next(n for n, known in self._named_optimizers.items() if known is optimizer)
        schedule = settings.describe(kwargs.get("lr_or_lr_schedule"))
        self._ckpt_optimizers[name] = {**optimizers.start_of(optimizer), "schedule": schedule}

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "_learner_thread"):
            self._ckpt_batch = {}  # its views would keep the last batch in memory beside the next
        with self._ckpt_updating:
            return super().update(*args, **kwargs)

    def _update(self, batch: StateDict, **kwargs: Any) -> Any:
        self._ckpt_batch = dict(batch)
        return super()._update(batch, **kwargs)

    def after_gradient_based_update(self, *, timesteps: StateDict) -> None:
        super().after_gradient_based_update(timesteps=timesteps)
        self._ckpt_timestep = timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0)

    def get_state(
        self, components: Names = None, *, not_components: Names = None, **kwargs: Any
    ) -> StateDict:
        with between_updates(self), compat.hidden_from_overrides(self, "get_state"):
            others = [*force_list(not_components), COMPONENT_RL_MODULE]
            state = super().get_state(components, not_components=others, **kwargs)
            if isinstance(trained := state.get("should_module_be_updated"), SortedSet):
                state["should_module_be_updated"] = set(trained)  # stock reads this slot
            # Every weight sync comes through here, and asks for the modules alone.
            inference_only = kwargs.get("inference_only", False)
            if components is None or COMPONENT_OPTIMIZER in force_list(components):
                state, kinds = pack_placed({**state, KEY: capture_extras(self)}, self._device)
                extras: schema.LearnerExtras = state[KEY]
                extras["kinds"] = kinds
                if inference_only:
                    extras["inference_only"] = True
            if self._check_component(COMPONENT_RL_MODULE, components, not_components):
                wanted = self._get_subcomponents(COMPONENT_RL_MODULE, components)
                unwanted = self._get_subcomponents(COMPONENT_RL_MODULE, not_components)
                state[COMPONENT_RL_MODULE] = modules.get_all(
                    self.module, wanted, unwanted, inference_only
                )
            return state

    def set_state(self, state: StateDict) -> None:
        extras, leftovers = check_state(self, state)
        state = dict(state)
        weights = state.pop(COMPONENT_RL_MODULE, {})
        if extras:
            moved = has_moved(extras["kinds"], self._device)
            state = unpack_placed(state, extras["kinds"], self._device)
            extras = schema.parse(schema.LearnerExtras, state[KEY], _WHERE)
        saved = state.pop(COMPONENT_OPTIMIZER, None)
        if not extras:
            state = copy_of(state)
        if "metrics_logger" in state:
            state["metrics_logger"] = versions.readable_metrics(state["metrics_logger"])
        if not mapping.can_run(self, state.get("should_module_be_updated"), "policies_to_train"):
            del state["should_module_be_updated"]
        with between_updates(self), interrupts.held():
            if extras:
                _make_lr_schedulers(self, extras["kept"]["_lr_schedulers"])
            if saved is not None:
                set_optimizers(self, saved, extras)
            modules.set_all(self.module, weights)
            if extras:
                set_extras(self, extras, moved)
            super().set_state(state)
            if extras:
                for name in learned.in_metrics(self):
                    versions.set_target_updates(self, extras["kept"].get(name, {}))
            self._weights_seq_no = state.get("weights_seq_no", self._weights_seq_no)
        for owner, each in leftovers.items():
            if each not in self._ckpt_warned:  # a league copies the same part at each promotion
                self._ckpt_warned.add(each)
                (self._ckpt_warn or logger.warning)(each.message(owner))

    def restore_from_path(
        self,
        path: CheckpointPath,
        *,
        component: str | None = None,
        filesystem: FileSystem | None = None,
    ) -> None:
        """Restores through `set_state`. Stock would load the modules first, and not strictly."""
        reading = layout.reading(path, filesystem, component, is_part=True, buffers=False)
        with reading as (source, prefix), sharing_memory():
            state = layout.nested(component, layout.read_tree(source, prefix))
            if component is None:
                modules.require_all(modules.of(self), state.get(COMPONENT_RL_MODULE, {}))
            self.set_state(state)

    def _get_optimizer_state(self) -> StateDict:
        state = {
            name: {"module_id": self._optimizer_name_to_module[name], "state": each.state_dict()}
            for name, each in self._named_optimizers.items()
        }
        # A `get_state` that comes after the mixin's gets this before it is packed.
        return state if origins.is_stock(super().get_state) else copy_of(state)


def check_state(
    learner: Learner, state: StateDict
) -> tuple[schema.LearnerExtras | None, dict[str, Leftovers]]:
    """Raises unless it fits. Returns our extras, still packed, and what will not match."""
    if len(state) == 1 and origins.is_ours(learner.set_state):
        # Without the user's `set_state`, nothing would read a lone unknown key.
        closed = not origins.is_overridden(learner, "set_state")
        layout.check_component("Learner", next(iter(state)), _COMPONENTS, closed)
    extras, is_whole = None, COMPONENT_OPTIMIZER in state
    if state.get(KEY):
        extras = schema.parse(schema.LearnerExtras, state[KEY], _WHERE)
        is_whole = not extras.get("inference_only")
        connectors.match(learner._learner_connector, extras["connectors"], "learner_connector")
    weights = state.get(COMPONENT_RL_MODULE, {})
    if not is_whole:
        return extras, modules.check_some(learner.module, weights)
    modules.check_all(learner.module, weights)
    saved, built = state.get(COMPONENT_OPTIMIZER) or {}, learner._module_optimizers
    _require_optimizers(learner, [n for n, each in saved.items() if built.get(each["module_id"])])
    return extras, {}


def record_baseline(learner: Learner) -> None:
    with between_updates(learner):
        baseline.record(scopes.of_learner(learner))


def capture_extras(learner: Learner) -> schema.LearnerExtras:
    """Returns what stock leaves out. Each of several Learners has its own."""
    return {
        "format_version": schema.FORMAT_VERSION,
        "kept": learned.take(learner),
        "modules": {module_id: attributes.take(m) for module_id, m in modules.of(learner).items()},
        "connectors": connectors.capture(learner._learner_connector),
        "gradients": pending_gradients.take(learner),
        "timestep": learner._ckpt_timestep,
        "scheduled": list(getattr(learner, "entropy_coeff_schedulers_per_module", ())),
        "optimizers": fitting.starts_of_learner(learner),
        "settings": _settings(learner),
        "edits": settings.edits(learner._ckpt_start, learner.config),
        "changes": changes.take(scopes.of_learner(learner)),
    }


def set_extras(learner: Learner, extras: schema.LearnerExtras, moved: bool) -> None:
    changes.put(scopes.of_learner(learner), extras.get("changes"), moved)
    values = {k: v for k, v in extras["kept"].items() if k not in learned.in_metrics(learner)}
    for module_id, now in _settings(learner).items():
        for name in learned.outdated(learner, extras["settings"].get(module_id, {}), now):
            live = getattr(learner, name)
            if live is None or values[name] is None:
                values[name] = attributes.state_of(live)
            elif module_id in live and name != "_lr_schedulers":
                values[name][module_id] = attributes.state_of(live[module_id])
            else:
                values[name].pop(module_id, None)
    attributes.put(learner, values, moved)
    for module_id, module in modules.of(learner).items():
        attributes.put(module, extras["modules"].get(module_id, {}), moved)
        for name, schedulers in learner._lr_schedulers.get(module_id, {}).items():
            then, now = extras["optimizers"].get(name), learner._ckpt_optimizers.get(name)
            if then and now:
                optimizers.rebase(schedulers, learner._named_optimizers[name], then, now)
    pipeline = learner._learner_connector
    connectors.restore(pipeline, extras["connectors"], "learner_connector", moved)
    changes.mend(scopes.of_learner(learner), extras.get("changes"))
    settings.apply_edits(learner._ckpt_start, learner.config, extras["edits"])
    learner._ckpt_timestep = extras["timestep"]
    pending_gradients.put(learner, extras.get("gradients", {}))
    _follow_entropy_schedules(learner, extras["scheduled"])


def set_optimizers(learner: Learner, saved: StateDict, extras: schema.LearnerExtras | None) -> None:
    for entry in saved.values():
        module_id = entry["module_id"]
        if module_id in learner.module and not learner._module_optimizers.get(module_id):
            config = learner.config.get_config_for_module(module_id)
            learner.configure_optimizers_for_module(module_id, config)
    _require_optimizers(learner, saved)
    for name, entry in saved.items():
        optimizer, now = learner._named_optimizers[name], learner._ckpt_optimizers.get(name)
        then = extras["optimizers"].get(name) if extras else None
        state = entry["state"] if extras else to_torch(entry["state"], learner._device)
        if not extras:
            optimizers.retype(optimizer, state)
        optimizers.restore_optimizer(optimizer, state, name, then, now)
        if extras and then and now and then["schedule"] != now["schedule"]:
            _follow_lr_schedule(learner, optimizer, extras["timestep"])


def follow_schedules(learner: Learner, timestep: int) -> None:
    """Sets each schedule to its value at `timestep`.

    A stock state needs this: its lr is the saved config's, and it has no other schedule.
    """
    learner._ckpt_timestep = timestep
    if not learner._lr_scheduler_classes:
        for optimizer in learner._named_optimizers.values():
            _follow_lr_schedule(learner, optimizer, timestep)
    _follow_entropy_schedules(learner, list(learner.module.keys()))


def _require_optimizers(learner: Learner, saved: Iterable[str]) -> None:
    if unknown := [name for name in saved if name not in learner._named_optimizers]:
        known = ", ".join(learner._named_optimizers)
        raise CheckpointError(f"The saved optimizer {unknown[0]} is not one of: {known}.")


def _follow_lr_schedule(learner: Learner, optimizer: Optimizer, timestep: int) -> None:
    if schedule := learner._optimizer_lr_schedules.get(optimizer):
        for group in optimizer.param_groups:
            optimizers.set_hyperparameter(group, "lr", schedule.update(timestep))


def _follow_entropy_schedules(learner: Learner, module_ids: list[str]) -> None:
    """Makes the schedules anew. Each is a function of the step, so a changed one needs no more."""
    if (schedules := getattr(learner, "entropy_coeff_schedulers_per_module", None)) is not None:
        schedules.clear()
        for module_id in module_ids:
            schedules[module_id].update(learner._ckpt_timestep)


def _make_lr_schedulers(learner: Learner, saved: dict[str, StateDict]) -> None:
    """Makes the schedulers that stock makes in the first update.

    Making one sets the lr, so this precedes the load.
    """
    classes = learner._lr_scheduler_classes or []
    for module_id, by_optimizer in saved.items():
        mine = classes[module_id] if isinstance(classes, dict) else classes
        if learner._module_optimizers.get(module_id):
            for name in by_optimizer.keys() - learner._named_optimizers.keys():
                del by_optimizer[name]  # its optimizer is gone
        for name in by_optimizer.keys() - learner._lr_schedulers.get(module_id, {}).keys():
            made = [cls(learner._named_optimizers[name]) for cls in mine]
            learner._lr_schedulers.setdefault(module_id, {})[name] = made


def _settings(learner: Learner) -> dict[str, StateDict]:
    read = sorted(learned.settings_read(learner))
    configs = {m: learner.config.get_config_for_module(m) for m in modules.of(learner)}
    return {m: {n: settings.describe(c.get(n)) for n in read} for m, c in configs.items()}


def untrained_ids(learner: Learner) -> list[str]:
    """Returns the modules that training does not change, and that no sync after it sends."""
    ids = list(learner.module.keys())
    if callable(learner.config.policies_to_train):  # which may need a batch to decide
        return [m for m in ids if m not in getattr(learner, "_ckpt_batch", ids)]
    return [m for m in ids if not learner.should_module_be_updated(m)]


def between_updates(learner: Learner) -> contextlib.AbstractContextManager[object]:
    return getattr(learner, "_model_io_lock", None) or contextlib.nullcontext()
