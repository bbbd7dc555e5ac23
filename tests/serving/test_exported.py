"""An exported file stands alone: it describes itself, and acts and plays as its checkpoint."""

import functools
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import tree
from click.testing import CliRunner
from ray.rllib.algorithms.dreamerv3 import DreamerV3Config
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.utils.spaces.simplex import Simplex

import rllib_ckpt as rc
from rllib_ckpt.cli import main
from rllib_ckpt.serving import as_json, building, exported
from rllib_ckpt.serving.stacks import latents
from rllib_ckpt.testing import assert_pinned_actions
from tests.configs import EXPORTS_LSTMS, tiny
from tests.serving import runs
from tests.serving.test_episode_state import play_in_turns

run = runs.run
RENAMED = {"obs": "obs_0", "actions": "continuous_actions"}


def command(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def described(file):
    return json.loads(
        onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map["rllib_ckpt"]
    )


@pytest.fixture(scope="module")
def pendulum(cluster, tmp_path_factory):
    """A run with a filter and an env_config, and its best checkpoint as a game engine wants it."""
    folder = tmp_path_factory.mktemp("pendulum")
    config = tiny().environment("Pendulum-v1", env_config={"g": 2.0})
    config.env_runners(env_to_module_connector=lambda *_: runs.Filter())
    algo = rc.enable(config, verify_every=0).build_algo()
    metadata = {
        "data": f"{folder}/logs.csv",
        str(folder): 1,
        "flags": "--token abc",
        "version": "v1.2",
    }
    job = rc.Run(folder / "run", every=1, best="training_iteration", mode="min", metadata=metadata)
    list(job.train(algo, 2))
    algo.stop()
    names = [each for pair in RENAMED.items() for each in ("--name", "=".join(pair))]
    result = command("export", folder / "run", folder / "policy.onnx", "--best", *names)
    assert result.exit_code == 0 and "real observations (the env's)" in result.stdout, result.output
    return job, folder / "policy.onnx"


def test_it_describes_itself_and_holds_no_path(pendulum):
    job, file = pendulum
    about, policy = described(file), rc.load_policy(file)
    assert about["inputs"] == [
        {"name": "obs_0", "role": "obs", "dtype": "float32", "shape": ["batch", 3]}
    ]
    assert policy.observation_space == gym.make("Pendulum-v1").observation_space
    assert policy.action_space == gym.make("Pendulum-v1").action_space
    expected = {"path": str(file), "checkpoint": "checkpoint_000001", "iteration": 1}
    expected |= {"env": "Pendulum-v1", "metadata": {"version": "v1.2"}}
    assert policy.source.items() >= expected.items()
    assert policy.source["versions"] == rc.load_policy(job.best).source["versions"]
    assert str(file.parent).encode() not in file.read_bytes()

    [given], [gives] = about["test"]["inputs"], about["test"]["outputs"]
    obs = np.reshape(given["values"], given["shape"]).astype(given["dtype"])
    [actions] = onnxruntime.InferenceSession(file).run(["continuous_actions"], {"obs_0": obs})
    np.testing.assert_allclose(actions.ravel(), gives["values"], atol=1e-5)
    np.testing.assert_allclose(actions, rc.load_policy(job.best).act_batch(obs), atol=1e-5)


def test_a_float32_policy_has_no_float64(pendulum):
    graph = onnx.shape_inference.infer_shapes(onnx.load(pendulum[1])).graph
    kinds = {each.data_type for each in graph.initializer}
    kinds |= {each.type.tensor_type.elem_type for each in graph.value_info}
    assert onnx.TensorProto.FLOAT in kinds and onnx.TensorProto.DOUBLE not in kinds


def test_it_plays_the_checkpoints_episodes_without_ray_or_torch(pendulum):
    job, file = pendulum
    code = f"""
import pickle, sys, rllib_ckpt as rc
from rllib_ckpt.cli import main
pickle.loads(pickle.dumps(rc.load_policy({str(file)!r}))).act([0, 1, 0])
main(["evaluate", {str(file)!r}, "--episodes", "3", "--seed", "5", "--json"], standalone_mode=False)
assert not {{"ray", "torch", "onnx"}} & sys.modules.keys()
"""
    found = json.loads(
        subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout
    )
    expected = rc.evaluate(job.best, episodes=3, seed=5)
    np.testing.assert_allclose(found["returns"], expected.returns, rtol=1e-4)
    assert (found["task"], found["iteration"]) == (expected.task, 1)
    assert (
        rc.evaluate(file, episodes=1, seed=5, env_config={"g": 9.0}).returns != found["returns"][:1]
    )


def test_it_loads_from_a_bucket(pendulum, s3):
    fs, uri = s3
    with fs.open_output_stream("bucket/shipped/policy.onnx") as stream:
        stream.write(pendulum[1].read_bytes())
    found, expected = (rc.load_policy(each) for each in (uri("shipped/policy.onnx"), pendulum[1]))
    assert found.act([0, 1, 0]) == expected.act([0, 1, 0]) and "test@" not in found.source["path"]


def test_a_changed_or_foreign_file_is_refused(pendulum, tmp_path):
    model, out = onnx.load(pendulum[1]), tmp_path / "other.onnx"
    weight = max(model.graph.initializer, key=lambda each: len(each.raw_data))
    weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * 1.5).tobytes()
    changed = model.SerializeToString()
    del model.metadata_props[:]
    for data, message in [
        (changed, "does not give its test vectors: continuous_actions"),
        (model.SerializeToString(), "holds no description"),
        (changed[:-99], "does not load"),
        (b"", "does not load"),
    ]:
        out.write_bytes(data)
        with pytest.raises(rc.CheckpointError, match=message):
            rc.load_policy(out)
    assert command("evaluate", tmp_path / "absent.onnx").exit_code == 2


