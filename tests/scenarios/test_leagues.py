"""RLlib's own self-play, league and curiosity code resumes exactly, with nothing listed."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.examples.connectors.classes.count_based_curiosity import CountBasedCuriosity
from ray.rllib.examples.multi_agent import utils as examples

import rllib_ckpt as rc
from rllib_ckpt.testing import assert_resumes_exactly
from tests.configs import learner_of, tiny, weights_of
from tests.elsewhere import assert_resumes


class Rounds(MultiAgentEnv):
    """Rock, paper and scissors. No batch ends with a game, so each save falls inside one."""

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = [0, 1]
        self.observation_spaces = {a: gym.spaces.Box(0, 9, (2,)) for a in self.agents}
        self.action_spaces = {a: gym.spaces.Discrete(3) for a in self.agents}

    def reset(self, *, seed=None, options=None):
        self.round = 0
        return self.observe(), {}

    def step(self, actions):
        self.round += 1
        reward = [0.0, 1.0, -1.0][(actions[0] - actions[1]) % 3]
        ends = {"__all__": self.round == 5}, {"__all__": False}
        return self.observe(), {0: reward, 1: -reward}, *ends, {}

    def observe(self):
        return {agent: np.float32([self.round, agent]) for agent in self.agents}


def seat(agent, episode, *args, **kwargs):
    number = hash(episode.id_) if hasattr(episode, "id_") else episode.episode_id
    return "main" if number % 2 == agent else "main_exploiter_0"


LEAGUE = ["main", "main_0", *(f"{kind}_exploiter_{n}" for kind in ("main", "league") for n in "01")]
# The old stack's league callback fails at its second promotion, also on stock RLlib.
CALLBACKS = {
    "self-play-new": examples.SelfPlayCallback,
    "self-play-old": examples.SelfPlayCallbackOldAPIStack,
    "league-new": examples.SelfPlayLeagueBasedCallback,
}


def league_of(kind, **settings):
    stack = kind[-3:]
    config = tiny("PPO", stack, **settings).environment(Rounds, disable_env_checking=True)
    config.callbacks(functools.partial(CALLBACKS[kind], win_rate_threshold=-1))
    config.multi_agent(policies=LEAGUE, policies_to_train=["main"], policy_mapping_fn=seat)
    if stack == "new":
        specs = {name: RLModuleSpec() for name in LEAGUE}
        config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    return config


def members(algorithm):
    return {key.split("/")[0] for key in weights_of(algorithm)}


@pytest.mark.parametrize("runners", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", CALLBACKS)
def test_it_resumes_between_promotions(build, elsewhere, kind, runners, tmp_path, said):
    config = league_of(kind, num_env_runners=runners)
    algorithm = build(config, 2, exact_resume=True, verify_every=2)
    at_save = members(algorithm)
    assert at_save > set(LEAGUE)
    later = assert_resumes(elsewhere, algorithm, config, tmp_path)
    assert {key.split("/")[0] for key in later} > at_save
    assert said() == []


def test_each_runner_gets_its_trainable_set_back(build, tmp_path):
    def trainable(algorithm):
        holders = algorithm.env_runner, learner_of(algorithm)
        return [set(each.config.policies_to_train) for each in holders]

    (saved := build(league_of("league-new"), 3)).save(tmp_path)
    (restored := build(league_of("league-new"))).restore(tmp_path)
    assert trainable(restored) == trainable(saved) and len(trainable(saved)[0]) > 1
    assert restored.train()["league_size"] > len(members(saved)) - 2


class Forgetting(examples.SelfPlayCallback):
    checkpoint_exclude = ("current_opponent",)


def test_a_mapping_keeps_its_own_copy_of_a_counter_that_is_not_saved(build, tmp_path):
    config = league_of("self-play-new").callbacks(functools.partial(Forgetting, -1))
    build(config, 2).save(tmp_path)
    (restored := build(config)).restore(tmp_path)
    assert "main_v2" in members(restored) and restored.train()["training_iteration"] == 3


def test_count_based_curiosity(build, elsewhere, tmp_path, said):
    config = tiny().environment("FrozenLake-v1", env_config={"is_slippery": False})
    config.env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    config.training(learner_connector=lambda *_: CountBasedCuriosity())
    algorithm = build(config, 2, exact_resume=True, verify_every=1)
    assert_resumes(elsewhere, algorithm, config, tmp_path)
    assert said() == []


class Remembering(ConnectorV2):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.lengths = {}

    def __call__(self, *, episodes, batch, **kwargs):
        self.lengths.update({episode.id_: len(episode) for episode in episodes})
        return batch


def test_episode_ids_are_no_difference(cluster):
    config = tiny(seed=None).training(learner_connector=lambda *_: Remembering())
    assert_resumes_exactly(rc.enable(config, exact_resume=True), before=1, after=1)
