"""The kept checkpoints of earlier formats name `Native` by this module."""

from tests.envs.envs import Native

__all__ = ["Native"]
