"""Replay buffers in segments: linked when unchanged, whole by themselves, and in bounded memory."""

import errno
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import ray
from ray import tune
from ray.rllib.algorithms.dqn import DQN
from ray.tune import Checkpoint

import rllib_ckpt as rc
from rllib_ckpt.rllib.components import buffer_lists, buffers
from rllib_ckpt.state import columns
from rllib_ckpt.storage import reader, segments
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.names import DRAFT
from rllib_ckpt.testing import assert_resumes_exactly
from rllib_ckpt.verification.buffers import judge
from rllib_ckpt.verification.report import Report
from tests.configs import STACKS, tiny

pytestmark = pytest.mark.parametrize("stack", STACKS)

CAPACITY = 240


class Wide(gym.Env):
    """Observations of 16 kB."""

    observation_space = gym.spaces.Box(0, 1, (4096,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, config=None):
        self.length, self.t = (config or {}).get("length", 6), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.random(4096, np.float32), {}

    def step(self, action):
        self.t += 1
        return self.np_random.random(4096, np.float32), 1.0, self.t == self.length, False, {}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that a buffer of a few megabytes is treated as a large one."""
    monkeypatch.setattr(buffer_lists, "_SMALLEST", 1 << 15)
    monkeypatch.setattr(buffer_lists, "_WORTH_A_FILE", 1)
    monkeypatch.setattr(buffers, "_SMALL", 1 << 20)


def wide(stack, capacity=CAPACITY, **settings):
    config = tiny("DQN", stack, store_buffer_in_checkpoints=True, **settings).environment(Wide)
    config.replay_buffer_config["capacity"] = capacity
    return config


def add_steps(algorithm, steps):
    for _ in range(steps // algorithm.config.get_rollout_fragment_length()):
        algorithm.local_replay_buffer.add(algorithm.env_runner.sample())


def full(build, config, **options):
    algorithm = build(config, 1, **options)
    add_steps(algorithm, CAPACITY + 24)
    return algorithm


def items_of(algorithm):
    buffer = algorithm.local_replay_buffer
    if hasattr(buffer, "episodes"):
        return buffer.episodes
    return buffer.replay_buffers["default_policy"]._storage


def observations(item):
    return item.observations.data if hasattr(item, "observations") else dict.get(item, "obs")


def assert_same_buffers(a, b):
    judge("buffer", a.local_replay_buffer, b.local_replay_buffer, report := Report(""))
    assert report.differences == [] and len(a.local_replay_buffer) > 0


def files_of(checkpoint):
    return sorted(Path(checkpoint).glob("local_replay_buffer/*"))


def linked_share(checkpoint):
    files = [file.stat() for file in files_of(checkpoint)]
    return sum(f.st_size for f in files if f.st_nlink > 1) / sum(f.st_size for f in files)


def rot(file):
    """As a failing disk does, it leaves the file's size and time."""
    before, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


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
def test_a_save_links_what_training_has_left_alone(build, stack, background, tmp_path):
    saved = full(build, wide(stack), background=background)
    saved.save(tmp_path / "first")
    saved.train()  # which adds, evicts, samples and changes priorities
    saved.save(tmp_path / "second")
    saved._ckpt.writer.wait()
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
from rllib_ckpt.rllib.components import buffer_lists
buffer_lists._SMALLEST = 1 << 15
ray.init(sys.argv[1])
algorithm = rc.load_algorithm(sys.argv[2])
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
    config = tiny("DQN", stack, "multi", store_buffer_in_checkpoints=True)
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
    live.local_replay_buffer = buffers.empty_like(live, "local_replay_buffer")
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


@pytest.mark.ray_version
def test_a_resume_from_segments_is_exact(cluster, stack):
    assert_resumes_exactly(rc.enable(wide(stack, 48), exact_resume=True), before=3)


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


@pytest.mark.parametrize("worth_a_file", [1, 1 << 30])
def test_a_background_save_equals_any_other(build, stack, worth_a_file, tmp_path, monkeypatch):
    monkeypatch.setattr(buffer_lists, "_WORTH_A_FILE", worth_a_file)
    (algorithm := build(wide(stack), 1, background=True)).save(tmp_path)
    algorithm._ckpt.writer.wait()
    assert rc.diff(tmp_path, algorithm) == [] and bool(files_of(tmp_path)) == (worth_a_file == 1)
