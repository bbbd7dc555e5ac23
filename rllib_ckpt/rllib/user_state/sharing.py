"""What the objects of one process share, over all the parts of one build, save or restore.

Attributes are pickled in pieces, and one object may lie in several. If it is from the build, it is
known by its `Origin`, and is filled in place. If it came later, it is known by the first piece that
holds it.
"""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from rllib_ckpt.state.tree import Path

T = TypeVar("T")


class Origin(NamedTuple):
    """Where an object was at the build."""

    home: str  # empty for that of the piece itself
    key: str  # of the owner
    path: Path


@dataclasses.dataclass
class Session:
    """One build, save or restore in one process."""

    place: str = ""  # tells the processes of a run apart. Without one, nothing is shared.
    is_restore: bool = False
    # By a lasting name: the parts of this process on which a baseline is kept.
    find_homes: Callable[[], dict[str, object]] = dict
    results: dict[tuple[object, ...], tuple[object, Any]] = dataclasses.field(default_factory=dict)

    # At a save
    dumps: list[tuple[str, object, Any]] = dataclasses.field(default_factory=list)  # token, holder
    # By the id of an attribute's value: those of the homes whose objects hold it.
    holders: dict[int, set[int]] = dataclasses.field(default_factory=lambda: defaultdict(set))

    # At a restore
    loaded: dict[str, Any] = dataclasses.field(default_factory=dict)  # by the token of a piece
    repeated: set[str] = dataclasses.field(default_factory=set)  # pieces that several objects hold
    # Those that several pieces hold, by the token of the first and their places in its pickle.
    objects: dict[str, dict[int, object]] = dataclasses.field(default_factory=dict)
    of_classes: set[tuple[int, str]] = dataclasses.field(default_factory=set)  # filled already

    @functools.cached_property
    def homes(self) -> dict[str, object]:
        return self.find_homes()

    def once(self, job: object, obj: object, compute: Callable[[], T]) -> T:
        """Returns the result of a job on one object, however many others hold that object."""
        if (job, id(obj)) not in self.results:
            self.results[job, id(obj)] = obj, compute()
        return self.results[job, id(obj)][1]

    def note_change(self, filled: Collection[int] | None = None) -> None:
        """Forgets all results but the digests of arrays whose ids are not among the `filled`."""
        for key in list(self.results):
            if filled is None or key[0] != "digest" or key[1] in filled:
                del self.results[key]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy of its holder has no use for it


_current: ContextVar[Session | None] = ContextVar("session", default=None)


def current() -> Session:
    return _current.get() or Session()


@contextlib.contextmanager
def together(session: Session | None = None) -> Iterator[Session]:
    """Joins the session under way if both save or both restore, and else begins `session`."""
    outer, session = _current.get(), session or Session()
    with apart(outer if outer and outer.is_restore == session.is_restore else session) as found:
        yield found


@contextlib.contextmanager
def apart(session: Session | None = None) -> Iterator[Session]:
    token = _current.set(session := session or Session())
    try:
        yield session
    finally:
        _current.reset(token)
