"""Work that has to follow all `on_algorithm_init` callbacks, or a subclass's `__init__`.

RLlib has no hook after those, so it is done just before the first step, save, restore or check.
"""

import functools
from collections.abc import Callable

from rllib_ckpt.rllib.ray_internals.origins import package_of
from rllib_ckpt.rllib.ray_types import Algorithm, ResultDict


def when_built(algorithm: Algorithm, action: Callable[[Algorithm], None]) -> None:
    if "_ckpt_when_built" in vars(algorithm):
        return

    def first_step() -> ResultDict:
        finish(algorithm)
        return type(algorithm).step(algorithm)

    vars(algorithm).update(_ckpt_when_built=(action, first_step), step=first_step)


def finish(algorithm: Algorithm) -> None:
    action, first_step = vars(algorithm).pop("_ckpt_when_built", (None, None))
    if action is None:
        return
    if vars(algorithm).get("step") is first_step:
        del algorithm.step
    action(algorithm)


def notice_end_of_init(cls: type) -> None:
    """Make the user's `__init__` call the Algorithm's `_ckpt_after_init`, if it has one by then.

    What a script does to the Algorithm after that is a change, and no part of the build.
    """
    original = cls.__init__  # type: ignore[misc]
    if package_of(original) in ("ray", "rllib_ckpt") or hasattr(original, "_ckpt_noticed"):
        return

    # It names nothing of ours, since the user's class may be pickled by value.
    @functools.wraps(original)
    def __init__(self, *args, **kwargs):  # type: ignore[no-untyped-def]
        original(self, *args, **kwargs)
        if after_init := vars(self).get("_ckpt_after_init"):
            after_init(self)

    vars(__init__)["_ckpt_noticed"] = True
    cls.__init__ = __init__  # type: ignore[misc]
