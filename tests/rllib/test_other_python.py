"""Telling this Python's functions from another's. test_formats.py restores real ones."""

import inspect
import pickle
import types

import pytest
from ray import cloudpickle
from ray.rllib.algorithms import algorithm, algorithm_config

import rllib_ckpt as rc
from rllib_ckpt.reading import embedded
from rllib_ckpt.rllib.parts import function_texts, settings
from rllib_ckpt.rllib.ray_internals import other_python, pickling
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
        assert embedded.is_our_bytecode(cloudpickle.cloudpickle._code_reduce(code)[1]), code


def scaling(factor):
    return lambda value: abs(value) * factor


def test_a_foreign_function_keeps_its_name_and_closure_and_does_not_run():
    data = as_another_python(pickling.dumps({"scale": scaling(3)}), scaling(3))
    loaded = pickling.loads(pickling.dumps(pickling.loads(data)))
    assert other_python.found_in(loaded).variables == {"factor": 3}
    with pytest.raises(rc.CheckpointError, match=r"scaling.<locals>.<lambda>, which another"):
        loaded["scale"](1)
    assert other_python.found_in(pickling.loads(pickling.dumps(scaling(3)))) is None


def test_which_functions_count_as_the_same(monkeypatch):
    def described(source):
        return settings.describe({"mapping": [eval(source)]})

    plus, minus, larger = "lambda x: x + 1", "lambda x: x - 1", "lambda x: x + 2"
    saved = described(plus)
    format_4 = {"mapping": [function_texts.exact_only(saved["mapping"][0])]}
    for then in (saved, format_4):
        assert function_texts.is_same(then, described(plus))
        assert not function_texts.is_same(then, described(minus))
    monkeypatch.setattr(function_texts, "_PYTHON", "3.99")
    assert function_texts.is_same(saved, described(minus))  # only its bytecode differs
    assert not function_texts.is_same(saved, described(larger))
