"""Settings and functions as plain data, by which a restore tells what the user has changed."""

import dataclasses
import enum
import functools
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash

from rllib_ckpt import credentials
from rllib_ckpt.errors import shortened
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import AlgorithmConfig
from rllib_ckpt.schema import Edits, SavedSettings, Settings
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.compare import digest_of
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.origins import is_stock
from rllib_ckpt.state.tree import PLAIN, children
from rllib_ckpt.storage.names import KEY

Config: TypeAlias = AlgorithmConfig | dict[str, Any]

# What a run rewrites when it adds or removes a module.
MULTI_AGENT = ("policies", "policy_mapping_fn", "policies_to_train", "_rl_module_spec")
_DIGEST = re.compile(r" of \[[\d, ]*\] ~[0-9a-f]{16}")  # of an array, which format 1 did not record
_HASH = re.compile(r" #[0-9a-f]{8}| ~[0-9a-f]{16}")
_PORTABLE = re.compile(r" \(Python ([\d.]+): ([0-9a-f]{8})\)")
_BOTH = re.compile(r" #[0-9a-f]{8}" + _PORTABLE.pattern)
_UNSET = "(not set)"
_NOT_SETTINGS = {KEY, "class", "algo_class", "_is_frozen", "_per_module_overrides", "_is_atari"}


def of_config(config: Config) -> Settings:
    values = config if isinstance(config, Mapping) else vars(config)
    described = {
        key: value if type(value) in PLAIN else describe(value)
        for key, value in values.items()
        if key not in _NOT_SETTINGS
    }
    if credentials.without(described) is described:
        return described
    credentials.remember(described)
    return credentials.without(described)


def describe(
    value: Any, depth: int = 6, objects: bool = False, names: Mapping[int, str] | None = None
) -> Any:
    """Returns a setting as plain data that is the same in every process.

    Other objects count by their class alone, unless `objects` asks for their attributes too. One
    whose id is in `names` counts by that name.
    """
    if type(value) in PLAIN:
        return value
    if names and id(value) in names:
        return names[id(value)]
    if depth and type(value) in (dict, list) and not value:  # as many settings are
        return type(value)()
    inner = functools.partial(describe, depth=depth - 1, objects=objects, names=names)
    if isinstance(value, np.generic | np.ndarray) and (objects or value.size <= 64):
        return value.tolist()
    if isinstance(value, np.ndarray | torch.Tensor):
        if isinstance(value, torch.Tensor):
            content = digest_of(value)
        else:
            content = b"" if value.dtype.hasobject else value.tobytes()
        return f"{type(value).__name__} of {list(value.shape)} ~{xxhash.xxh3_64_hexdigest(content)}"
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, enum.Enum):
        return str(value)
    if not depth:
        return type(value).__name__
    if isinstance(value, Mapping):
        return {str(key): inner(item) for key, item in list(value.items())}
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(inner, list(value)), key=str)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, types.FunctionType):
        return _function(value, inner)
    if type(value).__name__ == "PolicySpec":  # a config's state holds it as a tuple
        return describe(list(vars(value).values()), depth, objects)
    if dataclasses.is_dataclass(value):
        return inner(vars(value))
    if objects and isinstance(value, types.MethodType):
        return inner([value.__func__, value.__self__])
    is_library = isinstance(value, types.ModuleType) or is_stock(type(value))
    if objects and hasattr(value, "__dict__") and not is_library:
        return inner([type(value), vars(value)])
    return type(value).__name__


def _function(function: types.FunctionType, inner: functools.partial[Any]) -> str:
    """Returns `name #exact (Python 3.12: portable)`, with two digests.

    The exact one covers the bytecode, which differs between versions of Python. The portable one
    covers only the names, numbers and words in the code, its defaults and its closure. So across
    versions, a change of an operator or of the order of parts is missed. Formats 1 to 4 have the
    exact one alone.
    """
    instructions, constants, names = bytecode.parts_of(function)
    closure = list(bytecode.closure_of(function).values())
    inputs = inner([constants, names, function.__defaults__, function.__kwdefaults__, closure])
    text = repr(inputs)
    if not inner.keywords["objects"]:  # as format 1 has it, since no later digest could match
        text = _DIGEST.sub("", text)
    exact = xxhash.xxh3_64_hexdigest(instructions + exact_only(text).encode())
    words = sorted(bytecode.words_in(constants, names))
    portable = xxhash.xxh3_64_hexdigest(f"{words} {_portable_only(repr(inputs[2:]))}".encode())
    return f"{function.__name__} #{exact[:8]} (Python {bytecode.PYTHON}: {portable[:8]})"


