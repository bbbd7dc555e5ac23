"""A copy of a checkpoint that stock RLlib opens where this package is not installed.

Its pickles are taken apart and put together again, with nothing imported or run in between. Unlike
`reading`, this keeps lambdas and classes. Only pickle's Python implementation has the seams.
"""

import importlib
import io
import pickle
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, ClassVar, TypeGuard

import numpy as np
import tree
from ray import cloudpickle
from ray.rllib.utils.spaces.space_utils import unbatch

from rllib_ckpt import credentials
from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib import classes
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.export.exporting import drafted
from rllib_ckpt.serving.export.local_paths import LocalPaths
from rllib_ckpt.serving.export.program import quiet, sample
from rllib_ckpt.serving.policy import load_policy
from rllib_ckpt.state.compare import compare
from rllib_ckpt.storage.location import CheckpointPath, locate
from rllib_ckpt.storage.names import (
    ALGORITHM_STATE,
    CONSTRUCTOR,
    KEY,
    MANIFEST,
    is_buffer_file,
    is_state_file,
)
from rllib_ckpt.storage.reader import Source

_CALLBACK = ("ray.rllib.callbacks.callbacks", "RLlibCallback")
# Code of ours that shapes the algorithm and needs only RLlib, so the copy can carry it.
_BY_VALUE = {
    name: f"rllib_ckpt.{module}"
    for module, names in {
        "rllib.optimizing": "LearnerWithOptimizer PolicyWithOptimizer",
        "rllib.sac_catalogs": "JointCriticCatalog OldStackSACCatalog",
        "rllib.migrated": "ClipRewards FloatObservations map_to map_as_on_old_stack",
        "rllib.old_input": "OldStackPreLearner",
        "transfer.loading.config": "make_connectors",
    }.items()
    for name in names.split()
}
# What `exact_resume` puts into a league's callback, which its mapping function refers to.
_BUILTINS = {"SortedSet": "set", "EpisodeId": "str"}
_LEFT_OUT = (
    "Left out, as stock RLlib has no place for them: checksums, a replay buffer, and state that "
    "stock does not save, such as KL coefficients."
)


class Name:
    """What the pickle would import."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *args: Any) -> "Call":
        return Call(pickle.REDUCE, self, args)


class Call:
    """What the pickle would make, and all that it would then do to it."""

    def __init__(self, opcode: bytes, *operands: Any) -> None:
        self.opcode, self.operands = opcode, operands
        self.steps: list[tuple[bytes, tuple]] = []

    def __call__(self, *args: Any) -> "Call":
        return Call(pickle.REDUCE, self, args)

    def append(self, item: Any) -> None:
        self.steps.append((pickle.APPEND, (item,)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.steps.append((pickle.SETITEM, (key, _without_secret(key, value))))

    def __setstate__(self, state: Any) -> None:
        self.steps.append((pickle.BUILD, (state,)))


def parse(data: bytes) -> Any:
    parsed = _Unpickler(file := io.BytesIO(data)).load()
    if file.read(1):
        raise pickle.UnpicklingError("there is more after the pickle")
    return parsed


def unparse(parsed: Any, swap: Callable[[Any], Any]) -> bytes:
    """The pickle of `parsed`, with `swap(part)` in the place of each part."""
    _Pickler(file := io.BytesIO(), swap).dump(parsed)
    return file.getvalue()


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Name:
        return Name(module, name)

    def _new(self) -> None:
        self.stack[-2:] = [Call(pickle.NEWOBJ, *self.stack[-2:])]

    def _new_with_keywords(self) -> None:
        self.stack[-3:] = [Call(pickle.NEWOBJ_EX, *self.stack[-3:])]

    def _pop(self) -> None:
        """A call whose result is dropped is how a function or class is given its state."""
        match dropped := self.stack.pop():
            case Call(operands=(Name(name=name), (Call() as target, _))) if "setstate" in name:
                target.steps.append((pickle.POP, (dropped,)))

    dispatch[pickle.NEWOBJ[0]] = _new
    dispatch[pickle.NEWOBJ_EX[0]] = _new_with_keywords
    dispatch[pickle.POP[0]] = _pop


class _Pickler(pickle._Pickler):
    def __init__(self: Any, file: io.BytesIO, swap: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol=5)
        self._swap = swap

    def save(self: Any, obj: Any, save_persistent_id: bool = True) -> None:
        obj = self._swap(obj)
        if type(obj) is dict and id(obj) not in self.memo:
            obj.update({key: _without_secret(key, value) for key, value in obj.items()})
        if id(obj) in self.memo or not isinstance(obj, Name | Call):
            super().save(obj)  # type: ignore[misc]
        elif isinstance(obj, Name):
            self._emit(pickle.STACK_GLOBAL, (obj.module, obj.name))
            self.memoize(obj)
        else:
            self._emit(obj.opcode, obj.operands)
            if id(obj) in self.memo:  # one of its own operands led back to it
                self.write(pickle.POP + self.get(self.memo[id(obj)][0]))
                return
            self.memoize(obj)
            for step in obj.steps:
                self._emit(*step)

    def _emit(self: Any, opcode: bytes, operands: tuple) -> None:
        for operand in operands:
            self.save(operand)
        self.write(opcode)


def _without_secret(name: object, value: Any) -> Any:
    """Stock's checkpoints hold them, and so do formats 1 to 5."""
    return credentials.without(value, name, traceable=True) if isinstance(value, str) else value


