"""An unpickler that rebuilds the real objects, and leaves a record where it cannot."""

import functools
import pickle
import types
from collections.abc import Callable
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any

from rllib_ckpt import moved
from rllib_ckpt.reading.files import arrays, records, unpickler
from rllib_ckpt.reading.files.records import Record, name_of
from rllib_ckpt.reading.files.unpickler import JOBLIB_ARRAY, Unpickler
from rllib_ckpt.state import bytecode, numpy_pickles

# Ours even here: they would put a tensor on the device that it was saved from.
_OURS = {"torch.storage._load_from_bytes", *unpickler.DEVICE_TENSORS}
_POLICY_SPEC = "ray.rllib.policy.policy.PolicySpec"
OTHER_PYTHON = "it was pickled as the bytecode of another Python version"

_FOREIGN, _PURE = (
    (WindowsPath, PureWindowsPath) if isinstance(Path(), PosixPath) else (PosixPath, PurePosixPath)
)


class TrustedUnpickler(Unpickler):
    """Runs the file's code. What fails is noted in `findings.missing`, with the reason."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._known: list[type] = []  # classes pickled by value that this process already has

    def find_class(self, module: str, name: str) -> Any:
        module = moved.today(module)
        full = f"{module}.{name}"
        self.findings.imports.add(full)
        if full in _OURS or full.endswith(JOBLIB_ARRAY):
            return Record(full)
        try:
            find = functools.partial(pickle._Unpickler.find_class, self)
            return find_real(find, module, name)
        except Exception as error:  # importing a module runs it
            # The helpers of picklers move between releases; a failure shows in what they make.
            if not records.pickler_helper(full):
                self._note(full, error)
            return Record(full)

    def call(self, function: Any, args: tuple) -> Any:
        name = name_of(function)
        if arrays.LISTED_STORAGE.fullmatch(name):  # for the same reason as `_OURS`
            return super().call(function, args)
        job = records.pickler_helper(name)
        if function is types.CodeType and not bytecode.runs_here(args):
            code = records.embedded_by("_create_code", args, self.findings)
            self.findings.missing[code.name] = OTHER_PYTHON
            return code
        if isinstance(function, Record) or (job and _needs_record(args)):
            if job and not _needs_record(args):
                self.findings.missing[name] = "this version of the pickler lacks it"
            return super().call(function, args)
        if function is types.FunctionType and _needs_record(args):
            return super().call(Record("types.FunctionType"), args)
        # cloudpickle would replace a live class's methods by copies, cut off from its script.
        if job == "_make_skeleton_class":
            tracker = function.__globals__.get("_DYNAMIC_CLASS_TRACKER_BY_ID", {})
            self._known += [tracker[args[4]]] if args[4] in tracker else []
        if job == "_class_setstate" and any(args[0] is cls for cls in self._known):
            return args[0]
        try:
            return function(*args)
        except Exception as error:
            return self._failed(args[0] if job == "subimport" else name, args, error)

    def new(self, cls: Any, args: tuple, kwargs: dict) -> Any:
        # Ray 1.x's PolicySpec was a named tuple, whose fields today's class would drop.
        if isinstance(cls, Record) or (args and name_of(cls) == _POLICY_SPEC):
            return super().new(cls, args, kwargs)
        try:
            made = cls.__new__(cls, *args, **kwargs)
        except Exception as error:
            return self._failed(name_of(cls), args, error)
        self._memo_size_at[id(made)] = len(self.memo)
        return made

    def build(self, target: Any, state: Any) -> Any:
        if isinstance(target, Record):
            return super().build(target, state)
        try:
            self.stack.append(state)
            pickle._Unpickler.load_build(self)  # type: ignore[attr-defined]
        except Exception as error:
            return super().build(self._failed(name_of(target), (), error), state)
        return target

    def contents(self, kind: type) -> Any:
        return super().contents(kind) if isinstance(self.stack[-1], Record) else self.stack[-1]

    def _failed(self, name: str, args: tuple, error: Exception) -> Record:
        self._note(name, error)
        return Record(name, args)

    def _note(self, name: str, error: Exception) -> None:
        self.findings.missing.setdefault(name, f"{type(error).__name__}: {error}")


def _needs_record(args: tuple) -> bool:
    """Tells whether the code, the class or one of the bases among `args` could not be rebuilt."""
    parts = [arg for arg in args if isinstance(arg, tuple) and len(args) > 2]
    return any(isinstance(arg, Record) for each in (args, *parts) for arg in each)


def find_real(find: Callable[[str, str], Any], module: str, name: str) -> Any:
    """Looks up a name with an unpickler's `find`, as this release, numpy and system know it."""
    found = numpy_pickles.find_class(find, moved.today(module), name)
    return _path if found is _FOREIGN else found  # POSIX makes no WindowsPath, nor the reverse


def _path(*parts: str) -> PurePath:
    """Rebuilds another system's path. Only a relative one names a file of this system too."""
    path = _PURE(*parts)
    return path if path.anchor else Path(*path.parts)
