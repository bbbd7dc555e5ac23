"""Recent raw observations, played to a runner's own `sample` in place of an env.

So the whole way to the env-ready action is RLlib's real one, whatever connectors lie on it.
"""

import contextlib
import copy
from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.vector import DictInfoToList
from ray.rllib.env.base_env import convert_to_base_env
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.vector.sync_vector_multi_agent_env import SyncVectorMultiAgentEnv
from ray.rllib.evaluation.sampler import SyncSampler
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_ckpt.rllib.envs.nesting import agents_of
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import EnvRunner, RLlibCallback
from rllib_ckpt.rllib.runners import runner_envs

Spaces = dict[str, Any]  # as a runner's `get_spaces` gives them

STEPS = 8
# Of those, the first are played exploring and then trained on, and the rest greedily.
EXPLORED = 5
_NOT_OUTPUTS = ("eps_id", "unroll_id", "infos", "weights_seq_no")


def remember(runner: EnvRunner) -> None:
    seen = vars(runner).setdefault("_ckpt_observations", deque(maxlen=STEPS))
    seen.extend(_current_if_known(runner)[:1])


def recent(runner: EnvRunner) -> list[Any]:
    """Pairs of observation and info. Without the callback, only the envs' last step is known."""
    return [*vars(runner).get("_ckpt_observations", ()), *_current_if_known(runner)][-STEPS:]


def _current_if_known(runner: EnvRunner) -> list[Any]:
    """A runner or vector env of the user's own keeps them elsewhere. Samples of the space serve."""
    with contextlib.suppress(Exception):
        return _current(runner)
    return []


def _current(runner: EnvRunner) -> list[Any]:
    """What the envs returned last, before any connector changed it."""
    vector = runner_envs.vector_of(runner)
    if hasattr(vector, "env_states"):
        found = [(state.last_obs, state.last_infos) for state in vector.env_states]
    elif hasattr(vector, "new_obs"):
        found = list(zip(vector.new_obs, vector.cur_infos, strict=False))
    elif getattr(runner, "_shared_data", None) is None:  # it has not sampled yet
        found = []
    elif runner.config.is_multi_agent:
        found = list(zip(vector._observations, vector._infos, strict=True))
    else:
        batch = getattr(vector, "_observations", getattr(vector, "observations", None))
        episodes: list[Any] = getattr(runner, versions.EPISODES)
        infos: list[Any] = [e.get_infos(-1) if len(e.infos) else {} for e in episodes]
        found = [] if batch is None else list(zip(unbatch(batch), infos, strict=False))
    usable = [(o, i) for o, i in found if o is not None and not (isinstance(o, dict) and not o)]
    return [(copy.deepcopy(obs), copy.copy(info)) for obs, info in usable]


class _Playback(gym.Env):
    observation_space: Any
    action_space: Any

    def __init__(self, spaces: tuple[Any, Any], steps: list[Any], explore: bool) -> None:
        self.observation_space, self.action_space = copy.deepcopy(spaces)
        self.observation_space.seed(0)
        self.steps = steps or [(self.observation_space.sample(), {}) for _ in range(STEPS)]
        self.length = EXPLORED if explore else STEPS - EXPLORED
        if not explore:
            self.steps = self.steps[EXPLORED:] + self.steps[:EXPLORED]
        self.metadata, self.actions, self.t = {}, list[Any](), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.t = 0
        return copy.deepcopy(self.steps[0][0]), copy.copy(self.steps[0][1])

    def step(self, action: Any) -> Any:
        self.actions.append(copy.deepcopy(action))
        self.t += 1
        obs, info = self.steps[self.t % len(self.steps)]
        ended = self.t >= self.length
        return copy.deepcopy(obs), float(np.sin(self.t)), False, ended, copy.copy(info)


