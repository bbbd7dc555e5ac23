"""Whether the arguments of a pickled code object are those of this Python's bytecode.

Files do not say which Python wrote them, and running the bytecode of another crashes the
interpreter.
"""

import dis
import functools
import opcode
import re
import sys
from typing import Any, NamedTuple

# Python 3.11 has conditional jumps under these numbers, and 3.12 instructions that pop nothing.
_RENUMBERED = range(173, 177)
_NO_NEXT = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_NO_NEXT |= {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}


class _Instruction(NamedTuple):
    start: int
    end: int
    number: int
    argument: int | None


def runs_here(code_args: tuple) -> bool:
    """By the instructions, and by the name of the source file."""
    if not is_ours(code_args):
        return False
    written_by = re.search(r"/python3\.(\d+)/", str(code_args[10]))
    return not written_by or int(written_by[1]) == sys.version_info.minor


def is_ours(code_args: tuple) -> bool:
    """By the instructions alone, so it holds for all code that this Python has compiled."""
    is_310 = sys.version_info < (3, 11)
    if len(code_args) != (16 if is_310 else 18) or not isinstance(code := code_args[6], bytes):
        return False
    return _spans(code_args[13], code) if is_310 else _has_our_instructions(code)


def _spans(line_table: object, code: bytes) -> bool:
    """Python 3.10 lists the length of each line's code. 3.8 and 3.9 list where each starts."""
    return isinstance(line_table, bytes) and sum(line_table[::2]) == len(code)


@functools.lru_cache(4096)  # a check loads the same functions again and again
def _has_our_instructions(code: bytes) -> bool:
    """From 3.11 on, each release numbers its instructions and sizes their caches differently."""
    instructions = _decoded(code)
    if instructions is None:
        return False
    numbers = {each.number for each in instructions}
    if dis.opmap["RESUME"] not in numbers:
        return False
    return numbers.isdisjoint(_RENUMBERED) or _returns_with_an_empty_stack(instructions)


def _decoded(code: bytes) -> list[_Instruction] | None:
    caches: Any = opcode._inline_cache_entries  # type: ignore[attr-defined]
    instructions, start, extension = [], 0, 0
    while start + 1 < len(code):
        number, argument = code[start], extension + code[start + 1]
        name = dis.opname[number]
        size = 2 * (caches.get(name, 0) if isinstance(caches, dict) else caches[number])
        end = start + 2 + size
        if name[0] == "<" or name == "CACHE" or code[start + 2 : end] != bytes(size):
            return None
        has_argument = number >= dis.HAVE_ARGUMENT
        instructions.append(_Instruction(start, end, number, argument if has_argument else None))
        start, extension = end, argument << 8 if name == "EXTENDED_ARG" else 0
    return instructions


def _returns_with_an_empty_stack(instructions: list[_Instruction]) -> bool:
    """On every way through the code, except by its exception handlers."""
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
