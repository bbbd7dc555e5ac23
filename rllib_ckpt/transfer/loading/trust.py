"""Finding the code that a checkpoint would run, beyond the `known_code`, before anything is built.

It can be a name or a function in a pickle, a pickle within a value, or text that RLlib imports.
"""

import base64
import collections
import contextlib
import functools
import io
import os
import pickle
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import lz4.frame
import numpy as np
from ray.rllib.connectors.connector_v2 import ConnectorV2

from rllib_ckpt.errors import CheckpointError, UsageError, shortened
from rllib_ckpt.reading.files import formats
from rllib_ckpt.reading.files.records import Record, fields_of, name_of
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.state.origins import origin
from rllib_ckpt.storage.names import CONSTRUCTOR, KEY, is_buffer_file, is_state_file
from rllib_ckpt.transfer.loading import known_code
from rllib_ckpt.transfer.loading.known_code import Vetting, is_known
from rllib_ckpt.transfer.loading.load_job import STATE_SETTINGS, Job

# The keys under which RLlib takes text for a class, a function or a file that holds a config.
_IMPORTED = (
    *("env", "type", "_args", "sample_collector", "observation_filter"),
    *("custom_model", "custom_action_dist", "custom_preprocessor"),
)
_IMPORTED_BY_FORM = re.compile(r"callbacks\w*|(\w*_)?(class|cls|fn|function)(_path)?")
_NO_PLAIN_WORD = re.compile(r"""[.:{"\[]|GymV\d+Environment""")
_CLASS_PATH = re.compile(r"[\w.-]+\.\w+")
_DATA_FILE = re.compile(r".*\.(json|parquet|zip|csv|tfrecords?)")
_READERS = ("read_parquet", "read_json", "read_csv", "read_text", "read_tfrecords", "read_images")
_PACKED = "BCJNG"  # how RLlib's compressed observations start: base64 of lz4 of a pickle
_SETTING_OF = setting_names.RENAMED | STATE_SETTINGS | {"policy_class": "policies"}
_SETTING_OF |= {"class": "algo_class", "algorithm_class": "algo_class"}
_SETTINGS_IN_EXTRAS = ("specs", "spec", "policy_spec", "edits")
_SETTING_OF_EXTRA = {"mapping": "policy_mapping_fn", "trainable": "policies_to_train"}
_ATOMS = (int, float, type(None), np.number, np.bool_, type)
# Learners and runners are built from the config, and their own such files are never read.
_CONSTRUCTORS = re.compile(rf"(.*(rl_module|connector).*/)?{re.escape(CONSTRUCTOR)}")
_LIVE = (known_code.LINKED, "persistent_id")  # these stand for an object of the new Algorithm
_NUMBERS = {int, float, bool, type(None)}
_SHOWN = 8
ENVIRONMENT_VARIABLES = ("extra_python_environs_for_driver", "extra_python_environs_for_worker")


def require_known_code(job: Job, with_buffers: bool) -> None:
    """Refuses a checkpoint that names other code, and makes inert what an override replaces.

    The checkpoint must have been read with `Vetting`.
    """
    checkpoint, folder = job.checkpoint, job.checkpoint.folder
    search = _Search(job)
    configs = [checkpoint.config, *(module.config for module in checkpoint.modules.values())]
    search.found |= variables_set_by(job, configs)
    for config in configs:
        skipped = {"env_config"} if job.is_without_env else ()
        search.run({k: v for k, v in config.items() if k not in skipped}, "config", False)
    states = [name for name in folder.names if is_state_file(name)]
    constructors = list(filter(_CONSTRUCTORS.fullmatch, folder.names))
    for name in states + constructors:
        search.run(folder[name], name, True)
    search.run(checkpoint.state, "state", True)
    for key, module in checkpoint.modules.items():
        parts = [module.kwargs, module.state, module.optimizers]
        search.run({"policy_class" if module.state else "": module.cls, "parts": parts}, key, True)
    for name in filter(is_buffer_file, folder.names if with_buffers else ()):
        with folder.source.open(name) as file:
            _Search(job, search.found).pickled(file, name, is_text_data=True)
    if search.found:
        raise refusal(job, search.found)
    # Of our checkpoints, a restore unpickles only the states.
    plain = states if checkpoint.extras else states + constructors
    job.is_safe_to_unpickle = not search.has_replaced and (
        isinstance(folder.findings, Vetting)
        and (folder.findings.is_plain or all(_is_plain(job, name) for name in plain))
    )


