"""The new stack's metrics, which hold its counters, and which Ray 2.53 stores in another form."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tree

from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.ray_internals.versions import COUNTS_ARE_METRICS, RAY, SENDER_REMEMBERS
from rllib_ckpt.rllib.ray_types import Algorithm, StateDict

_KIND = "stats_cls_identifier"  # which only the later form has


def readable(state: StateDict) -> StateDict:
    """Returns the state in this Ray's form. Of the other form, only the counters stay.

    RLlib's own conversion to the later form fails on some, such as DQN's, and it has none back.
    """
    stats, is_later = state["stats"], RAY >= (2, 53)
    if all((_KIND in each) == is_later for each in stats.values()):
        return state
    if not is_later:
        totals = {key: each for key, each in stats.items() if each[_KIND] == "lifetime_sum"}
        return {"stats": {key: counter(each["lifetime_sum"]) for key, each in totals.items()}}
    sums = {key: each for key, each in stats.items() if each["reduce"] == "sum"}
    lifetime = {key: each for key, each in sums.items() if "_lifetime" in key}
    return {"stats": {key: {**each, "clear_on_reduce": False} for key, each in lifetime.items()}}


def counter(total: float) -> StateDict:
    """Returns the state of a counter in the earlier form, which every release reads."""
    # Ray 2.49 also requires `window`, `ema_coeff` and `_hist`, the last three reduced values.
    form = {"reduce": "sum", "clear_on_reduce": False, "window": None, "ema_coeff": None}
    return {**form, "values": [total], "_hist": [[total]] * 3}


def recount(algorithm: Algorithm, buffers: Iterable[object]) -> None:
    """Makes a restored Algorithm take the present totals for those that it saw last."""
    if not COUNTS_ARE_METRICS:
        return
    sums = [*remote.on_learners(algorithm.learner_group, _report), *map(_report, buffers)]
    for group in remote.runner_groups(algorithm).values():
        sums += remote.on_runners(group, _report).values()
    for total in _totals(algorithm):
        if SENDER_REMEMBERS:
            total.values.append(0)  # a sender's first report turns the last value into NaN
        else:
            total._prev_merge_values.update(item for each in sums for item in each.items())


def _report(sender: object) -> dict[str, float]:
    if not SENDER_REMEMBERS:
        return {total.id_: total.peek() for total in _totals(sender)}
    for total in _totals(sender):
        total._reduce_history.append([np.nansum(total.values)])
    return {}


def _totals(owner: object) -> list[Any]:
    found = tree.flatten(owner.metrics.stats) if hasattr(owner, "metrics") else []
    return [each for each in found if each._reduce_method == "sum" and not each._clear_on_reduce]
