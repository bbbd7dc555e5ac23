"""Takes the credentials out of a class or function that cloudpickle writes by value.

Such a pickle holds the class's attributes, and the function's globals, defaults and closure. RLlib
opens it without this package, so each credential becomes a call to the standard library that finds
it again: in its environment variable, or else in the script that loads the pickle.
"""

import os
import sys
import types
from typing import Any

from rllib_ckpt import credentials
from rllib_ckpt.state import bytecode

_LONGEST = 1000  # a longer container is data, and is not searched at every save


class _Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Any, *args: object) -> None:
        self.call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def withhold(code: Any, reduction: Any) -> None:
    """Changes the state in cloudpickle's `reduction` of `code`, which is a copy."""
    if not isinstance(reduction, tuple) or len(reduction) < 3:
        return
    attributes, slots = reduction[2]
    known = credentials.known()
    module = _Call(dict.get, _Call(getattr, sys, "modules"), code.__module__)
    if isinstance(code, type):
        owners = [code, _Call(getattr, module, code.__name__, None)]
        for name in attributes.keys() - set(getattr(code, "checkpoint_attributes", ())):
            attributes[name] = _without(attributes[name], name, known, owners)
        return
    for name, value in slots["__globals__"].items():
        slots["__globals__"][name] = _without(value, name, known, [module])
    for slot in ("__defaults__", "__kwdefaults__"):
        slots[slot] = _without(slots[slot], "", known, [])
    values = bytecode.closure_of(code)
    safe = {name: _without(value, name, known, []) for name, value in values.items()}
    # The other cells stay the same objects, since functions may share them.
    cells = {k: types.CellType(safe[k]) for k in values if safe[k] is not values[k]}
    if cells:
        slots["__closure__"] = tuple((bytecode.cells_of(code) | cells).values())


def _without(value: Any, name: str, known: credentials.Known, owners: list[object]) -> Any:
    """`owners` may have an attribute `name` in the loading process. The last that does counts."""

    def stand_in(text: Any) -> object:
        for secret, variable in known.items() if isinstance(text, str) else ():
            rest = text.split(secret)  # such as "Bearer "
            if variable and len(rest) > 1 and not credentials.is_secret("", "".join(rest), known):
                return _Call(str.join, _Call(os.getenv, variable, f"<secret ${variable}>"), rest)
        if text not in known and len(text) < credentials.SHORTEST_INSIDE:  # a game's secret word
            return text
        found: object = credentials.HIDDEN
        for owner in owners if text is value else ():
            found = _Call(getattr, owner, name, found)
        return found

    if isinstance(value, list | tuple | dict) and len(value) > _LONGEST:
        return value
    return credentials.replaced(value, name, known, stand_in)
