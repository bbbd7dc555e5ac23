"""Classes and functions that cloudpickle or dill wrote by value, as records."""

import re
from typing import Any

from rllib_ckpt.reading.files.records import Findings, Record

_PICKLER = re.compile(r"(.*\.)?(cloudpickle(_fast)?|dill|_dill)\.(?P<helper>\w+)")
_TYPES = {"CodeType": "_create_code", "FunctionType": "_make_function"}
_TYPES["LambdaType"] = _TYPES["FunctionType"]


def helper(name: str) -> str | None:
    """The job of the pickler's helper `name`, wherever its package is vendored."""
    if name.startswith("types."):
        return _TYPES.get(name.removeprefix("types."))
    found = _PICKLER.fullmatch(name)
    return found["helper"] if found else None


def call(job: str, args: tuple, findings: Findings) -> Any:
    """What stands for the result of a helper, or None if it is no part of embedding code."""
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
