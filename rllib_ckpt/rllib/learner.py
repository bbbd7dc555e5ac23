"""The new API stack's mixin."""

import contextlib
import logging
from collections.abc import Callable
from threading import RLock
from typing import Any

from ray.rllib.core import COMPONENT_OPTIMIZER, COMPONENT_RL_MODULE
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.utils import force_list
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.rllib import compat, connectors, kept, layout, modules, settings
from rllib_ckpt.state import attributes, optimizers
from rllib_ckpt.state.convert import copy_of, sharing_memory, to_torch
from rllib_ckpt.state.placement import has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.weights import Leftovers
from rllib_ckpt.storage.manifest import FORMAT_VERSION
from rllib_ckpt.storage.names import KEY

logger = logging.getLogger("rllib_ckpt")

_SEAMS = ("_get_optimizer_state", "_set_optimizer_state", "_update", "_check_component")
_COMPONENTS = [COMPONENT_RL_MODULE, COMPONENT_OPTIMIZER, "metrics_logger", "weights_seq_no"]
_COMPONENTS += ["should_module_be_updated"]


class LearnerMixin(compat.Mixin):
    """Lossless, complete and strict `get_state` and `set_state` for a `TorchLearner`.

    Put it first: `class MyLearner(LearnerMixin, PPOTorchLearner)`. To save attributes of your
    own, list their names in `checkpoint_attributes`.
    """

    _weights_seq_no: int
    # In an actor, an Algorithm's restore takes the warnings, to log them where the user looks.
    _ckpt_warn: Callable[[str], None] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        compat.require(TorchLearner, *_SEAMS)

    def build(self) -> None:
        if self._is_built:
            return
        self._ckpt_start = settings.scalars(self.config)
        self._ckpt_optimizers: dict[str, Any] = {}
        self._ckpt_timestep = 0
        self._ckpt_said: set[Leftovers] = set()
        # The last train batch: real inputs for the probe and the check.
        self._ckpt_batch: dict[str, Any] = {}
        super().build()
        modules.warm_up(self.module)
        if thread := getattr(self, "_learner_thread", None):
            compat.require(thread, "_update_method")
            self._model_io_lock = getattr(self, "_model_io_lock", RLock())  # from Ray 2.54 on
            update, lock = thread._update_method, self._model_io_lock

            def update_unseen(**kwargs: Any) -> Any:
                with lock:
                    return update(**kwargs)

            thread._update_method = update_unseen

    def register_optimizer(self, *, optimizer: Any, **kwargs: Any) -> None:
        super().register_optimizer(optimizer=optimizer, **kwargs)
        name = next(n for n, known in self._named_optimizers.items() if known is optimizer)
        schedule = settings.describe(kwargs.get("lr_or_lr_schedule"))
        self._ckpt_optimizers[name] = {**optimizers.start_of(optimizer), "schedule": schedule}

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "_learner_thread"):
            self._ckpt_batch = {}  # its views would keep the last batch in memory beside the next
        return super().update(*args, **kwargs)

    def _update(self, batch: Any, **kwargs: Any) -> Any:
        self._ckpt_batch = dict(batch)
        return super()._update(batch, **kwargs)

    def after_gradient_based_update(self, *, timesteps: dict[str, Any]) -> None:
        super().after_gradient_based_update(timesteps=timesteps)
        self._ckpt_timestep = timesteps.get(NUM_ENV_STEPS_SAMPLED_LIFETIME, 0)

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        with between_updates(self):
            others = [*force_list(not_components), COMPONENT_RL_MODULE]
            state = super().get_state(components, not_components=others, **kwargs)
            # Every weight sync comes through here, and asks for the modules alone.
            inference_only = kwargs.get("inference_only", False)
            if components is None or COMPONENT_OPTIMIZER in force_list(components):
                state, kinds = pack_placed({**state, KEY: own_state(self)}, self._device)
                state[KEY]["kinds"] = kinds
                if inference_only:
                    state[KEY]["inference_only"] = True
            if self._check_component(COMPONENT_RL_MODULE, components, not_components):
                wanted = self._get_subcomponents(COMPONENT_RL_MODULE, components)
                unwanted = self._get_subcomponents(COMPONENT_RL_MODULE, not_components)
                state[COMPONENT_RL_MODULE] = modules.get_all(
                    self.module, wanted, unwanted, inference_only
                )
            return state

    def set_state(self, state: dict[str, Any]) -> None:
        state = dict(state)
        # With `set_state` as it is here, nothing would read a lone unknown key.
        if len(state) == 1 and type(self).set_state is LearnerMixin.set_state:
            closed = compat.is_stock(super().set_state)
            kept.check_component("Learner", next(iter(state)), _COMPONENTS, closed)
        weights = state.pop(COMPONENT_RL_MODULE, {})
        own, leftovers = kept.own_part(state), {}
        is_whole = not own.get("inference_only") if own else COMPONENT_OPTIMIZER in state
        if is_whole:
            modules.check_all(self.module, weights)
        else:
            leftovers = modules.check_some(self.module, weights)
        if own:
            moved = has_moved(own["kinds"], self._device)
            state = unpack_placed(state, own["kinds"], self._device)
            own = state[KEY]
        saved = state.pop(COMPONENT_OPTIMIZER, None)
        if not own:
            state = copy_of(state)
        if "metrics_logger" in state:
            state["metrics_logger"] = compat.readable_metrics(state["metrics_logger"])
        with between_updates(self):
            if own:
                _make_lr_schedulers(self, own["kept"]["_lr_schedulers"])
            if saved is not None:
                set_optimizers(self, saved, own)
            modules.set_all(self.module, weights)
            if own:
                set_own_state(self, own, moved)
            super().set_state(state)
            self._weights_seq_no = state.get("weights_seq_no", self._weights_seq_no)
        for owner, each in leftovers.items():
            if each not in self._ckpt_said:  # a league copies the same part at each promotion
                self._ckpt_said.add(each)
                (self._ckpt_warn or logger.warning)(each.message(owner))

    def restore_from_path(
        self, path: Any, *, component: str | None = None, filesystem: Any = None
    ) -> None:
        """Stock would load the modules by themselves first, and not strictly."""
        reading = layout.reading(path, filesystem, component, is_part=True)
        with reading as (source, prefix), sharing_memory():
            state = layout.nested(component, layout.read_tree(source, prefix))
            if component is None:
                modules.require_all(self.module, state.get(COMPONENT_RL_MODULE, {}))
            self.set_state(state)

    def _get_optimizer_state(self) -> dict[str, Any]:
        return {
            name: {"module_id": self._optimizer_name_to_module[name], "state": each.state_dict()}
            for name, each in self._named_optimizers.items()
        }


