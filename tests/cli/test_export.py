import importlib.util
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
import torch
import tree
from click.testing import CliRunner
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ckpt as rc
from rllib_ckpt.cli import configuring, main
from rllib_ckpt.serving import ops
from rllib_ckpt.serving.stacks import new_acting, old_acting
from tests.configs import EXPORTS_LSTMS, tiny
from tests.serving import runs

run = runs.run
ONLY_OURS = ["old-dqn", "new-two-filters"]

# Plays the episodes in a pickle on an exported file, where ray and this package cannot be imported.
PLAY = """
import pickle, sys
sys.modules["ray"] = sys.modules["rllib_ckpt"] = None
import numpy as np, tree

def play(file, episodes):
    if file.endswith(".onnx"):
        import onnxruntime
        session = onnxruntime.InferenceSession(file)
        names = [each.name for each in session.get_inputs()]
        shapes = [each.shape[1:] for each in session.get_inputs() if "state" in each.name]
        step = lambda *inputs: session.run(None, dict(zip(names, tree.flatten(inputs))))
    else:
        import torch
        program = torch.export.load(file)
        example = program.example_inputs[0][1:]
        shapes, module = [x.shape[1:] for x in example if x.dim() > 1], program.module()
        names = ["reward"] * (len(example) - len(shapes))
        run = lambda *inputs: module(*tree.map_structure(torch.tensor, inputs))
        step = lambda *inputs: [x.detach().numpy() for x in tree.flatten(run(*inputs))]
    state = [np.zeros((len(episodes), *shape), np.float32) for shape in shapes]
    for steps in zip(*episodes):
        obs, rewards, sent = zip(*steps)
        obs, sent = (tree.map_structure(lambda *x: np.stack(x), *rows) for rows in (obs, sent))
        reward = [np.float32([r or 0 for r in rewards])] * ("reward" in names)
        outputs, sent = step(obs, *state, *reward), tree.flatten(sent)
        state = outputs[len(sent):]
        for found, expected in zip(outputs, sent):
            np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=file)

if __name__ == "__main__":
    for file, episodes in pickle.load(sys.stdin.buffer):
        play(file, episodes)
"""
# Restores checkpoints with stock RLlib alone, and trains on.
RESTORE = """
import pickle, sys
sys.modules["rllib_ckpt"] = None
import numpy as np, ray, tree
from ray.rllib.algorithms.algorithm import Algorithm

ray.init(num_cpus=2, include_dashboard=False, address="local")
for path, weights in pickle.load(sys.stdin.buffer):
    algo = Algorithm.from_checkpoint(path)
    new = algo.config.enable_rl_module_and_learner
    found = (algo.learner_group.get_weights() if new else algo.get_weights())["default_policy"]
    tree.map_structure(np.testing.assert_array_equal, dict(found), dict(weights))
    result = algo.train()
    assert result["training_iteration"] == 2 and result["mine"] == "kept", path
    learner = algo.learner_group._learner if new else algo.get_policy()
    optimizer = learner.get_optimizer("default_policy") if new else learner._optimizers[0]
    assert algo.config.optimizer.get("class", "Adam").endswith(type(optimizer).__name__), path
    algo.stop()
"""


def export(*args):
    return CliRunner().invoke(main, ["export", *map(str, args)], catch_exceptions=False)


def in_child(code, jobs):
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(jobs), check=True)


def exported(run, name, out):
    recorded = run(name, ours=name in ONLY_OURS)
    options = ["--trusted"] * ("own" in name) + ["--policy", "fast"] * name.endswith("team")
    result = export(recorded.path, out, *options)
    assert result.exit_code == 0, result.output
    return str(out), recorded.episodes


def test_onnx_acts_as_the_evaluation_did_without_ray(run, tmp_path):
    names = ["new-filter", "new-dqn", *["old-lstm"] * EXPORTS_LSTMS]
    in_child(PLAY, [exported(run, name, tmp_path / f"{name}.onnx") for name in names])


@pytest.mark.slow
def test_onnx_holds_every_kind_of_step(run, tmp_path):
    names = ["new-dict", "new-frames", "new-previous", "new-team"]
    names += ["old-dict", "old-pixels", "old-dqn", "old-sac"]
    in_child(PLAY, [exported(run, name, tmp_path / f"{name}.onnx") for name in names])


@pytest.mark.slow
def test_pt2_acts_as_the_evaluation_did_without_ray(run, tmp_path):
    names = ["new-dict", "new-pixels", "new-clipped", "new-shared", "new-rainbow", "new-sac"]
    names += ["new-own-module", "new-two-filters", "old-unflattened", "old-index", "old-clipped"]
    names += ["new-scaled-twice", "old-attention", "old-team", "old-own-model"]
    in_child(PLAY, [exported(run, name, tmp_path / f"{name}.pt2") for name in names])