def export_plain(checkpoint: Checkpoint, out: Path) -> list[str]:
    """Write `checkpoint`, which has today's layout, to the new folder `out`."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists. Give the name of a new or an empty folder.")
    source, paths = checkpoint.folder.source, LocalPaths()
    # Unlike a policy, the copy is there to train on.
    if damage := source.damage(lambda name: not is_buffer_file(name)):
        raise damage[0]
    if not source.facts and (errors := newest.damage(Folder(source))):
        raise errors[0]
    with drafted(out, "checkpoint") as draft:
        for name in source.sizes:
            if name == MANIFEST or is_buffer_file(name):
                continue
            with source.open(name) as file:
                data = file.read()
            if name.endswith(".pkl") and (is_state_file(name) or name.endswith(CONSTRUCTOR)):
                data = _rewritten(data, name, checkpoint, paths)
            else:
                data = paths.in_file(_pickle_without_paths(data, paths), source.home / name)
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        note = _check(checkpoint, draft)
    return [*[_LEFT_OUT] * bool(source.facts), *paths.notes(), note]


def _rewritten(data: bytes, name: str, checkpoint: Checkpoint, paths: LocalPaths) -> bytes:
    with explained(f"{name} is damaged"):
        parsed = parse(data)
    if name == ALGORITHM_STATE and checkpoint.stack == "old" and checkpoint.algorithm == "DQN":
        parsed["algorithm_class"] = _buildable(parsed["algorithm_class"])
    return unparse(parsed, lambda part: _without_paths(_without_us(part, name), paths))


def _without_paths(part: Any, paths: LocalPaths) -> Any:
    match part:
        case str():
            return paths.in_text(part)
        case bytes():
            return _pickle_without_paths(part, paths)
        case {"__file__": file}:
            part["__file__"] = paths.of_code(file)
        case Call(operands=(Call(operands=(_, ("CodeType",))) as maker, tuple() as args)):
            part.operands = maker, tuple(map(paths.of_code, args))
        case Call(operands=(Name(module="pathlib" | "pathlib._local") as cls, tuple() as parts)):
            whole = (PureWindowsPath if "Windows" in cls.name else PurePosixPath)(*map(str, parts))
            part.operands = cls, (paths.in_text(str(whole)),)
    return part


def _pickle_without_paths(data: bytes, paths: LocalPaths) -> bytes:
    """`data` itself unless it is a pickle that holds one."""
    if not (data.startswith(pickle.PROTO) and data.endswith(pickle.STOP)):
        return data
    try:
        parsed = parse(data)
    except Exception:  # an array's bytes may begin and end like that
        return data
    before = paths.count
    rewritten = unparse(parsed, lambda part: _without_paths(part, paths))
    return rewritten if paths.count > before else data


def _without_us(part: Any, file: str) -> Any:
    """Our key is dropped, and our classes give way to the ones that they were made from."""
    if type(part) is dict:
        part.pop(KEY, None)
        for key, value in part.items():
            if key in ("callbacks_class", "callbacks") and type(value) is list and value:
                part[key] = [each for each in value if not _is_ours(each)] or value[0]
        if _is_ours((spec := fields_of(part.get("policy_spec"))).get("policy_class")):
            spec["policy_class"] = spec["policy_class"].name  # as stock saves its own
        return part
    bases = _bases(part)
    if bases and _is_actor_class(part):
        return _without_us(bases[0], file)
    if bases and any(map(_is_ours, bases)):
        args = part.operands[1]
        stock = [_stock(base, file) if _is_ours(base) else base for base in bases]
        # A mixin has no stock class, and the callback's is already below the user's.
        others = [base for base in stock if base is not None]
        others = [b for b in others if not _is_plain_callback(b)] or others
        is_factorys = args[3].get("__module__") == classes.__name__
        if is_factorys and not any(_is_ours(b) and b.name in _BY_VALUE for b in bases):
            return _without_us(others[0], file)
        part.operands = part.operands[0], (*args[:2], tuple(others), *args[3:])
    elif _is_ours(part):
        return _stock(part, file) or _refuse(part, file)
    elif isinstance(part, Call) and _imports_us(part):
        _refuse(Name(KEY, ""), file)
    return part


def _bases(part: object) -> tuple:
    """Those of a class that was pickled by value."""
    match part:
        case Call(operands=(Name(name="_make_skeleton_class"), (_, _, tuple() as bases, *_))):
            return bases
    return ()


def _is_actor_class(cls: Call) -> bool:
    """Ray's subclass for an actor, such as a Tune trial, only wraps each method, ours included."""
    for _, operands in cls.steps:
        match operands:
            case (Call(operands=(_, (_, ({"__ray_actor_class__": _}, _)))),):
                return True
    return False


