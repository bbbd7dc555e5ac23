"""A check on the new API stack, where a Learner learns and an EnvRunner acts.

The Protocols in `__init__.py` say what each public function and method does.
"""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers.vector import DictInfoToList
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.vector.sync_vector_multi_agent_env import SyncVectorMultiAgentEnv
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, MultiAgentEpisodeReplayBuffer
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.as_built import AsBuilt, freeze_alone, freeze_holder
from rllib_ckpt.rllib.learner import untrained_ids
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.pickling.copies import Absent, Frozen, shallow
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    AlgorithmConfig,
    EnvRunner,
    Learner,
    MultiAgentBatch,
    RLModule,
    RLModuleSpec,
)
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.state.convert import sharing_memory
from rllib_ckpt.state.origins import is_a, is_framework
from rllib_ckpt.state.tree import preserved
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.verification import playback, survey
from rllib_ckpt.verification.playback import Spaces, Step
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.survey import Kind, Slot, Slots, Survey

# A Learner's tables, by what their keys are.
_BY_ID = ("_module_optimizers", "_lr_schedulers", "_grad_scalers")
_BY_NAME = ("_named_optimizers", "_optimizer_name_to_module", "_ckpt_optimizers")
_BY_OPTIMIZER = ("_optimizer_parameters", "_optimizer_lr_schedules")


