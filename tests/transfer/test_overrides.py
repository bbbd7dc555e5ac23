"""The overrides of `load_algorithm` that change what is built: policies, env and algorithm."""

import shutil
import sys

import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPO
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.state.compare import compare
from tests.configs import (
    STACKS,
    brief,
    by_lot,
    learner_of,
    runner_weights,
    same,
    tiny,
    weights_of,
)
from tests.reading import ray1
from tests.reading.views import read_checkpoint
from tests.transfer.test_load_algorithm import USER_CODE, loaded, save, writers

pytestmark = pytest.mark.usefixtures("cluster")
both_stacks = pytest.mark.parametrize("stack", STACKS)
slow = pytest.mark.slow
TANH = {"model": {"fcnet_activation": "tanh"}}
MODULES = "learner_group/learner/rl_module"


def mapping(left, right):
    return lambda agent, *args, **kwargs: left if agent == "left" else right


def of(policy_id, weights):
    return {key: value for key, value in weights.items() if key.startswith(f"{policy_id}/")}


def saved_weights(path):
    return {
        f"{policy_id}/{key}": torch.tensor(value)
        for policy_id, module in read_checkpoint(path).modules.items()
        for key, value in module.weights.items()
    }


def acting_ids(runner):
    return {key.split("/")[0] for key in runner_weights(runner)}


@both_stacks
@writers
def test_one_policy_is_dropped_and_one_starts_fresh(tmp_path, stack, ours):
    config = brief("PPO", stack, "multi", "eval", "filter", policies_to_train=["p0", "p1"])
    if stack == "new":
        specs = {i: RLModuleSpec(model_config={"fcnet_hiddens": [5]}) for i in ("p0", "p1")}
        config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
        config.multi_agent(algorithm_config_overrides_per_module={"p1": {"lr": 0.5}})
    else:
        own = {"model": {"fcnet_hiddens": [5]}}
        config.multi_agent(policies={i: PolicySpec(config=own) for i in ("p0", "p1")})
    path = save(config, tmp_path / "first", ours)
    changes = {"policies": {"p0", "new"}, "policy_mapping_fn": mapping("p0", "new")}
    with loaded(path, **changes) as (algorithm, said):
        assert "dropped the policies ['p1']" in said and "['new'] start fresh" in said
        assert set(algorithm.config.policies) == {"p0", "new"}
        assert list(algorithm.config.policies_to_train) == ["p0", "new"]
        assert not algorithm.config.algorithm_config_overrides_per_module
        for runner in (algorithm.env_runner, algorithm.eval_env_runner):
            assert acting_ids(runner) == {"p0", "new"}
        algorithm.save(str(tmp_path / "second"))
        before, after = (read_checkpoint(p).modules for p in (path, tmp_path / "second"))
        assert after.keys() == {"p0", "new"}
        assert same(of("p0", weights_of(algorithm)), of("p0", saved_weights(path)))
        (then,), (now,) = (each["p0"].optimizers.values() for each in (before, after))
        assert compare(then["state"][0]["exp_avg"], now["state"][0]["exp_avg"]) == []

        fresh = of("new", weights_of(algorithm))
        result = algorithm.train()
        assert result["training_iteration"] == 2
        assert "p1" not in result.get("learners", {})
        assert not same(fresh, of("new", weights_of(algorithm)))
        assert rc.verify(algorithm).ok


@both_stacks
def test_policies_that_cannot_work_are_refused(tmp_path, stack):
    config = brief("PPO", stack, "multi", policy_mapping_fn=by_lot, policies_to_train=["p1"])
    config.training(train_batch_size=64)  # Ray 2.49 fails on a batch in which p1 does not play
    path = save(config, tmp_path, ours=True)
    for overrides, message in [
        ({"policies": {"p1"}}, "'p0', which `policies` drops. Pass another `policy_mapping_fn`"),
        ({"policies": {"p0"}}, "drops every policy that was trained"),
        ({"policies": {"p0"}, "policies_to_train": ["p1"]}, "policies_to_train names 'p1'"),
        ({"policies": {"other"}}, "keeps none.*warm_start"),
        ({"policies": "p0"}, "takes a set of ids"),
    ]:
        with pytest.raises(UsageError, match=message):
            rc.load_algorithm(path, trusted=True, **overrides)


