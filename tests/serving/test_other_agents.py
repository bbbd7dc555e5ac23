"""A connector that reads other agents is refused, and one that treats each on its own is not."""

import numpy as np
import pytest
from ray.rllib.connectors.connector import AgentConnector, ConnectorContext
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    MultiAgentObservationPreprocessor,
)
from ray.rllib.connectors.registry import register_connector

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from tests.serving import runs

AGENTS = dict.fromkeys(["a", "b"], (runs.VECTOR, runs.TORQUE))
ROLES = {"a": "first", "b": "second"}
OBS = np.float32([1, 2, 3])


class EachAlone(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        return {agent: 2 * observations[agent] for agent in AGENTS if agent in observations}


class Noisy(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        return {agent: obs + np.random.rand() for agent, obs in observations.items()}


class WithDefault(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        return {a: obs - observations.get("b", 0) * (a == "a") for a, obs in observations.items()}


class WithoutDefault(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        return {agent: obs - observations["b"] for agent, obs in observations.items()}


class Counting(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        return {agent: obs / len(observations) for agent, obs in observations.items()}


class IntoTheBatch(ConnectorV2):
    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            mean = np.mean(list(episode.get_observations(-1).values()), axis=0)
            for own in self.single_agent_episode_iterator([episode]):
                self.add_batch_item(batch, "obs", mean, own)
        return batch


class Yielding(ConnectorV2):
    """On the way to the env."""

    def __call__(self, *, batch, episodes, **kwargs):
        for episode in episodes:
            if episode.get_observations(-1).get("b", [0])[0] > 2:
                for actions in batch["actions"].values():
                    actions[0] = 0 * actions[0]
        return batch


class Learning(MultiAgentObservationPreprocessor):
    mean = 0.0

    def preprocess(self, observations, episode):
        self.mean = 0.99 * self.mean + 0.01 * np.mean(list(observations.values()))
        return {agent: np.float32(obs - self.mean) for agent, obs in observations.items()}


class Smoothing(MultiAgentObservationPreprocessor):
    mean = 0.0

    def preprocess(self, observations, episode):
        self.mean = (self.mean + np.mean(list(observations.values()), axis=0)) / 2
        return dict.fromkeys(observations, np.float32(self.mean))


class Rounding(MultiAgentObservationPreprocessor):
    """As a network does that takes all agents in one batch."""

    def preprocess(self, observations, episode):
        return {
            a: obs * np.float32(1 + 2e-7 * len(observations)) for a, obs in observations.items()
        }


def config(connector):
    if connector is Yielding:
        config = runs.new(AGENTS, env=runs.Team)
        return runs.team(config, ROLES).env_runners(module_to_env_connector=lambda *_: Yielding())
    return runs.team(runs.new(AGENTS, connector, env=runs.Team), ROLES)


@pytest.mark.ray_version
@pytest.mark.parametrize(
    "connector", [WithDefault, WithoutDefault, Counting, IntoTheBatch, Yielding, Smoothing]
)
def test_one_that_reads_others_is_refused(build, connector):
    algo = build(config(connector))
    with pytest.raises(rc.CheckpointError, match=f"{connector.__name__} .* reads other agents'"):
        rc.load_policy(algo, "first")
    if connector is WithDefault:  # which leaves the second agent to itself
        assert rc.load_policy(algo, "second").act(OBS) in runs.TORQUE


@pytest.mark.ray_version
def test_one_that_treats_each_agent_alone_acts_as_in_rllib(cluster, tmp_path):
    sent = runs.record(config(EachAlone), tmp_path).sent
    for agent, policy_id in ROLES.items():
        policy = rc.load_policy(tmp_path, policy_id, trusted=True)
        runs.assert_sent(runs.play(policy, sent[agent]), sent[agent])


@pytest.mark.parametrize("connector", [Noisy, Rounding])
def test_noise_is_not_taken_for_other_agents(build, connector):
    algo = build(config(connector))
    assert all(rc.load_policy(algo, each).act(OBS) in runs.TORQUE for each in ROLES.values())


def test_what_the_trial_cannot_tell_is_asked(build):
    algo = build(config(Learning))
    with pytest.raises(UsageError, match=r"harmless \(\['Learning'\], if that connector needs"):
        rc.load_policy(algo, "first")
    assert rc.load_policy(algo, "first", config={"harmless": ["Learning"]}).act(OBS) in runs.TORQUE


class Tagging(MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        return {agent: obs + (agent == "b") for agent, obs in observations.items()}


def test_a_shared_module_needs_its_agent_if_a_connector_tells_them_apart(build):
    shared = dict.fromkeys(AGENTS, "both")
    algo = build(runs.team(config(Tagging), shared))
    with pytest.raises(UsageError, match=r"\['a', 'b'\] differ for Tagging.* Give agent_id"):
        rc.load_policy(algo)
    first, second = (rc.load_policy(algo, agent_id=agent) for agent in AGENTS)
    np.testing.assert_array_equal(first.act(OBS + 1), second.act(OBS))
    assert rc.load_policy(build(runs.team(config(EachAlone), shared))).act(OBS) in runs.TORQUE


class AllAtOnce(AgentConnector):
    def __call__(self, items):
        return items

    def to_state(self):
        return "AllAtOnce", None

    @staticmethod
    def from_state(ctx, params):
        return AllAtOnce(ctx)


def test_an_old_stack_connector_that_gets_all_agents_is_named(build):
    register_connector("AllAtOnce", AllAtOnce)
    algo = build(runs.team(runs.old(AGENTS, filtered=True, env=runs.Team), ROLES), stock=True)
    pipeline = algo.get_policy("first").agent_connectors
    pipeline.prepend(AllAtOnce(ConnectorContext()))
    with pytest.raises(UsageError, match=r"harmless \(\['AllAtOnce'\]"):
        rc.load_policy(algo, "first")
    assert rc.load_policy(algo, "first", config={"harmless": ["AllAtOnce"]}).act(OBS) in runs.TORQUE
