"""`load_algorithm` on checkpoints of this release, ours and stock."""

import contextlib
import logging.handlers
import pickle
import sys

import pytest
import ray
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPO, PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

import rllib_ckpt as rc
from rllib_ckpt.errors import UsageError
from rllib_ckpt.transfer.loading.resources import fit_resources
from tests.configs import as_another_python
from tests.reading import files
from tests.reading.views import read_checkpoint

pytestmark = pytest.mark.usefixtures("cluster")
stacks = pytest.mark.parametrize("new", [True, False], ids=["new", "old"])
writers = pytest.mark.parametrize("ours", [True, False], ids=["ours", "stock"])

USER_CODE = """
import gymnasium
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.callbacks.callbacks import RLlibCallback

class Pole(gymnasium.Wrapper):
    def __init__(self, config=None):
        super().__init__(gymnasium.make("CartPole-v1"))

class Noisy(RLlibCallback):
    pass

class MyPPO(PPO):
    pass
"""


def ppo(new):
    config = (
        PPOConfig()
        .api_stack(new, new)
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(train_batch_size=32, minibatch_size=16, num_epochs=1, lr=0.001)
    )
    if not new:
        config.training(model={"fcnet_hiddens": [8]})
        return config.env_runners(observation_filter="MeanStdFilter")
    config.rl_module(model_config={"fcnet_hiddens": [8]})
    return config.env_runners(env_to_module_connector=lambda *_: MeanStdFilter(multi_agent=False))


def save(config, folder, ours):
    config.debugging(log_sys_usage=False)
    algorithm = (rc.enable(config, verify_every=0) if ours else config).build_algo()
    algorithm.train()
    algorithm.save(str(folder))
    algorithm.stop()
    return folder


@contextlib.contextmanager
def loaded(path, **overrides):
    """The algorithm, and what `load_algorithm` has logged."""
    quick = {"verify_every": 0, "log_sys_usage": False, "trusted": True}
    with logged() as lines:
        algorithm = rc.load_algorithm(path, **quick | overrides)
    try:
        yield algorithm, "".join(lines)
    finally:
        algorithm.stop()


@contextlib.contextmanager
def logged():
    """Afterwards, the list has the reports of the loads within."""
    logger, handler = logging.getLogger("rllib_ckpt"), logging.handlers.BufferingHandler(1000)
    logger.addHandler(handler)
    try:
        yield (lines := [])
    finally:
        logger.removeHandler(handler)
    said = [record.getMessage() for record in handler.buffer]
    lines += [text for text in said if text.startswith(("Loaded ", "Moved "))]


@contextlib.contextmanager
def only_free(cpus):
    taken = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] - cpus}])
    ray.get(taken.ready())
    try:
        yield
    finally:
        ray.util.remove_placement_group(taken)


@writers
def test_a_model_setting_is_merged_into_a_saved_dataclass(tmp_path, ours):
    model = DefaultModelConfig(fcnet_hiddens=[8], fcnet_activation="relu")
    path = save(ppo(True).rl_module(model_config=model), tmp_path, ours)
    with loaded(path, model_config={"max_seq_len": 10}) as (algorithm, _):
        found = algorithm.get_module().model_config
    assert (found["fcnet_activation"], found["max_seq_len"]) == ("relu", 10)


def learned(path, algorithm):
    """The paths at which weights, optimizer state, filter statistics or the iteration differ."""
    parts = ("weight", "bias", "exp_avg", "exp_avg_sq", "/step", "mean_array", "iteration")
    # Stock keeps `step` as a number, which is the same step, and empties a filter's buffer.
    found = [d.path for d in rc.diff(path, algorithm) if d.size != 0 and "/buffer/" not in d.path]
    return [place for place in found if place.endswith(parts)]


def rewrite(file, change):
    state = pickle.loads(file.read_bytes())
    change(state)
    file.write_bytes(ray.cloudpickle.dumps(state))


def rate(algorithm, folder):
    algorithm.save(str(folder))
    (module,) = read_checkpoint(folder).modules.values()
    return next(iter(module.optimizers.values()))["param_groups"][0]["lr"]


