"""Saving and restoring replay buffers."""
