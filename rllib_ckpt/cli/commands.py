"""The subcommands other than `train`. Each calls one function, and prints its result."""

import collections
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

import click

from rllib_ckpt.cli import noise
from rllib_ckpt.errors import UsageError, printable, shortened
from rllib_ckpt.serving.export.file_formats import FORMATS
from rllib_ckpt.tables import number, score, table

_WEIGHTS = {
    True: "The weights are identical.",
    False: "The weights differ.",
    None: "The weights cannot be compared: one side has none that can be read.",
}

_AGES = (("d", 86400), ("h", 3600), ("min", 60))
_SIZES = (("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
_UNCHECKED = "Unchecked goes by file names and sizes. `rllib-ckpt verify` checks the contents."
_TIE = (
    "All checkpoints have the same value of that metric, so it does not rank them. "
    "`rllib-ckpt evaluate --all` ranks them by playing. Add --opponent if the returns cancel out."
)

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

_COUNT = click.IntRange(min=1)


@click.command("verify")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code to replay its probe.")
def verify_command(path: str, as_json: bool, trusted: bool) -> None:
    """Check a checkpoint, or each one in a run's folder.

    Exits with 1 if a check fails or a probe cannot run, and with 2 if only --trusted is missing.
    """
    from rllib_ckpt.api.verify import verify

    noise.silence_ray()
    report = verify(path, trusted=trusted)
    click.echo(report.to_json() if as_json else report)
    if not report.ok or report.unproven:
        raise SystemExit(1)
    if report.needs_trust:
        raise UsageError(
            f"The files of {report.subject} are sound, but checking its networks runs the code "
            "that it names. Pass --trusted if you trust it."
        )


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def diff_command(a: str, b: str, as_json: bool) -> None:
    """Say whether two checkpoints have the same weights, and show all that differs.

    Configs are compared too, and timers are not. No code in either is run. Exits with 1 if they
    differ. The weights of one policy can also be compared with a module's folder or a safetensors
    file.

    The JSON has equal, differences, and weights_identical, which is null if one side has no
    weights that can be read.
    """
    from rllib_ckpt.api.diff import compared

    same_weights, differences = compared(a, b)
    if as_json:
        report = {
            "weights_identical": same_weights,
            "equal": not differences,
            "differences": [each.to_dict() for each in differences],
        }
        click.echo(json.dumps(report, indent=2, default=str))
    else:
        click.echo(_WEIGHTS[same_weights])
        for difference in differences:
            click.echo(str(difference))
        count = len(differences)
        click.echo(f"{count or 'No'} difference{'s' * (count != 1)}.")
    if differences:
        raise SystemExit(1)


@click.command("export")
@click.argument("path")
@click.argument("out")
@click.option("--policy", "policy_id", metavar="ID", help="Which policy, if there are several.")
@click.option(
    "--agent", "agent_id", metavar="ID", help="Whose filter and spaces, if the agents' differ."
)
@click.option(
    "--format",
    type=click.Choice(list(FORMATS)),
    help="By default, from OUT's ending.",
)
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code where it has any.")
@click.option(
    "--wrappers/--no-wrappers",
    default=None,
    help="Whether to apply the saved statistics of normalising env wrappers. With them the export "
    "takes what the bare env gives, and without them what the wrapped env gives.",
)
@click.option(
    "--config",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="A setting that the checkpoint lacks, as in model.fcnet_activation=relu. Can be repeated. "
    "help(rllib_ckpt.load_policy) has the keys.",
)
@click.option("--details", is_flag=True, help="Add probabilities, values or Q-values as outputs.")
@click.option(
    "--name",
    "names",
    metavar="OURS=THEIRS",
    multiple=True,
    help="Rename an input or an output, as in obs=obs_0. Can be repeated.",
)
def export_command(path: str, out: str, settings: tuple[str, ...], **options: Any) -> None:
    """Export a policy, or write a plain RLlib checkpoint.

    onnx and pt2 go from raw observation to env action, run without Ray, and are compared with
    load_policy before they are written. safetensors holds the weights. rllib, which an OUT with
    no ending means, is a checkpoint folder that needs only stock RLlib.
    help(rllib_ckpt.export) has the details of each.
    """
    from rllib_ckpt.cli import parsing

    config = parsing.assignments(settings, "--config") or None
    pairs = [each.partition("=")[::2] for each in options["names"]]
    if len(names := dict(pairs)) < len(pairs) or not all(names.values()):
        raise UsageError("--name takes OURS=THEIRS, as in obs=obs_0, and once for each name.")
    options["names"] = names
    noise.silence_ray()
    from rllib_ckpt.api.export import export

    with noise.own_warnings_shown():
        notes = export(path, out, config=config, **options)
    for line in [f"Wrote {out}", *notes]:
        click.echo(printable(line))


@click.command("migrate")
@click.argument("path")
@click.argument("out")
@click.option("--env", metavar="ID", help="A Gymnasium id, or the import path of a class.")
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    help="Replace a setting, as in model.fcnet_activation=relu. Can be repeated.",
)
@click.option("--trusted", is_flag=True, help="Run the checkpoint's own code where it has any.")
def migrate_command(
    path: str, out: str, env: str | None, settings: tuple[str, ...], trusted: bool
) -> None:
    """Move a checkpoint from RLlib's old API stack to the new one.

    The new policy is compared with the old one before the new folder OUT is written. PATH stays as
    it is. The command builds the Algorithm, so the config that it saves is lowered to the resources
    that are free here.
    """
    from rllib_ckpt.cli import parsing

    overrides = ({"env": env} if env else {}) | parsing.assignments(settings, "--set")
    noise.silence_ray()
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")  # the runners' start-up chatter
    from rllib_ckpt.transfer.migrating.migrate import migrate_to_folder

    with noise.own_warnings_shown(), noise.native_log_hidden():
        proof = migrate_to_folder(path, out, overrides, trusted)
    click.echo(printable(f"Wrote {out}"))
    click.echo(printable(proof))


@click.command("list")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_command(path: str, as_json: bool) -> None:
    """List the checkpoints of a run, trial or experiment.

    It hashes the newest, the best and a few more, and only those are "ok". Of the others it
    compares the files' sizes; `verify` checks them all. Exits with 1 if a checkpoint is damaged.

    The JSON has path, best_by, mode and checkpoints. Each of those has name, path, iteration,
    steps, return, score, size in bytes, age in seconds, health (ok, unchecked, non-finite or
    damaged), problem, newest, best and abandoned.
    """
    from rllib_ckpt.reading.catalog.listing import overview

    found = overview(path)
    click.echo(json.dumps(found) if as_json else _listing_text(found))
    if any(row["health"] == "damaged" for row in found["checkpoints"]):
        raise SystemExit(1)


def _listing_text(found: dict[str, Any]) -> str:
    rows = found["checkpoints"]
    lines = [["checkpoint", "iteration", "steps", "return", "score", "size", "age", "health", ""]]
    for row in rows:
        counts = number(row["iteration"], "d"), number(row["steps"])
        scores = score(row["return"]), score(row["score"])
        files = _size(row["size"]), _age(row["age"]), row["health"]
        marks = ", ".join(mark for mark in ("newest", "best", "abandoned") if row[mark])
        lines.append([row["name"], *counts, *scores, *files, marks])
    if all(row["score"] == row["return"] for row in rows):
        lines = [line[:4] + line[5:] for line in lines]
    notes = [f"{row['name']}: {row['problem']}" for row in rows if row["problem"]]
    if any(row["best"] for row in rows):
        extreme = "highest" if found["mode"] == "max" else "lowest"
        notes.append(f"The best has the {extreme} {found['best_by'] or 'return'} in training.")
        known = [row["score"] for row in rows if row["score"] is not None]
        if len(known) > 1 and max(known) - min(known) < 1e-9:
            notes.append(_TIE)
    if any(row["health"] == "unchecked" for row in rows):
        notes.append(_UNCHECKED)
    count = len(lines[0])
    text = table(lines, left=(0, count - 2, count - 1))
    return "\n".join([text, "", *map(printable, notes)]).rstrip("\n")


def _size(size: int) -> str:
    unit, scale = next((pair for pair in _SIZES if size >= pair[1]), ("B", 1))
    return f"{size / scale:.{int(scale > 1)}f} {unit}"


def _age(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    unit, scale = next((pair for pair in _AGES if seconds >= 2 * pair[1]), ("s", 1))
    return f"{seconds / scale:.0f} {unit}"


@click.command("inspect")
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect_command(path: str, as_json: bool) -> None:
    """Show what a checkpoint holds, without running its code.

    PATH is a checkpoint of RLlib or another library, a file in one, or a run, trial or experiment
    folder. Exits with 1 if it is damaged or incomplete.

    Long sections are shortened, and names from Ray, torch, numpy, Gymnasium and this package are
    only counted, unless they lead to other code. The JSON has everything, under the keys that
    help(rllib_ckpt.inspect) explains.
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
    count, git = len(facts["files"]), facts["git"]
    git_state = "clean" if git and git["clean"] else "with uncommitted changes"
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
        "git": [f"{git['commit']}, {git_state}"] if git else [],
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


@click.command("evaluate")
@click.argument("path")
@click.option("--env", metavar="ID", help="A Gymnasium id, a PettingZoo game, or module:function.")
@click.option(
    "--set",
    "env_config",
    metavar="KEY=VALUE",
    multiple=True,
    help="Change env_config. Dots in KEY lead into dicts. Can be repeated.",
)
@click.option("--fresh-env", is_flag=True, help="Leave the env and its wrappers as they are built.")
@click.option(
    "--config",
    metavar="KEY=VALUE",
    multiple=True,
    help="Replace a saved setting, as in evaluation_config=null. Can be repeated.",
)
@click.option(
    "--episodes", metavar="N", type=_COUNT, default=10, show_default=True, help="How many to play."
)
@click.option(
    "--seed",
    metavar="S",
    type=click.IntRange(min=0),
    default=0,
    show_default=True,
    help="Episode i has the seed S + i.",
)
@click.option("--explore", is_flag=True, help="Sample actions as in training.")
@click.option("--video", metavar="OUT", help="Write the first episode as .gif or .mp4.")
@click.option("--all", "ranks", is_flag=True, help="Rank all checkpoints on the same seeds.")
@click.option(
    "--plot",
    metavar="OUT",
    help="Draw return against steps as png, svg, pdf or jpg. Implies --all.",
)
@click.option("--policy", "policy_id", metavar="ID", help="The one policy that plays.")
@click.option(
    "--opponent", metavar="WHO", help="Who plays the other side: random, ID, PATH or PATH:ID."
)
@click.option(
    "--side",
    metavar="AGENT",
    multiple=True,
    help="An agent that faces the opponent. Repeat it for a team.",
)
@click.option("--max-steps", metavar="N", type=_COUNT, help="Cut longer episodes short.")
@click.option("--trusted", is_flag=True, help="Run the code that the checkpoint names.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def evaluate_command(
    path: str, video: str | None, ranks: bool, plot: str | None, as_json: bool, **options: Any
) -> None:
    """Play episodes with a checkpoint, and show its mean return.

    PATH is a checkpoint, a run's folder for its newest good one, or an exported file.
    help(rllib_ckpt.evaluate) tells how the task is made. The JSON has the attributes of its result.

    With --all, each checkpoint of a run, trial or experiment plays the task of the one with the
    highest iteration, so that an early one does not win on an easy stage of a curriculum. The video
    is of the winner. One that is damaged or holds NaN is skipped, and the exit code is then 1. The
    JSON has task, skipped, and checkpoints with the best first.
    """
    noise.silence_ray()
    from rllib_ckpt.cli import parsing
    from rllib_ckpt.evaluation.evaluate import evaluate, writable
    from rllib_ckpt.storage import remembered

    for name, flag in (("env_config", "--set"), ("config", "--config")):
        options[name] = parsing.assignments(options[name], flag) or None
    options["side"] = options["side"] or None
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # or pygame complains on a server
        os.environ.setdefault(driver, "dummy")
    video_file = writable(video, "video") if video else None
    plot_file = writable(plot, "plot") if plot else None
    skipped: dict[str, str] = {}
    # An env may print, as pygame does when it is imported.
    prints = contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout)
    with noise.own_warnings_shown(), prints:
        if ranks or plot:
            from rllib_ckpt.cli import ranking  # which imports ray, as an exported file must not

            with remembered.remembering():
                ranked, skipped = ranking.rank(path, video_file, options)
            checkpoints = [each.to_dict() for each in ranked]
            report = {"task": ranked[0].task, "checkpoints": checkpoints, "skipped": skipped}
            text = ranking.text(path, ranked, skipped)
            if plot_file:
                ranking.plot(ranked, plot_file)
        else:
            evaluation = evaluate(path, video=video_file, **options)
            report, text = evaluation.to_dict(), str(evaluation)
    written = [printable(f"Wrote {file}") for file in (video, plot) if file]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join([text, *written]))
    if skipped:
        raise SystemExit(1)
