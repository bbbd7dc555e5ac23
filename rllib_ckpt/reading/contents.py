"""Turns a checkpoint into a plain tree that two checkpoints can be compared by."""

import collections
import re
from numbers import Real
from typing import Any

import numpy as np
import xxhash

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import Record, fields_of
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint, unpack_array
from rllib_ckpt.state.origins import origin
from rllib_ckpt.state.tree import PLAIN, children
from rllib_ckpt.storage.names import KEY, is_buffer_file, is_segment, is_state_file

MAX_REPEATS = 10**6  # a comparison visits a shared value each time it is met
# These repeat the config, or hold the time and the path of the save.
_NOT_STATE = re.compile(
    r"(.*/)?(class_and_ctor_args\.pkl|\w*metadata\.json|rllib_(checkpoint|ckpt)\.json|.*tune_metadata)"
)
_CLOCK = re.compile(r"(?<!life)time(?!step)|throughput|duration|(^|--)sample$")
# What differs between the checkpoints of two equal runs: clocks, and what each process draws.
_EVERYWHERE = ("_time_total", "_next_unroll_id")
# By a key that tells the kind of object: its keys that are left out.
_BY_KIND = {
    "t_started": ("_start_time", "_last_step_time"),  # an episode of the new stack
    "env_t_started": ("_start_time", "_last_step_time"),  # one with several agents
    "buffer_structs": ("unroll_id",),  # the old stack's collector, which counts by process
    "agent_index": ("unroll_id",),  # its columns
    "recordings": ("builds",),  # an env's outline, with its first values in the saving process
    "clear_on_reduce": ("_hist", "_is_tensor"),  # a metric before Ray 2.53
}


def contents(folder: Folder) -> Any:
    """Returns an RLlib checkpoint's config and state, shaped as `get_state()`. Else the files."""
    try:
        checkpoint = eras.describe(folder, optimizers=False)
    except CheckpointError:  # an incomplete one can still be compared file by file
        checkpoint = None
    data = folder.tree() if checkpoint is None else _rllib(checkpoint, folder.everything())
    try:
        return _Plain().make(data)
    except (OverflowError, RecursionError):
        raise CheckpointError(
            f"{folder} is too tangled to compare: it nests too deeply or "
            f"repeats shared values more than {MAX_REPEATS:,} times."
        ) from None


