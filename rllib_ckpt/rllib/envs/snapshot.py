"""An env's exact state, taken and put back into the very env that a runner has.

1. An attribute that pickles is saved. The envs inside it are named, and saved in their own right.
2. An env with `get_state` and `set_state` is also saved by those.
3. Any other env that holds something opaque, such as a Box2D world, is replayed.

A restore has two parts, since the saved values refer to envs: `open_up` has the envs in place,
and `put` fills them once those values are loaded.
"""

from typing import NamedTuple

import gymnasium as gym

from rllib_ckpt import credentials, schema
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib.envs import fields, nesting, replay, simulators
from rllib_ckpt.rllib.envs.nesting import Env, Nested
from rllib_ckpt.rllib.envs.subprocesses import class_of
from rllib_ckpt.rllib.pickling import pickler, relinking
from rllib_ckpt.rllib.pickling.relinking import Links
from rllib_ckpt.rllib.user_state import three_way
from rllib_ckpt.rllib.user_state.three_way import ThreeWay
from rllib_ckpt.state import attributes
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.origins import package_of
from rllib_ckpt.state.rng import rngs_preserved

BUILD = "_ckpt_build"  # on an env: how all of its attributes were built

States = dict[str, schema.EnvState]  # by path


class Inexact(CheckpointError):
    """An env cannot be saved or restored exactly. The text says why, and fits after "because"."""


class Unrecorded(Inexact):
    """Only the episode under way is lost. The next one may well be recorded."""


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
    recorded = [
        p for p, each in envs.items() if (r := replay.recorder_of(each)) and not r.is_on_trial
    ]
    for path, each in envs.items():
        if "_ckpt_built_with" not in vars(each):
            fields.note_built(each)
            if _may_simulate(each) and not any(nesting.is_inside(path, top) for top in recorded):
                replay.Recorder(each)


def take(env: Env, outside: Links) -> Snapshot:
    """Takes the snapshot, or raises `Inexact`. A restore has its own of what is `outside`."""
    envs = nesting.nested(env)
    pickles = fields.pickling_with({**outside, **envs})
    surveys = {path: fields.survey(each, pickles) for path, each in envs.items()}
    for path, each in envs.items():
        _refuse_own_secret(each, surveys[path].fields)
    builds = {
        path: three_way.record(build, surveys[path].fields, (), set(map(id, envs.values())))
        for path, each in envs.items()
        if (build := vars(each).get(BUILD))
    }
    outline: schema.EnvOutline = {
        "classes": {path: (class_of(each), _arguments(each)) for path, each in envs.items()},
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
        elif recorder := replay.recorder_of(each):
            recorder.adopt(None)
    live, envs = nesting.nested(env), {}
    for path, (cls, arguments) in outline["classes"].items():
        if path in live and type(live[path]).__name__ == cls.__name__:
            envs[path] = live[path]
        elif path not in outline["recordings"] and _is_made_anew(path, live, outline):
            envs[path] = _made(cls, arguments)
        else:
            raise Inexact(f"the saved env has a {cls.__name__} where this one has none")
    return Opened(envs, list(outline["recordings"]), merges)


def put(opened: Opened, states: States) -> None:
    """Fills the envs, and raises `Inexact` if one is then not as it was saved."""
    pickles = fields.pickling_with(opened.envs)
    for path, env in opened.envs.items():
        state = states[path]
        is_replayed = any(path == top or nesting.is_inside(path, top) for top in opened.replayed)
        if not is_replayed:
            fields.remove_later_ones(env, state, pickles)
            if set_native := simulators.of(env).set_native:
                set_native(env, state["native"])
        fields.put(env, state, opened.merges.get(id(env)), is_replayed)
    for path, env in reversed(opened.envs.items()):
        if "own" in states[path]:
            _set_own(env, states[path])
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
        if (
            is_new
            and credentials.is_secret(name, value, {})
            and not credentials.is_secret("", value, known)
        ):
            raise Inexact(
                f"`{name}` of the env {type(env).__name__} has changed, and its name marks it as a "
                "credential. If it is none, list it in `checkpoint_attributes`"
            )


def _merges(env: Env, outline: schema.EnvOutline) -> dict[int, ThreeWay]:
    """Returns each env's merge. Refuses an edited env, which may need what only a `reset` makes."""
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
        around = [top for top in envs if nesting.is_inside(path, top)]
        if any(top in found for top in around):
            continue
        top = next((p for p in (path, *reversed(around)) if replay.recorder_of(envs[p])), None)
        held = f"the env {type(env).__name__} holds `{surveys[path].opaque[0]}`"
        if top is None:
            if _may_simulate(env):
                replay.Recorder(env).trouble = "it came after its episode began"
            raise Inexact(f"{held}, which does not pickle and came after its episode began")
        recorder = replay.recorder_of(envs[top])
        assert recorder is not None
        if recorder.trouble:
            kind = Unrecorded if recorder.trouble == replay.UNSEEN_START else Inexact
            raise kind(f"{held}, which does not pickle, and {recorder.trouble}")
        if recorder.recording is not None:  # or it has not been reset yet
            found[top] = recorder.recording
    return found


def _replay(env: Env, recording: schema.Recording, merges: dict[int, ThreeWay]) -> None:
    before = [(each, dict(vars(each))) for each in nesting.nested(env).values()]
    try:
        _require_same(env, replay.play(env, recording, merges))
    except Exception:
        # It holds values from the start of the saved episode, such as an earlier level.
        for each, values in before:
            now = fields.survey(each, fields.pickling_with(nesting.nested(env))).fields
            each.__dict__.update({name: values[name] for name in now.keys() & values.keys()})
        raise


def _set_own(env: Env, state: schema.EnvState) -> None:
    found = fields.Survey(state["fields"], state["staying"], state["opaque"])
    if (methods := fields.state_methods(env, found)) is None:
        raise Inexact(f"the env {type(env).__name__} no longer has the `set_state` that saved it")
    get_state, set_state = methods
    with rngs_preserved():
        set_state(state["own"])
        _require_same(env, compare(state["own"], get_state(), ("state",), ignored=(gym.Space,)))


def _require_same(env: Env, differences: list[Difference]) -> None:
    if differences:
        raise Inexact(
            f"the restored env {type(env).__name__} differs from the saved one ({differences[0]})"
        )


def _arguments(env: Env) -> tuple[tuple, dict] | None:
    """Returns the arguments of a library's simulator, which only its constructor can make."""
    if "_ezpickle_args" not in vars(env):
        return None
    arguments = env._ezpickle_args, env._ezpickle_kwargs
    return arguments if fields.pickling_with({})(arguments) else None


def _is_made_anew(path: str, live: Nested, outline: schema.EnvOutline) -> bool:
    """Tells whether it is inside an env that makes its own, and not in a chain of wrappers."""
    around = [top for top in outline["classes"] if nesting.is_inside(path, top) and top in live]
    return any(not isinstance(live[top], gym.Wrapper) or _may_simulate(live[top]) for top in around)


def _made(cls: type, arguments: tuple[tuple, dict] | None) -> Env:
    with rngs_preserved():
        env = object.__new__(cls) if arguments is None else cls(*arguments[0], **arguments[1])
    fields.note_built(env)
    return env
