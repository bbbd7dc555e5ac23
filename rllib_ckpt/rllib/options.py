"""The options of `enable`, and putting our classes into a config."""

import dataclasses
from collections.abc import Collection, Mapping

from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.utils import force_list

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.classes import combined, fitted
from rllib_ckpt.rllib.ordering import sorted_dict
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, RLlibCallback
from rllib_ckpt.storage.files import NO_MSGPACK
from rllib_ckpt.storage.names import KEY

NOT_ADOPTED = (
    "the config was changed after `enable` and then given to a stock class, which writes stock "
    "checkpoints. Call `enable` last, or build with `config.algo_class`"
)


@dataclasses.dataclass(frozen=True)
class Options:
    verify_every: int = 10
    on_mismatch: str = "raise"
    exact_resume: bool = False
    background: bool = False
    accept_changed_outputs: bool = False
    save_attributes: str = "changed"
    save_buffer: bool = True
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    start_fresh: Collection[str] = ()
    # The check's callback class. It is here so that a later `config.callbacks()` cannot drop it.
    callback: type | None = None

    def __post_init__(self) -> None:
        every = self.verify_every
        if isinstance(every, bool) or not hasattr(every, "__index__") or every < 0:
            raise UsageError(f"verify_every must be a whole number, 0 for never, not {every!r}.")
        if self.on_mismatch not in ("raise", "warn"):
            raise UsageError(f"on_mismatch must be 'raise' or 'warn', not {self.on_mismatch!r}.")
        if self.save_attributes not in ("changed", "listed"):
            raise UsageError(
                f"save_attributes must be 'changed' or 'listed', not {self.save_attributes!r}."
            )
        for name in ("exact_resume", "background", "accept_changed_outputs", "save_buffer"):
            if getattr(self, name) not in (True, False):
                raise UsageError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        renamed, fresh = self.renamed, self.start_fresh
        if not isinstance(renamed, Mapping) or not _are_names([*renamed, *renamed.values()]):
            raise UsageError(f'renamed must be a dict like {{"Old": "New"}}, not {renamed!r}.')
        fresh = [fresh] if isinstance(fresh, str) else fresh
        if not isinstance(fresh, list | tuple | set) or not _are_names(fresh):
            raise UsageError(f'start_fresh must be a list like ["head.*"], not {fresh!r}.')
        vars(self).update(renamed=dict(renamed), start_fresh=tuple(sorted(fresh)))


def _are_names(names: Collection[object]) -> bool:
    return all(isinstance(name, str) and name for name in names)


def options_of(config: AlgorithmConfig) -> Options:
    """They travel as a plain dict in the config, which Tune copies and checkpoints hold."""
    given = getattr(config, KEY, {})
    if unknown := given.keys() - {field.name for field in dataclasses.fields(Options)}:
        raise schema.later_release(
            f"The config has the option {min(unknown)!r}, which is not among the options"
        )
    return Options(**given)


def fit(config: AlgorithmConfig) -> None:
    """Runs in `enable`, and again when the config is handed on or built, as it may have changed."""
    if config.framework_str != "torch":
        raise UsageError(
            f"rllib_ckpt supports torch only, and this config's framework is "
            f"{config.framework_str!r}. TensorFlow is not supported: use config.framework('torch')."
        )
    if config._use_msgpack_checkpoints:
        raise UsageError(f"_use_msgpack_checkpoints: {NO_MSGPACK}")
    if isinstance(mode := config.gym_env_vectorize_mode, str):
        config["gym_env_vectorize_mode"] = versions.vectorize_mode(mode)
    if versions.RAY < (2, 53):  # the config may come from a later release's checkpoint
        vars(config).pop(versions.METRIC_CLASSES, None)
    _fit_callbacks(config)
    if options_of(config).exact_resume and isinstance(config.policies, dict):
        config["policies"] = sorted_dict(config.policies)  # they may have been given as a set
    if compat.is_new_stack(config):
        config["_learner_class"] = fitted(config.learner_class)
        if config.env_runner_cls is fitted(RolloutWorker):  # the stack was switched since
            config["env_runner_cls"] = None
        return
    config["env_runner_cls"] = fitted(config.env_runner_cls or RolloutWorker)
    buffer = getattr(config, "replay_buffer_config", None) or {}
    if "Episode" in (name := str(buffer.get("type"))):
        # The default buffer is the new stack's, which stock refuses here.
        kind = f"MultiAgent{'Prioritized' if 'Prioritized' in name else ''}ReplayBuffer"
        renamed = {"alpha": "prioritized_replay_alpha", "beta": "prioritized_replay_beta"}
        settings = {renamed.get(key, key): value for key, value in buffer.items()}
        config["replay_buffer_config"] = {**settings, "type": kind}


def require_callback(config: AlgorithmConfig) -> None:
    """In the build of a Learner or a worker. Only the callback gives a stock class our mixin."""
    ours = options_of(config).callback
    if (
        ours
        and not config.in_evaluation
        and not _is_among(ours, force_list(config.callbacks_class))
    ):
        raise UsageError(f"The config's callbacks lack {ours.__name__}: {NOT_ADOPTED}.")


def _is_among(ours: type, callbacks: list[object]) -> bool:
    # `partial(VerifyCallback, ...)` counts too.
    classes = [getattr(each, "func", each) for each in callbacks]
    return any(isinstance(cls, type) and issubclass(cls, ours) for cls in classes)


def _fit_callbacks(config: AlgorithmConfig) -> None:
    ours, theirs = options_of(config).callback, force_list(config.callbacks_class)
    if ours is None:
        return
    if not _is_among(ours, theirs):
        theirs = [ours, *(each for each in theirs if each is not RLlibCallback)]
    if len(theirs) == 1 or compat.is_new_stack(config):
        config["callbacks_class"] = theirs if len(theirs) > 1 else theirs[0]
        return
    # The old stack takes one class. Ours goes first, and calls `super()`.
    others = [each for each in theirs if each is not ours]
    single = len(others) == 1 and isinstance(others[0], type)
    rest = others[0] if single else make_multi_callbacks(others)
    config["callbacks_class"] = combined(rest.__name__, ours, rest) if ours in theirs else rest
