"""The aggregator actors of APPO and IMPALA, which hold the Learner's connectors in its place."""

import itertools
from functools import partial
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.checkpointer import Commit, RestorePlan
from rllib_ckpt.rllib.networks import connectors
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.user_state import baseline, changes, scopes
from rllib_ckpt.state.placement import has_moved, pack_placed, unpack_placed

_WHERE = "learner_connector"


def record_baselines(algorithm: Algorithm) -> None:
    remote.on_aggregators(algorithm, itertools.repeat(_record))


def capture(algorithm: Algorithm) -> list[schema.Packed]:
    return remote.on_aggregators(algorithm, itertools.repeat(_capture))


def prepare(algorithm: Algorithm, plan: RestorePlan) -> Commit:
    """With more actors than were saved, the states are handed out again from the first."""
    saved = plan.extras.get("aggregators", []) if plan.extras else []
    remote.on_aggregators(algorithm, (partial(_check, saved=s) for s in itertools.cycle(saved)))
    jobs = (partial(_restore, saved=each) for each in itertools.cycle(saved))
    return partial(remote.on_aggregators, algorithm, jobs)


def _record(actor: Any) -> None:
    baseline.record(scopes.of_aggregator(actor))


def _capture(actor: Any) -> schema.Packed:
    state = schema.Aggregator(
        connectors=connectors.capture(actor._learner_connector),
        changes=changes.take(scopes.of_aggregator(actor)),
    )
    return pack_placed(state)


def _check(actor: Any, saved: schema.Packed) -> None:
    state = schema.parse(schema.Aggregator, saved[0], "An aggregator's state")
    connectors.match(actor._learner_connector, state["connectors"], _WHERE)


def _restore(actor: Any, saved: schema.Packed) -> None:
    state: schema.Aggregator = unpack_placed(*saved)
    changes.put(scopes.of_aggregator(actor), state["changes"], has_moved(saved[1]))
    connectors.restore(actor._learner_connector, state["connectors"], _WHERE, has_moved(saved[1]))
    changes.mend(scopes.of_aggregator(actor), state["changes"])