def require_known_code_in(job: Job, value: object, place: str, has_settings: bool) -> None:
    """Refuses a part of a checkpoint that was read code-free, if it names other code."""
    if not job.trusted:
        (search := _Search(job)).run(value, place, False, has_settings)
        if search.found:
            raise refusal(job, search.found)


def variables_set_by(job: Job, configs: list[dict[str, Any]]) -> dict[str, str]:
    """Returns the environment variables that need trust, as PYTHONPATH chooses what code runs."""
    found = {}
    evaluations = [fields_of(config.get("evaluation_config")) for config in configs]
    for key in () if job.trusted else ENVIRONMENT_VARIABLES:
        given = fields_of(job.overrides.get(key)).keys()
        for config in configs + evaluations:
            for name in fields_of(config.get(key)).keys() - given:
                found[f"the environment variable {name}"] = key
    return found


def refusal(job: Job, found: dict[str, str]) -> UsageError:
    """Returns the error that lists `found`, which has the place of each piece of code."""
    lines = [f"{shortened(name)} (in {shortened(place)})" for name, place in found.items()]
    more = [f"and {len(lines) - _SHOWN} more"] if len(lines) > _SHOWN else []
    return UsageError(
        f"{job.checkpoint.folder} names code that is not built into RLlib:",
        *lines[:_SHOWN],
        *more,
        "If you trust the checkpoint, pass trusted=True (--trusted on the command line), which "
        "imports and runs that code. An override that replaces a setting needs no trust.",
    )


def _is_plain(job: Job, name: str) -> bool:
    with job.checkpoint.folder.source.open(name) as file:
        formats.read(file, name, findings := Vetting.of(job.overrides), True, nested=False)
    return findings.is_plain