def own_state(learner: Any) -> dict[str, Any]:
    """What stock leaves out. Each of several Learners has its own."""
    networks = modules.by_id(learner.module)
    return {
        "format_version": FORMAT_VERSION,
        "kept": kept.take(learner),
        "modules": {module_id: attributes.take(m) for module_id, m in networks.items()},
        "connectors": connectors.get_pipeline(learner._learner_connector),
        "timestep": learner._ckpt_timestep,
        "scheduled": list(getattr(learner, "entropy_coeff_schedulers_per_module", ())),
        "optimizers": learner._ckpt_optimizers,
        "settings": _settings(learner),
        "edits": settings.edits(learner._ckpt_start, learner.config),
    }


def set_own_state(learner: Any, own: dict[str, Any], moved: bool) -> None:
    values = {k: v for k, v in own["kept"].items() if k not in kept.elsewhere(learner)}
    for module_id, now in _settings(learner).items():
        for name in kept.outdated(learner, own["settings"].get(module_id, {}), now):
            live = getattr(learner, name)
            if live is None or values[name] is None:
                values[name] = attributes.state_of(live)
            elif module_id in live and name != "_lr_schedulers":
                values[name][module_id] = attributes.state_of(live[module_id])
            else:
                values[name].pop(module_id, None)
    attributes.put(learner, values, moved)
    for module_id, module in modules.by_id(learner.module).items():
        attributes.put(module, own["modules"].get(module_id, {}), moved)
        for name, schedulers in learner._lr_schedulers.get(module_id, {}).items():
            groups = learner._named_optimizers[name].param_groups
            for scheduler in (s for s in schedulers if hasattr(s, "base_lrs")):
                scheduler.base_lrs = [g.get("initial_lr", g["lr"]) for g in groups]
    pipeline = learner._learner_connector
    connectors.set_pipeline(pipeline, own["connectors"], "learner_connector", moved)
    settings.apply_edits(learner._ckpt_start, learner.config, own["edits"])
    learner._ckpt_timestep = own["timestep"]
    _follow_entropy_schedules(learner, own["scheduled"])


