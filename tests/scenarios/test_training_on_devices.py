"""Runs that train on a second device: torch's `lazy` stand-in, and CUDA where there is one."""

import inspect
import pickle
import subprocess
import sys

import pytest
import torch
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.rllib.pickling import pickler
from rllib_ckpt.rllib.user_state.algorithm_attributes import callbacks_of
from rllib_ckpt.testing import assert_resumes_exactly
from tests import devices
from tests.configs import STACKS, brief, learner_of, optimizer_of, same, tiny, weights_of
from tests.verification import faults
from tests.verification.verdicts import assert_green

other, on_other = devices.other, devices.on_other


def small(stack="new"):
    """The stand-in takes time for each parameter of each update."""
    config, model = brief("PPO", stack), {"fcnet_hiddens": [8], "vf_share_layers": True}
    return config.rl_module(model_config=model) if stack == "new" else config.training(model=model)


def on_cpu(weights):
    return {key: value.cpu() for key, value in weights.items()}


@pytest.mark.parametrize("stack", STACKS)
def test_a_run_checks_green_on_one_minibatch(build, on_other, other, stack):
    algorithm = build(on_other(small(stack)), verify_every=1)
    assert_green(algorithm.train())
    assert {value.device.type for value in weights_of(algorithm).values()} == {other}
    batch = learner_of(algorithm)._ckpt_batch
    assert len(batch if stack == "old" else batch["default_policy"]) == 8


def test_a_fault_is_found_on_the_device_too(build, on_other):
    report = rc.verify(build(on_other(small().training(learner_class=faults.ForgetfulLearner)), 1))
    assert report.differences[0].path.startswith("learner/optimizer/")


class NamingItsDevice(DefaultPPOTorchRLModule):
    def setup(self):
        super().setup()
        self.text = self.model_config["device"]
        self.device = torch.device(self.text)

    def _forward_train(self, batch, **kwargs):
        obs = batch["obs"].to(self.device) + torch.zeros(4, device=self.text)
        return super()._forward_train({**batch, "obs": obs.to(self.text)}, **kwargs)


def test_a_model_may_remember_its_device(build, on_other, other):
    model = {"fcnet_hiddens": [8], "vf_share_layers": True, "device": other}
    config = small().rl_module(rl_module_spec=RLModuleSpec(NamingItsDevice), model_config=model)
    assert_green(build(on_other(config), verify_every=1).train())


class Statistics:
    def __init__(self, device):
        self.mean, self.count = torch.ones(2, device=device), torch.ones(())


class HoldingTensors:
    checkpoint_attributes = ("on_host", "on_device", "later", "statistics")

    def hold(self, device):
        self.on_host, self.on_device = torch.ones(2), torch.ones(2, device=device)
        self.later, self.statistics = [], Statistics(device)

    def places(self):
        tensors = self.on_host, self.on_device, self.statistics.mean, self.statistics.count
        return [tensor.device.type for tensor in (*tensors, *self.later)]


class TensorLearner(HoldingTensors, PPOTorchLearner):
    def build(self):
        super().build()
        self.hold(self._device)


class TensorPolicy(HoldingTensors, PPOTorchPolicy):
    def __init__(self, *args):
        super().__init__(*args)
        self.hold(self.device)


class TensorCallback(HoldingTensors, RLlibCallback):
    def __init__(self):
        self.hold("cpu")


def holding_tensors(stack):
    config = small(stack).callbacks(TensorCallback).training(learner_class=TensorLearner)
    return config.multi_agent(policies={"default_policy": PolicySpec(TensorPolicy)})


@pytest.mark.parametrize("stack", STACKS)
def test_a_tensor_comes_back_on_its_kind_of_device(build, on_other, other, stack, tmp_path):
    def holders(algorithm):
        return learner_of(algorithm), *(
            callbacks_of(h)[-1] for h in (algorithm, algorithm.env_runner)
        )

    saved, restored = (build(on_other(holding_tensors(stack))) for _ in range(2))
    for holder in holders(saved):
        holder.hold(other)
        holder.later += [torch.ones(2), torch.ones(2, device=other)]
    saved.save(tmp_path)
    restored.restore(tmp_path)
    for holder in holders(restored):
        assert holder.places() == ["cpu", other, other, "cpu", "cpu", other]
    assert rc.verify(saved).ok