class _Search:
    """A walk over saved values, which notes in `found` each piece of code and its place."""

    def __init__(self, job: Job, found: dict[str, str] | None = None) -> None:
        self.job, self.found = job, {} if found is None else found
        self.has_replaced = False
        self._given = {id(each) for each in known_code.leaves(job.overrides)}
        self._seen: dict[tuple[int, bool, bool], object] = {}
        self._place, self._replaces = "", False

    def run(self, value: object, place: str, replaces: bool, has_settings: bool = True) -> None:
        """Searches a value. With `replaces`, a saved setting that has an override may be code."""
        self._place, self._replaces = place, replaces
        self._visit(value, "", has_settings, is_replaced=False)

    def pickled(self, file: Any, place: str, is_text_data: bool = False) -> None:
        """Searches a file that plain pickle is going to read."""
        self._place = place
        findings = Vetting.of(self.job.overrides)
        try:
            value = formats.read(file, place, findings, trusted=True, nested=False)
        except CheckpointError:
            if is_text_data and is_buffer_file(place):  # damage, which is no matter of trust
                raise
            self._note("a pickle that cannot be checked")
            return
        before = len(self.found)
        self._visit(value, "", has_settings=not is_text_data, is_replaced=False)
        if not findings.is_plain and len(self.found) == before:
            self._note(min(findings.refused, default="a file that is no plain pickle"))

    def _note(self, name: str, key: object = "") -> None:
        self.found.setdefault(name, f"{self._place}: {key}" if key else self._place)

    def _visit(self, value: Any, key: object, has_settings: bool, is_replaced: bool) -> Any:
        """Returns what is to take the place of a value that an override replaces."""
        if isinstance(value, _ATOMS) or id(value) in self._given:
            return value
        if isinstance(value, str | bytes | bytearray | np.ndarray):
            names = list(self._in_data(value, key, has_settings))
            if names and is_replaced:
                self.has_replaced = True
                return Record(names[0])
            for name in names:
                self._note(name, key)
            return value
        if (mark := (id(value), has_settings, is_replaced)) in self._seen:
            return value
        self._seen[mark] = value
        if isinstance(value, Record) and (is_replaced or not self._enters(value, key)):
            return value
        if isinstance(value, functools.partial) and not is_replaced:
            for name in _called_by(value):
                self._note(name, key)
        for holder in _holders(value):
            self._visit_items(holder, key, has_settings, is_replaced)
        return value

    def _visit_items(self, holder: Any, key: object, has_settings: bool, is_replaced: bool) -> None:
        is_dict = isinstance(holder, dict)
        for slot, item in list(dict.items(holder) if is_dict else enumerate(holder)):
            if type(item) in _NUMBERS:  # of which a replay buffer has millions
                continue
            name = slot if is_dict and isinstance(slot, str) else key
            if name == "input_" and is_dict and isinstance(item, dict):  # a mix, by its keys
                self._visit(list(item), name, has_settings, is_replaced)
            # Our extras only describe settings, but for a few parts.
            is_data = name in ("env_config", "infos") or (
                name == KEY and "format_version" in fields_of(item)
            )
            inner = name in _SETTINGS_IN_EXTRAS or (has_settings and not is_data)
            replaced = is_replaced or (is_dict and self._is_overridden(name, has_settings))
            new = self._visit(item, name, inner, replaced)
            if new is not item and isinstance(holder, dict | list):
                holder[slot] = new
            elif new is not item:
                self._note(new.name, name)

    def _is_overridden(self, key: Any, has_settings: bool) -> bool:
        if not self._replaces:
            return False
        if key == "env_config" and has_settings and self.job.is_without_env:
            return True
        setting = _SETTING_OF.get(key, key) if has_settings else _SETTING_OF_EXTRA.get(key)
        if setting == "policies":  # one that is given by its id alone keeps its saved spec
            given = self.job.overrides.get(setting)
            return isinstance(given, dict) and None not in given.values()
        return setting in self.job.overrides

    def _enters(self, record: Record, key: object) -> bool:
        """Notes the code that a record stands for, and tells whether to search inside it.

        A record never runs. That of a class that RLlib has lost is told of where it matters.
        """
        if record.embedded:
            names = list(users_code(record))
        elif record.name in _LIVE or record.name.startswith("ray.cloudpickle"):
            names = [record.name] if record.is_reference else []
        else:
            is_lost = record.name not in getattr(self.job.checkpoint.folder.findings, "refused", ())
            names = [] if is_lost and is_known(*_split(record.name)) else [record.name]
        for name in names:
            self._note(name, key)
        return not names and not record.embedded

    def _in_data(self, value: Any, key: object, has_settings: bool) -> Iterator[str]:
        if isinstance(value, str):
            if value.startswith(_PACKED):
                with contextlib.suppress(ValueError, RuntimeError):  # RLlib cannot unpack it either
                    yield from self._in_pickle(lz4.frame.decompress(base64.b64decode(value)), key)
            elif value.startswith("<secret $"):
                yield f"the environment variable {value[9:-1]}"
            elif has_settings and _is_imported(value, key):
                yield value
        elif isinstance(value, np.ndarray) and value.dtype.kind in "OUS":
            inner = _Search(self.job)
            inner._visit(value.ravel().tolist(), key, False, False)
            yield from inner.found
        elif isinstance(value, bytes) and value.startswith(_PACKED.encode()):
            yield from self._in_data(value.decode("latin1"), key, False)
        elif not isinstance(value, np.ndarray) or value.flags.c_contiguous:
            yield from self._in_pickle(value, key, has_settings)

    def _in_pickle(self, data: Any, key: object, has_settings: bool = False) -> Iterator[str]:
        """Yields the code that the bytes name as a pickle, which any may be, however they start."""
        inner = _Search(self.job)
        try:
            inner._visit(_Probe(io.BytesIO(data)).load(), key, has_settings, False)
        except _Imports:
            inner.pickled(io.BytesIO(data), "", is_text_data=not has_settings)
        except Exception:  # plain pickle fails there too, before it has imported anything
            return
        yield from inner.found


