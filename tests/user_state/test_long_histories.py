"""The quick ways through many objects, and around large constants, give what the slow ones do."""

import collections
import dataclasses
import pickle
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2

import rllib_ckpt as rc
from rllib_ckpt.rllib import as_built
from rllib_ckpt.rllib.pickling.copies import completed, freeze, thaw
from rllib_ckpt.rllib.user_state import changes, data, marks, three_way
from rllib_ckpt.state import reach
from rllib_ckpt.state.attributes import Filler
from rllib_ckpt.verification import survey
from tests.configs import STACKS, brief
from tests.user_state.test_saving_unasked import callback_of, restored_from
from tests.verification.verdicts import assert_passed

MANY = 3000


@dataclasses.dataclass
class Step:
    t: int
    more: object = None


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    t: int
    more: object = None


Pair = collections.namedtuple("Pair", "t more", defaults=[None])


def history(kind=Step, last=None):
    return [*map(kind, range(MANY)), kind(MANY, last)]


class Keeping(RLlibCallback):
    def __init__(self):
        self.level, self.net = {"visits": 0}, torch.nn.Linear(1, 1)
        self.steps, self.pairs, self.by_time = [Step(-1)], collections.deque(maxlen=MANY * 2), {}
        self.first, self.best, self.nets = self.steps[0], None, []

    def on_train_result(self, **kwargs):
        self.first.t -= 1
        self.level["visits"] += 1
        self.steps += history()
        self.pairs += history(Pair, (self.level,))
        self.by_time |= enumerate(history(Slotted, self.by_time))
        self.nets += history(Step, self.net)
        self.best = self.steps[-7]


@pytest.mark.parametrize("stack", STACKS)
def test_what_lies_deep_in_a_history_is_the_same_object_again(build, stack, tmp_path):
    saved = build(config := brief("PPO", stack).callbacks(Keeping), 1)
    assert_passed(rc.verify(saved))
    restored = restored_from(build, saved, config, tmp_path)
    saved.train()
    first = callback_of(saved).first
    saved.restore(tmp_path)
    assert callback_of(saved).first is first
    for found in map(callback_of, (saved, restored)):
        assert found.steps == [Step(-2), *history()] and found.steps[0] is found.first
        assert found.best is found.steps[-7] and found.pairs[-1].more[0] is found.level
        assert found.by_time[MANY].more is found.by_time and found.nets[-1].more is found.net
        assert len(found.pairs) == len(found.by_time) == MANY + 1 and found.level == {"visits": 1}


def test_a_pickle_tells_the_same_places_whether_it_is_asked_or_listed():
    inside = [[], {}, {1}, Step(0), np.zeros(2), torch.zeros(2), collections.deque()]
    outside = [[], {}, {1}, Step(0), np.zeros(2), [inside[0]], threading.Lock(), bytearray(1)]
    outside[0].append(outside[0])
    outside += [pickle.PickleBuffer(bytearray(1)), {Step}, torch.zeros(2)]
    dump = data.dump([inside[:3], history(), inside[3:]], {})
    objects = {id(each): each for each in (*outside, *inside)}
    asked = dump.places(objects)
    assert "memo" not in vars(dump)
    assert asked == {id(each): dump.memo[id(each)][0] for each in inside} == dump.places(objects)


@pytest.mark.parametrize("kind", [Step, Slotted, Pair])
def test_the_last_of_many_instances_is_judged_too(kind):
    with pytest.raises(data.NotData, match="handle"):
        data.dump(history(kind, threading.Lock()), {})
    dump = data.dump(history(kind, {"api_key": "hunter2hunter2"}), {})
    assert b"hunter2" not in dump.pickled


def test_a_live_object_is_only_named_among_others_of_its_class():
    steps = history()
    dump = data.dump(steps, {id(steps[-1]): "last"})
    assert data.load(dump.pickled, [], {"last": steps[-1]}, ())[0][-1] is steps[-1]


def test_a_parameter_at_the_end_of_a_history_is_filled_in_place():
    live, loaded = (history(Step, torch.nn.Parameter(torch.full((1,), x))) for x in (1.0, 2.0))
    weight = live[-1].more
    assert Filler((), False).fill(live, loaded, "steps")[-1].more is weight and weight == 2


