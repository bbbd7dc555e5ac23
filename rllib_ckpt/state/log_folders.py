"""A path below the saving run's log folder follows that of the run which restores."""

import os
from collections.abc import Collection, Iterable
from pathlib import PurePath
from typing import Any

from rllib_ckpt.state import reach, renaming


def may_be_named(pickles: Iterable[bytes], plain: Iterable[object]) -> bool:
    """A quick look. The pickle of a `Path` has each of its parts by itself."""
    names = [os.path.basename(folder) for folder in renaming.current().folders]
    texts = [*pickles, *(os.fsencode(each) for each in plain if isinstance(each, str))]
    return any(os.fsencode(name) in text for name in names for text in texts)


def follow(values: dict[str, Any], foreign: Collection[int] = ()) -> None:
    if folders := renaming.current().folders:
        holders = reach.reachable(values, lambda x: id(x) in foreign or isinstance(x, PurePath))
        reach.replace(values, holders, lambda _, value: _followed(value, folders))


def _followed(value: Any, folders: dict[str, str]) -> Any:
    text = str(value) if issubclass(type(value), str | PurePath) else ""
    for old, new in folders.items():
        if text == old or text.startswith((f"{old}/", old + os.sep)):
            moved = new + text.removeprefix(old)
            if os.path.isdir(new):  # code that has made its folder once does not make it again
                os.makedirs(moved if os.path.isdir(text) else os.path.dirname(moved), exist_ok=True)
            return type(value)(moved)
    return value
