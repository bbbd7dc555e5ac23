"""Exact answers from a disk or a store about what is at a path, where pyarrow's own are not.

pyarrow's record cannot hold a name that is not UTF-8. Its handler for fsspec uses `exists`,
`isfile` and `find`, which take an error for "not there", and `copy` and `rm`, which take a name
with brackets for a pattern.
"""

import contextlib
import glob
import os
import posixpath
import stat
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, FSSpecHandler


class Info(NamedTuple):
    path: str
    type: FileType = FileType.NotFound
    size: int = 0
    mtime_ns: int | None = None

    @property
    def base_name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_file(self) -> bool:
        return self.type == FileType.File

    @property
    def is_dir(self) -> bool:
        return self.type == FileType.Directory


def local(path: str) -> Info:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return Info(path)
    if stat.S_ISREG(found.st_mode):
        return Info(path, FileType.File, found.st_size, found.st_mtime_ns)
    kind = FileType.Directory if stat.S_ISDIR(found.st_mode) else FileType.Unknown
    return Info(path, kind, 0, found.st_mtime_ns)


def in_local_folder(folder: str, recursive: bool) -> Iterator[Info]:
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return
    for name in names:
        info = local(posixpath.join(folder, name))
        if info.type != FileType.NotFound:
            yield info
        if recursive and info.is_dir:
            yield from in_local_folder(info.path, recursive)


def of_store(found: list[FileInfo]) -> Iterator[Info]:
    """Converts a store's listing, without names that are not UTF-8, which pyarrow cannot open."""
    for each in found:
        with contextlib.suppress(UnicodeDecodeError):
            if each.path.endswith("/"):  # which marks a folder in a bucket
                is_there = each.type != FileType.NotFound
                yield Info(each.path.rstrip("/"), FileType.Directory if is_there else each.type)
            else:
                yield Info(each.path, each.type, each.size or 0, each.mtime_ns)


def innermost(fs: FileSystem) -> FileSystem:
    return innermost(fs.base_fs) if isinstance(fs, pyarrow.fs.SubTreeFileSystem) else fs


def is_python(fs: FileSystem) -> bool:
    return isinstance(innermost(fs), pyarrow.fs.PyFileSystem)


def takes_threads(fs: FileSystem) -> bool:
    """Tells whether this is a store that is known to be safe in several threads.

    Of those in Python, only fsspec's asynchronous ones are, such as s3fs, gcsfs and adlfs. Others
    may have one connection, as FTP has, or wrap a filesystem that has.
    """
    if not is_python(fs):
        return not isinstance(fs, pyarrow.fs.LocalFileSystem)
    inner = getattr(innermost(fs).handler, "fs", None)
    is_wrapper = hasattr(getattr(inner, "fs", None), "async_impl")
    return getattr(inner, "async_impl", False) and not is_wrapper


class ExactHandler(FSSpecHandler):
    def get_file_info_selector(self, selector: FileSelector) -> list[FileInfo]:
        self.fs.invalidate_cache()  # another job may have saved since
        return list(self._listed(selector.base_dir, selector.recursive, selector.allow_not_found))

    def open_input_stream(self, path: str) -> pyarrow.PythonFile:
        return pyarrow.PythonFile(self.fs.open(path, mode="rb"), mode="r")

    def copy_file(self, src: str, dest: str) -> None:
        self.fs.cp_file(src, dest)

    def delete_file(self, path: str) -> None:
        try:
            self.fs.rm_file(path)
        except NotImplementedError:
            self.fs.rm(path)

    def delete_dir(self, path: str) -> None:
        if glob.escape(path) == path:
            return super().delete_dir(path)
        for each in list(self._listed(path, recursive=False, may_be_absent=False)):
            (self.delete_file if each.is_file else self.delete_dir)(each.path)
        with contextlib.suppress(FileNotFoundError):  # in a store, it has gone with its files
            self.fs.rmdir(path)

    def move(self, src: str, dest: str) -> None:
        if self.fs.info(src)["type"] == "directory":
            super().move(src, dest)
        elif glob.escape(src) == src:
            self.fs.mv(src, dest)
        else:
            self.copy_file(src, dest)
            self.delete_file(src)

    def _listed(self, folder: str, recursive: bool, may_be_absent: bool) -> Iterator[FileInfo]:
        try:
            found = self.fs.ls(folder, detail=True)
        except FileNotFoundError:
            if may_be_absent:
                return
            raise
        for each in found:
            if each["name"].strip("/") == folder.strip("/"):
                continue
            with contextlib.suppress(UnicodeEncodeError):  # pyarrow holds only UTF-8
                yield (info := self._create_file_info(each["name"], each))
                if recursive and info.type == FileType.Directory:
                    yield from self._listed(info.path, recursive, may_be_absent=True)
