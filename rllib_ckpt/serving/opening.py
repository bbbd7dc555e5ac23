"""From a path or a live Algorithm to a `view.Checkpoint`, and to who plays in it.

`choose` finds the policy that the caller means, and `Seating` the one that plays an agent.
"""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import ALGORITHMS

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import fields_of, name_of
from rllib_ckpt.reading.releases import eras, setting_names
from rllib_ckpt.reading.releases.view import Checkpoint, sampling
from rllib_ckpt.rllib import mapping, remote, save
from rllib_ckpt.rllib.algorithm import AlgorithmMixin
from rllib_ckpt.rllib.checkpointer import SaveRequest, checkpointer_of
from rllib_ckpt.rllib.envs import normalizers
from rllib_ckpt.rllib.envs.nesting import agents_of
from rllib_ckpt.rllib.ray_types import EnvRunner
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.stacks import stack_of
from rllib_ckpt.serving.saved_networks import acting_ids
from rllib_ckpt.serving.stacks import serving_of
from rllib_ckpt.serving.stock_classes import refusal
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage import commit, finding, reader, remembered
from rllib_ckpt.storage.location import CheckpointPath, Location, locate
from rllib_ckpt.storage.names import ALGORITHM, LEARNER

_OWN_SETTINGS = "policy_class", "key_order", "harmless", "accept_changed_outputs"
_MODEL_SETTINGS = {"model", "_model_config"}
_PART = re.compile(rf"({LEARNER}/rl_module|policies)(/(?P<id>[^/]+))?")


@contextlib.contextmanager
def opened(
    path: CheckpointPath | Algorithm,
    trusted: bool = False,
    config: dict[str, Any] | AlgorithmConfig | None = None,
) -> Iterator[Checkpoint]:
    """Opens what `load_policy` reads. A policy's own folder brings the checkpoint around it."""
    with contextlib.ExitStack() as stack:
        if isinstance(path, Algorithm):
            checkpoint = stack.enter_context(viewed(path, config=config))
            if not checkpoint.extras:  # a stock snapshot holds nothing of the envs
                found = remote.on_runners(remote.runner_groups(path).get("train"), _normalizers)
                checkpoint.normalizers_by_env = [env for each in sampling(found) for env in each]
        else:
            stack.enter_context(remembered.remembering())
            path, named = _whole_and_part(path)
            source = stack.enter_context(newest.opened(path, buffers=False))
            checkpoint = eras.read(source, trusted=trusted, config=config, optimizers=False)
            checkpoint.named = named
        given = setting_names.modernise(config)
        _check_settings(checkpoint, given)
        serving_of(checkpoint).networks.configure(checkpoint, given)
        yield checkpoint


@contextlib.contextmanager
def viewed(
    algorithm: Algorithm, *, config: dict[str, Any] | AlgorithmConfig | None = None
) -> Iterator[Checkpoint]:
    """Takes a snapshot, and reads it as trusted and without the Learner's optimizers.

    The run is not changed. The Algorithm's own `save` is not used: it would report to Tune, write
    the replay buffer, and on the stock old stack flush the filters.

    Args:
        config: Settings that take the place of the Algorithm's.
    """
    name = f"the live {type(algorithm).__name__}"
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        target = locate(folder) / "live"
        with explained(f"Cannot take a snapshot of {name}"), rngs_preserved():
            _write(algorithm, target)
        source = reader.Source(target, origin=Location(target.fs, name))
        with rngs_preserved():  # unpickling runs the user's code
            checkpoint = eras.read(source, trusted=True, config=config, optimizers=False)
        yield checkpoint


def choose(checkpoint: Checkpoint, policy_id: str | None) -> str:
    ids, policy_id = list(checkpoint.modules), policy_id or checkpoint.named
    if policy_id is None and len(acting := acting_ids(checkpoint)) == 1:
        return acting[0]
    if policy_id is None or policy_id not in ids:
        problem = "several policies" if policy_id is None and ids else f"no policy {policy_id!r}"
        trained = trained_ids(checkpoint)
        hint = f" The run trains {trained[0]!r}." if len(trained) == 1 < len(ids) else ""
        raise UsageError(
            f"{checkpoint.folder} holds {problem}. "
            f"Give one of {sorted(ids)} as policy_id (--policy on the command line).{hint}"
        )
    return ids[ids.index(policy_id)]  # and not numpy's text, from a mapping that draws lots


def trained_ids(checkpoint: Checkpoint) -> list[str]:
    """Returns all that act, unless `policies_to_train` is a list."""
    trained, acting = checkpoint.config.get("policies_to_train"), acting_ids(checkpoint)
    if not isinstance(trained, list | tuple | set | frozenset):
        return acting
    return [key for key in acting if key in trained]


