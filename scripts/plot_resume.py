"""Return against steps for DQN on CartPole: uninterrupted, resumed by stock, and resumed by us.

    python scripts/plot_resume.py [--seeds 3] [--output docs/contributing/resume.png]

The stock run never uses this package. All have `store_buffer_in_checkpoints=True`.
"""

import argparse
import tempfile
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from timing import local_ray, on_stack

STEPS, HALF = 500, 12  # per iteration, and iterations before the interruption
STYLES = {"uninterrupted": "k-", "stock resume": "C3-", "exact resume": "C0--"}


def config_for(seed: int) -> Any:
    from ray.rllib.algorithms.dqn import DQNConfig

    config = on_stack(DQNConfig(), "new").environment("CartPole-v1").debugging(seed=seed)
    model = {"fcnet_hiddens": [64], "fcnet_activation": "relu", "head_fcnet_hiddens": [64]}
    config.env_runners(rollout_fragment_length=10).rl_module(model_config=model)
    config.reporting(
        min_time_s_per_iteration=0,
        min_sample_timesteps_per_iteration=STEPS,
        metrics_num_episodes_for_smoothing=10,
    )
    return config.training(
        lr=3e-3,
        gamma=0.95,
        n_step=5,
        dueling=False,
        replay_buffer_config={"type": "EpisodeReplayBuffer"},
        train_batch_size_per_learner=64,
        epsilon=[[0, 1.0], [1500, 0.05]],
        target_network_update_freq=100,
        num_steps_sampled_before_learning_starts=500,
        store_buffer_in_checkpoints=True,
    )


def returns(algorithm: Any) -> list[float]:
    return [algorithm.train()["env_runners"]["episode_return_mean"] for _ in range(HALF)]


def resumed(config: Any, go_on: bool) -> list[list[float]]:
    """The uninterrupted curve if `go_on`, and the resumed one."""
    with tempfile.TemporaryDirectory() as folder:
        first = returns(algorithm := built(config))
        algorithm.save(folder)
        found = [first + returns(algorithm)] if go_on else []
        algorithm.stop()
        (algorithm := built(config)).restore(folder)
        found.append(first + returns(algorithm))
        algorithm.stop()
    return found


def built(config: Any) -> Any:
    algorithm = config.build_algo()
    algorithm.local_replay_buffer.rng = np.random.default_rng(config.seed)  # stock's has no seed
    return algorithm


def curves(seed: int) -> list[list[float]]:
    import rllib_ckpt as rc

    straight, ours = resumed(rc.enable(config_for(seed), 0, exact_resume=True), go_on=True)
    return [straight, *resumed(config_for(seed), go_on=False), ours]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", default="docs/contributing/resume.png")
    options = parser.parse_args()
    with local_ray():
        runs = np.array([curves(seed) for seed in range(options.seeds)])
    steps = STEPS * np.arange(1, 2 * HALF + 1)
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for (label, style), seeds in zip(STYLES.items(), runs.swapaxes(0, 1), strict=True):
        (line,) = axes.plot(steps, seeds.mean(0), style, label=label)
        axes.fill_between(steps, seeds.min(0), seeds.max(0), color=line.get_color(), alpha=0.08)
        print(f"{label}: mean return after the interruption, by seed {seeds[:, HALF:].mean(1)}")
    axes.axvline(STEPS * HALF, color="grey", linewidth=0.8)
    title = f"DQN on CartPole: mean and range of {options.seeds} seeds"
    axes.set(xlabel="env steps", ylabel="return of the last 10 episodes", title=title)
    axes.legend(loc="upper left")
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
