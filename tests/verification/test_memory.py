"""A check holds few copies of the state at a time, and none afterwards."""

import gc
import weakref

import pytest
import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ckpt as rc
from rllib_ckpt.rllib.pending_gradients import optimizers_of
from rllib_ckpt.rllib.pickling.copies import freeze, thaw
from rllib_ckpt.verification import twin
from rllib_ckpt.verification.twin import Snapshot
from tests.configs import STACKS, brief, optimizer_of, same, weights_of
from tests.verification.verdicts import assert_passed


def optimizer_in(side):
    (owner,) = side.optimizing()
    return next(iter(optimizers_of(owner).values()))


def tensors_in(optimizer):
    return [*optimizer.state, *(each["exp_avg"] for each in optimizer.state.values())]


class Tracked(PPOTorchLearner):
    def compute_loss_for_module(self, **kwargs):
        # On a library's module, which outlasts a check in its process.
        alive = vars(torch).setdefault("learners_that_ran", weakref.WeakSet())
        alive.add(self)
        assert len(alive) == 1
        return super().compute_loss_for_module(**kwargs)


def test_each_side_is_freed_before_the_next_one_runs(build):
    algorithm = build(brief().training(learner_class=Tracked), 1)
    for _ in range(2):
        assert_passed(rc.verify(algorithm))


@pytest.mark.parametrize("stack", STACKS)
def test_only_the_side_that_is_never_run_has_the_live_memory(build, stack):
    algorithm = build(brief("PPO", stack), 1)
    live = twin.Live(Snapshot(algorithm))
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
