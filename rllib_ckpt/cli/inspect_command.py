"""`rllib-ckpt inspect`."""

import collections
import json
import re
from collections.abc import Iterable
from typing import Any

import click

from rllib_ckpt.errors import printable, shortened

# Whose a name is, by its first part.
_OWNERS = {
    "ray": "Ray's",
    "torch": "torch's",
    "numpy": "numpy's",
    "gymnasium": "Gymnasium's",
    "rllib_ckpt": "rllib_ckpt's",
}
# Below one of those, these lead to the user's kind of code, or to running any.
_NOTABLE = re.compile(
    r"ray\.rllib\.examples\..*|.*\.(os|sys|posix|subprocess|builtins|importlib|shutil|runpy|pickle"
    r"|ctypes|ctypeslib|socket|hub|load|loads|system|popen|eval|exec|runstring"
    r"|__(globals|builtins|dict|class|subclasses|import|getattribute)__)\..*"
)
_MOST_LINES = 6  # of a section that is only a description
_WIDTH = 100 - 14


@click.command("inspect")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(path: str, as_json: bool) -> None:
    """Show what a checkpoint holds, without running its code.

    PATH is a checkpoint of RLlib or another library, a file in one, or a run, trial or experiment
    folder. Exits with 1 if it is damaged or incomplete.
    """
    from rllib_ckpt.api.inspect import inspect

    facts = inspect(path)
    if as_json:
        click.echo(json.dumps(facts, indent=2, default=str))
    else:
        for title, lines in _sections(facts).items():
            if len(lines) > _MOST_LINES and title not in ("damage", "embedded code", "imports"):
                lines = [*lines[: _MOST_LINES - 1], f"and {len(lines) - _MOST_LINES + 1} more"]
            for index, line in enumerate(lines):
                # Plain text, never markup: all of it may come from the file.
                click.echo(f"{title * (index == 0):<14}{printable(line)}")
    if facts["damage"]:
        raise SystemExit(1)


def _sections(facts: dict[str, Any]) -> dict[str, list[Any]]:
    stack = facts.get("stack") and f"{facts['stack']} API stack, {facts['framework']}"
    library = _join([facts["library"] or "unknown", facts["version"]], " ")
    versions = [f"{name} {version}" for name, version in facts["written_with"].items()]
    count = len(facts["files"])
    return {
        "path": [facts["path"]],
        "library": [_join([library, stack]), *([_join(versions)] if versions else [])],
        "format": [_join(facts["formats"])],
        **{
            key: [facts[key]]
            for key in ("algorithm", "env", "iteration", "steps")
            if facts.get(key) is not None
        },
        "return": [] if facts["return"] is None else [f"{facts['return']:.2f}"],
        "git": [_git(facts["git"])] if facts["git"] else [],
        "resumed from": [_parent(facts["resumed_from"])] if facts["resumed_from"] else [],
        "warm start": list(map(_parent, facts["warm_started_from"])),
        "metadata": [shortened(f"{key}: {value}") for key, value in facts["metadata"].items()],
        "spaces": [
            shortened(f"{owner}: {role} {space}", 2 * _WIDTH)
            for owner, spaces in facts["spaces"].items()
            for role, space in spaces.items()
        ],
        "modules": [f"{name}: {_module(each)}" for name, each in facts["modules"].items()],
        "optimizers": [f"{name}: {_optimizer(each)}" for name, each in facts["optimizers"].items()],
        "attributes": [f"{owner}: {_join(names)}" for owner, names in facts["attributes"].items()],
        "not saved": [f"{name}: {why}" for name, why in facts["attributes_left_out"].items()],
        "devices": [_join(facts["devices"])],
        "size": [f"{facts['size']:,} bytes in {count} file{'s' * (count != 1)}"],
        "damage": facts["damage"],
        "non-finite": [f"{where}: {n:,}" for where, n in facts["non_finite"].items()] or ["none"],
        "embedded code": _names(facts["embedded_code"], "named as"),
        "imports": _names(facts["imports"], "of"),
    }


def _git(git: dict[str, Any]) -> str:
    return f"{git['commit']}, {'clean' if git['clean'] else 'with uncommitted changes'}"


def _parent(parent: dict[str, Any]) -> str:
    iteration = parent["iteration"]
    return _join([parent["path"], None if iteration is None else f"iteration {iteration}"])


def _names(names: list[str], relation: str) -> list[str]:
    """Counts those of the libraries that every checkpoint needs, and lists all others in full."""
    counts, lines = collections.Counter[str](), list[str]()
    for name in names:
        owner = _OWNERS.get(name.partition(".")[0])
        if owner and not _NOTABLE.fullmatch(f"{name}."):
            counts[owner] += 1
        elif lines and len(lines[-1]) + len(name) + 2 <= _WIDTH:
            lines[-1] += f", {name}"
        else:
            lines.append(name)
    if counts:
        summed = _join(f"{count} {relation} {owner}" for owner, count in counts.most_common())
        lines.append(f"{'and ' * bool(lines)}{summed} (--json lists all)")
    return lines or ["none"]


def _module(module: dict[str, Any]) -> str:
    size = f"{module['parameters']:,} parameters in {module['tensors']} tensors"
    return _join([size, *module["dtypes"], module["class"]])


def _optimizer(optimizer: dict[str, Any]) -> str:
    step = "no step" if optimizer["step"] is None else f"step {optimizer['step']}"
    state = f"state for {optimizer['parameters_with_state']} of {optimizer['parameters']} tensors"
    slots = f" ({_join(optimizer['state'])})" if optimizer["state"] else ""
    return _join([optimizer["class"], f"lr {_join(optimizer['lr'], ' ')}", step, state + slots])


def _join(parts: Iterable[Any], separator: str = ", ") -> str:
    return separator.join(str(part) for part in parts if part is not None)
