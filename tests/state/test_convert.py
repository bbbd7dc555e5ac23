import pickle
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rllib_ckpt as rc
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import pack, unpack
from rllib_ckpt.state.tree import leaves

Pair = namedtuple("Pair", "left right")
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8]


@st.composite
def tensors(draw):
    """Of arbitrary bits: NaN payloads, negative zero and denormals included."""
    dtype, shape = draw(st.sampled_from([*DTYPES, torch.complex64])), draw(SHAPES)
    size = int(np.prod(shape)) * dtype.itemsize
    raw = torch.tensor(list(draw(st.binary(min_size=size, max_size=size))), dtype=torch.uint8)
    tensor = raw.view(dtype).reshape(shape) if size else torch.empty(shape, dtype=dtype)
    if dtype.is_floating_point and draw(st.booleans()):
        return torch.nn.Parameter(tensor, requires_grad=draw(st.booleans()))
    return tensor.transpose(0, -1) if tensor.ndim and draw(st.booleans()) else tensor


LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3), tensors()),
    arrays.arrays(st.sampled_from(["f8", "f4", "i8", "?", "U2", ">f4"]), SHAPES),
    st.builds(np.float32, st.integers(0, 9)),
)
KEYS = st.one_of(st.integers(0, 3), st.sampled_from(["0", "1", "a"]), st.tuples(st.integers(0, 1)))
STATES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(deque, st.lists(inner, max_size=3), st.sampled_from([None, 5])),
        st.dictionaries(KEYS, inner, max_size=3),
        st.builds(OrderedDict, st.dictionaries(KEYS, inner, max_size=3)),
    ),
    max_leaves=8,
)


def fingerprint(node):
    """Types, dtypes, shapes and bits, found without the code under test."""
    if isinstance(node, torch.Tensor):
        flat = torch.empty(node.numel(), dtype=node.dtype).copy_(node.detach().reshape(-1))
        bits = flat.view(torch.uint8).tolist() if node.numel() else []
        return type(node), node.dtype, node.shape, node.requires_grad, bits
    if isinstance(node, np.ndarray | np.generic):
        return type(node), node.dtype.newbyteorder("="), node.shape, repr(node.tolist())
    if isinstance(node, dict):
        return type(node), [(key, fingerprint(value)) for key, value in node.items()]
    if isinstance(node, list | tuple | deque):
        return type(node), getattr(node, "maxlen", None), [fingerprint(item) for item in node]
    return type(node), repr(node)


def overwrite(state):
    for _, leaf in leaves(state):
        if isinstance(leaf, torch.Tensor):
            leaf.detach().fill_(7)
        elif isinstance(leaf, np.ndarray):
            leaf.fill(7)


@given(STATES)
def test_any_state_comes_back_as_it_was(state):
    restored = unpack(*pickle.loads(pickle.dumps(pack(state), 5)))
    assert fingerprint(restored) == fingerprint(state)
    assert compare(restored, unpack(*pack(state))) == []


@given(STATES)
def test_nothing_is_changed_or_aliased(state):
    before = fingerprint(state)
    packed, kinds = pack(state)
    saved = fingerprint(packed)
    overwrite(rc.to_torch(state))
    overwrite(unpack(packed, kinds))
    assert fingerprint(packed) == saved
    overwrite(packed)
    assert fingerprint(state) == before


def test_to_torch_converts_numeric_arrays_only():
    thing, names = object(), np.array(["a", "b"])
    plain = [None, "adam", True, 3, 0.5, (0.9, 0.999), [[None, None]], np.float32(2), thing]
    state = {"plain": plain, 0: np.arange(3.0)[::-1], "names": names, "n": np.array(4)}
    result = rc.to_torch(state)
    assert fingerprint(result["plain"]) == fingerprint(plain) and result["plain"][-1] is thing
    assert fingerprint(result["names"]) == fingerprint(names)
    assert fingerprint(result[0]) == fingerprint(torch.tensor([2, 1, 0], dtype=torch.float64))
    assert fingerprint(result["n"]) == fingerprint(torch.tensor(4))


def test_a_default_factory_survives():
    assert rc.to_torch(defaultdict(list, a=[1]))["new"] == []


def test_tied_tensors_are_stored_once():
    weight = torch.ones(3)
    packed, _ = pack({"a": weight.detach(), "b": weight.detach(), "c": weight[:2]})
    assert packed["a"] is packed["b"] and packed["c"].shape == (2,)


def test_a_missing_device_is_named():
    with pytest.raises(rc.CheckpointError, match="cuda:99"):
        rc.to_torch({}, "cuda:99")
