"""The check for a Policy, a Learner or an RLModule that has no Algorithm around it."""

import copy
import functools
import tempfile
from pathlib import Path
from typing import TypeAlias

from rllib_ckpt.rllib import draining, pending_gradients, remote
from rllib_ckpt.rllib.networks import modules
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.pickling.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.rllib.ray_types import Learner, Policy, RLModule
from rllib_ckpt.storage.names import POLICY_STATE
from rllib_ckpt.verification import obstacles
from rllib_ckpt.verification.behaviour import Trial
from rllib_ckpt.verification.judge import judge
from rllib_ckpt.verification.obstacles import NotChecked
from rllib_ckpt.verification.process import client, mirror
from rllib_ckpt.verification.process.shield import OnCpu
from rllib_ckpt.verification.rebuilding import BUILD_SECONDS
from rllib_ckpt.verification.report import Report
from rllib_ckpt.verification.twin import Side, scrambled

Part: TypeAlias = Policy | Learner | RLModule


def check_alone(part: Part) -> Report:
    report = Report(type(part).__name__)

    def take() -> client.Job | None:
        if isinstance(part, Learner):
            draining.drain_thread(part, remote.longest_wait(part.config))
        if not obstacles.saves(report, lambda: _save(part, folder), None):
            return None
        return functools.partial(_compare, _frozen(part), folder, report), BUILD_SECONDS

    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        try:
            found = client.run(take)
            return report if found is None else found
        except NotChecked as error:
            report.not_checked("the checkpoint", str(error))
    return report


def _compare(live: Frozen, folder: str, report: Report) -> Report:
    """In the check process. We did not see the part being built, so its twin is a second one."""

    def side_of(frozen: Frozen) -> Side:
        part = thaw(frozen)
        return Side(**{"learner" if isinstance(part, Learner) else "alone": part}).as_one_process()

    with OnCpu():
        second = _built_like(thaw(live))
    try:
        original, twin = side_of(live), side_of(_frozen(second))
    finally:
        if isinstance(second, Learner):
            versions.shut_down(second)
    target = twin.alone if twin.learner is None else twin.learner
    mirror.afresh()
    with scrambled(twin, original), OnCpu():
        restored = obstacles.restores(report, lambda: _restore(target, folder))
    if restored:
        trial = Trial(lambda: side_of(live))
        judge(original, twin, trial.run_copy(), trial, report)
    return report


def _frozen(part: Part) -> Frozen:
    feed = getattr(part, "_learner_thread_in_queue", None)
    return freeze(part, [feed], spent=pending_gradients.spent(part))


def _built_like(part: Part) -> Part:
    if isinstance(part, Policy):
        config = {**part.config, **getattr(part, "_ckpt_scalars", {}), "num_gpus": 0}
        return type(part)(part.observation_space, part.action_space, config)
    args, kwargs = part.get_ctor_args_and_kwargs()
    if not isinstance(part, Learner):
        twin = type(part)(*args, **copy.deepcopy(kwargs))
        for name, module in modules.by_id(twin).items():  # a Learner may have added targets
            live = modules.by_id(part)[name]
            if hasattr(live, "make_target_networks") and live._modules.keys() - module._modules:
                module.make_target_networks()
        return twin
    config = part.config.copy(copy_frozen=False)
    vars(config).update(getattr(part, "_ckpt_start", {}), num_gpus_per_learner=0)
    twin = type(part)(config=config, module_spec=kwargs["module_spec"])
    twin.build()
    return twin


def _save(part: Part, folder: str) -> None:
    if isinstance(part, Policy):
        Path(folder, POLICY_STATE).write_bytes(pickler.dumps(part.get_state()))
    else:
        part.save_to_path(folder)


def _restore(twin: Part, folder: str) -> None:
    if isinstance(twin, Policy):
        twin.set_state(pickler.loads(Path(folder, POLICY_STATE).read_bytes()))
    else:
        twin.restore_from_path(folder)