@stacks
@writers
def test_it_trains_on_and_takes_overrides(tmp_path, caplog, new, ours):
    run = tmp_path / "run"
    path = save(ppo(new), run / "checkpoint_000001", ours)
    with loaded(run) as (algorithm, said):
        assert isinstance(algorithm, rc.AlgorithmMixin)
        assert learned(path, algorithm) == []
        assert bool(said) != ours
        assert "differ" not in caplog.text
    model = {"model_config" if new else "model": {"max_seq_len": 9}}
    with loaded(path, lr=0.5, sgd_minibatch_size=8, **model) as (algorithm, _):
        assert learned(path, algorithm) == []
        assert rate(algorithm, tmp_path / "again") == 0.5
        assert algorithm.config.minibatch_size == 8
        assert algorithm.train()["training_iteration"] == 2


def test_old_stack_dqn_keeps_its_buffer(tmp_path):
    config = DQNConfig().api_stack(False, False).environment("CartPole-v1")
    config.training(model={"fcnet_hiddens": [8]}, hiddens=[8], store_buffer_in_checkpoints=True)
    config.training(num_steps_sampled_before_learning_starts=8, train_batch_size=8)
    config.replay_buffer_config["capacity"] = 64
    path = save(config.reporting(min_sample_timesteps_per_iteration=16), tmp_path, ours=True)
    with loaded(path) as (algorithm, _):
        assert learned(path, algorithm) == []
        assert len(algorithm.local_replay_buffer) == 16


