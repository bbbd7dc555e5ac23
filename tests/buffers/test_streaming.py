"""A replay buffer goes to its segments and back whole, and in bounded memory."""

import os
import pickle
import shutil
import tracemalloc
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.algorithms.dqn import DQN

import rllib_ckpt as rc
from rllib_ckpt.rllib.buffers import buffer_saving
from rllib_ckpt.state import columns
from rllib_ckpt.storage import reader, segments
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.names import DRAFT
from rllib_ckpt.testing import assert_resumes_exactly
from tests.buffers.filling import (
    CAPACITY,
    Wide,
    add_steps,
    assert_same_buffers,
    files_of,
    full,
    items_of,
    observations,
    rot,
    wide,
)
from tests.configs import STACKS, tiny

pytestmark = pytest.mark.parametrize("stack", STACKS)


def peak_of(job):
    """Of the memory that the job allocates through Python or numpy."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    before = tracemalloc.get_traced_memory()[0]
    try:
        job()
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()


def size_of(checkpoint):
    return sum(file.stat().st_size for file in files_of(checkpoint))


@pytest.mark.parametrize("background", [False, True])
def test_memory_is_bounded(build, stack, background, tmp_path):
    tracemalloc.start()  # so that freeing the buffer counts
    try:
        algorithm = build(wide(stack, 4 * CAPACITY), 1, background=background)
        add_steps(algorithm, 4 * CAPACITY)
        saving = peak_of(lambda: (algorithm.save(tmp_path), algorithm._ckpt.writer.wait()))
        over_itself = peak_of(lambda: algorithm.restore(tmp_path))
    finally:
        tracemalloc.stop()
    fresh = build(wide(stack, 4 * CAPACITY))
    into_empty = peak_of(lambda: fresh.restore(tmp_path))
    size = size_of(tmp_path)
    assert max(saving, over_itself, into_empty - size) < 0.3 * size
    assert_same_buffers(algorithm, fresh)


def test_one_endless_episode_is_not_copied(build, stack, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "_LARGEST_COPY", 1 << 20)
    monkeypatch.setattr(segments, "_LARGEST_COPY", 1 << 20)
    config = wide(stack, 2 * CAPACITY, env_config={"length": -1}, episodes_to_numpy=False)
    add_steps(saved := build(config), 2 * CAPACITY)
    saving = peak_of(lambda: saved.save(tmp_path))
    fresh = build(config)
    restoring = peak_of(lambda: fresh.restore(tmp_path))
    assert max(saving, restoring - size_of(tmp_path)) < 0.4 * size_of(tmp_path)
    assert_same_buffers(saved, fresh)


@pytest.mark.parametrize("fault", ["rot", "missing", "probe"])
def test_a_failed_restore_leaves_a_full_buffer_as_it_was(build, stack, fault, tmp_path):
    config = wide(stack)
    full(build, config).save(tmp_path)
    if fault == "rot":
        rot(files_of(tmp_path)[-1])
    elif fault == "missing":
        files_of(tmp_path)[-1].unlink()
    elif stack == "new":
        config.rl_module(model_config={**config.model_config, "fcnet_activation": "relu"})
    else:
        config.training(model={"fcnet_activation": "relu"})
    live = full(build, config)
    before = list(items_of(live))
    with pytest.raises(rc.CheckpointError, match="other outputs" if fault == "probe" else "segm"):
        live.restore(tmp_path)
    assert [id(item) for item in items_of(live)] == [id(item) for item in before]


class FromTemporaryCopy(DQN):
    def load_checkpoint(self, folder):
        super().load_checkpoint(shutil.copytree(folder, copy := f"{folder}-copy"))
        shutil.rmtree(copy)


def test_the_folder_may_be_gone_before_the_restore_ends(build, stack, tmp_path):
    (saved := full(build, wide(stack))).save(tmp_path / "saved")
    config = wide(stack)
    config.algo_class = FromTemporaryCopy
    (live := full(build, config)).train()
    live.restore(tmp_path / "saved")
    assert_same_buffers(saved, live)


class Keeping(DQN):
    def __setstate__(self, state):
        self.kept = lambda: super(Keeping, self).__setstate__(state)
        self.kept()

    def set_state(self, state):
        self.kept = lambda: super(Keeping, self).set_state(state)
        self.kept()


def test_a_state_that_the_user_has_kept_needs_no_folder(build, stack, tmp_path):
    (saved := full(build, wide(stack))).save(tmp_path / "saved")
    config = wide(stack)
    config.algo_class = Keeping
    (live := build(config)).restore(tmp_path / "saved")
    shutil.rmtree(tmp_path / "saved")
    live.local_replay_buffer = buffer_saving.empty_like(live, "local_replay_buffer")
    live.kept()
    assert_same_buffers(saved, live)


def test_a_smaller_buffer_takes_the_newest_data(build, stack, tmp_path):
    (saved := full(build, wide(stack))).save(tmp_path)
    (smaller := build(wide(stack, 60))).restore(tmp_path)
    assert 54 <= len(smaller.local_replay_buffer) <= 60
    buffer = saved.local_replay_buffer
    newest = -1 if stack == "new" else buffer.replay_buffers["default_policy"]._next_idx - 1
    wanted = observations(items_of(saved)[newest])
    assert any(np.array_equal(observations(item), wanted) for item in items_of(smaller))


def test_a_background_save_does_not_wait_for_a_reader(build, stack, tmp_path):
    algorithm = full(build, wide(stack), background=True)
    os.mkdir(litter := tmp_path / f"{DRAFT}-of-a-killed-save")
    with reader.locked(locate(tmp_path)):
        algorithm.save(tmp_path)
        then = [observations(item).copy() for item in items_of(algorithm)]
        algorithm.train()
    algorithm.restore(tmp_path)
    np.testing.assert_equal([observations(item) for item in items_of(algorithm)], then)
    assert not litter.exists()


class Tangled(gym.Wrapper):
    """Every info holds one value that contains itself."""

    def __init__(self, config=None):
        super().__init__(Wide())
        self.tree = defaultdict(list)
        self.tree["children"].append({"parent": self.tree})

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"tree": self.tree}


def test_infos_may_refer_to_themselves(build, stack, tmp_path):
    config = wide(stack).environment(Tangled)
    add_steps(saved := build(config), 24)
    saved.save(tmp_path)
    (restored := build(config)).restore(tmp_path)
    item = items_of(restored)[3]
    tree = (item.get_infos(-1) if stack == "new" else item["infos"][0])["tree"]
    parent = tree["children"][0]["parent"]
    assert parent["children"][0]["parent"] is parent and files_of(tmp_path)


class WithOwnFile(DQN):
    def save_checkpoint(self, folder):
        super().save_checkpoint(folder)
        Path(folder, "local_replay_buffer.pkl").write_bytes(pickle.dumps(np.ones(1000)))

    def load_checkpoint(self, folder):
        super().load_checkpoint(folder)
        self.found = pickle.loads(Path(folder, "local_replay_buffer.pkl").read_bytes())


def test_a_users_file_with_the_name_of_ours_is_checked_and_downloaded(build, stack, tmp_path, s3):
    config = tiny("DQN", stack)
    config.algo_class = WithOwnFile
    (algorithm := build(config)).save(uri := s3[1](f"own-file-{stack}"))
    algorithm.restore(uri)
    assert algorithm.found.sum() == 1000
    algorithm.save(tmp_path)
    rot(tmp_path / "local_replay_buffer.pkl")
    with pytest.raises(rc.CheckpointError, match=r"local_replay_buffer\.pkl: expected checksum"):
        algorithm.restore(tmp_path)


@pytest.mark.ray_version
def test_a_resume_from_segments_is_exact(cluster, stack):
    assert_resumes_exactly(rc.enable(wide(stack, 48), exact_resume=True), before=3)


@pytest.mark.parametrize("worth_a_file", [1, 1 << 30])
def test_a_background_save_equals_any_other(build, stack, worth_a_file, tmp_path, monkeypatch):
    monkeypatch.setattr(buffer_saving, "_WORTH_A_FILE", worth_a_file)
    (algorithm := build(wide(stack), 1, background=True)).save(tmp_path)
    assert rc.diff(tmp_path, algorithm) == [] and bool(files_of(tmp_path)) == (worth_a_file == 1)
