"""Putting a sealed draft into an object store, or another filesystem without locks or renames.

Where there is a checkpoint to lose, the files go to PENDING first, which readers prefer once it is
whole. The store then copies them into their places. So one of the two is whole at every moment.
"""

import contextlib
import posixpath
from collections.abc import Collection, Iterator

from rllib_ckpt.errors import CheckpointError, StorageError, logger, printable
from rllib_ckpt.storage import answers, manifest, reader
from rllib_ckpt.storage.location import Location, RequestError, copy_file, is_refusal
from rllib_ckpt.storage.names import MANIFEST, PENDING, is_rllib_file, is_scratch


def upload(draft: Location, names: list[str], target: Location) -> None:
    """`names` are the draft's files, with the manifest last."""
    answers.outdate(target.fs, target.path)
    pending, present = target / PENDING, target.entries()
    if any(each.base_name == PENDING for each in present):
        # An earlier save has failed, and this may be the only whole copy.
        if reader.is_whole(pending) and (stated := manifest.read(pending)):
            _publish([*stated["files"], MANIFEST], target)
        with _as_allowed(target):
            pending.delete_folder()
    if not present or not any(name in names or is_rllib_file(name) for name in _sizes(target)):
        # With the manifest first, a part is never taken for a stock checkpoint.
        _send(draft, names[::-1], target)
        return
    _send(draft, names, pending)
    _publish(names, target)
    with _as_allowed(target):
        pending.delete_folder()


def _send(draft: Location, names: list[str], folder: Location) -> None:
    """If it fails, it takes back what it has sent, as far as the store lets it."""
    try:
        _copy(draft, names, folder)
    except CheckpointError:
        with contextlib.suppress(CheckpointError):
            _delete(folder, names[::-1])
        raise


def _publish(names: list[str], target: Location) -> None:
    """From a whole PENDING. It is safe to repeat."""
    with _as_allowed(target):  # first, since only the old manifest tells what is stale
        _delete(target, manifest.listed(target).keys() - names)
    _copy(target / PENDING, names[::-1], target)


def _copy(source: Location, names: list[str], target: Location) -> None:
    for name in names:
        copy_file(source / name, target / name)
    sent, arrived = _sizes(source), _sizes(target)
    for name in names:
        if name not in arrived or arrived[name] != sent.get(name):
            found = f"{arrived[name]} bytes" if name in arrived else "no such file"
            raise RequestError(
                f"Cannot write {target / name}: expected {sent.get(name)} bytes in the store, "
                f"found {found}. Save again, and let only one job save there."
            )


def _delete(folder: Location, names: Collection[str]) -> None:
    """Those files, and the subfolders that they leave empty."""
    if not names:
        return
    present, emptied = set(_sizes(folder)), set()
    for name in names:
        if name in present:
            (folder / name).delete()
        while name := posixpath.dirname(name):
            emptied.add(name)
    for inner in sorted(emptied):
        is_empty = not any(name.startswith(f"{inner}/") for name in present.difference(names))
        if is_empty and (folder / inner).is_dir():
            (folder / inner).delete_folder()


def _sizes(folder: Location) -> dict[str, int]:
    """Unlike a reader, a save has no need to mind an odd name in the listing."""
    files = [each for each in folder.entries(recursive=True) if each.is_file]
    prefix = f"{answers.key(folder.path)}/"
    named = {answers.key(each.path).removeprefix(prefix): each.size for each in files}
    return {name: size for name, size in named.items() if not is_scratch(name)}


@contextlib.contextmanager
def _as_allowed(target: Location) -> Iterator[None]:
    """A key may be allowed to write but not to delete."""
    try:
        yield
    except StorageError as error:
        if not is_refusal(error):
            raise
        logger.warning("Files of earlier saves stay in %s. %s", printable(target), error)
