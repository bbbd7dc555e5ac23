"""The stages that the sweep takes one example through, in the example's own process."""

import contextlib
import dataclasses
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext
from sweep_capture import capture
from sweep_catalog import EXAMPLES, Example
from sweep_evaluation import EPISODES, MAX_STEPS, Referee, evaluating
from sweep_outcomes import Outcome

import rllib_ckpt as rc
from rllib_ckpt.testing import assert_resumes_exactly


@dataclasses.dataclass
class Saved:
    path: str
    policy_ids: list[str]
    observations: list[Any]


class Stages:
    """One method for each column of the table. Each also works without those before it."""

    def __init__(self, example: Example, config: AlgorithmConfig) -> None:
        self._example = example
        self._config = config
        self._saved: Saved | None = None
        self._checks_pass = False

    def stock(self) -> Outcome:
        with _built(self._config) as algorithm:
            self._train(algorithm)
        return Outcome("yes")

    def enabled(self) -> Outcome:
        with _built(self._enabled(verify_every=1)) as algorithm:
            results = self._train(algorithm)
            self._saved = _save(algorithm, "enabled")
            checks = [result["checkpoint_check"] for result in results]
            self._checks_pass = all(check["ok"] for check in checks)
            if not self._checks_pass:
                raise AssertionError(f"A check failed, and did not raise: {checks}")
            for check in checks:
                if not check["complete"]:
                    reason = check["first_skipped"]
                    return Outcome("incomplete", reason, f"{reason}\n{rc.verify(algorithm)}")
        return Outcome("green")

    def restores(self) -> Outcome:
        path = self._checkpoint().path
        # A check that failed before the save would only hide what the restore does.
        config = self._enabled(verify_every=1 if self._checks_pass else 0)
        outcome = _attempt(lambda: _restore_and_train(config, path))
        if outcome.status == "crashed" and _attempt(self._stock_restores).status == "crashed":
            outcome.status = "no, nor does stock"
        return outcome

    def serves(self) -> Outcome:
        saved = self._checkpoint()
        for policy_id in saved.policy_ids:
            try:
                _act(saved, policy_id)
            except rc.CheckpointError as error:
                reason = str(error).replace(saved.path, "the run")
                return Outcome("refused", f"{policy_id}: {reason}", str(error))
        return Outcome("yes")

    def evaluates(self) -> Outcome:
        path = os.path.abspath("evaluated")
        with _built(rc.enable(evaluating(self._config), verify_every=0)) as algorithm:
            self._train(algorithm)
            algorithm.save(path)
            referee = Referee(algorithm)
            expected = referee.returns()
            repeats = referee.returns() == expected
        try:
            found = rc.evaluate(path, episodes=EPISODES, max_steps=MAX_STEPS, trusted=True).returns
        except rc.CheckpointError as error:
            return Outcome("refused", str(error).replace(path, "the run"), traceback.format_exc())
        if len(found) == len(expected) and np.allclose(found, expected, rtol=1e-5, atol=1e-5):
            return Outcome("yes")
        difference = f"{found}, and RLlib has {expected}"
        if not repeats:
            return Outcome("not deterministic", details=difference)
        return Outcome("no", difference, difference)

    def ships(self) -> Outcome:
        saved, file = self._checkpoint(), os.path.abspath("policy.onnx")
        trained = self._config.policies_to_train
        ids = [
            each for each in saved.policy_ids if callable(trained) or each in (trained or [each])
        ]
        options: dict[str, Any] = {"episodes": EPISODES, "max_steps": MAX_STEPS, "trusted": True}
        agents = self._config.is_multi_agent and rc.evaluate(saved.path, **options).players[0]
        if agents and len(saved.policy_ids) > 1:  # a file is one policy
            side = [agent for agent, playing in agents.items() if playing in ids][:1]
            ids, options = [agents[side[0]]], options | {"opponent": "random", "side": side}
        try:
            agent_id = options.get("side", [None])[0]
            rc.export(saved.path, file, policy_id=ids[0], agent_id=agent_id, trusted=True)
            found = rc.evaluate(file, **options).returns
        except rc.CheckpointError as error:
            reason = str(error).replace(saved.path, "the run")
            return Outcome("refused", reason, traceback.format_exc())
        expected = rc.evaluate(saved.path, policy_id=ids[0], **options).returns
        if found == expected:
            return Outcome("yes")
        if rc.evaluate(saved.path, policy_id=ids[0], **options).returns != expected:
            return Outcome("not deterministic", details=f"{found}, {expected}")
        gap = np.max(np.abs(np.subtract(found, expected)) / np.maximum(1, np.abs(expected)))
        return Outcome("yes" if gap < 1e-4 else "no", f"within {gap:.0e}", f"{found}, {expected}")

    def resumes(self) -> Outcome:
        try:
            assert_resumes_exactly(
                self._enabled(exact_resume=True).debugging(seed=0), before=1, after=2
            )
        except AssertionError as error:
            if "differs from the uninterrupted" not in str(error):  # an assertion of the example's
                raise
            lines = str(error).splitlines()
            if lines[-1].startswith("Cause: "):
                return Outcome("no, because", lines[-1].removeprefix("Cause: "), str(error))
            return Outcome("no", lines[2].split(":")[0].strip(), str(error))
        except rc.CheckpointError as error:
            return Outcome("refused", details=str(error))
        return Outcome("yes")

    def _enabled(self, **options: Any) -> AlgorithmConfig:
        return rc.enable(self._config.copy(copy_frozen=False), **options)

    def _train(self, algorithm: Algorithm) -> list[dict[str, Any]]:
        if not self._example.league:
            return [algorithm.train() for _ in range(2)]
        results = [algorithm.train() for _ in range(3)]
        sizes = [self._example.league, *(result["league_size"] for result in results)]
        if not sizes[0] < sizes[1] < sizes[2] < sizes[3]:
            raise AssertionError(f"Expected three promotions, but the league's sizes were {sizes}.")
        return results

    def _checkpoint(self) -> Saved:
        if self._saved is None:  # the enabled stage was left out, or it failed
            with _built(self._enabled(verify_every=0)) as algorithm:
                self._train(algorithm)
                self._saved = _save(algorithm, "unchecked")
        return self._saved

    def _stock_restores(self) -> Outcome:
        path = os.path.abspath("stock")
        with _built(self._config) as algorithm:
            self._train(algorithm)
            algorithm.save(path)
        return _restore_and_train(self._config, path)


