"""Object stores that fail, refuse and count requests, and ordinary mishaps with files."""

import collections
import errno
import itertools
import json
import os
import random
import shutil
import tempfile
import threading
from urllib.parse import parse_qs

import pyarrow.fs
import pytest
import xxhash
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from moto.server import create_backend_app
from ray.train._internal.storage import _download_from_fs_path
from werkzeug.serving import make_server

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.errors import StorageError
from rllib_ckpt.reading.catalog import listing
from rllib_ckpt.storage import location, manifest, remembered
from rllib_ckpt.storage.location import Location, locate
from rllib_ckpt.storage.names import MANIFEST, PENDING
from tests.configs import STACKS, acts_like, brief, same, weights_of
from tests.storage.test_mounts import STATE, names_of, read, save


class Gate:
    """In front of S3. It notes requests, fails one of them, and refuses all outside `prefix`."""

    def __init__(self):
        self.app, self.requests, self.fails, self.prefix = create_backend_app("s3"), [], None, ""
        self.server = make_server("127.0.0.1", 0, self, threaded=True)
        self.counting = threading.Lock()

    def __call__(self, environ, respond):
        key = environ["PATH_INFO"][1:].partition("/")[2]
        query = parse_qs(environ["QUERY_STRING"], keep_blank_values=True)
        with self.counting:
            self.requests.append((environ["REQUEST_METHOD"], key))
            number = len(self.requests)
        if number == self.fails:
            status, code = "400 Bad Request", "Mishap"  # which the client does not try again
        elif (key or query.get("prefix", [""])[0]).startswith(self.prefix):
            return self.app(environ, respond)
        else:
            status, code = "403 Forbidden", "AccessDenied"
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond(status, [])
        return [f"<Error><Code>{code}</Code></Error>".encode()]

    def uri(self, key):
        query = f"scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{self.server.port}"
        return f"s3://test:test@bucket/{key}?{query}"

    def during(self, call, fails=None):
        self.requests, self.fails = [], fails
        try:
            call()
        finally:
            self.fails = None
        return list(self.requests)


@pytest.fixture
def gate(s3):
    gate = Gate()
    threading.Thread(target=gate.server.serve_forever, args=[0.01], daemon=True).start()
    yield gate
    gate.server.shutdown()


class MishapError(Exception):
    """As a client library's own error, it is no OSError."""


