"""The options of `enable`."""

import dataclasses
from collections.abc import Collection, Mapping

from ray.rllib.utils import force_list

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.ray_types import AlgorithmConfig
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
    """Reads the options from the plain dict in the config, which Tune copies and saves hold."""
    given = getattr(config, KEY, {})
    if unknown := given.keys() - {field.name for field in dataclasses.fields(Options)}:
        raise schema.later_release(
            f"The config has the option {min(unknown)!r}, which is not among the options"
        )
    return Options(**given)


def require_callback(config: AlgorithmConfig) -> None:
    """Stops the build of a Learner or a worker if the config has lost our callback.

    Only the callback gives a stock class our mixin.
    """
    ours = options_of(config).callback
    if ours and not config.in_evaluation and not is_among(ours, force_list(config.callbacks_class)):
        raise UsageError(f"The config's callbacks lack {ours.__name__}: {NOT_ADOPTED}.")


def is_among(ours: type, callbacks: list[object]) -> bool:
    # `partial(VerifyCallback, ...)` counts too.
    classes = [getattr(each, "func", each) for each in callbacks]
    return any(isinstance(cls, type) and issubclass(cls, ours) for cls in classes)
