"""`Run`: its resume point, its line after a rollback, and the history that follows both."""

import errno
import json
import math
import os
import random
import re
import shutil
import signal
import sys
import time

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

import rllib_ckpt as rc
from tests.cli.test_train import TINY, train
from tests.configs import STACKS, brief, learner_of, same, weights_of
from tests.runs.test_run import flip, iterations_of, numbers, others


def events_of(folder, tag):
    (file,) = folder.glob("*tfevents*")
    data, found = file.read_bytes(), []
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        assert int.from_bytes(data[end : end + 4], "little") == masked_crc32c(data[12:end])
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return found


def assert_history(folder, tag, values):
    expected = list(enumerate(values, 1))
    rows = [json.loads(line) for line in (folder / "run_history.jsonl").read_text().splitlines()]
    assert [(row["training_iteration"], row[tag]) for row in rows] == expected
    assert rows == rc.Run(folder).history
    assert events_of(folder, tag) == [(step, pytest.approx(value)) for step, value in expected]


def as_killed(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.lock"))


@pytest.mark.parametrize("stack", STACKS)
def test_a_slow_iteration_is_never_repeated(build, stack, tmp_path, monkeypatch):
    run, algorithm = rc.Run(folder := tmp_path / "run", every=1000), build(brief("PPO", stack))
    clock, passed = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(passed))
    for _ in run.train(algorithm, 6):
        passed.append(1000)
        before = [f"resume_point_{algorithm.iteration - 1:06d}"] * (algorithm.iteration > 1)
        assert [path.name for path in folder.glob("resume_point_*")] == before
        assert run.checkpoints == [] and run.latest is None
        assert run.history[-1]["training_iteration"] == algorithm.iteration
        if algorithm.iteration == 5:
            killed = as_killed(folder, tmp_path / "killed")
    assert others(os.listdir(folder)) == ["checkpoint_000006"]
    assert rc.Run(killed).latest.name == "resume_point_000004"
    assert rc.inspect(killed)["iteration"] == 4
    assert list(rc.Run(killed).train(build(brief("PPO", stack)), 4)) == []
    assert others(os.listdir(killed)) == ["checkpoint_000004"]


@pytest.mark.parametrize("background", [False, True])
def test_quick_iterations_are_saved_every_few_dozen_saves(build, tmp_path, monkeypatch, background):
    from rllib_ckpt.storage import commit

    algorithm, make_pending = build(brief("PPO", "old"), background=background), commit.make_pending
    clock, passed, saved = time.monotonic, [], []

    def slow_commit(draft, target, *rest):
        passed.append(1000)
        saved.append(int(target[-6:]))
        make_pending(draft, target, *rest)

    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(passed))
    monkeypatch.setattr(commit, "make_pending", slow_commit)
    for _ in rc.Run(tmp_path, every=1000).train(algorithm, 30):
        rc.Run(tmp_path).checkpoints  # noqa: B018 (it waits for the writer)
        passed.append(4500)
    assert saved == [1, 2, 10, 18, 26, 30]


def test_diverged_weights_replace_no_resume_point(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, every=3), build(brief())
    for _ in run.train(algorithm, 3):
        if algorithm.iteration == 2:
            next(learner_of(algorithm).module["default_policy"].parameters()).data.fill_(math.nan)
            break
    assert run.resume(resumed := build(brief())) and resumed.iteration == 1


@pytest.mark.parametrize("stack", STACKS)
def test_a_rollback_holds_in_this_job_and_the_next(build, stack, tmp_path):
    def train(algorithm, end, mark):
        for result in rc.Run(tmp_path, every=1).train(algorithm, end):
            result["mark"] = mark
        return algorithm

    algorithm = train(build(brief("PPO", stack)), 5, 0)
    algorithm.restore(tmp_path / "checkpoint_000001")
    train(algorithm, 3, 1)
    assert_history(tmp_path, "mark", [0, 1, 1])
    assert rc.inspect(tmp_path)["path"] == str(rc.Run(tmp_path).latest)
    assert same(weights_of(train(build(brief("PPO", stack)), 3, 2)), weights_of(algorithm))
    flip(tmp_path / "checkpoint_000003b")
    flip(tmp_path / "checkpoint_000002b")
    train(build(brief("PPO", stack)), 2, 3)  # not from the abandoned ones, which are whole
    assert_history(tmp_path, "mark", [0, 3])
    (algorithm := build(brief("PPO", stack))).restore(tmp_path / "checkpoint_000004")
    train(algorithm, 6, 4)
    assert_history(tmp_path, "mark", [0, 0, 0, 0, 4, 4])


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_kills_and_rollbacks_leaves_the_history_of_the_line(build, tmp_path, seed):
    lot, folder, marks, lines = random.Random(seed), tmp_path / "0", [], {}
    config, states = brief("PPO", "old"), []

    def note(path, is_best):
        lines[path.name] = marks[: int(path.name[11:17])]

    for job in range(1, 5):
        run, algorithm = rc.Run(folder, every=2, on_save=note), build(config)
        run.resume(algorithm)
        marks, states = marks[: algorithm.iteration], []
        for count, result in enumerate(run.train(algorithm)):
            marks.append(result.setdefault("mark", lot.random()))
            if (chance := lot.random()) < 0.2 and lines:
                algorithm.restore(folder / (name := lot.choice(sorted(lines))))
                marks, states = list(lines[name]), []
            elif chance < 0.3 and states:
                algorithm.set_state(states.pop())
                marks = marks[: algorithm.iteration]
            elif count >= 6:
                folder = as_killed(folder, tmp_path / str(job))
                kept = dict(lines)  # without what the `break` saves
                break
            else:
                states = [algorithm.get_state()]
        lines = kept
    rc.Run(folder).resume(algorithm := build(config))
    assert_history(folder, "mark", marks[: algorithm.iteration])


