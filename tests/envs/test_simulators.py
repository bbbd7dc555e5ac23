"""Real simulators resume in the middle of an episode, bit for bit, in a new process."""

import gymnasium as gym
import pytest

import rllib_ckpt as rc
from tests.configs import STACKS, same, weights_of
from tests.elsewhere import assert_resumes
from tests.simulators.envs import SIMULATORS, config_of

VECTOR = {"num_envs_per_env_runner": 2}
REMOTE = {"num_env_runners": 2, **VECTOR}
SUBPROCESSES = {"gym_env_vectorize_mode": gym.VectorizeMode.ASYNC, **VECTOR}


def case(kind, stack, slow=False, **settings):
    name = "-".join([*kind.split(), stack, *settings])
    return pytest.param(kind, stack, settings, id=name, marks=[pytest.mark.slow] * slow)


CASES = [case(f"{name} PPO", "new", True, **SUBPROCESSES) for name in ("Hopper", "LunarLander")]
for stack in STACKS:
    CASES += [
        case("HalfCheetah PPO filter", stack),
        case("Hopper SAC", stack),
        case("LunarLander DQN", stack, **VECTOR),
        case("BipedalWalker PPO", stack),
        case("Pong PPO", stack),
        case("spread PPO", stack),
        case("connect-four PPO", stack),
    ]
    others = "Ant normalized held-MuJoCo held-Box2D rendered rendered-Box2D spread-in-turns"
    CASES += [case(f"{name} PPO", stack, slow=True, **VECTOR) for name in others.split()]
CASES += [
    case("BipedalWalker PPO", "new", slow=True, **REMOTE),
    case("spread PPO", "new", slow=True, **REMOTE),
    case("HalfCheetah PPO filter", "old", slow=True, **REMOTE),
    case("Pong PPO", "old", slow=True, **REMOTE),
]


@pytest.mark.parametrize("kind, stack, settings", CASES)
def test_it_resumes_in_a_new_process(build, elsewhere, kind, stack, settings, tmp_path, said):
    simulator, name, *features = kind.split()
    pytest.importorskip(SIMULATORS[simulator][0])
    config = config_of(simulator, name, stack, *features, **settings)
    algorithm = build(config, 2, exact_resume=True)
    report = rc.verify(algorithm)
    assert report.ok and "env" in report.checked and not report.notes, report
    assert_resumes(elsewhere, algorithm, config, tmp_path)
    assert said() == []


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("simulator", ["Hopper", "BipedalWalker", "spread"])
def test_a_rollback_repeats_the_run_and_looking_changes_nothing(build, simulator, stack, tmp_path):
    pytest.importorskip(SIMULATORS[simulator][0])
    unseen = weights_of(build(config_of(simulator, "PPO", stack), 3, exact_resume=True))
    algorithm = build(config_of(simulator, "PPO", stack), 1, exact_resume=True, verify_every=1)
    algorithm.save(tmp_path)
    for _ in range(2):
        algorithm.train()
        algorithm.train()
        assert same(weights_of(algorithm), unseen)
        algorithm.restore(tmp_path)
