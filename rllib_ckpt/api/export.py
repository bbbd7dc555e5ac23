"""`export`: a policy for other programs, or a checkpoint for stock RLlib."""

import os
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from rllib_ckpt.errors import UsageError
from rllib_ckpt.storage.location import CheckpointPath, is_uri

FORMATS = ["onnx", "pt2", "safetensors", "rllib"]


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
    """Write `out` once it is checked, and return some lines about what it holds.

    Args:
        format: "onnx", "pt2", "safetensors" or "rllib". By default it is the ending of `out`, and
            "rllib" if there is none.
        details: Whether "onnx" and "pt2" also give the details of `act`, as their last outputs.
            The other arguments are those of `load_policy`.
    """
    if is_uri(os.fspath(out)):
        raise UsageError(f"Export to a local path, and not to {out}.")
    file = Path(out).expanduser()
    if format is not None and format not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}, not {format!r}.")
    format = format or file.suffix.lower().removeprefix(".") or "rllib"
    if format not in FORMATS:
        raise UsageError(
            f"Cannot tell the format from the ending of {out}. "
            f"Use .onnx, .pt2 or .safetensors, or give --format {'|'.join(FORMATS)}."
        )
    if format == "rllib" and (policy_id or agent_id is not None):
        raise UsageError("The rllib format holds every policy. Leave out --policy and --agent.")
    if wrappers and format not in ("onnx", "pt2"):
        raise UsageError(f"The {format} format has no place for wrappers. Use onnx or pt2.")
    if details and format not in ("onnx", "pt2"):
        raise UsageError(f"The {format} format has no outputs for details. Use onnx or pt2.")
    if format == "rllib":
        if config:
            raise UsageError(
                "The rllib format holds the saved config. Pass other settings to `load_algorithm`, "
                "save, and export that."
            )
        return _export_checkpoint(path, file, trusted, wrappers)
    from rllib_ckpt.serving.export import (
        exporting as export,  # not at the top: wrong use is told without ray
    )

    options = {"policy_id": policy_id, "agent_id": agent_id, "trusted": trusted, "config": config}
    return export.export(path, file, format, details=details, wrappers=wrappers, **options)


def _export_checkpoint(
    path: CheckpointPath, out: Path, trusted: bool, wrappers: bool | None
) -> list[str]:
    from rllib_ckpt.reading.catalog import newest
    from rllib_ckpt.reading.releases import eras
    from rllib_ckpt.serving.export.exporting import check_as_saved
    from rllib_ckpt.serving.export.plain import export_plain
    from rllib_ckpt.transfer.load_algorithm import load_algorithm
    from rllib_ckpt.transfer.loading.config import is_outdated
    from rllib_ckpt.transfer.loading.job import Job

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
