"""The state of networks and connectors, and the probe that proves it."""
