"""Playing many episodes at once, where each seed is known to get the return that it gets alone.

That takes an env and a policy whose code is known: no test shows that other code shares nothing
between its instances or rows. The episodes run in copies of the env, so whatever cannot be played
here can still be played one at a time.
"""

import io
import pickle
import re
from collections.abc import Callable
from typing import Any

from rllib_ckpt.errors import logger
from rllib_ckpt.evaluation.envs import multi_agent_layer
from rllib_ckpt.evaluation.episodes import Episode, Stage
from rllib_ckpt.evaluation.players import number
from rllib_ckpt.reading.files.records import name_of
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.state.rng import get_rngs

_MOST_AT_ONCE = 32
# All that such an env is made of. MuJoCo's are left out, as they turn rounding into another return.
_KNOWN = re.compile(
    r"""gymnasium\.(envs\.(classic_control|toy_text|registration)|spaces)\..*
    | gymnasium\.wrappers\..*\.(TimeLimit|OrderEnforcing|PassiveEnvChecker
        |NormalizeObservation|NormalizeReward|RunningMeanStd)
    | (numpy|rllib_ckpt)\..* | builtins\.dict""",
    re.VERBOSE,
)


class _Copier(pickle.Pickler):
    """Refuses unknown code, a wrapper that goes on learning, and an env that opens a window."""

    def reducer_override(self, obj: Any) -> Any:
        if (
            not _KNOWN.fullmatch(name_of(obj))
            or getattr(obj, "update_running_mean", None) is True
            or getattr(obj, "render_mode", None) == "human"
        ):
            raise pickle.PicklingError(f"The env holds a {name_of(obj)}.")
        return NotImplemented


def play_together(
    stage: Stage, seeds: list[int], max_steps: int | None, advance: Callable[[], None]
) -> list[Episode]:
    """Returns the episodes of as many of the first seeds as it can play, without exploring."""
    wrapping, played = stage.players.wrapping, list[Episode]()
    if len(seeds) < 2 or multi_agent_layer(wrapping.env) is not None:
        return played
    policy = stage.players.of(None)
    if not isinstance(policy, Policy) or not policy._actor.acts_by_row:
        return played
    try:
        stage.begin_episode()
        with wrapping.episode():
            _Copier(file := io.BytesIO()).dump((wrapping.env, wrapping.tap))
        copies = [pickle.loads(file.getvalue()) for _ in seeds[:_MOST_AT_ONCE]]
        for start in range(0, len(seeds), _MOST_AT_ONCE):
            for episode in _play(policy, copies, seeds[start : start + _MOST_AT_ONCE], max_steps):
                played.append(episode)
                advance()
    except Exception:  # an episode's own error comes again when it is played alone
        logger.debug("The episodes are played one at a time.", exc_info=True)
    policy._keep([])
    return played


def _play(
    policy: Policy, copies: list[Any], seeds: list[int], max_steps: int | None
) -> list[Episode]:
    """Plays each seed in a row of its own, which leaves the batch when its episode is over."""
    generators, episodes = get_rngs(), [Episode({None: 0.0}) for _ in seeds]
    rows = list(zip(episodes, copies, strict=False))
    firsts = (env.reset(seed=seed) for seed, (env, _) in zip(seeds, copies, strict=False))
    steps = [(obs, 0.0, info) for obs, info in firsts]
    while rows:
        observations, rewards, infos = map(list, zip(*steps, strict=True))
        actions = policy.act_batch(observations, reward=rewards, info=infos)
        steps, going = [], []
        for row, (episode, (env, tap)) in enumerate(rows):
            obs, reward, terminated, truncated, info = env.step(actions[row])
            episode.returns[None] += tap.reward if tap else number(reward)
            episode.length += 1
            if not (terminated or truncated or episode.length == max_steps):
                steps.append((obs, reward, info))
                going.append(row)
        if (episode.length == 1 or not going) and get_rngs() != generators:
            raise RuntimeError("The rows would share the draws of a global generator.")
        if len(going) < len(rows):
            policy._keep(going)
            rows = [rows[row] for row in going]
    return episodes
