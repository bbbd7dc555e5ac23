"""A check's save runs the user's own `save_checkpoint` on the live Algorithm.

That may list its checkpoints, or delete the oldest. The check's must not count as one of them.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Iterator

from rllib_ckpt.rllib.parts.ownership import own_attributes
from rllib_ckpt.rllib.ray_internals.origins import is_overridden
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.verification import effects

_SAVING = ("save_checkpoint", "save_to_path", "get_state", "__getstate__")


@contextlib.contextmanager
def attributes_preserved(algorithm: Algorithm) -> Iterator[None]:
    """For the whole check, since the twin is compared with what the save left."""
    if not is_overridden(algorithm, *_SAVING):
        yield
        return
    fields = vars(algorithm)
    before = {name: fields[name] for name in own_attributes(algorithm)}
    for name, value in before.items():
        if isinstance(value, list | dict | set | deque):
            fields[name] = copy.copy(value)
    try:
        yield
    finally:
        for name in set(own_attributes(algorithm)) - before.keys():
            del fields[name]
        fields.update(before)


def files_preserved(algorithm: Algorithm, folder: str) -> contextlib.AbstractContextManager[None]:
    """All but those in `folder`."""
    if is_overridden(algorithm, *_SAVING):
        return effects.discarded(folder)
    return contextlib.nullcontext()
