"""`rllib-ckpt inspect`."""

import json
from collections.abc import Iterable
from typing import Any

import click

from rllib_ckpt.errors import printable


@click.command("inspect")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(path: str, as_json: bool) -> None:
    """Show what a checkpoint holds, without running its code.

    PATH is a checkpoint of RLlib or another library, a file in one, or a run, trial or experiment
    folder. Exits with 1 if it is damaged or incomplete.
    """
    from rllib_ckpt.reading.summary import summarise

    facts = summarise(path)
    if as_json:
        click.echo(json.dumps(facts, indent=2, default=str))
    else:
        for title, lines in _sections(facts).items():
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
        "spaces": [
            f"{owner}: {role} {space}"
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
        "embedded code": facts["embedded_code"] or ["none"],
        "imports": facts["imports"] or ["none"],
    }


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
