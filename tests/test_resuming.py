"""Every algorithm checks green, and the synchronous ones resume bit for bit in a new process."""

import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from ray.rllib.algorithms.ppo import PPO

import rllib_ckpt as rc
from rllib_ckpt.rllib.ray_internals import versions
from tests.configs import OFFLINE, STACKS, learner_of, same, tiny, weights_of, with_data
from tests.pickled_names import assert_names_are_pinned

ASYNCHRONOUS = ("APPO", "IMPALA")
NEW_STACK_ONLY = ("TQC", "IQL", "DreamerV3")
TWO_RUNNERS = {"num_env_runners": 2, "num_envs_per_env_runner": 2}


def case(kind, stack, slow=False, **settings):
    name = "-".join([*kind.split(), stack, *(f"{key}={v}" for key, v in settings.items())])
    return pytest.param(kind, stack, settings, id=name, marks=[pytest.mark.slow] * slow)


CASES = [
    case(name, stack, slow=name == "DreamerV3" or (name in OFFLINE and stack == "new"))
    for name in ("PPO", "DQN", "SAC", *ASYNCHRONOUS, "BC", "MARWIL", "CQL", *NEW_STACK_ONLY)
    for stack in STACKS
    if stack == "new" or name not in NEW_STACK_ONLY
]
for stack in STACKS:
    CASES += [
        case("PPO lstm filter schedules eval", stack, num_envs_per_env_runner=3),
        case("PPO multi filter", stack),
        case("DQN multi", stack, n_step=3),
        case("PPO multi shared", stack),
        case("DQN multi shared", stack),
        case("PPO filter", stack, slow=True, **TWO_RUNNERS),
        case("DQN", stack, slow=True, **TWO_RUNNERS),
    ]
CASES += [case(name, "new", slow=True, num_learners=2) for name in ("PPO", "SAC")]


ORDERS = "[list({'left', 'right'}), list({'p0', 'p1'})]"


@ray.remote(num_cpus=0)
class Elsewhere:
    def orders(self):
        return eval(ORDERS)

    def resume(self, config, path, iterations):
        algorithm = config.build_algo()
        try:
            algorithm.restore(path)
            for _ in range(iterations):
                algorithm.train()
            return weights_of(algorithm)
        finally:
            algorithm.stop()


def hash_seed_for(orders):
    command = [sys.executable, "-Sc", f"print({ORDERS})"]
    for seed in map(str, range(100)):
        if subprocess.check_output(command, env={"PYTHONHASHSEED": seed}) == f"{orders}\n".encode():
            return seed
    pytest.fail(f"No hash seed gives {orders}.")


@pytest.fixture(scope="module")
def elsewhere(cluster):
    """A process that walks sets of ids the other way round.

    One serves all cases, since importing RLlib takes longer than any of them.
    """
    backwards = [order[::-1] for order in eval(ORDERS)]
    variables = {"PYTHONHASHSEED": hash_seed_for(backwards)}
    actor = Elsewhere.options(runtime_env={"env_vars": variables}).remote()
    assert ray.get(actor.orders.remote()) == backwards
    yield actor
    ray.kill(actor)


@pytest.mark.ray_version
@pytest.mark.parametrize("kind, stack, settings", CASES)
def test_every_algorithm(build, elsewhere, kind, stack, settings, tmp_path, said):
    name, *features = kind.split()
    pytest.importorskip(f"ray.rllib.algorithms.{name.lower()}")
    if (kind, stack) == ("DQN multi shared", "new") and versions.RAY < (2, 55):
        pytest.skip("this Ray's buffer fails on agents that join late")
    config = tiny(name, stack, *features, **settings)
    if name in OFFLINE:
        config = with_data(config, tmp_path / "data")
    algorithm = build(config, 1 if name in OFFLINE else 2, exact_resume=True)
    report = rc.verify(algorithm)
    assert report.ok and {"state", "forward", "update"} <= set(report.checked), report
    algorithm.save(path := tmp_path / "checkpoint")
    assert_names_are_pinned(path)
    saved = weights_of(algorithm)
    if name in OFFLINE + ASYNCHRONOUS:
        assert any("will not be bit-identical" in message for message in said())
        algorithm.train()
        algorithm.restore(path)
        assert same(weights_of(algorithm), saved)
        return
    for _ in range(2):
        algorithm.train()
    expected = weights_of(algorithm)
    algorithm.stop()
    found = ray.get(elsewhere.resume.remote(config, path, 2))
    assert said() == []
    assert same(expected, found) and not same(saved, found)


class DrawingInItsState(PPO):
    def get_state(self, *args, **kwargs):
        torch.rand(1)
        return super().get_state(*args, **kwargs)


