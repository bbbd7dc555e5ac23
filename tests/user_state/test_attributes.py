"""All that the user's objects have learned comes back, and a script's edits take effect."""

import dataclasses
import os
import pathlib
import sys
import tempfile
import threading

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

import rllib_ckpt as rc
from rllib_ckpt.rllib.runners import runner_envs
from rllib_ckpt.rllib.user_state import data
from tests.configs import STACKS, brief, learner_of
from tests.user_state.test_saving_unasked import callback_of, restored_from


def watching(patience, name="Watch", **body):
    class Base(RLlibCallback):
        def __init__(self):
            self.plain, self.table = patience, {"patience": patience, "waited": 0}

        def on_train_result(self, **kwargs):
            self.table["waited"] += 1

    return type(name, (Base,), body)


@pytest.mark.parametrize("listed", [(), ("plain", "table")])
@pytest.mark.parametrize("stack", STACKS)
def test_an_edited_constant_beside_a_counter(build, stack, listed, tmp_path, said):
    def config(patience):
        return brief("PPO", stack).callbacks(watching(patience, checkpoint_attributes=listed))

    found = callback_of(restored_from(build, build(config(5), 2), config(50), tmp_path))
    assert (found.plain, found.table) == (50, {"patience": 50, "waited": 2})
    (summary,) = said()
    assert "Watch.table.patience (5 -> 50)" in summary


@pytest.mark.parametrize("listed", [(), ("table",)])
def test_a_renamed_callback_is_refused_with_the_argument_to_paste(build, listed, tmp_path):
    def config(name):
        return brief().callbacks(watching(5, name, checkpoint_attributes=listed))

    build(config("League"), 2).save(tmp_path)
    with pytest.raises(rc.CheckpointError, match=r"renamed={'League': 'Ladder'}"):
        (refusing := build(config("Ladder"))).restore(tmp_path)
    assert refusing.iteration == 0
    for options, waited in (
        ({"renamed": {"League": "Ladder"}}, 2),
        ({"start_fresh": ["League"]}, 0),
    ):
        (restored := build(config("Ladder"), **options)).restore(tmp_path)
        assert (restored.iteration, callback_of(restored).table["waited"]) == (2, waited)


class Queueing(RLlibCallback):
    checkpoint_attributes = ("listed",)

    def __init__(self):
        self.listed, self.unlisted = {"a": [], "b": []}, {"a": [], "b": []}


def test_a_dict_comes_back_in_place_and_in_its_saved_order(build, tmp_path):
    saving, restoring = (build(brief().callbacks(Queueing)) for _ in range(2))
    for queue in (callback_of(saving).listed, callback_of(saving).unlisted):
        queue["a"] = queue.pop("a")
    saving.save(tmp_path)
    listed, unlisted = callback_of(restoring).listed, callback_of(restoring).unlisted
    restoring.restore(str(tmp_path))
    assert list(listed) == list(unlisted) == ["b", "a"]


def test_a_removed_callback_is_dropped_with_one_line(build, tmp_path, said):
    saved = build(brief().callbacks(watching(5, checkpoint_attributes=("table",))), 1)
    assert restored_from(build, saved, brief(), tmp_path).iteration == 1
    (summary,) = said()
    assert summary.count("Watch: this run has no such class") == 1


class Best(RLlibCallback):
    win_rate = None

    def on_train_result(self, **kwargs):
        self.win_rate = 0.99


def test_a_learned_value_that_equals_an_old_setting_is_kept_and_named(build, tmp_path, said):
    saved = build(brief(gamma=0.99).callbacks(Best), 1)
    restored = restored_from(build, saved, brief(gamma=0.9).callbacks(Best), tmp_path)
    (summary,) = said()
    assert callback_of(restored).win_rate == 0.99
    assert "Best.win_rate: 0.99, which is also the old value of gamma" in summary


def easy():
    return "easy"


def hard():
    return "hard"


def league():
    class League(RLlibCallback):
        history, rounds = [], 0

        def __init__(self):
            self.stage = easy

        def on_train_result(self, *, algorithm, **kwargs):
            self.history.append(algorithm.iteration)
            type(self).rounds += 1
            self.stage, self.bonus = hard, lambda: 2 * algorithm.iteration

    return League


@pytest.mark.parametrize("stack", STACKS)
def test_data_of_a_class_and_assigned_functions_come_back(build, stack, tmp_path, said):
    saved = build(brief("PPO", stack).callbacks(league()), 2, verify_every=1)
    found = callback_of(
        restored_from(build, saved, brief("PPO", stack).callbacks(league()), tmp_path)
    )
    assert (type(found).history, type(found).rounds, found.bonus()) == ([1, 2], 2, 4)
    assert found.stage is hard and said() == []


