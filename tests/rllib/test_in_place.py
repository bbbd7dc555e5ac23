"""A restore copies large arrays into the memory that the live tensors have, and safely."""

import errno
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.rllib import layout
from rllib_ckpt.rllib.networks import probe, refill
from rllib_ckpt.rllib.stacks import in_learner
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import copy_of
from rllib_ckpt.storage import mapped
from tests.configs import STACKS, brief, learner_of, optimizer_of, runner_weights, same, weights_of
from tests.devices import on_other, other  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")

WIDTH = 760  # so that each file with weights or Adam's state is large enough to be mapped
LARGEST = {"new": "learner_group/learner/state.pkl", "old": "policies/*/policy_state.pkl"}


def wide(stack, *features, **settings):
    config = brief("PPO", stack, *features, **settings)
    model = {"fcnet_hiddens": [WIDTH, WIDTH], "vf_share_layers": False}
    return config.rl_module(model_config=model) if stack == "new" else config.training(model=model)


def with_policy(cls):
    return wide("old").multi_agent(policies={"default_policy": PolicySpec(cls)})


def large_tensors(optimizer):
    parameters = [each for each in optimizer.param_groups[0]["params"] if each.numel() > 10**5]
    state = [value for each in parameters for value in optimizer.state.get(each, {}).values()]
    return [each for each in (*parameters, *state) if each.numel() > 10**5]


def addresses(optimizer):
    return [each.data_ptr() for each in large_tensors(optimizer)]


def learned(algorithm):
    return weights_of(algorithm), copy_of(optimizer_of(algorithm).state_dict())


def is_let_go(folder):
    """Whether this process neither maps a file in it, nor makes a writer wait."""
    for file in folder.rglob("*.pkl"):
        os.close(os.open(file, os.O_WRONLY | os.O_NONBLOCK))
    return str(folder) not in Path("/proc/self/maps").read_text()


@pytest.fixture
def saved(build, tmp_path):
    """`saved(config)` gives an Algorithm that has trained on since its save, and what it saved."""

    def saved(config):
        (algorithm := build(config, 1)).save(tmp_path)
        then = learned(algorithm)
        algorithm.train()
        return algorithm, then

    return saved


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_the_live_tensors_keep_their_memory(saved, stack, tmp_path):
    algorithm, then = saved(wide(stack, "eval"))
    held = large_tensors(optimizer_of(algorithm))  # so that no new tensor gets an old address
    algorithm.restore(tmp_path)
    assert len(held) == 6 and addresses(optimizer_of(algorithm)) == [t.data_ptr() for t in held]
    assert compare(then, learned(algorithm)) == [] and is_let_go(tmp_path)
    for runner in (algorithm.env_runner, algorithm.eval_env_runner):
        acting = {k: v for k, v in runner_weights(runner).items() if ".vf." not in k}
        assert all(torch.equal(value, then[0][key]) for key, value in acting.items())
    algorithm.train()


@pytest.mark.parametrize("stack", STACKS)
def test_a_new_algorithm_gets_memory_of_its_own(saved, build, stack, tmp_path):
    _, then = saved(wide(stack))
    (algorithm := build(wide(stack))).restore(tmp_path)
    assert is_let_go(tmp_path) and compare(then, learned(algorithm)) == []
    assert [address % 64 for address in addresses(optimizer_of(algorithm))] == [0] * 6


def fail_in_the_probe(monkeypatch, file):
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: x)
    return "other outputs"


def damage(monkeypatch, file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    return "checksum"


def truncate(monkeypatch, file):
    os.truncate(file, file.stat().st_size - 10**5)
    return "bytes"


def write_meanwhile(monkeypatch, file):
    def replay_all(*_):
        with pytest.raises(BlockingIOError):  # any other writer would wait here
            os.open(file, os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)
        return []

    monkeypatch.setattr(probe, "replay_all", replay_all)
    return "opened for writing"


def fail_to_read(monkeypatch, file):
    copy = mapped.MappedFile.copy

    def copy_and_fail(self, start, target):
        copy(self, start, target)
        if len(target) > 10**6:
            with mapped.io_errors("read it"):
                raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(mapped.MappedFile, "copy", copy_and_fail)
    return "Input/output error"


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    "fault", [fail_in_the_probe, damage, truncate, write_meanwhile, fail_to_read]
)
def test_a_failed_restore_changes_nothing(saved, stack, fault, tmp_path, monkeypatch):
    algorithm, _ = saved(wide(stack))
    now = learned(algorithm)
    message = fault(monkeypatch, next(tmp_path.glob(LARGEST[stack])))
    with pytest.raises(rc.CheckpointError, match=message):
        algorithm.restore(tmp_path)
    assert compare(now, learned(algorithm)) == [] and algorithm.iteration == 2
    assert is_let_go(tmp_path)


