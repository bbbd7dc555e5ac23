"""A config holds a callback, or a part of one, which comes into a later build as it has learned."""

from functools import partial

import pytest
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2

import rllib_ckpt as rc
from tests.configs import STACKS, brief, learner_of


class Ladder(RLlibCallback):
    def __init__(self, board=None, rung=0):
        self.board = {"names": [], "size": 5} if board is None else board
        self.rung = rung

    def on_train_result(self, *, algorithm, **kwargs):
        self.rung += 1
        self.board["names"].append(f"n{self.rung}")


def with_instance(stack, **arguments):
    ladder = Ladder(**arguments)
    return brief("PPO", stack).callbacks(lambda: ladder)


def with_part(stack):
    return brief("PPO", stack).callbacks(partial(Ladder, {"names": [], "size": 5}))


def learned(algorithm):
    found = algorithm.callbacks
    found = found if isinstance(found, list) else found._callback_list
    (ladder,) = (each for each in found if isinstance(each, Ladder))
    return ladder.rung, ladder.board["names"]


def after(iterations):
    return iterations, [f"n{i + 1}" for i in range(iterations)]


LOADERS = {
    "stock": Algorithm.from_checkpoint,
    "ours": rc.PPO.from_checkpoint,
    "load_algorithm": partial(rc.load_algorithm, trusted=True),
}


@pytest.mark.parametrize(
    ("stack", "make", "loader"),
    [
        ("new", with_instance, "stock"),
        ("new", with_part, "ours"),
        ("new", with_instance, "load_algorithm"),
        ("old", with_instance, "stock"),
    ],
)
def test_the_script_resumes_a_run_that_was_loaded_in_between(
    build, said, tmp_path, stack, make, loader
):
    build(make(stack), 2).save(str(tmp_path / "first"))
    loaded = LOADERS[loader](str(tmp_path / "first"))
    try:
        loaded.save(str(tmp_path / "untrained"))
        loaded.train()
        loaded.save(str(tmp_path / "second"))
        loaded.train()
        loaded.restore(str(tmp_path / "first"))
        assert learned(loaded) == after(2)
    finally:
        loaded.stop()
    resumed = build(make(stack))
    for name, iterations in (("untrained", 2), ("second", 3)):
        resumed.restore(str(tmp_path / name))
        assert learned(resumed) == after(iterations)
    assert not [line for line in said() if "which is used" in line]


class Counting(ConnectorV2):
    calls = 0

    def __call__(self, *, batch, **kwargs):
        self.calls += 1
        return batch


def test_so_it_does_with_a_learners_connector_that_the_config_holds(build, tmp_path):
    def make():
        counting = Counting()
        return brief().training(learner_connector=lambda *_, **__: counting)

    def calls(algorithm):
        connectors = learner_of(algorithm)._learner_connector.connectors
        return [each.calls for each in connectors if isinstance(each, Counting)]

    build(make(), 2).save(str(tmp_path))
    loaded = rc.PPO.from_checkpoint(str(tmp_path))
    loaded.train()
    loaded.save(str(tmp_path))
    loaded.stop()
    (resumed := build(make())).restore(str(tmp_path))
    assert calls(resumed) == [3]


@pytest.mark.parametrize("stack", STACKS)
def test_a_second_build_with_the_same_callback_goes_back_to_the_checkpoint(build, tmp_path, stack):
    first = build(config := with_instance(stack), 1)
    first.save(str(tmp_path))
    first.train()
    second = build(config)
    second.restore(str(tmp_path))
    assert learned(second) == after(1)


def test_a_second_build_is_refused_the_start_and_is_not_changed_by_a_preview(build, tmp_path):
    first = build(config := with_instance("new"))
    first.save(str(tmp_path / "start"))
    first.train()
    first.save(str(tmp_path / "trained"))
    second = build(config)
    second.save(str(tmp_path / "own"))
    rc.preview(second, tmp_path / "trained")
    second.train()
    second.restore(str(tmp_path / "own"))
    assert learned(second) == after(1)
    with pytest.raises(rc.CheckpointError, match="had already trained"):
        second.restore(str(tmp_path / "start"))


def test_an_edit_of_the_script_still_counts(build, tmp_path):
    build(with_instance("new"), 2).save(str(tmp_path))
    resumed = build(with_instance("new", rung=10))
    resumed.restore(str(tmp_path))
    assert learned(resumed) == (10, after(2)[1])


def test_a_first_value_that_this_run_has_never_seen_is_refused(build, tmp_path):
    first = build(with_instance("new"))
    first.save(str(tmp_path / "start"))
    first.train()
    first.save(str(tmp_path / "trained"))
    loaded = Algorithm.from_checkpoint(str(tmp_path / "trained"))
    try:
        with pytest.raises(rc.CheckpointError, match="had already trained"):
            loaded.restore(str(tmp_path / "start"))
        assert learned(loaded) == after(1)
    finally:
        loaded.stop()


@pytest.mark.slow
def test_a_remote_runners_copy_is_no_edit(build, said, tmp_path):
    build(with_instance("new").env_runners(num_env_runners=1), 1).save(str(tmp_path))
    loaded = Algorithm.from_checkpoint(str(tmp_path))
    loaded.stop()
    assert not [line for line in said() if "Ladder" in line]
