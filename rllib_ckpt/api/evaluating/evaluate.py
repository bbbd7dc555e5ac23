"""`evaluate`, the public face of this package."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rllib_ckpt.api.evaluating import envs, opponents, outcome
from rllib_ckpt.api.evaluating.episodes import Episode, Players, play
from rllib_ckpt.api.evaluating.outcome import Evaluation, cancels_out
from rllib_ckpt.api.evaluating.wrapping import Wrapping
from rllib_ckpt.errors import printable, whole_number
from rllib_ckpt.reading import eras, newest
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.state.devices import Device, check_device
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.location import CheckpointPath


def evaluate(
    path: CheckpointPath,
    env: envs.EnvChoice | None = None,
    episodes: int = 10,
    seed: int = 0,
    explore: bool = False,
    video: str | os.PathLike[str] | None = None,
    *,
    policy_id: str | None = None,
    opponent: opponents.OpponentChoice | None = None,
    max_steps: int | None = None,
    device: Device = "cpu",
    trusted: bool = False,
) -> Evaluation:
    """Play episodes with a checkpoint's policies, as `load_policy` gives them. It needs no cluster.

    Args:
        env: A Gymnasium id, an import path, an env, a PettingZoo game, or a class or function that
            makes one. By default it is the checkpoint's, which must be a plain Gymnasium id unless
            `trusted`.
        seed: Episode `i` is played with the seed `seed + i`.
        explore: Whether to sample actions as in training.
        video: A .gif or .mp4 file to write the first episode to.
        policy_id: The one policy that plays, for every agent that the opponent does not play.
        opponent: Who plays the other side: "random", one of the checkpoint's policies, another
            checkpoint as `PATH` or `PATH:ID`, a loaded policy, or a function from an observation
            to an action. The policy takes its sides in turn, and only its returns count.
        max_steps: Where to cut an episode short.
        trusted: Whether to import and run the code that the checkpoint names.
    """
    episodes = whole_number("episodes", episodes, least=1)
    seed = whole_number("seed", seed, least=0)
    if max_steps is not None:
        max_steps = whole_number("max_steps", max_steps, least=1)
    film = None if video is None else outcome.writable(video, "video")
    names.require(names.FOR_TOOLS)
    device = check_device(device)
    with rngs_preserved(), contextlib.ExitStack() as stack:
        # A save to this checkpoint waits for the end of this block, and so not for the episodes.
        with newest.opened(path, buffers=False) as source:
            checkpoint = eras.read(source, trusted=trusted, optimizers=False)
            made = stack.enter_context(envs.opened(checkpoint, env, renders=film is not None))
            wrapping = Wrapping(checkpoint, made)
            rival = None if opponent is None else opponents.find(opponent, checkpoint, policy_id)
            players = Players(checkpoint, wrapping, policy_id, device, rival)
            if envs.multi_agent_layer(made) is not None:
                opponents.read_ahead(checkpoint)
            else:
                players.of(None)
        advance = stack.enter_context(_progress(source.origin.name, episodes))
        played = []
        for index in range(episodes):
            with outcome.filming(made, film if index == 0 else None) as show:
                turn = (seed + index) % 2**32
                played.append(play(wrapping, players, turn, explore, max_steps, show))
            advance()
    evaluation = _summed_up(checkpoint, played, rival)
    _warn_if_uninformative(evaluation, played, explore)
    return evaluation


def _summed_up(
    checkpoint: Checkpoint, played: list[Episode], opponent: opponents.Opponent | None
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
    """On a terminal only, and on stderr, so that what is printed can be piped."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), "episodes", TimeElapsedColumn()
    options = {"transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **options) as progress:  # type: ignore[arg-type]
        bar = progress.add_task(printable(title), total=episodes)
        yield lambda: progress.advance(bar)
