"""An Algorithm's Learners and runners on the new API stack: collecting and restoring them."""

import dataclasses
import functools
import logging
from typing import Any

import ray
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.rllib import (
    compat,
    connectors,
    in_learner,
    layout,
    modules,
    pickling,
    remote,
    runners,
)
from rllib_ckpt.rllib.layout import LEARNER_FOLDER
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.convert import sharing_memory
from rllib_ckpt.storage.files import FolderSink, Sink
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.storage.reader import Source

logger = logging.getLogger("rllib_ckpt")

COMPONENTS = ("learner_group", "env_runner", "eval_env_runner", *runners.PIPELINES)


@dataclasses.dataclass
class InLearner:
    """In a state's place for the Learner's: `job(rank)` gives what fetches it there."""

    job: remote.Job


def collect(algorithm: Any, digest: bool | None, exactly: bool) -> dict[str, Any]:
    """The Learners' share of our key. `digest` None records no probe."""
    group, config = algorithm.learner_group, algorithm.config
    first = functools.partial(in_learner.survey, digest=digest, with_specs=config.is_multi_agent)
    own = remote.on_first_learner(group, first)
    if config.is_multi_agent:
        own["mapping"] = runners.get_mapping(config.policy_mapping_fn)
    if len(group) > 1 or (exactly and group.is_remote):
        # A rank of an asynchronous group may be waiting for the others inside an update.
        job = functools.partial(in_learner.get_rank, exactly=exactly)
        asynchronous = compat.is_asynchronous(algorithm)
        own["ranks"] = [] if asynchronous else remote.on_learners(group, lambda _: job)
    return own


def write(algorithm: Any, sink: Sink, state: dict[str, Any]) -> None:
    """The Learner writes its own files where it can, so that its state makes no detour."""
    group = algorithm.learner_group
    if "learner_group" in state:  # `save_to_path(state=...)`
        job = functools.partial(in_learner.hand_over, state=state["learner_group"]["learner"])
        sink.add(remote.on_first_learner(group, job).value)
    elif group.is_local:
        in_learner.write_learner(group._learner, sink)
    elif isinstance(sink, FolderSink) and _sees(group, sink.folder, only=0)[0]:
        there = functools.partial(in_learner.write_there, folder=sink.folder, durable=sink.durable)
        sink.entries |= remote.on_first_learner(group, there)
    else:
        sink.add(remote.on_first_learner(group, in_learner.hand_over).value)
    layout.write_tree(sink, "", algorithm, {**state, "learner_group": {}})


def read(algorithm: Any, source: Source, selection: dict[str, Any]) -> dict[str, Any]:
    state = layout.read_tree(source, skip=LEARNER_FOLDER)
    group = algorithm.learner_group
    if not any(name.startswith(LEARNER_FOLDER) for name in source.names):
        source.read(LEARNER_FOLDER + "state.pkl")
    if group.is_local:
        learner: Any = in_learner.read_learner(None, source)
    else:
        far = [not sees for sees in _sees(group, source.folder)]
        carried = ray.put(source.carried(LEARNER_FOLDER)) if any(far) else None
        sources = [carried if is_far else source for is_far in far]
        learner = InLearner(
            lambda rank: functools.partial(in_learner.read_learner, source=sources[rank])
        )
    state["learner_group"]["learner"] = learner
    return state


def hold(algorithm: Any) -> dict[str, Any]:
    """Have each Learner keep what undoes a restore."""
    remote.on_learners(algorithm.learner_group, lambda _: in_learner.hold)
    return {"learner_group": {"learner": InLearner(lambda _: in_learner.held)}}


def release(algorithm: Any) -> None:
    remote.on_learners(algorithm.learner_group, lambda _: in_learner.release)


