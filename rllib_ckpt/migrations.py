"""What turns a part of a checkpoint into its form in the next format. `schema.py` applies them."""

import ast
import contextlib
import json
import re
from typing import Any

_NUMPY_SCALAR = re.compile(r"np\.\w+\((.*)\)|np\.(True|False)_")


def changes_from_5(saved: dict[str, Any]) -> dict[str, Any]:
    """Migrates the user's attributes from format 5.

    There, each object had one pickle, and an outline of the first value of each changed attribute.
    """
    rest = {key: value for key, value in saved.items() if key != "settings"}
    objects = {key: _object(entry, saved["settings"]) for key, entry in saved["objects"].items()}
    return {**rest, "format_version": 6, "place": "", "objects": objects}


def buffer_from_5(saved: dict[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in saved.items() if key not in ("starts", "settings")}
    if "starts" in saved:
        outlines = {}
        for name, text in saved["starts"].items():
            with contextlib.suppress(ValueError):  # a path through a key such as `inf`
                outlines[name] = ast.literal_eval(text)
        found["built"] = _built(outlines, list(outlines), saved["settings"])
    return {**found, "format_version": 6}


def _object(entry: dict[str, Any], settings: str) -> dict[str, Any]:
    gone = ("pickled_names", "pickled", "tensors", "outlines", "copies")
    names, pieces = entry["pickled_names"], []
    if names:
        pieces.append({"names": names, "pickled": entry["pickled"], "tensors": entry["tensors"]})
    built = _built(entry["outlines"], [*entry["plain"], *names], settings)
    for name, value in entry["plain"].items():
        built["learned"][name] = json.dumps([[[name], "", repr(value)[:200]]])
    kept = {key: value for key, value in entry.items() if key not in gone}
    return {**kept, "pieces": pieces, "lost": {}, "built": built}


def _built(outlines: dict[str, Any], names: list[str], settings: str) -> dict[str, Any]:
    return {
        "firsts": {name: json.dumps(_mark(each, (name,))) for name, each in outlines.items()},
        "learned": dict.fromkeys(names),
        **dict.fromkeys(("code", "inputs", "seed", "place"), ""),
        "settings": settings,
        "is_partial": True,
    }


def _mark(outline: dict[str, Any], path: tuple[Any, ...]) -> list[Any]:
    """Turns an outline into a stored mark, whose kind and level are unknown."""
    text, shape = outline["values"].get(path, ""), outline["shapes"].get(path, "")
    below = [other for other in outline["values"] if other[: len(path)] == path != other]
    keys = dict.fromkeys(other[len(path)] for other in below)
    parts = {k if type(k) is str else f"[{k!r}]": _mark(outline, (*path, k)) for k in keys}
    if scalar := _NUMPY_SCALAR.fullmatch(text):
        text = scalar[1] or scalar[2]
    if shape.isdigit() and parts and all(row[0] and not row[1] for row in parts.values()):
        text = f"[{', '.join(row[0] for row in parts.values())}]"[:200]  # a list is now one leaf
    return [text, shape, "", 4, parts or None]
