algorithm: DQN
env: CartPole-v1
api_stack: old
iterations: 20
checkpoint_every: 5
enable:
  verify_every: 5
config:
  seed: 0
  lr: 3e-3
  gamma: 0.95
  train_batch_size: 64
  rollout_fragment_length: 8
  n_step: 5
  dueling: false
  min_sample_timesteps_per_iteration: 500
  num_steps_sampled_before_learning_starts: 250
  target_network_update_freq: 100
  hiddens: [64]
  exploration_config:
    epsilon_timesteps: 1500
  model:
    fcnet_hiddens: [64]
    fcnet_activation: relu