@both_stacks
def test_a_league_goes_back_to_its_first_mapping_and_keeps_an_added_policy(build, tmp_path, stack):
    first = mapping("p0", "p0")
    league = build(brief("PPO", stack, "multi", policy_mapping_fn=first))
    model, later = {"fcnet_hiddens": [5]}, mapping("p1", "added")
    if stack == "new":
        spec = RLModuleSpec.from_module(league.get_module("p0"))
        spec.model_config = model
        league.add_module("added", spec, new_agent_to_module_mapping_fn=later)
    else:
        cls = type(league.get_policy("p0"))
        league.add_policy("added", cls, config={"model": model}, policy_mapping_fn=later)
    league.train()
    league.save(str(tmp_path))
    with loaded(tmp_path, policies=["p0", "added"], policy_mapping_fn=first) as (algorithm, _):
        kept = of("p0", weights_of(league)) | of("added", weights_of(league))
        assert same(weights_of(algorithm), kept)
        algorithm.train()
        assert same(of("added", weights_of(algorithm)), of("added", kept))


def test_a_fresh_sac_module_learns_its_temperature(tmp_path):
    config = tiny("SAC", "new", "multi", store_buffer_in_checkpoints=True)
    path = save(config, tmp_path, ours=True)
    changes = {"policies": {"p0", "new"}, "policy_mapping_fn": mapping("p0", "new")}
    with loaded(path, **changes) as (algorithm, said):
        assert "replay buffer starts empty" in said
        temperatures = learner_of(algorithm).curr_log_alpha
        assert temperatures.keys() == {"p0", "new"}
        assert temperatures["p0"].item() != 0 == temperatures["new"].item()
        algorithm.train()
        assert temperatures["new"].item() != 0


def test_the_old_stacks_buffer_keeps_the_data_of_the_policies_that_stay(tmp_path):
    path = save(tiny("DQN", "old", "multi", store_buffer_in_checkpoints=True), tmp_path, ours=True)
    with loaded(path, policies={"p0"}, policy_mapping_fn=mapping("p0", "p0")) as (algorithm, _):
        sizes = {i: len(each) for i, each in algorithm.local_replay_buffer.replay_buffers.items()}
        assert sizes == {"p0": 24}
        algorithm.train()


@slow
@both_stacks
def test_policies_change_on_remote_actors(tmp_path, stack):
    config = brief("PPO", stack, "multi", num_env_runners=1, num_learners=int(stack == "new"))
    path = save(rc.enable(config, exact_resume=True), tmp_path, ours=True)
    changes = {"policies": {"p0", "new"}, "policy_mapping_fn": mapping("p0", "new")}
    with loaded(path, **changes) as (algorithm, _):
        assert same(of("p0", weights_of(algorithm)), of("p0", saved_weights(path)))
        assert algorithm.env_runner_group.foreach_env_runner(acting_ids) == [{"p0", "new"}] * 2
        algorithm.train()
        assert rc.verify(algorithm).ok


def test_policies_of_an_old_release(tmp_path):
    file = ray1.write(tmp_path, {"p0": ray1.ppo_state(8), "p1": ray1.ppo_state(6)})
    env = {"env": tiny("PPO", "old", "multi").env, "num_env_runners": 0, "num_epochs": 1}
    changes = {"policies": {"p1", "new"}, "policy_mapping_fn": mapping("p1", "new")}
    with loaded(file, train_batch_size=32, minibatch_size=16, **env, **changes, **TANH) as (
        algorithm,
        _,
    ):
        assert acting_ids(algorithm.env_runner) == {"p1", "new"}
        assert same(of("p1", weights_of(algorithm)), of("p1", saved_weights(file)))
        algorithm.train()