def test_a_save_that_draws_changes_neither_the_run_nor_its_resume(build, tmp_path):
    config = tiny("PPO", "new")
    config.algo_class = DrawingInItsState
    algorithm = build(config, 1, exact_resume=True)
    before = torch.get_rng_state()
    algorithm.save(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)
    algorithm.train()
    algorithm.restore(tmp_path)
    assert torch.equal(torch.get_rng_state(), before)


class Locked(CartPoleEnv):
    def __init__(self, config=None):
        super().__init__()
        self.lock = threading.Lock()


class ArgumentsOnly(CartPoleEnv, gym.utils.EzPickle):
    def __init__(self, config=None):
        super().__init__()
        gym.utils.EzPickle.__init__(self, config)


class ArgumentsInside(CartPoleEnv):
    def __init__(self, config=None):
        super().__init__()
        self.simulator = ArgumentsOnly()


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    "env, why",
    [(Locked, "does not pickle"), (ArgumentsOnly, "arguments"), (ArgumentsInside, "arguments")],
)
def test_an_env_that_cannot_be_kept_is_named_at_once(build, stack, env, why, tmp_path, said):
    config = tiny("DQN", stack).environment(env)
    saved = build(config, exact_resume=True)
    (message,) = said()
    assert env.__name__ in message and why in message
    saved.train()
    saved.save(tmp_path)
    (restored := build(config)).restore(tmp_path)
    assert same(weights_of(restored), weights_of(saved))
    assert len(restored.local_replay_buffer) == len(saved.local_replay_buffer) > 0
    assert restored.train()["training_iteration"] == 2


class AroundNative(CartPoleEnv):
    def __init__(self, config=None):
        super().__init__()
        self.env = np.zeros(2)  # as a C++ game, it pickles by a hook and has no `__dict__`


def test_an_env_around_a_native_object_trains(build):
    algorithm = build(tiny().environment(AroundNative), exact_resume=True)
    assert algorithm.train()["training_iteration"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("stack", STACKS)
def test_another_number_of_runners_is_said_and_the_rest_restored(build, stack, tmp_path, said):
    saved = build(tiny("PPO", stack, "filter", num_env_runners=1), 1, exact_resume=True)
    saved.save(tmp_path)
    (restored := build(tiny("PPO", stack, "filter"), exact_resume=True)).restore(tmp_path)
    assert any("bit-identical, because num_env_runners has changed" in each for each in said())
    assert same(weights_of(restored), weights_of(saved))
    assert restored.train()["training_iteration"] == 2


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_a_snapshot_waits_for_the_learner_thread(build, stack):
    """The thread is held in the middle of an update."""
    algorithm = build(tiny("APPO", stack), 1)
    owner = learner_of(algorithm)
    optimizer = owner._optimizers[0] if stack == "old" else owner.get_optimizer()
    rc.verify(algorithm)  # leaves the thread idle
    inside, go_on, states = threading.Event(), threading.Event(), []

    def hold(*_):
        inside.set()
        go_on.wait(30)

    hook = optimizer.register_step_pre_hook(hold)
    feeder = threading.Thread(target=algorithm.train)
    feeder.start()
    assert inside.wait(30)
    saver = threading.Thread(target=lambda: states.append(owner.get_state()))
    saver.start()
    saver.join(0.3)
    torn = bool(states)
    go_on.set()
    for thread in (saver, feeder):
        thread.join()
    hook.remove()
    assert not torn and states


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_sacs_temperature_goes_on_learning(build, stack, tmp_path):
    def log_alpha(algorithm):
        owner = learner_of(algorithm)
        found = owner.model.log_alpha if stack == "old" else owner.curr_log_alpha["default_policy"]
        return found.detach().clone()

    (saved := build(tiny("SAC", stack), 2)).save(tmp_path)
    (restored := build(tiny("SAC", stack))).restore(tmp_path)
    assert torch.equal(log_alpha(restored), log_alpha(saved)) and log_alpha(saved) != 0
    restored.train()
    assert not torch.equal(log_alpha(restored), log_alpha(saved))


@pytest.mark.slow
def test_a_rollback_reaches_offline_evaluation(build, tmp_path):
    config = with_data(tiny("BC"), tmp_path / "data").evaluation(
        offline_evaluation_interval=1,
        offline_evaluation_type="eval_loss",
        offline_eval_batch_size_per_runner=16,
        num_offline_eval_runners=0,
    )
    (algorithm := build(config, 1)).save(tmp_path / "checkpoint")
    algorithm.train()
    algorithm.restore(tmp_path / "checkpoint")
    found = algorithm.offline_eval_runner_group.local_runner.module["default_policy"].state_dict()
    expected = weights_of(algorithm)
    assert found and all(v.equal(expected[f"default_policy/{k}"]) for k, v in found.items())
