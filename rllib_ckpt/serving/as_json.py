"""Arrays, containers and spaces as strict JSON, and back with their types. It holds no code."""

import base64
import math
from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ckpt.state.origins import is_a

# By class, the arguments that make a space.
_SPACES = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start", "dtype"),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
    "Tuple": ("spaces",),
}
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "dict": dict, "OrderedDict": OrderedDict}


def encode(value: Any, packs: bool = False) -> Any:
    """Returns what `json.dumps` takes, or raises a TypeError. A dict is a list of its pairs.

    With `packs`, an array is its bytes in base64, which is many times as quick as its numbers.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        if packs:
            data = base64.b64encode(value.tobytes()).decode()
            return {"dtype": value.dtype.str, "shape": list(value.shape), "base64": data}
        flat = [x if math.isfinite(x) else str(x) for x in value.ravel().tolist()]
        return {"dtype": value.dtype.name, "shape": list(value.shape), "values": flat}
    if isinstance(value, float) and not math.isfinite(value):
        return encode(np.float64(value))
    if type(value) in (str, int, float, bool, type(None)):
        return value
    if type(value) is list:
        return [encode(item, packs) for item in value]
    if type(value) in _CONTAINERS.values():
        items = map(list, value.items()) if isinstance(value, dict) else value
        return {type(value).__name__: [encode(item, packs) for item in items]}
    if is_a(value, "Simplex"):  # which only RLlib has
        return encode(spaces.Box(0, 1, value.shape, value.dtype))
    for name, arguments in _SPACES.items():
        if isinstance(value, getattr(spaces, name)):
            return {"space": name, **{key: encode(_argument(value, key)) for key in arguments}}
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(decode, data))
    if not isinstance(data, dict):
        return data
    if "space" in data:
        arguments = {key: decode(data[key]) for key in _SPACES[data["space"]]}
        return getattr(spaces, data["space"])(**arguments)
    if "base64" in data:
        flat = np.frombuffer(bytearray(base64.b64decode(data["base64"])), data["dtype"])
        return flat.reshape(data["shape"])[()]
    if "values" in data:
        return np.array(data["values"], data["dtype"]).reshape(data["shape"])[()]
    [(kind, items)] = data.items()
    return _CONTAINERS[kind](decode(items))


def _argument(space: spaces.Space, name: str) -> Any:
    value = getattr(space, name)
    if name in ("low", "high") and len(np.unique(value)) == 1:  # as for every pixel of an image
        return value.flat[0].item() + 0  # and a Box takes no bool
    if isinstance(value, dict):  # Gymnasium would sort a plain one
        return OrderedDict(value)
    return value.name if name == "dtype" else value
