"""Playing an exported file and its policy side by side, and the observations to do that on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tree
from gymnasium import Space, spaces

from rllib_ckpt.serving.actor import Actor
from rllib_ckpt.serving.exported import FileActor, largest_gap
from rllib_ckpt.serving.observations import leaves, stacked
from rllib_ckpt.serving.stacks import latents
from rllib_ckpt.state.rng import rngs_preserved

ROWS, _STEPS = 32, 8
_UNLIKE = "The export does not act like load_policy, so it was not written."
_ADVICE = (
    "Check that the weights are finite, and that the model draws no random numbers and needs no "
    "float64."
)


class Observed(NamedTuple):
    steps: list[Any]  # single observations, each episode's in order
    origin: str  # "given", "the env's", "the checkpoint's" or "invented"

    def __str__(self) -> str:
        kind = "invented" if self.origin == "invented" else "real"
        return f"{len(self.steps)} {kind} observations" + f" ({self.origin})" * (kind == "real")

    def batches(self, rows: int, least: int) -> Iterator[list[Any]]:
        """Yields at least so many batches. With all of `ROWS`, each observation is in one."""
        stride = -(-len(self.steps) // ROWS)
        for t in range(max(least, stride)):
            yield [self.steps[(row * stride + t) % len(self.steps)] for row in range(rows)]


def invented(space: Space, count: int = ROWS * _STEPS) -> Observed:
    rng, parts = np.random.default_rng(0), leaves(space)
    batch = tree.map_structure(lambda part: _sample(part, count, rng), parts)
    rows = zip(*tree.flatten(batch), strict=True)
    return Observed([tree.unflatten_as(parts, row) for row in rows], "invented")


def prove(actor: Actor, file: FileActor, observed: Observed) -> float:
    """Plays episodes on the file and on RLlib's own connectors. Returns the largest gap."""
    rng, worst = np.random.default_rng(1), 0.0
    names = [each["name"] for each in file.about["outputs"]]
    # Long enough for the deepest history to fill, and then to shift.
    shapes = [each["shape"] for each in file.about["inputs"] if "state_in" in each["role"]]
    depth = min(max((shape[1] for shape in shapes if len(shape) > 2), default=0), 100)
    details = file.about["details"] is not None
    for rows in (1, ROWS):
        for row in range(ROWS):
            actor.reset(row)
            file.reset(row)
        for t, batch in enumerate(observed.batches(rows, _STEPS + depth)):
            rewards, outputs = list(rng.normal(0, 2, rows).astype(np.float32)), []
            for each in (actor, file):
                with rngs_preserved(t), latents.drawn_from(actor.acting):
                    actions, found = each.step(
                        tree.map_structure(np.copy, batch), rewards, False, details
                    )
                columns = tree.flatten(stacked(actions))
                outputs.append(dict(zip(names, columns, strict=False)) | found)
            for name in outputs[0] | outputs[1]:
                failure = f"{_UNLIKE} On {observed}, {name} at step {t}"
                expected, got = (each.get(name, np.empty(0)) for each in outputs)
                worst = max(worst, largest_gap(expected, got, failure, _ADVICE))
    return worst


def _sample(space: Space, rows: int, rng: np.random.Generator) -> np.ndarray:
    shape = (rows, *(space.shape or ()))
    if isinstance(space, spaces.Box):
        # Envs write "unbounded" as the largest float too, where no network is of any use.
        low, high = (bound.astype(float) for bound in (space.low, space.high))
        bounded = (np.abs(low) < 1e6) & (np.abs(high) < 1e6)
        inside = rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
        values = np.where(bounded, inside, rng.normal(size=shape).clip(low, high))
        return (values if np.issubdtype(space.dtype, np.floating) else values.round()).astype(
            space.dtype
        )
    sizes = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
    values = rng.integers(space.n if sizes is None else sizes, size=shape)  # type: ignore[attr-defined]
    return (values + getattr(space, "start", 0)).astype(space.dtype)
