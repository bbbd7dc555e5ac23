"""Work that has to follow all `on_algorithm_init` callbacks, or a subclass's `__init__`.

RLlib has no hook after those, so it is done just before the first step, save, restore or check.
"""

from collections.abc import Callable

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
