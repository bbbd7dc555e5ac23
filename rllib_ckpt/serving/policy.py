"""`load_policy`: from a checkpoint to the actions that the env was sent."""

import contextlib
import warnings
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.utils.spaces.space_utils import batch

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError, printable
from rllib_ckpt.reading import eras, newest, settings
from rllib_ckpt.reading.records import fields_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.ray_internals import names
from rllib_ckpt.serving import live
from rllib_ckpt.serving.actor import Actor, Details
from rllib_ckpt.serving.networks import choose
from rllib_ckpt.serving.new_stack import NewStackActor
from rllib_ckpt.serving.normalizing import NormalizingActor, bearing_on_actions, pooled_normalizers
from rllib_ckpt.serving.observations import conform, split
from rllib_ckpt.serving.old_stack import OldStackActor
from rllib_ckpt.state.devices import Device, check_device
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm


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
        self, obs: Any, explore: bool = False, *, reward: float | None = None, details: bool = False
    ) -> Any:
        """The action to send to the env, for an observation just as the env gave it.

        Args:
            explore: Whether to sample as in training. By default the action is deterministic.
            reward: The reward that came with `obs`. Only a policy that looks at previous rewards
                needs it, and not for the first observation of an episode.
            details: Whether to return `(action, details)`. That is a dict of numpy values, with
                those that the network has of `probabilities`, `distribution_inputs`, `value` and
                `q_values`.
        """
        [action], found = self._step([obs], None if reward is None else [reward], explore, details)
        return (action, {name: rows[0] for name, rows in found.items()}) if details else action

    def act_batch(
        self,
        obs: Any,
        explore: bool = False,
        *,
        reward: ArrayLike | None = None,
        details: bool = False,
    ) -> Any:
        """`act` for many episodes at once, one per row, with the actions that a vector env takes.

        Args:
            obs: What a vector env returns, or a list of single observations.
            reward: One per row.
            details: Whether to return `(actions, details)`, each detail with one row per episode.
        """
        actions, found = self._step(split(obs), reward, explore, details)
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
        self, observations: list[Any], reward: ArrayLike | None, explore: bool, details: bool
    ) -> tuple[list[Any], Details]:
        size, actor = len(observations), self._actor
        if not isinstance(explore, bool | np.bool_):
            raise UsageError(f"explore is {explore!r}, not a bool. Pass a reward as reward=...")
        observations = [conform(obs, self.observation_space) for obs in observations]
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
        else:
            raise UsageError(f"reward is {reward!r}, not one number for each observation.")
        if not isinstance(details, bool | np.bool_):
            raise UsageError(f"details is {details!r}, not a bool.")
        self._under_way = [True] * size
        return actor.step(observations, rewards, bool(explore), bool(details))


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
            What had to be inferred or assumed without them is said in a warning.
        wrappers: Whether to apply the saved statistics of Gymnasium's normalising wrappers, frozen,
            so that the policy takes what the bare env gives. By default it takes what the wrapped
            env gives, and a warning says if there are such statistics. False spares that warning.
    """
    names.require(names.FOR_TOOLS)
    device, given = check_device(device), settings.modernise(config)
    with opened(path, trusted, config) as checkpoint:
        policy_id = choose(checkpoint, policy_id)
        _check_settings(checkpoint, given)
        if checkpoint.stack == "new" and (model := given.get("_model_config")):
            kwargs = checkpoint.modules[policy_id].kwargs
            kwargs["model_config"] = fields_of(kwargs.get("model_config")) | fields_of(model)
        actor = build_actor(checkpoint, policy_id, agent_id, device)
    warn_of_assumptions(checkpoint)
    found = bearing_on_actions(pooled_normalizers(checkpoint), actor)
    if wrappers and found:
        return Policy(normalized(actor, found))
    if wrappers:
        _warn("The checkpoint holds no statistics of env wrappers, so none are applied.")
    elif wrappers is None and found:
        _warn(
            f"This policy was trained with {_names(found)}, and takes what the wrapped env "
            "gives. To apply the saved statistics to raw values instead, pass wrappers=True "
            "(--wrappers on the command line)."
        )
    return Policy(actor)


@contextlib.contextmanager
def opened(
    path: CheckpointPath | Algorithm,
    trusted: bool = False,
    config: dict[str, Any] | AlgorithmConfig | None = None,
) -> Iterator[Checkpoint]:
    if isinstance(path, Algorithm):
        with live.viewed(path, config=config) as checkpoint:
            yield checkpoint
    else:
        with newest.opened(path, buffers=False) as source:
            yield eras.read(source, trusted=trusted, config=config, optimizers=False)


def build_actor(
    checkpoint: Checkpoint, policy_id: str, agent_id: Hashable, device: Device
) -> Actor:
    if checkpoint.stack == "old":
        return OldStackActor(checkpoint, policy_id, device)
    return NewStackActor(checkpoint, policy_id, agent_id, device)


def warn_of_assumptions(checkpoint: Checkpoint) -> None:
    if assumed := "; ".join(dict.fromkeys(checkpoint.assumed)):
        _warn(
            f"{checkpoint.folder}: {assumed}. If that is wrong, so are the actions: load_policy "
            "takes config={...} and agent_id.",
            depth=1,
        )


def normalized(actor: Actor, saved: list[schema.Normalizer]) -> Actor:
    """Behind those of the `saved` normalisers that bear on its actions."""
    if not (found := bearing_on_actions(saved, actor)):
        return actor
    actor, advice = NormalizingActor(actor, found), []
    if inside := [name for each in found for name in each["inside"]]:
        advice.append(f"Pass what {', '.join(inside)} gives, as that came before {_names(found)}.")
    if unknown := [name for each in found for name in each.get("unknown", ())]:
        advice.append(
            f"The code of {', '.join(unknown)} came after {_names(found)}, and is not applied. If "
            "it changes observations, leave out `wrappers` and wrap the env as in training."
        )
    if advice:
        _warn(" ".join(advice), depth=1)
    return actor


def _names(normalizers: list[schema.Normalizer]) -> str:
    return " and ".join(dict.fromkeys(each["wrapper"] for each in normalizers))


def _warn(message: str, depth: int = 0) -> None:
    """From so many calls below the public function."""
    warnings.warn(printable(message), stacklevel=3 + depth)


def _check_settings(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    """A setting that nothing reads would leave the caller with the actions it meant to change."""
    is_new = checkpoint.stack == "new"
    right, wrong = ("_model_config", "model") if is_new else ("model", "_model_config")
    if given.get(wrong) and right not in given:
        raise UsageError(
            f"The {checkpoint.stack} API stack reads {right.strip('_')!r}, "
            f"and not {wrong.strip('_')!r}."
        )
    known = {*checkpoint.saved_config, "policy_class"}
    if given.keys() - known:
        name = checkpoint.algorithm
        known |= {*vars(ALGORITHMS[name if name in ALGORITHMS else "PPO"]()[1])}
    # Not an error, since a whole config of an earlier release has such keys.
    if unknown := sorted(map(str, given.keys() - known)):
        _warn(f"RLlib has no such settings, so they may do nothing: {', '.join(unknown)}.", depth=1)
