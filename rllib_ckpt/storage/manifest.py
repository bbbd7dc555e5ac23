"""The manifest: what a checkpoint is, and each file's size and checksum."""

import json
from typing import Any

import xxhash

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.schema import FORMAT_VERSION
from rllib_ckpt.storage.location import Location, io_errors
from rllib_ckpt.storage.names import ALGORITHM_STATE, MANIFEST, is_inside

# In the state file of every checkpoint that was written with a manifest.
MARK = f"sealed by {MANIFEST}"

Entry = dict[str, Any]  # size, xxh3, and where large arrays lie in the file
Manifest = dict[str, Any]


class DamageError(CheckpointError):
    """A file is not what the manifest says."""

    def __init__(self, folder: object, file: str, expected: str, found: str) -> None:
        super().__init__(folder, file, expected, found)
        self.folder, self.file, self.expected, self.found = folder, file, expected, found

    def __str__(self) -> str:
        return (
            f"{self.folder} is damaged or incomplete. {self.file}: expected {self.expected}, "
            f"found {self.found}. Use another checkpoint; `rllib-ckpt verify` on the run's "
            "folder names the newest good one."
        )


def encode(facts: dict[str, Any], files: dict[str, Entry]) -> bytes:
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    return json.dumps({**manifest, "xxh3": _own_checksum(manifest)}).encode()


def read(folder: Location) -> Manifest | None:
    """The manifest, or None for a checkpoint that was written without one."""
    if not (folder / MANIFEST).exists():
        state = folder / ALGORITHM_STATE
        if state.exists() and MARK.encode() in state.read():
            raise DamageError(folder, MANIFEST, "a manifest, as the state says", "no such file")
        return None
    try:
        manifest = json.loads((folder / MANIFEST).read())
        refuse_newer(folder / MANIFEST, manifest["format_version"])
        stated = manifest.pop("xxh3")
        outside = [name for name in manifest["files"] if not is_inside(name)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(folder, MANIFEST, "a manifest", f"something else ({error!r})") from error
    if stated != (actual := _own_checksum(manifest)):
        raise DamageError(folder, MANIFEST, f"checksum {stated}", actual)
    if outside:
        raise DamageError(folder, MANIFEST, "files inside the checkpoint", outside[0])
    return manifest


def listed(folder: Location) -> set[str]:
    """The files of the checkpoint that is there now: the only ones that a save may delete."""
    try:
        stated = read(folder) if (folder / MANIFEST).exists() else None
    except CheckpointError:
        return set()
    return set(stated["files"]) if stated else set()


def refuse_newer(what: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{what} has format version {version}, newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade rllib_ckpt."
        )


def measure(file: Location) -> Entry:
    digest, size = xxhash.xxh3_128(), 0
    chunk = memoryview(bytearray(1 << 18))
    with io_errors(f"read {file}"), file.open() as stream:
        while count := stream.readinto(chunk):
            digest.update(chunk[:count])
            size += count
    return {"size": size, "xxh3": digest.hexdigest()}


def mismatch(folder: object, name: str, stated: Entry, actual: Entry | None) -> DamageError | None:
    if actual is None:
        return DamageError(folder, name, f"{stated['size']} bytes", "no such file")
    if actual["size"] != stated["size"]:
        return DamageError(folder, name, f"{stated['size']} bytes", f"{actual['size']} bytes")
    if actual["xxh3"] != stated["xxh3"]:
        return DamageError(folder, name, f"checksum {stated['xxh3']}", actual["xxh3"])
    return None


def damage(folder: Location, files: dict[str, Entry]) -> list[DamageError]:
    """Every listed file that is missing or changed. Files not listed are the user's."""
    found = []
    for name, stated in files.items():
        actual = measure(folder / name) if (folder / name).info().is_file else None
        if error := mismatch(folder, name, stated, actual):
            found.append(error)
    return found


def check(folder: Location) -> Manifest | None:
    """The manifest, once every file has matched it."""
    manifest = read(folder)
    if manifest and (errors := damage(folder, manifest["files"])):
        raise errors[0]
    return manifest


def _own_checksum(manifest: Manifest) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
