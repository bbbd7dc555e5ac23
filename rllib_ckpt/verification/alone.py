"""The check for a Policy, a Learner or an RLModule that has no Algorithm around it."""

import copy
import tempfile
from pathlib import Path
from typing import TypeAlias

from rllib_ckpt.rllib.copying.copies import Frozen, freeze, thaw
from rllib_ckpt.rllib.parts import modules
from rllib_ckpt.rllib.ray_internals import draining, pickling, remote, versions
from rllib_ckpt.rllib.ray_types import Learner, Policy, RLModule
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.storage.names import POLICY_STATE
from rllib_ckpt.verification import obstacles, steps
from rllib_ckpt.verification.behaviour import Trial
from rllib_ckpt.verification.isolation import Isolation
from rllib_ckpt.verification.judge import judge, quiet
from rllib_ckpt.verification.on_cpu import on_cpu
from rllib_ckpt.verification.report import Report
from rllib_ckpt.verification.twin import Side, scrambled

Part: TypeAlias = Policy | Learner | RLModule


def check_alone(part: Part) -> Report:
    """We did not see `part` being built, so its twin is a second one."""
    report = Report(type(part).__name__)
    with rngs_preserved(), quiet():
        try:
            _check(part, report)
        except Exception as error:
            report.not_checked("the checkpoint", obstacles.explained(error))
    return report


def _check(part: Part, report: Report) -> None:
    def side_of(frozen: Frozen) -> Side:
        role = "learner" if isinstance(part, Learner) else "alone"
        return Side(**{role: thaw(frozen)}).as_one_process()

    if isinstance(part, Learner):
        draining.drain_thread(part, remote.longest_wait(part.config))
    live = _frozen(part)
    isolation = Isolation(live.code)
    with isolation.entered(), on_cpu():
        second = _built_like(part)
    try:
        original, twin = side_of(live), side_of(_frozen(second))
    finally:
        if isinstance(second, Learner):
            versions.shut_down(second)
    target = twin.learner if isinstance(part, Learner) else twin.alone
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        if not steps.saves(report, lambda: _save(part, folder), None, []):
            return
        with scrambled(twin, original), isolation.entered(), on_cpu():
            restored = steps.restores(report, lambda: _restore(target, folder), [])
    if restored:
        trial = Trial(lambda: side_of(live), isolation)
        judge(original, twin, trial.run_copy(), trial, report)


def _frozen(part: Part) -> Frozen:
    return freeze(part, [getattr(part, "_learner_thread_in_queue", None)])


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
        Path(folder, POLICY_STATE).write_bytes(pickling.dumps(part.get_state()))
    else:
        part.save_to_path(folder)


def _restore(twin: Part, folder: str) -> None:
    if isinstance(twin, Policy):
        twin.set_state(pickling.loads(Path(folder, POLICY_STATE).read_bytes()))
    else:
        twin.restore_from_path(folder)
