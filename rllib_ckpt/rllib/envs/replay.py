"""For an env that does not pickle: record its episode, and play that again at a restore."""

import contextlib
import copy
import pickle
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.rllib.envs import fields, nesting, simulators
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.ray_internals.compat import is_handle
from rllib_ckpt.rllib.user_state import data
from rllib_ckpt.rllib.user_state.three_way import ThreeWay
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.origins import is_users_class
from rllib_ckpt.state.rng import rngs_preserved

# An episode that outgrows either is not recorded further. Atari's longest has 108,000 frames.
MAX_STEPS = 120_000
MAX_BYTES = 64 << 20

UNSEEN_START = "its episode began before RLlib was given the env"

_LARGEST_AT_RESET = 1 << 20  # a larger attribute is taken for a constant, and is not copied
_RNG_BYTES = 8000
_DRAW_BYTES = 500


class Recorder:
    """Takes the place of one env's `step` and `reset`, as attributes of that env."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.recording: schema.Recording | None = None
        self.trouble: str | None = None  # why the episode under way has no recording
        self.is_on_trial = True  # until a step has shown whether the env needs it
        self._is_inside, self._size = False, 0
        self._rngs: object = None  # as the last call that drew from them left them
        self._own_rng: object = None  # as the last call left the env's generator
        self._replaced = {name: vars(env).get(name) for name in ("step", "reset")}
        # The simulators in the table draw from generators of their own.
        self._watches_rngs = is_users_class(type(env)) or not simulators.of(env).needs_replay
        env.__dict__.update(step=self.step, reset=self.reset, _ckpt_recorder=self)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the recording out of the user's copy of an env, as for a tree search."""
        return {**vars(self), "recording": None}

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return self._original("reset")(*args, **kwargs)
        self.recording, self.trouble, self._size, self._rngs = None, None, 0, None
        try:
            start = _start(self.env)
            self.recording = {"start": start, "calls": [], "rngs": {}, "draws": {}, "result": None}
        except Exception as error:
            self.trouble = f"its state at the reset does not pickle ({error})"
        if before_reset := simulators.of(self.env).before_reset:
            before_reset(self.env)
        return self._call("reset", args, kwargs)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return self._original("step")(*args, **kwargs)
        if self.recording is None and self.trouble is None:
            self.trouble = UNSEEN_START
        result = self._call("step", args, kwargs)
        if self.is_on_trial:
            self.is_on_trial = False
            if not is_needed(self.env):
                self._leave()
        return result

    def adopt(self, recording: schema.Recording | None) -> None:
        self.recording, self.trouble, self._rngs = recording, None, None
        if recording is not None:
            self.is_on_trial, self._own_rng = False, _own_rng(self.env)
            self._size = sum(map(len, recording["calls"])) + len(recording["rngs"]) * _RNG_BYTES
            self._size += len(recording["draws"]) * _DRAW_BYTES

    def _original(self, name: str) -> Callable[..., Any]:
        return self._replaced[name] or getattr(type(self.env), name).__get__(self.env)

    def _leave(self) -> None:
        for name, replaced in self._replaced.items():
            if vars(self.env).get(name) == getattr(self, name):  # or the user has wrapped it
                del self.env.__dict__[name]
                self.env.__dict__.update({name: replaced} if replaced else {})
        del self.env.__dict__["_ckpt_recorder"]
        self.recording = None

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, self.recording = self.recording, None
        call, before = None, None
        if recording is not None:
            before = _global_rngs() if self._watches_rngs else None
            self._note_draws(recording)
            with contextlib.suppress(Exception):
                call = pickle.dumps((args, kwargs), 5)
        self._is_inside = True
        try:
            result = self._original(name)(*args, **kwargs)
        except BaseException:
            self.trouble = "it has raised an error in this episode"
            raise
        finally:
            self._is_inside = False
        if recording is not None:
            self._own_rng = _own_rng(self.env)
            self._add(recording, call, before, result)
        return result

    def _note_draws(self, recording: schema.Recording) -> None:
        """Notes what a wrapper such as `StickyAction` has drawn from the env's generator."""
        if recording["calls"] and (state := _own_rng(self.env)) != self._own_rng:
            recording["draws"][len(recording["calls"])] = state
            self._size += _DRAW_BYTES

    def _add(
        self, recording: schema.Recording, call: bytes | None, before: object, result: object
    ) -> None:
        if call is None:
            self.trouble = "its actions or its options do not pickle"
            return
        if self._watches_rngs and (after := _global_rngs()) != before:
            if before != self._rngs:
                recording["rngs"][len(recording["calls"])] = before
                self._size += _RNG_BYTES
            self._rngs = after
        recording["calls"].append(call)
        self._size += len(call)
        if len(recording["calls"]) > MAX_STEPS or self._size > MAX_BYTES:
            self.trouble = (
                f"its episode has outgrown the {MAX_STEPS:,} steps or {MAX_BYTES >> 20} MB that "
                "are recorded for a replay"
            )
            return
        try:
            recording["result"] = copy.deepcopy(_without_info(result))
        except Exception:
            self.trouble = "its observations cannot be copied"
            return
        self.recording = recording


