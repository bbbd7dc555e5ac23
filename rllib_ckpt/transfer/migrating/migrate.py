"""The steps of a migration, and the proof that the new policies act as the old ones did.

1. Refuse what has no counterpart, and what the run would lose unless an override replaces it
   (`refusals`).
2. Find which policy plays which agent (`models`), and let the old policies play.
3. Translate the settings (`new_config`), with modules and connectors like the old ones (`models`).
4. Build the Algorithm, and give it what was learned (`learned_state`).
5. Compare it with `load_policy` on the old checkpoint, on the episodes of step 2.
"""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
import tree
from gymnasium import Space

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.evaluation import envs
from rllib_ckpt.evaluation.episodes import play
from rllib_ckpt.evaluation.of_checkpoint import SavedPlayers
from rllib_ckpt.evaluation.task import recipe_of
from rllib_ckpt.evaluation.wrapping import Wrapping
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import Record
from rllib_ckpt.reading.releases import eras, setting_names
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.serving.actor import DISTRIBUTION_INPUTS, PROBABILITIES
from rllib_ckpt.serving.building import build_actor
from rllib_ckpt.serving.export.proof import invented
from rllib_ckpt.serving.exported import largest_gap
from rllib_ckpt.serving.opening import Seating, viewed
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.serving.stacks import rebuild_network
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.location import CheckpointPath, locate
from rllib_ckpt.transfer.loading.config import change_policies
from rllib_ckpt.transfer.loading.load_job import HOW_TO_SET, Job
from rllib_ckpt.transfer.loading.resources import fit_to_machine
from rllib_ckpt.transfer.migrating import learned_state, models, refusals
from rllib_ckpt.transfer.migrating.models import Cast, Episode
from rllib_ckpt.transfer.migrating.new_config import build_config
from rllib_ckpt.verification.callback import enable_with

_EPISODES, _MAX_STEPS = 2, 1000
_RANDOM_STEPS = 32
_UNLIKE = "The migrated policy does not act like the old one."


def migrate(job: Job, options: dict[str, Any]) -> tuple[Algorithm, str]:
    """Returns the Algorithm, with those `options` of `enable`, and a line about its proof."""
    checkpoint = job.checkpoint
    if "policies" in job.overrides:
        change_policies(job)
    refusals.require_counterparts(checkpoint)
    checkpoint.require_settings(HOW_TO_SET)
    refusals.refuse_losses(job)
    for module in checkpoint.modules.values():
        # No class of Ray 1.x can be rebuilt, and what differs from RLlib's has been refused.
        if checkpoint.era == "single file" and module.weights and isinstance(module.cls, Record):
            module.cls = None
    problem = f"Cannot move {checkpoint.folder} to the new API stack"
    advice = "Pass an override for the setting at fault, or use `rllib_ckpt.warm_start`."
    with explained(problem, advice), contextlib.ExitStack() as on_failure:
        cast = _play(job)
        filter_by_agent = models.filter_by_agent(job, cast)
        with_networks = [i for i, module in checkpoint.modules.items() if module.weights]
        policies = {i: rebuild_network(checkpoint, i) for i in with_networks}
        config = build_config(job, cast, policies)
        fit_to_machine(job, config)
        algorithm = enable_with(config, options).build_algo()
        on_failure.callback(algorithm.stop)
        learned_state.carry(job, algorithm, cast, policies, filter_by_agent)
        with rngs_preserved():
            proven = _prove(checkpoint, algorithm, cast)
        on_failure.pop_all()
    lost = learned_state.not_carried(job, algorithm, policies)
    job.notes.append(f"not carried: {'; '.join(lost)}")
    return algorithm, proven


def migrate_to_folder(
    path: CheckpointPath, out: CheckpointPath, overrides: dict[str, Any], trusted: bool
) -> str:
    """Does what `rllib-ckpt migrate` does, and returns a line about the proof."""
    versions.require(versions.FOR_TOOLS)
    target = locate(out)
    if target.exists() and (not target.is_dir() or target.entries()):
        raise UsageError(f"{target} exists. Give the name of a new or an empty folder.")
    with newest.opened(path) as source:
        checkpoint = eras.read(source, trusted=trusted, config=overrides)
        if checkpoint.stack == "new":
            raise UsageError(f"{source} is on the new API stack already.")
        job = Job(checkpoint, setting_names.modernise(overrides), trusted)
        algorithm, proven = migrate(job, {})
    try:
        algorithm.save(target)
    finally:
        algorithm.stop()
    job.log(f"Moved {source} to the new API stack:")
    return proven


# The proof


