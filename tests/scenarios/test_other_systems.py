"""Windows and macOS, as far as Linux can imitate them."""

import concurrent.futures
import errno
import fcntl
import multiprocessing
import ntpath
import os
import pathlib
import pickle
import subprocess
import sys
import types

import pytest
import ray

import rllib_ckpt as rc
from rllib_ckpt.storage import location, locks, names
from rllib_ckpt.storage.location import locate
from tests import windows
from tests.configs import STACKS, brief, same, weights_of
from tests.storage.test_mounts import MANIFEST, STATE, assert_tidy, failing, read, save


@pytest.fixture(scope="module")
def on_windows(cluster):
    """`on_windows(name, *arguments)` runs that case of `on_windows.py`, all in one process."""
    address = ray.get_runtime_context().gcs_address
    spawning = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawning, windows.imitate, [address]) as pool:
        yield lambda *case: pool.submit(windows.run, *case).result()


@pytest.mark.parametrize(
    "case",
    [
        "imports",
        "large_arrays",
        "env_trial",
        "a_run",
        "signals",
        "commands",
        "drafts",
        "readers",
        "open_files",
        "edits",
    ],
)
def test_on_windows(on_windows, case, tmp_path):
    on_windows(case, tmp_path)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_training_on_windows(on_windows, stack, background, tmp_path):
    on_windows("training", tmp_path, stack, background)


@pytest.mark.parametrize("stack", STACKS)
def test_a_replay_buffer_on_windows(on_windows, stack, tmp_path):
    on_windows("replay_buffer", tmp_path, stack)


def test_reading_on_windows_without_ray(tmp_path):
    save(tmp_path, "old")
    code = (
        "import sys, tests.windows; tests.windows.imitate(); import rllib_ckpt as rc\n"
        f"assert rc.load(sys.argv[1])[{STATE!r}] == 'old' and 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_saving_needs_no_os_link(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "link")
    for label in ("old", "new"):
        save(tmp_path, label)
    assert_tidy(tmp_path, "new")


def test_a_file_that_cannot_be_replaced_spares_its_hard_links(tmp_path, monkeypatch):
    save(live := tmp_path / "live", "old")
    os.link(live / MANIFEST, backup := tmp_path / "backup")
    before = backup.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(rc.CheckpointError, match="denied"):
        for name in ("replace", "unlink"):
            patch.setattr(os, name, failing(errno.EACCES))
        save(live, "new")
    assert backup.read_bytes() == before and read(live) == "new"


@pytest.fixture
def windows_paths(monkeypatch):
    its_os = types.SimpleNamespace(**{**vars(os), "path": ntpath, "sep": "\\"})
    for module in (location, names):
        monkeypatch.setattr(module, "os", its_os, raising=False)


@pytest.mark.parametrize(
    "given, root",
    [
        ("C:\\runs\\a", "C:/"),
        ("C://runs//a/", "C:/"),
        (pathlib.PureWindowsPath("C:/runs/a"), "C:/"),
        ("file:///C:/runs/a", "C:/"),
        ("file://C:\\runs\\a", "C:/"),
        ("\\\\server\\share\\runs\\a", "//server/share/"),
        ("file://server/share/runs/a", "//server/share/"),
    ],
)
def test_a_windows_path_is_spelled_as_pyarrow_lists_it(windows_paths, given, root):
    place = locate(given)
    assert place.is_local and (place.path, place.name) == (f"{root}runs/a", "a")
    assert (top := place.parent.parent).path == top.parent.path == root
    assert (top / "runs").path == place.parent.path


@pytest.mark.parametrize("name", ["..\\x", "a\\..\\..\\x", "\\x", "C:x", "C:/x", "a/D:x"])
def test_no_name_leads_out_of_a_folder_on_windows(windows_paths, name):
    assert not names.is_inside(name) and names.is_inside("policies/a b/state.pkl")


class FromWindows:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return pathlib.WindowsPath, self.parts


def test_paths_that_were_pickled_on_windows(build, tmp_path):
    paths = [FromWindows("maps", "a.txt"), FromWindows("maps\\a.txt"), FromWindows("C:\\", "maps")]
    wanted = [pathlib.Path("maps/a.txt")] * 2 + [pathlib.PureWindowsPath("C:/maps")]
    (file := tmp_path / "paths.pkl").write_bytes(pickle.dumps(paths))
    assert rc.load(file, trusted=True) == wanted
    (saved := build(brief("PPO", "old"), 1, stock=True)).save(str(tmp_path / "stock"))
    state = pickle.loads((file := tmp_path / "stock" / STATE).read_bytes())
    state["config"]["logger_config"] = {"paths": paths}
    file.write_bytes(ray.cloudpickle.dumps(state))
    (live := build(brief("PPO", "old"))).restore(tmp_path / "stock")
    assert same(weights_of(live), weights_of(saved))


def imitate_macos(patch, full_flush):
    """Returns the list of what plain `fsync` is then called for."""
    real, plain = fcntl.fcntl, []

    def call(descriptor, command, *args):
        if command != -51:
            return real(descriptor, command, *args)
        return full_flush(os.fstat(descriptor).st_ino)

    patch.setattr(fcntl, "F_FULLFSYNC", -51, raising=False)
    patch.setattr(fcntl, "fcntl", call)
    patch.setattr(os, "fsync", lambda descriptor: plain.append(os.fstat(descriptor).st_ino))
    return plain


@pytest.mark.parametrize("is_refused", [False, True])
def test_macos_flushes_the_cache_of_the_drive(is_refused, tmp_path, monkeypatch):
    full = []
    plain = imitate_macos(monkeypatch, failing(errno.ENOTSUP) if is_refused else full.append)
    save(tmp_path, "old")
    everything = {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]}
    assert everything <= set(plain if is_refused else full) and bool(plain) == is_refused


