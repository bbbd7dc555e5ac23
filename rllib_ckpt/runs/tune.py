"""Tune's callback: the checks of all trials in one place, and what a scheduler has been told."""

import json
import pickle
from pathlib import Path
from typing import Any

from ray.tune import Callback
from ray.tune.schedulers import AsyncHyperBandScheduler, MedianStoppingRule, TrialScheduler
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rllib_ckpt.errors import CheckpointError, UsageError, logger, shortened
from rllib_ckpt.reading.releases import results
from rllib_ckpt.rllib.under_tune import FALLBACK, SAVED_CHECK
from rllib_ckpt.storage.location import locate
from rllib_ckpt.verification.callback import RESULT_KEY, summary
from rllib_ckpt.verification.report import CheckFailed

SUMMARY_FILE = "checkpoint_checks.json"


class TuneCallback(Callback):
    """Gathers each trial's checks into the experiment's `checkpoint_checks.json`, and a table.

    The file has `ok`, `complete` and `trials`. Each trial has `ok`, `complete`, a count of the
    `failed`, and its `checks`. Those are summaries as `VerifyCallback` gives them, whose `kind` is
    "periodic", "saved" or "error". The callback also logs each trial's `checkpoint_fallback`, the
    key by which a result says that the trial went back from a damaged checkpoint.

    The checks themselves run in the trials. Recording them never ends the experiment. An error in
    the part for the scheduler does, as that would otherwise decide wrongly.

    Args:
        scheduler: The `ASHAScheduler` or `MedianStoppingRule` that `TuneConfig` is given. Tune
            saves no scheduler's state, so after `Tuner.restore` this tells it the earlier results.
            Leaving it out gives no warning, since Tune does not show a callback the scheduler.
            ASHA with several `brackets` draws each trial's anew, and the median rule forgets which
            trials it had paused. HyperBand and PBT are refused: they act on the trials as they take
            a result, and Tune restores a paused trial as a running one.
    """

    # On the class, since an experiment may hold a callback that was pickled without them.
    _scheduler: TrialScheduler | None = None
    _is_restored = False

    def __init__(self, scheduler: TrialScheduler | None = None) -> None:
        if not isinstance(scheduler, AsyncHyperBandScheduler | MedianStoppingRule | None):
            raise UsageError(
                "TuneCallback brings back the state of an ASHAScheduler or a MedianStoppingRule "
                f"object, and was given a {type(scheduler).__name__}. Call it without a scheduler."
            )
        self._checks: dict[str, list[dict[str, Any]]] = {}
        self._scheduler = scheduler
        # By trial id: what the scheduler was told, and how much of it leads to the last checkpoint.
        self._told: dict[str, dict[str, Any]] = {"results": {}, "saved": {}}

    def on_step_begin(self, *, trials: list[Any], **info: Any) -> None:
        # `set_state` comes before Tune adds the trials to the scheduler.
        if self._is_restored and self._scheduler:
            self._is_restored = False
            _tell_again(self._scheduler, self._told, trials)

    def on_trial_result(self, *, trial: Any, result: dict[str, Any], **info: Any) -> None:
        if fallback := result.get(FALLBACK):
            logger.warning("Trial %s: %s", trial.trial_id, fallback)
        self._record(trial, "periodic", lambda: result.get(RESULT_KEY))
        if self._scheduler:
            numbers = results.numbers(result)
            # A result that meets `stop` reaches the scheduler only as the trial's last.
            is_last = trial.should_stop({**numbers, "done": False})
            if not is_last and (read := _read(self._scheduler, numbers)):
                self._told["results"].setdefault(trial.trial_id, []).append(read)

    def on_trial_save(self, *, trial: Any, **info: Any) -> None:
        def check() -> dict[str, Any] | None:
            saved = trial.run_metadata.checkpoint_manager.latest_checkpoint_result
            found = saved.metrics.get(SAVED_CHECK)
            return found and {**found, "checkpoint": locate(saved).name}

        self._record(trial, "saved", check)
        if self._scheduler:
            self._told["saved"][trial.trial_id] = len(self._told["results"].get(trial.trial_id, ()))

    def on_trial_error(self, *, trial: Any, **info: Any) -> None:
        def check() -> dict[str, Any] | None:
            if not trial.pickled_error_file:
                return None
            # Tune's `get_pickled_error` looks in the storage, where it has not arrived yet.
            error = pickle.loads(Path(trial.pickled_error_file).read_bytes())
            error = getattr(error, "cause", error)
            if isinstance(error, CheckFailed):
                return summary(error.report, None)
            failed = {"ok": False, "differences": 1, "first_difference": str(error)}
            return failed if isinstance(error, CheckpointError) else None

        self._record(trial, "error", check)

    on_trial_recover = on_trial_error

    def on_experiment_end(self, *, trials: list[Any], **info: Any) -> None:
        for trial in trials:
            self._checks.setdefault(trial.trial_id, [])
        if trials:
            self._record(trials[0], "end", lambda: None, always=True)
        columns = "trial", "checks", "failed", "not complete", "first failure or gap"
        table = Table(*columns, title="Checkpoint checks")
        for name, row in self._summary()["trials"].items():
            failures = [check["first_difference"] for check in row["checks"] if not check["ok"]]
            gaps = [check.get("first_skipped", "") for check in _incomplete(row["checks"])]
            first = next(iter(failures + gaps), "")
            cells = name, len(row["checks"]), row["failed"], len(gaps), first
            table.add_row(*(Text(shortened(cell, 500)) for cell in cells))
        Console().print(table)

    def get_state(self) -> dict[str, Any]:
        return {"checks": self._checks, **({"told": self._told} if self._scheduler else {})}

    def set_state(self, state: dict[str, Any]) -> None:
        self._checks = state["checks"]
        if "told" in state:
            self._told, self._is_restored = state["told"], True

    def _record(self, trial: Any, kind: str, find: Any, always: bool = False) -> None:
        try:
            if check := find():
                self._checks.setdefault(trial.trial_id, []).append({"kind": kind, **check})
            if check or always:
                storage = trial.storage
                folder = locate(storage.experiment_fs_path, storage.storage_filesystem)
                (folder / SUMMARY_FILE).write(json.dumps(self._summary(), indent=2).encode())
        except Exception as error:
            logger.warning("TuneCallback could not record a check: %r", error)

    def _summary(self) -> dict[str, Any]:
        trials: dict[str, dict[str, Any]] = {}
        for name, checks in self._checks.items():
            failed = sum(not check["ok"] for check in checks)
            complete = bool(checks) and not _incomplete(checks)
            trials[name] = {
                "ok": not failed,
                "complete": complete,
                "failed": failed,
                "checks": checks,
            }
        return {
            "ok": all(trial["ok"] for trial in trials.values()),
            "complete": all(trial["complete"] for trial in trials.values()),
            "trials": trials,
        }


