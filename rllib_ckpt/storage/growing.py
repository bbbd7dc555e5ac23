"""A file that grows at its end and is sometimes cut back, also where files cannot be changed."""

import io
import os
from typing import BinaryIO

from rllib_ckpt.storage import disk
from rllib_ckpt.storage.location import Location, io_errors


class GrowingFile:
    """A file to append to.

    In a bucket, or on a mount that refuses a change, `flush` writes all of it anew.
    """

    def __init__(self, place: Location) -> None:
        self.place = place
        self._held = None if place.is_local else self._contents()
        self._is_changed = False

    def open(self) -> BinaryIO:
        if self._held is not None:
            return io.BytesIO(self._held)
        with io_errors(f"read {self.place}"):
            return self.place.open() if self.place.exists() else io.BytesIO()

    def append(self, data: bytes) -> None:
        if data:
            self._change(None, data)

    def cut(self, size: int) -> None:
        with self.open() as file:
            is_longer = file.seek(0, os.SEEK_END) > size
        if is_longer:
            self._change(size, b"")

    def flush(self) -> None:
        if not self._is_changed:
            return
        if self._held is None:
            with io_errors(f"write {self.place}"):
                disk.flush_files([self.place.path])
        else:
            self.place.write(bytes(self._held))
        self._is_changed = False

    def _change(self, size: int | None, data: bytes) -> None:
        self._is_changed = True
        if self._held is None:
            with io_errors(f"write {self.place}"):
                try:
                    with open(self.place.path, "ab") as file:
                        if size is not None:
                            file.truncate(size)
                        file.write(data)
                    return
                except OSError as error:
                    disk.raise_if_full(error)
            self._held = self._contents()
        self._held[len(self._held) if size is None else size :] = data

    def _contents(self) -> bytearray:
        return bytearray(self.place.read() if self.place.exists() else b"")
