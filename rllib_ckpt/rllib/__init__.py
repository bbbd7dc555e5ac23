"""The mixins that save and restore RLlib's objects."""
