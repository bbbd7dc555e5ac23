"""`load_policy`: from a checkpoint to the actions that the env was sent."""

import contextlib
import math
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.utils.spaces.space_utils import batch

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import eras, settings
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.serving import live
from rllib_ckpt.serving.actor import Actor, Details
from rllib_ckpt.serving.networks import choose
from rllib_ckpt.serving.new_stack import NewStackActor
from rllib_ckpt.serving.normalizing import (
    are_applied,
    bearing_on_actions,
    normalized,
    pooled_normalizers,
)
from rllib_ckpt.serving.observations import conform, require_finite, split, split_info
from rllib_ckpt.serving.old_stack import OldStackActor
from rllib_ckpt.state.devices import Device, check_device
from rllib_ckpt.storage import finding
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm, locate
from rllib_ckpt.storage.names import ALGORITHM, LEARNER

_HOW = "config={...} (--config KEY=VALUE on the command line)"
_OWN_SETTINGS = "policy_class", "key_order", "harmless", "accept_changed_outputs"
_PART = re.compile(rf"({LEARNER}/rl_module|policies)(/(?P<id>[^/]+))?")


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
        """The action to send to the env, for an observation just as the env gave it.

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
        """`act` for many episodes at once, one per row, with the actions that a vector env takes.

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
        """Start a new episode: in every row, or in those given by index or by a mask."""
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
    """A checkpoint's policy, ready to act. It needs no Ray cluster and no env.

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
    names.require(names.FOR_TOOLS)
    device = check_device(device)
    with opened(path, trusted, config) as checkpoint:
        policy_id = choose(checkpoint, policy_id)
        actor = build_actor(checkpoint, policy_id, agent_id, device, from_env=False)
    saved = pooled_normalizers(checkpoint)
    if isinstance(path, Algorithm) and not checkpoint.extras:  # whose snapshot holds none
        saved = live.normalizers_of(path)
    saved = bearing_on_actions(saved, actor)
    if not are_applied(checkpoint, saved, wrappers):
        return Policy(actor)
    return Policy(normalized(checkpoint, actor, saved))


@contextlib.contextmanager
def opened(
    path: CheckpointPath | Algorithm,
    trusted: bool = False,
    config: dict[str, Any] | AlgorithmConfig | None = None,
) -> Iterator[Checkpoint]:
    """What `load_policy` reads. A policy's own folder brings the checkpoint around it."""
    with contextlib.ExitStack() as stack:
        if isinstance(path, Algorithm):
            checkpoint = stack.enter_context(live.viewed(path, config=config))
        else:
            path, named = _whole_and_part(path)
            source = stack.enter_context(newest.opened(path, buffers=False))
            checkpoint = eras.read(source, trusted=trusted, config=config, optimizers=False)
            checkpoint.named = named
        given = settings.modernise(config)
        _check_settings(checkpoint, given)
        if checkpoint.stack == "new" and (model := fields_of(given.get("_model_config"))):
            for module in checkpoint.modules.values():
                module.kwargs["model_config"] = fields_of(module.kwargs.get("model_config")) | model
        yield checkpoint


def build_actor(
    checkpoint: Checkpoint,
    policy_id: str,
    agent_id: Hashable,
    device: Device,
    from_env: bool = True,
) -> Actor:
    """Proven by the probe. `from_env` says that its observations will come straight from an env."""
    actor: Actor
    if checkpoint.stack == "old":
        actor = OldStackActor(checkpoint, policy_id, device, from_env)
    else:
        actor = NewStackActor(checkpoint, policy_id, agent_id, device)
    checkpoint.require_settings(_HOW)  # only now, since building shows some of them
    return actor


def _whole_and_part(path: CheckpointPath) -> tuple[CheckpointPath, str | None]:
    """Filters, wrappers' statistics and the probe are outside a policy's folder."""
    place = locate(path)
    whole = finding.around(place) if place.is_dir() else None
    part = whole and _PART.fullmatch(place.path.removeprefix(f"{whole.path}/"))
    if whole and part and finding.holds(whole, ALGORITHM):
        return whole, part["id"]
    return path, None


def _check_settings(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    """A setting that nothing reads would leave the caller with the actions it meant to change."""
    is_new = checkpoint.stack == "new"
    right, wrong = ("_model_config", "model") if is_new else ("model", "_model_config")
    if given.get(wrong) and right not in given:
        raise UsageError(
            f"The {checkpoint.stack} API stack reads {right.strip('_')!r}, "
            f"and not {wrong.strip('_')!r}."
        )
    unknown = given.keys() - {*checkpoint.saved_config, *_OWN_SETTINGS}
    if unknown and "env" not in given:  # a whole config of an earlier release has such keys
        name = checkpoint.algorithm
        if unknown := unknown - {*vars(ALGORITHMS[name if name in ALGORITHMS else "PPO"]()[1])}:
            raise UsageError(f"RLlib has no such settings: {', '.join(sorted(map(str, unknown)))}.")
