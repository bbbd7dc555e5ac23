"""An env's exact state, taken and put back into the very env that a runner has.

1. An attribute that pickles is saved. The envs inside it are named, and saved in their own right.
2. An env with `get_state` and `set_state` is also saved by those.
3. Any other env that holds something opaque, such as a Box2D world, is replayed: its episode is
   recorded, and played again at a restore.

A restore has two parts, since the saved values refer to envs: `open_up` has the envs in place,
and `put` fills them once those values are loaded.
"""

import contextlib
import copy
import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rllib_ckpt import credentials, schema
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.envs import fields, nesting, simulators, subprocesses
from rllib_ckpt.rllib.envs.nesting import Env, Nested, is_inside
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.pickling.relinking import Links
from rllib_ckpt.rllib.ray_internals.compat import is_handle
from rllib_ckpt.rllib.user_state import data, three_way
from rllib_ckpt.rllib.user_state.three_way import ThreeWay
from rllib_ckpt.state import attributes
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.origins import is_users_class, package_of
from rllib_ckpt.state.rng import rngs_preserved

BUILD = "_ckpt_build"  # on an env: how all of its attributes were built

States = dict[str, schema.EnvState]  # by path

# An episode that outgrows either is not recorded further. Atari's longest has 108,000 frames.
MAX_STEPS = 120_000
MAX_BYTES = 64 << 20

_UNSEEN_START = "its episode began before RLlib was given the env"

_LARGEST_AT_RESET = 1 << 20  # a larger attribute is taken for a constant, and is not copied
_RNG_BYTES = 8000
_DRAW_BYTES = 500


class Inexact(CheckpointError):
    """Says why an env cannot be saved or restored exactly. The text fits after "because"."""


class Unrecorded(Inexact):
    """Says that only the episode under way is lost. The next one may well be recorded."""


class Snapshot(NamedTuple):
    outline: schema.Pickled
    states: States  # whose values are the live ones
    envs: Nested
    is_replayed: bool


class Opened(NamedTuple):
    envs: Nested
    replayed: list[str]  # the paths of the envs that were played again
    merges: dict[int, ThreeWay]  # by the id of each env


def watch(env: Env) -> None:
    """Records each env of a new build, until its first step shows that it need not be."""
    nesting.note_places(env)
    envs = nesting.nested(env)
    # These record also what they make later, such as a simulator for each episode.
    recorded = [p for p, each in envs.items() if (r := recorder_of(each)) and not r.is_on_trial]
    for path, each in envs.items():
        if "_ckpt_built_with" not in vars(each):
            fields.note_built(each)
            if _may_simulate(each) and not any(is_inside(path, top) for top in recorded):
                Recorder(each)


def take(env: Env, outside: Links) -> Snapshot:
    """Takes the snapshot, or raises `Inexact`. A restore has its own of what is `outside`."""
    envs = nesting.nested(env)
    pickles = fields.pickling_with({**outside, **envs})
    surveys = {path: fields.survey(each, pickles) for path, each in envs.items()}
    classes = {}
    for path, each in envs.items():
        _refuse_own_secret(each, surveys[path].fields)
        arguments = None
        if "_ezpickle_args" in vars(each):  # of a simulator, which only its constructor can make
            arguments = each._ezpickle_args, each._ezpickle_kwargs
            arguments = arguments if data.pickles(arguments, {}) else None
        classes[path] = subprocesses.class_of(each), arguments
    builds = {
        path: three_way.record(build, surveys[path].fields, (), set(map(id, envs.values())))
        for path, each in envs.items()
        if (build := vars(each).get(BUILD))
    }
    outline: schema.EnvOutline = {
        "classes": classes,
        "recordings": _recordings(envs, surveys),
        "builds": pickler.dumps(builds),  # or a name such as `api_key` would leave a gap in it
    }
    states = {}
    for path, each in envs.items():
        states[path] = fields.take(each, surveys[path])
        if methods := fields.state_methods(each, surveys[path]):
            states[path]["own"] = methods[0]()
        if (seen := fields.observed(each)) is not None:
            states[path]["seen"] = seen
    return Snapshot(relinking.dumps(outline, outside), states, envs, bool(outline["recordings"]))


