"""The manifest: what a checkpoint is, and each file's size and checksum."""

import io
import json
from typing import BinaryIO

import xxhash

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.schema import FORMAT_VERSION, Facts, FileEntry, Manifest, parse, refuse_newer
from rllib_ckpt.storage.location import Location, io_errors
from rllib_ckpt.storage.names import ALGORITHM_STATE, MANIFEST, is_inside

# In the state file of every checkpoint that was written with a manifest.
MARK = f"sealed by {MANIFEST}"
LFS_POINTER = "a Git LFS pointer: run `git lfs pull`"
_POINTER_SIZE = 1024  # at most, by its specification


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
    return json.dumps({**manifest, "xxh3": _own_checksum(manifest)}).encode()


def read(folder: Location, origin: Location | None = None) -> Manifest | None:
    """The manifest, or None for a checkpoint that was written without one. Errors name `origin`."""
    origin = origin or folder
    if not (folder / MANIFEST).exists():
        state = folder / ALGORITHM_STATE
        if state.exists() and MARK.encode() in state.read():
            raise DamageError(origin, MANIFEST, "a manifest, as the state says", "no such file")
        return None
    try:
        with io_errors(f"read {origin / MANIFEST}"), stream(folder, MANIFEST, origin) as file:
            manifest = json.loads(file.read())
        refuse_newer(origin / MANIFEST, manifest["format_version"])  # which may be summed otherwise
        stated = manifest.pop("xxh3")
        outside = [name for name in manifest["files"] if not is_inside(name)]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(origin, MANIFEST, "a manifest", f"something else ({error!r})") from error
    if stated != (actual := _own_checksum(manifest)):
        raise DamageError(origin, MANIFEST, f"checksum {stated}", actual)
    if outside:
        raise DamageError(origin, MANIFEST, "files inside the checkpoint", outside[0])
    return parse(Manifest, manifest, origin / MANIFEST)


def listed(folder: Location) -> dict[str, FileEntry]:
    """The files of the checkpoint that is there now: the only ones that a save may delete."""
    try:
        stated = read(folder) if (folder / MANIFEST).exists() else None
    except CheckpointError:
        return {}
    return stated["files"] if stated else {}


def stream(folder: Location, name: str, origin: Location) -> BinaryIO:
    """A file of a checkpoint, unless something else has its place."""
    info = (file := folder / name).info()
    if not info.is_file:  # reading a pipe or a device would never end
        raise DamageError.missing(origin, name)
    if info.size > _POINTER_SIZE:
        return file.open()
    if (data := file.read()).startswith(b"version https://git-lfs"):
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
    """Read a file and match it. It takes no lock, as a writer may hold it."""
    with io_errors(f"read {folder / name}"), stream(folder, name, folder) as file:
        match(folder, name, stated, measure_stream(file))


def _own_checksum(manifest: Manifest) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
