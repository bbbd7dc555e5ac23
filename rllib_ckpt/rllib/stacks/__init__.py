"""RLlib's two API stacks. Each is a module that has what `base.Stack` lists."""

from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, EnvRunner
from rllib_ckpt.rllib.stacks import base, new, old


def stack_of(holder: Algorithm | EnvRunner) -> base.Stack:
    if compat.is_new_stack(holder.config):
        return new
    return old