class _Witnesses(SavedPlayers):
    def __init__(self, checkpoint: Checkpoint, wrapping: Wrapping, cast: Cast) -> None:
        super().__init__(checkpoint, wrapping, None, "cpu")
        self._cast = cast
        self._run = dataclasses.replace(self._run, seating=Seating(checkpoint, self._mapped))
        self.seen: dict[tuple[Hashable, int], Episode] = collections.defaultdict(list)

    def act(self, agent: Hashable, obs: Any, explore: bool, reward: float) -> Any:
        self.seen[agent, self._seed].append(copy.deepcopy(obs))
        return super().act(agent, obs, explore, reward)

    def _mapped(self, agent: Hashable, *unused: object, **also_unused: object) -> str:
        """Returns who plays the agent. A fresh module has no old policy, so another stands in."""
        if agent not in self._cast.playing:  # the env has not declared it
            self._cast.playing[agent] = modules_playing(self._cast.mapping, agent)
        saved = self._cast.playing[agent] & self.checkpoint.modules.keys()
        return min(saved or self.checkpoint.modules)


def _play(job: Job) -> Cast:
    """Lets the old policies play. Returns who plays whom, with what each agent saw."""
    checkpoint = job.checkpoint
    if checkpoint.config.get("env") is None:
        return models.cast_of(job, None)
    with (
        rngs_preserved(),
        envs.opened(recipe_of(checkpoint), job.overrides.get("env"), False) as env,
    ):
        cast = models.cast_of(job, env)
        wrapping = Wrapping(checkpoint.normalizers(), env)
        witnesses = _Witnesses(checkpoint, wrapping, cast)
        with explained("The old policy cannot play its env"):
            for seed in range(_EPISODES):
                play(wrapping, witnesses, seed, False, _MAX_STEPS, show=lambda: None)
    for (agent, _), episode in witnesses.seen.items():
        cast.played.setdefault(agent, []).append(episode)
    return cast


def _prove(old: Checkpoint, algorithm: Algorithm, cast: Cast) -> str:
    """Compares the two and returns a line about it. The new side is read from a save."""
    worst, steps = 0.0, 0
    compared: set[str] = set()
    with viewed(algorithm) as new:
        for policy_id in [i for i, module in old.modules.items() if module.weights]:
            before = Policy(build_actor(old, policy_id, None, "cpu"))
            for agent in _agents(old, cast, policy_id):
                after = Policy(build_actor(new, policy_id, agent, "cpu"))
                real = cast.played.get(agent, [])
                drawn = _drawn(before.observation_space, real[0][0] if real else None)
                for episode in [*real, drawn]:
                    gaps = _compare(policy_id, before, after, episode, old.algorithm == "DQN")
                    worst, steps = max(worst, *gaps.values()), steps + len(episode)
                    compared |= gaps.keys()
    origin = "whole episodes and random observations" if cast.played else "random observations"
    return (
        f"Compared with the old policy on {steps:,} steps of {origin} "
        f"({', '.join(sorted(compared))}): largest difference {worst:.1e}."
    )


def _drawn(space: Space, like: Any) -> Episode:
    """Draws from all of the space, where clipping shows. Dicts are ordered `like` the env's."""
    steps = invented(space, _RANDOM_STEPS).steps
    return steps if like is None else [tree.unflatten_as(like, tree.flatten(obs)) for obs in steps]


def _agents(old: Checkpoint, cast: Cast, policy_id: str) -> list[Hashable]:
    """Returns the agents that the policy plays, or else one that a policy like it plays."""
    mine = old.modules[policy_id]
    if own := [agent for agent, playing in cast.playing.items() if policy_id in playing]:
        return own
    alike = {
        i
        for i, other in old.modules.items()
        if (other.observation_space, other.action_space)
        == (mine.observation_space, mine.action_space)
        if not mine.filter or (other.filter and mine.filter.is_like(other.filter))
    }
    agents = [agent for agent, playing in cast.playing.items() if playing & alike]
    return (agents or list(cast.playing))[:1]


def _compare(
    policy_id: str, before: Policy, after: Policy, episode: Episode, is_dqn: bool
) -> dict[str, float]:
    """Returns the largest difference in the actions, and in each detail that both give."""
    before.reset()
    after.reset()
    gaps: dict[str, float] = {}
    for step, obs in enumerate(episode):
        expected, found = _outputs(before, obs, is_dqn), _outputs(after, obs, is_dqn)
        for name in sorted(expected.keys() & found.keys()):
            failure = f"{_UNLIKE} {policy_id}, {name} at step {step}"
            gap = largest_gap(expected[name], found[name], failure, refusals.KEEP_THE_WEIGHTS)
            gaps[name] = max(gaps.get(name, 0.0), gap)
    return gaps


def _outputs(policy: Policy, obs: object, is_dqn: bool) -> dict[str, np.ndarray]:
    action, details = policy.act(obs, details=True)
    details.pop(PROBABILITIES, None)  # they follow from the distribution inputs
    if is_dqn:  # whose inputs are its Q-values, which an exploration may have scaled
        del details[DISTRIBUTION_INPUTS]
    actions = np.concatenate([np.ravel(part) for part in tree.flatten(action)])
    return {"actions": actions, **{name: np.asarray(value) for name, value in details.items()}}
