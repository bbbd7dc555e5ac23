from rllib_ckpt.serving.saved_networks import runner_state  # noqa: F401 (forwards)
from rllib_ckpt.serving.stacks.new_networks import has_joint_critic  # noqa: F401 (forwards)
from rllib_ckpt.serving.stacks.old_networks import learned_by_policy  # noqa: F401 (forwards)
