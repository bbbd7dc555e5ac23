"""Ctrl-C at any point of a save or a restore leaves all of the old state or all of the new."""

import os
import random
import signal
import sys
import threading
import time

import pytest
import torch
import tree
import xxhash

import rllib_ckpt as rc
from rllib_ckpt import interrupts
from rllib_ckpt.rllib.envs import snapshot
from rllib_ckpt.storage import background, commit
from tests.configs import STACKS, brief, optimizer_of, same, tiny, weights_of


def interrupted(call, at=None):
    """Sends Ctrl-C at that one of `call`'s function calls and returns. Gives their number."""
    events = 0

    def count(*_):
        nonlocal events
        events += 1
        if events == at:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        call()
    except KeyboardInterrupt:
        return events
    finally:
        sys.setprofile(None)
    assert at is None or events < at, "the interrupt was swallowed"
    return events


def seeded_points(call):
    """Anywhere, near the start, and near the end, where the parts go in that cannot be undone."""
    total, generator = interrupted(call), random.Random(0)
    spans = [(1, total), (1, total // 16), (total - total // 8, total)] * 8
    return [generator.randint(*span) for span in spans]


def fingerprint(algorithm):
    """Read from the live objects."""
    moments = [each["exp_avg"] for each in optimizer_of(algorithm).state.values()]
    tensors = [*weights_of(algorithm).values(), *moments]
    env = algorithm.env_runner.env.unwrapped
    return {
        "iteration": algorithm.iteration,
        "tensors": sorted(xxhash.xxh3_64_hexdigest(each.numpy().tobytes()) for each in tensors),
        "buffer": len(algorithm.local_replay_buffer),
        "env": list(getattr(env, "envs", [env])[0].unwrapped.state),
        "generator": xxhash.xxh3_64_hexdigest(torch.get_rng_state().numpy().tobytes()),
    }


@pytest.fixture
def two_states(build, stack, tmp_path, in_background):
    """An Algorithm at the second of two checkpoints, and the fingerprint of each."""
    algorithm = build(tiny("DQN", stack), exact_resume=True, background=in_background)
    found = []
    for name in ("first", "second"):
        algorithm.train()
        algorithm.save(tmp_path / name)
        found.append(fingerprint(algorithm))
    assert all(found[0][key] != found[1][key] for key in found[0])
    return algorithm, *found


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("in_background", [False])
def test_a_restore(two_states, tmp_path):
    algorithm, first, second = two_states
    handler, outcomes = signal.getsignal(signal.SIGINT), []
    for point in seeded_points(lambda: algorithm.restore(tmp_path / "first")):
        if fingerprint(algorithm) != second:
            algorithm.restore(tmp_path / "second")
        interrupted(lambda: algorithm.restore(tmp_path / "first"), point)
        outcomes.append(fingerprint(algorithm))
        assert outcomes[-1] in (first, second), point
    assert first in outcomes and second in outcomes
    assert signal.getsignal(signal.SIGINT) is handler
    assert algorithm.train()["training_iteration"] == outcomes[-1]["iteration"] + 1


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("in_background", [False, True])
def test_a_save(two_states, tmp_path):
    algorithm, first, second = two_states
    target = tmp_path / "target"
    points = seeded_points(lambda: algorithm.save(target))
    for point in points[:6]:
        algorithm.restore(tmp_path / "first")
        algorithm.save(target)
        algorithm.restore(tmp_path / "second")
        interrupted(lambda: algorithm.save(target), point)
        assert fingerprint(algorithm) == second, point
        algorithm.save(tmp_path / "on_interrupt")
        algorithm.restore(target)
        assert fingerprint(algorithm) in (first, second), point


def test_the_buffer_of_a_background_write_is_not_reused(build, tmp_path, monkeypatch):
    algorithm = build(brief(), 1, background=True)
    truth, may_write, add = weights_of(algorithm), threading.Event(), commit.Draft.add
    monkeypatch.setattr(commit.Draft, "add", lambda *args: may_write.wait(30) and add(*args))
    algorithm.save(tmp_path / "first")
    algorithm.train()
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        algorithm.save(tmp_path / "second")  # which waits for the first
    threading.Timer(0.3, may_write.set).start()
    algorithm.save(tmp_path / "on_interrupt")
    algorithm.restore(tmp_path / "first")
    assert all(value.equal(truth[key]) for key, value in weights_of(algorithm).items())
    assert rc.verify(tmp_path / "on_interrupt").ok and not (tmp_path / "second").exists()


class Signalled(rc.PPO):
    checkpoint_exclude = ("has_returned",)

    def set_state(self, state):
        super().set_state(state)
        signal.raise_signal(signal.SIGUSR1)
        self.has_returned = True


def test_a_handler_that_saves_sees_a_whole_state(build, tmp_path):
    config = brief()
    config.algo_class = Signalled
    (algorithm := build(config, 1)).save(tmp_path / "first")
    algorithm.train()
    seen = []

    def on_preemption(*_):
        seen.append(algorithm.has_returned)
        algorithm.save(tmp_path / "last")

    before = signal.signal(signal.SIGUSR1, on_preemption)
    try:
        algorithm.restore(tmp_path / "first")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [True] and rc.diff(tmp_path / "first", tmp_path / "last") == []


class Averaging(rc.PPO):
    """Saves other weights than it trains with."""

    def save_checkpoint(self, folder):
        live = self.get_weights()
        self.set_weights(tree.map_structure(lambda value: value / 2, live))
        try:
            signal.raise_signal(signal.SIGINT)
            super().save_checkpoint(folder)
        finally:
            self.set_weights(live)


def test_ctrl_c_is_not_raised_in_the_users_cleanup(build, tmp_path):
    weights = weights_of(algorithm := build(brief(algo_class=Averaging)))
    with pytest.raises(KeyboardInterrupt):
        algorithm.save(tmp_path)
    assert same(weights_of(algorithm), weights) and (tmp_path / "rllib_ckpt.json").exists()


class Loading(rc.PPO):
    when = None

    def load_checkpoint(self, folder):
        if self.when == "before":
            signal.raise_signal(signal.SIGINT)
        super().load_checkpoint(folder)
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(("when", "iteration"), [("before", 1), ("after", 0)])
def test_ctrl_c_in_the_users_load_checkpoint(build, tmp_path, when, iteration):
    loaded = []
    config = brief(algo_class=Loading).callbacks(on_checkpoint_loaded=lambda **_: loaded.append(1))
    (algorithm := build(config)).save(tmp_path)
    algorithm.train()
    algorithm.when = when
    with pytest.raises(KeyboardInterrupt):
        algorithm.restore(tmp_path)
    assert algorithm.iteration == iteration and len(loaded) == 1 - iteration


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("in_background", [False])
def test_an_interrupt_while_an_env_loads(two_states, tmp_path, monkeypatch):
    def interrupt_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    algorithm, first, _ = two_states
    monkeypatch.setattr(snapshot, "put", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        algorithm.restore(tmp_path / "first")
    assert fingerprint(algorithm) == first


def test_a_handler_that_is_installed_meanwhile_can_call_the_one_before():
    with interrupts.held():
        before = signal.signal(signal.SIGINT, lambda *args: before(*args))
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        signal.raise_signal(signal.SIGINT)


@pytest.mark.timeout(0)  # which would use the alarm too
def test_a_watchdog_ends_work_that_hangs(monkeypatch):
    def bark(number, frame):
        raise TimeoutError(frame.f_code.co_name)

    monkeypatch.setattr(interrupts, "_PATIENCE", 0.01)
    before, steps = signal.signal(signal.SIGALRM, bark), []
    try:
        with pytest.raises(TimeoutError), interrupts.held():
            signal.raise_signal(signal.SIGALRM)
            steps.append("held")
            time.sleep(20)
            steps.append("not reached")
    finally:
        signal.signal(signal.SIGALRM, before)
    assert steps == ["held"]


def test_a_second_ctrl_c_stops_work_that_hangs(monkeypatch):
    steps = []
    with pytest.raises(KeyboardInterrupt), interrupts.held():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        steps.append("a quick second one waits too")
        monkeypatch.setattr(interrupts, "_PATIENCE", 0.0)
        signal.raise_signal(signal.SIGINT)
        steps.append("not reached")
    assert len(steps) == 1


def test_a_fork_holds_nothing_back_and_waits_for_no_writer():
    (writer := background.BackgroundWriter()).start((may_end := threading.Event()).wait)
    with interrupts.held():
        if (child := os.fork()) == 0:
            try:
                background.join_all()
                writer.join()
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                os._exit(7)
            os._exit(0)
    may_end.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
