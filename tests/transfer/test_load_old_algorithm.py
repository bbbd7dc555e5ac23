"""`load_algorithm` on the checkpoints of earlier releases."""

import json

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import LSTMContainingRLModule

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.releases.view import Stats
from rllib_ckpt.rllib.ray_internals.versions import RAY
from rllib_ckpt.rllib.sac_catalogs import JointCriticCatalog
from rllib_ckpt.state.compare import compare
from tests.configs import RELEASES
from tests.reading import ray1
from tests.reading.views import read_checkpoint
from tests.transfer.test_load_algorithm import learned, loaded, ppo, rewrite, save

pytestmark = pytest.mark.usefixtures("cluster")
QUICK = {"num_env_runners": 0, "num_epochs": 1}
TANH = {"model": {"fcnet_activation": "tanh"}}


def state_of(algorithm, folder):
    algorithm.save(str(folder))
    return read_checkpoint(folder)


def optimizer_states(checkpoint):
    saved = checkpoint.modules["default_policy"].optimizers.values()
    return [
        {(i, k): np.asarray(v, float) for i, s in each["state"].items() for k, v in s.items()}
        for each in saved
    ]


def filters(checkpoint):
    connectors = checkpoint.env_to_module.connectors if checkpoint.env_to_module else []
    found = [Stats.read(c.state[None]["running_stats"][0]) for c in connectors if c.state]
    return found + [m.filter for m in checkpoint.modules.values() if m.filter]


@pytest.mark.parametrize("name", RELEASES)
def test_a_real_checkpoint_trains_on(samples, tmp_path, name):
    folder = samples / "releases" / name
    about = json.loads((folder / "about.json").read_text())
    overrides = {"num_env_runners": 0, "min_sample_timesteps_per_iteration": 4}
    if "1.10" in name:  # which saved no config
        overrides |= {"env": about["config"]["env"], **TANH}
        overrides |= {} if "dqn" in name else {"num_sgd_iter": 1}
    if "ppo" not in name:  # or it would first fill its buffer again
        overrides["learning_starts"] = 0
    # These two hold functions of their scripts.
    overrides["trusted"] = "adabelief" in name or "2.40" in name
    saved = read_checkpoint(folder)
    with loaded(folder, **overrides) as (algorithm, said):
        assert "it does not hold" in said
        before = state_of(algorithm, tmp_path / "before")
        algorithm.train()
        after = state_of(algorithm, tmp_path / "after")

    weights = [each.modules["default_policy"].weights for each in (saved, before)]
    assert compare(*map(dict, weights)) == []
    assert compare(optimizer_states(saved), optimizer_states(before)) == []
    assert compare(filters(saved), filters(before)) == []
    assert bool(filters(before)) == ("filter" in about)
    assert (before.iteration, after.iteration) == (2, 3)
    steps = [each.counters["num_env_steps_sampled"] for each in (before, after)]
    assert about["env_steps"] == steps[0] < steps[1]
    for old, new in zip(optimizer_states(saved), optimizer_states(after), strict=True):
        assert old[0, "step"] < new[0, "step"] <= old[0, "step"] + 20


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RELEASES if "meanstd" in name])
def test_remote_runners_add_to_the_saved_filter_once(samples, tmp_path, name):
    folder = samples / "releases" / name
    with loaded(folder, num_env_runners=2) as (algorithm, _):
        for _ in range(2):
            algorithm.train()
        (found,) = filters(state_of(algorithm, tmp_path))
    count = getattr(found, "stats", [found])[0].count
    saved = json.loads((folder / "about.json").read_text())["filter"]["n"]
    assert 256 <= count - saved < 600  # the last iteration's may not be merged yet


