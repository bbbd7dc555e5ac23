"""What stands for a function that another version of Python pickled as its own bytecode."""

import weakref
from typing import Any, NoReturn

from rllib_ckpt.errors import CheckpointError


class ForeignFunction:
    """Checkpoints may refer to this class by name."""

    def __init__(self, name: str, variables: dict[str, Any]) -> None:
        self.name, self.variables = name, variables  # of its closure
        alive.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        return ForeignFunction, (self.name, {}), {"variables": self.variables}

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise CheckpointError(f"The checkpoint holds {self}.")

    def __str__(self) -> str:
        return f"the function {self.name}, which another version of Python pickled"


# While it is empty, nothing has to be searched for one.
alive: weakref.WeakSet[ForeignFunction] = weakref.WeakSet()