def open_up(env: Env, pickled: schema.Pickled, outside: Links) -> Opened:
    loaded = relinking.loads(pickled, outside, near=nesting.nested(env).values())
    outline = schema.parse(schema.EnvOutline, loaded, "An env's state")
    merges = _merges(env, outline)
    for path, each in nesting.nested(env).items():
        if path in outline["recordings"]:
            _replay(each, outline["recordings"][path], merges)
        elif recorder := recorder_of(each):
            recorder.adopt(None)
    live, envs = nesting.nested(env), {}
    for path, (cls, arguments) in outline["classes"].items():
        if path in live and type(live[path]).__name__ == cls.__name__:
            envs[path] = live[path]
            continue
        # An env may make those inside it anew, which a chain of wrappers does not.
        tops = [live[top] for top in live.keys() & outline["classes"] if is_inside(path, top)]
        is_made_anew = any(not isinstance(top, gym.Wrapper) or _may_simulate(top) for top in tops)
        if path in outline["recordings"] or not is_made_anew:
            raise Inexact(f"the saved env has a {cls.__name__} where this one has none")
        with rngs_preserved():
            envs[path] = cls(*arguments[0], **arguments[1]) if arguments else object.__new__(cls)
        fields.note_built(envs[path])
    return Opened(envs, list(outline["recordings"]), merges)


def put(opened: Opened, states: States) -> None:
    """Fills the envs, and raises `Inexact` if one is then not as it was saved.

    That shows if its `get_state` does not return what `set_state` was given, or if a simulator in
    the table gives another observation. For any other env, the check's trial is the only test.
    """
    pickles = fields.pickling_with(opened.envs)
    for path, env in opened.envs.items():
        state = states[path]
        is_replayed = any(path == top or is_inside(path, top) for top in opened.replayed)
        if not is_replayed:
            fields.remove_later_ones(env, state, pickles)
            if set_native := simulators.of(env).set_native:
                set_native(env, state["native"])
        fields.put(env, state, opened.merges.get(id(env)), is_replayed)
    for path, env in reversed(opened.envs.items()):
        if "own" not in (state := states[path]):
            continue
        found = fields.Survey(state["fields"], state["staying"], state["opaque"])
        if (methods := fields.state_methods(env, found)) is None:
            name = type(env).__name__
            raise Inexact(f"the env {name} no longer has the `set_state` that saved it")
        get_state, set_state = methods
        with rngs_preserved():
            set_state(state["own"])
            _require_same(env, compare(state["own"], get_state(), ("state",), ignored=(gym.Space,)))
    for path, env in opened.envs.items():
        if "seen" in states[path]:
            _require_same(env, compare(states[path]["seen"], fields.observed(env), ("obs",)))


def dumps(env: Env) -> tuple[schema.Pickled, schema.Pickled]:
    """Pickles an env whose state is not pickled along with a runner's episodes."""
    snapshot = take(env, {})
    return snapshot.outline, relinking.dumps(snapshot.states, snapshot.envs)


def loads(env: Env, outline: schema.Pickled, states: schema.Pickled) -> None:
    opened = open_up(env, outline, {})
    put(opened, relinking.loads(states, opened.envs, opened.envs.values(), relinking.GAP))


def _refuse_own_secret(env: Env, values: schema.Attributes) -> None:
    """Refuses a secret such as the word of a guessing game, which no restore would bring back."""
    build, known = vars(env).get(BUILD), credentials.known()
    if build is None:
        return
    for name in values.keys() - attributes.declared(env):
        value, first = values[name], build.marks.get(name)
        is_new = first is None or first.value is not value
        is_named_so = is_new and credentials.is_secret(name, value, {})
        if is_named_so and not credentials.is_secret("", value, known):
            raise Inexact(
                f"`{name}` of the env {type(env).__name__} has changed, and its name marks it as a "
                "credential. If it is none, list it in `checkpoint_attributes`"
            )


def _merges(env: Env, outline: schema.EnvOutline) -> dict[int, ThreeWay]:
    """Returns each env's merge. Refuses an edited env, which may need what only a `reset` makes.

    Under the same script, another port or the like is no edit: the env gets it, and plays on.
    """
    found, saved = {}, pickler.loads(outline["builds"]) if "builds" in outline else {}
    for path, each in nesting.nested(env).items():
        if path in saved and (build := vars(each).get(BUILD)):
            name, listed = type(each).__name__, attributes.declared(each)
            found[id(each)] = merge = ThreeWay(name, saved[path], build, listed, is_exact=True)
            if merge.is_edited:
                edited = [f.name for f in merge.findings if f.outcome != "restored"]
                raise Inexact(f"the env was edited ({', '.join(dict.fromkeys(edited[:4]))})")
    return found


