"""`evaluate` in games: against an opponent, and in PettingZoo's envs."""

import functools
import importlib
import shutil

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune import register_env

import rllib_ckpt as rc
from rllib_ckpt.evaluation.players import RandomMoves
from tests.cli.test_train import run as cli
from tests.configs import STACKS, brief, by_lot
from tests.evaluation.test_evaluate import command

DUEL = "tests.evaluation.test_opponents:Duel"


class Duel(MultiAgentEnv):
    """One bid each. An agent gets what it has bid above the mean, so the returns cancel out."""

    names = ("left", "right")

    def __init__(self, config=None):
        super().__init__()
        self.agents = self.possible_agents = list(self.names)
        self.observation_spaces = dict.fromkeys(self.names, gym.spaces.Box(-9, 9, (4,)))
        self.action_spaces = dict.fromkeys(self.names, gym.spaces.Discrete(5))

    def reset(self, *, seed=None, options=None):
        draws = np.random.default_rng(seed).uniform(-9, 9, (len(self.names), 4))
        self.seen = dict(zip(self.names, np.float32(draws), strict=True))
        return self.seen, {}

    def step(self, actions):
        mean = np.mean(list(actions.values()))
        rewards = {agent: float(bid - mean) for agent, bid in actions.items()}
        return self.seen, rewards, {"__all__": True}, {"__all__": False}, {}


class Teams(Duel):
    names = ("red_1", "blue_0", "red_0", "blue_1")


class SameDeal(Duel):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=0)


def duel(stack, **multi_agent):
    config = brief("PPO", stack, "multi", lr=0.1).environment(Duel)
    return config.multi_agent(**{"policy_mapping_fn": by_lot, **multi_agent})


@pytest.fixture(scope="module", params=STACKS)
def run(request, cluster, tmp_path_factory):
    algorithm = rc.enable(
        duel(request.param, policies_to_train=["p0"]), verify_every=0
    ).build_algo()
    list(rc.Run(folder := tmp_path_factory.mktemp("run"), every=1).train(algorithm, 2))
    algorithm.stop()
    return folder


def by_hand(ours, theirs, episodes):
    returns = []
    for seed in range(episodes):
        seen, _ = Duel().reset(seed=seed)
        first, second = Duel.names[:: -1 if seed % 2 else 1]
        returns.append((int(ours(seen[first])) - int(theirs(seen[second]))) / 2)
    return returns


def test_the_trained_policy_takes_each_side_against_any_kind_of_opponent(run):
    early = run / "checkpoint_000001"
    ours, frozen, earlier = (rc.load_policy(*a) for a in [(run, "p0"), (run, "p1"), (early, "p0")])
    opponents = [("p1", frozen.act), (f"{early}:p1", frozen.act), (frozen, frozen.act)]
    opponents += [(early, earlier.act), (lambda obs: 2, lambda obs: 2)]
    for opponent, theirs in opponents:
        expected = by_hand(ours.act, theirs, 8)
        for trusted in (False, True):
            found = rc.evaluate(run, Duel, 8, opponent=opponent, trusted=trusted)
            assert found.returns == expected
        assert [found.wins, found.losses] == [sum(np.sign(expected) == sign) for sign in (1, -1)]
    assert found.players[:2] == [{"left": "p0", "right": None}, {"left": None, "right": "p0"}]
    assert f"won {found.wins}, " in str(found) and "p0 as right: mean return" in str(found)
    reverse = rc.evaluate(run, Duel, 8, policy_id="p1", opponent="p0")
    assert reverse.returns == by_hand(frozen.act, ours.act, 8) and any(reverse.returns)


def test_random_moves_go_by_the_seed(run):
    first, again = (rc.evaluate(run, Duel, 8, opponent="random").returns for _ in range(2))
    assert first == again and len(set(first)) > 2
    assert rc.evaluate(run, Duel, 5, seed=3, opponent="random").returns == first[3:]


def test_random_moves_are_legal():
    mask = np.float32([0, 1, 0, 1, 1])
    single, several = (
        RandomMoves(gym.spaces.Discrete(5)),
        RandomMoves(gym.spaces.MultiDiscrete([2, 3])),
    )
    obs = {"observation": np.ones(5), "action_mask": mask}
    assert {single.act(obs, False, 0.0) for _ in range(200)} == {1, 3, 4}
    assert {tuple(several.act(obs, False, 0.0)) for _ in range(200)} == {(1, 1), (1, 2)}


def test_a_sum_that_cancels_out_is_not_passed_off_as_a_ranking(run):
    with pytest.warns(UserWarning, match="says nothing about skill"):
        found = rc.evaluate(run, trusted=True)
    assert "p0 as left" in str(found) and "p1 as left" in str(found)
    text = command(run, "--all", "--trusted")
    assert "no ranking" in text and "The best is" not in text
    assert "--opponent" in cli("list", run)[1]


def test_all_play_the_same_opponent(run):
    found = command(run, "--all", "--env", DUEL, "--opponent", "p0", "--json")["checkpoints"]
    newest = rc.load_policy(run, "p0")
    for each in found:
        assert each["returns"] == by_hand(
            rc.load_policy(each["checkpoint"], "p0").act, newest.act, 10
        )
        assert each["opponent"] == f"p0 of {run / 'checkpoint_000002'}"
    text = command(run, "--all", "--env", DUEL, "--opponent", "random")
    assert "won  drawn  lost" in text and "against random moves. The best is" in text


