"""What another build would make, of which the twin as a copy of this run's cannot tell.

That is all of a stock Algorithm whose build we never saw. Of any other, it is the unsaved values
that the user's set-up code drew at random, such as a fixed projection.
"""

import contextlib
import copy
from collections.abc import Iterator

import numpy as np
import torch
from ray.rllib.utils.debug import update_global_seed_if_necessary

from rllib_ckpt.rllib.as_built import AsBuilt, freeze_learner, freeze_runner
from rllib_ckpt.rllib.origins import is_users_class
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.pickling.stand_ins import Absent
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, EnvRunner, ModelV2, RLModule, RLModuleSpec
from rllib_ckpt.rllib.user_state import ownership
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN, Path, attributes, leaves
from rllib_ckpt.verification import survey
from rllib_ckpt.verification.members import kept_for
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.twin import Live, Side, use_no_resources

BUILD_SECONDS = 120.0  # for a build that nobody has timed
_SAMPLE = 256


def rebuilt(live: Live, like: Side) -> AsBuilt:
    mirror.afresh(BUILD_SECONDS)
    snapshot, config = live.snapshot, live.algorithm.config.copy(copy_frozen=False)
    use_no_resources(config)
    learner, runners = None, {}
    if like.learner is not None:
        with OnCpu():
            group = config.build_learner_group(rl_module_spec=like.learner._module_spec)
        try:
            learner = freeze_learner(group._learner, weights=False)
        finally:
            versions.shut_down(group._learner)
            group.shutdown()
    if like.runner is not None:
        build = _new_runner if like.learner is not None else _new_worker
        base = config if snapshot.group_name == "train" else config.get_evaluation_config_object()
        with OnCpu():
            runner = build(live, like, base)
        runners[snapshot.index] = freeze_runner(runner, weights=False)
    return AsBuilt(snapshot.own, learner, runners, BUILD_SECONDS)


def _new_runner(live: Live, like: Side, config: AlgorithmConfig) -> EnvRunner:
    runner = object.__new__(type(like.runner))

    def lend_env() -> None:  # the user's connector factories may read its spaces
        runner.env = env = Absent("env")
        one, every = live.spaces["__env_single__"], live.spaces["__env__"]
        vars(env).update(single_observation_space=one[0], single_action_space=one[1])
        vars(env).update(observation_space=every[0], action_space=every[1], unwrapped=env)

    added = {i: (m.observation_space, m.action_space) for i, m in like.acting().items()}
    spaces = {**added, **live.algorithm.spaces}
    runner.make_env = lend_env
    runner.__init__(config=config, worker_index=like.runner.worker_index, spaces=spaces)
    del runner.make_env
    return runner


def _new_worker(live: Live, like: Side, config: AlgorithmConfig) -> EnvRunner:
    specs = {i: copy.copy(spec) for i, spec in like.runner.policy_dict.items()}
    for spec in specs.values():  # each holds a whole config
        if isinstance(spec.config, AlgorithmConfig):
            spec.config = spec.config.copy(copy_frozen=False).resources(num_gpus=0)
        else:
            spec.config = {**(spec.config or {}), "num_gpus": 0}
    config["input_"], config["output"] = "sampler", None
    config["policies"], config["policy_map_capacity"] = specs, 10**9
    update_global_seed_if_necessary("torch", config.seed)
    return type(like.runner)(
        env_creator=lambda _: None,
        config=config,
        spaces=live.algorithm.spaces,
        default_policy_class=like.runner.default_policy_class,
    )


@contextlib.contextmanager
def redrawn(twin: Side, built: AsBuilt) -> Iterator[None]:
    """For the block that restores.

    A network can be built by itself, so the twin's takes what another build has drawn. Any other
    array that looks drawn goes into `twin.doubts`, unless it is restored or a seed fixes it.
    """
    rebuilt = _redraw_networks(twin, built)
    found = _candidates(twin, without=rebuilt)
    first = {path: [array.clone() for array in arrays] for path, arrays in found.items()}
    for arrays in found.values():
        disturb(arrays)
    marked = {path: [array.clone() for array in arrays] for path, arrays in found.items()}
    yield
    after = survey.survey(twin) if found else {}
    for path in (path for path in found if path in after):
        held = {array.data_ptr() for array in arrays_in(after[path].value)}
        for array, mark, value in zip(found[path], marked[path], first[path], strict=True):
            if array.data_ptr() in held and torch.equal(array, mark):
                array.copy_(value)
                if path not in twin.doubts:
                    twin.doubts.append(path)