def recorder_of(env: Env) -> Recorder | None:
    return vars(env).get("_ckpt_recorder")


def is_needed(env: Env) -> bool:
    """Tells whether it needs a replay, also for a simulator that it makes anew in each episode."""
    inside = nesting.nested(env)
    pickles = fields.pickling_with(inside)
    return any(
        fields.needs_replay(each, fields.survey(each, pickles))
        for each in inside.values()
        if each is env or recorder_of(each) is None
    )


def play(env: Env, recording: schema.Recording, merges: dict[int, ThreeWay]) -> list[Difference]:
    """Replays it, and returns how the last result differs from the record. `merges` go by id."""
    recorder, inside = recorder_of(env) or Recorder(env), nesting.nested(env)
    start = relinking.loads(recording["start"], {}, inside.values(), relinking.GAP)
    for path, state in start.items():
        if path in inside:
            fields.put(inside[path], state, merges.get(id(inside[path])), is_replayed=True)
            if set_native := simulators.of(inside[path]).set_native:
                set_native(inside[path], state["native"])
    if before_reset := simulators.of(env).before_reset:
        before_reset(env)
    recorder.recording, result = None, None
    with rngs_preserved():
        for position, call in enumerate(recording["calls"]):
            if position in recording["rngs"]:
                _set_global_rngs(recording["rngs"][position])
            if state := recording["draws"].get(position):
                env.np_random.bit_generator.state = state
            result = recorder._call("step" if position else "reset", *pickler.loads(call))
    recorder.adopt(recording)
    return compare(recording["result"], _without_info(result), ("result",))


def _start(env: Env) -> schema.Pickled:
    """Pickles what a reset builds on: generators, counters, a curriculum's level."""
    states = {}
    for path, each in nesting.nested(env).items():
        if isinstance(each, gym.Env) and not isinstance(each, gym.Wrapper):
            each.np_random  # noqa: B018 (an unseeded one is made at its first use)
        states[path] = fields.take(each, fields.survey(each, _is_small_data))
    return relinking.dumps(states, {})


def _is_small_data(value: object) -> bool:
    if isinstance(value, gym.Space):
        return False
    return data.pickles(value, {}, _LARGEST_AT_RESET, lambda x: is_handle(x) or nesting.is_env(x))


def _without_info(result: object) -> object:
    """Drops the info, which may hold a clock's reading."""
    return result[:-1] if isinstance(result, tuple) else result


def _own_rng(env: Env) -> dict[str, Any] | None:
    """Returns the state of the kind of generator that Gymnasium gives an env."""
    generator = vars(nesting.innermost(env)).get("_np_random")
    bits = getattr(generator, "bit_generator", None)
    return dict(bits.state) if isinstance(bits, np.random.PCG64) else None


def _global_rngs() -> tuple[Any, ...]:
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, np.asarray(keys).tobytes(), *rest)


def _set_global_rngs(states: tuple[Any, ...]) -> None:
    python, (name, keys, position, has_gauss, gauss) = states
    random.setstate(python)
    np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
