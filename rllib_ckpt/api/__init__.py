"""The public entry points that tie the lower layers together."""
