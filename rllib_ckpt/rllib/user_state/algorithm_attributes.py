"""The user's attributes of the Algorithm and of callbacks, and its counts and last episodes."""

from collections.abc import Iterable
from numbers import Real

from ray.rllib.evaluation.metrics import RolloutMetrics

from rllib_ckpt import schema
from rllib_ckpt.reading.releases.results import as_float
from rllib_ckpt.rllib.checkpointer import Commit, RestorePlan
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.user_state import changes, scopes
from rllib_ckpt.rllib.user_state.scopes import callbacks_of
from rllib_ckpt.state import renaming
from rllib_ckpt.state.attributes import declared, put, take
from rllib_ckpt.state.convert import has_moved, pack_placed, unpack_placed
from rllib_ckpt.state.findings import Finding

# Tune's own counts, which stock's `restore` sets to zero when it is given a path.
PROGRESS = ("_time_total", "_timesteps_total", "_episodes_total")


def capture(algorithm: Algorithm) -> schema.Packed:
    state = schema.Declared(algorithm=take(algorithm), callbacks=capture_callbacks(algorithm))
    state["changes"] = changes.take(scopes.of_algorithm(algorithm))
    return pack_placed(state)


def prepare(algorithm: Algorithm, plan: RestorePlan) -> tuple[Commit, Commit]:
    """Returns the commit of the callbacks' attributes, and that of the Algorithm's."""
    if (extras := plan.extras) is None:
        return lambda: None, lambda: None
    packed, kinds = extras["declared"]
    saved = schema.parse(schema.Declared, unpack_placed(packed, kinds), "The Algorithm's state")
    moved = has_moved(kinds)

    def commit() -> None:
        # Code that rolls its own run back must go on knowing that it did, and to which checkpoint.
        found = None if compat.is_inside(algorithm, "train") else saved.get("changes")
        changes.put(scope := scopes.of_algorithm(algorithm), found, moved)
        put_callbacks(algorithm, saved["callbacks"], moved)
        put(algorithm, saved["algorithm"], moved)
        changes.mend(scope, saved.get("changes"))
        vars(algorithm).update(extras["progress"])
        algorithm._episode_history = [
            RolloutMetrics(
                episode_length=each["length"],
                episode_reward=each["reward"],
                agent_rewards={(agent, policy): reward for agent, policy, reward in each["agents"]},
                custom_metrics=dict(each["custom"]),
            )
            for each in extras.get("episode_history", [])
        ]
        algorithm._counters.clear()
        algorithm._counters.update(extras["counters"])

    return lambda: put_callbacks(algorithm, saved["callbacks"], moved), commit


def capture_callbacks(holder: Algorithm | EnvRunner) -> schema.Callbacks:
    return [(type(each).__name__, take(each)) for each in callbacks_of(holder) if declared(each)]


def put_callbacks(holder: Algorithm | EnvRunner, saved: schema.Callbacks, moved: bool) -> None:
    waiting, new_name = callbacks_of(holder), renaming.current().new_name
    for name, values in saved:
        if match := next((c for c in waiting if type(c).__name__ == new_name(name)), None):
            waiting = [c for c in waiting if c is not match]
            put(match, values, moved)


def review(algorithm: Algorithm, plan: RestorePlan) -> list[Finding]:
    if plan.extras is None:
        return []
    saved: schema.Declared = plan.extras["declared"][0]
    found = changes.review(scopes.of_algorithm(algorithm), saved.get("changes"))
    if compat.is_inside(algorithm, "train"):  # these attributes then stay as they are
        found = [each for each in found if not each.refusal]
    return found + unclaimed(dict(saved["callbacks"]), callbacks_of(algorithm))


def unclaimed(saved: Iterable[str], live: Iterable[object]) -> list[Finding]:
    """Names the classes whose listed attributes have nowhere to go."""
    names = (name.partition("#")[0] for name in saved)
    known, new_name = {type(each).__name__ for each in live}, renaming.current().new_name
    return [
        Finding("dropped", n, "this run has no such class")
        for n in names
        if new_name(n) not in known
    ]


def capture_history(algorithm: Algorithm) -> list[schema.PastEpisode]:
    """Returns the last episodes as plain data, which agent ids and metrics need not be."""
    return [
        {
            "length": int(episode.episode_length),
            "reward": float(episode.episode_reward),
            "agents": [(str(a), p, float(r)) for (a, p), r in episode.agent_rewards.items()],
            "custom": {
                name: as_float(value)
                for name, value in episode.custom_metrics.items()
                if isinstance(name, str) and isinstance(value, Real)
            },
        }
        for episode in algorithm._episode_history
    ]
