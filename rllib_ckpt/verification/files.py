"""Checking a checkpoint on disk, with no cluster and none of its code."""

import time
from typing import Any

import numpy as np

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading import eras
from rllib_ckpt.reading.folders import Folder
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.tree import leaves, path_text
from rllib_ckpt.storage import commit, finding, manifest
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.names import KEY
from rllib_ckpt.verification.report import Report

_FINITE = "finite weights", "NaN or Inf"


def check_files(checkpoint: Location, trusted: bool) -> Report:
    started, report = time.perf_counter(), Report(str(checkpoint))
    with commit.locked(checkpoint):
        folder = finding.whole(checkpoint)
        try:
            stated = manifest.read(folder) if folder.is_dir() else None
            if stated is None:
                _check_without_manifest(folder, report)
            else:
                _check_with_manifest(folder, stated, trusted, report)
        except manifest.DamageError as error:
            report.differences.append(Difference(error.file, error.expected, error.found))
        except CheckpointError as error:
            report.differences.append(Difference(checkpoint.name, "a checkpoint", str(error)))
    report.seconds = time.perf_counter() - started
    return report


def _check_with_manifest(folder: Location, stated: Any, trusted: bool, report: Report) -> None:
    damage = manifest.damage(folder, stated["files"])
    report.differences += [Difference(e.file, e.expected, e.found) for e in damage]
    report.differences += [Difference(name, *_FINITE) for name in stated["non_finite"]]
    report.checked.append(f"{len(stated['files'])} files")
    if damage:
        report.not_checked("the probe", "files are damaged")
        return
    # Not at the top: damage is found without waiting for ray's import.
    from rllib_ckpt.rllib.parts import probe
    from rllib_ckpt.serving.classes import NeedsTrust
    from rllib_ckpt.serving.networks import rebuild_network

    checkpoint = eras.read_checkpoint(folder, trusted=trusted, optimizers=False)
    probes = checkpoint.state.get(KEY, {}).get("probes", {})
    for name in checkpoint.modules:
        try:
            if name not in probes:
                raise CheckpointError("none was recorded")
            network = rebuild_network(checkpoint, name)
        except NeedsTrust:
            report.not_checked(f"the probe of {name}", "its code is the user's, so use trusted")
        except CheckpointError as error:
            report.not_checked(f"the probe of {name}", str(error))
        else:
            network = network.model if checkpoint.stack == "old" else network
            report.differences += probe.replay(network, probes[name], name)
            report.checked.append(f"probe of {name}")


def _check_without_manifest(place: Location, report: Report) -> None:
    """All that can be done is to see that each file opens, and that the weights are finite."""
    report.not_checked("checksums and the probe", "there is no manifest")
    if place.is_dir():
        finding.require_good(place)
    folder = Folder.find(place)
    report.checked.append(f"{len(folder.everything())} files open")
    described = eras.describe(folder, optimizers=False)
    for name, module in described.modules.items() if described else ():
        for path, value in leaves(module.weights, (name,)):
            floats = isinstance(value, np.ndarray) and value.dtype.kind == "f"
            if floats and not np.isfinite(value).all():
                report.differences.append(Difference(path_text(path), *_FINITE))
