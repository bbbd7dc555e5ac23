"""Pickles and copies of live objects."""
