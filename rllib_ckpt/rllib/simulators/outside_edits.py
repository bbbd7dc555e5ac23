"""The attributes of an innermost env that other code has set, as a curriculum does.

Only `exact_resume` saves them unasked. The callback that set one does come back, and may not set it
again, so they are named as left out.
"""

import functools

import numpy as np

from rllib_ckpt.rllib.parts import usage
from rllib_ckpt.rllib.ray_internals.origins import package_of
from rllib_ckpt.rllib.simulators import nesting
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.state import attributes
from rllib_ckpt.state.tree import PLAIN

REASON = "it was set from outside the env's `step` and `reset`, and only `exact_resume` saves that"

_OWN_DOINGS = ("step", "reset", "seed", "render", "close", "observe")


def record(env: Env) -> None:
    inner = nesting.innermost(env)
    if package_of(type(inner)) != "pettingzoo":  # whose wrappers set the env's attributes
        inner.__dict__["_ckpt_first_values"] = _values(inner)


def of(env: Env) -> list[str]:
    inner = nesting.innermost(env)
    first, now = vars(inner).get("_ckpt_first_values", {}), _values(inner)
    cls: type = type(inner)
    spared = {*attributes.declared(inner), *attributes.excluded(inner), *_set_by_itself(cls)}
    changed = [name for name, text in first.items() if now.get(name, text) != text]
    return [name for name in changed if name not in spared]


def _values(env: Env) -> dict[str, str]:
    return {
        name: repr(value)
        for name, value in vars(env).items()
        if (type(value) in PLAIN or issubclass(type(value), np.generic))
        and not name.startswith("_")
    }


@functools.cache
def _set_by_itself(cls: type) -> set[str]:
    return usage.names_assigned(cls, _OWN_DOINGS)