def exact_only(text: str) -> str:
    return _PORTABLE.sub("", text)


def _portable_only(text: str) -> str:
    return _BOTH.sub(r" \2", text)


def is_same(saved: object, live: object) -> bool:
    """Compares two values as `describe` gave them, perhaps under different Pythons."""
    if isinstance(saved, dict) and isinstance(live, dict):
        return saved.keys() == live.keys() and all(is_same(saved[key], live[key]) for key in saved)
    if isinstance(saved, list) and isinstance(live, list):
        return len(saved) == len(live) and all(map(is_same, saved, live))
    if not isinstance(saved, str) or not isinstance(live, str):
        return saved is live or saved == live
    then, now = _PORTABLE.search(saved), _PORTABLE.search(live)
    if then and now and then[1] != now[1]:
        return _portable_only(saved) == _portable_only(live)
    return exact_only(saved) == exact_only(live)


def of_stock(config: object) -> SavedSettings | None:
    """Returns the settings of a stock checkpoint's config, less what `enable` and a run rewrite."""
    if not isinstance(config, dict):
        return None
    rewritten = ("_learner_class", "env_runner_cls", "callbacks_class", *MULTI_AGENT)
    known = {k: v for k, v in config.items() if k not in rewritten and not pickler.foreign_in(v)}
    return {"given": of_config(known), "now": {}}


def record(initial: Settings, config: Config) -> SavedSettings:
    """Returns what the user gave, and the settings that the run has rewritten since."""
    now = of_config(config)
    return {"given": dict(initial), "now": {k: v for k, v in now.items() if initial.get(k, v) != v}}


def changed(saved: SavedSettings, initial: Settings) -> dict[str, tuple[Any, Any]]:
    """Returns each changed setting's old and new value."""
    if saved["given"] == initial:
        return {}
    given = dict(credentials.without(saved["given"]))  # formats 1 to 5 hold them
    if isinstance(mode := given.get("gym_env_vectorize_mode"), str) and "." not in mode:
        given["gym_env_vectorize_mode"] = versions.vectorize_mode(mode)
    found = {}
    for key, old in given.items():
        if key not in initial:
            continue
        new, rewritten = initial[key], saved["now"].get(key, old)
        if is_same(old, new) or is_same(rewritten, new) or old != old:
            continue
        as_format_1 = _DIGEST.sub("", exact_only(repr(new)))
        if as_format_1 not in (repr(old), repr(rewritten)):
            found[key] = old, new
    return found


def differences(name: str, then: Any, now: Any) -> Iterator[Finding]:
    """Yields the edits between two described values, each under a name that a script would use."""
    if is_same(then, now):
        return
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then | now:
            inner = f"{name}.{key.lstrip('_')}"
            yield from differences(inner, then.get(key, _UNSET), now.get(key, _UNSET))
    elif type(then) is type(now) is list and len(then) == len(now) and _holds_dict(now):
        if _is_partial(then) and _is_partial(now) and then[0] == now[0]:
            name = f"{name}.{shown(now[0])}"
        for old, new in zip(then, now, strict=True):
            yield from differences(name, old, new)
    elif (old := shown(then)) != (new := shown(now)):
        yield Finding("edited", name, f"{shortened(old, 120)} -> {shortened(new, 120)}")
    else:
        yield Finding("edited", name, f"the code or data of {shortened(new, 120)} has changed")


def shown(value: Any) -> str:
    """Returns a described value as text for the user, without the digests."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    if _is_partial(value):
        arguments = [*map(shown, value[1]), *(f"{k}={shown(v)}" for k, v in value[2].items())]
        return f"{shown(value[0])}({', '.join(arguments)})"
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    return _HASH.sub("", exact_only(str(value))) or "''"


def _is_partial(value: Any) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [str, list, dict]


def _holds_dict(value: Any) -> bool:
    return isinstance(value, dict) or any(_holds_dict(item) for _, item in children(value) or ())


def scalars(config: Config) -> Settings:
    values = config if isinstance(config, Mapping) else vars(config)
    return {k: v for k, v in values.items() if type(v) in PLAIN and k not in _NOT_SETTINGS}


def edits(start: Settings, config: Config) -> Edits:
    """Returns what the run itself, such as a curriculum, wrote into a config."""
    now = scalars(config)
    start = {key: value for key, value in start.items() if not credentials.is_marked(key)}
    return {k: (v, now[k]) for k, v in start.items() if k in now and now[k] != v and v == v}


def apply_edits(start: Settings, config: Config, saved: Edits) -> None:
    for key in edits(start, config):
        config[key] = start[key]
    for key, (old, new) in saved.items():
        if key in start and start[key] == old:
            config[key] = new
