"""Comparing two replay buffers by their attributes, and not by what a save takes of them."""

import pickle
from collections import deque

import numpy as np
from ray.util.timer import _Timer

from rllib_ckpt.rllib.origins import is_handle
from rllib_ckpt.rllib.pickling.stand_ins import Absent
from rllib_ckpt.rllib.ray_types import ReplayBuffer
from rllib_ckpt.rllib.user_state import ownership
from rllib_ckpt.state.attributes import excluded
from rllib_ckpt.state.compare import Difference, compare
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.tree import Path, attributes
from rllib_ckpt.storage.files import HashingFile
from rllib_ckpt.verification.report import UNSAVED, Report
from rllib_ckpt.verification.survey import NOT_STATE

_SHOWN = 3


def judge(name: str, live: ReplayBuffer, twin: ReplayBuffer, report: Report) -> None:
    if len(live) != len(twin):
        report.differences += compare(len(live), len(twin), (name, "length"))
        return
    found: list[Difference] = []
    _compare_buffers(live, twin, (name,), found, report)
    report.differences += found[:_SHOWN]


def _compare_buffers(
    live: ReplayBuffer, twin: ReplayBuffer, path: Path, found: list[Difference], report: Report
) -> None:
    theirs = attributes(twin)
    users = ownership.own_values(live) if ownership.is_users(live) else {}
    handles = [name for name, value in users.items() if _holds_handle(value)]
    for name, value in attributes(live).items():
        if name.startswith("_ckpt") or name in (*handles, *excluded(live)):
            continue
        if isinstance(value, _Timer) or (callable(value) and name not in users):
            continue
        if name == "replay_buffers" and value.keys() == theirs[name].keys():
            for key, each in value.items():
                _compare_buffers(each, theirs[name][key], (*path, key), found, report)
            continue
        differences = _compare_values(value, theirs.get(name), (*path, name))
        if differences and name in users and (callable(value) or handles):
            report.notes.append(Difference(**{**vars(differences[0]), "detail": UNSAVED}))
        else:
            found += differences


def _compare_values(live: object, twin: object, path: Path) -> list[Difference]:
    if not isinstance(live, list | deque) or type(live) is not type(twin):
        return compare(live, twin, path, ignored=NOT_STATE)
    assert isinstance(twin, list | deque)
    if len(live) != len(twin):
        return compare(len(live), len(twin), (*path, "length"))
    if _pickled(live) == _pickled(twin) != b"":
        return []
    for position, (a, b) in enumerate(zip(live, twin, strict=True)):
        # Each episode has copies of the spaces, whose generators nothing draws from.
        if differences := compare(a, b, (*path, position), ignored=(np.random.Generator,)):
            return differences
    return []


def _pickled(items: list[object] | deque[object]) -> bytes:
    """A digest, many times quicker than a comparison of a million small values."""
    pickler = pickle.Pickler(sink := HashingFile(), 5)
    pickler.fast = True  # so that it does not matter which equal values are one object
    try:
        pickler.dump(items)
    except Exception:
        return b""
    return sink.hash.digest()


def _holds_handle(value: object) -> bool:
    return not isinstance(value, list | deque) and any(
        is_handle(x) or isinstance(x, Absent) for _, x in reachable(value)
    )
