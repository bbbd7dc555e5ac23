"""PENDING: the folder that keeps a new checkpoint whole while its files replace the old ones.

Some mounts move a folder object by object, and on others we have to. A kill can therefore leave
a part of PENDING, on its way in or out. Its name proves nothing: it counts only while it matches
its own manifest. The folder around it is changed only during that time.
"""

import contextlib
import errno
import os

from rllib_ckpt.errors import logger
from rllib_ckpt.storage import disk, locks, manifest, reader
from rllib_ckpt.storage.location import locate
from rllib_ckpt.storage.names import DRAFT, MANIFEST, PENDING, is_scratch


def draft_path(target: str) -> str:
    """An unused name that readers ignore and that the next save removes."""
    return os.path.join(target, f"{DRAFT}-{os.urandom(4).hex()}")


def publish_pending(target: str, durable: bool, spared: str | None = None) -> None:
    """Finish a killed save if it had committed, and remove what it left but the draft `spared`."""
    pending = locate(target) / PENDING
    if reader.is_whole(pending) and (stated := manifest.read(pending)):
        publish(target, [*stated["files"], MANIFEST], durable)
    for name in filter(is_scratch, os.listdir(target)):
        path = os.path.join(target, name)
        with locks.on_leftover(path) as left:
            if left and path != spared:  # else it is the draft of a save under way
                disk.remove(path)


def commit(draft: str, target: str, names: list[str], durable: bool) -> None:
    """Make the sealed `draft` PENDING. `names` are its files, with the manifest last."""
    pending = os.path.join(target, PENDING)
    try:
        os.rename(draft, pending)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST) and os.path.exists(pending):
            raise  # it is another writer's, on a filesystem without locks
        try:
            disk.raise_if_full(error)
            _move_files(draft, pending, names, durable)
        except BaseException:
            disk.remove(pending)
            raise
    if durable:
        disk.flush_folders([target, os.path.dirname(target)])


def publish(target: str, names: list[str], durable: bool) -> None:
    """Put the files of a whole PENDING in RLlib's places. It is safe to repeat after a kill."""
    pending = os.path.join(target, PENDING)
    for name in manifest.listed(locate(target)).keys() - names:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(target, name))
            os.removedirs(os.path.dirname(os.path.join(target, name)))  # only if empty
    folders = disk.folders_of(target, names)
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
    spare, can_swap = draft_path(target), True
    # The manifest goes first, as on an object store, so that a mix never matches it.
    for name in reversed(names):
        source, place = os.path.join(pending, name), os.path.join(target, name)
        can_swap = can_swap and _swap_in(source, place, spare, durable)
        if not can_swap:
            disk.copy(source, place, durable)
    if durable:
        disk.flush_folders(folders)
    _retire(target, durable)


def _move_files(draft: str, pending: str, names: list[str], durable: bool) -> None:
    folders = disk.folders_of(pending, names)
    for folder in folders:
        os.makedirs(folder, exist_ok=True)
    for name in names:
        source, place = os.path.join(draft, name), os.path.join(pending, name)
        if os.path.exists(place) and not os.path.exists(source):
            continue  # the mount had moved it before it gave up on the folder
        if not disk.allowed(os.rename, source, place):
            disk.copy(source, place, durable)
            disk.remove(source)
    if durable:
        disk.flush_folders(folders)


def _swap_in(source: str, place: str, spare: str, durable: bool) -> bool:
    """Give `place` the contents of `source` in one step. False if the mount cannot."""
    if disk.link(source, place):
        return True
    try:
        if not disk.link(source, spare):
            disk.copy(source, spare, durable)
        return disk.allowed(os.replace, spare, place)
    finally:
        if os.path.lexists(spare):  # also after a link was renamed onto its twin
            disk.remove(spare)


def _retire(target: str, durable: bool) -> None:
    pending, done = os.path.join(target, PENDING), draft_path(target)
    try:
        os.rename(pending, done)
    except OSError:
        disk.remove(pending)
    if durable:
        disk.flush_folders([target])
    disk.remove(done)
    if os.path.exists(pending):
        logger.warning(
            "The checkpoint in %s is saved, but the hidden copies beside it cannot be deleted. "
            "Allow deleting on the mount, or save to the bucket's URI.",
            target,
        )
