"""The check for a Policy, a Learner or an RLModule that has no Algorithm around it."""

import copy
import tempfile
from typing import Any

from ray.rllib.core.learner.learner import Learner
from ray.rllib.policy.policy import Policy

from rllib_ckpt.rllib import compat, modules, pickling
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.verification.behaviour import Trial
from rllib_ckpt.verification.copies import freeze, thaw
from rllib_ckpt.verification.judge import judge, quiet, succeeds
from rllib_ckpt.verification.report import Report
from rllib_ckpt.verification.sides import Side, scramble


def check_alone(part: Any) -> Report:
    report = Report(type(part).__name__)
    role = "learner" if isinstance(part, Learner) else "alone"
    with rngs_preserved(), quiet():
        compat.drain(part)
        frozen = freeze(part, [getattr(part, "_learner_thread_in_queue", None)])
        twin = _built_like(part)
        try:
            sides = Side(**{role: thaw(frozen)}), Side(**{role: twin})
            scramble(sides[1], sides[0])
            if succeeds(report, "save and restore", lambda: _transfer(part, twin)):
                judge(*sides, Trial(lambda: Side(**{role: thaw(frozen)})), report)
        finally:
            if isinstance(twin, Learner):
                compat.shut_down(twin)
    return report


def _built_like(part: Any) -> Any:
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


def _transfer(part: Any, twin: Any) -> None:
    if isinstance(part, Policy):
        twin.set_state(pickling.loads(pickling.dumps(part.get_state())))
        return
    with tempfile.TemporaryDirectory(prefix="rllib_ckpt") as folder:
        part.save_to_path(folder)
        twin.restore_from_path(folder)
