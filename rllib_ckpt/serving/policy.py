"""`load_policy`: from a checkpoint to the actions that the env was sent."""

import dataclasses
import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.spaces.space_utils import batch

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.actor import Actor, Details, Tensors
from rllib_ckpt.serving.observations import conform, require_finite, split, split_info
from rllib_ckpt.serving.opening import choose, opened
from rllib_ckpt.serving.stacks import serving_of
from rllib_ckpt.state.devices import Device, check_device
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm

_HOW = "config={...} (--config KEY=VALUE on the command line)"
_OTHERWISE = (
    "With an env that is wrapped as in training, `evaluate` plays it, and `load_policy` and "
    "`export` take wrappers=False (--no-wrappers)."
)


class Policy:
    """A trained policy with all that lies between it and the env. `load_policy` makes one.

    Attributes:
        observation_space: The env's, before any filter or flattening.
        action_space: The env's.
    """

    def __init__(self, actor: Actor) -> None:
        self.observation_space: Space = actor.observation_space
        self.action_space: Space = actor.action_space
        self._actor = actor
        self._under_way: list[bool] = []  # by row

    def act(
        self,
        obs: Any,
        explore: bool = False,
        *,
        reward: float | None = None,
        info: dict[str, Any] | None = None,
        details: bool = False,
    ) -> Any:
        """Returns the action to send to the env, for an observation just as the env gave it.

        Args:
            explore: Whether to sample as in training. By default the action is deterministic.
            reward: The reward that came with `obs`. Only a policy that looks at previous rewards
                needs it, and not for the first observation of an episode.
            info: The info that came with `obs`. Only a policy whose connectors read it needs it.
            details: Whether to return `(action, details)`. That is a dict of numpy values, with
                those that the network has of `probabilities`, `distribution_inputs`, `value` and
                `q_values`.
        """
        rewards, infos = ([each] if each is not None else None for each in (reward, info))
        [action], found = self._step([obs], rewards, infos, explore, details)
        return (action, {name: rows[0] for name, rows in found.items()}) if details else action

    def act_batch(
        self,
        obs: Any,
        explore: bool = False,
        *,
        reward: ArrayLike | None = None,
        info: list[dict[str, Any]] | dict[str, Any] | None = None,
        details: bool = False,
    ) -> Any:
        """Acts in many episodes at once, one per row, and returns what a vector env takes.

        Args:
            obs: What a vector env returns, or a list of single observations.
            reward: One per row.
            info: What a vector env returns, or a list with one dict per row.
            details: Whether to return `(actions, details)`, each detail with one row per episode.
        """
        observations = split(obs)
        infos = split_info(info, len(observations)) if isinstance(info, dict) else info
        actions, found = self._step(observations, reward, infos, explore, details)
        return (batch(actions), found) if details else batch(actions)

    def reset(self, rows: Iterable[int] | Iterable[bool] | None = None) -> None:
        """Starts a new episode: in every row, or in those given by index or by a mask."""
        if rows is None:
            for row in range(len(self._under_way)):
                self._actor.reset(row)
            self._under_way = []
            return
        index = np.asarray(list(rows) if isinstance(rows, Iterable) else [rows])
        if not self._under_way or not index.size:
            return
        try:
            chosen = np.arange(len(self._under_way))[index]
        except IndexError as error:
            raise UsageError(f"The batch has {len(self._under_way)} rows ({error}).") from None
        for row in chosen.tolist():
            self._actor.reset(row)
            self._under_way[row] = False

    def _step(
        self, observations: list[Any], reward: Any, infos: Any, explore: bool, details: bool
    ) -> tuple[list[Any], Details]:
        size, actor = len(observations), self._actor
        if not isinstance(explore, bool | np.bool_):
            raise UsageError(f"explore is {explore!r}, not a bool. Pass a reward as reward=...")
        observations = [conform(obs, self.observation_space) for obs in observations]
        if not actor.has_users_code:
            require_finite(observations)
        if infos is not None and [isinstance(each, dict) for each in infos] != [True] * size:
            raise UsageError(f"info is {infos!r:.60}, not one dict for each observation.")
        if actor.remembers and any(self._under_way) and size != len(self._under_way):
            raise UsageError(
                f"{len(self._under_way)} episodes are under way, and {size} observations were "
                "given. This policy remembers each row's past: call reset() to change their number."
            )
        if reward is None:
            if actor.takes_reward and any(self._under_way):
                raise UsageError(
                    "This policy looks at the previous reward. Pass the one that came with the "
                    "observation as reward=..., or call reset() if an episode begins."
                )
            rewards = [0.0] * size
        elif np.size(reward) == size and np.asarray(reward).dtype.kind in "biuf":
            rewards = np.asarray(reward, float).ravel().tolist()
            if actor.takes_reward and not all(map(math.isfinite, rewards)):
                raise UsageError(f"reward is {reward!r}, but the policy takes finite numbers.")
        else:
            raise UsageError(f"reward is {reward!r}, not one number for each observation.")
        if not isinstance(details, bool | np.bool_):
            raise UsageError(f"details is {details!r}, not a bool.")
        result = actor.step(observations, rewards, bool(explore), bool(details), infos)
        self._under_way = [True] * size
        return result


