"""A check holds few copies of the state at a time, and none afterwards."""

import gc
import weakref

import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.rllib.copying.copies import freeze, thaw
from rllib_ckpt.verification import behaviour, twin
from tests.configs import STACKS, brief, optimizer_of, same, weights_of
from tests.verification.verdicts import assert_passed


def optimizer_in(side):
    if side.learner is None:
        return side.policies()["default_policy"]._optimizers[0]
    return side.learner.get_optimizer()


def tensors_in(optimizer):
    return [*optimizer.state, *(each["exp_avg"] for each in optimizer.state.values())]


@pytest.mark.parametrize("stack", STACKS)
def test_each_side_is_freed_before_the_next_one_runs(build, stack, monkeypatch):
    algorithm, run, earlier, alive = build(brief("PPO", stack), 1), behaviour.Trial.run, [], []

    def watched(trial, side):
        alive.append(sum(each() is not None for each in earlier))
        earlier.extend(map(weakref.ref, [side.runner, *tensors_in(optimizer_in(side))]))
        return run(trial, side)

    monkeypatch.setattr(behaviour.Trial, "run", watched)
    full_collections = gc.get_stats()[2]["collections"]
    assert_passed(rc.verify(algorithm))
    assert alive == [0, 0] and len(earlier) > 10
    assert not any(each() is not None for each in earlier)
    assert gc.isenabled() and gc.get_stats()[2]["collections"] == full_collections


@pytest.mark.parametrize("stack", STACKS)
def test_only_the_side_that_is_never_run_has_the_live_memory(build, stack):
    algorithm = build(brief("PPO", stack), 1)
    live = twin.Live(algorithm)
    mine, viewed, copied = (
        {tensor.data_ptr() for tensor in tensors_in(optimizer)}
        for optimizer in (optimizer_of(algorithm), *map(optimizer_in, [live.view(), live.copy()]))
    )
    assert viewed == mine and not copied & mine


class Shrinking(DefaultPPOTorchRLModule):
    def get_state(self, *args, inference_only=False, **kwargs):
        if inference_only:
            next(self.parameters()).detach().mul_(0.5)
        return super().get_state(*args, inference_only=inference_only, **kwargs)


def test_code_that_edits_the_weights_in_a_sync_gets_a_copy(build):
    algorithm = build(brief().rl_module(rl_module_spec=RLModuleSpec(Shrinking)), 1)
    before = weights_of(algorithm)
    rc.verify(algorithm)
    assert same(before, weights_of(algorithm))


def test_what_is_not_borrowed_keeps_its_values():
    tensors = [torch.ones(3), torch.ones(2, 3, dtype=torch.bfloat16).t(), torch.ones(())]
    frozen = freeze(tensors)
    for tensor in tensors:
        tensor.zero_()
    for to_read in (False, True):
        for found, tensor in zip(thaw(frozen, to_read), tensors, strict=True):
            assert found.dtype == tensor.dtype and torch.equal(found, tensor + 1)


def test_a_collector_that_the_user_has_turned_off_stays_off(build):
    algorithm = build(brief(), 1)
    gc.disable()
    try:
        assert_passed(rc.verify(algorithm))
        assert not gc.isenabled()
    finally:
        gc.enable()