def arrays_in(value: object, depth: int = 2) -> list[torch.Tensor]:
    """The float arrays in a value that look drawn, as tensors that share their memory."""
    found = []
    for _, leaf in leaves(value):
        if isinstance(leaf, survey.NOT_STATE):
            continue
        if isinstance(leaf, torch.nn.Module):
            found += arrays_in(list(leaf.parameters()))
        elif isinstance(leaf, np.ndarray) and leaf.dtype in (np.float32, np.float64):
            found += [torch.from_numpy(leaf)] if leaf.flags.carray else []
        elif torch.is_tensor(leaf) and not torch.nn.parameter.is_lazy(leaf):
            found += [leaf.detach()] if leaf.is_floating_point() and not leaf.is_sparse else []
        elif depth and is_users_class(type(leaf)):
            found += arrays_in(attributes(leaf), depth - 1)
    return list({array.data_ptr(): array for array in found if _looks_drawn(array)}.values())


def disturb(arrays: list[torch.Tensor]) -> None:
    for array in arrays:
        array.mul_(-0.7)  # a hash may read only the signs


def _redraw_networks(twin: Side, built: AsBuilt) -> set[int]:
    """Returns the ids of the attribute holders in the networks that could be built again."""
    holders, known = set(), kept_for(built.token)
    for name, network in twin.networks().items():
        if name not in known:
            known[name] = _draw_again(twin, name, built.seconds)
        if (drawn := known[name]) is None:
            continue
        for each in (network, twin.acting().get(name)):
            slots, values = survey.of_network(each), thaw(drawn)
            holders |= {id(slot.holder) for slot in slots.values()}
            for path in values.keys() & slots.keys():
                survey.replace(slots[path], path, values)
    return holders


def _draw_again(twin: Side, name: str, seconds: float) -> Frozen | None:
    """The unsaved attributes in which two builds differ. None if the network is not built again."""
    network = twin.networks()[name]
    layers = network.modules() if isinstance(network, torch.nn.Module) else []
    if not any(is_users_class(type(layer)) for layer in layers):
        return None
    builds, mine, is_seeded = [], _unsaved(network), twin.algorithm.config.seed is not None
    for seed in (1, 1 if is_seeded else 2):
        mirror.afresh(seconds)
        try:
            with OnCpu(), rngs_preserved(seed):
                builds.append(_unsaved(_built_again(twin, name)))
        except Exception:
            return None  # which leaves it to the doubts
    values = {}
    for path in survey.differences(*builds).keys() & mine.keys():
        for build in builds:
            if path in build and survey.differences({path: mine[path]}, {path: build[path]}):
                values[path] = build[path].value
    return freeze(values)


def _built_again(twin: Side, name: str) -> RLModule | ModelV2:
    if twin.learner is not None:
        return RLModuleSpec.from_module(twin.networks()[name]).build()
    model, _ = thaw(freeze(twin.policies()[name]))._init_model_and_dist_class()
    return model


def _unsaved(network: object) -> survey.Survey:
    slots = survey.of_network(network)
    return {path: slot for path, slot in slots.items() if slot.kind is survey.Kind.UNSAVED}


def _candidates(twin: Side, without: set[int]) -> dict[Path, list[torch.Tensor]]:
    """Those of the Algorithm and of callbacks are left out, as no stage of a check runs them."""
    found, seen = {}, set[int]()
    is_seeded = twin.algorithm.config.seed is not None
    for path, slot in survey.survey(twin).items():
        holder: type = type(slot.holder)
        if type(slot.value) in PLAIN:
            continue
        if is_seeded and not ownership.makes_unseeded_generator(holder):
            continue
        is_run = survey.is_run(path)
        if slot.kind is survey.Kind.UNSAVED and is_run and id(slot.holder) not in without:
            arrays = [array for array in arrays_in(slot.value) if array.data_ptr() not in seen]
            seen.update(array.data_ptr() for array in arrays)
            if arrays:
                found[path] = arrays
    return found


def _looks_drawn(array: torch.Tensor) -> bool:
    """Numbers that people type have few digits, and those of a grid or a schedule are in order."""
    values = array.reshape(-1)[:_SAMPLE].double()
    if len(values.unique()) < 4 or (values.diff() >= 0).all() or (values.diff() <= 0).all():
        return False
    is_short = torch.isclose(values, values.round(decimals=4), rtol=2e-7, atol=0)
    return bool(is_short.double().mean() < 0.5)