class Store(MemoryFileSystem):
    """It fails its call number `fails`. Like most of fsspec, it commits a file that is closed."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs = {}, [""]
        self.calls, self.fails, self.error, self.written, self.halves = 0, None, MishapError, [], ""
        self.fs = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(self))

    def request(self):
        self.calls += 1
        if self.calls == self.fails:
            raise self.error("the real cause")

    def ls(self, *args, **kwargs):
        self.request()
        return super().ls(*args, **kwargs)

    def cp_file(self, source, target):
        self.request()
        self.store[target] = MemoryFile(self, target, self.store[source].getvalue())

    def rm_file(self, path):
        self.request()
        super().rm_file(path)

    def _open(self, path, mode="rb", **kwargs):
        self.request()
        if "w" in mode:
            self.written.append(path)
            return Upload(self, path)
        data = super()._open(path, mode, **kwargs).getvalue()
        return MemoryFile(self, path, data[: len(data) // 2] if path == self.halves else data)


class Upload(MemoryFile):
    def write(self, data):
        data = bytes(data)
        super().write(data[:3])
        self.fs.request()
        return super().write(b"" if self.path == self.fs.halves else data[3:]) + 3

    def close(self):
        if not getattr(self, "is_closed", False):
            self.is_closed = True
            self.fs.request()
            self.fs.store[self.path] = MemoryFile(self.fs, self.path, self.getvalue())


def failing_in_turn(store, call, errors=(MishapError, ConnectionResetError)):
    """Yields after each failure, until the call has no more requests to fail."""
    for number in itertools.count(1):
        store.calls, store.fails, store.error = 0, number, errors[number % len(errors)]
        try:
            call()
        except rc.CheckpointError as error:
            assert isinstance(error, StorageError) and "the real cause" in str(error)
            assert isinstance(error.__cause__, store.error)
        else:
            assert store.calls < number
            return
        finally:
            store.fails = None
        yield


@pytest.fixture(scope="module")
def algorithm(cluster):
    yield (built := rc.enable(brief("PPO", "old", "box"), verify_every=0).build_algo())
    built.stop()


def test_each_request_of_a_save_to_s3_fails_in_turn(algorithm, gate, s3):
    algorithm.save(uri := gate.uri("turn"))
    old, saves = weights_of(algorithm), []
    count = len(gate.during(lambda: algorithm.save(uri)))
    s3[0].copy_file(f"bucket/turn/{MANIFEST}", "bucket/turn/notes.txt")
    for number in random.Random(0).sample(range(1, count + 1), count):
        algorithm.train()
        new = weights_of(algorithm)
        with pytest.raises(StorageError, match=r"Mishap|400"):
            gate.during(lambda: algorithm.save(uri), fails=number)
        algorithm.restore(uri)
        saves.append(same(weights_of(algorithm), new))
        assert saves[-1] or same(weights_of(algorithm), old)
        if saves[-1]:  # so that the next save makes the same requests
            algorithm.save(uri)
            old = new
    assert set(saves) == {False, True} and (locate(uri) / "notes.txt").exists()


@pytest.mark.parametrize("before", ["nothing", "ours", "stock", "only pending", "a partial one"])
def test_a_failed_save_leaves_the_old_checkpoint_or_the_new(before):
    store, path = Store(), "/run[1]" if before == "ours" else "/run"
    if before != "nothing":
        save(path, "old", store.fs)
    if before in ("only pending", "a partial one"):
        for name in [MANIFEST, *names_of("old")]:
            store.cp_file(f"{path}/{name}", f"{path}/{PENDING}/{name}")
        cut = f"{path}/{STATE}" if before == "only pending" else f"{path}/{PENDING}/{STATE}"
        store.store[cut] = MemoryFile(store, cut, b"cut")
    elif before == "stock":
        store.rm_file(f"{path}/{MANIFEST}")
    files, folders, outcomes = dict(store.store), list(store.pseudo_dirs), []
    for _ in failing_in_turn(store, lambda: save(path, "new", store.fs)):
        if before == "nothing":
            outcomes.append(None if not store.store else read(path, store.fs))
        else:
            outcomes.append(rc.load(locate(path, store.fs))[STATE])
        store.store, store.pseudo_dirs, store.written = dict(files), list(folders), []
    changes = [label for label, _ in itertools.groupby(outcomes)]
    assert changes == ([None] if before == "nothing" else ["old", "new"])
    assert read(path, store.fs) == "new" and len(store.written) == len(names_of("new")) + 1
    stale = [name for name in store.store if "only_old" in name or PENDING in name]
    assert len(stale) == (before == "stock")


def test_a_failed_read_is_neither_damage_nor_a_reason_to_fall_back(algorithm):
    store = Store()
    for name in ("checkpoint_000001", "checkpoint_000002"):
        algorithm.train()
        algorithm.save(locate(f"/run/{name}", store.fs))
    run = locate("/run", store.fs)
    for call in (algorithm.restore, rc.inspect, rc.verify, listing.overview):
        assert len(list(failing_in_turn(store, lambda call=call: call(run)))) > 5
    store.halves = f"/run/{name}/{STATE}"
    with pytest.raises(StorageError, match=r"expected \d+ bytes, received"):
        algorithm.restore(run)


def test_an_upload_that_the_store_cuts_short_is_an_error():
    save("/run", "old", (store := Store()).fs)
    store.halves = f"/run/{PENDING}/{STATE}"
    with pytest.raises(StorageError, match="found 3 bytes"):
        save("/run", "new", store.fs)
    assert read("/run", store.fs) == "old"


def test_a_failed_write_leaves_no_part_of_a_file():
    (file := locate("/run/history", (store := Store()).fs)).write(b"the first")
    for _ in failing_in_turn(store, lambda: file.write(b"the second")):
        assert file.read() in (b"the first", b"the second") and file.parent.files() == ["history"]
    assert file.read() == b"the second"


def test_a_failed_background_upload_is_raised(build):
    algorithm, store = build(brief("PPO", "old"), background=True), Store()
    store.fails = 4
    algorithm.save(locate("/run", store.fs))
    with pytest.raises(rc.CheckpointError, match=r"background save failed.*the real cause"):
        algorithm.stop()


def test_files_move_in_chunks_and_without_a_copy_on_the_server(monkeypatch):
    monkeypatch.setattr(location, "CHUNK", 7)
    monkeypatch.setattr(Store, "cp_file", super(MemoryFileSystem, Store()).cp_file)
    store = Store()
    for label in ("old", "new"):
        save("/run", label, store.fs)
    assert read("/run", store.fs) == "new"


@pytest.mark.parametrize(("code", "falls_back"), [(errno.EIO, True), (errno.EMFILE, False)])
def test_of_local_errors_only_a_bad_block_lets_a_resume_fall_back(
    code, falls_back, tmp_path, monkeypatch
):
    def open_(file, real=Location.open):
        if file.path.endswith(f"2/{STATE}"):
            raise OSError(code, os.strerror(code))
        return real(file)

    for number in (1, 2):
        save(tmp_path / f"checkpoint_{number}", str(number))
    monkeypatch.setattr(Location, "open", open_)
    if falls_back:
        assert read(tmp_path) == "1"
    else:
        with pytest.raises(StorageError, match=os.strerror(code)):
            read(tmp_path)


def test_a_reader_makes_about_as_many_requests_as_rays_download(build, gate, tmp_path):
    algorithm, run = build(brief("PPO", "new", "box")), gate.uri("count")
    list(rc.Run(run, every=1, keep=None).train(algorithm, 3))
    place = locate(uri := gate.uri("count/checkpoint_000003"))
    rays = len(gate.during(lambda: _download_from_fs_path(place.fs, place.path, str(tmp_path))))
    calls = {
        "restore": lambda: algorithm.restore(uri),
        "from_checkpoint": lambda: rc.PPO.from_checkpoint(uri).stop(),
        "load_algorithm": lambda: rc.load_algorithm(uri, trusted=True).stop(),
        "load_policy": lambda: rc.load_policy(uri),
        "restore of the run": lambda: algorithm.restore(run),
        "resume of the run": lambda: rc.Run(run, keep=None).resume(algorithm),
    }
    for name, call in calls.items():
        requests = gate.during(call)
        downloads = collections.Counter(key for verb, key in requests if verb == "GET" and key)
        assert set(downloads.values()) == {1}, (name, downloads)
        assert len(requests) <= rays + (20 if "run" in name else 2), name


def test_one_call_keeps_one_download_and_sees_its_own_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = Store()
    for label in "abc":
        save(f"/run/{label}", label, store.fs)
    with remembered.remembering():
        assert [read(f"/run/{label}", store.fs) for label in "abc"] == list("abc")
        kept = [file for file in tmp_path.iterdir() if b"xxh3" not in file.read_bytes()]
        assert len(kept) == len(names_of("c"))
        save("/run/c", "d", store.fs)
        assert read("/run/c", store.fs) == "d"
    assert not list(tmp_path.iterdir())


def test_a_key_for_one_run_or_one_checkpoint_is_enough(build, gate, said):
    gate.prefix, config = "jobs/7/", brief("PPO", "old", "box")
    for end in (2, 3):
        run, algorithm = rc.Run(gate.uri("jobs/7"), every=1, keep=1), build(config)
        list(run.train(algorithm, end))
    uri = gate.uri("jobs/7/checkpoint_000003")
    assert run.checkpoints == [uri]
    for gate.prefix in ("jobs/7/", "jobs/7/checkpoint_000003/"):
        path = gate.uri(gate.prefix)
        assert rc.verify(path).ok and rc.inspect(path)["iteration"] == 3
        assert CliRunner().invoke(main, ["list", path]).exit_code == 0
        assert acts_like(rc.load_policy(path), algorithm)
    algorithm.save(uri)
    algorithm.restore(uri)
    assert not [line for line in said() if "stay in" in line]
    with pytest.raises(StorageError, match="ACCESS_DENIED"):
        algorithm.restore(gate.uri("jobs/8"))


def test_a_file_name_that_is_not_utf_8(algorithm, tmp_path):
    name = os.fsdecode(b"r\xe9sum\xe9")
    for folder in (tmp_path, tmp_path / name, tmp_path / "checkpoint_000000"):
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.txt").write_text("mine")
    algorithm.save(folder)
    algorithm.restore(folder)
    list(rc.Run(tmp_path, every=1, keep=1).train(algorithm, algorithm.iteration + 2))
    for command in ("list", "verify", "inspect"):
        for path in (tmp_path, folder):
            assert CliRunner().invoke(main, [command, str(path)]).exit_code == 0
    assert (folder / f"{name}.txt").read_text() == "mine"


RUN = {"id": "a", "name": "b", "best": None, "mode": "max", "metrics": {}}
MISTYPED = {
    "iteration": {"iteration": "3"},
    "format_version": {"format_version": "7"},
    "files": {"files": []},
    "files/a": {"files": {"a": 1}},
    "files/a/size": {"files": {"a": {"size": "x", "xxh3": ""}}},
    "files/a/arrays": {"files": {"a": {"size": 9, "xxh3": "", "arrays": [[0, 10**15]]}}},
    "run": {"run": []},
    "run/mode": {"run": RUN | {"mode": "best"}},
    "run/metrics/x": {"run": RUN | {"metrics": {"x": None}}},
    "run/forks": {"run": RUN | {"forks": [[1]]}},
    "saved_at": {"saved_at": 10**400},
    "non_finite/0": {"non_finite": [1]},
}


@pytest.mark.parametrize("key", MISTYPED)
def test_a_mistyped_manifest_is_named(algorithm, key, tmp_path):
    algorithm.save(tmp_path)
    stated = manifest.read(locate(tmp_path)) | MISTYPED[key]
    own = xxhash.xxh3_128_hexdigest(json.dumps(stated, sort_keys=True).encode())
    (tmp_path / MANIFEST).write_text(json.dumps({**stated, "xxh3": own}))
    with pytest.raises(rc.CheckpointError, match=f"for {key}, found"):
        algorithm.restore(tmp_path)
    for command in ("list", "verify", "inspect"):
        result = CliRunner().invoke(main, [command, str(tmp_path)], catch_exceptions=False)
        assert result.exit_code == 1 and f"for {key}" in result.output


def test_an_oversized_manifest_is_refused_unread(algorithm, tmp_path):
    algorithm.save(tmp_path)
    os.truncate(tmp_path / MANIFEST, 2**40)
    with pytest.raises(rc.CheckpointError, match=f"found {2**40} bytes"):
        algorithm.restore(tmp_path)
    for command in ("list", "verify", "inspect"):
        result = CliRunner().invoke(main, [command, str(tmp_path)], catch_exceptions=False)
        assert result.exit_code == 1 and f"{2**40} bytes" in result.output
    algorithm.save(tmp_path)
    assert rc.verify(tmp_path).ok


MODULE = "learner_group/learner/rl_module/default_policy"
PARTS = {
    "old": ["policies", "policies/default_policy/policy_state.pkl"],
    "new": ["learner_group", MODULE, "env_runner", "env_runner/module_to_env_connector"],
}


@pytest.mark.parametrize("stack", STACKS)
def test_list_and_verify_agree_on_a_stock_checkpoint_that_lacks_a_part(build, stack, tmp_path):
    config = brief("PPO", stack).checkpointing(checkpoint_trainable_policies_only=stack == "old")
    build(config, stock=True).save(str(whole := tmp_path / "whole"))
    assert CliRunner().invoke(main, ["list", str(whole)]).exit_code == 0
    for number, part in enumerate(PARTS[stack]):
        path = shutil.copytree(whole, tmp_path / str(number))
        (shutil.rmtree if (path / part).is_dir() else os.unlink)(path / part)
        (difference,) = rc.verify(path).differences
        listed = CliRunner().invoke(main, ["list", str(path)])
        assert listed.exit_code == 1 and difference.path in listed.output
        assert difference.path.startswith(part.partition("/")[0])
        facts = rc.inspect(path)
        assert facts["algorithm"] == "PPO" and facts["version"] and len(facts["damage"]) == 1