def _rllib(checkpoint: Checkpoint, files: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {"config": checkpoint.config, "iteration": checkpoint.iteration}
    for name, data in files.items():
        if _NOT_STATE.fullmatch(name) or is_segment(name):
            continue
        if is_buffer_file(name):
            data = _with_segments(data, files)
        *parts, file = name.split("/")
        level = tree
        for part in parts:
            # A copy, since it may be a part of a file's contents.
            level[part] = dict(fields_of(level.get(part)))
            level = level[part]
        is_state = is_state_file(file) or bool(re.fullmatch(r"checkpoint(-\d+)?", file))
        is_state = is_state or name == checkpoint.folder.source.chosen
        state = data if is_state and isinstance(data, dict) else {file: data}
        level.update(_without_config(state, checkpoint))
    if checkpoint.stack == "new":
        tree["modules"] = {
            key: {"class": m.cls, "spaces": [m.observation_space, m.action_space], **m.kwargs}
            for key, m in checkpoint.modules.items()
        }
        tree["algorithm_class"] = checkpoint.algorithm_class
    return tree


def _with_segments(buffer: Any, files: dict[str, Any]) -> Any:
    """Puts each segment in the place of its name, which differs between equal runs."""
    try:
        lists = [
            {**each, "segments": [{**s, "data": files.get(s["data"])} for s in each["segments"]]}
            for each in buffer["lists"]
        ]
    except (KeyError, TypeError, IndexError):  # an earlier format's, or a stranger's file
        return buffer
    return {**buffer, "lists": lists}


def _without_config(state: dict, checkpoint: Checkpoint) -> dict:
    """Cuts a policy's copy of the config down to what is its own."""
    state = {k: v for k, v in state.items() if k not in ("config", "training_iteration")}
    if isinstance(extras := state.get(KEY), dict):  # these are derived from the rest, or no state
        state[KEY] = {k: v for k, v in extras.items() if k not in ("probes", "settings", "folders")}
    if isinstance(state.get("worker"), dict):
        state["worker"] = {k: v for k, v in state["worker"].items() if k != "policy_config"}
    for module in checkpoint.modules.values():
        if "policy_spec" in state and state["policy_spec"] is module.state.get("policy_spec"):
            shared = checkpoint.config
            special = {k: v for k, v in module.config.items() if repr(v) != repr(shared.get(k))}
            state["policy_spec"] = fields_of(state["policy_spec"]) | {"config": special}
    return state


def is_packed_array(key: object, value: object) -> bool:
    """Tells whether `value` is a filter's statistic or a bound in RLlib's text form."""
    named = isinstance(key, str) and (key.endswith("_array") or key in ("low", "high"))
    return named and isinstance(value, str) and value.startswith("eJ")


class _Plain:
    """Turns records into dicts and cuts cycles."""

    def __init__(self) -> None:
        self.open: set[int] = set()
        self.seen: dict[int, Any] = {}
        self.repeats = 0

    def make(self, node: Any, in_metrics: bool = False) -> Any:
        if isinstance(node, set | frozenset):
            return {_key(item) for item in node}
        if isinstance(node, Record) and node.args is None:
            return _code(node)
        if isinstance(node, np.ndarray) and node.dtype == object:
            return self.make(node.tolist())
        is_space = type(node).__module__.startswith("gymnasium.spaces")
        if not is_space and not isinstance(node, Record | dict | list | tuple | collections.deque):
            return node
        if id(node) in self.open:
            return "<cycle>"
        parts = _parts(node) if is_space or isinstance(node, Record) else _values_of(node)
        metrics = "metrics" if _is_episodes(parts) else "metrics_logger"
        parts = _without_incidentals(parts)
        self.repeats += len(parts) * (id(node) in self.seen)
        if self.repeats > MAX_REPEATS:
            raise OverflowError
        self.seen[id(node)] = node
        if type(node) is list and PLAIN.issuperset(map(type, node)):
            return node
        self.open.add(id(node))
        result: Any = {}
        for key, value in children(parts) or ():
            if not (in_metrics and _CLOCK.search(str(key))):
                value = unpack_array(value) if is_packed_array(key, value) else value
                name = _key(key) if _key(key) not in result else (_key(key), len(result))
                result[name] = self.make(value, in_metrics or name == metrics)
        self.open.remove(id(node))
        if isinstance(parts, dict):
            return result
        return tuple(result.values()) if isinstance(node, tuple) else list(result.values())


def _parts(obj: Any) -> dict[Any, Any]:
    if not isinstance(obj, Record):
        obj = Record(type(obj).__name__, (), dict(vars(obj)))
    parts = {"<type>": obj.name, "<args>": obj.args, "<items>": obj.items, **obj.fields}
    # A space's own generator is seeded from the system, and is no part of the state.
    return {
        key: value
        for key, value in parts.items()
        if key != "_np_random" and not (key in ("<args>", "<items>") and not value)
    }


def _key(key: Any) -> Any:
    """Returns the kind of a key that is an object, such as a parameter, which equals no other."""
    if isinstance(key, Record):
        return repr(key)
    return "tensor" if origin(type(key)) == "torch" else key


def _code(record: Record) -> str:
    """Returns the name, and for embedded code a digest of its instructions and simple constants."""
    if not record.embedded:
        return record.name
    digest, queue, seen = xxhash.xxh3_64(), [record], set()
    for node in queue:
        if isinstance(node, bytes | str | int | float):
            digest.update(node if isinstance(node, bytes) else ascii(node).encode())
        elif id(node) not in seen and isinstance(node, Record | tuple):
            seen.add(id(node))
            queue.extend(node if isinstance(node, tuple) else _code_parts(node))
    return f"{record.name} (code {digest.hexdigest()[:8]})"


def _code_parts(record: Record) -> list[Any]:
    if isinstance(args := record.fields.get("code"), tuple):
        # The instructions, constants and names. The rest tells where in which file it stood.
        start = next((i for i, arg in enumerate(args) if isinstance(arg, bytes)), 0)
        return list(args[start : start + 3])
    inner = sorted(record.fields.items(), key=lambda item: str(item[0])) if record.embedded else []
    kept = [value for _, value in inner if isinstance(value, Record | tuple)]
    return [record.name, *kept, *(record.args or ())]


def _is_episodes(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() >= schema.Episodes.__required_keys__


def _without_incidentals(node: Any) -> Any:
    """Drops from one level of the contents what differs between equal runs."""
    if not isinstance(node, dict):
        return node
    dropped = {*_EVERYWHERE}.union(*(keys for kind, keys in _BY_KIND.items() if kind in node))
    if node.get("multi_agent_episode_id") is not None:
        dropped.add("id_")  # an agent's part of an episode gets its id from the system
    if _is_episodes(node):
        dropped.add("spaces")  # so may a space's generator get its seed
    kept = {key: value for key, value in node.items() if key not in dropped}
    if "_agent_ids" in node:  # RLlib's PettingZoo wrappers list this set in the order of its hashes
        lists = (key for key in ("agents", "possible_agents") if isinstance(node.get(key), list))
        kept |= {key: sorted(node[key], key=str) for key in lists}
    if "clear_on_reduce" in node and "values" in node:  # a metric
        values = node["values"]
        is_total = node.get("reduce") == "sum" and isinstance(values, list)
        if node.get("_is_tensor"):  # the last update's losses, which RLlib saves and never loads
            kept["values"] = []
        elif is_total and all(isinstance(each, Real) for each in values):
            kept["values"] = [float(np.nansum(values))]  # a restore splits it into other terms
    return kept


def _values_of(node: Any) -> Any:
    """Reduces a `schema.Changes` to the attributes, without the record of how they were built."""
    if not isinstance(node, dict) or not node.keys() >= {"unlisted", "objects"}:
        return node
    found = {"requires_grad": node["requires_grad"]} if node.get("requires_grad") else {}
    for key, entry in fields_of(node["objects"]).items():
        entry = fields_of(entry)
        values = dict(fields_of(entry.get("plain")))
        pieces = entry.get("pieces", [entry])  # before format 6, an object had one
        for piece in map(fields_of, pieces if isinstance(pieces, list) else ()):
            inside = fields_of(piece.get("pickled"))
            names = ", ".join(map(str, inside)).removesuffix(f", {schema.ORIGINS}")
            values |= {name: inside[name] for name in inside if name != schema.ORIGINS}
            if isinstance(piece.get("pickled"), bytes):
                values[f"<pickled {len(values)}>"] = piece["pickled"]
            if piece.get("tensors"):
                values[f"<arrays of {names}>"] = piece["tensors"]
        if values:
            found[key] = values
    return found
