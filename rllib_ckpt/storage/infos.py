"""What is at a path. pyarrow's own record cannot hold a name that is not UTF-8."""

import contextlib
import os
import posixpath
import stat
from collections.abc import Iterator
from typing import NamedTuple

from pyarrow.fs import FileInfo, FileType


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
    """Without the names that are not UTF-8, which pyarrow cannot open."""
    for each in found:
        with contextlib.suppress(UnicodeDecodeError):
            if each.path.endswith("/"):  # which marks a folder in a bucket
                is_there = each.type != FileType.NotFound
                yield Info(each.path.rstrip("/"), FileType.Directory if is_there else each.type)
            else:
                yield Info(each.path, each.type, each.size or 0, each.mtime_ns)
