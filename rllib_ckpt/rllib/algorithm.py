"""The mixin that gives RLlib's own save and restore calls our guarantees."""

import contextlib
import functools
import tempfile
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils import force_list
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import ReplayBuffer
from ray.tune import Checkpoint
from ray.tune.result import STDERR_FILE, STDOUT_FILE, TRIAL_INFO

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib import (
    as_built,
    building,
    compat,
    layout,
    loading,
    new_stack,
    recovery,
    remote,
    restoring,
    saving,
    settings,
    snapshot,
    under_tune,
)
from rllib_ckpt.rllib.classes import fitted
from rllib_ckpt.rllib.kept import check_component
from rllib_ckpt.rllib.options import fit, options_of
from rllib_ckpt.rllib.preparing import prepare
from rllib_ckpt.rllib.tune_names import TuneName
from rllib_ckpt.rllib.undo import transaction
from rllib_ckpt.state.convert import copy_of, is_sharing, pack
from rllib_ckpt.storage.files import NO_MSGPACK
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.names import KEY

# The mixin does these itself, and does not call `super()`.
_REPLACED = ("save_checkpoint", "load_checkpoint", "save_to_path", "restore_from_path")
_SEAMS = (
    "_report_class_trainable_checkpoint",
    "_create_local_replay_buffer_if_necessary",
    "restore_env_runners",
)


