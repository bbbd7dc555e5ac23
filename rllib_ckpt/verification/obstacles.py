"""Errors in a check. One is a finding only if it is evidence that the checkpoint is wrong.

Any other is explained in words that say what to do about it.
"""

import contextlib
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator

from ray.exceptions import RayError

from rllib_ckpt import interrupts
from rllib_ckpt.errors import Unavailable, shortened
from rllib_ckpt.rllib.pickling import copies, pickler
from rllib_ckpt.rllib.remote import is_of_disk, is_of_memory, shortage_in
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.state.origins import is_ours, is_users_code
from rllib_ckpt.verification.report import Report

# The twin has one runner and no actors, and so lacks these, and what any `foreach_...` goes over.
_LACKING = {
    *("env_runner_group", "eval_env_runner_group", "eval_env_runner"),
    *("workers", "eval_workers"),
}
# Words of errors. The check process has no GPU, and lacks what the script has told a library.
_OF_THE_PROCESS = (
    *("CUDA", "NVIDIA", "Weights only", "NameNotFound", "ModuleNotFound"),
    *("ImportError", "NameError", "RecursionError"),
)
_WITHOUT_COPIES = "`rllib_ckpt.testing.assert_resumes_exactly` tests a real resume instead."


def saves(report: Report, save: Callable[[], object], made_from: object) -> bool:
    """Runs `save`, and returns whether it worked.

    `made_from` has the classes and arguments that stock's checkpoints hold too.
    """
    try:
        save()
    except Exception as error:
        if shortage_in(error):
            report.not_checked("the save", explained(error))
        elif not _pickles(made_from):
            report.not_checked(
                "the save",
                f"this run cannot be saved, by stock RLlib either ({brief(error)}). "
                "Take what does not pickle out of the config, its classes' globals and the "
                "connectors' arguments.",
            )
        else:
            report.differences.append(_failed("save", error))
        return False
    return True


def restores(report: Report, restore: Callable[[], object], folder: str | None = None) -> bool:
    """Runs `restore`, and returns whether it worked."""
    with copies.watching_stand_ins(used := list[str]()):
        try:
            restore()
        except Exception as error:
            shortage = shortage_in(error)
            if isinstance(shortage, FileNotFoundError):  # which the save should have written
                shortage = None
            if folder and not os.path.isdir(folder):
                shortage = FileNotFoundError("the checkpoint was removed during the check")
            if _needs_actors(error):
                used.append("its other runners or actors")
            if any(word in f"{type(error).__name__} {error}" for word in _OF_THE_PROCESS):
                used.append("a GPU, or something else that the training process has")
            if shortage or used or "Absent" in str(error) or "stand-in for" in str(error):
                report.not_checked("the restore", explained(shortage or error, used))
            else:
                report.differences.append(_failed("restore", error))
            return False
    return True


def _needs_actors(error: BaseException) -> bool:
    """Tells whether it came from Ray's core, or from the user's code that uses the runners."""
    while error.__cause__ is not None:
        error = error.__cause__
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if is_ours(module):
            break
        # Not those of its inner functions, which have frames of their own if they are running.
        names = frame.f_code.co_names if is_users_code(module) else ()
        if any(name in _LACKING or name.startswith("foreach_") for name in names):
            return True
    return isinstance(error, RayError)


def _failed(step: str, error: Exception) -> Difference:
    return Difference(step, "no error", f"{type(error).__name__}: {error}")


def _pickles(value: object) -> bool:
    try:
        pickler.dumps(value)
    except Exception:
        return False
    return True


class NotChecked(Exception):
    """The check could not be made. Its text says why, and what to do."""


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """Turns an error of work in the training process into `NotChecked`.

    Signals wait, so that no handler's error is taken for one of the check's.
    """
    with interrupts.held():
        try:
            yield
        except Exception as error:
            raise NotChecked(explained(error)) from error


def explained(error: BaseException, used: list[str] | None = None) -> str:
    """Returns its cause and remedy. `used` names the stand-ins that the user's code touched."""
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


def brief(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return shortened(f"{type(error).__name__}: {first_line}".rstrip(": "), 300)
