"""Run files as RLlib's users write them, and the keys that go to `Run`."""

import pytest

import rllib_ckpt as rc
from rllib_ckpt.cli import configuring, runfile
from tests.cli.test_train import TINY, train

HEAD = "algorithm: PPO\nenv: CartPole-v1\n"
AS_FOR_RLLIB_TRAIN = """\
cartpole-ppo:
    env: CartPole-v1
    run: PPO
    stop:
        sampler_results/episode_reward_mean: 150
        timesteps_total: 1e2
    checkpoint_config: {checkpoint_frequency: 1, num_to_keep: 1, checkpoint_at_end: true}
    config:
        framework: torch
        lambda: 0.9
        num_workers: 0
        observation_filter: MeanStdFilter
        num_sgd_iter: 1
        train_batch_size: 64
        sgd_minibatch_size: 32
        grad_clip: None
        model:
            fcnet_hiddens: [8]
"""


def read(folder, text):
    (file := folder / "run.yaml").write_text(text)
    run = runfile.read(str(file))
    return run, configuring.build(run, file.name)


@pytest.mark.parametrize(
    "text, key, value",
    [
        ("cartpole:\n  env: CartPole-v1\n  run: DQN", "algorithm", "DQN"),
        ("run: PPO\nconfig: {env: Pendulum-v1}", "env", "Pendulum-v1"),
        (HEAD + "config: {env: CartPole-v1}", "env", "CartPole-v1"),
        (HEAD + "stop: {training_iteration: 3}", "iterations", 3),
        (HEAD + "stop: {timesteps_total: '9'}", "stop", {"num_env_steps_sampled_lifetime": 9}),
        (
            HEAD + "stop: {env_runners: {episode_len_mean: 9}}",
            "stop",
            {"env_runners/episode_len_mean": 9},
        ),
        (HEAD + "stop: {episode_len_mean: 9}", "stop", {"env_runners/episode_len_mean": 9}),
        (HEAD + "stop: {config: {lr: 1}}", "stop", {"config/lr": 1}),
        ("keep: 3\na: {run: PPO, env: CartPole-v1, verbose: 1}", "keep", 3),
        ("run: PPO\nenv: CartPole-v1\nconfig: {lr_schedule: null, model: {}}", "api_stack", "new"),
        (
            "run: DQN\nenv: CartPole-v1\nconfig: {replay_buffer_config: {prioritized_replay: 1}}",
            "api_stack",
            "old",
        ),
        (HEAD + "iterations: 010", "iterations", 10),
        (HEAD + "iterations: 09", "iterations", 9),
        (HEAD + "iterations: 1_000", "iterations", 1000),
        (HEAD + "checkpoint_freq: 7\nnum_samples: 1", "checkpoint_every", 7),
        (HEAD + "keep_checkpoints_num: 2", "keep", 2),
        (HEAD + "checkpoint_score_attr: min-episode_len_mean", "mode", "min"),
        (HEAD + "keep: None\nbest: episode_reward_mean", "best", "env_runners/episode_return_mean"),
        ("run: PPO\nenv: CartPole-v1\nconfig: {num_workers: 1}", "api_stack", "new"),
        ("run: PPO\nenv: CartPole-v1\nconfig: {model: {use_lstm: true}}", "api_stack", "old"),
        (HEAD + "config: {enable_rl_module_and_learner: false}", "api_stack", "old"),
    ],
)
def test_a_key_of_the_file(tmp_path, text, key, value):
    assert read(tmp_path, text)[0][key] == value


@pytest.mark.parametrize(
    "text, key, value",
    [
        ("num_workers: 3", "num_env_runners", 3),
        ("num_rollout_workers: 3", "num_env_runners", 3),
        ("num_envs_per_worker: 2", "num_envs_per_env_runner", 2),
        ("num_sgd_iter: 6", "num_epochs", 6),
        ("sgd_minibatch_size: 16", "minibatch_size", 16),
        ("evaluation_num_workers: 1", "evaluation_num_env_runners", 1),
        ("grad_clip: None", "grad_clip", None),
        ("grad_clip: {grid_search: [2]}", "grad_clip", 2),
        ("seed: 010", "seed", 10),
        (
            "env_config: {a: None, b: 'None', c: 16:9}",
            "env_config",
            {"a": None, "b": "None", "c": "16:9"},
        ),
    ],
)
def test_a_setting(tmp_path, text, key, value):
    assert read(tmp_path, f"{HEAD}config:\n  {text}")[1][key] == value