def test_what_only_a_checkpoint_can_do_is_refused(pendulum):
    file = pendulum[1]
    for call, message in [
        (lambda: rc.load_policy(file).act([0, 1, 0], explore=True), "cannot explore"),
        (lambda: rc.load_policy(file).act([0, 1, 0], details=True), "details=True"),
        (lambda: rc.load_policy(file).act([0, 1]), "has shape"),
        (lambda: rc.load_policy(file, wrappers=True), "Leave out wrappers"),
        (lambda: rc.load_policy(file, device="cuda"), "Leave out device"),
        (lambda: rc.evaluate(file, config={"model": {}}), "Leave out config"),
        (
            lambda: rc.evaluate(file, env="CartPole-v1", config={"env_config": None}),
            "The policy acts in",
        ),
    ]:
        with pytest.raises(rc.CheckpointError, match=message):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": {"observation": "x"}}, r"only \['obs', 'actions'\]"),
        ({"names": {"obs": "actions"}}, "two tensors one name"),
        ({"names": ["obs_0"]}, "must map"),
        ({"names": RENAMED, "format": "safetensors"}, "no inputs to name"),
        ({"observations": []}, "is empty"),
        ({"observations": [[0, 1, 0], [0, 1]]}, r"observations\[1\] has shape"),
    ],
)
def test_wrong_arguments_write_nothing(pendulum, tmp_path, options, message):
    with pytest.raises(rc.CheckpointError, match=message):
        rc.export(pendulum[0].best, tmp_path / "policy.onnx", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_name_may_be_one_that_the_graph_uses_inside(pendulum, tmp_path):
    inner = [node.output[0] for node in onnx.load(pendulum[1]).graph.node]
    rc.export(
        pendulum[0].best, file := tmp_path / "a.onnx", names={"obs": inner[1], "actions": inner[2]}
    )
    [actions] = onnxruntime.InferenceSession(file).run(
        [inner[2]], {inner[1]: np.float32([[0, 1, 0]])}
    )
    np.testing.assert_allclose(actions[0], rc.load_policy(pendulum[1]).act([0, 1, 0]), atol=1e-6)


def test_best_is_in_every_command_that_takes_a_checkpoint(pendulum, tmp_path):
    job, _ = pendulum
    folder = pendulum[1].parent / "run"
    assert job.best != job.latest
    assert json.loads(command("inspect", folder, "--best", "--json").stdout)["iteration"] == 1
    assert (
        json.loads(command("evaluate", folder, "--best", "--json", "--episodes", 1).stdout)[
            "iteration"
        ]
        == 1
    )
    assert command("diff", folder, job.best, "--best").exit_code == 0
    assert command("diff", folder, job.best).exit_code == 1
    verified = command("verify", folder, "--best").stdout
    assert "checkpoint_000001" in verified and "checkpoint_000002" not in verified
    assert "checkpoint_000001" in command("migrate", folder, tmp_path / "out", "--best").stderr
    assert command("evaluate", folder, "--best", "--all").exit_code == 2
    assert "is an export" in command("inspect", pendulum[1]).stderr


def test_best_is_refused_if_it_is_damaged_or_unknown(pendulum, build, tmp_path):
    shutil.copytree(pendulum[1].parent / "run", folder := tmp_path / "run")
    (folder / "checkpoint_000001" / "algorithm_state.pkl").write_bytes(b"cut")
    result = command("inspect", folder, "--best")
    assert result.exit_code == 1 and "checkpoint_000001, is damaged" in result.stderr
    algo = build(tiny())
    for name in "ab":
        algo.save(tmp_path / "untrained" / name)
    assert "has a score" in command("inspect", tmp_path / "untrained", "--best").stderr


@pytest.mark.skipif(not EXPORTS_LSTMS, reason="It needs a newer torch.")
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("new-previous", "policy.pt2"),
        pytest.param("new-dict", "policy.pt2", marks=pytest.mark.slow),
        pytest.param("old-dict", "policy.onnx", marks=pytest.mark.slow),
        pytest.param("old-lstm", "policy.onnx", marks=pytest.mark.slow),
    ],
)
def test_it_acts_as_the_run_did_on_replicas_that_keep_nothing(run, tmp_path, name, file):
    recorded, file = run(name), tmp_path / file
    assert "256 invented observations" in " ".join(rc.export(recorded.path, file))
    if file.suffix == ".pt2":
        with pytest.raises(rc.CheckpointError, match="trusted=True"):
            rc.load_policy(file)
    policy = rc.load_policy(file, trusted=file.suffix == ".pt2")
    assert policy.observation_space == rc.load_policy(recorded.path).observation_space
    replicas = [policy, pickle.loads(pickle.dumps(policy))]
    runs.assert_sent(play_in_turns(replicas, recorded.episodes), recorded.episodes)


