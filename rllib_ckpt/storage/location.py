"""Paths as people give them, and every request that is made to a disk or a store for one."""

import contextlib
import dataclasses
import errno
import functools
import os
import posixpath
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.fs
from pyarrow.fs import FileType

from rllib_ckpt import interrupts
from rllib_ckpt.errors import CheckpointError, StorageError, UsageError
from rllib_ckpt.storage import disk, filesystems, parallel, remembered
from rllib_ckpt.storage.filesystems import ExactHandler, Info
from rllib_ckpt.storage.names import DRAFT, is_inside, is_scratch

CHUNK = 1 << 26  # of a stream that is in memory. Each read from a store is a request of its own.
RANGE = 1 << 23  # of a file that one of several requests fetches
_LARGEST_COPY = 5 * 10**9  # that S3 makes in one request
# pyarrow and most of fsspec give a store's refusal as text alone.
_REFUSAL = re.compile(r"(access|permission).?denied|forbidden|not authorized|\b403\b", re.I)


class RequestError(StorageError):
    """A request to a filesystem other than the local one has failed."""

    @property
    def is_of_missing_file(self) -> bool:
        """Whether its file was deleted after the listing."""
        return isinstance(self.__cause__, FileNotFoundError)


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

    def info(self) -> Info:
        if self.is_local:
            with io_errors(f"reach {self}"):
                return filesystems.local(self.path)
        known = remembered.answers_of(self.fs)
        return known.info(self.path, self._ask_info) if known else self._ask_info()

    def exists(self) -> bool:
        return self.info().type != FileType.NotFound

    def is_visible(self) -> bool:
        """Tells whether a place exists that lies outside the user's path, and may be forbidden."""
        with unless_refused():
            return self.exists()
        return False

    def is_dir(self) -> bool:
        return self.info().is_dir

    def entries(self, recursive: bool = False) -> list[Info]:
        if self.is_local:
            with io_errors(f"list {self}"):
                return list(filesystems.in_local_folder(self.path, recursive))
        ask, known = functools.partial(self._ask_entries, recursive), remembered.answers_of(self.fs)
        return known.entries(self.path, recursive, ask) if known else ask()

    def sizes(self) -> dict[str, int]:
        """Returns the size of every file below, by its relative name, but for a save's scratch
        files.
        """
        # Filesystems differ in whether the names that they list start with a slash.
        prefix = f"{self.path.rstrip('/')}/".lstrip("/")
        sizes = {}
        for entry in self.entries(recursive=True):
            if not entry.is_file:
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
        """Opens a local file that can seek: this one, or its download."""
        if self.is_local or remembered.answers_of(self.fs):
            return open(self.on_disk(), "rb")
        with contextlib.ExitStack() as on_failure:
            file: Any = on_failure.enter_context(tempfile.TemporaryFile())
            with self._downloading():
                self._pour(file)
                file.seek(0)
            on_failure.pop_all()
        return file

    def on_disk(self) -> str:
        """Returns its path, or within `remembering` that of its download."""
        if self.is_local:
            return self.path
        known = remembered.answers_of(self.fs)
        assert known
        download([self])
        return known.downloads[remembered.key(self.path)]

    def read(self) -> bytes:
        with io_errors(f"read {self}"), self.open() as stream:
            return stream.read()

    def head(self, length: int) -> bytes:
        """Reads the first bytes, without a download of the rest."""
        with self._failures(f"read {self}"), self._input() as stream:
            return stream.read(length)

    def write(self, data: bytes) -> None:
        """Writes the file.

        If it fails, a file that was there stays as it is, unless a mount cannot rename.
        """
        with interrupts.held(), self._changing(f"write {self}"):
            # A bucket takes an object whole or not at all.
            if _is_bucket(self.fs) or not data:
                return self._put(data)
            spare = self.parent / f"{DRAFT}-{os.urandom(4).hex()}"
            is_moved = False
            try:
                spare._put(data)
                if is_moved := spare._move(self):
                    return None
                if self.is_local:  # a mount may let a file be deleted, and not overwritten
                    disk.copy(spare.path, self.path, durable=True)
                else:
                    self._put(data)
            finally:
                if not is_moved:
                    with contextlib.suppress(CheckpointError):
                        spare.delete()

    def delete(self) -> None:
        """Deletes the file, if it is there."""
        with self._changing(f"delete {self}"), contextlib.suppress(FileNotFoundError):
            (os.unlink if self.is_local else self.fs.delete_file)(self.path)

    def delete_folder(self) -> None:
        """Deletes the folder with all that it holds."""
        with unless_refused():
            return self._delete_folder()
        # S3 deletes many objects by a request to the bucket, which a key for a prefix may not make.
        for each in self.entries():
            inner = self / each.base_name
            (inner.delete_folder if each.is_dir else inner.delete)()
        self._delete_folder()

    def _delete_folder(self) -> None:
        with self._changing(f"delete {self}"), contextlib.suppress(FileNotFoundError):
            self.fs.delete_dir(self.path)

    def _ask_info(self) -> Info:
        try:
            with self._failures(f"reach {self}"):
                return next(filesystems.of_store([self.fs.get_file_info(self.path)]))
        except RequestError as error:
            if not is_refusal(error):
                raise
        # A key for `run/*` may not ask about `run`, nor about a name that is missing. It may list.
        if self.entries():
            return Info(self.path, FileType.Directory)
        beside: list[Info] = []
        with unless_refused():
            beside = self.parent.entries()
        return next((each for each in beside if each.base_name == self.name), Info(self.path))

    def _ask_entries(self, recursive: bool) -> list[Info]:
        selector = pyarrow.fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        with self._failures(f"list {self}"):
            found = filesystems.of_store(self.fs.get_file_info(selector))
            return [
                each for each in found if remembered.key(each.path) != remembered.key(self.path)
            ]

    def _fetch(self, size: int, start: int | None, path: str) -> None:
        """Writes the range from `start`, or without one all of the file, into the local `path`."""
        with self._downloading(), open(path, "r+b") as target:
            if start is None:
                return self._pour(target)
            with self.fs.open_input_file(self.path) as file:
                _require_size(size, file.size())
                data = file.read_at(length := min(RANGE, size - start), start)
            _require_size(length, len(data))
            target.seek(start)
            target.write(data)

    def _pour(self, target: BinaryIO) -> None:
        """Copies the file into `target`. pyarrow's `upload` loses a write's error, and can then
        wait for ever.
        """
        size, done = self.info().size, 0
        with self._input() as stream:
            while chunk := stream.read(RANGE if self.is_local else CHUNK):
                target.write(chunk)
                done += len(chunk)
                if done % CHUNK < len(chunk):
                    target.flush()  # pyarrow queues the parts of an upload without a limit
                del chunk  # or two would be in memory
                parallel.stop_if_asked()
        _require_size(size, done)

    def _input(self) -> BinaryIO:
        if self.is_local:
            return open(self.path, "rb")
        return self.fs.open_input_stream(self.path, compression=None)

    @contextlib.contextmanager
    def _output(self) -> Iterator[BinaryIO]:
        self._make_parent()
        stream: Any
        if self.is_local:
            stream = open(self.path, "wb")  # noqa: SIM115
        else:
            stream = self.fs.open_output_stream(self.path, compression=None)
        try:
            yield stream
        except BaseException:
            with contextlib.suppress(Exception):  # which would hide the cause
                stream.close()
            raise
        stream.close()

    def _put(self, data: bytes) -> None:
        with self._output() as stream:
            stream.write(data)

    def _move(self, target: "Location") -> bool:
        """Moves the file, or returns False if the filesystem cannot."""
        if self.is_local:
            disk.flush_files([self.path])
            return disk.allowed(os.replace, self.path, target.path)
        with contextlib.suppress(NotImplementedError):
            self.fs.move(self.path, target.path)
            return True
        return False

    def _make_parent(self) -> None:
        if self.is_local:
            os.makedirs(self.parent.path, exist_ok=True)
        # Buckets have no folders to make, and a root, whose path is empty, cannot be made.
        elif not _is_bucket(self.fs) and self.parent.path:
            with unless_refused(), self._failures(f"create {self.parent}"):
                self.fs.create_dir(self.parent.path)

    @contextlib.contextmanager
    def _changing(self, action: str) -> Iterator[None]:
        try:
            with self._failures(action):
                yield
        finally:
            if not self.is_local:
                remembered.outdate(self.fs, self.path)

    def _downloading(self) -> contextlib.AbstractContextManager[None]:
        return self._failures(f"copy {self} to {tempfile.gettempdir()}")

    def _failures(self, action: str) -> contextlib.AbstractContextManager[None]:
        return io_errors(action) if self.is_local else _request_errors(action)


