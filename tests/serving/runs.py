"""Small real training runs, and what their evaluation runners sent to the env."""

import copy
import functools
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors import env_to_module
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.connectors.module_to_env import NormalizeAndClipActions
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.view_requirement import ViewRequirement

import rllib_ckpt as rc

LENGTH = 6
VECTOR = Box(-1.0, 5.0, (3,))
IMAGE = Box(0.0, 1.0, (8, 8, 1))
PIXELS = Box(0, 3, (8, 8, 3), np.uint8)
# Its keys are not in sorted order.
NESTED = Dict([("z", VECTOR), ("a", Discrete(3)), ("m", Tuple([MultiDiscrete([2, 3]), VECTOR]))])
SORTED = Dict(a=Discrete(3), b=MultiBinary(2), m=Tuple([MultiDiscrete([2, 3]), VECTOR]), z=VECTOR)
CHOICE = Discrete(7)
TORQUE = Box(np.float32([-2, 0]), np.float32([2, 0.02]))
MIXED = Dict(move=TORQUE, pick=CHOICE, switches=MultiDiscrete([2, 3]))
CONV = [[4, [4, 4], 2], [4, [4, 4], 1]]

# By agent, each episode's steps: the observation, the reward that came with it, and the action.
SENT: dict[object, list[list[tuple]]] = {}


class Noise(gym.Env):
    """Random observations and rewards from given spaces. It notes what it is sent."""

    def __init__(self, config, agent=None):
        self.observation_space, self.action_space = copy.deepcopy(config["spaces"])
        seed = sum(str(agent).encode())
        self.observation_space.seed(seed)
        self.rng, self.agent = np.random.default_rng(seed), agent

    def reset(self, *, seed=None, options=None):
        self.steps, self.last = [], (self.observation_space.sample(), None)
        return copy.deepcopy(self.last[0]), {}

    def step(self, action):
        self.steps.append((*self.last, copy.deepcopy(action)))
        self.last = self.observation_space.sample(), float(self.rng.normal() * 3)
        done = len(self.steps) == LENGTH
        if done:
            SENT.setdefault(self.agent, []).append(self.steps)
        return *copy.deepcopy(self.last), done, False, {}


class Reversed(Noise):
    """Returns an OrderedDict, with its keys in another order than its space's."""

    def reset(self, **kwargs):
        return self._reversed(*super().reset(**kwargs))

    def step(self, action):
        return self._reversed(*super().step(action))

    def _reversed(self, obs, *rest):
        self.last = OrderedDict(reversed(obs.items())), self.last[1]
        return copy.deepcopy(self.last[0]), *rest


class Team(MultiAgentEnv):
    def __init__(self, config):
        super().__init__()
        self.envs = {agent: Noise({"spaces": s}, agent) for agent, s in config["spaces"].items()}
        self.agents = self.possible_agents = list(self.envs)
        self.observation_spaces = {a: env.observation_space for a, env in self.envs.items()}
        self.action_spaces = {a: env.action_space for a, env in self.envs.items()}
        self.observation_space = Dict(self.observation_spaces)
        self.action_space = Dict(self.action_spaces)

    def reset(self, *, seed=None, options=None):
        return {agent: env.reset()[0] for agent, env in self.envs.items()}, {}

    def step(self, actions):
        steps = {agent: env.step(actions[agent]) for agent, env in self.envs.items()}
        obs, rewards, done = ({a: step[i] for a, step in steps.items()} for i in range(3))
        return obs, rewards, done | {"__all__": all(done.values())}, {"__all__": False}, {}


