"""`rllib-ckpt inspect`."""

import json
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from click.testing import CliRunner
from ray.rllib.algorithms.ppo import PPOConfig

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.reading.files.records import Record
from tests.reading import files, ray1


def inspect(path, *options, code=0):
    result = CliRunner().invoke(main, ["inspect", str(path), *options], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if options else result.output


def test_one_of_ours_whole_and_damaged(tmp_path, cluster):
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .debugging(log_sys_usage=False)
        .training(train_batch_size_per_learner=32, minibatch_size=16, num_epochs=1, lr=0.002)
        .rl_module(model_config={"fcnet_hiddens": [8]})
    )
    algorithm = rc.enable(config, verify_every=0).build_algo()
    algorithm.train()
    algorithm.save_to_path(tmp_path)
    module = algorithm.learner_group._learner.module["default_policy"]
    algorithm.stop()

    facts = inspect(tmp_path / "learner_group" / "learner" / "state.pkl", "--json")
    assert (facts["library"], facts["algorithm"], facts["stack"]) == ("rllib", "PPO", "new")
    assert (facts["iteration"], facts["steps"], facts["env"]) == (1, 32, "CartPole-v1")
    assert facts["spaces"]["default_policy"]["action"] == "Discrete(2)"
    shown = facts["modules"]["default_policy"]
    assert shown["parameters"] == sum(p.numel() for p in module.parameters())
    assert shown["dtypes"] == ["float32"]
    assert facts["optimizers"]["default_policy_default_optimizer"]["lr"] == [0.002]
    assert facts["size"] == sum(f.stat().st_size for f in tmp_path.rglob("*") if f.is_file())
    assert (facts["non_finite"], facts["embedded_code"], facts["damage"]) == ({}, [], [])
    assert facts["written_with"]["torch"] == torch.__version__

    file = tmp_path / "learner_group/learner/rl_module/default_policy/module_state.pkl"
    weights = rc.load(file)
    weights["pi.net.mlp.0.bias"][0] = np.nan
    file.write_bytes(pickle.dumps(weights))
    text = inspect(tmp_path, code=1)
    assert "module_state.pkl: expected" in text
    assert "pi.net.mlp.0.bias: 1" in text
    for path in (tmp_path, file):
        with pytest.raises(rc.CheckpointError, match=r"module_state\.pkl"):
            rc.load(path)
    assert rc.load(tmp_path / "algorithm_state.pkl")["training_iteration"] == 1


def test_a_torch_file_from_a_gpu(tmp_path):
    net = torch.nn.Linear(3, 2).to(torch.bfloat16)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.5)
    net.weight.grad = torch.ones_like(net.weight)
    optimizer.step()
    net.bias.data[:] = torch.inf
    data = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 4}
    (tmp_path / "a.pt").write_bytes(files.torch_save(data, "cuda:1"))
    facts = inspect(tmp_path / "a.pt", "--json")
    assert (facts["library"], facts["iteration"], facts["devices"]) == ("torch", 4, ["cuda:1"])
    assert list(facts["modules"]) == ["model"]
    assert facts["modules"]["model"]["parameters"] == 8
    assert facts["modules"]["model"]["dtypes"] == ["bfloat16"]
    assert facts["optimizers"]["optimizer"]["step"] == 1
    assert facts["optimizers"]["optimizer"]["parameters_with_state"] == 1
    assert facts["non_finite"] == {"model/bias": 2}


def test_stable_baselines3(tmp_path):
    stable_baselines3 = pytest.importorskip("stable_baselines3")
    model = stable_baselines3.A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [4]})
    model.learn(10).save(tmp_path / "model.zip")
    facts = inspect(tmp_path / "model.zip", "--json")
    assert facts["library"] == "stable-baselines3"
    assert (facts["version"], facts["steps"]) == (stable_baselines3.__version__, 10)
    count = sum(p.numel() for p in model.policy.parameters())
    assert facts["modules"]["policy.pth"]["parameters"] == count
    assert facts["spaces"]["data"]["action"] == "Discrete(2)"


def test_embedded_code_and_its_imports_are_listed(tmp_path):
    def policy(obs):
        return np.tanh(subprocess.call(obs))

    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"nested": cloudpickle.dumps(policy)}))
    facts = inspect(tmp_path / "a.pkl", "--json")
    assert [name.rpartition(".")[2] for name in facts["embedded_code"]] == ["policy"]
    assert {"numpy", "subprocess"} <= set(facts["imports"])


def test_the_libraries_imports_are_counted_but_for_those_that_lead_elsewhere(tmp_path):
    usual = ["ray.rllib.policy.Policy", "ray.tune.Trainable", "torch.nn.Linear"]
    notable = ["ray.rllib.examples.envs.Env", "torch.serialization.os.system", "raymond.Thing"]
    (tmp_path / "a.pkl").write_bytes(ray1.dumps([Record(name, ()) for name in usual + notable]))
    text = inspect(tmp_path / "a.pkl")
    assert "2 of Ray's, 1 of torch's" in text
    assert [name for name in usual + notable if name in text] == notable
    assert rc.inspect(tmp_path / "a.pkl") == inspect(tmp_path / "a.pkl", "--json")
    assert rc.inspect(tmp_path / "a.pkl")["imports"] == sorted(usual + notable)


def test_text_from_the_file_stays_text(tmp_path):
    hostile = "\x1b[2J[bold red]x[/]\r\x9b\u202e"
    file = ray1.write(tmp_path, {hostile: ray1.ppo_state()}, cls=f"{hostile}.Policy")
    other = tmp_path / "other.pkl"
    other.write_bytes(ray1.dumps({hostile: [hostile, Record(f"a.{hostile}", ())]}))
    for command in (["inspect", file], ["inspect", other], ["diff", file, other]):
        for options in ([], ["--json"]):
            output = CliRunner().invoke(main, [*map(str, command), *options], color=True).output
            assert "[bold red]x[/]" in output
            assert output.replace("\n", "").isprintable()


def test_an_incomplete_checkpoint_still_shows_its_imports(tmp_path):
    (tmp_path / "algorithm_state.pkl").write_bytes(pickle.dumps(files.Trap(tmp_path / "marker")))
    assert "mkdir" in inspect(tmp_path, code=1)
    assert not (tmp_path / "marker").exists()


def test_a_wrong_path_exits_with_2(tmp_path):
    assert "does not exist" in inspect(tmp_path / "nothing", code=2)


def test_it_imports_neither_ray_nor_torch_for_arrays(tmp_path):
    script = (
        "import sys; from rllib_ckpt.cli import main;"
        "main(['inspect', sys.argv[1]], standalone_mode=False);"
        "print({'ray', 'torch'} & set(sys.modules))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, ray1.write(tmp_path)], text=True
    )
    assert "rllib 1.10.0" in output
    assert output.endswith("set()\n")


def test_every_real_checkpoint_and_every_file_in_one(samples):
    folders = [f for f in samples.glob("*/*") if f.is_dir()]
    assert folders
    for folder in folders:
        facts = inspect(folder, "--json")
        assert facts["modules"]
        assert facts["non_finite"] == {}
        assert "parameters" in inspect(folder)
        for file in folder.rglob("*"):
            if file.is_file() and file.stat().st_size:
                rc.load(file)
    assert inspect(samples / "public" / "tianshou-ppo-cuda", "--json")["devices"] == ["cuda:0"]
