"""Paths as people give them, object stores, and saves in the background."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
from ray.rllib.algorithms.algorithm import Algorithm

import rllib_ckpt as rc
from rllib_ckpt.storage import reader, upload
from rllib_ckpt.storage.location import locate
from tests.configs import STACKS, acts_like, brief, runner_weights, same, tiny, weights_of


@pytest.fixture(scope="module", params=STACKS)
def algorithm(cluster, request):
    yield (built := rc.enable(brief("PPO", request.param, "box"), verify_every=0).build_algo())
    built.stop()


def assert_rolls_back(algorithm, save, restore):
    saved, weights, acting = save(), weights_of(algorithm), runner_weights(algorithm.env_runner)
    algorithm.train()
    restore(saved)
    assert same(weights_of(algorithm), weights)
    assert same(runner_weights(algorithm.env_runner), acting)


@pytest.mark.parametrize(
    "path", ["a/b", Path("a/b"), "./a/b/", "~/a/b", "é t é/100% [new]", ".", "file://{}/a%20b"]
)
def test_local_paths(algorithm, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = path.format(tmp_path) if isinstance(path, str) else path
    assert_rolls_back(algorithm, lambda: algorithm.save(path), lambda _: algorithm.restore(path))
    assert_rolls_back(algorithm, lambda: algorithm.save_to_path(path), algorithm.restore_from_path)
    assert len(list(tmp_path.rglob("rllib_ckpt.json"))) == 1 and not (tmp_path / "~").exists()


@pytest.mark.ray_version
def test_a_moved_folder_a_file_in_it_and_what_save_returns(algorithm, tmp_path):
    def restore_moved(_):
        algorithm.restore((tmp_path / "a").rename(tmp_path / "b") / "algorithm_state.pkl")

    assert_rolls_back(algorithm, lambda: algorithm.save(tmp_path / "a"), algorithm.restore)
    assert_rolls_back(algorithm, lambda: algorithm.save(tmp_path / "a"), restore_moved)
    with pytest.raises(rc.CheckpointError, match="does not exist"):
        algorithm.restore(tmp_path / "a")


def test_s3(algorithm, s3):
    fs, uri = s3
    assert_rolls_back(algorithm, lambda: algorithm.save(uri("one")), algorithm.restore)
    assert_rolls_back(
        algorithm, lambda: algorithm.save_to_path(uri("one")), algorithm.restore_from_path
    )
    assert_rolls_back(
        algorithm,
        lambda: algorithm.save_to_path("bucket/two", filesystem=fs),
        lambda path: algorithm.restore_from_path(path, filesystem=fs),
    )
    for cls in (rc.PPO, Algorithm) if algorithm.learner_group is not None else (rc.PPO,):
        rebuilt = cls.from_checkpoint(uri("two"))
        assert same(weights_of(rebuilt), weights_of(algorithm))
        rebuilt.stop()
    assert rc.verify(uri("two")).ok and acts_like(rc.load_policy(uri("two")), algorithm)


@pytest.mark.parametrize("uploads", [1, 3])
def test_a_killed_first_upload_is_recognised(algorithm, s3, uploads, monkeypatch):
    path, done = s3[1](f"partial{uploads}-{id(algorithm)}"), []

    def copy_some(source, target, size, copy=upload.copy_file):
        if len(done) >= uploads:
            raise KeyboardInterrupt
        done.append(target)
        copy(source, target, size)

    monkeypatch.setattr(upload, "copy_file", copy_some)
    with pytest.raises(KeyboardInterrupt):
        algorithm.save(path)
    with pytest.raises(rc.CheckpointError, match="damaged or incomplete"):
        algorithm.restore(path)


@pytest.mark.parametrize("stack", STACKS)
def test_a_background_save_holds_the_moment_of_the_call(build, stack, tmp_path):
    algorithm = build(tiny("DQN", stack, store_buffer_in_checkpoints=True), 1, background=True)
    weights = weights_of(algorithm)
    with reader.locked(locate(tmp_path)):  # a reader, for whom the writer has to wait
        algorithm.save(tmp_path)
        algorithm.train()
        assert not list(tmp_path.iterdir())
    algorithm.restore(tmp_path)
    assert same(weights_of(algorithm), weights) and len(algorithm.local_replay_buffer) == 24


@pytest.mark.parametrize("call", ["save", "restore", "stop"])
def test_a_failed_background_save_is_raised_once(build, call, tmp_path):
    algorithm = build(brief(), 1, background=True)
    algorithm.save(good := tmp_path / "good")
    (tmp_path / "bad" / "algorithm_state.pkl" / "in the way").mkdir(parents=True)
    algorithm.save(tmp_path / "bad")
    with pytest.raises(rc.CheckpointError, match="background save failed"):
        algorithm.stop() if call == "stop" else getattr(algorithm, call)(good)
    assert not any(thread.name.startswith("rllib_ckpt") for thread in threading.enumerate())
    algorithm.stop()


@pytest.mark.slow
def test_exit_waits_for_a_background_save(tmp_path):
    code = f"""
import threading, rllib_ckpt as rc
from rllib_ckpt.storage import location, reader
from tests.configs import tiny
algorithm = rc.enable(tiny(), background=True).build_algo()
(lock := reader.locked(location.locate({str(tmp_path)!r}))).__enter__()
algorithm.save({str(tmp_path)!r})
timer = threading.Timer(2, lock.__exit__, (None, None, None))
timer.daemon = True
timer.start()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert rc.verify(tmp_path).ok