def test_tensors_follow_a_learner_that_moves(build, on_other, other, tmp_path):
    (host := build(holding_tensors("new"), 1)).save(tmp_path)
    (device := build(on_other(holding_tensors("new")))).restore(tmp_path)
    assert learner_of(device).places() == ["cpu", other, other, "cpu"]
    device.train()
    device.save(tmp_path)
    host.restore(tmp_path)
    assert learner_of(host).places() == ["cpu"] * 4
    assert same(weights_of(host), on_cpu(weights_of(device)))


class Scaler(torch.amp.GradScaler):
    """As torch's default one, which is off where there is no CUDA."""

    machine = None

    def __init__(self):
        super().__init__(self.machine or "cpu", init_scale=8.0, enabled=bool(self.machine))


def scaled(scaler=Scaler):
    return small().experimental(_torch_grad_scaler_class=scaler)


def scaler_of(algorithm):
    return learner_of(algorithm)._grad_scalers["default_policy"]


def test_a_scalers_state_passes_through_a_machine_where_it_is_off(
    build, other, tmp_path, monkeypatch
):
    def resumed_on(machine):
        monkeypatch.setattr(Scaler, "machine", machine)
        algorithm = build(scaled().learners(num_gpus_per_learner=int(machine == "cuda")))
        algorithm.restore(tmp_path)
        return algorithm

    build(scaled(), 1).save(tmp_path)
    (on := resumed_on(machine := "cuda" if other == "cuda" else "cpu")).train()
    scaler_of(on).update(new_scale=32.0)
    on.save(tmp_path)
    (off := resumed_on(None)).train()
    off.save(tmp_path)
    state = scaler_of(resumed_on(machine)).state_dict()
    assert state == scaler_of(on).state_dict() and state["scale"] == 32


def test_a_scaler_that_is_off_where_the_check_runs_is_no_alarm(build):
    algorithm = build(scaled(), verify_every=1)
    learner_of(algorithm)._grad_scalers["default_policy"] = torch.amp.GradScaler("cpu")
    assert_green(algorithm.train())


class AdamLearner(PPOTorchLearner):
    def configure_optimizers_for_module(self, module_id, config=None):
        params = self.get_parameters(self.module[module_id])
        adam = torch.optim.Adam(params, **config.learner_config_dict)
        self.register_optimizer(module_id=module_id, optimizer=adam, params=params)


class OwnAdam(torch.optim.Adam):
    """The check's process has built no optimizer of this class."""

    def step(self):
        with torch.no_grad():
            inspect.unwrap(torch.optim.Adam.step)(self)


def test_the_check_updates_with_an_optimizer_that_a_cpu_cannot_capture(build):
    adam = optimizer_of(algorithm := build(small(), 1))
    adam.__class__, adam.param_groups[0]["capturable"] = OwnAdam, True
    assert not rc.verify(algorithm).skipped


@pytest.mark.parametrize("mode", ["fused", "capturable"])
def test_step_goes_where_the_optimizers_mode_wants_it(build, on_other, other, mode, tmp_path):
    def config(**options):
        return small().training(learner_class=AdamLearner, learner_config_dict=options)

    def found(algorithm):
        adam = optimizer_of(algorithm)
        return bool(adam.param_groups[0][mode]), {
            s["step"].device.type for s in adam.state.values()
        }

    (host := build(config(), 1)).save(tmp_path)
    (device := build(on_other(config(**{mode: True})), verify_every=1)).restore(tmp_path)
    assert found(device) == (True, {other})
    if other == "cuda":  # the stand-in has no such kernels
        assert_green(device.train())
    device.save(tmp_path)
    host.restore(tmp_path)
    assert found(host) == (False, {"cpu"})
    host.train()


class Autocasting(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        mixed = self.model_config["mixed"]
        with torch.autocast(batch["obs"].device.type, torch.bfloat16, enabled=mixed):
            out = super()._forward(batch, **kwargs)
        return {"action_dist_inputs": out["action_dist_inputs"].float()}


def test_the_probes_tolerance_follows_autocast(build, tmp_path):
    def config(mixed, activation="tanh"):
        model = {"fcnet_hiddens": [8], "fcnet_activation": activation, "mixed": mixed}
        return brief().rl_module(rl_module_spec=RLModuleSpec(Autocasting), model_config=model)

    for mixed in (True, False):  # as when autocast names a device that only one machine has
        (saved := build(config(mixed), 1)).save(tmp_path)
        (restored := build(config(not mixed))).restore(tmp_path)
        assert same(weights_of(restored), weights_of(saved))
    with pytest.raises(rc.CheckpointError, match="probe/default_policy"):
        build(config(True, "relu")).restore(tmp_path)


def test_the_check_asks_no_accelerator_for_its_stream(build, monkeypatch):
    algorithm, asked = build(brief(), 1), []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda *_: asked.append(True))
    assert rc.verify(algorithm).complete and not asked


