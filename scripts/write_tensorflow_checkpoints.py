"""Writes TensorFlow checkpoints, each with the outputs that its own release computes.

    python scripts/write_tensorflow_checkpoints.py OUT tf|tf2 [CASE ...]

It runs in an environment of its own, with an old Ray and TensorFlow, and starts no cluster.
tests/transfer/tensorflow.tar.xz holds some of its folders, from Ray 1.13.0 with TensorFlow 2.9.3,
Ray 2.9.3 with TensorFlow 2.13.1, and Ray 2.34.0 with TensorFlow 2.15.1.
"""

import json
import os
import platform
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import ray
import tree
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.models import ModelCatalog
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.utils.framework import try_import_tf
from ray.tune.registry import get_trainable_cls, register_env

IS_RAY_1 = ray.__version__.startswith("1.")
gym = __import__("gym" if IS_RAY_1 else "gymnasium")
Box, Dict, Discrete, Tuple = (getattr(gym.spaces, n) for n in ("Box", "Dict", "Discrete", "Tuple"))
tf1, tf, _ = try_import_tf()

VECTOR, IMAGE = Box(-1, 1, (3,)), Box(0, 255, (9, 7, 2), np.uint8)
SPACES = {
    "Image": (IMAGE, Discrete(3)),
    "Screen": (Box(0, 1, (42, 42, 1)), Discrete(3)),
    "Grid": (Box(-1, 1, (2, 3)), Discrete(3)),
    "Index": (Discrete(5), gym.spaces.MultiDiscrete([2, 3])),
    "Bits": (gym.spaces.MultiBinary(4), Discrete(3)),
    "Parts": (Dict({"b": VECTOR, "a": Discrete(3)}), Box(-2, 3, (2,))),
    "Mixed": (Dict({"a": VECTOR, "b": IMAGE, "c": VECTOR}), Tuple([Discrete(2), VECTOR])),
}
MLP = {"fcnet_hiddens": [6, 6]}  # square kernels, with which no shape gives a mix-up away
CNN = {**MLP, "conv_filters": [[3, [4, 3], 2], [3, [5, 4], 1]], "conv_activation": "tanh"}
WIDE = {**CNN, "conv_filters": [[3, [4, 3], 2], [3, [3, 3], 1]]}  # it ends with 3x2 pixels
LSTM = {"use_lstm": True, "lstm_cell_size": 6, "max_seq_len": 4}
PREVIOUS = {**LSTM, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
SHARED = {"vf_share_layers": True}
POLICY, Q = ("policy_model", "Q_model") if IS_RAY_1 else ("policy_model_config", "q_model_config")
CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
OTHER = (None, None, None, {"model": {"fcnet_hiddens": [5], "fcnet_activation": "relu"}})
TWO = {"policies": {"a": (None, None, None, {}), "fc_1": OTHER}}
TWO["policy_mapping_fn"] = lambda agent, *_, **__: ("a", "fc_1")[agent]
PARAMETER_NOISE = {"exploration_config": {"type": "ParameterNoise"}}
PARAMETER_NOISE["batch_mode"] = "complete_episodes"
NEW_STACK = {"_enable_new_api_stack": True}

# The algorithm, the env, the model and other settings.
CASES = {
    "solved": ("PPO", CARTPOLE, {"fcnet_hiddens": [16, 16]}, {"lr": 3e-3, "vf_clip_param": 1e4}),
    "mlp": ("PPO", CARTPOLE, MLP, {}),
    "shared": ("PPO", CARTPOLE, {**MLP, **SHARED, "post_fcnet_hiddens": [6]}, {}),
    "linear": ("PPO", CARTPOLE, {"fcnet_hiddens": []}, {}),
    "std": (
        "PPO",
        PENDULUM,
        {**MLP, "free_log_std": True},
        {"observation_filter": "MeanStdFilter"},
    ),
    "std_shared": ("PPO", PENDULUM, {**MLP, **SHARED, "free_log_std": True}, {}),
    "swish": ("PPO", CARTPOLE, {**MLP, "fcnet_activation": "swish"}, {}),
    "selu": ("PPO", CARTPOLE, {**MLP, "fcnet_activation": "selu"}, {}),
    "leaky": ("PPO", CARTPOLE, {**MLP, "fcnet_activation": "leaky_relu"}, {}),
    "no_final": ("PPO", CARTPOLE, {"fcnet_hiddens": [2, 2], "no_final_linear": True}, {}),
    "no_final_shared": ("PPO", CARTPOLE, {**SHARED, **MLP, "no_final_linear": True}, {}),
    "index": ("PPO", "Index", MLP, {}),
    "bits": ("PPO", "Bits", MLP, {}),
    "parts": ("PPO", "Parts", MLP, {}),
    "raw_parts": ("PPO", "Parts", MLP, {"_disable_preprocessor_api": True}),
    "grid": ("PPO", "Grid", MLP, {}),
    "mixed": ("PPO", "Mixed", {**CNN, "post_fcnet_hiddens": [6]}, {}),
    "mixed_lstm": ("PPO", "Mixed", {**CNN, **LSTM}, {}),
    "mixed_plain": ("PPO", "Mixed", CNN, {}),
    "cnn": ("PPO", "Image", CNN, {}),
    "cnn_shared": ("PPO", "Image", {**CNN, **SHARED}, {}),
    "cnn_default": ("PPO", "Screen", SHARED, {}),
    "cnn_post": ("PPO", "Image", {**CNN, "post_fcnet_hiddens": [6]}, {}),
    "cnn_sparse": ("PPO", "Image", {"conv_filters": [[3, [1, 1], 4], [3, [3, 2], 1]]}, {}),
    "cnn_lstm": ("PPO", "Image", {**CNN, **LSTM}, {}),
    "cnn_lstm_shared": ("PPO", "Image", {**WIDE, **LSTM, **SHARED}, {}),
    "lstm": ("PPO", CARTPOLE, {**MLP, **LSTM}, {}),
    "lstm_previous": ("PPO", PENDULUM, {**MLP, **PREVIOUS, **SHARED}, {}),
    "cnn_lstm_previous": ("PPO", "Image", {**WIDE, **PREVIOUS, **SHARED}, {}),
    "attention": ("PPO", CARTPOLE, {**MLP, "use_attention": True, "attention_dim": 4}, {}),
    "custom": ("PPO", CARTPOLE, {"custom_model": "Mine"}, {}),
    "modules": ("PPO", CARTPOLE, MLP, NEW_STACK),
    "two": ("PPO", "Two", MLP, {"multiagent": TWO}),
    "appo": ("APPO", CARTPOLE, MLP, {}),
    "impala": ("IMPALA", CARTPOLE, {**MLP, **LSTM}, {}),
    "a2c": ("A2C", CARTPOLE, MLP, {}),
    "dqn": ("DQN", CARTPOLE, {"fcnet_hiddens": [5, 6]}, {"hiddens": [6, 6]}),
    "dqn_plain": ("DQN", CARTPOLE, MLP, {"hiddens": [], "dueling": False}),
    "dqn_single": ("DQN", CARTPOLE, {**MLP, "vf_share_layers": False}, {"dueling": False}),
    "dqn_headless": ("DQN", CARTPOLE, MLP, {"hiddens": []}),
    "dqn_atoms": ("DQN", CARTPOLE, MLP, {"hiddens": [6], "num_atoms": 3, "v_max": 4.0}),
    "dqn_noisy": ("DQN", CARTPOLE, MLP, {"hiddens": [6], "noisy": True}),
    "dqn_norm": ("DQN", CARTPOLE, MLP, PARAMETER_NOISE),
    "dqn_cnn": ("DQN", "Image", CNN, {"hiddens": [6]}),
    "dqn_grid": ("DQN", "Grid", MLP, {"hiddens": [6]}),
    "sac": ("SAC", PENDULUM, {}, {POLICY: MLP, Q: {"fcnet_hiddens": [6, 6, 6]}}),
    "sac_single": ("SAC", PENDULUM, {}, {POLICY: MLP, Q: MLP, "twin_q": False}),
    "sac_discrete": ("SAC", CARTPOLE, {}, {POLICY: MLP, Q: MLP}),
    "sac_parts": ("SAC", "Parts", {}, {POLICY: MLP, Q: MLP}),
    "sac_cnn": ("SAC", "Image", {}, {POLICY: CNN, Q: CNN}),
}


class Noise(gym.Env):
    def __init__(self, name):
        self.observation_space, self.action_space = SPACES[name]

    def reset(self, **_):
        obs = self.observation_space.sample()
        return obs if IS_RAY_1 else (obs, {})

    def step(self, action):
        ends = [np.random.rand() < 0.1] + [False] * (not IS_RAY_1)
        return self.observation_space.sample(), 1.0, *ends, {}


class Mine(TFModelV2):
    def __init__(self, observations, actions, outputs, config, name):
        super().__init__(observations, actions, outputs, config, name)
        obs = tf.keras.Input(observations.shape)
        body = tf.keras.layers.Dense(4, "tanh", name="body")(obs)
        heads = [tf.keras.layers.Dense(n, name=k)(body) for k, n in (("pi", outputs), ("vf", 1))]
        self.net = tf.keras.Model(obs, heads)

    def forward(self, batch, state, lengths):
        logits, self.value = self.net(batch["obs"])
        return logits, state

    def value_function(self):
        return tf.reshape(self.value, [-1])


def build(case, framework):
    name, env, model, settings = CASES[case]
    config = {"env": env, "framework": framework, "num_workers": 0, "num_gpus": 0, "seed": 0}
    config |= {"model": dict(model), **settings}
    config["eager_tracing"] = framework == "tf2" and case in ("swish", "solved")
    if name == "PPO":
        size, epochs = (2000, 8) if case == "solved" else (128, 1)
        config |= {"train_batch_size": size, "num_sgd_iter": epochs}
        config["rollout_fragment_length"] = size
    elif name in ("DQN", "SAC") and IS_RAY_1:
        config |= {
            "learning_starts": 8,
            "timesteps_per_iteration": 16,
            "min_time_s_per_reporting": 0,
        }
    elif name in ("DQN", "SAC"):
        config |= {"num_steps_sampled_before_learning_starts": 8, "min_time_s_per_iteration": 0}
        config["min_sample_timesteps_per_iteration"] = 16
    return get_trainable_cls(name)(config=config)


def worker_of(algorithm):
    return getattr(algorithm, "env_runner", None) or algorithm.workers.local_worker()


def scramble(policy, case):
    """Gives each array values of its own, also biases and target networks."""
    rng = np.random.default_rng(0)

    def drawn(array):
        is_on_pixels = np.ndim(array) == 4 and array.shape[2] <= 2
        scale = 0.002 if is_on_pixels else 1 / np.sqrt(np.prod(np.shape(array)[:-1]) + 3)
        return np.asarray(rng.normal(0, scale, np.shape(array)), np.float32)

    policy.set_weights(tree.map_structure(drawn, policy.get_weights()))
    if case == "dqn_noisy":  # or no two calls would agree
        names = [each.name for each in policy.variables()]
        saved = policy.get_weights()
        for key, name in zip(saved if isinstance(saved, dict) else range(len(saved)), names):  # noqa: B905
            saved[key] = saved[key] * ("sigma" not in name)
        policy.set_weights(saved)


def outputs(algorithm, policy_id):
    """Plays one episode of random observations, with a reward of 0.5 for each step."""
    policy, worker = algorithm.get_policy(policy_id), worker_of(algorithm)
    space = getattr(policy.observation_space, "original_space", policy.observation_space)
    space.seed(0)
    state, reward, steps = policy.get_initial_state(), 0.0, []
    previous = tree.map_structure(np.zeros_like, policy.action_space.sample())
    for _ in range(6):
        obs = seen = space.sample()
        if getattr(space, "shape", None) == (4,) and isinstance(space, Box):
            obs = seen = np.tanh(obs)  # CartPole's bounds are huge
        if not IS_RAY_1 and algorithm.config["observation_filter"] != "NoFilter":
            seen = worker.filters[policy_id](obs, update=False)  # which the next call leaves out
        given = {"prev_action": previous, "prev_reward": reward, "policy_id": policy_id}
        if not policy.config["model"]["lstm_use_prev_action"]:
            del given["prev_action"]
        given |= {"explore": False, "full_fetch": True}
        action, _, _ = algorithm.compute_single_action(seen, state, **given)
        previous, state, found = algorithm.compute_single_action(
            seen, state, **given, unsquash_action=False, clip_action=False
        )
        kept = {k: found[k] for k in ("action_dist_inputs", "vf_preds", "q_values") if k in found}
        step = {"obs": obs, "action": action, **kept}
        steps.append(tree.map_structure(lambda x: np.asarray(x).tolist(), step))
        reward = 0.5
    return steps


def mean_return(algorithm):
    env, total = gym.make(CARTPOLE), 0.0
    for seed in range(10):
        if IS_RAY_1:
            env.seed(seed)
        obs, ends = env.reset() if IS_RAY_1 else env.reset(seed=seed)[0], []
        while not any(ends):
            obs, reward, *ends, _ = env.step(algorithm.compute_single_action(obs, explore=False))
            total += reward
    return total / 10


def write(case, framework, out):
    algorithm = build(case, framework)
    ids = list(worker_of(algorithm).policy_map.keys())
    expected = {}
    if case == "solved":
        while algorithm.train()["episode_reward_mean"] < 300 or mean_return(algorithm) < 500:
            pass
        expected["return"] = mean_return(algorithm)
    elif case != "modules":
        if CASES[case][0] in ("PPO", "DQN", "SAC") and case != "std":
            algorithm.train()
        else:  # their training needs a cluster
            worker_of(algorithm).sample()
        for each in ids:
            scramble(algorithm.get_policy(each), case)
    if case not in ("attention", "modules"):
        expected["steps"] = {each: outputs(algorithm, each) for each in ids}
    with tempfile.TemporaryDirectory() as scratch:
        saved = algorithm.save(scratch)
        shutil.copytree(Path(saved).parent if IS_RAY_1 else scratch, out / "checkpoint")
    for file in filter(Path.is_file, out.rglob("*")):  # pickled code names its files
        data = file.read_bytes()
        for place in map(os.fsencode, (sys.prefix, Path(__file__).resolve().parent)):
            data = data.replace(place, b"_" * len(place))
        file.write_bytes(data)
    (out / "expected.json").write_text(json.dumps(expected))


def no_cluster(*_, **__):
    raise RuntimeError("This case needs a cluster.")


def main(out, framework, *cases):
    # Old releases find their address through a public one, and write it into their results.
    ray.util.get_node_ip_address = ray._private.services.get_node_ip_address = lambda: "127.0.0.1"
    ray.init, platform.node = no_cluster, lambda: "localhost"
    if framework == "tf2":
        tf1.enable_eager_execution()
    for name in SPACES:
        register_env(name, lambda _, name=name: Noise(name))
    register_env("Two", lambda _: make_multi_agent(CARTPOLE)({"num_agents": 2}))
    ModelCatalog.register_custom_model("Mine", Mine)
    for case in cases or CASES:
        try:
            write(case, framework, Path(out, f"{ray.__version__}-{framework}-{case}"))
        except Exception:  # not every release can run every case
            print(f"FAILED {case}: {traceback.format_exc(-3)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
