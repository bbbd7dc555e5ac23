"""Mounts that refuse renames, links or flushes, and filesystems that respell paths."""

import contextlib
import errno
import itertools
import os
import pickle
import shutil
import stat
import sys
import tempfile
from pathlib import Path

import fsspec
import pyarrow.fs
import pytest

import rllib_ckpt as rc
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.rllib import layout
from rllib_ckpt.storage import commit, reader
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.names import PENDING
from tests.configs import STACKS, acts_like, brief, same, weights_of

MANIFEST, STATE = "rllib_ckpt.json", "algorithm_state.pkl"
RENAME, FSYNC = os.rename, os.fsync


def names_of(label):
    """Each checkpoint has one file that the others lack."""
    return [STATE, "learner_group/learner/state.pkl", f"only_{label}/state.pkl"]


def save(path, label, filesystem=None):
    with commit.replacing(locate(path, filesystem)) as draft:
        for name in names_of(label):
            with draft.open(name) as stream:
                stream.write(pickle.dumps(label))
        draft.facts = {"non_finite": []}


def read(path, filesystem=None):
    """The checkpoint's label, on which all readers have to agree."""
    place = locate(path, filesystem)
    with layout.opened(place) as folder:
        assert reader.is_whole(locate(folder))
        label = pickle.loads(Path(folder, STATE).read_bytes())
    assert not newest.faults(newest.find(place))
    loaded = rc.load(place)
    assert loaded.keys() == {MANIFEST, STATE, "learner_group", f"only_{label}"}
    assert loaded[STATE] == label
    return label


def assert_tidy(path, label, *others):
    assert read(path) == label
    assert set(os.listdir(path)) == {MANIFEST, STATE, "learner_group", f"only_{label}", *others}