def test_what_an_earlier_run_left_in_a_class_is_no_edit(build, tmp_path):
    config = brief().callbacks(cls := league())
    (first := build(config, 1)).save(tmp_path / "first")
    first.train()
    (second := build(config)).save(tmp_path / "second")
    second.restore(tmp_path / "first")
    assert (cls.history, cls.rounds) == ([1], 1)
    build(brief().callbacks(other := league())).restore(tmp_path / "second")
    assert (other.history, other.rounds) == ([1, 2], 2)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    parent: object


class Hoarding(RLlibCallback):
    def __init__(self):
        self.head, self.visits = None, np.zeros(2**18)

    def on_train_result(self, **kwargs):
        self.visits += 1
        for _ in range(3000):
            self.head = Node(self.head)


def test_any_size_and_depth_comes_back(build, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "LARGE", 2**20)
    config, limit = brief().callbacks(Hoarding), sys.getrecursionlimit()
    report = rc.verify(saved := build(config, 1))
    assert report.ok and report.complete and not report.notes
    found = callback_of(restored_from(build, saved, config, tmp_path))
    depth, node = 0, found.head
    while node:
        depth, node = depth + 1, node.parent
    assert depth == 3000 and found.visits.sum() == 2**18 and sys.getrecursionlimit() == limit


def test_a_rollback_that_needs_a_copy_of_a_large_value_is_refused(build, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "LARGE", 2**20)
    (algorithm := build(brief().callbacks(Hoarding))).save(tmp_path)
    algorithm.train()
    with pytest.raises(rc.CheckpointError, match=r"`visits` of Hoarding.*new Algorithm"):
        algorithm.restore(tmp_path)
    assert algorithm.iteration == 1


class Meter:
    def __init__(self):
        self.lock, self.total, self.file, self.is_open = threading.Lock(), 0, None, False


class Metering(RLlibCallback):
    def __init__(self):
        self.parts = {"meter": Meter(), "calls": 0}

    def on_train_result(self, **kwargs):
        meter = self.parts["meter"]
        if not meter.is_open:
            meter.file, meter.is_open = tempfile.TemporaryFile("w"), True  # noqa: SIM115
        with meter.lock:
            meter.total += meter.file.write("line")
        self.parts["calls"] += 1


def test_data_beside_a_handle_comes_back_at_any_depth(build, tmp_path):
    config = brief().callbacks(Metering)
    restored = restored_from(build, build(config, 2, verify_every=1), config, tmp_path)
    restored.train()
    parts = callback_of(restored).parts
    assert (parts["calls"], parts["meter"].total) == (3, 12)


class Proxy:
    """It pickles, and loading it recurses without end."""

    def __init__(self):
        self.inner = {}

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Refusing:
    total = 0

    def __getstate__(self):
        raise ValueError("no state today")


UNSAVABLE = {
    "generator": (lambda: (n for n in range(99)), next),
    "proxy": (Proxy, lambda proxy: proxy.inner.update(count=1)),
    "refusing": (Refusing, lambda value: setattr(value, "total", 1)),
    "beside a reference": (dict, lambda rows: rows.update(best=(1.5, SingleAgentEpisode()))),
    "beside a lock": (list, lambda rows: rows.append({"score": 1.5, "by": threading.Lock()})),
}


def holding(kind, is_changed=True, exclude=()):
    class Holding(RLlibCallback):
        checkpoint_exclude = exclude

        def __init__(self):
            self.value = UNSAVABLE[kind][0]()

        def on_train_result(self, **kwargs):
            if is_changed:
                UNSAVABLE[kind][1](self.value)

    return brief().callbacks(Holding)


@pytest.mark.parametrize("kind", UNSAVABLE)
def test_data_that_changed_and_cannot_be_saved_fails_check_and_restore(build, kind, tmp_path):
    with pytest.raises(rc.CheckpointError, match=r"Holding\.value.*checkpoint_exclude"):
        build(holding(kind), 1, verify_every=1)
    build(holding(kind), 1).save(tmp_path)
    with pytest.raises(rc.CheckpointError, match=r"lacks it.*start_fresh=\['Holding.value'\]"):
        build(holding(kind)).restore(tmp_path)
    (fresh := build(holding(kind), start_fresh=["Holding.value"])).restore(tmp_path)
    fresh.train()
    fresh.restore(fresh.save(tmp_path))  # the argument stays in a script that resumes again
    (excluding := build(holding(kind, exclude=("value",)))).restore(tmp_path)
    assert excluding.train()["training_iteration"] == 3 and rc.verify(excluding).ok
    assert rc.verify(build(holding(kind, is_changed=False), 1)).ok


def test_a_first_value_that_does_not_load_refuses_a_rollback(build, tmp_path):
    (algorithm := build(holding("proxy"))).save(tmp_path)
    algorithm.train()
    with pytest.raises(rc.CheckpointError, match=r"`value` of Holding.*does not load"):
        algorithm.restore(tmp_path)
    assert algorithm.iteration == 1


class Peer(RLlibCallback):
    pass


class Pairing(RLlibCallback):
    count = 0

    def on_train_result(self, *, algorithm, **kwargs):
        self.count += 1
        self.table = {"wins": 3, "peer": algorithm.callbacks[-1]}


