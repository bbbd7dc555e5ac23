algorithm: PPO
env: CartPole-v1
api_stack: old
iterations: 16
checkpoint_every: 4
enable:
  verify_every: 4
config:
  seed: 0
  lr: 1e-3
  train_batch_size: 1500
  minibatch_size: 128
  num_epochs: 8
  num_env_runners: 0
  observation_filter: MeanStdFilter
  model:
    fcnet_hiddens: [64, 64]