@both_stacks
@pytest.mark.parametrize(
    ("feature", "ours"),
    [
        ("dict", True),
        ("multi", False),
        pytest.param("dict", False, marks=slow),
        pytest.param("multi", True, marks=slow),
    ],
)
def test_without_an_env_it_has_the_saved_spaces(tmp_path, stack, feature, ours):
    path = save(brief("PPO", stack, feature, "eval"), tmp_path / "first", ours)
    with loaded(path, env=None) as (algorithm, said):
        assert "no environment" in said
        assert same(weights_of(algorithm), saved_weights(path))
        algorithm.save(str(tmp_path / "second"))
        if stack == "new":
            with pytest.raises(RuntimeError, match="loaded with env=None"):
                algorithm.train()
    with loaded(tmp_path / "second", env=brief("PPO", stack, feature).env) as (algorithm, _):
        assert algorithm.train()["training_iteration"] == 2


def test_the_stand_in_that_an_earlier_release_has_saved_is_still_no_env(tmp_path):
    path = save(brief("PPO", "new"), tmp_path / "first", ours=False)
    with loaded(path, env=None) as (algorithm, _):
        algorithm.config.env.__module__ = "rllib_ckpt.api.resuming.no_env"
        algorithm.save(str(tmp_path / "second"))
    with loaded(tmp_path / "second") as (_, said):
        assert "no environment" in said


@both_stacks
def test_without_an_env_its_code_is_not_needed(tmp_path, monkeypatch, stack):
    (tmp_path / "lost_env.py").write_text(USER_CODE)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        import lost_env

        config = brief("PPO", stack).environment(lost_env.Pole, env_config={"a": lost_env.Noisy})
        path = save(config, tmp_path / "checkpoint", ours=True)
        del sys.modules["lost_env"]
    with loaded(path, env=None) as (algorithm, _):
        assert same(weights_of(algorithm), saved_weights(path))


@both_stacks
def test_another_algorithm_is_sent_to_warm_start(tmp_path, stack):
    class Mine(PPO):
        pass

    path = save(brief("PPO", stack), tmp_path, ours=True)
    for other in (APPO, DQN):  # whose settings do not fit, and whose weights do not
        with pytest.raises(UsageError, match=r"cannot resume .* PPO.*warm_start") as error:
            rc.load_algorithm(path, algo_class=other)
        assert "TypeError" not in str(error.value)
    with loaded(path, algo_class=Mine) as (algorithm, _):
        assert isinstance(algorithm, Mine)
    with pytest.raises(rc.CheckpointError, match="has shape") as error:
        key = "model_config" if stack == "new" else "model"
        rc.load_algorithm(path, algo_class=Mine, **{key: {"fcnet_hiddens": [9]}})
    assert "warm_start" not in str(error.value)


@pytest.mark.parametrize(
    ("kind", "ours"),
    [("one", True), ("all", False), ("each", True), pytest.param("one", False, marks=slow)],
)
def test_a_seeded_run_opens_once_the_seed_is_gone(tmp_path, caplog, kind, ours):
    config = brief("PPO", "new", "eval", *([] if kind == "one" else ["multi"]))
    seed = save(config.copy(), tmp_path / "seed", ours=True) / MODULES
    if kind == "one":
        spec = RLModuleSpec(load_state_path=str(seed / "default_policy"))
    elif kind == "all":
        specs = {"p0": RLModuleSpec(), "p1": RLModuleSpec()}
        spec = MultiRLModuleSpec(rl_module_specs=specs, load_state_path=str(seed))
    else:
        specs = {i: RLModuleSpec(load_state_path=str(seed / i)) for i in ("p0", "p1")}
        spec = MultiRLModuleSpec(rl_module_specs=specs)
    config.rl_module(rl_module_spec=spec).evaluation(evaluation_config={"rl_module_spec": spec})
    path = save(config, tmp_path / "run", ours)
    shutil.rmtree(tmp_path / "seed")

    with loaded(path) as (algorithm, _):
        assert same(weights_of(algorithm), saved_weights(path))
        assert rc.verify(algorithm).ok
        reopened = (Algorithm if ours else type(algorithm)).from_checkpoint(str(path))
    assert same(weights_of(reopened), saved_weights(path))
    reopened.stop()
    assert "load_state_path" not in caplog.text