@pytest.mark.parametrize("stack", STACKS)
def test_a_file_that_cannot_be_leased_is_read_as_usual(saved, stack, tmp_path):
    algorithm, then = saved(wide(stack))
    held = large_tensors(optimizer_of(algorithm))
    with next(tmp_path.glob(LARGEST[stack])).open("ab"):
        algorithm.restore(tmp_path)
    assert compare(then, learned(algorithm)) == []
    assert addresses(optimizer_of(algorithm))[2:] != [each.data_ptr() for each in held[2:]]


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("step", ["begin", "fill_weights", "require_unchanged", "fill_optimizers"])
def test_ctrl_c_leaves_the_old_state_or_the_new(saved, stack, step, tmp_path, monkeypatch):
    algorithm, then = saved(wide(stack))
    now, real = learned(algorithm), getattr(refill, step)

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        return real(*args)

    monkeypatch.setattr(refill, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        algorithm.restore(tmp_path)
    assert compare(now if step == "begin" else then, learned(algorithm)) == []
    assert is_let_go(tmp_path)


@pytest.mark.parametrize("stack", STACKS)
def test_the_check_passes(build, stack):
    result = build(wide(stack), verify_every=1).train()["checkpoint_check"]
    assert result["ok"] and result["complete"]


class Looking:
    """Notes what the optimizer holds right after the load, as code that builds on it would."""

    checkpoint_exclude = ("seen",)

    def set_state(self, state):
        super().set_state(state)
        if isinstance(self, PPO):
            optimizer = optimizer_of(self)
        else:
            optimizer = self._optimizers[0] if hasattr(self, "model") else self.get_optimizer()
        Looking.seen = copy_of(optimizer.state_dict())


LOOKING = {
    "learner": lambda: wide("new").training(
        learner_class=type("Mine", (Looking, rc.LearnerMixin, PPOTorchLearner), {})
    ),
    "policy": lambda: with_policy(type("Mine", (Looking, rc.PolicyMixin, PPOTorchPolicy), {})),
    "algorithm": lambda: wide(
        "new", algo_class=type("Mine", (Looking, rc.AlgorithmMixin, PPO), {})
    ),
}


@pytest.mark.parametrize("where", LOOKING)
def test_the_users_set_state_sees_the_saved_values(saved, where, tmp_path):
    algorithm, then = saved(LOOKING[where]())
    algorithm.restore(tmp_path)
    assert compare(then[1], Looking.seen) == []


class Checking(torch.optim.Adam):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        Checking.seen = copy_of(self.state_dict())


@pytest.mark.parametrize("stack", STACKS)
def test_so_does_a_third_party_optimizer(saved, stack, tmp_path):
    algorithm, then = saved(wide(stack))
    optimizer_of(algorithm).__class__ = Checking
    algorithm.restore(tmp_path)
    assert compare(then[1], Checking.seen) == [] == compare(then, learned(algorithm))


@pytest.mark.parametrize("stack", STACKS)
def test_a_load_hook_sees_the_old_weights_and_the_saved(saved, stack, tmp_path):
    algorithm, _ = saved(wide(stack))
    owner, seen = learner_of(algorithm), []
    network = owner.module["default_policy"] if stack == "new" else owner.model
    layer = next(
        m
        for m in network.modules()
        if isinstance(m, torch.nn.Linear) and min(m.weight.shape) == WIDTH
    )

    def hook(layer, state, prefix, *_):
        seen.append(torch.equal(layer.weight, state[f"{prefix}weight"]))

    layer.register_load_state_dict_pre_hook(hook)
    algorithm.restore(tmp_path)
    assert seen[0] is False


def test_an_optimizer_of_another_class_keeps_its_state(saved, tmp_path):
    algorithm, then = saved(wide("new"))
    (start,) = learner_of(algorithm)._ckpt_optimizers.values()
    start["class"], now = "AdamW", learned(algorithm)
    algorithm.restore(tmp_path)
    assert compare((then[0], now[1]), learned(algorithm)) == []


class Table:
    """An object with a large array, which it edits as it is loaded."""

    loads = 0

    def __init__(self):
        self.rows = np.arange(10**5, dtype=np.float32)

    def __setstate__(self, state):
        Table.loads += 1
        self.rows = state["rows"]
        self.rows += 1


def test_an_object_in_a_large_file_is_loaded_once_into_its_own_memory(saved, tmp_path):
    class Mine(PPOTorchLearner):
        checkpoint_attributes = ("table",)
        table = Table()

    algorithm, then = saved(wide("new").training(learner_class=Mine))
    held, Table.loads = large_tensors(optimizer_of(algorithm)), 0
    with layout.reading(tmp_path, None) as (source, _):
        state = in_learner.read(learner_of(algorithm), source, in_place=True)
        in_learner.release(learner_of(algorithm))
    assert Table.loads == 1 and is_let_go(tmp_path)
    assert np.array_equal(state["rllib_ckpt"]["kept"]["table"].rows, Table().rows + 1)
    algorithm.restore(tmp_path)
    assert addresses(optimizer_of(algorithm)) == [each.data_ptr() for each in held]
    assert compare(then, learned(algorithm)) == []


def tie(algorithm):
    first, second = large_tensors(optimizer_of(algorithm))[:2]
    second.data = first.data


@pytest.mark.parametrize("stack", STACKS)
def test_tied_weights_come_back_tied_or_not(build, stack, tmp_path):
    tie(tied := build(wide(stack), 1))
    tied.save(tmp_path)
    then = learned(tied)
    tied.train()
    for algorithm, count in ((tied, 1), (build(wide(stack), 1), 2)):
        algorithm.restore(tmp_path)
        assert compare(then, learned(algorithm)) == []
        assert len(set(addresses(optimizer_of(algorithm))[:2])) == count


@pytest.mark.parametrize("stack", STACKS)
def test_weights_that_are_not_float32_or_not_contiguous_are_exact(build, stack, tmp_path):
    algorithm = build(wide(stack), 1)
    owner = learner_of(algorithm)
    network = owner.module["default_policy"] if stack == "new" else owner.model
    network.register_buffer("precise", torch.rand(WIDTH, WIDTH, dtype=torch.float64))
    network.register_buffer("turned", torch.rand(WIDTH, WIDTH).T)
    if stack == "new":
        algorithm.env_runner.module.register_buffer("precise", network.precise.clone())
    algorithm.save(tmp_path)
    then = weights_of(algorithm)
    network.precise, network.turned = network.precise * 0, torch.zeros(WIDTH, WIDTH)
    algorithm.restore(tmp_path)
    assert same(then, weights_of(algorithm))


@pytest.mark.parametrize("stack", STACKS)
def test_on_another_device(saved, build, stack, on_other, other, tmp_path):  # noqa: F811
    _, then = saved(wide(stack))
    (algorithm := build(on_other(wide(stack)))).restore(tmp_path)
    assert {each.device.type for each in large_tensors(optimizer_of(algorithm))} == {other}
    assert compare(then, rc.to_torch(learned(algorithm))) == [] and is_let_go(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_in_other_processes(build, stack, tmp_path):
    config = wide(stack, "multi").env_runners(num_env_runners=1)
    algorithm = build(config.learners(num_learners=2) if stack == "new" else config, 1)

    def on_learners(look):
        if stack == "old":
            return [look(algorithm.get_policy("p1")._optimizers[0])]
        group = algorithm.learner_group
        return [each.get() for each in group.foreach_learner(lambda x: look(x.get_optimizer("p1")))]

    def state(optimizer):
        tensors = [value for entry in optimizer.state.values() for value in entry.values()]
        large = [each for each in tensors if each.numel() > 10**5]
        return [(each.data_ptr(), each.double().sum().item()) for each in large]

    algorithm.save(tmp_path)
    weights, then = weights_of(algorithm), on_learners(state)
    algorithm.train()
    assert on_learners(state) != then
    algorithm.restore(tmp_path)
    assert on_learners(state) == then and same(weights, weights_of(algorithm))
    (acting,) = algorithm.env_runner_group.foreach_env_runner(
        runner_weights, local_env_runner=False
    )
    assert all(torch.equal(value, weights[key]) for key, value in acting.items())
    assert is_let_go(tmp_path)