def test_a_game_that_repeats_is_named(run, recwarn):
    rc.evaluate(run, Duel, opponent="p1")
    rc.evaluate(run, SameDeal, opponent="p1", explore=True)
    assert not [each for each in recwarn if "same game" in str(each.message)]
    with pytest.warns(UserWarning, match="the same game each time"):
        rc.evaluate(run, SameDeal, opponent="p1")


@pytest.mark.parametrize("stack", STACKS)
def test_a_policy_keeps_the_role_that_it_was_trained_in(build, stack, tmp_path):
    config = duel(stack, policy_mapping_fn=lambda agent, *_, **__: f"p{int(agent == 'left')}")
    (algorithm := build(config)).save(tmp_path)
    found = rc.evaluate(tmp_path, episodes=4, policy_id="p0", opponent="random", trusted=True)
    assert found.players == [{"left": None, "right": "p0"}] * 4
    found = rc.evaluate(tmp_path, policy_id="p0", opponent=tmp_path, trusted=True)
    assert found.opponent == f"p1 of {tmp_path}"
    with pytest.raises(rc.CheckpointError, match=r"--trusted.*--side"):
        rc.evaluate(tmp_path, Duel, policy_id="p0", opponent="random")
    algorithm.train()
    algorithm.save(tmp_path)
    found = rc.evaluate(tmp_path, Duel, 4, policy_id="p0", opponent="random")
    assert found.players == [{"left": None, "right": "p0"}] * 4
    with pytest.raises(rc.CheckpointError, match="several policies"):
        rc.evaluate(tmp_path, Duel, opponent="random")


def test_a_team_is_not_guessed_by_its_names(run):
    with pytest.raises(rc.CheckpointError, match="--side"):
        rc.evaluate(run, Teams, opponent="random")
    side = ["blue_0", "red_1"]
    found = rc.evaluate(run, Teams, 1, opponent=lambda obs: 0, side=side)
    assert sorted(agent for agent, who in found.players[0].items() if who) == side
    assert found.returns[0] == sum(found.agent_returns[agent][0] for agent in side)
    with pytest.raises(rc.CheckpointError, match="has to play several"):
        rc.evaluate(run, Teams, opponent=rc.load_policy(run, "p1"), side=side)


def test_wrong_use_is_named(run, tmp_path):
    shutil.copytree(run / "checkpoint_000001", tmp_path / "a:b")
    assert rc.evaluate(run, Duel, opponent=tmp_path / "a:b").opponent.endswith("a:b")
    assert "no opponent 'p7'" in command(run, "--env", DUEL, "--opponent", "p7", code=2)
    assert "['p0', 'p1']" in command(run, "--env", DUEL, "--opponent", f"{run}:p7", code=2)
    assert "multi-agent env" in command(run, "--env", "CartPole-v1", "--opponent", "p1", code=2)
    with pytest.raises(rc.CheckpointError, match="The opponent cannot play agent 'right'"):
        rc.evaluate(run, Duel, opponent=lambda obs: obs[7])
    with pytest.raises(rc.CheckpointError, match="The run trains 'p0'"):
        rc.load_policy(run)


def test_a_name_that_only_the_training_script_has_registered(build, tmp_path, monkeypatch):
    register_env("duel", Duel)
    build(duel("new").environment("duel")).save(tmp_path / "saved")
    (tmp_path / "registers.py").write_text(
        f"from ray.tune import register_env\nfrom {DUEL.replace(':', ' import ')}\n"
        "register_env('my-duel', Duel)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    command(tmp_path / "saved", "--env", "registers:my-duel", "--trusted")
    monkeypatch.setattr("rllib_ckpt.evaluation.envs.registered_env", lambda name: None)
    for flags in ([], ["--trusted"]):
        text = command(tmp_path / "saved", *flags, code=2)
        assert "register_env" in text and "--trusted" not in text


@pytest.mark.ray_version
def test_a_pettingzoo_game_may_be_given_in_any_form(build, tmp_path):
    rps = pytest.importorskip("pettingzoo.classic.rps_v2")
    register_env("rps", lambda config: ParallelPettingZooEnv(rps.parallel_env(**config)))
    config = brief("PPO", "old", "multi").environment("rps", env_config={"max_cycles": 3})
    build(config.multi_agent(policy_mapping_fn=by_lot, policies_to_train=["p0"])).save(
        tmp_path / "a"
    )
    play = functools.partial(
        rc.evaluate, tmp_path / "a", episodes=4, opponent="random", trusted=True
    )
    expected = play("rps")
    assert expected.lengths == [3] * 4 and any(expected.returns)
    forms = [rps, rps.__name__, f"{rps.__name__}:parallel_env", rps.parallel_env(max_cycles=3)]
    if hasattr(importlib.import_module("pettingzoo"), "spec"):
        forms.append("classic/rps_v2")
    assert all(play(env) == expected for env in forms)
    in_turns = play(rps.env)
    assert in_turns.lengths == [6] * 4 and in_turns.returns == expected.returns
    assert play(functools.partial(rps.parallel_env, max_cycles=2)).lengths == [2] * 4
    for env in (rps, "rps"):
        play(env, video=tmp_path / "a.gif")
        assert len(imageio.mimread(tmp_path / "a.gif")) > 1