def apply(algorithm: Any, state: dict[str, Any], own: dict[str, Any], changed: set[str]) -> None:
    """`own` is empty for a part of a state, such as one module's weights."""
    group = algorithm.learner_group
    learner = state.get("learner_group", {}).get("learner")
    for unknown in state.get("learner_group", {}).keys() - {"learner"}:
        raise CheckpointError(printable(f"learner_group has no component {unknown!r}."))
    weights, untouched = None, list[str]()
    if learner is not None:
        if "module_ids" in own:
            _match_modules(algorithm, own, changed)
        ranks = own.get("ranks", []) if len(own.get("ranks", [])) == len(group) else []
        if not isinstance(learner, InLearner):
            shared = learner if group.is_local else ray.put(learner)
            learner = InLearner(lambda _: functools.partial(in_learner.given, state=shared))
        # A stock state does not say at which step its schedules stood.
        timestep = _steps_sampled(algorithm) if "metrics_logger" in state else None
        trainable, untouched, warnings = remote.on_learners(
            group,
            lambda rank: functools.partial(
                in_learner.set_learner,
                fetch=learner.job(rank),
                own=ranks[rank] if rank and ranks else None,
                whole="module_ids" in own,
                keep_trainable="policies_to_train" in changed,
                timestep=timestep,
            ),
        )[0]
        algorithm.config["policies_to_train"] = group.config["policies_to_train"] = trainable
        for warning in warnings:
            logger.warning("%s", warning)
        with sharing_memory():
            weights = acting_weights(algorithm)
        _sync_offline_evaluation(algorithm)
    elif not own:
        _set_runners_weights(algorithm, state)
    _set_runners(algorithm, state, own, changed, weights, untouched)


def set_weights(algorithm: Any, weights: dict[str, Any]) -> None:
    algorithm.set_state({"learner_group": {"learner": {"rl_module": weights}}})


def make_room_for(algorithm: Any, module_id: str) -> None:
    """Stock's `restore` drops added modules, so a callback that counts anew can add them again."""
    on_runners = algorithm._ckpt.restored_modules.pop(module_id, None)
    if on_runners is None or module_id not in algorithm.config.policies:
        return
    logger.warning(
        "The module %s came back from the checkpoint, and `add_module` now replaces it. If a "
        "callback counts the league's modules, list its counter in `checkpoint_attributes`.",
        printable(module_id),
    )
    algorithm.remove_module(module_id, remove_from_env_runners=on_runners)


def acting_weights(algorithm: Any) -> dict[str, Any]:
    state = algorithm.learner_group.get_state("learner/rl_module", inference_only=True)["learner"]
    return {key: state[key] for key in ("rl_module", "weights_seq_no")}


def set_acting_weights(runner: Any, weights: dict[str, Any] | None) -> None:
    if weights is not None and getattr(runner, "module", None) is not None:
        runner._weights_seq_no = 0  # or it would ignore weights that are older than its own
        runner.set_state(dict(weights))


def replay(algorithm: Any, probes: dict[str, Any]) -> list[Difference]:
    job = functools.partial(in_learner.replay, probes=probes)
    return remote.on_first_learner(algorithm.learner_group, job)


def land(algorithm: Any, own: dict[str, Any]) -> list[str]:
    """The remote Learners' generators. Returns why the result is not exact."""
    group, ranks = algorithm.learner_group, own.get("ranks", [])
    if len(ranks) != len(group):
        return [] if compat.is_asynchronous(algorithm) else ["num_learners has changed"]
    if ranks:
        remote.on_learners(group, lambda rank: functools.partial(in_learner.land, own=ranks[rank]))
    return []


def _set_runners(
    algorithm: Any,
    state: dict[str, Any],
    own: dict[str, Any],
    changed: set[str],
    weights: dict[str, Any] | None,
    untouched: list[str],
) -> None:
    """The runners that sample keep their own weights of the `untouched` modules, as on stock."""
    central = {**state, **state.get("env_runner", {})}
    central = {name: central[name] for name in runners.PIPELINES if name in central}
    strict = "stock" in own
    if strict and algorithm.config.is_online and len(central) < len(runners.PIPELINES):
        raise CheckpointError("The checkpoint has no env_runner with its two connector folders.")
    for name, saved in central.items():
        if (pipeline := getattr(algorithm, name, None)) is not None:
            connectors.set_by_name(pipeline, saved, name, strict)
    if "mapping" in own and "policy_mapping_fn" not in changed:
        runners.set_mapping(algorithm, own["mapping"])
        for group in runners.groups(algorithm).values() if strict else ():
            remote.on_runners(
                group, lambda _: functools.partial(runners.set_mapping, saved=own["mapping"])
            )
    steps = state.get("env_runner", {}).get(NUM_ENV_STEPS_SAMPLED_LIFETIME)
    steps = _steps_sampled(algorithm) if own else steps
    for name, group in runners.groups(algorithm).items():
        saved = own.get("runners", {}).get(name, {})
        count = group.num_remote_env_runners()
        slot = state.get("eval_env_runner", {}) if name == "eval" else {}
        common = {
            "pipelines": {**central, **{k: slot[k] for k in runners.PIPELINES if k in slot}},
            "strict": strict and name == "train",
            "steps": steps,
            "changed": changed,
        }
        sent = weights
        if weights and name == "train" and algorithm.config.is_multi_agent:
            wanted = {m: w for m, w in weights["rl_module"].items() if m not in untouched}
            sent = {**weights, "rl_module": wanted}
        both = sent, ray.put(sent) if sent and count else None

        def job(index: int, s: Any = saved, n: int = count, c: Any = common, w: Any = both) -> Any:
            share = runners.share_of(s, index, n)
            share = share and runners.without_flight(share)
            return functools.partial(_set_runner, weights=w[bool(index)], own=share, **c)

        remote.on_runners(group, job, setting_up=True)