def _incomplete(checks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    # The checks of a resumed experiment may be from a release that had no `complete`.
    return [check for check in checks if not check.get("complete", not check.get("skipped"))]


def _tell_again(scheduler: Any, told: dict[str, dict[str, Any]], trials: list[Any]) -> None:
    is_median = isinstance(scheduler, MedianStoppingRule)
    # The median rule's `on_trial_result` would judge old results, and remember its verdicts.
    tell = scheduler.on_trial_complete if is_median else scheduler.on_trial_result
    for trial in trials:
        earlier = told["results"].get(trial.trial_id, [])
        if is_median and not trial.is_finished():
            # The trial will report these again. ASHA counts one result a rung, but a mean all.
            del earlier[told["saved"].get(trial.trial_id, 0) :]
        for result in earlier:
            tell(None, trial, result)
        last = _read(scheduler, results.numbers(trial.last_result))
        if last and trial.status == trial.TERMINATED:
            scheduler.on_trial_complete(None, trial, last)


def _read(scheduler: Any, numbers: results.Numbers) -> results.Numbers:
    """Returns all that the scheduler reads of a result. It passes over one that lacks either."""
    names = scheduler.metric, scheduler._time_attr
    return {name: numbers[name] for name in names} if numbers.keys() >= set(names) else {}
