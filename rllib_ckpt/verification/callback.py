"""The check during training, and `enable`'s work of putting it and the mixins into a config."""

import dataclasses
import re
import sys
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from ray.tune.registry import get_trainable_cls

from rllib_ckpt.errors import UsageError, logger, shortened
from rllib_ckpt.rllib import layout, preparing
from rllib_ckpt.rllib.checkpointer import Transaction, checkpointer_of
from rllib_ckpt.rllib.classes import fitted
from rllib_ckpt.rllib.configs import fit, keep_fitted
from rllib_ckpt.rllib.options import Options, options_of
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, EnvRunner, RLlibCallback
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state.scopes import callbacks_of
from rllib_ckpt.state.origins import is_overridden
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.verification import playback, unchanged
from rllib_ckpt.verification.check import check
from rllib_ckpt.verification.process import client
from rllib_ckpt.verification.report import CheckFailed, Report
from rllib_ckpt.verification.twin import remember_step

RESULT_KEY = "checkpoint_check"
_OPTIONS = ("verify_every", "on_mismatch")


class VerifyCallback(RLlibCallback):
    """Checks a save and a restore after the first iteration, and then every `verify_every`.

    `enable` adds it. It also works on a stock Algorithm, with `config.callbacks(VerifyCallback)`.
    The options come from its arguments (`functools.partial(VerifyCallback, on_mismatch="warn")`),
    or else from a subclass's attributes of those names, or else from `enable`.

    Training waits while another process compares a restored copy with the live objects. That
    process starts with the build, and needs about as long as importing RLlib does. If you have an
    `on_train_result`, the check runs twice: before it, so that it finds a summary in `result`, and
    after it, on the state that a save would see. Only the second can raise.

    A save that goes to Tune, or through your own `save_checkpoint` or `save_to_path`, is checked
    too, unless it comes from another thread or interrupts a step or a check. Outside Tune, its
    checkpoint stays if it fails.

    The summary is `result["checkpoint_check"]`, with these keys:
        ok, complete, seconds: As in the `Report`.
        iteration: The one that was checked.
        differences, notes, skipped, unchanged: How many of each the `Report` has.
        max_difference: The largest absolute difference, or 0.
        first_difference, first_skipped: The text of the first, or "".

    Args:
        verify_every: Iterations between checks, or 0 for none. Default 10.
        on_mismatch: "raise" (the default) for a `CheckpointError` with a `report`, or "warn".
    """

    _ckpt_has_checked = False
    _ckpt_is_due: bool | None = None  # None unless the user's `on_train_result` is still to end
    _ckpt_warned: frozenset[str] = frozenset()
    _ckpt_steps_wanted = playback.STEPS

    def __init__(self, verify_every: int | None = None, on_mismatch: str | None = None) -> None:
        super().__init__()
        given = zip(_OPTIONS, (verify_every, on_mismatch), strict=True)
        self._ckpt_given: dict[str, Any] = {
            name: value for name, value in given if value is not None
        }
        Options(**self._ckpt_given)

    @staticmethod
    def _before_build(config: AlgorithmConfig) -> None:
        """Starts the check process while the actors start. The mixin calls it."""
        if options_of(config).verify_every:
            client.start()

    def on_algorithm_init(self, *, algorithm: Algorithm, **kwargs: Any) -> None:
        if self._options(algorithm).verify_every:
            client.start()
        preparing.adopt(algorithm)
        hooked = any(
            is_overridden(type(each), "on_train_result") for each in callbacks_of(algorithm)
        )
        if hooked or algorithm.config.callbacks_on_train_result:
            self._check_after_hooks(algorithm)
        super().on_algorithm_init(algorithm=algorithm, **kwargs)

    def on_environment_created(self, *, env_runner: EnvRunner, **kwargs: Any) -> None:
        runner_envs.note_made(env_runner)
        super().on_environment_created(env_runner=env_runner, **kwargs)

    def on_checkpoint_loaded(self, *, algorithm: Algorithm, **kwargs: Any) -> None:
        unchanged.forget(algorithm)
        super().on_checkpoint_loaded(algorithm=algorithm, **kwargs)

    def on_episode_step(self, *, env_runner: EnvRunner | None = None, **kwargs: Any) -> None:
        super().on_episode_step(**kwargs, **({"env_runner": env_runner} if env_runner else {}))
        if env_runner and self._ckpt_steps_wanted:  # the old stack passes a `worker`
            self._ckpt_steps_wanted -= 1
            remember_step(env_runner)

    def on_sample_end(self, **kwargs: Any) -> None:
        super().on_sample_end(**kwargs)
        self._ckpt_steps_wanted = playback.STEPS
        if worker := kwargs.get("worker"):  # the old stack has raw observations only between steps
            remember_step(worker)

    def on_train_result(
        self, *, algorithm: Algorithm, result: dict[str, Any], **kwargs: Any
    ) -> None:
        every = self._options(algorithm).verify_every
        if every and (not self._ckpt_has_checked or algorithm.iteration % every == 0):
            self._ckpt_has_checked = True
            if self._ckpt_is_due is None:
                result[RESULT_KEY] = self._judge(algorithm, check(algorithm, with_buffers=False))
            else:  # the user's `on_train_result` may read a result
                self._ckpt_is_due, preview = True, check(algorithm, False, is_preview=True)
                result[RESULT_KEY] = summary(preview, algorithm.iteration)
        super().on_train_result(algorithm=algorithm, result=result, **kwargs)

    def _check_after_hooks(self, algorithm: Algorithm) -> None:
        """Makes the check that counts see what the user's `on_train_result` leaves, as a save does.

        RLlib calls callback functions after all callback objects, so no place in the list is last.
        """

        def log_result(result: dict[str, Any]) -> None:
            self._ckpt_is_due = False
            try:
                type(algorithm).log_result(algorithm, result)
            finally:
                is_due, self._ckpt_is_due = self._ckpt_is_due, None
            if is_due:
                result[RESULT_KEY] = self._judge(algorithm, check(algorithm, with_buffers=False))

        algorithm.log_result = log_result

    def _check_saved(self, algorithm: Algorithm, place: Location) -> dict[str, Any] | None:
        """Checks a checkpoint that is for Tune, or that the user's `save_checkpoint` wrote."""
        if not self._options(algorithm).verify_every or not _stands_still(algorithm):
            return None
        with nullcontext(place.path) if place.is_local else layout.opened(place, False) as folder:
            return self._judge(algorithm, check(algorithm, with_buffers=False, saved=folder))

    def _judge(self, algorithm: Algorithm, report: Report) -> dict[str, Any]:
        if not report.ok and self._options(algorithm).on_mismatch == "raise":
            raise CheckFailed(report)
        # Any other speaks only when it has something new to say. Numbers and addresses vary.
        reasons = {
            re.sub(r"0x\w+|\d+|rllib_ckpt\w+|draft-\w+", "", each) for each in report.skipped
        }
        news = {note.path for note in report.notes} | reasons
        if not report.ok or news - self._ckpt_warned:
            logger.warning("Checkpoint check of %s", report)
        self._ckpt_warned |= news
        return summary(report, algorithm.iteration)

    def _options(self, algorithm: Algorithm) -> Options:
        declared = {name: getattr(self, name) for name in _OPTIONS if hasattr(self, name)}
        options = options_of(algorithm.config)
        return dataclasses.replace(options, **{**declared, **getattr(self, "_ckpt_given", {})})


