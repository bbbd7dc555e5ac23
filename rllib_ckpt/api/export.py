"""`export`: a policy for other programs, or a checkpoint for stock RLlib."""

import os
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from rllib_ckpt.errors import UsageError
from rllib_ckpt.serving.export.file_formats import FORMATS, PROGRAMS
from rllib_ckpt.storage.location import CheckpointPath, is_uri


def export(
    path: CheckpointPath,
    out: str | os.PathLike[str],
    format: str | None = None,
    *,
    policy_id: str | None = None,
    agent_id: Hashable = None,
    trusted: bool = False,
    wrappers: bool | None = None,
    details: bool = False,
    config: dict[str, Any] | None = None,
) -> list[str]:
    """Writes `out` once it is checked, and returns some lines about what it holds.

    Args:
        format: "onnx", "pt2", "safetensors" or "rllib". By default it is the ending of `out`, and
            "rllib" if there is none.
        details: Whether "onnx" and "pt2" also give the details of `act`, as their last outputs.
            The other arguments are those of `load_policy`.
    """
    if is_uri(os.fspath(out)):
        raise UsageError(f"Export to a local path, and not to {out}.")
    file = Path(out).expanduser()
    format = _format_of(out, format)
    holds = FORMATS[format].holds
    if holds == "checkpoint" and (policy_id or agent_id is not None):
        raise UsageError(f"The {format} format holds every policy. Leave out --policy and --agent.")
    if wrappers and holds != "program":
        raise UsageError(f"The {format} format has no place for wrappers. Use {PROGRAMS}.")
    if details and holds != "program":
        raise UsageError(f"The {format} format has no outputs for details. Use {PROGRAMS}.")
    if holds == "checkpoint":
        if config:
            raise UsageError(
                f"The {format} format holds the saved config. Pass other settings to "
                "`load_algorithm`, save, and export that."
            )
        return _export_checkpoint(path, file, trusted, wrappers)
    # Not at the top: wrong use is told without ray.
    from rllib_ckpt.serving.export.exporting import export_file

    options = {"policy_id": policy_id, "agent_id": agent_id, "trusted": trusted, "config": config}
    return export_file(path, file, format, details=details, wrappers=wrappers, **options)


def _format_of(out: str | os.PathLike[str], given: str | None) -> str:
    if given is not None and given not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}, not {given!r}.")
    format = given or Path(out).suffix.lower().removeprefix(".") or "rllib"
    if format not in FORMATS:
        *endings, last = (f".{name}" for name in FORMATS if FORMATS[name].holds != "checkpoint")
        raise UsageError(
            f"Cannot tell the format from the ending of {out}. "
            f"Use {', '.join(endings)} or {last}, or give --format {'|'.join(FORMATS)}."
        )
    return format


def _export_checkpoint(
    path: CheckpointPath, out: Path, trusted: bool, wrappers: bool | None
) -> list[str]:
    from rllib_ckpt.reading.catalog import newest
    from rllib_ckpt.reading.releases import eras
    from rllib_ckpt.serving.export.exporting import check_as_saved, export_plain
    from rllib_ckpt.transfer.load_algorithm import load_algorithm
    from rllib_ckpt.transfer.loading.load_job import Job
    from rllib_ckpt.transfer.loading.stacks.new_loading import is_outdated

    with newest.opened(path, buffers=False) as source:
        checkpoint = eras.read(source, trusted=trusted, optimizers=False)
        unproven = check_as_saved(checkpoint, list(checkpoint.modules), wrappers)
        if not is_outdated(Job(checkpoint, {})):
            return export_plain(checkpoint, out) + unproven
    if not trusted:
        raise UsageError(
            f"The installed RLlib cannot open {path} as it is. To convert it, its algorithm has "
            "to be built, which runs its code: pass --trusted if you trust it."
        )
    try:
        algorithm = load_algorithm(path, trusted=True)
    except UsageError as error:  # it asks for an override, which this command cannot pass
        raise UsageError(
            *error.args, "Do so in `load_algorithm`, save, and export that."
        ) from error
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        try:
            algorithm.save(folder)
        finally:
            algorithm.stop()
        with newest.opened(folder) as source:
            return export_plain(eras.read(source, trusted=True, optimizers=False), out)