def test_pt2_takes_obs_and_any_batch_size(run, tmp_path):
    file, _ = exported(run, "new-filter", tmp_path / "new folder" / "policy.pt2")
    module, policy = torch.export.load(file).module(), rc.load_policy(run("new-filter").path)
    for obs in [torch.randn(1, 3), torch.randn(50, 3)]:
        np.testing.assert_allclose(module(obs).detach(), policy.act_batch(obs), atol=1e-6)


def test_an_order_of_keys_that_the_checkpoint_cannot_tell_is_given(run, tmp_path):
    recorded, out = run("old-ordered"), tmp_path / "policy.pt2"
    assert export(recorded.path, out, "--config", "key_order=[b, a]").exit_code == 0
    obs, _, sent = recorded.episodes[0][0]
    action = torch.export.load(out).module()({k: torch.tensor(obs[k])[None] for k in sorted(obs)})
    np.testing.assert_allclose(action[0].detach(), sent, atol=1e-5)


def test_an_old_release_exports_once_it_is_given_its_settings(samples, tmp_path):
    source = samples / "releases" / "ray-1.10.0-dqn-cartpole-adabelief"
    result = export(source / "checkpoint", tmp_path / "policy.pt2")
    assert result.exit_code == 2 and "--config" in result.stderr
    settings = "--config", "model.fcnet_activation=tanh", "--config", "policy_class=DQNTorchPolicy"
    assert export(source / "checkpoint", tmp_path / "policy.pt2", *settings).exit_code == 0
    expected, module = np.load(source / "expected.npz"), torch.export.load(tmp_path / "policy.pt2")
    assert (module.module()(torch.tensor(expected["obs"])).numpy() == expected["actions"]).all()


def test_an_export_that_acts_differently_is_not_written(run, tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "normalize", lambda obs, filter: obs)
    (out := tmp_path / "policy.pt2").write_text("the last export")
    result = export(run("new-filter").path, out)
    assert result.exit_code == 1 and "does not act like load_policy" in result.stderr
    assert out.read_text() == "the last export" and list(tmp_path.iterdir()) == [out]


def test_a_connector_that_cannot_be_expressed_is_named(run, tmp_path):
    path, out = run("new-own-connector").path, tmp_path / "policy.onnx"
    assert "--trusted" in export(path, out).stderr
    result = export(path, out, "--trusted")
    assert result.exit_code == 1 and "The connector Shifted cannot" in result.stderr
    assert not out.exists()


