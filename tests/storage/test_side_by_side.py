"""How many requests to a store are under way at a time, in which order, and how large they are."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pyarrow.fs
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from rllib_ckpt import interrupts
from rllib_ckpt.errors import StorageError
from rllib_ckpt.reading.catalog import listing, newest
from rllib_ckpt.rllib import layout
from rllib_ckpt.storage import commit, filesystems, location, parallel, remembered, unfinished
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import MANIFEST, PENDING
from tests.configs import STACKS, brief
from tests.storage.test_buckets import Store, gate  # noqa: F401
from tests.storage.test_mounts import STATE, read, save

NATIVE = pyarrow.fs._MockFileSystem()
FILES = {STATE: bytes(99), **{f"policies/{n}/policy_state.pkl": bytes([n]) * 99 for n in range(5)}}
POLICY = "policies/0/policy_state.pkl"


class Watch:
    """Notes each request's start and end. `meet` holds requests until enough are under way."""

    def __init__(self, proxy):
        self.uri, self.app, proxy.app = proxy.uri, proxy.app, self
        self.events, self.ranges, self.barriers, self.before = [], [], {}, lambda verb, key: None

    def __call__(self, environ, respond):
        verb, key = environ["REQUEST_METHOD"], environ["PATH_INFO"][1:].partition("/")[2]
        verb = "COPY" if "HTTP_X_AMZ_COPY_SOURCE" in environ else verb if key else f"{verb} all"
        self.events.append(("start", verb, key))
        self.ranges += [environ["HTTP_RANGE"]] if key.endswith(POLICY) and verb == "GET" else []
        self.before(verb, key)
        if verb in self.barriers and "policies/" in key:
            with contextlib.suppress(threading.BrokenBarrierError):
                self.barriers[verb].wait()
        answer = list(self.app(environ, respond))
        self.events.append(("end", verb, key))
        return answer

    @contextlib.contextmanager
    def meet(self, **counts):
        """Requires that the policies' requests of each kind come so many at a time."""
        self.events, self.ranges = [], []
        self.barriers = {verb: threading.Barrier(n, timeout=10) for verb, n in counts.items()}
        yield
        barriers, self.barriers = self.barriers, {}
        assert not any(barrier.broken for barrier in barriers.values())
        assert counts.keys() <= {verb for _, verb, _ in self.events}

    def keys(self, *verbs):
        """The key at each start and at each end of such a request."""
        return [key for _, verb, key in self.events if verb in verbs and not key.endswith("/")]


@pytest.fixture
def watch(gate):  # noqa: F811
    return Watch(gate)


def write(place, files=FILES):
    with commit.replacing(place) as draft:
        for name, data in files.items():
            with draft.open(name) as stream:
                stream.write(data)


def restored(place):
    with layout.opened(place) as folder:
        return {name: Path(folder, name).read_bytes() for name in FILES}


def is_first(name, keys):
    """Whether all of that file's requests have ended before any other file's starts."""
    own = [key for key in keys if key.endswith(name)]
    return bool(own) and keys[: len(own)] == own


def test_files_move_together_and_the_manifest_alone(watch):
    place = locate(watch.uri("together/checkpoint_1"))
    with watch.meet(POST=5):
        write(place)
    assert is_first(MANIFEST, watch.keys("POST", "PUT"))
    with watch.meet(POST=5, COPY=5):
        write(place)
    keys = watch.keys("POST", "PUT", "COPY")
    sent = [key for key in keys if PENDING in key]
    assert keys[: len(sent)] == sent and is_first(MANIFEST, sent[::-1])
    assert is_first(MANIFEST, keys[len(sent) :])
    with watch.meet(GET=5):
        assert restored(place) == FILES
    with watch.meet(GET=5):
        assert not newest.faults(place)
    with watch.meet(DELETE=5):
        unfinished.delete(place)
    deleted = [key for key in watch.keys("DELETE") if "unfinished" not in key]
    assert is_first(STATE, deleted) and is_first(MANIFEST, deleted[::-1]) and not place.exists()


@pytest.mark.parametrize("stack", STACKS)
def test_a_restore_takes_three_round_trips(stack, build, watch, monkeypatch):
    def noted(fs, job, items, *rest, each=parallel.each):
        before = len(watch.events)
        results = each(fs, job, items, *rest)
        batches.extend([watch.events[before:]] if watch.events[before:] else [])
        return results

    algorithm = build(brief("PPO", stack, "box"))
    for name in ("checkpoint_000001", "final"):
        algorithm.save(uri := watch.uri(f"three-{stack}/{name}"))
        batches, watch.events = [], []
        with monkeypatch.context() as patch:
            patch.setattr(parallel, "each", noted)
            algorithm.restore(uri)
        assert [{verb for _, verb, _ in batch} for batch in batches] == [
            {"GET all"},
            {"HEAD", "GET"},
        ]
        assert sum(map(len, batches)) == len(watch.events)


def test_a_large_file_comes_in_ranges(watch, monkeypatch):
    write(place := locate(watch.uri("ranges")), files := FILES | {POLICY: os.urandom(250)})
    monkeypatch.setattr(location, "RANGE", 100)
    with watch.meet(GET=3), remembered.remembering():
        assert (place / POLICY).read() == files[POLICY]
    assert sorted(watch.ranges) == ["bytes=0-99", "bytes=100-199", "bytes=200-249"]
    assert restored(place) == files


