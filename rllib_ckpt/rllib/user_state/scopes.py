"""What is the user's: which classes and attributes, and which objects in each part of a run.

RLlib's examples and Gymnasium's wrappers count as the user's. This is the one module of
`user_state` that knows which parts a run has on each API stack.
"""

import collections
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import gymnasium as gym
import torch
from ray.rllib.utils import force_list

from rllib_ckpt.rllib import remote, settings
from rllib_ckpt.rllib.networks import connectors, modules
from rllib_ckpt.rllib.pickling.relinking import Links
from rllib_ckpt.rllib.ray_types import (
    Algorithm,
    ConnectorV2,
    EnvRunner,
    Learner,
    ModelV2,
    Policy,
    RLlibCallback,
)
from rllib_ckpt.schema import Attributes, Settings
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.attributes import declared, excluded
from rllib_ckpt.state.origins import is_framework, is_ours, is_users_class
from rllib_ckpt.state.tree import attributes, per_class
from rllib_ckpt.storage.names import KEY

_GENERATORS = ("default_rng", "RandomState", "Random", "SystemRandom")
_NOT_DATA = ("__", "_ckpt", "_abc_", "checkpoint_attributes", "checkpoint_exclude")

Owners = dict[str, object]
T = TypeVar("T")


# The user's classes and attributes


def is_users(obj: object) -> bool:
    """Tells whether any of its classes is no part of the framework."""
    return _is_users_kind(type(obj))


@per_class
def _is_users_kind(cls: type) -> bool:
    return not all(map(is_framework, cls.__mro__))


def is_users_plain(obj: object) -> bool:
    return is_users_class(type(obj)) and type(obj).__new__ is object.__new__


@per_class
def users_classes(cls: type) -> tuple[type, ...]:
    """Lists the user's classes from the bases down, with our subclass, which `type(self)` gives."""
    bases = [base for base in cls.__mro__ if not _is_for_actor(base)]
    return tuple(base for base in reversed(bases) if any(map(is_users_class, base.__mro__)))


def class_data(cls: type) -> Attributes:
    """Returns what a class holds besides code, spaces, and the settings of its framework."""
    framework = [base for base in cls.__mro__[1:] if is_framework(base)]
    return {
        name: value
        for name, value in list(vars(cls).items())
        if not name.startswith(_NOT_DATA) and not any(hasattr(base, name) for base in framework)
        if not hasattr(type(value), "__get__") and not issubclass(type(value), type | gym.Space)
    }


def name_of(owner: object) -> str:
    return owner.__name__ if isinstance(owner, type) else type(owner).__name__


def own_attributes(obj: object) -> list[str]:
    cls: type = type(obj)
    return [name for name in attributes(obj) if _is_own(cls, name)]


def own_values(obj: object) -> Attributes:
    """Returns the user's attributes, with the buffers that are not among a module's weights."""
    if isinstance(obj, type):
        return class_data(obj)
    cls: type = type(obj)
    found = {name: value for name, value in attributes(obj).items() if _is_own(cls, name)}
    if isinstance(obj, torch.nn.Module):
        found |= {k: v for k, v in obj._buffers.items() if k in obj._non_persistent_buffers_set}
    return found


def set_own(obj: object, name: str, value: object) -> None:
    """Sets an attribute past `__setattr__`, as torch's would take it for a layer or a parameter."""
    if isinstance(obj, torch.nn.Module) and name in obj._buffers:
        obj._buffers[name] = value  # type: ignore[assignment]
    else:
        (setattr if isinstance(obj, type) else object.__setattr__)(obj, name, value)


def remove_own(obj: object, name: str) -> None:
    (delattr if isinstance(obj, type) else object.__delattr__)(obj, name)


def is_named_by_user(obj: object, name: str) -> bool:
    return name in _names(obj if isinstance(obj, type) else type(obj), of_framework=False)


def _methods(cls: type, of_framework: bool) -> Iterator[types.FunctionType]:
    for base in cls.__mro__:
        if is_framework(base) == of_framework and not _is_for_actor(base):
            methods = [each for each in vars(base).values() if isinstance(each, types.FunctionType)]
            # Our wrappers are around the user's code.
            yield from methods if is_ours(base) else map(inspect.unwrap, methods)


def _is_for_actor(cls: type) -> bool:
    """Tells whether it is Ray's subclass for an actor, which only wraps each method of a base."""
    return "__ray_actor_class__" in vars(cls)


@functools.cache
def _is_own(cls: type, name: str) -> bool:
    if name.startswith(("_ckpt", "__")):
        return False
    if any(inspect.isfunction(vars(base).get(name)) for base in filter(is_framework, cls.__mro__)):
        return False  # something has wrapped that method
    if name in _names(cls, of_framework=True):  # such as `count`, which may be another object's
        if not bytecode.assigns(_methods(cls, of_framework=False), name):
            return False
        is_torchs = issubclass(cls, torch.nn.Module) and name in vars(torch.nn.Module())
        return not is_torchs and not bytecode.assigns(_methods(cls, of_framework=True), name)
    # The old stack's functions set attributes on policies and models from outside.
    return not issubclass(cls, Policy | ModelV2) or is_named_by_user(cls, name)


