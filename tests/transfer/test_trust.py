"""`load_algorithm` runs the code of a checkpoint only if it is trusted."""

import functools
import importlib
import os
import pickle
import shutil
import sys

import numpy as np
import pytest
from ray import cloudpickle
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.agent.state_buffer import StateBufferConnector
from ray.rllib.utils.compression import pack

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from tests.configs import STACKS, brief, by_agent, same, tiny, weights_of, with_data
from tests.transfer.test_load_algorithm import loaded as trusting
from tests.transfer.test_load_algorithm import rewrite, save

pytestmark = pytest.mark.usefixtures("cluster")
both_stacks = pytest.mark.parametrize("stack", STACKS)
slow = pytest.mark.slow
MARKS = "import os\nos.environ['RAN_THE_CODE'] = 'yes'\nclass Mark: pass\n"
IMPORTING = b"cmarking\nMark\n."  # a pickle without the usual first bytes

loaded = functools.partial(trusting, trusted=False)


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """Whether the module `marking` was imported, or a function has left the same mark."""
    (tmp_path / "marking.py").write_text(MARKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RAN_THE_CODE", "")
    yield lambda: bool(os.environ["RAN_THE_CODE"])
    sys.modules.pop("marking", None)


@pytest.fixture(scope="module")
def stock(cluster, tmp_path_factory):
    return save(brief("PPO", "old"), tmp_path_factory.mktemp("stock"), ours=False)


def assert_refused(path, name, **overrides):
    with pytest.raises(UsageError, match=rf"(?s){name}.*trusted=True \(--trusted"):
        rc.load_algorithm(path, **overrides)


EVERYTHING = ("DQN", "PPO", "SAC", "APPO", "IMPALA")


@both_stacks
@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n != "DQN")) for n in EVERYTHING])
@pytest.mark.ray_version
def test_rllibs_own_classes_need_no_trust(build, tmp_path, stack, name):
    config = tiny(name, stack, "eval", policies_to_train=["default_policy"])
    config.env_runners(compress_observations=stack == "old" and name == "DQN")
    saved = build(config, 2, exact_resume=(is_exact := name in ("DQN", "PPO", "SAC")))
    saved.save(str(tmp_path))
    saved.train()
    with loaded(tmp_path) as (algorithm, _):
        assert algorithm.train()["training_iteration"] == 3
        assert not is_exact or same(weights_of(algorithm), weights_of(saved))


@slow
@both_stacks
def test_neither_do_remote_actors_or_a_tune_trial(tmp_path, stack):
    from ray import tune

    config = rc.enable(brief("PPO", stack, num_env_runners=1, num_learners=int(stack == "new")), 0)
    options = tune.RunConfig(
        storage_path=str(tmp_path),
        stop={"training_iteration": 1},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
    )
    [result] = tune.Tuner(config.algo_class, param_space=config, run_config=options).fit()
    with loaded(result.checkpoint.path) as (algorithm, _):
        assert algorithm.train()["training_iteration"] == 2


@both_stacks
@pytest.mark.parametrize("ours", [True, pytest.param(False, marks=slow)], ids=["ours", "stock"])
def test_a_users_code_needs_trust_or_an_override(build, tmp_path, ran, stack, ours):
    class Marker(RLlibCallback):
        def on_algorithm_init(self, **kwargs):
            os.environ["RAN_THE_CODE"] = "yes"

    config = brief("PPO", stack, "multi").callbacks(Marker)
    saved = build(config, 1, stock=not ours)
    saved.save(str(path := tmp_path / "checkpoint"))
    os.environ["RAN_THE_CODE"] = ""
    given = {"env": config.env, "policy_mapping_fn": by_agent}
    assert_refused(path, "TwoCartPoles")
    assert_refused(path, "Marker", **given)
    with loaded(path, callbacks=RLlibCallback, **given) as (algorithm, _):
        assert same(weights_of(algorithm), weights_of(saved))
        assert algorithm.train()["training_iteration"] == 2
    assert not ran()
    with loaded(path, trusted=True):
        assert ran()


def test_the_state_may_hold_the_code_that_is_passed(build, tmp_path):
    config = tiny("DQN", "new", "multi")
    build(config, 1, exact_resume=True).save(str(tmp_path))
    with loaded(tmp_path, env=config.env, policy_mapping_fn=by_agent) as (algorithm, _):
        assert len(algorithm.local_replay_buffer) > 0
        assert algorithm.train()["training_iteration"] == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "marking.Mark"},
        {"env": "marking:Mark-v0"},
        {"callbacks_class": "marking.Mark"},
        {"input_": "marking.Mark"},
        {"input_": {"marking.Mark": 1.0}},
        {"exploration_config": {"type": "{type: marking.Mark}"}},
        {"model": {"custom_model": "marking.Mark"}},
        {"evaluation_config": {"env": "marking.Mark"}},
        {"extra_python_environs_for_worker": {"marking": "1"}},
        {"env_config": {"key": "<secret $marking>"}},
    ],
    ids=str,
)
def test_text_that_rllib_would_import_needs_trust(stock, tmp_path, ran, settings):
    shutil.copytree(stock, path := tmp_path / "checkpoint")
    rewrite(path / "algorithm_state.pkl", lambda state: state["config"].update(settings))
    assert_refused(path, "marking", model={"max_seq_len": 5})
    assert not ran()


