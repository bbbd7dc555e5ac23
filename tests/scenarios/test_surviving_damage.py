"""After damage, a kill or a full disk, a restore gives a whole checkpoint or a clear error."""

import concurrent.futures
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys

import pytest
import torch

import rllib_ckpt as rc
from rllib_ckpt.state.compare import compare
from rllib_ckpt.storage import commit
from rllib_ckpt.storage.files import MemorySink
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.reader import is_whole
from tests.configs import STACKS, brief, learner_of, optimizer_of, same, tiny, weights_of


class Run:
    """An Algorithm, an older and a newer checkpoint of it, and what each holds."""

    def __init__(self, stack, folder):
        config = tiny("DQN", stack, "filter", store_buffer_in_checkpoints=True)
        self.algorithm = rc.enable(config, verify_every=0).build_algo()
        self.older, self.newer, self.held = folder / "older", folder / "newer", {}
        for path in (self.older, self.newer):
            self.algorithm.train()
            self.algorithm.save(path)
            self.held[path] = self.now()

    def now(self):
        moments = [each["exp_avg"].clone() for each in optimizer_of(self.algorithm).state.values()]
        counts = self.algorithm.iteration, len(self.algorithm.local_replay_buffer)
        return weights_of(self.algorithm), moments, counts

    def holds(self, path):
        return compare(self.held[path], self.now()) == []

    def files(self):
        return sorted(f.relative_to(self.newer) for f in self.newer.rglob("*") if f.is_file())


@pytest.fixture(scope="module", params=STACKS)
def run(cluster, request, tmp_path_factory):
    yield (run := Run(request.param, tmp_path_factory.mktemp("run")))
    run.algorithm.stop()


def flipped(file, run, name):
    data = bytearray(file.read_bytes())
    data[random.Random(str(name)).randrange(len(data))] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "deleted": lambda file, run, name: file.unlink(),
    "flipped": flipped,
    "truncated": lambda file, run, name: os.truncate(file, file.stat().st_size // 2),
    "older": lambda file, run, name: shutil.copyfile(run.older / name, file),
}


def assert_refused(run, path, match=None):
    with pytest.raises(rc.CheckpointError, match=match):
        run.algorithm.restore(path)
    assert run.holds(run.older) and not rc.verify(path).ok


@pytest.mark.parametrize("kind", DAMAGE)
def test_each_damaged_file_is_named_and_nothing_changes(run, kind, tmp_path):
    run.algorithm.restore(run.older)
    tried = 0
    for position, name in enumerate(run.files()):
        file = shutil.copytree(run.newer, tmp_path / str(position)) / name
        DAMAGE[kind](file, run, name)
        if not file.exists() or file.read_bytes() != (run.newer / name).read_bytes():
            # With another checkpoint's manifest, it is the other files that do not match.
            named = None if name.name == "rllib_ckpt.json" else str(name)
            assert_refused(run, tmp_path / str(position), named)
            tried += 1
    assert tried >= 4


def test_each_deleted_folder(run, tmp_path):
    run.algorithm.restore(run.older)
    folders = {folder for name in run.files() for folder in name.parents[:-1]}
    for position, name in enumerate(folders):
        shutil.rmtree(shutil.copytree(run.newer, tmp_path / str(position)) / name)
        assert_refused(run, tmp_path / str(position), str(name))
    assert len(folders) >= 2


def test_a_newer_format_is_refused(run, tmp_path):
    file = shutil.copytree(run.newer, tmp_path / "next") / "rllib_ckpt.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "format_version": 99}))
    run.algorithm.restore(run.older)
    assert_refused(run, file.parent, "format version 99.*Upgrade")


CHANGES = ("open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir")


def save_and_die(algorithm, path, at):
    """In a fork, SIGKILL just before the save's `at`-th change to the disk. False if it ended."""
    if (child := os.fork()) == 0:
        count = itertools.count()

        def watch(event, args):
            reading = event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)
            if event in CHANGES and not reading and next(count) == at:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            algorithm.save_to_path(path)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_every_boundary_leaves_the_old_or_the_new(run, stride, tmp_path):
    outcomes = []
    for at in itertools.count(step=stride):
        path = shutil.copytree(run.older, tmp_path / str(at))
        (path / "notes.txt").write_text("mine")
        run.algorithm.restore(run.newer)
        if not save_and_die(run.algorithm, path, at):
            break
        run.algorithm.restore(path)
        outcomes.append(run.holds(run.newer))
        assert outcomes[-1] or run.holds(run.older)
        run.algorithm.save(path)  # which clears up after the kill
        assert not list(path.glob(".*")) and (path / "notes.txt").read_text() == "mine"
    assert outcomes == sorted(outcomes) and set(outcomes) == {False, True}


