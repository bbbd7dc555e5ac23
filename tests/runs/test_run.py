"""`Run`: resuming or starting, and which checkpoints stay."""

import datetime
import itertools
import math
import os
import pickle
import shutil
import subprocess
import sys
import threading

import pytest
from ray.rllib.algorithms.algorithm import Algorithm

import rllib_ckpt as rc
from rllib_ckpt.storage import finding, unfinished
from rllib_ckpt.storage.location import Location, locate
from tests.configs import STACKS, brief, learner_of, same, tiny, weights_of

RETURN = "env_runners/episode_return_mean"
OWN_FILES = [".rllib_ckpt.run", "events.out.tfevents.rllib_ckpt", "run_history.jsonl"]


def numbers(folder):
    return [int(path.name[-6:]) for path in sorted(folder.glob("checkpoint_??????"))]


def others(names):
    """What a run's folder holds beside the run's own files, which must be there."""
    names = set(names)
    assert names >= set(OWN_FILES)
    return sorted(names - set(OWN_FILES))


def iterations_of(results):
    return [result["training_iteration"] for result in results]


def train_with_scores(run, algorithm, scores):
    """`scores` has one for each iteration from the first on."""
    for result in run.train(algorithm, len(scores)):
        result["score"] = scores[algorithm.iteration - 1]


