"""Saved statistics of observations, frozen: RLlib's MeanStdFilter, and Gymnasium's wrappers.

The filter is not made by its own `from_state`, which unpickles what the file holds.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.utils.filter import MeanStdFilter, RunningStat
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases.view import Checkpoint, Filter, Stats
from rllib_ckpt.serving.actor import Actor, Details

_OTHERWISE = (
    "With an env that is wrapped as in training, `evaluate` plays it, and `load_policy` and "
    "`export` take wrappers=False (--no-wrappers)."
)


def frozen_filter(saved: Filter | None, space: Space) -> MeanStdFilter:
    """The filter for observations of `space`. Call it with `update=False`."""
    if saved is None:
        raise ValueError("the statistics of its MeanStdFilter are not in the checkpoint")
    structure = get_base_struct_from_space(space)
    result = MeanStdFilter((), saved.demean, saved.destd, saved.clip)
    result.shape = tree.map_structure(_shape, structure)
    stats = map(_running, saved.stats, tree.flatten(result.shape))
    result.running_stats = result.buffer = tree.unflatten_as(structure, list(stats))
    result.no_preprocessor = not isinstance(result.shape, np.ndarray)  # nested, or skipped
    return result


def connector_filter(state: dict[str, Any]) -> Filter:
    """From one agent's part of the state of the new stack's connector."""
    stats = [Stats.read(each) for each in state["running_stats"]]
    return Filter(state["de_mean_to_zero"], state["de_std_to_one"], state["clip_by_value"], stats)


def _shape(space: Space) -> np.ndarray | None:
    is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return None if is_index else np.array(space.shape, int)


def _running(saved: Stats, shape: np.ndarray | None) -> RunningStat:
    if shape is not None and saved.mean.shape != tuple(shape):
        raise ValueError(f"its filter has shape {saved.mean.shape}, not {tuple(shape.tolist())}")
    stats = RunningStat(saved.mean.shape)
    stats.num_pushes, stats.mean_array = saved.count, saved.mean
    stats.sum_sq_diff_array = saved.sum_of_squares
    return stats


@dataclasses.dataclass(frozen=True)
class Scaling:
    shift: np.ndarray
    scale: np.ndarray
    clip: tuple[np.ndarray, np.ndarray] | None

    def apply(self, value: Any) -> np.ndarray:
        scaled = (value - self.shift) / self.scale
        return scaled if self.clip is None else np.clip(scaled, *self.clip)

    def trace(self, value: torch.Tensor) -> torch.Tensor:
        scaled = (value - torch.tensor(self.shift)) / torch.tensor(self.scale)
        if self.clip is not None:
            low, high = (torch.tensor(bound).to(scaled.dtype) for bound in self.clip)
            scaled = torch.minimum(torch.maximum(scaled, low), high)
        return scaled.float()


class NormalizingActor:
    """Takes what the wrappers were given, and passes on what they gave."""

    def __init__(self, inner: Actor, saved: list[schema.Normalizer]) -> None:
        self.inner, self.network, self.action_space = inner, inner.network, inner.action_space
        self.takes_reward, self.remembers = inner.takes_reward, inner.remembers
        self.has_users_code = inner.has_users_code
        self.observation_space: Space = inner.observation_space
        self.observations: Scaling | None = None
        self.rewards: Scaling | None = None
        for each in saved:
            _require_last(each, saved)
            # `NormalizeReward` scales, and does not shift.
            shift = each["mean"] if each["of"] == "observation" else np.zeros_like(each["mean"])
            scale = np.sqrt(each["variance"] + each["epsilon"])
            scaling = Scaling(np.asarray(shift), np.asarray(scale), each.get("clip"))
            if each["of"] == "reward":
                self.rewards = scaling
            else:
                self.observations, self.observation_space = scaling, _raw_space(each)

    def step(
        self,
        observations: list[Any],
        rewards: list[float],
        explore: bool,
        details: bool = False,
        infos: list[Any] | None = None,
    ) -> tuple[list[Any], Details]:
        if self.observations:
            observations = [self.observations.apply(obs).astype(np.float32) for obs in observations]
        if self.rewards:
            rewards = [float(self.rewards.apply(reward)) for reward in rewards]
        return self.inner.step(observations, rewards, explore, details, infos)

    def reset(self, row: int) -> None:
        self.inner.reset(row)


def are_applied(
    checkpoint: Checkpoint, saved: list[schema.Normalizer], wrappers: bool | None
) -> bool:
    """Whether the policy is to apply them. Either guess would be silently wrong for someone."""
    if wrappers is None and saved:
        inside = ", ".join(name for each in saved for name in each["inside"])
        raise UsageError(
            f"{checkpoint.folder} was trained with {_names(saved)}. Pass wrappers=True "
            f"(--wrappers) to apply the saved statistics to what {inside or 'the bare env'} gives, "
            "or wrappers=False (--no-wrappers) if your observations are normalised already."
        )
    if wrappers and not saved and not checkpoint.extras:
        raise UsageError(
            f"{checkpoint.folder} was saved by stock RLlib, and so holds no statistics of env "
            "wrappers. Leave out `wrappers`, and wrap the env as it was wrapped in training."
        )
    return bool(wrappers)


def normalized(checkpoint: Checkpoint, actor: Actor, saved: list[schema.Normalizer]) -> Actor:
    """Behind those of the `saved` normalisers that bear on its actions."""
    if not (found := bearing_on_actions(saved, actor)):
        return actor
    actor, harmless = NormalizingActor(actor, found), checkpoint.config.get("harmless", ())
    if unknown := [n for each in found for n in each.get("unknown", ()) if n not in harmless]:
        raise UsageError(
            f"In training, the code of {', '.join(unknown)} came after {_names(found)}. If it "
            f"leaves observations as they are, pass config={{'harmless': {unknown}}} (--config "
            f"harmless=[...]). {_OTHERWISE}"
        )
    return actor


def _names(normalizers: list[schema.Normalizer]) -> str:
    return " and ".join(dict.fromkeys(each["wrapper"] for each in normalizers))


def pooled_normalizers(checkpoint: Checkpoint) -> list[schema.Normalizer]:
    """With the statistics of all the envs that trained."""
    runners = sampling_runners(checkpoint)
    return pooled([env for runner in runners for env in runner.get("normalizers", ()) if env])


def bearing_on_actions(saved: list[schema.Normalizer], actor: Actor) -> list[schema.Normalizer]:
    return [each for each in saved if each["of"] == "observation" or actor.takes_reward]


def sampling_runners(checkpoint: Checkpoint) -> list[schema.Runner]:
    runners = checkpoint.extras["runners"].get("train", {}) if checkpoint.extras else {}
    return [each for index, each in runners.items() if index] or list(runners.values())


def pooled(of_envs: list[list[schema.Normalizer]]) -> list[schema.Normalizer]:
    """As if one env had seen what all have."""
    return [_as_one(list(alike)) for alike in zip(*of_envs, strict=False)]


def _as_one(alike: list[schema.Normalizer]) -> schema.Normalizer:
    if len(alike) == 1:
        return alike[0]
    counts = [each["count"] for each in alike]
    mean = np.average([each["mean"] for each in alike], axis=0, weights=counts)
    squares = [each["variance"] + (each["mean"] - mean) ** 2 for each in alike]
    variance = np.average(squares, axis=0, weights=counts)
    return {**alike[0], "mean": mean, "variance": variance, "count": sum(counts)}


def _require_last(normalizer: schema.Normalizer, saved: list[schema.Normalizer]) -> None:
    later = [*normalizer["outside"]]
    later += [n["wrapper"] for n in saved if n is not normalizer and n["of"] == normalizer["of"]]
    if later:
        raise UsageError(
            f"In training, {later[0]} changed the {normalizer['of']} after "
            f"{normalizer['wrapper']}, and a checkpoint does not hold that code. {_OTHERWISE}"
        )


def _raw_space(normalizer: schema.Normalizer) -> spaces.Box:
    if "space" not in normalizer:
        return spaces.Box(-np.inf, np.inf, np.shape(normalizer["mean"]), np.float64)
    low, high = normalizer["space"]
    return spaces.Box(low, high, dtype=low.dtype)