@pytest.mark.parametrize("limit", [0, 2000, 10_000])
def test_a_full_disk_leaves_the_old(run, limit, tmp_path):
    path = shutil.copytree(run.older, tmp_path / "full")
    run.algorithm.restore(run.newer)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(rc.CheckpointError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        try:
            run.algorithm.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    run.algorithm.restore(path)
    assert run.holds(run.older) and not list(path.glob(".*"))


def test_non_finite_weights_replace_nothing(run, tmp_path, said):
    path = shutil.copytree(run.older, tmp_path / "checkpoint_000001")
    optimizer_of(run.algorithm).param_groups[0]["params"][0].data[0] = torch.inf
    with pytest.raises(rc.CheckpointError, match="NaN or Inf"):
        run.algorithm.save(path)
    run.algorithm.save(tmp_path / "checkpoint_000002")
    assert "NaN or Inf" in said()[0] and rc.verify(tmp_path).newest_good == [str(path)]
    run.algorithm.restore(tmp_path)
    assert run.holds(run.older) and "Falling back" in said()[-1]


@pytest.mark.parametrize("stack", STACKS)
def test_two_writers_do_not_mix(build, stack, tmp_path):
    writers = [build(brief("PPO", stack, seed=seed), 1) for seed in (1, 2)]
    reader = build(brief("PPO", stack))
    writers[0].save(tmp_path)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(lambda w: [w.save(tmp_path) for _ in range(8)], w) for w in writers]
        for _ in range(8):
            reader.restore(tmp_path)
            assert any(same(weights_of(reader), weights_of(writer)) for writer in writers)
    assert all(job.result() for job in jobs) and rc.verify(tmp_path).ok


class Fragile(rc.PPO):
    def load_checkpoint(self, checkpoint_dir):
        super().load_checkpoint(checkpoint_dir)
        raise KeyError("my_table")


@pytest.mark.parametrize("stack", STACKS)
def test_a_restore_that_fails_at_its_end_changes_no_bit_of_the_run(build, stack, tmp_path):
    ends = []
    for fail in (False, True):
        (config := tiny("PPO", stack, "filter", "schedules")).algo_class = Fragile
        (algorithm := build(config, 1, exact_resume=True)).save(tmp_path)
        algorithm.train()
        if fail:
            with pytest.raises(rc.CheckpointError, match="my_table"):
                algorithm.restore(tmp_path)
        assert algorithm.train()["training_iteration"] == 3
        ends.append(weights_of(algorithm))
    assert same(*ends)


def with_activation(stack, activation):
    model = {"fcnet_hiddens": [8], "head_fcnet_hiddens": [8], "fcnet_activation": activation}
    if stack == "new":
        return brief().rl_module(model_config=model)
    return brief("PPO", "old").training(model={"fcnet_activation": activation})


@pytest.mark.parametrize("stack", STACKS)
def test_the_probe_catches_tanh_changed_to_relu(build, stack, tmp_path, said):
    (saved := build(with_activation(stack, "tanh"), 1)).save(tmp_path)
    relu = build(with_activation(stack, "relu"), 1)
    before = weights_of(relu)
    with pytest.raises(rc.CheckpointError, match=r"probe/default_policy.*accept_changed_outputs"):
        relu.restore(tmp_path)
    assert same(weights_of(relu), before)
    (relu := build(with_activation(stack, "relu"), accept_changed_outputs=True)).restore(tmp_path)
    assert same(weights_of(relu), weights_of(saved)) and "Accepting changed" in said()[0]


def test_the_probe_catches_edited_model_code(build, tmp_path):
    (algorithm := build(brief(), 1)).save(tmp_path)
    module = learner_of(algorithm).module["default_policy"]
    module.vf.register_forward_hook(lambda layer, inputs, output: output * 1.01)
    with pytest.raises(rc.CheckpointError, match="compute_values"):
        algorithm.restore(tmp_path)


def test_msgpack_is_refused(build, tmp_path):
    with pytest.raises(rc.CheckpointError, match="msgpack"):
        build(brief()).save_to_path(tmp_path, use_msgpack=True)


def test_an_empty_folder_is_not_the_checkpoint_around_it(run, tmp_path):
    (best := shutil.copytree(run.newer, tmp_path / "out") / "best").mkdir()
    with pytest.raises(rc.CheckpointError, match="holds no checkpoint"):
        run.algorithm.restore(best)


@pytest.mark.parametrize("size", [None, 100])
def test_a_copy_that_stopped_before_the_manifest_is_passed_over(run, size, tmp_path):
    shutil.copytree(run.older, tmp_path / "checkpoint_000000")
    partial = shutil.copytree(run.newer, tmp_path / "checkpoint_000001")
    (partial / "rllib_ckpt.json").unlink()
    state = partial / "algorithm_state.pkl"
    os.truncate(state, size) if size else state.unlink()
    run.algorithm.restore(tmp_path)
    assert run.holds(run.older)


def test_a_draft_that_loses_a_file_is_not_committed(tmp_path):
    with (
        pytest.raises(rc.CheckpointError, match="vanished"),
        commit.replacing(locate(tmp_path)) as draft,
    ):
        with draft.open("state.pkl") as stream:
            stream.write(b"half")
        os.unlink(f"{draft.folder}/state.pkl")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("head", [0, 777])
def test_large_arrays_arrive_whole(head, tmp_path):
    data = random.Random(0).randbytes(9_000_001)
    with commit.replacing(locate(tmp_path)) as draft, draft.open("large") as stream:
        for part in (data[:head], data[head:-5], data[-5:]):
            stream.write(part)
    assert (tmp_path / "large").read_bytes() == data and is_whole(locate(tmp_path))
    with (sink := MemorySink()).open("large") as stream:
        stream.write(data * 2)
    assert sink.files["large"].data.tobytes() == data * 2
