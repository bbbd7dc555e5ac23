"""What an exported file may tell of its run: where it came from, and the task to play it on."""

import contextlib
import dataclasses
import json
import posixpath
import re
from typing import Any

from rllib_ckpt import credentials, schema
from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.evaluation import env_state, envs
from rllib_ckpt.evaluation.opponents import only_policy
from rllib_ckpt.evaluation.task import Evaluated, atari_wrapping, evaluated, recipe_of
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.wrappers import is_wrapper
from rllib_ckpt.serving.as_json import encode
from rllib_ckpt.serving.building import Loaded
from rllib_ckpt.serving.export.plain import LocalPaths
from rllib_ckpt.serving.opening import Seating
from rllib_ckpt.serving.stacks.new_joint import agents_known_to
from rllib_ckpt.serving.stock_classes import real

# A file goes to strangers. Any longer or other text may be a path, an address or a secret.
_WORDS, _MOST_CHARACTERS = re.compile(r"[\w +-]{0,30}"), 4096
_VERSION = r"v?\d+(\.\d+){1,2}|[0-9a-f]{40}"  # or a commit, in the run's metadata
_NOTE = re.compile(f"{_WORDS.pattern}|{_VERSION}")
_PRIVATE = re.compile(r"(?i)(?<![a-z])(pw|user|host|port|login|e?mail)(?![a-z])|passw|token|secret")


def about(loaded: Loaded, wrappers: bool | None) -> dict[str, Any]:
    """Returns the `source` and the `task` of a file's description."""
    checkpoint, source = loaded.checkpoint, dict(loaded.source)
    source["checkpoint"] = posixpath.basename(source.pop("path"))
    source["env"] = source["env"] and LocalPaths().in_text(source["env"])
    notes = source["metadata"] or {}
    source["metadata"] = {k: v for k, v in notes.items() if _is_public([k, v], _NOTE)}
    source = json.loads(json.dumps(source), object_hook=_without_path, parse_constant=str)
    own = fields_of(checkpoint.config.get("evaluation_config"))
    own = {key: own[key] for key in own.keys() & {"env", "env_config"}}  # the rest is the policy's
    config = checkpoint.config | {"evaluation_config": own}
    try:
        run = evaluated(dataclasses.replace(checkpoint, config=config))
        settings = run.checkpoint.config["env_config"]
    except CheckpointError:  # its curriculum needs trust
        run = Evaluated(checkpoint, Seating(checkpoint, None))
        settings = dict.fromkeys(recipe_of(checkpoint).env_config, ...)
    env = run.checkpoint.config.get("env")
    task = {
        "env": env and LocalPaths().in_text(envs.name_of_choice(env)),
        "env_config": _shipped(settings, checkpoint),
        "replaced_envs": [each for each in recipe_of(checkpoint).replaced if each == env],
        "worker": run.worker,
        "state": {kind: _shipped(each, checkpoint) for kind, each in _changed(run).items() if each},
        "needs": sorted(env_state.needed_wrappers(run)),
        "normalizers": encode(checkpoint.normalizers()),
        "wrappers": bool(wrappers),
        "atari": atari_wrapping(checkpoint),
        **_seats(loaded, run),
    }
    return {"source": source, "task": task}


def _without_path(fields: dict[str, Any]) -> dict[str, Any]:
    """Cuts a parent's path, which may be in a bucket, to its last part."""
    if fields.keys() == {"path", "iteration"}:
        fields["path"] = posixpath.basename(fields["path"])
    return fields


def _seats(loaded: Loaded, run: Evaluated) -> dict[str, Any]:
    """Returns the `agents` that it has played, and those that it is `only` for. None is any."""
    checkpoint, policy_id = loaded.checkpoint, loaded.source["policy_id"]
    played = [agent for agent, ids in run.seating.seats.items() if policy_id in ids]
    if sides := run.seating.sides(policy_id, sorted(agents_known_to(checkpoint), key=str)):
        played = sorted({str(agent) for side in sides for agent in side}) or played
    filters = checkpoint.filters(policy_id)
    own = filters.get(loaded.actor.agent_id)
    alike = [str(agent) for agent, each in filters.items() if own and each.is_like(own)]
    return {
        "agents": None if only_policy(checkpoint) else played,
        "only": alike if own and len(alike) < len(filters) else None,
    }


def _changed(run: Evaluated) -> dict[str, dict[str, Any]]:
    """Returns by class what the run had changed in the env. `...` stands for what is no data."""
    found: dict[str, dict[str, Any]] = {}
    if (set_up := env_state.set_up_of(run)) and not run.has_own_env:
        for key, pairs in set_up["given"].items():
            found[key.partition("/")[2]] = {name: given for name, (_, given) in pairs.items()}
    for key, entry in env_state.saved_entries(run).items():
        if is_wrapper(key) or not run.has_own_env:
            values = dict.fromkeys([*schema.names_in(entry), *entry["lost"]], ...)
            values |= {} if key.startswith("classes/") else env_state.data_in(run, entry)
            found.setdefault(key.partition("/")[2], {}).update(values)
    for kind, values in {} if run.has_own_env else env_state.listed_by(run).items():
        found.setdefault(kind, {}).update(values)
    return found


def _shipped(saved: dict[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the values that are a few numbers and words, and the names of the others."""
    values = {}
    for name, value in saved.items():
        with contextlib.suppress(TypeError, CheckpointError, RecursionError):
            value = credentials.without(real(value, name, checkpoint), name)
            if _is_public([name, encode(value)], _WORDS):
                values[name] = value
    others = [LocalPaths().in_text(str(name)) for name in saved if name not in values]
    return {"values": encode(values), "withheld": others}


def _is_public(data: Any, allowed: re.Pattern[str]) -> bool:
    text = json.dumps(data, ensure_ascii=False)
    words = re.findall(r'"((?:[^"\\]|\\.)*)"', text)  # its keys too
    is_plain = all(map(allowed.fullmatch, words)) and not _PRIVATE.search(text)
    return is_plain and len(text) <= _MOST_CHARACTERS
