"""Writes the checkpoints that test_formats.py reads: `python -m tests.formats NAME` (.tar.xz).

Each format version has a set in tests/checkpoints, which is never written again. The functions and
classes that its configs name, such as `filtered` and `Native`, have to stay importable.
"""

import collections
import functools
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from torch.optim.lr_scheduler import LambdaLR

import rllib_ckpt as rc
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state import scopes
from tests.configs import STACKS, learner_of, optimizer_of, tiny, weights_of
from tests.serving import runs
from tests.simulators.envs import Native

KINDS = ["PPO-new", "PPO-old", "DQN-new", "DQN-old"]
RETURN = "env_runners/episode_return_mean"
OBSERVATIONS = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)


def filtered(*_):
    return MeanStdFilter()


def config_of(kind):
    name, stack = kind.split("-")
    config = tiny(name, stack, "filter", *["schedules"] * (name == "PPO"))
    if name == "DQN":
        config.replay_buffer_config["capacity"] = 64
    if stack == "new":
        config.env_runners(env_to_module_connector=filtered)
    return rc.enable(config, exact_resume=True)


class Tally(RLlibCallback):
    def __init__(self):
        self.results, self.history = 0, []

    def on_train_result(self, *, result, **kwargs):
        self.results += 1
        self.history.append(np.float32([result["training_iteration"]]))


class NormalizedNative(gym.wrappers.NormalizeObservation):
    def __init__(self, config=None):
        super().__init__(Native())


def own_config(stack):
    """From format 2 on: attributes that nobody listed, a wrapper's statistics and a replay."""
    config = tiny("PPO", stack).environment(NormalizedNative).callbacks(Tally)
    return rc.enable(config, exact_resume=True)


def own_facts(algorithm):
    callbacks = scopes.callbacks_of(algorithm)
    tally = next(each for each in callbacks if isinstance(each, Tally))
    (env,) = runner_envs.sub_envs(algorithm.env_runner)
    return {
        "results": tally.results,
        "history": tally.history,
        "mean": env.get_wrapper_attr("obs_rms").mean,
        "position": env.unwrapped.engine.position,
    }


