"""The one reader of bytecode: what code mentions, whether it is the same and runs here."""

import dis
import functools
import itertools
import opcode
import re
import sys
import types
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

from rllib_ckpt.errors import CheckpointError

Code = types.FunctionType | types.CodeType

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# Later versions compile `"%s" % x` as an f-string, and 3.10 lists the names of inner functions.
_NO_WORD = re.compile(r"%[-#0 +.\d]*[sra]|.*<(locals|lambda|\w+comp|genexpr)>.*")
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_EMPTY = types.CellType()


class ForeignFunction:
    """Stands for a function that another version of Python pickled. Checkpoints may name it."""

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


# What code mentions


def codes_in(*functions: Any) -> list[types.CodeType]:
    """Returns their code objects, and then the inner ones. Any other callable has none."""
    found = [getattr(each, "__code__", each) for each in functions]
    codes = [each for each in found if isinstance(each, types.CodeType)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return codes


def names_in(*functions: Any) -> set[str]:
    """Returns the globals and attributes that they name, in their inner code too."""
    return {name for code in codes_in(*functions) for name in code.co_names}


def strings_in(*functions: Any) -> set[str]:
    """Returns their string constants, in their inner code too."""
    constants = (each for code in codes_in(*functions) for each in code.co_consts)
    return {each for each in constants if isinstance(each, str)}


def operands_of(function: types.FunctionType) -> list[object]:
    """Returns what its own instructions work on. An argument that it never uses is missing."""
    return [step.argval for step in dis.get_instructions(function)]


@functools.lru_cache(maxsize=4096)
def globals_read(code: types.CodeType) -> frozenset[str]:
    return frozenset(s.argval for s in dis.get_instructions(code) if s.opname == "LOAD_GLOBAL")


def assigns(functions: Iterable[Code], attribute: str) -> bool:
    """Tells whether one of them assigns to that attribute of any object."""
    return any(
        step.opname == "STORE_ATTR" and step.argval == attribute
        for code in codes_in(*functions)
        if attribute in code.co_names
        for step in dis.get_instructions(code)
    )


def calls_without_arguments(functions: Iterable[Code], names: Collection[str]) -> bool:
    """Tells whether one of them calls a function of one of those names, and passes it nothing."""
    for code in codes_in(*functions):
        steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
        for load, following in itertools.pairwise(steps):
            is_called = "CALL" in following.opname and following.arg == 0
            if load.opname in _LOADS and load.argval in names and is_called:
                return True
    return False


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """Returns the variables of its closure that have a value, by name and in their order."""
    cells = cells_of(function).items() if function.__closure__ else ()
    return {name: cell.cell_contents for name, cell in cells if cell != _EMPTY}


# Whether two pieces of code are the same


def words_of(function: object) -> set[str] | None:
    """Returns the names, numbers and words in a function, which each Python compiles alike.

    It may be a `ForeignFunction`. For what is no function, the answer is None.
    """
    if isinstance(function, ForeignFunction):
        return function.words
    code = getattr(function, "__code__", None)
    return None if code is None else words_in([code])


def words_in(constants: Iterable[object], names: Iterable[str] = ()) -> set[str]:
    """Returns what `words_of` does, from the parts of a code object."""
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


def parts_of(code: Code) -> tuple[bytes, tuple[object, ...], tuple[str, ...]]:
    """Returns its own instructions, constants and names. Checkpoints store digests of these."""
    code = code if isinstance(code, types.CodeType) else code.__code__
    return code.co_code, code.co_consts, code.co_names


def fingerprint(code: types.CodeType) -> tuple:
    """Returns a value that is equal for code that does the same, wherever its file lay."""
    values = (fingerprint(c) if isinstance(c, types.CodeType) else repr(c) for c in code.co_consts)
    handlers = getattr(code, "co_exceptiontable", b"")
    return code.co_code, handlers, code.co_names, code.co_varnames, code.co_freevars, *values


# Whether pickled code is this Python's. Files do not say which Python wrote them, and running the
# bytecode of another crashes the interpreter. `code_args` are the arguments of `types.CodeType`.

# Python 3.11 has conditional jumps under these numbers, and 3.12 instructions that pop nothing.
_RENUMBERED = range(173, 177)
_NO_NEXT = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_NO_NEXT |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


def runs_here(code_args: tuple) -> bool:
    """Tells whether the instructions, and the name of the source file, are this Python's."""
    if not is_this_pythons(code_args):
        return False
    written_by = re.search(r"/python3\.(\d+)/", str(code_args[10]))
    return not written_by or int(written_by[1]) == sys.version_info.minor


def rebuilt(*code_args: Any) -> types.CodeType | ForeignFunction:
    """Makes the code object, or what stands for its function if it is another Python's."""
    if is_this_pythons(code_args):
        return types.CodeType(*code_args)
    words = words_in(constants=code_args[7], names=code_args[8])
    return ForeignFunction(code_args[11], dict.fromkeys(code_args[-2]), words)


def is_this_pythons(code_args: tuple) -> bool:
    """Tells it by the instructions alone, so it holds for all that this Python has compiled."""
    is_310 = sys.version_info < (3, 11)
    if len(code_args) != (16 if is_310 else 18) or not isinstance(code := code_args[6], bytes):
        return False
    if is_310:  # which lists the length of each line's code. 3.8 and 3.9 list where each starts.
        return isinstance(lines := code_args[13], bytes) and sum(lines[::2]) == len(code)
    return _has_our_instructions(code)


@functools.lru_cache(4096)  # a check loads the same functions again and again
def _has_our_instructions(code: bytes) -> bool:
    """Decodes it. From 3.11 on, each release has its own numbers and sizes of caches."""
    caches: Any = opcode._inline_cache_entries  # type: ignore[attr-defined]
    instructions, start, extension = [], 0, 0
    while start + 1 < len(code):
        number, argument = code[start], extension + code[start + 1]
        name = dis.opname[number]
        size = 2 * (caches.get(name, 0) if isinstance(caches, dict) else caches[number])
        end = start + 2 + size
        if name[0] == "<" or name == "CACHE" or code[start + 2 : end] != bytes(size):
            return False
        instructions.append((start, end, number, argument if number >= dis.HAVE_ARGUMENT else None))
        start, extension = end, argument << 8 if name == "EXTENDED_ARG" else 0
    numbers = {number for _, _, number, _ in instructions}
    if dis.opmap["RESUME"] not in numbers:
        return False
    return numbers.isdisjoint(_RENUMBERED) or _returns_with_an_empty_stack(instructions)


def _returns_with_an_empty_stack(instructions: list[tuple[int, int, int, int | None]]) -> bool:
    """Follows every way through the code, except those by its exception handlers."""
    depths = {0: 0}  # by the start of an instruction
    for start, end, number, argument in instructions:
        if start not in depths:
            continue
        name = dis.opname[number]
        if number in dis.hasjrel and "BACKWARD" not in name and argument is not None:
            jumped = depths[start] + dis.stack_effect(number, argument, jump=True)
            depths[end + 2 * argument] = jumped
        depth = depths[start] + dis.stack_effect(number, argument, jump=False)
        if name == "RETURN_GENERATOR":
            depth = 1  # the value that starts it, which these releases do not count
        if depth < 0 or (name == "RETURN_VALUE" and depth > 0):
            return False
        if name not in _NO_NEXT:
            depths[end] = depth
    return True