def set_optimizers(learner: Any, saved: dict[str, Any], own: dict[str, Any] | None) -> None:
    for name, entry in saved.items():
        if name not in learner._named_optimizers and entry["module_id"] in learner.module:
            config = learner.config.get_config_for_module(entry["module_id"])
            if not learner._module_optimizers.get(entry["module_id"]):
                learner.configure_optimizers_for_module(entry["module_id"], config)
        if name not in learner._named_optimizers:
            known = ", ".join(learner._named_optimizers)
            raise CheckpointError(printable(f"The saved optimizer {name} is not one of: {known}."))
    for name, entry in saved.items():
        optimizer, now = learner._named_optimizers[name], learner._ckpt_optimizers.get(name)
        then = own["optimizers"].get(name) if own else None
        state = entry["state"] if own else to_torch(entry["state"], learner._device)
        if not own:
            optimizers.retype(optimizer, state)
        optimizers.restore_optimizer(optimizer, state, name, then, now)
        if own and then and now and then["schedule"] != now["schedule"]:
            _follow_lr_schedule(learner, optimizer, own["timestep"])


def follow_schedules(learner: Any, timestep: int) -> None:
    """After a stock state, whose lr is the saved config's and which has no other schedule."""
    learner._ckpt_timestep = timestep
    for optimizer in [] if learner._lr_scheduler_classes else learner._named_optimizers.values():
        _follow_lr_schedule(learner, optimizer, timestep)
    _follow_entropy_schedules(learner, list(learner.module.keys()))


def _follow_lr_schedule(learner: Any, optimizer: Any, timestep: int) -> None:
    if schedule := learner._optimizer_lr_schedules.get(optimizer):
        for group in optimizer.param_groups:
            optimizers.set_hyperparameter(group, "lr", schedule.update(timestep))


def _follow_entropy_schedules(learner: Any, module_ids: list[str]) -> None:
    """A schedule's value is a function of the step, so a changed schedule needs no more."""
    if (schedules := getattr(learner, "entropy_coeff_schedulers_per_module", None)) is not None:
        schedules.clear()
        for module_id in module_ids:
            schedules[module_id].update(learner._ckpt_timestep)


def _make_lr_schedulers(learner: Any, saved: dict[str, dict[str, Any]]) -> None:
    """Stock makes them in the first update. Making one sets the lr, so it precedes the load."""
    classes = learner._lr_scheduler_classes or []
    for module_id, by_optimizer in saved.items():
        mine = classes[module_id] if isinstance(classes, dict) else classes
        for name in by_optimizer.keys() - learner._lr_schedulers.get(module_id, {}).keys():
            made = [cls(learner._named_optimizers[name]) for cls in mine]
            learner._lr_schedulers.setdefault(module_id, {})[name] = made


def _settings(learner: Any) -> dict[str, dict[str, Any]]:
    names = sorted(kept.settings_read(learner))
    configs = {m: learner.config.get_config_for_module(m) for m in modules.by_id(learner.module)}
    return {m: {n: settings.describe(c.get(n)) for n in names} for m, c in configs.items()}


def untrained_ids(learner: Any) -> list[str]:
    """The modules that training does not change, and that no weight sync after it sends."""
    ids = list(learner.module.keys())
    if callable(learner.config.policies_to_train):  # which may need a batch to decide
        return [m for m in ids if m not in getattr(learner, "_ckpt_batch", ids)]
    return [m for m in ids if not learner.should_module_be_updated(m)]


def between_updates(learner: Any) -> Any:
    return getattr(learner, "_model_io_lock", None) or contextlib.nullcontext()