def _stands_still(algorithm: Algorithm) -> bool:
    """Tells whether it is outside a build, restore, step and check, where a handler may save."""
    checkpointer = checkpointer_of(algorithm)
    is_busy = isinstance(checkpointer.activity, Transaction) or compat.is_inside(algorithm, "step")
    is_busy |= client.is_in_use_here.get()
    is_mine = checkpointer.trainer in (None, threading.get_ident())
    return "_ckpt_as_built" in vars(algorithm) and is_mine and not is_busy


def summary(report: Report, iteration: int | None) -> dict[str, Any]:
    """Returns the report as a flat dict, for Tune's tables and for TensorBoard."""
    sizes = [difference.size or 0.0 for difference in report.differences]
    return {
        "ok": report.ok,
        "complete": report.complete,
        "iteration": iteration,
        "differences": len(report.differences),
        "max_difference": min(max(sizes, default=0.0), sys.float_info.max),  # JSON has no Inf
        "notes": len(report.notes),
        "skipped": len(report.skipped),
        "unchanged": len(report.unchanged),
        "seconds": report.seconds,
        "first_difference": str(report.differences[0]) if report.differences else "",
        "first_skipped": shortened(report.skipped[0], 500) if report.skipped else "",
    }


def enable_with(config: AlgorithmConfig, given: Mapping[str, Any]) -> AlgorithmConfig:
    """Does what `enable` does, with its options in a dict, where None means not given."""
    if not isinstance(config, AlgorithmConfig):
        raise UsageError(f"enable takes an AlgorithmConfig, not {type(config).__name__}.")
    if config.algo_class is None:
        raise UsageError("The config has no algo_class. Start from one such as PPOConfig().")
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
