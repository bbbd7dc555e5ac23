"""Real agents, and the three public reports that `to_device` answers."""

import copy
import pickle
import sys
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rllib_ckpt as rc
from rllib_ckpt.state.reach import reachable
from tests import devices

other = devices.other
OBS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def devices_of(module):
    return {t.device.type for t in module.state_dict().values()}


def weights(module):
    torch._lazy.mark_step()  # until then, `lazy` draws its random numbers anew at every read
    return torch.cat([p.detach().cpu().flatten() for p in module.parameters()])


class Policy(nn.Linear):
    """Like rlkit's policies, it sends its inputs to a device that a module remembers."""

    def get_action(self, obs):
        device = sys.modules["minikit.torch.pytorch_util"].device
        return self(torch.from_numpy(obs).to(device)).detach().cpu().numpy()


class MakeDeterministic:
    def __init__(self, policy):
        self.stochastic_policy = policy

    def get_action(self, obs):
        return self.stochastic_policy.get_action(obs)


@pytest.fixture
def ptu(monkeypatch):
    """Puts the classes above into a package that is laid out like rlkit."""
    for name in ["minikit", "minikit.policies", "minikit.torch.pytorch_util"]:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    for kind in [Policy, MakeDeterministic]:
        monkeypatch.setattr(kind, "__module__", "minikit.policies")
        setattr(sys.modules["minikit.policies"], kind.__name__, kind)
    sys.modules["minikit.torch.pytorch_util"].device = None
    return sys.modules["minikit.torch.pytorch_util"]


def test_a_plain_pickle_from_a_gpu_opens_on_any_device(ptu, other, tmp_path, monkeypatch):
    policy, path = MakeDeterministic(Policy(3, 2)), tmp_path / "params.pkl"
    expected = policy.get_action(OBS)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        path.write_bytes(pickle.dumps({"evaluation/policy": policy}))
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="deserialize object on a CUDA device"):
            pickle.loads(path.read_bytes())

    for device in ["cpu", other]:
        loaded = rc.load(path, device=device, trusted=True)["evaluation/policy"]
        assert devices_of(loaded.stochastic_policy) == {device}
        np.testing.assert_allclose(loaded.get_action(OBS), expected, atol=1e-6)


def test_a_wrapper_without_to_moves_and_so_do_its_inputs(ptu, other):
    policy = MakeDeterministic(Policy(3, 2))
    expected = policy.get_action(OBS)
    rc.to_device(nn.Linear(1, 1), other)
    assert ptu.device is None  # only the library's own objects set its device
    for device in [other, "cpu"]:
        rc.to_device(policy, device)
        assert devices_of(policy.stochastic_policy) == {device} == {ptu.device.type}
        np.testing.assert_allclose(policy.get_action(OBS), expected, atol=1e-6)


def tianshou_sac():
    from tianshou.policy import SACPolicy
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ActorProb, Critic

    actor = ActorProb(Net(3, hidden_sizes=[8]), 1, unbounded=True, conditioned_sigma=True)
    critics = [Critic(Net(3, 1, hidden_sizes=[8], concat=True)) for _ in range(2)]
    log_alpha = torch.zeros(1, requires_grad=True)
    return SACPolicy(
        *(x for net in [actor, *critics] for x in (net, torch.optim.Adam(net.parameters()))),
        alpha=(-1.0, log_alpha, torch.optim.Adam([log_alpha])),
        action_space=gym.spaces.Box(-2, 2, (1,)),
    )


def test_a_tianshou_sac_policy_acts_the_same_and_learns_on(other):
    pytest.importorskip("tianshou")
    from tianshou.data import Batch, ReplayBuffer

    policy, buffer = tianshou_sac(), ReplayBuffer(8)
    for obs in OBS:
        buffer.add(Batch(obs=obs, act=obs[:1], rew=1, terminated=0, truncated=0, obs_next=-obs))

    def act():
        return policy.eval()(Batch(obs=OBS, info={})).act.detach().cpu()

    policy.train().update(8, buffer)
    for step, device in enumerate([other, "cpu"], start=2):
        before, expected, log_alpha = weights(policy.actor), act(), policy._log_alpha.item()
        rc.to_device(policy, device)
        remembered = [m.device for m in policy.modules() if hasattr(m, "device")]
        assert len(remembered) > 20 and set(remembered) == devices_of(policy) == {device}
        torch.testing.assert_close(act(), expected)
        policy.train().update(8, buffer)
        assert not torch.equal(weights(policy.actor), before)
        assert policy._log_alpha.item() != log_alpha
        for optimizer in [policy.actor_optim, policy.critic1_optim, policy._alpha_optim]:
            assert {int(state["step"]) for state in optimizer.state.values()} == {step}


