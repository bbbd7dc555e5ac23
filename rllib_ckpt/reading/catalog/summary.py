"""The facts that `rllib-ckpt inspect` shows, as plain data."""

import collections
import contextlib
import functools
import math
import re
import sys
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, explained
from rllib_ckpt.reading.catalog import listing, newest
from rllib_ckpt.reading.contents import is_packed_array
from rllib_ckpt.reading.files.records import Record, fields_of, name_of, short_name
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint, is_space, to_space, unpack_array
from rllib_ckpt.state.tree import Path, children, path_text
from rllib_ckpt.storage import reader, remembered
from rllib_ckpt.storage.location import CheckpointPath
from rllib_ckpt.storage.names import INFO, KEY, LEARNER

_LIBRARIES = {
    "stable_baselines3": "stable-baselines3",
    "rlkit": "rlkit",
    "tianshou": "tianshou",
    "ray": "rllib",
    "joblib": "joblib",
    "torch": "torch",
    "numpy": "numpy",
}
# Statistics of nothing are NaN, and bounds are infinite, in a healthy checkpoint.
_MAY_BE_NON_FINITE = {"metrics_logger", "last_result", "train_exec_impl", "config", "low", "high"}
_MAY_BE_NON_FINITE |= {"ctor_args_and_kwargs", "result.json"}
_MAY_HOLD_NAN = re.compile(r"torch\.(b?float(?!4)|complex)")
_WEIGHTS = ("module_state.pkl", "policy_state.pkl/weights")  # where RLlib has them
_LONG = 1000
_RECORDED = ("algorithm", "iteration", "steps")  # in the manifest too
_BUFFER = re.compile(r".*(_const|running_mean|running_var|num_batches_tracked)")


@remembered.remembering()
def summarise(path: CheckpointPath) -> dict[str, Any]:
    with newest.opened(path, strict=False) as source:
        reader.fetch(source.place, source.names)
        files = (folder := Folder(source)).everything()
        damage = newest.damage(folder)
        checkpoint = _described(folder, damage)
    root = folder.tree() if source.is_one_file else files
    with explained(f"{source} opens, but holds impossible values", "It may be damaged."):
        facts = _rllib(checkpoint) if checkpoint else _other(root, folder)
        is_rllibs = checkpoint or source.facts or INFO in source.names
        if is_rllibs and not (checkpoint and checkpoint.modules):  # it is incomplete
            facts |= _networks_in(files)
            facts["modules"] = {k: v for k, v in facts["modules"].items() if k.endswith(_WEIGHTS)}
            facts |= {key: value for key, value in source.facts.items() if key in _RECORDED}
        saved, left_out = _changed_attributes(checkpoint) if checkpoint else ({}, {})
        non_finite = dict(_non_finite(root))
        registered = set(_registered_models(checkpoint)) if checkpoint else set()
    findings, episode_return = folder.findings, source.facts.get("episode_return")
    if "episode_return" not in source.facts and not source.is_one_file:  # Tune's results may tell
        episode_return = listing.entries([source.origin])[0].score(None)
    return {
        "path": str(source),
        **facts,
        "return": episode_return,
        "attributes": saved,
        "attributes_left_out": left_out,
        "written_with": source.facts.get("versions", {}),
        "git": source.facts.get("git"),
        "resumed_from": source.facts.get("resumed_from"),
        "warm_started_from": source.facts.get("warm_started_from", []),
        "metadata": source.facts.get("metadata", {}),
        "formats": findings.formats,
        "devices": sorted(findings.devices) or ["cpu"],
        "size": sum(source.sizes.values()),
        "files": source.sizes,
        "damage": list(map(str, damage)),
        "non_finite": non_finite,
        "embedded_code": sorted({record.name for record in findings.code}),
        "imports": sorted(findings.imports | registered),
    }


def weights_in(folder: Folder) -> dict[str, dict[str, Any]]:
    """Returns a checkpoint's weights by network, or none if they cannot all be read."""
    try:
        if checkpoint := eras.describe(folder, optimizers=False):
            return {str(key): module.weights for key, module in checkpoint.modules.items()}
        found = {name: weights for name, _, weights in _networks(folder.tree())}
    except CheckpointError as error:
        newest.as_fault(error)
        return {}
    return {} if folder.unreadable else found


def _described(folder: Folder, damage: list[CheckpointError]) -> Checkpoint | None:
    """Returns as much as can be read. What is in the way is added to `damage`, if that is empty."""
    for read in (eras.describe, functools.partial(eras.describe, optimizers=False), eras.outline):
        try:
            return read(folder)
        except CheckpointError as error:
            fault = newest.as_fault(error)
            if not damage:
                damage.append(fault)
    return None