@pytest.mark.parametrize(
    "value",
    [
        runs.NESTED,
        runs.SORTED,
        runs.PIXELS,
        gym.spaces.Box(0, 1, (2,), bool),
        gym.spaces.Box(np.float32([-np.inf, 0]), np.inf),
        gym.spaces.Dict({2: gym.spaces.Discrete(3, start=-1), 1: gym.spaces.MultiBinary([2, 2])}),
        {"a": (1, [np.float32([[np.nan, 0.1]]), np.True_]), 3: None, "values": np.int64(2**62 + 1)},
    ],
)
@pytest.mark.parametrize("packs", [False, True])
def test_json_gives_a_value_back(value, packs):
    found = as_json.decode(json.loads(json.dumps(as_json.encode(value, packs), allow_nan=False)))
    assert repr(found) == repr(value)


def test_a_feature_that_hardly_varies_is_filtered_as_in_float64(build, tmp_path):
    space = gym.spaces.Box(1000, 1000.01, (2,))
    rc.export(algo := build(runs.new((space, runs.TORQUE), runs.Filter), 1), tmp_path / "a.pt2")
    found, expected = (rc.load_policy(each, trusted=True) for each in (tmp_path / "a.pt2", algo))
    obs = [1000.002, 1000.007]
    np.testing.assert_allclose(found.act(obs), expected.act(obs), atol=1e-5)


