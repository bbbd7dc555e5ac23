"""Rewrites a checkpoint's files without this package, credentials and the machine's paths.

Its pickles are taken apart and put together again, with nothing imported or run in between. Unlike
`reading`, this keeps lambdas and classes. Only pickle's Python implementation has the seams.
"""

import importlib
import io
import os
import pickle
import re
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, ClassVar, TypeGuard

from ray import cloudpickle

from rllib_ckpt import credentials
from rllib_ckpt.errors import CheckpointError, explained
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib import classes
from rllib_ckpt.serving.stacks import serving_of
from rllib_ckpt.state import origins
from rllib_ckpt.state.origins import is_installed, is_ours
from rllib_ckpt.storage.names import ALGORITHM_STATE, CONSTRUCTOR, KEY, is_state_file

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

_START = r"(?:(?:file|local)://)?(?:/|[A-Z]:[\\/]+)(?=[\w.])"
# A text that is all path may have spaces. In a longer one, a space ends the path.
_WHOLE = re.compile(rf"{_START}[^\n\"<>|:;]*")
_INSIDE = re.compile(rf"(?<![\w.~/\\+*)}}\]-]){_START}[^\s\"'<>|:;,()\[\]{{}}]*")
_IN_BYTES = re.compile(rb"/[\w.-]{3,}/[\w.-]{2,}")
# The checkpoint may come from another machine, or a folder may be gone by now.
_USUAL = {"home", "Users", "root", "tmp", "var", "private", "mnt", "Volumes", "scratch", "content"}
_EVERYWHERE = {"dev", "proc", "sys", "bin"}


def rewritten(data: bytes, name: str, checkpoint: Checkpoint, paths: "LocalPaths") -> bytes:
    """Returns the file `name` without this package, credentials and the machine's paths."""
    if not (name.endswith(".pkl") and (is_state_file(name) or name.endswith(CONSTRUCTOR))):
        file = checkpoint.folder.source.home / name
        return paths.in_file(_pickle_without_paths(data, paths), file)
    with explained(f"{name} is damaged"):
        parsed = parse(data)
    if name == ALGORITHM_STATE and checkpoint.algorithm in serving_of(checkpoint).unbuildable:
        parsed["algorithm_class"] = _buildable(parsed["algorithm_class"])
    return unparse(parsed, lambda part: _without_paths(_without_us(part, name), paths))


class Name:
    """What the pickle would import."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *args: Any) -> "Call":
        return Call(pickle.REDUCE, self, args)


class Call:
    """What the pickle would make, and all that it would then do to it."""

    def __init__(self, opcode: bytes, function: Any, args: tuple, *keywords: Any) -> None:
        self.opcode, self.function, self.args, self.keywords = opcode, function, args, keywords
        self.steps: list[tuple[bytes, tuple]] = []

    def __call__(self, *args: Any) -> "Call":
        return Call(pickle.REDUCE, self, args)

    def append(self, item: Any) -> None:
        self.steps.append((pickle.APPEND, (item,)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.steps.append((pickle.SETITEM, (key, _without_secret(key, value))))

    def __setstate__(self, state: Any) -> None:
        self.steps.append((pickle.BUILD, (state,)))


def _callee(part: Any) -> Name:
    """Returns the function or class that `part` calls. Its name is empty for any other part."""
    is_named = isinstance(part, Call) and isinstance(part.function, Name)
    return part.function if is_named else Name("", "")


def parse(data: bytes) -> Any:
    parsed = _Unpickler(file := io.BytesIO(data)).load()
    if file.read(1):
        raise pickle.UnpicklingError("there is more after the pickle")
    return parsed


def unparse(parsed: Any, swap: Callable[[Any], Any]) -> bytes:
    """Returns the pickle of `parsed`, with `swap(part)` in the place of each part."""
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
        """Keeps a call whose result is dropped, if it gives a function or class its state."""
        dropped = self.stack.pop()
        sets_state = "setstate" in _callee(dropped).name and len(dropped.args) == 2
        if sets_state and isinstance(target := dropped.args[0], Call):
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
            self._emit(obj.opcode, (obj.function, obj.args, *obj.keywords))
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
    """Takes out a credential, which stock's checkpoints hold, and so do formats 1 to 5."""
    return credentials.without(value, name, traceable=True) if isinstance(value, str) else value


