"""A check on the old API stack, where the local worker's policies both learn and act.

The Protocols in `__init__.py` say what each public function and method does.
"""

import copy
import pathlib
import sys
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import gymnasium as gym
from ray.rllib.env.base_env import convert_to_base_env
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.evaluation.sampler import SyncSampler
from ray.rllib.utils.debug import update_global_seed_if_necessary

from rllib_ckpt.rllib.as_built import AsBuilt, freeze_alone, freeze_holder
from rllib_ckpt.rllib.envs.nesting import agents_of
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, shallow, thaw
from rllib_ckpt.rllib.ray_types import Algorithm, AlgorithmConfig, EnvRunner, ModelV2, Policy
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.stacks import old
from rllib_ckpt.state.origins import is_a
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import Path, preserved
from rllib_ckpt.storage.names import DEFAULT_ID, POLICY_STATE
from rllib_ckpt.verification import playback, survey
from rllib_ckpt.verification.playback import Spaces, Step
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.survey import Kind, Slots, Survey


class _Side:
    def __init__(self, algorithm: Algorithm, learner: EnvRunner | Policy) -> None:
        self.algorithm, self.learner = algorithm, learner
        self.runner: EnvRunner = None if isinstance(learner, Policy) else learner
        for policy in self.optimizing():  # a copy has no other GPUs to split a batch over
            if len(getattr(policy, "devices", ())) > 1:
                del policy.devices[1:], policy.model_gpu_towers[1:]

    def policies(self) -> dict[str, Policy]:
        return {DEFAULT_ID: self.learner} if self.runner is None else old.policies(self.runner)

    def networks(self) -> dict[str, Any]:
        return {i: getattr(policy, "model", None) for i, policy in self.policies().items()}

    def targets(self) -> list[Any]:
        return [getattr(policy, "target_model", None) for policy in self.optimizing()]

    def optimizing(self) -> list[Policy]:
        return list(self.policies().values())

    def survey(self) -> Survey:
        found = dict(survey.of_callbacks(self.runner, ("worker",)))
        for policy_id, policy in self.policies().items():
            found.update(_of_policy(policy, ("policies", policy_id)))
        found.update(survey.of_algorithm(self.algorithm, saves_counters=True))
        return found

    def play(self, spaces: Spaces, steps: list[Step], explore: bool) -> tuple[dict[str, Any], Any]:
        worker = self.runner
        env = playback.env_of(spaces, steps, explore, spaces.get("multi_agent", False))
        worker.callbacks = playback.Quiet()
        for policy in worker.policy_map.values():
            policy.callbacks = worker.callbacks
            policy.config["explore"] = explore
            policy.agent_connectors.reset(0)
        runner_envs.seed_spaces(worker, 0)
        sampler = SyncSampler(
            worker=worker,
            env=convert_to_base_env(env),
            clip_rewards=False,
            rollout_fragment_length=1,
            callbacks=worker.callbacks,
            multiple_episodes_in_batch=False,
        )
        batches = sampler.next().as_multi_agent().policy_batches
        seen = {
            policy_id: {k: v for k, v in dict.items(batch) if k not in playback.NOT_OUTPUTS}
            for policy_id, batch in batches.items()
        }
        return {**seen, "actions": env.actions}, batches

    def played_inputs(self, samples: Frozen | None) -> dict[str, Any]:
        return thaw(samples) if samples else {}

    def batches(self) -> dict[str, Any]:
        found = {i: getattr(policy, "_ckpt_batch", None) for i, policy in self.policies().items()}
        return {policy_id: batch for policy_id, batch in found.items() if batch is not None}

    def learn_from_samples(self, samples: Any, is_replayed: bool) -> dict[str, Any]:
        return self._learn(samples, playback.AS_ONE_FRAGMENT)

    def learn_from_batches(self, batches: dict[str, Any]) -> dict[str, Any]:
        return self._learn(batches, {})

    def _learn(self, batches: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        results, trains = {}, getattr(self.runner, "is_policy_to_train", None)
        for policy_id, batch in batches.items():
            policy = self.policies()[policy_id]
            if hasattr(policy, "_optimizers") and (trains is None or trains(policy_id, batch)):
                policy.callbacks = playback.Quiet()
                with preserved(policy.config, **settings):
                    stats = policy.learn_on_batch(batch).get("learner_stats", {})
                results[policy_id] = {
                    "loss": {key: value for key, value in stats.items() if "loss" in key},
                    "weights": survey.weights(policy.model),
                    **survey.carried_on(policy),
                }
        return results

    def build_anew(
        self, config: AlgorithmConfig, of_runner: AlgorithmConfig, spaces: Spaces
    ) -> tuple[Frozen, None]:
        specs = {i: copy.copy(spec) for i, spec in self.runner.policy_dict.items()}
        for spec in specs.values():  # each holds a whole config
            if isinstance(spec.config, AlgorithmConfig):
                spec.config = spec.config.copy(copy_frozen=False).resources(num_gpus=0)
            else:
                spec.config = {**(spec.config or {}), "num_gpus": 0}
        config["input_"], config["output"] = "sampler", None
        config["policies"], config["policy_map_capacity"] = specs, 10**9
        with OnCpu():
            update_global_seed_if_necessary("torch", config.seed)
            worker = type(self.runner)(
                env_creator=lambda _: None,
                config=config,
                spaces=self.algorithm.spaces,
                default_policy_class=self.runner.default_policy_class,
            )
        return freeze_holder(worker, weights=False), None

    def build_network(self, name: str) -> ModelV2:
        model, _ = thaw(freeze(self.policies()[name]))._init_model_and_dist_class()
        return model

    def borrow_unsaved(self, live: "_Side") -> list[str]:
        unsaved = {
            i: each for i, each in live.policies().items() if old.is_left_out(live.runner, i)
        }
        for policy_id, policy in unsaved.items():
            self.runner.policy_map[policy_id] = thaw(freeze(policy))
        return [f"{name}, as checkpoint_trainable_policies_only is on" for name in unsaved]


def _of_policy(policy: Policy, path: Path) -> Slots:
    yield from survey.of_fields(policy, path)
    yield from survey.of_config(policy.config, path)
    yield from survey.of_network(getattr(policy, "model", None), (*path, "weights"))
    target = next(iter(getattr(policy, "target_models", {}).values()), None)
    yield from survey.of_network(target, (*path, "target_model"), with_fields=False)
    yield from _of_exploration(getattr(policy, "exploration", None), (*path, "exploration"))
    for position, optimizer in enumerate(getattr(policy, "_optimizers", [])):
        yield from survey.of_optimizer(optimizer, (*path, "optimizer", position))
    for name in ("agent_connectors", "action_connectors"):
        yield from survey.of_pipeline(getattr(policy, name), (*path, name))


def _of_exploration(exploration: object, path: Path) -> Slots:
    for where, slot in survey.of_fields(exploration, path):
        if slot.kind is Kind.UNSAVED and is_a(slot.value, "Exploration"):
            yield from _of_exploration(slot.value, where)  # which has wiring of its own
        else:
            yield where, slot


def side(algorithm: Algorithm, learner: EnvRunner | Policy, runner: None) -> _Side:
    return _Side(algorithm, learner)


def last_steps(runner: EnvRunner) -> list[Step]:
    vector = runner_envs.vector_of(runner)
    if hasattr(vector, "env_states"):  # of a multi-agent env
        return [(state.last_obs, state.last_infos) for state in vector.env_states]
    return list(zip(vector.new_obs, vector.cur_infos, strict=False))


def env_spaces(runner: EnvRunner) -> Spaces:
    # A worker does not record the spaces of one env.
    env = next(iter(runner_envs.sub_envs(runner)), None)
    if not isinstance(env, MultiAgentEnv):
        policy = next(iter(runner.policy_dict.values()))
        return {"__env_single__": (policy.observation_space, policy.action_space)}
    agents = agents_of(env)
    getters = env.get_observation_space, env.get_action_space
    pair = tuple(gym.spaces.Dict({agent: get(agent) for agent in agents}) for get in getters)
    return {"__env_single__": pair, "multi_agent": True}


def next_sync(algorithm: Algorithm, index: int) -> None:
    pass


def holders(algorithm: Algorithm, built: AsBuilt) -> list[Callable[[Any], Any]]:
    return [lambda job: job(algorithm.env_runner)]


def members(holder: EnvRunner) -> dict[str, Policy | bytes]:
    # Asking the PolicyMap would change its order of eviction.
    loaded, stashed = holder.policy_map.cache, holder.policy_map._policy_state_refs
    return {i: loaded[i] if i in loaded else stashed[i].binary() for i in holder.policy_map}


def frozen(holder: EnvRunner) -> dict[str, type]:
    classes = {name: spec.policy_class for name, spec in holder.policy_dict.items()}
    classes |= {name: type(each) for name, each in holder.policy_map.cache.items()}
    return {i: classes[i] for i in old.untrained(holder) if not old.is_left_out(holder, i)}


def places(holder: EnvRunner, member: str) -> list[tuple[str, Hashable]]:
    return [(table, member) for table in ("policy_map", "policy_dict", "filters", "preprocessors")]


def hide(view: EnvRunner, listing: Callable[[Any], Any]) -> tuple[object, object]:
    # The hidden policies that are stashed in the object store stay there.
    live = view.policy_map
    view.policy_map = policies = shallow(live, capacity=sys.maxsize, _deque=deque(live._deque))
    policies.cache, policies._valid_keys = listing(live.cache), listing(dict.fromkeys(live, True))
    if stashed := [name for name in policies if name not in live.cache]:
        with rngs_preserved():  # a network draws its first weights
            for name in stashed:
                policies[name]
    return live, policies


def saver(part: Policy) -> Callable[[str], object]:
    def save(folder: str) -> None:
        pathlib.Path(folder, POLICY_STATE).write_bytes(pickler.dumps(part.get_state()))

    return save


def restore_part(part: Policy, folder: str) -> None:
    part.set_state(pickler.loads(pathlib.Path(folder, POLICY_STATE).read_bytes()))


def built_like(part: Policy) -> Frozen:
    config = {**part.config, **getattr(part, "_ckpt_scalars", {}), "num_gpus": 0}
    with OnCpu():
        second = type(part)(part.observation_space, part.action_space, config)
    return freeze_alone(second)