def test_observations_may_be_a_batch_of_tuples(build, tmp_path):
    space = gym.spaces.Tuple([runs.VECTOR, gym.spaces.Box(-np.inf, np.inf, (1,), np.int64)])
    algo = build(runs.new((space, runs.CHOICE), runs.Flatten))
    for given in ((np.ones((5, 3)), np.ones((5, 1))), ((np.ones(3), [1]),) * 5):
        assert "5 real" in " ".join(rc.export(algo, tmp_path / "a.pt2", observations=given))


# The user's own networks


class Slots(gym.Env):
    """Observes a whole number."""

    observation_space, action_space = gym.spaces.Box(0, 3, (2,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, config=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        obs = np.float32([self.np_random.integers(4), self.np_random.random()])
        return obs, 1.0, bool(obs[0] == 0), False, {}


class Counting(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        if not torch.compiler.is_compiling() and (batch["obs"][:, 0] % 1).any():
            raise ValueError("no whole number")
        return super()._forward(batch, **kwargs)


class Branching(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        return super()._forward({"obs": self._scaled(batch["obs"])}, **kwargs)

    def _scaled(self, obs):
        return obs / 3 if obs.max() > 1 else obs


class Counted(DefaultPPOTorchRLModule):
    def _forward(self, batch, **kwargs):
        return super()._forward({"obs": self._scaled(batch["obs"])}, **kwargs)

    def _scaled(self, obs):
        return obs * torch.tensor([[2.0]] * obs.shape[0])


class Precise(DefaultPPOTorchRLModule):
    offset = 1e8

    def _forward(self, batch, **kwargs):
        obs = (batch["obs"].double() + self.offset) - self.offset
        return super()._forward({"obs": obs.float() * 100}, **kwargs)


def saved(build, module, path, iterations=1):
    config = tiny().environment(Slots).rl_module(rl_module_spec=RLModuleSpec(module))
    build(config, iterations).save(path)
    return path


def test_observations_are_the_callers_or_the_envs_or_the_checkpoints(build, tmp_path):
    path, out = saved(build, Counting, tmp_path / "saved"), tmp_path / "policy.pt2"
    for options, origin in [
        ({"observations": np.float32([[1, 0.5], [2, 0.25]])}, "2 real observations (given):"),
        ({}, "128 real observations (the env's):"),
        ({"config": {"env": "gone"}}, "4 real observations (the checkpoint's):"),
    ]:
        assert origin in " ".join(rc.export(path, out, trusted=True, **options))
    with pytest.raises(AssertionError, match="32 real observations and 0 invented"):
        assert_pinned_actions(path, tmp_path / "pin.json", trusted=True)
    assert_pinned_actions(path, tmp_path / "pin.json", trusted=True)

    untrained = saved(build, Counting, tmp_path / "untrained", iterations=0)
    with pytest.raises(rc.CheckpointError, match=r"invented.*no whole number.*observations="):
        rc.export(untrained, out, trusted=True, config={"env": "gone"})


@pytest.mark.parametrize(
    "file", ["policy.pt2", pytest.param("policy.onnx", marks=pytest.mark.slow)]
)
def test_the_callers_observations_stay_out_of_the_file(pendulum, tmp_path, file):
    secret = np.float32([0.7654321, 0.1234567, 3.1415927])
    rc.export(pendulum[0].best, tmp_path / file, observations=[secret])
    data = (tmp_path / file).read_bytes()
    assert secret.tobytes() not in data and b"0.765432" not in data


@pytest.mark.parametrize("module", [Branching, Counted])
def test_a_network_that_cannot_be_traced_gets_its_line(build, tmp_path, capfd, module):
    path = saved(build, module, tmp_path / "saved")
    capfd.readouterr()
    with pytest.raises(rc.CheckpointError) as caught:
        rc.export(path, tmp_path / "policy.onnx", trusted=True)
    line = module._scaled.__code__.co_firstlineno + 1
    assert f"{module.__name__} at {__file__}, line {line} " in str(caught.value)
    assert len(str(caught.value)) < 700 and "aten" not in "".join(capfd.readouterr())


def test_a_network_that_needs_float64_is_refused(build, tmp_path):
    path = saved(build, Precise, tmp_path / "saved")
    with pytest.raises(rc.CheckpointError, match="needs no float64"):
        rc.export(path, tmp_path / "policy.pt2", trusted=True)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "file"), [("CartPole-v1", "a.onnx"), ("Pendulum-v1", "a.pt2")])
def test_dreamer_exports_with_its_noise_as_an_input(build, tmp_path, env, file):
    config = DreamerV3Config().environment(env).debugging(seed=0)
    config.training(model_size="nano", batch_size_B=2, batch_length_T=8, horizon_H=3)
    build(config, 0).save(path := tmp_path / "saved")
    file = tmp_path / file
    assert "noise float32[batch, 4, 4]" in rc.export(path, file)[0]
    found, expected = (
        rc.evaluate(each, episodes=4, max_steps=30, trusted=True) for each in (file, path)
    )
    np.testing.assert_allclose(found.returns, expected.returns, rtol=1e-4)

    with pytest.raises(AssertionError, match="Commit it"):
        assert_pinned_actions(path, tmp_path / "pin.json")
    assert_pinned_actions(path, tmp_path / "pin.json")

    # With the numbers that torch would have drawn, it chooses RLlib's own sample.
    module = building.load(
        path, False, policy_id=None, agent_id=None, config=None, wrappers=None
    ).actor.acting
    layer = module.dreamer_model.world_model.posterior_representation_layer
    inputs = torch.randn(64, layer.z_generating_layer.in_features) * 5
    torch.manual_seed(0)
    own = layer(inputs)
    torch.manual_seed(0)
    noise = -torch.empty(own.shape).exponential_().log()
    with latents.drawn_from(module, lambda shape: noise):
        torch.testing.assert_close(layer(inputs), own)


def test_a_file_of_each_version_of_the_description_acts_and_plays():
    for version in range(1, exported.VERSION + 1):
        file = Path(__file__).parents[1] / "exports" / f"version-{version}.onnx"
        expected = json.loads(file.with_suffix(".json").read_text())
        found = rc.evaluate(file, episodes=2, max_steps=20)
        np.testing.assert_allclose(found.returns, expected["returns"], rtol=1e-4)
        assert (found.task, found.iteration) == (expected["task"], expected["iteration"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: runs.new((runs.VECTOR, runs.CHOICE), config=runs.SACConfig),
        lambda: runs.old((runs.VECTOR, Simplex((3,)))),
    ],
    ids=["discrete SAC", "Dirichlet"],
)
def test_rllibs_networks_with_calls_that_onnx_lacks_export(build, tmp_path, make):
    rc.export(algo := build(make()), file := tmp_path / "policy.onnx", details=True)
    found, expected = (rc.load_policy(x).act([1, 2, 3], details=True) for x in (file, algo))
    tree.map_structure(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


def test_a_file_asks_for_an_opponent_where_another_agent_has_other_actions(build, tmp_path):
    config = runs.team(runs.old(runs.AGENTS, env=runs.Team), runs.ROLES)
    rc.export(build(config, 1), file := tmp_path / "slow.onnx", policy_id="slow")
    env = runs.Team(config.env_config)
    with pytest.raises(rc.CheckpointError, match=r"agent 'scout' takes other actions.*--opponent"):
        rc.evaluate(file, env=env, episodes=1)
    rc.evaluate(file, env=env, episodes=1, opponent="random")
