"""Replacing a checkpoint all at once, in a folder that may also hold the user's files.

Swapping the whole folder would be simpler, but it fails for a mount point or the working
directory, and moves files that are not ours. So everything happens inside the folder:

1. The files and the manifest are written to a hidden draft folder, and flushed.
2. The draft becomes PENDING. This is the commit: readers prefer PENDING while it is whole.
3. Its files are hard-linked or copied into RLlib's usual places, and PENDING is removed.

Readers are kept out only during steps 2 and 3, so a save that hangs holds up none. A draft has a
lock of its own, which tells another save that it was not left by a kill.

For an object store the draft is a local folder, and `uploading.py` does steps 2 and 3.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.schema import Facts
from rllib_ckpt.storage import disk, locks, manifest, pending, uploading
from rllib_ckpt.storage.files import FolderSink
from rllib_ckpt.storage.location import Location, io_errors, locate
from rllib_ckpt.storage.names import ALGORITHM_STATE, MANIFEST
from rllib_ckpt.storage.reader import locked, whole


class Draft(FolderSink):
    """A checkpoint being written. Files that others put in its folder become part of it."""

    def __init__(self, folder: str, durable: bool = False) -> None:
        super().__init__(folder, durable)
        self.facts: Facts = {}
        self.takes_buffers = True  # unless the disk has no room for the replay buffers
        self.flushed: set[str] = set()  # links to files that are on the disk already

    def seal(self) -> list[str]:
        names = (here := locate(self.folder)).files()
        if lost := sorted(self.entries.keys() - set(names)):
            raise CheckpointError(f"{lost[0]} vanished during the save. Is another one under way?")
        entries = {}
        for name in names:
            entry = self.entries.get(name)
            unchanged = entry and entry["size"] == os.path.getsize((here / name).path)
            entries[name] = entry if entry and unchanged else manifest.measure(here / name)
        # A user's `save_checkpoint` may have put a file of its own in the place of a buffer's.
        replaced = {name for name, entry in self.entries.items() if entries[name] is not entry}
        if buffers := self.facts.get("buffers"):
            ours = [name for name in buffers if f"{name}.pkl" not in replaced]
            self.facts = {**self.facts, "buffers": ours}
        with self.open(MANIFEST) as stream:
            stream.write(manifest.encode(self.facts, entries))
        return [*names, MANIFEST]


@contextlib.contextmanager
def replacing(target: Location, durable: bool = True, at_once: bool = False) -> Iterator[Draft]:
    """A draft that becomes the checkpoint at `target` if the block ends without an error.

    With `at_once`, only the end of the block waits for readers, and clears up after a killed save.
    """
    if not target.is_local:
        with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
            yield (draft := Draft(folder))
            _refuse_non_finite(draft, target)
            uploading.upload(locate(folder), draft.seal(), target)
        return
    if os.path.isfile(target.path):
        raise UsageError(f"Cannot save to {target}: it is a file, and a checkpoint is a folder.")
    action = f"save to {target}"
    with io_errors(action):
        os.makedirs(target.path, exist_ok=True)
    with contextlib.ExitStack() as drafting:
        with io_errors(action), contextlib.ExitStack() as alone:
            if not at_once:
                alone.enter_context(locked(target, exclusive=True))
                pending.publish_pending(target.path, durable)
            drafting.callback(disk.remove, folder := pending.draft_path(target.path))
            drafting.enter_context(locks.new_draft(folder))
        yield (draft := Draft(folder, durable))
        with io_errors(action):
            names = draft.seal()
            if durable:
                unflushed = [name for name in names if name not in draft.flushed]
                disk.flush_files(os.path.join(folder, name) for name in unflushed)
                disk.flush_folders(disk.folders_of(folder, names))
            with locked(target, exclusive=True):
                if at_once:
                    pending.publish_pending(target.path, durable, spared=folder)
                _refuse_non_finite(draft, target)
                pending.commit(folder, target.path, names, durable)
                pending.publish(target.path, names, durable)


def _refuse_non_finite(draft: Draft, target: Location) -> None:
    if draft.facts.get("non_finite") and (whole(target) / ALGORITHM_STATE).exists():
        raise CheckpointError(
            f"{draft.facts['non_finite'][0]} holds NaN or Inf, so the checkpoint in {target} "
            "was left as it is. Save to a new folder to keep these weights for study."
        )
