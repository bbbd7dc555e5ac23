"""The function that maps agents to modules, of an Algorithm or a runner.

A league's function often refers to the callback that made it, and reads and changes its state.
"""

import weakref
from collections.abc import Callable

from rllib_ckpt import schema
from rllib_ckpt.rllib.parts import scopes, settings
from rllib_ckpt.rllib.ray_internals import pickling, relinking
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner


def of_function(function: Callable[..., str]) -> schema.Mapping:
    described = settings.describe(function, objects=True)
    return {"described": described, "pickled": pickling.dumps(function)}


def capture(holder: Algorithm | EnvRunner) -> schema.Mapping:
    function, links = _live(holder), _links(holder)
    saved = of_function(function)
    if (described := _described(function, links)) != saved["described"]:
        saved["described"], saved["linked"] = described, relinking.dumps(function, links)
    return saved


def restore(holder: Algorithm | EnvRunner, saved: schema.Mapping | None) -> None:
    """An equal function stays, since a copy would be cut off from the variables it reads."""
    if saved is None:
        return
    links = _links(holder) if "linked" in saved else {}
    if _described(_live(holder), links) == saved["described"]:
        return
    try:
        function = relinking.loads(saved.get("linked", saved["pickled"]), links, links.values())
    except relinking.MissingLink:  # in a remote runner, which has had a copy all along
        function = pickling.loads(saved["pickled"])
    if hasattr(holder, "set_policy_mapping_fn"):
        holder.set_policy_mapping_fn(function)
    else:
        holder.config["policy_mapping_fn"] = function


def introduce(algorithm: Algorithm, runner: EnvRunner) -> None:
    """To a runner in its own process, whose function may refer to its callbacks."""
    runner._ckpt_algorithm = weakref.ref(algorithm)


def links_with_function(runner: EnvRunner) -> dict[str, object]:
    """For the episodes under way, each of which holds the function that it began with."""
    return {**_links(runner), "mapping": _live(runner)}


def _links(holder: Algorithm | EnvRunner) -> dict[str, object]:
    if isinstance(holder, Algorithm):
        return scopes.by_class("algorithm/callbacks", scopes.callbacks_of(holder))
    algorithm = vars(holder).get("_ckpt_algorithm", lambda: None)()
    shared = _links(algorithm) if isinstance(algorithm, Algorithm) else {}
    return shared | scopes.by_class("callbacks", scopes.callbacks_of(holder))


def _described(function: Callable[..., str], links: relinking.Links) -> object:
    return settings.describe(function, objects=True, names=relinking.names_of(links))


def _live(holder: Algorithm | EnvRunner) -> Callable[..., str]:
    if hasattr(holder, "set_policy_mapping_fn"):
        return holder.policy_mapping_fn
    return holder.config.policy_mapping_fn