def test_a_reader_fetches_ahead_no_buffer_or_large_file_that_it_may_not_use(watch, monkeypatch):
    large, buffer = "learner_group/learner/state.pkl", "local_replay_buffer.pkl"
    write(place := locate(watch.uri("unused")), FILES | {large: bytes(5000), buffer: bytes(99)})
    monkeypatch.setattr(newest, "RANGE", 4000)
    for to_act in (True, False):
        with watch.meet(GET=5), newest.opened(place, buffers=not to_act):
            fetched = {key.removeprefix("unused/") for key in watch.keys("GET")}
        assert fetched == {MANIFEST, *FILES, *([] if to_act else [large])}


def test_an_upload_waits_for_its_parts(tmp_path, monkeypatch):
    class Target(list):
        def write(self, chunk):
            self.append(len(chunk))

        def flush(self):
            self.append("flush")

    monkeypatch.setattr(location, "RANGE", 4)
    monkeypatch.setattr(location, "CHUNK", 8)
    (tmp_path / "file").write_bytes(bytes(18))
    locate(tmp_path / "file")._pour(target := Target())
    assert target == [4, 4, "flush", 4, 4, "flush", 2]


@pytest.mark.parametrize("change", ["deleted", "grown"])
def test_a_file_that_changes_after_the_listing(change, watch, s3):
    def before(verb, key):
        if verb == "HEAD" and key.endswith(POLICY):
            watch.before, file = lambda *_: None, locate(f"bucket/{key}", s3[0])
            file.delete() if change == "deleted" else file.write(b"longer than it was")

    write(place := locate(watch.uri(change)))
    watch.before = before
    error, text = (DamageError, "no such file") if change == "deleted" else (StorageError, "again")
    with pytest.raises(error, match=text), newest.opened(place) as source:
        source.check_unread()


def test_a_failure_among_many_requests_leaves_nothing(gate, s3, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    place = locate(gate.uri("leaves/checkpoint_1"))
    for number in (2, 5, 9, 14, 20):
        with pytest.raises(StorageError, match=r"Mishap|400"):
            gate.during(lambda: write(place), fails=number)
        assert not place.files()
    write(place)
    for number in range(1, len(gate.during(lambda: restored(place))) + 1):
        with pytest.raises(StorageError, match=r"Mishap|400"):
            gate.during(lambda: restored(place), fails=number)
        assert not list(tmp_path.iterdir())
    assert not [each for each in threading.enumerate() if each.name.startswith("rllib_ckpt")]


@pytest.mark.parametrize(
    ("size", "most"), [(0, parallel.REQUESTS), (parallel.MEMORY // 4, 4), (2 * parallel.MEMORY, 1)]
)
def test_the_jobs_under_way_are_bounded(size, most):
    def job(number):
        running.add(number)
        together.wait()
        time.sleep(0.01)
        counts.append(len(running))
        running.remove(number)
        return parallel.each(NATIVE, lambda _: threading.get_ident(), "ab") == 2 * [
            threading.get_ident()
        ]

    running, counts, together = set(), [], threading.Barrier(most, timeout=10)
    assert all(parallel.each(NATIVE, job, range(3 * most), lambda _: size))
    assert max(counts) == most


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_ends_all_jobs_first(error):
    def job(number):
        started.add(number)
        try:
            if number == 3 and error is ValueError:
                raise ValueError
            if number == 3:
                signal.raise_signal(signal.SIGINT)
            for _ in range(1000):
                time.sleep(0.01)
                parallel.stop_if_asked()
            finished.add(number)
        finally:
            ended.add(number)

    started, ended, finished = set(), set(), set()
    with pytest.raises(error), interrupts.held():
        parallel.each(NATIVE, job, range(1000))
    assert started == ended and len(started) <= parallel.REQUESTS and not finished


@pytest.mark.parametrize("is_async", [False, True])
def test_only_an_asynchronous_python_filesystem_gets_threads(is_async):
    store, threads = Store(), set()
    store.async_impl, store.request = is_async, lambda: threads.add(threading.get_ident())
    for label in ("1", "2", "2"):
        save(f"/run/checkpoint_{label}", label, store.fs)
    assert read("/run", store.fs) == "2"
    assert len(listing.overview(locate("/run", store.fs))["checkpoints"]) == 2
    assert (threads != {threading.get_ident()}) == is_async
    assert filesystems.takes_threads(pyarrow.fs.SubTreeFileSystem("/run", store.fs)) == is_async
    wrapped = pyarrow.fs.FSSpecHandler(DirFileSystem("/run", Store()))
    assert not filesystems.takes_threads(pyarrow.fs.PyFileSystem(wrapped))


def test_a_save_from_an_exit_handler(s3):
    code = f"""
import atexit
from rllib_ckpt.storage import commit, location
place = location.locate({s3[1]("at-exit")!r})

@atexit.register
def save():
    with commit.replacing(place) as draft:
        for name, data in {FILES!r}.items():
            with draft.open(name) as stream:
                stream.write(data)
"""
    for _ in ("a first save", "one over it"):
        assert not subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
        assert restored(locate(s3[1]("at-exit"))) == FILES