def _rllib(checkpoint: Checkpoint) -> dict[str, Any]:
    spaces = {
        str(key): {"observation": _space(m.observation_space), "action": _space(m.action_space)}
        for key, m in checkpoint.modules.items()
    }
    algorithm = checkpoint.algorithm and checkpoint.variant + checkpoint.algorithm
    return {
        "library": "rllib",
        "version": _scalar(checkpoint.ray_version),
        "stack": checkpoint.stack,
        "framework": _scalar(checkpoint.framework),
        "algorithm": algorithm or _scalar(checkpoint.algorithm_class),
        "env": _scalar(checkpoint.config.get("env")),
        "iteration": _scalar(checkpoint.iteration),
        "steps": checkpoint.counters.get("num_env_steps_sampled"),
        "counters": {str(name): count for name, count in checkpoint.counters.items()},
        "spaces": spaces,
        "modules": {
            str(key): _module(module.cls, module.weights)
            for key, module in checkpoint.modules.items()
        },
        "optimizers": {  # a policy's are only numbered
            f"{key}/{name}" if name.isdigit() else name: _optimizer(None, state)
            for key, module in checkpoint.modules.items()
            for name, state in module.optimizers.items()
        },
    }


def _registered_models(checkpoint: Checkpoint) -> Iterator[str]:
    """Yields the classes that a trusted reader imports for the names in `custom_model`."""
    for module in checkpoint.modules.values():
        for path in module.state.get(KEY, {}).get("registered", {}).values():
            yield path.replace(":", ".")


