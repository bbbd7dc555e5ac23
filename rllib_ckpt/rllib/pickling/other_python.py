"""Functions that another version of Python pickled by value, such as lambdas.

Their bytecode would crash this interpreter, so each is loaded as a `ForeignFunction`. Most are
never called, since a restore uses the live config and not the saved one.
"""

import contextlib
import io
from typing import Any, TypeVar

from ray import cloudpickle

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files import records
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.bytecode import ForeignFunction

T = TypeVar("T")


def guarded(found: Any, module: str, name: str) -> Any:
    """Returns what an unpickler is to use for a helper of cloudpickle's that it has looked up."""
    job = records.pickler_helper(f"{module}.{name}")

    def builtin_type(kind: str) -> Any:
        return bytecode.rebuilt if kind == "CodeType" else found(kind)

    def make_function(code: object, *args: object) -> Any:
        return code if isinstance(code, ForeignFunction) else found(code, *args)

    def fill_function(function: object, state: tuple[dict, dict]) -> None:
        if not isinstance(function, ForeignFunction):
            return found(function, state)
        function.name = f"{state[1]['__module__']}.{state[1]['__qualname__']}"
        for variable, cell in zip(function.variables, state[1]["__closure__"] or (), strict=False):
            with contextlib.suppress(ValueError):  # an empty cell
                function.variables[variable] = cell.cell_contents

    helpers = {
        "_builtin_type": builtin_type,
        "_make_function": make_function,
        "_function_setstate": fill_function,
    }
    return helpers.get(job or "", found)


def found_in(value: object) -> ForeignFunction | None:
    """Returns the first such function, be it in a closure or a method of a class in `value`."""
    found = instances_in(value, ForeignFunction) if bytecode.alive else []
    return found[0] if found else None


def refuse(value: object, holder: str, advice: str) -> None:
    if function := found_in(value):
        raise CheckpointError(f"{holder} holds {function}, so it cannot run here. {advice}")


def instances_in(value: object, cls: type[T]) -> list[T]:
    """Returns the instances of `cls` that a pickle of `value` would hold."""
    found = []

    class Search(cloudpickle.Pickler):
        def persistent_id(self, obj: Any) -> str | None:
            if type(obj) is cls:
                found.append(obj)
            is_array = hasattr(type(obj), "__array__")
            return "skipped" if type(obj) is cls or is_array else None

    with contextlib.suppress(Exception):  # a live value need not pickle. One from a file does.
        Search(io.BytesIO()).dump(value)
    return found
