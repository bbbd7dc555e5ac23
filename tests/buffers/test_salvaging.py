"""A run whose checkpoints share a damaged segment goes on without it."""

import errno
import os
import re

import pytest

import rllib_ckpt as rc
from rllib_ckpt.storage.location import Location
from tests.buffers.filling import (
    CAPACITY,
    add_steps,
    files_of,
    full,
    items_of,
    observations,
    rot,
    wide,
)
from tests.configs import STACKS, same, weights_of
from tests.runs.test_run import flip


def seen(algorithm):
    return {row.tobytes() for item in items_of(algorithm) for row in observations(item)}


def shared_segment(run):
    return next(file for file in files_of(run.latest) if file.stat().st_nlink == 2)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_it_resumes_with_all_else_and_says_what_is_lost(build, stack, tmp_path, said):
    run = rc.Run(tmp_path, every=1, keep=2)
    list(run.train(saved := full(build, wide(stack)), 3))
    rot(shared_segment(run))
    run.resume(resumed := build(wide(stack)))
    assert resumed.iteration == 3
    (counts,) = re.findall(r"has lost (\d+) of its (\d+) steps", " ".join(said()))
    lost, had = map(int, counts)
    assert had == len(saved.local_replay_buffer) and 0 < lost < had / 2
    assert len(resumed.local_replay_buffer) == had - lost and seen(resumed) < seen(saved)
    assert same(weights_of(resumed), weights_of(saved))
    list(run.train(resumed, 5))
    assert rc.verify(tmp_path).ok and not same(weights_of(resumed), weights_of(saved))


@pytest.mark.parametrize("damage", ["deleted", "unreadable", "all"])
def test_other_damage_to_segments(build, tmp_path, monkeypatch, damage):
    run = rc.Run(tmp_path, every=1)
    list(run.train(full(build, wide("new")), 3))
    bad, stock = shared_segment(run).stat().st_ino, Location.open

    def bad_block(file):
        if os.stat(file.path).st_ino == bad:
            raise OSError(errno.EIO, "Input/output error")
        return stock(file)

    if damage == "unreadable":
        monkeypatch.setattr(Location, "open", bad_block)
    for file in tmp_path.glob("*/local_replay_buffer/*"):
        if damage == "all" or (damage == "deleted" and file.stat().st_ino == bad):
            file.unlink()
    flip(tmp_path / "checkpoint_000003")
    run.resume(resumed := build(wide("new")))
    assert resumed.iteration == 2
    assert bool(len(resumed.local_replay_buffer)) == (damage != "all")
    resumed.train()


def test_a_whole_best_from_long_ago_is_no_reason_to_go_back(build, tmp_path):
    run = rc.Run(tmp_path, every=1, keep=2, best="training_iteration", mode="min")
    list(run.train(saved := full(build, wide("new")), 2))
    add_steps(saved, CAPACITY)
    list(run.train(saved, 4))
    rot(shared_segment(run))
    run.resume(resumed := build(wide("new")))
    assert resumed.iteration == 4 and rc.verify(run.best).ok


def test_in_a_bucket(build, s3):
    fs, uri = s3
    run = rc.Run(uri("salvaged"))
    list(run.train(saved := full(build, wide("old")), 2))
    folder = Location(fs, "bucket/salvaged/checkpoint_000002/local_replay_buffer")
    first, second, *_ = folder.files()
    fs.delete_file((folder / first).path)
    (folder / second).write(b"short")
    assert run.resume(resumed := build(wide("old"))) and set() < seen(resumed) < seen(saved)
