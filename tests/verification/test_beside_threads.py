"""No thread or signal handler can notice a check or a save."""

import collections
import contextlib
import gc
import itertools
import logging
import os
import random
import signal
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.rllib.user_state.scopes import callbacks_of
from rllib_ckpt.state.rng import get_rngs
from tests.configs import STACKS, brief, learner_of, same, tiny, weights_of
from tests.verification.test_unchanged import holder_of, league
from tests.verification.verdicts import assert_green

events = []


@contextlib.contextmanager
def running(*jobs, pause=0.002):
    """Each job again and again, in a thread of its own. An error in one is raised at the end."""
    stop, errors = threading.Event(), []

    def repeat(job):
        try:
            while not stop.wait(pause):
                job()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=repeat, args=[job]) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert errors == []


class Monitor(RLlibCallback):
    def __init__(self):
        self.samples = {}

    def on_episode_step(self, **kwargs):
        assert len(events) >= 0


def of_the_process(algorithm):
    holder, level = holder_of(algorithm), logging.getLogger("ray.rllib").level
    members = getattr(holder, "policy_map", None) or holder.module
    has_buffer = algorithm.local_replay_buffer is not None
    return open, os.remove, gc.isenabled(), level, len([*members.keys()]), has_buffer, id(events)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_nothing_is_lost_repeated_or_left_out(build, stack, tmp_path):
    config = league(stack, "DQN", store_buffer_in_checkpoints=True).callbacks(Monitor)
    algorithm = build(config, 1, verify_every=1)
    monitor, numbers, drawn, seen = callbacks_of(algorithm)[-1], itertools.count(), [], set()
    (log := logging.Logger("the user's")).addHandler(logging.FileHandler(tmp_path / "log"))
    saves, rng, is_due = [], random.Random(0), threading.Event()
    events.clear()

    def write():
        events.append(number := next(numbers))
        monitor.samples[number] = types.SimpleNamespace(number=number)

    def draw():
        drawn.append((random.random(), np.random.rand(), torch.rand(1, dtype=torch.double).item()))

    def send():
        if is_due.is_set():
            is_due.clear()
            time.sleep(rng.uniform(0, 0.15))
            os.kill(os.getpid(), signal.SIGTERM)

    def on_signal(*_):
        saves.append((len(monitor.samples), len(algorithm.local_replay_buffer)))
        algorithm.save(tmp_path / str(len(saves)))
        log.warning("saved")
        with open(tmp_path / "status", "a") as file:
            file.write("saved\n")

    def check_with_a_signal():
        count = len(saves)
        is_due.set()
        report = rc.verify(algorithm) if count % 2 else None
        while len(saves) == count:
            assert_green(algorithm.train())
        assert report is None or (report.ok and report.complete and not report.notes), str(report)

    filters, before = list(warnings.filters), signal.signal(signal.SIGTERM, on_signal)
    try:
        with running(write, draw, send, lambda: seen.add(of_the_process(algorithm))):
            for _ in range(6):
                check_with_a_signal()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == {of_the_process(algorithm)} and warnings.filters == filters
    assert events == list(monitor.samples) == list(range(next(numbers)))
    assert all(len(set(each)) == len(drawn) for each in zip(*drawn, strict=True))
    assert (tmp_path / "log").read_text() == (tmp_path / "status").read_text() == "saved\n" * 6
    restored = build(config.copy().debugging(seed=2))
    frozen = {k: v for k, v in weights_of(algorithm).items() if not k.startswith("p0")}
    for number, (samples, steps) in enumerate(saves, 1):
        restored.restore(tmp_path / str(number))
        assert len(restored.local_replay_buffer) == steps > 0
        assert same(frozen, {key: weights_of(restored)[key] for key in frozen})
        found = list(callbacks_of(restored)[-1].samples)
        assert found == list(range(len(found))) and len(found) >= samples


class Sample:
    def __init__(self, number):
        self.number = number


CONTAINERS = {
    "deque": (lambda: collections.deque(maxlen=3000), collections.deque.append),
    "dict": (dict, lambda held, sample: held.update({sample.number: sample})),
    "ordered": (collections.OrderedDict, lambda held, sample: held.update({sample.number: sample})),
    "set": (set, set.add),
}