class _Imports(Exception):
    pass


class _Probe(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        # Weights and pixels can happen to start like an import, but not like one of a name.
        is_name = re.fullmatch(r"[\w.-]+ [A-Za-z_][\w.]*", f"{module} {name}")
        raise _Imports if is_name else pickle.UnpicklingError

    def persistent_load(self, pid: object) -> None:
        return None

    # Python's own would first allocate whatever length the bytes happen to spell.
    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]


def users_code(record: Record, but: Iterable[object] = ()) -> Iterator[str]:
    """Yields the names of what is not RLlib's or ours, in code that came by value."""
    queue: list[Any] = [record]
    seen = set(map(id, but))
    for each in queue:
        if id(each) in seen or isinstance(each, str | bytes | np.ndarray | types.ModuleType):
            continue
        seen.add(id(each))
        if isinstance(each, Record) and "code" in each.fields and each.embedded:
            continue  # which has only the name of its function
        name = name_of(each)
        is_library = origin(name) in ("python", "torch", "ray", "ours")
        is_code = isinstance(each, Record | type | types.FunctionType)
        if is_code and not is_library and name not in _LIVE and not is_known(*_split(name)):
            yield name
            continue
        if isinstance(each, Record | types.CellType | dict | list | tuple):
            for holder in _holders(each):
                queue += holder.values() if isinstance(holder, dict) else holder


def _split(name: str) -> tuple[str, str]:
    module, _, last = name.replace(":", ".").rpartition(".")
    return module, last


def _is_imported(text: str, key: object) -> bool:
    if key in ("input_", "input"):
        is_data = _DATA_FILE.fullmatch(text) or os.path.isfile(text)
        return bool(_CLASS_PATH.fullmatch(text)) and not is_data
    if key == "input_read_method":
        return text not in _READERS
    if str(key) not in _IMPORTED and not _IMPORTED_BY_FORM.fullmatch(str(key)):
        return False
    text = text.removeprefix("ale_py:") if key == "env" else text
    return bool(_NO_PLAIN_WORD.search(text)) and (key == "env" or not is_known(*_split(text)))


def _called_by(partial: functools.partial) -> list[str]:
    """Returns what it would call with arguments of the file's choice, but for connectors."""
    name, called = name_of(partial.func), [partial.func]
    if name in _LIVE or name.startswith("rllib_ckpt.rllib.migrated.map_"):
        return []
    if name == known_code.MAKE_CONNECTORS:
        called = [recipe[0] for recipe in partial.args[0]]
    return [name_of(c) for c in called if not (isinstance(c, type) and issubclass(c, ConnectorV2))]


def _holders(value: Any) -> list[Any]:
    """Returns the containers of all that `value` holds."""
    if isinstance(value, Record):
        return [value.fields, value.args or (), value.items or ()]
    if isinstance(value, types.FunctionType):
        return [value.__closure__ or (), value.__defaults__ or ()]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [(value.cell_contents,)]
    found: list[Any] = [vars(value)] if hasattr(value, "__dict__") else []
    if isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
        found.append(value)
    if isinstance(value, collections.defaultdict):
        found.append((value.default_factory,))
    if isinstance(value, functools.partial):
        found += [value.args, value.keywords]
    return found
