"""The second half of the demo: what a stock checkpoint of PPO and of SAC loses."""

from loopback import confine

confine()

from rllib_ckpt.cli import noise  # noqa: E402

noise.silence_ray()

import ray  # noqa: E402
from ray.rllib.algorithms.ppo import PPOConfig  # noqa: E402
from ray.rllib.algorithms.sac import SACConfig  # noqa: E402

import rllib_ckpt as rc  # noqa: E402


def main() -> None:
    ppo = PPOConfig().environment("CartPole-v1").training(train_batch_size=256, num_epochs=2)
    sac = SACConfig().environment("Pendulum-v1")
    sac.training(num_steps_sampled_before_learning_starts=64, train_batch_size_per_learner=32)
    ray.init(include_dashboard=False, log_to_driver=False)
    for config in (ppo, sac):
        algorithm = config.env_runners(num_env_runners=0).debugging(seed=0).build_algo()
        algorithm.train()
        report = rc.verify(algorithm)
        algorithm.stop()
        print(f"{report.subject}: {'ok' if report.ok else 'FAILED'}")
        for stage in ("learner/", "update/loss"):
            for difference in [d for d in report.differences if d.path.startswith(stage)][:1]:
                print(f"  {difference}")


if __name__ == "__main__":
    with noise.native_log_hidden():
        main()