def failing(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


def no_folder_renames(patch, code=errno.ENOTSUP):
    patch.setattr(os, "rename", lambda a, b: (failing(code) if os.path.isdir(a) else RENAME)(a, b))


def gcsfuse(patch):
    no_folder_renames(patch, errno.EMFILE)
    patch.setattr(os, "link", failing(errno.ENOSYS))


def mountpoint(patch):
    for name in ("rename", "replace", "link"):
        patch.setattr(os, name, failing(errno.ENOSYS))


def links_but_no_renames(patch):
    for name in ("rename", "replace"):
        patch.setattr(os, name, failing(errno.EPERM))


def object_by_object(patch, backwards=False, move=RENAME, limit=None):
    def rename(source, target):
        if not os.path.isdir(source):
            return RENAME(source, target)
        for count, name in enumerate(sorted(locate(source).files(), reverse=backwards)):
            if count == limit:
                raise OSError(errno.EMFILE, "too many objects")
            os.makedirs(os.path.dirname(f"{target}/{name}"), exist_ok=True)
            move(f"{source}/{name}", f"{target}/{name}")
        shutil.rmtree(source)

    patch.setattr(os, "rename", rename)


MOUNTS = {
    "gcsfuse": gcsfuse,
    "mountpoint": mountpoint,
    "links but no renames": links_but_no_renames,
    "moves objects": object_by_object,
    "moves the manifest first": lambda patch: object_by_object(patch, backwards=True),
    "copies objects": lambda patch: object_by_object(patch, move=shutil.copyfile),
    "gives up halfway": lambda patch: object_by_object(patch, limit=2),
}


@pytest.mark.parametrize(
    "code", ["ENOSYS", "ENOTSUP", "EMFILE", "EXDEV", "EPERM", "EACCES", "EBUSY", "EINVAL"]
)
def test_a_refused_folder_rename_is_no_error(code, tmp_path, monkeypatch):
    no_folder_renames(monkeypatch, getattr(errno, code))
    (tmp_path / "notes.txt").write_text("mine")
    for label in ("old", "new"):
        save(tmp_path, label)
        assert_tidy(tmp_path, label, "notes.txt")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("where", ["rename", "copy"])
def test_a_full_mount_is_an_error_that_leaves_the_old(where, code, tmp_path, monkeypatch):
    mountpoint(monkeypatch)
    save(tmp_path, "old")
    if where == "rename":
        no_folder_renames(monkeypatch, code)
    else:
        monkeypatch.setattr(shutil, "copyfile", failing(code))
    with pytest.raises(rc.CheckpointError) as raised:
        save(tmp_path, "new")
    assert raised.value.__cause__.errno == code
    assert_tidy(tmp_path, "old")


def test_copying_into_place_spares_a_hard_linked_backup(tmp_path, monkeypatch):
    save(tmp_path / "live", "old")
    shutil.copytree(tmp_path / "live", tmp_path / "backup", copy_function=os.link)
    mountpoint(monkeypatch)
    save(tmp_path / "live", "new")
    assert (read(tmp_path / "backup"), read(tmp_path / "live")) == ("old", "new")


def test_a_mount_that_cannot_delete(tmp_path, monkeypatch, said):
    with monkeypatch.context() as patch:
        mountpoint(patch)
        patch.setattr(os, "unlink", failing(errno.EPERM))
        for label in ("old", "new"):
            save(tmp_path, label)
    assert "cannot be deleted" in said()[0] and reader.is_whole(locate(tmp_path))
    assert rc.load(tmp_path)[STATE] == rc.load(tmp_path / STATE) == "new"


CHANGES = ("open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir")


class Killer:
    """Copies a folder before each change to it: what a kill at that moment would leave."""

    watched = None

    @classmethod
    def hook(cls, event, args):
        if cls.watched is None or event not in CHANGES:
            return
        if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
            return
        watched, cls.watched = cls.watched, None
        folder, copies = watched
        copies.append(shutil.copytree(folder, Path(f"{folder}-{len(copies)}")))
        cls.watched = watched


@pytest.fixture(scope="module")
def kills():
    sys.addaudithook(Killer.hook)

    @contextlib.contextmanager
    def kills(folder):
        Killer.watched = folder, (copies := [])
        try:
            yield copies
        finally:
            Killer.watched = None

    return kills


@pytest.mark.parametrize("before", ["old", None])
@pytest.mark.parametrize("mount", MOUNTS)
def test_a_kill_at_every_point_leaves_the_old_or_the_new(
    mount, before, kills, tmp_path, monkeypatch
):
    MOUNTS[mount](monkeypatch)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # for speed
    (path := tmp_path / "checkpoint").mkdir()
    (path / "notes.txt").write_text("mine")
    if before:
        save(path, before)
    with kills(path) as copies:
        save(path, "new")
    assert_tidy(path, "new", "notes.txt")
    outcomes = []
    for left in copies:
        try:
            outcomes.append(read(left))
        except rc.CheckpointError as error:
            assert "holds no checkpoint" in str(error)
            outcomes.append(None)
        with pytest.raises(KeyError), commit.replacing(locate(left)):
            raise KeyError("a save that tidies up, and then fails")
        assert not list(left.glob(".*")) and (left / "notes.txt").read_text() == "mine"
        assert outcomes[-1] is None or read(left) == outcomes[-1]
    assert [label for label, _ in itertools.groupby(outcomes)] == [before, "new"]


def leave_pending(path, label):
    with tempfile.TemporaryDirectory() as folder:
        save(folder, label)
        return shutil.copytree(folder, path / PENDING)


@pytest.mark.parametrize("name", [STATE, MANIFEST])
@pytest.mark.parametrize("spoil", [lambda data: data[:-3], lambda data: bytes(len(data))])
def test_a_half_written_file_makes_pending_partial(name, spoil, tmp_path):
    save(tmp_path, "old")
    file = leave_pending(tmp_path, "new") / name
    file.write_bytes(spoil(file.read_bytes()))
    assert read(tmp_path) == "old"
    save(tmp_path, "newer")
    assert_tidy(tmp_path, "newer")


@pytest.mark.parametrize("name", ["checkpoint_000002", "."])
def test_a_killed_first_save_hides_no_other_checkpoint(name, tmp_path):
    save(tmp_path / "checkpoint_000001", "old")
    (leave_pending(tmp_path / name, "new") / MANIFEST).unlink()
    assert read(tmp_path) == "old"


def test_a_killed_save_makes_no_folder_newer(tmp_path):
    for age, label in enumerate(["old", "new"]):
        save(tmp_path / label, label)
        for entry in (tmp_path / label).iterdir():
            os.utime(entry, (age, age))
    (leave_pending(tmp_path / "old", "newer") / MANIFEST).unlink()
    assert read(tmp_path) == "new"


def refuse_fsync(patch, code, kind):
    def fsync(descriptor):
        (failing(code) if kind(os.fstat(descriptor).st_mode) else FSYNC)(descriptor)

    patch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("kind", [stat.S_ISDIR, stat.S_ISREG])
@pytest.mark.parametrize("code", ["EINVAL", "ENOTSUP", "ENOSYS", "EBADF", "EACCES", "EPERM"])
def test_a_refused_fsync_is_no_error_but_a_failed_one_is(code, kind, tmp_path, monkeypatch):
    refuse_fsync(monkeypatch, getattr(errno, code), kind)
    save(tmp_path, "old")
    for failure in (errno.EIO, errno.ENOSPC):
        refuse_fsync(monkeypatch, failure, kind)
        with pytest.raises(rc.CheckpointError, match=os.strerror(failure)):
            save(tmp_path, "new")
    assert_tidy(tmp_path, "old")


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_an_algorithm_on_a_mount(build, stack, background, tmp_path, monkeypatch):
    algorithm = build(brief("PPO", stack, "box"), background=background)
    mountpoint(monkeypatch)
    refuse_fsync(monkeypatch, errno.EINVAL, stat.S_ISDIR)
    algorithm.save(tmp_path)
    algorithm.train()
    algorithm.save(tmp_path)
    weights = weights_of(algorithm)
    assert rc.verify(tmp_path).ok and not list(tmp_path.glob(".*"))
    (tmp_path / PENDING).mkdir()
    shutil.copy(tmp_path / MANIFEST, tmp_path / PENDING)
    algorithm.train()
    assert not acts_like(rc.load_policy(tmp_path), algorithm)
    algorithm.restore(tmp_path)
    assert same(weights_of(algorithm), weights)
    assert rc.verify(tmp_path).ok and acts_like(rc.load_policy(tmp_path), algorithm)


def wrapped(protocol):
    return pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fsspec.filesystem(protocol)))


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """A temp folder so deep that what escapes from it stays in `tmp_path`."""
    (folder := tmp_path.joinpath("temp", *"abcdefghijkl")).mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    before = set((tmp_path / "temp").rglob("*"))
    yield folder
    memory = fsspec.filesystem("memory")
    memory.store.clear()
    memory.pseudo_dirs[:] = [""]
    assert set((tmp_path / "temp").rglob("*")) == before


