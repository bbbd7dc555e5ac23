"""Why a step of the check could not be done, in words that say what to do about it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from rllib_ckpt import interrupts
from rllib_ckpt.errors import Unavailable, shortened
from rllib_ckpt.rllib.copying.stand_ins import Absent
from rllib_ckpt.rllib.ray_internals.shortages import is_of_disk, is_of_memory, shortage_in

_WITHOUT_COPIES = "`rllib_ckpt.testing.assert_resumes_exactly` tests a real resume instead."


class NotChecked(Exception):
    """Its text says why, and what to do."""


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """For work in the training process. Signals wait, so that no handler's error is taken for one
    of the check's."""
    with interrupts.held():
        try:
            yield
        except Exception as error:
            raise NotChecked(explained(error)) from error


def explained(error: BaseException, used: list[str] | None = None) -> str:
    """`used` names the stand-ins that the user's code touched before the error."""
    if isinstance(error, NotChecked):
        return str(error)
    cause = shortage_in(error)
    if cause is not None and is_of_memory(cause):
        return (
            f"there is too little memory ({brief(cause)}). Give the Algorithm's process more, or "
            "turn the check off with `verify_every=0`."
        )
    if cause is not None and is_of_disk(cause) and not used:
        reason = getattr(cause, "strerror", None) or brief(cause)
        folder = tempfile.tempdir or os.environ.get("TMPDIR", "")
        return (
            f"a file cannot be used ({reason}). The check works in the temp folder {folder}: make "
            "sure that it exists and has room, or set TMPDIR to another."
        )
    if isinstance(cause, Unavailable):
        return shortened(cause, 400)
    if used:
        return f"the code needs {used[0]}, which a copy lacks ({brief(error)}). {_WITHOUT_COPIES}"
    return f"it does not work on copies of this run ({brief(error)}). {_WITHOUT_COPIES}"


def uncopied(kind: str) -> str:
    return f"a {kind} cannot be copied, and is not saved. Keep its state in values that pickle."


def blames_stand_in(error: BaseException, used: list[str]) -> bool:
    return bool(used) or any(word in str(error) for word in (Absent.__name__, "stand-in for"))


def brief(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return shortened(f"{type(error).__name__}: {first_line}".rstrip(": "), 300)
