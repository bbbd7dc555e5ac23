from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xxhash

from rllib_ckpt.state.compare import digest_of, digest_of_object
from rllib_ckpt.state.tree import children, is_plain_data, preserved


class Holder:
    inherited = 1

    @property
    def mode(self):
        return self._mode

    @mode.setter
    def mode(self, value):
        self._mode = value


def test_an_object_has_children_only_on_request():
    assert children(SimpleNamespace(a=1)) is None
    assert dict(children(SimpleNamespace(a=1), objects=True)) == {"a": 1}
    assert children(3, objects=True) is None


def test_plain_data_has_to_be_small():
    value = {"a": [1, "b", np.zeros(9)]}
    assert is_plain_data(value, most=9)
    assert not is_plain_data(value, most=8) and not is_plain_data([[[[1]]]], most=9)
    assert not is_plain_data([object()], most=9)


def test_what_is_preserved_is_put_back_or_absent_again():
    holder, items = Holder(), {"a": 1}
    holder.mode = "on"
    with (
        pytest.raises(KeyError),
        preserved(holder, "later", mode="off", inherited=2),
        preserved(Holder, inherited=3, new=4),
        preserved(items, "b", a=2),
    ):
        assert (holder.mode, holder.inherited, Holder.new, items) == ("off", 2, 4, {"a": 2})
        holder.later = items["b"] = 5
        raise KeyError
    assert vars(holder) == {"_mode": "on"} and items == {"a": 1}
    assert Holder.inherited == 1 and not hasattr(Holder, "new")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_a_digest_is_of_the_elements_however_they_lie(dtype):
    table = torch.arange(6).reshape(3, 2).to(dtype)
    for view in (table, table.T, table[:, 0], table[:1, 1], table[0, 1], table[:0], table.conj()):
        dense = torch.empty(view.numel(), dtype=dtype).copy_(view.reshape(-1))
        assert digest_of(view) == xxhash.xxh3_128_digest(dense.view(torch.uint8).numpy().tobytes())
    assert digest_of(table.to_sparse()) == digest_of(*table)
    assert digest_of(np.arange(6).reshape(3, 2).T) == digest_of(torch.arange(6).reshape(3, 2).T)


def test_a_digest_of_objects_follows_what_is_read_of_them():
    a, b = SimpleNamespace(x=[1]), SimpleNamespace(x=[2])
    a.me, b.me = a, b
    assert digest_of_object(a, vars) != digest_of_object(b, vars)
    assert digest_of_object(a, lambda _: None) == digest_of_object(b, lambda _: None)
    shared, apart = [a.x, a.x], [[1], [1]]
    assert digest_of_object(shared, by_value=True) == digest_of_object(apart, by_value=True)
