"""The function that maps agents to modules, of an Algorithm or a runner.

A league's function often refers to the callback that made it, and reads and changes its state.
It is restored with the live callback if that state comes back too, and otherwise with a copy.
"""

import weakref
from collections.abc import Callable

from rllib_ckpt import schema
from rllib_ckpt.rllib import settings
from rllib_ckpt.rllib.pickling import other_python, pickler, relinking
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.user_state import baseline, scopes
from rllib_ckpt.state import attributes, bytecode


def of_function(function: Callable[..., str]) -> schema.Mapping:
    described = settings.describe(function, objects=True)
    return {"described": described, "pickled": pickler.dumps(function)}


def capture(holder: Algorithm | EnvRunner) -> schema.Mapping:
    function, links = live_function(holder), _links(holder)
    saved = of_function(function)
    described = _described(function, links)
    if described != saved["described"] and not _needs_copy(function, holder, links):
        saved["described"], saved["linked"] = described, relinking.dumps(function, links)
    return saved


def restore(holder: Algorithm | EnvRunner, saved: schema.Mapping | None) -> None:
    """An equal function stays, since a copy would be cut off from the variables it reads."""
    if saved is None:
        return
    links = _links(holder) if "linked" in saved else {}
    if settings.is_same(saved["described"], _described(live_function(holder), links)):
        return
    algorithm = _algorithm_of(holder)
    is_rollback = algorithm is not None and compat.is_inside(algorithm, "train")
    if is_rollback or not scopes.saves_unlisted(holder.config):  # the callbacks stay as they are
        links = {}
    try:
        function = relinking.loads(saved.get("linked", saved["pickled"]), links, links.values())
    except relinking.MissingLink:  # also in a remote runner, which has had a copy all along
        function = pickler.loads(saved["pickled"])
    if not can_run(holder, function, "policy_mapping_fn"):
        return
    if hasattr(holder, "set_policy_mapping_fn"):
        holder.set_policy_mapping_fn(function)
    else:
        holder.config["policy_mapping_fn"] = function


def can_run(holder: object, saved: object, setting: str) -> bool:
    """If not, the live value of the setting has to stay, and the user is told."""
    if function := other_python.found_in(saved):
        baseline.of(holder).warn(
            f"The config's {setting} is used, since the saved one needs {function}."
        )
    return function is None


def introduce(algorithm: Algorithm, runner: EnvRunner) -> None:
    """To a runner in its own process, whose function may refer to its callbacks."""
    runner._ckpt_algorithm = weakref.ref(algorithm)


def links_with_function(runner: EnvRunner) -> dict[str, object]:
    """For the episodes under way, each of which holds the function that it began with."""
    return {**_links(runner), "mapping": live_function(runner)}


def _links(holder: Algorithm | EnvRunner) -> dict[str, object]:
    if isinstance(holder, Algorithm):
        return scopes.by_class("algorithm/callbacks", scopes.callbacks_of(holder))
    algorithm = _algorithm_of(holder)
    shared = {} if algorithm is None else _links(algorithm)
    return shared | scopes.by_class("callbacks", scopes.callbacks_of(holder))


def _algorithm_of(holder: Algorithm | EnvRunner) -> Algorithm | None:
    found = vars(holder).get("_ckpt_algorithm", lambda: holder)()
    return found if isinstance(found, Algorithm) else None


def _needs_copy(function: object, holder: Algorithm | EnvRunner, links: relinking.Links) -> bool:
    """Whether it names an attribute that a live callback does not get back."""
    excluded = {name for each in links.values() for name in attributes.excluded(each)}
    named = bytecode.names_in(function)
    return not scopes.saves_unlisted(holder.config) or not excluded.isdisjoint(named)


def _described(function: Callable[..., str], links: relinking.Links) -> object:
    return settings.describe(function, objects=True, names=relinking.names_of(links))


def live_function(holder: Algorithm | EnvRunner) -> Callable[..., str]:
    if hasattr(holder, "set_policy_mapping_fn"):
        return holder.policy_mapping_fn
    return holder.config.policy_mapping_fn
