"""A video of an episode, and a plot of return against steps. Each needs an extra."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rllib_ckpt.api.evaluating import petting_zoo
from rllib_ckpt.api.evaluating.outcome import Evaluation
from rllib_ckpt.errors import UsageError, explained, printable
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.serving.export import drafted, require_extra
from rllib_ckpt.storage.location import is_uri

# By ending, the packages that write such a file.
_VIDEOS = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"]}
_PLOTS = {ending: ["matplotlib"] for ending in (".png", ".svg", ".pdf", ".jpg", ".jpeg")}
_FASTEST_GIF = 20  # milliseconds to a frame. Browsers slow down what is faster.


def writable(out: str | os.PathLike[str], extra: Literal["video", "plot"]) -> Path:
    """Before any episode is played."""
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

    env = petting_zoo.game_in(env)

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
    """A line for each trial, in a band of one standard error."""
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
