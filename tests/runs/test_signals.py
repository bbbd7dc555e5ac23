"""`Run` under SIGTERM, SIGUSR1, Ctrl-C and SIGKILL."""

import contextlib
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import psutil
import pytest
import ray
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from tests.cli.test_train import TINY
from tests.configs import STACKS, brief, same, weights_of
from tests.runs import job
from tests.runs.test_line import assert_history
from tests.runs.test_run import others
from tests.startup import fork_server

slow = pytest.mark.slow


def handlers():
    return [signal.getsignal(number) for number in (SIGINT, SIGTERM, SIGUSR1)]


def signalling(*numbers, iteration=3):
    """A config whose iteration sends those signals while it samples."""

    class Signals(RLlibCallback):
        samples = 0

        def on_sample_end(self, **kwargs):
            self.samples += 1
            for number in numbers * (self.samples == iteration):
                signal.raise_signal(number)

    return brief().callbacks(Signals)


@pytest.mark.ray_version
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("number", [SIGTERM, SIGUSR1, SIGINT])
def test_a_signal_ends_the_iteration_and_saves(build, tmp_path, said, number, background):
    algorithm, run = build(signalling(number), background=background), rc.Run(tmp_path, every=2)
    before, seen = handlers(), []
    with pytest.raises(KeyboardInterrupt if number == SIGINT else SystemExit) as caught:
        seen.extend(result["training_iteration"] for result in run.train(algorithm, 9))
    assert number == SIGINT or caught.value.code == 128 + number
    assert seen == [1, 2, 3] and rc.verify(tmp_path / "checkpoint_000003").ok
    assert f"Stopped at iteration 3. Saved to {run.latest}" in said() and handlers() == before


def test_a_second_signal_exits_at_once(build, tmp_path):
    algorithm, run = build(signalling(SIGTERM, SIGTERM)), rc.Run(tmp_path, every=2, keep=1)
    before = handlers()
    with pytest.raises(SystemExit, match="143"):
        list(run.train(algorithm, 9))
    assert algorithm.iteration == 2 and handlers() == before
    assert run.checkpoints == [tmp_path / "checkpoint_000002"]


def test_a_second_signal_does_not_wait_for_a_save(build, tmp_path, monkeypatch):
    algorithm, run = build(signalling(SIGTERM)), rc.Run(tmp_path, every=2, keep=1)
    with pytest.raises(SystemExit, match="138"):
        for _ in run.train(algorithm, 9):
            if algorithm.iteration == 3:
                name = "rllib_ckpt.storage.commit.make_pending"
                monkeypatch.setattr(name, lambda *_: signal.raise_signal(SIGUSR1) or pytest.fail())
    assert run.checkpoints == [tmp_path / "checkpoint_000002"] and rc.verify(tmp_path).ok


def test_a_break_does_not_swallow_a_signal(build, tmp_path):
    algorithm = build(signalling(SIGINT, iteration=1))
    with pytest.raises(KeyboardInterrupt):
        for _ in rc.Run(tmp_path).train(algorithm, 9):
            break
        time.sleep(30)
    assert rc.Run(tmp_path).latest.name == "checkpoint_000001"


def test_the_handlers_are_put_back_after_a_break_and_in_a_fork(build, tmp_path):
    algorithm, before = build(brief()), handlers()
    for _ in rc.Run(tmp_path).train(algorithm, 9):
        fork = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(handlers() != before)
        )
        fork.start()
        fork.join()
        assert fork.exitcode == 0 and handlers() != before
        break
    assert handlers() == before


@pytest.mark.ray_version
@pytest.mark.parametrize(
    "stack, exact", [("new", False), ("new", True), pytest.param("old", False, marks=slow)]
)
def test_a_signal_that_has_ended_the_runners(build, tmp_path, said, stack, exact):
    algorithm = build(brief("PPO", stack, num_env_runners=1), exact_resume=exact)
    run = rc.Run(tmp_path, every=2)
    with pytest.raises(SystemExit, match="143"):
        for _ in run.train(algorithm, 9):
            if algorithm.iteration == 3:
                ray.kill(algorithm.env_runner_group._worker_manager.actors()[1])
                time.sleep(0.5)  # the kill is asynchronous
                signal.raise_signal(SIGTERM)
    assert run.latest.name == f"checkpoint_00000{2 if exact else 3}" and rc.verify(tmp_path).ok
    assert str(run.latest) in said()[-1]
    assert ("which is not saved" if exact else "are left out") in said()[-1]
    run.resume(resumed := build(brief("PPO", stack, num_env_runners=1)))
    assert resumed.train()["training_iteration"] == (3 if exact else 4)


