algorithm: DQN
env: CartPole-v1
iterations: 20
checkpoint_every: 5
enable:
  verify_every: 5
config:
  seed: 0
  lr: 3e-3
  gamma: 0.95
  train_batch_size_per_learner: 64
  rollout_fragment_length: 4
  dueling: false
  min_sample_timesteps_per_iteration: 500
  num_steps_sampled_before_learning_starts: 250
  target_network_update_freq: 100
  hiddens: [64]
  epsilon: [[0, 1.0], [1500, 0.05]]
  model_config:
    fcnet_hiddens: [64]
    fcnet_activation: relu
