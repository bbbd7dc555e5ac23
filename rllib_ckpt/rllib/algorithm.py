"""The mixin that gives RLlib's own save and restore calls our guarantees."""

from __future__ import annotations  # or a Tune trial's checkpoints would name their classes

import contextlib
import tempfile
import threading
from functools import partial
from typing import Any

from pyarrow.fs import FileSystem
from ray.rllib.utils.from_config import from_config
from ray.tune import Checkpoint
from ray.tune.result import STDERR_FILE, STDOUT_FILE, TRIAL_INFO
from typing_extensions import Self

from rllib_ckpt import credentials, interrupts
from rllib_ckpt.errors import UsageError, logger, printable
from rllib_ckpt.rllib import as_built, configs, layout, preparing, restore, save, under_tune
from rllib_ckpt.rllib.buffers import buffer_restoring
from rllib_ckpt.rllib.checkpointer import Transaction
from rllib_ckpt.rllib.classes import fitted
from rllib_ckpt.rllib.options import options_of
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_internals.compat import TuneName
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunnerGroup,
    MultiRLModuleSpec,
    Policy,
    ReplayBuffer,
    ResultDict,
    StateDict,
)
from rllib_ckpt.rllib.runners import own_state
from rllib_ckpt.rllib.stacks import stack_of, stack_that_wrote
from rllib_ckpt.state import origins
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.storage import reader
from rllib_ckpt.storage.files import NO_MSGPACK
from rllib_ckpt.storage.location import CheckpointPath, locate
from rllib_ckpt.storage.names import KEY

# The mixin does these itself, and does not call `super()`.
_REPLACED = ("save_checkpoint", "load_checkpoint", "save_to_path", "restore_from_path")


