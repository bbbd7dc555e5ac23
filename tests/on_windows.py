"""What `test_other_systems.py` runs in a process that imitates Windows. Each case gets a folder."""

import concurrent.futures
import contextlib
import importlib
import logging.handlers
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import yaml
from click.testing import CliRunner

import rllib_ckpt as rc
from rllib_ckpt import interrupts
from rllib_ckpt.cli import main
from rllib_ckpt.rllib.buffers import buffer_restoring
from rllib_ckpt.rllib.stacks import in_learner
from rllib_ckpt.storage import commit, reader, remembered, unfinished
from rllib_ckpt.storage.location import locate
from tests import windows
from tests.buffers.filling import assert_same_buffers, wide
from tests.configs import acts_like, brief, same, weights_of
from tests.storage.test_mounts import STATE, assert_tidy, read, save


@contextlib.contextmanager
def built(config, **options):
    algorithm = rc.enable(config, **{"verify_every": 0, **options}).build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()
    assert not list(Path(tempfile.gettempdir()).glob("rllib_ckpt-locks/*"))


@contextlib.contextmanager
def another_process(block, folder):
    """It stays in a `with` block until it is killed, at the end of this one."""
    code = (
        "import sys, tests.windows; tests.windows.imitate()\n"
        "from rllib_ckpt.storage import commit, location, locks, reader\n"
        f"place = location.locate(sys.argv[1])\nwith {block}: print('in', flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, folder], **pipes) as other:
        try:
            assert other.stdout.readline()
            yield other
        finally:
            other.send_signal(signal.SIGTERM)


def imports(folder):
    for module in pkgutil.walk_packages(rc.__path__, "rllib_ckpt."):
        importlib.import_module(module.name)


def training(folder, stack, background):
    config = brief("PPO", stack, "box")
    with built(config, verify_every=1, background=background) as algorithm:
        for _ in range(2):
            check = algorithm.train()["checkpoint_check"]
            assert check["ok"] and check["complete"], check
            windows.flushed.clear()
            algorithm.save(folder)
        weights = weights_of(algorithm)
        assert rc.verify(folder).ok and not list(folder.glob(".*")) and STATE in windows.flushed
        assert rc.inspect(folder)["iteration"] == 2 and STATE in rc.load(folder)
        assert acts_like(rc.load_policy(folder), algorithm)
        algorithm.train()
        algorithm.restore(folder)
        assert same(weights_of(algorithm), weights)


def large_arrays(folder):
    """Which Linux writes around the cache, and reads through a mapping."""
    config = brief().rl_module(model_config={"fcnet_hiddens": [1500, 1500]})
    with built(config) as algorithm:
        algorithm.save(folder)
        weights = weights_of(algorithm)
        algorithm.train()
        algorithm.restore(folder)
        assert same(weights_of(algorithm), weights)
        assert in_learner.identity(None, str(folder))  # else a Learner's files travel as bytes


def replay_buffer(folder, stack):
    with built(wide(stack)) as saved, built(wide(stack)) as live:
        for _ in range(2):
            saved.train()
            saved.save(folder)
        assert list(folder.glob("*/segment-*"))
        live.train()
        with mock.patch.object(buffer_restoring, "_SMALL", 0):
            live.restore(folder)
        assert_same_buffers(saved, live)
        assert rc.verify(folder).ok and not list(folder.glob(".*"))


def env_trial(folder):
    logging.getLogger("rllib_ckpt").addHandler(log := logging.handlers.BufferingHandler(100))
    with built(brief(), verify_every=1, exact_resume=True) as algorithm:
        first, _ = algorithm.train()["checkpoint_check"], algorithm.train()
        assert first["ok"] and not first["complete"]
    assert sum("cannot copy a process" in record.getMessage() for record in log.buffer) == 1


def a_run(folder):
    run = rc.Run(folder, every=1, keep=2)
    with built(brief(), background=True) as algorithm:
        with another_process("locks.on_run(place)", folder) as other:
            for _ in range(2):
                with pytest.raises(rc.CheckpointError, match=f"Another job .*process {other.pid}"):
                    run.resume(algorithm)
        assert len(list(run.train(algorithm, 3))) == 3
        weights = weights_of(algorithm)
    with built(brief()) as algorithm:
        assert run.resume(algorithm) and same(weights_of(algorithm), weights)
        with pytest.raises(SystemExit, match=str(128 + windows.SIGBREAK)):
            for _ in rc.Run(folder, every=100, keep=2).train(algorithm, 9):
                signal.raise_signal(signal.SIGBREAK)
    names = [".rllib_ckpt.run", "checkpoint_000003", "checkpoint_000004"]
    assert sorted(os.listdir(folder))[:-2] == names and len(run.history) == 4


def signals(folder):
    arrived = []
    before = signal.signal(signal.SIGBREAK, lambda *_: arrived.append(True))
    with interrupts.held():
        signal.raise_signal(signal.SIGBREAK)
        assert not arrived
    assert arrived.pop()
    with built(brief()) as algorithm:
        for _ in rc.Run(folder).train(algorithm, 9):
            signal.raise_signal(signal.SIGBREAK)
            break
        time.sleep(0.5)
    assert arrived
    signal.signal(signal.SIGBREAK, before)


def commands(folder):
    def run(*args):
        result = CliRunner("cp1252").invoke(main, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == 0, result.output

    sizes = {"train_batch_size_per_learner": 16, "minibatch_size": 8, "num_epochs": 1}
    config = {"num_env_runners": 0, "model_config": {"fcnet_hiddens": [8]}, **sizes}
    text = yaml.dump({"algorithm": "PPO", "env": "CartPole-v1", "config": config})
    (file := folder / "ppo.yaml").write_text(f"# \u8dd1\n{text}", "utf-8")
    (empty := folder / "plain").mkdir()
    out = folder / "\u8dd1"
    run("train", file, "--output", out, "--iterations", 1, "--verbose")
    run("train", file, "--output", out, "--iterations", 2, "--verbose", "--resume")
    for command in ("list", "inspect", "verify"):
        run(command, out)
    run("diff", out, out / "checkpoint_000002")
    run("evaluate", out, "--episodes", 1)
    for target in (empty, folder / "weights.safetensors"):
        run("export", out, target)
    assert (empty / STATE).exists()


def drafts(folder):
    with another_process("commit.replacing(place)", folder):
        theirs = os.listdir(folder)
        save(folder, "old")
        assert_tidy(folder, "old", *theirs)
        with commit.replacing(locate(folder), at_once=True) as ours:
            save(folder, "new")
            assert theirs and os.path.isdir(ours.folder)
    save(folder, "newer")
    assert_tidy(folder, "newer")


def readers(folder):
    save(checkpoint := folder / "checkpoint_000001", "old")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        with another_process("reader.opened(place)", checkpoint):
            assert_tidy(checkpoint, "old")
            unfinished.delete(locate(checkpoint))
            saving = pool.submit(save, checkpoint, "new")
            assert not concurrent.futures.wait([saving], 0.3).done and read(checkpoint) == "old"
        saving.result(10)
    assert_tidy(checkpoint, "new")


def open_files(folder):
    """A viewer has a file of the checkpoint open, and a virus scanner one of the draft."""
    save(folder, "old")
    with open(folder / STATE, "rb"):
        save(folder, "new")
    assert_tidy(folder, "new")
    with contextlib.ExitStack() as scanner:
        with commit.replacing(locate(folder)) as draft:
            with draft.open(STATE) as stream:
                stream.write(b"scanned")
            scanner.enter_context(open(f"{draft.folder}/{STATE}", "rb"))
        assert (folder / STATE).read_bytes() == b"scanned" and reader.is_whole(locate(folder))
    save(folder, "newer")
    assert_tidy(folder, "newer")


def edits(folder):
    """Windows has no time of change that a writer cannot set back."""
    save(folder, "old")
    with remembered.remembering(), mock.patch.object(remembered, "os") as its_os:
        its_os.stat.return_value = os.stat(folder / STATE)
        assert read(folder) == "old"
        (folder / STATE).write_bytes((folder / STATE).read_bytes().replace(b"old", b"odd"))
        with pytest.raises(rc.CheckpointError, match="checksum"):
            rc.load(folder)
