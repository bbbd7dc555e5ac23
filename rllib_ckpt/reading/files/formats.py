"""Telling a file's format by its content, and taking its containers apart."""

import base64
import bz2
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import IO, Any

import numpy as np

from rllib_ckpt.errors import CheckpointError, explained
from rllib_ckpt.reading.files import arrays, bounds
from rllib_ckpt.reading.files.bounds import MAX_LAYERS, BoundedFile, Budget, OverLimit, member_bytes
from rllib_ckpt.reading.files.records import Findings, Record
from rllib_ckpt.reading.files.trusted import TrustedUnpickler
from rllib_ckpt.reading.files.unpickler import JOBLIB_ARRAY, Unpickler
from rllib_ckpt.storage.names import is_litter

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
# The first pattern that matches the start of a file gives its format.
_SIGNATURES = {
    "safetensors": rb'....\0\0\0\0\{\s*["}]',
    "pickle": rb"\x80[\x02-\x05]",
    "zip": rb"PK\x03\x04",
    "npy": rb"\x93NUMPY",
    "joblib zlib": rb"ZF0x",
    "gzip": rb"\x1f\x8b",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "bz2": rb"BZh\d1AY",
    "xz": rb"\xfd7zXZ|\x5d\0\0",
    "lz4": rb"\x04\x22\x4d\x18",
    "json": rb'\s*(\{\s*["}]|\[\s*[-\d"\[\]{tfn])',
    "msgpack": rb"([\x81-\x8f]|\xde..)[\0-\x1f\xa1-\xc0\xd9]|\x80\Z",
}


def sniff(head: bytes) -> str | None:
    """Returns the format that a file's `head` shows. Pickles of protocol 0 and 1 have no mark."""
    return next((name for name, mark in _SIGNATURES.items() if re.match(mark, head, re.S)), None)


def read(
    file: IO[bytes],
    name: str,
    findings: Findings | None = None,
    trusted: bool = False,
    nested: bool = True,
) -> Any:
    """Returns the contents of an open file, with tensors on the CPU. `name` is for error messages.

    Untrusted, nothing that the file names is imported or run. Trusted, real objects are rebuilt,
    and one that cannot be is left as a `Record` and noted in `findings.missing`. With `nested`,
    a byte string that is itself a pickle or a torch file is opened too.
    """
    source = BoundedFile(file)
    budget = Budget(source.size, unlimited=trusted)
    reader = _Reader(findings or Findings(), budget, trusted, nested)
    problem = f"{name} is damaged or is no checkpoint file"
    with explained(problem, "Check the path, or fetch the file again."):
        try:
            data = reader.read(source)
            return bounds.open_nested(data, reader.deepest, reader.parse_nested, budget)
        except (OverLimit, RecursionError) as error:
            reason = str(error) if isinstance(error, OverLimit) else bounds.TOO_DEEP
            if "size of" in reason:
                reason += ". If you trust it, `load(path, trusted=True)` lifts this"
            raise CheckpointError(f"{name} is refused: {reason}.") from None


