"""`load_policy`: from a checkpoint or an exported file to the actions that the env was sent."""

import io
import math
import pickle
import threading
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.serving import exported
from rllib_ckpt.serving.as_json import decode, encode
from rllib_ckpt.serving.observations import conform, require_finite, split, split_info, stacked
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    from rllib_ckpt.serving.actor import Details, Stepper
    from rllib_ckpt.state.devices import Device


class _Pickler(cloudpickle.Pickler):
    """Takes the classes that RLlib makes as it builds, and the lock of an old-stack Policy."""

    def reducer_override(self, obj: Any) -> Any:
        is_lock = type(obj).__name__ in ("RLock", "lock") and type(obj).__module__ == "_thread"
        return (threading.RLock, ()) if is_lock else super().reducer_override(obj)


class Policy:
    """A trained policy with all that lies between it and the env. `load_policy` makes one.

    Its filters do not update their statistics. It keeps the state of its episodes, so each thread
    needs its own, as by `copy.deepcopy`. It pickles with its weights and episodes, which is for
    sending it between like installations, and not for storing it.

    Attributes:
        observation_space: The env's, before any filter or flattening.
        action_space: The env's.
        source: Where it came from: `path`, `policy_id`, `algorithm`, `env`, `iteration`, `steps`,
            `versions`, `saved_at`, `git`, `resumed_from`, `warm_started_from` and `metadata`.
            What is unknown is None.
    """

    def __init__(self, actor: "Stepper", source: dict[str, Any] | None = None) -> None:
        self.observation_space: Space = actor.observation_space
        self.action_space: Space = actor.action_space
        self.source = source or {}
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
            obs: One with NaN is an error, and leaves the episode as it was. So is one with an
                infinity, unless the policy has code of yours, which may handle that.
            explore: Whether to sample as in training. By default the action is deterministic, and
                the old stack's noisy layers add no noise, unlike in RLlib's own evaluation.
            reward: The reward that came with `obs`. Only a policy that looks at previous rewards
                needs it, and not for the first observation of an episode.
            info: The info that came with `obs`. Only a policy whose connectors read it needs it.
            details: Whether to return `(action, details)`, at any step. That is a dict of numpy
                values, with those below that the network has, alike on both API stacks. It is empty
                for DreamerV3, and for a random or scripted policy.

        Details:
            probabilities: One for each discrete action. The parts of a MultiDiscrete, Dict or
                Tuple lie side by side like their logits, and each sums to 1.
            distribution_inputs: The logits, or the means and then the log standard deviations,
                before actions are unsquashed or clipped. DQN's are its Q-values, divided by any
                temperature.
            value: The critic's, for PPO, APPO, IMPALA, MARWIL, IQL and a module of yours with
                `ValueFunctionAPI`. It is absent if no loss trains it: in BC, with `beta=0`,
                `use_critic=False` or `vf_loss_coeff=0`, or beside a `central_value_function`.
            q_values: One for each discrete action, or that of the returned continuous one. SAC, CQL
                and IQL give the smaller of their two critics' values, a distributional DQN the
                expected value of its atoms, and TQC the mean of its quantiles.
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
        return (stacked(actions), found) if details else stacked(actions)

    def reset(self, rows: Iterable[int] | Iterable[bool] | None = None) -> None:
        """Starts a new episode: in every row, or in those given by index or by a mask.

        A row is to be reset just before its first observation. With Gymnasium's default autoreset
        mode, that comes one step after the previous episode has ended.
        """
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

    def get_state(self) -> dict[str, Any]:
        """Returns all that it remembers of the episodes under way, as `json.dumps` takes it.

        That is recurrent state, and earlier frames, actions and rewards. It does not grow with the
        episode, unless connectors of yours on the new stack may read any step: then it holds up to
        the last 1,100. The process's random generators, from which `explore` draws, are not in it.
        """
        actor = self._actor
        rows = enumerate(self._under_way if actor.remembers else ())
        with explained("The episodes of this policy cannot be given as JSON"):
            episodes = [actor.get_episode(row) if is_on else None for row, is_on in rows]
            return {"policy": actor.digest, "episodes": encode(episodes, packs=True)}

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes in place of its episodes those that `get_state` gave, in any copy of the policy.

        It runs no code, so the state may come from a client. One of other weights is refused, and
        so is a checkpoint's state in its exported file.
        """
        if not isinstance(state, dict) or state.keys() != {"policy", "episodes"}:
            raise UsageError(f"Expected what get_state() returned, found {state!r:.60}.")
        if state["policy"] != self._actor.digest:
            raise UsageError(
                "This state is of another policy, or of another file of it. Call reset() to start "
                "a new episode."
            )
        with explained("This state has changed since get_state() returned it"):
            episodes = decode(state["episodes"])
            self._actor.set_episodes({row: e for row, e in enumerate(episodes) if e is not None})
        self._under_way = [each is not None for each in episodes]

    def __getstate__(self) -> bytes:
        with explained("This policy holds an object of yours that does not pickle"):
            _Pickler(file := io.BytesIO()).dump(vars(self))
        return file.getvalue()

    def __setstate__(self, pickled: bytes) -> None:
        vars(self).update(pickle.loads(pickled))

    def _keep(self, rows: list[int]) -> None:
        """Goes on with only those rows, which are under way, and numbers them from 0."""
        if self._actor.remembers:
            self._actor.set_episodes(dict(enumerate(map(self._actor.get_episode, rows))))
        self._under_way = [True] * len(rows)

    def _step(
        self, observations: list[Any], reward: Any, infos: Any, explore: bool, details: bool
    ) -> tuple[list[Any], "Details"]:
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
    device: "Device" = "cpu",
    trusted: bool = False,
    *,
    agent_id: Hashable = None,
    config: "dict[str, Any] | AlgorithmConfig | None" = None,
    wrappers: bool | None = None,
) -> Policy:
    """Returns the policy of a checkpoint or an exported file. It needs no cluster and no env.

    The policy has the connectors of training, and none of the `evaluation_config`. It gets only one
    agent's data, so a connector that reads the others' is refused. That is tested on random
    episodes, which can miss one that does so only in rare states. `help(policy)` has its members.

    Args:
        path: A checkpoint of Ray 1.4 or later, a file in one, or a run, trial or experiment
            folder for its newest good checkpoint. A module's or policy's folder gives that policy,
            with the filters of the checkpoint around it.
            Or a live Algorithm, of which the policy is a snapshot. That leaves a seeded run as it
            is, and needs no `trusted`. Your classes must pickle, and their changed attributes are
            copied only after `enable`.
            Or an onnx or pt2 file of `export`, which takes only `trusted`. A pt2 file needs that.
        policy_id: Which policy or module, if there are several that are not `learner_only`.
        device: Where the network runs. Observations and actions are numpy on any.
        trusted: Whether to import and run the code that the checkpoint names. RLlib's own models
            and connectors do not need it. An old-stack `custom_model` that goes by a name is
            imported if the checkpoint records its module. Otherwise it must be registered with
            `ModelCatalog` first, as a `custom_action_dist` must.
        agent_id: Whose filter and spaces to use, in a multi-agent run of the new API stack where
            the checkpoint does not tell.
        config: Settings, as a dict or an `AlgorithmConfig`, that take the place of the saved ones,
            as in `{"model": {"fcnet_activation": "relu"}}`, or `model_config` on the new stack.
            Those that the checkpoint does not record, and that actions depend on, are required,
            and the error names them. One that RLlib lacks is an error, unless the dict is a whole
            config, with its `env`. It also takes the keys below.
        wrappers: Required if the run had Gymnasium's normalising wrappers. True applies their saved
            statistics, frozen, so that the policy takes raw observations. With False it takes
            what the wrapped env gives. True pools the statistics of all training envs. It covers
            `NormalizeObservation`, a `TransformObservation` that only clips its result, and
            `NormalizeReward` if the policy takes rewards. A stock checkpoint has no statistics.

    Keys of `config`:
        policy_class: For an old-stack policy class that cannot be rebuilt, one that acts like it,
            or the name of RLlib's, such as "PPOTorchPolicy".
        key_order: For the old stack, the keys of a Dict observation as the env's OrderedDict had
            them, or sorted for a plain dict. A nested key follows its parent, as in
            `["b", "b.y", "b.x", "a"]`. Only a stock checkpoint, or one of format 7 or earlier,
            needs it, and only if two parts have one size.
        harmless: The class names of connectors that need nothing of other agents, and of wrappers
            that leave normalised observations as they are, where that cannot be told.
        accept_changed_outputs: True loads a network that gives other outputs than when it was
            saved, which is otherwise an error.

    Raises:
        CheckpointError: The checkpoint is damaged, or today's RLlib cannot rebuild its policy, as
            with a `custom_preprocessor` or the new stack's former noisy layers. Or it needs an
            argument that the message names.
    """
    options = {"policy_id": policy_id, "agent_id": agent_id, "config": config, "wrappers": wrappers}
    if exported.is_export(path):
        actor = exported.load(path, trusted, device, **options)
        return Policy(actor, actor.source)
    from rllib_ckpt.serving import building  # which imports ray and torch

    loaded = building.load(path, trusted, device, **options)  # type: ignore[arg-type]
    return Policy(loaded.actor, loaded.source)
