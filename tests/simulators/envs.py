"""Simulators, as people hand them to RLlib. Each real one is imported only when it is made."""

import importlib
import pkgutil

import gymnasium as gym
import numpy as np
from ray import tune
from ray.rllib.connectors.env_to_module import FlattenObservations

from tests.configs import tiny


class Engine:
    """Stands for a native simulator, which does not pickle."""

    def __init__(self):
        self.position = 0.0

    def __reduce__(self):
        raise TypeError("cannot pickle an Engine")


class Native(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)
    length = 25

    def __init__(self, config=None):
        self.engine, self.episodes = Engine(), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.engine.position, self.steps = self.np_random.normal(), 0
        self.episodes += 1
        return self.observe(), {}

    def step(self, action):
        self.engine.position += action - 0.5 + self.noise()
        self.steps += 1
        return self.observe(), -abs(self.engine.position), False, self.steps == self.length, {}

    def noise(self):
        return self.np_random.normal()

    def observe(self):
        return np.float32([self.engine.position, self.episodes / 10])


class Holding(gym.Env):
    """Holds its simulator under a name of its own."""

    def __init__(self, name):
        self.sim = gym.make(name)
        self.observation_space, self.action_space = (
            self.sim.observation_space,
            self.sim.action_space,
        )

    def reset(self, *, seed=None, options=None):
        return self.sim.reset(seed=seed)

    def step(self, action):
        return self.sim.step(action)


class Rendering(gym.Wrapper):
    def step(self, action):
        self.render()
        return super().step(action)


def bare_pong():
    import ale_py

    gym.register_envs(ale_py)
    return gym.make("ALE/Pong-v5", frameskip=1, max_episode_steps=700)


def pong():
    from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

    return wrap_atari_for_new_api_stack(bare_pong(), dim=42, framestack=4)


def spread():
    import mpe2
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv

    return ParallelPettingZooEnv(_newest(mpe2, "simple_spread").parallel_env())


def spread_in_turns():
    import mpe2
    from ray.rllib.env.wrappers.pettingzoo_env import PettingZooEnv

    return PettingZooEnv(_newest(mpe2, "simple_spread").env())


def connect_four():
    import pyspiel
    from ray.rllib.env.wrappers.open_spiel import OpenSpielEnv

    return OpenSpielEnv(pyspiel.load_game("connect_four"))


def _newest(package, name):
    found = [each.name for each in pkgutil.iter_modules(package.__path__)]
    newest = max(each for each in found if each.startswith(f"{name}_v"))
    return importlib.import_module(f"{package.__name__}.{newest}")


def _short(name, **arguments):
    """Episodes end before and after a save, and the save falls inside one."""
    return lambda: gym.make(name, max_episode_steps=50, **arguments)


def _normalized():
    env = gym.wrappers.NormalizeObservation(_short("Hopper-v5")())
    return gym.wrappers.NormalizeReward(env)


# By name: the package that it needs, and what makes it.
SIMULATORS = {
    "HalfCheetah": ("mujoco", _short("HalfCheetah-v5")),
    "Hopper": ("mujoco", _short("Hopper-v5")),
    "Ant": ("mujoco", _short("Ant-v5")),
    "normalized": ("mujoco", _normalized),
    "held-MuJoCo": ("mujoco", lambda: Holding("HalfCheetah-v5")),
    "LunarLander": ("Box2D", _short("LunarLander-v3", enable_wind=True)),
    "BipedalWalker": ("Box2D", _short("BipedalWalker-v3")),
    "held-Box2D": ("Box2D", lambda: Holding("LunarLander-v3")),
    "Pong": ("ale_py", pong),
    "rendered": ("pygame", lambda: Rendering(_short("CartPole-v1", render_mode="rgb_array")())),
    "rendered-Box2D": (
        "Box2D",
        lambda: Rendering(_short("LunarLander-v3", render_mode="rgb_array")()),
    ),
    "spread": ("mpe2", spread),
    "spread-in-turns": ("mpe2", spread_in_turns),
    "connect-four": ("pyspiel", connect_four),
}
MULTI_AGENT = ("spread", "spread-in-turns", "connect-four")


def shared(*args, **kwargs):
    return "shared"


def config_of(simulator, name="PPO", stack="new", *features, **settings):
    """Ray has to be running."""
    tune.register_env(simulator, lambda _: SIMULATORS[simulator][1]())
    config = tiny(name, stack, *features, **settings)
    config.environment(simulator, disable_env_checking=True)
    if simulator in MULTI_AGENT:
        config.multi_agent(policies=["shared"], policy_mapping_fn=shared)
    if simulator == "connect-four" and stack == "new":
        config.env_runners(env_to_module_connector=lambda *_: FlattenObservations(multi_agent=True))
    if simulator == "Pong" and stack == "new":
        config.rl_module(model_config={"conv_filters": [[2, 8, 8]], "head_fcnet_hiddens": [8]})
    elif simulator == "Pong":
        # The old stack applies its own Atari wrappers to the bare game.
        tune.register_env(simulator, lambda _: bare_pong())
        config.training(model={"dim": 42, "conv_filters": [[2, [6, 6], 6], [4, [7, 7], 1]]})
    return config