def _may_simulate(env: Env) -> bool:
    is_stock_wrapper = package_of(type(env)) in ("gymnasium", "pettingzoo", "ray")
    is_stock_wrapper &= len(nesting.nested(env)) > 1
    can_step = all(callable(getattr(type(env), name, None)) for name in ("step", "reset"))
    return can_step and not is_stock_wrapper


def _recordings(envs: Nested, surveys: dict[str, fields.Survey]) -> dict[str, schema.Recording]:
    """Returns the outermost recordings. A replay of those also plays the envs inside them."""
    found = {}
    for path, env in envs.items():
        if not fields.needs_replay(env, surveys[path]):
            continue
        around = [top for top in envs if is_inside(path, top)]
        if any(top in found for top in around):
            continue
        top = next((p for p in (path, *reversed(around)) if recorder_of(envs[p])), None)
        held = f"the env {type(env).__name__} holds `{surveys[path].opaque[0]}`"
        if top is None:
            if _may_simulate(env):
                Recorder(env).trouble = "it came after its episode began"
            raise Inexact(f"{held}, which does not pickle and came after its episode began")
        recorder = recorder_of(envs[top])
        assert recorder is not None
        if recorder.trouble:
            kind = Unrecorded if recorder.trouble == _UNSEEN_START else Inexact
            raise kind(f"{held}, which does not pickle, and {recorder.trouble}")
        if recorder.recording is not None:  # or it has not been reset yet
            found[top] = recorder.recording
    return found


def _replay(env: Env, recording: schema.Recording, merges: dict[int, ThreeWay]) -> None:
    before = [(each, dict(vars(each))) for each in nesting.nested(env).values()]
    try:
        _require_same(env, _play(env, recording, merges))
    except Exception:
        # It holds values from the start of the saved episode, such as an earlier level.
        for each, values in before:
            now = fields.survey(each, fields.pickling_with(nesting.nested(env))).fields
            each.__dict__.update({name: values[name] for name in now.keys() & values.keys()})
        raise


def _require_same(env: Env, differences: list[Difference]) -> None:
    if differences:
        raise Inexact(
            f"the restored env {type(env).__name__} differs from the saved one ({differences[0]})"
        )


# Recording an episode, and playing it again


class Recorder:
    """Takes the place of one env's `step` and `reset`, as attributes of that env.

    The env may draw from the global generators of numpy and `random`, and a wrapper from the env's
    own. An env that reads a clock cannot be replayed.
    """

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
            self.trouble = _UNSEEN_START
        result = self._call("step", args, kwargs)
        if self.is_on_trial:
            self.is_on_trial = False
            self._leave_unless_needed()
        return result

    def adopt(self, recording: schema.Recording | None) -> None:
        self.recording, self.trouble, self._rngs = recording, None, None
        if recording is not None:
            self.is_on_trial, self._own_rng = False, _own_rng(self.env)
            self._size = sum(map(len, recording["calls"])) + len(recording["rngs"]) * _RNG_BYTES
            self._size += len(recording["draws"]) * _DRAW_BYTES

    def _original(self, name: str) -> Callable[..., Any]:
        return self._replaced[name] or getattr(type(self.env), name).__get__(self.env)

    def _leave_unless_needed(self) -> None:
        """Stays if the env needs a replay, or a simulator that it makes anew in each episode."""
        inside = nesting.nested(self.env)
        pickles = fields.pickling_with(inside)
        own = (each for each in inside.values() if each is self.env or recorder_of(each) is None)
        if any(fields.needs_replay(each, fields.survey(each, pickles)) for each in own):
            return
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
            # A wrapper such as `StickyAction` may have drawn from the env's generator.
            if recording["calls"] and (state := _own_rng(self.env)) != self._own_rng:
                recording["draws"][len(recording["calls"])] = state
                self._size += _DRAW_BYTES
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


def _play(env: Env, recording: schema.Recording, merges: dict[int, ThreeWay]) -> list[Difference]:
    """Replays an episode, and returns how its last result differs. `merges` go by id."""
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
                python, (name, keys, at, has_gauss, gauss) = recording["rngs"][position]
                random.setstate(python)
                np.random.set_state((name, np.frombuffer(keys, np.uint32), at, has_gauss, gauss))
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