@devices.NEEDS_CUDA
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", ["PPO filter", "PPO lstm", "PPO multi", "DQN", "SAC", "APPO"])
def test_each_algorithm_goes_between_gpu_and_cpu(build, stack, kind, tmp_path):
    name, *features = kind.split()
    gpus = {"num_gpus_per_learner" if stack == "new" else "num_gpus": 1}
    gpu = build(tiny(name, stack, *features, **gpus), 1, verify_every=1)
    assert_green(gpu.train())
    gpu.save(tmp_path)
    (cpu := build(tiny(name, stack, *features), verify_every=1)).restore(tmp_path)
    assert same(weights_of(cpu), on_cpu(weights_of(gpu))) and rc.verify(tmp_path).ok
    assert_green(cpu.train())
    cpu.save(tmp_path)
    gpu.restore(tmp_path)
    assert same(weights_of(cpu), on_cpu(weights_of(gpu)))
    assert_green(gpu.train())


@devices.NEEDS_CUDA
@pytest.mark.parametrize("stack", STACKS)
def test_an_exact_resume_on_a_gpu(cluster, stack):
    gpus = {"num_gpus_per_learner" if stack == "new" else "num_gpus": 1}
    assert_resumes_exactly(rc.enable(tiny("PPO", stack, **gpus), exact_resume=True))


def train_on_a_remote_gpu(folder):
    model = {"fcnet_hiddens": [8], "device": "cuda"}
    config = scaled(torch.amp.GradScaler).learners(num_learners=1, num_gpus_per_learner=1)
    config.rl_module(rl_module_spec=RLModuleSpec(NamingItsDevice), model_config=model)
    algorithm = rc.enable(config, verify_every=1).build_algo()
    assert_green(algorithm.train())
    algorithm.save(folder)
    algorithm.restore(folder)
    assert_green(algorithm.train())
    algorithm.stop()
    assert not torch._C._cuda_hasPrimaryContext(0)


@devices.NEEDS_CUDA
def test_a_driver_without_a_cuda_context_gets_none(tmp_path):
    code = "import ray, sys; ray.init('local', include_dashboard=False); "
    code += (
        "import tests.scenarios.test_training_on_devices as t; t.train_on_a_remote_gpu(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


class Drawing(PPOTorchLearner):
    def build(self):
        super().build()
        self.generator = torch.Generator(self._device).manual_seed(3)

    def compute_loss_for_module(self, **kwargs):
        noise = torch.rand((), generator=self.generator, device=self._device)
        return super().compute_loss_for_module(**kwargs) * noise


@devices.NEEDS_CUDA
def test_a_generator_goes_between_gpu_and_cpu(build, tmp_path):
    gpu, cpu = (
        build(small().training(learner_class=Drawing).learners(num_gpus_per_learner=n), 1)
        for n in (1, 0)
    )
    report = rc.verify(gpu)
    assert report.ok, str(report)
    for source, target in [(gpu, cpu), (cpu, gpu)]:
        source.save(tmp_path)
        target.restore(tmp_path)
        target.train()
        assert learner_of(target).generator.device.type == learner_of(target)._device.type


class Shuffling(PPOTorchLearner):
    def build(self):
        super().build()
        self.generator = torch.Generator().manual_seed(3)


def test_a_cpu_generator_stays_whole_when_the_run_moves(build, on_other, tmp_path):
    generator = learner_of(saved := build(small().training(learner_class=Shuffling))).generator
    torch.rand(5, generator=generator)
    saved.save(tmp_path)
    (moved := build(on_other(small().training(learner_class=Shuffling)))).restore(tmp_path)
    assert learner_of(moved).generator.get_state().equal(generator.get_state())


class FromGpu:
    def __init__(self, seed):
        self.state = torch.full((16,), seed, dtype=torch.uint8)

    def __reduce__(self):
        return torch.Generator, (torch.device("cuda:99"),), (0, 0, self.state)


def test_a_generator_of_an_absent_device_goes_on_from_a_seed_of_its_state():
    loaded = [pickler.loads(pickler.dumps(FromGpu(seed))) for seed in (1, 1, 2)]
    again = pickle.loads(pickle.dumps(loaded[0]))
    draws = [torch.rand((), generator=each) for each in (again, *loaded)]
    assert draws[0] == draws[1] == draws[2] != draws[3] and type(again) is torch.Generator
