"""The check process, which runs the user's code so that the training process does not."""
