"""`rllib-ckpt train` and `verify`."""

import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import rllib_ckpt as rc
from rllib_ckpt.cli import configuring, main, runfile
from tests.pickled_names import assert_names_are_pinned

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
TINY = """\
algorithm: PPO
env: CartPole-v1
checkpoint_every: 1
enable: {exact_resume: true}
config:
  seed: 0
  lr: 1e-4
  num_env_runners: 0
  train_batch_size_per_learner: 64
  minibatch_size: 32
  num_epochs: 1
  model_config: {fcnet_hiddens: [8]}
"""
RARELY = TINY.replace("every: 1", "every: 1000")
PBT = "pbt: {trials: 2, mutations: {lr: [0.1]}}"


def run(*args):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    return result.exit_code, result.output


def train(folder, text, *args):
    (file := folder / "run.yaml").write_bytes(text.encode())
    return run("train", file, "--verbose", *args)


def test_train_verify_and_resume_past_damage(cluster, tmp_path):
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    windows = "\ufeff" + TINY.replace("\n", "\r\n")
    code, text = train(tmp_path, windows, "--iterations", 3, "--output", straight)
    assert code == 0 and "check ok" in text and "Done at iteration 3" in text
    assert run("verify", straight)[0] == 0
    code, text = train(tmp_path, TINY, "--output", straight)
    assert code == 2 and "--resume" in text

    shutil.copytree(straight, resumed)
    (resumed / "checkpoint_000003" / "learner_group" / "learner" / "state.pkl").write_bytes(b"")
    code, text = run("verify", resumed, "--json")
    report = json.loads(text)
    assert code == 1 and report["newest_good"] == [str(resumed / "checkpoint_000002")]
    assert report["differences"][0]["path"] == "checkpoint_000003/learner_group/learner/state.pkl"

    code, text = train(tmp_path, TINY, "--iterations", 3, "--output", resumed, "--resume")
    assert code == 0 and "Falling back to" in text and "at iteration 2" in text
    assert [d for d in rc.diff(straight, resumed) if "rl_module" in d.path] == []
    assert run("verify", tmp_path / "nowhere")[0] == 2


def test_a_file_resumes_with_the_start_fresh_that_the_error_prints(cluster, tmp_path):
    arguments = "--output", tmp_path / "run", "--resume", "--iterations"
    assert train(tmp_path, TINY, *arguments, 1)[0] == 0
    wider = TINY.replace("[8]", "[8, 8]")
    code, text = train(tmp_path, wider, *arguments, 2)
    assert code == 1
    fresh = re.search(r"start_fresh=(\[.*?'\])", text, re.DOTALL)[1]
    wider = wider.replace("exact_resume: true", f"start_fresh: {fresh}, renamed: {{Old: New}}")
    code, text = train(tmp_path, wider, *arguments, 2)
    assert code == 0 and "Resumed from" in text and "Done at iteration 2" in text


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("exact_resume: true", "start_fresh: [3]", "start_fresh must be a list like"),
        ("algorithm: PPO", "algorithm: PP0", "'PP0' is not valid. Did you mean 'PPO'?"),
        ("algorithm: PPO\n", "", "`algorithm` is missing"),
        ("CartPole-v1", "Cartpole-v1", "Did you mean 'CartPole-v1'?"),
        ("checkpoint_every", "checkpoint_evry", "Did you mean 'checkpoint_every'?"),
        ("every: 1", "every: 0", "checkpoint_every: expected 1 or more"),
        ("exact_resume: true", "on_mismatch: rise", "Did you mean 'raise'?"),
        ("exact_resume: true", "save_attributes: list", "Did you mean 'listed'?"),
        ("num_epochs", "num_epoch", "config.num_epoch: unknown key. Did you mean 'num_epochs'?"),
        ("1e-4", "fast", "config.lr: expected a number, found 'fast'"),
        ("1e-4", "[[0, 1e-4], [9, slow]]", "config.lr: expected [step, value] pairs of numbers"),
        ("1e-4", "[1e-4, 1e-5]", "config.lr: expected [step, value] pairs of numbers"),
        ("1e-4", "[]", "config.lr: expected [step, value] pairs of numbers"),
        ("seed: 0", "gamma: [0.9]", "config.gamma: expected a number, found [0.9]"),
        ("fcnet_hiddens", "fcnet_hidden", "Did you mean 'fcnet_hiddens'?"),
        ("model_config", "model", "Did you mean 'model_config'?"),
        ("seed: 0", "lr: 1", "lr is given twice"),
        ("seed: 0", "framework: tf2", "TensorFlow"),
        ("minibatch_size: 32", "minibatch_size: 128", "minibatch_size"),
        ("[8]}", "[8}", "line 12"),
        ("config:\n", "optimizer: {class: Adan}\nconfig:\n", "Did you mean 'Adam'?"),
    ],
)
def test_a_wrong_file_gets_one_line(tmp_path, old, new, message):
    code, text = train(tmp_path, TINY.replace(old, new, 1), "--output", tmp_path / "out")
    assert code == 2 and message in text and text.count("\n") == 1
    assert not (tmp_path / "out").exists()


