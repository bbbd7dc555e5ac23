"""RLlib's own folder layouts: writing its state dicts to them, and opening and reading them."""

import contextlib
import difflib
import json
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import ray
from pyarrow.fs import FileSystem
from ray.rllib.utils import checkpoints

from rllib_ckpt import credentials
from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.storage import finding, reader
from rllib_ckpt.storage.files import NO_MSGPACK, Sink
from rllib_ckpt.storage.location import CheckpointPath, Location, locate
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import ALGORITHM_STATE, CONSTRUCTOR, INFO, LEARNER, POLICY_STATE
from rllib_ckpt.storage.reader import Source

Names = str | Collection[str] | None  # of components
Read = Callable[[Source, str], Any]  # gives the state in one file

LEARNER_FOLDER = f"{LEARNER}/"
_STATE_FILES = (ALGORITHM_STATE, "state.pkl", "module_state.pkl", POLICY_STATE)
_CONFIGS = ("config", "policy_config", "policy_spec")  # the keys of a state that hold one
_MSGPACK = ("state.msgpack", "state.msgpck")
_COMPONENT_FILES = (*_STATE_FILES, CONSTRUCTOR)


def write_tree(sink: Sink, prefix: str, component: Any, state: dict[str, Any]) -> None:
    """Writes the new stack's layout: a folder for each `Checkpointable` in `state`."""
    state = dict(state)
    for name, part in component.get_checkpointable_components():
        if name in state:
            write_tree(sink, f"{prefix}{name}/", part, state.pop(name))
    version = str(checkpoints.CHECKPOINT_VERSION_LEARNER_AND_ENV_RUNNER)
    if hasattr(component, "unwrapped"):
        component = component.unwrapped()
    metadata = {"checkpoint_version": version, **(component.get_metadata() or {})}
    _write_json(sink, prefix + component.METADATA_FILE_NAME, metadata)
    arguments = credentials.without(component.get_ctor_args_and_kwargs(), traceable=True)
    made_by = {"class": type(component), "ctor_args_and_kwargs": arguments}
    pickler.write(sink, prefix + CONSTRUCTOR, made_by)
    pickler.write(sink, f"{prefix}{component.STATE_FILE_NAME}.pkl", _without_secrets(state))


def write_policies(sink: Sink, state: dict[str, Any]) -> None:
    """Writes the old stack's layout: the Algorithm's state, and a folder for each policy."""
    version = checkpoints.CHECKPOINT_VERSION
    info = {
        "checkpoint_version": str(version),
        "format": "cloudpickle",
        "ray_version": ray.__version__,
        "ray_commit": ray.__commit__,
    }
    state, worker = _without_secrets(state), _without_secrets(state["worker"])
    policies = worker.pop("policy_states")
    for policy_id, policy in policies.items():
        folder = f"policies/{policy_id}/"
        policy = {**_without_secrets(policy), "checkpoint_version": version}
        pickler.write(sink, folder + POLICY_STATE, policy)
        _write_json(sink, folder + INFO, {"type": "Policy", "state_file": POLICY_STATE, **info})
    pickler.write(sink, ALGORITHM_STATE, {**state, "worker": worker, "checkpoint_version": version})
    kind = {"type": "Algorithm", "state_file": ALGORITHM_STATE, "policy_ids": list(policies)}
    _write_json(sink, INFO, {**kind, **info})


@contextlib.contextmanager
def source_at(place: Location, buffers: bool) -> Iterator[reader.Source]:
    """Opens a checkpoint for a restore: whole, in a local folder, and not saved to meanwhile.

    `buffers` says whether the reader has a use for the replay buffers.
    """
    for outer in reader.being_read.get():
        # RLlib's calls hand the folder of a download on to each other.
        if place.is_local and outer.place == place:
            yield reader.Source(place, outer.origin)
            return

    def choose() -> Location:
        if (home := newest.find(place, buffers)).info().is_file:
            raise UsageError(f"{place} is not an RLlib checkpoint, nor a file in one.")
        return finding.around(home) or home

    with newest.held(choose, reader.opened) as source, reader.on_disk(source, buffers) as local:
        yield local


@contextlib.contextmanager
def opened(place: Location, buffers: bool = True) -> Iterator[str]:
    with source_at(place, buffers) as source:
        yield source.folder


