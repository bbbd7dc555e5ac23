"""One view of the checkpoints of every release."""

import collections
import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces
from ray.rllib.utils.filter import MeanStdFilter

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import Record
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.view import Filter, pooled, to_space
from tests.reading import ray1
from tests.reading.views import read_checkpoint


def test_every_release_gives_what_it_recorded(samples):
    folders = sorted((samples / "releases").glob("ray-*"))
    assert folders
    for folder in folders:
        about = json.loads((folder / "about.json").read_text())
        checkpoint = read_checkpoint(folder / "checkpoint" / about["entry"])
        assert checkpoint.ray_version == about["versions"]["ray"]
        assert f"-{checkpoint.algorithm.lower()}-" in folder.name
        assert checkpoint.iteration == about["training_iteration"]
        assert checkpoint.counters["num_env_steps_sampled"] == about["env_steps"]
        module = checkpoint.modules["default_policy"]
        assert module.observation_space.shape == np.load(folder / "expected.npz")["obs"].shape[1:]
        assert module.optimizers
        if "filter" in about:
            stats = module.filter.stats[0] if module.filter else _new_stack_stats(checkpoint)
            assert stats.count == about["filter"]["n"]
            assert stats.mean == pytest.approx(about["filter"]["mean"])
            std = np.sqrt(stats.sum_of_squares / (stats.count - 1))
            assert std == pytest.approx(about["filter"]["std"])


def _new_stack_stats(checkpoint):
    return checkpoint.filters("default_policy")[None].stats[0]


def test_a_filter_is_the_same_from_each_form_and_fills_another():
    trained, fresh = MeanStdFilter((2,), clip=None), MeanStdFilter((2,), demean=False)
    for obs in ([1.0, 5.0], [2.0, -3.0], [4.0, 0.5]):
        trained(obs)
    saved = Filter.read(trained)
    assert saved.shapes == [(2,)] and saved.is_like(Filter.read(saved.to_state()))
    assert not saved.is_like(Filter.read(fresh))
    saved.fill(fresh)
    np.testing.assert_array_equal(*(each([90.0, 1.0], update=False) for each in (trained, fresh)))
    fresh([7.0, 7.0])  # it learns on, in arrays of its own
    assert saved.is_like(Filter.read(trained))


def test_an_env_without_normalisers_does_not_hide_those_of_the_others():
    first, second = ({"mean": mean, "variance": 1.0, "count": 5.0} for mean in (0.0, 2.0))
    assert pooled([[first], [], [second]]) == [{"mean": 1.0, "variance": 2.0, "count": 10.0}]


def test_without_a_config_it_infers_and_says_what_it_assumes(tmp_path):
    file = ray1.write(tmp_path, filter=ray1.mean_std_filter(9, [1.0] * 4, [2.0] * 4))
    checkpoint = read_checkpoint(file)
    assert checkpoint.config["model"] == {"fcnet_hiddens": [8], "vf_share_layers": True}
    assert checkpoint.config["lr"] == 0.003
    assert checkpoint.config["observation_filter"] == "MeanStdFilter"
    assert checkpoint.modules["default_policy"].filter.stats[0].count == 9
    assert checkpoint.counters["num_env_steps_sampled"] == 512  # not Tune's `timesteps_total`
    assert checkpoint.assumed == ["model.fcnet_activation (by default tanh)"]

    given = read_checkpoint(file, config={"model": {"fcnet_activation": "relu"}})
    assert given.modules["default_policy"].config["model"]["fcnet_activation"] == "relu"
    assert given.config["model"]["fcnet_hiddens"] == [8]
    assert "activation" not in " ".join(given.assumed)


def test_the_config_comes_from_params_json(tmp_path):
    ray1.write(tmp_path, iteration=2)
    ray1.write(tmp_path, iteration=10)
    params = {"env": "<class 'my.Maze'>", "num_workers": 4, "lambda": 0.9, "framework": "torch"}
    (tmp_path / "params.json").write_text(json.dumps(params))
    checkpoint = read_checkpoint(tmp_path)
    assert checkpoint.iteration == 10
    assert checkpoint.assumed == []
    assert checkpoint.config == {
        "env": Record("my.Maze"),
        "num_env_runners": 4,
        "lambda_": 0.9,
        "framework_str": "torch",
    }


@pytest.mark.parametrize("way", ["file", "folder"])
def test_a_file_named_just_checkpoint(tmp_path, way):
    file = shutil.copy(ray1.write(tmp_path / "trial"), tmp_path / "checkpoint")
    shutil.rmtree(tmp_path / "trial")
    checkpoint = read_checkpoint(file if way == "file" else tmp_path)
    assert (checkpoint.algorithm, checkpoint.iteration) == ("PPO", None)


def test_several_trials_are_listed(tmp_path):
    ray1.write(tmp_path / "first")
    ray1.write(tmp_path / "second")
    for call in (read_checkpoint, rc.load):
        with pytest.raises(UsageError, match=r"(?s)2 trials.*first.*second"):
            call(tmp_path)


def test_an_incomplete_tensorflow_network_is_refused_but_opens(tmp_path):
    state = {"weights": {"default_policy/fc_1/kernel": np.ones((4, 8))}}
    file = ray1.write(tmp_path, {"default_policy": state}, cls="my.Policy")
    with pytest.raises(rc.CheckpointError, match=r"TensorFlow.*no array for .*bias"):
        read_checkpoint(file)
    assert rc.load(file)["worker"]["state"]["default_policy"].keys() == {"weights"}


def test_another_librarys_file_is_wrong_use(tmp_path):
    (tmp_path / "a.pkl").write_bytes(ray1.dumps({"a": 1}))
    with pytest.raises(UsageError, match="no RLlib checkpoint"):
        read_checkpoint(tmp_path / "a.pkl")


def test_the_envs_space_is_found_behind_the_preprocessors(tmp_path):
    parts = collections.OrderedDict(z=ray1.discrete(3), a=ray1.box(1))
    original = Record("gym.spaces.dict.Dict", (), {"spaces": parts})
    file = ray1.write(tmp_path, observations=ray1.box(4, original_space=original))
    space = read_checkpoint(file).modules["default_policy"].observation_space
    assert list(space.items()) == [("z", spaces.Discrete(3)), ("a", spaces.Box(-np.inf, np.inf))]


def test_spaces_in_rllibs_own_form():
    from ray.rllib.utils.serialization import space_to_dict

    parts = [spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]
    space = spaces.Dict({"a": spaces.Tuple(parts), "b": spaces.Box(0, 255, (2, 2), np.uint8)})
    assert to_space(space_to_dict(space)) == space


def test_old_names_become_todays():
    config = setting_names.modernise(
        {
            "sgd_minibatch_size": 64,
            "min_iter_time_s": -1,  # deprecated, so it must not hide its successor
            "min_time_s_per_reporting": 0,
            "buffer_size": 100,
            "prioritized_replay": False,
            "multiagent": {"policies_to_train": ["a"]},
            "target_entropy": -1,
        }
    )
    assert config == {
        "minibatch_size": 64,
        "min_time_s_per_iteration": 0,
        "replay_buffer_config": {"capacity": 100, "type": "MultiAgentReplayBuffer"},
        "policies_to_train": ["a"],
        "target_entropy": -1,
    }
