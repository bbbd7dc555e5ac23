"""`evaluate`, and what it gives: its figures and a video."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rllib_ckpt import credentials
from rllib_ckpt.errors import UsageError, explained, printable, shortened, whole_number
from rllib_ckpt.evaluation import envs, opponents
from rllib_ckpt.evaluation.env_state import EnvState, Wrapping
from rllib_ckpt.evaluation.episodes import Episode, Players, play, rewards_of
from rllib_ckpt.evaluation.task import Task, evaluated, task_of
from rllib_ckpt.reading.files.records import name_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import Env, nested
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.serving.export.exporting import drafted, require_extra
from rllib_ckpt.serving.opening import opened
from rllib_ckpt.state.devices import Device, check_device
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm, is_uri

# By ending, the packages that write such a file.
_VIDEOS = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"]}
_PLOTS = {ending: ["matplotlib"] for ending in (".png", ".svg", ".pdf", ".jpg", ".jpeg")}
_MOST_SHOWN, _DEEPEST = 100, 10  # of a value in a task
_FASTEST_GIF = 20  # milliseconds to a frame. Browsers slow down what is faster.
_TRIAL_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The episodes that one checkpoint has played.

    Attributes:
        returns: Of each episode. With several agents it is their sum, as in RLlib's results.
            Against an opponent, only the policy's own agents count.
        lengths: Of each episode, in steps of the env.
        agent_returns: In a multi-agent env, each agent's return in each episode.
        players: In a multi-agent env, each agent's policy in each episode. None is the opponent.
        opponent: Who that was, if there was one.
        wins: The episodes in which an agent of the policy's had a higher return than all of the
            opponent's. `losses` are the reverse, and the rest are draws.
        task: What was played: the "env", its "env_config", and as "state" the numbers and texts
            that the run had changed in the env, such as a curriculum's level.
    """

    checkpoint: str
    iteration: int | None
    steps: int | None
    returns: list[float]
    lengths: list[int]
    agent_returns: dict[Hashable, list[float]]
    players: list[dict[Hashable, str | None]] = dataclasses.field(default_factory=list)
    opponent: str | None = None
    wins: int | None = None
    losses: int | None = None
    task: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def standard_error(self) -> float:
        """The standard error of the mean. It is NaN for a single episode."""
        if len(self.returns) < 2:
            return math.nan
        return float(np.std(self.returns, ddof=1) / math.sqrt(len(self.returns)))

    def to_dict(self) -> dict[str, Any]:
        """Returns the figures for JSON, which has null in place of NaN."""
        return {
            **vars(self),
            "mean": _finite(self.mean),
            "standard_error": _finite(self.standard_error),
            "returns": list(map(_finite, self.returns)),
            "agent_returns": {
                str(agent): list(map(_finite, each)) for agent, each in self.agent_returns.items()
            },
            "players": [{str(agent): who for agent, who in each.items()} for each in self.players],
        }

    def __str__(self) -> str:
        count = len(self.returns)
        error = f" ± {self.standard_error:.2f} (standard error)" if count > 1 else ""
        lines = [
            self.checkpoint + ("" if self.iteration is None else f", iteration {self.iteration}"),
            f"task: {task_text(self.task)}",
            f"mean return {self.mean:.2f}{error} over {_episodes(count)}, "
            f"from {min(self.returns):.2f} to {max(self.returns):.2f}",
            f"mean length {np.mean(self.lengths):.1f}",
        ]
        if self.wins is not None and self.losses is not None:
            draws = count - self.wins - self.losses
            lines.append(
                f"against {self.opponent}: won {self.wins}, drew {draws}, lost {self.losses}"
            )
        else:
            by_agent = self.agent_returns.items()
            lines += [f"agent {agent}: mean return {np.mean(r):.2f}" for agent, r in by_agent]
        return "\n".join(map(printable, lines + self._by_policy()))

    def _by_policy(self) -> list[str]:
        """Returns a line for each policy in each seat, where an agent's mean would mix them."""
        seats: dict[tuple[str, str], list[float]] = {}
        for index, lineup in enumerate(self.players):
            for agent, policy_id in lineup.items():
                if policy_id is not None and agent in self.agent_returns:
                    earned = self.agent_returns[agent][index]
                    seats.setdefault((str(policy_id), str(agent)), []).append(earned)
        if self.opponent is None and len(seats) <= len(self.agent_returns):
            return []
        return [
            f"{policy_id} as {agent}: mean return {np.mean(each):.2f} over {_episodes(len(each))}"
            for (policy_id, agent), each in sorted(seats.items())
        ]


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
    """Plays the task that a run was evaluated on with a checkpoint's policies. It needs no cluster.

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
    film = None if video is None else writable(video, "video")
    versions.require(versions.FOR_TOOLS)
    device = check_device(device)
    with rngs_preserved(), contextlib.ExitStack() as stack:
        # A save to this checkpoint waits for the end of this block, and so not for the episodes.
        with opened(path, trusted, config) as saved:
            run = evaluated(saved, config, path if isinstance(path, Algorithm) else None)
            checkpoint, policy_id = run.checkpoint, policy_id or saved.named
            task = env if isinstance(env, Task) else task_of(run, env, env_config, fresh_env)
            recipe = envs.Recipe(task.of.checkpoint, task.env_config, task.of.worker)
            made = stack.enter_context(envs.opened(recipe, task.env, renders=film is not None))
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
            with filming(made, film if index == 0 else None) as show:
                turn = (seed + index) % 2**32
                state.begin_episode()
                played.append(play(wrapping, players, turn, explore, max_steps, show))
            advance()
    shown = described(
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


def described(**task: Any) -> dict[str, Any]:
    """Returns the task as JSON can hold it, and without credentials."""

    def plain(value: Any, depth: int = 0) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.size <= _MOST_SHOWN:
            value = value.tolist()
        if isinstance(value, dict) and depth < _DEEPEST:
            return {str(key): plain(each, depth + 1) for key, each in value.items()}
        if isinstance(value, list | tuple) and len(value) <= _MOST_SHOWN and depth < _DEEPEST:
            return [plain(each, depth + 1) for each in value]
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        return value if isinstance(value, str | int | float | None) else f"<{name_of(value)}>"

    return credentials.without(plain(task))


def task_text(task: dict[str, Any]) -> str:
    settings = [*task.get("env_config", {}).items(), *task.get("state", {}).items()]
    parts = [f"{key}={shortened(json.dumps(value), 60)}" for key, value in settings]
    return ", ".join([str(task.get("env")), *parts])


def cancels_out(evaluation: Evaluation) -> bool:
    """Tells whether the agents' returns had the same sum each time, as in a zero-sum game."""
    by_agent = np.array(list(evaluation.agent_returns.values()))
    if evaluation.opponent is not None or len(by_agent) < 2 or not by_agent.any():
        return False
    noise, sums = 1e-6 * np.abs(by_agent).max(), by_agent.sum(axis=0)
    is_shared_out = np.ptp(sums) <= noise < np.ptp(by_agent, axis=1).max()
    return bool(np.abs(sums).max() <= noise or is_shared_out)


