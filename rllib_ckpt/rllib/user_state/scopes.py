"""The user's objects in an Algorithm, Learner, policy or runner, each under a lasting name.

This is the one module of `user_state` that knows which parts a run has on each API stack.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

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
    Policy,
    RLlibCallback,
)
from rllib_ckpt.rllib.user_state import ownership
from rllib_ckpt.schema import Attributes, Settings
from rllib_ckpt.state import attributes
from rllib_ckpt.storage.names import KEY

Owners = dict[str, object]
T = TypeVar("T")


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
    own_values: Callable[[object], Attributes] = ownership.own_values
    is_replayed: bool = False  # `exact_resume` brings back what does not pickle

    def watched(self, owner: object) -> Attributes:
        """Returns the owner's attributes that are saved here if they change.

        A listed one is saved as the `state_dict` of each module in it. So it is among these too,
        for a restore that has no such module to load that into.
        """
        listed, excluded = attributes.declared(owner), attributes.excluded(owner)
        return {
            name: value
            for name, value in self.own_values(owner).items()
            if name in listed or (self.saves_unlisted and name not in excluded)
        }


def of_algorithm(algorithm: Algorithm) -> Scope:
    def links() -> Links:
        learner = getattr(algorithm.learner_group, "_learner", None)
        found = {"algorithm": algorithm, "config": algorithm.config, "metrics": algorithm.metrics}
        found |= {"buffer": getattr(algorithm, "local_replay_buffer", None)}
        return found | _links(learner, "learner/") | _links(algorithm.env_runner, "runner/")

    owners = {"algorithm": algorithm, **by_class("callbacks", callbacks_of(algorithm))}
    owners |= of_classes(owners.values())
    return dataclasses.replace(of_parts(algorithm, algorithm.config, owners), links=links)


def of_learner(learner: Learner) -> Scope:
    owners = {"learner": learner, **of_networks(modules.of(learner))}
    owners |= of_pipeline("learner_connector", learner._learner_connector)
    owners |= of_classes(owners.values())
    return dataclasses.replace(_of_part(learner, owners), networks=lambda: modules.of(learner))


def of_policy(policy: Policy) -> Scope:
    owners: Owners = {"policy": policy} if ownership.is_users(policy) else {}
    networks = {"model": getattr(policy, "model", None)}
    owners |= of_networks(networks)
    owners |= by_class("exploration", [getattr(policy, "exploration", None)])
    owners |= by_class("callbacks", callbacks_of(policy))
    for name in ("agent_connectors", "action_connectors"):
        owners |= of_pipeline(name, getattr(policy, name, None))
    return dataclasses.replace(_of_part(policy, owners), networks=lambda: networks)


def of_runner(runner: EnvRunner) -> Scope:
    """Leaves out the envs. Of policies, which are swapped and copied, it has only the classes."""
    owners: Owners = {"runner": runner} if ownership.is_users(runner) else {}
    owners |= of_networks(modules.of(runner)) | by_class("callbacks", callbacks_of(runner))
    for name, pipeline in connectors.pipelines_of(runner).items():
        owners |= of_pipeline(name, pipeline)
    held = list(owners.values())
    for policy in _loaded_policies(runner).values():
        held += of_policy(policy).owners.values()
    if "_ckpt_algorithm" in vars(runner):  # which is in this process, and has the same callbacks
        held = [each for each in held if not isinstance(each, RLlibCallback)]
    return _of_part(runner, owners | of_classes(held))


def of_aggregator(actor: Any) -> Scope:
    return _of_part(actor, of_pipeline("learner_connector", actor._learner_connector))


def of_parts(home: object, config: settings.Config, owners: Owners) -> Scope:
    scope = Scope(home, owners, saves_unlisted(config), lambda: settings.of_config(config))
    place = str(getattr(home, "worker_index", 0))
    return dataclasses.replace(scope, seed=seed_of(config), place=place)


def on_firsts(algorithm: Algorithm, job: Callable[[Scope], T]) -> dict[str, T]:
    """Runs a job on the Algorithm, its first Learner, and its local and first remote runner."""
    found = {"algorithm": job(of_algorithm(algorithm))}
    if (learners := algorithm.learner_group) is not None:
        found["learner"] = remote.on_first_learner(learners, functools.partial(_on_learner, job))
    if group := next(iter(remote.runner_groups(algorithm).values()), None):
        indices = [0, *sorted(group.healthy_worker_ids())[:1]]
        results = remote.on_runners(group, functools.partial(_on_runner, job), only=indices)
        found |= {where: each for some in results.values() for where, each in some.items()}
    return found


def _on_learner(job: Callable[[Scope], T], learner: Learner) -> T:
    return job(of_learner(learner))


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
    classes = dict.fromkeys(cls for kind in kinds for cls in ownership.users_classes(kind))
    return numbered("classes", classes)


def of_networks(networks: dict[str, Any]) -> Owners:
    found = {}
    for name, network in networks.items():
        for path, layer in _layers(network):
            if ownership.is_users(layer):
                found["/".join(filter(None, ["modules", name, path]))] = layer
    return found


def of_pipeline(name: str, pipeline: ConnectorV2 | None) -> Owners:
    return by_class(name, connectors.flat(pipeline))


def by_class(folder: str, objects: Iterable[object]) -> Owners:
    return numbered(folder, filter(ownership.is_users, objects))


def numbered(folder: str, objects: Iterable[object]) -> Owners:
    found, seen = {}, collections.Counter[str]()
    for each in objects:
        name = ownership.name_of(each)
        seen[name] += 1
        found[f"{folder}/{name}" + (f"#{seen[name]}" if seen[name] > 1 else "")] = each
    return found


def callbacks_of(holder: Algorithm | EnvRunner | Policy) -> list[RLlibCallback]:
    found = force_list(getattr(holder, "_callbacks", None) or getattr(holder, "callbacks", None))
    return [one for each in found for one in getattr(each, "_callback_list", [each])]


def saves_unlisted(config: settings.Config) -> bool:
    return (config.get(KEY) or {}).get("save_attributes") != "listed"


def network_links(networks: dict[str, Any], prefix: str = "") -> dict[str, object]:
    found: dict[str, object] = {}
    for name, network in networks.items():
        parts = _layers(network)
        if isinstance(network, torch.nn.Module):
            parts += network.named_parameters()
        found |= {f"{prefix}networks/{name}/{path}": part for path, part in parts}
    return found


def _of_part(part: Any, owners: Owners) -> Scope:
    return dataclasses.replace(of_parts(part, part.config, owners), links=lambda: _links(part))


def _loaded_policies(part: object) -> dict[str, Policy]:
    return getattr(getattr(part, "policy_map", None), "cache", {})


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
    for policy_id, policy in _loaded_policies(part).items():
        found |= _links(policy, f"policies/{policy_id}/")
    return {prefix + name: each for name, each in found.items()}
