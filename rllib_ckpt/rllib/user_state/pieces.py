"""The pickles of an object's attributes, and what those share with others in their process.

An object from the build is known by where it was then, and is filled in place. One that came later
is known by the first pickle that holds it.
"""

import enum
import json
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rllib_ckpt import schema
from rllib_ckpt.rllib.pickling.relinking import Links
from rllib_ckpt.rllib.user_state import baseline, data, ownership, sharing
from rllib_ckpt.rllib.user_state.baseline import Baseline
from rllib_ckpt.rllib.user_state.data import Dump
from rllib_ckpt.state import attributes
from rllib_ckpt.state.attributes import Filler, is_trainable
from rllib_ckpt.state.convert import is_sharing
from rllib_ckpt.state.tree import Path

# Whether these are one object or two makes no difference.
_IMMUTABLE = (
    *(str, bytes, tuple, frozenset, range, enum.Enum, np.generic, np.dtype, torch.dtype),
    *(types.CodeType, types.CellType, *data.CODE),
)


class Origin(NamedTuple):
    home: str  # empty for that of the pickle itself
    key: str  # of the owner
    path: Path


Origins = dict[int, list[Origin]]  # by id


def origins(built: Baseline) -> Origins:
    """The objects from the build that a restore fills, whatever refers to them."""
    session, own = sharing.current(), dict[int, list[Origin]]()
    for address, origin in _in_place(built, ""):
        own.setdefault(address, []).append(origin)

    def of_all() -> Origins:
        homes = {name: baseline.of(home) for name, home in session.homes.items()}
        return {k: [v] for name, each in homes.items() for k, v in _in_place(each, name)}

    return session.once("origins", session, of_all) | own


def overlapping(dumps: dict[str, Dump]) -> list[str]:
    """The attributes that share an object, as an optimizer does with a module beside it."""
    holders, found = dict[int, str](), set[str]()
    for name, dump in dumps.items() if len(dumps) > 1 else ():
        for address in _mutable(dump, holders.keys()):
            found |= {name, holders[address]}
        holders |= dict.fromkeys(dump.memo, name)
    return [name for name in dumps if name in found]


def take(names: list[str], dump: Dump, built: Origins, home: object) -> schema.Piece:
    session = sharing.current()
    is_again = ("piece", id(dump)) in session.results
    piece = session.once("piece", dump, lambda: _new(names, dump, built, home)).copy()
    if is_again:
        piece["again"] = True
    if inside := sorted((dump.memo[each][0], each) for each in dump.memo.keys() & built):
        found = [(at, origin) for at, address in inside for origin in built[address]]
        piece["origins"] = json.dumps(found)
    return piece


class Loaded(NamedTuple):
    values: schema.Attributes
    origins: list[tuple[Origin, object]]
    token: str
    memo: dict[int, object]
    # A place in this pickle, the token of an earlier one, the place there, and whether both are of
    # one home. One env's state may go to several, and what was its own must not become shared.
    same: list[tuple[int, str, int, bool]]


def load(piece: schema.Piece, links: Links, near: Iterable[object]) -> Loaded:
    """One that several objects hold is loaded once. Any other gives new objects each time."""
    session, token = sharing.current(), piece.get("token", "")
    if piece.get("again"):
        session.repeated.add(token)
    if token in session.repeated and token in session.loaded:
        values, memo, _ = session.loaded[token]
    else:
        tensors = [np.array(t) if isinstance(t, np.ndarray) else t for t in piece["tensors"]]
        values, memo = data.load(piece["pickled"], tensors, links, near)
    places = json.loads(piece.get("origins", "[]"))
    found = [(Origin(home, key, tuple(path)), memo[at]) for at, (home, key, path) in places]
    found += [(Origin("", *at), obj) for at, obj in values.get(schema.ORIGINS, {}).items()]
    return Loaded(values, found, token, memo, json.loads(piece.get("same", "[]")))


def unite(loaded: Loaded, merge: Filler) -> Callable[[], None]:
    """Use the objects that other pickles have brought. Call the result after the merge."""
    session = sharing.current()
    own = [(at, loaded.token, at, False) for at in session.objects.get(loaded.token, ())]
    waiting = []
    for at, token, there, is_private in (*loaded.same, *own):
        known = {} if is_private else session.objects.setdefault(token, {})
        if there not in known and token in session.loaded:
            _, memo, earlier = session.loaded[token]
            known[there] = earlier.result_for(memo[there])
        if there in known:
            merge.substitute(loaded.memo[at], known[there])
        else:
            waiting.append((known, there, loaded.memo[at]))

    def offer() -> None:
        for known, there, obj in waiting:
            known[there] = merge.result_for(obj)
        if loaded.token:
            session.loaded[loaded.token] = loaded.values, loaded.memo, merge

    return offer


def _new(names: list[str], dump: Dump, built: Collection[int], home: object) -> schema.Piece:
    session = sharing.current()
    token = f"{session.place} {len(session.dumps)} {dump.digest.hex()[:8]}"
    tensors = [each if torch.is_tensor(each) else _apart(each) for each in dump.tensors]
    piece = schema.Piece(names=names, pickled=dump.pickled, tensors=tensors, token=token)
    same = {}
    for other, holder, earlier in session.dumps:
        for address in _mutable(dump, earlier.memo.keys()):
            if address not in built and address not in same:
                there = earlier.memo[address][0]
                same[address] = dump.memo[address][0], other, there, holder is home
    session.dumps.append((token, home, dump))
    if same:
        piece["same"] = json.dumps(sorted(same.values()))
    return piece


def _apart(array: np.ndarray) -> np.ndarray:
    """One copy for all that hold it. `pack` does not copy again what cannot be written to."""

    def copy() -> np.ndarray:
        (found := array.copy("K")).flags.writeable = False
        return found

    return array if is_sharing() else sharing.current().once("copy", array, copy)


def _mutable(dump: Dump, among: Any) -> list[int]:
    common = dump.memo.keys() & among
    return [each for each in common if not issubclass(type(dump.memo[each][1]), _IMMUTABLE)]


def _in_place(built: Baseline, home: str) -> Iterator[tuple[int, Origin]]:
    for key, starts in built.starts.items():
        owner = built.owners[key]
        listed, values = attributes.declared(owner), ownership.own_values(owner)
        for name, start in starts.items():
            inside = baseline.contents_of(name, values.get(name), (), like=start.contents)
            for path, obj in inside.items():
                if name not in listed or is_trainable(obj):
                    yield id(obj), Origin(home, key, path)
