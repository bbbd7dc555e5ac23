"""An unpickler that imports and calls nothing that the file names.

It builds on Python's own pure implementation, since only there can single instructions be
replaced: the C one hands a file's state straight to `numpy.dtype.__setstate__`, and allocates
whatever size the file declares. Arrays are read in one piece either way, so it is no slower on a
checkpoint that is mostly weights.
"""

import collections
import functools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_ckpt import moved
from rllib_ckpt.reading.files import arrays, records
from rllib_ckpt.reading.files.bounds import BYTES_PER_VALUE, BoundedFile, Reader, check_key
from rllib_ckpt.reading.files.records import Record, fields_of, name_of

_RECONSTRUCT = "numpy._core.multiarray._reconstruct"
JOBLIB_ARRAY = ".numpy_pickle.NumpyArrayWrapper"
_LARGE = 2**16

_RENAMED = {
    "__builtin__.": "builtins.",
    "copy_reg.": "copyreg.",
    "numpy.core.": "numpy._core.",
}
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (int, float, list, dict, set, str)}


class _Dispatch(dict):
    def __missing__(self, code: int) -> Any:
        raise pickle.UnpicklingError(f"byte {code:#04x} is no pickle instruction")


def _sized(width: int, convert: Callable[[bytes], Any]) -> Callable[["Unpickler"], None]:
    return lambda self: self.stack.append(convert(self.source.read(self._length(width))))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


