"""The manifest: what a checkpoint is, and each file's size and checksum."""

import functools
import io
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, BinaryIO, Literal

import xxhash
from typing_extensions import get_type_hints, is_typeddict

from rllib_ckpt.errors import CheckpointError, printable, shortened
from rllib_ckpt.schema import FORMAT_VERSION, Facts, FileEntry, Manifest, parse, refuse_newer
from rllib_ckpt.storage import remembered
from rllib_ckpt.storage.location import Location, RequestError, io_errors
from rllib_ckpt.storage.names import ALGORITHM_STATE, MANIFEST, is_inside

# In the state file of every checkpoint that was written with a manifest.
MARK = f"sealed by {MANIFEST}"
LFS_POINTER = "a Git LFS pointer: run `git lfs pull`"
_POINTER_SIZE = 1024  # at most, by its specification
LARGEST = 1 << 26  # bytes of a manifest, which is room for 300,000 files
# What no path can hold. The other surrogates stand for bytes that are not UTF-8.
_NO_NAME = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")

# The path to the first value that does not fit, what belongs there, and that value.
_Misfit = tuple[list[Any], str, Any]
_Check = Callable[[Any], _Misfit | None]

_WORDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    types.NoneType: "null",
}
_LARGEST_NUMBER = 1e300  # a larger whole number overflows as a float


class DamageError(CheckpointError):
    """A file is not what the manifest says."""

    def __init__(self, folder: object, file: str, expected: str, found: str) -> None:
        super().__init__(str(folder), file, expected, found)
        self.folder, self.file, self.expected, self.found = self.args

    @staticmethod
    def missing(folder: object, file: str) -> "DamageError":
        return DamageError(folder, file, "a file", "no such file")

    def __str__(self) -> str:
        return printable(
            f"{self.folder} is damaged or incomplete. {self.file}: expected {self.expected}, "
            f"found {self.found}. Use another checkpoint; `rllib-ckpt verify` on the run's "
            "folder names the newest good one."
        )


def encode(facts: Facts, files: dict[str, FileEntry]) -> bytes:
    manifest: Manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    data = json.dumps({**manifest, "xxh3": _own_checksum(manifest)}).encode()
    if len(data) > LARGEST:
        raise CheckpointError(
            f"{MANIFEST} would have {len(data)} bytes, and no reader takes more than {LARGEST}. "
            "Save fewer files or less metadata."
        )
    return data


def read(folder: Location, origin: Location | None = None) -> Manifest | None:
    """Returns the manifest, or None for a checkpoint that was written without one.

    Errors name `origin`.
    """
    origin = origin or folder
    if not (folder / MANIFEST).exists():
        state = folder / ALGORITHM_STATE
        if state.exists() and MARK.encode() in state.read():
            raise DamageError(origin, MANIFEST, "a manifest, as the state says", "no such file")
        return None
    try:
        with io_errors(f"read {origin / MANIFEST}"), stream(folder, MANIFEST, origin) as file:
            manifest = json.loads(file.read())
        if isinstance(version := manifest["format_version"], int):
            refuse_newer(origin / MANIFEST, version)  # which may be summed otherwise
        stated, actual = manifest.pop("xxh3"), _own_checksum(manifest)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamageError(origin, MANIFEST, "a manifest", f"something else ({error!r})") from error
    if stated != actual:
        raise DamageError(origin, MANIFEST, f"checksum {stated}", actual)
    if wrong_type := _type_check(Manifest)(manifest):  # unknown keys are passed over
        path, expected, value = wrong_type
        key, found = "/".join(map(str, path)), shortened(json.dumps(value), 60)
        raise DamageError(origin, MANIFEST, f"{expected} for {key}", found)
    parsed = parse(Manifest, manifest, origin / MANIFEST)
    if misfit := _impossible(parsed):
        raise DamageError(origin, MANIFEST, *misfit)
    return parsed


def _impossible(manifest: Manifest) -> tuple[str, str] | None:
    """Returns what was expected and what was found, where the types alone allow too much."""
    for name, entry in manifest["files"].items():
        if not is_inside(name) or _NO_NAME.search(name):
            return "files inside the checkpoint", name
        end = 0
        for array in entry.get("arrays", ()):
            if len(array) != 2 or not end <= array[0] <= (end := sum(array)) <= entry["size"]:
                return f"places in the file for files/{name}/arrays", shortened(array)
    forks = manifest["run"].get("forks", []) if "run" in manifest else []
    if any(len(fork) != 2 for fork in forks):
        return "pairs for run/forks", shortened(forks)
    return None