def built(folder, text):
    (file := folder / "run.yaml").write_text(text)
    return configuring.build(runfile.read(str(file)), file.name)


@pytest.mark.parametrize(
    "key, text, value",
    [
        ("clip_rewards", "1", 1.0),
        ("clip_rewards", "1.0", 1.0),
        ("clip_rewards", "true", True),
        ("epsilon", "0.05", 0.05),
        ("n_step", "[1, 5]", (1, 5)),
        ("n_step", "['1', '5']", (1, 5)),
        ("lr", "[['0', '1e-3'], ['9', '1e-4']]", [[0, 1e-3], [9, 1e-4]]),
        ("env_config", "{level: '007'}", {"level": "007"}),
    ],
)
def test_a_value_gets_the_type_that_rllib_looks_for(tmp_path, key, text, value):
    found = built(tmp_path, f"algorithm: DQN\nenv: CartPole-v1\nconfig: {{{key}: {text}}}")[key]
    assert found == value and type(found) is type(value)


def test_a_batch_size_that_sac_would_ignore_is_refused(tmp_path):
    with pytest.raises(rc.CheckpointError, match="'train_batch_size_per_learner'"):
        built(tmp_path, "algorithm: SAC\nenv: Pendulum-v1\nconfig: {train_batch_size: 64}")


def test_an_env_class_is_found_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    (tmp_path / "my_env.py").write_text("class MyEnv: ...")
    (tmp_path / "broken_env.py").write_text("import its_simulator")
    assert built(tmp_path, "algorithm: PPO\nenv: my_env.MyEnv").env.__name__ == "MyEnv"
    with pytest.raises(rc.CheckpointError, match="No module named 'its_simulator'"):
        built(tmp_path, "algorithm: PPO\nenv: broken_env.MyEnv")


@pytest.mark.slow
def test_pbt_waits_for_a_first_return_and_keeps_its_end(cluster, tmp_path):
    text = TINY.replace("CartPole", "Pendulum") + PBT
    out = "--output", tmp_path / "out"
    assert train(tmp_path, text, "--iterations", 1, "--resume", *out)[0] == 0
    code, said = train(tmp_path, text, "--iterations", 2, "--resume", *out)
    assert code == 2 and "--iterations 1" in said
    assert train(tmp_path, text, "--iterations", 1, "--resume", *out)[0] == 0


@pytest.mark.slow
def test_a_pbt_run_ends_at_a_limit_that_cannot_appear(cluster, tmp_path):
    text = RARELY.replace("exact_resume: true", "verify_every: 0") + PBT + "\nstop: {timestamps: 5}"
    code, said = train(tmp_path, text, "--output", tmp_path / "out")
    assert code == 2 and "nearest name is 'timestamp'" in said
    assert len(rc.verify(tmp_path / "out").newest_good) == 2
    assert_names_are_pinned(tmp_path / "out")


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_a_shipped_config_is_valid(file):
    config = configuring.build(runfile.read(str(file)), file.name)
    assert issubclass(config.algo_class, rc.AlgorithmMixin)


@pytest.mark.slow
@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_a_shipped_config_trains(cluster, file, tmp_path):
    iterations = 3 if "pbt" in yaml.safe_load(file.read_text()) else 1
    code, text = run("train", file, "--verbose", "--iterations", iterations, "--output", tmp_path)
    assert code == 0 and "check ok" in text, text
    assert run("verify", tmp_path)[0] == 0
    assert_names_are_pinned(tmp_path)


@pytest.mark.parametrize(
    "number, code, text",
    [
        (signal.SIGINT, 0, RARELY),
        (signal.SIGTERM, 143, RARELY),
        pytest.param(
            signal.SIGINT, 0, RARELY.replace("ners: 0", "ners: 1"), marks=pytest.mark.slow
        ),
        pytest.param(signal.SIGTERM, 143, TINY + PBT, marks=pytest.mark.slow),
        pytest.param(signal.SIGUSR1, 138, TINY + PBT, marks=pytest.mark.slow),
    ],
    ids=["Ctrl-C", "SIGTERM", "runner", "PBT-SIGTERM", "PBT-SIGUSR1"],
)
def test_a_signal_saves_and_nothing_else_is_printed(tmp_path, number, code, text):
    (tmp_path / "run.yaml").write_text(text)
    command = ["rllib-ckpt", "train", "run.yaml", "--iterations", "1000"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        first = process.stdout.readline()
        while (
            PBT in text and first and "iteration   2" not in first
        ):  # by then there is a checkpoint
            first = process.stdout.readline()
        process.send_signal(number)
        rest = process.stdout.read()
    assert process.returncode == code and (PBT in text or first.startswith("iteration   1")), (
        first + rest
    )
    assert "Stopped" in rest and "Traceback" not in rest and rc.verify(tmp_path / "runs/run").ok
    assert "Ray has ended" not in rest and not list(tmp_path.rglob(".rllib_ckpt.lock"))
