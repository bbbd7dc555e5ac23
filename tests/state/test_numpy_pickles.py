"""Our files name nothing that only one of numpy 1.26 and numpy 2 has, and we read numpy 2's."""

import io
import pickle

import numpy as np
import pytest

import rllib_ckpt as rc
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.state import numpy_pickles

pytestmark = pytest.mark.ray_version

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {
    "plain": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "axes in their own order": CUBE.transpose(1, 0, 2),
    "strided": CUBE[:, ::2],
    "reversed": CUBE[::-1],
    "empty": np.zeros((0, 3)),
    "no axes": np.array(2.5),
    "big-endian": CUBE.astype(">f8"),
    "records": np.array([(1, 2.0)], [("a", "i2"), ("b", "f4")]),
    "objects": np.array([None, "a"], object),
    "text": np.array(["ab", "c"]),
}
GENERATORS = {
    "Generator": lambda: np.random.default_rng(1),
    "Philox": lambda: np.random.Generator(np.random.Philox(1)),
    "RandomState": lambda: np.random.RandomState(1),
}
ONLY_IN_NUMPY_2 = {"_frombuffer", "__generator_ctor", "__bit_generator_ctor", "__randomstate_ctor"}


class Portable(pickle.Unpickler):
    def find_class(self, module, name):
        assert name not in ONLY_IN_NUMPY_2
        return super().find_class(module, name)


def written(value):
    pickler._FilePickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def readings(value, folder):
    (file := folder / "value.pkl").write_bytes(data := written(value))
    return [Portable(io.BytesIO(data)).load(), pickler.loads(data), rc.load(file, trusted=True)]


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_comes_back(name, tmp_path):
    array = ARRAYS[name]
    for found in [*readings(array, tmp_path), rc.load(tmp_path / "value.pkl")]:
        assert np.array_equal(found, array) and found.flags.writeable
        assert found.dtype.newbyteorder("=") == array.dtype.newbyteorder("=")


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_goes_on(name, tmp_path):
    (live := GENERATORS[name]()).standard_normal()
    copies, expected = readings(live, tmp_path), live.standard_normal(3).tolist()
    assert [each.standard_normal(3).tolist() for each in copies] == [expected] * 3


def test_spawning_goes_on(tmp_path):
    (live := np.random.default_rng(1)).spawn(2)
    loaded, source, _ = readings(live, tmp_path)
    numpy_pickles.copy_state(
        source.bit_generator, (filled := np.random.default_rng()).bit_generator
    )
    assert len({each.spawn(1)[0].random() for each in (live, loaded, filled)}) == 1
    assert filled.random() == live.random()


class Numpy2Array:
    """Pickles as numpy 2 does, under any numpy, with `max` in the place of numpy's function."""

    def __reduce__(self):
        return max, (CUBE.tobytes(), CUBE.dtype, CUBE.shape, "C")


def test_an_array_that_numpy_2_pickled():
    data = pickle.dumps(Numpy2Array(), 3)
    data = data.replace(b"cbuiltins\nmax\n", b"cnumpy._core.numeric\n_frombuffer\n")
    assert np.array_equal(pickler.loads(data), CUBE)


class BeyondItsData(tuple):
    def __reduce__(self):
        return np.ndarray, tuple(self)


@pytest.mark.parametrize(
    "parts",
    [
        ((4,), np.dtype("f8"), bytearray(32), 0, (1 << 20,), None),
        ((4,), np.dtype("f8"), np.zeros(4), 0, (1 << 20,)),
        ((1 << 40,), np.dtype("f8"), np.zeros(4), 0, (0,)),
        ((4,), np.dtype("O"), np.ones(4), 0, (8,)),
    ],
)
def test_strides_that_lead_out_of_the_data_are_refused(parts, tmp_path):
    (file := tmp_path / "value.pkl").write_bytes(pickle.dumps(BeyondItsData(parts)))
    with pytest.raises(rc.CheckpointError):
        rc.load(file)