def _without_paths(part: Any, paths: "LocalPaths") -> Any:
    if isinstance(part, str):
        return paths.in_text(part)
    if isinstance(part, bytes):
        return _pickle_without_paths(part, paths)
    # cloudpickle makes a function's code as `_builtin_type("CodeType")(...)`.
    maker = part.function if isinstance(part, Call) else None
    if isinstance(part, dict) and "__file__" in part:
        part["__file__"] = paths.of_code(part["__file__"])
    elif isinstance(maker, Call) and maker.args == ("CodeType",):
        part.args = tuple(map(paths.of_code, part.args))
    elif (cls := _callee(part)).module in ("pathlib", "pathlib._local"):
        kind = PureWindowsPath if "Windows" in cls.name else PurePosixPath
        part.args = (paths.in_text(str(kind(*map(str, part.args)))),)
    return part


def _pickle_without_paths(data: bytes, paths: "LocalPaths") -> bytes:
    """Returns `data` itself unless it is a pickle that holds a path."""
    if not (data.startswith(pickle.PROTO) and data.endswith(pickle.STOP)):
        return data
    try:
        parsed = parse(data)
    except Exception:  # an array's bytes may begin and end like that
        return data
    before = paths.count
    changed = unparse(parsed, lambda part: _without_paths(part, paths))
    return changed if paths.count > before else data


def _without_us(part: Any, file: str) -> Any:
    """Drops our key, and replaces our classes with the ones that they were made from."""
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
        stock = [_stock(base, file) if _is_ours(base) else base for base in bases]
        # A mixin has no stock class, and the callback's is already below the user's.
        others = [base for base in stock if base is not None]
        others = [b for b in others if not _is_plain_callback(b)] or others
        is_factorys = part.args[3].get("__module__") == classes.__name__
        if is_factorys and not any(_is_ours(b) and b.name in _BY_VALUE for b in bases):
            return _without_us(others[0], file)
        _set_bases(part, *others)
    elif _is_ours(part):
        return _stock(part, file) or _refuse(part, file)
    elif _callee(part).name == "subimport" and any(map(is_ours, part.args)):
        _refuse(Name(KEY, ""), file)
    return part


def _bases(part: Any) -> tuple:
    """Returns those of a class that was pickled by value, and none for any other part."""
    # Its arguments are the metaclass, the name, the bases, and what `type` is given besides.
    is_class = _callee(part).name == "_make_skeleton_class" and len(part.args) > 3
    return part.args[2] if is_class and isinstance(part.args[2], tuple) else ()


def _set_bases(cls: Call, *bases: Any) -> None:
    cls.args = (*cls.args[:2], bases, *cls.args[3:])


def _is_actor_class(cls: Call) -> bool:
    """Tells whether it is Ray's subclass for an actor or trial, which only wraps each method."""
    states = [operands[0].args[1] for opcode, operands in cls.steps if opcode == pickle.POP]
    return any("__ray_actor_class__" in members for members, _ in states)


def _is_ours(part: object) -> TypeGuard[Name]:
    return isinstance(part, Name) and is_ours(part.module)


def _is_plain_callback(part: object) -> bool:
    return isinstance(part, Name) and (part.module, part.name) == _CALLBACK


def _stock(ours: Name, file: str) -> Any:
    if ours.name == "VerifyCallback":
        return Name(*_CALLBACK)
    if ours.name in _BUILTINS:
        return Name("builtins", _BUILTINS[ours.name])
    if ours.name in _BY_VALUE:
        module = importlib.import_module(_BY_VALUE[ours.name])
        cloudpickle.register_pickle_by_value(module)
        try:
            return parse(cloudpickle.dumps(getattr(module, ours.name)))
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    if ours.name.endswith("Mixin"):
        return None
    fitted = getattr(classes, ours.name, None)
    found = [cls for cls in getattr(fitted, "__mro__", ()) if origins.is_stock(cls)]
    # RLlib makes some policy classes in a function, so they can be pickled only by value.
    return parse(cloudpickle.dumps(found[0])) if found else _refuse(ours, file)