@remembered.remembering()
def listed(folder: Location) -> dict[str, FileEntry]:
    """Returns the files of the checkpoint that is there: the only ones that a save may delete."""
    try:
        stated = read(folder) if (folder / MANIFEST).exists() else None
    except RequestError:
        raise
    except CheckpointError:
        return {}
    return stated["files"] if stated else {}


def stream(folder: Location, name: str, origin: Location) -> BinaryIO:
    """Opens a file of a checkpoint, unless something else has its place."""
    info = (file := folder / name).info()
    if not info.is_file:  # reading a pipe or a device would never end
        raise DamageError.missing(origin, name)
    if name == MANIFEST and info.size > LARGEST:
        raise DamageError(origin, name, f"at most {LARGEST} bytes", f"{info.size} bytes")
    try:
        if info.size > _POINTER_SIZE:
            return file.open()
        data = file.read()
    except RequestError as error:
        if error.is_of_missing_file:
            remembered.outdate(file.fs, file.path)
            if not file.exists():
                raise DamageError.missing(origin, name) from error
        raise
    if data.startswith(b"version https://git-lfs"):
        raise DamageError(origin, name, "its contents", LFS_POINTER)
    return io.BytesIO(data)


def measure(file: Location) -> FileEntry:
    with io_errors(f"read {file}"), file.open() as opened:
        return measure_stream(opened)


def measure_stream(file: BinaryIO) -> FileEntry:
    digest, size = xxhash.xxh3_128(), 0
    while chunk := file.read(1 << 18):
        digest.update(chunk)
        size += len(chunk)
    return {"size": size, "xxh3": digest.hexdigest()}


def match(origin: object, name: str, stated: FileEntry, actual: FileEntry) -> None:
    match_size(origin, name, stated, actual["size"])
    if actual["xxh3"] != stated["xxh3"]:
        raise DamageError(origin, name, f"checksum {stated['xxh3']}", actual["xxh3"])


def match_size(origin: object, name: str, stated: FileEntry, size: int) -> None:
    if size != stated["size"]:
        raise DamageError(origin, name, f"{stated['size']} bytes", f"{size} bytes")


def check(folder: Location, name: str, stated: FileEntry) -> None:
    """Reads a file and matches it. It takes no lock, as a writer may hold it."""
    with io_errors(f"read {folder / name}"), stream(folder, name, folder) as file:
        match(folder, name, stated, measure_stream(file))


def _own_checksum(manifest: Manifest) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())


@functools.cache
def _type_check(kind: Any) -> _Check:
    """Makes the check for a type, once, since a listing reads thousands of manifests."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if is_typeddict(kind):
        fields = {key: _type_check(each) for key, each in get_type_hints(kind).items()}
        return functools.partial(_of_items, dict, fields, _anything)
    if origin in (dict, list):
        return functools.partial(_of_items, origin, {}, _type_check(args[-1]))
    if origin is Literal:
        choices = " or ".join(map(json.dumps, args))
        return lambda value: None if value in args else ([], choices, value)
    if origin in (types.UnionType, typing.Union):
        checks = list(map(_type_check, args))
        return lambda value: checks[0](value) if all(each(value) for each in checks) else None
    if kind in (int, float):
        return functools.partial(_of_number, kind)
    if kind in _WORDS:
        return lambda value: None if type(value) is kind else ([], _WORDS[kind], value)
    return _anything


def _of_items(container: Any, fields: dict[Any, _Check], rest: _Check, value: Any) -> Any:
    if type(value) is not container:
        return [], _WORDS[container], value
    items: Any = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if found := fields.get(key, rest)(item):
            return [key, *found[0]], *found[1:]
    return None


def _of_number(kind: type, value: Any) -> _Misfit | None:
    fits = abs(value) < _LARGEST_NUMBER if type(value) is int else type(value) is kind
    return None if fits else ([], _WORDS[kind], value)


def _anything(value: object) -> None:
    return None