def _set_runner(
    runner: Any, weights: Any, own: Any, pipelines: Any, strict: bool, steps: Any, changed: set[str]
) -> None:
    set_acting_weights(runner, remote.fetched(weights))
    if steps is not None:
        runner.set_state({NUM_ENV_STEPS_SAMPLED_LIFETIME: steps})
    for name, saved in pipelines.items() if own is None else ():
        connectors.set_by_name(getattr(runner, runners.PIPELINES[name]), saved, name, strict)
    runners.set_own(runner, own, changed)


def _set_runners_weights(algorithm: Any, state: dict[str, Any]) -> None:
    """Those of a state that has none for the Learner. They last until the next weight sync."""
    for name, group in runners.groups(algorithm).items():
        slot = state.get("eval_env_runner" if name == "eval" else "env_runner", {})
        if weights := remote.fetched(slot.get("rl_module")):
            job = functools.partial(_load_some, weights=weights)
            told = remote.on_runners(group, remote.same_for_all(job)).values()
            for message in {line for lines in told for line in lines} - algorithm._ckpt.said:
                algorithm._ckpt.said.add(message)
                logger.warning("%s", message)


def _load_some(runner: Any, weights: dict[str, Any]) -> list[str]:
    if (module := getattr(runner, "module", None)) is None:
        return []
    if not runner.config.is_multi_agent and DEFAULT_ID not in weights:
        weights = {DEFAULT_ID: weights}
    leftovers = modules.check_some(module, weights)
    modules.set_all(module, weights)
    return [each.message(owner) for owner, each in leftovers.items()]


def _sync_offline_evaluation(algorithm: Any) -> None:
    if (group := getattr(algorithm, "offline_eval_runner_group", None)) is not None:
        seconds = algorithm.config.offline_evaluation_timeout_s
        group.foreach_runner(
            lambda runner: setattr(runner, "_weights_seq_no", 0), timeout_seconds=seconds
        )
        group.sync_weights(
            from_worker_or_learner_group=algorithm.learner_group,
            inference_only=algorithm.config.offline_eval_rl_module_inference_only,
        )


def _match_modules(algorithm: Any, own: dict[str, Any], changed: set[str]) -> None:
    """Add and remove modules, as the saved run had done by then."""
    group = algorithm.learner_group
    live = remote.on_first_learner(group, in_learner.module_ids)
    online = algorithm.env_runner_group is not None
    samplers = own.get("runners", {}).get("train")
    acting = samplers[max(samplers)].get("inference_only") if samplers else None
    for module_id in (m for m in own["module_ids"] if m not in live):
        if module_id not in own.get("specs", {}) or not algorithm.config.is_multi_agent:
            raise CheckpointError(
                printable(f"The config has no module {module_id!r}, only {live}.")
            )
        spec, overrides = pickling.loads(own["specs"][module_id])
        # The Learner builds all of a module whatever the spec says, and a runner does not.
        spec.inference_only = (acting or {}).get(module_id, spec.inference_only)
        acts = online and (acting is None or module_id in acting)
        algorithm.add_module(module_id, spec, config_overrides=overrides, add_to_env_runners=acts)
        algorithm._ckpt.restored_modules[module_id] = acts
    for module_id in (m for m in live if m not in own["module_ids"]):
        if "policies" in changed and module_id in algorithm._ckpt.given["policies"]:
            continue  # which the strict load reports
        if "runners" in own and algorithm.config.is_multi_agent:
            algorithm.remove_module(module_id, remove_from_env_runners=online)


def _steps_sampled(algorithm: Any) -> int:
    offline = algorithm.metrics.peek(NUM_ENV_STEPS_SAMPLED_LIFETIME, default=0)
    key = ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
    return int(algorithm.metrics.peek(key, default=offline))


def _sees(group: Any, folder: str, only: int | None = None) -> list[bool]:
    """For each Learner, whether it has this very folder under the same path."""
    look = functools.partial(in_learner.identity, path=folder)
    here = look(None)
    return [
        bool(there) and there == here for there in remote.on_learners(group, lambda _: look, only)
    ]
