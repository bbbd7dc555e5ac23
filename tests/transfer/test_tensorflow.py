"""TensorFlow checkpoints act, export, warm-start and migrate as their own releases computed.

scripts/write_tensorflow_checkpoints.py wrote them. Each is named for its Ray, mode and case.
"""

import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import tree
from ray.rllib.utils.filter import NoFilter

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from tests.configs import tiny
from tests.reading import ray1
from tests.transfer.test_load_algorithm import loaded

ACTING = {
    "1.13.0-tf": "lstm_previous dqn dqn_noisy sac two cnn std solved",
    "1.13.0-tf2": "mlp appo shared cnn_lstm_previous sac_discrete dqn_plain",
    "2.9.3-tf": "mlp sac_parts cnn_shared raw_parts bits",
    "2.9.3-tf2": "std lstm cnn_lstm mixed dqn dqn_atoms dqn_cnn sac",
    "2.34.0-tf2": "mlp",
}
TANH = {"fcnet_activation": "tanh"}
# Ray 1.13 records no config before its first iteration.
UNRECORDED = {
    "1.13.0-tf-std": {"model": TANH, "normalize_actions": True},
    "1.13.0-tf2-appo": {"model": {**TANH, "fcnet_hiddens": [6, 6]}},
    "2.9.3-tf2-mixed": {"key_order": ["a", "b", "c"]},
}
DETAILS = {"action_dist_inputs": "distribution_inputs", "vf_preds": "value", "q_values": "q_values"}
MODEL = {"fcnet_hiddens": [6, 6], "head_fcnet_hiddens": []}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """Gives a checkpoint's path, and what its release computed."""
    folder = tmp_path_factory.mktemp("tensorflow")
    shutil.unpack_archive(Path(__file__).with_name("tensorflow.tar.xz"), folder)
    return lambda name: (
        folder / name / "checkpoint",
        json.loads((folder / name / "expected.json").read_text()),
    )


def saved_weights(path, policy_id="default_policy"):
    return rc.load(path / "checkpoint-1")["worker"]["state"][policy_id]["weights"]


def flat(value):
    return np.concatenate([np.ravel(each) for each in tree.flatten(value)])


def assert_plays(policy, steps, keys=DETAILS):
    for i, step in enumerate(steps):
        action, details = policy.act(step["obs"], reward=0.5 * bool(i), details=True)
        np.testing.assert_allclose(flat(action), flat(step["action"]), atol=1e-4)
        assert step.keys() & keys
        for key in step.keys() & keys:
            np.testing.assert_allclose(details[DETAILS[key]], step[key], atol=1e-4, err_msg=key)


@pytest.mark.parametrize("name", [f"{k}-{case}" for k, v in ACTING.items() for case in v.split()])
def test_it_gives_the_outputs_of_its_release(name, kept):
    path, expected = kept(name)
    for policy_id, steps in expected["steps"].items():
        assert_plays(rc.load_policy(path, policy_id, config=UNRECORDED.get(name)), steps)


def test_a_solved_cartpole_keeps_its_return_on_the_new_stack(kept, cluster):
    path, expected = kept("1.13.0-tf-solved")
    small = {"train_batch_size": 128, "num_epochs": 1, "rollout_fragment_length": "auto"}
    with loaded(path, api_stack="new", trusted=False, **small) as (algorithm, log):
        assert rc.evaluate(algorithm, episodes=3).returns == [expected["return"]] * 3 == [500] * 3
        assert "from TensorFlow to torch, and the optimizer starts afresh" in log
        assert algorithm.train()["training_iteration"] == rc.inspect(path)["iteration"] + 1


@pytest.mark.parametrize(
    "name, stack",
    [("2.9.3-tf2-sac", "old"), ("1.13.0-tf-dqn", "new"), ("2.9.3-tf2-std", "new")],
)
def test_it_trains_on_without_trust(name, stack, kept, cluster):
    path, expected = kept(name)
    keys = {"q_values" if "dqn" in name else "action_dist_inputs"}
    with loaded(path, api_stack=stack, trusted=False) as (algorithm, log):
        assert_plays(rc.load_policy(algorithm), expected["steps"]["default_policy"], keys)
        assert "the optimizer starts afresh" in log
        algorithm.train()


def test_it_exports(kept, tmp_path):
    path, expected = kept("2.9.3-tf2-std")
    rc.export(path, tmp_path / "policy.onnx")
    session, steps = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), expected["steps"]
    obs, actions = ([step[key] for step in steps["default_policy"]] for key in ("obs", "action"))
    found = session.run(None, {session.get_inputs()[0].name: np.float32(obs)})
    np.testing.assert_allclose(found[0], actions, atol=1e-4)


def new_ppo(build, **model):
    config = tiny().rl_module(model_config=MODEL | TANH | model)
    return build(config)


def test_it_warm_starts(kept, build):
    path, expected = kept("1.13.0-tf2-mlp")
    report = rc.warm_start(algorithm := new_ppo(build, vf_share_layers=False), path)
    assert (report.unused, report.untouched) == ([], [])
    assert_plays(rc.load_policy(algorithm), expected["steps"]["default_policy"])


