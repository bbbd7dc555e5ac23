"""Tiny configs of real algorithms, and the envs that they need."""

import importlib
import os
import random
import sys

import gymnasium as gym
import numpy as np
import pyarrow.parquet
import torch
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.offline import JsonWriter
from ray.rllib.policy.sample_batch import SampleBatch

OFFLINE = ("BC", "MARWIL", "CQL", "IQL")
STACKS = ["new", "old"]
EXPORTS_LSTMS = torch.__version__ >= "2.13"
# The real checkpoints that RLlib wrote.
RELEASES = [
    "ray-1.10.0-dqn-cartpole-adabelief",
    "ray-1.10.0-ppo-cartpole",
    "ray-1.13.0-sac-pendulum",
    "ray-2.2.0-ppo-cartpole-lstm",
    "ray-2.9.3-dqn-cartpole",
    "ray-2.9.3-ppo-pendulum-meanstd",
    "ray-2.40.0-ppo-cartpole-meanstd",
]


class DictCartPole(gym.ObservationWrapper):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        half = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.observation_space = gym.spaces.Dict(pole=half, cart=half, side=gym.spaces.Discrete(2))

    def observation(self, obs):
        return {"cart": obs[:2], "pole": obs[2:], "side": int(obs[0] > 0)}


class TwoCartPoles(MultiAgentEnv):
    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = ["left", "right"]
        self.games = {agent: gym.make("CartPole-v1") for agent in self.agents}
        self.observation_spaces = {a: game.observation_space for a, game in self.games.items()}
        self.action_spaces = {a: game.action_space for a, game in self.games.items()}

    def reset(self, *, seed=None, options=None):
        seeds = [None, None] if seed is None else [seed, seed + 1]
        games = zip(self.games.items(), seeds, strict=True)
        return {agent: game.reset(seed=s)[0] for (agent, game), s in games}, {}

    def step(self, actions):
        steps = {agent: game.step(actions[agent]) for agent, game in self.games.items()}
        obs, rewards = ({agent: step[i] for agent, step in steps.items()} for i in (0, 1))
        ended = any(step[2] or step[3] for step in steps.values())
        return obs, rewards, {"__all__": ended}, {"__all__": False}, {}


class Latecomers(TwoCartPoles):
    """A host plays the first step alone, and then the two others join at once."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = [*self.agents, "host"]
        for spaces in (self.observation_spaces, self.action_spaces):
            spaces["host"] = spaces["left"]

    def reset(self, **kwargs):
        self.first, _ = super().reset(**kwargs)
        return {"host": self.first["left"]}, {}

    def step(self, actions):
        going = {"__all__": False}
        first = self.first, {}, going, going, {}
        obs, rewards, *rest = super().step(actions) if "left" in actions else first
        return {**obs, "host": obs["right"]}, {**rewards, "host": 1.0}, *rest


def by_agent(agent, *args, **kwargs):
    return {"left": "p0", "right": "p1"}[agent]


def by_lot(*args, **kwargs):
    return random.choice(["p0", "p1"])


def as_another_python(pickled, function):
    """Give the pickled function an instruction, or a line table, that this Python does not have."""
    if sys.version_info < (3, 11):
        table = function.__code__.co_linetable
        before = bytes([len(table)]) + table
        return pickled.replace(before, before[:1] + bytes([table[0] + 2]) + table[1:])
    code = function.__code__.co_code
    return pickled.replace(code, code[:4] + b"\x00\x00" * (len(code) // 2 - 2))


def stock_class(name):
    return getattr(
        importlib.import_module(f"ray.rllib.algorithms.{name.lower()}.{name.lower()}"), name
    )


def tiny(name="PPO", stack="new", *features, **settings):
    """Features: filter, lstm, dict, multi, shared, schedules, eval, box."""
    new = stack == "new"
    continuous = name in ("SAC", "TQC", "CQL", "IQL") or "box" in features
    config = (
        stock_class(name)
        .get_default_config()
        .api_stack(enable_rl_module_and_learner=new, enable_env_runner_and_connector_v2=new)
    )
    config.environment("Pendulum-v1" if continuous else "CartPole-v1")
    config.debugging(seed=1, log_sys_usage=False)  # whose thread takes a second to stop
    config.env_runners(num_env_runners=0).learners(num_learners=0).resources(num_gpus=0)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    config.update_from_dict(_BY_ALGORITHM[name](new))
    model = {"fcnet_hiddens": [8]}
    if "lstm" in features:
        model |= {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}
    if name == "DreamerV3":
        pass
    elif new:
        config.rl_module(model_config={**model, "head_fcnet_hiddens": [8]})
    else:
        config.training(model=model)
    many = "multi" in features
    if many:
        config.environment(TwoCartPoles, disable_env_checking=True)
        config.multi_agent(policies=["p0", "p1"], policy_mapping_fn=by_agent)
        if "shared" in features:
            config.environment(Latecomers).multi_agent(policy_mapping_fn=by_lot)
        if new and name in ("DQN", "SAC"):
            config.replay_buffer_config["type"] = "MultiAgentPrioritizedEpisodeReplayBuffer"
    if "dict" in features:
        config.environment(DictCartPole)
        if new:
            config.env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    if "filter" in features and new:
        config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=many))
    elif "filter" in features:
        config.env_runners(observation_filter="MeanStdFilter")
    if "schedules" in features:
        lr, entropy = [[0, 1e-2], [1000, 1e-4]], [[0, 0.1], [1000, 0.0]]
        old = {"lr_schedule": lr, "entropy_coeff_schedule": entropy}
        config.update_from_dict({"lr": lr, "entropy_coeff": entropy} if new else old)
    if "eval" in features:
        config.evaluation(evaluation_interval=2, evaluation_duration=1)
    return config.update_from_dict(settings)


def brief(name="PPO", stack="new", *features, **settings):
    """`tiny` with a quarter of PPO's steps, for tests to which no episode's end matters."""
    sizes = {"train_batch_size": 16, "minibatch_size": 8, "num_epochs": 1} if name == "PPO" else {}
    return tiny(name, stack, *features, **sizes | settings)


def with_data(config, folder):
    """Random play in the config's env, in the format of its stack, for an offline algorithm."""
    env, rows = gym.make(config.env), []
    env.action_space.seed(0)
    for episode in range(8):
        obs, _ = env.reset(seed=episode)
        for t in range(8):
            action = env.action_space.sample()
            after, reward, *_ = env.step(action)
            step = {"obs": obs, "actions": action, "rewards": reward, "new_obs": after}
            rows.append({**step, "terminateds": t == 7, "truncateds": False, "eps_id": episode})
            obs = after
    os.makedirs(folder, exist_ok=True)
    columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    if not config.enable_rl_module_and_learner:
        JsonWriter(str(folder)).write(SampleBatch(columns, action_prob=np.ones(len(rows))))
        return config.offline_data(input_=str(folder))
    table = pyarrow.table({key: column.tolist() for key, column in columns.items()})
    pyarrow.parquet.write_table(table, os.path.join(folder, "steps.parquet"))
    config.environment(observation_space=env.observation_space, action_space=env.action_space)
    return config.offline_data(input_=[str(folder)], map_batches_kwargs={"concurrency": 1})


