"""Checking checkpoints on disk, with no cluster and none of their code."""

import dataclasses
import time

from rllib_ckpt.errors import CheckpointError, Misfit, UsageError
from rllib_ckpt.reading.catalog import experiments, newest
from rllib_ckpt.reading.files.records import has_users_class
from rllib_ckpt.reading.releases import eras
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.state.compare import Difference
from rllib_ckpt.storage import finding, segments
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.reader import Source
from rllib_ckpt.verification.report import Report


def check_path(place: Location, trusted: bool) -> Report:
    """Checks a checkpoint, or each one in a folder together with Tune's own files."""
    started = time.perf_counter()
    found = finding.checkpoints(place)
    if found == [place] or (found and not place.is_dir()):
        report = _check_files(found[0], trusted)
        if not (report.ok and report.complete) and not found[0].exists():
            raise UsageError(f"{found[0]} was deleted before it could be checked.")
        return report
    checked = newest.surviving(place, found, lambda fresh: _checked(place, fresh, trusted))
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
    """Returns each checkpoint with its report, by path and the oldest first."""

    def is_good(pair: tuple[Location, Report]) -> bool:
        checkpoint, report = pair  # where files are gone, a part may be skipped rather than differ
        return report.ok and (report.complete or not newest.is_withdrawn(checkpoint))

    pairs = [
        newest.settled(checkpoint, lambda each: (each, _check_files(each, trusted)), is_good)
        for checkpoint in newest.ranked(place, found)
    ]
    return {pair[0].path: pair for pair in reversed(pairs) if pair}


def _damage_of_experiments(place: Location, found: list[Location]) -> list[Difference]:
    """Returns the damage to Tune's files, in an experiment or a folder of several."""
    folders = {each.path: each for each in [place, *(c.parent.parent for c in found)]}
    damage = []
    for path, folder in folders.items():
        if f"{path}/".startswith(f"{place.path}/"):
            prefix = f"{path}/".removeprefix(f"{place.path}/")
            for each in experiments.damage(folder):
                damage.append(dataclasses.replace(each, path=prefix + each.path))
    return damage


def _check_files(checkpoint: Location, trusted: bool) -> Report:
    started, report = time.perf_counter(), Report(str(checkpoint))
    try:
        with finding.opened(checkpoint) as source:
            _check(source, trusted, report)
    except CheckpointError as error:
        report.differences.append(as_difference(newest.as_fault(error), checkpoint.name))
    sharers: set[str] = set()
    for position, difference in enumerate(report.differences):
        beside, elsewhere = segments.sharing(checkpoint, difference.path)
        sharers.update(beside)
        if elsewhere:
            detail = f"{elsewhere} more hard link(s) to it lie in other folders"
            report.differences[position] = dataclasses.replace(difference, detail=detail)
    report.shares_damage = [str(checkpoint.parent / name) for name in sorted(sharers)]
    report.seconds = time.perf_counter() - started
    return report


def as_difference(error: CheckpointError, checkpoint: str, detail: str = "") -> Difference:
    if isinstance(error, DamageError):
        return Difference(error.file, error.expected, error.found, detail=detail)
    return Difference(checkpoint, "a checkpoint", str(error), detail=detail)


def _check(source: Source, trusted: bool, report: Report) -> None:
    faults = newest.faults_in(folder := Folder(source))
    report.differences += [as_difference(fault, source.origin.name) for fault in faults]
    report.checked.append(f"{len(source.names)} files")
    if not source.facts:
        report.not_checked("checksums and the probe", "there is no manifest")
    if not all(isinstance(fault, newest.NonFinite) for fault in faults):
        report.not_checked("the networks", "files are damaged")
        return
    if not source.facts:
        described = eras.describe(folder, optimizers=False)
        if described is None or described.framework != "torch":
            return
    checkpoint = eras.read(source, trusted=trusted, optimizers=False)
    for name in checkpoint.modules:
        _check_network(checkpoint, name, report)


def _check_network(checkpoint: Checkpoint, name: str, report: Report) -> None:
    # Not at the top: damage is found without waiting for ray's import.
    import ray

    from rllib_ckpt.rllib.networks import probe
    from rllib_ckpt.serving.stacks import rebuild_network, serving_of
    from rllib_ckpt.serving.stock_classes import NeedsTrust

    recorded = checkpoint.extras["probes"].get(name) if checkpoint.extras else None
    what = f"the probe of {name}" if checkpoint.folder.source.facts else f"the network of {name}"
    acts = False
    try:
        try:
            network = rebuild_network(checkpoint, name)
        except Misfit as error:
            if checkpoint.ray_version == ray.__version__:
                raise
            # Critics have changed between releases, so only the part that acts has to fit.
            rebuild_network(checkpoint, name, to_act=True)
            acts = True
            raise CheckpointError(*error.args) from error
    except NeedsTrust:
        report.not_checked(what, "its code is the user's, so pass trusted=True (--trusted)")
        report.needs_trust = True
    except CheckpointError as error:
        if isinstance(error, Misfit) and _is_built_as_recorded(checkpoint):
            report.differences.append(Difference(name, "weights that fit", str(error)))
        else:
            report.not_checked(what, str(error))
            if recorded or (checkpoint.folder.trusted and not acts):
                report.unproven.append(name)
    else:
        if recorded:
            network = serving_of(checkpoint).networks.torch_network(network)
            report.differences += probe.replay(network, recorded, name)
            report.checked.append(f"probe of {name}")
        elif checkpoint.folder.source.facts and checkpoint.modules[name].weights:
            report.not_checked(what, "none was recorded")


def _is_built_as_recorded(checkpoint: Checkpoint) -> bool:
    # The user's Learner or callback may add to a network, and an old config may be a guess.
    keys = "_learner_class", "callbacks_class", "callbacks_on_algorithm_init"
    code = [checkpoint.algorithm_class, *map(checkpoint.config.get, keys)]
    return not checkpoint.assumed and not has_users_class(code)
