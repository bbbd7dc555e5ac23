"""What one side does: its outputs, its actions, and one round of training."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, MultiAgentEpisodeReplayBuffer

from rllib_ckpt.rllib import pending_gradients
from rllib_ckpt.rllib.networks import connectors, learned_attributes, modules, probe
from rllib_ckpt.rllib.origins import is_users_module
from rllib_ckpt.rllib.pickling import stand_ins
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, Learner, MultiAgentBatch, Policy
from rllib_ckpt.rllib.shortages import is_of_memory
from rllib_ckpt.rllib.user_state.ownership import is_users
from rllib_ckpt.state import attributes
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.verification import obstacles, playback
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.twin import Live, Side

Results = dict[str, Any]  # of each stage, by name


@dataclasses.dataclass
class Failure:
    """In place of a result."""

    error: str
    explanation: str  # for when the stage is not checked
    is_shortage: bool = False


class Trial:
    """Gives every side the same inputs, which it takes from the first side that it runs."""

    def __init__(self, another_copy: Callable[[], Side], live: Live | None = None) -> None:
        """`live` is the `Live` of an Algorithm, or None for a part that is checked alone."""
        self.another_copy = another_copy
        self.live: Any = live
        code = [base for c in (live.code if live else ()) for base in getattr(c, "__mro__", [c])]
        is_stock = not any(is_users_module(each.__module__) for each in code)
        self.is_plain = live and live.snapshot.is_all_cpu and is_stock  # so it names no device
        self.inputs: dict[str, Any] | None = None
        self.batches: Any = None  # frozen
        self.samples: Frozen | None = None
        self.needs_episode = True

    def run_copy(self) -> Results:
        """Of the live side. The copy is freed at once."""
        results = self.run(self.another_copy())
        gc.collect(0)
        return results

    def run(self, side: Side) -> Results:
        """This uses the side up."""
        if self.batches is None:
            self.batches = freeze(batches := _batches_of(side))
            # A train batch is already past the Learner's connectors, and RLlib's own keep nothing.
            pipeline = connectors.flat(getattr(side.learner, "_learner_connector", None))
            self.needs_episode = not (batches and not any(map(is_users, pipeline)))
        stages: dict[str, Callable[[Side], Any]] = {}
        if side.runner is not None:
            stages["forward/exploring"] = lambda side: self._act(side, explore=True)
            stages["forward/greedy"] = lambda side: self._act(side, explore=False)
        stages["forward/networks"] = self._forward
        if side.runner is not None and self.needs_episode:
            # A result holds the side's own weights, which the next stage changes again.
            stages["update/played episode"] = lambda side: copy_of(self._learn_from_samples(side))
        if side.learner is not None or side.policies():
            stages["update"] = self._learn_from_batches
        mirror.afresh()
        for owner in filter(None, (side.learner, *side.policies().values())):
            for optimizer in pending_gradients.optimizers_of(owner).values():
                optimizer._patch_step_function()  # without which a copy's `step` runs no hooks
        with contextlib.nullcontext() if self.is_plain else OnCpu():
            for owner in (side.learner, side.runner):
                modules.warm_up(owner)
            return {name: _attempt(stage, side) for name, stage in stages.items()}

    def _act(self, side: Side, explore: bool) -> dict[str, Any]:
        seen, samples = playback.play(
            side.runner, self.live.spaces, self.live.observations, explore
        )
        if explore and self.samples is None:
            self.samples = freeze(samples)
        return seen

    def _forward(self, side: Side) -> dict[str, Any]:
        """Every network, also one that no agent maps to just now, with its values and Q-values."""
        networks = side.networks()
        if self.inputs is None:
            batches = {**self._played_inputs(side), **thaw(self.batches)}
            probes = {name: probe.record(net, batches.get(name)) for name, net in networks.items()}
            self.inputs = {name: each["inputs"] for name, each in probes.items() if each}
        return {name: probe.outputs(networks[name], x)[0] for name, x in self.inputs.items()}

    def _played_inputs(self, side: Side) -> dict[str, Any]:
        if side.learner is None:
            return thaw(self.samples) if self.samples else {}
        last = getattr(side.runner, "_cached_to_module", None) or {}
        return last if side.learner.config.is_multi_agent else {DEFAULT_ID: last}

    def _learn_from_samples(self, side: Side) -> dict[str, Any]:
        """The way in that runs the Learner's connectors, and all that a stock Algorithm has."""
        if self.samples is None:
            raise RuntimeError("there is no batch to train on")
        samples = thaw(self.samples)
        if side.learner is None:
            return _learn_policies(side, samples, playback.EXPLORED)
        if self.live.snapshot.has_buffer:
            samples = _as_replayed(samples, side.learner.config)
        with _fragment_length(vars(side.learner.config), playback.EXPLORED):
            return _learn(side, episodes=samples)

    def _learn_from_batches(self, side: Side) -> dict[str, Any]:
        """A KL term has no gradient in a first update on an episode that was just played."""
        batches = thaw(self.batches)
        if not batches:
            return self._learn_from_samples(side)
        if side.learner is None:
            return _learn_policies(side, batches, None)
        steps = max(map(len, batches.values()))
        return _learn(side, batch=MultiAgentBatch(batches, steps))


