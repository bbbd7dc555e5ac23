"""Makes pickles pass between numpy 1.26 and numpy 2.

numpy 2 moved the private functions that its pickles name, and changed how it pickles random
generators. It reads the pickles of 1.26, but 1.26 does not read its pickles.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

IS_NUMPY_1 = np.__version__.startswith("1.")
_BIT_GENERATORS = (
    np.random.MT19937,
    np.random.PCG64,
    np.random.PCG64DXSM,
    np.random.Philox,
    np.random.SFC64,
)


def reduce_array(array: np.ndarray) -> Any:
    """Reduces as numpy does, but by the public constructor, which plain `pickle.load` finds."""
    reduced: Any = array.__reduce_ex__(5)
    if reduced[0].__name__ != "_frombuffer":
        return reduced  # by `_reconstruct`, which both find under either name
    data, dtype, _, order, *_ = reduced[1]
    if order == "K":  # its axes lie in memory in an order of their own
        return np.ndarray, (array.shape, dtype, data, 0, array.strides, None)
    return np.ndarray, (array.shape, dtype, data, 0, None, order)


def reduce_generator(obj: Any) -> Any:
    """Reduces a generator by public constructors too. Returns None for any other object.

    It keeps the seed sequence, which `spawn` draws from and numpy 1 would drop.
    """
    if type(obj) is np.random.Generator:
        return np.random.Generator, (obj.bit_generator,)
    if type(obj) is np.random.RandomState:
        return np.random.RandomState, (obj._bit_generator,), obj.get_state(legacy=False)
    if type(obj) in _BIT_GENERATORS:
        return type(obj), (obj.seed_seq or 0,), obj.state
    return None


def copy_state(source: Any, target: Any) -> None:
    """Copies one bit generator into another, with what `spawn` has counted."""
    if IS_NUMPY_1 and source.seed_seq is not None:  # whose state lacks the seed sequence
        type(target).__init__(target, source.seed_seq)
    target.__setstate__(source.__getstate__())


def find_class(find: Callable[[str, str], Any], module: str, name: str) -> Any:
    """Returns what `find` gives, or under numpy 1 a counterpart of numpy 2's function."""
    if not (IS_NUMPY_1 and module.startswith("numpy.")):
        return find(module, name)
    if name == "_frombuffer":
        return _from_buffer
    found = find(module.replace("numpy._core", "numpy.core", 1), name)
    if name == "__bit_generator_ctor":
        return _new_bit_generator
    if name == "__generator_ctor":
        return functools.partial(_new_generator, np.random.Generator)
    if name == "__randomstate_ctor":
        return functools.partial(_new_generator, np.random.RandomState)
    return found


def _from_buffer(
    data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any, axes: Any = None
) -> np.ndarray:
    flat = np.frombuffer(data, dtype)
    if order == "K":
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def _new_bit_generator(kind: Any = "MT19937") -> np.random.BitGenerator:
    # numpy 1 gives the name of the class, and numpy 2 the class.
    return getattr(np.random, kind)() if isinstance(kind, str) else _taking_pairs(kind)()


@functools.cache
def _taking_pairs(kind: type[np.random.BitGenerator]) -> type[np.random.BitGenerator]:
    """Returns a subclass that takes what numpy 2 pickles: the state and the seed sequence."""

    def set_pair(self: Any, pair: Any) -> None:
        if isinstance(pair, tuple):
            kind.__init__(self, pair[1])
            self.state = pair[0]
        else:
            self.state = pair

    # The state holds the name of its class.
    return type(kind.__name__, (kind,), {"__setstate__": set_pair})


def _new_generator(kind: type, bits: Any = "MT19937", *_: object) -> object:
    # numpy 1 gives the name of the bit generator's class, and numpy 2 the bit generator.
    if isinstance(bits, str):
        return kind(_new_bit_generator(bits))
    plain = type(bits).__bases__[0](bits.seed_seq)
    plain.state = bits.state
    return kind(plain)