def test_the_users_own_model_is_refused_and_goes_by_rename(kept, build):
    algorithm = new_ppo(build, fcnet_hiddens=[4], vf_share_layers=True)
    layers = {"body": "encoder.encoder.net.mlp.0", "pi": "pi.net.mlp.0", "vf": "vf.net.mlp.0"}
    names = {
        f"default_policy/{layer}/{variable}": f"{mine}.{tensor}"
        for layer, mine in layers.items()
        for variable, tensor in (("kernel", "weight"), ("bias", "bias"))
    }
    numbers = {str(i): name for i, name in enumerate(names.values())}
    (graph, of_graph), (eager, of_eager) = kept("1.13.0-tf-custom"), kept("2.9.3-tf2-custom")
    for call in (rc.load_policy, rc.load_algorithm, lambda path: rc.warm_start(algorithm, path)):
        with pytest.raises(rc.CheckpointError, match=r"(?s)custom_model='Mine'.*rename="):
            call(graph)
    arrays = saved_weights(graph)
    blank = tree.map_structure(np.zeros_like, algorithm.get_module().get_state())
    sources = (graph, names, of_graph), (eager, numbers, of_eager), (arrays, names, of_graph)
    for source, rename, expected in sources:
        rc.warm_start(algorithm, blank)
        rc.warm_start(algorithm, source, rename=rename)
        assert_plays(rc.load_policy(algorithm), expected["steps"]["default_policy"])


@pytest.mark.parametrize(
    "name, config, cause",
    [
        ("2.9.3-tf2-modules", {}, "an RLModule of the new API stack"),
        ("2.9.3-tf-mlp", {"model": {"use_attention": True}}, "use_attention=True"),
        ("2.9.3-tf-mlp", {"model": {"no_final_linear": True}}, "no_final_linear=True"),
        ("2.9.3-tf-mlp", {"model": {"vf_share_layers": True}}, "4 arrays that fit no layer"),
        ("1.13.0-tf2-mlp", {"model": {"use_lstm": True}}, "no array for"),
        ("1.13.0-tf2-appo", {"model": TANH}, "no model.fcnet_hiddens"),
        ("1.13.0-tf-cnn", {"model": {"post_fcnet_hiddens": [6]}}, "post_fcnet_hiddens"),
        ("1.13.0-tf-cnn", {"model": {"conv_filters": [[3, 1, 2], [3, 4, 1]]}}, "a stride above"),
        ("1.13.0-tf2-dqn_plain", {"dueling": True}, r"hiddens=\[\]"),
        ("2.9.3-tf2-lstm", {"framework": "tfe"}, "may be TensorFlow 1"),
        ("2.9.3-tf2-dqn", {"exploration_config": {"type": "ParameterNoise"}}, "layer norms"),
    ],
)
def test_what_torch_would_compute_otherwise_is_refused(name, config, cause, kept):
    with pytest.raises(rc.CheckpointError, match=f"TensorFlow.*default_policy has.*{cause}"):
        rc.load_policy(kept(name)[0], config=config)


def test_an_lstm_of_tensorflow_1_is_refused(kept, tmp_path):
    weights = saved_weights(kept("1.13.0-tf-lstm_previous")[0])
    state = {"weights": {name.replace("lstm_cell/", ""): v for name, v in weights.items()}}
    with pytest.raises(rc.CheckpointError, match=r"no array for lstm\.weight_ih"):
        rc.load_policy(ray1.write(tmp_path, {"default_policy": state}))


def test_a_passed_framework_says_what_it_was(kept, cluster):
    path, expected = kept("2.9.3-tf2-lstm")
    with loaded(path, framework="tf2") as (algorithm, _):
        assert_plays(rc.load_policy(algorithm), expected["steps"]["default_policy"])


def test_inspect_and_load_show_the_file_as_it_is(kept):
    path, _ = kept("1.13.0-tf2-mlp")
    facts = rc.inspect(path)
    assert (facts["framework"], facts["steps"], facts["optimizers"]) == ("tf2", 128, {})
    assert saved_weights(path)[0].shape == (4, 6)


def test_an_early_release_acts_once_its_settings_are_passed(kept, tmp_path):
    path, expected = kept("1.13.0-tf-two")
    weights = dict(sorted(saved_weights(path, "a").items()))
    worker = pickle.dumps({"filters": {"a": NoFilter()}, "state": {"a": weights}})
    (tmp_path / "checkpoint-5").write_bytes(pickle.dumps({"worker": worker}))
    metadata = {"iteration": 5, "timesteps_total": 2500}
    (tmp_path / "checkpoint-5.tune_metadata").write_bytes(pickle.dumps(metadata))
    assert rc.inspect(tmp_path)["steps"] == 2500
    env = gym.make("CartPole-v1")
    config = {"observation_space": env.observation_space, "action_space": env.action_space}
    with pytest.raises(UsageError, match=r"model\.fcnet_activation"):
        rc.load_policy(tmp_path, config=config)
    policy = rc.load_policy(tmp_path, config=config | {"model": TANH})
    assert_plays(policy, expected["steps"]["a"], {"action_dist_inputs"})