class _MultiAgentPlayback(_Playback, MultiAgentEnv):
    def __init__(self, spaces: tuple[Any, Any], steps: list[Any], explore: bool) -> None:
        _Playback.__init__(self, spaces, steps, explore)
        self.observation_spaces = dict(self.observation_space.items())
        self.action_spaces = dict(self.action_space.items())
        self.agents = self.possible_agents = list(self.observation_spaces)
        self._agent_ids = set(self.agents)

    def step(self, action: Any) -> Any:
        obs, reward, _, ended, info = super().step(action)
        if ended:  # each agent that acted gets a last observation
            obs = copy.deepcopy({a: o for step, _ in self.steps for a, o in step.items()})
        flags = {"__all__": False}, {"__all__": ended}
        return obs, dict.fromkeys(obs, reward), *flags, {a: info.get(a, {}) for a in obs}


class Quiet(RLlibCallback):
    """In place of the user's callbacks. A mapping function may hash the episode's random id."""

    def on_episode_created(self, *, episode: Any, **kwargs: Any) -> None:
        if hasattr(episode, "id_"):
            episode.id_ = "playback"


def play(
    runner: EnvRunner, spaces: Spaces, steps: list[Any], explore: bool
) -> tuple[dict[str, Any], Any]:
    """What the runner computed and sent to the env, and the samples that it would train on."""
    for holder, name in runner_envs.own_spaces(runner):
        getattr(holder, name).seed(0)
    if compat.is_new_stack(runner.config):
        return _play_runner(runner, spaces, steps, explore)
    return _play_worker(runner, spaces, steps, explore)


def _env(is_multi_agent: bool, spaces: Spaces, steps: list[Any], explore: bool) -> _Playback:
    if is_multi_agent:
        return _MultiAgentPlayback(spaces["__env_single__"], steps, explore)
    return _Playback(spaces["__env_single__"], steps, explore)


def _play_runner(runner: EnvRunner, spaces: Spaces, steps: list[Any], explore: bool) -> Any:
    many = runner.config.is_multi_agent
    env, runner.num_envs = _env(many, spaces, steps, explore), 1
    if many:
        runner.env = SyncVectorMultiAgentEnv([lambda: env])
    else:
        runner.env = DictInfoToList(gym.vector.SyncVectorEnv([lambda: env]))
    runner._callbacks, runner._env_runner_state_server = [Quiet()], None
    runner.episodes_to_numpy = True
    for name in [name for name in vars(runner.config) if name.startswith("callbacks_on_")]:
        runner.config[name] = None
    runner.config["restart_failed_sub_environments"] = False  # which would make a real env
    # Not a subclass's `sample`, which may write files.
    stock = MultiAgentEnvRunner if many else SingleAgentEnvRunner
    episodes = stock.sample(runner, num_episodes=1, explore=explore)
    agents = episodes[0].agent_episodes if many else {"agent": episodes[0]}
    seen = {
        agent: {
            "observations": episode.get_observations(),
            **{k: v.get() for k, v in episode.extra_model_outputs.items() if k not in _NOT_OUTPUTS},
        }
        for agent, episode in agents.items()
    }
    return copy.deepcopy({**(seen if many else seen["agent"]), "actions": env.actions}), episodes


def _play_worker(worker: EnvRunner, spaces: Spaces, steps: list[Any], explore: bool) -> Any:
    env = _env(spaces.get("multi_agent", False), spaces, steps, explore)
    worker.callbacks = Quiet()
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
        policy_id: {key: value for key, value in dict.items(batch) if key not in _NOT_OUTPUTS}
        for policy_id, batch in batches.items()
    }
    return copy.deepcopy({**seen, "actions": env.actions}), batches


def env_spaces(runner: EnvRunner) -> dict[str, Any]:
    """The spaces of one env, which the old stack does not record."""
    if compat.is_new_stack(runner.config):
        return runner.get_spaces()
    env = next(iter(runner_envs.sub_envs(runner)), None)
    if not isinstance(env, MultiAgentEnv):
        policy = next(iter(runner.policy_dict.values()))
        return {"__env_single__": (policy.observation_space, policy.action_space)}
    agents = agents_of(env)
    getters = env.get_observation_space, env.get_action_space
    pair = tuple(gym.spaces.Dict({agent: get(agent) for agent in agents}) for get in getters)
    return {"__env_single__": pair, "multi_agent": True}