def test_a_rollback_lets_the_abandoned_ones_go_once_they_are_passed(build, tmp_path):
    list(rc.Run(tmp_path, every=1).train(algorithm := build(brief()), 4))
    algorithm.restore(tmp_path / "checkpoint_000001")
    list(rc.Run(tmp_path, every=3, keep=2).train(algorithm, 3))
    assert [each.name[-2:] for each in rc.Run(tmp_path).checkpoints] == ["04", "01", "3b"]


@pytest.mark.parametrize("way", ["signal", "error", "by hand", "after a first phase"])
def test_a_relaunched_script_does_not_roll_back_again(build, tmp_path, way):
    def script(resumes_first=False):
        run, algorithm = rc.Run(tmp_path, every=1), build(brief())
        if resumes_first:
            run.resume(algorithm)
        if way == "after a first phase":
            list(run.train(algorithm, 2))
        algorithm.restore(tmp_path / "checkpoint_000002")
        if way == "by hand":
            run.save(algorithm, algorithm.train())
            sys.exit()
        for _ in run.train(algorithm, 9):
            if way == "error":
                sys.exit()
            signal.raise_signal(signal.SIGTERM)

    list(rc.Run(tmp_path, every=1).train(build(brief()), 2))
    with pytest.raises(SystemExit):
        script()
    with pytest.raises(rc.CheckpointError, match=r"000003, take the restore out"):
        script()
    with pytest.raises(SystemExit):
        script(resumes_first=True)


def test_the_rows_of_a_run_whose_checkpoints_are_gone_do_not_stay(build, tmp_path):
    list(rc.Run(tmp_path).train(build(brief()), 2))
    shutil.rmtree(tmp_path / "checkpoint_000002")
    list(rc.Run(tmp_path).train(build(brief(), 2), 3))
    assert iterations_of(rc.Run(tmp_path).history) == [2, 3]  # the Algorithm's own


@pytest.mark.parametrize("name", ["opponent", "checkpoint_000003", "trial/checkpoint_000000"])
def test_a_checkpoint_of_somebody_else_is_only_started_from_on_request(build, tmp_path, name):
    list(rc.Run(tmp_path / "other").train(build(brief()), 3))
    shutil.copytree(tmp_path / "other/checkpoint_000003", theirs := tmp_path / "run" / name)
    (theirs.parent / "params.json").touch()
    with pytest.raises(rc.CheckpointError, match=f"algo.restore\\('{theirs}'\\)"):
        next(rc.Run(tmp_path / "run").train(build(brief()), 5))
    for end in (4, 5):  # the line stays in the script
        (algorithm := build(brief())).restore(theirs)
        assert iterations_of(rc.Run(tmp_path / "run", keep=1).train(algorithm, end)) == [end]
    assert rc.verify(theirs).ok


def test_a_run_file_starts_from_one_and_goes_back(cluster, tmp_path):
    text = TINY.replace("{exact_resume: true}", "{verify_every: 0}")
    assert train(tmp_path, text, "--iterations", 1, "--output", tmp_path / "other")[0] == 0
    out = "--resume", "--output", (folder := tmp_path / "out")
    shutil.copytree(tmp_path / "other/checkpoint_000001", folder / "start")
    code, said = train(tmp_path, text, *out)
    assert code == 2 and "`restore` in a run file" in said
    for end, start in (2, "start"), (3, "start"), (3, "checkpoint_000002"):
        said = train(tmp_path, f"{text}restore: {folder / start}", "--iterations", end, *out)[1]
        assert re.findall(r"^iteration +(\d)", said, re.MULTILINE) == [str(end)]


