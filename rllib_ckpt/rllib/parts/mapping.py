"""The function that maps agents to modules, of an Algorithm or a runner."""

from collections.abc import Callable

from rllib_ckpt import schema
from rllib_ckpt.rllib.parts import settings
from rllib_ckpt.rllib.ray_internals import pickling
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner


def of_function(function: Callable[..., str]) -> schema.Mapping:
    described = settings.describe(function, objects=True)
    return {"described": described, "pickled": pickling.dumps(function)}


def capture(holder: Algorithm | EnvRunner) -> schema.Mapping:
    return of_function(_live(holder))


def restore(holder: Algorithm | EnvRunner, saved: schema.Mapping | None) -> None:
    """An equal function stays, since a copy would be cut off from the variables it reads."""
    if saved is None or settings.describe(_live(holder), objects=True) == saved["described"]:
        return
    if hasattr(holder, "set_policy_mapping_fn"):
        holder.set_policy_mapping_fn(pickling.loads(saved["pickled"]))
    else:
        holder.config["policy_mapping_fn"] = pickling.loads(saved["pickled"])


def _live(holder: Algorithm | EnvRunner) -> Callable[..., str]:
    if hasattr(holder, "set_policy_mapping_fn"):
        return holder.policy_mapping_fn
    return holder.config.policy_mapping_fn
