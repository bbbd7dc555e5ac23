"""`evaluate`, and what it gives: its figures and a video."""

import contextlib
import dataclasses
import json
import math
import os
import posixpath
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rllib_ckpt import credentials
from rllib_ckpt.errors import (
    UsageError,
    explained,
    printable,
    require_extra,
    shortened,
    whole_number,
)
from rllib_ckpt.evaluation import atari, envs
from rllib_ckpt.evaluation.episodes import Episode, Request, Stage, play
from rllib_ckpt.evaluation.players import OpponentChoice
from rllib_ckpt.evaluation.side_by_side import play_together
from rllib_ckpt.reading.files.records import name_of
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.serving.exported import is_export
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm, drafted, is_uri

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    from rllib_ckpt.evaluation.task import Task
    from rllib_ckpt.state.devices import Device

# By ending, the packages that write such a file.
_VIDEOS = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"]}
_PLOTS = {ending: ["matplotlib"] for ending in (".png", ".svg", ".pdf", ".jpg", ".jpeg")}
_MOST_SHOWN, _DEEPEST = 100, 10  # of a value in a task
_FASTEST_GIF = 20  # milliseconds to a frame. Browsers slow down what is faster.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The episodes that one checkpoint has played.

    Attributes:
        checkpoint: Its path.
        iteration, steps: How far it was trained, in iterations and env steps, if that is known.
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
        shifted = np.subtract(self.returns, self.returns[0])  # so that equal returns give exactly 0
        return float(np.std(shifted, ddof=1) / math.sqrt(len(self.returns)))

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
    env: "envs.EnvChoice | Task | None" = None,
    episodes: int = 10,
    seed: int = 0,
    explore: bool = False,
    video: str | os.PathLike[str] | None = None,
    *,
    env_config: Mapping[str, Any] | None = None,
    fresh_env: bool = False,
    config: "dict[str, Any] | AlgorithmConfig | None" = None,
    policy_id: str | None = None,
    opponent: OpponentChoice | None = None,
    side: Iterable[Hashable] | None = None,
    max_steps: int | None = None,
    device: "Device" = "cpu",
    trusted: bool = False,
) -> Evaluation:
    """Plays the task that a run was evaluated on with a checkpoint's policies. It needs no cluster.

    The task is made in these steps, of which a later one overrides an earlier one:

    1. The run's `env` and `env_config`.
    2. Those of its `evaluation_config`. The two `env_config`s are merged at every depth.
    3. What a curriculum has changed in the first evaluation runner's `env_config` and env. Without
       such runners, those of training count, unless step 2 gives another env or value.
    4. The arguments `env` and `env_config`.

    The evaluation's mapping function, connectors, action scaling, exploration and model settings
    apply too. A setting that only an Algorithm can apply, such as its own `rl_module_spec`, is an
    error. Neither callbacks nor a custom evaluation function run. With several agents, the run's
    mapping function assigns the policies if it is `trusted`, and else the record of who played whom
    does. Of an exported file's `evaluation_config`, only `env` and `env_config` count.

    Args:
        path: A checkpoint, a run's folder for its newest good one, a live Algorithm, or an onnx
            or pt2 file of `export`.
        env: A Gymnasium id, an import path, an env, a PettingZoo game, or a class or function that
            makes one. By default it is the checkpoint's, which must be a plain Gymnasium id unless
            `trusted`. It may also be `module:Id` for an id that a module registers, or a name that
            this process has given to `register_env`, which wins over Gymnasium's id. An env that
            you have built does not get the run's state. One with several agents must be a
            `MultiAgentEnv` or PettingZoo's.
        episodes: How many to play. Up to 32 of Gymnasium's classic control or toy text envs run as
            one batch, which can change a network's last digits. With 1 the bits are those of `act`.
        seed: Episode `i` is played with the seed `seed + i`, for the env and the policy. The global
            random generators are put back afterwards.
        explore: Whether to sample actions as in training. The run's own `explore` is not read.
        video: A .gif or .mp4 file to write the first episode to. It needs the `video` extra, and
            the packages with which the env draws, such as pygame.
        env_config: Changes to the one that the run's evaluation had. An attribute of the env that
            they change, or that is named after one of their keys, keeps the new value.
        fresh_env: Whether to play the env and the user's wrappers as they are built, without the
            attributes that they had in the run. Otherwise a wrapper of observations or actions
            starts each episode with those, and the env and other wrappers start the first one so.
        config: Settings that take the place of the saved ones, as in `load_policy`.
            `{"evaluation_config": None}` plays the task of training, and `{"env_config": None}`
            leaves out the saved `env_config`.
        policy_id: The one policy that plays, for every agent that the opponent does not play.
            Against an opponent it is by default the only one that the run trains.
        opponent: Who plays the other side: "random", one of the checkpoint's policies, another
            checkpoint as `PATH` or `PATH:ID`, an exported file, a loaded policy, or a function from
            an observation to an action. The policy takes its sides in turn, and only its returns
            count. Random moves are legal ones if the observation is a dict with a mask.
        side: The agents that the policy plays against the opponent, if not those that it had.
        max_steps: Where to cut an episode short. An env without a time limit needs it.
        device: Where the networks run.
        trusted: Whether to import and run the code that the checkpoint names.

    Returns:
        The `mean`, its `standard_error`, the `returns` and more, which `help(result)` explains.

    Warns:
        UserWarning: The returns are right but tell little, as the agents' cancel out, or as the
            same game was played each time.
    """
    episodes = whole_number("episodes", episodes, least=1)
    seed = whole_number("seed", seed, least=0)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, least=1)
    if side is not None and opponent is None:
        raise UsageError("side (--side) needs an opponent (--opponent) to play the other agents.")
    film = None if video is None else writable(video, "video")
    if not isinstance(env_config, Mapping | None):
        raise UsageError(f"env_config must be a dict, not {env_config!r}.")
    # Only that of a checkpoint imports ray and torch.
    if is_export(path):
        from rllib_ckpt.evaluation.of_file import staged
    else:
        from rllib_ckpt.evaluation.of_checkpoint import staged
    task = env, dict(env_config or {}), fresh_env, opponent, side
    asked = Request(*task, config, policy_id, device, trusted, renders=film is not None)
    with rngs_preserved(), staged(path, asked) as stage:
        atari.end_game(stage.env)
        players, seeds = stage.players, [(seed + index) % 2**32 for index in range(episodes)]

        def alone(index: int) -> Episode:
            with filming(stage.env, film if index == 0 else None) as show:
                stage.begin_episode()
                return play(players.wrapping, players, seeds[index], explore, max_steps, show)

        with _progress(posixpath.basename(stage.source["path"]), episodes) as advance:
            played = [] if explore else play_together(stage, seeds, max_steps, advance)
            if played and film:  # once more, so that a video does not change the figures
                alone(0)
            for index in range(len(played), episodes):
                played.append(alone(index))
                advance()
    evaluation = _summed_up(stage, played)
    _warn_if_uninformative(evaluation, played, explore)
    return evaluation


def _summed_up(stage: Stage, played: list[Episode]) -> Evaluation:
    source, opponent = stage.source, stage.players.opponent
    agents = dict.fromkeys(a for episode in played for a in episode.returns if a is not None)
    leads = [episode.lead for episode in played]
    return Evaluation(
        checkpoint=source["path"],
        iteration=source["iteration"],
        steps=source["steps"],
        returns=[episode.total for episode in played],
        lengths=[episode.length for episode in played],
        agent_returns={a: [episode.returns.get(a, 0.0) for episode in played] for a in agents},
        players=[episode.lineup for episode in played] if agents else [],
        opponent=opponent.name if opponent else None,
        wins=sum(lead > 0 for lead in leads) if opponent else None,
        losses=sum(lead < 0 for lead in leads) if opponent else None,
        task=described(**stage.task),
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
