"""The save and the restore of a check. An error in one is a finding only if it is evidence."""

import os
from collections.abc import Callable

from rllib_ckpt.rllib import pickling, stand_ins
from rllib_ckpt.rllib.shortages import shortage_in
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.verification import obstacles
from rllib_ckpt.verification.report import Report


def saves(report: Report, save: Callable[[], object], made_from: object) -> bool:
    """`made_from` is the class and the config, which stock's checkpoints hold too."""
    try:
        save()
    except Exception as error:
        if shortage_in(error):
            report.not_checked("the save", obstacles.explained(error))
        elif not _pickles(made_from):
            report.not_checked(
                "the save",
                f"this run cannot be saved, by stock RLlib either ({obstacles.brief(error)}). Take "
                "what does not pickle out of the config and its classes' globals.",
            )
        else:
            report.differences.append(_failed("save", error))
        return False
    return True


def restores(report: Report, restore: Callable[[], object], folder: str | None = None) -> bool:
    with stand_ins.watching() as used:
        try:
            restore()
        except Exception as error:
            shortage = shortage_in(error)
            if isinstance(shortage, FileNotFoundError):  # which the save should have written
                shortage = None
            if folder and not os.path.isdir(folder):
                shortage = FileNotFoundError("the checkpoint was removed during the check")
            if shortage or obstacles.blames_stand_in(error, used):
                report.not_checked("the restore", obstacles.explained(shortage or error, used))
            else:
                report.differences.append(_failed("restore", error))
            return False
    return True


def _failed(step: str, error: Exception) -> Difference:
    return Difference(step, "no error", f"{type(error).__name__}: {error}")


def _pickles(value: object) -> bool:
    try:
        pickling.dumps(value)
    except Exception:
        return False
    return True
