"""The one line that a user adds."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from ray.tune.registry import get_trainable_cls

from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.classes import fitted
from rllib_ckpt.rllib.configs import keep_fitted
from rllib_ckpt.rllib.options import fit, options_of
from rllib_ckpt.rllib.ray_types import AlgorithmConfig
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.verification.callback import VerifyCallback

Config = TypeVar("Config", bound=AlgorithmConfig)


def enable(
    config: Config,
    verify_every: int | None = None,
    on_mismatch: str | None = None,
    exact_resume: bool | None = None,
    background: bool | None = None,
    *,
    accept_changed_outputs: bool | None = None,
    save_attributes: str | None = None,
    save_buffer: bool | None = None,
    renamed: Mapping[str, str] | None = None,
    start_fresh: Collection[str] | None = None,
) -> Config:
    """Add the mixins and the check to a torch `AlgorithmConfig`, and return it.

    The config's own algorithm, policy, Learner and callback classes stay in use. An option that is
    not given keeps its value from an earlier call, or else its default.

    Args:
        verify_every: Check after the first iteration and then every so many; 0 for never.
            Default 10.
        on_mismatch: What a failed check does: "raise" (the default) or "warn".
        exact_resume: Also save what makes a resumed run bit-identical to an uninterrupted one.
        background: Write checkpoints in a thread, except under Tune.
        accept_changed_outputs: Only warn if restored networks give other outputs than when saved.
        save_attributes: Which attributes of your own classes are saved: those that have "changed"
            since the build (the default), or only those "listed" in `checkpoint_attributes`.
        save_buffer: Save and restore the replay buffer. Default True, whatever RLlib's
            `store_buffer_in_checkpoints` says. A run that resumes without it fills it again first.
        renamed: The new name of each saved class, attribute, module or weight that has one.
        start_fresh: Globs of such names. What matches keeps the value that the build gave it, and
            may be new, gone or of another shape.
    """
    if not isinstance(config, AlgorithmConfig):
        raise UsageError(f"enable takes an AlgorithmConfig, not {type(config).__name__}.")
    if config.algo_class is None:
        raise UsageError("The config has no algo_class. Start from one such as PPOConfig().")
    given: dict[str, Any] = {
        "verify_every": verify_every,
        "on_mismatch": on_mismatch,
        "exact_resume": exact_resume,
        "background": background,
        "accept_changed_outputs": accept_changed_outputs,
        "save_attributes": save_attributes,
        "save_buffer": save_buffer,
        "renamed": renamed,
        "start_fresh": start_fresh,
    }
    given = {name: value for name, value in given.items() if value is not None}
    options = dataclasses.replace(options_of(config), callback=VerifyCallback, **given)
    if config._is_frozen:  # that of a built Algorithm, which must not change under it
        config = config.copy(copy_frozen=False)
    config[KEY] = dict(vars(options))
    fit(config)
    keep_fitted(config)
    named = isinstance(config.algo_class, str)
    config.algo_class = fitted(get_trainable_cls(config.algo_class) if named else config.algo_class)
    return config
