"""`load`: the contents of any checkpoint file or folder, as nested data."""

from typing import Any

from rllib_ckpt.errors import CheckpointError, printable
from rllib_ckpt.reading.folders import Folder, read_file
from rllib_ckpt.reading.records import Findings
from rllib_ckpt.storage import manifest
from rllib_ckpt.storage.location import locate


def load(path: Any, device: Any = "cpu", trusted: bool = False) -> Any:
    """Open a checkpoint, whatever wrote it and on whichever device.

    Args:
        path: A file gives its contents; the format is told by content, not by name. A folder
            gives a dict of its files and subfolders by name. A run, trial or experiment folder
            gives its newest good checkpoint.
        device: Where all tensors land. numpy arrays stay numpy arrays.
        trusted: By default nothing that the file names is imported and none of its code runs.
            Arrays, tensors and plain data are rebuilt, and any other object becomes an inert
            record with its `.name`, `.args` and `.fields`. With True, the real objects are
            rebuilt, which runs the file's code, and passed through `to_device`.

    Raises:
        CheckpointError: The file is damaged or over a limit, the device is not there, or, with
            `trusted`, a class cannot be imported.
    """
    moves = trusted or str(device) != "cpu"
    if moves:  # not at the top: a checkpoint of numpy arrays opens without torch
        from rllib_ckpt.state.devices import check_device, to_device

        check_device(device)
    place = locate(path)
    if place.exists() and not place.is_dir():
        findings = Findings()
        data = read_file(place, findings, trusted)
    else:
        folder = Folder.find(place, trusted)
        manifest.check(folder.place)
        data, findings = nest(folder.everything()), folder.findings
    if findings.missing:
        reasons = [printable(f"{name} ({why})") for name, why in findings.missing.items()]
        raise CheckpointError(
            "\n  ".join([f"{printable(place)} needs what cannot be imported here:", *reasons])
            + "\nInstall it, or leave out `trusted=True` to get inert records in its place."
        )
    return to_device(data, device) if moves else data


def nest(files: dict[str, Any]) -> dict[str, Any]:
    """`{"a/b": x}` as `{"a": {"b": x}}`."""
    root: dict[str, Any] = {}
    for name, contents in files.items():
        *folders, file = name.split("/")
        level = root
        for folder in folders:
            level = level.setdefault(folder, {})
        level[file] = contents
    return root
