"""The state of one env, with its wrappers and the envs inside it. No simulator is imported."""
