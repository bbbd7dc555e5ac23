"""The user's attributes of the Algorithm and of callbacks, and the Algorithm's counts."""

from rllib_ckpt import schema
from rllib_ckpt.errors import logger, printable
from rllib_ckpt.rllib.components import episode_history
from rllib_ckpt.rllib.parts import changes, scopes
from rllib_ckpt.rllib.parts.scopes import callbacks_of
from rllib_ckpt.rllib.plans import Commit, RestorePlan
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.state.attributes import declared, put, take
from rllib_ckpt.state.placement import has_moved, pack_placed, unpack_placed

# Tune's own counts, which stock's `restore` sets to zero when it is given a path.
PROGRESS = ("_time_total", "_timesteps_total", "_episodes_total")


def capture(algorithm: Algorithm) -> schema.Packed:
    state = schema.Declared(algorithm=take(algorithm), callbacks=capture_callbacks(algorithm))
    state["changes"] = changes.take(scopes.of_algorithm(algorithm))
    return pack_placed(state)


def prepare(algorithm: Algorithm, plan: RestorePlan) -> tuple[Commit, Commit]:
    """What commits the callbacks' attributes, and what the Algorithm's."""
    if (extras := plan.extras) is None:
        return lambda: None, lambda: None
    packed, kinds = extras["declared"]
    saved = schema.parse(schema.Declared, unpack_placed(packed, kinds), "The Algorithm's state")

    def commit() -> None:
        # Code that rolls its own run back must go on knowing that it did, and to which checkpoint.
        if not compat.is_inside(algorithm, "train"):
            changes.put(scopes.of_algorithm(algorithm), saved.get("changes"), has_moved(kinds))
        put_callbacks(algorithm, saved["callbacks"], has_moved(kinds))
        put(algorithm, saved["algorithm"], has_moved(kinds))
        vars(algorithm).update(extras["progress"])
        episode_history.put(algorithm, extras.get("episode_history", []))
        algorithm._counters.clear()
        algorithm._counters.update(extras["counters"])

    return lambda: put_callbacks(algorithm, saved["callbacks"], has_moved(kinds)), commit


def capture_callbacks(holder: Algorithm | EnvRunner) -> schema.Callbacks:
    return [(type(each).__name__, take(each)) for each in callbacks_of(holder) if declared(each)]


def put_callbacks(holder: Algorithm | EnvRunner, saved: schema.Callbacks, moved: bool) -> None:
    waiting = callbacks_of(holder)
    for name, values in saved:
        if match := next((c for c in waiting if type(c).__name__ == name), None):
            waiting = [c for c in waiting if c is not match]
            put(match, values, moved)
        else:
            warn_unclaimed("callback", name)


def warn_unclaimed(kind: str, name: str) -> None:
    logger.warning(
        "The saved attributes of the %s %s have no such class to go to.", kind, printable(name)
    )