def test_safetensors_holds_the_weights_of_any_model(run, tmp_path):
    path, out = run("old-own-model").path, tmp_path / "weights"
    assert export(path, out, "--format", "safetensors").exit_code == 0
    saved = rc.load(path / "policies" / "default_policy" / "policy_state.pkl")["weights"]
    tree.map_structure(np.testing.assert_array_equal, safetensors.numpy.load_file(out), dict(saved))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["policy.zip"], "Cannot tell the format"),
        (["policy.onnx"], "Give one of ['fast', 'slow']"),
        (["policy.onnx", "--policy", "fast", "--agent", "cook"], "no agent 'cook'"),
        (["plain", "--policy", "fast"], "holds every policy"),
        (["plain", "--details"], "no outputs for details"),
        ([".", "--format", "pt2"], "is a folder"),
        (["..", "--format", "rllib"], "exists"),
    ],
)
def test_wrong_use_exits_with_2(run, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    result = export(run("new-team").path, *args)
    assert result.exit_code == 2 and message in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_missing_package_is_named_with_its_install_command(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: n != "onnxscript" and find(n))
    result = export(tmp_path, tmp_path / "policy.onnx")
    assert result.exit_code == 2 and "pip install onnxscript" in result.stderr


@pytest.mark.parametrize("name", ["new-filter", "old-filter"])
def test_a_plain_checkpoint_names_nothing_of_ours_and_acts_the_same(run, tmp_path, name):
    recorded = run(name, ours=True)
    result = export(recorded.path, tmp_path / "plain")
    assert result.exit_code == 0 and "same actions from default_policy" in result.stdout
    files = [file for file in (tmp_path / "plain").rglob("*") if file.is_file()]
    assert not [file for file in files if b"rllib_ckpt" in file.read_bytes()]
    policy = rc.load_policy(tmp_path / "plain")
    runs.assert_sent(runs.play(policy, recorded.episodes), recorded.episodes)


@pytest.mark.slow
def test_stock_rllib_trains_on_from_a_plain_checkpoint(cluster, tmp_path):
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.algorithms.ppo import PPOConfig, PPOTorchPolicy
    from ray.rllib.policy.policy import PolicySpec

    # Defined here, these are pickled by value, as those of a user's script are.
    class Mine(RLlibCallback):
        def on_train_result(self, *, result, **kwargs):
            result["mine"] = "kept"

    class MyPPO(rc.PPO):
        def step(self):
            return super().step()

    class MyPolicy(PPOTorchPolicy):
        pass

    spaces = runs.VECTOR, runs.CHOICE
    own_policy = runs.old(spaces).multi_agent(policies={"default_policy": PolicySpec(MyPolicy)})
    own_algorithm = runs.new(spaces, config=lambda: PPOConfig(MyPPO))
    configs = [runs.new(spaces), runs.old(spaces, filtered=True), own_policy]
    configs += [own_algorithm, *(make(spaces, config=DQNConfig) for make in (runs.new, runs.old))]
    for stack in ("new", "old"):  # as from a run's file
        settings = {"num_env_runners": 0, "train_batch_size": 128, "num_epochs": 1}
        file = {"algorithm": "PPO", "env": "CartPole-v1", "api_stack": stack, "enable": {}}
        file |= {"config": settings, "optimizer": {"class": "RMSprop"}}
        configs.append(configuring.build(file, "run.yaml"))
    jobs = []
    for i, config in enumerate(configs):
        config.environment("CartPole-v1").callbacks(Mine).env_config = {}
        algo = rc.enable(config, verify_every=0).build_algo()
        try:
            algo.train()
            algo.save(tmp_path / f"ours{i}")
            holder = algo.learner_group if config.enable_rl_module_and_learner else algo
            jobs.append((str(tmp_path / f"plain{i}"), holder.get_weights()["default_policy"]))
        finally:
            algo.stop()
        result = export(tmp_path / f"ours{i}", tmp_path / f"plain{i}")
        assert result.exit_code == 0, result.output
    in_child(RESTORE, jobs)


@pytest.mark.slow
def test_an_old_release_becomes_a_checkpoint_of_today(cluster, samples, tmp_path):
    from ray.rllib.algorithms.algorithm import Algorithm

    source, out = samples / "releases" / "ray-2.9.3-ppo-pendulum-meanstd", tmp_path / "today"
    assert "--trusted" in export(source / "checkpoint", out).stderr
    assert export(source / "checkpoint", out, "--trusted").exit_code == 0
    expected = np.load(source / "expected.npz")
    actions = rc.load_policy(out).act_batch(expected["obs"])
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    algo = Algorithm.from_checkpoint(str(out))
    algo.stop()
    assert algo.iteration == 2


def test_from_python(build, tmp_path):
    build(tiny(), 1).save(path := tmp_path / "saved")
    assert "inputs: obs" in rc.export(path, str(tmp_path / "a.pt2"))[0]
    obs = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    (actions,) = tree.flatten(torch.export.load(tmp_path / "a.pt2").module()(obs))
    assert actions.tolist() == rc.load_policy(path).act_batch(obs.numpy()).tolist()
    with pytest.raises(rc.CheckpointError, match="format must be one of"):
        rc.export(path, tmp_path / "a.pt2", "torchscript")


@pytest.mark.ray_version
def test_an_lstm_exports_or_asks_for_a_newer_torch(run, tmp_path):
    result = export(run("old-lstm").path, out := tmp_path / "policy.onnx")
    assert out.exists() != ("needs a newer torch" in result.output)
    assert out.exists() or not EXPORTS_LSTMS


@pytest.mark.skipif(not EXPORTS_LSTMS, reason="It needs a newer torch.")
def test_details_are_named_outputs_after_the_others(run, tmp_path):
    path, out = run("old-lstm").path, tmp_path / "policy.onnx"
    result = export(path, out, "--details")
    session, policy = onnxruntime.InferenceSession(out), rc.load_policy(path)
    names = [each.name for each in session.get_outputs()]
    states = [each for each in session.get_inputs() if "state" in each.name]
    state_names = [each.name.replace("_in_", "_out_") for each in states]
    assert names == ["actions", *state_names, "distribution_inputs", "value"]

    obs = np.float32([[1, 2, 3], [0, 4, -1]])
    inputs = {each.name: np.zeros((2, *each.shape[1:]), np.float32) for each in states}
    [value] = session.run(["value"], {"obs": obs, "reward": np.zeros(2, np.float32), **inputs})
    np.testing.assert_allclose(value, policy.act_batch(obs, details=True)[1]["value"], atol=1e-5)
    opsets = {each.domain: each.version for each in onnx.load(out).opset_import}
    assert opsets[""] == 18 and "ONNX opset 18" in result.stdout


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("new-filter", "policy.pt2"),
        *(
            pytest.param(name, "policy.onnx", marks=pytest.mark.slow)
            for name in "new-dqn new-rainbow new-sac new-shared old-dqn old-sac old-index".split()  # noqa: SIM905
        ),
    ],
)
def test_the_proof_covers_the_details(run, tmp_path, monkeypatch, name, file):
    path = run(name, ours=name in ONLY_OURS).path
    assert "distribution_inputs" in rc.export(path, tmp_path / file, details=True)[1]

    def shifted(details):
        return {name: tensor.numpy() + 0.01 for name, tensor in details.items()}

    for module in (new_acting, old_acting):
        monkeypatch.setattr(module, "as_arrays", shifted)
    with pytest.raises(rc.CheckpointError, match=r"(probabilities|distribution_inputs) at step 0"):
        rc.export(path, tmp_path / "policy.pt2", details=True)
