"""From YAML as people write it to plain values, or to an error that names the line and cause."""

import codecs
import math
import os
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import yaml

from rllib_ckpt.errors import UsageError, shortened
from rllib_ckpt.reading.releases.setting_names import merge

MAX_DEPTH = 50
_MAX_SIZE = 1_000_000  # in characters, with each alias written out
_SIZE_OF_VALUE = 20  # besides its text
_MAX_DIGITS = 250  # in any base, a float can hold that many
_TAG = "tag:yaml.org,2002:"
# With nothing below it, such a key is a section whose lines are commented out.
_SECTION = re.compile(r"stop|enable|optimizer|model|(.*_)?(config|args|kwargs)")
_LINE_BREAKS = "\r\n\x85\u2028\u2029"
_BLANK_GLYPHS = "\u034f\u115f\u1160\u2800\u3164\uffa0"  # which Python counts as printable


class BadSetting(UsageError):
    def __init__(self, where: str, problem: str) -> None:
        problem = re.sub(r"\s+", " ", problem, flags=re.ASCII).strip()
        super().__init__(f"{shortened(where, 500)}: {shortened(problem, 1000)}")


def read(path: str) -> Any:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MAX_SIZE + 1)
    except OSError as error:
        raise BadSetting(path, f"{error.strerror}.") from error
    if len(data) > _MAX_SIZE:
        raise BadSetting(path, "it has more than 1 MB, which is too much for a run's file.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return load(data.decode("utf-16" if is_wide else "utf-8"), path)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = f"not UTF-8 text (byte {data[error.start]:#04x}). Save the file as UTF-8."
        raise BadSetting(f"{path}, line {line}", problem) from error


def load(text: str, where: str) -> Any:
    text = text.removeprefix("\ufeff")
    try:
        return yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        index, problem = error.position, _invisible(text[error.position])
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.index if error.problem_mark else 0
        said = f"{error.context}: {error.problem}." if error.context else f"{error.problem}."
        problem = _invisible(text[index : index + 1]) or said
    line = len(re.findall(r"\r\n?|\n", text[:index])) + 1
    raise BadSetting(f"{where}, line {line}", problem)


def assignments(given: Iterable[str], flag: str) -> dict[str, Any]:
    """Returns the nested dict that a repeated `flag KEY=VALUE` spells, with dots between keys."""
    found: dict[str, Any] = {}
    for setting in given:
        key, equals, text = setting.partition("=")
        if not key or not equals or key.count(".") > MAX_DEPTH:
            raise UsageError(f"{flag} takes KEY=VALUE, not {shortened(repr(setting))}.")
        if not text.strip(" "):
            raise UsageError(f"{flag} {key} has no value. Give one, or write null for none.")
        value = load(text, f"{flag} {key}")
        for part in reversed(key.split(".")):
            value = {part: value}
        found = merge(found, value)
    return found


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        self._path: list[Any] = []  # the keys and positions that lead to the present node
        self._size = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # a finished node's size and depth

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:  # as for the escape "\UFFFFFFFF"
            raise _refusal(f"this is not valid YAML ({error})", self.get_mark()) from error

    def scan_plain(self) -> Any:
        """Checks unquoted text, as YAML takes a non-breaking space for a letter of it."""
        token: Any = super().scan_plain()
        for index in range(token.start_mark.index, token.end_mark.index):
            if _invisible(self._text[index]):
                raise _refusal("", yaml.Mark("", index, 0, 0, None, 0))
        return token

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Measures the document before aliases and merges make anything of that size."""
        if isinstance(index, yaml.CollectionNode):
            raise _refusal("expected a name as the key, found a list or mapping", index.start_mark)
        event, before = self.peek_event(), self._size
        self._path.append(index.value if isinstance(index, yaml.ScalarNode) else index)
        self._require_room(0, event.start_mark)
        node: Any = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            is_scalar = isinstance(node, yaml.ScalarNode)
            self._size += _SIZE_OF_VALUE + (len(node.value) if is_scalar else 0)
            depth = max((self._extents[each][1] + 1 for each in _children(node)), default=0)
            self._extents[node] = self._size - before, depth
        elif node in self._extents:
            self._size += self._extents[node][0]
        else:
            raise _refusal(f"the alias *{event.anchor} is inside its own anchor", event.start_mark)
        self._require_room(self._extents[node][1], event.start_mark)
        # An empty value is null in YAML, but more often one that was forgotten.
        is_empty = node.tag == f"{_TAG}null" and not node.value and index is not None
        if is_empty and not ("env_config" in self._path or _SECTION.fullmatch(str(self._path[-1]))):
            name = ".".join(str(part) for part in self._path if part is not None)
            problem = f"`{name}` has no value. Give one, write null for none, or remove it"
            raise _refusal(problem, (index if isinstance(index, yaml.Node) else node).start_mark)
        self._path.pop()
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, names = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if key.value in names:
                raise _refusal(f"{key.value} is given twice", key.start_mark)
            names.add(key.value)
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
            kind = node.tag.removeprefix(_TAG).replace("timestamp", "date")
            what = shortened(node.value, 40) if isinstance(node, yaml.ScalarNode) else "this"
            why = f" ({error})" if isinstance(error, ValueError) else ""
            problem = f"{what} is not a valid {kind}{why}. If it is text, put it in quotes"
            raise _refusal(problem, node.start_mark) from error

    def construct_decimal(self, node: Any) -> int | str:
        """Reads a number in base 10. YAML 1.1 takes 010 for 8, and 16:9 for 969."""
        if ":" in node.value:
            return node.value
        if len(node.value) > _MAX_DIGITS:
            raise ValueError("it is too large")
        if re.fullmatch(r"[-+]?[\d_]+", node.value):
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node)

    def construct_real(self, node: Any) -> float:
        if math.isinf(value := self.construct_yaml_float(node)) and "inf" not in node.value.lower():
            raise ValueError("it is too large")
        return value

    def _require_room(self, depth: int, mark: Any) -> None:
        if len(self._path) + depth > MAX_DEPTH:
            raise _refusal(f"values are nested more than {MAX_DEPTH} deep", mark)
        if self._size > _MAX_SIZE:
            raise _refusal(
                "too many values: over 1 MB or about 45,000, counting each alias in full", mark
            )


# YAML 1.1 takes 1e-4 for a string.
_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"^[-+]?0\d+$"), "-+0")
_Loader.add_implicit_resolver(f"{_TAG}null", re.compile(r"^None$"), "N")
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_decimal)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_real)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [each for pair in node.value for each in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _invisible(character: str) -> str:
    """Returns what to say of a character, or nothing if it can be seen."""
    if character in _LINE_BREAKS or (character.isprintable() and character not in _BLANK_GLYPHS):
        return ""
    common = {"\t": "tab", "\xa0": "non-breaking space"}
    name = common.get(character) or unicodedata.name(character, "control character").lower()
    return (
        f"found an invisible character, U+{ord(character):04X} ({name}). Delete it, or type an "
        "ordinary space in its place."
    )