def test_a_failed_flush_on_macos_is_an_error(tmp_path, monkeypatch):
    save(tmp_path, "old")
    imitate_macos(monkeypatch, failing(errno.EIO))
    with pytest.raises(rc.CheckpointError, match=os.strerror(errno.EIO)):
        save(tmp_path, "new")
    assert_tidy(tmp_path, "old")


@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK", "ENOTSUP", "EACCES"])
def test_a_mount_without_locks_refuses_no_job(code, tmp_path, monkeypatch):
    (tmp_path / ".rllib_ckpt.lock").write_bytes(b"process 1 on a node that is gone")
    monkeypatch.setattr(fcntl, "flock", failing(getattr(errno, code)))
    for _ in range(2):
        with locks.on_run(locate(tmp_path)):
            save(tmp_path / "checkpoint", "old")
        assert os.listdir(tmp_path) == ["checkpoint"]


def test_a_job_excludes_and_is_excluded_by_a_plain_flock(tmp_path):
    """Which is all that some mounts have."""
    file = tmp_path / ".rllib_ckpt.lock"
    with locks.on_run(locate(tmp_path)), open(file, "rb") as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with open(file, "wb") as other, pytest.raises(rc.CheckpointError, match="Another job"):
        fcntl.flock(other, fcntl.LOCK_EX)
        locks.on_run(locate(tmp_path)).__enter__()
    assert os.listdir(tmp_path) == [file.name]


@pytest.mark.parametrize("mount", ["GPFS", "NFS"])
def test_a_job_excludes_one_on_another_node(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf if mount == "NFS" else lambda *_: None)
    code = """
import fcntl, sys
from rllib_ckpt.storage import location, locks
fcntl.flock = lambda *_: None  # that of the other node is not seen here
locks.on_run(location.locate(sys.argv[1])).__enter__()
"""
    command = [sys.executable, "-c", code, tmp_path]
    with locks.on_run(locate(tmp_path)):
        (tmp_path / ".rllib_ckpt.lock").read_bytes()  # as a backup of the folder would
        assert b"Another job" in subprocess.run(command, capture_output=True).stderr
    subprocess.run(command, check=True)


def test_a_fork_neither_keeps_nor_ends_the_lock_of_a_job(tmp_path):
    code = """
import gc, os, sys
from rllib_ckpt.storage import location, locks
with locks.on_run(location.locate(sys.argv[1])):
    if os.fork():
        input()
gc.collect()
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as job:
        job.stdout.readline()  # the fork has left the block, and lives on
        with pytest.raises(rc.CheckpointError, match=f"process {job.pid}"):
            locks.on_run(locate(tmp_path)).__enter__()
        job.kill()
        job.wait()
        with locks.on_run(locate(tmp_path)):
            job.stdin.write(b"\n")
