"""Building a checkpoint's actor, behind the normalising wrappers that it had in training."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import name_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.normalizers import bearing_on_actions
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.actor import Actor, Details, Tensors
from rllib_ckpt.serving.opening import choose, opened
from rllib_ckpt.serving.stacks import serving_of
from rllib_ckpt.state.devices import Device, check_device

_HOW = "config={...} (--config KEY=VALUE on the command line)"
_OTHERWISE = (
    "With an env that is wrapped as in training, `evaluate` plays it, and `load_policy` and "
    "`export` take wrappers=False (--no-wrappers)."
)
_PROVENANCE = "saved_at", "git", "resumed_from", "warm_started_from", "metadata"


class Loaded(NamedTuple):
    checkpoint: Checkpoint  # whose files are closed
    actor: Actor
    source: dict[str, Any]


def load(
    path: Any,
    trusted: bool,
    device: Device = "cpu",
    *,
    policy_id: str | None,
    agent_id: Hashable,
    config: Any,
    wrappers: bool | None,
) -> Loaded:
    """Does the work of `load_policy` for a checkpoint or a live Algorithm."""
    versions.require(versions.FOR_TOOLS)
    device = check_device(device)
    with opened(path, trusted, config) as checkpoint:
        policy_id = choose(checkpoint, policy_id)
        actor = build_actor(checkpoint, policy_id, agent_id, device, from_env=False)
    saved = bearing_on_actions(checkpoint.normalizers(), actor.takes_reward)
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
    actor = normalized(checkpoint, actor, saved) if wrappers else actor
    return Loaded(checkpoint, actor, {"policy_id": policy_id, **source_of(checkpoint)})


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
    if not (found := bearing_on_actions(saved, actor.takes_reward)):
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
        self.has_users_code, self.agent_id = inner.has_users_code, inner.agent_id
        self.digest, self.acts_by_row = f"{inner.digest} normalizing", inner.acts_by_row
        self.reset, self.critic = inner.reset, inner.critic
        self.get_episode, self.set_episodes = inner.get_episode, inner.set_episodes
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


@dataclasses.dataclass(frozen=True)
class _Scaling:
    shift: np.ndarray
    scale: np.ndarray
    clip: tuple[np.ndarray, np.ndarray] | None

    def apply(self, value: Any) -> np.ndarray:
        scaled = (value - self.shift) / self.scale
        return scaled if self.clip is None else np.clip(scaled, *self.clip)

    def trace(self, value: torch.Tensor) -> torch.Tensor:
        scaled = ops.centred(value, self.shift) / torch.tensor(self.scale)
        if self.clip is not None:
            low, high = (torch.tensor(bound).to(scaled.dtype) for bound in self.clip)
            scaled = torch.minimum(torch.maximum(scaled, low), high)
        return scaled.float()


def _names(normalizers: list[schema.Normalizer]) -> str:
    return " and ".join(dict.fromkeys(each["wrapper"] for each in normalizers))


def source_of(checkpoint: Checkpoint) -> dict[str, Any]:
    facts, env = checkpoint.folder.source.facts, checkpoint.config.get("env")
    return {
        "path": str(checkpoint.folder.source),
        "algorithm": checkpoint.algorithm,
        "env": env if isinstance(env, str | None) else name_of(env),
        "iteration": checkpoint.iteration,
        "steps": facts.get("steps", checkpoint.counters.get("num_env_steps_sampled")),
        **{key: facts.get(key) for key in _PROVENANCE},
        "versions": facts.get("versions", {"ray": checkpoint.ray_version}),
    }
