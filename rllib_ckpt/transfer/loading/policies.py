"""The `policies` of the config, with the optimizers that an old checkpoint was trained with."""

import contextlib
import copy
import inspect
import io
import pydoc
from typing import Any, TypeGuard

import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.registry import get_policy_class
from ray.rllib.policy.policy import PolicySpec

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files.records import Record, fields_of, name_of, short_name
from rllib_ckpt.reading.releases import settings
from rllib_ckpt.reading.releases.old_stack import spec_fields
from rllib_ckpt.reading.releases.view import Module
from rllib_ckpt.serving.old_networks import with_python_sizes
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.foreign import words_in
from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.transfer.loading.job import Job, closure_of, is_rllibs, records_in
from rllib_ckpt.transfer.loading.trust import refusal, users_code

_NOT_PER_POLICY = ("policies", "policy_mapping_fn", "policies_to_train", "evaluation_config")
# State that tells an optimizer from outside torch, should the file not name it.
_TELLING = {"exp_avg_var": "adabelief_pytorch.AdaBelief"}
_OWN_POLICY = "`policies={id: PolicySpec(MyPolicy)}` with that class written anew"


def policy_specs(job: Job, saved: dict[str, Any], config: AlgorithmConfig) -> dict[str, PolicySpec]:
    checkpoint = job.checkpoint
    given = saved.get("policies") or dict.fromkeys(checkpoint.modules)
    given = given if isinstance(given, dict) else dict.fromkeys(given)
    specs = {key: dict(spec_fields(spec)) for key, spec in given.items()}
    if not job.is_current:
        for key in specs.keys() - _specified(job):
            specs[key] = {"config": settings.modernise(specs[key].get("config"))}
    if checkpoint.stack == "old":
        _complete_specs(job, specs, config)
    mapping = saved.get("policy_mapping_fn")
    is_unknown = mapping is None or (is_rllibs(mapping) and records_in(mapping))
    if list(specs) != [DEFAULT_ID] and is_unknown and not job.is_without_env:
        raise UsageError(
            f"The checkpoint has the policies {list(specs)}, "
            "and does not tell which agent uses which. Pass `policy_mapping_fn=...`."
        )
    names = vars(PolicySpec())
    return {key: PolicySpec(**{n: spec.get(n) for n in names}) for key, spec in specs.items()}


def _specified(job: Job) -> set[str]:
    """The policies for which the user has passed a spec, and not only the id."""
    given = job.overrides.get("policies")
    if not isinstance(given, dict):
        return set()
    return {key for key, spec in given.items() if spec is not None}


def _complete_specs(job: Job, specs: dict[str, dict], config: AlgorithmConfig) -> None:
    """With what the old stack saves beside each policy's weights."""
    checkpoint = job.checkpoint
    is_single = list(checkpoint.modules) == [DEFAULT_ID] and not job.policy_change.dropped
    for key, module in checkpoint.modules.items():
        is_theirs = key in _specified(job)
        records = [] if is_rllibs(module.cls) else records_in(module.cls)
        is_replaced = is_theirs or "algo_class" in job.overrides
        if records and not is_replaced:
            job.missing["policies"] = records
        elif not job.is_current:
            old = _old_spec(job, module, config) if not is_replaced else {}
            if not is_single:
                old |= _own_settings(job, module, config)
            old |= _lstm_action_space(module)
            specs[key] = old | {k: v for k, v in specs.get(key, {}).items() if v and is_theirs}
        elif key in specs and key not in checkpoint.saved_config["policies"] and not is_theirs:
            # `add_policy` made it, which leaves the config as it was.
            cls = get_policy_class(module.cls) if isinstance(module.cls, str) else module.cls
            specs[key] = _own_settings(job, module, config)
            specs[key]["policy_class"] = None if is_replaced else cls


def _own_settings(job: Job, module: Module, config: AlgorithmConfig) -> dict[str, Any]:
    """The spaces of one among several policies, and where its config differs from the rest."""
    shared = job.checkpoint.config
    special = {
        key: value
        for key, value in settings.without_deprecated(module.config, vars(config)).items()
        if key in vars(config) and key not in _NOT_PER_POLICY and not records_in(value)
        if compare(shared.get(key), value)
    }
    if "model" in special:
        special["model"] = settings.without_deprecated(special["model"], config.model)
    spaces = {"observation_space": module.observation_space, "action_space": module.action_space}
    return {"config": special, **{key: s for key, s in spaces.items() if not records_in(s)}}


def _lstm_action_space(module: Module) -> dict[str, Any]:
    if not module.config.get("model", {}).get("lstm_use_prev_action"):
        return {}
    return {"action_space": with_python_sizes(copy.deepcopy(module.action_space))}