class _TuneCheckpoint(Protocol):
    path: str
    filesystem: Any


class _SaveResult(Protocol):
    checkpoint: Any


class LiveAlgorithm(Protocol):
    """An Algorithm, for a signature that takes one in a path's place.

    RLlib's class would count as `Any`.
    """

    def save_checkpoint(self, checkpoint_dir: str, /) -> Any: ...


CheckpointPath = str | os.PathLike[str] | Location | _TuneCheckpoint | _SaveResult


def locate(path: CheckpointPath, filesystem: pyarrow.fs.FileSystem | None = None) -> Location:
    """Makes a Location of a str, a Path, a URI, a Tune Checkpoint, or what `save` returned."""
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
    """Tells a URI from a path. On Windows, `C://runs` is a path."""
    return "://" in text and not os.path.splitdrive(text)[0]


def _from_file_uri(uri: str) -> str:
    path = unquote(uri.removeprefix("file://").removeprefix("localhost"))
    if os.sep == "/" or os.path.splitdrive(path)[0]:
        return path
    if not path.startswith("/"):
        return f"//{path}"  # a server and its share
    return path[1:] if os.path.splitdrive(path[1:])[0] else path


def _as_listed(filesystem: pyarrow.fs.FileSystem, path: str) -> Location:
    """Spells a path as the filesystem's listings do, so that paths can be compared."""
    path = posixpath.normpath(path.replace(os.sep, "/"))
    if path == ".":
        path = ""
    handler = getattr(filesystem, "handler", None)
    if isinstance(handler, pyarrow.fs.FSSpecHandler):
        if type(handler) is pyarrow.fs.FSSpecHandler:
            filesystem = pyarrow.fs.PyFileSystem(ExactHandler(handler.fs))
        # What fsspec does to each path. Some of its filesystems make a relative one absolute.
        return Location(filesystem, handler.fs._strip_protocol(path))
    if isinstance(filesystem, pyarrow.fs.SubTreeFileSystem):
        # It refuses a listing that spells its base in another way.
        base = _as_listed(filesystem.base_fs, filesystem.base_path)
        if base.path != filesystem.base_path.rstrip("/") or filesystems.is_python(base.fs):
            filesystem = pyarrow.fs.SubTreeFileSystem(base.path, base.fs)
    return Location(filesystem, path.rstrip("/"))


