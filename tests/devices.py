"""A second device for tests: torch's `lazy` backend, which computes real values and refuses to
mix with the CPU, and CUDA where there is one."""

import contextlib

import pytest
import torch
import torch._lazy.ts_backend
from ray.rllib.core.learner.torch import torch_learner
from ray.rllib.evaluation.rollout_worker import RolloutWorker

import rllib_ckpt as rc

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=NEEDS_CUDA)])
def other(request):
    try:
        torch.empty(1, device="lazy")
    except RuntimeError:  # it can be started only once
        torch._lazy.ts_backend.init()
    with torch.jit.optimized_execution(False):  # each of its graphs runs only a few times
        yield request.param


class LazyWorker(RolloutWorker):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        for policy in self.policy_map.values():
            rc.to_device(policy, "lazy")


@pytest.fixture
def on_other(other, monkeypatch):
    """`on_other(config)` makes the config's Learner or policies train on the second device."""
    if other == "lazy":
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(
            torch_learner, "get_device", lambda _, gpus: torch.device("lazy:0" if gpus else "cpu")
        )

    def moved(config):
        if config.enable_rl_module_and_learner:
            return config.learners(num_gpus_per_learner=1)
        if other == "lazy":
            return config.env_runners(env_runner_cls=LazyWorker)
        return config.resources(num_gpus=1)

    return moved