def as_rllibs():
    function = lambda: __import__("marking")  # noqa: E731
    function.__module__ = StateBufferConnector.__module__
    function.__qualname__ = "StateBufferConnector.__init__.<locals>.<lambda>"
    return cloudpickle.dumps(function)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (IMPORTING, "marking.Mark"),
        (pickle.dumps([IMPORTING]), "marking.Mark"),
        (np.frombuffer(IMPORTING, np.uint8), "marking.Mark"),
        (np.array([pack(IMPORTING)]), "marking.Mark"),
        (b"cmarking\nMark\n0N.", "marking.Mark"),  # which keeps nothing of it
        (b"cray.rllib.utils.from_config\nfrom_config\n(NVmarking.Mark\ntR.", "from_config"),
        (as_rllibs(), "lambda"),
    ],
    ids=["plain", "twice", "array", "packed", "dropped", "rllibs function", "rllibs name"],
)
def test_a_pickle_within_a_state_needs_trust(stock, tmp_path, ran, value, name):
    shutil.copytree(stock, path := tmp_path / "checkpoint")

    def change(state):
        connectors = state["connector_configs"]["agent"][1]
        connectors[[n for n, _ in connectors].index("StateBufferConnector")] = (
            "StateBufferConnector",
            value,
        )

    rewrite(path / "policies/default_policy/policy_state.pkl", change)
    assert_refused(path, name)
    assert not ran()


def test_weights_that_start_like_a_pickle_are_none(stock, tmp_path):
    shutil.copytree(stock, path := tmp_path / "checkpoint")
    bias = {"_value_branch._model.0.bias": np.frombuffer(b"cab=", np.float32)}
    rewrite(path / "policies/default_policy/policy_state.pkl", lambda s: s["weights"].update(bias))
    with loaded(path) as (algorithm, _):
        assert algorithm.iteration == 1


def test_an_import_that_leaves_no_trace_in_the_state_is_not_made(stock, tmp_path, ran):
    shutil.copytree(stock, path := tmp_path / "checkpoint")
    file = path / "algorithm_state.pkl"
    file.write_bytes(file.read_bytes()[:-1] + b"cmarking\nMark\n0.")
    with loaded(path) as (algorithm, _):
        assert algorithm.iteration == 1 and not ran()


def test_a_migrated_run_that_names_an_earlier_module_of_ours_needs_no_trust(tmp_path, monkeypatch):
    path = save(brief("PPO", "old", "filter"), tmp_path / "old", ours=False)
    earlier = importlib.import_module("rllib_ckpt.api.resuming.config")
    with loaded(path, api_stack="new") as (migrated, _), monkeypatch.context() as patch:
        patch.setattr(earlier.make_connectors, "__module__", earlier.__name__)
        migrated.save(str(tmp_path / "new"))
        weights = weights_of(migrated)
    assert b"api.resuming.config" in (tmp_path / "new/class_and_ctor_args.pkl").read_bytes()
    with loaded(tmp_path / "new") as (algorithm, _):
        assert same(weights_of(algorithm), weights)


class Note:
    pass


def test_an_object_in_the_replay_buffer_needs_trust(build, tmp_path):
    algorithm = build(tiny("DQN", "new"), 1)
    algorithm.local_replay_buffer.episodes[0].infos.data[0]["note"] = Note()
    algorithm.save(str(tmp_path))
    assert_refused(tmp_path, r"Note \(in local_replay_buffer")
    with loaded(tmp_path, save_buffer=False) as (algorithm, _):
        assert algorithm.iteration == 1


@pytest.mark.parametrize("stack", [pytest.param("new", marks=slow), "old"])
@pytest.mark.parametrize("ours", [True, pytest.param(False, marks=slow)], ids=["ours", "stock"])
def test_an_offline_run_whose_data_is_gone(build, tmp_path, stack, ours):
    config = with_data(tiny("BC", stack, "eval"), data := tmp_path / "data")
    if stack == "old":
        config.evaluation(evaluation_config={"input": "sampler"})
    (saved := build(config, stock=not ours)).save(str(tmp_path / "first"))
    moved = data.rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"data', and there is no data.*`input_=None`"):
        rc.load_algorithm(tmp_path / "first")
    with loaded(tmp_path / "first", input_=None) as (algorithm, _):
        assert same(weights_of(algorithm), weights_of(saved))
        assert algorithm.evaluate()["env_runners"]["episode_return_mean"] > 0
        algorithm.save(str(tmp_path / "second"))
        with pytest.raises(RuntimeError, match="loaded with input_=None"):
            algorithm.train()
    with loaded(tmp_path / "second") as (algorithm, said):
        assert "no data" in said
    with loaded(tmp_path / "second", input_=str(moved)) as (algorithm, _):
        if stack == "old":
            assert algorithm.train()["training_iteration"] == 1
        else:  # whose first iteration takes long to start
            assert algorithm.offline_data.data.count() == 64
