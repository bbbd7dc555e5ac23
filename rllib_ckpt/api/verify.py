"""`verify`: of a live Algorithm, or of checkpoints on disk."""

import dataclasses
import time

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.catalog import experiments, live, newest
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.storage import finding
from rllib_ckpt.storage.location import CheckpointPath, LiveAlgorithm, Location, locate
from rllib_ckpt.verification.files import check_files
from rllib_ckpt.verification.report import Report


def verify(algorithm_or_path: LiveAlgorithm | CheckpointPath, *, trusted: bool = False) -> Report:
    """Check that a checkpoint restores what was saved. It changes nothing.

    A live Algorithm, ours or stock, is saved, restored into a twin, and compared with that.

    A path has its files checked and its probe replayed, with no Ray cluster. For a run, trial or
    experiment folder that is done for each checkpoint, and Tune's own files are checked too. One
    that a live run is writing or deletes meanwhile is left out. No code from the files is run, so
    networks of the user's own classes are skipped unless `trusted` is true.
    """
    if hasattr(algorithm_or_path, "save_checkpoint"):
        from rllib_ckpt.verification.check import check  # not at the top: files need no ray

        return check(algorithm_or_path, with_buffers=True)
    if hasattr(algorithm_or_path, "build_algo"):
        raise UsageError("verify takes an Algorithm or a path. Build the config first.")
    started, place = time.perf_counter(), locate(algorithm_or_path)
    found = finding.checkpoints(place)
    if found == [place] or (found and not place.is_dir()):
        report = check_files(found[0], trusted)
        if not (report.ok and report.complete) and not found[0].exists():
            raise UsageError(f"{found[0]} was deleted before it could be checked.")
        return report
    checked = live.surviving(place, found, lambda fresh: _checked(place, fresh, trusted))
    newest_first = list(checked.values())[::-1]
    of_tune = _damage_of_experiments(place, [checkpoint for checkpoint, _ in newest_first])
    if not checked and not of_tune:
        raise UsageError(f"{place} holds no checkpoint.")
    reports = [report for _, report in newest_first]
    by_trial: dict[str, str] = {}
    whole = Report(str(place), checkpoints=reports, complete=all(r.complete for r in reports))
    for checkpoint, report in newest_first:
        report.shares_damage = []  # each of them has a report of its own
        name = checkpoint.path.removeprefix(place.path + "/")
        whole.skipped += [f"{name}: {reason}" for reason in report.skipped]
        whole.unproven += [f"{name}/{network}" for network in report.unproven]
        whole.needs_trust |= report.needs_trust
        for difference in report.differences:
            whole.differences.append(
                dataclasses.replace(difference, path=f"{name}/{difference.path}")
            )
        if report.ok:
            by_trial.setdefault(checkpoint.parent.path, str(checkpoint))
    whole.differences += of_tune
    whole.newest_good, whole.seconds = sorted(by_trial.values()), time.perf_counter() - started
    return whole


def _checked(
    place: Location, found: list[Location], trusted: bool
) -> dict[str, tuple[Location, Report]]:
    """By path, the oldest first."""

    def is_good(pair: tuple[Location, Report]) -> bool:
        checkpoint, report = pair  # where files are gone, a part may be skipped rather than differ
        return report.ok and (report.complete or not live.is_withdrawn(checkpoint))

    pairs = [
        live.settled(checkpoint, lambda each: (each, check_files(each, trusted)), is_good)
        for checkpoint in newest.ranked(place, found)
    ]
    return {pair[0].path: pair for pair in reversed(pairs) if pair}


def _damage_of_experiments(place: Location, found: list[Location]) -> list[Difference]:
    """`place` may be an experiment, or a folder of several."""
    folders = {each.path: each for each in [place, *(c.parent.parent for c in found)]}
    damage = []
    for path, folder in folders.items():
        if f"{path}/".startswith(f"{place.path}/"):
            prefix = f"{path}/".removeprefix(f"{place.path}/")
            for each in experiments.damage(folder):
                damage.append(dataclasses.replace(each, path=prefix + each.path))
    return damage
