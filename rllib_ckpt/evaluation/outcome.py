"""What `evaluate` gives: its figures, a video of an episode, and a plot of return against steps."""

import contextlib
import dataclasses
import json
import math
import os
import posixpath
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rllib_ckpt import credentials
from rllib_ckpt.errors import UsageError, explained, printable, shortened
from rllib_ckpt.evaluation import envs
from rllib_ckpt.reading.files.records import name_of
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.serving.export.exporting import drafted, require_extra
from rllib_ckpt.storage.location import is_uri

# By ending, the packages that write such a file.
_VIDEOS = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"]}
_PLOTS = {ending: ["matplotlib"] for ending in (".png", ".svg", ".pdf", ".jpg", ".jpeg")}
_MOST_SHOWN, _DEEPEST = 100, 10  # of a value in a task
_FASTEST_GIF = 20  # milliseconds to a frame. Browsers slow down what is faster.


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


def plot(evaluations: list[Evaluation], out: Path) -> None:
    """Draws a line for each trial, in a band of one standard error."""
    from matplotlib.figure import Figure

    has_steps = all(each.steps is not None for each in evaluations)
    trials: dict[str, list[tuple[float, float, float]]] = {}
    for each in evaluations:
        position = each.steps if has_steps else each.iteration
        point = position or 0, each.mean, each.standard_error
        trials.setdefault(posixpath.dirname(each.checkpoint), []).append(point)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for trial, points in trials.items():
        x, mean, error = np.array(sorted(points)).T
        label = printable(posixpath.basename(trial)).replace("$", r"\$")
        axes.plot(x, mean, marker="o", label=label)
        axes.fill_between(x, mean - error, mean + error, alpha=0.2)
    axes.set_xlabel("env steps" if has_steps else "iteration")
    axes.set_ylabel(f"mean return of {len(evaluations[0].returns)} episodes")
    axes.grid(alpha=0.3)
    if len(trials) > 1:
        axes.legend(fontsize="small")
    with drafted(out, f"plot{out.suffix.lower()}") as draft:
        figure.savefig(draft, dpi=150)