class _Reader:
    """Reads one file and the files within it, on one budget."""

    def __init__(self, findings: Findings, budget: Budget, trusted: bool, nested: bool) -> None:
        self.findings, self.budget, self.trusted, self.nested = findings, budget, trusted, nested
        self._layers = self.deepest = 0  # of files within files: now, and the most so far

    def parse(self, data: bytes) -> Any:
        return self.read(BoundedFile(io.BytesIO(data)))

    def parse_nested(self, data: bytes, layers: int) -> tuple[Any, int]:
        """Returns the contents of `data` if it is a pickle or a torch file, and else `data`."""
        kind = sniff(data[:32])
        if self.nested and (kind == "pickle" or (kind == "zip" and b"/data.pkl" in data[:300])):
            self._layers = self.deepest = layers
            try:
                return self.parse(data), self.deepest
            except (OverLimit, RecursionError):
                raise
            except Exception:  # any bytes may happen to start like a pickle
                pass
        return data, layers

    def read(self, source: BoundedFile) -> Any:
        head = source.file.read(64)
        source.file.seek(0)
        self._layers += 1
        self.deepest = max(self.deepest, self._layers)
        try:
            if self._layers > MAX_LAYERS:
                raise OverLimit(f"its nesting is over the limit of {MAX_LAYERS} files within files")
            return self._read_as(sniff(head), head, source)
        finally:
            self._layers -= 1

    def _read_as(self, kind: str | None, head: bytes, source: BoundedFile) -> Any:
        if kind is None and (not head or head[:1] not in b"(cdlt]})"):
            raise ValueError("its format is unknown" if head else "it is empty")
        if kind in ("pickle", None):
            return self._pickle(source)
        if kind == "zip":
            return self._zip(zipfile.ZipFile(source.file))
        self.note(kind)
        if kind == "json":
            data = json.load(source.file)
            # Stable-Baselines3 keeps in base64 what JSON cannot hold.
            for key, value in data.items() if isinstance(data, dict) else ():
                if isinstance(value, dict) and ":serialized:" in value:
                    data[key] = self.parse(base64.b64decode(value[":serialized:"]))
            return data
        if kind == "npy":
            return self._npy(source)
        if kind == "safetensors":
            return _torch_files().read_safetensors(source, self)
        if kind == "msgpack":
            import msgpack

            return msgpack.unpack(source.file, object_hook=_msgpack_array, strict_map_key=False)
        return self.parse(self._decompress(kind, source.file.read()))

    def note(self, kind: str) -> None:
        if kind not in self.findings.formats:
            self.findings.formats.append(kind)

    def unpickle(self, source: BoundedFile, storage: Callable | None = None) -> Any:
        kind = (self.findings.unpickler or TrustedUnpickler) if self.trusted else Unpickler
        return kind(source, self, storage).load()

    def _pickle(self, source: BoundedFile) -> Any:
        formats = self.findings.formats
        position = len(formats)  # ahead of the files within it
        data, kind = self.unpickle(source), "pickle"
        if type(data) is int and data == _TORCH_MAGIC:
            data, kind = _torch_files().read_legacy(source, self), "torch legacy"
        elif any(name.endswith(JOBLIB_ARRAY) for name in self.findings.imports):
            kind = "joblib"
        if kind not in formats:
            formats.insert(position, kind)
        return data

    def _zip(self, archive: zipfile.ZipFile) -> Any:
        members = [m for m in archive.infolist() if not m.is_dir() and not is_litter(m.filename)]
        self.budget.spend(sum(member.file_size for member in members), "its unpacked contents")
        names = [member.filename for member in members]
        if any(member.compress_type not in (0, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("it is a zip that is neither stored nor deflated")  # no bound on those
        root = names[0].partition("/")[0]
        if f"{root}/data.pkl" in names:
            self.note("torch zip")
            return _torch_files().read_zip(archive, root, self)
        self.note("stable-baselines3 zip" if {"data", "policy.pth"} <= set(names) else "zip")
        contents = {}
        for name in names:
            data = member_bytes(archive, name)
            known = sniff(data[:64]) or name.endswith((".pth", ".pkl"))
            contents[name] = self.parse(data) if known else _text(data)
        if all(name.endswith(".npy") for name in names):
            return {name.removesuffix(".npy"): value for name, value in contents.items()}
        return contents

    def _npy(self, source: BoundedFile) -> Any:
        header: Any = np.lib.format
        old = header.read_magic(source) == (1, 0)
        read_header = header.read_array_header_1_0 if old else header.read_array_header_2_0
        shape, fortran, kind = read_header(source)
        if kind.hasobject:
            return self.unpickle(source)
        data = bytearray(source.read(arrays.count(shape) * kind.itemsize))
        return arrays.from_buffer(data, kind, shape, "F" if fortran else "C")

    def _decompress(self, kind: str, data: bytes) -> bytes:
        unpacker: Any
        if kind == "joblib zlib":  # its mark, then the length in hex, padded with spaces
            data = re.sub(rb"\AZF0x[0-9a-fL]+ +", b"", data)
        if kind == "lz4":
            import lz4.frame

            unpacker = lz4.frame.LZ4FrameDecompressor()
        elif kind == "xz":
            unpacker = lzma.LZMADecompressor(memlimit=2**28)
        else:
            unpacker = bz2.BZ2Decompressor() if kind == "bz2" else zlib.decompressobj(32 + 15)
        parts = []
        while not unpacker.eof:
            parts.append(unpacker.decompress(data, 2**24))
            self.budget.spend(len(parts[-1]), "its unpacked contents")
            data = getattr(unpacker, "unconsumed_tail", b"")
            if not parts[-1] and not unpacker.eof:
                raise EOFError("it ends too early")
        return b"".join(parts)


def _torch_files() -> ModuleType:
    """Imports the reader of torch's files late, so that numpy's arrays open without torch."""
    from rllib_ckpt.reading.files import torch_files

    return torch_files


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _msgpack_array(entry: dict) -> Any:
    """Returns an array or scalar as msgpack-numpy writes it, which RLlib's msgpack mode uses."""
    if b"nd" not in entry:
        return entry
    if entry.get(b"kind"):  # structured, or objects in a pickle
        return Record("numpy.ndarray", (), entry)
    kind = np.dtype(f"{entry[b'type']:s}")
    if not entry[b"nd"]:
        return arrays.scalar(kind, entry[b"data"])
    return arrays.from_buffer(bytearray(entry[b"data"][:]), kind, entry[b"shape"], "C")
