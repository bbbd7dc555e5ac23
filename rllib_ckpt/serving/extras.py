"""What our checkpoints hold beyond RLlib's slots, as far as it bears on actions.

That is the `checkpoint_attributes` of the user's classes, and each connector's state by position.
"""

from typing import Any

from ray.rllib.core.rl_module import RLModule
from ray.rllib.policy import Policy

from rllib_ckpt import schema
from rllib_ckpt.reading.view import Checkpoint, Module
from rllib_ckpt.state import attributes
from rllib_ckpt.state.convert import unpack
from rllib_ckpt.storage.names import KEY, LEARNER


def restore_module(checkpoint: Checkpoint, module_id: str, module: RLModule) -> None:
    # The Learner's file is large, so it is read only if there is something to find.
    if attributes.declared(module) and checkpoint.extras:
        extras = _extras(schema.LearnerExtras, checkpoint.folder.need("state", LEARNER))
        attributes.put(module, extras["modules"].get(module_id, {}))


def restore_policy(saved: Module, policy: Policy) -> None:
    if KEY in saved.state and (attributes.declared(policy) or attributes.declared(policy.model)):
        extras = _extras(schema.PolicyExtras, saved.state)
        attributes.put(policy, {name: extras["kept"][name] for name in attributes.declared(policy)})
        attributes.put(policy.model, extras["parts"]["model"])


def connector_entries(checkpoint: Checkpoint, pipeline: str, name: str) -> list[schema.Connector]:
    """The "state" and the "kept" attributes of each connector called `name`, in order."""
    runners = checkpoint.extras["runners"].get("train") if checkpoint.extras else None
    if not runners:
        return []
    state = unpack(*runners[max(runners)]["state"])  # one that samples
    return [entry for entry in state[pipeline] if entry["class"] == name]


def _extras(kind: type[schema.Saved], state: dict[str, Any]) -> schema.Saved:
    schema.parse(kind, state[KEY], "A network's state")
    return unpack({KEY: state[KEY]}, state[KEY]["kinds"])[KEY]
