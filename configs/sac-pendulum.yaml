# Stop it with Ctrl-C and go on with --resume: the weights end up the same, bit for bit.
algorithm: SAC
env: Pendulum-v1
iterations: 15
checkpoint_every: 5
enable:
  verify_every: 5
  exact_resume: true
config:
  seed: 0
  actor_lr: 1e-3
  critic_lr: 3e-3
  alpha_lr: 3e-3
  gamma: 0.95
  tau: 0.02
  initial_alpha: 0.2
  train_batch_size_per_learner: 64
  rollout_fragment_length: 2
  min_time_s_per_iteration: 0
  min_sample_timesteps_per_iteration: 400
  num_steps_sampled_before_learning_starts: 200
  model_config:
    fcnet_hiddens: [64, 64]
    fcnet_activation: relu
