"""The connectors that do on the new stack what the preprocessor and the filter did."""

import functools

import numpy as np
from gymnasium import Space, spaces
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter

from rllib_ckpt.api.migrating.agents import Cast
from rllib_ckpt.api.migrating.refusals import refusal
from rllib_ckpt.api.resuming.config import make_connectors
from rllib_ckpt.api.resuming.job import Job
from rllib_ckpt.errors import UsageError
from rllib_ckpt.rllib.migrated import FloatObservations
from rllib_ckpt.rllib.ray_types import AlgorithmConfig


def set_connectors(job: Job, config: AlgorithmConfig, cast: Cast) -> None:
    modules, many = job.checkpoint.modules.values(), {"multi_agent": cast.mapping is not None}
    shaping: list[tuple] = []
    if _needs_flattening(job):
        if any(_is_image(module.observation_space) for module in modules):
            raise refusal("The run", "policies that take images beside others that take no Box")
        # In later releases it is a partial, which a checkpoint could not name.
        flatten = getattr(FlattenObservations, "func", FlattenObservations)
        shaping = [(flatten, (), many)]
    elif any(module.observation_space.dtype.kind != "f" for module in modules):
        shaping = [(FloatObservations, (), {})]
    filtering: list[tuple] = []
    asked, has_filter = job.overrides.get("observation_filter"), any(m.filter for m in modules)
    if asked and has_filter == (asked == "NoFilter"):
        raise UsageError("The weights were trained with the saved observation_filter, so leave it.")
    if saved := next((module.filter for module in modules if module.filter), None):
        options = {"de_mean_to_zero": saved.demean, "de_std_to_one": saved.destd}
        filtering = [(MeanStdFilter, (), many | options | {"clip_by_value": saved.clip or np.inf})]
    # The old filter came after the preprocessor, which leaves a Box as it is.
    are_boxes = all(isinstance(module.observation_space, spaces.Box) for module in modules)
    recipes = filtering + shaping if are_boxes else shaping + filtering
    if recipes:
        config.env_runners(env_to_module_connector=functools.partial(make_connectors, recipes))


def as_seen(job: Job, space: Space) -> Space:
    """By a module, after the connectors."""
    if _needs_flattening(job):
        return spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float32)
    return spaces.Box(-np.inf, np.inf, space.shape, np.float32)


def _is_float_vector(space: Space) -> bool:
    is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
    return is_vector and np.issubdtype(space.dtype, np.floating)


def _is_image(space: Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) == 3


def _needs_flattening(job: Job) -> bool:
    """A default module takes a vector of floats or an image."""
    found = [module.observation_space for module in job.checkpoint.modules.values()]
    return not all(_is_float_vector(space) or _is_image(space) for space in found)
