"""The one line that a user adds."""

from collections.abc import Collection, Mapping
from typing import TypeVar

from rllib_ckpt.rllib.ray_types import AlgorithmConfig
from rllib_ckpt.verification.callback import enable_with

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
    """Adds the mixins and the check to a torch `AlgorithmConfig`, and returns it.

    The config is changed in place, but for that of a built Algorithm, which is copied. Its own
    algorithm, policy, Learner and callback classes stay in use. An option that is not given keeps
    its value from an earlier call, or else its default.

    Args:
        verify_every: Check after the Algorithm's first iteration, and then at each multiple of
            this. Default 10. With 0, neither iterations nor saves are checked. `VerifyCallback`
            says more.
        on_mismatch: What a failed check does: "raise" (the default) or "warn".
        exact_resume: Also save what makes a resumed run bit-identical to an uninterrupted one:
            random generators, envs and unfinished episodes. The saving and the resuming run both
            need it. A warning names what keeps a run from being exact. Default False.
        background: Let `save` return once the state is copied, and write it in a thread. The next
            save, restore or `stop()` waits for that, and raises its error. It has no effect under
            Tune, or with your own `save_checkpoint`. Default False.
        accept_changed_outputs: Only warn if restored networks give other outputs than when saved.
            Default False.
        save_attributes: Which attributes of your own classes are saved: those that have "changed"
            since the build (the default), or only those "listed" in `checkpoint_attributes`.
        save_buffer: Save and restore the replay buffer. Default True, whatever RLlib's
            `store_buffer_in_checkpoints` says. A run that resumes without it fills it again first,
            while its counters and schedules go on.
        renamed: The new name of each saved class, attribute, module or weight that has one, as in
            `{"body": "trunk"}`. `preview` lists the names.
        start_fresh: Globs of such names, or of optimizers, as in `["head.*", "optimizer:*"]`. What
            matches keeps the value that the build gave it, and may be new, gone or of another
            shape. Neither this nor `renamed` is applied again to the checkpoints that follow.
    """
    given = {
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
    return enable_with(config, given)
