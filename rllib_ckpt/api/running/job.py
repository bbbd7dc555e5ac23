"""One Algorithm at work in a run's folder: its resume and its saves."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from rllib_ckpt import schema
from rllib_ckpt.api.running.folder import Retention, RunFolder
from rllib_ckpt.errors import UsageError, logger, printable
from rllib_ckpt.reading import listing, newest, results
from rllib_ckpt.rllib.checkpointer import RunSave, checkpointer_of
from rllib_ckpt.rllib.ray_types import Algorithm
from rllib_ckpt.rllib.restore import uses_buffers
from rllib_ckpt.storage import background, stamps, unfinished
from rllib_ckpt.storage.location import Location


class Job:
    """The caller holds the folder's lock."""

    def __init__(self, folder: RunFolder, retention: Retention, algorithm: Algorithm) -> None:
        if not hasattr(algorithm, "_ckpt"):
            raise UsageError(
                "Run takes an Algorithm that was built from an enabled config, as in "
                f"`rllib_ckpt.enable(config).build_algo()`, and not a {type(algorithm).__name__}."
            )
        self.folder, self.retention, self.algorithm = folder, retention, algorithm
        self.checkpointer = checkpointer_of(algorithm)
        place = folder.place
        self.key = os.path.realpath(place.path) if place.is_local else str(place)

    @property
    def has_joined(self) -> bool:
        """Whether the folder's checkpoints are this Algorithm's own past."""
        return self.key in self.checkpointer.run_folders

    @property
    def current(self) -> Location | None:
        """The checkpoint that it has last written or resumed from."""
        return self.checkpointer.run_folders.get(self.key)

    def leave(self) -> None:
        self.checkpointer.run_folders.pop(self.key, None)

    @stamps.remembering()
    def resume(self) -> bool:
        background.join_all()
        place, found = self.folder.place, self.folder.found()
        start = newest.newest_good(place, found, uses_buffers(self.algorithm)) if found else None
        if start:
            self.algorithm.restore(start)
            message = f"Resumed from {start} at iteration {self.algorithm.iteration}."
        else:
            message = f"Starting afresh, as {place} holds no checkpoint."
            if iteration := self.algorithm.iteration:
                message += f" The Algorithm is at iteration {iteration}, and counts on from there."
        logger.warning("%s", printable(message))
        self.checkpointer.run_folders[self.key] = self.checkpointer.replaceable = start
        self.folder.tidy(self.retention, self.algorithm.iteration)  # the last job may not have
        return start is not None

    def later_checkpoint(self) -> Location | None:
        later = [e.place for e in self.folder.entries() if e.iteration > self.algorithm.iteration]
        buffers = uses_buffers(self.algorithm)
        return next((place for place in reversed(later) if not newest.faults(place, buffers)), None)

    def save(
        self,
        result: Mapping[str, Any] | None = None,
        approve: Callable[[], None] = lambda: None,
        when_written: Callable[[Location], None] = lambda _: None,
    ) -> Location:
        """`approve` may raise once the state is captured, and then nothing is written."""
        self.checkpointer.writer.wait()
        iteration = self.algorithm.iteration
        if not self.has_joined and (later := self.later_checkpoint()):
            raise UsageError(
                f"This Algorithm is at iteration {iteration}, and {later} is later, so the next "
                "resume would pass over this save. Call `resume` first, or use another folder."
            )
        self.checkpointer.run_folders.setdefault(self.key, None)
        target = self.folder.next_place(iteration, self.checkpointer.replaceable)
        numbers = self._numbers(result, target)
        record: schema.RunRecord = {
            "id": self.folder.run_id(),
            "name": target.name,
            "best": self.retention.best,
            "mode": self.retention.mode,
            "metrics": results.finite(numbers),
        }
        finish = functools.partial(self._finish, target, iteration, when_written)
        unfinished.mark(target)
        try:
            with self.checkpointer.doing(RunSave(target, record, numbers, approve, finish)):
                # The user's own `save` expects text.
                self.algorithm.save(target.path if target.is_local else target)
        except Exception:
            self.checkpointer.writer.join()
            self.folder.tidy(Retention(None, None, "max"), iteration)
            raise
        return target

    def _numbers(self, result: Mapping[str, Any] | None, target: Location) -> results.Numbers:
        """A second save of one iteration keeps the scores that the first was given."""
        earlier, replaceable = {}, self.checkpointer.replaceable
        if replaceable and replaceable.path == target.path:
            earlier = results.recorded(listing.entries([target])[0].facts)
        if result is None:
            return self.checkpointer.numbers(self.algorithm.iteration) | earlier
        return earlier | results.numbers(result)

    def _finish(
        self, target: Location, iteration: int, when_written: Callable[[Location], None]
    ) -> None:
        """In the writer's thread, for a background save."""
        self.checkpointer.run_folders[self.key] = self.checkpointer.replaceable = target
        when_written(target)
        self.folder.tidy(self.retention, iteration, target)
