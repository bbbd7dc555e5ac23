import pickle
from collections import deque

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rllib_ckpt.state import columns
from rllib_ckpt.state.compare import compare


class Step:
    __slots__ = ("never_set", "value")

    def __init__(self, value):
        self.value = value


class Batch(dict):
    def __init__(self, items, extra):
        super().__init__(items)
        self.extra = extra


LEAVES = st.one_of(
    *(st.none(), st.integers(), st.floats(), st.text(max_size=2), st.sets(st.integers(0, 2))),
    st.sampled_from([np.float32(1.5), np.int64(2), np.bool_(True)]),
    arrays.arrays(st.sampled_from(["f4", "i8"]), arrays.array_shapes(min_dims=0, min_side=0)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.tuples(inner, inner),
        st.builds(Step, inner),
        st.builds(deque, st.lists(inner, max_size=2), st.just(3)),
        st.dictionaries(st.sampled_from(["a", "b", 0]), inner),
        st.builds(Batch, st.dictionaries(st.just("a"), inner), st.integers()),
    ),
    max_leaves=12,
)


def encode(value):
    return columns.encode(value, lambda kind: "fields" if kind in (Step, Batch) else None)


@given(st.lists(VALUES, max_size=5))
def test_any_rows_come_back(rows):
    rows.append({key: -key for key in range(70)})
    assert compare(rows, columns.decode(pickle.loads(pickle.dumps(encode(rows))))) == []


def test_like_rows_become_one_array():
    rows = [Batch({"obs": np.full((1, 4), i, np.float32)}, i) for i in range(100)]
    data = pickle.dumps(encode(rows))
    assert len(data) < 100 * 16 + 900
    assert [row.extra for row in columns.decode(pickle.loads(data))] == list(range(100))


def test_two_spaces_of_one_shape_stay_apart():
    narrow, wide = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-9, 9, (2,))
    rows = [{"space": space} for space in (narrow, wide, narrow)]
    encoded = columns.encode(rows, lambda kind: "shared" if issubclass(kind, gym.Space) else None)
    assert columns.decode(encoded) == rows


def round_trip(value):
    return columns.decode(pickle.loads(pickle.dumps(encode(value))))


@pytest.mark.parametrize("odd", [0, False, -0.0, np.float64(0), 1.5, None, Step(0.0), 3000.0, 3000])
@pytest.mark.parametrize("values", [[0.0] * 5000, list(range(5000))], ids=["repeat", "count"])
def test_one_odd_value_in_a_long_stretch_keeps_its_type_and_bits(values, odd):
    for position in (0, 1023, 1024, 3000, 4999):
        edited = [*values[:position], odd, *values[position + 1 :]]
        assert compare(edited, round_trip(edited)) == []


def test_unused_priorities_and_free_slots_take_no_room():
    trees = {
        "sum": [0.0] * 500_000,
        "min": [float("inf")] * 500_000,
        "free": deque(range(9, 10**6)),
    }
    trees["sum"][250_000] = trees["min"][250_000] = np.float64(0.5)
    trees["free"].append(3)
    assert len(pickle.dumps(encode(trees))) < 50_000
    assert round_trip(trees) == trees
