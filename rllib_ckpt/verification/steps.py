"""The save and the restore of a check. An error in one is a finding only if it is evidence."""

import os
import re
import traceback
from collections.abc import Callable

from ray.exceptions import RayError

from rllib_ckpt.rllib.copying import stand_ins
from rllib_ckpt.rllib.ray_internals import pickling
from rllib_ckpt.rllib.ray_internals.origins import is_users_module
from rllib_ckpt.rllib.ray_internals.shortages import shortage_in
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.verification import obstacles
from rllib_ckpt.verification.report import Report

# The twin has one runner and no actors.
_LACKING = re.compile(r"(eval_)?(env_runner_group|workers)|eval_env_runner|foreach_\w+")
_OF_THE_PROCESS = re.compile(r"CUDA|NVIDIA|ImportError|NameError|NameNotFound|ModuleNotFound")


def saves(report: Report, save: Callable[[], object], made_from: object) -> bool:
    """`made_from` has the classes and arguments that stock's checkpoints hold too."""
    try:
        save()
    except Exception as error:
        if shortage_in(error):
            report.not_checked("the save", obstacles.explained(error))
        elif not _pickles(made_from):
            report.not_checked(
                "the save",
                f"this run cannot be saved, by stock RLlib either ({obstacles.brief(error)}). "
                "Take what does not pickle out of the config, its classes' globals and the "
                "connectors' arguments.",
            )
        else:
            report.differences.append(_failed("save", error))
        return False
    return True


def restores(report: Report, restore: Callable[[], object], folder: str | None = None) -> bool:
    with stand_ins.watching(used := list[str]()):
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
            if _OF_THE_PROCESS.search(f"{type(error).__name__} {error}"):
                used.append("a GPU, or something else that the training process has")
            if shortage or obstacles.blames_stand_in(error, used):
                report.not_checked("the restore", obstacles.explained(shortage or error, used))
            else:
                report.differences.append(_failed("restore", error))
            return False
    return True


def _needs_actors(error: BaseException) -> bool:
    """Whether it came from Ray's core, or from code of the user's that goes through the runners."""
    while error.__cause__ is not None:
        error = error.__cause__
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("rllib_ckpt."):
            break
        if is_users_module(module) and any(map(_LACKING.fullmatch, frame.f_code.co_names)):
            return True
    return isinstance(error, RayError)


def _failed(step: str, error: Exception) -> Difference:
    return Difference(step, "no error", f"{type(error).__name__}: {error}")


def _pickles(value: object) -> bool:
    try:
        pickling.dumps(value)
    except Exception:
        return False
    return True
