"""`evaluate`, the public face of this package."""

import contextlib
import os
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rllib_ckpt.api.evaluating import envs, pictures
from rllib_ckpt.api.evaluating import episodes as playing
from rllib_ckpt.api.evaluating.outcome import Evaluation
from rllib_ckpt.api.evaluating.players import Players
from rllib_ckpt.api.evaluating.wrapping import Wrapping
from rllib_ckpt.errors import printable, whole_number
from rllib_ckpt.reading import eras, newest
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.serving.policy import warn_of_assumptions
from rllib_ckpt.state.devices import Device, check_device
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.location import CheckpointPath
from rllib_ckpt.storage.names import is_rllib_file, is_segment


def evaluate(
    path: CheckpointPath,
    env: envs.EnvChoice | None = None,
    episodes: int = 10,
    seed: int = 0,
    explore: bool = False,
    video: str | os.PathLike[str] | None = None,
    *,
    policy_id: str | None = None,
    max_steps: int | None = None,
    device: Device = "cpu",
    trusted: bool = False,
) -> Evaluation:
    """Play episodes with a checkpoint's policies, as `load_policy` gives them. It needs no cluster.

    Args:
        env: A Gymnasium id, an import path, an env, or a class or function that makes one. By
            default it is the checkpoint's, which must be a plain Gymnasium id unless `trusted`.
        seed: Episode `i` is played with the seed `seed + i`.
        explore: Whether to sample actions as in training.
        video: A .gif or .mp4 file to write the first episode to.
        policy_id: The one policy that plays, for every agent.
        max_steps: Where to cut an episode short.
        trusted: Whether to import and run the code that the checkpoint names.
    """
    episodes = whole_number("episodes", episodes, least=1)
    seed = whole_number("seed", seed, least=0)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, least=1)
    film = None if video is None else pictures.video_file(video)
    names.require(names.FOR_TOOLS)
    device = check_device(device)
    with rngs_preserved(), contextlib.ExitStack() as stack:
        # A save to this checkpoint waits for the end of this block, and so not for the episodes.
        with newest.opened(path, buffers=False) as source:
            checkpoint = eras.read(source, trusted=trusted, optimizers=False)
            made = stack.enter_context(envs.opened(checkpoint, env, renders=film is not None))
            wrapping = Wrapping(checkpoint, made)
            players = Players(checkpoint, wrapping, policy_id, device)
            if envs.is_multi_agent(made):
                _read_ahead(checkpoint)
            else:
                players.of(None)
        advance = stack.enter_context(_progress(source.origin.name, episodes))
        played = []
        for index in range(episodes):
            with contextlib.ExitStack() as filming:
                show: Callable[[], None] = _nothing
                if film and index == 0:
                    show = filming.enter_context(pictures.filming(made, film))
                turn = (seed + index) % 2**32
                played.append(playing.play(wrapping, players, turn, explore, max_steps, show))
            advance()
    warn_of_assumptions(checkpoint)
    agents = dict.fromkeys(a for episode in played for a in episode.returns if a is not None)
    return Evaluation(
        checkpoint=str(source),
        iteration=checkpoint.iteration,
        steps=source.facts.get("steps", checkpoint.counters.get("num_env_steps_sampled")),
        returns=[float(sum(episode.returns.values())) for episode in played],
        lengths=[episode.length for episode in played],
        agent_returns={a: [episode.returns.get(a, 0.0) for episode in played] for a in agents},
    )


def _read_ahead(checkpoint: Checkpoint) -> None:
    """An agent's policy is built when it first acts, and by then the files may be pruned."""
    folder = checkpoint.folder
    for name in folder.names:
        is_unused = is_segment(name) or name.endswith(("replay_buffer.pkl", ".is_checkpoint"))
        if is_rllib_file(name) and not is_unused:
            folder[name]


@contextlib.contextmanager
def _progress(title: str, episodes: int) -> Iterator[Callable[[], None]]:
    """On a terminal only, and on stderr, so that what is printed can be piped."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), "episodes", TimeElapsedColumn()
    options = {"transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **options) as progress:  # type: ignore[arg-type]
        bar = progress.add_task(printable(title), total=episodes)
        yield lambda: progress.advance(bar)


def _nothing() -> None:
    return None
