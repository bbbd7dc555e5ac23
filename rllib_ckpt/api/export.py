"""`export`: a policy for other programs, or a checkpoint for stock RLlib."""

import os
import tempfile
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

from rllib_ckpt.errors import UsageError, require_extra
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
    names: Mapping[str, str] | None = None,
    observations: Iterable[Any] | None = None,
) -> list[str]:
    """Writes `out` once it is checked, and returns some lines about what it holds.

    Args:
        path: A checkpoint, a run's folder or, for any format but "rllib", a live Algorithm.
        out: A local file, or for "rllib" a new or an empty folder.
        format: One of those below. By default it is the ending of `out`, or "rllib" without one.
        details: Whether "onnx" and "pt2" also give the details of `act`, as their last outputs.
        names: The user's name for some of their inputs and outputs, by ours.
        observations: Those on which "onnx" and "pt2" are compared with `load_policy`: single ones
            in the order of an episode, or a batch. The first 4,096 are used. By default 128 come
            from random moves in the env, or else up to four from the checkpoint. 256 more are
            invented from the space, unless a network of yours fails on them or is given some. In
            those cases the file's test vectors are of the real ones, and the result says so.
        policy_id, agent_id, trusted, wrappers, config: As in `load_policy`.

    Formats:
        onnx, pt2: All from raw observation to deterministic action, for a batch of any size. It
            must agree with `load_policy` within 1e-4, relative for values above 1. The inputs are
            `obs`, the states, `reward` and `noise`, and the outputs `actions`, the states and the
            details, each if it is used. pt2 has them in that order, a Dict or Tuple as one nested
            value, and `actions` bare if it is the only output. `reward` is 0 at an episode's start.
            `noise` is standard Gumbel noise: `-log(-log(u))` for uniform `u`.
        safetensors: The weights as saved.
        rllib: A checkpoint for stock `Algorithm.from_checkpoint`, without checksums, the replay
            buffer, and what stock does not save. It needs the optimizer's file. Classes of yours
            that it names must be importable where it is opened, and this package too if they derive
            from it. One that the installed RLlib cannot open, as from before Ray 2.49, is converted
            by `load_algorithm`, which needs `trusted` and may start Ray.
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
    if (names or observations is not None) and holds != "program":
        raise UsageError(f"The {format} format has no inputs to name or to feed. Use {PROGRAMS}.")
    theirs = names.values() if isinstance(names, Mapping) else [None]
    if names and not all(isinstance(name, str) and name for name in theirs):
        raise UsageError(f"names must map our names to yours, as in {{'obs': 'x'}}: {names!r}.")
    if holds == "checkpoint":
        if config:
            raise UsageError(
                f"The {format} format holds the saved config. Pass other settings to "
                "`load_algorithm`, save, and export that."
            )
        return _export_checkpoint(path, file, trusted, wrappers)
    require_extra("export", FORMATS[format].packages, f"The {format} format")
    if file.is_dir():
        raise UsageError(f"{out} is a folder. Give the name of the file to write.")
    # Not at the top: wrong use is told without ray.
    from rllib_ckpt.evaluation import observing, shipping
    from rllib_ckpt.serving import building
    from rllib_ckpt.serving.export import exporting, program
    from rllib_ckpt.state.rng import rngs_preserved

    options: dict[str, Any] = {"policy_id": policy_id, "agent_id": agent_id, "config": config}
    options |= {"trusted": trusted, "wrappers": wrappers}
    if holds == "weights":
        return exporting.export_weights(path, file, format, **options)
    loaded = building.load(path, **options)
    program.require_traceable(loaded.actor)
    with rngs_preserved():
        seen, about = observing.observed(loaded, observations), shipping.about(loaded, wrappers)
        return exporting.export_program(
            loaded.actor, seen, about, file, format, details=details, names=names or {}
        )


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