def test_a_later_one_of_somebody_else_is_passed_over(build, tmp_path):
    list(rc.Run(tmp_path).train(build(brief()), 1))
    build(brief(), 3).save(tmp_path / "checkpoint_000003")
    assert iterations_of(rc.Run(tmp_path).train(build(brief()), 2)) == [2]
    assert rc.Run(tmp_path).latest.name == "checkpoint_000002"


def test_a_copy_without_the_hidden_files_is_the_same_run(build, tmp_path):
    list(rc.Run(tmp_path).train(build(brief()), 1))
    (tmp_path / ".rllib_ckpt.run").unlink()
    assert iterations_of(rc.Run(tmp_path, keep=1).train(build(brief()), 2)) == [2]
    assert numbers(tmp_path) == [2]


def test_a_loop_by_hand_has_a_row_for_each_iteration(build, tmp_path):
    run, algorithm = rc.Run(tmp_path), build(brief())
    run.resume(algorithm)
    for mark in range(6):
        algorithm.train()["mark"] = mark
        if mark == 1:
            first = run.save(algorithm)
        if mark == 3:
            algorithm.restore(first)
    run.save(algorithm)
    run.save(algorithm, {"mark": 9})
    assert_history(tmp_path, "mark", [0, 1, 4, 9])


def test_what_a_kill_has_cut_short_is_mended(build, tmp_path):
    for end in (2, 4):
        for result in rc.Run(tmp_path).train(build(brief()), end):
            result["mark"] = end
        assert_history(tmp_path, "mark", [2, 2, 4, 4][:end])
        with open(tmp_path / "run_history.jsonl", "a") as file:
            file.write('{"training_iteration": 3, "ma')
        os.truncate(events := next(tmp_path.glob("*tfevents*")), events.stat().st_size - 5)
        assert len(rc.Run(tmp_path).history) == end


def test_a_mount_that_cannot_change_a_file_gets_the_whole_history(build, tmp_path, monkeypatch):
    def create_only(path, mode):
        if mode == "ab" and os.path.exists(path):
            raise PermissionError(1, "Operation not permitted")
        return open(path, mode)

    monkeypatch.setattr("rllib_ckpt.storage.growing.open", create_only, raising=False)
    for end in (2, 3):
        for result in rc.Run(tmp_path).train(build(brief()), end):
            result["mark"] = end
    assert_history(tmp_path, "mark", [2, 2, 3])


def test_a_history_that_cannot_be_written_is_an_error(build, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    list(rc.Run(tmp_path).train(algorithm := build(brief()), 1))
    monkeypatch.setattr("rllib_ckpt.storage.growing.open", refuse, raising=False)
    monkeypatch.setattr(os, "replace", refuse)
    list(rc.Run(tmp_path).train(algorithm, 2))  # it can still be deleted and written anew
    assert iterations_of(rc.Run(tmp_path).history) == [1, 2]
    monkeypatch.setattr("rllib_ckpt.storage.disk.copy", refuse)
    with pytest.raises(rc.CheckpointError, match=r"run_history.jsonl: .*not permitted"):
        list(rc.Run(tmp_path).train(algorithm, 3))


def test_tensorboard_reads_the_events(build, tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    list(rc.Run(tmp_path).train(build(brief()), 2))
    found = reading.EventAccumulator(str(tmp_path)).Reload()
    steps = found.Scalars("num_env_steps_sampled_lifetime")
    assert [(each.step, each.value) for each in steps] == [(1, 16), (2, 32)]


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES])
def test_a_read_only_folder_resumes_and_refuses_to_train(build, tmp_path, monkeypatch, code):
    def read_only(path, flags, *rest, stock=os.open, **options):
        if flags & os.O_CREAT and str(path).startswith(str(tmp_path)):
            raise OSError(code, os.strerror(code))
        return stock(path, flags, *rest, **options)

    list(rc.Run(tmp_path, every=1).train(build(brief()), 3))
    shutil.rmtree(tmp_path / "checkpoint_000003")
    monkeypatch.setattr(os, "open", read_only)
    run, algorithm = rc.Run(tmp_path, keep=1), build(brief())
    assert run.resume(algorithm) and algorithm.iteration == 2
    for call in (run.save, lambda each: next(run.train(each, 3))):
        with pytest.raises(rc.CheckpointError, match=f"Cannot write to .*{os.strerror(code)}"):
            call(algorithm)
    assert numbers(tmp_path) == [1, 2] and algorithm.iteration == 2 and len(run.history) == 3
