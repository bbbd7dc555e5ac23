"""Which of the user's attributes a checkpoint holds because they had changed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.records import fields_of
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.storage.names import KEY, LEARNER


def changed_attributes(checkpoint: Checkpoint) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The names by object, and why each of the others is not saved. Like runners count as one."""
    saved: dict[str, list[str]] = {}
    left_out: dict[str, str] = {}
    for holder, changes in _changes(checkpoint):
        for key, entry in (changes or {}).get("objects", {}).items():
            where = key if key == holder else f"{holder}/{key}"
            if names := schema.names_in(entry):
                saved[where] = sorted({*saved.get(where, ()), *map(str, names)})
            left_out |= {f"{where}/{name}": str(why) for name, why in entry["left_out"].items()}
    return saved, left_out


def values_of(node: Any) -> Any:
    """Of a `schema.Changes`, the attributes without the record of how they were built."""
    if not isinstance(node, dict) or not node.keys() >= schema.Changes.__required_keys__:
        return node
    found = {"requires_grad": node["requires_grad"]} if node.get("requires_grad") else {}
    for key, entry in fields_of(node["objects"]).items():
        entry = fields_of(entry)
        values = {**fields_of(entry.get("plain")), **fields_of(entry.get("pickled"))}
        values.pop(schema.ORIGINS, None)
        if isinstance(entry.get("pickled"), bytes):
            values["<pickled>"] = entry["pickled"]
        if entry.get("tensors"):
            values["<tensors>"] = entry["tensors"]
        if values:
            found[key] = values
    return found


def _changes(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    extras = checkpoint.state.get(KEY) or {}
    if "declared" not in extras:
        return
    yield "algorithm", extras["declared"][0].get("changes")
    if checkpoint.stack == "new":
        with contextlib.suppress(CheckpointError):  # the summary names the damage
            yield "learner", checkpoint.folder.need("state", LEARNER).get(KEY, {}).get("changes")
    for policy_id, module in checkpoint.modules.items():
        yield f"policies/{policy_id}", module.state.get(KEY, {}).get("changes")
    for packed, _ in extras.get("aggregators", ()):
        yield "aggregator", packed["changes"]
    for group, runners in extras["runners"].items():
        holder = "eval_env_runner" if group == "eval" else "env_runner"
        for runner in runners.values():
            yield holder, runner["state"][0].get("changes")
            yield from ((holder, packed) for packed, _ in runner.get("wrappers", ()))
            for policy_id, state in runner.get("policies", {}).items():
                yield f"{holder}/policies/{policy_id}", state.get(KEY, {}).get("changes")
