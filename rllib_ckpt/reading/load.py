"""`load`: the contents of any checkpoint file or folder, as nested data."""

import posixpath
from typing import TYPE_CHECKING, Any

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.storage import finding, reader, remembered
from rllib_ckpt.storage.location import CheckpointPath, Location, locate
from rllib_ckpt.storage.names import MANIFEST

if TYPE_CHECKING:
    from rllib_ckpt.state.devices import Device


@remembered.remembering()
def load(path: CheckpointPath, device: "Device" = "cpu", trusted: bool = False) -> Any:
    """Opens a checkpoint, whatever wrote it and on whichever device.

    It reads pickles from protocol 0 and Python 2 on, both formats of `torch.save`, joblib with any
    compression, Stable-Baselines3's zip as a dict of its members, RLlib's msgpack, safetensors,
    npy, npz and JSON. Bytes that hold a pickle or a torch file are opened too. Tensors that shared
    memory still do. Checksums are verified if there are any, so a damaged file opens only as a
    copy. A file of very many small objects, such as a stock replay buffer, loads much more slowly
    than with `pickle.load`.

    Args:
        path: A file gives its contents; the format is told by content, not by name. A folder
            gives a dict of its files and subfolders by name. A run, trial or experiment folder
            gives its newest good checkpoint.
        device: Where all tensors land. numpy arrays stay numpy arrays.
        trusted: By default nothing that the file names is imported and none of its code runs.
            Arrays, tensors and plain data are rebuilt, and any other object becomes an inert
            record with its `.name`, `.args`, `.fields` and `.items`, which `help(record)` explains.
            So does a sparse or quantized tensor. With True, the real objects are rebuilt, which
            runs the file's code, and passed through `to_device`.

    Raises:
        CheckpointError: The file is damaged or over a limit, the device is not there, or, with
            `trusted`, a class cannot be imported.
    """
    moves = trusted or str(device) != "cpu"
    if moves:  # not at the top: a checkpoint of numpy arrays opens without torch
        from rllib_ckpt.state.devices import check_device, to_device

        check_device(device)
    place = locate(path)
    is_file = place.exists() and not place.is_dir()
    if is_file:
        _match_with_manifest(place)
    with reader.opened(place) if is_file else newest.opened(place) as source:
        source.check_unread()
        data = (folder := Folder(source, trusted)).tree()
    if missing := folder.findings.missing:
        raise CheckpointError(
            f"{place} needs what cannot be imported here:",
            *(f"{name} ({why})" for name, why in missing.items()),
            "Install it, or leave out `trusted=True` to get inert records in its place.",
        )
    return to_device(data, device) if moves else data


def _match_with_manifest(file: Location) -> None:
    """Checks one file against the manifest of the checkpoint around it, if there is one."""
    if file.name != MANIFEST and (home := finding.around(file)):
        name = posixpath.relpath(file.path, home.path)
        with reader.opened(home, strict=False) as source:
            for error in source.damage(name.__eq__):
                if error.file == name:
                    raise CheckpointError(str(error), "To look into it, load a copy of the file.")