FILESYSTEMS = {
    "memory": lambda: wrapped("memory"),
    "fsspec local": lambda: wrapped("file"),
    "subtree": lambda: pyarrow.fs.SubTreeFileSystem(os.getcwd(), pyarrow.fs.LocalFileSystem()),
    "subtree of memory": lambda: pyarrow.fs.SubTreeFileSystem("base", wrapped("memory")),
}


@pytest.mark.parametrize("kind", FILESYSTEMS)
def test_relative_paths(kind, temp):
    filesystem = FILESYSTEMS[kind]()
    for label, path in enumerate(["run/a", "./run/a/", "run//a", "run/b/../a"]):
        save(path, label, filesystem)
        assert locate(path, filesystem).files() == sorted([MANIFEST, *names_of(label)])
        assert read(path, filesystem) == label
    assert read("run", filesystem) == read(".", filesystem) == label
    assert newest.find(locate(f"run/a/{STATE}", filesystem)) == locate("run/a", filesystem)
    assert os.listdir() in ([], ["run"])


@pytest.mark.parametrize("kind", FILESYSTEMS)
def test_the_root_of_a_filesystem(kind, temp):
    save(".", "old", filesystem := FILESYSTEMS[kind]())
    assert read(".", filesystem) == "old"


@pytest.mark.parametrize("name", ["/run/../../out", "/run/{}/out", "/run2/out"])
def test_a_listing_leads_no_download_out_of_its_folder(name, temp):
    name = name.format(temp)

    class Odd(pyarrow.fs.FSSpecHandler):
        def get_file_info_selector(self, selector):
            stray = pyarrow.fs.FileInfo(name, pyarrow.fs.FileType.File, size=1)
            return [*super().get_file_info_selector(selector), stray]

    filesystem = pyarrow.fs.PyFileSystem(Odd(fsspec.filesystem("memory")))
    save("/run", "old", filesystem)
    with pytest.raises(rc.CheckpointError, match="expected files inside"):
        read("/run", filesystem)


def test_an_upload_replaces_what_a_save_through_a_mount_left_pending(tmp_path):
    leave_pending(tmp_path, "old")
    save(tmp_path, "new", wrapped("file"))
    assert_tidy(tmp_path, "new")