def _on_policy(new):
    return {"train_batch_size": 64, "minibatch_size": 32, "num_epochs": 2, "lr": 3e-3}


def _off_policy(new):
    config = {
        "train_batch_size": 16,
        "_train_batch_size_per_learner": 16,
        "rollout_fragment_length": 8,
        "min_sample_timesteps_per_iteration": 24,
        "num_steps_sampled_before_learning_starts": 8,
        "replay_buffer_config": {"capacity": 512},
    }
    return config


def _dqn(new):
    return {**_off_policy(new), "target_network_update_freq": 40, "hiddens": [8]}


def _sac(new):
    heads = {"fcnet_hiddens": [8], "fcnet_activation": "relu"}
    return {
        **_off_policy(new),
        **({} if new else {"q_model_config": heads, "policy_model_config": heads}),
    }


def _asynchronous(new):
    sizes = {"train_batch_size": 32, "_train_batch_size_per_learner": 32}
    return {**sizes, "rollout_fragment_length": 16, "min_sample_timesteps_per_iteration": 96}


def _offline(new):
    sizes = {"train_batch_size": 16, "_train_batch_size_per_learner": 16}
    return {**sizes, "dataset_num_iters_per_learner": 1, "min_train_timesteps_per_iteration": 0}


def _cql(new):
    sizes = {**_sac(new), **_offline(new), "min_sample_timesteps_per_iteration": 0}
    # Stock refuses its own default lr, and fails with one batch in an iteration.
    return {**sizes, "lr": None, "dataset_num_iters_per_learner": 2} if new else sizes


def _dreamer(new):
    sizes = {"batch_size_B": 2, "batch_length_T": 4, "horizon_H": 2, "training_ratio": 8}
    return {**sizes, "model_size": "nano", "replay_buffer_config": {"capacity": 512}}


_BY_ALGORITHM = {
    "PPO": _on_policy,
    "DQN": _dqn,
    "SAC": _sac,
    "TQC": _off_policy,
    "APPO": _asynchronous,
    "IMPALA": _asynchronous,
    "BC": _offline,
    "MARWIL": _offline,
    "CQL": _cql,
    "IQL": _offline,
    "DreamerV3": _dreamer,
}


def learner_of(algorithm):
    """The Learner, or the default policy."""
    group = algorithm.learner_group
    return algorithm.get_policy() if group is None else group._learner


def target_updates(learner):
    if hasattr(learner, "last_update_ts_by_mid"):
        return learner.last_update_ts_by_mid
    module_ids = learner.module.keys()  # before Ray 2.53
    return {each: learner.metrics.peek((each, "last_target_update_ts")) for each in module_ids}


def optimizer_of(algorithm):
    owner = learner_of(algorithm)
    return owner._optimizers[0] if algorithm.learner_group is None else owner.get_optimizer()


def _weights(networks):
    return {
        f"{name}/{key}": value.detach().clone()
        for name, network in networks.items()
        if isinstance(network, torch.nn.Module)
        for key, value in network.state_dict().items()
    }


def weights_of(algorithm):
    """Read from the live networks, and not through anything under test."""
    if algorithm.learner_group is None:
        return runner_weights(algorithm.env_runner)
    found = algorithm.learner_group.foreach_learner(
        lambda learner: _weights({i: module.unwrapped() for i, module in learner.module.items()})
    )
    return next(iter(found)).get()


def runner_weights(runner):
    if hasattr(runner, "policy_map"):
        return _weights({name: getattr(p, "model", None) for name, p in runner.policy_map.items()})
    many = runner.config.is_multi_agent
    return _weights(dict(runner.module.items()) if many else {"default_policy": runner.module})


def acts_like(policy, algorithm):
    """Whether a loaded policy takes the greedy actions of the live network, which has "box"."""
    obs = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    if algorithm.learner_group is None:
        logits, _ = algorithm.get_policy().model({"obs": torch.tensor(obs)})
    else:
        outputs = algorithm.get_module().forward_inference({"obs": torch.tensor(obs)})
        logits = outputs["action_dist_inputs"]
    torques = 2 * logits[:, :1].detach().clamp(-1, 1)  # the means, in Pendulum's range
    return np.allclose(policy.act_batch(obs), torques, rtol=0, atol=1e-6)


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
