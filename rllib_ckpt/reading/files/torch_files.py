"""The containers of `torch.save`, old and new, and safetensors."""

import io
import json
import re
import struct
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from rllib_ckpt.reading.files import arrays, tensors
from rllib_ckpt.reading.files.limits import BoundedFile, member_bytes
from rllib_ckpt.reading.files.records import Record, short_name
from rllib_ckpt.reading.files.unpickler import Reader

_CHUNK = 2**20
# torch's names for safetensors' types, by the letters before the size, or else by the whole name.
_FAMILIES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_IRREGULAR = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2"}


class _Storages:
    """Each storage of one file as a flat CPU tensor, made when the pickle first names it."""

    def __init__(self, reader: Reader, available: int, fill: Callable[[str, np.ndarray], None]):
        self.reader, self.available, self.fill = reader, available, fill
        self.made: dict[str, tuple[Tensor, np.ndarray]] = {}  # each with its bytes

    def __call__(self, cls: object, key: str, location: str, count: int, view: Any = None) -> Any:
        self.reader.findings.devices.add(f"{location:s}")
        if key not in self.made:
            kind = tensors.storage_dtype(short_name(cls))
            size = arrays.count(count) * kind.itemsize
            self.available -= size
            if self.available < 0:
                raise EOFError(f"a storage declares a size of {size:,} bytes that it does not have")
            self.made[key] = tensors.empty_storage(kind, size)
            self.fill(key, self.made[key][1])
        flat = self.made[key][0]
        if view is not None:
            flat = flat[view[1] : view[1] + view[2]].as_strided((view[2],), (1,))
        return tensors.as_storage(flat, cls) if self.reader.trusted else flat


def read_legacy(source: BoundedFile, reader: Reader) -> Any:
    """The rest of a file whose first pickle was the magic number."""
    reader.unpickle(source)  # the format's version
    if not reader.unpickle(source)["little_endian"]:
        raise ValueError("a big-endian machine wrote it")
    storages = _Storages(reader, source.size, lambda *_: None)  # the data follows the pickle
    data = reader.unpickle(source, storages)
    for key in reader.unpickle(source):
        flat, raw = storages.made.pop(key)
        if struct.unpack("<q", source.read(8)) != (flat.numel(),):
            raise ValueError("a storage has another size than it declares")
        source.readinto(raw)
    if storages.made:
        raise EOFError("the data of a storage is missing")
    return data


def read_zip(archive: zipfile.ZipFile, root: str, reader: Reader) -> Any:
    def fill(key: str, raw: np.ndarray) -> None:
        with archive.open(f"{root}/data/{key}") as stream:
            for start in range(0, len(raw), _CHUNK):
                raw.data[start : start + _CHUNK] = stream.read(_CHUNK)
            if stream.read(1):
                raise ValueError("a storage has another size than it declares")

    names = archive.namelist()
    if not any(member.CRC for member in archive.infolist()):  # torch can be told to write none
        for member in archive.infolist():
            del member.CRC
    if f"{root}/byteorder" in names and member_bytes(archive, f"{root}/byteorder") != b"little":
        raise ValueError("a big-endian machine wrote it")
    if any(name.startswith(f"{root}/code/") for name in names):
        reader.findings.code.append(Record("TorchScript", embedded=True))
    storages = _Storages(reader, sum(member.file_size for member in archive.infolist()), fill)
    data = member_bytes(archive, f"{root}/data.pkl")
    return reader.unpickle(BoundedFile(io.BytesIO(data)), storages)


def read_safetensors(source: BoundedFile, reader: Reader) -> dict[str, Tensor]:
    header = json.loads(source.read(*struct.unpack("<Q", source.read(8))))
    header.pop("__metadata__", None)
    found = {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        code, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        regular = re.sub("^[A-Z]+", lambda family: _FAMILIES.get(family[0], ""), code).lower()
        if (kind := tensors.dtype(_IRREGULAR.get(code, regular))) is None:
            if code in _IRREGULAR:
                raise tensors.lacking(_IRREGULAR[code])
            raise ValueError(f"torch has no type for its {code} tensors")
        if code == "F4":  # torch counts pairs
            shape[-1] //= 2
        flat, raw = tensors.empty_storage(kind, source.require(end - start))
        source.readinto(raw)
        found[name] = flat.reshape(shape)
    reader.findings.devices.add("cpu")
    return found
