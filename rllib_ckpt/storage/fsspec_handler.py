"""fsspec filesystems, through those of their calls that raise when a request fails.

pyarrow's handler uses `exists`, `isfile` and `find`, which take an error for "not there", and
`copy` and `rm`, which take a name with brackets for a pattern.
"""

import contextlib
import glob
from collections.abc import Iterator

import pyarrow
from pyarrow.fs import FileInfo, FileSelector, FileType, FSSpecHandler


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