def test_adabelief_keeps_its_none_entries(samples, tmp_path):
    folder = samples / "releases" / RELEASES[0]
    expected = json.loads((folder / "about.json").read_text())["param_group"]["buffer"]
    with pytest.raises(UsageError, match=r"(?s)__main__.adabelief.*trusted=True"):
        rc.load_algorithm(folder, env="CartPole-v1", **TANH)
    with loaded(folder, env="CartPole-v1", **TANH) as (algorithm, said):
        assert "AdaBelief" in said
        algorithm.save(str(tmp_path))
    with loaded(tmp_path) as (algorithm, _):  # and it is a checkpoint like any other from here on
        (optimizer,) = algorithm.get_policy()._optimizers
    assert type(optimizer).__name__ == "AdaBelief"
    assert optimizer.param_groups[0]["buffer"] == expected
    assert {type(state["step"]) for state in optimizer.state.values()} == {int}


def test_without_a_config(tmp_path):
    file = ray1.write(tmp_path, filter=ray1.mean_std_filter(9, [1.0] * 4, [8.0] * 4))
    with pytest.raises(UsageError, match="Pass `env="):
        rc.load_algorithm(file)
    for stack in ("old", "new"):
        with pytest.raises(UsageError, match=r"(?s)model.fcnet_activation.*--set"):
            rc.load_algorithm(file, env="CartPole-v1", api_stack=stack)
    with loaded(file, env="CartPole-v1", **QUICK, **TANH) as (algorithm, said):
        assert "KL coefficient" in said
        policy = algorithm.get_policy()
        assert policy.kl_coeff == 0.05
        filtered = algorithm.env_runner.filters["default_policy"](np.full(4, 3.0), update=False)
        assert filtered == pytest.approx([2.0] * 4)
        assert algorithm.train()["num_env_steps_sampled"] == 512 + 64
        assert {int(state["step"]) for state in policy._optimizers[0].state.values()} == {33}


def test_a_tune_trial_with_two_policies(tmp_path):
    ray1.write(tmp_path, {"a": ray1.ppo_state(step=5), "b": ray1.ppo_state(step=7)})
    params = {
        "env": "<class 'lost.Poles'>",
        "env_config": {"num_agents": 2},
        "framework": "torch",
        "num_workers": 0,
        "horizon": 10,
        "lr": 0.003,
        "train_batch_size": 32,
        "sgd_minibatch_size": 32,
        "num_sgd_iter": 1,
        "model": {"fcnet_hiddens": [8], "vf_share_layers": True},
        "multiagent": {
            "policies": {"a": [None, "Box(4,)", "Discrete(2)", {}], "b": [None, None, None, {}]},
            "policy_mapping_fn": "<function <lambda> at 0x7f00>",
            "policies_to_train": ["b"],
        },
    }
    (tmp_path / "params.json").write_text(json.dumps(params))
    with pytest.raises(UsageError, match=r"ignores horizon=10: pass `horizon=None`"):
        rc.load_algorithm(tmp_path, trusted=True)
    with pytest.raises(rc.CheckpointError, match=r"(?s)lost\.Poles.*env=.*policy_mapping_fn="):
        rc.load_algorithm(tmp_path, trusted=True, horizon=None)
    given = {"env": MultiAgentCartPole, "policy_mapping_fn": lambda agent, *_, **__: "ab"[agent]}
    with loaded(tmp_path, trusted=False, horizon=None, **given) as (algorithm, _):
        algorithm.train()
        optimizers = [algorithm.get_policy(key)._optimizers[0] for key in "ab"]
    assert [int(each.state_dict()["state"][0]["step"]) for each in optimizers] == [5, 8]


