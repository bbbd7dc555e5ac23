# Population based training: the worse half takes the better half's checkpoints and mutates.
algorithm: PPO
env: CartPole-v1
iterations: 8
checkpoint_every: 2
pbt:
  trials: 2
  perturbation_interval: 2
  mutations:
    lr: [1e-5, 1e-4, 3e-4, 1e-3]
    clip_param: [0.1, 0.2, 0.3]
enable:
  verify_every: 2
config:
  train_batch_size_per_learner: 1000
  minibatch_size: 128
  num_epochs: 6
  num_env_runners: 0
  model_config:
    fcnet_hiddens: [64, 64]
