"""`Run`: which iteration a score belongs to, which checkpoints stay, and when a run ends."""

import datetime
import math

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from tests.cli.test_train import TINY, train
from tests.configs import STACKS, brief, same, tiny, weights_of
from tests.runs.test_run import RETURN, flip, iterations_of, numbers, train_with_scores

EVALUATED = f"evaluation/{RETURN}"


class Long(gym.Env):
    """An episode lasts `steps`, and each pays less than the one before."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, config):
        self.steps, self.prize, self.step_count = config["steps"], 100, 0

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.ones(1, "f"), {}

    def step(self, action):
        self.step_count += 1
        self.prize -= (is_over := self.step_count == self.steps)
        return np.ones(1, "f"), float(self.prize * is_over), is_over, False, {}


def long(stack="new", steps=4, interval=None):
    config = brief("PPO", stack).environment(Long, env_config={"steps": steps})
    return config.evaluation(evaluation_interval=interval, evaluation_duration=1)


@pytest.mark.ray_version
@pytest.mark.parametrize("stack", STACKS)
def test_an_evaluation_counts_in_its_own_iteration_and_is_saved_there(build, stack, tmp_path):
    saves = []
    for end in (3, 7):
        run = rc.Run(tmp_path, 100, 1, EVALUATED, on_save=lambda *given: saves.append(given))
        list(run.train(build(long(stack, interval=2)), end))
    assert [(path.name[-1], is_best) for path, is_best in saves] == [
        *[("2", True), ("3", False), ("7", False)]
    ]
    assert numbers(tmp_path) == [2, 7] and run.best.name == "checkpoint_000002"
    assert [row["training_iteration"] for row in run.history if EVALUATED in row] == [2, 4, 6]


def test_so_it_does_by_hand(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, keep=1, best=EVALUATED), build(long(interval=2))
    for _ in range(3):
        run.save(algorithm, dict(algorithm.train()))
    assert numbers(tmp_path) == [2, 3] and run.best.name == "checkpoint_000002"


def test_an_evaluation_that_the_loop_asks_for_belongs_to_that_iteration(build, tmp_path):
    config = long().evaluation(evaluation_num_env_runners=0, evaluation_interval=100)
    run, algorithm = rc.Run(tmp_path, 100, 1, EVALUATED), build(config)
    for _ in run.train(algorithm, 4):
        if algorithm.iteration == 2:
            algorithm.evaluate()
    assert numbers(tmp_path) == [2, 4] and run.best.name == "checkpoint_000002"


@pytest.mark.parametrize("stack", STACKS)
def test_a_return_counts_where_an_episode_has_ended(build, stack, tmp_path):
    run = rc.Run(tmp_path, every=4, keep=1, best="episode_reward_mean")
    list(run.train(build(long(stack, steps=40)), 9))
    assert run.best.name == "checkpoint_000003" and numbers(tmp_path) == [3, 9]


class Logging(RLlibCallback):
    def on_train_result(self, *, algorithm, metrics_logger, **kwargs):
        if algorithm.iteration == 2:
            metrics_logger.log_value("won", 0.5)  # which each later result repeats


@pytest.mark.ray_version
def test_a_logged_metric_belongs_to_the_iteration_that_logged_it(build, tmp_path):
    for end in (3, 5):
        run = rc.Run(tmp_path, every=100, keep=1, best="won")
        list(run.train(build(brief().callbacks(Logging), verify_every=2 * (end == 3)), end))
    assert run.best.name == "checkpoint_000002" and numbers(tmp_path) == [2, 5]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    "scores, kept", [({1: 9, 4: 3}, [1, 4, 8]), ({3: 1, 4: 5, 5: 7, 7: 2}, [4, 5, 8])]
)
def test_a_metric_of_the_users_that_comes_now_and_then(build, tmp_path, background, scores, kept):
    run, weights = rc.Run(tmp_path, 100, 1, "score", keep_best=2), {}
    for result in run.train(algorithm := build(brief(), background=background), 8):
        if (iteration := algorithm.iteration) in scores:
            result["score"], weights[scores[iteration]] = scores[iteration], weights_of(algorithm)
    algorithm.restore(run.best)
    assert numbers(tmp_path) == kept and same(weights_of(algorithm), weights[max(weights)])
    assert rc.verify(tmp_path).ok


@pytest.mark.parametrize("stack", STACKS)
def test_a_state_that_the_loop_puts_back_keeps_its_score(build, stack, tmp_path):
    run, algorithm = rc.Run(tmp_path / "run", 1, 1, "score"), build(brief("PPO", stack))
    algorithm.save(tmp_path / "untrained")
    for result, score in zip(run.train(algorithm, 3), [1, 9, 3], strict=True):
        result["score"], state = score, algorithm.get_state()
        algorithm.restore(tmp_path / "untrained")
        algorithm.set_state(state)
    assert numbers(tmp_path / "run") == [2, 3] and [r["score"] for r in run.history] == [1, 9, 3]


def test_a_save_by_another_run_object_leaves_the_loop_as_it_is(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, 1, 1, "score"), build(brief())
    for result, score in zip(run.train(algorithm, 4), [1, 2, 9, 3], strict=True):
        result["score"] = score
        if score == 1:
            rc.Run(tmp_path).save(algorithm)
    assert numbers(tmp_path) == [3, 4]


def test_a_copy_of_the_best_displaces_none(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, 1, 1, "score", keep_best=2), build(brief())
    train_with_scores(run, algorithm, [8, 9, 1])
    algorithm.restore(best := run.best)
    run.save(algorithm)
    train_with_scores(run, algorithm, [8, 9, 0])
    assert [each.name[-2:] for each in run.checkpoints] == ["01", "02", "3b"] and run.best == best


def test_other_weights_do_not_inherit_a_score(build, tmp_path):
    train_with_scores(run := rc.Run(tmp_path, 1, 1, "score"), first := build(brief()), [9])
    run.resume(algorithm := build(brief()))
    rc.warm_start(algorithm, build(brief(), 2))
    assert run.save(algorithm) != run.best
    algorithm.restore(run.best)
    assert same(weights_of(algorithm), weights_of(first))


class Successes(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("success", episode.get_return())  # which later results repeat


def test_a_metric_of_the_users_episodes_counts_where_one_has_ended(build, tmp_path):
    run = rc.Run(tmp_path, every=1, keep=1, best="env_runners/success")
    list(run.train(build(long(steps=40).callbacks(Successes)), 4))
    assert numbers(tmp_path) == [3, 4] and run.best.name == "checkpoint_000003"


def test_what_a_subclass_adds_to_an_evaluation_counts(build, tmp_path):
    class Winning(rc.PPO):
        def evaluate(self, *args, **kwargs):
            (found := super().evaluate(*args, **kwargs))["win_rate"] = 0.5
            return found

    (config := long(interval=100)).algo_class = Winning
    run, algorithm = rc.Run(tmp_path, best="evaluation/win_rate"), build(config)
    for _ in run.train(algorithm, 2):
        if algorithm.iteration == 1:
            algorithm.evaluate()
    assert run.best.name == "checkpoint_000001"


def test_a_first_score_outlasts_a_break_just_after_it(build, tmp_path):
    run = rc.Run(tmp_path, 100, 1, "score")
    for result in run.train(build(brief())):
        if result["training_iteration"] == 2:
            break
        result["score"] = 1
    assert numbers(tmp_path) == [1, 2] and run.best.name == "checkpoint_000001"


def test_the_best_few_and_each_milestone_stay(build, tmp_path):
    run = rc.Run(tmp_path, every=2, keep=1, best="score", mode="min", keep_best=2, keep_every=5)
    train_with_scores(run, build(brief()), [0, 1, 0, 7, 9, 2, 0, 3, 0, 9, 0, 8, 9])
    assert numbers(tmp_path) == [2, 5, 6, 10, 13]


def test_a_damaged_best_is_kept_beside_the_next_best(build, tmp_path):
    train_with_scores(rc.Run(tmp_path, every=1), build(brief()), [9, 5, 1])
    flip(tmp_path / "checkpoint_000001")
    train_with_scores(rc.Run(tmp_path, 1, 1, "score"), build(brief()), [9, 5, 1, 0])
    assert numbers(tmp_path) == [1, 2, 4]


@pytest.mark.parametrize(
    "options, stop, end",
    [
        ({"best": "env_runner/episode_return_mean"}, None, 5),
        ({}, {"episode_return_men": 5}, 1),
        ({"best": EVALUATED}, None, 31),
        ({"best": "luck"}, {"training_iteration": 3}, 3),
    ],
)
def test_a_name_that_cannot_appear_ends_the_job_and_deletes_nothing(
    build, tmp_path, options, stop, end
):
    run = rc.Run(tmp_path, every=1, keep=1, **options)
    with pytest.raises(rc.CheckpointError, match=f"nearest name(?s:.*)checkpoint_0*{end}$"):
        list(run.train(build(long()), stop=stop))
    assert numbers(tmp_path) == (list(range(1, end + 1)) if options else [end])


def test_so_it_does_after_a_save_by_hand(build, tmp_path):
    run, algorithm = rc.Run(tmp_path, keep=1, best=f"{RETURN}n"), build(long())
    with pytest.raises(rc.CheckpointError, match=f"nearest name is {RETURN!r}"):
        for _ in range(4):
            for _ in range(3):
                algorithm.train()
            run.save(algorithm)
    assert numbers(tmp_path) == [3, 6, 9]


def test_a_name_that_may_still_come_ends_nothing(build, tmp_path):
    stop = {EVALUATED: 1e9, "score": 1, "training_iteration": 35}
    run, algorithm = rc.Run(tmp_path, best=RETURN), build(long(steps=10**6, interval=100))
    for result in run.train(algorithm, stop=stop):
        result["score"] = math.nan
    assert algorithm.iteration == 35


@pytest.mark.parametrize("stack", STACKS)
def test_a_budget_counts_over_all_jobs(build, stack, tmp_path):
    def job(stop, **options):
        return list(rc.Run(tmp_path).train(build(tiny("PPO", stack)), stop=stop, **options))

    assert iterations_of(job({"timesteps_total": 128})) == [1, 2] and numbers(tmp_path) == [2]
    assert job({"num_env_steps_sampled_lifetime": 128}) == []
    (result,) = job({"env_runners": {"episode_return_mean": 1e9}}, iterations=3)
    spent = datetime.timedelta(seconds=result["time_total_s"] + 1e-4)
    assert iterations_of(job({"time_total_s": spent})) == [4]


@pytest.mark.parametrize("stop", [5, {"a": "5"}, {"a": math.nan}])
def test_a_wrong_budget_is_named(build, tmp_path, stop):
    with pytest.raises(rc.CheckpointError, match=r"^stop must"):
        rc.Run(tmp_path).train(None, stop=stop)


def test_a_run_file_has_the_same_budgets(cluster, tmp_path):
    text = TINY.replace("{exact_resume: true}", "{verify_every: 0}") + "keep: 1\nkeep_every: 2\n"
    out = "--output", tmp_path / "out"
    code, said = train(tmp_path, text + "stop: {timesteps_total: 320}", *out)
    assert code == 0 and "has reached 320" in said and numbers(tmp_path / "out") == [2, 4, 5]
    code, said = train(tmp_path, text + "stop: {episode_return_men: 5}", "--resume", *out)
    assert code == 2 and RETURN in said and numbers(tmp_path / "out")[-1] == 6