@contextlib.contextmanager
def reading(
    path: CheckpointPath,
    filesystem: FileSystem | None,
    component: str | None = None,
    is_part: bool = False,
    buffers: bool = True,
) -> Iterator[tuple[Source, str]]:
    """Gives what `source_at` does, and the prefix of the files that `path` and `component` mean."""
    place = locate(path, filesystem)
    prefix = ""
    if (component or is_part) and place.is_dir() and (outer := finding.around(place)):
        # A component's own folder, which is what RLlib's `component=` expects.
        place, prefix = outer, posixpath.relpath(place.path, outer.path) + "/"
    with source_at(place, buffers) as source:
        if packed := [name for name in source.names if name.endswith(_MSGPACK)]:
            raise CheckpointError(f"{packed[0]} in {source}: {NO_MSGPACK}")
        if component and any(name.startswith(f"{prefix}{component}/") for name in source.names):
            prefix += f"{component}/"
        elif component and not prefix and ALGORITHM_STATE in source.names:
            folders = {posixpath.dirname(n) for n in source.names if n.endswith(_STATE_FILES)}
            known = ", ".join(sorted(folders - {""}))
            raise UsageError(f"{place} has no component {component!r}. It has: {known}.")
        yield source, prefix


def read_tree(
    source: Source, prefix: str = "", skip: str | None = None, read: Read = pickler.read
) -> dict[str, Any]:
    """Reads the state of the component at `prefix`, with its sub-components' but for `skip`."""
    names = [name.removeprefix(prefix) for name in source.names if name.startswith(prefix)]
    file = next((name for name in _STATE_FILES if name in names), None)
    if file is None:
        expected = ALGORITHM_STATE if INFO in names and not prefix else "state.pkl"
        raise DamageError.missing(source, prefix + expected)
    state = read(source, prefix + file)
    inner = [name.split("/") for name in names if name.count("/") == 1]
    for folder in dict.fromkeys(parts[0] for parts in inner if parts[1] in _COMPONENT_FILES):
        if prefix + folder + "/" != skip and f"{folder}/{ALGORITHM_STATE}" not in names:
            state[folder] = read_tree(source, f"{prefix}{folder}/", skip, read)
    return state


def read_policies(
    source: Source, policy_ids: Iterable[str] | None = None, read: Read = pickler.read
) -> dict[str, Any]:
    state = pickler.read(source, ALGORITHM_STATE)
    worker = state["worker"]
    saved = worker["policy_ids"]
    worker["policy_ids"] = list(saved if policy_ids is None else policy_ids)
    if unknown := [name for name in worker["policy_ids"] if name not in saved]:
        raise UsageError(f"The checkpoint has no policy {unknown[0]!r}, only {saved}.")
    files = {i: policy_file(i) for i in worker["policy_ids"]}
    if state["config"].get("checkpoint_trainable_policies_only"):
        files = {i: name for i, name in files.items() if name in source.names}
    worker["policy_states"] = {i: read(source, name) for i, name in files.items()}
    return state


def policy_file(policy_id: str) -> str:
    return f"policies/{policy_id}/{POLICY_STATE}"


def check_component(owner: str, name: object, known: list[str], closed: bool) -> None:
    """Refuses an unknown name. A subclass may have its own, so unless `closed` only a near miss."""
    if name in known:
        return
    near = difflib.get_close_matches(str(name), known, 1, 0.85)
    if near or closed:
        hint = f"Did you mean {near[0]!r}?" if near else f"It has: {', '.join(sorted(set(known)))}."
        raise CheckpointError(f"The {owner} has no component {name!r}. {hint}")


def nested(component: str | None, state: dict[str, Any]) -> dict[str, Any]:
    for name in reversed(component.split("/") if component else []):
        state = {name: state}
    return state


def _without_secrets(state: dict[str, Any]) -> dict[str, Any]:
    configs = {k: credentials.without(v, traceable=True) for k, v in state.items() if k in _CONFIGS}
    return {**state, **configs}


def _write_json(sink: Sink, name: str, value: dict[str, object]) -> None:
    with sink.open(name) as stream:
        stream.write(json.dumps(value).encode())
