"""Copies of live objects, for the check."""
