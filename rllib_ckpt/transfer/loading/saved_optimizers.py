"""Which optimizer a saved state belongs to, and fitting that state to a live optimizer."""

import contextlib
import inspect
import io
import itertools
import pydoc
from typing import Any, TypeGuard

import numpy as np
import torch

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.serving.stock_classes import is_rllibs
from rllib_ckpt.state.bytecode import words_in
from rllib_ckpt.state.origins import package_of
from rllib_ckpt.transfer.loading.load_job import Job
from rllib_ckpt.transfer.loading.trust import refusal

# State that tells an optimizer from outside torch, should the file not name it.
_TELLING = {"exp_avg_var": "adabelief_pytorch.AdaBelief"}
Layout = tuple[list[dict], list[list[tuple]]]  # by group: the hyperparameters, and the shapes


def saved_optimizer(job: Job, states: list[dict], expected: type) -> type:
    """Returns the first optimizer that keeps such state, of those the file names and torch's."""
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
    absent = [name for name in telling + absent if package_of(name) not in ("ray", "gym")]
    advice = f"Install {absent[0]}, or pass" if absent else "Pass"
    raise CheckpointError(
        f"No optimizer that imports here keeps the saved state {sorted(slots)}. {advice} "
        "`policies={id: PolicySpec(MyPolicy)}` with a policy class that makes the optimizer."
    )


def _named(job: Job) -> list[str]:
    """Returns what the files have imported. Without trust, only what may be imported now."""
    findings = job.checkpoint.folder.findings
    names = sorted(findings.imports - findings.missing.keys())
    return [name for name in names if job.trusted or name.startswith("torch.optim.")]


def _is_optimizer(cls: object) -> TypeGuard[type]:
    return isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)


def _slots(saved: dict) -> set[str]:
    return {slot for state in saved["state"].values() for slot in state}


def _fits(cls: type, saved: dict) -> bool:
    """Tells whether `cls` has the saved hyperparameters and, after a step, kinds of state."""
    parameter = torch.nn.Parameter(torch.ones(2, 2))
    parameter.grad = torch.ones(2, 2)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            optimizer = cls([parameter], **_arguments(cls, saved))
        optimizer.step()
    except Exception:  # it is not this one
        return False
    found = optimizer.state_dict()
    has_settings = saved["param_groups"][0].keys() <= {"initial_lr", *found["param_groups"][0]}
    return has_settings and _slots(saved) in (set(), _slots(found))


def _arguments(cls: type, saved: dict) -> dict[str, Any]:
    """Returns the arguments with which `cls` has the saved hyperparameters."""
    accepted = inspect.signature(cls).parameters
    arguments = {k: v for k, v in saved["param_groups"][0].items() if k in accepted}
    del arguments["params"]
    quiet = {"print_change_log": False} if "print_change_log" in accepted else {}
    return {k: v for k, v in arguments.items() if k not in ("fused", "capturable")} | quiet


def all_arguments(job: Job, cls: type, saved: dict, advice: str) -> dict[str, Any]:
    """Returns the optimizer's arguments, unless the file's code names one that the state lacks."""
    unsaved = inspect.signature(cls).parameters.keys() - saved["param_groups"][0].keys()
    words: set[str] = set()
    for function in job.checkpoint.folder.findings.code:
        if not is_rllibs(function) and (code := function.fields.get("__code__")):
            words |= words_in(fields_of(code).get("code", ()))
    if found := ", ".join(sorted(unsaved & words - {"print_change_log"})):
        job.refuse_lost([(f"the state of its {cls.__name__} does not hold {found}", advice)])
    return _arguments(cls, saved)


def layout(optimizer: torch.optim.Optimizer) -> Layout:
    groups = optimizer.state_dict()["param_groups"]
    return groups, [[tuple(p.shape) for p in group["params"]] for group in optimizer.param_groups]


def check_optimizer(saved: dict, live: Layout, name: str) -> None:
    """Raises unless the saved state is for parameters of the `live` shapes."""
    _, shapes = live
    counts = [len(group["params"]) for group in saved["param_groups"]]
    live_counts = list(map(len, shapes))
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    misfits = [
        index
        for index, shape in zip(indices, itertools.chain(*shapes), strict=False)
        for value in saved["state"].get(index, {}).values()
        if np.ndim(value) == len(shape) > 0 and 1 not in value.shape and value.shape != shape
    ]
    if counts != live_counts or misfits:
        raise CheckpointError(
            f"The saved optimizer {name} is for other parameters than the model has: "
            f"{counts} tensors against {live_counts}, {len(misfits)} of another shape. "
            "Pass the model settings that it was trained with."
        )


def fitted_state(job: Job, saved: dict, live: Layout, name: str) -> dict:
    """Returns the saved state with the hyperparameters that torch has gained since."""
    check_optimizer(saved, live, name)
    groups = [
        new | old | ({"lr": new["lr"]} if job.has_new_rate else {})
        for old, new in zip(saved["param_groups"], live[0], strict=True)
    ]
    return {**saved, "param_groups": groups}
