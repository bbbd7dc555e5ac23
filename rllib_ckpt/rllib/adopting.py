"""An Algorithm of a class that lacks our mixin, as `Tuner("PPO")` and `MyPPO(config)` make one.

The class does not travel in a config's dict, but the check's callback does. That calls `adopt`.
"""

from rllib_ckpt.errors import logger
from rllib_ckpt.rllib import as_built, building
from rllib_ckpt.rllib.checkpointer import Checkpointer
from rllib_ckpt.rllib.classes import fitted
from rllib_ckpt.rllib.parts import settings
from rllib_ckpt.rllib.preparing import prepare
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.storage.names import KEY

NOT_ADOPTED = (
    "the config was changed after `enable` and then given to a stock class, which writes stock "
    "checkpoints. Call `enable` last, or build with `config.algo_class`"
)


def adopt(algorithm: Algorithm) -> None:
    """From `on_algorithm_init`. Without `enable`, the Algorithm stays stock and is only checked."""
    config = algorithm.config
    if hasattr(algorithm, "_ckpt") or config.framework_str != "torch":
        return
    part = config.learner_class if compat.is_new_stack(config) else type(algorithm.env_runner)
    if not is_enabled(algorithm) or fitted(part) is not part:
        if is_enabled(algorithm):
            logger.warning("This run is not protected: %s.", NOT_ADOPTED)
        building.when_built(algorithm, as_built.record)
        return
    # In a Tune trial, Ray's own subclass holds a copy of each of stock's methods.
    algorithm.__class__ = fitted(getattr(algorithm, "__ray_actor_class__", type(algorithm)))
    config["algo_class"] = type(algorithm)
    algorithm._ckpt = Checkpointer(settings.of_config(config))
    building.when_built(algorithm, prepare)


def is_enabled(algorithm: Algorithm) -> bool:
    return hasattr(algorithm.config, KEY)