@stacks
@pytest.mark.parametrize("free", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_checkpoint_from_a_gpu_cluster(tmp_path, new, free):
    path = save(ppo(new), tmp_path, ours=False)
    cluster = {"num_env_runners": 64, "num_gpus_per_env_runner": 0.5, "num_cpus_per_env_runner": 32}
    cluster |= {"custom_resources_per_env_runner": {"simulator": 1}, "rollout_fragment_length": 500}
    cluster |= {"num_learners": 16, "num_gpus_per_learner": 1} if new else {"num_gpus": 8}
    cluster |= {"_train_batch_size_per_learner": 8, "minibatch_size": 4} if new else {}
    if new:
        rewrite(
            path / "class_and_ctor_args.pkl",
            lambda s: s["ctor_args_and_kwargs"][0][0].update(cluster),
        )
        state = pickle.loads((path / "algorithm_state.pkl").read_bytes())
        stats = next(s for s in state["metrics_logger"]["stats"].values() if "ema_coeff" in s)
        stats["value"] = torch.tensor(1.0)
        (path / "algorithm_state.pkl").write_bytes(files.pickled(state, "cuda:0"))
    else:
        rewrite(path / "algorithm_state.pkl", lambda state: state["config"].update(cluster))
    with only_free(free), loaded(path) as (algorithm, said):
        assert f"num_env_runners: 64 -> {free}" in said
        assert "custom_resources_per_env_runner" in said
        assert algorithm.config.total_train_batch_size == (16 * 8 if new else 32)
        assert ("num_gpus_per_learner: 1 -> " if new else "num_gpus: 8 -> ") in said
        assert learned(path, algorithm) == []
        assert algorithm.train()["training_iteration"] == 2


def test_cpus_that_were_just_taken_do_not_count_as_free():
    @ray.remote(num_cpus=ray.cluster_resources()["CPU"])
    class Holder:
        pass

    config = ppo(new=True).env_runners(num_env_runners=2)
    holder = Holder.remote()
    try:
        assert "num_env_runners: 2 -> 0" in fit_resources(config, fixed=())
    finally:
        ray.kill(holder)


@pytest.mark.slow
@stacks
def test_ours_from_remote_actors_onto_a_full_machine(tmp_path, new):
    config = ppo(new).env_runners(num_env_runners=2).learners(num_learners=int(new))
    config.evaluation(evaluation_num_env_runners=1, evaluation_interval=2, evaluation_duration=1)
    path = save(config.evaluation(evaluation_parallel_to_training=True), tmp_path, ours=True)
    with only_free(0), loaded(path) as (algorithm, said):
        assert "num_env_runners: 2 -> 0" in said
        assert learned(path, algorithm) == []
        assert "evaluation" in algorithm.train()


def test_wrong_overrides(tmp_path):
    path = save(ppo(new=True).env_runners(env_to_module_connector=None), tmp_path, ours=True)
    for overrides, message in [
        ({"num_env_runners": 999}, "num_env_runners=999.*wait for ever"),
        ({"num_gpus_per_learner": 99}, "num_gpus_per_learner=99"),
        ({"gama": 0.9}, "Did you mean gamma"),
        ({"enable_rl_module_and_learner": False}, "API stack"),
    ]:
        with pytest.raises(UsageError, match=message):
            rc.load_algorithm(path, **overrides)
    with pytest.raises(rc.CheckpointError, match=r"'nowhere' is not registered.*env="):
        rc.load_algorithm(path, env="nowhere")
    with pytest.raises(rc.CheckpointError, match=r"has shape \[8, 4\], the model's is \[9, 4\]"):
        rc.load_algorithm(path, model_config={"fcnet_hiddens": [9]})
    with pytest.raises(UsageError, match="no RLlib checkpoint"):
        torch.save({}, tmp_path / "other.pt")
        rc.load_algorithm(tmp_path / "other.pt")


@stacks
@pytest.mark.parametrize("ours", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_class_that_is_gone_is_named_and_can_be_replaced(tmp_path, monkeypatch, new, ours):
    (tmp_path / "lost_project.py").write_text(USER_CODE)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        import lost_project

        config = ppo(new).environment(lost_project.Pole).callbacks(lost_project.Noisy)
        config.algo_class = lost_project.MyPPO
        path = save(config, tmp_path / "checkpoint", ours)
        del sys.modules["lost_project"]

    with pytest.raises(rc.CheckpointError) as error:
        rc.load_algorithm(path, trusted=True)
    for name, override in [("MyPPO", "algo_class"), ("Pole", "env"), ("Noisy", "callbacks")]:
        assert error.match(rf"lost_project\.{name} .*`{override}=\.\.\.`")
    replacements = {"env": "CartPole-v1", "callbacks": PPOConfig().callbacks_class}
    with loaded(path, algo_class=PPO, **replacements) as (algorithm, _):
        assert learned(path, algorithm) == []
        assert algorithm.train()["training_iteration"] == 2


def mapping(policies):
    return lambda agent, *args, **kwargs: policies[abs(agent)]


def pickle_as_another_python(folder, function):
    for file in folder.rglob("*.pkl"):
        file.write_bytes(as_another_python(file.read_bytes(), function))


@stacks
def test_a_function_of_another_python_is_named_not_run(tmp_path, new):
    config = ppo(new).environment(MultiAgentCartPole, env_config={"num_agents": 2})
    config["_env_to_module_connector"] = None
    config.multi_agent(policies={"a", "b"}, policy_mapping_fn=mapping("ab"))
    path = save(config, tmp_path, ours=False)
    pickle_as_another_python(path, mapping("ab"))
    with pytest.raises(rc.CheckpointError, match=r"<lambda> .*another Python.*policy_mapping_fn="):
        rc.load_algorithm(path, trusted=True)
    with loaded(path, policy_mapping_fn=mapping("bb")) as (algorithm, _):
        assert learned(path, algorithm) == []
        algorithm.train()
        assert {
            changed.split("/")[-2 if new else 1]
            for changed in learned(path, algorithm)
            if "bias" in changed
        } == {"b"}


def test_connectors_are_remade_if_their_function_cannot_run(tmp_path):
    config = ppo(new=True)
    path = save(config, tmp_path, ours=False)
    pickle_as_another_python(path, config._env_to_module_connector)
    with loaded(path) as (algorithm, _):
        assert learned(path, algorithm) == []
        state = algorithm.env_runner.get_state()["env_to_module_connector"]["MeanStdFilter"]
        assert state[None]["running_stats"][0]["num_pushes"] > 32
