"""The steps of `load_algorithm`: the config, the resources, and the state."""
