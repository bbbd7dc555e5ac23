"""The one table of what each algorithm learns outside RLlib's own state."""

from typing import NamedTuple

from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.settings import is_same
from rllib_ckpt.schema import Attributes, Settings
from rllib_ckpt.state import attributes, origins


class Learned(NamedTuple):
    name: str
    # If the user changed one of these, the value is not taken from the checkpoint.
    settings: tuple[str, ...] = ()
    # Exists only under some configs.
    optional: bool = False
    # Shows in metrics, and changes no behaviour.
    cosmetic: bool = False
    # The step of the last target update, which this Ray keeps in the metrics instead.
    in_metrics: bool = False


_KL = Learned("curr_kl_coeffs_per_module", ("kl_coeff",))
_IN_METRICS = versions.COUNTS_ARE_METRICS
_ADVANTAGE_START = ("moving_average_sqd_adv_norm_start",)

# By the name of the RLlib class that owns them. Subclasses inherit rows. On the new stack, each
# value is a dict by module id.
TABLE = {
    "TorchLearner": [
        Learned("_lr_schedulers", ("_torch_lr_scheduler_classes",)),
        Learned("_grad_scalers", ("_torch_grad_scaler_class",)),
    ],
    "PPOLearner": [_KL],
    "APPOLearner": [_KL, Learned("_last_update_ts_by_mid", in_metrics=_IN_METRICS)],
    "DQNLearner": [Learned("last_update_ts_by_mid", in_metrics=_IN_METRICS)],
    "SACLearner": [Learned("curr_log_alpha", ("initial_alpha",))],
    "MARWILLearner": [Learned("moving_avg_sqd_adv_norms_per_module", _ADVANTAGE_START)],
    "Policy": [Learned("num_grad_updates", cosmetic=True), Learned("target_model", optional=True)],
    "KLCoeffMixin": [Learned("kl_coeff", ("kl_coeff",), optional=True)],
    "LearningRateSchedule": [
        Learned("cur_lr", ("lr", "lr_schedule"), optional=True, cosmetic=True),
        Learned("cur_lr2", ("_lr_vf", "lr_schedule"), optional=True, cosmetic=True),
    ],
    "EntropyCoeffSchedule": [
        Learned("entropy_coeff", ("entropy_coeff", "entropy_coeff_schedule"), optional=True)
    ],
    "MARWILTorchPolicy": [Learned("_moving_average_sqd_adv_norm", _ADVANTAGE_START, optional=True)],
    "CQLTorchPolicy": [Learned("cur_iter")],
    "Curiosity": [Learned("_optimizer", optional=True)],
    "ParameterNoise": [
        Learned(name) for name in ("stddev_val", "noise", "weights_are_currently_noisy")
    ],
}


def rows(obj: object) -> list[Learned]:
    found = [row for row in _rows_of(type(obj)) if not row.optional or hasattr(obj, row.name)]
    found = [row for row in found if not row.in_metrics]
    for row in found:
        versions.require_attribute(obj, row.name)
    return found


def in_metrics(obj: object) -> list[str]:
    """Returns the attributes that this Ray lacks. They are saved all the same, for a later Ray."""
    return [row.name for row in _rows_of(type(obj)) if row.in_metrics]


def take(obj: object) -> Attributes:
    """Returns the table's attributes of `obj`, and those that its own class declares."""
    taken = attributes.take(obj, [*(row.name for row in rows(obj)), *attributes.declared(obj)])
    return {**taken, **{name: versions.target_updates(obj) for name in in_metrics(obj)}}


def settings_read(obj: object) -> set[str]:
    return {setting for row in rows(obj) for setting in row.settings}


def outdated(obj: object, then: Settings, now: Settings) -> list[str]:
    """Returns the attributes that stem from a setting which has changed."""
    changed = {key for key, value in now.items() if not is_same(then.get(key, value), value)}
    return [row.name for row in rows(obj) if changed.intersection(row.settings)]


def _rows_of(cls: type) -> list[Learned]:
    stock = [base.__name__ for base in cls.__mro__ if origins.is_stock(base)]
    return [row for name in stock for row in TABLE.get(name, [])]