def _changed_attributes(checkpoint: Checkpoint) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Returns the saved attributes by object, and why others are not. Like runners count once."""
    saved: dict[str, list[str]] = {}
    left_out: dict[str, str] = {}
    for holder, changes in _changes(checkpoint):
        objects = schema.parse(schema.Changes, changes, holder)["objects"] if changes else {}
        for key, entry in objects.items():
            where = key if key == holder else f"{holder}/{key}"
            if names := schema.names_in(entry):
                saved[where] = sorted({*saved.get(where, ()), *map(str, names)})
            reasons = entry["left_out"] | entry["lost"]
            left_out |= {f"{where}/{name}": str(why) for name, why in reasons.items()}
    return saved, left_out


def _changes(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    extras = checkpoint.state.get(KEY) or {}
    if "declared" not in extras:
        return
    yield "algorithm", extras["declared"][0].get("changes")
    with contextlib.suppress(CheckpointError):  # there is no Learner, or the summary names damage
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


def _other(root: Any, folder: Folder) -> dict[str, Any]:
    packages = {name.partition(".")[0] for name in folder.findings.imports}
    library = next((name for package, name in _LIBRARIES.items() if package in packages), None)
    first: dict[Any, Any] = {}  # by key, the first single value under it
    spaces: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for path, node in _walk(root):
        key = path[-1] if path else None
        if isinstance(node, str | int) or (isinstance(node, Record) and node.args is None):
            first.setdefault(key, node)
        elif is_space(node) and (role := re.fullmatch(r"_?(\w+)_space", str(key))):
            spaces[path_text(path[:-1]) or "."][role[1]] = _space(to_space(node))
    algorithm = first.get("algorithm", first.get("policy_class"))
    if library == "tianshou" and isinstance(root, Record):
        algorithm = short_name(root).removesuffix("Policy")
    return {
        "library": library,
        "version": str(first.get("_stable_baselines3_version", "")).strip() or None,
        "algorithm": _scalar(algorithm),
        "iteration": _scalar(first.get("epoch", first.get("_n_updates"))),
        "steps": _scalar(first.get("num_timesteps", first.get("env_step"))),
        "spaces": dict(spaces),
        **_networks_in(root),
    }


def _networks_in(root: Any) -> dict[str, Any]:
    modules = {name: _module(cls, weights) for name, cls, weights in _networks(root)}
    optimizers = {}
    for path, node in _walk(root):
        saved, cls = fields_of(node), node if isinstance(node, Record) else None
        if isinstance(saved.get("param_groups"), list) and isinstance(saved.get("state"), dict):
            optimizers[path_text(path) or "."] = _optimizer(cls, saved)
    return {"modules": modules, "optimizers": optimizers}


def _networks(root: Any) -> Iterator[tuple[str, Record | None, dict[str, Any]]]:
    """Yields the outermost networks, each with its path, its class and its weights."""
    found: set[Path] = set()
    for path, node in _walk(root):
        is_in_optimizer = len(path) > 1 and path[-2] == "state" and not isinstance(path[-1], str)
        is_inner = is_in_optimizer or any(path[:n] in found for n in range(len(path)))
        if not is_inner and (weights := _weights(node)):
            found.add(path)
            yield path_text(path) or ".", node if isinstance(node, Record) else None, weights


def _weights(node: Any) -> dict[str, Any]:
    """Returns the parameters of a pickled `nn.Module`, or the entries of a state dict."""
    if isinstance(node, Record) and "_parameters" in node.fields:
        found = _walk(node, skip={"param_groups", "state"})
        return {path_text(p): v for p, v in found if p[-2:-1] == ("_parameters",) and _is_array(v)}
    arrays = {k: v for k, v in node.items() if _is_array(v)} if isinstance(node, dict) else {}
    return arrays if arrays and 2 * len(arrays) > len(node) else {}


def _module(cls: object, weights: dict[Any, Any]) -> dict[str, Any]:
    arrays = {str(key): value for key, value in weights.items() if _is_array(value)}
    sizes = {key: math.prod(value.shape) for key, value in arrays.items()}
    return {
        "class": _scalar(cls),
        "parameters": sum(size for key, size in sizes.items() if not _BUFFER.fullmatch(key)),
        "values": sum(sizes.values()),  # with buffers
        "tensors": len(arrays),
        "dtypes": sorted({str(value.dtype).removeprefix("torch.") for value in arrays.values()}),
        "bytes": sum(sizes[key] * value.dtype.itemsize for key, value in arrays.items()),
    }


def _optimizer(cls: object, saved: dict) -> dict[str, Any]:
    groups = [fields_of(group) for group in saved["param_groups"]]
    states = [state for state in saved["state"].values() if isinstance(state, dict)]
    steps = [_scalar(holder["step"]) for holder in states + groups if "step" in holder]
    return {
        "class": _scalar(cls),
        "lr": [_scalar(group.get("lr")) for group in groups],
        "step": max((int(step) for step in steps if isinstance(step, int | float)), default=None),
        "parameters": sum(len(group.get("params", ())) for group in groups),
        "parameters_with_state": len(states),
        "state": sorted({str(key) for state in states for key in state}),
    }


def _non_finite(root: Any) -> Iterator[tuple[str, int]]:
    for path, node in _walk(root, skip=_MAY_BE_NON_FINITE):
        value: Any = unpack_array(node) if path and is_packed_array(path[-1], node) else node
        count: Any = 0
        if isinstance(value, np.ndarray) and value.dtype.kind in "fc":
            count = value.size - np.count_nonzero(np.isfinite(value))
        elif isinstance(value, float | np.floating):
            count = math.isnan(value)  # an infinite number is more likely a bound
        elif _is_array(value) and _MAY_HOLD_NAN.match(str(value.dtype)):
            wide = value.detach().float() if value.dtype.itemsize == 1 else value.detach()
            count = wide.numel() - wide.isfinite().count_nonzero()
        if count:
            yield path_text(path) or ".", int(count)


def _walk(root: Any, skip: Container[str] = ()) -> Iterator[tuple[Path, Any]]:
    """Yields every value, a shared one only once, parents first. Code is not looked into."""
    seen, stack = set(), [((), root)]
    while stack:
        path, node = stack.pop()
        items = children(node)
        if type(node) is list and len(node) > _LONG:  # of whose numbers only NaN is of interest
            items = [(i, v) for i, v in enumerate(node) if type(v) not in (int, float) or v != v]
        if isinstance(node, Record) and node.args is not None:
            items = [*node.fields.items(), *(children(node.items) or ()), *enumerate(node.args)]
        if items is not None or _is_array(node):
            if id(node) in seen:
                continue
            seen.add(id(node))
        yield path, node
        for key, child in reversed(list(items or [])):
            if not (isinstance(key, str) and key in skip):
                step = key if isinstance(key, str | int | tuple) else type(key).__name__
                stack.append(((*path, step), child))  # type: ignore[arg-type]


def _is_array(value: object) -> bool:
    torch = sys.modules.get("torch")  # imported if a file held a tensor
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _space(space: object) -> str | None:
    return None if space is None else " ".join(str(space).split())


def _scalar(value: Any) -> Any:
    """Returns a number or a short text that JSON can hold."""
    if isinstance(value, np.generic) or (_is_array(value) and math.prod(value.shape) == 1):
        value = value.item()
    if isinstance(value, str | None) or (isinstance(value, int | float) and abs(value) < 1e300):
        return value
    return str(value) if isinstance(value, float) else name_of(value)
