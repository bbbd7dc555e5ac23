"""Paths as people give them."""

import contextlib
import dataclasses
import os
import posixpath
from collections.abc import Iterator
from typing import Any, BinaryIO, Protocol
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.fs

from rllib_ckpt.errors import CheckpointError, StorageError, UsageError
from rllib_ckpt.storage.names import is_inside, is_scratch


@dataclasses.dataclass(frozen=True)
class Location:
    """A file or folder on a pyarrow filesystem. Its path has forward slashes, on Windows too."""

    fs: pyarrow.fs.FileSystem
    path: str

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.fs.type_name}://{self.path}"

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, pyarrow.fs.LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        paths = os.path if self.is_local else posixpath  # which knows `C:/` for a root
        return Location(self.fs, paths.dirname(self.path))

    def info(self) -> pyarrow.fs.FileInfo:
        with io_errors(f"reach {self}"):
            return self.fs.get_file_info(self.path)

    def exists(self) -> bool:
        return self.info().type != pyarrow.fs.FileType.NotFound

    def is_dir(self) -> bool:
        return self.info().type == pyarrow.fs.FileType.Directory

    def entries(self, recursive: bool = False) -> list[pyarrow.fs.FileInfo]:
        selector = pyarrow.fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        with io_errors(f"list {self}"):
            return self.fs.get_file_info(selector)

    def sizes(self) -> dict[str, int]:
        """The size of every file below, by its relative name, but for a save's scratch files."""
        # Filesystems differ in whether the names that they list start with a slash.
        prefix = f"{self.path.rstrip('/')}/".lstrip("/")
        sizes = {}
        for entry in self.entries(recursive=True):
            if not entry.is_file or entry.path.endswith("/"):  # which marks a folder in a bucket
                continue
            path = entry.path.lstrip("/")
            name = path.removeprefix(prefix)
            if not path.startswith(prefix) or not is_inside(name):
                raise CheckpointError(f"Listing {self}: expected files inside, found {entry.path}.")
            if not is_scratch(name):
                sizes[name] = entry.size
        return dict(sorted(sizes.items()))

    def files(self) -> list[str]:
        return list(self.sizes())

    def open(self) -> BinaryIO:
        if self.is_local:
            return open(self.path, "rb")
        return self.fs.open_input_stream(self.path, compression=None)

    def read(self) -> bytes:
        with io_errors(f"read {self}"), self.open() as stream:
            return stream.read()

    def write(self, data: bytes) -> None:
        with io_errors(f"write {self}"):
            _make_parent(self)
            with self.fs.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)


class _TuneCheckpoint(Protocol):
    path: str
    filesystem: Any


class _SaveResult(Protocol):
    checkpoint: Any


class LiveAlgorithm(Protocol):
    """For a signature that takes one in a path's place. RLlib's class would count as `Any`."""

    def save_checkpoint(self, checkpoint_dir: str, /) -> Any: ...


CheckpointPath = str | os.PathLike[str] | Location | _TuneCheckpoint | _SaveResult


def locate(path: CheckpointPath, filesystem: pyarrow.fs.FileSystem | None = None) -> Location:
    """From a str, a Path, a URI, a Tune Checkpoint, or what `Algorithm.save` returned."""
    if isinstance(path, Location):
        return path
    checkpoint: Any = getattr(path, "checkpoint", None) or path
    if hasattr(checkpoint, "filesystem") and hasattr(checkpoint, "path"):
        path, filesystem = checkpoint.path, checkpoint.filesystem
    else:
        path = checkpoint
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"Expected the path or URI of a checkpoint, found {path!r}.")
    text = os.fsdecode(path)
    if text.startswith("file://"):
        text = _from_file_uri(text)
    elif is_uri(text) and filesystem is not None:
        text = urlsplit(text).netloc + urlsplit(text).path
    elif is_uri(text):
        try:
            filesystem, text = pyarrow.fs.FileSystem.from_uri(text.replace(" ", "%20"))
        except (pyarrow.ArrowException, OSError) as error:
            raise UsageError(f"Cannot open {text}: {error}") from error
    if filesystem is None or isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        text = os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
        return Location(pyarrow.fs.LocalFileSystem(), text)
    return _as_listed(filesystem, text)


def is_uri(text: str) -> bool:
    """On Windows, `C://runs` is a path."""
    return "://" in text and not os.path.splitdrive(text)[0]


def _from_file_uri(uri: str) -> str:
    path = unquote(uri.removeprefix("file://").removeprefix("localhost"))
    if os.sep == "/" or os.path.splitdrive(path)[0]:
        return path
    if not path.startswith("/"):
        return f"//{path}"  # a server and its share
    return path[1:] if os.path.splitdrive(path[1:])[0] else path


def _as_listed(filesystem: pyarrow.fs.FileSystem, path: str) -> Location:
    """Spelled as the filesystem's listings spell it, so that paths can be compared."""
    path = posixpath.normpath(path.replace(os.sep, "/"))
    if path == ".":
        path = ""
    handler = getattr(filesystem, "handler", None)
    if isinstance(handler, pyarrow.fs.FSSpecHandler):
        # What fsspec does to each path. Some of its filesystems make a relative one absolute.
        return Location(filesystem, handler.fs._strip_protocol(path))
    if isinstance(filesystem, pyarrow.fs.SubTreeFileSystem):
        # It refuses a listing that spells its base in another way.
        base = _as_listed(filesystem.base_fs, filesystem.base_path)
        if base.path != filesystem.base_path.rstrip("/"):
            filesystem = pyarrow.fs.SubTreeFileSystem(base.path, base.fs)
    return Location(filesystem, path.rstrip("/"))


def copy_file(source: Location, target: Location) -> None:
    with io_errors(f"copy {source} to {target}"):
        _make_parent(target)
        with source.open() as old, target.fs.open_output_stream(target.path, None) as new:
            new.upload(old)


def _make_parent(file: Location) -> None:
    # Buckets have no folders to make, and a root, whose path is empty, cannot be made.
    if file.fs.type_name not in ("s3", "gcs") and file.parent.path:
        file.fs.create_dir(file.parent.path)


@contextlib.contextmanager
def io_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        raise StorageError(f"Cannot {action}: {error}") from error
