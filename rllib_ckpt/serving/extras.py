"""What a checkpoint holds for a network, as far as it bears on actions.

That is its spaces and weights, and in ours also the attributes of the user's classes and each
connector's state by position.
"""

import copy
import types
from typing import Any

import torch
from ray.rllib.core.rl_module import RLModule
from ray.rllib.policy import Policy

from rllib_ckpt import schema
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import name_of
from rllib_ckpt.reading.releases.view import Checkpoint, Module, with_later_constants
from rllib_ckpt.rllib.sac_catalogs import IS_SPLIT_TODAY
from rllib_ckpt.rllib.user_state import changes, scopes
from rllib_ckpt.serving.classes import NeedsTrust, real, vetted_example
from rllib_ckpt.state import attributes
from rllib_ckpt.state.convert import unpack
from rllib_ckpt.state.weights import check_weights, load_weights
from rllib_ckpt.storage.names import KEY, LEARNER


def spaces_of(checkpoint: Checkpoint, saved: Module) -> tuple[Any, Any]:
    if saved.observation_space is None or saved.action_space is None:
        raise UsageError(
            f"{checkpoint.folder} does not hold the env's spaces. Pass "
            "config={'observation_space': ..., 'action_space': ...}."
        )
    return real((saved.observation_space, saved.action_space), "space", checkpoint)


def has_joint_critic(saved: Module) -> bool:
    """Before Ray 2.55, the new stack's SAC had one MLP over observation and action."""
    is_continuous = hasattr(saved.action_space, "low")
    return IS_SPLIT_TODAY and is_continuous and "qf_encoder.net.mlp.0.weight" in saved.weights


def fill(checkpoint: Checkpoint, network: torch.nn.Module, weights: dict[str, Any]) -> None:
    """With all of the weights and no others, unlike RLlib."""
    built = network.state_dict()
    weights = with_later_constants(weights, built)
    advice = "Pass the model settings that it was trained with as config={...}."
    check_weights(built, weights, f"the network of {checkpoint.folder}", advice)
    load_weights(network, weights)


def restore_module(
    checkpoint: Checkpoint, module_id: str, module: RLModule, to_act: bool = False
) -> None:
    """A module that is `to_act` gets a runner's attributes, and any other the Learner's."""
    owners = scopes.of_networks({module_id: module})
    is_declaring = attributes.declared(module)
    if not checkpoint.extras or not (owners or is_declaring):
        return
    links = scopes.network_links({module_id: module})
    acting = runner_state(checkpoint).get("changes") if to_act else None
    if acting and not is_declaring and owners.keys() & acting["objects"].keys():
        _put_changes(checkpoint, owners, links, acting)
        return  # without the Learner's file, which is large and may have been left behind
    extras = _extras(schema.LearnerExtras, checkpoint.folder.need("state", LEARNER))
    _put_changes(checkpoint, owners, links, extras.get("changes"))
    _put_changes(checkpoint, owners, links, acting)
    attributes.put(module, extras["modules"].get(module_id, {}))


def restore_policy(checkpoint: Checkpoint, saved: Module, policy: Policy) -> None:
    scope = scopes.of_policy(policy)
    model = getattr(policy, "model", None)
    is_declaring = attributes.declared(policy) or attributes.declared(model)
    if KEY in saved.state and (scope.owners or is_declaring):
        extras = _extras(schema.PolicyExtras, saved.state)
        _put_changes(checkpoint, scope.owners, dict(scope.links()), extras.get("changes"))
        attributes.put(policy, {name: extras["kept"][name] for name in attributes.declared(policy)})
        attributes.put(model, extras["parts"].get("model", {}))


def learned_by_policy(saved: Module) -> schema.Attributes:
    """What an old-stack policy has learned outside RLlib's state. Empty if stock RLlib saved it."""
    return _extras(schema.PolicyExtras, saved.state)["kept"] if KEY in saved.state else {}


def restore_connectors(checkpoint: Checkpoint, pipeline: str, connectors: list[Any]) -> None:
    if owners := scopes.by_class(pipeline, connectors):
        runner, setting = _sampling_runner(checkpoint), f"_{pipeline}"
        if runner and checkpoint.config.get(setting) is checkpoint.saved_config.get(setting):
            saved = runner.get("connector_data", {})
            for key in owners.keys() & saved.keys():
                vars(owners[key]).update(copy.deepcopy(saved[key]))
        _put_changes(checkpoint, owners, {}, runner_state(checkpoint).get("changes"))


def connector_entries(checkpoint: Checkpoint, pipeline: str, name: str) -> list[schema.Connector]:
    """The "state" and the "kept" attributes of each connector called `name`, in order."""
    return [each for each in runner_state(checkpoint).get(pipeline, ()) if each["class"] == name]


def runner_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """Of one that samples."""
    return unpack(*runner["state"]) if (runner := _sampling_runner(checkpoint)) else {}


def _sampling_runner(checkpoint: Checkpoint) -> schema.Runner | None:
    runners = checkpoint.extras["runners"].get("train") if checkpoint.extras else None
    return runners[max(runners)] if runners else None


def _put_changes(
    checkpoint: Checkpoint,
    owners: scopes.Owners,
    links: dict[str, object],
    saved: schema.Changes | None,
) -> None:
    if saved is None:
        return
    if not checkpoint.folder.trusted:  # their attributes are caches, and not worth a refusal
        owners = {key: each for key, each in owners.items() if not vetted_example(name_of(each))}
    saved = changes.parsed(saved)
    objects = {key: each for key, each in saved["objects"].items() if key in owners}
    if any(map(schema.names_in, objects.values())) and not checkpoint.folder.trusted:
        raise NeedsTrust(
            f"{next(iter(objects))} has saved attributes, which only its own code can load. "
            "Pass trusted=True (--trusted) if you trust the checkpoint."
        )
    home = types.SimpleNamespace()
    scope = scopes.Scope(home, owners, saves_unlisted=True, links=lambda: links)
    changes.put(scope, {**saved, "objects": objects})


def _extras(kind: type[schema.Saved], state: dict[str, Any]) -> schema.Saved:
    schema.parse(kind, state[KEY], "A network's state")
    return unpack({KEY: state[KEY]}, state[KEY]["kinds"])[KEY]
