"""The objects inside an attribute that a restore can fill in place, such as a list in a dict.

Other attributes, bound methods and optimizers may refer to one that was made at the build.
"""

import itertools
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

import torch

from rllib_ckpt.state import reach
from rllib_ckpt.state.merging import can_be_filled
from rllib_ckpt.state.tree import PLAIN, Path, children

Contents = dict[Path, object]  # by a path that begins with the attribute's name

_MOST = 1024  # for one attribute. The objects beyond come back as copies.


def of(
    name: str, value: object, foreign: Collection[int], like: Contents | None = None
) -> Contents:
    """With the value itself. Given `like`, only those objects that are still at their place."""
    found: Contents = {}
    seen = set[int]()
    pending = deque[tuple[Path, object]]([((name,), value)])
    while pending and len(found) < _MOST:
        path, obj = pending.popleft()
        is_in_place = like is None or like.get(path) is obj
        if is_in_place and id(obj) not in seen and id(obj) not in foreign and can_be_filled(obj):
            found[path] = obj
            seen.add(id(obj))
            for key, item in itertools.islice(_held(obj), _MOST):
                if type(key) in PLAIN and type(item) not in PLAIN:
                    pending.append(((*path, key), item))
    return found


def _held(obj: object) -> Iterable[tuple[Any, object]]:
    if isinstance(obj, torch.nn.Module):
        return [*obj._modules.items(), *obj._parameters.items()]
    if isinstance(obj, torch.optim.Optimizer):
        return ()
    return children(obj) or children(reach.attributes(obj)) or ()