class Unpickler(pickle._Unpickler):
    """Rebuilds what `CALLS` lists, and makes a `Record` of everything else."""

    stack: list[Any]
    memo: dict[int, Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self, source: BoundedFile, reader: Reader, storage: Callable | None = None
    ) -> None:
        super().__init__(source, encoding="latin1")  # as numpy needs for Python 2's files
        self.source, self.reader, self.storage = source, reader, storage
        self.findings, self.budget = reader.findings, reader.budget
        self._memo_size_at: dict[int, int] = {}

    def load(self) -> Any:
        """Runs Python's own loop, less its buffering of frames, which the file does faster."""
        self.read, self.readline = self.source.file.read, self.source.readline
        self.stack, self.metastack, self.proto = [], [], 0  # type: ignore[var-annotated]
        self.append = self.stack.append
        read, dispatch = self.read, self.dispatch
        while (code := read(1)) != pickle.STOP:
            if not code:
                raise EOFError("it ends too early")
            dispatch[code[0]](self)
        return self.stack.pop()

    def find_class(self, module: str, name: str) -> Any:
        full = f"{moved.today(module):s}.{name:s}"
        self.findings.imports.add(full)
        if arrays.TORCH_DTYPE.fullmatch(full):
            from rllib_ckpt.reading.files import torch_files

            return torch_files.dtype(full) or Record(full)
        return Record(full)

    def get_extension(self, code: int) -> None:
        self.stack.append(Record(f"copyreg.extension_{code}"))

    def persistent_load(self, pid: Any) -> Any:
        kind = pid[0] if isinstance(pid, tuple) else None
        if kind == "storage" and self.storage:
            return self.storage(*pid[1:])
        if kind == "module" and self.storage:  # torch before 1.6 kept each class's source
            if pid[3]:
                source = Record(f"source of {name_of(pid[1])}", None, {"source": pid[3]}, True)
                self.findings.code.append(source)
            return pid[1]
        return Record("persistent_id", (pid,))

    def call(self, function: Any, args: tuple) -> Any:
        """Returns the result of `function(*args)`, or what stands for it."""
        name = canonical(name_of(function))
        # One long argument can be used any number of times.
        self.budget.spend(sum(map(_cost, args)), "its data")
        if name.startswith("torch.") and (made := self._torch_call(name, args)) is not None:
            return made
        if name == "torch.storage._load_from_bytes":
            return self.reader.parse(args[0])
        if name in CALLS and not (name.startswith("numpy.") and _has_record(args)):
            return CALLS[name](*args)
        if (job := records.pickler_helper(name)) and (
            made := records.embedded_by(job, args, self.findings)
        ):
            return made
        if name == "numpy.ndarray" and len(args) == 6 and not _has_record(args):
            return arrays.constructed(*args)
        if name == "numpy.ndarray" and len(args) == 5 and not _has_record(args):
            self.budget.spend(arrays.count(args[0]) * args[1].itemsize, "its arrays")
            return arrays.viewed(*args)
        if name in (_RECONSTRUCT, "numpy.ndarray") and args:
            self.budget.spend(arrays.count(args[name == _RECONSTRUCT]), "its arrays")
        return self.new(function, args, {})

    def _torch_call(self, name: str, args: tuple) -> Any:
        """Makes a call into torch, or returns None for a name that is not on the allow-list."""
        from rllib_ckpt.reading.files import torch_files

        if listed := arrays.LISTED_STORAGE.fullmatch(name):
            self.findings.devices.add("cuda" if listed["cuda"] else "cpu")
            flat = torch_files.listed_storage(listed["kind"], *args)
            return torch_files.as_storage(flat) if self.reader.trusted else flat
        if name in DEVICE_TENSORS:
            self.findings.devices.add(f"{args[2]:s}")
            return torch_files.device_tensor(*args)
        if name == "torch._tensor._rebuild_from_type_v2":
            inner = self.call(args[0], args[2])
            if name_of(args[1]) == "torch.Tensor" and not isinstance(inner, Record):
                return arrays.set_attributes(inner, args[3])
            return Record(name_of(args[1]), (inner,), {"__state__": args[3]})
        result = torch_files.CALLS[name](*args) if name in torch_files.CALLS else None
        if result is not None and name.startswith("torch._utils._rebuild_tensor"):
            self.budget.spend(result.numel() * result.element_size(), "its arrays")
        return result

    def new(self, cls: Any, args: tuple, kwargs: dict) -> Any:
        """Returns the result of `cls.__new__(cls, *args, **kwargs)`, or what stands for it."""
        record = instance(cls, args)
        if kwargs:
            record.fields["__kwargs__"] = kwargs
        if record.name.startswith("numpy."):
            self._memo_size_at[id(record)] = len(self.memo)
        return record

    def build(self, target: Any, state: Any) -> Any:
        """Returns `target` with `state` set, or the array or dtype that takes its place."""
        if not isinstance(target, Record):
            if not isinstance(target, dict) and not name_of(target).startswith("torch."):
                raise pickle.UnpicklingError("it sets the state of plain data")
            return arrays.set_attributes(target, state) if hasattr(target, "__dict__") else target
        name = canonical(target.name)
        if target.is_reference:
            raise pickle.UnpicklingError(f"it sets the state of the name {name}")
        if name == "numpy.dtype" and target.args:
            kind = arrays.dtype(target.args[0], state)
            if kind is not None:
                return kind
        if name == _RECONSTRUCT and len(state) in (4, 5) and isinstance(state[-3], np.dtype):
            self.budget.spend(arrays.count(state[-4]) * max(state[-3].itemsize, 1), "its arrays")
            return arrays.array(*state[-4:])
        if name.endswith(JOBLIB_ARRAY):
            return self._joblib_array(fields_of(state))
        pair = isinstance(state, tuple) and len(state) == 2
        parts = state if pair else (state,)  # with `__slots__`, attributes come as two dicts
        if all(isinstance(part, dict | None) for part in parts):
            for part in parts:
                target.fields.update(part or {})
        else:
            target.fields["__state__"] = state
        return target

    def _joblib_array(self, header: dict) -> Any:
        """Reads an array, whose bytes joblib puts right after the instruction for its wrapper."""
        if header["dtype"].hasobject:
            return self.reader.unpickle(self.source)
        if header.get("numpy_array_alignment_bytes") is not None:
            self.source.read(self.source.read(1)[0])
        size = arrays.count(header["shape"]) * header["dtype"].itemsize
        data = self._read_raw(size)
        return arrays.from_buffer(data, header["dtype"], header["shape"], header["order"])

    def _read_raw(self, size: int) -> np.ndarray:
        data = np.empty(self.source.require(size), np.uint8).view(arrays.RawBytes)
        self.source.readinto(data)
        return data

    # The instructions that would otherwise call into an object of the file's choice.

    def _instantiate(self, cls: Any, args: list) -> None:
        self.stack.append(self.call(cls, tuple(args)))

    def _reduce(self) -> None:
        args = _tuple(self.stack.pop())
        self.stack[-1] = self.call(self.stack[-1], args)

    def _newobj(self) -> None:
        args = _tuple(self.stack.pop())
        self.stack[-1] = self.new(self.stack[-1], args, {})

    def _newobj_ex(self) -> None:
        kwargs, args = self.stack.pop(), _tuple(self.stack.pop())
        self.stack[-1] = self.new(self.stack[-1], args, kwargs)

    def _build(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        self.stack[-1] = self.build(target, state)
        if self.stack[-1] is not target:
            # Picklers number an object just after making it: from 0, or from 1 in Python 2.
            size = self._memo_size_at.pop(id(target), -2)
            for key in (size, size + 1):
                if self.memo.get(key) is target:
                    self.memo[key] = self.stack[-1]

    def contents(self, kind: type) -> Any:
        """Returns what takes the items that are added to the top of the stack."""
        target = self.stack[-1]
        if isinstance(target, Record) and not target.is_reference:
            target.items = kind() if target.items is None else target.items
            target = target.items
        if not isinstance(target, (list, collections.deque) if kind is list else kind):
            raise pickle.UnpicklingError(f"it adds items to something that is no {kind.__name__}")
        return target

    def _append(self) -> None:
        item = self.stack.pop()
        self.contents(list).append(item)

    def _appends(self) -> None:
        items = self.pop_mark()
        self.contents(list).extend(items)

    def _set_items(self, items: list) -> None:
        target = self.contents(dict)
        for key, value in zip(items[::2], items[1::2], strict=True):
            if type(key) is not str:
                check_key(key)
            target[key] = value

    def _setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set_items([key, value])

    def _dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._set_items(items)

    def _additems(self) -> None:
        items = set(_keys(self.pop_mark()))
        self.contents(set).update(items)

    def _frozenset(self) -> None:
        items = self.pop_mark()
        self.stack.append(frozenset(_keys(items)))

    def _length(self, width: int) -> int:
        return self.source.require(int.from_bytes(self.source.read(width), "little"))

    def _bytearray8(self) -> None:
        size = self._length(8)
        if size < _LARGE or self.reader.trusted:
            self.stack.append(data := bytearray(size))
            self.source.readinto(data)
        else:
            self.stack.append(self._read_raw(size))

    dispatch = _Dispatch(pickle._Unpickler.dispatch)  # type: ignore[assignment]
    dispatch.update(
        {
            pickle.REDUCE[0]: _reduce,
            pickle.NEWOBJ[0]: _newobj,
            pickle.NEWOBJ_EX[0]: _newobj_ex,
            pickle.BUILD[0]: _build,
            pickle.APPEND[0]: _append,
            pickle.APPENDS[0]: _appends,
            pickle.SETITEM[0]: _setitem,
            pickle.SETITEMS[0]: lambda self: self._set_items(self.pop_mark()),
            pickle.DICT[0]: _dict,
            pickle.ADDITEMS[0]: _additems,
            pickle.FROZENSET[0]: _frozenset,
            # And those that would allocate whatever length the file declares.
            pickle.BYTEARRAY8[0]: _bytearray8,
            pickle.FRAME[0]: lambda self: self._length(8),
            pickle.BINBYTES[0]: _sized(4, bytes),
            pickle.BINBYTES8[0]: _sized(8, bytes),
            pickle.BINUNICODE[0]: _sized(4, _text),
            pickle.BINUNICODE8[0]: _sized(8, _text),
            pickle.BINSTRING[0]: _sized(4, lambda data: data.decode("latin1")),
            pickle.LONG4[0]: _sized(4, lambda data: int.from_bytes(data, "little", signed=True)),
        }
    )


def _tuple(args: object) -> tuple:
    if not isinstance(args, tuple):
        raise pickle.UnpicklingError("a call's arguments are no tuple")
    return args


def _has_record(args: tuple) -> bool:
    return any(isinstance(arg, Record) for arg in args)


def _cost(arg: Any) -> int:
    if isinstance(arg, str | bytes | bytearray | arrays.RawBytes):
        return len(arg)
    is_container = isinstance(arg, list | tuple | dict | set | frozenset)
    return BYTES_PER_VALUE * len(arg) if is_container else 0


@functools.lru_cache(maxsize=1024)
def canonical(name: str) -> str:
    """Returns today's spelling of a name that Python 2 or numpy 1 spelt otherwise."""
    for old, new in _RENAMED.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _sequence(items: Any = ()) -> Any:
    if not isinstance(items, list | tuple | set | frozenset):
        raise ValueError("a container is made from something that is none")
    return items


def _keys(items: Any = ()) -> Any:
    for item in _sequence(items):
        check_key(item)
    return items


def _pairs(pairs: Any = ()) -> Any:
    if not isinstance(pairs, dict):
        _keys([_sequence(pair)[0] for pair in _sequence(pairs)])
    return pairs


def _bytes(data: Any = b"", encoding: Any = "latin1") -> bytes:
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        return data.encode("latin1")
    if not isinstance(data, bytes | list):
        raise ValueError("bytes are declared by size or in an unknown encoding")
    return bytes(data)


def _defaultdict(factory: object = None) -> collections.defaultdict:
    return collections.defaultdict(_FACTORIES.get(canonical(name_of(factory))))


def instance(cls: object, args: tuple) -> Record:
    """Returns the record of calling `cls`."""
    if not isinstance(cls, Record | type):
        raise ValueError("it calls something that is neither a class nor a function")
    is_reference = isinstance(cls, type) or cls.is_reference
    return Record(name_of(cls), args, None if is_reference else {"__class__": cls})


def _reconstructor(cls: Any, base: Any, contents: Any) -> Record:
    return instance(cls, () if contents is None else (contents,))


# The allow-list: for each name that a file may call, a function of ours that does the same.
CALLS: dict[str, Callable[..., Any]] = {
    "builtins.set": lambda *args: set(_keys(*args)),
    "builtins.frozenset": lambda *args: frozenset(_keys(*args)),
    "builtins.list": lambda *args: list(_sequence(*args)),
    "builtins.tuple": lambda *args: tuple(_sequence(*args)),
    "builtins.dict": lambda *args: dict(_pairs(*args)),
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *args: bytearray(_bytes(*args)),
    "builtins.complex": complex,
    "builtins.slice": slice,
    "builtins.range": range,
    "builtins.xrange": range,
    "_codecs.encode": _bytes,
    "collections.OrderedDict": lambda *args: collections.OrderedDict(_pairs(*args)),
    "collections.Counter": lambda *args: collections.Counter(dict(_pairs(*args))),
    "collections.defaultdict": _defaultdict,
    "collections.deque": lambda items=(), size=None: collections.deque(_sequence(items), size),
    "copyreg._reconstructor": _reconstructor,
    "copyreg.__newobj__": lambda cls, *args: instance(cls, args),
    "numpy._core.multiarray.scalar": arrays.scalar,
    "numpy._core.numeric._frombuffer": arrays.from_buffer,
}
# These three take `(data, dtype, device, requires_grad)`.
DEVICE_TENSORS = {
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
}