@contextlib.contextmanager
def _built(config: AlgorithmConfig) -> Iterator[Algorithm]:
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def _save(algorithm: Algorithm, folder: str) -> Saved:
    path = os.path.abspath(folder)
    algorithm.save(path)
    config = algorithm.config
    if config.enable_rl_module_and_learner:
        policy_ids = config.policies
    else:
        policy_ids = algorithm.env_runner.policy_map.keys()
    env = algorithm.env_creator(EnvContext(config.env_config, worker_index=0))
    observation, _ = env.reset()
    env.close()
    observations = list(observation.values()) if config.is_multi_agent else [observation]
    return Saved(path, sorted(policy_ids), observations)


def _restore_and_train(config: AlgorithmConfig, path: str) -> Outcome:
    with _built(config) as algorithm:
        algorithm.restore(path)
        if not algorithm.iteration:
            raise AssertionError("The restored Algorithm is at iteration 0.")
        algorithm.train()
    return Outcome("yes")


def _act(saved: Saved, policy_id: str) -> None:
    policy = rc.load_policy(saved.path, policy_id, trusted=True)
    # Agents may differ in their spaces. If nothing fits, `act` is to say what it makes of that.
    fitting = [each for each in saved.observations if policy.observation_space.contains(each)]
    action = policy.act((fitting or saved.observations)[0], reward=0.0)
    if not policy.action_space.contains(action):
        raise AssertionError(f"{policy_id} chose {action!r}, outside {policy.action_space}.")


def _attempt(stage: Callable[[], Outcome]) -> Outcome:
    try:
        return stage()
    except Exception as error:
        if isinstance(error, rc.CheckpointError) and hasattr(error, "report"):
            return Outcome("red", error.report.differences[0].path, str(error.report))
        return _crashed(error)


def _crashed(error: BaseException) -> Outcome:
    # An error from an actor has the actor's traceback for its text.
    cause = getattr(error, "cause", None) or error
    if not str(cause):  # RLlib raises a bare RuntimeError from an env's error
        cause = cause.__cause__ or cause
    summary = f"{type(cause).__name__}: {cause}".splitlines()[0]
    summary = summary.replace(sysconfig.get_path("purelib") + os.sep, "")
    return Outcome("crashed", summary, traceback.format_exc())


def run(name: str, stage_names: list[str]) -> Iterator[tuple[str, Outcome]]:
    ray.init("local", num_cpus=8, include_dashboard=False, object_store_memory=500 * 2**20)
    try:
        stages = Stages(EXAMPLES[name], capture(EXAMPLES[name]))
    except (Exception, SystemExit) as error:
        yield "stock", _crashed(error)
        return
    for stage in stage_names:
        yield stage, _attempt(getattr(stages, stage))
