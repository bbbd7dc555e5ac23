# PPO on the new API stack. `config` takes any setting of RLlib's PPOConfig.
algorithm: PPO
env: CartPole-v1
iterations: 16
checkpoint_every: 4
keep: 3
best: env_runners/episode_return_mean
enable:
  verify_every: 4
config:
  seed: 0
  lr: 1e-3
  train_batch_size_per_learner: 1500
  minibatch_size: 128
  num_epochs: 8
  vf_loss_coeff: 0.05
  num_env_runners: 0
  num_envs_per_env_runner: 4
  metrics_num_episodes_for_smoothing: 20
  model_config:
    fcnet_hiddens: [64, 64]
