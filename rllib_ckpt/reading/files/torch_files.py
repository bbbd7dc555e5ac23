"""Tensors from `torch.save`, old and new, and from safetensors. Imported only for such a file."""

import io
import json
import re
import struct
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files import arrays
from rllib_ckpt.reading.files.arrays import STORAGES, TORCH_DTYPE, count, set_attributes
from rllib_ckpt.reading.files.bounds import BoundedFile, Reader, member_bytes
from rllib_ckpt.reading.files.records import Record, short_name

_CHUNK = 2**20
# torch's names for safetensors' types, by the letters before the size, or else by the whole name.
_FAMILIES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_IRREGULAR = {"F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2"}


class _Storages:
    """Makes each storage of one file a flat CPU tensor, when the pickle first names it."""

    def __init__(self, reader: Reader, available: int, fill: Callable[[str, np.ndarray], None]):
        self.reader, self.available, self.fill = reader, available, fill
        self.made: dict[str, tuple[Tensor, np.ndarray]] = {}  # each with its bytes

    def __call__(self, cls: object, key: str, location: str, count: int, view: Any = None) -> Any:
        self.reader.findings.devices.add(f"{location:s}")
        if key not in self.made:
            kind = storage_dtype(short_name(cls))
            size = arrays.count(count) * kind.itemsize
            self.available -= size
            if self.available < 0:
                raise EOFError(f"a storage declares a size of {size:,} bytes that it does not have")
            self.made[key] = empty_storage(kind, size)
            self.fill(key, self.made[key][1])
        flat = self.made[key][0]
        if view is not None:
            flat = flat[view[1] : view[1] + view[2]].as_strided((view[2],), (1,))
        return as_storage(flat, cls) if self.reader.trusted else flat


def read_legacy(source: BoundedFile, reader: Reader) -> Any:
    """Reads the rest of a file whose first pickle was the magic number."""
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
        if (kind := dtype(_IRREGULAR.get(code, regular))) is None:
            if code in _IRREGULAR:
                raise lacking(_IRREGULAR[code])
            raise ValueError(f"torch has no type for its {code} tensors")
        if code == "F4":  # torch counts pairs
            shape[-1] //= 2
        flat, raw = empty_storage(kind, source.require(end - start))
        source.readinto(raw)
        found[name] = flat.reshape(shape)
    reader.findings.devices.add("cpu")
    return found


def dtype(name: str) -> torch.dtype | None:
    # Not getattr, with which torch imports submodules on demand.
    found = vars(torch).get(name.removeprefix("torch."))
    return found if isinstance(found, torch.dtype) else None


def lacking(name: str) -> CheckpointError:
    """Returns the error for a dtype that a later torch has added. The file is not damaged."""
    return CheckpointError(
        f"The file holds {name} tensors. Reading it needs a newer torch than {torch.__version__}."
    )


def storage_dtype(kind: str) -> torch.dtype:
    return getattr(torch, STORAGES[kind.removesuffix("Storage")])


def empty_storage(kind: torch.dtype, size: int) -> tuple[Tensor, np.ndarray]:
    """Returns a flat tensor of `size` bytes, and a buffer to fill it."""
    raw = np.empty(size, np.uint8)
    return torch.from_numpy(raw).view(kind) if size else torch.empty(0, dtype=kind), raw


def listed_storage(kind: str, numbers: Any = ()) -> Tensor:
    if not all(isinstance(number, int | float) for number in numbers):
        raise ValueError("a storage holds something other than numbers")
    return torch.tensor(numbers, dtype=storage_dtype(kind))


def as_storage(flat: Tensor, cls: object = None) -> torch.storage.TypedStorage:
    """Returns what torch's own rebuilding functions take."""
    start = flat.storage_offset() * flat.element_size()
    raw = flat.untyped_storage()[start:] if start else flat.untyped_storage()
    kind = getattr(cls, "_dtype", flat.dtype)
    return torch.storage.TypedStorage(wrap_storage=raw, dtype=kind, _internal=True)


def device_tensor(data: object, kind: object, device: str, requires_grad: bool) -> Tensor:
    """Returns a tensor from a device without storages, such as XLA or an early MPS, on the CPU."""
    result = torch.from_numpy(data) if isinstance(data, np.ndarray) else _real(data)
    if not isinstance(kind, torch.dtype):
        raise ValueError("a tensor has no type")
    return result.detach().to(kind).requires_grad_(bool(requires_grad))


def _real(value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise ValueError("a tensor has no data")
    return value


def _tensor(
    storage: object,
    offset: int,
    shape: tuple,
    stride: tuple,
    requires_grad: bool = False,
    hooks: object = None,
    metadata: dict[str, bool] | None = None,
) -> Tensor:
    last = count(offset) + sum(
        (count(n) - 1) * count(s) for n, s in zip(shape, stride, strict=True)
    )
    if count(shape) and last >= _real(storage).numel():
        raise ValueError(f"a tensor declares a size of {count(shape):,} beyond its storage")
    result = _real(storage).as_strided(shape, stride, offset).detach()
    if metadata and metadata.get("conj"):
        result = result.conj()
    if metadata and metadata.get("neg"):
        result = result._neg_view()
    return result.requires_grad_(bool(requires_grad))


def _typed_tensor(storage: object, *args: Any) -> Tensor:
    """Returns a tensor of a dtype that has no storage class."""
    offset, shape, stride, requires_grad, hooks, kind, *metadata = args
    if isinstance(kind, Record) and TORCH_DTYPE.fullmatch(kind.name):
        raise lacking(kind.name.removeprefix("torch."))
    flat = _real(storage)
    typed = flat.view(kind) if flat.numel() else flat.to(kind)
    return _tensor(typed, offset, shape, stride, requires_grad, hooks, *metadata)


def _parameter(data: object, trains: bool = True, hooks: object = None, state: Any = None) -> Any:
    if isinstance(data, Record):  # sparse or quantized
        return data
    return set_attributes(torch.nn.Parameter(_real(data), bool(trains)), state)


def _device(*args: Any) -> torch.device | Record:
    try:
        return torch.device(*args)
    except RuntimeError:  # the backend of a plugin
        return Record("torch.device", args)


# The part of the allow-list that needs torch.
CALLS: dict[str, Callable[..., Any]] = {
    "torch.Size": lambda sizes: torch.Size(tuple(sizes)),
    "torch.device": _device,
    "torch.nn.parameter.Parameter": _parameter,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
}
