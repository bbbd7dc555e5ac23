"""A policy's episodes leave it as JSON or in a pickle, and go on as if they had not."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tree
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    MultiAgentObservationPreprocessor,
    SingleAgentObservationPreprocessor,
)

import rllib_ckpt as rc
from rllib_ckpt.serving.stacks import new_acting
from tests.serving import runs

run = runs.run
ONLY_OURS = ["old-dqn", "new-two-filters", "old-ordered"]


def loaded(run, name):
    recorded = run(name, ours=name in ONLY_OURS)
    agent = next(iter(recorded.sent))
    policy = rc.load_policy(recorded.path, runs.policy_for(name, agent), trusted="own" in name)
    return policy, recorded.episodes


def as_text(policy):
    return json.dumps(policy.get_state(), allow_nan=False)


def play_in_turns(replicas, episodes):
    """Two clients take turns, and each step goes to the other replica."""
    replicas[0].reset()
    states, actions = [as_text(replicas[0])] * len(episodes), [[] for _ in episodes]
    for t, steps in enumerate(zip(*episodes, strict=True)):
        for client, (obs, reward, _) in enumerate(steps):
            policy = replicas[(t + client) % 2]
            policy.set_state(json.loads(states[client]))
            assert as_text(policy) == states[client]
            actions[client].append(policy.act(obs, reward=reward))
            states[client] = as_text(policy)
    return actions


@pytest.mark.parametrize("name", runs.cases(["new-previous", "old-lstm"]))
def test_replicas_that_keep_nothing_act_as_the_run_did(run, name):
    policy, episodes = loaded(run, name)
    replicas = [policy, pickle.loads(pickle.dumps(policy))]
    runs.assert_sent(play_in_turns(replicas, episodes), episodes)


@pytest.mark.slow
def test_a_pickle_goes_on_with_its_episode_in_another_process(run):
    jobs = []
    for name in ("new-dict", "new-shared", "old-lstm"):
        policy, ([*steps, (obs, reward, _)], *_) = loaded(run, name)
        for each, earned, _ in steps:
            policy.act(each, reward=earned)
        jobs.append(
            (pickle.dumps(policy), obs, reward, policy.act(obs, reward=reward, details=True))
        )
    code = """
import pickle, sys, numpy as np, tree
for data, obs, reward, expected in pickle.load(sys.stdin.buffer):
    found = pickle.loads(data).act(obs, reward=reward, details=True)
    tree.map_structure(np.testing.assert_allclose, found, expected)
"""
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(jobs), check=True)


@pytest.mark.parametrize("name", ["new-previous", "old-lstm"])
def test_a_batch_keeps_its_rows_and_the_state_does_not_grow(run, name):
    (policy, _), (other, _) = loaded(run, name), loaded(run, name)
    rng, sizes = np.random.default_rng(0), []
    for t in range(40):
        obs, reward = rng.normal(size=(3, 3)), rng.normal(size=3)
        other.set_state(json.loads(text := as_text(policy)))
        expected = policy.act_batch(obs, reward=reward, details=True)
        found = other.act_batch(obs, reward=reward, details=True)
        tree.map_structure(np.testing.assert_array_equal, found, expected)
        policy.reset([1] * (t % 7 == 0))
        sizes.append(len(text))
    assert max(sizes[30:]) < 1.1 * max(sizes[:12])


class _Elapsed:
    def _shifted(self, observation, episode, info):
        episode.custom_data["sum"] = episode.custom_data.get("sum", 0) + info.get("bonus", 0)
        rewards = sum(episode.get_rewards(slice(-3, None), fill=0.0))
        return (
            observation
            + np.float32(episode.t + len(episode) + rewards + episode.custom_data["sum"]) / 9
        )


class Elapsed(_Elapsed, SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        return self._shifted(observation, episode, episode.get_infos(-1))


class EachElapsed(_Elapsed, MultiAgentObservationPreprocessor):
    def preprocess(self, observations, episode):
        own = episode.agent_episodes
        return {
            a: self._shifted(obs, own[a], own[a].get_infos(-1)) for a, obs in observations.items()
        }


class Smoothed(SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        self.mean = (observation + getattr(self, "mean", 0)) / 2
        return self.mean


@pytest.mark.parametrize("is_team", [False, True])
def test_a_connector_of_the_users_sees_the_same_episode(build, monkeypatch, is_team):
    monkeypatch.setattr(new_acting, "_CUT_EVERY", 5)
    monkeypatch.setattr(new_acting, "_LEAST_LOOKBACK", 3)
    config = runs.new((runs.VECTOR, runs.TORQUE), Elapsed)
    if is_team:
        config = runs.team(runs.new(runs.AGENTS, EachElapsed, env=runs.Team), runs.ROLES)
    whole = rc.load_policy(build(config, 0), "fast" if is_team else None)
    replicas, state = [pickle.loads(pickle.dumps(whole)) for _ in range(2)], as_text(whole)
    for t in range(18):
        step = {"obs": np.full(3, t / 9), "reward": t % 3, "info": {"bonus": t % 2}}
        replicas[t % 2].set_state(json.loads(state))
        np.testing.assert_array_equal(replicas[t % 2].act(**step), whole.act(**step))
        state = as_text(replicas[t % 2])


def test_a_connector_that_remembers_by_itself_is_refused_and_pickles(build):
    policy = rc.load_policy(build(runs.new((runs.VECTOR, runs.TORQUE), Smoothed), 0))
    policy.act([1, 2, 3])
    with pytest.raises(rc.CheckpointError, match="Smoothed changes its own `mean`"):
        policy.get_state()
    copy = pickle.loads(pickle.dumps(policy))
    np.testing.assert_array_equal(copy.act([0, 0, 0]), policy.act([0, 0, 0]))


def test_a_wrong_state_is_refused_and_changes_nothing(run):
    (policy, _), (other, _) = loaded(run, "new-lstm"), loaded(run, "new-previous")
    policy.act([1, 2, 3]), other.act([1, 2, 3])
    before = policy.get_state()
    cut_short = json.loads(json.dumps(before).replace('8], "base64"', '9], "base64"'))
    for state, message in [
        (other.get_state(), "another policy"),
        (json.dumps(before), "Expected what get_state"),
        (None, "Expected what get_state"),
        (cut_short, "has changed since"),
        ({**before, "episodes": [7]}, "has changed since"),
    ]:
        with pytest.raises(rc.CheckpointError, match=message):
            policy.set_state(state)
        assert policy.get_state() == before


def test_source_says_where_it_came_from(run):
    recorded = run("new-filter", ours=True)
    source = json.loads(json.dumps(rc.load_policy(recorded.path).source))
    expected = {"path": str(recorded.path), "policy_id": "default_policy", "algorithm": "PPO"}
    expected |= {"env": "tests.serving.runs.Noise", "iteration": 1, "steps": 24}
    assert source.items() >= expected.items() and "ray" in source["versions"]
