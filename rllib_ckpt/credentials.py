"""Which strings are credentials, so that none is saved or printed."""

import copy
import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any

HIDDEN = "<secret>"
# What a name ends with, in lower case, if it marks a credential.
ENDINGS = (
    *("token", "secret", "secrets", "password", "passwords", "passwd", "passphrase", "auth"),
    *("authorization", "credential", "credentials", "key", "keys"),
)

_PLACEHOLDER = re.compile(r"<secret(?: \$(\w+))?>")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# The word before "key", which is otherwise a dict's, and before a language model's "token".
_KEYS = {"api", "access", "secret", "private", "auth", "license", "account", "wandb", "signing"}
_TOKENS = {"pad", "eos", "bos", "unk", "mask", "sep", "cls", "start", "end", "stop", "next", "last"}
_SHORTEST = 6
_SHORTEST_INSIDE = 12  # a shorter one may be a word, so it counts only as a whole string
_DEEPEST = 12

Known = dict[str, str]  # by its value, the name of each environment variable that is a credential


@functools.lru_cache(maxsize=4096)
def is_marked(name: str) -> bool:
    *_, before, last = ["", "", *map(str.lower, _WORDS.findall(name))]
    if last in ("key", "keys"):
        return before in _KEYS
    return last == "apikey" or (last in ENDINGS and not (last == "token" and before in _TOKENS))


def in_environment() -> Known:
    names = [name for name in list(os.environ) if is_marked(name) or name.endswith("_KEY")]
    values = {name: os.environ.get(name, "") for name in names}
    return {value: name for name, value in values.items() if len(value) >= _SHORTEST}


def is_secret(name: object, value: object, known: Known) -> bool:
    """Under a name that marks it, a container of strings is one too."""
    if isinstance(value, str) and known and (value in known or masked(value, known) != value):
        return True
    if not isinstance(name, str) or not is_marked(name):
        return False
    items = list(value.values()) if isinstance(value, dict) else value
    texts: Any = items if isinstance(items, list | tuple) else [items]
    is_text = all(isinstance(each, str | bytes) for each in texts)
    return is_text and any(len(each) >= _SHORTEST for each in texts)


def masked(text: str, known: Known | None = None) -> str:
    for secret in in_environment() if known is None else known:
        if len(secret) >= _SHORTEST_INSIDE:
            text = text.replace(secret, HIDDEN)
    return text


def without(value: Any, name: object = "", traceable: bool = False) -> Any:
    """`value` with a placeholder for each credential. A `traceable` one names its variable."""
    known = in_environment()

    def placeholder(_: object, item: Any) -> Any:
        if isinstance(item, str) and traceable and item in known:
            return f"<secret ${known[item]}>"
        return HIDDEN if isinstance(item, str | bytes) else item

    def hide(key: object, item: Any) -> Any:
        if isinstance(item, str) and _PLACEHOLDER.fullmatch(item):
            return item if traceable else HIDDEN
        return _changed(item, key, placeholder, 1) if is_secret(key, item, known) else item

    return _changed(value, name, hide, _DEEPEST)


def refilled(value: Any) -> tuple[Any, list[str]]:
    """With the environment's values for the placeholders, and the names of those that it lacks."""
    lacking = []

    def refill(key: object, item: Any) -> Any:
        if not isinstance(item, str) or not (found := _PLACEHOLDER.fullmatch(item)):
            return item
        if not found[1] or found[1] not in os.environ:
            lacking.append(str(key))
            return item
        return os.environ[found[1]]

    return _changed(value, "", refill, _DEEPEST), list(dict.fromkeys(lacking))


def _changed(value: Any, name: object, change: Callable[[object, Any], Any], depth: int) -> Any:
    """Only what holds a changed value is copied."""
    if value is None or type(value) in (bool, int, float):
        return value
    if (new := change(name, value)) is not value or not depth:
        return new
    if isinstance(value, list | tuple):
        items = [_changed(item, "", change, depth - 1) for item in value]
        if all(a is b for a, b in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    fields = value if isinstance(value, dict) else _settings_in(value)
    changes = {
        key: new
        for key, item in dict.copy(fields).items()
        if (new := _changed(item, key, change, depth - 1)) is not item
    }
    if not changes:
        return value
    value = copy.copy(value)
    (value if isinstance(value, dict) else vars(value)).update(changes)
    return value


def _settings_in(obj: object) -> dict[str, Any]:
    is_settings = type(obj).__name__.endswith(("Config", "Spec", "Namespace"))
    is_instance = dataclasses.is_dataclass(obj) and not isinstance(obj, type)
    return dict(getattr(obj, "__dict__", {})) if is_settings or is_instance else {}