def _episodes(count: int) -> str:
    return f"{count} episode{'s' * (count != 1)}"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def writable(out: str | os.PathLike[str], extra: Literal["video", "plot"]) -> Path:
    """Refuses a file that could not be written, before any episode is played."""
    file, packages = Path(out).expanduser(), _VIDEOS if extra == "video" else _PLOTS
    if file.suffix.lower() not in packages or file.is_dir() or is_uri(os.fspath(out)):
        raise UsageError(f"The {extra} needs a local file that ends in {' or '.join(packages)}.")
    require_extra(extra, packages[file.suffix.lower()], f"The {extra}")
    return file


@contextlib.contextmanager
def filming(env: Env, out: Path | None) -> Iterator[Callable[[], None]]:
    """Gives a function that adds the env's present picture, or does nothing without `out`."""
    if out is None:
        yield lambda: None
        return
    import imageio.v2 as imageio

    env = envs.game_in(env)

    def add_frame() -> None:
        with explained("The env cannot draw itself"):
            frame = env.render()
        if not isinstance(frame, np.ndarray):
            raise UsageError(
                f"A video needs an env whose render() gives an image, and this one gave a "
                f"{type(frame).__name__}. Make it with render_mode='rgb_array'."
            )
        writer.append_data(frame)

    rate = getattr(env, "metadata", {}).get("render_fps") or 30
    options: dict[str, Any] = {"fps": rate, "macro_block_size": 2}
    if out.suffix.lower() == ".gif":
        options = {"duration": max(1000 / rate, _FASTEST_GIF), "loop": 0}
    with (
        drafted(out, f"video{out.suffix.lower()}") as draft,
        imageio.get_writer(draft, mode="I", **options) as writer,
    ):
        yield add_frame
