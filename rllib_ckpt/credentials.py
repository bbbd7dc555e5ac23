"""Which strings are credentials, so that none is saved or printed."""

import contextlib
import copy
import dataclasses
import enum
import functools
import os
import re
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

HIDDEN = "<secret>"
# What a name ends with, in lower case, if it marks a credential.
ENDINGS = (
    *("token", "secret", "secrets", "password", "passwords", "passwd", "passphrase", "auth"),
    *("authorization", "credential", "credentials", "key", "keys"),
)

_PLACEHOLDER = re.compile(r"<secret(?: \$(\w+))?>")
_DRAWN = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-]{20,}")  # under any name that ends with "key"
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# The word before "key", which is otherwise a dict's, and before a language model's "token".
_KEYS = {"api", "access", "secret", "private", "auth", "license", "account", "wandb", "signing"}
_TOKENS = {"pad", "eos", "bos", "unk", "mask", "sep", "cls", "start", "end", "stop", "next", "last"}
_SHORTEST = 6
SHORTEST_INSIDE = 12  # a shorter one may be a word, so it counts only as a whole string
_DEEPEST = 12
_NUMBERS = frozenset({type(None), bool, int, float})
_CONTAINERS = frozenset({dict, list, tuple})

Known = dict[str, str]  # each credential, with the name of its environment variable if it has one
_seen: Known = {}
_in_environment: ContextVar[Known | None] = ContextVar("in_environment", default=None)


@functools.lru_cache(maxsize=4096)
def is_marked(name: str) -> bool:
    *_, before, last = ["", "", *map(str.lower, _WORDS.findall(name))]
    if last in ("key", "keys"):
        return before in _KEYS
    return last == "apikey" or (last in ENDINGS and not (last == "token" and before in _TOKENS))


@contextlib.contextmanager
def looked_up_once() -> Iterator[None]:
    """Reads the environment only once for the block."""
    token = _in_environment.set(_of_environment())
    try:
        yield
    finally:
        _in_environment.reset(token)


def known() -> Known:
    return _seen | (_of_environment() if (found := _in_environment.get()) is None else found)


def _of_environment() -> Known:
    names = [name for name in list(os.environ) if is_marked(name) or name.endswith("_KEY")]
    values = {name: os.environ.get(name, "") for name in names}
    return {value: name for name, value in values.items() if len(value) >= _SHORTEST}


def is_secret(name: object, value: Any, secrets: Known) -> bool:
    """Tells whether a value is a credential.

    Under a name that marks it, a container of strings is one too.
    """
    is_text = isinstance(value, str)
    if is_text and secrets and (value in secrets or masked(value, secrets) != value):
        return True
    if not isinstance(name, str):
        return False
    if not is_marked(name):
        return is_text and name.lower().endswith("key") and bool(_DRAWN.fullmatch(value))
    items: Any = list(value.values()) if isinstance(value, dict) else value
    items = items if isinstance(items, list | tuple) else [items]
    texts = [each for each in items if isinstance(each, str | bytes)]
    is_all = len(texts) == len(items) or name.lower().endswith(("credentials", "secrets"))
    return is_all and any(len(each) >= _SHORTEST for each in texts)


def remember(settings: object) -> None:
    """Notes a config's credentials, so that a copy of one under another name is known too."""

    def note(item: Any) -> Any:
        if isinstance(item, str) and len(item) >= _SHORTEST and not _PLACEHOLDER.fullmatch(item):
            _seen.setdefault(item, "")
        return item

    replaced(settings, "", {}, note)


def masked(text: str, secrets: Known | None = None) -> str:
    for secret in known() if secrets is None else secrets:
        if len(secret) >= SHORTEST_INSIDE:
            text = text.replace(secret, HIDDEN)
    return text


def without(
    value: Any, name: object = "", traceable: bool = False, secrets: Known | None = None
) -> Any:
    """Returns `value` with a placeholder for each credential.

    A `traceable` one names its variable.
    """
    found = known() if secrets is None else secrets

    def placeholder(text: Any) -> str:
        if traceable and isinstance(text, str) and _PLACEHOLDER.fullmatch(text):
            return text
        return f"<secret ${found[text]}>" if traceable and found.get(text) else HIDDEN

    return replaced(value, name, found, placeholder)


def replaced(value: Any, name: object, secrets: Known, by: Callable[[Any], object]) -> Any:
    """Returns `value` with `by(text)` for the text of each credential or placeholder."""

    def replace(_: object, item: Any) -> Any:
        return by(item) if isinstance(item, str | bytes) else item

    def look(key: object, item: Any) -> Any:
        is_placeholder = isinstance(item, str) and _PLACEHOLDER.fullmatch(item)
        is_found = is_placeholder or is_secret(key, item, secrets)
        return _changed(item, key, replace, 1) if is_found else item

    return _changed(value, name, look, _DEEPEST)


def refilled(value: Any) -> tuple[Any, list[str]]:
    """Fills the placeholders from the environment, and also returns the names that it lacks."""
    lacking = []

    def refill(key: object, item: Any) -> Any:
        if not isinstance(item, str) or not (found := _PLACEHOLDER.fullmatch(item)):
            return item
        if not found[1] or found[1] not in os.environ:
            lacking.append(f"{key} (${found[1]} is not set)" if found[1] else str(key))
            return item
        return os.environ[found[1]]

    return _changed(value, "", refill, _DEEPEST), list(dict.fromkeys(lacking))


def _changed(value: Any, name: object, change: Callable[[object, Any], Any], depth: int) -> Any:
    """Returns the value with changed leaves. Only what holds a changed value is copied."""
    if type(value) in _NUMBERS:
        return value
    if (new := change(name, value)) is not value or not depth or type(value) is str:
        return new
    if isinstance(value, (list, tuple)):
        items = [_changed(item, "", change, depth - 1) for item in value]
        if all(a is b for a, b in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, functools.partial):
        parts = _changed(before := (value.args, value.keywords), "", change, depth - 1)
        return value if parts is before else functools.partial(value.func, *parts[0], **parts[1])
    fields = value if isinstance(value, dict) else _settings_in(value)
    changes = {
        key: new
        for key, item in dict.copy(fields).items()
        if type(item) not in _NUMBERS and (type(item) not in _CONTAINERS or item)
        if (new := _changed(item, key, change, depth - 1)) is not item
    }
    if not changes:
        return value
    value = copy.copy(value)
    (value if isinstance(value, dict) else vars(value)).update(changes)
    return value


def _settings_in(obj: object) -> dict[str, Any]:
    """Finds the settings in a value.

    Of any other object it takes only the strings, since the rest may lead anywhere.
    """
    if isinstance(obj, (type, types.ModuleType, types.FunctionType, enum.Enum)):
        return {}
    try:
        fields = dict(object.__getattribute__(obj, "__dict__"))
    except AttributeError:
        return {}
    if type(obj).__name__.endswith(("Config", "Spec", "Namespace")) or dataclasses.is_dataclass(
        obj
    ):
        return fields
    return {name: value for name, value in fields.items() if isinstance(value, str)}
