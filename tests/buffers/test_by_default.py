"""The replay buffer is saved unasked, and a run that resumes without it fills it again."""

from pathlib import Path

import pytest
from ray import cloudpickle as pickle
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from tests.buffers.filling import assert_same_buffers
from tests.configs import STACKS, same, stock_class, tiny, weights_of

SETTING = "num_steps_sampled_before_learning_starts"


def waiting(name, stack, *features, **settings):
    """An iteration has 24 steps, so that the third is the first to learn."""
    return tiny(name, stack, *features, **{SETTING: 60, **settings})


def learns(algorithm):
    before = weights_of(algorithm)
    algorithm.train()
    return not same(before, weights_of(algorithm))


@pytest.mark.parametrize("stack", STACKS)
def test_each_way_back_has_the_buffer(build, stack, tmp_path, said):
    saved = build(waiting("DQN", stack))
    list(rc.Run(tmp_path).train(saved, 3))
    (path,) = tmp_path.glob("checkpoint_*")
    rc.Run(tmp_path).resume(resumed := build(waiting("DQN", stack)))
    (from_state := build(waiting("DQN", stack))).set_state(saved.get_state())
    given = type(saved).from_checkpoint(path, config=waiting("DQN", stack))
    rebuilt = [Algorithm.from_checkpoint(str(path)), rc.load_algorithm(path), given]
    for algorithm in (resumed, from_state, *rebuilt):
        assert_same_buffers(saved, algorithm)
        assert learns(algorithm)
    for algorithm in rebuilt:
        algorithm.stop()
    assert "buffer," not in str(said()) and "replay buffer" in rc.verify(saved).checked


@pytest.mark.parametrize("stack", STACKS)
def test_save_buffer_has_the_last_word(build, stack, tmp_path, said):
    config = tiny("DQN", stack, store_buffer_in_checkpoints=True)
    build(config, 1, save_buffer=False, exact_resume=True).save(tmp_path)
    assert not list(tmp_path.glob("*replay_buffer*"))
    assert "not be bit-identical, because save_buffer is False" in said()[0]


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("name", ["DQN", "SAC"])
def test_it_fills_the_buffer_before_it_learns(build, name, stack, tmp_path, said):
    build(waiting(name, stack), 4, save_buffer=False).save(tmp_path)
    (resumed := build(waiting(name, stack))).restore(tmp_path)
    assert [learns(resumed) for _ in range(4)] == [False, False, True, True]
    assert resumed.train()["num_env_steps_sampled_lifetime"] == 9 * 24
    assert len(said()) == 1 and "once it holds 60 steps" in said()[0]


@pytest.mark.parametrize("stack", STACKS)
def test_a_refill_counts_agent_steps_if_the_run_does(build, stack, tmp_path):
    config = waiting("DQN", stack, "multi", count_steps_by="agent_steps")
    saved = build(config, save_buffer=False)
    at_first = [learns(saved) for _ in range(4)]
    saved.save(tmp_path)
    (resumed := build(config)).restore(tmp_path)
    assert [learns(resumed) for _ in range(4)] == at_first and len(set(at_first)) == 2


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("save_buffer", [True, False])
@pytest.mark.parametrize("between", [0, 1])
def test_a_resume_during_the_refill(build, stack, save_buffer, between, tmp_path):
    build(waiting("DQN", stack), 4, save_buffer=False).save(tmp_path)
    (first := build(waiting("DQN", stack), save_buffer=save_buffer)).restore(tmp_path)
    for _ in range(between):
        first.train()
    first.save(tmp_path)
    (second := build(waiting("DQN", stack))).restore(tmp_path)
    expected = [False, False, True][between if save_buffer else 0 :]
    assert [learns(second) for _ in expected] == expected


@pytest.mark.parametrize("how", ["restore", "load_algorithm", "set_state"])
def test_a_stock_checkpoint_is_refilled(build, how, tmp_path):
    (stock := build(waiting("DQN", "new"), 4, stock=True)).save(str(tmp_path))
    if how == "load_algorithm":
        resumed = rc.load_algorithm(tmp_path, lr=1e-3, verify_every=0)
    else:
        resumed = build(waiting("DQN", "new"))
        resumed.restore(tmp_path) if how == "restore" else resumed.set_state(stock.get_state())
    assert [learns(resumed) for _ in range(3)] == [False, False, True]
    resumed.stop()


def test_a_migrated_run_is_refilled(build, tmp_path):
    build(waiting("DQN", "old"), 4).save(tmp_path)
    moved = rc.load_algorithm(tmp_path, api_stack="new", verify_every=0)
    assert [learns(moved) for _ in range(3)] == [False, False, True]
    moved.stop()


@pytest.mark.parametrize("stack", STACKS)
def test_a_rollback_learns_from_the_live_buffer(build, stack, tmp_path):
    (algorithm := build(waiting("DQN", stack), 4, save_buffer=False)).save(tmp_path)
    algorithm.restore(tmp_path)
    assert learns(algorithm)


class SavesItsOwnBuffer(stock_class("DQN")):
    def save_checkpoint(self, folder):
        super().save_checkpoint(folder)
        state = self.local_replay_buffer.get_state()
        Path(folder, "local_replay_buffer.pkl").write_bytes(pickle.dumps(state))

    def load_checkpoint(self, folder):
        super().load_checkpoint(folder)
        state = pickle.loads(Path(folder, "local_replay_buffer.pkl").read_bytes())
        self.local_replay_buffer.set_state(state)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("save_buffer", [True, False])
def test_a_buffer_that_your_own_code_saves(build, stack, save_buffer, tmp_path):
    config = waiting("DQN", stack)
    config.algo_class = SavesItsOwnBuffer
    build(config, 4, save_buffer=save_buffer).save(tmp_path)
    (resumed := build(config, save_buffer=True)).restore(tmp_path)
    assert learns(resumed)


class SavesWithinTheStep(RLlibCallback):
    def on_evaluate_end(self, *, algorithm, **kwargs):
        algorithm.save(algorithm.config.folder)
        for copied in (algorithm.config.copy(), pickle.loads(pickle.dumps(algorithm.config))):
            assert copied[SETTING] == 60


@pytest.mark.parametrize("stack", STACKS)
def test_a_save_within_the_step_has_the_users_setting(build, stack, tmp_path, said):
    config = waiting("DQN", stack, folder=str(tmp_path / "within")).callbacks(SavesWithinTheStep)
    config.evaluation(evaluation_interval=5, evaluation_duration=1)
    build(config.copy(), 4, save_buffer=False).save(tmp_path / "first")
    (resumed := build(config, verify_every=1)).restore(tmp_path / "first")
    assert resumed.train()["checkpoint_check"]["ok"] and resumed.config[SETTING] == 60
    loaded = Algorithm.from_checkpoint(config.folder)
    assert loaded.config[SETTING] == 60 and type(loaded.config) is type(resumed.config)
    assert [learns(loaded) for _ in range(2)] == [False, True]
    loaded.stop()
    assert not any(SETTING in line for line in said())


@pytest.mark.slow
@pytest.mark.parametrize("save_buffer", [True, False])
def test_dreamer_goes_on(build, save_buffer, tmp_path):
    (saved := build(tiny("DreamerV3"), 1, save_buffer=save_buffer)).save(tmp_path)
    (resumed := build(tiny("DreamerV3"))).restore(tmp_path)
    assert len(resumed.replay_buffer) == len(saved.replay_buffer) * save_buffer
    resumed.train()
    assert len(resumed.replay_buffer) >= resumed.config.batch_size_B * resumed.config.batch_length_T
