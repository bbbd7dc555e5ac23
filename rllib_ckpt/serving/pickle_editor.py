"""Pickles taken apart and put together again, with nothing imported or run in between.

`reading` turns a file into data and lets go of the rest. This keeps all, lambdas and classes
included, so that a few parts can be swapped. Only pickle's Python implementation has the seams.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any, ClassVar


class Name:
    """What the pickle would import."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name

    def __call__(self, *args: Any) -> "Call":
        return Call(pickle.REDUCE, self, args)


class Call:
    """What the pickle would make, and all that it would then do to it."""

    def __init__(self, opcode: bytes, *operands: Any) -> None:
        self.opcode, self.operands = opcode, operands
        self.steps: list[tuple[bytes, tuple]] = []

    def __call__(self, *args: Any) -> "Call":
        return Call(pickle.REDUCE, self, args)

    def append(self, item: Any) -> None:
        self.steps.append((pickle.APPEND, (item,)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.steps.append((pickle.SETITEM, (key, value)))

    def __setstate__(self, state: Any) -> None:
        self.steps.append((pickle.BUILD, (state,)))


def parse(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def unparse(parsed: Any, swap: Callable[[Any], Any]) -> bytes:
    """The pickle of `parsed`, with `swap(part)` in the place of each part."""
    _Pickler(file := io.BytesIO(), swap).dump(parsed)
    return file.getvalue()


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def find_class(self, module: str, name: str) -> Name:
        return Name(module, name)

    def _new(self) -> None:
        self.stack[-2:] = [Call(pickle.NEWOBJ, *self.stack[-2:])]

    def _new_with_keywords(self) -> None:
        self.stack[-3:] = [Call(pickle.NEWOBJ_EX, *self.stack[-3:])]

    def _pop(self) -> None:
        """A call whose result is dropped is how a function or class is given its state."""
        match dropped := self.stack.pop():
            case Call(operands=(Name(name=name), (Call() as target, _))) if "setstate" in name:
                target.steps.append((pickle.POP, (dropped,)))

    dispatch[pickle.NEWOBJ[0]] = _new
    dispatch[pickle.NEWOBJ_EX[0]] = _new_with_keywords
    dispatch[pickle.POP[0]] = _pop


class _Pickler(pickle._Pickler):
    def __init__(self: Any, file: io.BytesIO, swap: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol=5)
        self._swap = swap

    def save(self: Any, obj: Any, save_persistent_id: bool = True) -> None:
        obj = self._swap(obj)
        if id(obj) in self.memo or not isinstance(obj, Name | Call):
            super().save(obj)  # type: ignore[misc]
        elif isinstance(obj, Name):
            self._emit(pickle.STACK_GLOBAL, (obj.module, obj.name))
            self.memoize(obj)
        else:
            self._emit(obj.opcode, obj.operands)
            if id(obj) in self.memo:  # one of its own operands led back to it
                self.write(pickle.POP + self.get(self.memo[id(obj)][0]))
                return
            self.memoize(obj)
            for step in obj.steps:
                self._emit(*step)

    def _emit(self: Any, opcode: bytes, operands: tuple) -> None:
        for operand in operands:
            self.save(operand)
        self.write(opcode)