@functools.cache
def _names(cls: type, of_framework: bool) -> frozenset[str]:
    names = bytecode.names_in(*_methods(cls, of_framework))
    if not of_framework:  # as in `getattr(self, "best", None)`
        names |= bytecode.strings_in(*_methods(cls, of_framework))
        names |= {name for base in users_classes(cls) for name in class_data(base)}
    elif issubclass(cls, torch.nn.Module):
        names |= vars(torch.nn.Module()).keys()
    return frozenset(names)


@functools.cache
def makes_unseeded_generator(cls: type) -> bool:
    """Tells whether it has a call like `np.random.default_rng()`, which no seed reaches."""
    return bytecode.calls_without_arguments(_methods(cls, of_framework=False), _GENERATORS)


# The user's objects in an Algorithm, Learner, policy or runner, each under a lasting name


@dataclasses.dataclass(frozen=True)
class Scope:
    """Objects that are saved together. Their names are part of the format."""

    home: object  # on which their values at the build are kept
    owners: Owners
    saves_unlisted: bool
    settings: Callable[[], Settings] = dict
    links: Callable[[], Links] = dict  # the live objects that their attributes may refer to
    networks: Callable[[], dict[str, Any]] = dict  # those that learn
    seed: str = ""  # these three are as in `Build`
    place: str = ""
    is_played: bool = False
    own_values: Callable[[object], Attributes] = own_values
    is_replayed: bool = False  # `exact_resume` brings back what does not pickle

    def watched(self, owner: object) -> Attributes:
        """Returns the owner's attributes that are saved here if they change.

        A listed one is saved as the `state_dict` of each module in it. So it is among these too,
        for a restore that has no such module to load that into.
        """
        listed, left_out = declared(owner), excluded(owner)
        return {
            name: value
            for name, value in self.own_values(owner).items()
            if name in listed or (self.saves_unlisted and name not in left_out)
        }


def of_algorithm(algorithm: Algorithm) -> Scope:
    def links() -> Links:
        learner = getattr(algorithm.learner_group, "_learner", None)
        found = {"algorithm": algorithm, "config": algorithm.config, "metrics": algorithm.metrics}
        found |= {"buffer": getattr(algorithm, "local_replay_buffer", None)}
        return found | _links(learner, "learner/") | _links(algorithm.env_runner, "runner/")

    owners = {"algorithm": algorithm, **by_class("callbacks", callbacks_of(algorithm))}
    owners |= of_classes(owners.values())
    return of_parts(algorithm, algorithm.config, owners, links=links)


def of_learner(learner: Learner) -> Scope:
    owners = {"learner": learner, **of_networks(modules.of(learner))}
    owners |= of_pipeline("learner_connector", learner._learner_connector)
    owners |= of_classes(owners.values())
    return of_parts(learner, learner.config, owners, networks=lambda: modules.of(learner))


def of_policy(policy: Policy) -> Scope:
    owners: Owners = {"policy": policy} if is_users(policy) else {}
    networks = {"model": getattr(policy, "model", None)}
    owners |= of_networks(networks)
    owners |= by_class("exploration", [getattr(policy, "exploration", None)])
    owners |= by_class("callbacks", callbacks_of(policy))
    for name in ("agent_connectors", "action_connectors"):
        owners |= of_pipeline(name, getattr(policy, name, None))
    return of_parts(policy, policy.config, owners, networks=lambda: networks)


def of_runner(runner: EnvRunner) -> Scope:
    """Returns its scope, without the envs. Of policies, which are swapped, it has the classes."""
    owners: Owners = {"runner": runner} if is_users(runner) else {}
    owners |= of_networks(modules.of(runner)) | by_class("callbacks", callbacks_of(runner))
    for name, pipeline in connectors.pipelines_of(runner).items():
        owners |= of_pipeline(name, pipeline)
    held = list(owners.values())
    for policy in loaded_policies(runner).values():
        held += of_policy(policy).owners.values()
    if "_ckpt_algorithm" in vars(runner):  # which is in this process, and has the same callbacks
        held = [each for each in held if not isinstance(each, RLlibCallback)]
    return of_parts(runner, runner.config, owners | of_classes(held))


def of_aggregator(actor: Any) -> Scope:
    return of_parts(actor, actor.config, of_pipeline("learner_connector", actor._learner_connector))


def of_parts(home: object, config: settings.Config, owners: Owners, **more: Any) -> Scope:
    """Returns the scope of one part of a run. Unless `more` has others, its links are its own."""
    more.setdefault("links", lambda: _links(home))
    more.update(seed=seed_of(config), place=str(getattr(home, "worker_index", 0)))
    return Scope(home, owners, saves_unlisted(config), lambda: settings.of_config(config), **more)


