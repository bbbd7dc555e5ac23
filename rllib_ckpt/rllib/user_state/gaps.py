"""Values that hold a handle or a credential: saved with a gap there, and filled from live ones."""

import types
from collections.abc import Callable, Collection
from typing import Any

from rllib_ckpt.rllib.origins import has_own_pickle_hooks, is_users_class
from rllib_ckpt.rllib.pickling.relinking import GAP, Names
from rllib_ckpt.rllib.user_state import data, marks
from rllib_ckpt.rllib.user_state.data import NotData, Obstacle
from rllib_ckpt.state import reach
from rllib_ckpt.state.tree import PLAIN, Path

_DEEPEST = 32


def can_be_split(value: object) -> bool:
    """A library's object that holds a handle is one itself, as is a list of handles."""
    kind: type = type(value)
    if isinstance(value, dict | types.SimpleNamespace):
        return True
    runs_code = has_own_pickle_hooks(kind) or hasattr(kind, "__del__")
    return is_users_class(kind) and not runs_code and not data.is_foreign(value)


def handles_in(
    holder: object, path: Path, names: Names, is_built: Callable[[Path, object], bool]
) -> dict[Path, object]:
    """Only a holder that `is_built` is split, as a restore finds no other with its handle."""
    found, names = dict[Path, object](), {**names, id(holder): "holder"}
    for key, part in (marks.parts_of(holder) or {}).values():
        if type(part) in PLAIN or id(part) in names:
            continue
        try:
            data.dump(part, names, with_secrets=True)
        except NotData as error:
            if error.obstacle is Obstacle.FAULT:
                raise
            if can_be_split(part) and is_built((*path, key), part) and len(path) < _DEEPEST:
                found |= handles_in(part, (*path, key), names, is_built)
            else:
                found[(*path, key)] = part
    return found


def fill(loaded: dict[str, Any], live: dict[str, Any], foreign: Collection[int]) -> None:
    """Each gap gets what is at its place in `live`. Without that, it goes, or is None in a list."""
    _fill(loaded, live, set(foreign), 0)
    close(loaded, foreign)


def close(loaded: object, foreign: Collection[int]) -> None:
    holders = reach.reachable(loaded, is_end=lambda obj: id(obj) in foreign)
    reach.replace(loaded, holders, lambda _, value: None if value is GAP else value)


def _fill(loaded: object, live: object, seen: set[int], depth: int) -> None:
    if id(loaded) in seen or depth > _DEEPEST or (parts := marks.parts_of(loaded)) is None:
        return
    seen.add(id(loaded))
    lives = marks.parts_of(live) or {}
    is_lacking = False
    for token, (key, part) in parts.items():
        there = lives.get(token, (key, None))[1]
        is_lacking |= part is GAP and there is None
        if part is GAP and token not in lives and live is not None:
            marks.remove_part(loaded, key)
        elif part is GAP or (type(part) in (list, tuple) and there and any(x is GAP for x in part)):
            marks.set_part(loaded, key, there)
        elif type(part) not in PLAIN:
            _fill(part, there, seen, depth + 1)
    for token, (key, part) in parts.items() if is_lacking else ():
        if isinstance(part, bool) and token in lives:  # it may say that the handle is open
            marks.set_part(loaded, key, lives[token][1])