def _old_spec(job: Job, module: Module, config: AlgorithmConfig) -> dict[str, Any]:
    """The user's class, or RLlib's with the optimizer that the saved state belongs to."""
    if isinstance(module.cls, type) and not is_rllibs(module.cls):
        return {"policy_class": module.cls}
    if not is_rllibs(config.algo_class):
        return {}
    base = config.algo_class.get_default_policy_class(config)
    if changed := changes_to_template(module.cls):
        what = f"the code of {short_name(module.cls)} ({', '.join(changed)}) cannot run here"
        job.refuse_lost([(what, _OWN_POLICY)])
    states = list(module.optimizers.values())
    # RLlib's own policies all use Adam, but for IMPALA's, which go by the config.
    if not states or hasattr(config, "opt_type"):
        return {}
    if (cls := saved_optimizer(job, states, torch.optim.Adam)) is torch.optim.Adam:
        return {}
    job.refuse_lost([(what, _OWN_POLICY) for what in unsaved_arguments(job, cls, states[0])])
    job.notes.append(f"its optimizer is {name_of(cls)}")
    return {"policy_class": with_optimizer(base, cls, optimizer_arguments(cls, states[0]))}


def changes_to_template(cls: object) -> list[str]:
    """The user's code in a class that `with_updates` made, but for its `optimizer_fn`."""
    if not isinstance(cls, Record) or "policy_template" not in cls.name:
        return []
    held = closure_of(cls.fields.get("optimizer"))
    makers = [each for each in held if each is not cls and not is_rllibs(each)]
    return list(dict.fromkeys(users_code(cls, but=makers)))


def unsaved_arguments(job: Job, cls: type, saved: dict) -> list[str]:
    """Those of the optimizer that its state lacks, and that the file's code has a word for."""
    unsaved = inspect.signature(cls).parameters.keys() - saved["param_groups"][0].keys()
    words: set[str] = set()
    for function in job.checkpoint.folder.findings.code:
        if not is_rllibs(function) and (code := function.fields.get("__code__")):
            words |= words_in(fields_of(code).get("code", ()))
    found = sorted(unsaved & words - {"print_change_log"})
    return [f"the state of its {cls.__name__} does not hold {', '.join(found)}"] if found else []


def with_optimizer(base: type, cls: type, arguments: dict[str, Any]) -> type:
    def optimizer(self: Any) -> Any:
        return cls(self.model.parameters(), **{**arguments, "lr": self.config["lr"]})

    return type(f"{cls.__name__}{base.__name__}", (base,), {"optimizer": optimizer})


def saved_optimizer(job: Job, states: list[dict], expected: type) -> type:
    """The first that keeps such state, among those that the file names and torch's own."""
    names_one = any(_is_optimizer(pydoc.locate(name)) for name in _named(job))
    if not names_one and all(_fits(expected, each) for each in states):
        return expected
    slots = _slots(states[0])
    telling = [name for slot, name in _TELLING.items() if slot in slots]
    if telling and not job.trusted:
        raise refusal(job, {telling[0]: "the optimizer's state"})
    stock = [torch.optim.Adam, *vars(torch.optim).values()]
    if len(states) == 1:
        for cls in [*map(pydoc.locate, _named(job) + telling), *stock]:
            if _is_optimizer(cls) and _fits(cls, states[0]):
                return cls
    findings = job.checkpoint.folder.findings
    absent = sorted(findings.imports & findings.missing.keys())
    absent = [name for name in telling + absent if not name.startswith(("ray.", "gym."))]
    advice = f"Install {absent[0]}, or pass" if absent else "Pass"
    raise CheckpointError(
        f"No optimizer that imports here keeps the saved state {sorted(slots)}. {advice} "
        "`policies={id: PolicySpec(MyPolicy)}` with a policy class that makes the optimizer."
    )


def _named(job: Job) -> list[str]:
    """What the files have imported. Without trust, those that may be imported now."""
    findings = job.checkpoint.folder.findings
    names = sorted(findings.imports - findings.missing.keys())
    return [name for name in names if job.trusted or name.startswith("torch.optim.")]


def _is_optimizer(cls: object) -> TypeGuard[type]:
    return isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)


def _slots(saved: dict) -> set[str]:
    return {slot for state in saved["state"].values() for slot in state}


def optimizer_arguments(cls: type, saved: dict) -> dict[str, Any]:
    accepted = inspect.signature(cls).parameters
    arguments = {k: v for k, v in saved["param_groups"][0].items() if k in accepted}
    del arguments["params"]
    quiet = {"print_change_log": False} if "print_change_log" in accepted else {}
    return {k: v for k, v in arguments.items() if k not in ("fused", "capturable")} | quiet


def _fits(cls: type, saved: dict) -> bool:
    """Whether `cls` has the saved hyperparameters, and after a step the saved kinds of state."""
    parameter = torch.nn.Parameter(torch.ones(2, 2))
    parameter.grad = torch.ones(2, 2)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            optimizer = cls([parameter], **optimizer_arguments(cls, saved))
        optimizer.step()
    except Exception:  # it is not this one
        return False
    found = optimizer.state_dict()
    has_settings = saved["param_groups"][0].keys() <= {"initial_lr", *found["param_groups"][0]}
    return has_settings and _slots(saved) in (set(), _slots(found))