def on_firsts(algorithm: Algorithm, job: Callable[[Scope], T]) -> dict[str, T]:
    """Runs a job on the Algorithm, its first Learner, and its local and first remote runner."""
    found = {"algorithm": job(of_algorithm(algorithm))}
    if (learners := algorithm.learner_group) is not None:
        found["learner"] = remote.on_first_learner(learners, lambda each: job(of_learner(each)))
    if group := next(iter(remote.runner_groups(algorithm).values()), None):
        indices = [0, *sorted(group.healthy_worker_ids())[:1]]
        results = remote.on_runners(group, functools.partial(_on_runner, job), only=indices)
        found |= {where: each for some in results.values() for where, each in some.items()}
    return found


def _on_runner(job: Callable[[Scope], T], runner: EnvRunner) -> dict[str, T]:
    found = {(where := f"runner {runner.worker_index}"): job(of_runner(runner))}
    for name, policy in getattr(runner, "policy_map", {}).items():
        found[f"{where}/{name}"] = job(of_policy(policy))
    return found


def seed_of(config: settings.Config) -> str:
    return "" if config.get("seed") is None else str(config.get("seed"))


def of_classes(objects: Iterable[object]) -> Owners:
    """Returns the classes, since `self.history.append(...)` may change a list that one holds."""
    kinds = dict.fromkeys(map(type, objects))
    classes = dict.fromkeys(cls for kind in kinds for cls in users_classes(kind))
    return numbered("classes", classes)


def of_networks(networks: dict[str, Any]) -> Owners:
    found = {}
    for name, network in networks.items():
        is_stock = not any(map(_is_users_kind, set(map(type, unnamed_layers(network)))))
        for path, layer in () if is_stock else _layers(network):
            if is_users(layer):
                found["/".join(filter(None, ["modules", name, path]))] = layer
    return found


def of_pipeline(name: str, pipeline: ConnectorV2 | None) -> Owners:
    return by_class(name, connectors.flat(pipeline))


def by_class(folder: str, objects: Iterable[object]) -> Owners:
    return numbered(folder, filter(is_users, objects))


def numbered(folder: str, objects: Iterable[object]) -> Owners:
    found, seen = {}, collections.Counter[str]()
    for each in objects:
        name = name_of(each)
        seen[name] += 1
        found[f"{folder}/{name}" + (f"#{seen[name]}" if seen[name] > 1 else "")] = each
    return found


def callbacks_of(holder: Algorithm | EnvRunner | Policy) -> list[RLlibCallback]:
    found = force_list(getattr(holder, "_callbacks", None) or getattr(holder, "callbacks", None))
    return [one for each in found for one in getattr(each, "_callback_list", [each])]


def saves_unlisted(config: settings.Config) -> bool:
    return (config.get(KEY) or {}).get("save_attributes") != "listed"


def network_links(networks: dict[str, Any]) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, network in networks.items():
        parts = _layers(network)
        if isinstance(network, torch.nn.Module):
            parts += network.named_parameters()
        found |= {f"networks/{name}/{path}": part for path, part in parts}
    return found


def loaded_policies(part: object) -> dict[str, Policy]:
    """Returns the policies that are in memory, and leaves their order of eviction alone."""
    return getattr(getattr(part, "policy_map", None), "cache", {})


def unnamed_layers(network: object) -> list[Any]:
    """Returns a network and its layers, in a fraction of the time that torch takes to name them."""
    found, seen = [network], set[int]()
    for layer in found:
        if (inner := getattr(layer, "_modules", None)) and id(layer) not in seen:
            seen.add(id(layer))
            found += inner.values()
    return found


def _layers(network: object) -> list[tuple[str, object]]:
    if not isinstance(network, torch.nn.Module):
        return [] if network is None else [("", network)]
    # The attributes of a scripted layer are C++ wiring, and compiling adds a level to the names.
    return [
        (path.replace("_orig_mod.", "").removesuffix("_orig_mod"), layer)
        for path, layer in network.named_modules()
        if not isinstance(layer, torch.jit.ScriptModule)
    ]


def _links(part: Any, prefix: str = "") -> dict[str, object]:
    if part is None:
        return {}
    found = {"self": part}
    for name in ("config", "metrics", "module", "exploration"):
        found[name] = getattr(part, name, None)
    optimizers = dict(enumerate(getattr(part, "_optimizers", ())))
    for name, optimizer in getattr(part, "_named_optimizers", optimizers).items():
        found[f"optimizers/{name}"] = optimizer
    networks = {name: getattr(part, name, None) for name in ("model", "target_model")}
    found |= network_links(modules.of(part) or networks)
    for policy_id, policy in loaded_policies(part).items():
        found |= _links(policy, f"policies/{policy_id}/")
    return {prefix + name: each for name, each in found.items()}