def _whole_and_part(path: CheckpointPath) -> tuple[CheckpointPath, str | None]:
    """Finds the checkpoint around a policy's folder, as filters and the probe are outside that."""
    finding.list_ahead(place := locate(path))
    whole = finding.around(place) if place.is_dir() else None
    part = whole and _PART.fullmatch(place.path.removeprefix(f"{whole.path}/"))
    if whole and part and finding.holds(whole, ALGORITHM):
        return whole, part["id"]
    return path, None


def _check_settings(checkpoint: Checkpoint, given: dict[str, Any]) -> None:
    """Refuses a setting that nothing reads, which would leave the actions as they are."""
    right = serving_of(checkpoint).model_setting
    [wrong] = _MODEL_SETTINGS - {right}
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


def _write(algorithm: Algorithm, target: Location) -> None:
    networks = serving_of(algorithm).networks
    remote.drain(algorithm)
    if not isinstance(algorithm, AlgorithmMixin):
        networks.write_stock(algorithm, target)
        return
    with commit.replacing(target, durable=False) as draft:
        with checkpointer_of(algorithm).doing(SaveRequest("check")):
            state = algorithm.get_state(not_components=stack_of(algorithm).WRITES_ITSELF)
        networks.write(algorithm, draft, state)
        draft.facts = save.facts(algorithm, [], algorithm.iteration)


def _normalizers(runner: EnvRunner) -> list[list[schema.Normalizer]]:
    return runner_envs.on_each(runner, normalizers.of)


def function_of(checkpoint: Checkpoint) -> Callable[..., str] | None:
    """Returns the run's function, which is callable only if it is trusted."""
    # The old stack's worker has a later one than the config.
    worker = fields_of(checkpoint.state.get("worker"))
    return worker.get("policy_mapping_fn") or checkpoint.config.get("policy_mapping_fn")


@dataclasses.dataclass(frozen=True)
class Seating:
    """How a run seats its policies.

    Attributes:
        function: Callable only if it is trusted, and can run here.
        seats: By `str(agent)`, the policies that have played it under that function.
    """

    checkpoint: Checkpoint
    function: Any
    seats: dict[str, set[str]] = dataclasses.field(default_factory=dict)

    def policy_of(self, agent: Hashable, seed: int, episode: object = None) -> str:
        """Returns who plays the agent in the real `episode`, or else in one with that seed."""
        if callable(self.function):
            with explained(f"The run's policy_mapping_fn fails for agent {agent!r}"):
                if episode is not None:
                    return self.function(agent, episode)
                return mapping.ask(self.function, agent, seed, self.checkpoint.stack)
        if len(played := self.seats.get(str(agent), set())) == 1:
            return next(iter(played))
        found = f"{sorted(played)} have played it" if played else "too few episodes are on record"
        raise self.refusal(
            f"Only the policy_mapping_fn of {self.checkpoint.folder} tells which of the policies "
            f"{sorted(self.checkpoint.modules)} plays agent {agent!r}, as {found}.",
            "policy_id (--policy) to let one policy play all agents, or opponent (--opponent) to "
            "measure one policy against another",
        )

    def sides(self, policy_id: str, agents: list[Hashable]) -> set[tuple[Hashable, ...]] | None:
        """Returns the groups of agents that the policy plays in one episode, or None if unknown."""
        draws = mapping.draws(self.function, agents, self.checkpoint.stack)
        if callable(self.function) and all(seats.keys() == set(agents) for seats in draws):
            return {tuple(a for a in agents if seats[a] == policy_id) for seats in draws}
        if not all(str(agent) in self.seats for agent in agents):
            return None
        own = tuple(agent for agent in agents if policy_id in self.seats[str(agent)])
        if len(agents) == 2:
            return {(agent,) for agent in own}
        return {own} if all(len(self.seats[str(agent)]) == 1 for agent in own) else None

    def refusal(self, problem: str, or_else: str) -> Exception:
        if not self.checkpoint.folder.trusted:
            return UsageError(
                f"{problem} Pass trusted=True (--trusted) to run that code, or {or_else}."
            )
        return refusal(
            name_of(self.function), "policy_mapping_fn", self.checkpoint, f", or pass {or_else}"
        )


def agents_mapped_by(runner: EnvRunner) -> set[tuple[object, str]]:
    """Returns agents with their policies, as far as the function tells outside a real episode."""
    env = next(iter(runner_envs.sub_envs(runner)), None)
    agents = agents_of(getattr(env, "unwrapped", env))
    with contextlib.suppress(Exception):
        return {pair for seats in mapping.draws_in(runner, agents) for pair in seats.items()}
    return set()  # the function does not pickle