def test_the_optimizer_is_told_by_its_state(tmp_path):
    state = ray1.ppo_state()
    parameters = [torch.nn.Parameter(torch.tensor(value)) for value in state["weights"].values()]
    optimizer = torch.optim.RMSprop(parameters, alpha=0.5)
    sum(p.sum() for p in parameters).backward()
    optimizer.step()
    state["_optimizer_variables"] = [optimizer.state_dict()]
    file = ray1.write(tmp_path / "known", {"default_policy": state})
    with loaded(file, env="CartPole-v1", **QUICK, **TANH) as (algorithm, _):
        (restored,) = algorithm.get_policy()._optimizers
    assert type(restored) is torch.optim.RMSprop
    assert compare(optimizer.state_dict(), restored.state_dict()) == []

    state["_optimizer_variables"][0]["state"][0]["mystery"] = 1
    with pytest.raises(rc.CheckpointError, match=r"No optimizer .*mystery.*PolicySpec"):
        rc.load_algorithm(
            ray1.write(tmp_path / "unknown", {"default_policy": state}), env="CartPole-v1"
        )


@pytest.mark.parametrize(
    "cls, message",
    [
        ("ray.rllib.agents.ppo.ppo_tf_policy.PPOTFPolicy", "TensorFlow"),
        ("ray.rllib.agents.ddpg.DDPGTorchPolicy", "DDPG, which Ray .* does not have"),
        ("lost.CuriousPolicy", r"lost\.CuriousPolicy .*PolicySpec"),
    ],
)
def test_refusals(tmp_path, cls, message):
    with pytest.raises(rc.CheckpointError, match=message):
        rc.load_algorithm(ray1.write(tmp_path, cls=cls), env="CartPole-v1", trusted=True)


def test_a_module_from_rllibs_examples_is_not_taken_for_the_default(tmp_path):
    spec = RLModuleSpec(
        LSTMContainingRLModule, model_config={"dense_layers": [8], "max_seq_len": 4}
    )
    path = save(ppo(new=True).rl_module(rl_module_spec=spec), tmp_path, ours=False)
    stated = path / "rllib_checkpoint.json"
    stated.write_text(json.dumps(json.loads(stated.read_text()) | {"ray_version": "2.48.0"}))
    with loaded(path) as (algorithm, _):
        assert type(algorithm.get_module()) is LSTMContainingRLModule


@pytest.mark.skipif(RAY < (2, 55), reason="This Ray has only the earlier critic.")
def test_sac_with_the_earlier_critic(tmp_path):
    config = SACConfig().environment("Pendulum-v1").reporting(min_time_s_per_iteration=0)
    config.training(num_steps_sampled_before_learning_starts=4, train_batch_size_per_learner=4)
    config.reporting(min_sample_timesteps_per_iteration=8).replay_buffer_config["capacity"] = 64
    spec = RLModuleSpec(catalog_class=JointCriticCatalog, model_config={"fcnet_hiddens": [8]})
    path = save(config.rl_module(rl_module_spec=spec), tmp_path, ours=False)
    # As such a release wrote it: with RLlib's own catalog.
    module = path / "learner_group/learner/rl_module/default_policy/class_and_ctor_args.pkl"
    rewrite(module, lambda saved: saved["ctor_args_and_kwargs"][1].pop("catalog_class"))
    own = path / "class_and_ctor_args.pkl"
    rewrite(own, lambda saved: saved["ctor_args_and_kwargs"][0][0].pop("_rl_module_spec"))
    with loaded(path) as (algorithm, said):
        assert "temperature" in said
        assert learned(path, algorithm) == []
        algorithm.train()
        assert any("qf_encoder.net" in changed for changed in learned(path, algorithm))


def test_ray_1_4_trains_on_from_the_optimizer_among_its_weights(tmp_path):
    params = {"env": "CartPole-v1", "framework": "torch", "train_batch_size": 32}
    params |= {"sgd_minibatch_size": 32, "model": {"fcnet_hiddens": [8]}, "vf_share_layers": True}
    states = {"default_policy": ray1.ppo_state(step=32)}
    file = ray1.write_1_4(tmp_path / "trial", states, params, {"cur_kl_coeff": 0.2})
    with loaded(file, **QUICK) as (algorithm, _):
        algorithm.train()
        (state,) = optimizer_states(state_of(algorithm, tmp_path / "after"))
    assert state[0, "step"] == 33