def load_policy(
    path: CheckpointPath | LiveAlgorithm,
    policy_id: str | None = None,
    device: Device = "cpu",
    trusted: bool = False,
    *,
    agent_id: Hashable = None,
    config: dict[str, Any] | AlgorithmConfig | None = None,
    wrappers: bool | None = None,
) -> Policy:
    """Returns a checkpoint's policy, ready to act. It needs no Ray cluster and no env.

    Args:
        path: A checkpoint of Ray 1.4 or later, a file in one, or a run, trial or experiment
            folder for its newest good checkpoint. Or a live Algorithm, of which the policy is a
            snapshot. Its code is already running, so it needs no `trusted`.
        policy_id: Which policy or module, if there are several.
        device: Where the network runs. Observations and actions are numpy on any.
        trusted: Whether to import and run the code that the checkpoint names. RLlib's own models
            and connectors do not need it.
        agent_id: Whose filter and spaces to use, in a multi-agent run of the new API stack where
            the checkpoint does not tell.
        config: Settings, as a dict or an `AlgorithmConfig`, that take the place of the saved ones.
            Those that the checkpoint does not record, and that actions depend on, are required.
        wrappers: Required if the run had Gymnasium's normalising wrappers. True applies their saved
            statistics, frozen, so that the policy takes raw observations. With False it takes
            what the wrapped env gives.
    """
    versions.require(versions.FOR_TOOLS)
    device = check_device(device)
    with opened(path, trusted, config) as checkpoint:
        policy_id = choose(checkpoint, policy_id)
        actor = build_actor(checkpoint, policy_id, agent_id, device, from_env=False)
    saved = _bearing_on_actions(checkpoint.normalizers(), actor)
    if wrappers is None and saved:  # either guess would be wrong for someone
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
    return Policy(normalized(checkpoint, actor, saved) if wrappers else actor)


def build_actor(
    checkpoint: Checkpoint,
    policy_id: str,
    agent_id: Hashable,
    device: Device,
    from_env: bool = True,
) -> Actor:
    """Returns a policy's network between its connectors, once the probe has proven it.

    `from_env` says that its observations will come straight from an env.
    """
    actor = serving_of(checkpoint).actor(checkpoint, policy_id, agent_id, device, from_env)
    checkpoint.require_settings(_HOW)  # only now, since building shows some of them
    return actor


def normalized(checkpoint: Checkpoint, actor: Actor, saved: list[schema.Normalizer]) -> Actor:
    """Puts the actor behind those of Gymnasium's `saved` normalisers that bear on its actions."""
    if not (found := _bearing_on_actions(saved, actor)):
        return actor
    for each in found:
        later = [*each["outside"]]
        later += [n["wrapper"] for n in found if n is not each and n["of"] == each["of"]]
        if later:
            raise UsageError(
                f"In training, {later[0]} changed the {each['of']} after "
                f"{each['wrapper']}, and a checkpoint does not hold that code. {_OTHERWISE}"
            )
    harmless = checkpoint.config.get("harmless", ())
    if unknown := [n for each in found for n in each.get("unknown", ()) if n not in harmless]:
        raise UsageError(
            f"In training, the code of {', '.join(unknown)} came after {_names(found)}. If it "
            f"leaves observations as they are, pass config={{'harmless': {unknown}}} (--config "
            f"harmless=[...]). {_OTHERWISE}"
        )
    return _NormalizingActor(actor, found)


class _NormalizingActor:
    """Takes what the wrappers were given, and passes on what they gave."""

    def __init__(self, inner: Actor, saved: list[schema.Normalizer]) -> None:
        self.inner, self.network, self.action_space = inner, inner.network, inner.action_space
        self.takes_reward, self.remembers = inner.takes_reward, inner.remembers
        self.acting, self.is_scripted = inner.acting, inner.is_scripted
        self.has_users_code = inner.has_users_code
        self.observation_space: Space = inner.observation_space
        self.observations: _Scaling | None = None
        self.rewards: _Scaling | None = None
        for each in saved:
            mean = np.asarray(each["mean"])
            scale = np.asarray(np.sqrt(each["variance"] + each["epsilon"]))
            if each["of"] == "reward":  # `NormalizeReward` scales, and does not shift
                self.rewards = _Scaling(np.zeros_like(mean), scale, each.get("clip"))
                continue
            self.observations = _Scaling(mean, scale, each.get("clip"))
            if "space" in each:
                low, high = each["space"]
                self.observation_space = spaces.Box(low, high, dtype=low.dtype)
            else:
                self.observation_space = spaces.Box(-np.inf, np.inf, mean.shape, np.float64)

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

    def trace(self, obs: Any, memory: ops.Memory, details: bool) -> tuple[Any, Tensors]:
        if self.observations:
            obs = self.observations.trace(obs)
        if self.rewards:
            memory.scale_reward = self.rewards.trace
        return self.inner.trace(obs, memory, details)

    def reset(self, row: int) -> None:
        self.inner.reset(row)

    def critic(self) -> Any:
        return self.inner.critic()


@dataclasses.dataclass(frozen=True)
class _Scaling:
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


def _bearing_on_actions(saved: list[schema.Normalizer], actor: Actor) -> list[schema.Normalizer]:
    return [each for each in saved if each["of"] == "observation" or actor.takes_reward]


def _names(normalizers: list[schema.Normalizer]) -> str:
    return " and ".join(dict.fromkeys(each["wrapper"] for each in normalizers))