class Pixels(gym.Env):
    """Each observation is one number 4,096 times, so that an archive of it is small."""

    observation_space = gym.spaces.Box(0, 255, (4096,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.count = 0

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.count += 1
        return np.full(4096, self.count % 256, np.float32), 1.0, self.count % 8 == 0, False, {}


def segments_config(stack):
    """From format 4 on: a replay buffer that is large enough for several segments."""
    config = tiny("DQN", stack, store_buffer_in_checkpoints=True, lr=0.0).environment(Pixels)
    config.replay_buffer_config["capacity"] = 96
    if stack == "new":
        config.rl_module(model_config={"fcnet_hiddens": [1], "head_fcnet_hiddens": [1]})
    else:
        config.training(model={"fcnet_hiddens": [1]}, hiddens=[1])
    return rc.enable(config, verify_every=0)


def sparse_config(stack):
    """From format 9 on: a replay buffer of which most priorities and slots are unused."""
    config = segments_config(stack)
    config.replay_buffer_config["capacity"] = 5000
    return config


BUFFERS = {"segments": segments_config, "sparse": sparse_config}


def buffer_facts(algorithm):
    buffer = algorithm.local_replay_buffer
    if hasattr(buffer, "episodes"):
        observations = [each.get_observations() for each in buffer.episodes]
        priorities = buffer._sum_segment.value
    else:
        inner = buffer.replay_buffers["default_policy"]
        observations = [dict.get(each, "obs") for each in inner._storage]
        priorities = inner._it_sum.value
    return {"observations": np.concatenate(observations), "priorities": np.array(priorities)}


def seating(left, right):
    return lambda agent, *args, **kwargs: left if agent == "left" else right


def script_config(stack, level=0.5):
    """From format 5 on: functions and a class that are pickled by value, as a script's are."""

    class Counting(RLlibCallback):
        def __init__(self):
            self.counts, self.level = collections.defaultdict(lambda: 0), np.float32(level)

        def on_train_result(self, **kwargs):
            self.counts["results"] += 1
            self.level *= 2

    config = tiny("PPO", stack, "multi").callbacks(Counting)
    config.multi_agent(policy_mapping_fn=seating("p0", "p1"), policies_to_train=["p0"])
    if stack == "new":
        halving = functools.partial(LambdaLR, lr_lambda=lambda step: 0.5**step)
        config.experimental(_torch_lr_scheduler_classes=[halving])
    return rc.enable(config)


def script_facts(algorithm):
    callback = next(each for each in scopes.callbacks_of(algorithm) if hasattr(each, "counts"))
    if algorithm.config.enable_rl_module_and_learner:
        optimizer = algorithm.learner_group._learner.get_optimizer("p0")
    else:
        (optimizer,) = algorithm.get_policy("p0")._optimizers
    lr = optimizer.param_groups[0]["lr"]
    return {"results": callback.counts["results"], "level": callback.level, "lr": lr}


VISITS = np.zeros(2**14)


class Climbing(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, config):
        self.level, self.visits = 0, VISITS

    def reset(self, *, seed=None, options=None):
        return np.ones(1, "f"), {}

    def step(self, action):
        self.level += 1
        self.visits[action] += 1
        return np.ones(1, "f"), 1.0, True, False, {}


def merged_config(stack, patience=5):
    """From format 6 on: first values, an env's own data, a class's data and shared objects."""

    class Waiting(RLlibCallback):
        history: ClassVar = []

        def __init__(self):
            self.table = {"patience": patience, "waited": 0}

        def on_train_result(self, *, algorithm, **kwargs):
            self.table["waited"] += 1
            self.history.append(algorithm.iteration)
            self.knobs = runner_envs.sub_envs(algorithm.env_runner)[1].unwrapped.knobs = {
                "gain": 2.0
            }

    config = tiny("PPO", stack, num_envs_per_env_runner=2).environment(Climbing)
    return rc.enable(config.callbacks(Waiting))


def merged_facts(algorithm):
    callback = next(each for each in scopes.callbacks_of(algorithm) if hasattr(each, "table"))
    first, second = (each.unwrapped for each in runner_envs.sub_envs(algorithm.env_runner))
    return {
        "waited": callback.table["waited"],
        "history": callback.history,
        "levels": [first.level, second.level],
        "visits": first.visits,
        "shared": [first.visits is second.visits, second.knobs is callback.knobs],
    }


def change_seats(algorithm):
    """As a league does."""
    if algorithm.config.enable_rl_module_and_learner:
        algorithm.config["policy_mapping_fn"] = seating("p1", "p0")
    else:
        algorithm.env_runner.set_policy_mapping_fn(seating("p1", "p0"))


def facts_of(algorithm):
    """Read from the live objects."""
    owner, buffer = learner_of(algorithm), algorithm.local_replay_buffer
    kl = getattr(
        owner, "curr_kl_coeffs_per_module", {"default_policy": getattr(owner, "kl_coeff", 0)}
    )
    moments = [each["exp_avg_sq"].flatten() for each in optimizer_of(algorithm).state.values()]
    return {
        **weights_of(algorithm),
        "moments": np.sort(np.concatenate(moments)),
        "lr": optimizer_of(algorithm).param_groups[0]["lr"],
        "kl": kl["default_policy"],
        "buffer": 0 if buffer is None else len(buffer),
        "iteration": algorithm.iteration,
    }


def write(folder):
    for kind in KINDS:
        algorithm = config_of(kind).build_algo()
        algorithm.train()
        steps = algorithm.train()["num_env_steps_sampled_lifetime"]
        algorithm.save(folder / kind)
        actions = rc.load_policy(folder / kind, trusted=True).act_batch(OBSERVATIONS)
        np.savez_compressed(folder / kind, **facts_of(algorithm), actions=actions, steps=steps)
        algorithm.stop()
    for stack in STACKS:
        algorithm = own_config(stack).build_algo()
        algorithm.train()
        algorithm.train()
        algorithm.save(path := folder / f"own-{stack}")
        actions = rc.load_policy(path, wrappers=True).act_batch(OBSERVATIONS[:, :2])
        np.savez_compressed(path, **own_facts(algorithm), actions=actions)
        algorithm.stop()
    for stack, (kind, config_for) in itertools.product(STACKS, BUFFERS.items()):
        algorithm = config_for(stack).build_algo()
        for _ in range(5):
            algorithm.train()
        algorithm.save(path := folder / f"{kind}-{stack}")
        np.savez_compressed(path, **buffer_facts(algorithm))
        algorithm.stop()
    for stack in STACKS:
        algorithm = script_config(stack).build_algo()
        algorithm.train()
        algorithm.train()
        algorithm.save(path := folder / f"script-{stack}")
        change_seats(algorithm)
        algorithm.save(f"{path}-reseated")
        algorithm.train()
        np.savez_compressed(path, **script_facts(algorithm))
        algorithm.stop()
    config = rc.enable(runs.CONFIGS["old-ordered"](), verify_every=0)  # from format 8 on
    obs, _, action = runs.record(config, folder / "ordered").episodes[0][0]
    np.savez_compressed(folder / "ordered", **obs, action=action)
    for stack in STACKS:
        VISITS[:] = 0
        (algorithm := merged_config(stack).build_algo()).train()
        algorithm.save(path := folder / f"merged-{stack}")
        np.savez_compressed(path, **merged_facts(algorithm))
        algorithm.stop()
    algorithm = config_of("PPO-old").build_algo()  # from format 3 on
    results = rc.Run(folder / "run", every=1, keep=1, best=RETURN).train(algorithm, 2)
    returns = [result["env_runners"]["episode_return_mean"] for result in results]
    lengths = [episode.episode_length for episode in algorithm._episode_history]
    np.savez_compressed(folder / "run", returns=returns, lengths=lengths)
    algorithm.stop()
    write_rolled_back(folder / "rolled-back")
    write_registered(folder / "registered")


class Negated(FullyConnectedNetwork):
    def forward(self, *args):
        logits, state = super().forward(*args)
        return -logits, state


def write_registered(path):
    """From format 10 on: a model and an env that the config names as they were registered."""
    ModelCatalog.register_custom_model("negated", Negated)
    tune.register_env("CartPole-v0", lambda _: gym.make("CartPole-v1", max_episode_steps=3))
    config = tiny("PPO", "old").environment("CartPole-v0")
    config.training(model={"custom_model": "negated"})
    (algorithm := rc.enable(config, verify_every=0).build_algo()).train()
    algorithm.save(path)
    actions, *_ = algorithm.get_policy().compute_actions(OBSERVATIONS, explore=False)
    np.savez_compressed(path, actions=actions)
    algorithm.stop()


def write_rolled_back(folder):
    """From format 7 on: a run that went back from 3 to 1, as a kill in iteration 3 leaves it."""
    algorithm, live = config_of("PPO-old").build_algo(), folder.with_name("live")
    for result in rc.Run(live, every=1).train(algorithm, 3):
        result["mark"] = 0
    algorithm.restore(live / "checkpoint_000001")
    for result in rc.Run(live, metadata={"note": "second try"}).train(algorithm, 3):
        result["mark"] = 1
        if algorithm.iteration == 3:
            shutil.copytree(live, folder, ignore=shutil.ignore_patterns("*.lock"))
    algorithm.stop()
    shutil.rmtree(live)


if __name__ == "__main__":
    from tests.formats import write as by_name  # or the checkpoints would embed `filtered`

    with tempfile.TemporaryDirectory() as scratch:
        by_name(Path(scratch))
        shutil.make_archive(sys.argv[1], "xztar", scratch)
