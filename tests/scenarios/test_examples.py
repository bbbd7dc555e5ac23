"""A handful of RLlib's own example scripts, through `scripts/sweep_examples.py`."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts" / "sweep_examples.py"


def sweep(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


def test_self_play_stays_green_through_three_promotions():
    name = "multi_agent/self_play_with_open_spiel"
    run = sweep(name, "--stages", "enabled")
    assert f"| `{name}` | green |" in run.stdout, run.stdout + run.stderr
    assert run.returncode == 0


def test_custom_algorithms_policies_and_connectors_pass_every_stage():
    names = [
        "_old_api_stack/centralized_critic",
        "algorithms/vpg_custom_algorithm",
        "connectors/prev_actions_prev_rewards",
    ]
    run = sweep(*names)
    for name in names:
        row = f"| `{name}` | yes | green | yes | yes | yes | yes | yes |"
        assert row in run.stdout, run.stdout + run.stderr
    assert run.returncode == 0


def test_a_stage_that_runs_out_of_time_fails_the_sweep():
    run = sweep("custom_gym_env", "--stages", "enabled", "--limit", "0.1")
    assert "| `envs/custom_gym_env` | hung" in run.stdout, run.stdout + run.stderr
    assert run.returncode == 1


def test_an_example_that_downloads_is_refused():
    run = sweep("multi_agent/self_play_footsies")
    assert "It downloads a game binary." in run.stderr
    assert run.returncode == 2
