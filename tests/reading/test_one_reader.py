"""Every entry point takes the same bytes for a checkpoint, and the same checkpoints for good."""

import fcntl
import json
import os
import pickle
import shutil

import fsspec
import numpy as np
import pyarrow.fs
import pytest
from click.testing import CliRunner
from ray import cloudpickle
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.tune import Checkpoint

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.storage import commit, manifest
from rllib_ckpt.storage.location import locate
from tests.configs import STACKS, same, tiny, weights_of
from tests.reading.litter import POINTER, SIDECAR

WEIGHTS = {
    "new": "learner_group/learner/rl_module/default_policy/module_state.pkl",
    "old": "policies/default_policy/policy_state.pkl",
}


class Saved:
    """An Algorithm, and its checkpoints at a few iterations."""

    def __init__(self, stack, is_ours, folder):
        config = tiny("PPO", stack, seed=1 + is_ours)
        self.algorithm = (rc.enable(config, verify_every=0) if is_ours else config).build_algo()
        self.stack, self.folder = stack, folder
        for iteration in (9, 12):
            self.algorithm._iteration = iteration - 1
            self.algorithm.train()
            self.algorithm.save(str(folder / str(iteration)))

    def copy(self, target, iteration=12):
        return shutil.copytree(self.folder / str(iteration), target, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def runs(cluster, tmp_path_factory):
    runs = {
        (writer, stack): Saved(stack, writer == "ours", tmp_path_factory.mktemp(writer))
        for writer in ("ours", "stock")
        for stack in STACKS
    }
    yield runs
    for run in runs.values():
        run.algorithm.stop()


@pytest.fixture(params=["ours-new", "ours-old", "stock-new", "stock-old"])
def saved(runs, request):
    return runs[tuple(request.param.split("-"))]


def command(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def served(path):
    return rc.load_policy(path)._actor.network.state_dict()


def edit(checkpoint, name, change):
    """Change a file's contents, and make the manifest agree."""
    change(contents := pickle.loads((checkpoint / name).read_bytes()))
    (checkpoint / name).write_bytes(cloudpickle.dumps(contents))
    if (file := checkpoint / "rllib_ckpt.json").exists():
        facts = json.loads(file.read_text())
        del facts["xxh3"]
        files = facts.pop("files") | {name: manifest.measure(locate(checkpoint / name))}
        file.write_bytes(manifest.encode(facts, files))


@pytest.mark.parametrize("writer", ["ours", "stock"])
@pytest.mark.parametrize("stack, other", [STACKS, STACKS[::-1]])
def test_what_an_earlier_save_left_is_not_read(runs, writer, stack, other, tmp_path):
    used = runs["stock", other].copy(tmp_path / "used")
    runs[writer, stack].copy(used)
    clean = runs[writer, stack].folder / "12"
    assert same(served(used), served(clean)) and rc.verify(used).ok
    assert json.loads(command("inspect", used, "--json").stdout)["stack"] == stack
    assert rc.load(used).keys() == rc.load(clean).keys() and rc.diff(used, clean) == []
    (algorithm := runs["ours", stack].algorithm).restore(used)
    restored = weights_of(algorithm)
    algorithm.restore(clean)
    assert same(restored, weights_of(algorithm))


def test_the_users_files_are_shown_but_are_no_damage(runs, tmp_path):
    path = runs["ours", "new"].copy(tmp_path)
    (path / "notes.json").write_text('{"seed": 3}')
    (path / "half.pkl").write_bytes(b"\x80\x05]")
    assert rc.load(path)["notes.json"] == {"seed": 3} and command("inspect", path).exit_code == 0


def test_what_macos_leaves_is_ignored(saved, tmp_path):
    path = saved.copy(tmp_path / "checkpoint_000001")
    for file in list(path.rglob("*")):
        file.with_name(f"._{file.name}").write_bytes(SIDECAR)
    (unzipped := tmp_path / "__MACOSX" / path.name).mkdir(parents=True)
    (unzipped / "._algorithm_state.pkl").write_bytes(SIDECAR)
    assert rc.diff(tmp_path, saved.folder / "12") == [] and rc.verify(tmp_path).ok


READERS = {
    "load": rc.load,
    "load_policy": rc.load_policy,
    "a component": lambda path: rc.load(path / "learner_group"),
    "verify": rc.verify,
    "diff": lambda path: rc.diff(path, {}),
    "inspect": lambda path: command("inspect", path),
    "export": lambda path: command("export", path, path.with_name("weights.safetensors")),
}


@pytest.mark.parametrize("name", READERS)
def test_a_reader_holds_the_lock_for_each_file(runs, name, tmp_path, monkeypatch):
    path, locked = runs["ours", "new"].copy(tmp_path / "checkpoint"), []

    def stream(folder, file, origin, stream=manifest.stream):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked.append(False)
        except BlockingIOError:
            locked.append(True)
        os.close(descriptor)
        return stream(folder, file, origin)

    monkeypatch.setattr(manifest, "stream", stream)
    READERS[name](path)
    assert set(locked) == {True}


@pytest.mark.timeout(20)
def test_a_save_under_way_holds_up_no_reader_and_survives_another_save(runs, tmp_path):
    path, saved = runs["ours", "old"].copy(tmp_path, 9), runs["ours", "old"].algorithm
    with commit.replacing(locate(path)) as draft:
        with draft.open("algorithm_state.pkl") as stream:
            stream.write(pickle.dumps("last"))
        assert rc.load(path)["rllib_ckpt.json"]["iteration"] == 9
        assert rc.load(draft.folder) == {"algorithm_state.pkl": "last"}
        saved.save(path)
    assert rc.load(path)["algorithm_state.pkl"] == "last" and not list(path.glob(".*"))


def test_without_a_lock_a_save_in_between_is_an_error(runs, tmp_path):
    with newest.opened(runs["ours", "new"].copy(tmp_path, 9)) as source:
        source.check_unread()
        runs["ours", "new"].copy(tmp_path, 12)
        with pytest.raises(rc.CheckpointError, match="checksum"), source.open(WEIGHTS["new"]):
            pass


class SavingAtOnce(RLlibCallback):
    def on_algorithm_init(self, *, algorithm, **kwargs):
        algorithm.save(os.environ["SAVE_TO"])

    def on_checkpoint_loaded(self, *, algorithm, **kwargs):
        algorithm._iteration += 100
        algorithm.save(os.environ["SAVE_TO"])


@pytest.mark.timeout(60)
def test_a_callback_may_save_during_load_algorithm(runs, tmp_path, monkeypatch, trusted=True):
    monkeypatch.setenv("SAVE_TO", str(runs["ours", "new"].copy(tmp_path)))
    rc.load_algorithm(tmp_path, callbacks=SavingAtOnce, trusted=True).stop()
    assert rc.load(tmp_path)["rllib_ckpt.json"]["iteration"] == 112


@pytest.mark.parametrize(
    "older, newer",
    [("checkpoint_000009", "final"), ("iter_9", "iter_12"), ("checkpoint-7", "checkpoint-3")],
)
def test_the_newest_goes_by_its_own_iteration(runs, saved, older, newer, tmp_path, caplog):
    caplog.set_level("INFO", "rllib_ckpt")
    saved.copy(tmp_path / newer, 12)
    for file in saved.copy(tmp_path / older, 9).iterdir():
        file.touch()  # as a clone does
    (algorithm := runs["ours", saved.stack].algorithm).restore(tmp_path)
    assert algorithm.iteration == 12
    assert {r.levelname for r in caplog.records if f"Using {tmp_path / newer}," in r.message} == {
        "INFO"
    }
    assert rc.verify(tmp_path).newest_good == [str(tmp_path / newer)]


@pytest.mark.parametrize("mark", ["trial/params.json", "tuner.pkl"])
def test_tunes_numbers_count_where_the_iteration_went_backwards(runs, mark, tmp_path):
    runs["ours", "new"].copy(tmp_path / "trial/checkpoint_000000", 12)
    exploited = runs["ours", "new"].copy(tmp_path / "trial/checkpoint_000001", 9)
    (tmp_path / mark).touch()
    assert newest.find(locate(tmp_path)) == locate(exploited)


SPOIL = {
    "missing": lambda file: file.unlink(),
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2),
}


@pytest.mark.parametrize("kind", SPOIL)
def test_all_agree_on_each_file_that_is_spoilt(saved, kind, tmp_path):
    older = saved.copy(tmp_path / "checkpoint-1", 9)
    names = [file.relative_to(older) for file in older.rglob("*.pkl")]
    assert len(names) >= 2
    for name in names:
        SPOIL[kind]((path := saved.copy(tmp_path / "checkpoint-2")) / name)
        result = command("inspect", path, "--json")
        assert not rc.verify(path).ok and result.exit_code == 1, name
        facts = json.loads(result.stdout)
        assert str(name) in facts["damage"][0]
        assert len(facts["modules"]) == (str(name) != WEIGHTS[saved.stack]), name
        assert newest.find(locate(tmp_path)) == locate(older), name
    report = rc.verify(tmp_path)
    assert not report.ok and report.newest_good == [str(older)]


@pytest.mark.parametrize("kind", SPOIL)
@pytest.mark.parametrize("writer", ["ours", "stock"])
def test_only_training_needs_the_optimizers_file(runs, writer, kind, tmp_path):
    saved, run = runs[writer, "new"], tmp_path / "run"
    SPOIL[kind]((path := saved.copy(run / "checkpoint_000001")) / "learner_group/learner/state.pkl")
    whole = saved.folder / "12"
    assert same(served(path), served(whole)) and same(served(run), served(whole))
    assert rc.evaluate(path, episodes=1).returns == rc.evaluate(whole, episodes=1).returns
    rc.export(path, weights := tmp_path / "weights.safetensors")
    assert command("diff", weights, path).stdout.startswith("The weights are identical.")
    shown = command("inspect", run).stdout
    assert "default_policy: " in shown and "learner/state.pkl" in shown
    for train_on in (runs["ours", "new"].algorithm.restore, lambda p: rc.export(p, run / "plain")):
        with pytest.raises(rc.CheckpointError, match=r"learner/state\.pkl"):
            train_on(path)
    SPOIL[kind](path / WEIGHTS["new"])
    with pytest.raises(rc.CheckpointError, match=r"module_state\.pkl"):
        rc.load_policy(path)


def test_diff_says_first_whether_the_weights_are_identical(saved, tmp_path):
    def verdict(other):
        text, as_json = (command("diff", path, other, *flag).stdout for flag in ([], ["--json"]))
        return text.splitlines()[0], next(iter(json.loads(as_json).items()))[1]

    edit(path := saved.copy(tmp_path), "algorithm_state.pkl", lambda state: state.update(more=1))
    assert verdict(saved.folder / "12") == ("The weights are identical.", True)
    assert verdict(saved.folder / "9") == ("The weights differ.", False)
    SPOIL["cut"](path / WEIGHTS[saved.stack])
    assert verdict(saved.folder / "12")[1] is None


@pytest.mark.parametrize("name", ["env_runner", "env_runner/env_to_module_connector"])
def test_a_stock_checkpoint_that_lacks_a_folder(runs, name, tmp_path):
    shutil.rmtree(runs["stock", "new"].copy(tmp_path) / name)
    assert not rc.verify(tmp_path).ok and command("inspect", tmp_path).exit_code == 1


def test_stock_weights_with_nan_are_passed_over(runs, tmp_path, said):
    older, newer = (runs["stock", "new"].copy(tmp_path / str(n), n) for n in (9, 12))
    edit(newer, WEIGHTS["new"], lambda weights: weights["pi.net.mlp.0.bias"].fill(np.nan))
    assert newest.find(locate(tmp_path)) == locate(older) and "NaN or Inf" in said()[0]
    assert rc.verify(tmp_path).newest_good == [str(older)]


def test_a_git_lfs_pointer_is_named(runs, saved, tmp_path):
    (saved.copy(tmp_path) / WEIGHTS[saved.stack]).write_bytes(POINTER)
    for call in (rc.load, rc.load_policy, runs["ours", saved.stack].algorithm.restore):
        with pytest.raises(rc.CheckpointError, match="git lfs pull"):
            call(tmp_path)
    assert (
        "Git LFS" in str(rc.verify(tmp_path)) and "Git LFS" in command("inspect", tmp_path).output
    )


@pytest.mark.parametrize("name", ["rllib_ckpt.json", *WEIGHTS.values()])
def test_an_error_names_the_remote_path_and_not_the_download(runs, name, tmp_path):
    saved = runs["ours", "old" if name == WEIGHTS["old"] else "new"]
    os.truncate(saved.copy(tmp_path) / name, 100)
    remote = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fsspec.filesystem("file")))
    for call in (saved.algorithm.restore, rc.PPO.from_checkpoint, rc.load_policy):
        with pytest.raises(rc.CheckpointError, match=f"://{tmp_path} is damaged.*{name}"):
            call(Checkpoint(str(tmp_path), remote))


def with_model(saved, path, **settings):
    """A copy whose network has other settings than its weights were made with."""

    def change(contents):
        if saved.stack == "old":
            contents["policy_spec"]["config"]["model"].update(settings)
        else:
            contents["ctor_args_and_kwargs"][1]["model_config"].update(settings)

    name = WEIGHTS[saved.stack].replace("module_state", "class_and_ctor_args")
    edit(saved.copy(path), name, change)
    return path


def test_weights_that_do_not_fit_fail_verify(saved, tmp_path):
    (difference,) = rc.verify(with_model(saved, tmp_path, fcnet_hiddens=[9])).differences
    assert "has shape [8, 4], the model's is [9, 4]" in difference.found


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("widths", [[10**6] * 2, [2000] * 1000], ids=["wide", "deep"])
def test_a_huge_network_is_refused_before_it_is_built(runs, stack, widths, tmp_path):
    path = with_model(runs["ours", stack], tmp_path, fcnet_hiddens=widths)
    for call in (rc.load_policy, rc.load_algorithm):
        with pytest.raises(rc.CheckpointError, match="its settings ask for more than"):
            call(path)
    assert not rc.verify(path, trusted=True).ok
