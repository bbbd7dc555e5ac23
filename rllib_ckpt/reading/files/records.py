"""What stands in for an object, class or function that a file names or embeds, and is not run."""

import re
from dataclasses import dataclass, field
from typing import Any

from rllib_ckpt.errors import printable
from rllib_ckpt.state.origins import is_framework

_PICKLER = re.compile(r"(.*\.)?(cloudpickle(_fast)?|dill|_dill)\.(?P<helper>\w+)")
_TYPES = {"CodeType": "_create_code", "FunctionType": "_make_function"}
_TYPES["LambdaType"] = _TYPES["FunctionType"]


class Record:
    """An inert stand-in for an object, class or function that a file names.

    Attributes:
        name: Its `module.qualname`. For an object, that of its class, or of the function that
            the file would have called to make it.
        args: The arguments of that call. None if this is a class or function itself.
        fields: Its attributes. State that is not a dict is under `"__state__"`, keyword arguments
            under `"__kwargs__"`, and a class that the file embeds under `"__class__"`.
        items: Its contents, if it is a kind of list or dict, and else None.
        embedded: Whether this is a class or function whose code lies in the file. A class then
            has its `"__bases__"` among the fields.

    `record["x"]` is the item or field `x`.
    """

    def __init__(
        self,
        name: str,
        args: tuple | None = None,
        fields: dict[Any, Any] | None = None,
        embedded: bool = False,
    ) -> None:
        self.name = name
        self.args = args
        self.fields = fields or {}
        self.items: Any = None
        self.embedded = embedded

    @property
    def is_reference(self) -> bool:
        """Whether this is only the name of something to import."""
        return self.args is None and not self.embedded

    def __getitem__(self, key: Any) -> Any:
        if isinstance(self.items, dict) and key in self.items:
            return self.items[key]
        return self.fields[key]

    __iter__ = None  # else `in` and `for` would try `self[0]`

    def __eq__(self, other: object) -> bool:
        both_names = isinstance(other, Record) and self.is_reference and other.is_reference
        return self is other or (both_names and self.name == other.name)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.name) if self.is_reference else id(self)

    def __repr__(self) -> str:
        if self.args is None:
            return printable(f"<{'embedded ' * self.embedded}{self.name}>")
        names = [key for key in self.fields if isinstance(key, str)]
        shown = ", ".join(names[:6] + ["..."] * (len(names) > 6))
        return printable(f"<{self.name}({shown})>")


@dataclass
class Findings:
    """What reading came across, nested files included."""

    formats: list[str] = field(default_factory=list)  # in order of first sight
    imports: set[str] = field(default_factory=set)  # `module.qualname` of every name asked for
    code: list[Record] = field(default_factory=list)  # classes and functions pickled by value
    devices: set[str] = field(default_factory=set)  # where the tensors were when saved
    missing: dict[str, str] = field(default_factory=dict)  # trusted only: name -> why it failed
    unpickler: Any = None  # a stricter one, which takes the place of the trusted one


def name_of(obj: Any) -> str:
    """Returns the `module.qualname` of a class, a function or an object's class, or a record's."""
    if isinstance(obj, Record):
        return obj.name
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def short_name(obj: object) -> str:
    """Returns the last part of `name_of`, which stays when a class moves to another module."""
    return name_of(obj).rpartition(".")[2]


def fields_of(obj: object) -> dict[Any, Any]:
    """Returns the entries of a dict, or the attributes of an object or a record, if it has any."""
    if isinstance(obj, Record):
        return obj.items if isinstance(obj.items, dict) else obj.fields
    return obj if isinstance(obj, dict) else dict(getattr(obj, "__dict__", {}))


def lineage(cls: object) -> list[str]:
    """Returns the names of a class and of those ancestors that can be known, nearest first."""
    names: list[str] = []
    queue, seen = [cls], set()
    for each in queue:
        if id(each) in seen or not isinstance(each, Record | type):
            continue
        seen.add(id(each))
        names.append(name_of(each))
        bases = each.__bases__ if isinstance(each, type) else each.fields.get("__bases__")
        queue.extend(bases if isinstance(bases, tuple) else ())
    return names


def has_users_class(code: object) -> bool:
    """Tells whether a class or function, or any in a list, is more than RLlib's and ours."""
    if isinstance(code, list | tuple):
        return any(map(has_users_class, code))
    if not isinstance(code, Record) and not callable(code):
        return False
    return not all(map(is_framework, lineage(code) or [name_of(code)]))


def pickler_helper(name: str) -> str | None:
    """Returns the job of the pickler's helper `name`, wherever its package is vendored."""
    if name.startswith("types."):
        return _TYPES.get(name.removeprefix("types."))
    found = _PICKLER.fullmatch(name)
    return found["helper"] if found else None


def embedded_by(job: str, args: tuple, findings: Findings) -> Any:
    """Returns what stands for a helper's result, or None if it is no part of embedding code."""
    if job in ("_builtin_type", "_load_type"):
        return Record(f"types.{args[0]:s}")
    if job in ("subimport", "_import_module"):  # a module that embedded code uses
        findings.imports.add(f"{args[0]:s}")
        return Record(args[0])
    if job == "_create_code":
        texts = [arg for arg in args if isinstance(arg, str)]  # file, name, perhaps qualname
        return Record(texts[-1] if texts else "code", fields={"code": args}, embedded=True)
    if job in ("_make_function", "_make_skel_func", "_create_function"):
        name = args[0].name if isinstance(args[0], Record) else "function"
        closure = args[4] if len(args) > 4 else None
        return _note(findings, name, {"__code__": args[0], "__closure__": closure})
    if job in ("_make_skeleton_class", "_create_type"):
        return _define(_note(findings, args[1], {"__bases__": args[2]}), args[3])
    if job == "_make_skeleton_enum":
        return _note(findings, f"{args[3]:s}.{args[1]:s}", {"__bases__": args[0]})
    if job in ("_function_setstate", "_class_setstate") and _is_embedded(args[0]):
        return _define(args[0], {**args[1][0], **args[1][1]})
    if job in ("_fill_function", "_rehydrate_skeleton_class") and _is_embedded(args[0]):
        return _define(args[0], args[1])
    return None


def _is_embedded(value: Any) -> bool:
    return isinstance(value, Record) and value.embedded


def _note(findings: Findings, name: str, fields: dict) -> Record:
    findings.code.append(Record(f"{name:s}", fields=fields, embedded=True))
    return findings.code[-1]


def _define(record: Record, attributes: dict) -> Record:
    had_module = "__module__" in record.fields
    record.fields.update(attributes)
    module, name = attributes.get("__module__"), attributes.get("__qualname__", record.name)
    if isinstance(module, str) and isinstance(name, str) and not had_module:
        record.name = f"{module}.{name}"
    return record
