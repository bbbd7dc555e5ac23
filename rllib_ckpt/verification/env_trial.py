"""For `exact_resume`: whether an env that is saved and restored goes on as it would have.

The trial runs in a fork of the env's process. That is a copy of the env, native parts and globals
included, for which no constructor runs.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.checkpointer import checkpointer_of
from rllib_ckpt.rllib.envs import fields, nesting, snapshot
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.pickling import relinking
from rllib_ckpt.rllib.pickling.relinking import Links
from rllib_ckpt.rllib.ray_internals.compat import is_handle
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.runners import in_flight, runner_envs
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.rng import get_rngs, set_rngs
from rllib_ckpt.verification.process import forking
from rllib_ckpt.verification.report import Report

_STEPS = 12  # before the save, after it, and after the next reset


class Verdict(NamedTuple):
    fault: str | None = None  # why a resumed env would differ
    obstacle: str | None = None  # why that could not be tried


def try_envs(algorithm: Algorithm, report: Report) -> None:
    """Adds the verdict to the report. One env of one runner stands for all."""
    checkpointer_of(algorithm).has_tried_envs = True
    if (group := algorithm.env_runner_group) is None:
        return
    index = min(group.healthy_worker_ids(), default=0)
    verdict = remote.on_runners(group, _of_runner, only=[index]).get(index)
    if verdict and verdict.fault:
        remote.on_runners(group, functools.partial(in_flight.note_fault, fault=verdict.fault))
        in_flight.warn(algorithm, [verdict.fault], loses_envs=True)
        report.notes.append(Difference("env", "the same steps after a restore", verdict.fault))
    elif verdict and verdict.obstacle:
        report.not_checked("whether the env resumes exactly", f"{verdict.obstacle}.")
    elif verdict:
        report.checked.append("env")


def _of_runner(runner: EnvRunner) -> Verdict | None:
    """Tries its first env. Returns None if it has none, or is known not to resume exactly."""
    if runner_envs.vector_of(runner) is None or in_flight.limit_of_runner(runner):
        return None
    outside = {} if runner_envs.are_in_subprocesses(runner) else in_flight.outside(runner)
    others = [lambda _: Verdict()] * runner.config.num_envs_per_env_runner
    verdicts = runner_envs.on_each(runner, functools.partial(_of_env, outside=outside), *others)
    return verdicts[0] if verdicts else None


def _of_env(env: Env, outside: Links) -> Verdict:
    if not forking.is_possible():
        return Verdict(obstacle="this system cannot copy a process")
    ends, inside = relinking.names_of(outside), nesting.nested(env)
    for each in inside.values():
        if getattr(each, "render_mode", None) == "human":
            return Verdict(obstacle="a copy of it would draw in its window")
        for name in fields.survey(each, fields.pickling_with({**outside, **inside})).opaque:
            held = reachable(getattr(each, name), lambda x: id(x) in ends or nesting.is_env(x))
            if any(is_handle(x) and not fields.holds_no_state(x) for _, x in held):
                return Verdict(obstacle=f"a copy of it would share its `{name}`")
    return forking.isolated(lambda: _try(env, outside), lambda why: Verdict(obstacle=why))


def _try(env: Env, outside: Links) -> Verdict:
    def saved() -> Callable[[], None]:
        taken, rngs = snapshot.take(env, outside), get_rngs()
        states = relinking.dumps(taken.states, {**outside, **taken.envs})

        def restore() -> None:
            opened = snapshot.open_up(env, taken.outline, outside)
            links, near = {**outside, **opened.envs}, opened.envs.values()
            snapshot.put(opened, relinking.loads(states, links, near, relinking.GAP))
            set_rngs(rngs)

        return restore

    player = _Player(env)
    try:
        saved()()  # the run's own episode, however long it is
        player.play(reset=True)
        restore, position = saved(), copy.copy(player)
        expected = [player.play(), player.play(reset=True)]
        restore()
    except snapshot.Unrecorded as error:
        return Verdict(obstacle=str(error))
    except snapshot.Inexact as error:
        return Verdict(fault=str(error))
    found = [position.play(), position.play(reset=True)]
    if differences := compare(expected, found, ("steps",)):
        name = nesting.name_of(env)
        return Verdict(
            fault=f"a restored copy of the env {name} does not go on as the saved one does "
            f"({differences[0]}). It reads a clock or an unseeded generator, or has state that "
            "neither its attributes nor its `get_state` hold"
        )
    return Verdict()


class _Player:
    """Plays actions that depend only on the number of the step."""

    def __init__(self, env: Env) -> None:
        self.env, self.step, self.is_done = env, 0, True
        self.obs: Any = None

    def play(self, reset: bool = False) -> list[object]:
        seen = []
        self.is_done |= reset
        for _ in range(_STEPS):
            self.step += 1
            if self.is_done:
                result, self.is_done = self.env.reset(), False
            else:
                result = self.env.step(self._action())
                ends = [end["__all__"] if isinstance(end, dict) else end for end in result[2:4]]
                self.is_done = any(ends)
            self.obs = copy.deepcopy(result[0])
            seen.append(copy.deepcopy(result[:-1]))  # an info may hold a clock's reading
        return seen

    def _action(self) -> Any:
        inner = self.env.unwrapped
        if not isinstance(inner, MultiAgentEnv):
            return self._sample(self.env.action_space, self.obs)
        return {a: self._sample(inner.get_action_space(a), obs) for a, obs in self.obs.items()}

    def _sample(self, space: Any, obs: Any) -> Any:
        (space := copy.deepcopy(space)).seed(self.step)
        if isinstance(obs, dict) and "action_mask" in obs and hasattr(space, "n"):
            return space.sample(mask=obs["action_mask"].astype("int8"))
        return space.sample()