def download(files: Iterable[Location]) -> None:
    """Downloads files of one store for `on_disk`, many at a time and large ones in ranges.

    Outside `remembering` it does nothing.
    """
    files, paths = list(files), dict[str, str]()
    if not files or files[0].is_local or not (known := remembered.answers_of(fs := files[0].fs)):
        return
    # A file in Python may be unable to seek, and reads far ahead.
    step = CHUNK if (is_stream := filesystems.is_python(fs)) else RANGE
    jobs: list[tuple[Location, int, int | None, str]] = []
    try:
        for file in files:
            if (key := remembered.key(file.path)) not in known.downloads:
                with file._downloading():
                    descriptor, paths[key] = tempfile.mkstemp(prefix="rllib_ckpt")
                    os.close(descriptor)
                size = file.info().size
                starts = [None] if is_stream or not size else range(0, size, RANGE)
                jobs += [(file, size, start, paths[key]) for start in starts]
        parallel.each(fs, lambda job: Location._fetch(*job), jobs, lambda job: min(job[1], step))
    except BaseException:
        for path in paths.values():
            disk.remove(path)
        raise
    known.downloads |= paths


def copy_file(source: Location, target: Location, size: int | None = None) -> None:
    """Copies a file. Its `size`, if that is known, saves a request.

    Within one store, the server copies. A failure may leave a part of `target`.
    """
    with target._changing(f"copy {source} to {target}"):
        if source.fs is target.fs and (size or source.info().size) <= _LARGEST_COPY:
            target._make_parent()
            with contextlib.suppress(NotImplementedError):
                return target.fs.copy_file(source.path, target.path)
        with target._output() as stream:
            source._pour(stream)


def _require_size(expected: int, received: int) -> None:
    if expected and received != expected:
        raise OSError(f"expected {expected} bytes, received {received}. Try again.")


def _is_bucket(fs: pyarrow.fs.FileSystem) -> bool:
    return filesystems.innermost(fs).type_name in ("s3", "gcs")


@contextlib.contextmanager
def io_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        raise StorageError(f"Cannot {action}: {error}") from error


@contextlib.contextmanager
def _request_errors(action: str) -> Iterator[None]:
    """Turns any error into a RequestError: fsspec raises whatever a client library does."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise RequestError(f"Cannot {action}: {type(error).__name__}: {error}") from error


def is_failed_request(error: BaseException) -> bool:
    """Tells whether an error says nothing about the checkpoint. A local disk's bad block does."""
    if isinstance(error, RequestError):
        return True
    return isinstance(error, StorageError) and getattr(error.__cause__, "errno", 0) != errno.EIO


def is_refusal(error: StorageError) -> bool:
    """Tells whether a permission is lacking, so that trying again would not help."""
    cause = error.__cause__
    # Without the quoted paths, which may hold any word.
    text = re.sub(r"'[^']*'", "", str(cause))
    return isinstance(cause, PermissionError) or bool(_REFUSAL.search(text))


@contextlib.contextmanager
def unless_refused() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        if not is_refusal(error):
            raise


@contextlib.contextmanager
def drafted(out: Path, name: str) -> Iterator[Path]:
    """Gives a path that becomes `out` if the block ends without an error."""
    with io_errors(f"write {out}"):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export", dir=out.parent) as scratch:
            yield (draft := Path(scratch, name))
            if draft.is_dir() and out.is_dir():
                out.rmdir()  # Windows replaces no folder, not even an empty one
            os.replace(draft, out)
