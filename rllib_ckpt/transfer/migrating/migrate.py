"""The steps of a migration, in their order.

1. Refuse what has no counterpart, and what the run would lose unless an override replaces it
   (`refusals`).
2. Find which policy plays which agent (`agents`), and let the old policies play (`acting_alike`).
3. Translate the settings (`new_config`), with modules and connectors like the old ones (`models`).
4. Build the Algorithm, and give it what was learned (`learned_state`).
5. Compare it with the old policies on the episodes of step 2 (`acting_alike`).
"""

import contextlib
from typing import Any

from rllib_ckpt.errors import UsageError, explained
from rllib_ckpt.evaluation import envs
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import Record
from rllib_ckpt.reading.releases import eras, setting_names
from rllib_ckpt.rllib.ray_internals import private_names
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.serving.stacks import rebuild_network
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.location import CheckpointPath, locate
from rllib_ckpt.transfer.loading.load_job import HOW_TO_SET, Job
from rllib_ckpt.transfer.loading.policies import change_policies
from rllib_ckpt.transfer.loading.resources import fit_to_machine
from rllib_ckpt.transfer.migrating import acting_alike, agents, learned_state, refusals
from rllib_ckpt.transfer.migrating.agents import Cast
from rllib_ckpt.transfer.migrating.new_config import build_config
from rllib_ckpt.verification.enabling import enable_with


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
        filter_by_agent = agents.filter_by_agent(job, cast)
        with_networks = [i for i, module in checkpoint.modules.items() if module.weights]
        policies = {i: rebuild_network(checkpoint, i) for i in with_networks}
        config = build_config(job, cast, policies)
        fit_to_machine(job, config)
        algorithm = enable_with(config, options).build_algo()
        on_failure.callback(algorithm.stop)
        learned_state.carry(job, algorithm, cast, policies, filter_by_agent)
        with rngs_preserved():
            proven = acting_alike.prove(checkpoint, algorithm, cast)
        on_failure.pop_all()
    lost = learned_state.not_carried(job, algorithm, policies)
    job.notes.append(f"not carried: {'; '.join(lost)}")
    return algorithm, proven


def migrate_to_folder(
    path: CheckpointPath, out: CheckpointPath, overrides: dict[str, Any], trusted: bool
) -> str:
    """Does what `rllib-ckpt migrate` does, and returns a line about the proof."""
    private_names.require(private_names.FOR_TOOLS)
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


def _play(job: Job) -> Cast:
    checkpoint = job.checkpoint
    if checkpoint.config.get("env") is None:
        return agents.cast_of(job, None)
    with rngs_preserved(), envs.opened(checkpoint, job.overrides.get("env"), False) as env:
        cast = agents.cast_of(job, env)
        acting_alike.record_episodes(checkpoint, env, cast)
        return cast