def _attempt(stage: Callable[[Side], Any], side: Side) -> Any:
    mirror.step()
    with stand_ins.watching([]) as used:
        try:
            with rngs_preserved(seed=0):
                return stage(side)
        except Exception as error:
            explanation = obstacles.explained(error, used)
            return Failure(obstacles.brief(error), explanation, is_of_memory(error))


def _batches_of(side: Side) -> dict[str, Any]:
    if side.learner is not None:
        return getattr(side.learner, "_ckpt_batch", {})
    found = {i: getattr(policy, "_ckpt_batch", None) for i, policy in side.policies().items()}
    return {policy_id: batch for policy_id, batch in found.items() if batch is not None}


def _as_replayed(episodes: list[Any], config: AlgorithmConfig) -> list[Any]:
    buffer = MultiAgentEpisodeReplayBuffer() if config.is_multi_agent else EpisodeReplayBuffer()
    buffer.rng = np.random.default_rng(0)
    buffer.add(episodes)
    return buffer.sample(
        num_items=playback.EXPLORED,
        n_step=1,
        batch_length_T=0,
        gamma=config.gamma,
        sample_episodes=True,
    )


def _learn(side: Side, **data: Any) -> dict[str, Any]:
    learner, losses = side.learner, {}
    compute = learner.compute_losses

    def recorded(**kwargs: Any) -> Any:
        losses.update(found := compute(**kwargs))
        return found

    learner.compute_losses = recorded
    peek = (side.algorithm or learner).metrics.peek
    sampled, trained = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime"
    timesteps = {
        sampled: peek(("env_runners", sampled), default=peek(sampled, default=0)),
        trained: peek(("learners", "__all_modules__", trained), default=0),
    }
    # IMPALA's own `update` only queues the batch for a thread.
    update = Learner.update if compat.is_a(learner, "IMPALALearner") else type(learner).update
    try:
        update(learner, timesteps=timesteps, **data)
    finally:
        del learner.compute_losses
    loss = {name: torch.as_tensor(value).detach() for name, value in losses.items()}
    return {"loss": loss, "weights": _weights(side.networks()), **_carried_on(learner)}


def _learn_policies(side: Side, batches: dict[str, Any], length: int | None) -> dict[str, Any]:
    results, trains = {}, getattr(side.runner, "is_policy_to_train", None)
    for policy_id, batch in batches.items():
        policy = side.policies()[policy_id]
        if hasattr(policy, "_optimizers") and (trains is None or trains(policy_id, batch)):
            policy.callbacks = playback.Quiet()
            with _fragment_length(policy.config, length):
                stats = policy.learn_on_batch(batch).get("learner_stats", {})
            loss = {key: value for key, value in stats.items() if "loss" in key}
            weights = _weights({policy_id: policy.model})[policy_id]
            results[policy_id] = {"loss": loss, "weights": weights, **_carried_on(policy)}
    return results


@contextlib.contextmanager
def _fragment_length(config: dict[str, Any], length: int | None) -> Iterator[None]:
    """V-trace cuts a batch by this setting."""
    before = config["rollout_fragment_length"]
    config["rollout_fragment_length"] = length or before
    try:
        yield
    finally:
        config["rollout_fragment_length"] = before


def _weights(networks: dict[str, Any]) -> dict[str, Any]:
    return {
        name: {key: value.detach() for key, value in network.named_parameters()}
        for name, network in networks.items()
        if isinstance(network, torch.nn.Module)
    }


def _carried_on(owner: Learner | Policy) -> dict[str, Any]:
    """What an update leaves for the next: coefficients, and gradients that may add up."""
    names = [
        row.name
        for row in learned_attributes.rows(owner)
        if not row.cosmetic and row.name != "target_model"
    ]
    spent = set(map(id, pending_gradients.spent(owner)))
    gradients = {
        f"{name}/{position}": each.grad.detach()
        for name, optimizer in pending_gradients.optimizers_of(owner).items()
        for position, each in pending_gradients.parameters_of(optimizer).items()
        if each.grad is not None and id(each) not in spent
    }
    return {**copy_of(attributes.take(owner, names)), "gradients": gradients}
