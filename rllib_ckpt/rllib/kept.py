"""The one table of what each algorithm learns outside RLlib's own state."""

import difflib
from collections.abc import Callable
from typing import Any, NamedTuple

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.rllib import compat
from rllib_ckpt.state import attributes
from rllib_ckpt.storage.manifest import refuse_newer
from rllib_ckpt.storage.names import KEY


class Kept(NamedTuple):
    name: str
    # If the user changed one of these, the value is not taken from the checkpoint.
    settings: tuple[str, ...] = ()
    # Exists only under some configs.
    optional: bool = False
    # Shows in metrics, and changes no behaviour.
    cosmetic: bool = False
    # If this Ray has no such attribute: how to learn its value.
    elsewhere: Callable[[Any], Any] | None = None


_KL = Kept("curr_kl_coeffs_per_module", ("kl_coeff",))
_IN_METRICS = compat.target_updates if compat.COUNTS_ARE_METRICS else None
_ADVANTAGE_START = ("moving_average_sqd_adv_norm_start",)

# By the name of the RLlib class that owns them. Subclasses inherit rows. On the new stack, each
# value is a dict by module id.
TABLE = {
    "TorchLearner": [
        Kept("_lr_schedulers", ("_torch_lr_scheduler_classes",)),
        Kept("_grad_scalers", ("_torch_grad_scaler_class",)),
    ],
    "PPOLearner": [_KL],
    "APPOLearner": [_KL, Kept("_last_update_ts_by_mid", elsewhere=_IN_METRICS)],
    "DQNLearner": [Kept("last_update_ts_by_mid", elsewhere=_IN_METRICS)],
    "SACLearner": [Kept("curr_log_alpha", ("initial_alpha",))],
    "MARWILLearner": [Kept("moving_avg_sqd_adv_norms_per_module", _ADVANTAGE_START)],
    "Policy": [Kept("num_grad_updates", cosmetic=True), Kept("target_model", optional=True)],
    "KLCoeffMixin": [Kept("kl_coeff", ("kl_coeff",), optional=True)],
    "LearningRateSchedule": [
        Kept("cur_lr", ("lr", "lr_schedule"), optional=True, cosmetic=True),
        Kept("cur_lr2", ("_lr_vf", "lr_schedule"), optional=True, cosmetic=True),
    ],
    "EntropyCoeffSchedule": [
        Kept("entropy_coeff", ("entropy_coeff", "entropy_coeff_schedule"), optional=True)
    ],
    "MARWILTorchPolicy": [Kept("_moving_average_sqd_adv_norm", _ADVANTAGE_START, optional=True)],
    "CQLTorchPolicy": [Kept("cur_iter")],
    "Curiosity": [Kept("_optimizer", optional=True)],
    "ParameterNoise": [
        Kept(name) for name in ("stddev_val", "noise", "weights_are_currently_noisy")
    ],
}


def rows(obj: Any) -> list[Kept]:
    found = [row for row in _rows_of(type(obj)) if not row.optional or hasattr(obj, row.name)]
    found = [row for row in found if row.name not in elsewhere(obj)]
    compat.require(obj, *(row.name for row in found))
    return found


def elsewhere(obj: Any) -> dict[str, Callable[[Any], Any]]:
    """The rows that this Ray keeps, and restores, in another way. A later one needs them saved."""
    return {row.name: row.elsewhere for row in _rows_of(type(obj)) if row.elsewhere}


def take(obj: Any) -> dict[str, Any]:
    """The table's attributes of `obj`, and those that its own class declares."""
    taken = attributes.take(obj, [*(row.name for row in rows(obj)), *attributes.declared(obj)])
    return {**taken, **{name: find(obj) for name, find in elsewhere(obj).items()}}


def settings_read(obj: Any) -> set[str]:
    return {setting for row in rows(obj) for setting in row.settings}


def outdated(obj: Any, then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The attributes that stem from a setting which has changed."""
    changed = {key for key, value in now.items() if then.get(key, value) != value}
    return [row.name for row in rows(obj) if changed.intersection(row.settings)]


def check_component(owner: str, name: Any, known: list[str], closed: bool = False) -> None:
    """A subclass may have names of its own, so unless `closed` only a near miss is an error."""
    if name in known:
        return
    near = difflib.get_close_matches(str(name), known, 1, 0.85)
    if near or closed:
        hint = f"Did you mean {near[0]!r}?" if near else f"It has: {', '.join(sorted(set(known)))}."
        raise CheckpointError(printable(f"The {owner} has no component {name!r}. {hint}"))


def own_part(state: dict[str, Any]) -> dict[str, Any] | None:
    """Our key of a state, or None for a state that stock RLlib wrote."""
    own = state.get(KEY)
    if own:
        refuse_newer("The state", own.get("format_version", 0))
    return own


def _rows_of(cls: type) -> list[Kept]:
    stock = [base.__name__ for base in cls.__mro__ if compat.is_stock(base)]
    return [row for name in stock for row in TABLE.get(name, [])]
