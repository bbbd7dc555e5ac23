"""The questions about code that each have one answer: whose it is, what it names, whom it seats."""

import collections
import functools
import random

import gymnasium as gym
import pytest
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.examples.multi_agent.utils.self_play_callback import SelfPlayCallback

import rllib_ckpt as rc
from rllib_ckpt.rllib import mapping
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.origins import is_overridden, origin

pytestmark = pytest.mark.ray_version


class Logging(RLlibCallback):
    @functools.wraps(RLlibCallback.on_train_result)
    def on_train_result(self, **kwargs):
        pass


@pytest.mark.parametrize(
    ("code", "whose"),
    [
        (collections.OrderedDict, "python"),
        (torch.nn.Linear, "torch"),
        (RLlibCallback.on_train_result, "ray"),
        (SelfPlayCallback, "example"),
        (rc.CheckpointError, "ours"),
        (gym.Wrapper, "library"),
        (Logging, "user"),
    ],
)
def test_code_and_its_name_have_the_same_origin(code, whose):
    assert origin(code) == origin(f"{code.__module__}.{code.__qualname__}") == whose


def test_an_example_overrides_as_a_user_does_and_torch_does_not():
    assert is_overridden(SelfPlayCallback, "on_train_result")
    assert is_overridden(SelfPlayCallback(0.9), "on_train_result")
    assert is_overridden(Logging, "on_train_result") and is_overridden(Logging(), "on_train_result")
    assert not is_overridden(RLlibCallback, "on_train_result")
    assert not is_overridden(torch.nn.Linear(1, 1), "__setstate__")


def test_a_function_names_what_its_inner_code_names():
    assert "opponents" in bytecode.names_in(lambda league: max([0], key=lambda i: league.opponents))


def test_a_mapping_function_that_draws_lots_is_asked_alike_each_time():
    def lots(agent, episode, worker):
        return {"home": random.choice("ab")}[agent]

    before = random.getstate()
    draws = mapping.draws(lots, ["home", "unknown"], "old")
    assert random.getstate() == before
    assert {seats["home"] for seats in draws} == {"a", "b"} and set(map(len, draws)) == {1}
    random.random()
    assert mapping.draws(lots, ["home", "unknown"], "old") == draws
    assert mapping.modules_playing(lots, "home") == set()  # the new stack passes no `worker`