def launch(address, *arguments):
    """On a "local" Ray, all of whose processes are the job's own."""
    command = [sys.executable, "-m", "tests.runs.job", json.dumps([address, *arguments])]
    env = {k: v for k, v in os.environ.items() if (k, address) != (fork_server.ADDRESS, "local")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen(command, env=env, **pipes)


def trained_in(output):
    return [int(each) for each in re.findall(r"^iteration (\d+)$", output, re.MULTILINE)]


@slow
@pytest.mark.parametrize("stack", STACKS)
def test_a_job_that_is_killed_again_and_again_ends_as_an_uninterrupted_one(build, stack, tmp_path):
    lot, address = random.Random(stack), ray.get_runtime_context().gcs_address
    # About as many as two iterations have, with their saves and their pruning.
    moments = (
        {"train": 1200, "save": 600, "prune": 60}
        if stack == "new"
        else {"train": 1200, "save": 150, "prune": 16}
    )
    ways = (SIGTERM, False), (SIGKILL, False), (SIGKILL, False)
    kills = [(phase, *way) for phase in moments for way in ways]
    kills += [("train", SIGTERM, True), ("save", SIGTERM, True)]
    kills.sort(key=lambda kill: (kill[0] == "prune", lot.random()))  # once there is enough to prune
    cut_short, reached = set(), 0
    for phase, number, to_all in [*kills, (None, 0, False)]:
        kill = phase and (phase, lot.randrange(1, moments[phase]), number, to_all)
        process = launch("local" if to_all else address, str(tmp_path), {"stack": stack}, kill)
        output, _ = process.communicate()
        codes = [143, *[1] * to_all] if number == SIGTERM else [-number]  # 1 is from Ray
        assert process.returncode in codes, (kill, output)
        trained = trained_in(output)
        # The old stack saves in the background, so the save before may have been under way too.
        assert min(trained, default=reached) >= reached - (stack == "old"), (kill, output)
        reached = max(trained, default=reached)
        if any(tmp_path.glob(".rllib_ckpt.unfinished-*")):
            cut_short.add(phase)
        if rc.Run(tmp_path).latest:
            assert rc.verify(tmp_path).ok
    assert cut_short >= {"save", "prune"} and "Resumed from" in output

    straight = rc.Run(tmp_path / ".straight", every=2, best=job.RETURN)
    list(straight.train(uninterrupted := build(job.config_of(stack)), job.ITERATIONS))
    (restored := build(job.config_of(stack))).restore(tmp_path)
    assert restored.iteration == job.ITERATIONS
    assert same(weights_of(restored), weights_of(uninterrupted))
    run = rc.Run(tmp_path)
    assert list(map(steady, run.history)) == list(map(steady, straight.history))
    steps = "num_env_steps_sampled_lifetime"
    assert_history(tmp_path, steps, [row[steps] for row in straight.history])
    assert rc.inspect(run.best)["return"] >= rc.inspect(straight.best)["return"]
    kept = {".straight", run.best.name, *(path.name for path in run.checkpoints[-2:])}
    dropped_rows = ".rllib_ckpt.abandoned.jsonl"  # which is there if a kill has cost an iteration
    assert set(others(os.listdir(tmp_path))) - {dropped_rows} == kept


def steady(row):
    """Without what depends on the clock or the process."""
    names = r"training_iteration|.*(episode_(return|len)_\w+|loss|entropy|steps_sampled_lifetime)"
    return {name: value for name, value in row.items() if re.fullmatch(names, name)}


@slow
@pytest.mark.parametrize("number, runners", [(SIGTERM, 1), (SIGUSR1, 0), (SIGUSR1, 1)])
def test_a_signal_to_every_process_as_slurm_sends_it(tmp_path, number, runners):
    options = {"stack": "new", "runners": runners, "exact": False}
    process = launch("local", str(tmp_path), options, None, 1000)
    assert "iteration 4\n" in process.stdout
    family = [process, *process.children(recursive=True)]
    for each in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)
    try:
        output, _ = process.communicate(timeout=120)
    finally:
        for each in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    # With its raylet gone, Ray may end the process before `Stop` can, as on a busy machine.
    assert process.returncode in (128 + number, *[1] * runners), output
    said = [line for line in output.splitlines() if "Saved to" in line or "is unchanged" in line]
    assert said[-1].endswith(str(rc.Run(tmp_path).latest)) and rc.verify(tmp_path).ok, output
    assert rc.inspect(tmp_path)["iteration"] >= max(trained_in(output), default=4) - 1


@slow
def test_the_manuals_slurm_script_saves_and_asks_for_a_requeue(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "runs.md").read_text()
    (tmp_path / "job.sh").write_text(re.search(r"```sh\n(#!/bin/bash.*?)```", page, re.DOTALL)[1])
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "scontrol $*"')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (tmp_path / "ppo.yaml").write_text(TINY.replace("every: 1", "every: 1000\niterations: 1000"))
    command, pipes = ["bash", "job.sh"], {"stdout": subprocess.PIPE, "text": True}
    for start in ("Starting afresh", "Resumed from"):
        with subprocess.Popen(command, cwd=tmp_path, **pipes) as shell:
            assert shell.stdout.readline().startswith(start) and shell.stdout.readline()
            shell.send_signal(SIGUSR1)
            output = shell.stdout.read()
        assert shell.returncode == 138 and output.endswith("scontrol requeue 7\n"), output
    assert len(rc.Run(tmp_path / "runs" / "ppo").checkpoints) == 2