def _refuse(ours: Name, file: str) -> Any:
    name = f"{ours.module}.{ours.name}".rstrip(".")
    raise CheckpointError(
        f"Code in {file} uses {name}, so it cannot be opened without this package."
    )


def _buildable(algorithm_class: Any) -> Any:
    """Returns a subclass, by value, that builds the replay buffer on which stock RLlib fails."""
    from ray.rllib.utils.from_config import from_config
    from ray.rllib.utils.replay_buffers import ReplayBuffer

    def create(self: Any, config: Any) -> Any:
        return from_config(ReplayBuffer, config["replay_buffer_config"])

    create.__module__ = "__main__"
    members = {"__module__": "__main__", "_create_local_replay_buffer_if_necessary": create}
    made = parse(cloudpickle.dumps(type("DQN", (), members)))
    _set_bases(made, algorithm_class)
    return made


# The paths of the machine


class LocalPaths:
    """A path below the current folder becomes relative to that, and any other its last part.

    Attributes:
        count: How often a path has been replaced.
    """

    def __init__(self) -> None:
        self.count = 0
        self._here = Path.cwd()
        self._short: dict[PurePath, str] = {}

    def in_text(self, text: str) -> str:
        pattern = _WHOLE if _WHOLE.fullmatch(text) and " /" not in text else _INSIDE
        return pattern.sub(self._replacement, text)

    def of_code(self, file: object) -> object:
        """Shortens what may be the name of a function's source file."""
        if not isinstance(file, str) or not (path := _path(file)).anchor:
            return file
        self.count += 1
        return self._below_here(path) or path.name

    def in_file(self, data: bytes, file: object) -> bytes:
        """Rewrites a text, and refuses a file of any other kind that holds a path."""
        try:
            if b"\0" not in data:
                return _INSIDE.sub(self._replacement, data.decode()).encode()
        except UnicodeDecodeError:
            pass
        for found in map(bytes.decode, _IN_BYTES.findall(data)):
            if _is_local(PurePosixPath(found), usual=set()):
                raise CheckpointError(
                    f"{file} holds a path below {found}, which no export may hold and which "
                    "cannot be taken out of a file of its kind. Export a checkpoint without it."
                )
        return data

    def notes(self) -> list[str]:
        return [
            f"{path} is now {short}, relative to the folder where the copy is used."
            for path, short in self._short.items()
            if path.name != "algorithm_state.pkl"  # which stock RLlib records, and never uses
        ]

    def _replacement(self, found: re.Match[str]) -> str:
        if not _is_local(path := _path(found[0].rpartition("://")[2]), _USUAL):
            return found[0]
        self.count += 1
        if path not in self._short:  # the shortest ending that keeps it apart from the others
            endings = ["/".join(path.parts[start:]) for start in range(len(path.parts) - 1, 0, -1)]
            free = [each for each in endings if each not in self._short.values()]
            self._short[path] = self._below_here(path) or (free[0] if free else endings[-1])
        return self._short[path] + "/" * found[0].endswith(("/", "\\"))

    def _below_here(self, path: PurePath) -> str | None:
        is_below = path.is_relative_to(self._here) and len(self._here.parts) > 1
        is_own = is_below and not is_installed(str(path))
        return path.relative_to(self._here).as_posix() if is_own else None


def _path(text: str) -> PurePath:
    return PurePosixPath(text) if text.startswith("/") else PureWindowsPath(text)


def _is_local(path: PurePath, usual: set[str]) -> bool:
    """Tells a path from what only looks like one, such as a robot's topic or the end of a URL.

    A path starts at a usual root, such as /home, or its first two parts exist on this machine.
    """
    if len(path.parts) < 3 or (path.parts[1] in _EVERYWHERE and path.parts[2] != "shm"):
        return False
    if path.drive or path.parts[1] in usual:
        return True
    return os.path.lexists(os.path.join(*path.parts[:3]))
