"""Finding in a checkpoint a policy's opponent, and the sides that the policy takes."""

import dataclasses
import os
from collections.abc import Hashable, Iterable
from typing import Any

from rllib_ckpt.errors import UsageError
from rllib_ckpt.evaluation.players import (
    RANDOM,
    Opponent,
    OpponentChoice,
    Side,
    best_fitting,
    named_side,
    ready_made,
    seats_in,
)
from rllib_ckpt.evaluation.task import Evaluated, evaluated
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.serving.opening import trained_ids
from rllib_ckpt.serving.saved_networks import acting_ids
from rllib_ckpt.storage.location import CheckpointPath, locate
from rllib_ckpt.storage.names import is_rllib_file, is_segment


@dataclasses.dataclass(frozen=True)
class Saved:
    """One policy of a checkpoint whose files have been read."""

    run: Evaluated
    policy_id: str


def find(given: OpponentChoice, run: Evaluated, policy_id: str | None) -> Opponent:
    """Finds the opponent in the open checkpoint. The result outlasts the pruning of its files."""
    checkpoint = run.checkpoint
    if isinstance(given, str) and given in checkpoint.modules:
        return _saved(run, given)
    if ready := ready_made(given, checkpoint.folder.trusted):
        return ready
    path, its_id = _path_and_id(given, checkpoint)
    with newest.opened(path, buffers=False) as source:
        other = eras.read(source, trusted=checkpoint.folder.trusted, optimizers=False)
        trained = trained_ids(other)
        if len(trained) == 2:  # two roles, of which the opponent has the one that is left
            trained = [each for each in trained if each != policy_id]
        its_id = its_id or (trained[0] if len(trained) == 1 else None)
        if its_id is None or its_id not in other.modules:
            raise UsageError(
                f"Name one of the opponent's policies {sorted(other.modules)}, as in "
                f"{path}:{next(iter(other.modules), 'ID')}."
            )
        return _saved(evaluated(other), its_id)


def sides_of(
    run: Evaluated, policy_id: str, env: Env, given: Iterable[Hashable] | None
) -> list[Side]:
    """Returns the `given` side, or those of the run, or else the one that alone fits its spaces."""
    agents = seats_in(env)
    if given is not None:
        return [named_side(agents, given)]
    checkpoint, had = run.checkpoint, None
    if only_policy(checkpoint) is None:
        had = run.seating.sides(policy_id, agents)
    if proper := [side for side in had or () if 0 < len(side) < len(agents)]:
        return sorted(proper, key=str)
    fitting = best_fitting(env, agents, checkpoint.modules[policy_id])
    if len(fitting) == 1:
        return [fitting]
    is_known = had is not None or only_policy(checkpoint) is not None
    if is_known and len(agents) == 2:  # it has played both, or is a league's member out of play
        return [(agent,) for agent in fitting]
    problem = f"{checkpoint.folder} does not tell which of {agents} are the side of {policy_id!r}."
    advice = "side=[...] (--side AGENT, once for each agent of a team)"
    if is_known or callable(run.seating.function):
        raise UsageError(f"{problem} Pass {advice}.")
    raise run.seating.refusal(f"{problem} Its policy_mapping_fn may.", advice)


def only_policy(checkpoint: Checkpoint) -> str | None:
    """Returns the run's one policy, if any. The old stack may have saved only the trained ones."""
    had = fields_of(checkpoint.state.get("worker")).get("policy_ids") or ()
    acting = acting_ids(checkpoint)
    return acting[0] if len(acting) == 1 and len(had) <= 1 else None


def read_ahead(checkpoint: Checkpoint) -> None:
    """Reads its files. An agent's policy is built when it first acts, maybe after their pruning."""
    folder = checkpoint.folder
    for name in folder.names:
        is_unused = is_segment(name) or name.endswith(("replay_buffer.pkl", ".is_checkpoint"))
        if is_rllib_file(name) and not is_unused:
            folder[name]


def _saved(run: Evaluated, policy_id: str) -> Opponent:
    read_ahead(run.checkpoint)
    return Opponent(f"{policy_id} of {run.checkpoint.folder}", Saved(run, policy_id))


def _path_and_id(given: Any, checkpoint: Checkpoint) -> tuple[CheckpointPath, str | None]:
    """Splits `PATH` or `PATH:ID`."""
    if not isinstance(given, str | os.PathLike) or locate(given).exists():
        return given, None
    path, _, policy_id = os.fspath(given).rpartition(":")
    if path and locate(path).exists():
        return path, policy_id
    raise UsageError(
        f"There is no opponent {os.fspath(given)!r}. Give {RANDOM!r}, one of the policies "
        f"{sorted(checkpoint.modules)}, or a checkpoint as PATH or PATH:ID."
    )
