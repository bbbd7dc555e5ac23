"""Telling this Python's functions from another's. test_formats.py restores real ones."""

import inspect
import pickle
import sys
import types
from pathlib import Path

import pytest
from ray import cloudpickle
from ray.rllib.algorithms import algorithm, algorithm_config

import rllib_ckpt as rc
from rllib_ckpt.rllib import settings
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.state import attributes, bytecode
from tests.configs import as_another_python

pytestmark = pytest.mark.ray_version


def all_code(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from all_code(constant)


@pytest.mark.parametrize("module", [algorithm, algorithm_config, pickle, inspect])
def test_no_code_of_this_python_is_taken_for_foreign(module):
    for code in all_code(compile(inspect.getsource(module), "/lib/python3.9/a.py", "exec")):
        assert bytecode.is_this_pythons(cloudpickle.cloudpickle._code_reduce(code)[1]), code


def scaling(factor):
    return lambda value: abs(value) * factor


def test_a_foreign_function_keeps_its_name_and_closure_and_does_not_run():
    data = as_another_python(pickler.dumps({"scale": scaling(3)}), scaling(3))
    loaded = pickler.loads(pickler.dumps(pickler.loads(data)))
    assert pickler.foreign_in(loaded).variables == {"factor": 3}
    with pytest.raises(rc.CheckpointError, match=r"scaling.<locals>.<lambda>, which another"):
        loaded["scale"](1)
    assert pickler.foreign_in(pickler.loads(pickler.dumps(scaling(3)))) is None


def test_which_functions_count_as_the_same(monkeypatch):
    def described(source):
        return settings.describe({"mapping": [eval(source)]})

    plus, minus, larger = "lambda x: x + 1", "lambda x: x - 1", "lambda x: x + 2"
    saved = described(plus)
    format_4 = {"mapping": [settings.exact_only(saved["mapping"][0])]}
    for then in (saved, format_4):
        assert settings.is_same(then, described(plus))
        assert not settings.is_same(then, described(minus))
    monkeypatch.setattr(bytecode, "PYTHON", "3.99")
    assert settings.is_same(saved, described(minus))  # only its bytecode differs
    assert not settings.is_same(saved, described(larger))
    monkeypatch.undo()
    saved = described("lambda agent: 'p0'")
    monkeypatch.setattr(bytecode, "PYTHON", "3.99")
    assert not settings.is_same(saved, described("lambda agent: 'p1'"))


def test_one_lambda_is_not_taken_for_another():
    once, hundredfold = eval("lambda x: abs(x) * 1, lambda x: abs(x) * 100")
    loaded = pickler.loads(as_another_python(pickler.dumps(hundredfold), hundredfold))
    assert attributes.Filler((), False).fill(hundredfold, loaded, "scale") is hundredfold
    assert attributes.Filler((), False).fill(once, loaded, "scale") is loaded


# `while x: x -= 1` and `lambda agent, *args: f(agent, *args)`. The other of these two versions has
# an instruction for each of their numbers, with a cache of the same size.
AMBIGUOUS = {
    (3, 11): "97007c0072077c0064017a1700007d007c00b0077c005300",
    (3, 12): "95019700020089027c0067017c01a201ad068e005300",
}


@pytest.mark.parametrize("version", AMBIGUOUS)
def test_python_3_11_and_3_12_are_told_apart(version):
    args = list(cloudpickle.cloudpickle._code_reduce(scaling.__code__)[1])
    args[6] = bytes.fromhex(AMBIGUOUS[version])
    assert bytecode.is_this_pythons(tuple(args)) == (sys.version_info[:2] == version)


def test_a_path_of_python_3_13(tmp_path):
    (file := tmp_path / "a.pkl").write_bytes(b"cpathlib._local\nPosixPath\n(Vlogs/a\ntR.")
    assert pickler.loads(file.read_bytes()) == rc.load(file, trusted=True) == Path("logs/a")
    assert rc.load(file).name == "pathlib.PosixPath"