def _imports_us(call: Call) -> bool:
    match call:
        case Call(operands=(Name(name="subimport"), (str() as module,))):
            return module.partition(".")[0] == KEY
    return False


def _is_ours(part: object) -> TypeGuard[Name]:
    return isinstance(part, Name) and part.module.partition(".")[0] == KEY


def _is_plain_callback(part: object) -> bool:
    return isinstance(part, Name) and (part.module, part.name) == _CALLBACK


def _stock(ours: Name, file: str) -> Any:
    if ours.name == "VerifyCallback":
        return Name(*_CALLBACK)
    if ours.name in _BUILTINS:
        return Name("builtins", _BUILTINS[ours.name])
    if ours.name in _BY_VALUE:
        return _by_value(ours)
    if ours.name.endswith("Mixin"):
        return None
    fitted = getattr(classes, ours.name, None)
    found = [cls for cls in getattr(fitted, "__mro__", ()) if compat.is_stock(cls)]
    # RLlib makes some policy classes in a function, so they can be pickled only by value.
    return parse(cloudpickle.dumps(found[0])) if found else _refuse(ours, file)


def _by_value(ours: Name) -> Any:
    module = importlib.import_module(_BY_VALUE[ours.name])
    cloudpickle.register_pickle_by_value(module)
    try:
        return parse(cloudpickle.dumps(getattr(module, ours.name)))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _refuse(ours: Name, file: str) -> Any:
    name = f"{ours.module}.{ours.name}".rstrip(".")
    raise CheckpointError(
        f"Code in {file} uses {name}, so it cannot be opened without this package."
    )


def _buildable(algorithm_class: Any) -> Any:
    """Stock RLlib fails to build old-stack DQN's replay buffer. This subclass travels by value."""
    from ray.rllib.utils.from_config import from_config
    from ray.rllib.utils.replay_buffers import ReplayBuffer

    def create(self: Any, config: Any) -> Any:
        return from_config(ReplayBuffer, config["replay_buffer_config"])

    create.__module__ = "__main__"
    members = {"__module__": "__main__", "_create_local_replay_buffer_if_necessary": create}
    made = parse(cloudpickle.dumps(type("DQN", (), members)))
    maker, args = made.operands
    made.operands = maker, (*args[:2], (algorithm_class,), *args[3:])
    return made


def _check(original: Checkpoint, draft: Path) -> str:
    copy = eras.read(Source(locate(draft)))
    for key, module in original.modules.items():
        if differences := compare(module.weights, copy.modules[key].weights):
            raise CheckpointError(f"The copy's weights differ: {differences[0]}")
    compared = []
    for key in original.modules:
        try:
            expected = _actions(original.folder.source.origin, key, original.folder.trusted)
        except (CheckpointError, AttributeError):  # it needs trust or an agent, or has odd spaces
            continue
        try:
            found = _actions(draft, key, original.folder.trusted)
        except UsageError:  # a class of ours is now embedded code, or it lacks what we record
            continue
        if differences := compare(expected, found):
            raise CheckpointError(f"The copy acts differently: {differences[0]}")
        compared.append(key)
    acts = f", and the same actions from {', '.join(compared)}" if compared else ""
    return f"Compared with the original: the same weights{acts}."


@quiet()
def _actions(path: CheckpointPath, policy_id: str, trusted: bool) -> list[Any]:
    actor = load_policy(path, policy_id, trusted=trusted, wrappers=False)._actor
    leaves, rng = ops.leaves(actor.observation_space), np.random.default_rng(0)
    episode = unbatch(tree.map_structure(lambda space: sample(space, 8, rng), leaves))
    return [actor.step([obs], [1.0], False)[0] for obs in episode]