class AlgorithmMixin(compat.AbstractMixin):
    """Complete, atomic and checked saves and restores for a torch `Algorithm`, on both stacks.

    Put it before RLlib's class: `class MySAC(AlgorithmMixin, SAC)`. It adds their mixins to the
    Learner or the policies, and saves those attributes of your own that change. A class's
    `checkpoint_attributes` are saved in any case, and its `checkpoint_exclude` are not.

    A whole checkpoint or state must fit the networks exactly. These take a subset of the weights,
    and warn of the rest: `set_weights`, `set_state` with only weights or an `inference_only` state,
    `restore_from_path` with a module or policy as its `component`, and a spec's `load_state_path`.

    If your own `save_checkpoint` writes `local_replay_buffer.pkl`, that replaces this package's
    file. The steps that your `load_checkpoint` puts into the buffer count towards its refill.
    """

    # A checkpoint from a Tune trial names each method of this class, so none may be renamed.
    local_replay_buffer: ReplayBuffer | None
    _name = TuneName()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        later = cls.__mro__[cls.__mro__.index(AlgorithmMixin) + 1 :]
        for base in later:
            hidden = [name for name in _REPLACED if name in vars(base)]
            if hidden and not origins.is_stock(base):
                raise UsageError(
                    f"AlgorithmMixin would hide {base.__name__}.{hidden[0]}. Put {base.__name__} "
                    "before the mixin, or use `enable(config)`, which does."
                )
        preparing.notice_end_of_init(cls)

    def __init__(
        self, config: AlgorithmConfig | dict[str, Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        versions.require()
        # Stock validates the config right away, so a shallow copy gets the mixins first.
        default = self.get_default_config()
        if isinstance(config, AlgorithmConfig) and not isinstance(config, type(default)):
            config = config.to_dict()
        config = config.get_state() if isinstance(config, AlgorithmConfig) else dict(config or {})
        config, lacking = credentials.refilled(config)
        if lacking:
            raise UsageError(
                f"The checkpoint does not hold the credential {', '.join(lacking)}. Give it as an "
                "override, as in `rllib_ckpt.load_algorithm(path, env_config={...})`, or restore "
                "into an Algorithm that was built with it."
            )
        build = default.from_state if "class" in config else default.update_from_dict
        config = build(config)
        vars(config).setdefault(KEY, {})  # without `enable`, the options have their defaults
        configs.fit(config)
        super().__init__(config, *args, **kwargs)
        preparing.prepare(self)
        if type(self).__init__ is not AlgorithmMixin.__init__:  # the subclass's is not done yet
            self._ckpt_after_init = preparing.record_baselines
            preparing.when_built(self, as_built.record_unless_trained)

    def setup(self, config: AlgorithmConfig) -> None:
        self.config["algo_class"] = type(self)
        preparing.begin(self)
        if callback := options_of(self.config).callback:
            callback._before_build(self.config)  # type: ignore[attr-defined]
        super().setup(config)

    def step(self) -> ResultDict:
        self._ckpt.begin_iteration()
        with buffer_restoring.postponing_learning(self):
            return super().step()

    def evaluate(self, *args: Any, **kwargs: Any) -> ResultDict:
        self._ckpt.outcome.evaluated = found = super().evaluate(*args, **kwargs)
        return found

    def log_result(self, result: dict[str, Any]) -> None:
        self._ckpt.begin_iteration()  # the user's own `step` may have gone around ours
        self._ckpt.outcome.take(self, result, stack_of(self).repeats_evaluation(self))
        self._ckpt.last_trained, self._ckpt.trainer = self._ckpt.outcome, threading.get_ident()
        if self._ckpt.fallback:
            result[under_tune.FALLBACK], self._ckpt.fallback = self._ckpt.fallback, None
        super().log_result(result)

    def save(self, checkpoint_dir: CheckpointPath | None = None) -> compat.TrainingResult:
        if self._storage is not None:
            with contextlib.ExitStack() as stack:
                folder = checkpoint_dir or stack.enter_context(tempfile.TemporaryDirectory())
                save.with_overrides(self, local := locate(folder), durable=False)
                return self._report_class_trainable_checkpoint(local.path, None)
        target = locate(checkpoint_dir or tempfile.mkdtemp())
        methods = type(self).save_checkpoint, type(self).save_to_path
        if methods == (AlgorithmMixin.save_checkpoint, AlgorithmMixin.save_to_path):
            self.save_to_path(target)
        else:
            save.with_overrides(self, target)
            under_tune.check_saved(self, target)
        result = self._report_class_trainable_checkpoint(target.path, None)
        result.checkpoint = Checkpoint(target.path, target.fs)
        return result

    def save_checkpoint(self, checkpoint_dir: CheckpointPath) -> None:
        self.save_to_path(checkpoint_dir)

    def save_to_path(
        self,
        path: CheckpointPath | None = None,
        *,
        state: StateDict | None = None,
        filesystem: FileSystem | None = None,
        use_msgpack: bool = False,
    ) -> str:
        if use_msgpack:
            raise UsageError(f"use_msgpack: {NO_MSGPACK}")
        target = locate(path or tempfile.mkdtemp(), filesystem)
        background = options_of(self.config).background and self._storage is None
        save.to_path(self, target, state, background)
        return path if isinstance(path, str) and "://" in path else target.path

    def restore(self, checkpoint_path: CheckpointPath) -> None:
        with (
            under_tune.falling_back(self, checkpoint_path),
            restore.transaction(self),
            layout.opened(locate(checkpoint_path), restore.uses_buffers(self)) as folder,
        ):
            # What `save` returned has metrics, and so has Tune's own.
            metrics = getattr(checkpoint_path, "metrics", None) or {}
            super().restore(compat.TrainingResult(Checkpoint.from_directory(folder), metrics))

    def load_checkpoint(self, checkpoint_dir: CheckpointPath) -> None:
        # For a stock class or name, Tune calls stock's `restore`, and that comes here. An override
        # would go on to read its own files from the damaged checkpoint.
        is_last = type(self).load_checkpoint is AlgorithmMixin.load_checkpoint
        with under_tune.falling_back(self, compat.restoring_from() if is_last else None):
            self.restore_from_path(checkpoint_dir)

    def restore_from_path(
        self,
        path: CheckpointPath,
        *,
        component: str | None = None,
        filesystem: FileSystem | None = None,
    ) -> None:
        restore.from_path(self, path, filesystem, component)

    @classmethod
    def from_checkpoint(
        cls, path: CheckpointPath, filesystem: FileSystem | None = None, **kwargs: Any
    ) -> Self:
        """Builds the saved Algorithm and restores it.

        It takes `config=`, and the old stack's `policy_ids`, `policy_mapping_fn` and
        `policies_to_train`.
        """
        given = kwargs.pop("config", None)
        with contextlib.ExitStack() as reading:
            stores = not isinstance(given, AlgorithmConfig) or options_of(given).save_buffer
            source, _ = reading.enter_context(layout.reading(path, filesystem, buffers=stores))
            saved, config = stack_that_wrote(source).read_constructor(source)
            advice = "`rllib_ckpt.load_algorithm` takes an override for it."
            pickler.refuse_foreign([saved, None if given else config], "The saved config", advice)
            chosen = cls if issubclass(cls, saved) else fitted(saved)
            if not issubclass(chosen, cls):
                raise UsageError(f"{path} holds a {saved.__name__}, which is no {cls.__name__}.")
            if kwargs.get("policy_ids") is not None:
                policies = config["policies"].items()
                config["policies"] = {i: p for i, p in policies if i in kwargs["policy_ids"]}
            algorithm = chosen(config=given or configs.without_seed_paths(config))
            try:
                _load(algorithm, source.folder, kwargs, given is None, reading)
            except BaseException:
                algorithm.stop()
                raise
        return algorithm

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Leaves `load_state_path` out, so that stock's `from_checkpoint` needs none either."""
        args, kwargs = super().get_ctor_args_and_kwargs()
        if args and isinstance(args[0], dict):
            args = (versions.without_metric_classes(configs.without_seed_paths(args[0])), *args[1:])
        return args, kwargs

    def get_state(
        self, components: layout.Names = None, *, not_components: layout.Names = None, **kwargs: Any
    ) -> StateDict:
        return stack_of(self).get_state(
            self, save.with_extras, components, not_components, **kwargs
        )

    def set_state(self, state: StateDict) -> None:
        stack_of(self).set_state(self, restore.apply, state)

    # Earlier checkpoints of Tune trials name these two. Nothing calls them.
    _state_but_learned, _set_state = get_state, set_state

    def __getstate__(self) -> StateDict:
        state = save.with_extras(self, super().__getstate__)
        state.pop("local_replay_buffer", None)
        return {**state, "counters": copy_of(state["counters"])}

    def __setstate__(self, state: StateDict) -> None:
        call = compat.calling_from_checkpoint()
        if call is None or isinstance(self._ckpt.activity, Transaction):
            restore.apply(self, state)
        else:
            _load(self, call["checkpoint_info"]["checkpoint_dir"], call, has_saved_config=True)

    def add_module(self, module_id: str, *args: Any, **kwargs: Any) -> MultiRLModuleSpec:
        # Stock's `restore` drops added modules, so a callback that counts anew can add them again.
        on_runners = self._ckpt.restored_modules.pop(module_id, None)
        if on_runners is not None and module_id in self.config.policies:
            logger.warning(
                "The module %s came back from the checkpoint, and `add_module` now replaces it. If "
                "a callback counts the league's modules, its counter was not restored.",
                printable(module_id),
            )
            self.remove_module(module_id, remove_from_env_runners=on_runners)
        _make_room_for(self, module_id)
        spec = super().add_module(module_id, *args, **kwargs)
        preparing.order_gradients(self)
        return spec

    def remove_module(self, module_id: str, *args: Any, **kwargs: Any) -> MultiRLModuleSpec | None:
        if module_id not in self.config.policies and _is_rebuilding(self):
            return None  # a saved config already lacks what the build removes
        return super().remove_module(module_id, *args, **kwargs)

    def add_policy(self, policy_id: str, *args: Any, **kwargs: Any) -> Policy | None:
        _make_room_for(self, policy_id)
        return super().add_policy(policy_id, *args, **kwargs)

    def set_weights(self, weights: StateDict) -> None:
        """Sets them everywhere. Stock's fails on the new stack, and stays local on the old."""
        if hasattr(self, "_ckpt"):
            self._ckpt.note_new_weights()
        if not origins.is_stock(super().set_weights):
            return super().set_weights(weights)
        with interrupts.held():
            stack_of(self).set_weights(self, weights)

    def restore_env_runners(self, env_runner_group: EnvRunnerGroup) -> list[int]:
        stock = partial(super().restore_env_runners, env_runner_group)
        return own_state.bring_back(self, env_runner_group, stock)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Builds the Algorithm anew in the same process, for Tune's `reuse_actors`."""
        info, storage = self._trial_info, self._storage
        files = self._stdout_file, self._stderr_file
        self.stop()
        self.__dict__.clear()
        tunes = zip((TRIAL_INFO, STDOUT_FILE, STDERR_FILE), (info, *files), strict=True)
        type(self).__init__(self, config={**new_config, **dict(tunes)}, storage=storage)
        return True

    def cleanup(self) -> None:
        try:
            if hasattr(self, "_ckpt"):
                self._ckpt.stop()
        finally:
            if thread := getattr(self, "_learner_thread", None):
                thread.stopped = True  # the old stack's, which stock leaves running
            super().cleanup()

    def _report_class_trainable_checkpoint(
        self, folder: str, returned: object
    ) -> compat.TrainingResult:
        report = super()._report_class_trainable_checkpoint
        if self._storage is None:
            return report(folder, returned)
        return under_tune.hand_over(self, folder, returned, lambda: report(folder, None))

    def _create_local_replay_buffer_if_necessary(
        self, config: AlgorithmConfig
    ) -> ReplayBuffer | None:
        spec = config.get("replay_buffer_config") or {}
        if isinstance(spec.get("type"), type) and not spec.get("no_local_replay_buffer"):
            return from_config(ReplayBuffer, spec)  # stock applies `in` to the class, and fails
        return super()._create_local_replay_buffer_if_necessary(config)


def _load(
    algorithm: Algorithm,
    folder: str,
    arguments: dict[str, Any],
    has_saved_config: bool,
    reading: contextlib.ExitStack | None = None,
) -> None:
    """Restores an Algorithm that `from_checkpoint` has built. `arguments` are that call's."""
    stack = stack_of(algorithm)
    request = stack.request_of(arguments, has_saved_config)
    algorithm._ckpt.has_used_objects |= has_saved_config
    # The folder is let go of before `on_checkpoint_loaded`, which may save to it.
    with restore.transaction(algorithm, request), reading or contextlib.nullcontext():
        stack.load(algorithm, restore.from_path, folder, arguments)
    if has_saved_config and (restored := algorithm._ckpt.outcome.since):
        envs = preparing.envs_of(algorithm.config).values()
        preparing.require_replaced_envs(restored.facts, envs)


def _make_room_for(algorithm: Algorithm, member_id: str) -> None:
    """Removes a module or policy that a saved config holds, and that the build adds again."""
    if member_id in algorithm._ckpt.initial_settings["policies"] and _is_rebuilding(algorithm):
        stack_of(algorithm).remove_member(algorithm, member_id)


def _is_rebuilding(algorithm: Algorithm) -> bool:
    """Tells whether the Algorithm is being built for a checkpoint that is open."""
    is_loading = reader.being_read.get() or compat.calling_from_checkpoint()
    return bool(is_loading) and compat.is_inside(algorithm, "__init__")