def test_callbacks_and_a_list_of_policies(tmp_path):
    text = "callbacks: tests.formats.Tally, multiagent: {policies: [p0]}, use_pytorch: true"
    _, config = read(tmp_path, f"{HEAD}config: {{{text}}}")
    assert list(config.policies) == ["p0"] and config.callbacks_class[-1].__name__ == "Tally"


def test_the_buffer_settings_of_ray_1(tmp_path):
    text = "run: DQN\nenv: CartPole-v1\nconfig: {buffer_size: 99, learning_starts: 5, "
    _, config = read(tmp_path, text + "prioritized_replay: false, timesteps_per_iteration: 7}")
    assert config.replay_buffer_config["capacity"] == 99
    assert config.replay_buffer_config["type"] == "MultiAgentReplayBuffer"
    assert config.num_steps_sampled_before_learning_starts == 5
    assert config.min_sample_timesteps_per_iteration == 7


@pytest.mark.parametrize(
    "text, message",
    [
        (HEAD + "config: {env: Pendulum-v1}", "`env` is 'CartPole-v1', and `config.env` is 'Pend"),
        (HEAD + "config: {lr: {grid_search: [1, 2]}}", "config.lr: grid_search asks for several"),
        (HEAD + "config: {env_config: {a: {grid_search: [1, 2]}}}", "env_config.a: grid_search"),
        ("run: PPO\nenv: {grid_search: [a, b]}", "env: grid_search"),
        (HEAD + "config: {num_workers: 1, num_env_runners: 2}", "Give one of them"),
        (HEAD + "config: {horizon: 9}", "no longer has this setting"),
        (HEAD + "config: {sample_async: true}", "no longer has this setting"),
        (HEAD + "config: {grad_clip: none}", "expected a number"),
        (HEAD + "run: DQN", "Give one of them"),
        (HEAD + "iterations: 2\nstop: {training_iteration: 3}", "Give one of them"),
        (HEAD + "stop: {timesteps_total: many}", "expected a number"),
        (HEAD + "stop: 3", "expected keys and values"),
        (HEAD + "keep: 0", "expected 1 or more"),
        (HEAD + "keep: 2\npbt: {mutations: {lr: [1]}}", "PBT run keeps all"),
        ("run: A2C\nenv: CartPole-v1", "RLlib no longer has A2C"),
        ("run: PPO\nenv: ALE/Nothing-v5", "'ale_py:ALE/Nothing-v5'"),
        (HEAD + "config: {vf_share_layers: true}", "under `model`"),
        (HEAD + "num_samples: 3", "a file is one run"),
        (HEAD + "local_dir: here", "--output"),
        ("a: {run: PPO}\nb: {run: DQN}", "2 experiments (a, b)"),
    ],
)
def test_a_hint_points_the_right_way(tmp_path, text, message):
    with pytest.raises(rc.CheckpointError) as caught:
        read(tmp_path, text)
    assert message in str(caught.value)


def test_one_command_serves_the_first_launch_and_a_requeue(cluster, tmp_path):
    options = "--resume", "--output", tmp_path / "out"
    code, text = train(tmp_path, AS_FOR_RLLIB_TRAIN, *options)
    assert code == 0 and "old API stack" in text and "Starting afresh" in text
    assert "Done at iteration 2, as num_env_steps_sampled_lifetime has reached 100" in text
    code, text = train(tmp_path, AS_FOR_RLLIB_TRAIN, *options)
    assert code == 0 and "Resumed from" in text and "Done at iteration 2" in text
    assert [path.name for path in (tmp_path / "out").glob("check*")] == ["checkpoint_000002"]


def test_keep_and_best_and_a_stop_that_never_comes(cluster, tmp_path):
    text = TINY + "keep: 1\nbest: training_iteration\nmode: min\nstop: {seconds_total_s: 1}"
    code, said = train(tmp_path, text, "--iterations", 3, "--output", tmp_path / "out")
    assert code == 2 and "nearest name is 'time_total_s'" in said
    assert [path.name[-1] for path in rc.Run(tmp_path / "out").checkpoints] == ["1", "3"]
    options = "--iterations", 3, "--output", tmp_path / "out", "--resume"
    assert train(tmp_path, text.replace("seconds", "time"), *options)[1].endswith("_000001\n")