def test_each_holder_of_a_shared_tuple_or_an_array_of_objects_is_found():
    shared, array = (old := [],), np.empty(1, object)
    array[0] = old
    root = [history(Step, shared), history(Step, array), history(), history(Pair, shared), shared]
    holders = reach.around(root, {id(old)}, ())
    reach.replace(root, holders, lambda _, value: "new" if value is old else value)
    assert [root[index][-1].more[0] for index in (0, 1, 3)] == ["new"] * 3
    assert all(holder is not root[2] for _, holder in holders)


def test_a_first_key_is_followed_behind_all_that_a_dict_has_gained():
    build = three_way.Build({"seen": marks.of("seen", {"n": 0})})
    learned = three_way.record(build, {"seen": {**dict.fromkeys(range(MANY)), "n": 7}}, ())
    assert learned["learned"]["seen"].startswith('[[["seen", "n"], "0", "7"]')


class Forgetful(Step):
    def __getstate__(self):
        return {"t": self.t}


@pytest.mark.parametrize("kind", [Step, Slotted, Pair, Forgetful])
@pytest.mark.parametrize(
    "pair",
    [(0.0, -0.0), (1, True), (np.zeros(2), np.ones(2)), (torch.zeros(2), torch.ones(2))],
    ids=["sign", "type", "array", "tensor"],
)
def test_the_check_finds_one_difference_in_a_history(kind, pair):
    def side(last):
        return {("steps",): survey.Slot(history(kind, last), holder=Step(0))}

    assert survey.differences(side(pair[0]), side(pair[1]))
    assert not survey.differences(side(pair[0]), side(pair[0]))


# Large constants

SIZE = 1 << 23
CONSTANTS = {
    "module": lambda: torch.nn.Embedding.from_pretrained(torch.rand(SIZE // 32, 8)),
    "array": lambda: np.random.default_rng(0).random(SIZE // 8),
    "table": lambda: pd.DataFrame(np.arange(SIZE // 8.0).reshape(-1, 8)),
}


class Looking(ConnectorV2):
    """Adds the first number of a large value to each reward."""

    def __init__(self, kind):
        super().__init__()
        self.large = CONSTANTS[kind]()

    def first(self):
        return self.large.weight[0] if isinstance(self.large, torch.nn.Module) else self.large

    def __call__(self, *, episodes, batch, **kwargs):
        for episode in episodes:
            episode.rewards[0] += float(np.asarray(self.first()).flat[0])
        return batch


def looking(kind):
    return brief().training(learner_connector=lambda *_: Looking(kind))


def connector_of(algorithm):
    pipeline = algorithm.learner_group._learner._learner_connector
    return next(each for each in pipeline.connectors if hasattr(each, "large"))


@pytest.mark.parametrize("kind", CONSTANTS)
def test_the_twin_has_a_large_constant_that_the_build_did_not_copy(build, kind):
    frozen = as_built.of(algorithm := build(looking(kind), 1)).learner
    kept = sum(getattr(each, "nbytes", 0) for each in (*frozen.tensors, *frozen.arrays))
    assert len(frozen.data) + kept < SIZE // 8
    assert_passed(rc.verify(algorithm))


@pytest.mark.parametrize("kind", ["module", "array"])
def test_the_check_fails_if_a_save_misses_a_change_of_one(build, kind, monkeypatch):
    connector_of(algorithm := build(looking(kind), 1)).first()[0] += 100
    assert_passed(rc.verify(algorithm))
    monkeypatch.setattr(changes.Start, "is_kept", lambda *_: True)
    assert not rc.verify(algorithm).ok


def test_a_table_in_env_config_is_not_copied(build):
    algorithm = build(brief(), 1)
    algorithm.config.env_config["prices"] = CONSTANTS["table"]()
    tracemalloc.start()
    as_built.record(algorithm)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert as_built.of(algorithm) and peak < SIZE // 2


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.float64])
def test_a_spared_value_comes_back_as_it_was_unless_it_has_changed(dtype):
    values = [torch.rand(64, 128).mul(9).to(dtype).T, np.asfortranarray(np.eye(64))]
    frozen = freeze(values, spared=values)
    whole, has_all = completed(frozen, freeze(values, borrow=True))
    assert has_all and thaw(whole)[0].equal(values[0]) and (thaw(whole)[1] == values[1]).all()
    values[1][:] = 0
    whole, has_all = completed(frozen, freeze(values))
    assert not has_all and thaw(whole)[1].any()
