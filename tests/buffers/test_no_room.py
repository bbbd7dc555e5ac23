"""A disk that has room for a checkpoint, and not for its replay buffer too."""

import errno
import os
import resource
import shutil
from pathlib import Path

import pytest
from ray import tune
from ray.train._internal import storage

import rllib_ckpt as rc
from rllib_ckpt.storage import files
from tests.buffers.filling import add_steps, assert_same_buffers, full, wide
from tests.configs import STACKS, same, stock_class, tiny, weights_of

NO_ROOM = "no room for the replay buffer"


def size_of(folder):
    found = {file.stat().st_ino: file.stat() for file in Path(folder).rglob("*") if file.is_file()}
    return sum(stat.st_size for stat in found.values())


@pytest.fixture
def leave_room(monkeypatch, tmp_path):
    """`leave_room(size)`: the test's folder can grow by so many bytes."""
    write = files.append

    def leave_room(size, code=errno.ENOSPC):
        limit = size_of(tmp_path) + size

        def limited(descriptor, offset, view, *rest):
            if size_of(tmp_path) + len(view) > limit:
                raise OSError(code, os.strerror(code))
            write(descriptor, offset, view, *rest)

        monkeypatch.setattr(files, "append", limited)

    return leave_room


def assert_holds_the_rest(path, saved, resumed):
    assert rc.verify(path).ok and not list(path.glob("*replay_buffer*")) + list(path.glob(".*"))
    resumed.restore(path)
    assert same(weights_of(resumed), weights_of(saved)) and len(resumed.local_replay_buffer) == 0


class WithNote(stock_class("DQN")):
    def save_checkpoint(self, folder):
        super().save_checkpoint(folder)
        Path(folder, "note.txt").write_text("mine")


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("way", ["plain", "background", "override", "run", "background run"])
@pytest.mark.parametrize("failing", ["buffer", "rest"])
def test_the_rest_is_saved(build, stack, way, failing, tmp_path, leave_room, said):
    config = wide(stack)
    config.algo_class = WithNote if way == "override" else config.algo_class
    algorithm = full(build, config, background="background" in way)
    algorithm.save(tmp_path / "older")
    assert rc.verify(tmp_path / "older").ok
    whole, buffer = size_of(tmp_path), size_of(tmp_path / "older" / "local_replay_buffer")
    assert buffer > 2 * (whole - buffer)
    add_steps(algorithm, 264)  # so that no segment can be linked
    leave_room(buffer * 2 // 3 if failing == "buffer" else (whole + buffer) // 2, errno.EDQUOT)
    if "run" in way:
        list(rc.Run(tmp_path / "new").train(algorithm, 2))
        (path,) = (tmp_path / "new").glob("checkpoint_*")
    else:
        algorithm.save(path := tmp_path / "new")
    assert_holds_the_rest(path, algorithm, build(config))
    assert NO_ROOM in str(said()) and rc.verify(tmp_path / "older").ok
    assert (path / "note.txt").exists() == (way == "override")


@pytest.mark.parametrize("background", [False, True])
def test_a_save_in_place(build, background, tmp_path, leave_room):
    (algorithm := full(build, wide("new"), background=background)).save(tmp_path)
    (older := build(wide("new"))).restore(tmp_path)
    add_steps(algorithm, 264)
    leave_room(1000)
    with pytest.raises(rc.CheckpointError, match="No space left"):
        algorithm.save(tmp_path)
        algorithm.save(tmp_path)  # which tells of the background writer's failure
    (kept := build(wide("new"))).restore(tmp_path)
    assert_same_buffers(older, kept)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("background", [False, True])
def test_a_limit_on_file_sizes(build, stack, background, tmp_path, said, monkeypatch):
    monkeypatch.setattr("rllib_ckpt.rllib.buffers.buffer_saving._WORTH_A_FILE", 1 << 30)
    algorithm = full(build, wide(stack), background=background)
    algorithm.save(tmp_path)
    assert rc.verify(tmp_path).ok
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, before[1]))
    try:
        algorithm.save(tmp_path)
        assert rc.verify(tmp_path).ok
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_holds_the_rest(tmp_path, algorithm, build(wide(stack)))
    assert NO_ROOM in said()[0] and "File too large" in said()[0]


@pytest.mark.parametrize("stack", STACKS)
def test_the_check_leaves_out_only_the_buffer(build, stack, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("rllib_ckpt.rllib.buffers.buffer_saving.write", refuse)
    report = rc.verify(build(tiny("DQN", stack), 1))
    assert report.ok and report.checked and "replay buffer" not in report.checked
    assert len(report.skipped) == 1 and "no room" in report.skipped[0]


def test_another_error_is_raised(build, tmp_path, leave_room):
    algorithm = full(build, wide("new"))
    leave_room(3 << 20, errno.EIO)
    with pytest.raises(rc.CheckpointError, match="Input/output"):
        algorithm.save(tmp_path)


class InSmallStorage(rc.DQN):
    def setup(self, config):
        super().setup(config)
        copy = storage._pyarrow_fs_copy_files

        def copy_unless_large(source, destination, **kwargs):
            if (file := Path(source, "local_replay_buffer.pkl")).exists():
                shutil.copy(file, destination)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            copy(source, destination, **kwargs)

        storage._pyarrow_fs_copy_files = copy_unless_large


@pytest.mark.slow
def test_tunes_storage_is_full(build, tmp_path):
    checkpoints = tune.CheckpointConfig(checkpoint_frequency=1)
    stop = {"training_iteration": 2}
    run = tune.RunConfig("e", str(tmp_path), stop=stop, checkpoint_config=checkpoints, verbose=0)
    (result,) = tune.Tuner(InSmallStorage, param_space=rc.enable(tiny("DQN")), run_config=run).fit()
    saved = sorted(Path(result.path).glob("checkpoint_*"))
    assert result.error is None and [path.name[-2:] for path in saved] == ["00", "01"]
    assert rc.verify(result.path).ok and not list(Path(result.path).rglob("*replay_buffer*"))
    (resumed := build(tiny("DQN"))).restore(saved[-1])
    assert resumed.iteration == 2