class _Side:
    def __init__(self, algorithm: Algorithm, learner: Learner, runner: EnvRunner) -> None:
        self.algorithm, self.learner, self.runner = algorithm, learner, runner
        learner.config["num_learners"] = 0  # a copy has no others to wait for
        # Or a restore would take this for an edit of the run's, and undo it.
        getattr(learner, "_ckpt_start", {})["num_learners"] = 0

    def networks(self) -> dict[str, RLModule]:
        return modules.of(self.learner)

    def targets(self) -> list[Any]:
        return []

    def optimizing(self) -> list[Learner]:
        return [self.learner]

    def survey(self) -> Survey:
        own = survey.of_algorithm(self.algorithm, saves_counters=hasattr(self.algorithm, "_ckpt"))
        return dict([*own, *self._of_learner(), *self._of_runner()])

    def _of_learner(self) -> Slots:
        path, learner = ("learner",), self.learner
        yield from survey.of_fields(learner, path)
        yield from survey.of_config(learner.config, path)
        # A function that decides may need a batch.
        ids = [] if callable(learner.config.policies_to_train) else learner.module.keys()
        trains = {module_id: learner.should_module_be_updated(module_id) for module_id in ids}
        yield (*path, "should_module_be_updated"), Slot(trains)
        for module_id, module in self.networks().items():
            yield from survey.of_network(module, (*path, "rl_module", module_id))
            if hasattr(learner, "entropy_coeff_schedulers_per_module"):
                schedule = learner.entropy_coeff_schedulers_per_module[module_id]
                name = (*path, "entropy_coeff_schedulers_per_module", module_id)
                yield name, Slot(schedule._curr_value, Kind.UNSAVED, schedule, "_curr_value")
        for name, optimizer in learner._named_optimizers.items():
            yield from survey.of_optimizer(optimizer, (*path, "optimizer", name))
        yield from survey.of_pipeline(learner._learner_connector, (*path, "learner_connector"))

    def _of_runner(self) -> Slots:
        if (runner := self.runner) is None:
            return
        path = ("env_runner",)
        yield from survey.of_callbacks(runner, path)
        if runner.config.is_multi_agent and hasattr(self.algorithm, "_ckpt"):
            trained = runner.config.policies_to_train
            is_listing = trained is not None and not callable(trained)
            yield (*path, "policies_to_train"), Slot(sorted(trained) if is_listing else None)
        for module_id, module in modules.of(runner).items():
            unsent = modules.training_only(self.networks().get(module_id))  # which no sync fills
            for where, slot in survey.of_network(module, (*path, "rl_module", module_id)):
                if not f"{where[-1]}.".startswith(unsent):
                    yield where, slot
        for name, pipeline in connectors.pipelines_of(runner).items():
            yield from survey.of_pipeline(pipeline, (*path, name))

    def play(self, spaces: Spaces, steps: list[Step], explore: bool) -> tuple[dict[str, Any], Any]:
        runner, many = self.runner, self.runner.config.is_multi_agent
        env, runner.num_envs = playback.env_of(spaces, steps, explore, many), 1
        if many:
            runner.env = SyncVectorMultiAgentEnv([lambda: env])
        else:
            runner.env = DictInfoToList(gym.vector.SyncVectorEnv([lambda: env]))
        runner._callbacks, runner._env_runner_state_server = [playback.Quiet()], None
        runner.episodes_to_numpy = True
        for name in [name for name in vars(runner.config) if name.startswith("callbacks_on_")]:
            runner.config[name] = None
        runner.config["restart_failed_sub_environments"] = False  # which would make a real env
        # Not a subclass's `sample`, which may write files.
        stock = MultiAgentEnvRunner if many else SingleAgentEnvRunner
        episodes = stock.sample(runner, num_episodes=1, explore=explore)
        if many:
            seen = {agent: _outputs(each) for agent, each in episodes[0].agent_episodes.items()}
        else:
            seen = _outputs(episodes[0])
        return {**seen, "actions": env.actions}, episodes

    def played_inputs(self, samples: Frozen | None) -> dict[str, Any]:
        last = getattr(self.runner, "_cached_to_module", None) or {}
        return last if self.learner.config.is_multi_agent else {DEFAULT_ID: last}

    def batches(self) -> dict[str, Any]:
        return getattr(self.learner, "_ckpt_batch", {})

    def learn_from_samples(self, samples: Any, is_replayed: bool) -> dict[str, Any]:
        config, many = self.learner.config, self.learner.config.is_multi_agent
        if is_replayed:
            buffer = MultiAgentEpisodeReplayBuffer() if many else EpisodeReplayBuffer()
            buffer.rng = np.random.default_rng(0)
            buffer.add(samples)
            samples = buffer.sample(
                num_items=playback.EXPLORED,
                n_step=1,
                batch_length_T=0,
                gamma=config.gamma,
                sample_episodes=True,
            )
        with preserved(vars(config), **playback.AS_ONE_FRAGMENT):
            return self._learn(episodes=samples)

    def learn_from_batches(self, batches: dict[str, Any]) -> dict[str, Any]:
        return self._learn(batch=MultiAgentBatch(batches, max(map(len, batches.values()))))

    def _learn(self, **data: Any) -> dict[str, Any]:
        learner, losses = self.learner, {}
        compute = learner.compute_losses

        def recorded(**kwargs: Any) -> Any:
            losses.update(found := compute(**kwargs))
            return found

        peek = (self.algorithm or learner).metrics.peek
        sampled, trained = "num_env_steps_sampled_lifetime", "num_env_steps_trained_lifetime"
        timesteps = {
            sampled: peek(("env_runners", sampled), default=peek(sampled, default=0)),
            trained: peek(("learners", "__all_modules__", trained), default=0),
        }
        # IMPALA's own `update` only queues the batch for a thread.
        update = Learner.update if is_a(learner, "IMPALALearner") else type(learner).update
        with preserved(learner, compute_losses=recorded):
            update(learner, timesteps=timesteps, **data)
        loss = {name: torch.as_tensor(value).detach() for name, value in losses.items()}
        weights = {name: survey.weights(each) for name, each in self.networks().items()}
        return {"loss": loss, "weights": weights, **survey.carried_on(learner)}

    def build_anew(
        self, config: AlgorithmConfig, of_runner: AlgorithmConfig, spaces: Spaces
    ) -> tuple[Frozen, Frozen | None]:
        with OnCpu():
            group = config.build_learner_group(rl_module_spec=self.learner._module_spec)
        try:
            learner = freeze_holder(group._learner, weights=False)
        finally:
            versions.shut_down(group._learner)
            group.shutdown()
        if self.runner is None:
            return learner, None
        runner = object.__new__(type(self.runner))

        def lend_env() -> None:  # the user's connector factories may read its spaces
            runner.env = env = Absent("env")
            one, every = spaces["__env_single__"], spaces["__env__"]
            vars(env).update(single_observation_space=one[0], single_action_space=one[1])
            vars(env).update(observation_space=every[0], action_space=every[1], unwrapped=env)

        acting = modules.of(self.runner)
        added = {i: (each.observation_space, each.action_space) for i, each in acting.items()}
        runner.make_env, known = lend_env, {**added, **self.algorithm.spaces}
        with OnCpu():
            runner.__init__(config=of_runner, worker_index=self.runner.worker_index, spaces=known)
        del runner.make_env
        return learner, freeze_holder(runner, weights=False)

    def build_network(self, name: str) -> RLModule:
        return RLModuleSpec.from_module(self.networks()[name]).build()

    def borrow_unsaved(self, live: "_Side") -> list[str]:
        return []


class _LoneModule(_Side):
    """An RLModule that is checked alone. It has nothing to learn or to play with."""

    def __init__(self, module: RLModule) -> None:
        self.algorithm = self.learner = self.runner = None
        self.module = module

    def networks(self) -> dict[str, RLModule]:
        return modules.by_id(self.module)

    def optimizing(self) -> list[Learner]:
        return []

    def survey(self) -> Survey:
        networks = self.networks().items()
        return dict(pair for name, each in networks for pair in survey.of_network(each, (name,)))

    def played_inputs(self, samples: Frozen | None) -> dict[str, Any]:
        return {}


def _outputs(episode: Any) -> dict[str, Any]:
    extras = episode.extra_model_outputs.items()
    outputs = {key: each.get() for key, each in extras if key not in playback.NOT_OUTPUTS}
    return {"observations": episode.get_observations(), **outputs}