class Collecting(PPOTorchLearner):
    def build(self):
        super().build()
        self.held = types.SimpleNamespace(samples=CONTAINERS[self.config.custom_kind][0]())

    def compute_loss_for_module(self, **kwargs):
        return super().compute_loss_for_module(**kwargs) * (1 + len(self.held.samples) % 7)


class Listing(Collecting):
    checkpoint_attributes = ("held",)


@pytest.mark.ray_version
@pytest.mark.parametrize(
    "kind, cls", [*((kind, Collecting) for kind in CONTAINERS), ("dict", Listing)]
)
def test_a_container_that_a_thread_adds_to_is_saved(build, kind, cls, tmp_path, said):
    config = brief(custom_kind=kind).training(learner_class=cls)
    algorithm, numbers = build(config, verify_every=1), itertools.count()

    def add():
        CONTAINERS[kind][1](learner_of(algorithm).held.samples, Sample(next(numbers)))

    for _ in range(3000):
        add()
    with running(add):
        assert_green(algorithm.train())
        algorithm.save(tmp_path)
    (restored := build(config)).restore(tmp_path)
    assert len(learner_of(restored).held.samples) >= 3000 and said() == []


@pytest.mark.parametrize("stack", STACKS)
def test_each_save_of_another_thread_restores(build, stack, tmp_path):
    algorithm, numbers = (
        build(tiny("PPO", stack, num_epochs=8), 1, verify_every=2),
        itertools.count(),
    )
    with running(lambda: algorithm.save(tmp_path / str(next(numbers))), pause=0.03):
        for _ in range(4):
            assert algorithm.train().get("checkpoint_check", {"complete": True})["complete"]
    restored = build(tiny("PPO", stack))
    assert next(numbers) > 3
    for folder in tmp_path.iterdir():
        restored.restore(folder)


def test_two_algorithms_train_in_two_threads(build):
    first, second = (build(brief("PPO", stack), verify_every=1) for stack in STACKS)
    with running(lambda: assert_green(second.train())):
        for _ in range(4):
            assert_green(first.train())
    assert second.iteration > 1 and gc.isenabled()


class Restless(DefaultPPOTorchRLModule):
    """A forward pass changes what lies deep inside it."""

    def setup(self):
        super().setup()
        self.stats = types.SimpleNamespace(calls=0, by_name={"seen": []}, total=torch.zeros(1))
        self.stats.generator = np.random.default_rng(0)
        self.steps = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
        self.hooked, self.table = [], torch.nn.Embedding(100_000, 4, max_norm=0.1)
        self.vf.register_forward_hook(lambda *_: self.hooked.append(1))

    def compute_values(self, batch, embeddings=None):
        self.stats.calls += 1
        self.stats.by_name["seen"].append(self.stats.generator.random())
        self.stats.total += 1
        self.steps += 1
        self.table(torch.tensor([len(self.hooked) + 1000 * (not self.training)]))
        if self.model_config["draws"]:
            self.stats.total += 0 * (torch.rand(1) + np.random.rand() + random.random())
        counts = self.stats.calls, sum(self.stats.by_name["seen"]), self.stats.total.item()
        factor = 1 + 0.01 * (sum(counts) + self.steps.item() + len(self.hooked))
        return super().compute_values(batch, embeddings) * factor


@pytest.mark.parametrize("draws", [False, True])
def test_a_save_advances_nothing_in_a_network(build, draws, tmp_path):
    model, ends = {"fcnet_hiddens": [8], "draws": draws}, []
    config = brief().rl_module(rl_module_spec=RLModuleSpec(Restless), model_config=model)
    for every in (0, 1):
        algorithm = build(config, verify_every=every)
        for _ in range(2):
            algorithm.train()
            if every:
                algorithm.save(tmp_path)
        ends.append((weights_of(algorithm), get_rngs()))
    assert same(ends[0][0], ends[1][0]) and ends[0][1] == ends[1][1]
    assert "probe of default_policy" in rc.verify(tmp_path, trusted=True).checked
    build(config).restore(tmp_path)
