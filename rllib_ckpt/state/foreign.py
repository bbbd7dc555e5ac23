"""What stands for a function that another version of Python pickled as its own bytecode."""

import re
import types
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

from rllib_ckpt.errors import CheckpointError

# Later versions compile `"%s" % x` as an f-string, and 3.10 lists the names of inner functions.
_NO_WORD = re.compile(r"%[-#0 +.\d]*[sra]|.*<(locals|lambda|\w+comp|genexpr)>.*")


class ForeignFunction:
    """Checkpoints may refer to this class by name."""

    def __init__(self, name: str, variables: dict[str, Any], words: Iterable[str] = ()) -> None:
        self.name, self.variables = name, variables  # of its closure
        self.words = set(words)  # as `words_in` gives them
        alive.add(self)

    def __reduce__(self) -> tuple[object, ...]:
        return ForeignFunction, (self.name, {}, sorted(self.words)), {"variables": self.variables}

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise CheckpointError(f"The checkpoint holds {self}.")

    def __str__(self) -> str:
        return f"the function {self.name}, which another version of Python pickled"


# While it is empty, nothing has to be searched for one.
alive: weakref.WeakSet[ForeignFunction] = weakref.WeakSet()


def words_in(constants: Iterable[object], names: Iterable[str] = ()) -> set[str]:
    """The names, numbers and words of a function's code, which each Python compiles alike."""
    words = set(names)
    for constant in constants:
        # Inner code counts too, since Python 3.12 merges a comprehension's into its function's.
        if isinstance(constant, types.CodeType):
            words |= words_in(constant.co_consts, constant.co_names)
        elif isinstance(constant, ForeignFunction):
            words |= constant.words
        elif isinstance(constant, tuple | frozenset):
            words |= words_in(constant)
        elif isinstance(constant, str):
            words.update(re.findall(r"\w+", _NO_WORD.sub(" ", constant)))
        elif type(constant) in (int, float):
            words.add(repr(constant))
    return words