def side(algorithm: Algorithm, learner: Learner | RLModule, runner: EnvRunner | None) -> _Side:
    if isinstance(learner, RLModule):
        return _LoneModule(learner)
    return _Side(algorithm, learner, runner)


def last_steps(runner: EnvRunner) -> list[Step]:
    if getattr(runner, "_shared_data", None) is None:  # it has not sampled yet
        return []
    vector = runner_envs.vector_of(runner)
    if runner.config.is_multi_agent:
        return list(zip(vector._observations, vector._infos, strict=True))
    batch = getattr(vector, "_observations", getattr(vector, "observations", None))
    episodes: list[Any] = getattr(runner, versions.EPISODES)
    infos: list[Any] = [each.get_infos(-1) if len(each.infos) else {} for each in episodes]
    return [] if batch is None else list(zip(unbatch(batch), infos, strict=False))


def env_spaces(runner: EnvRunner) -> Spaces:
    return runner.get_spaces()


def next_sync(algorithm: Algorithm, index: int) -> Callable[..., None]:
    states = {}
    if index and not hasattr(algorithm, "_ckpt"):  # stock saves only the central connectors
        for name, field in connectors.PIPELINES.items():
            pipeline = getattr(algorithm.env_runner, field, getattr(algorithm, name))
            states[field] = copy.deepcopy(pipeline.get_state())
    return functools.partial(_sync, states, algorithm.env_runner_group is not None)


def _sync(
    states: dict[str, Any], is_for_training: bool, learner: Learner, runner: EnvRunner, shares: bool
) -> None:
    if getattr(runner, "module", None) is None:
        return
    with sharing_memory(shares):
        weights = modules.get_all(learner.module, None, None, inference_only=True)
    if is_for_training and learner.config.is_multi_agent:
        untrained = untrained_ids(learner)
        weights = {name: each for name, each in weights.items() if name not in untrained}
    runner.set_state({"rl_module": weights})
    for field, state in states.items():
        getattr(runner, field).set_state(copy.deepcopy(state))


def holders(algorithm: Algorithm, built: AsBuilt) -> list[Callable[[Any], Any]]:
    if not algorithm.config.is_multi_agent or (group := algorithm.env_runner_group) is None:
        return []
    index = min(built.runners.keys() & group.healthy_worker_ids(), default=0)
    return [
        functools.partial(remote.on_first_learner, algorithm.learner_group),
        lambda job: remote.on_runners(group, job, only=[index])[index],
    ]


def members(holder: Learner | EnvRunner) -> dict[str, RLModule]:
    return getattr(getattr(holder, "module", None), "_rl_modules", {})


def frozen(holder: Learner | EnvRunner) -> dict[str, type]:
    if not is_framework(type(holder.module)):  # the user's own may tie its members together
        return {}
    found = modules.of(holder)
    ids = untrained_ids(holder) if isinstance(holder, Learner) else members(holder)
    return {module_id: type(found[module_id]) for module_id in ids}


def places(holder: Learner | EnvRunner, member: str) -> list[tuple[str, Hashable]]:
    found: list[tuple[str, Hashable]]
    found = [("module._rl_modules", member), ("module.rl_module_specs", member)]
    if not isinstance(holder, Learner):
        return found
    found += [(table, member) for table in _BY_ID]
    for name in holder._module_optimizers.get(member, ()):
        optimizer = holder._named_optimizers[name]
        found += [(table, name) for table in _BY_NAME]
        found += [(table, optimizer) for table in _BY_OPTIMIZER]
        found += [("_params", each) for each in holder._optimizer_parameters.get(optimizer, ())]
    return found


def hide(view: Learner | EnvRunner, listing: Callable[[Any], Any]) -> tuple[object, object]:
    live = view.module
    name = next(name for name, value in vars(view).items() if value is live)
    vars(view)[name] = shallow(live, _rl_modules=listing(live._rl_modules))
    return live, view.module


def saver(part: Learner | RLModule) -> Callable[[str], object]:
    if isinstance(part, Learner):
        remote.drain_thread(part, remote.longest_wait(part.config))
    return part.save_to_path


def restore_part(part: Learner | RLModule, folder: str) -> None:
    part.restore_from_path(folder)


def built_like(part: Learner | RLModule) -> Frozen:
    args, kwargs = part.get_ctor_args_and_kwargs()
    if not isinstance(part, Learner):
        with OnCpu():
            second = type(part)(*args, **copy.deepcopy(kwargs))
            for name, module in modules.by_id(second).items():  # a Learner may have added targets
                live = modules.by_id(part)[name]
                if hasattr(live, "make_target_networks") and live._modules.keys() - module._modules:
                    module.make_target_networks()
        return freeze_alone(second)
    config = part.config.copy(copy_frozen=False)
    vars(config).update(getattr(part, "_ckpt_start", {}), num_gpus_per_learner=0)
    with OnCpu():
        second = type(part)(config=config, module_spec=kwargs["module_spec"])
        second.build()
    try:
        return freeze_alone(second)
    finally:
        versions.shut_down(second)
