"""A changed setting holds from the very next update. All else comes from the checkpoint."""

import functools

import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.configs import STACKS, learner_of, optimizer_of, tiny

pytestmark = pytest.mark.ray_version


def first_lr(algorithm):
    """As the optimizer's own next step sees it."""
    seen = []
    hook = register_optimizer_step_pre_hook(lambda o, *_: seen.append(o.param_groups[0]["lr"]))
    try:
        algorithm.train()
    finally:
        hook.remove()
    return float(seen[0])


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("stock", [False, True])
def test_a_new_lr_and_clip_win(build, stack, stock, tmp_path, said):
    (saved := build(tiny("PPO", stack), 2, stock=stock)).save(str(tmp_path))
    algorithm = build(
        tiny("PPO", stack, lr=0.125, clip_param=0.05, entropy_coeff=0.5, kl_coeff=3.0)
    )
    algorithm.restore(tmp_path)
    algorithm.restore(tmp_path)
    owner = learner_of(algorithm)
    if stack == "old":
        assert (owner.entropy_coeff, owner.kl_coeff) == (0.5, 3.0)
    else:
        entropy = owner.entropy_coeff_schedulers_per_module["default_policy"].get_current_value()
        assert (entropy, owner.curr_kl_coeffs_per_module["default_policy"]) == (0.5, 3.0)
    assert owner.config["clip_param"] == 0.05
    steps = [next(iter(optimizer_of(a).state.values()))["step"] for a in (saved, algorithm)]
    assert steps[0] == steps[1] >= 8
    assert first_lr(algorithm) == 0.125
    (message,) = [each for each in said() if "differ" in each]
    assert "lr (0.003 -> 0.125)" in message and message.count("->") == 4


@pytest.mark.parametrize("stack", STACKS)
def test_a_new_schedule_starts_at_the_restored_step(build, stack, tmp_path):
    build(tiny("PPO", stack, "schedules"), 2).save(tmp_path)
    key = "lr" if stack == "new" else "lr_schedule"
    algorithm = build(tiny("PPO", stack, "schedules", **{key: [[0, 1.0], [256, 0.0]]}))
    algorithm.restore(tmp_path)
    assert first_lr(algorithm) == pytest.approx(0.5)


class Unscheduled(PPOTorchLearner):
    def configure_optimizers_for_module(self, module_id, config=None):
        params = self.get_parameters(self.module[module_id])
        optimizer = torch.optim.Adam(params, lr=config.lr)
        self.register_optimizer(module_id=module_id, optimizer=optimizer, params=params)


@pytest.mark.parametrize("stack", STACKS)
def test_an_adapted_lr_and_a_curriculum_come_from_the_checkpoint(build, stack, tmp_path):
    config = tiny("PPO", stack).training(learner_class=Unscheduled)
    saved = build(config, 1)
    optimizer_of(saved).param_groups[0]["lr"] = 0.25
    learner_of(saved).config["clip_param"] = 0.01
    saved.save(tmp_path)
    (algorithm := build(config.training(gamma=0.5))).restore(tmp_path)
    assert learner_of(algorithm).config["clip_param"] == 0.01
    assert first_lr(algorithm) == 0.25


def test_torch_lr_schedulers_go_on_or_yield(build, tmp_path):
    def config(lr):
        halving = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)
        return tiny(lr=lr).experimental(_torch_lr_scheduler_classes=[halving])

    build(config(1e-2), 3).save(tmp_path)
    for lr, expected in ((1e-2, [5e-3, 2.5e-3]), (1e-3, [1e-3, 5e-4])):
        (algorithm := build(config(lr))).restore(tmp_path)
        assert [first_lr(algorithm), first_lr(algorithm)] == expected


def test_grad_scalers_go_on(build, tmp_path):
    scaler = functools.partial(torch.amp.GradScaler, "cpu", init_scale=2.0, growth_interval=2)
    config = tiny().experimental(_torch_grad_scaler_class=scaler)
    build(config, 1).save(tmp_path)
    (algorithm := build(config)).restore(tmp_path)
    assert learner_of(algorithm)._grad_scalers["default_policy"].get_scale() == 8.0


def test_a_new_initial_alpha_wins_and_still_learns(build, tmp_path):
    build(tiny("SAC"), 1).save(tmp_path)
    (algorithm := build(tiny("SAC", initial_alpha=0.5))).restore(tmp_path)
    log_alpha = learner_of(algorithm).curr_log_alpha["default_policy"]
    assert log_alpha.exp().item() == pytest.approx(0.5)
    algorithm.train()
    assert log_alpha.exp().item() != pytest.approx(0.5)
