"""A save links the segments that have not changed, and each checkpoint is whole by itself."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray import tune
from ray.tune import Checkpoint

import rllib_ckpt as rc
from tests.buffers.filling import (
    CAPACITY,
    add_steps,
    assert_same_buffers,
    files_of,
    full,
    items_of,
    linked_share,
    observations,
    rot,
    wide,
)
from tests.configs import STACKS, tiny

pytestmark = pytest.mark.parametrize("stack", STACKS)


@pytest.mark.parametrize("background", [False, True])
def test_a_save_links_what_training_has_left_alone(build, stack, background, tmp_path):
    saved = full(build, wide(stack), background=background)
    saved.save(tmp_path / "first")
    saved.train()  # which adds, evicts, samples and changes priorities
    saved.save(tmp_path / "second")
    assert rc.verify(tmp_path / "second").ok  # which waits for a background save
    assert 0.75 < linked_share(tmp_path / "second") < 1
    shutil.rmtree(tmp_path / "first")
    (tmp_path / "second").rename(tmp_path / "moved")
    (restored := build(wide(stack))).restore(tmp_path / "moved")
    assert_same_buffers(saved, restored)


def test_a_save_over_the_last_one_keeps_its_segments_and_no_stale_one(build, stack, tmp_path):
    saved = full(build, wide(stack))
    saved.save(tmp_path)
    before = {file.stat().st_ino for file in files_of(tmp_path)}
    saved.train()
    saved.save(tmp_path)
    kept = [file for file in files_of(tmp_path) if file.stat().st_ino in before]
    assert 0.7 * len(before) < len(kept) < len(before)
    listed = rc.load(tmp_path / "rllib_ckpt.json")["files"]
    assert all(str(file.relative_to(tmp_path)) in listed for file in files_of(tmp_path))
    assert rc.verify(tmp_path).ok


def test_data_that_was_edited_in_place_is_written_anew(build, stack, tmp_path):
    saved = full(build, wide(stack))
    saved.save(tmp_path / "first")
    observations(items_of(saved)[20])[0][7] = 0.5
    saved.save(tmp_path / "second")
    assert sum(file.stat().st_nlink == 1 for file in files_of(tmp_path / "second")) == 1
    (restored := build(wide(stack))).restore(tmp_path / "second")
    assert observations(items_of(restored)[20])[0][7] == 0.5
    (difference,) = rc.diff(tmp_path / "first", tmp_path / "second")
    assert difference.found == 0.5 and "segment-" not in difference.path


RESUMED = """
import sys, ray, rllib_ckpt as rc
from rllib_ckpt.rllib.buffers import buffer_saving
buffer_saving._SMALLEST = 1 << 15
ray.init(sys.argv[1])
algorithm = rc.load_algorithm(sys.argv[2], trusted=True)
import atexit
atexit.register(algorithm.save, sys.argv[3])
"""


@pytest.mark.slow
def test_another_process_links_what_it_has_restored_also_at_its_exit(build, stack, tmp_path):
    full(build, wide(stack)).save(tmp_path / "first")
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-c", RESUMED, address, tmp_path / "first", tmp_path / "second"]
    subprocess.run(command, check=True)
    assert linked_share(tmp_path / "second") == 1


def test_a_restored_multi_agent_buffer_is_linked(build, stack, tmp_path):
    config = tiny("DQN", stack, "multi")
    (saved := build(config, 3)).save(tmp_path / "first")
    (restored := build(config)).restore(tmp_path / "first")
    restored.save(tmp_path / "second")
    assert linked_share(tmp_path / "second") == 1
    assert_same_buffers(saved, restored)


def test_a_segment_that_has_gone_bad_is_not_linked(build, stack, tmp_path, said):
    saved = full(build, wide(stack))
    for name in ("a", "b"):
        saved.save(tmp_path / name)
    rot(bad := files_of(tmp_path / "b")[3])
    saved.save(tmp_path / "c")
    assert len(said()) == 1 and f"{bad} is damaged" in said()[0]
    assert 0.9 < linked_share(tmp_path / "c") < 1
    (restored := build(wide(stack))).restore(tmp_path / "c")
    assert_same_buffers(saved, restored)
    whole = rc.verify(tmp_path)
    assert {Path(each.subject).name for each in whole.checkpoints if not each.ok} == {"a", "b"}


def test_verify_names_the_checkpoints_that_share_damage(build, stack, tmp_path):
    saved = full(build, wide(stack))
    for name in ("run/a", "run/b", "run/c", "elsewhere"):
        saved.save(tmp_path / name)
    shutil.copytree(tmp_path / "run/a", tmp_path / "run/copy")
    rot(files_of(tmp_path / "run/b")[0])
    report = rc.verify(tmp_path / "run/b")
    assert report.shares_damage == [str(tmp_path / "run/a"), str(tmp_path / "run/c")]
    assert str(tmp_path / "run/c") in str(report) and "1 more hard link" in str(report)
    assert rc.verify(tmp_path / "run/copy").ok


def test_a_run_links_prunes_and_falls_back_from_a_damaged_segment(build, stack, tmp_path):
    saved, run = full(build, wide(stack)), rc.Run(tmp_path, every=1, keep=2)
    list(run.train(saved, 4))
    assert len(run.checkpoints) == 2 and linked_share(run.latest) > 0.75
    rot(next(file for file in files_of(run.latest) if file.stat().st_nlink == 1))
    assert run.resume(resumed := build(wide(stack))) and resumed.iteration == 3


def test_copying_one_checkpoint_over_another_hurts_no_third(build, stack, tmp_path):
    saved = full(build, wide(stack))
    for name in ("third", "a", "b"):
        saved.save(tmp_path / name)
    add_steps(saved, CAPACITY // 2)
    saved.save(tmp_path / "c")
    Checkpoint.from_directory(tmp_path / "c").to_directory(tmp_path / "b")
    shutil.copytree(tmp_path / "c", tmp_path / "a", dirs_exist_ok=True)
    assert [each.ok for each in rc.verify(tmp_path).checkpoints] == [True] * 4


def test_a_symbolic_link_is_not_taken_for_the_segment(build, stack, tmp_path):
    (saved := full(build, wide(stack))).save(tmp_path / "first")
    (file := files_of(tmp_path / "first")[0]).rename(tmp_path / "blob")
    file.symlink_to(tmp_path / "blob")
    saved.save(tmp_path / "second")
    (tmp_path / "blob").unlink()
    assert rc.verify(tmp_path / "second").ok


def test_without_links_it_is_written_in_full(build, stack, tmp_path, s3, monkeypatch, said):
    def refuse(*args):
        raise OSError(errno.EXDEV, "another device")

    (saved := full(build, wide(stack))).save(tmp_path / "first")
    saved.save(uri := s3[1](f"segments-{stack}"))
    monkeypatch.setattr(os, "link", refuse)
    saved.save(tmp_path / "second")
    assert linked_share(tmp_path / "second") == 0 and said() == []
    restored = build(wide(stack))
    for place in (tmp_path / "second", uri):
        restored.restore(place)
        assert_same_buffers(saved, restored)
        restored.train()


def test_links_are_flushed_unless_this_run_has_flushed_them(build, stack, tmp_path, monkeypatch):
    def flushed_by_save(name):
        flushed.clear()
        algorithm.save(tmp_path / name)
        return [file.stat().st_ino in flushed for file in files_of(tmp_path / name)]

    algorithm, flushed = full(build, wide(stack)), set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))
    assert all(flushed_by_save("a")) and not any(flushed_by_save("b"))
    algorithm.restore(shutil.copytree(tmp_path / "b", tmp_path / "copy"))
    assert all(flushed_by_save("c")) and linked_share(tmp_path / "c") == 1


@pytest.mark.slow
def test_tune_stores_every_segment_in_full(build, stack, tmp_path):
    config = rc.enable(wide(stack))
    every = tune.CheckpointConfig(checkpoint_frequency=1)
    run = tune.RunConfig(
        storage_path=tmp_path, stop={"training_iteration": 2}, checkpoint_config=every
    )
    (result,) = tune.Tuner(config.algo_class, param_space=config, run_config=run).fit()
    assert result.error is None and linked_share(result.checkpoint.path) == 0
    (restored := build(wide(stack))).restore(result.checkpoint)
    assert len(restored.local_replay_buffer) == 48
