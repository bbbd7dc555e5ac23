"""A function as text, by which a restore tells whether the user has changed it.

The text is `name #exact (Python 3.12: portable)`, with two digests. The exact one covers the
bytecode, which differs between versions of Python. The portable one covers only the names, numbers
and words in the code, its defaults and its closure. Formats 1 to 4 have the exact one alone.
"""

import re
import sys
import types

import xxhash

from rllib_ckpt.state.foreign import words_in

_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_PORTABLE = re.compile(r" \(Python ([\d.]+): ([0-9a-f]{8})\)")
_BOTH = re.compile(r" #[0-9a-f]{8}" + _PORTABLE.pattern)


def text_of(function: types.FunctionType, inputs: str, values: str) -> str:
    """`inputs` describes all that the bytecode refers to, and `values` its defaults and closure."""
    code = function.__code__
    exact = xxhash.xxh3_64_hexdigest(code.co_code + exact_only(inputs).encode())
    words = sorted(words_in(code.co_consts, code.co_names))
    portable = xxhash.xxh3_64_hexdigest(f"{words} {_portable_only(values)}".encode())
    return f"{function.__name__} #{exact[:8]} (Python {_PYTHON}: {portable[:8]})"


def exact_only(text: str) -> str:
    return _PORTABLE.sub("", text)


def is_same(saved: object, live: object) -> bool:
    """Of two values as `settings.describe` gives them, perhaps under different Pythons."""
    if isinstance(saved, dict) and isinstance(live, dict):
        return saved.keys() == live.keys() and all(is_same(saved[key], live[key]) for key in saved)
    if isinstance(saved, list) and isinstance(live, list):
        return len(saved) == len(live) and all(map(is_same, saved, live))
    if not isinstance(saved, str) or not isinstance(live, str):
        return saved is live or saved == live
    then, now = _PORTABLE.search(saved), _PORTABLE.search(live)
    if then and now and then[1] != now[1]:
        return _portable_only(saved) == _portable_only(live)
    return exact_only(saved) == exact_only(live)


def _portable_only(text: str) -> str:
    return _BOTH.sub(r" \2", text)
