"""Every algorithm checks green, and the synchronous ones resume bit for bit in a new process."""

import threading

import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from rllib_ckpt.rllib.ray_internals import versions
from tests.configs import OFFLINE, STACKS, learner_of, same, tiny, weights_of, with_data
from tests.elsewhere import assert_resumes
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
    path = tmp_path / "checkpoint"
    if name in OFFLINE + ASYNCHRONOUS:
        algorithm.save(path)
        assert_names_are_pinned(path)
        saved = weights_of(algorithm)
        assert any("will not be bit-identical" in message for message in said())
        algorithm.train()
        algorithm.restore(path)
        assert same(weights_of(algorithm), saved)
        return
    assert_resumes(elsewhere, algorithm, config, path)
    assert said() == []


class DrawingInItsState(PPO):
    def get_state(self, *args, **kwargs):
        torch.rand(1)
        state = super().get_state(*args, **kwargs)
        torch.rand(1)
        return state


@pytest.mark.parametrize("stack", ["new", "old"])
def test_a_resume_goes_on_as_the_run_does_after_a_save_that_draws(build, tmp_path, stack):
    config = tiny("PPO", stack)
    config.algo_class = DrawingInItsState
    algorithm = build(config, 1, exact_resume=True)
    algorithm.save(tmp_path)
    algorithm.train()
    trained = weights_of(algorithm)
    algorithm.restore(tmp_path)
    algorithm.train()
    assert same(weights_of(algorithm), trained)


class AroundNative(CartPoleEnv):
    def __init__(self, config=None):
        super().__init__()
        self.env = np.zeros(2)  # as a C++ game, it pickles by a hook and has no `__dict__`


class Nudging(RLlibCallback):
    """Changes the learned weights after their sync, so the runners lag by that change."""

    def on_train_result(self, *, algorithm, **kwargs):
        is_new = algorithm.config.enable_rl_module_and_learner
        network = (
            learner_of(algorithm).module["default_policy"]
            if is_new
            else algorithm.get_policy().model
        )
        for parameter in network.parameters():
            parameter.data.mul_(0.5)


@pytest.mark.parametrize(("stack", "runners"), [("new", 0), ("new", 1), ("old", 1)])
def test_a_runner_that_lags_goes_on_lagging(build, elsewhere, stack, runners, tmp_path, said):
    config = tiny("PPO", stack, num_env_runners=runners).callbacks(Nudging)
    assert_resumes(elsewhere, build(config, 2, exact_resume=True, verify_every=2), config, tmp_path)
    assert said() == []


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
