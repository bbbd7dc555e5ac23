"""The commit of a save in an object store, which has no locks or renames.

The steps are those of `commit.py`. The draft is a local folder, step 2 is an upload, and the store
itself copies in step 3. If there is no checkpoint to lose, PENDING is left out. Files move side by
side, but for the manifest, which moves alone: before all of them, or after.
"""

import contextlib
import itertools
import posixpath
from collections.abc import Collection, Iterator

from rllib_ckpt.errors import CheckpointError, StorageError, logger, printable
from rllib_ckpt.storage import manifest, parallel, reader, remembered
from rllib_ckpt.storage.location import CHUNK, Location, RequestError, copy_file, is_refusal
from rllib_ckpt.storage.names import MANIFEST, PENDING, is_rllib_file, is_scratch

_PART = 10 << 20  # bytes that pyarrow sets aside for each upload to S3


def commit(draft: Location, names: list[str], target: Location) -> None:
    """Commits a sealed draft to a store. `names` are the draft's files, with the manifest last."""
    remembered.outdate(target.fs, target.path)
    pending, present, sizes = target / PENDING, target.entries(), _sizes(draft)
    if any(each.base_name == PENDING for each in present):
        # An earlier save has failed, and this may be the only whole copy.
        if reader.is_whole(pending) and (stated := manifest.read(pending)):
            _publish([*stated["files"], MANIFEST], _sizes(pending), target)
        with _as_allowed(target):
            pending.delete_folder()
    if not present or not any(name in names or is_rllib_file(name) for name in _sizes(target)):
        # With the manifest first, a part is never taken for a stock checkpoint.
        _send(draft, names[::-1], sizes, target)
        return
    _send(draft, names, sizes, pending)
    _publish(names, sizes, target)
    with _as_allowed(target):
        pending.delete_folder()


def _send(draft: Location, names: list[str], sizes: dict[str, int], folder: Location) -> None:
    """Uploads files. If it fails, it takes back what it has sent, as far as the store lets it."""
    try:
        _copy(draft, names, sizes, folder)
    except CheckpointError:
        with contextlib.suppress(CheckpointError):
            _delete(folder, names[::-1])
        raise


def _publish(names: list[str], sizes: dict[str, int], target: Location) -> None:
    """Copies the files of a whole PENDING into their places. It is safe to repeat."""
    with _as_allowed(target):  # first, since only the old manifest tells what is stale
        _delete(target, manifest.listed(target).keys() - names)
    _copy(target / PENDING, names[::-1], sizes, target)


def _copy(source: Location, names: list[str], sent: dict[str, int], target: Location) -> None:
    for stage in _stages(names):
        parallel.each(
            target.fs,
            lambda name: copy_file(source / name, target / name, sent.get(name)),
            sorted(stage, key=lambda name: sent.get(name, 0)),  # so that none waits for memory
            lambda name: min(sent.get(name, 0) + _PART * source.is_local, CHUNK),
        )
    arrived = _sizes(target)
    for name in names:
        if name not in arrived or arrived[name] != sent.get(name):
            found = f"{arrived[name]} bytes" if name in arrived else "no such file"
            raise RequestError(
                f"Cannot write {target / name}: expected {sent.get(name)} bytes in the store, "
                f"found {found}. Save again, and let only one job save there."
            )


def _delete(folder: Location, names: Collection[str]) -> None:
    """Deletes those files, and the subfolders that they leave empty."""
    if not names:
        return
    present, emptied = set(_sizes(folder)), set()
    for stage in _stages(names):
        parallel.each(folder.fs, Location.delete, (folder / n for n in stage if n in present))
    for name in names:
        while name := posixpath.dirname(name):
            emptied.add(name)
    for inner in sorted(emptied):
        is_empty = not any(name.startswith(f"{inner}/") for name in present.difference(names))
        if is_empty and (folder / inner).is_dir():
            (folder / inner).delete_folder()


def _stages(names: Collection[str]) -> list[list[str]]:
    """Cuts the names, in their order, into those before the manifest, itself, and those after."""
    return [list(stage) for _, stage in itertools.groupby(names, MANIFEST.__eq__)]


def _sizes(folder: Location) -> dict[str, int]:
    """Returns the files' sizes.

    Unlike a reader, a save has no need to mind an odd name in the listing.
    """
    files = [each for each in folder.entries(recursive=True) if each.is_file]
    prefix = f"{remembered.key(folder.path)}/"
    named = {remembered.key(each.path).removeprefix(prefix): each.size for each in files}
    return {name: size for name, size in named.items() if not is_scratch(name)}


@contextlib.contextmanager
def _as_allowed(target: Location) -> Iterator[None]:
    """Turns a refusal into a warning, since a key may be allowed to write but not to delete."""
    try:
        yield
    except StorageError as error:
        if not is_refusal(error):
            raise
        logger.warning("Files of earlier saves stay in %s. %s", printable(target), error)