@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_a_stable_baselines3_model_acts_the_same_and_learns_on(other, name):
    sb3 = pytest.importorskip("stable_baselines3")
    settings = {"SAC": {"learning_starts": 2, "buffer_size": 64}, "PPO": {"n_steps": 4}}[name]
    settings |= {"n_epochs": 1} if name == "PPO" else {}
    model = getattr(sb3, name)(
        "MlpPolicy",
        "Pendulum-v1",
        batch_size=4,
        policy_kwargs={"net_arch": [8]},
        device="cpu",
        **settings,
    ).learn(4)
    for device in [other, "cpu"]:
        before, expected = weights(model.policy), model.predict(OBS, deterministic=True)[0]
        rc.to_device(model, device)
        assert devices_of(model.policy) == {device} == {model.device.type}
        np.testing.assert_allclose(model.predict(OBS, deterministic=True)[0], expected, atol=1e-6)
        model.learn(2, reset_num_timesteps=False)
        assert not torch.equal(weights(model.policy), before)


def test_an_rllib_policy_acts_the_same_and_learns_on(other):
    from ray.rllib.algorithms.ppo import PPOTorchPolicy
    from ray.rllib.models import MODEL_DEFAULTS
    from ray.rllib.policy.sample_batch import SampleBatch

    config = {"model": MODEL_DEFAULTS | {"fcnet_hiddens": [8]}}
    config["exploration_config"] = {"type": "StochasticSampling"}
    policy = PPOTorchPolicy(gym.spaces.Box(-9, 9, (3,)), gym.spaces.Discrete(5), config)

    def learn():
        actions, _, extra = policy.compute_actions(OBS)
        targets = {"advantages": OBS[:, 0], "value_targets": OBS[:, 1]}
        policy.learn_on_batch(SampleBatch(obs=OBS, actions=actions, **extra, **targets))

    learn()
    for device in [other, "cpu"]:
        expected, before = policy.compute_actions(OBS, explore=False)[0], weights(policy.model)
        rc.to_device(policy, device)
        assert devices_of(policy.model) == {device} == {d.type for d in policy.devices}
        actions = policy.compute_actions(OBS, explore=False)[0]
        np.testing.assert_allclose(actions, expected, atol=1e-6)
        if device != "lazy":  # RLlib's policies learn only on a CPU or with CUDA
            learn()
            assert not torch.equal(weights(policy.model), before)


def test_an_rllib_learner_and_its_module_learn_as_if_they_had_stayed(other):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

    config = PPOConfig().environment("CartPole-v1").debugging(seed=0)
    config.rl_module(model_config={"fcnet_hiddens": [8]})
    config.training(lr=[[0, 1e-2], [100, 1e-3]], entropy_coeff=[[0, 0.1], [100, 0.0]])
    runner = SingleAgentEnvRunner(config=config)
    episodes = runner.sample(num_timesteps=8)
    learner, stayed = (config.build_learner(env=gym.make("CartPole-v1")) for _ in range(2))
    stayed.module.set_state(learner.module.get_state())

    for step, device in enumerate(["cpu", other, "cpu"]):
        rc.to_device(learner, device)
        for each in [learner, stayed]:
            timesteps = {"num_env_steps_sampled_lifetime": 8 * step}
            each.update(episodes=copy.deepcopy(episodes), timesteps=timesteps)
        module = learner.module["default_policy"]
        assert devices_of(module) == {device}
        torch.testing.assert_close(weights(module), weights(stayed.module["default_policy"]))
    assert {t.device.type for _, t in reachable(learner) if torch.is_tensor(t)} == {"cpu"}