class AlgorithmMixin(compat.AbstractMixin):
    """Complete, atomic and checked saves and restores for a torch `Algorithm`, on both stacks.

    Put it before RLlib's class: `class MySAC(AlgorithmMixin, SAC)`. It fits the Learner or the
    policies with their mixins. To save attributes of your own, list their names in
    `checkpoint_attributes`.
    """

    local_replay_buffer: Any
    _name = TuneName()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        later = cls.__mro__[cls.__mro__.index(AlgorithmMixin) + 1 :]
        for base in (base for base in later if not compat.is_stock(base)):
            for name in (name for name in _REPLACED if name in vars(base)):
                raise UsageError(
                    f"AlgorithmMixin would hide {base.__name__}.{name}. Put {base.__name__} before "
                    "the mixin, or use `enable(config)`, which does."
                )

    def __init__(self, config: Any = None, *args: Any, **kwargs: Any) -> None:
        compat.require(Algorithm, *_SEAMS)
        # Stock validates the config right away, so it is fitted first, as a shallow copy.
        default = self.get_default_config()
        if isinstance(config, AlgorithmConfig) and not isinstance(config, type(default)):
            config = config.to_dict()
        config = config.get_state() if isinstance(config, AlgorithmConfig) else dict(config or {})
        config = (
            default.from_state(config) if "class" in config else default.update_from_dict(config)
        )
        fit(config)
        super().__init__(config, *args, **kwargs)
        prepare(self)
        if type(self).__init__ is not AlgorithmMixin.__init__:  # the subclass's is not done yet
            building.when_built(self, as_built.record_unless_trained)

    def setup(self, config: Any) -> None:
        self.config["algo_class"] = type(self)
        self._ckpt = snapshot.Keeper(settings.of_config(self.config))
        super().setup(config)

    def save(self, checkpoint_dir: Any = None) -> Any:
        if self._storage is not None:
            with contextlib.ExitStack() as stack:
                folder = checkpoint_dir or stack.enter_context(tempfile.TemporaryDirectory())
                saving.save_with_overrides(self, local := locate(folder), durable=False)
                return self._report_class_trainable_checkpoint(local.path, None)
        target = locate(checkpoint_dir or tempfile.mkdtemp())
        own = type(self).save_checkpoint, type(self).save_to_path
        if own == (AlgorithmMixin.save_checkpoint, AlgorithmMixin.save_to_path):
            self.save_to_path(target)
        else:
            saving.save_with_overrides(self, target)
        result = self._report_class_trainable_checkpoint(target.path, None)
        result.checkpoint = Checkpoint(target.path, target.fs)
        return result

    def save_checkpoint(self, checkpoint_dir: Any) -> None:
        self.save_to_path(checkpoint_dir)

    def save_to_path(
        self,
        path: Any = None,
        *,
        state: dict[str, Any] | None = None,
        filesystem: Any = None,
        use_msgpack: bool = False,
    ) -> str:
        if use_msgpack:
            raise UsageError(f"use_msgpack: {NO_MSGPACK}")
        target = locate(path or tempfile.mkdtemp(), filesystem)
        background = options_of(self.config).background and self._storage is None
        saving.save(self, target, state, background)
        return path if isinstance(path, str) and "://" in path else target.path

    def restore(self, checkpoint_path: Any) -> None:
        with transaction(self), loading.opened(locate(checkpoint_path)) as folder:
            checkpoint = Checkpoint.from_directory(folder)
            if hasattr(checkpoint_path, "metrics"):  # what `save` returned, or Tune's own
                checkpoint = compat.training_result(checkpoint, checkpoint_path.metrics or {})
            super().restore(checkpoint)

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        self.restore_from_path(checkpoint_dir)

    def restore_from_path(
        self, path: Any, *, component: str | None = None, filesystem: Any = None
    ) -> None:
        restoring.from_path(self, path, filesystem, component)

    @classmethod
    def from_checkpoint(cls, path: Any, filesystem: Any = None, **kwargs: Any) -> Any:
        """Takes `config=`, and the old stack's `policy_ids`, `policy_mapping_fn` and
        `policies_to_train`."""
        given = kwargs.pop("config", None)
        with contextlib.ExitStack() as reading:
            source, _ = reading.enter_context(layout.reading(path, filesystem))
            saved, config = layout.read_constructor(source)
            if not (issubclass(cls, saved) or issubclass(saved := fitted(saved), cls)):
                raise UsageError(f"{path} holds a {saved.__name__}, which is no {cls.__name__}.")
            if kwargs.get("policy_ids") is not None:
                policies = config["policies"].items()
                config["policies"] = {i: p for i, p in policies if i in kwargs["policy_ids"]}
            algorithm = (cls if issubclass(cls, saved) else saved)(config=given or config)
            try:
                # The folder is let go of before `on_checkpoint_loaded`, which may save to it.
                with transaction(algorithm), reading:
                    if layout.is_new_stack(source):
                        algorithm.restore_from_path(source.folder)
                    else:
                        restoring.selected(algorithm, source, kwargs, own_config=given is None)
            except BaseException:
                algorithm.stop()
                raise
        return algorithm

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        if not compat.is_new_stack(self.config):
            return self.__getstate__()
        for name in [*force_list(components), *force_list(not_components)]:
            _check_component_name(self, name.split("/")[0], always=True)
        if components is not None:
            return super().get_state(components, not_components=not_components, **kwargs)
        remote.drain(self)
        state = super().get_state(not_components=not_components, **kwargs)
        if self._ckpt.purpose == "memory":  # they may hold CUDA tensors, which our pickler moves
            state["metrics_logger"] = pack(state["metrics_logger"])[0]
        return {**state, KEY: snapshot.take(self)}

    def set_state(self, state: dict[str, Any]) -> None:
        if not compat.is_new_stack(self.config):
            return self.__setstate__(state)
        for name in state:
            _check_component_name(self, name, always=len(state) == 1)
        with transaction(self):
            self._set_state(state)

    def __getstate__(self) -> dict[str, Any]:
        remote.drain(self)
        with compat.all_policies_loaded(self.env_runner):
            state, own = super().__getstate__(), snapshot.take(self)
        state.pop("local_replay_buffer", None)
        return {**state, "counters": copy_of(state["counters"]), KEY: own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        call = compat.calling_from_checkpoint()
        if call is not None and self._ckpt.finishing is None:
            reading = layout.reading(call["checkpoint_info"]["checkpoint_dir"], None)
            with transaction(self), reading as (source, _):
                return restoring.selected(self, source, call, own_config=True)
        with transaction(self):
            self._set_state(state)

    def add_module(self, module_id: str, *args: Any, **kwargs: Any) -> Any:
        new_stack.make_room_for(self, module_id)
        return super().add_module(module_id, *args, **kwargs)

    def set_weights(self, weights: dict[str, Any]) -> None:
        """Stock's fails on the new stack, and reaches only the local worker on the old."""
        if not compat.is_stock(super().set_weights):
            return super().set_weights(weights)
        snapshot.stack_of(self).set_weights(self, weights)

    def restore_env_runners(self, env_runner_group: Any) -> list[int]:
        stock = functools.partial(super().restore_env_runners, env_runner_group)
        return recovery.bring_back(self, env_runner_group, stock)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """For `reuse_actors`. The process is reused, and the Algorithm in it is built anew."""
        info, storage = self._trial_info, self._storage
        files = self._stdout_file, self._stderr_file
        self.stop()
        self.__dict__.clear()
        extras = zip((TRIAL_INFO, STDOUT_FILE, STDERR_FILE), (info, *files), strict=True)
        type(self).__init__(self, config={**new_config, **dict(extras)}, storage=storage)
        return True

    def cleanup(self) -> None:
        try:
            if hasattr(self, "_ckpt"):
                self._ckpt.writer.wait()
        finally:
            if thread := getattr(self, "_learner_thread", None):
                thread.stopped = True  # the old stack's, which stock leaves running
            super().cleanup()

    def _report_class_trainable_checkpoint(self, folder: str, returned: Any) -> Any:
        report = super()._report_class_trainable_checkpoint
        if self._storage is None:
            return report(folder, returned)
        return under_tune.hand_over(self, folder, returned, lambda: report(folder, None))

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> Any:
        spec = config.get("replay_buffer_config") or {}
        if isinstance(spec.get("type"), type) and not spec.get("no_local_replay_buffer"):
            return from_config(ReplayBuffer, spec)  # stock applies `in` to the class, and fails
        return super()._create_local_replay_buffer_if_necessary(config)

    def _state_but_learned(self) -> dict[str, Any]:
        if compat.is_new_stack(self.config):
            return AlgorithmMixin.get_state(self, not_components="learner_group")
        own = snapshot.take(self)
        return {"counters": copy_of(self._counters), "training_iteration": self.iteration, KEY: own}

    def _set_state(self, state: dict[str, Any]) -> None:
        """Stock gets the keys that it restores well, and those of a subclass."""
        ours = (*snapshot.stack_of(self).COMPONENTS, "local_replay_buffer", KEY)
        rest = {key: value for key, value in state.items() if key not in ours}
        for key in () if is_sharing() else rest.keys() & {"metrics_logger", "counters"}:
            rest[key] = copy_of(rest[key])
        if "metrics_logger" in rest:
            rest["metrics_logger"] = compat.readable_metrics(rest["metrics_logger"])
        if compat.is_new_stack(self.config):
            super().set_state(rest)
        else:
            buffer, self.local_replay_buffer = self.local_replay_buffer, None
            try:
                super().__setstate__(rest)
            finally:
                self.local_replay_buffer = buffer
        restoring.apply(self, state)


def _check_component_name(algorithm: Any, name: str, always: bool) -> None:
    known = [*snapshot.stack_of(algorithm).COMPONENTS, "metrics_logger", "training_iteration", KEY]
    known += [component for component, _ in algorithm.get_checkpointable_components()]
    closed = always and type(algorithm).set_state is AlgorithmMixin.set_state
    check_component("Algorithm", name, known, closed)