def test_data_that_refers_to_what_is_gone_is_refused_and_the_rest_comes_back(build, tmp_path):
    build(brief().callbacks([Pairing, Peer]), 1).save(tmp_path)
    refusing = build(config := brief().callbacks([Pairing]))
    with pytest.raises(rc.CheckpointError, match=r"Peer.*start_fresh=\['Pairing.table'\]"):
        refusing.restore(tmp_path)
    assert refusing.iteration == 0 == callback_of(refusing).count
    (restored := build(config, start_fresh=["Pairing.table"])).restore(tmp_path)
    assert callback_of(restored).count == 1


class Rating:
    """Pickling one lets another thread run, as any Python code may."""

    def __init__(self, among):
        self.among = among

    def __getstate__(self):
        self.among.setdefault(len(self.among), 0) if len(self.among) < 99 else None
        return {}


class Ratings(RLlibCallback):
    def __init__(self):
        self.ratings = {}


def test_a_dict_that_grows_while_it_is_saved_is_not_dropped(build, tmp_path):
    ratings = callback_of(saved := build(config := brief().callbacks(Ratings))).ratings
    ratings.update({key: Rating(ratings) for key in range(9)})
    assert len(callback_of(restored_from(build, saved, config, tmp_path)).ratings) >= 9


class Penalised(PPOTorchLearner):
    def build(self):
        super().build()
        self.built, self.gained = {"penalty": 1.0}, None


class Annealing(RLlibCallback):
    def on_train_result(self, *, algorithm, **kwargs):
        learner = learner_of(algorithm)
        if learner.gained is None:
            self.built, self.knobs = learner.built, {"all": [{"penalty": 1.0}]}
            learner.gained = self.knobs["all"][0]
            runner_envs.sub_envs(algorithm.env_runner)[0].unwrapped.knobs = self.knobs
        self.knobs["all"][0]["penalty"] /= 2


class Market(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, config):
        self.prices = {"table": TABLES[config["table"]], "steps": 0}
        self.own = self.alias = None

    def reset(self, *, seed=None, options=None):
        self.own = self.alias = self.own or {"seen": []}
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.prices["table"][0] += 1
        self.prices["steps"] += 1
        return np.zeros(1, "f"), 1.0, True, False, {}


TABLES = {}


def market(name, count):
    TABLES[name] = np.zeros(2**17)
    return brief(num_envs_per_env_runner=count).environment(Market, env_config={"table": name})


@pytest.mark.parametrize("exact", [False, True])
def test_what_a_callback_shares_with_the_learner_and_an_env_is_shared_again(build, exact, tmp_path):
    config = market("one", 1).callbacks(Annealing).training(learner_class=Penalised)
    saved = build(config, 1, exact_resume=exact)
    restored = restored_from(build, saved, config, tmp_path, exact_resume=exact)
    callback, learner = callback_of(restored), learner_of(restored)
    assert callback.knobs["all"][0] is learner.gained and learner.gained == {"penalty": 0.5}
    assert callback.built is learner.built
    assert runner_envs.sub_envs(restored.env_runner)[0].unwrapped.knobs is callback.knobs


def test_a_table_behind_many_envs_is_kept_and_stored_once(build, tmp_path):
    (saved := build(market("many", 8), 1)).save(tmp_path)
    assert sum(each.stat().st_size for each in tmp_path.rglob("*")) < 1.5 * 2**20
    starts = [e._ckpt_baseline.starts["env/Market"] for e in runner_envs.sub_envs(saved.env_runner)]
    assert len({id(each["prices"].copy.tensors[0]) for each in starts}) == 1
    steps = TABLES["many"][0]
    (restored := build(market("many", 12))).restore(tmp_path)
    found = [each.unwrapped for each in runner_envs.sub_envs(restored.env_runner)]
    assert all(env.prices["table"] is TABLES["many"] for env in found)
    assert TABLES["many"][0] == steps > 0
    assert all(env.own is env.alias for env in found) and len({id(env.own) for env in found}) == 12


class Reporting(RLlibCallback):
    checkpoint_attributes = ("listed",)
    listed = file = None

    def on_train_result(self, *, algorithm, **kwargs):
        if self.file is None:
            self.file, self.listed = (os.path.join(algorithm.logdir, name) for name in "ab")
            self.more = {"plots": pathlib.Path(algorithm.logdir, "plots")}
            self.more["plots"].mkdir()
        for path in (self.file, self.listed, self.more["plots"] / "c"):
            pathlib.Path(path).write_text(str(algorithm.iteration))


def test_a_path_below_the_log_folder_follows_the_new_run(build, tmp_path):
    first = build(config := brief().callbacks(Reporting), 1)
    (second := restored_from(build, first, config, tmp_path)).train()
    for run, text in ((first, "1"), (second, "2")):
        assert {pathlib.Path(run.logdir, n).read_text() for n in ("a", "b", "plots/c")} == {text}
