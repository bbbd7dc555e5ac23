"""`evaluate`, the public face of this package."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rllib_ckpt.errors import UsageError, printable, whole_number
from rllib_ckpt.evaluation import envs, opponents, outcome
from rllib_ckpt.evaluation.env_state import EnvState, Wrapping
from rllib_ckpt.evaluation.episodes import Episode, Players, play, rewards_of
from rllib_ckpt.evaluation.outcome import Evaluation, cancels_out
from rllib_ckpt.evaluation.task import Task, evaluated, task_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import nested
from rllib_ckpt.rllib.ray_internals import private_names
from rllib_ckpt.serving.opening import opened
from rllib_ckpt.state.devices import Device, check_device
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm

_TRIAL_STEPS = 1000


def evaluate(
    path: CheckpointPath | LiveAlgorithm,
    env: envs.EnvChoice | Task | None = None,
    episodes: int = 10,
    seed: int = 0,
    explore: bool = False,
    video: str | os.PathLike[str] | None = None,
    *,
    env_config: Mapping[str, Any] | None = None,
    fresh_env: bool = False,
    config: dict[str, Any] | AlgorithmConfig | None = None,
    policy_id: str | None = None,
    opponent: opponents.OpponentChoice | None = None,
    side: Iterable[Hashable] | None = None,
    max_steps: int | None = None,
    device: Device = "cpu",
    trusted: bool = False,
) -> Evaluation:
    """Play the task that a run was evaluated on, with a checkpoint's policies. It needs no cluster.

    Args:
        path: A checkpoint, a run's folder for its newest good one, or a live Algorithm.
        env: A Gymnasium id, an import path, an env, a PettingZoo game, or a class or function that
            makes one. By default it is the checkpoint's, which must be a plain Gymnasium id unless
            `trusted`.
        seed: Episode `i` is played with the seed `seed + i`.
        explore: Whether to sample actions as in training.
        video: A .gif or .mp4 file to write the first episode to.
        env_config: Changes to the one that the run's evaluation had.
        fresh_env: Whether to play the env and the user's wrappers as they are built, without the
            attributes that they had in the run.
        config: Settings that take the place of the saved ones, as in `load_policy`.
        policy_id: The one policy that plays, for every agent that the opponent does not play.
        opponent: Who plays the other side: "random", one of the checkpoint's policies, another
            checkpoint as `PATH` or `PATH:ID`, a loaded policy, or a function from an observation
            to an action. The policy takes its sides in turn, and only its returns count.
        side: The agents that the policy plays against the opponent, if not those that it had.
        max_steps: Where to cut an episode short.
        trusted: Whether to import and run the code that the checkpoint names.
    """
    episodes = whole_number("episodes", episodes, least=1)
    seed = whole_number("seed", seed, least=0)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, least=1)
    if side is not None and opponent is None:
        raise UsageError("side (--side) needs an opponent (--opponent) to play the other agents.")
    film = None if video is None else outcome.writable(video, "video")
    private_names.require(private_names.FOR_TOOLS)
    device = check_device(device)
    with rngs_preserved(), contextlib.ExitStack() as stack:
        # A save to this checkpoint waits for the end of this block, and so not for the episodes.
        with opened(path, trusted, config) as saved:
            run = evaluated(saved, config, path if isinstance(path, Algorithm) else None)
            checkpoint, policy_id = run.checkpoint, policy_id or saved.named
            task = env if isinstance(env, Task) else task_of(run, env, env_config, fresh_env)
            recipe = envs.Recipe(task.of.checkpoint, task.env_config, task.of.worker)
            made = stack.enter_context(envs.opened(recipe, task.env, renders=film is not None))
            wrapped = made
            if run.wraps_atari:
                wrapped = envs.with_atari_wrappers(checkpoint, made, task.env_config)
            wrapping = Wrapping(checkpoint, wrapped)
            _require_task(checkpoint, task, recipe, wrapping)
            rival = None if opponent is None else opponents.find(opponent, run, policy_id)
            players = Players(run, wrapping, policy_id, device, rival, side)
            if envs.multi_agent_layer(made) is not None:
                opponents.read_ahead(checkpoint)
            else:
                players.of(None)
        state = EnvState(made, task, run)
        stack.enter_context(state.applied(functools.partial(_trial, wrapping, players)))
        envs.end_game(made)
        advance = stack.enter_context(_progress(checkpoint.folder.source.origin.name, episodes))
        played = []
        for index in range(episodes):
            with outcome.filming(made, film if index == 0 else None) as show:
                turn = (seed + index) % 2**32
                state.begin_episode()
                played.append(play(wrapping, players, turn, explore, max_steps, show))
            advance()
    shown = outcome.described(
        env=envs.name_of_choice(task.of.checkpoint.config["env"] if task.env is None else task.env),
        env_config=task.env_config if recipe.is_used else {},
        state=state.shown,
    )
    evaluation = _summed_up(checkpoint, played, rival, shown)
    _warn_if_uninformative(evaluation, played, explore)
    return evaluation


def _require_task(
    checkpoint: Checkpoint, task: Task, recipe: envs.Recipe, wrapping: Wrapping
) -> None:
    if task.changes and not recipe.is_used:
        raise UsageError(
            f"The env {envs.name_of_choice(task.env)} takes no config, so env_config (--set) "
            f"cannot change {list(task.changes)}. Give as env (--env) what takes one."
        )
    present = {type(each).__name__ for each in nested(wrapping.env).values()}
    before = [
        name for each in wrapping.missing if each["of"] == "observation" for name in each["inside"]
    ]
    if lacking := [name for name in before if name not in present]:
        raise UsageError(
            f"The statistics in {checkpoint.folder} are of what {lacking[0]} gives, and this env "
            "has no such wrapper. Give as env (--env) one that is wrapped as in the run."
        )
    if wrapping.unknown and not task.is_fresh:
        raise UsageError(
            f"The env has {type(wrapping.unknown[0]).__name__}, and {checkpoint.folder} holds no "
            "statistics for it. Give as env=... an env whose wrapper has those of the run, or pass "
            "fresh_env=True (--fresh-env) to let it gather new ones."
        )


def _trial(wrapping: Wrapping, players: Players) -> Callable[[], object]:
    """Plays an episode, and returns what gives the rewards of the same actions again."""
    episode = play(wrapping, players, 0, False, _TRIAL_STEPS, lambda: None, keeps_actions=True)
    return functools.partial(rewards_of, wrapping, 0, episode.actions)


def _summed_up(
    checkpoint: Checkpoint,
    played: list[Episode],
    opponent: opponents.Opponent | None,
    task: dict[str, Any],
) -> Evaluation:
    source = checkpoint.folder.source
    agents = dict.fromkeys(a for episode in played for a in episode.returns if a is not None)
    leads = [episode.lead for episode in played]
    return Evaluation(
        checkpoint=str(source),
        iteration=checkpoint.iteration,
        steps=source.facts.get("steps", checkpoint.counters.get("num_env_steps_sampled")),
        returns=[episode.total for episode in played],
        lengths=[episode.length for episode in played],
        agent_returns={a: [episode.returns.get(a, 0.0) for episode in played] for a in agents},
        players=[episode.lineup for episode in played] if agents else [],
        opponent=opponent.name if opponent else None,
        wins=sum(lead > 0 for lead in leads) if opponent else None,
        losses=sum(lead < 0 for lead in leads) if opponent else None,
        task=task,
    )


def _warn_if_uninformative(evaluation: Evaluation, played: list[Episode], explore: bool) -> None:
    if cancels_out(evaluation):
        warnings.warn(
            "What one agent wins, the others lose, so the sum of their returns says nothing about "
            'skill. To measure one policy, pass opponent="random" (--opponent random), or a '
            "policy or checkpoint to play against.",
            stacklevel=3,
        )
    lineups = {frozenset(episode.lineup.items()) for episode in played}
    games = {(frozenset(episode.lineup.items()), episode.course) for episode in played}
    if evaluation.players and not explore and len(games) == len(lineups) <= len(played) / 2:
        warnings.warn(
            "The same players played the same game each time, so more episodes tell no more, and "
            "the standard error is too small. To vary them, pass explore=True (--explore).",
            stacklevel=3,
        )


@contextlib.contextmanager
def _progress(title: str, episodes: int) -> Iterator[Callable[[], None]]:
    """Shows a bar on a terminal only, and on stderr, so that what is printed can be piped."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), "episodes", TimeElapsedColumn()
    options = {"transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **options) as progress:  # type: ignore[arg-type]
        bar = progress.add_task(printable(title), total=episodes)
        yield lambda: progress.advance(bar)
