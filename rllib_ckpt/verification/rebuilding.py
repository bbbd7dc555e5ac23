"""The parts of a stock Algorithm whose building we never saw, built a second time, with no env."""

import copy

from ray.rllib.utils.debug import update_global_seed_if_necessary

from rllib_ckpt.rllib.as_built import AsBuilt, freeze_learner, freeze_runner
from rllib_ckpt.rllib.copying.stand_ins import Absent
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import AlgorithmConfig, EnvRunner
from rllib_ckpt.verification.on_cpu import on_cpu
from rllib_ckpt.verification.process import mirror
from rllib_ckpt.verification.twin import Live, Side, use_no_resources

BUILD_SECONDS = 120.0  # for a build that nobody has timed


def rebuilt(live: Live, like: Side) -> AsBuilt:
    mirror.afresh(BUILD_SECONDS)
    snapshot, config = live.snapshot, live.algorithm.config.copy(copy_frozen=False)
    use_no_resources(config)
    learner, runners = None, {}
    if like.learner is not None:
        with on_cpu():
            group = config.build_learner_group(rl_module_spec=like.learner._module_spec)
        try:
            learner = freeze_learner(group._learner, weights=False)
        finally:
            versions.shut_down(group._learner)
            group.shutdown()
    if like.runner is not None:
        build = _new_runner if like.learner is not None else _new_worker
        base = config if snapshot.group_name == "train" else config.get_evaluation_config_object()
        with on_cpu():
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