class Doubled(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        return super()._forward(batch | {"obs": batch["obs"] * 2}, **kwargs)


class Scaled(SingleAgentObservationPreprocessor):
    def __init__(self, by=1.0):
        super().__init__()
        self.by = by

    def preprocess(self, observation, episode):
        return observation * self.by


class Shifted(Scaled):
    """RLlib records no arguments for a connector that inherits its constructor."""

    def preprocess(self, observation, episode):
        return observation + self.by


class StackedFrames(TorchModelV2, torch.nn.Module):
    """Frame stacking as the old stack does it, with a view of the last three observations."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        torch.nn.Module.__init__(self)
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.layer = torch.nn.Linear(3 * obs_space.shape[0], int(num_outputs) + 1)
        self.view_requirements["frames"] = ViewRequirement("obs", obs_space, shift="-2:0")

    def forward(self, input_dict, state, seq_lens):
        self.outputs = self.layer(input_dict["frames"].flatten(1)) / 10
        return self.outputs[:, 1:], []

    def value_function(self):
        return self.outputs[:, 0]


def base(config, spaces, env=Noise):
    config.environment(env, env_config={"spaces": spaces}, disable_env_checking=True)
    config.env_runners(num_env_runners=0).debugging(seed=0, log_sys_usage=False)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    config.evaluation(evaluation_interval=100, evaluation_duration=3)
    config.evaluation(evaluation_config={"explore": False})
    if isinstance(config, PPOConfig):
        config.training(train_batch_size=24, minibatch_size=12, num_epochs=1, lr=0.01)
    elif isinstance(config, DQNConfig | SACConfig):
        config.training(num_steps_sampled_before_learning_starts=0, train_batch_size=4)
        config.env_runners(rollout_fragment_length=12)
    return config


def new(spaces, connectors=None, config=PPOConfig, env=Noise, **model):
    config = base(config(), spaces, env)
    sizes = {"fcnet_hiddens": [8], "lstm_cell_size": 8, "max_seq_len": 3}
    config.rl_module(model_config=sizes | model).learners(num_learners=0)
    if connectors:
        config.env_runners(env_to_module_connector=lambda env, spaces, device: connectors())
    return config


def old(spaces, filtered=False, config=PPOConfig, env=Noise, **model):
    config = config().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    sizes = {"fcnet_hiddens": [8], "lstm_cell_size": 8, "max_seq_len": 3}
    base(config, spaces, env).training(model=sizes | model)
    if isinstance(config, DQNConfig | SACConfig):
        config.training(replay_buffer_config={"type": "MultiAgentReplayBuffer", "capacity": 99})
    return config.env_runners(observation_filter="MeanStdFilter" if filtered else "NoFilter")


def team(config, policies):
    """`policies` names each agent's policy."""
    return config.multi_agent(
        policies=set(policies.values()), policy_mapping_fn=lambda agent, *_, **__: policies[agent]
    )


Filter, Flatten = env_to_module.MeanStdFilter, env_to_module.FlattenObservations
Previous = env_to_module.PrevActionsPrevRewards
AGENTS = {"scout": (VECTOR, TORQUE), "guard": (Box(-9.0, 9.0, (2,)), CHOICE)}
ROLES = {"scout": "fast", "guard": "slow"}
TWINS = {0: (SORTED, TORQUE), 1: (SORTED, TORQUE)}
PREVIOUS = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
SMALL_SAC = {f"{net}_model_config": {"fcnet_hiddens": [8]} for net in ("policy", "q")}

CONFIGS = {
    "new-filter": lambda: new((VECTOR, TORQUE), Filter),
    "new-dict": lambda: new((NESTED, MIXED), lambda: [Flatten(), Filter(clip_by_value=1.0)]),
    "new-frames": lambda: new(
        (IMAGE, TORQUE),
        lambda: [Filter(), FrameStackingEnvToModule(num_frames=3)],
        conv_filters=CONV,
    ).training(learner_connector=lambda *_: FrameStackingLearner(num_frames=3)),
    "new-lstm": lambda: new((VECTOR, TORQUE), use_lstm=True),
    "new-previous": lambda: new(
        (VECTOR, CHOICE),
        lambda: [Previous(n_prev_actions=2, n_prev_rewards=3), Flatten()],
        use_lstm=True,
    ),
    "new-pixels": lambda: new((IMAGE, TORQUE), conv_filters=CONV, use_lstm=True),
    "new-clipped": lambda: new((VECTOR, TORQUE), free_log_std=True).environment(
        normalize_actions=False, clip_actions=True
    ),
    "new-scaled-twice": lambda: new((VECTOR, TORQUE)).env_runners(
        module_to_env_connector=lambda *_: NormalizeAndClipActions(
            normalize_actions=False, clip_actions=True
        )
    ),
    "new-team": lambda: team(new(AGENTS, lambda: Filter(multi_agent=True), env=Team), ROLES),
    "new-shared": lambda: team(
        new(TWINS, lambda: [Flatten(multi_agent=True)], env=Team, use_lstm=True), {0: "p", 1: "p"}
    ),
    "new-own-module": lambda: new((VECTOR, TORQUE)).rl_module(
        rl_module_spec=RLModuleSpec(module_class=Doubled)
    ),
    "new-two-filters": lambda: new((VECTOR, TORQUE), lambda: [Filter(clip_by_value=1.0), Filter()]),
    "new-own-connector": lambda: new((VECTOR, TORQUE), lambda: Shifted(by=3.0)),
    "new-dqn": lambda: new((VECTOR, CHOICE), config=DQNConfig),
    "new-rainbow": lambda: new((VECTOR, CHOICE), config=DQNConfig).training(num_atoms=3),
    "new-sac": lambda: new((VECTOR, TORQUE), config=SACConfig),
    "new-appo": lambda: new((VECTOR, TORQUE), config=APPOConfig),
    "new-impala": lambda: new((VECTOR, CHOICE), config=IMPALAConfig, use_lstm=True),
    "old-filter": lambda: old((VECTOR, TORQUE), filtered=True),
    "old-dict": lambda: old((SORTED, MIXED), filtered=True),
    "old-ordered": lambda: old((Dict(a=VECTOR, b=VECTOR), TORQUE), env=Reversed),
    "old-unflattened": lambda: old((SORTED, TORQUE)).experimental(_disable_preprocessor_api=True),
    "old-index": lambda: old((Discrete(5), MultiDiscrete([3, 4]))),
    "old-lstm": lambda: old((VECTOR, TORQUE), **PREVIOUS).environment(clip_rewards=True),
    "old-attention": lambda: old(
        (VECTOR, TORQUE),
        use_attention=True,
        attention_dim=8,
        attention_memory_inference=3,
        attention_memory_training=3,
        attention_use_n_prev_actions=2,
        attention_use_n_prev_rewards=2,
    ),
    "old-pixels": lambda: old((PIXELS, TORQUE), conv_filters=CONV),
    "old-clipped": lambda: old((VECTOR, TORQUE), free_log_std=True).environment(
        normalize_actions=False, clip_actions=True
    ),
    "old-team": lambda: team(old(AGENTS, filtered=True, env=Team), ROLES),
    "old-sac": lambda: old((VECTOR, TORQUE), config=SACConfig).training(**SMALL_SAC),
    "old-dqn": lambda: old((VECTOR, CHOICE), config=DQNConfig).training(hiddens=[8]),
    "old-marwil": lambda: old((VECTOR, TORQUE), config=MARWILConfig).training(train_batch_size=12),
    "old-bc": lambda: old((VECTOR, CHOICE), config=BCConfig).training(train_batch_size=12),
    "old-cql": lambda: old((VECTOR, TORQUE), config=CQLConfig).training(**SMALL_SAC),
    "old-own-model": lambda: old((VECTOR, TORQUE), custom_model=StackedFrames),
    "old-appo": lambda: old((VECTOR, TORQUE), config=APPOConfig),
    "old-impala": lambda: old((VECTOR, CHOICE), config=IMPALAConfig).resources(num_gpus=0),
}


@dataclass
class Run:
    path: Path
    sent: dict

    @property
    def episodes(self):
        """Those of the only agent, or of the first."""
        return next(iter(self.sent.values()))


@functools.cache
def _recorded(name, ours, root):
    config = CONFIGS[name]()
    config = rc.enable(config, verify_every=0) if ours else config
    return record(config, root / f"{name}-{'ours' if ours else 'stock'}")


@pytest.fixture
def run(cluster, tmp_path_factory):
    """By name, a run of stock RLlib or one through `enable`. Each is made once."""
    return lambda name, ours=False: _recorded(name, ours, tmp_path_factory.getbasetemp())


def cases(quick, among=CONFIGS):
    """Test parameters: `quick` run on each supported Ray, and the others are slow."""
    slow = [pytest.param(name, marks=pytest.mark.slow) for name in among if name not in quick]
    return [*(pytest.param(name, marks=pytest.mark.ray_version) for name in quick), *slow]


def unrecorded(release):
    """The settings that a real checkpoint was trained with, and does not hold."""
    if not release.startswith("ray-1.10"):
        return {}
    policy = {"policy_class": "DQNTorchPolicy"} if "adabelief" in release else {}
    return {"model": {"fcnet_activation": "tanh"}, **policy}


def policy_for(name, agent):
    return ROLES[agent] if name.endswith("team") else None


def play(policy, episodes):
    actions = []
    for episode in episodes:
        policy.reset()
        actions.append([policy.act(obs, reward=reward) for obs, reward, _ in episode])
    return actions


def assert_sent(actions, episodes):
    sent = [[action for _, _, action in episode] for episode in episodes]
    assert len(sent) >= 2
    tree.map_structure(functools.partial(np.testing.assert_allclose, atol=1e-5), actions, sent)


def record(config, path):
    """Train a little, save, and evaluate with the filters frozen."""
    algo = config.build_algo()
    try:
        # One learns in threads at its own pace, and stock RLlib fails to train the other.
        if isinstance(config, IMPALAConfig | MARWILConfig):
            algo.env_runner.sample()
        else:
            algo.train()
        algo.save(str(path))
        freeze_filters(algo)
        SENT.clear()
        algo.evaluate()
        return Run(path, copy.deepcopy(SENT))
    finally:
        algo.stop()


def freeze_filters(algo):
    """RLlib sends the training filters only to remote evaluation runners, and lets them drift."""
    runner = algo.eval_env_runner
    if algo.config.enable_rl_module_and_learner:
        for i, connector in enumerate(runner._env_to_module[Filter]):
            connector.set_state(algo.env_runner._env_to_module[Filter][i].get_state())
            connector._update_stats = False
    elif algo.config.observation_filter != "NoFilter":
        runner.sync_filters(algo.env_runner.get_filters())
        for policy in runner.policy_map.values():
            policy.agent_connectors.in_eval()