def flip(checkpoint):
    data = bytearray((file := checkpoint / "algorithm_state.pkl").read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_it_starts_or_resumes_and_says_which(build, stack, tmp_path, said):
    def start():
        return rc.Run(tmp_path / "run", every=2), build(tiny("PPO", stack), exact_resume=True)

    run, algorithm = start()
    assert (run.latest, run.best, run.checkpoints) == (None, None, [])
    assert iterations_of(run.train(algorithm, 3)) == [1, 2, 3]
    assert "Starting afresh" in said()[0] and numbers(tmp_path / "run") == [2, 3]
    algorithm.train()
    last = algorithm.train()
    run, resumed = start()
    assert iterations_of(run.train(resumed, 5)) == [4, 5]
    assert f"Resumed from {tmp_path}/run/checkpoint_000003 at iteration 3." in said()
    assert run.checkpoints == [tmp_path / f"run/checkpoint_00000{n}" for n in (2, 3, 4, 5)]
    assert same(weights_of(resumed), weights_of(algorithm))
    facts = rc.inspect(run.latest)
    assert (facts["steps"], facts["return"]) == (320, last["env_runners"]["episode_return_mean"])
    run, finished = start()
    assert list(run.train(finished, 5)) == [] and finished.iteration == 5


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("mode, best", [("max", 2), ("min", 4)])
def test_the_newest_and_the_best_stay_across_restarts(build, tmp_path, background, mode, best):
    scores = [math.nan, 9, 3, 1, math.inf, 4, math.nan, 5]
    for end in (3, 6, 8):
        run = rc.Run(tmp_path, every=1, keep=2, best="score", mode=mode)
        train_with_scores(run, build(brief(), background=background), scores[:end])
    assert numbers(tmp_path) == [best, 7, 8]
    assert run.best == rc.Run(tmp_path).best == tmp_path / f"checkpoint_00000{best}"
    assert [path.name for path in tmp_path.glob(".*")] == [".rllib_ckpt.run"]


def test_it_deletes_only_what_it_wrote(build, tmp_path):
    folder, algorithm = tmp_path / "run", build(brief())
    list(rc.Run(tmp_path / "other", every=1).train(build(brief()), 1))
    run = rc.Run(folder, every=1, keep=1)
    for _ in run.train(algorithm, 6):
        if algorithm.iteration == 3:
            shutil.rmtree(folder / "checkpoint_000001", ignore_errors=True)
            shutil.copytree(tmp_path / "other/checkpoint_000001", folder / "checkpoint_000001")
            shutil.copytree(folder / "checkpoint_000002", folder / "checkpoint_000000")
            (folder / "checkpoint_000002" / "notes.txt").write_text("mine")
        if algorithm.iteration == 4:
            algorithm.save(folder / "checkpoint_000004")
    assert sorted(each.name[-2:] for each in run.checkpoints) == ["00", "01", "04", "06"]
    assert os.listdir(folder / "checkpoint_000002") == ["notes.txt"]
    assert rc.verify(folder).ok


def test_damage_is_passed_over_and_takes_no_good_ones_place(build, tmp_path, said):
    train_with_scores(rc.Run(tmp_path, every=1), build(brief()), [1, 2, 3, 4])
    flip(tmp_path / "checkpoint_000004")
    flip(tmp_path / "checkpoint_000002")
    run = rc.Run(tmp_path, every=1, keep=2, best="score")
    assert run.latest == run.best == tmp_path / "checkpoint_000003"
    algorithm = build(brief())
    assert run.resume(algorithm) and algorithm.iteration == 3
    assert any("Falling back" in message for message in said())
    assert numbers(tmp_path) == [1, 2, 3, 4]
    train_with_scores(run, algorithm, [1, 2, 3, 0, 0])
    assert numbers(tmp_path) == [3, 4, 5] and rc.verify(tmp_path).ok


@pytest.mark.parametrize("damage", [flip, lambda path: (path / "rllib_ckpt.json").unlink()])
def test_only_damaged_checkpoints_are_never_a_fresh_start(build, tmp_path, damage):
    list(rc.Run(tmp_path, every=1).train(build(brief()), 2))
    for checkpoint in tmp_path.glob("checkpoint_*"):
        damage(checkpoint)
    with pytest.raises(rc.CheckpointError, match=r"No checkpoint in .* is good"):
        next(rc.Run(tmp_path, keep=1).train(build(brief()), 3))
    assert numbers(tmp_path) == [1, 2]


def test_a_first_save_that_was_killed_is_a_fresh_start(build, tmp_path):
    unfinished.mark(locate(tmp_path / "checkpoint_000010"))
    (tmp_path / "checkpoint_000010" / ".rllib_ckpt.draft-0").mkdir(parents=True)
    assert not rc.Run(tmp_path).resume(build(brief())) and numbers(tmp_path) == []


def test_diverged_weights_push_out_no_good_checkpoint(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, keep=1, best="score"), build(brief(), 1)
    good = run.save(algorithm, {"score": 0})
    next(learner_of(algorithm).module["default_policy"].parameters()).data.fill_(math.nan)
    for algorithm._iteration in (2, 3):
        run.save(algorithm, {"score": 1})
    assert run.latest == run.best == good and numbers(tmp_path) == [1, 3]


def test_a_kill_at_any_step_of_a_deletion_leaves_nothing_that_passes_for_good(build, tmp_path):
    list(rc.Run(tmp_path / "0", every=1).train(build(brief("PPO", "old")), 2))

    class Killed(BaseException): ...

    for step in itertools.count(1):
        folder, calls = shutil.copytree(tmp_path / "0", tmp_path / str(step)), itertools.count(1)

        def kill(frame, event, argument, calls=calls, step=step):
            if frame.f_code is Location.delete.__code__ and event == "call" and next(calls) == step:
                raise Killed

        sys.setprofile(kill)
        try:
            unfinished.delete(locate(old := folder / "checkpoint_000001"))
            break
        except Killed:
            pass
        finally:
            sys.setprofile(None)
        assert rc.verify(folder).ok and (old in rc.Run(folder).checkpoints) == (step == 1)
        if step > 1:
            with pytest.raises((rc.CheckpointError, ValueError)):
                Algorithm.from_checkpoint(str(old))
            unfinished.clear(locate(folder))
            assert others(os.listdir(folder)) == ["checkpoint_000002"]
    assert step > 4


def test_a_checkpoint_that_is_being_read_is_deleted_later(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, every=1, keep=1), build(brief())
    list(run.train(algorithm, 1))
    with finding.opened(locate(run.latest)):
        list(run.train(algorithm, 2))
    assert numbers(tmp_path) == [1, 2]
    list(run.train(algorithm, 3))
    assert numbers(tmp_path) == [3]


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_save_deletes_nothing(build, tmp_path, background, monkeypatch):
    run, algorithm = rc.Run(tmp_path, every=1, keep=1), build(brief(), background=background)
    list(run.train(algorithm, 1))

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(rc.CheckpointError, match="No space"):
        patch.setattr("rllib_ckpt.storage.files.append", full)
        list(run.train(algorithm, 3))
    assert run.checkpoints == [tmp_path / "checkpoint_000001"] and rc.verify(tmp_path).ok


@pytest.mark.parametrize("hours, saved", [(0, [1, 2, 3]), (1, [3])])
def test_every_may_be_a_time(build, tmp_path, hours, saved):
    list(rc.Run(tmp_path, datetime.timedelta(hours=hours)).train(build(brief()), 3))
    assert numbers(tmp_path) == saved


def test_a_break_saves_and_a_thread_trains(build, tmp_path):
    algorithm = build(brief())

    def train():
        for result in rc.Run(tmp_path).train(algorithm, 100):
            if result["training_iteration"] == 2:
                break

    (thread := threading.Thread(target=train)).start()
    thread.join()
    assert numbers(tmp_path) == [2]


def test_a_loop_by_hand(build, tmp_path, said):
    run, algorithm = rc.Run(tmp_path, keep=1, best=RETURN), build(tiny())
    assert run.resume(algorithm) is False
    results = [algorithm.train()]
    assert run.save(algorithm, results[0]) == run.save(algorithm) == run.best
    results.append(algorithm.train())
    run.save(algorithm, results[1])
    returns = [result["env_runners"]["episode_return_mean"] for result in results]
    assert rc.inspect(run.best)["return"] == max(returns)
    other = build(tiny())
    with pytest.raises(rc.CheckpointError, match="Call `resume` first"):
        run.save(other, other.train())
    assert pickle.loads(pickle.dumps(run)).resume(other) is True
    assert same(weights_of(other), weights_of(algorithm)) and len(said()) == 2


def test_a_rollback_does_not_write_over_the_best(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, keep=2, best="score"), build(brief())
    train_with_scores(rc.Run(tmp_path, every=1, best="score"), algorithm, [1, 9, 2])
    algorithm.restore(tmp_path / "checkpoint_000001")
    algorithm.train()
    assert run.save(algorithm, {"score": 0}).name == "checkpoint_000002b"
    assert run.best.name == "checkpoint_000002"


def test_nor_does_one_to_the_iteration_before(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, every=1, best="score"), build(brief())
    train_with_scores(run, algorithm, [1, 9])
    algorithm.restore(tmp_path / "checkpoint_000001")
    assert run.save(algorithm, algorithm.train()).name == "checkpoint_000002b"
    run.save(algorithm, {"score": 10})
    assert run.save(algorithm) == run.best == tmp_path / "checkpoint_000002b"


def test_a_rollback_in_the_loop_records_no_other_iterations_result(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, every=2), build(brief())
    for count, _ in enumerate(run.train(algorithm, 6), 1):
        if count == 5:
            algorithm.restore(tmp_path / "checkpoint_000002")
    found = [rc.load(path / "rllib_ckpt.json") for path in run.checkpoints]
    assert len(found) == 5 and all(each["steps"] == 16 * each["iteration"] for each in found)


def test_a_job_that_names_no_metric_keeps_the_best(build, tmp_path):
    run = rc.Run(tmp_path, every=1, best="score", keep_best=2)
    train_with_scores(run, build(brief()), [9, 1, 2])
    list(rc.Run(tmp_path, every=1, keep=1).train(build(brief()), 5))
    assert numbers(tmp_path) == [1, 3, 5]


def test_a_read_that_fails_deletes_nothing(build, tmp_path, monkeypatch, said):
    train_with_scores(rc.Run(tmp_path, every=1, best="score"), build(brief()), [9, 1, 2])
    stock = Location.open

    def flaky(file):
        if file.path.endswith("checkpoint_000001/algorithm_state.pkl"):
            raise OSError(5, "Input/output error")
        return stock(file)

    monkeypatch.setattr(Location, "open", flaky)
    rc.Run(tmp_path, keep=1, best="score").resume(build(brief()))
    assert numbers(tmp_path) == [1, 2, 3] and "Input/output error" in said()[-1]


def test_opponents_and_modules_in_the_folder_are_not_the_runs(build, tmp_path):
    (teacher := build(brief(), 5)).save(tmp_path / "opponents" / "v1")
    teacher.get_module().save_to_path(tmp_path / "module")
    assert iterations_of(rc.Run(tmp_path).train(build(brief()), 1)) == [1]
    teacher.save(tmp_path / "teacher")
    assert iterations_of(rc.Run(tmp_path).train(build(brief()), 2)) == [2]


@pytest.mark.parametrize("background", [False, True])
def test_stopping_the_algorithm_ends_a_loop_that_is_still_held(build, tmp_path, background):
    algorithm = build(brief(), background=background)
    results = rc.Run(tmp_path).train(algorithm, 5)
    next(results)
    algorithm.stop()
    assert others(os.listdir(tmp_path)) == ["checkpoint_000001"]
    assert rc.verify(tmp_path).ok and list(results) == []


def test_a_subclass_that_adds_files_is_pruned_whole(build, tmp_path):
    class Noting(rc.PPO):
        def save_checkpoint(self, checkpoint_dir):
            super().save_checkpoint(checkpoint_dir)
            with open(os.path.join(checkpoint_dir, "note.txt"), "w") as file:
                file.write("mine")

    config = brief()
    config.algo_class = Noting
    list(rc.Run(tmp_path, every=1, keep=1).train(build(config), 2))
    assert numbers(tmp_path) == [2] and (tmp_path / "checkpoint_000002/note.txt").exists()


@pytest.mark.parametrize("background", [False, True])
def test_on_s3(build, s3, background):
    fs, uri = s3
    key = f"run-{background}"
    for end in (2, 4):
        run = rc.Run(uri(key), every=1, keep=1, best="score")
        algorithm = build(brief("PPO", "old"), background=background)
        train_with_scores(run, algorithm, [5, 9, 1, 2][:end])
    assert run.checkpoints == [uri(f"{key}/checkpoint_00000{n}") for n in (2, 4)]
    assert rc.inspect(run.best)["iteration"] == 2 and rc.verify(uri(key)).ok
    names = others(entry.base_name for entry in locate(f"bucket/{key}", fs).entries())
    assert names == ["checkpoint_000002", "checkpoint_000004"]
    assert [row["score"] for row in run.history] == [5, 9, 1, 2]
    assert run.save(algorithm) == uri(f"{key}/checkpoint_000004b") == run.latest
    assert len(run.checkpoints) == 2


def test_a_second_live_job_is_refused(build, tmp_path):
    code = (
        "import sys; from rllib_ckpt.storage import location, locks\n"
        "with locks.on_run(location.locate(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as other:
        other.stdout.readline()
        algorithm, run = build(brief()), rc.Run(tmp_path)
        for call in (run.resume, run.save, lambda each: next(run.train(each, 1))):
            with pytest.raises(rc.CheckpointError, match=f"Another job .*process {other.pid}"):
                call(algorithm)
        other.kill()
    for _ in run.train(algorithm, 1):
        with pytest.raises(rc.CheckpointError, match="Another job"):
            rc.Run(tmp_path).resume(build(brief()))
    run.save(algorithm)
    command = [sys.executable, "-c", code, tmp_path]
    assert b"Another job" in subprocess.run(command, capture_output=True, input=b"\n").stderr
    algorithm.stop()
    subprocess.run(command, input=b"\n", check=True)


@pytest.mark.parametrize(
    "options",
    [
        *({"every": 0}, {"every": 1.5}, {"keep": 0}, {"keep": True}, {"best": 1}),
        *({"mode": "maximum"}, {"keep_best": 2}, {"keep_every": 0}, {"on_save": "wandb"}),
        *({"metadata": each} for each in ([1], {"a": object()}, {"a": math.nan})),
        {"metadata": {"a": "x" * 2**21}},
    ],
)
def test_a_wrong_argument_is_named(options):
    with pytest.raises(rc.CheckpointError, match=f"^{next(iter(options))} must"):
        rc.Run("run", **options)


def test_wrong_use_is_refused(build, tmp_path):
    with pytest.raises(rc.CheckpointError, match="enabled config"):
        rc.Run(tmp_path).train(build(brief(), stock=True), 1)
    (algorithm := build(brief())).save(tmp_path / "one")
    with pytest.raises(rc.CheckpointError, match="is a checkpoint"):
        rc.Run(tmp_path / "one").resume(algorithm)
    with pytest.raises(rc.CheckpointError, match="is a file"):
        rc.Run(tmp_path / "one" / "rllib_ckpt.json").resume(algorithm)
