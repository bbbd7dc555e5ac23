"""One call hashes each file once, and reads no replay buffer for which it has no use."""

import collections
import os
import shutil

import fsspec
import pyarrow.fs
import pytest
import xxhash
from click.testing import CliRunner

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.rllib.networks import refill
from rllib_ckpt.storage import manifest
from rllib_ckpt.storage.location import Location, locate
from rllib_ckpt.storage.names import is_buffer_file
from tests.configs import STACKS, tiny

OLDER, NEWEST = "checkpoint_000001", "checkpoint_000002"
BUFFER = "local_replay_buffer.pkl"


def config(stack, stores=True):
    built = rc.enable(tiny("DQN", stack), save_buffer=stores)
    model = {"fcnet_hiddens": [160, 160]}  # pickle then hands the weights over as large arrays
    return built.rl_module(model_config=model) if stack == "new" else built.training(model=model)


@pytest.fixture(scope="module", params=STACKS)
def original(request, cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    algorithm = rc.enable(config(request.param), verify_every=0).build_algo()
    list(rc.Run(folder, every=1).train(algorithm, 2))
    algorithm.stop()
    return request.param, folder


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.setattr(refill, "SMALLEST_FILE", 0)
    return shutil.copytree(original[1], tmp_path / "run")


@pytest.fixture
def target(original, build):
    return lambda stores=False: build(config(original[0], stores))


@pytest.fixture
def hashed(monkeypatch):
    """`hashed(checkpoint)` tells how often each of its files was hashed, by their checksums."""
    counts, real = collections.Counter(), xxhash.xxh3_128

    class Counting:
        def __init__(self, *args):
            self.digest = real(*args)
            self.update = self.digest.update

        def hexdigest(self):
            counts[self.digest.hexdigest()] += 1
            return self.digest.hexdigest()

    def hashed(checkpoint):
        files = manifest.read(locate(checkpoint))["files"]
        states = {n: e for n, e in files.items() if "arrays" in e or is_buffer_file(n)}
        return {name: counts[entry["xxh3"]] for name, entry in states.items()}

    monkeypatch.setattr(xxhash, "xxh3_128", Counting)
    return hashed


def command(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


WITHOUT_BUFFER = {
    "restore": lambda run, target: target().restore(run),
    "resume": lambda run, target: rc.Run(run).resume(target()),
    "load_policy": lambda run, _: rc.load_policy(run),
    "evaluate": lambda run, _: rc.evaluate(run, episodes=1, max_steps=2),
    "evaluate --all": lambda run, _: command("evaluate", run, "--all", "--episodes", 1),
    "export": lambda run, _: rc.export(run, run.parent / "policy.safetensors"),
    "warm_start": lambda run, target: rc.warm_start(target(), run),
    "load_algorithm": lambda run, _: rc.load_algorithm(
        run / NEWEST, save_buffer=False, trusted=True
    ).stop(),
}
WITH_BUFFER = {
    "restore": lambda run, target: target(stores=True).restore(run),
    "resume": lambda run, target: rc.Run(run).resume(target(stores=True)),
    "load_algorithm": lambda run, _: rc.load_algorithm(run, trusted=True).stop(),
    "load": lambda run, _: rc.load(run),
    "inspect": lambda run, _: rc.inspect(run),
    "verify": lambda run, _: rc.verify(run / NEWEST),
}


@pytest.mark.parametrize("reader", WITHOUT_BUFFER)
def test_an_unused_buffer_is_not_hashed_and_the_rest_once(run, target, hashed, reader):
    WITHOUT_BUFFER[reader](run, target)
    counts = hashed(run / NEWEST)
    assert len(counts) > 1 and counts == {name: int(not is_buffer_file(name)) for name in counts}


@pytest.mark.parametrize("reader", WITH_BUFFER)
def test_any_other_reader_hashes_everything_once(run, target, hashed, reader):
    WITH_BUFFER[reader](run, target)
    counts = hashed(run / NEWEST)
    assert BUFFER in counts and set(counts.values()) == {1}


def test_only_a_restore_that_uses_a_damaged_buffer_falls_back(run, target, said):
    flip(run / NEWEST / BUFFER)
    (without := target()).restore(run)
    assert without.iteration == 2 and not any("Falling back" in line for line in said())
    with pytest.raises(rc.CheckpointError, match=f"{BUFFER}: expected checksum"):
        (algorithm := target(stores=True)).restore(run / NEWEST)
    assert algorithm.iteration == 0 and rc.Run(run).resume(algorithm) and algorithm.iteration == 1
    assert any("Falling back" in line and BUFFER in line for line in said())


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, 2000)])
def test_an_unused_buffer_must_be_there_with_its_size_except_to_act(run, target, harm):
    harm(run / NEWEST / BUFFER)
    rc.load_policy(run / NEWEST)
    with pytest.raises(rc.CheckpointError, match=BUFFER):
        (algorithm := target()).restore(run / NEWEST)
    algorithm.restore(run)
    assert algorithm.iteration == 1


def test_an_unused_buffer_is_not_downloaded(run, target, monkeypatch):
    opened, real = [], Location.on_disk
    monkeypatch.setattr(Location, "on_disk", lambda self: opened.append(self.path) or real(self))
    store = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fsspec.filesystem("file")))
    (algorithm := target()).restore(locate(str(run), store))
    assert algorithm.iteration == 2 and opened and not any(map(is_buffer_file, opened))


def test_a_file_that_changes_after_its_match_is_hashed_again(run):
    with newest.opened(run) as source:
        name = next(name for name, entry in source.entries.items() if "arrays" in entry)
        source.read(name)
        before = (file := run / NEWEST / name).stat()
        flip(file)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(rc.CheckpointError, match="checksum"):
            source.read(name)
