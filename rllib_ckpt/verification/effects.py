"""Keeping the user's code from changing files, logs and actors while a check runs it.

The standard library's functions are replaced for the length of a block, and act as ever in any
other thread. Those of torch and Ray are never replaced: see `shielded`.
"""

import builtins
import contextlib
import functools
import io
import logging
import os
import pathlib
import shutil
import sqlite3
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO, Any, NamedTuple

import ray
import torch

from rllib_ckpt.rllib.copying.stand_ins import Absent, note_use
from rllib_ckpt.storage.locks import LOCK_FILES


class _Block(NamedTuple):
    own_folder: str | None  # in which the code may change files


Function = Callable[..., Any]
_block: ContextVar[_Block | None] = ContextVar("block", default=None)
_OPEN, _HANDLE = io.open, logging.Logger.handle
_OF_LIBRARIES: dict[types.ModuleType, str] = {torch: "save", ray: "get_actor"}
_A_FILE = "a file that it changes"


@contextlib.contextmanager
def discarded(own_folder: str | None = None) -> Iterator[None]:
    """A block with an `own_folder` is a real save. It may write there, and its log stays."""
    before = {place: getattr(*place) for place in _REPLACEMENTS}
    token = _block.set(_Block(own_folder and os.path.realpath(own_folder)))
    try:
        for place, replacement in _REPLACEMENTS.items():
            setattr(*place, replacement)
        yield
    finally:
        for place, function in before.items():
            setattr(*place, function)
        _block.reset(token)


def shielded(value: object, names: frozenset[str]) -> object | None:
    """What a global of the user's holds during a check, if their code can do harm through it.

    `names` are the attribute names that the code uses.
    """
    if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return _FUNCTIONS.get(value)
    if isinstance(value, types.ModuleType) and _OF_LIBRARIES.get(value) in names:
        return _Overlaid(value, _OF_LIBRARIES[value])
    return None


class _Overlaid(types.ModuleType):
    """A module, but for one of its functions."""

    def __init__(self, module: types.ModuleType, name: str) -> None:
        super().__init__(module.__name__)
        self._module = module
        function = getattr(module, name)
        setattr(self, name, _FUNCTIONS.get(function, function))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _is_foreign(path: object) -> bool:
    block = _block.get()
    if block is None or not isinstance(path, str | bytes | os.PathLike):
        return False
    if LOCK_FILES in os.fsdecode(path):  # ours, of a save or a read in the block
        return False
    if block.own_folder is None:
        return True
    return not pathlib.Path(os.path.realpath(os.fsdecode(path))).is_relative_to(block.own_folder)


def _open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
    if set(mode) & set("wax+") and not kwargs.get("opener") and _is_foreign(file):
        note_use(_A_FILE)
        file, mode = os.devnull, mode.replace("x", "w")
    return _OPEN(file, mode, *args, **kwargs)


def _handle(logger: logging.Logger, record: logging.LogRecord) -> None:
    block = _block.get()
    if block is None or block.own_folder is not None:
        _HANDLE(logger, record)


def _sparing_files(function: Function) -> Function:
    """`function`, which does nothing if it is given a path outside the check's folder."""

    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if any(map(_is_foreign, [*args, *kwargs.values()])):
            note_use(_A_FILE)
            return None
        token = _block.set(None)  # `rmtree` goes on with names that are relative to a descriptor
        try:
            return function(*args, **kwargs)
        finally:
            _block.reset(token)

    return replacement


def _finding_nothing(function: Function, what: str) -> Function:
    """`function`, which gives a stand-in while a copy runs."""

    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        block = _block.get()
        if block is None or block.own_folder is not None:
            return function(*args, **kwargs)
        return Absent(what)

    return replacement


_OF_FILES = ("remove", "unlink", "rename", "replace", "mkdir", "rmdir", "link", "symlink")
_REPLACEMENTS: dict[tuple[object, str], Function] = {
    (builtins, "open"): _open,
    (io, "open"): _open,
    (logging.Logger, "handle"): _handle,
    (shutil, "rmtree"): _sparing_files(shutil.rmtree),
    (sqlite3, "connect"): _finding_nothing(sqlite3.connect, "database"),
    **{(os, name): _sparing_files(getattr(os, name)) for name in _OF_FILES if hasattr(os, name)},
}
if sys.version_info < (3, 11):  # whose pathlib keeps its own references to these functions
    for (_, name), replacement in list(_REPLACEMENTS.items()):
        if hasattr(pathlib._normal_accessor, name):
            _REPLACEMENTS[pathlib._normal_accessor, name] = replacement
# By the original, for code that has imported a function by its name.
_FUNCTIONS: dict[object, Function] = {
    **{getattr(*place): replacement for place, replacement in _REPLACEMENTS.items()},
    torch.save: _sparing_files(torch.save),
    ray.get_actor: _finding_nothing(ray.get_actor, "named actor"),
}
