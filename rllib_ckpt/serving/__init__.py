"""From a checkpoint to actions, with no cluster and no env."""
